import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from tests import golden
from tests.golden import relative_error
from tests.training.support import golden_field

NAMES = golden.TRAINING["losses"]


def gradient_of_a_step(field, loss, *args, **kwargs):
    """SGD with a huge rate leaves nothing but the gradient."""
    before = field.params.numpy()
    value = cn.Trainer(field, loss, cn.optimizers.SGD(2.0**20, l2_reg=0)).step(*args, **kwargs)
    return float(value), (before - field.params.numpy()) / 2.0**20


@pytest.mark.parametrize("with_pdf", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_step_matches_the_recordings(device, name, with_pdf):
    arrays, key = golden.load("training"), name + "_pdf" * with_pdf
    field = golden_field(device)  # In float16, one ReLU of this batch rounds to the other side of zero.
    field.params = arrays["params"]
    value, gradient = gradient_of_a_step(
        field, name, arrays["x"], arrays["target"], pdf=arrays["pdf"] if with_pdf else None
    )
    assert value == pytest.approx(arrays[f"loss_{key}"].item(), rel=1e-3)
    assert relative_error(gradient, arrays[f"dparams_{key}"]) < 1.5e-3


@pytest.mark.parametrize("name", NAMES)
def test_the_functions_match_the_recordings(name):
    arrays, loss = golden.load("training"), getattr(cn.losses, name)()
    prediction = cn.asarray(arrays["prediction"], device=CPU)
    for key, pdf in (name, None), (f"{name}_pdf", arrays["pdf"]):
        assert float(loss(prediction, arrays["target"], pdf)) == pytest.approx(arrays[f"loss_{key}"].item(), rel=2e-6)


@pytest.mark.parametrize("name", NAMES)
def test_fused_losses_match_the_functions(gpu, name):
    """On a bare grid with eight outputs, leading axes, a strided target and one column of densities."""
    rng, results = np.random.default_rng(0), []
    x, target, pdf = rng.random((3, 11, 2)), rng.uniform(0.1, 1, (8, 11, 3)), rng.uniform(0.5, 2, (3, 11))
    for device in gpu, CPU:
        field = cn.Field(
            2,
            None,
            cn.HashGrid(n_levels=1, n_features_per_level=8, base_resolution=3),
            precision="float32",
            device=device,
        )
        field.params = np.random.default_rng(1).uniform(0.1, 1, field.n_params)
        results.append(gradient_of_a_step(field, name, x, cn.asarray(target, np.float32, device).T, pdf))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert relative_error(results[0][1], results[1][1]) < 1e-5


def test_luminance_adds_the_second_three_outputs_and_is_constant():
    p, t = np.arange(1.0, 8.0)[None], np.zeros((1, 7))
    normaliser = (0.299 * 5 + 0.587 * 7 + 0.114 * 9) ** 2 + 0.01
    gradient = cn.grad(cn.losses.relative_l2_luminance)(cn.asarray(p, device=CPU), t)
    np.testing.assert_allclose(gradient.numpy(), 2 * p / normaliser / 7)


def test_absolute_losses_rise_from_zero_and_pass_on_nan(device):
    gradient = cn.grad(cn.losses.l1)(cn.asarray([1.0, 0.0, -1.0, 0.0], device=device), [0, 0, 0, np.nan])
    np.testing.assert_array_equal(gradient.numpy(), [0.25, 0.25, -0.25, np.nan])


def test_a_loss_is_named_in_many_ways():
    arrays = golden.load("training")
    forms = "relativel2", "relative_l2", {}, {"otype": "RelativeL2"}, cn.losses.RelativeL2, cn.losses.relative_l2
    forms += (lambda field, x, target: cn.losses.relative_l2(field(x), target),)
    assert len({gradient_of_a_step(golden_field(CPU), form, arrays["x"], arrays["target"])[0] for form in forms}) == 1


def test_replays_of_a_named_loss_and_an_empty_batch(gpu):
    arrays, histories = golden.load("training"), []
    for device in gpu, CPU:
        field = golden_field(device, "float16")
        field.params = arrays["params"]
        trainer = cn.Trainer(field, "RelativeL2", cn.optimizers.SGD(0.5))
        x, target = (cn.asarray(arrays[key], device=device) for key in ("x", "target"))
        batches = [(x, target)] * 3 + [(x[:0], target[:0])] * 2 + [(x, target * np.nan), (x, target)]
        histories.append(trainer.fit(7, batches, progress=False))
        assert trainer.skipped_steps == 1
    np.testing.assert_allclose(*histories, rtol=2e-3)
    assert histories[0][3] == 0


def test_mistakes_in_a_batch_are_named(device):
    trainer, x = cn.Trainer(golden_field(device), "L2"), np.zeros((5, 2))
    for args, error, message in [
        ((x,), TypeError, "takes x, target and optionally pdf"),
        ((x.T, np.zeros((5, 3))), ValueError, r"x of shape \(..., 2\), got \(2, 5\)"),
        ((x, np.zeros(5)), ValueError, r"target of the prediction's shape, \(5, 3\), got \(5,\)"),
        ((x, np.zeros((5, 3)), np.ones((5, 2))), ValueError, r"pdf of .* got \(5, 2\)"),
    ]:
        with pytest.raises(error, match=message):
            trainer.step(*args)
    assert trainer.steps == 0
    with pytest.raises(ValueError, match="at least 3 outputs"):
        cn.losses.relative_l2_luminance(cn.asarray(x, device=device), x)
