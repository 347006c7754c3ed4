"""Dense BFGS on a GPU: the rules of its line search and of its matrix, as the four kernels of bfgs.cu."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.quasi_newton import BFGS
from cupynn.training.parts import Parts
from cupynn.training.search import line_search
from cupynn.training.search.curvature import Dense
from cupynn.training.search.line_search import LineSearch

_ROWS, _MATRIX_THREADS, _VECTOR_THREADS = 4, 256, 512
_CHANGE_WORDS, _MOST_SUMS = 7, 5
_CONSTANTS = "ARMIJO", "MOST_TRIALS", "CAUTION", "DARING", "MOST_CAUTION", "LEAST_SHARE"


@cache
def _kernel(entry: str, threads: int, dtype: np.dtype, self_scaled: bool, rounding: float) -> Kernel:
    rules = {name: getattr(line_search, name) for name in _CONSTANTS} | {"ROWS": _ROWS}
    generated = f"using Real = {c_type(dtype)};\n{constants(SELF_SCALED=self_scaled, ROUNDING=rounding, **rules)}"
    return Kernel("training/bfgs.cu", entry, generated, threads, shared_bytes=_MOST_SUMS * threads // 32 * 8)


class DenseSearch(LineSearch):
    def __init__(self, method: BFGS, nest: Nest, parts: Parts, total: Memory | None) -> None:
        super().__init__(method, nest, parts, total)
        gpu = self.device
        assert isinstance(self.estimate, Dense) and isinstance(gpu, Gpu)
        self.gpu, self._settings = gpu, (nest.clock.dtype, method.self_scaled, self.rounding)
        self._matrix, size = self.estimate.matrix.memory, self.gradient.size
        self._is_accepted = Array(gpu.zeros((), np.dtype(bool)), gpu)
        sizes = {"descent": size, "vectors": 3 * size, "change": _CHANGE_WORDS}
        self._scratch = {name: gpu.zeros((words,), np.float64) for name, words in sizes.items()}

    def _launch(self, entry: str, blocks: int, threads: int, **arguments: Any) -> None:
        gpu = self.gpu
        clock, state = self.nest.clock.addresses(gpu, 0)
        own = {"progress": self._progress, "start": self.start, "places": self.places, "gradient": self.gradient}
        memories = {name: array.memory for name, array in own.items()} | self._scratch
        addresses = {name: gpu.address(memory) for name, memory in memories.items()}
        search = Struct(clock=clock, state=state, **addresses, size=self.gradient.size)
        gpu.launch(_kernel(entry, threads, *self._settings), blocks, search=search, **arguments)

    def _on_matrix(self, entry: str, **arguments: int) -> None:
        blocks = ceil_div(self.gradient.size, _ROWS)
        self._launch(entry, blocks, _MATRIX_THREADS, matrix=self.gpu.address(self._matrix), **arguments)

    def _begin_at(self, loss: Memory) -> None:
        super()._begin_at(loss)
        self._on_matrix("update_and_descend", may_change=0)

    def _propose(self, weights: Array) -> None:
        self._launch("propose_trial", 1, _VECTOR_THREADS, weights=self.gpu.address(weights.memory))

    def _judge(self, weights: Array, new_gradient: Array, new_loss: Array) -> Array:
        self._on_matrix("image_of_change", new_gradient=self.gpu.address(new_gradient.memory))
        given = {"weights": weights, "new_gradient": new_gradient, "loss": self.loss, "new_loss": new_loss}
        addresses = {name: self.gpu.address(array.memory) for name, array in given.items()}
        self._launch(
            "judge_trial", 1, _VECTOR_THREADS, **addresses, is_accepted=self.gpu.address(self._is_accepted.memory)
        )
        self._on_matrix("update_and_descend", may_change=1)
        return self._is_accepted
