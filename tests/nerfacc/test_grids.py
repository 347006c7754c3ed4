"""Marching and grids of both versions, against a plain loop in float64."""

import math

import numpy as np
import pytest
import torch

from cupynn import nerfacc
from cupynn.nerfacc import v03
from cupynn.render.packed import intervals
from tests.nerfacc.support import by_ray, product_before, uniform
from tests.render.support import BOUNDS, random_rays

BOX, SIDES = BOUNDS.ravel().tolist(), [5, 7, 4]


def rays_on(device, count=37):
    origins, directions = (torch.tensor(each, device=device) for each in random_rays(count)[:2])
    return origins, 1.3 * torch.nn.functional.normalize(directions)


def estimator(device, levels=1):
    grid = nerfacc.OccGridEstimator(BOX, SIDES, levels).to(device)
    grid.binaries[:] = uniform(levels, *SIDES, device=device) < 0.5
    return grid


def cell_test(cells, contraction="AABB"):
    cells = cells.cpu().numpy().reshape(-1, *SIDES)

    def is_occupied(point):
        x = (point - BOUNDS.mean(0)) / (BOUNDS[1] - BOUNDS[0]) * 2
        if contraction == "UN_BOUNDED_TANH":
            x = np.tanh(np.clip(x / 2, -9, 9))
        elif contraction == "UN_BOUNDED_SPHERE":
            radius = np.linalg.norm(x)
            x = (x if radius <= 1 else (2 - 1 / radius) * x / radius) / 2
        level = next((level for level in range(len(cells)) if abs(x).max() < 2**level), None)
        return level is not None and cells[level][tuple(((x / 2**level + 1) / 2 * SIDES).astype(int))]

    return is_occupied


def assert_marched(found, rays, is_occupied, nears, fars, step, growth=0.0):
    expected = []
    for ray, (origin, direction, t, far) in enumerate(
        zip(*(x.cpu().double().numpy() for x in (*rays, nears, fars)), strict=True)
    ):
        while t + (length := max(step, growth * t)) / 2 < far:
            if is_occupied(origin + (t + length / 2) * direction):
                expected.append((ray, t, t + length))
            t += length
    assert len(expected) > 100 and found[0].dtype is torch.int64
    np.testing.assert_allclose(torch.stack([x.flatten() for x in found], 1).cpu(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("levels", "growth"), [(1, 0.0), (3, 0.0), (3, 0.03)])
def test_sampling(place, levels, growth):
    grid, rays = estimator(place, levels), rays_on(place)
    t_min, t_max = uniform(37, device=place).float(), 9 * uniform(37, device=place, seed=1).float()
    found = grid.sampling(*rays, None, None, 0.3, 7, t_min, t_max, 0.043, cone_angle=growth)
    assert_marched(found, rays, cell_test(grid.binaries), t_min.clamp(min=0.3), t_max.clamp(max=7), 0.043, growth)


@pytest.mark.parametrize("contraction", v03.ContractionType)
def test_ray_marching(place, contraction):
    grid, rays = v03.OccupancyGrid(BOX, SIDES, contraction).to(place), rays_on(place)
    grid.binary[:] = estimator(place).binaries[0]
    is_occupied, nears = cell_test(grid.binary, contraction.name), uniform(37, device=place).float()
    found = v03.ray_marching(*rays, grid=grid, near_plane=nears, far_plane=30, render_step_size=0.043, cone_angle=0.03)
    assert found[1].shape == found[2].shape == (len(found[0]), 1)
    assert_marched(found, rays, is_occupied, nears, nears * 0 + 30, 0.043, 0.03)
    points = 4 * uniform(99, 3, device=place).float() - 2
    assert grid.query_occ(points).tolist() == [is_occupied(point) for point in points.cpu().numpy()]
    shares = v03.contract(points, grid.roi_aabb, contraction)
    torch.testing.assert_close(v03.contract_inv(shares, grid.roi_aabb, contraction), points, atol=1e-4, rtol=0)


def test_boxes_and_steps_from_their_entry(place):
    rays, boxes = rays_on(place), estimator(place, 2).aabbs
    entries, exits, hits = nerfacc.ray_aabb_intersect(*rays, boxes, 0.0, 50, -1)
    t = torch.linspace(0, 12, 6001, device=place)[:, None, None]
    points = (rays[0] + t * rays[1])[:, :, None]
    inside = ((points > boxes[:, :3]) & (points < boxes[:, 3:])).all(-1)
    assert torch.equal(hits, inside.any(0)) and not hits.all()
    for found, expected in (entries, t.where(inside, 99).amin(0)), (exits, t.where(inside, 0).amax(0)):
        torch.testing.assert_close(found, expected.where(hits, -1), atol=3e-3, rtol=0)
    t_min, t_max = v03.ray_aabb_intersect(*rays, boxes[0])
    assert torch.equal(t_min[hits[:, 0]], entries[hits[:, 0], 0]) and t_min[2] == t_max[2] == 1e10
    found = v03.ray_marching(*rays, scene_aabb=boxes[0], render_step_size=0.043)
    assert_marched(found, rays, lambda point: True, entries[:, 0], exits[:, 0], 0.043)


def test_stratified_rays_start_within_one_step(place):
    origins, directions = torch.zeros(99, 3, device=place), torch.ones(99, 3, device=place)
    rays, t_starts, _ = v03.ray_marching(
        origins, directions, near_plane=1, far_plane=3, render_step_size=0.5, stratified=True
    )
    first = t_starts[nerfacc.pack_info(rays)[:, 0]]
    assert 1 <= first.min() < 1.1 and 1.4 < first.max() <= 1.5 and len(first) == 99


def test_only_visible_samples_are_kept(place):
    grid, rays, step = estimator(place), rays_on(place), {"render_step_size": 0.043}
    grid.occs[:] = 0.1  # It takes the place of the higher threshold.
    every = grid.sampling(*rays, **step)

    def sigma_fn(t_starts, t_ends, rays):
        return 9 * (40 * t_starts).sin().abs()

    def alpha_fn(t_starts, t_ends, rays):
        return 1 - torch.exp(sigma_fn(t_starts, t_ends, rays) * (t_starts - t_ends))

    alphas = alpha_fn(*every[1:], None)
    is_lit = by_ray(product_before, 1 - alphas, every[0].bincount().tolist()) >= 0.2
    expected = [each[is_lit & (alphas >= 0.1)] for each in every]
    assert 20 < len(expected[0]) < is_lit.sum() < len(is_lit)
    old = v03.OccupancyGrid(BOX, SIDES).to(place)
    old.binary[:] = grid.binaries[0]
    for function in {"sigma_fn": sigma_fn}, {"alpha_fn": alpha_fn}:
        assert all(
            map(torch.equal, grid.sampling(*rays, **function, **step, early_stop_eps=0.2, alpha_thre=1), expected)
        )
        found = v03.ray_marching(*rays, grid=old, **function, **step, early_stop_eps=0.2, alpha_thre=0.1)
        assert all(map(torch.equal, [each.flatten() for each in found], expected))


@pytest.mark.parametrize(("busy_warps", "limit"), [(99, 40), (7, None), (1, 1), (1, 40)])
def test_warps_with_several_rays_give_the_edges_of_a_plain_loop(place, monkeypatch, busy_warps, limit):
    grid, rays, mask = estimator(place, 2), rays_on(place), torch.arange(37, device=place) % 5 != 1
    every = grid.sampling(*rays, render_step_size=0.013)
    monkeypatch.setattr(intervals, "_BUSY_WARPS", busy_warps)
    assert all(map(torch.equal, grid.sampling(*rays, render_step_size=0.013), every))
    edges, samples, _ = nerfacc.traverse_grids(
        *rays, grid.binaries, grid.aabbs, None, None, 0.013, 0, limit, True, mask
    )
    rows, middles, taken = [], [], [0] * 37
    for ray, start, end in zip(*(each.tolist() for each in every), strict=True):
        if ray % 5 == 1 or taken[ray] == limit:
            continue
        if not rows or rows[-1][:2] != [ray, start]:
            rows.append([ray, start, False, False])
        rows[-1][2] = True
        rows.append([ray, end, False, True])
        middles.append([ray, np.float32((start + end) / 2)])
        taken[ray] += 1
    assert len(middles) > 10
    assert torch.stack([edges.ray_indices, edges.vals, edges.is_left, edges.is_right], 1).tolist() == rows
    assert torch.stack([samples.ray_indices, samples.vals], 1).tolist() == middles
    assert all(torch.equal(each.packed_info, nerfacc.pack_info(each.ray_indices, 37)) for each in (edges, samples))


@pytest.mark.gpu
def test_a_picture_of_rays_is_traversed_as_a_few_are(cuda):
    grid, rays, copies = estimator(cuda, 2), rays_on(cuda), 17001
    rest = grid.binaries, grid.aabbs, None, None, 0.043, 0, 5
    few, many = (nerfacc.traverse_grids(*(x.repeat(n, 1) for x in rays), *rest) for n in (1, copies))
    assert len(few[1].vals) > 50 and torch.equal(many[2], few[2].repeat(copies))
    for part, names in enumerate([("vals", "is_left", "is_right"), ("vals",)]):
        assert all(torch.equal(getattr(many[part], name), getattr(few[part], name).repeat(copies)) for name in names)
        assert torch.equal(many[part].packed_info, nerfacc.pack_info(many[part].ray_indices, 37 * copies))


def test_traversing_in_rounds(place):
    grid, rays = estimator(place, 2), rays_on(place)
    scene, expected = (*rays, grid.binaries, grid.aabbs), grid.sampling(*rays, render_step_size=1 / 32)
    near, mask, parts = None, torch.arange(37, device=place) != 1, []
    while mask.any():
        edges, samples, near = nerfacc.traverse_grids(*scene, near, None, 1 / 32, 0.0, 33, True, mask)
        parts.append((samples.ray_indices[samples.is_valid], edges.vals[edges.is_left], edges.vals[edges.is_right]))
        assert torch.equal(samples.vals, parts[-1][1] + 1 / 64)
        assert len((edges.vals + 99 * edges.ray_indices).unique()) == len(edges.vals) == edges.packed_info[:, 1].sum()
        mask = samples.packed_info[:, 1] == 33
    found = [torch.cat(each) for each in zip(*parts, strict=True)]
    order = found[0].sort(stable=True)[1]
    assert len(parts) > 1 and (expected[0] == 1).any()
    assert all(torch.equal(a[order], b[expected[0] != 1]) for a, b in zip(found, expected, strict=True))


def test_odd_rays(place):
    grid, (origins, directions) = estimator(place), rays_on(place, 9)
    grid.binaries[:] = True
    t_min = torch.zeros(9, device=place)
    origins[3, 0], directions[4, 1], t_min[5] = math.nan, math.inf, math.nan
    assert grid.sampling(origins, directions, t_min=t_min, render_step_size=0.01)[0].unique().tolist() == [1, 6, 8]
    assert [len(each) for each in grid.sampling(origins[:0], directions[:0], lambda t, *_: t)] == [0, 0, 0]
    assert len(nerfacc.traverse_grids(origins, directions, ~grid.binaries, grid.aabbs)[0].vals) == 0
    with pytest.raises(ValueError, match="give a far plane"):
        v03.ray_marching(origins, directions)


def test_updates():
    grid = nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 4, levels=2)
    grid.occs[5] = -1
    grid.update_every_n_steps(0, lambda x: (x[:, :1] > 0.5) + 4.0 * (x[:, :1] > 1), occ_thre=0.5)
    assert grid.occs.view(2, 4, 16)[0, :, 0].tolist() == [0, 0, 0, 1] and grid.occs[5] == -1
    assert grid.occs.view(2, 4, 16)[1, 3].tolist() == [5] * 16 and torch.equal(grid.binaries.flatten(), grid.occs > 0.5)
    before = grid.occs.clone()
    grid.update_every_n_steps(257, None)
    grid.update_every_n_steps(256, lambda x: 0 * x[:, 0], ema_decay=0.5)
    assert grid.occs[48:64].tolist() == [0.5] * 16 and grid.occs[5] == -1
    assert set((grid.occs / before)[112:].tolist()) == {0.5, 1}  # It has too many occupied cells to probe them all.
    with pytest.raises(RuntimeError, match="training mode"):
        grid.eval().update_every_n_steps(1, None)

    old = v03.OccupancyGrid([-1, -1, -1, 1, 1, 1], 8, v03.ContractionType.UN_BOUNDED_SPHERE)
    old.every_n_step(0, lambda x: 1e-5 * (x.norm(dim=1) > 1))  # The mean takes the place of the threshold.
    assert old.binary[1, 3:5, 3:5].all() and not old.binary[3:5, 3:5, 3:5].any() and not old.binary[0, 0].any()


def test_cells_that_no_camera_sees():
    grid, pose = nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 5), torch.eye(4)[None]
    pose[0, :3] = torch.tensor([[0, 0, 1, -1.1], [1, 0, 0, 0.1], [0, 1, 0, 0]])  # It looks along x.
    grid.mark_invisible_cells(torch.tensor([[[2.0, 0, 2], [0, 2, 1], [0, 0, 1]]]), pose, 4, 2, 1.0, chunk=7)
    x, y, z = (grid.grid_coords / 2 - 1).T
    assert torch.equal(
        grid.occs == 0, (x >= 0) & ((y - 0.1).abs() < x + 1.1 + (y < 0) * 1e-4) & (2 * z.abs() < x + 1.1)
    )
    assert set(grid.occs.tolist()) == {-1, 0}


def test_checkpoints_have_nerfaccs_entries():
    def entries(module):
        return [(key, tuple(value.shape), value.dtype) for key, value in module.state_dict().items()]

    resolution = "resolution", (3,), torch.int32
    new = [resolution, ("aabbs", (2, 6), torch.float32), ("occs", (280,), torch.float32)]
    assert entries(estimator("cpu", 2)) == [*new, ("binaries", (2, *SIDES), torch.bool)]
    old = [("_roi_aabb", (6,), torch.float32), ("_binary", (*SIDES,), torch.bool), resolution]
    assert entries(v03.OccupancyGrid(BOX, SIDES)) == [*old, ("occs", (140,), torch.float32)]
    saved, loaded = estimator("cpu", 2), nerfacc.OccGridEstimator([0, 0, 0, 1, 1, 1], SIDES, 2)
    loaded.load_state_dict(saved.state_dict())
    assert all(map(torch.equal, *(grid.sampling(*rays_on("cpu"), render_step_size=0.1) for grid in (saved, loaded))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda grid, o, d: grid.sampling(o, d[1:]), "rays_d of shape"),
        (lambda grid, o, d: grid.to("meta").sampling(o, d), "binaries on cpu"),
        (lambda grid, o, d: grid.sampling(o, d, t_min=o), "t_min of shape"),
        (lambda grid, o, d: grid.sampling(o, d, render_step_size=0), "step size must be a positive"),
        (lambda grid, o, d: grid.sampling(o, d, cone_angle=-1), "cone_angle"),
        (lambda grid, o, d: grid.sampling(o, d, far_plane=math.nan), "far_plane"),
        (lambda grid, o, d: grid.sampling(o, d, lambda t, *_: t[:, None]), "function's sigmas"),
        (lambda grid, o, d: grid.update_every_n_steps(0, lambda x: x), "one value for each"),
        (lambda grid, o, d: v03.ray_marching(o, d, grid=grid), "OccupancyGrid"),
        (lambda *_: nerfacc.OccGridEstimator(BOX[::-1]), "roi_aabb"),
        (lambda *_: nerfacc.OccGridEstimator(BOX, [2, 2]), "resolution"),
        (lambda *_: nerfacc.OccGridEstimator(BOX, contraction_type=1), "contraction_type"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(estimator("cpu"), *rays_on("cpu"))
