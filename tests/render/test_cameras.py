"""Rays are projected back through OpenCV's formulas, and must land on their pixels."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import cupynn as cn
from cupynn import render
from cupynn.render.library import on_host

POSES = np.concatenate([Rotation.random(3, 0).as_matrix(), np.arange(9.0).reshape(3, 3, 1)], axis=2)
SIZES, FOCALS, CENTRES = np.array([[9, 7], [5, 8], [6, 6]]), np.array([[9, 8], [7, 7], [2, 2]]), np.full((3, 2), 3.2)
DISTORTIONS = np.array([[-0.2, 0.05, 0.01, 0.002, 0.01, -0.02], [0] * 6, [0.03, -0.004, 0.001, 0.0001, 0, 0]])


def cameras_on(device):
    return render.Cameras(POSES, SIZES, FOCALS, CENTRES, DISTORTIONS, [False, False, True], device=device)


def projected(camera, directions):
    x, y, z = (directions @ POSES[camera, :, :3] * [1, -1, -1]).T
    scale = np.arctan2(np.hypot(x, y), z) / np.hypot(x, y) if camera == 2 else 1 / z
    x, y, (*radial, p1, p2) = x * scale, y * scale, DISTORTIONS[camera]
    q = x**2 + y**2
    factor = np.polyval([*radial[::-1], 1], q)
    image = x * factor + 2 * p1 * x * y + p2 * (q + 2 * x**2), y * factor + 2 * p2 * x * y + p1 * (q + 2 * y**2)
    return np.stack(image, 1) * FOCALS[camera] + CENTRES[camera]


@pytest.mark.parametrize("camera", range(3))
def test_rays_land_on_their_pixels(device, camera):
    origins, directions = (each.numpy() for each in cameras_on(device).rays(camera)[:2])
    pixels = np.stack(np.meshgrid(*map(np.arange, SIZES[camera])), -1).reshape(-1, 2) + 0.5
    np.testing.assert_allclose(projected(camera, directions), pixels, atol=2e-5)
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, rtol=1e-6)
    assert (origins == POSES[camera, :, 3]).all()


def test_a_ray_that_does_not_exist_is_zero(device):
    folding = render.Cameras(POSES[:1], (8, 8), 4.0, distortion=(-0.5, 0, 0, 0, 0, 0), device=device)
    directions = folding.rays(np.array([0, 0, 1, -1]), [[5, 4], [8, 8], [4, 4], [4, 4]]).directions.numpy()
    assert directions.any(1).tolist() == [True, False, False, False]


def test_rays_are_differentiable_in_the_pose():
    poses = torch.tensor(POSES, requires_grad=True)
    index, pixels, cameras = np.array([2, 0, 2]), np.array([[1, 2], [3, 4], [5, 5.5]]), cameras_on("cpu")
    assert torch.autograd.gradcheck(lambda poses: cameras.rays(index, pixels, poses=poses)[:2], poses)
    for traced, constant in zip(
        cameras.rays(index, pixels, poses=poses)[:2], cameras.rays(index, pixels), strict=False
    ):
        np.testing.assert_allclose(on_host(traced), constant.numpy(), atol=1e-6)


def test_a_pose_that_is_a_parameter_is_followed():
    poses = torch.nn.Parameter(torch.eye(4)[None])
    cameras = render.Cameras(poses, (2, 2), 2.0)
    for step in 1, 2:
        cameras.rays(0).origins.sum().backward()
        with torch.no_grad():
            poses[0, 0, 3] = step
        assert cameras.rays(0).origins[0, 0] == step and poses.grad[0, 0, 3] == 4 * step


@pytest.mark.parametrize("library", ["arrays", "tensors"])
def test_photos_give_each_ray_the_colour_of_its_pixel(library, gpu, kernels):
    rng = np.random.default_rng(0)
    pictures = [rng.integers(0, 256, (height, width, 4), np.uint8) for width, height in SIZES]
    pictures[0][:3, :, 3], mask = 0, rng.random(SIZES[1, ::-1]) < 0.5
    photos = render.Photos(cameras_on(gpu if library == "arrays" else kernels), iter(pictures), [None, mask, None])
    rays, colours = photos.sample(5000, count=4000, background=[0.1, 0.5, 1.0])
    origins, directions, active, colours = map(on_host, (*rays, colours))
    for camera, picture in enumerate(pictures):
        own = origins[:, 0] == POSES[camera, 0, 3]
        x, y = projected(camera, directions[own]).astype(int).T
        assert len(set(zip(x, y, strict=True))) == SIZES[camera].prod()
        assert abs(own.mean() - SIZES[camera].prod() / SIZES.prod(1).sum()) < 0.03
        assert np.array_equal(active[own], (np.flatnonzero(own) < 4000) & (mask[y, x] if camera == 1 else True))
        colour, alpha = np.split(picture[y, x] / 255, [3], axis=1)
        expected = colour * alpha + (1 - alpha) * [0.1, 0.5, 1.0]
        np.testing.assert_allclose(colours[own & active], expected[active[own]], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"poses": np.eye(4)}, "poses of shape"),
        ({"poses": POSES * [[[1]], [[0]], [[1]]]}, "pose of camera 1 must be invertible"),
        ({"poses": POSES * [[[1]], [[1]], [[np.nan]]]}, "pose of camera 2 must be finite"),
        ({"size": (4.5, 3)}, "size of camera 0"),
        ({"focal": [[1], [0], [1]]}, "focal of camera 1"),
        ({"focal": [1, 2, 3]}, "focal of shape"),
        ({"distortion": np.zeros(5)}, "distortion of shape"),
    ],
)
def test_a_bad_camera_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        render.Cameras(**{"poses": POSES, "size": (4, 3), "focal": 2.0, "device": "cpu"} | change)


@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [
        ((3, 4, 3, 3), 1, "picture 0 of shape"),
        ((3, 3, 4, 3), 255, "0 to 1"),
        ((2, 3, 4, 3), 1, "got 2"),
        ((4, 3, 4, 3), 1, "more"),
    ],
)
def test_bad_pictures_are_named(shape, value, message):
    with pytest.raises(ValueError, match=message):
        render.Photos(render.Cameras(POSES, (4, 3), 2.0, device="cpu"), cn.full(shape, float(value), device="cpu"))


def test_masks_that_leave_nothing_are_refused():
    with pytest.raises(ValueError, match="no pixel"):
        render.Photos(render.Cameras(POSES, (4, 3), 2.0, device="cpu"), np.ones((3, 3, 4, 3)), np.zeros((3, 3, 4)))


def test_a_step_in_pytorch_never_waits(cuda):
    photos = render.Photos(cameras_on(cuda), [np.ones((height, width, 3)) for width, height in SIZES])
    grid, values = render.OccupancyGrid((0, 9), 8, device=cuda), torch.ones(999, 3, device=cuda, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        grid.update(lambda x: x[:, 0], 1)
        samples = render.march(photos.sample(64, count=9, background=1.0)[0], grid, 0.1, 999)
        samples = render.visible(samples, 999, density=values[:, 0])
        render.composite(samples, values * samples.directions, density=values[:, 0]).values.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values.grad.any()
