import numpy as np
import pytest

import cupynn as cn
from tests.autodiff.checks import assert_same, check_derivatives, normal
from tests.older import standard_numpy

REARRANGEMENTS = {
    "reshape": lambda xp, x: xp.reshape(x, (4, -1)),
    "reshape a transpose": lambda xp, x: xp.reshape(x.T, (6, 1, 4)),
    "unit axes": lambda xp, x: xp.reshape(xp.reshape(x, (1, 2, 3, 1, 4)), (2, 1, 3, 4, 1)),
    "permute": lambda xp, x: xp.permute_dims(x, (1, 2, 0)),
    "moveaxis": lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    "matrix transpose": lambda xp, x: x.mT if xp is cn else x.swapaxes(-1, -2),
    "squeeze": lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=(0, -1)), axis=0),
    "flip": lambda xp, x: xp.flip(x, axis=(0, 2)),
    "broadcast": lambda xp, x: xp.broadcast_to(x[:, :1], (2, 2, 5, 4)),
    "concat": lambda xp, x: xp.concat([x, x[:, :0], x[:, 1:]], axis=-2),
    "concat flat": lambda xp, x: xp.concat([x[0], x], axis=None),
    "stack": lambda xp, x: xp.stack([x[0], x[1], x[0]], axis=-1),
    "meshgrid": lambda xp, x: xp.stack(xp.meshgrid(x[0, 0], x[1, :, 0], x[:, 2, 1])),
    "take": lambda xp, x: xp.take(x, [2, 0, 2], axis=1),
}
K, J = np.array([[1, -1, 0], [0, 0, 1]]), np.array([2, 0, -3], np.int32)
KEYS = [
    (),
    1,
    (-1, 2, np.int64(3)),
    np.s_[:, ::-1, 1::2],
    np.s_[None, ..., 3:0:-2, None],
    np.s_[5:, :],
    np.s_[:, -9::-1],
    K,
    [1, 1, 0],
    [],
    np.array(1),
    (K, J),
    (K, J, J),
    np.s_[:, K, J],
    np.s_[K, :, J],
    np.s_[0, :, J],
    np.s_[:, 0, J],
    np.s_[None, K, ::-1, None, 1],
    np.s_[:, J, ..., J],
    np.s_[..., J],
    np.array([True, False]),
    np.s_[:, normal(3, 4) > 0],
]


def check_rearrangement(ours, theirs, device):
    """NumPy says where each element goes, and PyTorch differentiates a plain look-up of those positions."""
    torch = pytest.importorskip("torch")
    positions = torch.tensor(np.array(theirs(np.arange(24).reshape(2, 3, 4))))
    values = [normal(2, 3, 4)]
    check_derivatives(
        lambda x: cn.exp(ours(x)), lambda x: x.take(positions).exp(), values, device, nestings=("rrr", "ffr")
    )


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearrangements(device, name):
    rearrange = REARRANGEMENTS[name]
    check_rearrangement(lambda x: rearrange(cn, x), lambda x: rearrange(standard_numpy, x), device)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing(device, key):
    check_rearrangement(lambda x: x[key], lambda x: x[key], device)


def test_concat_with_a_constant_part():
    torch = pytest.importorskip("torch")
    fixed = normal(2, 3)
    check_derivatives(
        lambda x: cn.concat([fixed, x]) ** 3, lambda x: torch.cat([torch.tensor(fixed), x]) ** 3, [normal(4, 3)], "cpu"
    )


def test_views_share_memory(device, mode):
    with mode():
        base = cn.zeros((2, 3), dtype="float64", device=device)
        views = base[1], base.T, cn.broadcast_to(base, (2, 2, 3)), cn.flip(base)
        views[0][::2] = 5
        base.reshape(-1)[0] = 7
    expected = np.array([[7.0, 0, 0], [5, 0, 5]])
    for view, wanted in zip(views, (expected[1], expected.T, [expected] * 2, np.flip(expected)), strict=True):
        assert_same(view, wanted)


def test_indices_on_a_gpu_take_the_nearest_end(gpu):
    x = cn.asarray([10.0, 20.0, 30.0], "float64", gpu)
    indices = cn.asarray([-(2**63), -4, -3, -1, 2, 3, 2**63 - 1], device=gpu)
    assert_same(x[indices], [10.0, 10, 10, 30, 30, 30, 30])
    assert_same(cn.grad(lambda x: cn.sum(x[indices]))(x), [3.0, 0, 4])
    assert_same(x[cn.asarray(np.array([2**64 - 1], np.uint64), device=gpu)], [30.0])
    with pytest.raises(IndexError, match="empty"):
        x[:0][indices]


@pytest.mark.parametrize(
    "key",
    [2, -3, [0, 2], np.array([-3]), (0, 0, 0), (..., ...), 1.0, np.array([0.0]), (0, True), "a", np.ones(3, bool)],
    ids=str,
)
def test_bad_indices(device, key):
    with pytest.raises(IndexError):
        cn.zeros((2, 3), device=device)[key]


def test_float16_gradients_add_up_in_float32(device):
    x = cn.zeros(2, dtype="float16", device=device)
    assert_same(cn.grad(lambda x: cn.sum(x[np.ones(4000, int)]))(x), np.float16([0, 4000]))


def test_empty_arrays(device, mode):
    def loss(x, w):
        rows = cn.concat([cn.exp(x) @ w, x[[]] @ w, x[:, [0, 0]]])
        return cn.sum(cn.linalg.norm(rows, axis=1)) + cn.sum(cn.max(x.T.reshape(0, 3), axis=1))

    x, w = cn.zeros((0, 3), dtype="float64", device=device), cn.asarray(normal(3, 2), device=device)
    with mode():
        value, (dx, dw) = cn.value_and_grad(loss, (0, 1))(x, w)
    assert float(value) == 0 and np.isnan(float(cn.mean(x)))
    assert_same(dx, np.zeros((0, 3)))
    assert_same(dw, np.zeros((3, 2)))
    assert_same(cn.prod(x, axis=0), np.ones(3))
    assert cn.random.Generator(0, device).normal(size=(0, 2)).numpy().shape == (0, 2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.reshape(4, -1), "cannot reshape"),
        (lambda x: x.reshape(-1, -1), "cannot reshape"),
        (lambda x: x.reshape(-2, -3), "cannot reshape"),
        (lambda x: cn.broadcast_to(x, (3,)), "cannot broadcast"),
        (lambda x: cn.concat([x, x.T]), "differ only along axis 0"),
        (lambda x: cn.concat([x, x[0]], axis=1), "differ only along axis 1"),
        (lambda x: cn.stack([x, x.T]), "one shape"),
        (lambda x: cn.stack([]), "at least one"),
        (lambda x: cn.squeeze(x, 0), "size 1"),
        (lambda x: cn.permute_dims(x, (0,)), "all 2 axes"),
        (lambda x: cn.sum(x, axis=(0, -2)), "repeated"),
        (lambda x: cn.sum(x, axis=2), "out of bounds"),
        (lambda x: cn.max(x[:0]), "no elements"),
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: cn.linalg.norm(x, 3), "order of a matrix"),
        (lambda x: cn.zeros((2, -1)), "negative"),
    ],
)
def test_bad_shapes(action, message):
    with pytest.raises(ValueError, match=message):
        action(cn.zeros((2, 3), device="cpu"))
