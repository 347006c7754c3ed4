"""Compares derivatives with PyTorch's, in float64."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cupynn as cn

# One letter for each order: a reverse or a forward derivative.
EVERY_NESTING = ("rrr", "fff", "rfr", "frf", "ffr", "rrf")


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    actual, expected = actual.numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, rtol=rtol, atol=atol)


def _expected(function, values, weights, directions):
    """The gradient of the weighted result, then that of its derivative along each direction in turn."""
    torch = pytest.importorskip("torch")
    args = [torch.tensor(value, requires_grad=True) for value in values]
    scalar, gradients = (function(*args) * torch.tensor(weights)).sum(), []
    for direction in directions:
        scalar = scalar + sum(0 * (arg**2).sum() for arg in args)  # PyTorch refuses to differentiate a constant.
        parts = torch.autograd.grad(scalar, args, create_graph=True)
        gradients.append([part.detach().numpy() for part in parts])
        scalar = sum((part * torch.tensor(step)).sum() for part, step in zip(parts, direction, strict=True))
    return gradients


def _along(function, direction, how):
    if how == "f":
        return lambda args: cn.jvp(function, (args,), (direction,))[1]
    return lambda args: sum(cn.sum(part * step) for part, step in zip(cn.grad(function)(args), direction, strict=True))


def check_derivatives(ours, theirs, values, device, mode=nullcontext, nestings=EVERY_NESTING):
    """Checks the value, and every order of each nesting. A reverse derivative is checked in every element."""
    torch = pytest.importorskip("torch")
    result = theirs(*map(torch.tensor, values)).numpy()
    weights = normal(*result.shape, seed=1)
    directions = [[normal(*value.shape, seed=10 * k + i) for i, value in enumerate(values)] for k in (1, 2, 3)]
    expected = _expected(theirs, values, weights, directions)
    args = [cn.asarray(value, device=device) for value in values]
    with mode():
        assert_same(ours(*args), result, 1e-12, 1e-12)
        for nesting in nestings:

            def scalar(args):
                return cn.sum(ours(*args) * weights)

            for how, direction, gradient in zip(nesting, directions, expected, strict=False):
                if how == "r":
                    for part, wanted in zip(cn.grad(scalar)(args), gradient, strict=True):
                        assert_same(part, wanted, 1e-9, 1e-9)
                scalar = _along(scalar, direction, how)
                if how == "f":
                    slope = sum(np.sum(part * step) for part, step in zip(gradient, direction, strict=True))
                    assert_same(scalar(args), slope, 1e-9, 1e-9)
