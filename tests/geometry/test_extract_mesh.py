"""`extract_mesh` gives a closed manifold with the right topology, place and orientation, on both back ends."""

import math

import numpy as np
import pytest

import cupynn as cn
from cupynn.geometry import sampling, slab
from cupynn.geometry.cases import CENTRE, case_table
from cupynn.geometry.lattice import Lattice
from cupynn.geometry.marching import march
from cupynn.runtime.device import CPU


def check_closed(vertices, faces):
    """Each edge is used once in each direction, each vertex has one fan, and no two vertices or corners coincide."""
    from scipy.sparse import coo_array, csgraph

    assert vertices.dtype == np.float64 and faces.dtype == np.int32
    assert np.array_equal(np.unique(faces), np.arange(len(vertices)))
    assert len(np.unique(vertices, axis=0)) == len(vertices)
    starts, ends, apexes = (np.roll(faces, -shift, axis=1).ravel().astype(np.int64) for shift in range(3))
    edges = starts * len(vertices) + ends
    order = np.argsort(edges)
    assert np.diff(edges[order]).all() and np.array_equal(edges[order], np.sort(ends * len(vertices) + starts))
    next_in_fan = order[np.searchsorted(edges[order], starts * len(vertices) + apexes)]
    fans = coo_array((np.ones(len(edges)), (np.arange(len(edges)), next_in_fan)))
    assert csgraph.connected_components(fans, directed=False)[0] == len(vertices)


def volume(vertices, faces):
    return np.linalg.det((vertices - vertices.mean(axis=0))[faces]).sum() / 6


def euler(vertices, faces):
    return len(vertices) - len(faces) // 2


def ball(x, radius=0.3):
    return np.linalg.norm(np.asarray(x) - 0.5, axis=1) - radius


def of_values(values, device, level=0.0, most_sites=None):
    on_device = cn.asarray(values, device=device)
    return march(lambda block: on_device[block], Lattice(values.shape), level, device, most_sites)


def test_a_torus_in_an_uneven_box(device):
    def torus(x):
        x, y, z = (np.asarray(x, np.float64) - [10, -3, 0.5]).T
        return np.hypot(np.hypot(x, y) - 1, z)

    bounds = [8.5, -4.6, 0], [11.6, -1.5, 1.1]
    vertices, faces = cn.extract_mesh(torus, resolution=(33, 30, 17), level=0.4, bounds=bounds, device=device)
    check_closed(vertices, faces)
    assert euler(vertices, faces) == 0 and np.abs(torus(vertices) - 0.4).max() < 4e-3
    assert volume(vertices, faces) == pytest.approx(2 * math.pi**2 * 0.4**2, rel=0.02)


def test_each_case_has_one_centre_at_most_and_no_diagonal_in_a_face():
    """So whatever its neighbours are, the only edges that it shares with one are those that end its patches."""
    table = case_table()
    assert np.count_nonzero(table[:, 0]) == 654
    for row in table[table[:, 0] > 0]:
        triangles = row[1:].reshape(-1, 3)[: row[0]].tolist()
        sides = [(triangle[i - 1], triangle[i]) for triangle in triangles for i in range(3)]
        fan = {b: c for a, b, c in triangles if a == CENTRE}
        assert len(set(sides)) == len(sides) and (not fan or (triangles[0][0] == CENTRE and len(fan) > 6))
        walk = list(fan)[:1]
        while walk and fan[walk[-1]] != walk[0]:
            walk.append(fan[walk[-1]])
        assert len(walk) == len(fan)
        for a, b in sides:
            in_a_face = any(d not in (a % 4, b % 4) and not (a ^ b) >> (2 + d) & 1 for d in range(3))
            assert (in_a_face and CENTRE not in (a, b)) == ((b, a) not in sides)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("depth", "components"), [(0.9, 2), (1.1, 1)])
def test_the_saddle_decides_an_ambiguous_face(device, axis, depth, components):
    values = np.ones((3, 4, 4), np.float32)
    values[1, 1, 1] = values[1, 2, 2] = -depth
    for turned in values, values[:, ::-1], -values:
        assert euler(*of_values(np.moveaxis(turned, 0, axis).copy(), device)) == 2 * components


def test_much_noise_is_closed():
    rng = np.random.default_rng(0)
    check_closed(*of_values(rng.normal(size=(41, 40, 39)) ** 3, CPU))


@pytest.mark.parametrize("kind", ["noise", "at the level", "infinite", "float64"])
def test_noise_is_closed_and_the_same_in_any_slabs(device, kind):
    rng = np.random.default_rng(0)
    values = {
        "noise": rng.normal(size=(11, 9, 14)).astype(np.float32),
        "at the level": np.float32([-1, 0.1, 1])[rng.integers(3, size=(6, 2, 35))],
        "infinite": np.float32([-np.inf, -3e38, 0, 1, 3e38, np.inf])[rng.integers(6, size=(7, 8, 5))],
        "float64": 0.1 + 1e-12 * rng.normal(size=(2, 9, 7)),
    }[kind]
    expected = of_values(values, CPU, 0.1)
    check_closed(*expected)
    assert volume(*expected) > 0 and expected[0].min() == 0 and expected[0].max() == 1
    for planes in 1, 2, 5, 100:
        vertices, faces = of_values(values, device, 0.1, planes * (values.shape[1] + 1) * (values.shape[2] + 1))
        assert np.array_equal(faces, expected[1]) and np.allclose(vertices, expected[0], rtol=0, atol=1e-14)


def test_it_encloses_just_the_points_below_the_level():
    """By the winding number, which is the sum of the faces' solid angles."""
    values = np.random.default_rng(1).integers(-1, 2, (6, 7, 8)).astype(np.float32)
    vertices, faces = of_values(values, CPU)
    points = np.indices(values.shape).reshape(3, -1).T / (np.array(values.shape) - 1)
    inner = ((points > 0) & (points < 1)).all(axis=1)
    rays = vertices[faces] - points[inner, None, None]
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    angles = 2 * np.arctan2(np.linalg.det(rays), 1 + (rays * np.roll(rays, 1, axis=2)).sum(axis=(2, 3)))
    np.testing.assert_allclose(angles.sum(axis=1) / (4 * math.pi), values.ravel()[inner] < 0, atol=1e-6)


def test_caps_lie_on_the_bounds_and_only_where_the_surface_meets_them(device):
    half = cn.extract_mesh(lambda x: np.asarray(x)[:, 1] - 0.5, resolution=7, bounds=(-1, 1), device=device)
    check_closed(*half)
    assert volume(*half) == pytest.approx(6, rel=1e-3) and np.abs(half[0]).max() == 1

    room = cn.extract_mesh(lambda x: -ball(x), resolution=19, device=device)
    check_closed(*room)
    assert euler(*room) == 2 and volume(*room) == pytest.approx(-4 / 3 * math.pi * 0.3**3, rel=0.03)

    for radius in -1, 2:
        vertices, faces = cn.extract_mesh(lambda x, r=radius: ball(x, r), resolution=5, device=device)
        assert vertices.shape == faces.shape == (0, 3)


def test_a_field_in_several_calls(device, monkeypatch):
    field = cn.Field(3, 2, None, cn.MLP(16, 1, bias=True, init="sphere"), "float32", device=device)
    monkeypatch.setattr(sampling, "GPU_ROWS", 1000)
    monkeypatch.setattr(sampling, "CPU_ROWS", 1000)
    sides = 13, 11, 15
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, side) for side in sides], indexing="ij"), axis=-1)
    values = field(points).numpy()
    for output, level in (0, 0.0), (-1, float(values[..., 1].mean())):
        vertices, faces = cn.extract_mesh(field, resolution=sides, output=output, level=level)
        expected = of_values(values[..., output], CPU, level)
        assert len(faces) and np.array_equal(faces, expected[1]) and np.allclose(vertices, expected[0], atol=1e-4)


def test_every_kind_of_function():
    torch = pytest.importorskip("torch")
    from cupynn.torch import Field

    def only_numpy(x):
        if not isinstance(x, np.ndarray):
            raise TypeError
        return ball(x)

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = torch.nn.Parameter(torch.full((3,), 0.5, dtype=torch.float64))

        def forward(self, x):
            assert x.dtype == torch.float64 and not torch.is_grad_enabled()
            return (x - self.centre).norm(dim=1, keepdim=True) - 0.3

    def with_tensors(x):
        if not isinstance(x, torch.Tensor):
            raise RuntimeError  # As the drop-in's modules and TorchScript do.
        return (x.view(-1, 3) - 0.5).norm(dim=1) - 0.3

    def on_the_cpu(x):
        return torch.dist(x, x) + (x - torch.full((3,), 0.5)).norm(dim=1) - 0.3

    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    expected = cn.extract_mesh(ball, resolution=12, device="cpu")
    functions = (
        lambda x: cn.linalg.norm(x - 0.5, axis=1) - 0.3,
        only_numpy,
        with_tensors,
        on_the_cpu,
        Module().to(place),
    )
    for function, where in [*[(function, None) for function in functions], (with_tensors, place)]:
        vertices, faces = cn.extract_mesh(function, resolution=12, level=torch.zeros(()), device=where)
        assert np.array_equal(faces, expected[1]) and np.allclose(vertices, expected[0], atol=1e-6)

    arguments = 3, 1, None, cn.MLP(16, 1, bias=True, init="sphere"), "float32"
    theirs, ours = (cn.extract_mesh(kind(*arguments), resolution=12) for kind in (Field, cn.Field))
    assert euler(*ours) == 2 and np.array_equal(theirs[1], ours[1]) and np.allclose(theirs[0], ours[0], atol=1e-6)


def test_the_first_nan_is_named(device):
    values = np.ones((9, 5, 3), np.float32)
    values[6, 1, 2] = values[6, 3, 0] = values[8, 0, 0] = np.nan
    with pytest.raises(ValueError, match=r"NaN at \(0.75, 0.25, 1\)"):
        of_values(values, device, most_sites=100)


def test_too_many_vertices(device, monkeypatch):
    monkeypatch.setattr(slab, "MOST_VERTICES", 50)
    with pytest.raises(ValueError, match="at most 50 vertices"):
        cn.extract_mesh(ball, resolution=9, device=device)


@pytest.mark.parametrize(
    ("field", "options", "error", "message"),
    [
        (ball, {"resolution": 1}, ValueError, "resolution must be an integer from 2 to 4,096"),
        (ball, {"resolution": (8, 8)}, ValueError, "one for each of the three axes"),
        (ball, {"level": math.nan}, ValueError, "level must be a finite number"),
        (ball, {"bounds": 1}, ValueError, "a pair of the lowest corner and the highest"),
        (ball, {"bounds": ([0, 1, 0], 1)}, ValueError, "below the highest along every axis"),
        (ball, {"bounds": (0, math.inf)}, ValueError, "each corner of bounds must be a finite number"),
        (ball, {"bounds": (1e7, 1e7 + 1)}, ValueError, "float32 cannot tell neighbouring points apart"),
        (ball, {"output": 1}, ValueError, "output must be an integer from -1 to 0"),
        (lambda x: x[0], {}, ValueError, r"the shape \(5,\) or \(5, outputs\), got \(3,\)"),
        (lambda x: (x, x), {}, TypeError, "to return an array, got tuple"),
        (lambda x: x.absent, {}, TypeError, "for a NumPy array: AttributeError: .*absent"),
        (lambda x: 1 / 0, {}, ZeroDivisionError, "division by zero"),
        (np.zeros((4, 4, 4)), {}, TypeError, "a field or a function of points, got ndarray"),
        (cn.Field(2, 1, None, cn.MLP(4, 1), device="cpu"), {}, ValueError, "a field of 3 inputs, got one of 2"),
    ],
)
def test_refusals(field, options, error, message):
    with pytest.raises(error, match=message):
        cn.extract_mesh(field, device="cpu", **options)


@pytest.mark.gpu
def test_full_slabs_on_a_gpu():
    def gyroid(x):
        x, y, z = (20 * x).T
        return cn.sin(x) * cn.cos(y) + cn.sin(y) * cn.cos(z) + cn.sin(z) * cn.cos(x)

    first, second = (cn.extract_mesh(gyroid, resolution=(301, 257, 259)) for _ in range(2))
    assert all(map(np.array_equal, first, second))
    check_closed(*first)
    assert volume(*first) == pytest.approx(0.5, abs=0.02)
