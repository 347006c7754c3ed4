"""Marching is compared with a loop in float64 that tests every step of every ray."""

import numpy as np
import pytest

import cupynn as cn
from cupynn import render
from tests.render.support import BOUNDS, by_ray, on_host, random_grid, random_rays


def expected_distances(cells, origin, direction, step, growth, near=0.0, far=np.inf):
    places = np.arange(3000) + 0.5
    t = places * step
    if growth:
        t = np.where(t * growth <= step, t, step / growth * np.exp(places * growth - 1))
    points = (origin + t[:, None] * direction / np.linalg.norm(direction) - BOUNDS.mean(0)) / np.ptp(BOUNDS, axis=0)
    is_hit = np.zeros(len(t), bool)
    for level in reversed(range(len(cells))):
        inside = (abs(points) < 2**level / 2).all(1)
        index = ((points[inside] / 2**level + 0.5) * cells.shape[1:]).astype(int)
        is_hit[inside] = cells[level][tuple(index.T)]
    return t[is_hit & (near <= t) & (t < far)]


@pytest.mark.parametrize(("levels", "growth", "near", "far"), [(1, 0, 0, np.inf), (3, 1 / 64, 0.3, 5.0)])
def test_the_samples_are_the_steps_in_occupied_cells(device, levels, growth, near, far):
    (grid, cells), rays = random_grid(device, levels), random_rays(301)
    found = render.march(rays, grid, 0.021, 30_000, growth=growth, near=near, far=far, jitter=False)
    samples, directions, differing = on_host(found), found.directions.numpy(), 0
    for ray, t in enumerate(by_ray(samples, samples.t)):
        expected = expected_distances(cells, rays.origins[ray], rays.directions[ray], 0.021, growth, near, far)
        differing += len(t) != len(expected) or not np.allclose(t, expected, rtol=1e-5)
    (count,) = samples.count
    assert differing <= 1 and count > 3000  # A step may fall within rounding of a cell's wall.
    assert samples.complete.all() and count == samples.counts.sum() and np.isinf(samples.rest).all()
    assert np.array_equal(samples.ray_indices[:count], np.repeat(np.arange(301), samples.counts))
    np.testing.assert_allclose(np.linalg.norm(directions[:count], axis=1), 1, rtol=1e-6)
    positions = rays.origins[samples.ray_indices] + samples.t[:, None] * directions
    np.testing.assert_allclose(samples.positions[:count], positions[:count], atol=1e-5)
    np.testing.assert_allclose(samples.step[:count], np.maximum(0.021, growth * samples.t[:count]), rtol=1e-6)
    assert not any(each[count:].any() for each in (*samples[:4], directions))


@pytest.mark.parametrize("capacity", [1, 777, 5000])
def test_a_ray_that_does_not_fit_is_left_out_whole(device, capacity):
    grid, rays = random_grid(device)[0], random_rays(700)
    every, samples = (on_host(render.march(rays, grid, 0.03, size, jitter=False)) for size in (30_000, capacity))
    fits = np.cumsum(every.counts) <= capacity
    assert not fits.all() and np.array_equal(samples.complete[:, 0], fits)
    assert np.array_equal(samples.counts, every.counts * fits) and samples.count == samples.counts.sum()
    assert np.array_equal(samples.t[: samples.count[0]], every.t[: samples.count[0]])
    np.testing.assert_allclose(samples.load, every.count / capacity, rtol=1e-6)


def test_rounds_give_the_samples_of_one_march(device):
    grid, rays = random_grid(device, 2)[0], random_rays(40)
    whole = on_host(render.march(rays, grid, 0.05, 5000, growth=1 / 32, jitter=False))
    near, found = np.zeros(40, np.float32), [[] for _ in range(40)]
    while np.isfinite(near).any():
        samples = on_host(render.march(rays, grid, 0.05, 150, growth=1 / 32, near=near, jitter=False, max_samples=9))
        assert samples.counts.max() <= 9
        near, found = samples.rest, [[*old, *new] for old, new in zip(found, by_ray(samples, samples.t), strict=True)]
    assert found == [list(t) for t in by_ray(whole, whole.t)]


def test_jitter_shifts_each_ray_by_its_own_share_of_a_step(device):
    grid = render.OccupancyGrid((0, 1), 2, device=device)
    samples = on_host(render.march(render.Rays(np.full((500, 3), 0.5), np.eye(3)[[0] * 500]), grid, 0.1, 3000))
    first = samples.t[samples.starts]
    assert (samples.counts == 5).all() and abs(np.sort(first) - np.linspace(0, 0.1, 500)).max() < 0.01


def test_rays_that_cannot_be_marched_are_left_out(device):
    origins, directions, steps = np.zeros((8, 3)), np.ones((8, 3)), np.full(8, 0.25)
    origins[1, 0], directions[2], directions[3, 1], origins[4], steps[5] = np.nan, 0, np.inf, -1e6, 0
    steps[4] = 0.1
    rays = render.Rays(origins, directions, np.arange(8) != 6)
    samples = render.march(rays, render.OccupancyGrid((-1, 1), 2, device=device), steps, 50, jitter=False)
    assert samples.complete[:, 0].tolist() == [True, *[False] * 6, True]
    assert samples.counts.tolist() == [7, *[0] * 6, 7] and bool(cn.isfinite(samples.directions).all())


def test_no_rays(device):
    samples = render.march(render.Rays(np.zeros((0, 3)), np.zeros((0, 3))), random_grid(device)[0], 0.1, 5)
    samples = render.visible(samples, 3, density=np.ones(5))
    assert samples.count.tolist() == [0] and not samples.directions.numpy().any()
    assert render.composite(samples, np.ones((3, 2)), density=np.ones(3)).values.shape == (0, 2)


@pytest.mark.parametrize("capacity", [400, 9000])
def test_visible_keeps_each_ray_up_to_where_its_light_ends(device, capacity):
    marched = render.march(random_rays(301), random_grid(device)[0], 0.02, 7000, jitter=False)
    given, density = on_host(marched), np.random.default_rng(0).exponential(20, 7000)
    samples = on_host(render.visible(marched, capacity, density=density, stop=1e-3))
    wanted = np.array([(np.cumsum(each) - each <= np.log(1e3)).sum() for each in by_ray(given, density * given.step)])
    fits = np.cumsum(wanted) <= capacity
    assert not given.complete.all() and (wanted < given.counts).any()
    assert np.array_equal(samples.counts, wanted * fits) and np.array_equal(
        samples.complete[:, 0], fits & given.complete[:, 0]
    )
    for ours, theirs in zip(samples[:4], given[:4], strict=True):
        kept = [rows[:count] for rows, count in zip(by_ray(given, theirs), samples.counts, strict=True)]
        assert np.array_equal(ours[: samples.count[0]], np.concatenate(kept)) and not ours[samples.count[0] :].any()
    np.testing.assert_allclose(samples.load, max(wanted.sum() / capacity, given.load[0]), rtol=1e-6)


def test_positions_are_differentiable_in_the_rays():
    grid, rays = random_grid("cpu")[0], random_rays(20)
    samples = on_host(render.march(rays, grid, 0.1, 300, jitter=False))

    def total(origins, directions):
        marched = render.march(render.Rays(origins, directions), grid, 0.1, 300, jitter=False)
        return cn.sum(render.visible(marched, 400, alpha=np.zeros(300)).positions[:, 0])

    by_origin, by_direction = cn.grad(total, (0, 1))(*[cn.asarray(each, device="cpu") for each in rays[:2]])
    lengths = np.linalg.norm(rays.directions, axis=1, keepdims=True)
    unit, reach = rays.directions / lengths, np.array([[t.sum()] for t in by_ray(samples, samples.t)])
    np.testing.assert_allclose(by_origin.numpy(), np.outer(samples.counts, [1, 0, 0]))
    np.testing.assert_allclose(by_direction.numpy(), reach * ([1, 0, 0] - unit * unit[:, :1]) / lengths, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [("step_size", 0), ("step_size", 1e-9), ("capacity", 0), ("growth", -1), ("near", np.nan), ("far", np.ones(3))],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        render.march(random_rays(4), random_grid("cpu")[0], **{"step_size": 0.1, "capacity": 9, name: value})


@pytest.mark.parametrize(
    ("resolution", "growth", "max_samples"), [(64, 0, None), ((45, 32, 70), 1 / 200, None), (64, 1 / 200, 8)]
)
def test_skipping_empty_space_loses_no_sample(gpu, resolution, growth, max_samples):
    rays, options = random_rays(200), {"growth": growth, "max_samples": max_samples, "jitter": False}
    grids = [random_grid(device, 3, resolution, share=0.004)[0] for device in (gpu, "cpu")]
    ours, twin = (on_host(render.march(rays, grid, 0.006, 5000, **options)) for grid in grids)
    assert (ours.counts != twin.counts).sum() <= 1 and 50 < (twin.counts > 0).sum() < 150
    same = ours.counts == twin.counts
    np.testing.assert_allclose(ours.t[ours.starts][same], twin.t[twin.starts][same], rtol=1e-5)
    np.testing.assert_allclose(ours.rest[same], twin.rest[same], rtol=1e-5)


def test_visible_keeps_changed_positions_and_their_gradient():
    grid, rays = random_grid("cpu")[0], random_rays(20)

    def moved(origins):
        marched = render.march(rays._replace(origins=origins), grid, 0.1, 300, jitter=False)
        return render.visible(marched._replace(positions=marched.positions / 2 + 1), 200, alpha=np.full(300, 0.9))

    origins = cn.asarray(rays.origins, device="cpu")
    value, gradient = cn.value_and_grad(lambda origins: cn.sum(moved(origins).positions))(origins)
    np.testing.assert_allclose(float(value), float(cn.sum(moved(origins).positions)), rtol=1e-6)
    np.testing.assert_allclose(gradient.numpy()[:, 0], moved(origins).counts.numpy() / 2)


def test_a_ray_ends_at_its_first_dark_sample_even_if_light_returns(device):
    grid = render.OccupancyGrid((0, 1), 1, device=device)
    samples = render.march(render.Rays([[0.5, 0.5, 0]], [[0, 0, 1]]), grid, 0.05, 20)
    assert render.visible(samples, 20, density=[0, 400, -800] + [0] * 17).count.tolist() == [2]


@pytest.mark.parametrize(("name", "message"), [("counts", "not counts"), ("step", "step of shape")])
def test_the_layout_cannot_be_replaced(name, message):
    samples = render.march(random_rays(4), random_grid("cpu")[0], 0.1, 9)
    with pytest.raises(ValueError, match=message):
        samples._replace(**{name: getattr(samples, name)[1:]})
