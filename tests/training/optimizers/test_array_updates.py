"""SOAP, optimizers of the user's own, those for named blocks, and clipping."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.training.optimizers import EMA, SGD, SOAP, Batched, ByName, Composite, Custom
from tests.training.support import PlainLine, line, line_batch, line_loss


def adam(weights, gradient, state, rate, step):
    first, second = 0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient**2
    return weights - rate * first / (1 - 0.9**step) / (cn.sqrt(second / (1 - 0.999**step)) + 1e-8), (first, second)


def test_adam_written_by_a_user_is_ours_also_when_wrapped_and_when_a_step_is_skipped(device):
    def run(optimizer):
        trainer, rng = cn.Trainer(line(device), line_loss, EMA(Batched(optimizer, 2))), np.random.default_rng(0)
        trainer.fit(9, lambda step: (*line_batch(rng), np.nan if step == 3 else 1.0), progress=False)
        return np.hstack([part.numpy() for part in trainer.inference_model().values()])

    rate = cn.CosineDecay(0.1, 0.01, 5)
    np.testing.assert_allclose(run(Custom(adam, 2, rate)), run(cn.Adam(rate)), rtol=1e-4)


def test_a_state_may_be_the_old_weights(device):
    w = cn.ones(2, device=device)
    cn.Trainer(w, cn.sum, Custom(lambda w, g, state, *_: (w + state[0], (w,)), 1)).fit(6, progress=False)
    assert w.tolist() == [13, 13]


@pytest.mark.parametrize("update", [lambda w, *_: w, lambda w, *_: (w, ()), lambda w, *_: (w, (cn.sum(w),))])
def test_an_update_of_the_wrong_form_is_refused(update):
    with pytest.raises(TypeError, match="Custom's update must return"):
        cn.Trainer(cn.ones(2, device="cpu"), cn.sum, Custom(update, 1)).step()


def test_soap_does_not_care_how_a_problem_is_turned(device):
    """Adam does care. The problem is a quadratic whose curvatures differ a millionfold."""
    rng = np.random.default_rng(0)
    first, scales = rng.normal(size=(4, 4)), np.outer(*[np.logspace(0, 3, 4)] * 2)
    turns = [np.linalg.qr(rng.normal(size=(4, 4)))[0] for _ in range(2)]

    def run(optimizer, left, right):
        w = cn.asarray(left.T @ first @ right.T, "float64", device)
        left, right, factors = (cn.asarray(each, "float64", device) for each in (left, right, scales))
        trainer = cn.Trainer(w, lambda w: cn.sum(factors * (left @ w @ right) ** 2), optimizer)
        return trainer.fit(12, progress=False)

    soap = SOAP(0.1, epsilon=1e-2, precondition_frequency=3)
    losses = run(soap, *turns)
    np.testing.assert_allclose(losses, run(soap, np.eye(4), np.eye(4)), rtol=1e-4)
    assert losses[-1] < losses[0] / 3


def changes(model, optimizer, loss, blocks):
    before = {name: block.numpy() for name, block in blocks.items()}
    cn.Trainer(model, loss, optimizer).step()
    return {name: round(float(abs(block.numpy() - before[name]).max()), 4) for name, block in blocks.items()}


@pytest.mark.parametrize("prefix", ["", "net."])
def test_the_longest_name_decides_a_blocks_optimizer(prefix):
    field = cn.Field(2, 1, cn.HashGrid(n_levels=11, log2_hashmap_size=4), cn.MLP(8, 1, bias=True), device="cpu")
    rates = {"layer0": cn.Adam(0.1), "layer0.bias": None, "grid0.level1": cn.Adam(0.3), "layer1.weight": cn.Adam(0.4)}
    optimizer = EMA(ByName({prefix + name: each for name, each in rates.items()}, cn.Adam(0.02), learning_rate=0.5))
    model = {"first": cn.ones(3, device="cpu"), "net": field} if prefix else field
    found = changes(model, optimizer, lambda model: cn.sum((model["net"] if prefix else model).params), field.views())
    assert found == dict.fromkeys(found, 0.01) | {
        "layer0.weight": 0.05,
        "layer0.bias": 0,
        "grid0.level1": 0.15,
        "layer1.weight": 0.2,
    }


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (ByName({"slop": SGD()}), "no part or block called 'slop'.*slope"),
        (Composite([ByName({})], [3]), "cannot be nested"),
    ],
)
def test_a_name_that_fits_nothing_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        cn.Trainer(line("cpu"), line_loss, optimizer)


@pytest.mark.parametrize("most", [0.05, 1e3])
def test_a_gradient_is_clipped_by_its_length_over_all_parts(device, most):
    trainer, plain = cn.Trainer(line(device), line_loss, SGD(0.1, l2_reg=0), clip_norm=most), PlainLine()
    for batch in (line_batch(np.random.default_rng(seed)) for seed in range(4)):
        trainer.step(*batch)
        error = batch[0] @ plain.slope + plain.offset - batch[1]
        length = np.hypot(np.linalg.norm(2 * error @ batch[0] / len(error)), 2 * error.mean())
        plain.step(*batch, min(1, most / length))
    plain.check(trainer.model)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_clipped_run_goes_on_after_a_skipped_step(device, bad):
    w = cn.ones(1, device=device)
    trainer = cn.Trainer(w, lambda w, scale: scale * cn.sum(w), SGD(0.125, l2_reg=0), clip_norm=1)
    trainer.fit(5, lambda step: (bad if step == 1 else 4.0,), progress=False)
    assert (trainer.skipped_steps, w.tolist()) == (1, [0.5])


def test_an_update_that_writes_in_place_is_refused(device):
    def update(weights, gradient, state, rate, step):
        state[0][:1] += gradient[:1]
        return weights - rate * state[0], state

    with pytest.raises(ValueError, match="must not write into its arguments"):
        cn.Trainer(cn.ones(2, device=device), cn.sum, Custom(update, 1)).step()
