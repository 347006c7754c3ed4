"""Samples along rays."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.nerfacc.v03.contraction import number_of
from cupynn.nerfacc.v03.grid import Grid
from cupynn.nerfacc.v03.intersection import FAR, ray_aabb_intersect
from cupynn.render.packed import intervals, scans


@torch.no_grad()
def ray_marching(
    rays_o: Tensor,
    rays_d: Tensor,
    t_min: Tensor | None = None,
    t_max: Tensor | None = None,
    scene_aabb: Tensor | None = None,
    grid: Grid | None = None,
    sigma_fn: Callable[..., Tensor] | None = None,
    alpha_fn: Callable[..., Tensor] | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    near_plane: float | Tensor | None = None,
    far_plane: float | Tensor | None = None,
    render_step_size: float = 1e-3,
    stratified: bool = False,
    cone_angle: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the ray, the start and the end of each step whose middle is in an occupied cell.

    Args:
        rays_o, rays_d: Origins and directions, of shape (n_rays, 3).
        t_min, t_max, scene_aabb: Each ray's range of distances. Unless both are given, it is the part in this box.
        grid: Without one, all of space is occupied.
        sigma_fn, alpha_fn: Takes starts, ends and rays to densities or alphas. Then only visible steps are kept.
        early_stop_eps, alpha_thre: The least transmittance and alpha of a visible step.
        near_plane, far_plane: They narrow the range. Each is a number, or has one for each ray.
        render_step_size, cone_angle: A step from t is max(render_step_size, cone_angle * t) long.
        stratified: Whether each ray's start is shifted by a random share of a step.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.ray_marching(torch.zeros(1, 3), torch.ones(1, 3), far_plane=1, render_step_size=0.5)[2].tolist()
        [[0.5], [1.0]]
    """
    arguments.rays(rays_o, rays_d)
    if sigma_fn is not None and alpha_fn is not None:
        raise ValueError("expected either sigma_fn or alpha_fn, and not both")
    cells = None if grid is None else _checked_grid(grid, rays_o)
    first, last = t_min, t_max
    if first is None or last is None:
        first, last = (None, None) if scene_aabb is None else ray_aabb_intersect(rays_o, rays_d, scene_aabb)
    near = {"t_min": 0 if first is None else first, "near_plane": near_plane}
    far = {"t_max": FAR if last is None else last, "far_plane": far_plane}
    steps = arguments.steps(rays_o, render_step_size, cone_angle, stratified, near, far)
    rays, t_starts, t_ends, *_ = intervals.march(rays_o, rays_d, cells, steps)
    function, name = (alpha_fn, "alphas") if sigma_fn is None else (sigma_fn, "sigmas")
    if function is not None:
        x = function(t_starts[:, None], t_ends[:, None], rays)
        x = arguments.tensor(f"the function's {name}", x, (len(rays), 1), beside=rays).view(-1)
        limits = early_stop_eps, alpha_thre
        rays, t_starts, t_ends = scans.visible_samples(rays, t_starts, t_ends, x, sigma_fn is not None, *limits)
    return rays, t_starts[:, None], t_ends[:, None]


def _checked_grid(grid: Grid, origins: Tensor) -> intervals.Grid:
    if not hasattr(grid, "binary"):
        raise TypeError(f"expected an OccupancyGrid, got {type(grid).__name__}")
    occupied = arguments.cells("the grid", grid.binary, ("X", "Y", "Z"), origins)
    box = arguments.tensor("the grid's box", grid.roi_aabb, (6,), beside=origins)
    return intervals.Grid(occupied[None], box[None], number_of(grid.contraction_type))
