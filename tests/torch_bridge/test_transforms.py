"""torch.func and the tracers. Several of these give silent zeros for a naive autograd function or custom operator."""

import copy
import gc
import io

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

import cupynn.tinycudann as tcnn
from cupynn.runtime.plan import Plan
from tests.older import has, require
from tests.torch_bridge.support import Twin, assert_close, assert_matches_twin, eikonal, points, slope, smooth_field

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def scalar(module):
    return lambda x: module(x).sin().sum()


def along(function, direction):
    return lambda x: func.jvp(function, (x,), (direction,))[1]


def of_params(module, x):
    return lambda params: func.functional_call(module, {"params": params}, (x,)).sin().sum()


def ensemble(module):
    return torch.stack([module.params, module.params.flip(0)], 1).detach()


TRANSFORMS = {
    "grad": lambda m, x: func.grad(scalar(m))(x),
    "vjp": lambda m, x: func.vjp(m, x)[1](x[:, :2]),
    "vjp without recording": lambda m, x: torch.no_grad()(func.vjp(m, x)[1])(x[:, :2]),
    "jvp": lambda m, x: along(m, x.cos())(x),
    "vmap": lambda m, x: func.vmap(m)(x),
    "vmap of a middle axis": lambda m, x: func.vmap(m, 1, 1)(torch.stack([x, 1 - x], 1)),
    "vmap(vmap)": lambda m, x: func.vmap(func.vmap(m))(x.view(2, 2, 3)),
    "vmap(jacrev)": lambda m, x: func.vmap(func.jacrev(m))(x),
    "jacrev(vmap)": lambda m, x: func.jacrev(func.vmap(m))(x),
    "jacfwd": lambda m, x: func.jacfwd(m)(x),
    "hessian": lambda m, x: func.vmap(func.hessian(m))(x),
    "jacfwd(jacfwd)": lambda m, x: func.jacfwd(func.jacfwd(m))(x[0]),
    "jacrev(jacfwd)": lambda m, x: func.jacrev(func.jacfwd(m))(x[0]),
    "jacrev(jacrev)": lambda m, x: func.jacrev(func.jacrev(m))(x[0]),
    "jvp(jvp)": lambda m, x: along(along(scalar(m), x.cos()), x.sin())(x),
    "jvp(jvp(jvp))": lambda m, x: along(along(along(m, x.cos()), x.sin()), x)(x),
    "jvp of a tangent that moves": lambda m, x: along(lambda z: along(m, z.cos())(z), x)(x),
    "jvp of a tangent alone": lambda m, x: along(lambda t: along(m, t.cos())(x), x)(x),
    "jvp of a cotangent alone": lambda m, x: along(lambda g: func.vjp(m, x)[1](g.cos())[0], x[:, 1:])(x[:, :2]),
    "jacfwd(hessian)": lambda m, x: func.jacfwd(func.hessian(scalar(m)))(x[0]),
    "jacrev(jacfwd(jacfwd))": lambda m, x: func.jacrev(func.jacfwd(func.jacfwd(m)))(x[0]),
    "grad in parameters": lambda m, x: func.grad(of_params(m, x))(m.params),
    "jvp in parameters": lambda m, x: along(of_params(m, x), m.params.cos())(m.params),
    "hessian-vector product": lambda m, x: along(func.grad(of_params(m, x)), m.params.cos())(m.params),
    "jvp in parameters of jvp in x": lambda m, x: along(lambda p: along(lambda z: m(z, p), x)(x), m.params)(m.params),
    "per-sample gradients": lambda m, x: func.vmap(lambda z: func.grad(of_params(m, z))(m.params))(x),
    "ensemble": lambda m, x: func.vmap(func.grad_and_value(of_params(m, x)), 1)(ensemble(m)),
    "backward after vmap": lambda m, x: torch.autograd.grad(eikonal(func.vmap(func.jacrev(m))(x)), m.params),
    "backward after jacfwd": lambda m, x: torch.autograd.grad(eikonal(func.vmap(func.jacfwd(m))(x)), m.params),
}
ON_THE_KERNELS = ("vmap(jacrev)", "jvp", "jacfwd(jacfwd)", "per-sample gradients", "ensemble")


@pytest.mark.parametrize(
    ("name", "place"),
    [*[(name, "numpy") for name in TRANSFORMS], *[(name, "kernels") for name in ON_THE_KERNELS]],
    indirect=["place"],
)
def test_transforms(name, place):
    x = points(4, device=place, dtype=torch.float64)
    assert_matches_twin(smooth_field(place), lambda module: TRANSFORMS[name](module, x))


@pytest.fixture
def field():
    return smooth_field("cpu")


@pytest.fixture
def x():
    return points(5, device="cpu", dtype=torch.float64)


def test_the_fast_forms_under_transforms(field, x):
    twin = Twin(field)

    def expected(point):
        def first(z):
            return twin(z)[0]

        return twin(point), func.grad(first)(point), func.hessian(first)(point).trace()

    assert_close(func.vmap(field.value_grad_laplacian)(x), func.vmap(expected)(x))
    assert_close(func.vmap(func.jacfwd(field.value_and_grad))(x), func.vmap(func.jacfwd(expected))(x)[:2])
    assert_close(func.vmap(func.jacrev(field.value_grad_laplacian))(x), func.vmap(func.jacrev(expected))(x))


def test_stacked_modules(field, x):
    other = copy.deepcopy(field)
    other.params.data.neg_()
    params, buffers = func.stack_module_state([field, other])
    values = func.vmap(lambda *state: func.functional_call(field, state, (x,)))(params, buffers)
    assert_close(values, torch.stack([Twin(field)(x), Twin(other)(x)]))


def test_vmap_over_nothing(field, x):
    assert func.vmap(field)(x[:0]).shape == (0, 2)
    assert func.vmap(lambda params: field(x, params))(ensemble(field).t()[:0]).shape == (0, 5, 2)


def test_the_old_vmap_is_refused(field, x):
    for strategy in "reverse-mode", "forward-mode":
        with pytest.raises(RuntimeError, match="use torch.func.jacrev" if has("torch", "2.4") else "storage"):
            torch.autograd.functional.jacobian(field, x, vectorize=True, strategy=strategy)
    assert_matches_twin(field, lambda module: torch.autograd.functional.hessian(scalar(module), x))


def test_tracers_record_the_field_and_not_its_values(field, x):
    twin, other = Twin(field), 1 - x
    assert_close(
        make_fx(lambda z: field.value_and_grad(z))(x)(other)[1], func.grad(lambda z: twin(z)[:, 0].sum())(other)
    )
    assert_close(func.linearize(field, x)[1](other), along(twin, other)(x))
    with pytest.warns(torch.jit.TracerWarning):
        assert_close(torch.jit.trace(field, x)(other), twin(other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchscript_names_the_way_to_save(field, x, tmp_path):
    model = torch.nn.Sequential(field)
    for convert in torch.jit.script, lambda module: torch.jit.trace(module, x):
        with pytest.raises(RuntimeError, match=r"torch\.export\.save"):
            torch.jit.save(convert(model), tmp_path / "model.pt")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_gradient_takes_another_batch_size(field, x):
    class Normals(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.field = field

        def forward(self, z):
            return self.field.value_and_grad(z)[1]

    Normals()(x)
    other = torch.cat([x, 1 - x]).requires_grad_()
    assert_close(torch.jit.trace(Normals(), x)(other), slope(Twin(field)(other)[:, 0], other))


def test_scratch_memory_outlives_its_launches_under_compiled_autograd(kernels, monkeypatch):
    """No other test has this batch size, so no launch is remembered."""
    require("torch", "2.6")
    field, x, run = smooth_field(kernels), points(83, device=kernels, dtype=torch.float64), Plan.work_out
    loss, twin, launched = field(x).sin().sum(), Twin(field), []

    @torch.compiler.disable
    def run_if_alive(plan, queue, places):
        buffers = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.uint8]
        assert plan._addresses(places).scratch in map(torch.Tensor.data_ptr, buffers)
        launched.append(plan)
        run(plan, queue, places)

    monkeypatch.setattr(Plan, "work_out", run_if_alive)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert launched
    assert_close(field.params.grad, torch.autograd.grad(twin(x).sin().sum(), twin.params)[0])


def test_an_exported_program_can_be_saved(field, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(field, (x,)), file)
    file.seek(0)
    with torch.no_grad():
        assert_close(torch.export.load(file).module()(1 - x), Twin(field)(1 - x))


def test_the_node_that_the_first_release_exported_for_value_and_grad(field, x):
    inputs = [x.detach(), field.params.detach(), torch.ones_like(field(x))]
    y, dx = torch.ops.cupynn.call(inputs, None, field._spec, "[[0, 0], [0], [0], [], [0], [0], [0]]")
    assert_close(y, Twin(field)(x))
    assert_close(dx, slope(Twin(field)(x.requires_grad_()), x))


def check_compiled(device, backend):
    torch.compiler.reset()
    field = smooth_field(device)

    def loss(z):
        y, gradient = field.value_and_grad(z)
        return field(z).sin().mean() + y.square().mean() + eikonal(gradient) + field.value_grad_laplacian(z)[2].mean()

    compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True)
    for batch, max_level in (5, 2), (9, 1.25):
        z = points(batch, device=device, dtype=torch.float64).requires_grad_()
        field.max_level = max_level
        with torch._dynamo.config.patch(error_on_recompile=batch == 9):
            values = compiled(z), loss(z)
        assert_close(*[(value, *torch.autograd.grad(value, (z, field.params))) for value in values])


def test_compile_makes_one_graph_for_any_batch_and_max_level():
    check_compiled("cpu", "aot_eager")


@pytest.mark.gpu
def test_compile_with_inductor(cuda):
    check_compiled(cuda, "inductor")


def test_compile_the_drop_in(place):
    module = tcnn.Network(3, 2, {"n_neurons": 16, "n_hidden_layers": 1, "activation": "Tanh"}).to(place)
    compiled, x = torch.compile(module, backend="aot_eager", fullgraph=True), points(5, device=place)
    values = compiled(x), module(x)
    assert values[0].dtype == torch.float16
    assert_close(*[(y, *torch.autograd.grad(y.sum(), module.params)) for y in values], 1e-6)


def test_compile_around_transforms(field, x):
    require("torch", "2.4")
    compiled = torch.compile(lambda z: func.vmap(func.jacrev(field))(z), backend="aot_eager")
    assert_close(compiled(x), func.vmap(func.jacrev(Twin(field)))(x))


def test_double_backward_through_a_compiled_graph_raises(field, x):
    x.requires_grad_()
    with pytest.raises(RuntimeError, match="double backward|create_graph"):
        eikonal(slope(torch.compile(field, backend="aot_eager")(x), x)).backward()
