"""Sizes past 32 bits, and a long run. The field of more than 2^31 parameters is in fields/test_field_state.py."""

import gc
import sys

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.cuda.kernels import SCRATCH_BYTES
from cupynn.runtime import primitive
from tests.golden import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.large]

SLACK_BYTES = 64 * 2**20


@pytest.fixture(autouse=True)
def memory_for_the_next_test(gpu):
    yield
    gc.collect()
    gpu.release_unused()


def vjp(field, x, weights):
    """The outputs, and a function for the gradients of their sum, in which each row has a weight."""
    y, pull = cn.vjp(field, x, field.params)
    return y, lambda: pull(cn.broadcast_to(weights, y.shape))


@pytest.mark.parametrize(
    ("head", "batch"),
    [({"n_output_dims": 16, "network": cn.MLP(64, 1)}, 12_582_912), ({}, 2**26 + 1)],
    ids=["a radiance field", "over 2^31 outputs"],
)
def test_a_huge_batch_takes_bounded_scratch_and_ends_with_the_right_rows(gpu, head, batch):
    field = cn.Field(3, encoding=cn.HashGrid(max_resolution=2048), device=gpu, **head)
    field.params = np.random.default_rng(0).uniform(-0.5, 0.5, field.n_params)
    x, weights = cn.random.uniform(size=(batch, 3), device=gpu), cn.zeros((batch, 1), device=gpu)
    weights[-1000:] = 1.0

    def within_budget(compute, result_bytes):
        gpu.release_unused()
        before = gpu.reserved_bytes()
        result = compute()
        assert gpu.reserved_bytes() - before <= result_bytes + SCRATCH_BYTES + SLACK_BYTES
        return result

    y, pull = within_budget(lambda: vjp(field, x, weights), 4 * batch * field.n_output_dims)
    dx, dparams = within_budget(pull, 4 * (x.size + field.n_params))
    y_alone, pull_alone = vjp(field, x[-1000:], weights[-1000:])
    for actual, expected in zip((y[-1000:], dx[-1000:], dparams), (y_alone, *pull_alone()), strict=True):
        assert expected.numpy().any() and relative_error(actual.numpy(), expected.numpy()) < 1e-2
    y[-1, -1] = 1e6
    assert float(cn.max(y)) == 1e6


def test_a_soak_of_100_000_steps_with_random_batch_sizes(gpu, monkeypatch):
    """Stretches whose size changes at every step, which run from formulas, alternate with steady, recorded ones."""
    monkeypatch.setattr(primitive, "MOST_PLANS", 64)  # Few such steps make a plan, and a filling cache is no leak.
    field = cn.Field(3, 4, cn.HashGrid(log2_hashmap_size=15), cn.MLP(n_neurons=64, n_hidden_layers=1), device=gpu)
    trainer, rng = cn.Trainer(field, "L2", cn.Adam(1e-3)), np.random.default_rng(0)
    points = rng.random((2**16, 3), np.float32)
    x, target = (cn.asarray(values, device=gpu) for values in (points, points[:, [0, 1, 2, 0]].copy()))
    batches = [(x[:size], target[:size]) for size in rng.integers(1, 2**16, 4096).tolist()]
    losses, reserved, host_blocks = np.empty((100, 1000)), [], []
    for stretch in losses:
        steady, *changing = rng.integers(len(batches), size=401).tolist()
        stretch[:] = trainer.fit(1000, [batches[index] for index in changing + [steady] * 600], progress=False)
        reserved.append(gpu.reserved_bytes())
        host_blocks.append(sys.getallocatedblocks())
    assert (trainer.steps, trainer.skipped_steps) == (100_000, 0)
    assert np.isfinite(losses).all() and np.isfinite(field.params.numpy()).all()
    assert np.median(losses[-1]) < losses[0, 0] / 100
    assert max(reserved[50:]) <= max(reserved[:50]) + SLACK_BYTES
    assert min(host_blocks[-10:]) <= max(host_blocks[:50]) + 10_000
