"""From geometry to outward points, a guide and a mesh, against shapes whose distance has a formula."""

import numpy as np
import pytest
import trimesh

from cupynn.apps.sdf.geometry import Cloud, Mesh, gear
from cupynn.apps.sdf.guide import rough_distance
from cupynn.apps.sdf.preview import render
from cupynn.apps.sdf.shape import normalise
from cupynn.apps.sdf.surface import extract, topology, write_ply

BALL = trimesh.creation.icosphere(4)
VERTICES, FACES = np.array(BALL.vertices), np.array(BALL.faces)

pytestmark = pytest.mark.usefixtures("fewer_points")


def lattice(cells):
    return np.moveaxis(np.indices((cells + 1,) * 3), 0, -1) / cells


def ball_distance(cells, radius=0.4):
    return (np.linalg.norm(lattice(cells) - 0.5, axis=-1) - radius).astype(np.float32)


def balls(*specifications):
    """Each is an x position, a radius, and 1 for outward faces or -1 for inward."""
    vertices = [VERTICES * radius + [x, 0, 0] for x, radius, _ in specifications]
    faces = [FACES[:, ::side] + index * len(VERTICES) for index, (_, _, side) in enumerate(specifications)]
    return Mesh(np.concatenate(vertices), np.concatenate(faces))


def solid(geometry):
    """The guide's surface, in the input's coordinates."""
    prepared = normalise(geometry)
    mesh = extract(rough_distance(prepared, 64))
    return trimesh.Trimesh(prepared.transform.to_input(mesh.vertices), mesh.faces, process=False)


def scrambled():
    """Every face has its own vertices, and half of them face inward."""
    turned = np.where(np.random.default_rng(0).random((len(FACES), 1)) < 0.5, FACES, FACES[:, ::-1])
    return Mesh(VERTICES[turned].reshape(-1, 3), np.arange(FACES.size).reshape(-1, 3))


def with_failed_normals():
    normals = VERTICES.copy()
    normals[100::50], normals[101::50] = 0, np.nan
    return Cloud(np.tile(VERTICES, (2, 1)), np.tile(normals, (2, 1)))


UNIT_BALLS = {
    "far away": Mesh(VERTICES * 1e-3 + [4e6, -5e6, 100], FACES),
    "tiny": Mesh(VERTICES * 1e-200, FACES),
    "huge": Mesh(VERTICES * 1e200, FACES),
    "unused vertex": Mesh(np.vstack([VERTICES, [1e9, 0, 0]]), FACES),
    "inward": Mesh(VERTICES, FACES[:, ::-1]),
    "scrambled": scrambled(),
    "double-sided": Mesh(VERTICES, np.vstack([FACES[:, ::-1], FACES])),
    "cloud": Cloud(VERTICES + 1e6, VERTICES),
    "inward cloud": Cloud(VERTICES, -VERTICES * np.linspace(0.01, 50, len(VERTICES))[:, None]),
    "cloud with mixed normals": Cloud(
        VERTICES, VERTICES * np.random.default_rng(0).choice([-1, 1], (len(VERTICES), 1))
    ),
    "cloud with normals that face one way": Cloud(VERTICES, VERTICES * np.where(VERTICES[:, :1] < 0, -1, 1)),
    "cloud without normals": Cloud(VERTICES),
    "repeated cloud with failed normals": with_failed_normals(),
}


@pytest.mark.parametrize("name", UNIT_BALLS)
def test_points_lie_on_the_ball_and_face_out(name):
    prepared = normalise(UNIT_BALLS[name])
    np.testing.assert_allclose(np.linalg.norm(prepared.points - 0.5, axis=1), 0.4, atol=1e-3)
    assert (prepared.normals * (prepared.points - 0.5) / 0.4).sum(1).min() > 0.99
    np.testing.assert_allclose(np.linalg.norm(prepared.normals, axis=1), 1)
    distance = ball_distance(64)
    assert abs(prepared.winding - (distance < 0))[abs(distance) > 0.05].max() < 0.3


def test_guide_is_the_distance_to_a_box():
    box = trimesh.creation.box((0.8, 0.5, 0.3))
    beyond = abs(lattice(128) - 0.5) - [0.4, 0.25, 0.15]
    exact = np.linalg.norm(np.maximum(beyond, 0), axis=-1) + np.minimum(beyond.max(axis=-1), 0)
    error = abs(rough_distance(normalise(Mesh(np.array(box.vertices), np.array(box.faces))), 128) - exact)
    assert error.mean() < 1.5e-3 and np.quantile(error, 0.9999) < 0.015
    assert np.median(error[abs(exact) < 0.01]) < 1e-5


@pytest.mark.parametrize(
    "mesh, volume, components",
    [
        pytest.param(balls((0, 1, 1), (0, 0.6, -1)), 1 - 0.6**3, 2, id="cavity"),
        pytest.param(balls((0, 1, -1), (2, 0.7, 1)), 1 + 0.7**3, 2, id="one part inside out"),
        pytest.param(balls((0, 1, 1), (1, 1, 1)), 2 - 5 / 16, 1, id="overlap"),
        pytest.param(Mesh(VERTICES, FACES[BALL.triangles_center[:, 2] < 0.5]), 1 - 5 / 32, 1, id="open"),
    ],
)
def test_solids(mesh, volume, components):
    result = solid(mesh)
    assert result.is_watertight and result.body_count == components
    assert result.volume == pytest.approx(volume * 4 / 3 * np.pi, rel=0.04)


@pytest.mark.parametrize("flaw", ["uneven", "clumps", "strays", "noise"])
def test_flawed_scans(flaw):
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(20_000, 3))
    points = normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    if flaw == "uneven":
        points = normals = points[rng.random(len(points)) < np.where(points[:, 0] > 0, 1, 0.04)]
    elif flaw == "clumps":
        normals = np.tile(points[:2000], (10, 1))
        points = normals + 1e-6 * rng.normal(size=normals.shape)
    elif flaw == "strays":
        points = np.vstack([rng.uniform(-1.2, 1.2, (40, 3)), points[40:]])
    else:
        points, normals = (points + spread * rng.normal(size=points.shape) for spread in (0.005, 0.2))
    result = solid(Cloud(points, normals))
    assert result.body_count == 1 and result.volume == pytest.approx(4 / 3 * np.pi, rel=0.03)


def test_a_sheet_becomes_a_thin_slab():
    plane = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
    height, slope = 0.05 * np.sin(5 * plane[:, 0]), 0.25 * np.cos(5 * plane[:, 0])
    result = solid(Cloud(np.column_stack([plane, height]), np.column_stack([-slope, 0 * slope, 1 + 0 * slope])))
    assert result.is_watertight and result.body_count == 1
    assert 0.1 < result.volume < 0.6 and abs(result.bounds[:, 2]).max() < 0.2


def test_gear_is_closed_with_one_hole():
    mesh = trimesh.Trimesh(gear().vertices, gear().faces)
    assert mesh.is_volume and mesh.euler_number == 0


def test_surface_file_is_outward_and_precise_far_from_the_origin(tmp_path):
    mesh = extract(ball_distance(40, 0.25))  # Passes exactly through some of the lattice's points.
    assert topology(mesh)["components"] == 1 and topology(mesh)["euler"] == 2
    write_ply(tmp_path / "a.ply", Mesh(mesh.vertices + 1e7, mesh.faces))
    loaded = trimesh.load_mesh(tmp_path / "a.ply", process=False)
    merged = trimesh.Trimesh(loaded.vertices - 1e7 - 0.5, loaded.faces)
    np.testing.assert_allclose(np.linalg.norm(merged.vertices, axis=1), 0.25, atol=5e-4)
    assert merged.is_volume and merged.volume == pytest.approx(4 / 3 * np.pi / 64, rel=0.02)


def test_surface_is_closed_at_the_walls_and_may_be_empty():
    cut = extract(ball_distance(20, 0.6))
    assert trimesh.Trimesh(cut.vertices, cut.faces).is_volume
    assert topology(extract(ball_distance(8, -1))) == {"vertices": 0, "faces": 0, "components": 0, "euler": 0}


def test_a_ball_renders_as_a_disk_lit_from_above():
    volume = ball_distance(48)
    picture = render(volume, extract(volume).vertices)
    assert picture[..., 3].mean() == pytest.approx(np.pi / 4 / 1.06**2, rel=0.02)
    assert picture[120, 240, :3].sum() > 1.3 * picture[400, 240, :3].sum()
