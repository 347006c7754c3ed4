"""Rays through boxes and grids."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.nerfacc.data_specs import RayIntervals, RaySamples
from cupynn.render.packed import boxes, intervals


def ray_aabb_intersect(
    rays_o: Tensor,
    rays_d: Tensor,
    aabbs: Tensor,
    near_plane: float = -math.inf,
    far_plane: float = math.inf,
    miss_value: float = math.inf,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives where each ray enters each box, where it leaves, and whether it hits, all of shape (n_rays, n_boxes).

    Args:
        rays_o, rays_d: Origins and directions, of shape (n_rays, 3).
        aabbs: Each box's lowest and highest corner, of shape (n_boxes, 6).
        near_plane, far_plane: The least entry and the largest exit to report.
        miss_value: Both distances of a ray that misses.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> box = torch.tensor([[1.0, 1.0, 1.0, 2.0, 3.0, 4.0]])
        >>> [each.item() for each in nerfacc.ray_aabb_intersect(torch.zeros(1, 3), torch.ones(1, 3), box)]
        [1.0, 2.0, True]
    """
    arguments.rays(rays_o, rays_d)
    arguments.tensor("aabbs", aabbs, ("n_boxes", 6), beside=rays_o)
    near, far = arguments.number("near_plane", near_plane), arguments.number("far_plane", far_plane)
    return boxes.intersect(rays_o, rays_d, aabbs, near, far, 0.0, float(miss_value))


def traverse_grids(
    rays_o: Tensor,
    rays_d: Tensor,
    binaries: Tensor,
    aabbs: Tensor,
    near_planes: Tensor | None = None,
    far_planes: Tensor | None = None,
    step_size: float = 1e-3,
    cone_angle: float = 0.0,
    traverse_steps_limit: int | None = None,
    over_allocate: bool = False,
    rays_mask: Tensor | None = None,
    t_sorted: Tensor | None = None,
    t_indices: Tensor | None = None,
    hits: Tensor | None = None,
) -> tuple[RayIntervals, RaySamples, Tensor]:
    """Steps along rays, and keeps the steps whose middles are in occupied cells.

    Args:
        rays_o, rays_d: Origins and directions, of shape (n_rays, 3).
        binaries, aabbs: Cells of shape (levels, X, Y, Z), and their boxes. A point belongs to the first that holds it.
        near_planes, far_planes: Each ray's range of distances. By default it is from 0 on.
        step_size, cone_angle: A step from t is max(step_size, cone_angle * t) long.
        traverse_steps_limit: If it is positive, a ray ends after so many samples.
        rays_mask: Rays that are false here get no samples.
        over_allocate, t_sorted, t_indices, hits: They are not needed, and have no effect.

    Returns:
        The steps' edges, their middles, and for each ray the near plane from which another call would go on.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> cells, box = torch.ones(1, 1, 1, 1, dtype=torch.bool), torch.tensor([[1.0, 1.0, 1.0, 2.0, 2.0, 2.0]])
        >>> nerfacc.traverse_grids(torch.zeros(1, 3), torch.ones(1, 3), cells, box, step_size=0.5)[0].vals.tolist()
        [1.0, 1.5, 2.0]
    """
    grid = checked_grid(rays_o, rays_d, binaries, aabbs)
    near, far = {"near_planes": 0 if near_planes is None else near_planes}, {"far_planes": far_planes}
    steps = arguments.steps(rays_o, step_size, cone_angle, False, near, far)
    if rays_mask is not None:
        arguments.tensor("rays_mask", rays_mask, (len(rays_o),), beside=rays_o)
    most = None
    if traverse_steps_limit is not None and traverse_steps_limit > 0:
        most = arguments.positive_count("traverse_steps_limit", traverse_steps_limit)
    found = intervals.traverse(rays_o, rays_d, grid, steps, rays_mask, most)
    edges = RayIntervals(found.edges, found.edge_table, found.edge_rays, found.is_left, found.is_right)
    is_valid = torch.ones_like(found.sample_rays, dtype=torch.bool)
    return edges, RaySamples(found.middles, found.sample_table, found.sample_rays, is_valid), found.rest


def checked_grid(rays_o: Tensor, rays_d: Tensor, binaries: Tensor, aabbs: Tensor) -> intervals.Grid:
    arguments.rays(rays_o, rays_d)
    arguments.cells("binaries", binaries, ("levels", "X", "Y", "Z"), rays_o)
    return intervals.Grid(
        binaries, arguments.tensor("aabbs", aabbs, (len(binaries), 6), beside=rays_o), boxes.NO_CONTRACTION
    )


def _enlarge_aabb(aabb: Tensor, factor: float) -> Tensor:
    """Private in nerfacc too, but programs import it."""
    return boxes.enlarged(aabb, factor)
