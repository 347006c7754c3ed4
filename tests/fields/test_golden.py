"""`Field` against what tiny-cuda-nn computed."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from tests.golden import CASES, FOLDER, RELU_FLIPS, TRAINING, load, relative_error

# The host build takes seconds for each kernel, so only a real GPU runs every case.
ON_THE_HOST = {
    "grid_3d_smoothstep", "grid_tiled", "grid_half", "composite_product", "nrc", "spherical_harmonics_8",
    "one_blob_64", "mlp_width_64", "cutlass_sine", "field_composite", "field_grid_cutlass", "field_frequency",
}  # fmt: skip
# For these the GPU's exp2 gave some levels a scale one bit away from the host's.
ONE_BIT_OFF = ("grid_ngp", "grid_cube_root_scale")
RUNS = [
    pytest.param(name, device, marks=[pytest.mark.gpu] * (device == "kernels" and name not in ON_THE_HOST))
    for name in CASES
    for device in ("numpy", "kernels")
]


def tolerances(case):
    """For y, dx and dparams: the recording's own distance from the formulas in float64."""
    if case.network:
        return (1.7e-3, 1.2e-3, 2.3e-3) if case.name in RELU_FLIPS else (2.4e-3, 9.3e-4, 1.1e-3)
    if case.name in ONE_BIT_OFF:
        return 1.7e-5, 1.2e-5, 1.5e-5
    if case.name == "grid_half":
        return 4.8e-4, 6.8e-8, 4.2e-4
    if case.name == "frequency":
        return 2.3e-6, 4.5e-6, 0
    return (1.1e-7, 1.0e-7, 8.8e-8) if case.name.startswith("grid") else (8.4e-7, 1.5e-7, 8.2e-8)


def own_rounding(field):
    """What the field's arithmetic may add to that."""
    return 1e-3 if field.precision == "float16" and field.device is not CPU else 3e-7


def has_second_order(name):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return "ddx" in arrays


def build(case, device):
    return cn.Field(*case.field_arguments(), device=device)


def gradients(field, x, dy):
    y, pull = cn.vjp(field, cn.asarray(x, device=field.device), field.params)
    return [array.numpy() for array in (y, *pull(cn.asarray(dy, np.float32, field.device)))]


def across_the_kink(field, x, dy, dx):
    """A point within half rounding of `x` whose gradient is the recorded one, because one ReLU has switched."""
    steps = np.random.default_rng(0).uniform(-1, 1, (512, len(x))) * np.geomspace(1e-5, 1e-3, 512)[:, None]
    nearby = (x + steps).astype(np.float32)
    errors = np.linalg.norm(gradients(field, nearby, np.tile(dy, (512, 1)))[1] - dx, axis=1)
    matches = errors < 5e-3 * np.linalg.norm(dx)
    assert matches.any(), "no ReLU near its kink explains this row"
    return nearby[matches.argmax()]


@pytest.mark.parametrize("name", CASES)
def test_sizes_and_initial_values_are_exact(name):
    case, recorded = CASES[name], CASES[name].arrays()
    field = build(case, CPU)
    assert (field.n_params, field.n_output_dims) == (case.n_params, case.n_output_dims)
    np.testing.assert_array_equal(field.params.numpy()[recorded["init_index"]], recorded["init_value"])


def test_every_initial_value_of_a_small_field_is_exact():
    arguments = [TRAINING[key] for key in ("n_input_dims", "n_output_dims", "encoding", "network")]
    field = cn.Field(*arguments, seed=2150097757, device=CPU)  # What tiny-cuda-nn's trainer makes of 1337.
    np.testing.assert_array_equal(field.params.numpy(), load("training")["trainer_init"])


@pytest.mark.parametrize(("name", "device"), RUNS, indirect=["device"])
def test_values_and_gradients(name, device):
    case, recorded = CASES[name], CASES[name].arrays()
    field, x, dy = build(case, device), recorded["x"], recorded["dy"]
    field.params = case.params()
    y, dx, dparams = gradients(field, x, dy)

    if case.network and "ReLU" in case.network["activation"] and "dx" in recorded:
        errors = np.linalg.norm(dx - recorded["dx"], axis=1) / np.linalg.norm(recorded["dx"], axis=1)
        flipped = np.flatnonzero(errors > 1e-2)
        # Half arithmetic of our own may flip a ReLU too, or the same one as the recording's did.
        assert len(flipped) == (name in RELU_FLIPS) if device is CPU else len(flipped) <= 1 + (name in RELU_FLIPS)
        for row in flipped:
            x[row] = across_the_kink(field, x[row], dy[row], recorded["dx"][row])
        _, dx, dparams = gradients(field, x, dy)

    for key, actual, tolerance in zip(("y", "dx", "dparams"), (y, dx, dparams), tolerances(case), strict=True):
        if key in recorded:  # The tolerances have two digits.
            assert relative_error(actual, recorded[key]) <= 1.05 * tolerance + own_rounding(field), key


@pytest.mark.parametrize(
    ("name", "device"), [run for run in RUNS if has_second_order(run.values[0])], indirect=["device"]
)
def test_second_derivatives(name, device):
    case, recorded = CASES[name], CASES[name].arrays()
    field = build(case, device)
    x, params, dy, u = (
        cn.asarray(a, np.float32, device) for a in (recorded["x"], case.params(), recorded["dy"], recorded["u"])
    )
    _, pull = cn.vjp(lambda x, params, dy: cn.vjp(lambda x: field(x, params), x)[1](dy)[0], x, params, dy)
    for key, actual in zip(("ddx", "ddparams", "ddy"), pull(u), strict=True):
        assert relative_error(actual.numpy(), recorded[key]) <= 1.8e-7 + own_rounding(field), key
