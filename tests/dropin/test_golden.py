"""The drop-in against what tiny-cuda-nn's own modules computed."""

import numpy as np
import pytest
import torch
from torch.autograd import grad

import cupynn as cn
import cupynn.tinycudann as tcnn
from tests.fields.test_golden import across_the_kink, has_second_order, tolerances
from tests.golden import CASES, RELU_FLIPS, relative_error

# The host build takes seconds for each kernel, so only a real GPU runs every case.
ON_THE_HOST = ("grid_half", "field_one_blob_64_jit")
RUNS = [
    pytest.param(
        name,
        place,
        place,
        id=f"{name}-{place}",
        marks=[pytest.mark.gpu] * (place == "kernels" and name not in ON_THE_HOST),
    )
    for name in CASES
    for place in ("numpy", "kernels")
]


def build(case):
    if case.network is None:
        module = tcnn.Encoding(case.n_input_dims, case.encoding, dtype=getattr(torch, case.dtype))
    elif case.encoding is None:
        module = tcnn.Network(case.n_input_dims, case.n_output_dims, case.network)
    else:
        module = tcnn.NetworkWithInputEncoding(case.n_input_dims, case.n_output_dims, case.encoding, case.network)
    module.jit_fusion = case.jit_fusion
    return module


def as_numpy(tensors):
    return [tensor.detach().float().cpu().numpy() for tensor in tensors]


@pytest.mark.parametrize(("name", "place", "back_end"), RUNS, indirect=["place"])
def test_recording(name, place, back_end, gpu):
    case, recorded = CASES[name], CASES[name].arrays()
    module = build(case).to(place)
    assert (module.params.numel(), module.n_output_dims) == (case.n_params, case.n_output_dims)
    np.testing.assert_array_equal(as_numpy([module.params])[0][recorded["init_index"]], recorded["init_value"])
    module.load_state_dict({"params": torch.from_numpy(case.params())})
    rounding = 1e-3 if case.dtype == "float16" else 3e-7

    def tensor(array, dtype=torch.float32):
        return torch.tensor(array, dtype=dtype, device=place, requires_grad=True)

    def gradients(x, dy):
        x = tensor(x)
        y = module(x)
        assert y.dtype == module.dtype == getattr(torch, case.dtype)
        return as_numpy([y, *grad(y, (x, module.params), tensor(dy, y.dtype))])

    x, dy = recorded["x"], recorded["dy"]
    y, dx, dparams = gradients(x, dy)
    if case.network and "ReLU" in case.network["activation"] and "dx" in recorded:
        errors = np.linalg.norm(dx - recorded["dx"], axis=1) / np.linalg.norm(recorded["dx"], axis=1)
        flipped = np.flatnonzero(errors > 1e-2)
        assert len(flipped) <= 1 + (name in RELU_FLIPS)
        for row in flipped:
            field = cn.Field(*case.field_arguments(), device=gpu if back_end == "kernels" else "cpu")
            field.params = case.params()
            x[row] = across_the_kink(field, x[row], dy[row], recorded["dx"][row])
        _, dx, dparams = gradients(x, dy)
    for key, actual, tolerance in zip(("y", "dx", "dparams"), (y, dx, dparams), tolerances(case), strict=True):
        if key in recorded:
            assert relative_error(actual, recorded[key]) <= 1.05 * tolerance + rounding, key

    if has_second_order(name):
        x, dy = tensor(x), tensor(dy)
        (dx,) = grad(module(x), x, dy, create_graph=True)
        second = as_numpy(grad(dx, (x, module.params, dy), tensor(recorded["u"])))
        for key, actual in zip(("ddx", "ddparams", "ddy"), second, strict=True):
            assert relative_error(actual, recorded[key]) <= 1.8e-7 + rounding, key
