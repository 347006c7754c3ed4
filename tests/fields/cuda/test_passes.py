"""What a pass does besides arithmetic: chunks, strides, residuals, sinks, named losses and remembered launches."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff import primitives
from cupynn.autodiff.ops import inplace
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda import kernels as field_kernels
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.views import blocks
from cupynn.selfcheck.passes import Operands, by_name, relative_error, run, training_pass, upload
from tests.fields.cuda.compare import (
    DUAL,
    GRID,
    SMOOTH,
    Limited,
    assert_close,
    assert_matches_numpy,
    on_kernels,
    on_numpy,
    operands_for,
)


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_in_several_chunks(gpu, path, monkeypatch):
    monkeypatch.setattr(field_kernels, "SCRATCH_BYTES", 50_000)
    queue = Limited(gpu, multiprocessors=5)  # Limits of its own, so that no remembered launches apply.
    assert_matches_numpy(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, 601), path)
    assert [kernel.entry for kernel in queue.launched].count("encode") > 2


def test_strided_inputs_a_sink_and_a_residual(gpu):
    operands, request = operands_for(SMOOTH, REAL, 50), replace(training_pass(SMOOTH, REAL), dx=())
    operands.g[0][:] = operands.g[0][0]
    expected = on_numpy(request, operands)
    x = gpu.upload(np.repeat(operands.x[0].T, 2, axis=1))[:, ::2].T
    params = gpu.upload(operands.params[0])
    g = cn.broadcast_to(cn.asarray(operands.g[0][0], device=gpu), (50, 3)).memory
    queue, sink = Limited(gpu), gpu.upload(np.ones(SMOOTH.n_params, np.float32))

    forward = run(queue, Request(SMOOTH, REAL, y=(0,)), Operands([x], [params], keep_residual=True))
    results = run(queue, request, Operands([x], [params], [g], sink=sink, residual=forward.residual))

    assert results.dparams[0] is sink
    assert [kernel.entry for kernel in queue.launched].count("encode") == 1
    actual = by_name(gpu, request.model, results)
    assert_close({name: part - ("dparams" in name) for name, part in actual.items()}, expected, 1e-2)


@pytest.mark.parametrize("network", [None, cn.MLP(16, 1, "Tanh")])
def test_a_named_loss_is_its_cotangent(gpu, network):
    model = build_model(3, network and 12, GRID, network, "float16")
    operands, rng = operands_for(model, REAL, 70), np.random.default_rng(3)
    target, pdf = rng.uniform(0.5, 2, (2, 70, 12)).astype(np.float32)
    (y,) = run(None, Request(model, REAL, y=(0,)), operands).y
    weight = 1 / (((y[:, :3] + y[:, 3:6]) @ [0.299, 0.587, 0.114])[:, None] ** 2 + 0.01) / pdf / y.size
    request = Request(model, REAL, dparams=(0,))
    (expected,) = run(None, request, replace(operands, g=[(2 * (y - target) * weight).astype(np.float32)])).dparams

    fused, total = replace(request, loss="RelativeL2Luminance", has_pdf=True), cn.zeros(2, device=gpu)
    inputs = [cn.asarray(values, device=gpu) for values in (operands.x[0], operands.params[0], target, pdf)]
    (actual,) = primitives.apply(FIELD, fused, [*inputs, total])

    assert relative_error(actual.numpy(), expected) < 1e-2
    assert total[0].item() == pytest.approx(((y - target) ** 2 * weight).sum(), rel=1e-2)


def test_remembered_launches_see_new_values(gpu):
    class Reusing(Limited):
        """Hands out the same memory on each pass, as a pool does."""

        def empty(self, shape, dtype):
            return pool.setdefault((shape, dtype), gpu.empty(shape, dtype))

    pool, request = {}, Request(SMOOTH, REAL, y=(0,))
    queue, operands = Reusing(gpu), upload(gpu, operands_for(SMOOTH, REAL, 50))
    inputs = operands.x[0], operands.params[0]
    plan = FIELD.plan(request, queue, inputs, False)
    for seed in range(3):
        fresh = operands_for(SMOOTH, REAL, 50, seed)
        for target, values in (operands.x[0], fresh.x[0]), (operands.params[0], fresh.params[0]):
            inplace.assign(cn.Array(target, gpu), cn.asarray(values, device=gpu))
        actual = gpu.download(plan.run(queue, list(map(gpu.address, inputs)))[0][0])
        assert relative_error(actual, run(None, request, fresh).y[0]) < 1e-2


@pytest.mark.parametrize("layout", [slice(1, SMOOTH.n_params + 1), slice(None, None, 2)], ids=["odd address", "gaps"])
def test_parameters_that_vector_loads_cannot_read(gpu, layout):
    operands, request = operands_for(SMOOTH, REAL, 50), Request(SMOOTH, y=(0,))
    params = cn.zeros(2 * SMOOTH.n_params, device=gpu)[layout]
    params[:] = operands.params[0]
    for _ in range(2):
        (y,) = primitives.apply(FIELD, request, [cn.asarray(operands.x[0], device=gpu), params])
        assert relative_error(y.numpy(), run(None, request, operands).y[0]) < 1e-2


def test_a_new_batch_size_compiles_nothing(gpu):
    queue, kernels = Limited(gpu), []
    for path in PATHS:
        for batch in (1, 300):
            on_kernels(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, batch), path)
            kernels.append(set(queue.launched))
        assert kernels[-1] == kernels[-2]


def test_the_gradient_of_many_overlapping_inputs(gpu):
    children = [cn.Identity(n_dims_to_encode=40), replace(GRID, n_dims_to_encode=3, dims_to_encode_begin=38)]
    model = build_model(43, None, cn.Composite(children), None, "float32")
    assert_matches_numpy(gpu, training_pass(model, DUAL), operands_for(model, DUAL, 21))


def test_the_comparison_notices_any_one_broken_block(gpu):
    operands, request = operands_for(SMOOTH, DUAL, 40), training_pass(SMOOTH, DUAL)
    expected, results = on_numpy(request, operands), run(gpu, request, upload(gpu, operands))
    gradient, hidden_by_one_norm = gpu.download(results.dparams[0]), 0
    assert_close(by_name(gpu, SMOOTH, results), expected, 1e-2)
    for name, block in blocks(SMOOTH).items():
        broken = gradient.copy()
        broken[block.span] *= 1.03
        hidden_by_one_norm += relative_error(broken, gradient) < 1e-2
        with pytest.raises(AssertionError, match=name):
            assert_close(by_name(gpu, SMOOTH, replace(results, dparams=[gpu.upload(broken)])), expected, 1e-2)
    assert hidden_by_one_norm
