"""Factorisations against NumPy's, and their derivatives against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import cupynn as cn
from tests.autodiff.checks import assert_same, check_derivatives, normal

SHAPES = [(3, 1, 1), (67, 3, 3), (2, 2, 5, 5), (11, 11), (0, 2, 2)]


def transposed(a):
    return a.swapaxes(-1, -2)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_square_matrices(shape, device):
    a, b = normal(*shape), normal(shape[-1], 2)
    x, positive = cn.asarray(a, device=device), a @ transposed(a) + np.eye(shape[-1])
    assert_same(cn.linalg.det(x), np.linalg.det(a), 1e-10)
    for ours, theirs in zip(cn.linalg.slogdet(x), np.linalg.slogdet(a), strict=True):
        assert_same(ours, theirs, 1e-10)
    assert_same(cn.linalg.inv(x), np.linalg.inv(a), 1e-8)
    assert_same(cn.linalg.solve(x, b), np.linalg.inv(a) @ b, 1e-8)
    assert_same(cn.linalg.matrix_power(x, -3), np.linalg.matrix_power(a, -3), 1e-7)
    assert_same(cn.linalg.cholesky(cn.asarray(positive, device=device)), np.linalg.cholesky(positive), 1e-10)


def hard_matrices(rows, columns):
    """Random ones, and those that iterations find difficult: zero, of low rank, with ties, huge, tiny and graded."""
    a = normal(4, rows, columns)
    special = [0 * a[0], np.ones_like(a[0]), np.eye(rows, columns), 1e200 * a[1], 1e-200 * a[2]]
    return np.concatenate([a, special, [a[3] * 1e-4 ** np.arange(columns)]])


def assert_rebuilds(product, a):
    scale = np.maximum(abs(a).max((-2, -1), keepdims=True), 1e-300)
    assert_allclose(product / scale, a / scale, atol=1e-12)


def assert_orthonormal(columns):
    assert_allclose(transposed(columns) @ columns - np.eye(columns.shape[-1]), 0, atol=1e-12)


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_eigh(size, device):
    a = hard_matrices(size, size)
    a = a + transposed(a)
    values, vectors = (part.numpy() for part in cn.linalg.eigh(cn.asarray(np.tril(a), device=device)))
    assert (np.diff(values) >= 0).all()
    assert_orthonormal(vectors)
    assert_rebuilds(vectors * values[:, None] @ transposed(vectors), a)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (7, 3), (2, 5)], ids=str)
@pytest.mark.parametrize("complete", [False, True])
def test_qr_and_svd(shape, complete, device):
    a, rank = hard_matrices(*shape), min(shape)
    x = cn.asarray(a, device=device)
    q, r = (part.numpy() for part in cn.linalg.qr(x, "complete" if complete else "reduced"))
    assert q.shape[-1] == (shape[0] if complete else rank) and not np.tril(r, -1).any()
    assert_orthonormal(q)
    assert_rebuilds(q @ r, a)
    u, values, vh = (part.numpy() for part in cn.linalg.svd(x, complete))
    assert (u.shape[-1], vh.shape[-2]) == (shape if complete else (rank, rank))
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    assert_orthonormal(u), assert_orthonormal(transposed(vh))
    assert_rebuilds(u[..., :rank] * values[:, None] @ vh[:, :rank], a)


def test_what_is_made_of_the_singular_values(device):
    a = normal(3, 5, 2) @ normal(3, 2, 4)
    x = cn.asarray(a, device=device)
    assert cn.linalg.matrix_rank(x).tolist() == [2] * 3
    assert_same(cn.linalg.pinv(x), np.linalg.pinv(a, 1e-10), 1e-9)
    for order in "fro", "nuc", 1, -1, 2, np.inf:
        assert_same(cn.linalg.matrix_norm(x, ord=order), np.linalg.norm(a, order, (1, 2)), 1e-12)
    for order in 0, 1, 3, -1.5, np.inf:
        assert_same(cn.linalg.norm(x, order, 1), np.linalg.norm(a, order, 1), 1e-12)


def test_both_devices_choose_the_same_signs(gpu):
    a = normal(5, 4, 4, dtype=np.float32)
    for factorise in cn.linalg.eigh, cn.linalg.qr, cn.linalg.svd:
        results = [factorise(cn.asarray(a, device=device)) for device in (gpu, "cpu")]
        for ours, twin in zip(*results, strict=True):
            assert_same(ours, twin.numpy(), atol=1e-5)


def test_a_bad_matrix_gives_nans_and_spoils_no_other(device):
    x = cn.asarray(np.stack([np.eye(4), np.zeros((4, 4)), np.full((4, 4), np.inf)]), device=device)
    for function in cn.linalg.inv, cn.linalg.cholesky:
        result = function(x).numpy()
        assert np.array_equal(result[0], np.eye(4)) and np.isnan(result[1:]).all()
    assert_same(cn.linalg.det(x), [1, 0, np.nan])
    assert_same(cn.linalg.svdvals(x)[:, 0], [1, 0, np.nan])


def test_a_matrix_past_the_size_limit_is_refused(gpu):
    with pytest.raises(ValueError, match="at most 128 rows"):
        cn.linalg.inv(cn.eye(129, device=gpu))


def _lower(a):
    return a.tril() + a.tril(-1).mT


def _projectors(result):
    """They do not depend on the vectors' signs."""
    return result[1][..., None, :] * result[1][..., None, :, :]


def _svd(xp):
    def parts(a):
        u, values, vh = xp.linalg.svd(a, full_matrices=False)
        return u[..., None, :] * vh.mT[..., None, :, :] * values[..., None, None, :] ** 2

    return parts


SQUARE, TALL = normal(2, 4, 4) + 3 * np.eye(4), normal(2, 4, 3)
CASES = {
    "det": (cn.linalg.det, torch.linalg.det, SQUARE),
    "det of three": (cn.linalg.det, torch.linalg.det, SQUARE[:, :3, :3]),
    "det of seven": (cn.linalg.det, torch.linalg.det, normal(7, 7)),
    "slogdet": (lambda a: cn.linalg.slogdet(a)[1], lambda a: torch.linalg.slogdet(a)[1], SQUARE),
    "inv": (cn.linalg.inv, torch.linalg.inv, SQUARE),
    "solve": (cn.linalg.solve, lambda a, b: a.inverse() @ b, SQUARE, TALL[0]),
    "cholesky": (cn.linalg.cholesky, lambda a: torch.linalg.cholesky(_lower(a)), SQUARE + 3 * np.eye(4)),
    "eigvalsh": (cn.linalg.eigvalsh, lambda a: torch.linalg.eigvalsh(_lower(a)), SQUARE),
    "eigh": (lambda a: _projectors(cn.linalg.eigh(a)), lambda a: _projectors(torch.linalg.eigh(_lower(a))), SQUARE),
    "qr": (lambda a: cn.concat(cn.linalg.qr(a), -2), lambda a: torch.cat(torch.linalg.qr(a), -2), TALL),
    "wide qr": (lambda a: cn.concat(cn.linalg.qr(a.mT), -1), lambda a: torch.cat(torch.linalg.qr(a.mT), -1), TALL),
    "svd": (_svd(cn), _svd(torch), TALL),
    "wide svd": (_svd(cn), _svd(torch), transposed(TALL).copy()),
    "pinv": (cn.linalg.pinv, torch.linalg.pinv, TALL),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    ours, theirs, *values = CASES[name]
    check_derivatives(ours, theirs, values, "cpu", nestings=["rfr", "frf"])


@pytest.mark.parametrize("name", ["solve", "eigh"])
def test_derivatives_by_kernels(name, gpu):
    ours, theirs, *values = CASES[name]
    check_derivatives(ours, theirs, values, gpu, nestings=["r"])


def test_derivatives_that_exist_where_the_factors_have_none():
    identity, singular = cn.eye(4, dtype="float64", device="cpu"), np.diag([2.0, 3.0, 4.0, 0.0])
    assert_same(cn.grad(lambda a: cn.sum(cn.linalg.eigvalsh(a) ** 2))(identity), 2 * np.eye(4))
    assert_same(cn.grad(lambda a: cn.linalg.matrix_norm(a, ord="nuc"))(identity), np.eye(4))
    assert_same(cn.grad(cn.linalg.det)(cn.asarray(singular, device="cpu")), np.diag([0, 0, 0, 24.0]), atol=1e-12)
