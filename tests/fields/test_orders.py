"""Random chains of forward and reverse derivatives of random fields, against float64 autograd on the formulas.

Each derivative's tangents or cotangents become further arguments, which the next derivative may choose too. So a
chain reaches every branch of the rule, and takes no array kernels but the field's own and a few sums.
"""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from cupynn.selfcheck.passes import random_params, random_points
from tests.fields.random_models import random_config

torch = pytest.importorskip("torch")
from tests.fields import oracle  # noqa: E402

TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-4, "float64": 1e-10}  # Relative, in the L2 norm.
QUERY_ORDERS = {"value": 0, "value_and_grad": 1, "value_grad_laplacian": 2}
X, PARAMS = 0, 1


class Tape:
    """Our side of a comparison."""

    def __init__(self, field):
        self.field = field

    def array(self, values):
        return cn.asarray(values, device=self.field.device)

    def query(self, name, options, x, params):
        return (self.field(x, params),) if name == "value" else getattr(self.field, name)(x, params, **options)

    def reverse(self, function, arguments, cotangents):
        outputs, pull = cn.vjp(function, *arguments)
        return outputs, pull(cotangents)

    def forward(self, function, arguments, tangents):
        return cn.jvp(function, arguments, tangents)


class Autograd:
    """The oracle's side."""

    def __init__(self, field, max_level=None):
        self.evaluate = partial(oracle.evaluate, field._model, max_level=max_level)

    def array(self, values):
        return torch.tensor(values, dtype=torch.float64, requires_grad=True)

    def query(self, name, options, x, params):
        y = self.evaluate(x, params)
        if name == "value":
            return (y,)
        columns = range(y.shape[1]) if options["output"] is None else [options["output"]]
        results = [[oracle.gradient(y[:, column].sum(), x) for column in columns]]
        if name == "value_grad_laplacian":
            axes = options["axes"] or range(x.shape[1])
            results.append([sum(oracle.gradient(g[:, a].sum(), x)[:, a] for a in axes) for g in results[0]])
        return y, *(torch.stack(each, 1) if options["output"] is None else each[0] for each in results)

    def reverse(self, function, arguments, cotangents):
        arguments = [argument.clone() for argument in arguments]  # New nodes make the derivatives partial ones.
        outputs = function(*arguments)
        return outputs, self._pull(outputs, arguments, cotangents)

    def forward(self, function, arguments, tangents):
        """Jᵀc is linear in c, and its transpose is J."""
        arguments = [argument.clone() for argument in arguments]
        outputs = function(*arguments)
        cotangents = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        return outputs, self._pull(self._pull(outputs, arguments, cotangents), cotangents, tangents)

    def _pull(self, outputs, arguments, cotangents):
        scalar = sum((output * cotangent).sum() for output, cotangent in zip(outputs, cotangents, strict=True))
        return torch.autograd.grad(scalar, arguments, create_graph=True, materialize_grads=True)


@dataclass(frozen=True)
class Step:
    mode: str  # "reverse" or "forward".
    chosen: tuple[int, ...] | None = None  # The arguments to differentiate in; None is all of them.
    keeps_outputs: bool = False  # Whether the function's own outputs stay, beside their derivatives.


def differentiate(library, function, n_arguments, step):
    """A function of `function`'s arguments and then of the step's tangents or cotangents."""
    chosen = step.chosen or range(n_arguments)

    def derivative(*arguments):
        def of_chosen(*values):
            replaced = dict(zip(chosen, values, strict=True))
            return tuple(function(*(replaced.get(i, argument) for i, argument in enumerate(arguments[:n_arguments]))))

        transform = getattr(library, step.mode)
        outputs, derivatives = transform(of_chosen, tuple(arguments[i] for i in chosen), arguments[n_arguments:])
        return (*outputs, *derivatives) if step.keeps_outputs else derivatives

    return derivative


def size(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size and values.any() else 1.0


def smooth_points(field, params, rng, batch, max_level=None):
    """The eighth of some random points that is furthest from switching a ReLU, which rounding could do."""
    x = random_points(field._model, rng, 8 * batch)
    distance = oracle.kink_distance(field._model, torch.tensor(x), torch.tensor(params), max_level).numpy()
    return x[np.argsort(-distance, kind="stable")[:batch]]


def assert_match(actual, expected, precision, context):
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.numpy(), theirs.detach().numpy()
        assert ours.shape == theirs.shape, context
        errors.append(float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)))
    assert all(error <= TOLERANCES[precision] for error in errors), f"errors {errors} for {context}"


def check_chain(field, query, options, steps, *, seed, batch, max_level=None):
    """Returns whether any result differs from zero."""
    rng, model = np.random.default_rng(seed), field._model
    params = random_params(model, rng)
    arguments = [smooth_points(field, params, rng, batch, max_level), params]
    if max_level is not None:
        field.max_level = max_level
    tape, autograd = Tape(field), Autograd(field, max_level)
    ours, theirs = (partial(library.query, query, options) for library in (tape, autograd))

    for step in steps:  # Sizes are chosen so that no term of a sum hides the others.
        if step.mode == "reverse":
            outputs = [output.detach().numpy() for output in theirs(*map(autograd.array, arguments))]
            seeds = [rng.normal(0, 1 / size(output), output.shape) for output in outputs]
        else:
            like = {X: rng.normal(0, 0.2, arguments[X].shape), PARAMS: random_params(model, rng)}
            like |= {i: rng.normal(0, size(each), each.shape) for i, each in enumerate(arguments) if i not in like}
            seeds = [like[i] for i in step.chosen or range(len(arguments))]
        ours = differentiate(tape, ours, len(arguments), step)
        theirs = differentiate(autograd, theirs, len(arguments), step)
        arguments += [each.astype(model.dtype) for each in seeds]

    actual, expected = ours(*map(tape.array, arguments)), theirs(*map(autograd.array, arguments))
    assert_match(actual, expected, model.precision, (field, query, options, steps, max_level))
    return any(each.any() for each in expected)


def random_steps(rng, count, n_outputs, keeps_outputs, as_in_training):
    """`as_in_training` differentiates in the parameters once, last and in reverse."""
    steps, n_arguments = [], 2
    for index in range(count):
        chosen = {rng.choice([X, PARAMS]), *(i for i in range(n_arguments) if rng.random() < 0.6)}
        mode = rng.choice(["reverse", "reverse", "forward"])
        if as_in_training:
            mode, chosen = ("reverse", chosen | {PARAMS}) if index == count - 1 else (mode, chosen - {PARAMS} | {X})
        step = Step(mode, tuple(sorted(chosen)), keeps_outputs)
        n_arguments += n_outputs if step.mode == "reverse" else len(chosen)
        n_outputs = (len(chosen) if step.mode == "reverse" else n_outputs) + n_outputs * keeps_outputs
        steps.append(step)
    return steps


def check_random_chain(seed, order, precision, device, *, batch, keeps_outputs=False):
    """`keeps_outputs` also mixes and checks all the lower orders, which takes many more kernels."""
    field = cn.Field(*random_config(seed), precision=precision, device=device)
    rng, model = random.Random(f"chain {seed}"), field._model
    query = rng.choice(["value", *(name for name, its_order in QUERY_ORDERS.items() if its_order <= order)])
    options = {"output": rng.choice([*range(model.n_outputs), *[None] * (model.n_outputs < 4 and order < 4)])}
    if query == "value_grad_laplacian":
        some = rng.sample(range(model.n_inputs), rng.randint(1, min(model.n_inputs, 3)))
        options["axes"] = rng.choice([None, some]) if model.n_inputs * order <= 15 else some
    as_in_training = precision in ("float16", "bfloat16") and order < 4  # Other chains leave the 16-bit kernels.
    steps = random_steps(rng, order - QUERY_ORDERS[query], QUERY_ORDERS[query] + 1, keeps_outputs, as_in_training)
    max_level = rng.choice([None, None, None, 1, 2]) if field._max_level is not None else None
    if not check_chain(field, query, options, steps, seed=seed, batch=batch, max_level=max_level):
        # Piecewise linear fields have many zero derivatives. Those are worth checking, but are not a whole case.
        check_random_chain(seed + 10_000, order, precision, device, batch=batch, keeps_outputs=keeps_outputs)


@pytest.mark.parametrize("seed", range(240))
def test_random_chains_on_numpy(seed):
    precision = "float32" if seed % 5 == 0 else "float64"
    check_random_chain(seed, 1 + seed % 4, precision, CPU, batch=7, keeps_outputs=seed % 3 == 0)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=() if seed in (1297, 1318, 1334, 1345) else pytest.mark.gpu)
        for seed in range(1284, 1348)
    ],
)
def test_random_chains_on_kernels(seed, gpu):
    """Every order at every precision, four times. The host build compiles slowly, so it takes only a few."""
    check_random_chain(seed, 1 + seed % 4, list(TOLERANCES)[seed // 4 % 4], gpu, batch=331)


def smooth_field(device, precision):
    grid = cn.HashGrid(n_levels=2, base_resolution=3, log2_hashmap_size=4, interpolation="Smoothstep")
    return cn.Field(2, 2, grid, cn.MLP(16, 1, "Tanh", "Sigmoid", bias=True), precision=precision, device=device)


def test_third_order_with_both_cotangents(device):
    """The last step pulls back y's ε part together with Jᵀg's. A misplaced flip passes every lower order."""
    steps = [Step("reverse", (X,)), Step("reverse", (X, 2)), Step("reverse")]
    assert check_chain(smooth_field(device, "float16"), "value", {}, steps, seed=0, batch=37)


def test_fourth_order_through_a_laplacian_and_the_parameter_gradient(device):
    steps = [Step("reverse", (PARAMS,)), Step("forward", (X, PARAMS))]
    options = {"output": 1, "axes": None}
    assert check_chain(smooth_field(device, "float64"), "value_grad_laplacian", options, steps, seed=0, batch=19)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_the_highest_orders(mode):
    """A pass carries four orders. Its backward half adds a fifth, if any of the five was taken in reverse."""
    field, steps = smooth_field(CPU, "float64"), [Step(mode, (X, PARAMS))] + [Step("forward", (X,))] * 3
    if mode == "reverse":
        steps.append(Step("forward", (X,)))
    assert check_chain(field, "value", {}, steps, seed=0, batch=3)
    with pytest.raises(ValueError, match="up to order 4"):
        check_chain(field, "value", {}, [*steps, Step("forward", (X,))], seed=0, batch=3)


@pytest.mark.parametrize("seed", range(8))
def test_meta_learning_through_an_eikonal_loss(seed):
    """The gradient of a loss after two steps of descent on it: Hessian-vector products of a second-order loss."""
    n_inputs, n_outputs, encoding, network = random_config(seed)
    field = cn.Field(n_inputs, n_outputs, encoding, network, precision="float64", device=CPU)
    rng = np.random.default_rng(seed)
    initial, points = random_params(field._model, rng), random_points(field._model, rng, 9)

    def after_descent(library, xp, gradient):
        def loss(params):
            y, grad = library.query("value_and_grad", {"output": 0}, library.array(points), params)
            return xp.mean(y * y) + 0.1 * xp.mean(xp.sqrt(xp.sum(grad * grad, axis=-1) + 1))

        def outer(params):
            for _ in range(2):
                params = params - 0.05 * gradient(loss, params)
            return loss(params)

        return gradient(outer, library.array(initial))

    actual = after_descent(Tape(field), cn, lambda function, params: cn.grad(function)(params))
    expected = after_descent(Autograd(field), torch, lambda function, params: oracle.gradient(function(params), params))
    assert_match([actual], [expected], "float64", field)
