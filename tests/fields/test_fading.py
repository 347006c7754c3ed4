"""A fractional `max_level`, and one for each point, against float64 autograd."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda import kernels
from cupynn.fields.cuda.encoding import shared_tables
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import random_params, relative_error, training_pass
from tests.fields.cuda.compare import GRID, Limited, assert_matches_numpy, operands_for

torch = pytest.importorskip("torch")
from cupynn.torch import Field as Module  # noqa: E402
from tests.fields import oracle  # noqa: E402
from tests.fields.test_orders import PARAMS, Step, X, check_chain  # noqa: E402

ROWS = 37
SMOOTH_GRID = cn.HashGrid(n_levels=5, log2_hashmap_size=7, base_resolution=2, interpolation="Smoothstep")
BOTH = cn.Composite(
    [
        replace(SMOOTH_GRID, n_dims_to_encode=3, include_input=True),
        cn.Planes((3, 4, 6), 2, n_dims_to_encode=3, dims_to_encode_begin=0),
    ]
)
ARGUMENTS = 3, None, BOTH, None, "float64"
POINTS = np.random.default_rng(1).random((ROWS, 3))
# The first warp's rows all stop early, and the others' differ as much as they can.
LEVELS = np.concatenate([np.linspace(-1, 1.5, 16), [0, 2, np.inf, -np.inf], np.linspace(6, 0, ROWS - 20)])


def trained(device):
    field = cn.Field(*ARGUMENTS, device=device)
    field.params = random_params(field._model, np.random.default_rng(0))
    return field


def module():
    field = Module(*ARGUMENTS)
    field.params.data.copy_(torch.tensor(trained("cpu").params.numpy()))
    return field


def exact(model, params, max_level, rows=ROWS):
    """The values, and the gradients in x and in the parameters of a loss on them and on their slopes."""
    x, params = (torch.tensor(values, requires_grad=True) for values in (POINTS[:rows], params))
    y = oracle.evaluate(model, x, params, max_level)
    loss = (y**2).sum() + (oracle.gradient(y[:, 2].sum(), x) ** 2).sum()
    return [each.detach().numpy() for each in (y, *torch.autograd.grad(loss, (x, params)))]


def computed(field, **options):
    def loss(x, params):
        y, slope = field.value_and_grad(x, params, output=2, **options)
        return cn.sum(y**2) + cn.sum(slope**2)

    x = cn.asarray(POINTS, device=field.device)
    return [each.numpy() for each in (field(x, **options), *cn.grad(loss, (0, 1))(x, field.params))]


def assert_same(actual, expected):
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-10


def test_a_fraction_needs_no_other_kernel(device, monkeypatch):
    field, launched = trained(device), []
    if hasattr(device, "launch_all"):
        launch_all = device.launch_all
        monkeypatch.setattr(device, "launch_all", lambda all, *rest: (launched.extend(all), launch_all(all, *rest)))
    known = None
    for level in 5, 0.4, 1, 2.3, 4.999, 7.5:
        field.max_level = level
        assert_same(computed(field), exact(field._model, field.params.numpy(), level))
        known = known or {launch.kernel for launch in launched}
    assert known == {launch.kernel for launch in launched}


def test_one_for_each_point(device):
    field = trained(device)
    field.max_level = 1  # The argument replaces it.
    assert_same(computed(field, max_level=LEVELS), exact(field._model, field.params.numpy(), LEVELS))
    strided = cn.asarray(np.stack([LEVELS, -LEVELS], 1), device=device)[:, :1]
    assert np.array_equal(field(POINTS, max_level=strided).numpy(), field(POINTS, max_level=LEVELS).numpy())
    assert_same(computed(field, max_level=2.5), exact(field._model, field.params.numpy(), 2.5))
    assert field(POINTS[:0], max_level=LEVELS[:0]).shape == (0, field.n_output_dims)


def test_a_nan_spoils_only_its_own_point(device):
    field, levels = trained(device), np.where(np.arange(ROWS) == 3, np.nan, LEVELS)
    assert np.flatnonzero(np.isnan(field(POINTS, max_level=levels).numpy()).any(axis=1)).tolist() == [3]


def test_with_a_count_more_axes_vmap_and_a_laplacian():
    field = trained("cpu")
    y, dx, dparams = computed(field, max_level=np.where(np.arange(ROWS) < 20, LEVELS, np.nan), count=20)
    assert_same([y[:20], dx[:20], dparams], exact(field._model, field.params.numpy(), LEVELS[:20], 20))

    x, levels = (cn.asarray(values, device="cpu") for values in (POINTS[1:].reshape(4, 9, 3), LEVELS[1:].reshape(4, 9)))
    expected = field(POINTS[1:], max_level=LEVELS[1:]).numpy().reshape(4, 9, -1)
    assert_same([field(x, max_level=levels), cn.vmap(lambda x, at: field(x, max_level=at))(x, levels)], [expected] * 2)

    by_point = field.value_grad_laplacian(POINTS, output=2, max_level=np.full(ROWS, 1.5))
    field.max_level = 1.5
    assert_same(by_point, field.value_grad_laplacian(POINTS, output=2))


@pytest.mark.parametrize("reduction", ["Sum", "Product"])
@pytest.mark.parametrize("order", [3, 5])
def test_high_orders_in_a_reduction(order, reduction):
    children = replace(SMOOTH_GRID, n_levels=3, n_dims_to_encode=2), cn.Planes((3, 4, 6), 2, n_dims_to_encode=2)
    field = cn.Field(4, 1, cn.Composite(children, reduction), cn.MLP(8, 1, "Tanh"), "float64", device="cpu")
    steps = [*[Step("forward", (X,))] * (order - 3), Step("reverse", (X, PARAMS))]
    assert check_chain(
        field, "value_grad_laplacian", {"output": 0, "axes": [0, 2]}, steps, seed=0, batch=3, max_level=1.6
    )


@pytest.mark.parametrize("by_row", [False, True], ids=["shared tables", "chunks"])
def test_before_a_network(gpu, by_row, monkeypatch):
    monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
    monkeypatch.setattr(shared_tables, "MOST_SHARES", 16)
    monkeypatch.setattr(kernels, "SCRATCH_BYTES", 2**14 if by_row else 2**24)
    model, queue = build_model(3, 3, GRID, cn.MLP(16, 1, "Tanh"), "float32"), Limited(gpu, multiprocessors=2)
    levels = np.random.default_rng(0).uniform(0, 6, (601, 1)) if by_row else np.array([3.3])
    operands = replace(operands_for(model, REAL, 601), max_level=levels.astype(np.float32))
    assert_matches_numpy(queue, training_pass(model, REAL), operands)
    entries = [kernel.entry for kernel in queue.launched]
    assert entries.count("encode") > 1 if by_row else entries.count("shared_tables") == 2


def test_files_pickles_and_checkpoints_keep_a_fraction(tmp_path):
    field = trained("cpu")
    field.max_level = 2.0
    assert type(field.max_level) is int
    field.max_level = 1.1
    field.save(tmp_path / "field")
    cn.Trainer(field, "L2").save(tmp_path / "checkpoint")
    resumed = trained("cpu")
    cn.Trainer(resumed, "L2").load(tmp_path / "checkpoint")
    for other in cn.load(tmp_path / "field", "cpu"), pickle.loads(pickle.dumps(field)), resumed:
        assert other.max_level == 1.1 and np.array_equal(other(POINTS).numpy(), field(POINTS).numpy())


@pytest.mark.parametrize("kind", ["attribute", "number", "tensor"])
def test_a_module(kind):
    field = module()
    level = LEVELS if kind == "tensor" else 2.3
    options = {"max_level": torch.tensor(level, device=field.device) if kind == "tensor" else level}
    if kind == "attribute":
        field.max_level = options.pop("max_level")
        field = pickle.loads(pickle.dumps(field))
    x = torch.tensor(POINTS, device=field.device, requires_grad=True)
    y, slope = field.value_and_grad(x, output=2, **options)
    results = y, *torch.autograd.grad((y**2).sum() + (slope**2).sum(), (x, field.params))
    expected = exact(trained("cpu")._model, field.params.detach().cpu().numpy(), level)
    assert_same([each.detach().cpu().numpy() for each in results], expected)
    forward, reverse = (
        each(lambda x: field(x, **options)[:, 2].sum())(x) for each in (torch.func.jacfwd, torch.func.grad)
    )
    assert torch.allclose(forward, reverse)


def test_there_is_no_derivative_in_it():
    field, theirs, levels = trained("cpu"), module(), cn.ones(ROWS, dtype=cn.float64, device="cpu")
    x, tensor = (torch.tensor(values, device=theirs.device) for values in (POINTS, levels.numpy()))
    for attempt in [
        lambda: cn.grad(lambda at: cn.sum(field(POINTS, max_level=at)))(levels),
        lambda: cn.jvp(lambda at: field.value_and_grad(POINTS, max_level=at), [levels], [levels]),
        lambda: theirs(x, max_level=tensor.clone().requires_grad_()).sum().backward(),
        lambda: torch.func.jvp(lambda at: theirs(x, max_level=at), (tensor,), (tensor,)),
    ]:
        with pytest.raises(TypeError, match="no derivative in max_level"):
            attempt()


def test_refusals():
    theirs = module()
    x = torch.tensor(POINTS, device=theirs.device)
    for field in trained("cpu"), theirs:
        with pytest.raises(ValueError, match=r"one number, or of shape \(37,\) or \(37, 1\), got \(36,\)"):
            field(x, max_level=x[1:, 0])
        with pytest.raises(ValueError, match="max_level must be a number from 0 to 128, got -1"):
            field(x, max_level=-1)
    with pytest.raises(ValueError, match="no grid, so it takes no max_level"):
        cn.Field(3, encoding=cn.Frequency(), device="cpu")(POINTS, max_level=1)


def test_a_compiled_function_follows_the_argument():
    torch.compiler.reset()
    field = module()
    x = torch.tensor(POINTS, device=field.device)
    compiled = torch.compile(lambda at: field(x, max_level=at), backend="aot_eager", fullgraph=True)
    for level in torch.tensor(LEVELS, device=field.device), 1.5, 2.25:
        assert torch.equal(compiled(level), field(x, max_level=level))
