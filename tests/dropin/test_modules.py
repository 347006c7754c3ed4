"""The modules' attributes and checkpoints, and the ways in which existing projects call them."""

import copy
import inspect
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import cupynn.tinycudann as tcnn
from cupynn.fields.spec.views import blocks
from tests.dropin.configs import HARMONICS, grid, growth, mlp, nerfacto_base, small_field
from tests.torch_bridge.support import Twin, assert_close, model_of, points, trained


def test_signatures():
    def arguments(kind):
        assert issubclass(kind, tcnn.modules.Module)
        parameters = inspect.signature(kind).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert arguments(tcnn.Encoding) == "n_input_dims encoding_config seed=1337 dtype=None"
    assert arguments(tcnn.Network) == "n_input_dims n_output_dims network_config seed=1337"
    assert (
        arguments(tcnn.NetworkWithInputEncoding)
        == "n_input_dims n_output_dims encoding_config network_config seed=1337"
    )


def test_attributes():
    encoding, network = grid(), mlp()
    field = tcnn.NetworkWithInputEncoding(np.int64(3), 5, encoding, network, 7)
    assert (field.n_input_dims, field.n_output_dims, field.seed, field.dtype) == (3, 5, 7, torch.float16)
    assert field.encoding_config is encoding and field.network_config is network
    assert (field.loss_scale, field.jit_fusion, tcnn.supports_jit_fusion()) == (128, False, True)
    assert field.params.dtype == torch.float32 and field.params.is_cuda == torch.cuda.is_available()
    assert "n_input_dims=3, n_output_dims=5, seed=7, dtype=torch.float16, hyperparams={" in repr(field)
    native = field.native_tcnn_module
    assert (native.n_input_dims(), native.n_output_dims(), native.n_params()) == (3, 16, 19_584)
    assert torch.equal(native.initial_params(7), field.params) and native.name() == "NetworkWithInputEncoding"
    with pytest.raises(AttributeError):
        del field.jit_fusion

    harmonics = tcnn.Encoding(3, HARMONICS, dtype=torch.float32)
    assert (harmonics.n_output_dims, harmonics.loss_scale, harmonics.precision.name) == (16, 1, "Fp32")
    assert harmonics.native_tcnn_module.param_precision() is harmonics.precision
    assert harmonics.native_tcnn_module.hyperparams()["degree"] == 4
    assert {key: value.shape for key, value in harmonics.state_dict().items()} == {"params": (0,)}


def test_bad_arguments():
    with pytest.raises(ValueError, match="torch.float32.*got torch.int32"):
        tcnn.Encoding(3, grid(), dtype=torch.int32)
    with pytest.raises(RuntimeError, match="'HashGird'.*did you mean 'HashGrid'"):
        tcnn.Encoding(3, {"otype": "HashGird"})
    with pytest.raises(RuntimeError, match="n_neurons.*got '64'"):
        tcnn.Network(3, 1, mlp("64"))
    with pytest.raises(RuntimeError, match="network_config must be a dict, got None"):
        tcnn.NetworkWithInputEncoding(3, 1, grid(), None)


def test_configs_as_projects_write_them():
    extras = {"start_level": 4, "start_step": 0, "update_steps": 1000, "include_xyz": True, "static": False}
    config = grid(scale=np.float64(2), otype="grid", type="hash", interpolation="linear", **extras)
    before = copy.deepcopy(config)
    three, four = tcnn.Encoding(n_input_dims=3, encoding_config=config), tcnn.Encoding(4, config)
    assert config == before and type(four.n_output_dims) is int and four.n_output_dims == 8
    assert torch.equal(three.params, tcnn.Encoding(3, grid()).params)
    config["n_levels"], three.jit_fusion = 1, True
    assert copy.deepcopy(three).cpu()(torch.rand(2, 3)).shape == (2, 8)
    assert tcnn.Encoding(3, grid(1.0, scale=1)).n_output_dims == 2
    assert model_of(tcnn.Network(3, 1, mlp(activation="Leaky ReLU"))).network.activation.name == "LeakyReLU"


def test_the_sizes_of_nerfactos_and_ngp_pls_modules():
    ngp = grid(16, 19, 16, growth(16, 1024, 16), otype="Grid", type="Hash", interpolation="Linear")
    for module, size in [
        (tcnn.Network(63, 3, mlp(64, 2, output_activation="Sigmoid")), 9216),
        (tcnn.Encoding(3, grid(5, 17, 16, growth(16, 128, 5))), 766_528),
        (tcnn.Encoding(3, grid(5, 17, 16, growth(16, 256, 5))), 860_160),
        (tcnn.Network(10, 1, mlp(16)), 512),
        (tcnn.Encoding(3, {"otype": "Frequency", "n_frequencies": 2}), 0),
        (tcnn.NetworkWithInputEncoding(3, 16, ngp, mlp()), 11_448_112),
        (tcnn.Network(32, 3, mlp(64, 2)), 7168),
        (tcnn.Network(1, 1, mlp(output_activation="Sigmoid")), 2048),
    ]:
        assert module.params.shape == (size,)
    base = nerfacto_base()
    levels = [block for name, block in blocks(model_of(base)).items() if name.startswith("grid")]
    assert [level.shape[0] for level in levels] == [4096, 12_168, 29_792, 79_512, 205_384, *[524_288] * 11]
    assert levels[0].offset == 3072 and base.params.numel() == 12_199_312


def test_a_checkpoint_from_a_scale_one_bit_lower_is_refused():
    scales = 1.2599210498948732, np.nextafter(np.float32(1.2599210498948732), np.float32(0))
    right, other = (tcnn.NetworkWithInputEncoding(3, 16, grid(16, 19, 16, scale), mlp()) for scale in scales)
    with pytest.raises(RuntimeError, match="10495120.*10526448"):
        right.load_state_dict(other.state_dict())


def test_a_state_dict_into_another_seed(place):
    field, x = small_field(place), points(50, device=place)
    other = tcnn.NetworkWithInputEncoding(3, 1, grid(), mlp(activation="Softplus"), seed=1).to(place)
    assert list(field.state_dict()) == ["params"] and not torch.equal(other(x), field(x))
    other.load_state_dict(field.state_dict())
    assert torch.equal(other(x), field(x))
    assert_close(other.cpu()(x.cpu()), field(x), 1e-2)


def test_writes_through_data_are_seen(place):
    torch.manual_seed(0)
    network, x = tcnn.Network(16, 1, mlp(32)).to(place), points(50, 16, device=place)
    for in_place in True, False:
        network(x)
        model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 16, bias=False)).to(place)
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        if in_place:
            network.params.data[:] = weights
        else:
            network.params.data = weights
        assert_close(network(x), model(x)[:, :1], 5e-3)


@pytest.mark.parametrize("cast", ["half", "float", "double"])
def test_casting_changes_the_parameters_and_not_the_outputs(place, cast):
    field, x = getattr(small_field(place), cast)(), points(50, device=place)
    y = field(x)
    y.sum().backward()
    assert y.dtype == torch.float16 and field.params.grad.dtype == getattr(x, cast)().dtype
    assert_close(y, Twin(field)(x), 1e-2)


def test_jit_fusion_chooses_the_formulas_and_copies_keep_it():
    field = tcnn.NetworkWithInputEncoding(3, 1, {**HARMONICS, "degree": 2}, mlp(16, 0, otype="CutlassMLP")).cpu()
    field.params.data = torch.eye(16).flatten()  # The output is the first of the padded features.
    x = torch.rand(1, 3)
    assert field(x).item() == 1
    field.jit_fusion = True
    for module in field, copy.deepcopy(field), pickle.loads(pickle.dumps(field)):
        assert module.jit_fusion and module(x).item() == pytest.approx(0.2821, abs=1e-3)


def test_a_network_that_tiny_cuda_nn_pickled_whole(monkeypatch):
    field, x = small_field("cpu"), torch.rand(5, 3)
    theirs = types.ModuleType("tinycudann.modules")
    theirs.NetworkWithInputEncoding = type("NetworkWithInputEncoding", (nn.Module,), {"__module__": theirs.__name__})
    original = theirs.NetworkWithInputEncoding()
    for name in "n_input_dims n_output_dims encoding_config network_config seed dtype loss_scale params".split():
        setattr(original, name, getattr(field, name))
    monkeypatch.setitem(sys.modules, "tinycudann", types.ModuleType("tinycudann"))
    monkeypatch.setitem(sys.modules, "tinycudann.modules", theirs)
    saved = pickle.dumps(original)
    with pytest.raises(RuntimeError, match="already imported"):
        tcnn.install()
    del sys.modules["tinycudann"]
    tcnn.install()
    assert torch.equal(pickle.loads(saved)(x), field(x))


class Radiance(nn.Module):
    """Uses its parts as nerfacto does."""

    def __init__(self, base, directions, colour):
        super().__init__()
        self.base, self.directions, self.colour = base, directions, colour
        self.shared = nn.Sequential(base)

    def forward(self, x):
        density, features = torch.split(self.shared(x.view(-1, 3)).view(5, 8, -1), [1, 15], -1)
        (normals,) = grad(density, x, torch.ones_like(density), retain_graph=True)
        mask = torch.arange(15, device=x.device) < 10
        inputs = torch.cat([self.directions(x.detach().view(-1, 3)), (features * mask).view(-1, 15)], -1)
        return self.colour(inputs).view(5, 8, -1).to(x) * density.to(x).exp(), normals


def test_a_step_as_nerfacto_takes_it(place):
    base = tcnn.NetworkWithInputEncoding(3, 16, grid(), mlp(activation="Softplus"))
    parts = [
        trained(part, place)
        for part in (base, tcnn.Encoding(3, HARMONICS), tcnn.Network(31, 3, mlp(64, 2, "Tanh", "Sigmoid")))
    ]
    model, twin = Radiance(*parts), Radiance(*map(Twin, parts))
    assert set(model.state_dict()) == {"base.params", "directions.params", "colour.params", "shared.0.params"}
    x, results = points(40, device=place).view(5, 8, 3).requires_grad_(), []
    for module in model, twin:
        colours, normals = module(x)
        tcnn.free_temporary_memory()
        colours.sum().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        results.append((colours, normals, module.base.params.grad, module.colour.params.grad))
    assert_close(*results, 1e-2)
    untouched = twin.base.params.grad == 0
    assert untouched.sum() > 10_000 and not base.params.grad[untouched].any()
    assert base.params.grad.dtype == torch.float32 and model.directions.params.grad.shape == (0,)
    before = base.params.detach().clone()
    torch.optim.Adam(model.parameters(), eps=1e-15).step()
    assert torch.equal(base.params[untouched], before[untouched]) and not torch.equal(base.params, before)
