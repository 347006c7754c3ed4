"""The module among the rest of PyTorch: moving, saving, hooks, modes and bad arguments."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import cupynn as cn
import cupynn.torch
from cupynn.torch import Field, queries
from tests.older import has
from tests.torch_bridge.support import (
    HAS_GPU,
    Twin,
    assert_close,
    assert_matches_twin,
    eikonal,
    points,
    slope,
    smooth_field,
    trained,
)

GRID = {"otype": "HashGrid", "n_levels": 4, "log2_hashmap_size": 12, "base_resolution": 4}


def test_it_starts_as_the_field_of_arrays_does():
    arguments = (
        3,
        1,
        cn.HashGrid(n_levels=2, log2_hashmap_size=8, include_input=True),
        cn.MLP(16, 2, bias=True, init="sphere"),
    )
    module, field = Field(*arguments, seed=5), cn.Field(*arguments, seed=5, device="cpu")
    assert module.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert [name for name, _ in module.named_parameters()] == list(module.state_dict()) == ["params"]
    np.testing.assert_array_equal(module.params.detach().cpu(), field.params.numpy())
    for name in "n_input_dims", "n_output_dims", "n_params", "precision", "deterministic", "max_level", "metadata":
        assert getattr(module, name) == getattr(field, name)
    assert {name for name in dir(field) if not name.startswith("_")} <= set(dir(module))
    assert repr(module).startswith("Field(3, 1, encoding=HashGrid(")


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 1e-2), ("bfloat16", 8e-2), ("float32", 1e-5)])
def test_every_precision_gives_float32_even_under_autocast(place, precision, tolerance):
    field, x = smooth_field(place, precision), points(100, device=place)
    with torch.autocast(place.type, torch.float16 if has("torch", "2.3") else torch.bfloat16):
        results = field.value_and_grad(x)
    assert {part.dtype for part in results} == {torch.float32}
    y = Twin(field)(x.requires_grad_())
    assert_close(results, (y, slope(y[:, 0], x)), tolerance)


@pytest.mark.parametrize("n_inputs", [1, 5, 6, 7])
def test_grids_of_unusual_dimension(n_inputs):
    field = trained(Field(n_inputs, encoding=GRID), "cpu")
    assert field.n_params == {1: 128, 5: 26_624, 6: 32_768, 7: 32_768}[n_inputs]
    assert_matches_twin(field, lambda module: module(points(20, n_inputs, device="cpu")), 1e-6)


def test_biases_skips_and_weight_norm_equal_the_same_torch_model(place):
    network = cn.MLP(64, 4, cn.Softplus(100), bias=True, skips=(2,), weight_norm=True, init="sphere")
    field, x = Field(3, 1, network=network, precision="float32", device=place), points(50, device=place)
    params = field.params.detach().double().requires_grad_()
    views, inputs = field.views(params), x.double().requires_grad_()
    hidden = features = F.pad(inputs, (0, 13), value=1)
    for layer in (f"layer{index}" for index in range(5)):
        weight = views[f"{layer}.weight"]
        if layer == "layer2":
            weight, hidden = torch.cat([weight, views["layer2.skip"]], 1), torch.cat([hidden, features], 1)
        if layer in ("layer0", "layer2"):  # The sphere's weights for the padding are constants.
            weight = torch.cat([weight[:, :-13], weight[:, -13:].detach()], 1)
        y = F.linear(hidden, views[f"{layer}.gain"][:, None] * F.normalize(weight), views[f"{layer}.bias"])
        hidden = F.softplus(y, beta=100)
    actual, gradient = field.value_and_grad(x)
    assert_close(actual, y, 1e-4)
    assert_close(grad(eikonal(gradient), field.params), grad(eikonal(slope(y, inputs)), params), 1e-3)


def test_the_laplacian_of_a_siren():
    network = cn.MLP(256, 3, cn.Sine(30), bias=True, init="siren")
    field, x = Field(2, 1, network=network, device="cpu"), points(10, 2, device="cpu").requires_grad_()
    gradient = slope(Twin(field)(x), x)
    assert_close(field.value_grad_laplacian(x)[2], sum(slope(gradient[:, d], x)[:, d] for d in range(2)), 1e-3)


def test_views_share_memory_and_gradients():
    field = smooth_field("cpu")
    level = field.views()["grid0.level1"]
    level.sum().backward()
    assert field.params.grad.sum() == level.numel() == 64
    with torch.no_grad():
        level.zero_()
    assert torch.equal(field.params == 0, field.params.grad == 1)


def test_max_level(field, x):
    whole = field(x).detach()
    field.max_level = 1
    assert_matches_twin(field, lambda module: [module(x), *grad(module(x).sum(), module.params)])
    assert not torch.equal(field(x), whole)
    field.max_level = None
    y = field(x)
    field.max_level = 2  # No change, so the pending backward pass is not disturbed.
    y.sum().backward()
    assert torch.equal(y, whole)
    with pytest.raises(ValueError, match="max_level must be a number"):
        field.max_level = -1
    with pytest.raises(ValueError, match="no grid"):
        Field(3, encoding=cn.Frequency()).max_level = 1


def test_parameters_that_are_strided_or_unaligned(field, x):
    for stored in F.pad(field.params, (1, 0))[1:], field.params.repeat_interleave(2)[::2]:
        assert_close(field(x, stored), Twin(field)(x))


def test_copies_are_equal_and_independent(field, x):
    field.max_level, field.metadata = 1, {"step": 3}
    expected = field(x)
    for other in copy.deepcopy(field), pickle.loads(pickle.dumps(field)):
        assert torch.equal(other(x), expected) and other.metadata == {"step": 3}
        other.max_level = 2
        other.params.data.zero_()
        assert torch.equal(field(x), expected)


def test_a_pickle_of_format_version_1():
    field, x = torch.load(Path(__file__).with_name("field_v1.pt"), weights_only=False), points(5, device="cpu")
    expected = smooth_field("cpu", "float32")
    expected.max_level = 1
    assert_close(field(x), Twin(expected)(x), 1e-6)
    field.max_level = expected.max_level = 0.5
    assert_close(field(x), Twin(expected)(x), 1e-6)
    field._spec = field._spec.replace('"version": 1', '"version": 3')
    with pytest.raises(ValueError, match="version 3.*up to 2"):
        pickle.loads(pickle.dumps(field))


def test_files_pass_between_the_two_kinds_of_field(field, x, tmp_path):
    field.max_level, path = 1, tmp_path / "field.safetensors"
    field.save(path, {"step": 3})
    plain = cn.load(path, "cpu")
    assert_close(torch.from_dlpack(plain(x.detach().cpu())), field(x))
    plain.save(path)
    back = cupynn.torch.load(path, x.device)
    assert torch.equal(back(x), field(x)) and back.metadata == {"step": 3} and back.params.requires_grad


def test_moving_and_casting(place):
    field, x = smooth_field(place, "float32"), points(7, device="cpu")
    field.max_level = 1
    expected, state = field(x.to(place)), copy.deepcopy(field.state_dict())
    assert_close(field.cpu()(x), expected, 1e-5)
    assert field.to("meta").value_and_grad(x.to("meta"))[1].shape == (7, 3)
    assert torch.equal(field(x.to(place), state["params"]), expected)
    field.to_empty(device=place).load_state_dict(state)
    assert torch.equal(field.double()(x.to(place)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(field, x, reentrant):
    checkpoint(lambda z: eikonal(field.value_and_grad(z)[1]) + field(z).sum(), x, use_reentrant=reentrant).backward()
    twin = Twin(field)
    assert_close((x.grad, field.params.grad), grad(eikonal(slope(twin(x)[:, 0], x)) + twin(x).sum(), (x, twin.params)))


def test_double_backward_through_a_checkpoint(field, x):
    def gradient(module):
        return grad(eikonal(slope(checkpoint(module, x, use_reentrant=False)[:, 0], x)), module.params)

    assert_matches_twin(field, gradient)


def test_hooks(field, x):
    def gradients(module):
        module.register_forward_pre_hook(lambda _, args: args[0] * 0.5)
        module.register_forward_hook(lambda _, args, y: y.sin())
        module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
        module.params.register_hook(torch.neg)
        return grad(module(x).sum(), (x, module.params))

    assert_matches_twin(field, gradients)


def test_inference_mode_leaves_nothing_that_training_trips_on(field, x):
    queries._one_hots.clear()
    with torch.inference_mode():
        field.max_level = 1
        expected = field.value_and_grad(x + 0)
    assert not expected[1].requires_grad
    assert_close(field.value_and_grad(x), expected)
    eikonal(field.value_and_grad(x)[1]).backward()
    assert field.params.grad.any()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode(field, x):
    with torch.autograd.detect_anomaly():
        eikonal(slope(field(x)[:, 0], x)).backward()
        with pytest.raises(RuntimeError, match="PrimitiveCallBackward.*nan"):
            y = field(x)
            y.backward(torch.full_like(y, torch.nan))


def test_errors_name_what_came_and_what_was_expected():
    field, x, other = smooth_field("cpu"), torch.rand(8, 3), "cuda" if HAS_GPU else "meta"
    for arguments, error, message in [
        ((torch.rand(8, 4),), ValueError, r"\(\.\.\., 3\), got \(8, 4\)"),
        ((torch.tensor(1.0),), ValueError, r"\(\.\.\., 3\), got \(\)"),
        ((x.long(),), TypeError, "floating-point dtype, got torch.int64"),
        ((x.cfloat(),), TypeError, "floating-point dtype, got torch.complex64"),
        ((x.to_sparse(),), TypeError, "dense tensor, got torch.sparse_coo"),
        ((x.numpy(),), TypeError, "torch.Tensor, got ndarray"),
        ((x.to(other),), ValueError, f"on cpu.*on {other}"),
        ((x, torch.rand(5)), ValueError, f"{field.n_params} parameters.*got 5"),
        ((x, [1.0]), TypeError, "parameters in a torch.Tensor, got list"),
    ]:
        with pytest.raises(error, match=message):
            field(*arguments)
    with pytest.raises(ValueError, match="output must be .* to 1, got 2"):
        field.value_and_grad(x, output=2)
    with pytest.raises(ValueError, match="n_level.*did you mean 'n_levels'"):
        Field(3, encoding={"otype": "HashGrid", "n_level": 2})


def test_importing_cupynn_does_not_import_torch():
    code = "import sys, cupynn, cupynn.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


def test_a_count_skips_the_later_points(field, x):
    def gradients(x, **count):
        y, slope = field.value_and_grad(x, **count)
        return torch.autograd.grad(y.sum() + slope.square().sum(), field.params)[0]

    for count in 4, torch.tensor(4, device=x.device):
        torch.testing.assert_close(gradients(x, count=count), gradients(x[:4]))
        assert not field(x, count=count)[4:].any()
    with pytest.raises(ValueError, match="count"):
        field(x, count=torch.ones(1))
