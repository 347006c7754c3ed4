"""What a pass does besides arithmetic: chunks, strides, residuals, sinks, named losses and remembered launches."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.ops import inplace
from cupynn.fields import cuda, reference
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.call import FusedLoss, Operands, Pass
from cupynn.fields.cuda import plan
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.views import blocks
from cupynn.selfcheck.passes import by_name, relative_error, training_pass, upload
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
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 50_000)
    queue = Limited(gpu, multiprocessors=5)  # Limits of its own, so that no remembered launches apply.
    assert_matches_numpy(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, 601), path)
    assert [kernel.entry for kernel in queue.launched].count("encode") > 2


def test_strided_inputs_a_sink_a_residual_and_odd_addresses(gpu):
    operands, pass_ = operands_for(SMOOTH, REAL, 50), training_pass(SMOOTH, REAL)
    operands.g[0][:] = operands.g[0][0]
    expected = on_numpy(pass_, operands)
    x = gpu.upload(np.repeat(operands.x[0].T, 2, axis=1))[:, ::2].T
    params = gpu.upload(np.concatenate([[0], operands.params[0]], dtype=np.float32))[1:]
    g = cn.broadcast_to(cn.asarray(operands.g[0][0], device=gpu), (50, 3)).memory
    queue, sink = Limited(gpu), gpu.upload(np.ones(SMOOTH.n_params, np.float32))

    forward = cuda.run(queue, Pass(SMOOTH, REAL, y=(0,)), Operands([x], [params], keep_residual=True))
    results = cuda.run(queue, pass_, Operands([x], [params], [g], sink=sink, residual=forward.residual))

    assert results.dparams[0] is sink
    assert [kernel.entry for kernel in queue.launched].count("encode") == 1
    actual = by_name(gpu, pass_.model, results)
    assert_close({name: part - ("dparams" in name) for name, part in actual.items()}, expected, 1e-2)


@pytest.mark.parametrize("network", [None, cn.MLP(16, 1, "Tanh")])
def test_a_named_loss_is_its_cotangent(gpu, network):
    model = build_model(3, network and 12, GRID, network, "float16")
    operands, rng = operands_for(model, REAL, 70), np.random.default_rng(3)
    target, pdf = rng.uniform(0.5, 2, (2, 70, 12)).astype(np.float32)
    (y,) = reference.run(Pass(model, REAL, y=(0,)), operands).y
    weight = 1 / (((y[:, :3] + y[:, 3:6]) @ [0.299, 0.587, 0.114])[:, None] ** 2 + 0.01) / pdf / y.size
    pass_ = Pass(model, REAL, dparams=(0,))
    (expected,) = reference.run(pass_, replace(operands, g=[(2 * (y - target) * weight).astype(np.float32)])).dparams

    loss = FusedLoss("RelativeL2Luminance", gpu.upload(target), gpu.upload(pdf), gpu.zeros((1,), np.float32))
    (actual,) = cuda.run(gpu, pass_, replace(upload(gpu, operands), g=(), loss=loss)).dparams

    assert relative_error(gpu.download(actual), expected) < 1e-2
    assert gpu.download(loss.total)[0] == pytest.approx(((y - target) ** 2 * weight).sum(), rel=1e-2)


def test_remembered_launches_see_new_values(gpu):
    class Reusing(Limited):
        """Hands out the same memory on each pass, as a pool does."""

        def empty(self, shape, dtype):
            return pool.setdefault((shape, dtype), gpu.empty(shape, dtype))

    pool, pass_ = {}, Pass(SMOOTH, REAL, y=(0,))
    queue, operands = Reusing(gpu), upload(gpu, operands_for(SMOOTH, REAL, 50))
    for seed in range(3):
        fresh = operands_for(SMOOTH, REAL, 50, seed)
        for target, values in (operands.x[0], fresh.x[0]), (operands.params[0], fresh.params[0]):
            inplace.assign(cn.Array(target, gpu), cn.asarray(values, device=gpu))
        actual = gpu.download(cuda.run(queue, pass_, operands).y[0])
        assert relative_error(actual, reference.run(pass_, fresh).y[0]) < 1e-2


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
    operands, pass_ = operands_for(SMOOTH, DUAL, 40), training_pass(SMOOTH, DUAL)
    expected, results = on_numpy(pass_, operands), cuda.run(gpu, pass_, upload(gpu, operands))
    gradient, hidden_by_one_norm = gpu.download(results.dparams[0]), 0
    assert_close(by_name(gpu, SMOOTH, results), expected, 1e-2)
    for name, block in blocks(SMOOTH).items():
        broken = gradient.copy()
        broken[block.span] *= 1.03
        hidden_by_one_norm += relative_error(broken, gradient) < 1e-2
        with pytest.raises(AssertionError, match=name):
            assert_close(by_name(gpu, SMOOTH, replace(results, dparams=[gpu.upload(broken)])), expected, 1e-2)
    assert hidden_by_one_norm
