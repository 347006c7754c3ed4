"""Occupancy grids."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.nerfacc.placed import Placed
from cupynn.nerfacc.v03.contraction import ContractionType, checked, number_of
from cupynn.render.packed import boxes, cells


@torch.no_grad()
def query_grid(samples: Tensor, grid_roi: Tensor, grid_values: Tensor, grid_type: ContractionType) -> Tensor:
    """Gives the value of each point's cell, or zero outside the grid.

    Args:
        samples: Points of shape (N, 3).
        grid_roi, grid_values, grid_type: The grid's box, its values of shape (X, Y, Z), and its contraction.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> box, values = torch.tensor([0.0, 0.0, 0.0, 1.0, 1.0, 1.0]), torch.arange(8).view(2, 2, 2)
        >>> nerfacc.query_grid(torch.tensor([[0.9, 0.1, 0.9]]), box, values, nerfacc.ContractionType.AABB).tolist()
        [5]
    """
    points, box, contraction = checked(samples, grid_roi, grid_type)
    arguments.cells("grid_values", grid_values, ("X", "Y", "Z"), points)
    return boxes.look_up(points, grid_values[None], box[None], contraction)


class Grid(Placed):
    """What `ray_marching` takes. A subclass sets `_roi_aabb`, `_binary` and `_contraction_type`.

    Example:
        >>> import cupynn.nerfacc.v03 as nerfacc
        >>> issubclass(nerfacc.OccupancyGrid, nerfacc.Grid)
        True
    """

    _roi_aabb: Tensor
    _binary: Tensor
    _contraction_type: ContractionType

    @property
    def roi_aabb(self) -> Tensor:
        """The box's lowest and highest corner, as six numbers."""
        return self._roi_aabb

    @property
    def binary(self) -> Tensor:
        """Which cells are occupied, of shape (X, Y, Z)."""
        return self._binary

    @property
    def contraction_type(self) -> ContractionType:
        """How space is fitted into the cells."""
        return self._contraction_type


class OccupancyGrid(Grid):
    """Says which cells are worth sampling. At first none is. It saves `_roi_aabb`, `_binary`, `resolution` and `occs`.

    Args:
        roi_aabb: The box's lowest and highest corner, as six numbers.
        resolution: The cells along each axis, as one number or three.
        contraction_type: How space is fitted into the cells.

    Example:
        >>> import cupynn.nerfacc.v03 as nerfacc
        >>> tuple(nerfacc.OccupancyGrid([0, 0, 0, 1, 1, 1], 8).binary.shape)
        (8, 8, 8)
    """

    NUM_DIM = 3

    resolution: Tensor
    occs: Tensor
    grid_coords: Tensor
    grid_indices: Tensor

    def __init__(
        self,
        roi_aabb: Sequence[float] | Tensor,
        resolution: int | Sequence[int] | Tensor = 128,
        contraction_type: ContractionType = ContractionType.AABB,
    ) -> None:
        super().__init__()
        box, sides = arguments.box(roi_aabb), arguments.resolution(resolution)
        self._contraction_type, self.num_cells = ContractionType(number_of(contraction_type)), self._index_cells(sides)
        self.register_buffer("_roi_aabb", box)
        self.register_buffer("_binary", torch.zeros(sides.tolist(), dtype=torch.bool))
        self.register_buffer("resolution", sides)
        self.register_buffer("occs", torch.zeros(self.num_cells))

    def every_n_step(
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
            step, occ_eval_fn, occ_thre, ema_decay, warmup_steps, n: As in `OccGridEstimator.update_every_n_steps`.

        Example:
            >>> import cupynn.nerfacc.v03 as nerfacc
            >>> grid = nerfacc.OccupancyGrid([-1, -1, -1, 1, 1, 1], 4)
            >>> grid.every_n_step(0, lambda x: (x[:, :1] > 0).float())
            >>> int(grid.binary.sum())
            32
        """
        if arguments.is_update_due(self, step, n):
            self._update(step, occ_eval_fn, occ_thre, ema_decay, warmup_steps)

    def query_occ(self, samples: Tensor) -> Tensor:
        """Says which points are in occupied cells.

        Args:
            samples: Points of shape (N, 3).

        Example:
            >>> import torch, cupynn.nerfacc.v03 as nerfacc
            >>> nerfacc.OccupancyGrid([0, 0, 0, 1, 1, 1], 2).query_occ(torch.zeros(1, 3)).tolist()
            [False]
        """
        return query_grid(samples, self._roi_aabb, self._binary, self._contraction_type)

    def _get_all_cells(self) -> Tensor:
        return self.grid_indices

    def _sample_uniform_and_occupied_cells(self, n: int) -> Tensor:
        return cells.some_cells(self._binary, n)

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
        probed = self._get_all_cells() if is_early else self._sample_uniform_and_occupied_cells(self.num_cells // 4)
        place = self.grid_coords, self.resolution, self._roi_aabb, self._contraction_type.value
        cells.probe(self.occs, probed, *place, occ_eval_fn, ema_decay)
        self._binary = cells.are_occupied(self.occs, occ_thre).view(self._binary.shape)
