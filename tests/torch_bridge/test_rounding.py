"""The modules say when 16 bits spoil their results or their training."""

import copy
import warnings

import pytest
import torch

import cupynn as cn
import cupynn.tinycudann as tcnn
from cupynn.torch import Field, backend, rounding
from tests.torch_bridge.support import Twin, assert_close, eikonal, points, slope, trained, watch_runs

NETWORK = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 2}


def new_field(device, **options):
    return trained(Field(3, 1, None, cn.MLP(16, 2, "ReLU", bias=True, **options)), device)


def messages(work, times=5):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(times):
            work()
    return [str(warning.message) for warning in caught if "this module" in str(warning.message)]


def test_a_call_that_adds_to_a_total_is_compared_on_its_own(kernels):
    """Only the first of the two calls is compared, and the other one has spoiled the total before its turn."""
    field, x = new_field(kernels), points(9, device=kernels)
    field(x)
    assert not messages(lambda: (field(x).sum() + field(x).sum() * torch.inf).backward(), 1)
    assert not field.params.grad.isfinite().all()


@pytest.mark.parametrize("calls", [1, 2])
def test_a_parameter_gradient_that_alone_overflows(kernels, calls):
    """The last two layers are large, and the first is so small that the values stay in range."""
    field, x = trained(Field(3, 1, None, cn.MLP(16, 2, "ReLU")), kernels), points(9, device=kernels)
    with torch.no_grad():
        for name, view in field.views().items():
            view *= 1e-3 if name == "layer0.weight" else 1e4
    assert not messages(lambda: field(x), 1)
    (said,) = messages(lambda: sum(field(x).sum() for _ in range(calls)).backward(), 1)
    assert "overflows" in said


def test_float32_runs_in_slices_and_makes_no_parameter_gradient(kernels, monkeypatch):
    """A wrong slice or count would show as a large error, and so as a warning."""
    monkeypatch.setattr(rounding, "SLICE_ROWS", 16)
    field, x, wide = new_field(kernels), points(45, device=kernels).requires_grad_(), []

    def note(request, residual, sink, outputs):
        if request.model.precision == "float32":
            wide.append((len(outputs[0]), request.dparams))

    watch_runs(monkeypatch, note)
    assert not messages(lambda: field(x, count=20).sum().backward(), 1)
    assert wide == 3 * [(16, ()), (16, ()), (13, ())]


def test_calls_1_2_4_and_8_are_compared(kernels, monkeypatch):
    field, x, compared, run = new_field(kernels), points(9, device=kernels), [], backend.run
    with torch.no_grad():
        for call in range(1, 11):

            def noting(primitive, request, *rest, call=call):
                compared.extend([call] * (request.model.precision == "float32"))
                return run(primitive, request, *rest)

            monkeypatch.setattr(backend, "run", noting)
            field(x)
    assert compared == [1, 2, 4, 8]


@pytest.mark.parametrize("options", [{}, {"weight_norm": True, "skips": (1,)}], ids=["plain", "norm and skip"])
def test_rounding_that_limits_training(kernels, options):
    """Training leaves a residual that is small and smooth, beside the rounding errors."""
    field, x = new_field(kernels, **options), points(1000, device=kernels)
    with torch.no_grad():
        fitted = Twin(field)(x).float()
        fitted += (field(x) - fitted).mean()
    for target, count in (torch.sin(3 * x[:, :1]), 0), (torch.zeros_like(fitted), 0), (fitted, 1):
        module = copy.deepcopy(field)
        said = messages(lambda module=module, target=target: (module(x) - target).square().mean().backward())
        assert len(said) == count and all("limits the training" in message for message in said)


def test_an_overflow_but_not_a_cotangent_that_is_not_finite(kernels):
    field, x = new_field(kernels), points(9, device=kernels)
    assert not messages(lambda: (field(x) * torch.inf).sum().backward())
    field.params.data *= 1000
    (said,) = messages(lambda: field(x))
    assert "overflows" in said and "float32" in said


@pytest.mark.parametrize("size, count", [(-1e-8, 1), (1e-7, 1), (1e-5, 0)])
def test_the_drop_in_reports_a_cotangent_that_underflows(place, size, count):
    model, x = tcnn.Network(3, 3, NETWORK).to(place), points(300, device=place)
    said = messages(lambda: (model(x).float() * size).sum().backward())
    assert len(said) == count and all("CUPYNN_FLOAT32_OUTPUTS" in message for message in said)


def test_a_cotangent_of_plain_zeros_is_reported_only_if_it_lasts(place, monkeypatch):
    monkeypatch.setattr(rounding, "PATIENCE", 8)
    model, x = tcnn.Network(3, 3, NETWORK).to(place), points(300, device=place)
    said = [messages(lambda: (model(x).float() * 1e-8).sum().backward(), times) for times in (7, 1)]
    assert list(map(len, said)) == [0, 1]


def test_a_sphere_start_is_no_underflow(place):
    """Its first layer ignores the encoding. The first steps are left out, as a GradScaler may do."""
    encoding, x = tcnn.Encoding(3, {"otype": "Identity"}).to(place), points(300, device=place).requires_grad_()
    weight, steps = torch.zeros(16, 3, device=place, requires_grad=True), iter(range(8))
    optimizer, signs = torch.optim.Adam([weight], lr=1e-4), torch.arange(16, device=place) % 2 - 0.5

    def step():
        optimizer.zero_grad()
        y = (encoding(x).float() @ weight.T + x[:, :1]).sin() @ signs
        (1024 * ((y - 1).square().mean() + eikonal(slope(y, x)))).backward()
        if next(steps) > 2:
            optimizer.step()

    assert not messages(step, 8) and x.grad.any()


def test_the_switch_for_float32_outputs_keeps_such_a_gradient(place, monkeypatch):
    monkeypatch.setenv("CUPYNN_FLOAT32_OUTPUTS", "1")
    model, x = trained(tcnn.Network(3, 3, NETWORK), place), points(300, device=place)
    assert not messages(lambda: (model(x) * 1e-9).sum().backward(), 1)
    twin = Twin(model)
    assert_close(model.params.grad * 1e9, torch.autograd.grad(twin(x).sum(), twin.params)[0], 2e-2)
    encodings = [tcnn.Encoding(3, {"otype": "Identity"}, dtype=dtype).to(place) for dtype in (None, torch.half)]
    for module, dtype in zip([model, *encodings], [torch.float32, torch.float32, torch.half], strict=True):
        assert module(x).dtype == module.dtype == dtype
    monkeypatch.setenv("CUPYNN_FLOAT32_OUTPUTS", "yes")
    with pytest.raises(RuntimeError, match="0 or 1"):
        tcnn.Network(3, 3, NETWORK)
