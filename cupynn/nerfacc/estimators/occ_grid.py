"""Sampling with an occupancy grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.nerfacc.estimators.base import AbstractEstimator
from cupynn.nerfacc.grid import checked_grid
from cupynn.render.packed import boxes, cells, intervals, scans


class OccGridEstimator(AbstractEstimator):
    """Skips empty space. At first every cell is empty. It saves `resolution`, `aabbs`, `occs` and `binaries`.

    Args:
        roi_aabb: The lowest and the highest corner of the first level, as six numbers.
        resolution: The cells along each axis, as one number or three.
        levels: Each level has twice the side of the one before.
        kwargs: Ignored, except that 0.3's `contraction_type` is refused.

    Example:
        >>> import cupynn.nerfacc as nerfacc
        >>> tuple(nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 8, levels=2).binaries.shape)
        (2, 8, 8, 8)
    """

    DIM = 3

    resolution: Tensor
    aabbs: Tensor
    occs: Tensor
    binaries: Tensor
    grid_coords: Tensor
    grid_indices: Tensor

    def __init__(
        self,
        roi_aabb: Sequence[float] | Tensor,
        resolution: int | Sequence[int] | Tensor = 128,
        levels: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if "contraction_type" in kwargs:
            raise ValueError("OccGridEstimator has no contraction_type; give it more levels, or use OccupancyGrid")
        box, sides = arguments.box(roi_aabb), arguments.resolution(resolution)
        self.levels, self.cells_per_lvl = arguments.levels("levels", levels), self._index_cells(sides)
        self.register_buffer("resolution", sides)
        self.register_buffer("aabbs", torch.stack([boxes.enlarged(box, 2**level) for level in range(self.levels)]))
        self.register_buffer("occs", torch.zeros(self.levels * self.cells_per_lvl))
        self.register_buffer("binaries", torch.zeros(self.levels, *sides.tolist(), dtype=torch.bool))

    @torch.no_grad()
    def sampling(
        self,
        rays_o: Tensor,
        rays_d: Tensor,
        sigma_fn: Callable[..., Tensor] | None = None,
        alpha_fn: Callable[..., Tensor] | None = None,
        near_plane: float = 0.0,
        far_plane: float = 1e10,
        t_min: Tensor | None = None,
        t_max: Tensor | None = None,
        render_step_size: float = 1e-3,
        early_stop_eps: float = 1e-4,
        alpha_thre: float = 0.0,
        stratified: bool = False,
        cone_angle: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the ray, the start and the end of each step whose middle is in an occupied cell.

        Args:
            rays_o, rays_d: Origins and directions, of shape (n_rays, 3).
            sigma_fn, alpha_fn: Takes starts, ends and rays to densities or alphas. Then only visible steps are kept.
            near_plane, far_plane, t_min, t_max: The range of distances, for all rays and for each.
            render_step_size, cone_angle: A step from t is max(render_step_size, cone_angle * t) long.
            early_stop_eps, alpha_thre: The least transmittance and alpha of a visible step. The mean of `occs` takes
                the place of the second while it is lower.
            stratified: Whether each ray's start is shifted by a random share of a step.

        Example:
            >>> import torch, cupynn.nerfacc as nerfacc
            >>> grid = nerfacc.OccGridEstimator([1, 1, 1, 2, 2, 2], 4)
            >>> grid.binaries[:] = True
            >>> [each.tolist() for each in grid.sampling(torch.zeros(1, 3), torch.ones(1, 3), render_step_size=0.5)]
            [[0, 0], [1.0, 1.5], [1.5, 2.0]]
        """
        grid = checked_grid(rays_o, rays_d, self.binaries, self.aabbs)
        near, far = {"near_plane": near_plane, "t_min": t_min}, {"far_plane": far_plane, "t_max": t_max}
        steps = arguments.steps(rays_o, render_step_size, cone_angle, stratified, near, far)
        rays, t_starts, t_ends, *_ = intervals.march(rays_o, rays_d, grid, steps)
        function, name = (alpha_fn, "alphas") if sigma_fn is None else (sigma_fn, "sigmas")
        if function is None or not len(rays) or (alpha_thre <= 0 and early_stop_eps <= 0):
            return rays, t_starts, t_ends
        x = function(t_starts, t_ends, rays)
        arguments.alike(t_starts, **{f"the function's {name}": x})
        least_alpha = self.occs.mean().clamp(max=alpha_thre) if alpha_thre > 0 else 0.0
        return scans.visible_samples(rays, t_starts, t_ends, x, sigma_fn is not None, early_stop_eps, least_alpha)

    def update_every_n_steps(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 1e-2,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
        n: int = 16,
    ) -> None:
        """Probes cells at random points, and marks those where a function has lately been large.

        Args:
            step, n: It does nothing unless `step` is a multiple of `n`. In evaluation mode it raises `RuntimeError`.
            occ_eval_fn: Takes points of shape (N, 3) to N values, such as densities times the step size.
            occ_thre: A cell is occupied above this, or above the mean of `occs` if that is lower.
            ema_decay: What a probed cell's value is multiplied by, before the larger of that and the new one is kept.
            warmup_steps: Until then all cells are probed, and later a random quarter and as many occupied ones.

        Example:
            >>> import cupynn.nerfacc as nerfacc
            >>> grid = nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 4)
            >>> grid.update_every_n_steps(0, lambda x: (x[:, 0] > 0).float())
            >>> int(grid.binaries.sum())
            32
        """
        if arguments.is_update_due(self, step, n):
            self._update(step, occ_eval_fn, occ_thre, ema_decay, warmup_steps)

    @torch.no_grad()
    def mark_invisible_cells(
        self, K: Tensor, c2w: Tensor, width: int, height: int, near_plane: float = 0.0, chunk: int = 32**3
    ) -> None:
        """Keeps the cells that no camera sees empty, by setting their `occs` to -1. Call it once, before training.

        Args:
            K: Intrinsics, of shape (N, 3, 3) or (1, 3, 3).
            c2w: Poses with OpenCV's axes, of shape (N, 3, 4) or (N, 4, 4).
            width, height: Of the pictures.
            near_plane: Cells that a camera sees nearer than this stay empty too.
            chunk: How many cells are tested at a time.

        Example:
            >>> import torch, cupynn.nerfacc as nerfacc
            >>> grid = nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 2)
            >>> grid.mark_invisible_cells(torch.eye(3)[None], torch.eye(4)[None], 2, 2)
            >>> int((grid.occs == 0).sum())
            1
        """
        arguments.tensor("c2w", c2w, ("N", 3, 4), ("N", 4, 4), beside=self.occs)
        arguments.tensor("K", K, (len(c2w), 3, 3), (1, 3, 3), beside=self.occs)
        for values, box, probed in zip(self._occs_by_level(), self.aabbs, self._get_all_cells(), strict=True):
            for some in probed.split(arguments.positive_count("chunk", chunk)):
                points = cells.lattice(self.grid_coords[some], self.resolution, box)
                values[some] = cells.are_seen(points, K, c2w, (width, height), near_plane).to(values.dtype) - 1

    def _occs_by_level(self) -> Tensor:
        return self.occs.view(self.levels, self.cells_per_lvl)

    def _get_all_cells(self) -> list[Tensor]:
        return [self.grid_indices[values >= 0] for values in self._occs_by_level()]

    def _sample_uniform_and_occupied_cells(self, n: int) -> list[Tensor]:
        chosen = [cells.some_cells(occupied, n) for occupied in self.binaries]
        return [some[values[some] >= 0] for some, values in zip(chosen, self._occs_by_level(), strict=True)]

    @torch.no_grad()
    def _update(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 1e-2,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
    ) -> None:
        is_early = step < warmup_steps
        probed = self._get_all_cells() if is_early else self._sample_uniform_and_occupied_cells(self.cells_per_lvl // 4)
        for values, box, some in zip(self._occs_by_level(), self.aabbs, probed, strict=True):
            place = self.grid_coords, self.resolution, box, boxes.NO_CONTRACTION
            cells.probe(values, some, *place, occ_eval_fn, ema_decay)
        self.binaries = cells.are_occupied(self.occs, occ_thre).view(self.binaries.shape)
