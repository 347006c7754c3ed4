"""Dense BFGS on a GPU: the rules of its line search and of its matrix, as the four kernels of bfgs.cu."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.quasi_newton import BFGS
from cupynn.training.search import line_search
from cupynn.training.search.curvature import Dense
from cupynn.training.search.line_search import LineSearch

_ROWS_IN_A_BLOCK, _VECTOR_THREADS = 4, 512
_CHANGE_WORDS = 7
_CONSTANTS = "ARMIJO", "MOST_TRIALS", "CAUTION", "DARING", "MOST_CAUTION", "LEAST_SHARE"


@cache
def _kernel(entry: str, threads: int, dtype: np.dtype, self_scaled: bool, rounding: float) -> Kernel:
    rules = {name: getattr(line_search, name) for name in _CONSTANTS}
    generated = f"using Real = {c_type(dtype)};\n{constants(SELF_SCALED=self_scaled, ROUNDING=rounding, **rules)}"
    return Kernel("training/bfgs.cu", entry, generated, threads, shared_bytes=threads // 32 * 8)


class DenseSearch(LineSearch):
    def __init__(self, method: BFGS, nest: Nest, arrays: Sequence[Array], total: Memory | None, gpu: Gpu) -> None:
        super().__init__(method, nest, arrays, total)
        assert isinstance(self.estimate, Dense)
        self.gpu, self._settings = gpu, (nest.clock.dtype, method.self_scaled, self.rounding)
        self._matrix, size = self.estimate.matrix.memory, self.ends[-1]
        self._is_accepted = Array(gpu.zeros((), np.dtype(bool)), gpu)
        sizes = {"descent": size, "vectors": 3 * size, "change": _CHANGE_WORDS}
        self._scratch = {name: gpu.zeros((words,), np.float64) for name, words in sizes.items()}

    def _launch(self, entry: str, blocks: int, threads: int, **arguments: Any) -> None:
        gpu = self.gpu
        clock, state = self.nest.clock.addresses(gpu, 0)
        own = {"progress": self._progress.memory, "start": self.start.memory, "gradient": self.gradient.memory}
        places = {name: gpu.address(memory) for name, memory in (own | self._scratch).items()}
        search = Struct(clock=clock, state=state, **places, size=self.ends[-1])
        gpu.launch(_kernel(entry, threads, *self._settings), blocks, search=search, **arguments)

    def _on_matrix(self, entry: str, **arguments: int) -> None:
        blocks = ceil_div(self.ends[-1], _ROWS_IN_A_BLOCK)
        self._launch(entry, blocks, 32 * _ROWS_IN_A_BLOCK, matrix=self.gpu.address(self._matrix), **arguments)

    def _on_vectors(self, entry: str, **arrays: Array) -> None:
        self._launch(
            entry, 1, _VECTOR_THREADS, **{name: self.gpu.address(each.memory) for name, each in arrays.items()}
        )

    def _begin_at(self, loss: Memory) -> None:
        super()._begin_at(loss)
        self._on_matrix("update_and_descend", may_change=0)

    def _propose(self, weights: Array) -> None:
        self._on_vectors("propose_trial", weights=weights)

    def _judge(self, weights: Array, new_gradient: Array, new_loss: Array) -> Array:
        self._on_matrix("image_of_change", new_gradient=self.gpu.address(new_gradient.memory))
        self._on_vectors(
            "judge_trial",
            weights=weights,
            new_gradient=new_gradient,
            loss=self.loss,
            new_loss=new_loss,
            is_accepted=self._is_accepted,
        )
        self._on_matrix("update_and_descend", may_change=1)
        return self._is_accepted
