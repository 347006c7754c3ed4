"""Inside and outside of untidy inputs, and the comparison of a result with its input."""

import numpy as np
import pytest
import trimesh

from cupynn.apps.sdf import check
from cupynn.apps.sdf.geometry import Cloud, Mesh, dot
from cupynn.apps.sdf.guide import rough_distance
from cupynn.apps.sdf.shape import Choices, normalise
from cupynn.apps.sdf.training import CPU_RECIPE, GPU_RECIPE, doublings, target_rows
from cupynn.apps.sdf.winding import interpolate
from tests.apps.sdf.solids import box, joined, turned

pytestmark = pytest.mark.usefixtures("fewer_points")

CORNERS, SIDES = box()
PANELS = [(0.99 * CORNERS[side] + 0.01 * CORNERS[side].mean(axis=0), [[0, 1, 2, 3]]) for side in SIDES]
WALL = np.array([[1, 0, 0], [1, 2, 0], [1, 2, 1], [1, 0, 1.0]]), [[0, 1, 2, 3]]
ROOM = joined(turned(box(high=(5, 4, 3))), box((1, 1, 0.5), (3, 2, 1.5)))
BALL = trimesh.creation.icosphere(4)
CELLS = [box(corner, np.add(corner, 1)) for corner in np.ndindex(3, 2, 1)]
SQUARES = [(corners[side], [[0, 1, 2, 3]]) for corners, sides in CELLS for side in sides]
BOXES = {
    "double-sided": joined(box(), turned(box())),
    "loose panels": joined(*PANELS[::2], *map(turned, PANELS[1::2])),
    "loose panels around a wall": joined(*PANELS, WALL),
    "touching": joined(box(high=(1.5, 2, 1)), turned(box(low=(1.5, 0, 0)))),
    "six cubes": joined(*CELLS),
    "six cubes with each wall once": joined(*{tuple(each[0].mean(axis=0)): each for each in SQUARES}.values()),
    "six cubes with mixed winding": joined(*SQUARES[::5], *(turned(each) for i, each in enumerate(SQUARES) if i % 5)),
    "mirrored halves with a hole": joined((box(high=(1.5, 2, 1))[0], SIDES[:-1]), turned(box(low=(1.5, 0, 0)))),
    "sharing one wall": joined(box(high=(1, 2, 1)), (box(low=(1, 0, 0))[0], SIDES[:-1])),
    "overlapping": joined(box(high=(2, 2, 1)), box(low=(1, 0, 0)), box((0.5, 0.5, 0.2), (2.5, 1, 0.8))),
    "double-sided with a hole": joined((CORNERS, SIDES[:-1]), turned((CORNERS, SIDES[:-1]))),
}


def box_distance(points):
    beyond = abs(points - [1.5, 1, 0.5]) - [1.5, 1, 0.5]
    return np.linalg.norm(np.maximum(beyond, 0), axis=-1) + np.minimum(beyond.max(axis=-1), 0)


def guide_at(shape, points, cells=32):
    return interpolate(rough_distance(shape, cells), shape.transform.to_unit(np.array(points))) * shape.transform.scale


def scanned(mesh, count):
    return Cloud(np.array(trimesh.Trimesh(mesh.vertices, mesh.faces).sample(count)))


@pytest.mark.parametrize("name", BOXES)
def test_untidy_boxes(name):
    shape = normalise(BOXES[name])
    points = shape.transform.to_input(shape.points)
    assert np.mean(abs(box_distance(points)) > 1e-4) < 0.002
    assert np.mean(box_distance(points + 0.01 * shape.normals) < 0.0099) < 0.002
    assert shape.areas.sum() * shape.transform.scale**2 == pytest.approx(20 if "hole" in name else 22, rel=0.03)
    probes = np.random.default_rng(0).uniform(-0.3, [3.3, 2.3, 1.3], (2000, 3))
    assert abs(guide_at(shape, probes) - box_distance(probes)).max() < 0.12
    assert not shape.slender.any()


def test_warped_quads_whose_backs_are_split_the_other_way():
    around, across = np.indices((16, 12)).reshape(2, -1)
    u, v = around * np.pi / 8, across * np.pi / 6
    radii = np.random.default_rng(0).uniform(0.85, 1.15, len(u))
    ring = 2 + radii * np.cos(v)
    quads = [(around + i) % 16 * 12 + (across + j) % 12 for i, j in [(0, 0), (1, 0), (1, 1), (0, 1)]]
    torus = np.column_stack([ring * np.cos(u), ring * np.sin(u), radii * np.sin(v)]), np.transpose(quads)
    shape, area = normalise(joined(torus, turned(torus))), np.linalg.norm(joined(torus).area_vectors(), axis=1).sum()
    assert shape.areas.sum() * shape.transform.scale**2 == pytest.approx(area, rel=0.03)


@pytest.mark.parametrize("outside", [PANELS, [box(), turned(box((3, 0, 0), (3.5, 2, 1)))]], ids=["panels", "touching"])
def test_a_cavity_is_kept_inside_untidy_parts(outside):
    cells = box((1, 0.5, 0.2), (1.2, 1.5, 0.8)), box((1.2, 0.5, 0.2), (2.3, 1.5, 0.8))
    shape = normalise(joined(*outside, *map(turned, cells)))
    assert np.mean(shape.thickness == 0) < 0.02 and interpolate(shape.winding, np.full((1, 3), 0.5)) < 0.1


def test_one_body_of_a_cloud_may_face_inward():
    points = np.vstack([BALL.vertices, 0.8 * BALL.vertices + [2.5, 0, 0]])
    shape = normalise(Cloud(points, np.vstack([BALL.vertices, -BALL.vertices])))
    assert dot(shape.normals, np.sign(shape.points - 0.5) * [0, 1, 1]).min() >= 0 and shape.thickness.min() > 1


def test_a_room_is_turned_unless_its_sides_are_kept():
    assert normalise(ROOM).skin.turned
    kept = normalise(ROOM, Choices(keep_sides=True))
    assert kept.is_hollow and not kept.skin.turned
    np.testing.assert_allclose(
        guide_at(kept, [[4.3, 2.5, 1.5], [2, 1.5, 1.3], [-0.3, 2, 1.5]]), [0.7, -0.2, -0.3], atol=0.07
    )


def test_a_thin_wall_is_measured_and_gets_finer_lattices():
    shape = normalise(joined(box(), box((1, 0, 0.9), (1.02, 2, 2))))
    heights = shape.transform.to_input(shape.points)[:, 2]
    assert shape.slender[heights > 1.3].mean() > 0.95 and not shape.slender[heights < 0.9].any()
    assert np.median(shape.thickness[shape.slender]) * shape.transform.scale == pytest.approx(0.02)
    assert (doublings(shape, CPU_RECIPE), doublings(shape, GPU_RECIPE)) == (2, 1)


def test_the_space_just_past_a_thin_walls_rim_is_trained_on_its_true_distance():
    size = np.array([3, 2, 0.03])
    shape = normalise(joined(box(high=size)))
    targets = target_rows(shape)
    beyond = np.maximum(abs(shape.transform.to_input(targets[:, :3]) - size / 2) - size / 2, 0)
    is_past = beyond[:, :2].max(axis=1) > 0.003
    assert is_past.mean() > 0.03
    distances = targets[is_past, 6] * shape.transform.scale
    np.testing.assert_allclose(distances, np.linalg.norm(beyond[is_past], axis=1), atol=1e-4)


def test_a_wall_too_thin_to_hold_is_refused_or_thickened():
    foil = joined(box(high=(3, 2, 0.002)))
    with pytest.raises(ValueError, match=r"about 0\.002 thick.*--thickness"):
        normalise(foil)
    shape = normalise(foil, Choices(thickness=0.1))
    assert np.ptp(shape.transform.to_input(shape.points)[:, 2]) == pytest.approx(0.1)


@pytest.mark.parametrize("faces", [[[0, 1, 2, 3]], [[0, 1, 2, 3], [3, 2, 1, 0]]], ids=["one side", "two sides"])
def test_a_flat_sheet_gets_a_slab(faces):
    shape = normalise(joined((CORNERS[:4], faces)), Choices(thickness=0.3))
    probes = [[1, 1, 0.2], [1, 1, 0], [1, 1, -0.1], [1, 1, -0.3], [1, 1, -0.6]]
    np.testing.assert_allclose(guide_at(shape, probes), [0.2, 0, -0.1, 0, 0.3], atol=0.03)


def test_scans_are_not_closed():
    np.random.seed(0)
    room = normalise(scanned(ROOM, 8000))
    walls = room.transform.to_input(room.points)[:, 0] < 0.01
    assert room.skin.seen_only and np.median(room.normals[walls, 0]) > 0.99
    cap = normalise(Cloud(np.array(BALL.vertices[BALL.vertices[:, 2] > 0.1])))
    assert cap.skin.seen_only and dot(cap.normals, cap.transform.to_input(cap.points)).min() > 0.95
    assert guide_at(cap, [[0, 0, 0.5]]) > 0.3


def test_the_seen_part_of_a_slab_is_its_front():
    shape = normalise(Cloud(np.pad(np.indices((60, 40)).reshape(2, -1).T / 20, [(0, 0), (0, 1)])))
    slab = trimesh.creation.box((2.95, 1.95, 0.075)).subdivide_to_size(0.08)
    vertices = slab.vertices + [1.475, 0.975, -0.0375 * shape.normals[0, 2]]
    seen = check.seen_part(Mesh(shape.transform.to_unit(vertices), np.array(slab.faces)), shape)
    assert abs(shape.transform.to_input(seen.vertices)[:, 2]).max() < 0.02
    assert abs(seen.area_vectors().sum(axis=0)[2]) * shape.transform.scale**2 == pytest.approx(2.95 * 1.95, rel=0.02)


def test_the_normals_of_balls_that_cross_are_left_alone():
    points = np.vstack([BALL.vertices, BALL.vertices + [1, 0, 0]])
    shape = normalise(Cloud(points, np.tile(BALL.vertices, (2, 1))))
    np.testing.assert_allclose(guide_at(shape, [[0.5, 0, 0.3], [-0.5, 0, 0]]), [-0.57, -0.5], atol=0.07)


def test_distant_points_and_placeholder_normals_are_dropped_with_a_word():
    points = np.vstack([BALL.vertices, [1e6, 0, 0]])
    with pytest.warns(UserWarning) as said:
        shape = normalise(Cloud(points, np.tile([0, 0, 1.0], (len(points), 1))))
    assert "1 of the 2,563 points lie far" in str(said[0].message) and "estimated" in str(said[1].message)
    assert dot(shape.normals, shape.transform.to_input(shape.points)).min() > 0.99


def test_the_comparison_sees_what_is_missing_and_what_is_invented():
    def balls(*specifications):
        vertices = [np.array(BALL.vertices) * radius + [x, 0, 0] for x, radius in specifications]
        return Mesh(np.vstack(vertices), np.vstack([BALL.faces + i * len(BALL.vertices) for i in range(len(vertices))]))

    def result(*specifications):
        mesh = balls(*specifications)
        return Mesh(shape.transform.to_unit(mesh.vertices), mesh.faces)

    def inside(points):
        return np.full(len(points), -1.0)

    parts = [(0, 1), (3, 0.5), (2, 0.06)]
    shape = normalise(balls(*parts, (0, 0.3)))
    assert check.far_shares(result(*parts), shape, inside) == (0, 0)
    assert check.far_shares(result(*parts), shape, lambda points: -inside(points))[0] == pytest.approx(
        0.09 / 1.34, abs=0.01
    )
    assert check.far_shares(result((0, 1)), shape, inside) == pytest.approx((0.25 / 1.34, 0), abs=0.01)
    assert check.far_shares(result(*parts, (0, 0.5)), shape, inside) == pytest.approx((0, 0.25 / 1.5), abs=0.01)
    cleaned, count = check.without_specks(result(*parts, (1.5, 0.06), (1.05, 0.04), (0.5, 0.1)), shape)
    assert count == 3
    np.testing.assert_array_equal(cleaned.vertices, result(*parts).vertices)
