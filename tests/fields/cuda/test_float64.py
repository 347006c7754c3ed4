"""Small networks in float64 take the fused kernel for their derivatives too."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.cuda.mlp.paths import choose_path
from cupynn.fields.cuda.variant import Variant
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.dry_run import typical_limits
from cupynn.selfcheck.passes import random_operands, training_pass
from tests.fields.cuda.compare import DUAL, GRID, Limited, assert_matches_numpy, operands_for

PERIODIC = cn.Composite([cn.Identity(n_dims_to_encode=1), cn.Periodic()])
BURGERS = build_model(2, 1, PERIODIC, cn.MLP(20, 4, "Tanh", bias=True), "float64")
PLAIN = build_model(2, 3, None, cn.MLP(30, 3, "SiLU", "Sigmoid", bias=True, weight_norm=True), "float64")
GRIDDED = build_model(3, 2, replace(GRID, n_levels=9, per_level_scale=1.2), cn.MLP(7, 1, "ReLU"), "float64")


@pytest.mark.gpu  # The host build is slow to compile, and has one such case among those of `cupynn check`.
@pytest.mark.parametrize(
    "model, algebra, path, wanted",
    [
        (BURGERS, Algebra(2, 0), "resident", "dparams"),
        (BURGERS, Algebra(1, 0), "streamed", "dparams"),
        (BURGERS, Algebra(1, 0), "resident", "y"),
        (BURGERS, DUAL, "resident", "dx"),
        (PLAIN, Algebra(0, 2), "resident", "dparams"),
        (GRIDDED, DUAL, "resident", "dparams"),
    ],
)
def test_it_matches_numpy(gpu, model, algebra, path, wanted):
    if gpu.limits.capability < 80:
        pytest.skip("this card has no float64 tensor cores")
    queue, parts = Limited(gpu, multiprocessors=1), tuple(range(algebra.size))  # So that blocks take several turns.
    request = Request(model, algebra, **{"y": parts, wanted: parts})
    request = training_pass(model, algebra) if wanted == "dparams" else request
    assert_matches_numpy(queue, request, operands_for(model, algebra, 203), path)
    entries = {kernel.entry for kernel in queue.launched}
    assert "fused_network" in entries and "layer" not in entries


@pytest.mark.gpu
def test_parameters_with_parts_match_numpy(gpu):
    operands = random_operands(BURGERS, DUAL, np.random.default_rng(0), 37, real_params=False)
    assert_matches_numpy(gpu, Request(BURGERS, DUAL, dparams=(0, 1)), operands)


def test_what_the_fused_kernel_cannot_take_is_layered():
    def path(model, algebra, **parts):
        return choose_path(Variant(Request(model, algebra, **parts), typical_limits(90)), model.network)

    assert path(BURGERS, Algebra(2, 0), dparams=(3,)).gradient == "resident"
    assert path(BURGERS, DUAL, dparams=(0, 1)) is None
    assert path(BURGERS, DUAL, y=(1,), params=(0, 1)) is None
    assert path(BURGERS, Algebra(3, 0), y=(4,)) is None
    assert path(build_model(2, 1, None, cn.MLP(33, 2), "float64"), DUAL, y=(1,)) is None
