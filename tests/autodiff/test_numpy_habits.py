"""Lines that a NumPy user types give NumPy's results. Each runs with `xp` as NumPy, and then as cupynn."""

import warnings

import numpy as np
import pytest
import scipy.special

import cupynn as cn
from cupynn.common import trees
from tests.autodiff.checks import assert_same, normal

VALUES = {
    "a": normal(5, 7),
    "b": normal(5, 7, seed=1),
    "c": normal(3, 4, 5),
    "v": normal(7),
    "w": normal(5),
    "i": np.array([3, 1, 3, 0, 4, 1, 3]),
    "k": np.array([[2, 0, 2], [1, 1, 0], [2, 0, 2], [0, 5, 1]]),
    "odd": np.array([1.5, np.nan, -np.inf, 0.0, np.inf, -2.0, np.nan, 1.5]),
    "none": np.zeros((0, 3)),
}
LINES = """
a.sum(), a.sum(0), a.sum(axis=1, keepdims=True), a.mean(-1), a.max(), a.min(0), a.prod(1)
a.std(), a.var(1, ddof=1), a.argmax(), a.argmin(1), (a > 0).any(0), (a > -3).all()
a.clip(-0.5, 0.5), a.round(2), a.copy(), a.T.flatten(), a.ravel(), a[:, :1].squeeze()
c.transpose(), c.transpose(2, 0, 1), c.transpose((1, 0, 2)), c.swapaxes(0, -1), xp.transpose(a)
a.tolist(), a.nbytes, a.itemsize, 3 in i, 7 in i, divmod(i, 2), divmod(7, i + 1), divmod(a, 0.75)
a.cumsum(), a.cumsum(0), a.cumprod(1), i.cumsum(), (a > 0).cumsum(1), none.cumsum(0)
a.argsort(), a.argsort(0), a.dot(v), a.diagonal(), a.trace(), a.take([0, 3], 1), v.repeat(2), i.nonzero()
xp.concatenate([a, b]), xp.concatenate([a, b], axis=1), xp.hstack([a, b]), xp.hstack([v, w]), xp.vstack([a, v])
xp.column_stack([w, a]), xp.split(a, [2, 3], axis=1), xp.split(c, 2, 1), xp.array_split(v, 3)
xp.atleast_1d(v[0]), xp.atleast_2d(v), xp.broadcast_arrays(w[:, xp.newaxis], i), xp.array(a), xp.copy(a.T)
xp.roll(a, 3), xp.roll(a, -9, 1), xp.roll(c, (1, 2), (0, 2)), xp.roll(none, 1, 0)
xp.tile(v, 2), xp.tile(a, (2, 1, 3)), xp.repeat(a, 2), xp.repeat(a, i, 1), xp.repeat(v, [2]), xp.repeat(a, 0, 0)
xp.pad(a, 1), xp.pad(a, ((0, 2), (3, 1)), constant_values=4), xp.pad(v, (9, 2), "reflect"), xp.pad(a, 2, "edge")
xp.pad(v, 3, mode="wrap"), xp.pad(v, 3, mode="symmetric")
xp.diag(v), xp.diag(v, 2), xp.diag(v, -1), xp.diag(a), xp.diag(a, 3), xp.diag(a, -9), xp.trace(c), xp.trace(a, 1)
xp.tril(a), xp.triu(c, 1), xp.tril(a > 0, -1), xp.diagonal(c, -1, 2, 1)
xp.diff(a), xp.diff(a, 2, axis=0), xp.diff(v, prepend=0.5), xp.diff(a > 0), xp.diff(v, 9)
xp.sort(a), xp.sort(a, 0), xp.sort(a, axis=None), xp.sort(odd), xp.sort(i), xp.sort(none, 0), xp.sort(a > 0)
xp.searchsorted(xp.sort(v), a), xp.searchsorted(xp.sort(i), i, side="right"), xp.searchsorted(xp.sort(odd), odd)
xp.searchsorted(v, w, sorter=xp.argsort(v)), xp.take_along_axis(a, xp.argsort(b, 0), 0)
xp.median(a), xp.median(c, 1), xp.median(c, (0, 2), keepdims=True), xp.median(odd)
xp.quantile(a, [0, 0.3, 1], 0), xp.percentile(v, 90)
xp.interp(a, xp.sort(v), v), xp.interp(3 * w, xp.sort(v), v, left=-9, right=9), xp.interp(w, v[:1], v[:1])
xp.unique(i), xp.unique(odd), xp.unique(i, True, True, True), xp.unique(k, axis=0, return_counts=True)
xp.nonzero(k), xp.where(a > 0), xp.argwhere(c > 1), xp.count_nonzero(k, 0), xp.nonzero(none)
xp.dot(v, v), xp.dot(a, b.T), xp.dot(c, a), xp.dot(a, 2.0), xp.outer(v, w), xp.cross(a[:, :3], b[:, :3])
xp.tensordot(a, b), xp.tensordot(c, a, 1), xp.tensordot(c, c, ([0, 2], [0, 2])), xp.tensordot(v, w, 0)
xp.einsum("ij,kj->ik", a, b), xp.einsum("ij,j", a, v), xp.einsum("ii", a[:, :5]), xp.einsum("ii->i", a[:, :5])
xp.einsum("...i,ij,j->...", c, a, v), xp.einsum("ji", a), xp.einsum("ijk->", c), xp.einsum("ij,ij->i", a, b[:1])
xp.allclose(a, a + 1e-10), xp.allclose(a, b), xp.isclose(odd, odd), xp.isclose(odd, odd, equal_nan=True)
xp.array_equal(a, a), xp.array_equal(a, a.T), xp.nan_to_num(odd), xp.nan_to_num(odd, nan=1, posinf=2, neginf=3)
xp.arctan2(a, b), xp.arccos(a / 9), xp.arcsinh(a), xp.power(abs(a), b), xp.mod(a, 0.3), xp.absolute(a) * xp.pi
xp.deg2rad(a), xp.rad2deg(a), xp.cbrt(a), xp.exp2(a), xp.copysign(a, b), xp.signbit(-a), xp.nextafter(a, b)
a[a > 0], a[w > 0], a[:, v > 0], c[c[..., 0] > 0], a[w > 0, 2], a[a > 9], v[v[0] > -9]
xp.linspace(v, v + 1, 4), xp.linspace(0, 1, dtype=xp.float64, **on), xp.arange(70001, **on)[-3:]
""".strip().splitlines()
ASSIGNMENTS = """
a[a > 0] = 0
a[a > 0] = b[a > 0]
a[w > 0] = v
a[:, v > 0] = w[:, None]
a[a > 0] *= 2
a[[0, 3], [1, 2]] = w[:2]
a[1:, i[:2]] = 7
w[i] = v
w[i] += 1
c[[0, 2], :, [4, 1]] = a[:2, :4]
v[xp.argsort(v)] = v.copy()
k[k == 2] = 9
""".strip().splitlines()
MISTAKES = """
xp.cumsum(a, 2); xp.sort(a, -3); a.swapaxes(0, 2); xp.split(v, 2); xp.repeat(v, [1, 2]); xp.repeat(v, -1)
xp.pad(v, -1); xp.pad(v, 1.5); xp.diag(c); xp.dot(a, a); xp.tensordot(a, c, 1); xp.hstack([a, c])
xp.einsum("ij,jk", a, a); xp.einsum("ijk", a); xp.einsum("ij->k", a); xp.interp(v, v, w); xp.quantile(a, 2)
xp.searchsorted(v, w, side="up"); xp.take_along_axis(a, i, 0); xp.take_along_axis(a, a, 0)
xp.linalg.inv(a); xp.linalg.solve(a[:, :5], v); a[v > 0]; a[v > 0] = 1; a[i] = w
""".strip().replace("; ", "\n").splitlines()  # fmt: skip


def names(xp, device=None):
    if xp is np:
        return {"xp": np, "on": {}, **{name: value.copy() for name, value in VALUES.items()}}
    return {"xp": cn, "on": {"device": device}, **{name: cn.array(x, device=device) for name, x in VALUES.items()}}


@pytest.mark.parametrize("line", LINES)
def test_an_expression(line, device):
    with np.errstate(all="ignore"):
        expected = trees.leaves(eval(line, names(np)))
    for actual, wanted in zip(trees.leaves(eval(line, names(cn, device))), expected, strict=True):
        if isinstance(actual, cn.Array):
            assert actual.device is device
            assert_same(actual, wanted, 1e-13, 1e-13)
        else:
            assert actual == wanted


@pytest.mark.parametrize("line", ASSIGNMENTS)
def test_an_assignment(line, device):
    ours, theirs = names(cn, device), names(np)
    exec(line, ours), exec(line, theirs)
    for name in VALUES:
        assert_same(ours[name], theirs[name])


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_numpys_kind_of_error(line, device):
    with pytest.raises(Exception) as theirs:
        exec(line, names(np))
    with pytest.raises(type(theirs.value)):
        exec(line, names(cn, device))


def test_special_functions_match_scipys(device):
    values = np.append(300 * normal(3, 5), np.full((3, 1), -np.inf), 1)
    x = cn.asarray(values, device=device)
    assert_same(cn.erf(x / 300), scipy.special.erf(values / 300), 1e-14)
    assert_same(cn.softmax(x), scipy.special.softmax(values, -1), 1e-12, 1e-300)
    assert_same(cn.logsumexp(x, 0), np.logaddexp.reduce(values, 0), 1e-14)


def test_numpys_own_functions_still_give_numpys_arrays(device):
    a = cn.asarray(VALUES["a"], device=device)
    for name in "sum mean std max argmax cumsum transpose squeeze ravel sort round median".split():
        result = getattr(np, name)(a)
        assert isinstance(result, np.ndarray | np.generic) and np.array_equal(result, getattr(np, name)(VALUES["a"]))


def test_a_missing_name_suggests_ours():
    for get, advice in [
        (lambda: cn.nansum, r"sum\(where\(isnan"),
        (lambda: cn.random.randn, r"random\.normal"),
        (lambda: cn.linalg.eig, r"linalg\.eigh"),
        (lambda: cn.histogram, "numpy.histogram takes our arrays"),
        (lambda: cn.softmaxx, "did you mean 'softmax'"),
        (lambda: cn.ones(1, device="cpu").fill, r"a\[\.\.\.\] = value"),
    ]:
        with pytest.raises(AttributeError, match=advice):
            get()


def test_augmented_assignment_warns_where_numpy_would_have_written(device):
    a, field = cn.zeros(4, device=device), cn.Field(2, 1, network=cn.MLP(16, 1), device=device)
    view, params, before = a[:2], field.params, field.params.numpy()
    with pytest.warns(UserWarning, match=r"shared its memory.*a\[\.\.\.\] \+= b"):
        view += 1
    with pytest.warns(UserWarning, match=r"whose parameters.*a\[\.\.\.\] \*= b"):
        params *= 2
    assert a.tolist() == [0] * 4 and view.tolist() == [1] * 2 and np.array_equal(field.params.numpy(), before)


def test_augmented_assignment_is_quiet_where_it_means_what_numpys_does(device):
    a, field = cn.zeros(4, device=device), cn.Field(2, 1, network=cn.MLP(16, 1), device=device)
    before = field.params.numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        a += 1
        a[:2] += 1
        a[...] *= 2
        reshaped = cn.zeros(4, device=device).reshape(2, 2)
        reshaped += 1
        field.params *= 2
    assert a.tolist() == [4, 4, 2, 2] and np.array_equal(field.params.numpy(), 2 * before)


def test_the_standards_namespace(device):
    x = cn.asarray([3, 1, 3], device=device)
    assert x.__array_namespace__(api_version="2024.12") is cn and cn.__array_api_version__ == "2024.12"
    assert [part.tolist() for part in cn.unique_all(x)] == [[1, 3], [1, 0], [1, 0, 1], [1, 2]]
    assert cn.cumulative_prod(x, include_initial=True).tolist() == [1, 3, 3, 9]
    assert cn.argsort(x, descending=True).tolist() == [0, 2, 1]
    assert set(cn.__array_namespace_info__().dtypes(kind="real floating")) == {"float32", "float64"}
    with pytest.raises(ValueError, match=r"up to 2024\.12"):
        x.__array_namespace__(api_version="2099.12")


def test_permutations_and_choices_have_the_right_odds(device):
    generator = cn.random.Generator(3, device)
    order = generator.permutation(1001).numpy()
    assert sorted(order) == list(range(1001)) and abs(np.corrcoef(order, np.arange(1001))[0, 1]) < 0.1
    assert np.array_equal(order, cn.random.Generator(3, "cpu").permutation(1001).numpy())
    odds = [0.5, 0.0, 0.125, 0.375]
    counts = np.bincount(generator.choice(4, 4000, p=odds).numpy())
    assert counts[1] == 0 and np.allclose(counts / 4000, odds, atol=0.03)
    assert sorted(generator.choice([5, 6, 7, 8], 3, replace=False, p=odds).tolist()) == [5, 7, 8]
    with pytest.raises(ValueError):
        generator.choice(3, 4, replace=False)


@pytest.mark.parametrize("dtype", ["uint8", "uint64"])
def test_unsigned_indices(dtype, device):
    a = cn.arange(5, device=device)
    assert a[np.array([4, 0], dtype)].tolist() == [4, 0]
    with pytest.raises(IndexError, match="index 5"):
        a[np.array([5], dtype)]


def test_numpys_functions_take_an_array_by_keyword(device):
    assert np.sum(a=cn.arange(5, device=device)) == 10


def test_results_that_numpy_copies_may_be_written(device):
    a = cn.ones((2, 2), device=device)
    for result in +a, a**1, cn.clip(a), cn.take(a, 1, axis=0), cn.conj(a):
        result[...] = 0
    assert a.tolist() == [[1, 1], [1, 1]]


def test_the_first_power_of_a_mask(device):
    assert (cn.asarray([True, False], device=device) ** 1).tolist() == [True, False]
