from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cupynn.apps.scene.frames import Frame, Scene
from cupynn.apps.scene.framing import frame_scene
from cupynn.apps.scene.geometry import project
from cupynn.apps.scene.orbit import orbit

pytestmark = pytest.mark.filterwarnings("error")

WAVES = np.random.default_rng(0).normal(size=(3, 12)) * 1.5
WALLS = np.array([6, 5, 5])
BALLS = [((0.2, 0, 0), 0.6), ((-1.1, 0.3, 0.2), 0.2)]
LOW, HIGH = np.array([-1.3, -0.6, -0.6]), np.array([0.8, 0.6, 0.6])


def photograph(position, direction, focal=1.2, balls=BALLS, walls=True):
    """Of mottled balls in a mottled room."""
    back = -np.array(direction) / np.linalg.norm(direction)
    right = np.cross([0, 0, 1], back) / np.hypot(*back[:2])
    pose = np.column_stack([right, np.cross(back, right), back, position])
    x, y = np.meshgrid(*[(np.arange(40) + 0.5) / 40 - 0.5] * 2)
    rays = np.dstack([x, -y, np.full_like(x, -focal)]) @ pose[:, :3].T
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    depth = ((np.sign(rays) * WALLS - position) / rays).min(axis=-1)
    alpha = np.full(x.shape, walls)
    for centre, radius in balls:
        along = rays @ (centre - pose[:, 3])
        squared = radius**2 + along**2 - np.sum((centre - pose[:, 3]) ** 2)
        hit = (squared > 0) & (along > 0)
        depth, alpha = np.where(hit, np.minimum(depth, along - np.sqrt(abs(squared))), depth), alpha | hit
    grey = 128 + 120 * np.tanh(np.sin((position + depth[..., None] * rays) @ WAVES + np.arange(12)).sum(axis=-1) / 3)
    pixels = np.dstack([grey, grey, grey, 255 * alpha]).astype(np.uint8)
    return Frame(f"at {position[0]:.2f}", pose, (40, 40), (focal, focal), picture=lambda size: pixels)


def ring(count, rise=0.0, sweep=2 * np.pi):
    angles = np.arange(count) * sweep / count
    return np.column_stack([np.cos(angles), np.sin(angles), rise + 0.3 * np.sin(5 * angles)])


def inward(**options):
    return [photograph(4 * spoke, -spoke, **options) for spoke in ring(20, 0.3)]


def outward():
    return [photograph(spoke, spoke * [1, 1, 0.3], balls=[]) for spoke in ring(24)]


def forward():
    """They face the wall at y = 5."""
    return [photograph((x, -1, z), (0, 1, 0), balls=[]) for x in (-0.8, -0.3, 0.3, 0.8) for z in (-0.4, 0, 0.4)]


def moved(frames, change):
    return [replace(frame, pose=change(frame.pose)) for frame in frames]


def framed(frames, **hints):
    return frame_scene(Scene(frames, [], **hints))


def assert_holds_the_balls(framing, slack):
    assert (framing.levels, framing.transparent) == (1, True) and framing.half_side < slack * 1.05
    assert (framing.centre - framing.half_side < LOW).all() and (framing.centre + framing.half_side > HIGH).all()


def test_an_object_gets_a_tight_cube():
    assert_holds_the_balls(framed(inward(walls=False), aabb_scale=16), 1.25)


def test_an_object_that_most_views_crop_is_whole():
    assert_holds_the_balls(framed(inward(walls=False, focal=2.6)), 1.5)


def test_one_empty_picture_carves_nothing():
    frames = [photograph(4 * spoke, -spoke, walls=False) for spoke in ring(23, 0.3)]
    assert_holds_the_balls(framed([photograph((1, 3, 3), (-1, -3, -3), balls=[], walls=False), *frames]), 1.3)


@pytest.mark.parametrize("kept", [np.hypot(*np.indices((40, 40)) - 19.5) < 20, np.indices((40, 40))[0] > 15])
def test_transparent_corners_or_sky_do_not_make_an_object(kept):
    frames = [replace(frame, picture=lambda size, f=frame: f.picture(size) * kept[..., None]) for frame in inward()]
    framing = framed(frames)
    assert (framing.levels, framing.transparent) == (5, True)


def test_opaque_pictures_get_cascades():
    frames = inward()
    framing = framed(frames)
    distance = np.mean([np.linalg.norm(frame.pose[:, 3]) for frame in frames])
    np.testing.assert_allclose([*framing.centre, *framing.up], [0, 0, 0, 0, 0, 1], atol=1e-6)
    assert (framing.half_side, framing.levels, framing.transparent) == (pytest.approx(0.375 * distance), 5, False)
    assert [framed(frames, aabb_scale=scale).levels for scale in (1, 4, 1024)] == [1, 3, 8]
    assert framed(frames, points=np.vstack([40 * ring(500), [1e9, 0, 0]])).levels == 6


def test_parallel_cameras_find_the_wall():
    np.testing.assert_allclose(framed(forward()).centre, [0, 5, 0], atol=1.5)
    np.testing.assert_allclose(framed(forward(), points=np.array([[0, 9.0, 0]])).centre, [0, 9, 0], atol=1e-9)


def test_cameras_that_look_out_at_a_room_are_inside_it():
    framing = framed(outward())
    assert np.linalg.norm(framing.centre) < 0.5 and 4 < framing.half_side < 10


@pytest.mark.parametrize("capture", [inward, outward, forward, lambda: inward(walls=False)])
def test_the_world_may_have_any_unit_origin_and_axes(capture):
    frames, shift = capture(), np.array([3e4, -2e4, 5e3])
    turn = Rotation.from_rotvec([0.3, -1, 2]).as_matrix()
    before = framed(frames)
    after = framed(moved(frames, lambda pose: turn @ pose * [1, 1, 1, 50] + np.outer(shift, [0, 0, 0, 1])))
    tolerance = 0.25 if before.transparent else 1e-6  # A box around a hull depends on the axes.
    np.testing.assert_allclose((after.centre - shift) @ turn / 50, before.centre, atol=tolerance)
    np.testing.assert_allclose(after.up @ turn, before.up, atol=1e-6)
    assert (after.half_side / 50, after.levels) == (pytest.approx(before.half_side, rel=tolerance), before.levels)


@pytest.mark.parametrize("walls", [False, True])
def test_poses_that_cannot_be_right(walls):
    frames = inward(walls=walls)
    for change, cause in [
        (lambda pose: pose * [1, -1, -1, 1], "look away"),
        (lambda pose: np.column_stack([pose[:, :3], [0, 0, 4]]), "one point"),
    ]:
        with pytest.raises(ValueError, match=f"no common volume.*{cause}"):
            framed(moved(frames, change))
    with pytest.raises(ValueError, match="the only one"):
        framed(frames[:1])


def test_positions_that_are_only_noise():
    random = np.random.default_rng(0)

    def scatter(pose):
        return np.column_stack([pose[:, :3], random.normal(size=3)])

    with pytest.raises(ValueError, match="no common volume"):
        framed(moved(inward(walls=False), scatter))
    with pytest.raises((ValueError, UserWarning), match="do not match"):  # Far walls match a little from any position.
        framed(moved(inward(), scatter))


def test_a_calibration_that_has_collapsed():
    random = np.random.default_rng(0)
    frames = moved(inward(), lambda pose: np.column_stack([np.eye(3), [0, 0, 1] + random.normal(size=3) / 1000]))
    with pytest.raises(ValueError, match="nearly one point"):
        framed(frames)


def test_outlines_that_share_no_point():
    frames = [
        photograph(4 * s, -s, balls=[((0, 0, (-1) ** i * 0.5), 0.2)], walls=False) for i, s in enumerate(ring(12))
    ]
    with pytest.raises(ValueError, match="no point lies within"):
        framed(frames)


@pytest.mark.parametrize(
    "distortion, fisheye, expected",
    [((0.1, 0.2, 0, 0, 0.01, 0.02), False, (0.32225, 0.4255)), ((0.1, 0, 0, 0, 0, 0), True, (0.284169, 0.378892))],
)
def test_lenses(distortion, fisheye, expected):
    frame = Frame("a", np.eye(4)[:3], (1, 1), (1, 1), (0, 0), distortion, fisheye)
    across, down, _ = project(frame, np.array([[0.6, -0.8, -2], [0, 0, 1]]))
    np.testing.assert_allclose([across, down], np.column_stack([expected, [np.nan] * 2]), atol=1e-6)


def one_side():
    return [photograph(4 * spoke, -spoke) for spoke in ring(12, sweep=1.5)]


@pytest.mark.parametrize("capture, all_round", [(inward, True), (outward, True), (forward, False), (one_side, False)])
def test_an_orbit_is_smooth_and_stays_among_the_cameras(capture, all_round):
    frames = [replace(frame, distortion=(0.01, 0, 0, 0, 0, 0)) for frame in capture()]
    path = orbit(frames, framed(frames), 40)
    assert len({frame.name for frame in path}) == 40 and not any(path[0].distortion) and path[0].size == (40, 40)
    poses, taken = (np.array([frame.pose for frame in group]) for group in (path, frames))
    np.testing.assert_allclose(np.linalg.det(poses[..., :3]), 1)
    assert poses[:, 2, 1].min() > 0.8
    steps = np.linalg.norm(poses - np.roll(poses, 1, axis=0), axis=(1, 2))
    assert 0 < steps.max() < 4 * steps.min()
    gaps = np.linalg.norm(poses[:, None] - taken, axis=2).min(axis=1)
    assert gaps[:, 2].max() < 0.35 and gaps[:, 3].max() < 0.35 * np.ptp(taken[..., 3], axis=0).max()
    assert (np.linalg.norm(poses[..., 2].mean(axis=0)) < 0.5) == all_round
