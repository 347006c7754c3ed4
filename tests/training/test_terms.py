"""A loss's named terms, and a change of optimizer."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.training import terms
from tests.training.support import golden_field, line_batch, line_trainer


def loss(w, scale):
    size = cn.sum(w**2)
    return scale * size + 1, {"size": size, "scale": scale}


@pytest.mark.parametrize("optimizer", [cn.Adam(0.1), cn.optimizers.LBFGS(0.1, history_size=5)], ids=repr)
def test_the_terms_are_those_of_each_steps_loss(device, optimizer, monkeypatch, capsys):
    monkeypatch.setattr(terms, "_PAGE_SIZE", 3)
    trainer = cn.Trainer(cn.ones(3, dtype="float64", device=device), loss, optimizer, has_aux=True)
    value, first = trainer.step(2.0)
    losses = trainer.fit(7, lambda step: (float(step),))
    found = trainer.aux_history
    assert (float(value), float(first["size"])) == (7, 3) and found["scale"].tolist() == list(range(1, 8))
    np.testing.assert_allclose(losses, found["scale"] * found["size"] + 1)
    assert found["size"][-1] < found["size"][0] and f"size {found['size'][-1]:.3g}, scale 7" in capsys.readouterr().err


def test_terms_pass_through_a_check_against_float32(gpu):
    def of_field(field):
        value = cn.mean(field(np.float32([[0.2, 0.7]])) ** 2)
        return value, {"twice": 2 * value}

    trainer = cn.Trainer(golden_field(gpu, "float16"), of_field, has_aux=True)
    trainer._clock.set(499, 0)
    np.testing.assert_allclose(2 * trainer.fit(2, progress=False), trainer.aux_history["twice"])


@pytest.mark.parametrize(
    ("function", "has_aux", "message"),
    [
        (cn.sum, True, "its value and a dict"),
        (lambda w: (cn.sum(w), {"all": w}), True, "'all' must be a scalar"),
        (lambda w: (cn.sum(w), {}), False, "pass has_aux=True"),
        ("L2", True, "a loss of your own"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(function, has_aux, message):
    with pytest.raises(TypeError, match=message):
        cn.Trainer(cn.ones(2, device="cpu"), function, has_aux=has_aux).step()


def test_a_new_optimizer_starts_its_schedule_while_the_counts_go_on(device):
    trainer, batch = line_trainer(device), line_batch(np.random.default_rng(0))
    new = cn.optimizers.SGD(cn.CosineDecay(0.2, 0, 4))

    def batches(step):
        if step == 3:
            trainer.optimizer = new
        return *batch, np.nan if step == 1 else 1.0

    losses = trainer.fit(5, batches, progress=False)
    assert (trainer.steps, trainer.skipped_steps, len(losses), trainer.optimizer) == (5, 1, 5, new)
    assert trainer.learning_rate == pytest.approx(0.1) and losses[4] < losses[3] < losses[2]
