"""The same bits on every run. A real GPU shuffles its atomics by itself; the host's runs them in reverse on request."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff import determinism
from cupynn.runtime.device import CPU
from tests import golden
from tests.golden import relative_error
from tests.host.device import HostGpu
from tests.training.files.test_checkpoints import EVERYTHING
from tests.training.support import golden_field


def both_ways(gpu, compute):
    results = []
    for backwards in range(2):
        if isinstance(gpu, HostGpu):
            gpu.launched[:] = [None] * backwards
        results.append(np.array(compute()))
    return results


def points(gpu):
    """Enough for several blocks."""
    return np.random.default_rng(0).random((300 if isinstance(gpu, HostGpu) else 20_000, 2), np.float32)


def weights(trainer):
    return np.concatenate([array.numpy().ravel() for array in trainer._parts.arrays])


def test_gradients_repeat_at_each_order_and_only_on_request(gpu):
    def gradients(device, deterministic):
        field, x = golden_field(device, deterministic=deterministic), cn.asarray(points(gpu), device=device)
        field.params = np.random.default_rng(1).uniform(-0.5, 0.5, field.n_params)

        def first(params):
            return cn.sum(field(x, params))

        def second(params):
            return cn.sum(field.value_and_grad(x, params)[1] ** 2)

        return [cn.grad(loss)(field.params).numpy() for loss in ((first, second) if deterministic else (first,))]

    one, other = both_ways(gpu, lambda: gradients(gpu, True))
    np.testing.assert_array_equal(one, other)
    assert max(map(relative_error, one, gradients(CPU, True))) < 1e-3
    if isinstance(gpu, HostGpu):
        assert not np.array_equal(*both_ways(gpu, lambda: gradients(gpu, False)))


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30, np.inf, np.nan])
def test_the_gradient_of_a_look_up_at_any_scale(gpu, scale):
    rng = np.random.default_rng(0)
    rows, cotangent = rng.integers(-5, 5, 3001), rng.normal(size=(3001, 3)).astype(np.float32) * np.float32(scale)
    expected = np.zeros((5, 3))
    with np.errstate(invalid="ignore"):
        np.add.at(expected, rows, cotangent)

    def gradient():
        with determinism.request(True):
            _, pull = cn.vjp(lambda table: table[rows], cn.zeros((5, 3), device=gpu))
            return pull(cotangent)[0].numpy()

    one, other = both_ways(gpu, gradient)
    np.testing.assert_array_equal(one, other)
    if np.isfinite(scale):
        np.testing.assert_allclose(one, expected, rtol=1e-7)
    else:
        assert not np.isfinite(one).any()


def test_a_named_loss_trains_to_the_same_bits(gpu):
    x = points(gpu)
    config = {key: golden.TRAINING[key] for key in ("encoding", "network")}

    def train():
        trainer = cn.Trainer.from_config(config, 2, 3, precision="float32", deterministic=True, device=gpu)
        history = trainer.fit(100, (x, x[:, [0, 1, 1]]), progress=False)
        assert history[-1] < 0.9 * history[0]
        return np.concatenate([history, weights(trainer)])

    np.testing.assert_array_equal(*both_ways(gpu, train))


def test_a_run_with_look_ups_products_and_every_optimizer_resumes_exactly(gpu, tmp_path):
    count, path = 2 * len(points(gpu)), tmp_path / "run.safetensors"

    def loss(model):
        x, rows = cn.random.uniform(size=(count, 2), device=gpu), cn.random.integers(0, 4, count, device=gpu)
        return cn.mean((model["field"](x) + (x + model["codes"][rows]) @ model["mixer"]) ** 2)

    def start(seed):
        cn.random.seed(seed)
        model = {
            "codes": cn.zeros((4, 2), device=gpu),
            "mixer": cn.ones((2, 3), device=gpu),
            "field": golden_field(gpu, seed=seed, deterministic=True),
        }
        return cn.Trainer(model, loss, EVERYTHING)

    def finish(trainer):
        return np.concatenate([trainer.fit(6, progress=False), weights(trainer)])

    def resume():
        trainer = start(seed=2)
        trainer.load(path)
        return finish(trainer)

    unbroken = start(seed=1)
    unbroken.fit(5, progress=False)
    unbroken.save(path)
    expected = finish(unbroken)
    assert unbroken.model["codes"].numpy().all() and not unbroken.skipped_steps
    for resumed in both_ways(gpu, resume):
        np.testing.assert_array_equal(resumed, expected)
