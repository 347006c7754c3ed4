"""The NumPy back end, component by component, against autograd on the plain formulas."""

import math

import numpy as np
import pytest

from cupynn.fields import reference
from cupynn.fields.call import Operands, Pass
from cupynn.fields.numbers import REAL, Algebra
from tests.fields.random_models import random_model, random_params, random_points

torch = pytest.importorskip("torch")
from tests.fields import oracle  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")
ALGEBRAS = [
    REAL,
    Algebra(0, 1),
    Algebra(0, 2),
    Algebra(2, 0),
    Algebra(0, 3),
    Algebra(3, 1),
    Algebra(0, 4),
    Algebra(1, 2),
]


def random_operands(model, algebra, rng, batch, density=0.7):
    def number(real):
        rest = [rng.normal(0, 0.2, real.shape).astype(model.dtype) for _ in range(algebra.size - 1)]
        return [real] + [part if rng.random() < density else None for part in rest]

    g = number(rng.normal(size=(batch, model.n_outputs)).astype(model.dtype))
    return Operands(number(random_points(model, rng, batch)), number(random_params(model, rng)), g)


def everything(model, algebra):
    return Pass(model, algebra, *[tuple(range(algebra.size))] * 3)


class Curve:
    """Turns numbers into polynomials in real variables, whose Taylor coefficients multiply as the components do."""

    def __init__(self, algebra):
        self.algebra = algebra
        self.variables = torch.zeros(algebra.slopes + algebra.duals, dtype=torch.float64, requires_grad=True)

    def of(self, number):
        slopes, epsilons = self.variables[: self.algebra.slopes], self.variables[self.algebra.slopes :]
        monomials = [1 + 0 * self.variables.sum(), *slopes, slopes.square().mean()][: self.algebra.base_size]
        for epsilon in epsilons:
            monomials += [monomial * epsilon for monomial in monomials]
        return sum(
            torch.tensor(part).double() * h for part, h in zip(number, monomials, strict=True) if part is not None
        )

    def component(self, scalar, k):
        def partial(value, variable):
            return oracle.gradient(value, self.variables)[variable]

        slopes = self.algebra.slopes
        subset, base = divmod(k, self.algebra.base_size)
        for bit in range(self.algebra.duals):
            scalar = partial(scalar, slopes + bit) if subset >> bit & 1 else scalar
        if base > slopes:
            return sum(partial(partial(scalar, i), i) for i in range(slopes)).item() / 2
        return (partial(scalar, base - 1) if base else scalar).item()


@pytest.mark.parametrize("seed", range(160))
def test_components_match_autograd(seed):
    rng, model, algebra = np.random.default_rng(seed), random_model(seed), ALGEBRAS[seed % len(ALGEBRAS)]
    operands = random_operands(model, algebra, rng, batch=5)
    if algebra.size > 1 and operands.g[1] is not None and seed % 3 == 0:
        operands.g[0] = None
    max_level = [None, None, None, 2, 1, 0, 99][seed % 7]
    operands.max_level = None if max_level is None else np.array([max_level], np.int32)
    results = reference.run(everything(model, algebra), operands)

    curve = Curve(algebra)
    x, params, g = map(curve.of, (operands.x, operands.params, operands.g))
    y = oracle.evaluate(model, x, params, max_level)
    expected = [y, oracle.gradient((y * g).sum(), x), oracle.gradient((y * g).sum(), params)]
    for parts, tensor in zip((results.y, results.dx, results.dparams), expected, strict=True):
        probe = rng.normal(size=tensor.shape)  # One random projection stands for the whole array.
        for k in {algebra.size - 1, rng.integers(algebra.size)}:
            assert parts[k].shape == tensor.shape and parts[k].dtype == np.float64 and parts[k].flags.c_contiguous
            wanted = curve.component((tensor * torch.tensor(probe)).sum(), k)
            assert math.isclose(np.vdot(parts[k], probe), wanted, abs_tol=1e-10 * (1 + np.linalg.norm(parts[k])))
