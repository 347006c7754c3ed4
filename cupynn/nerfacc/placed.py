"""The base of both versions' modules."""

from __future__ import annotations

import torch


class Placed(torch.nn.Module):
    """A module that knows its device, even if it has no other tensor."""

    _dummy: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_dummy", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where `.to()` has put it."""
        return self._dummy.device

    def _index_cells(self, resolution: torch.Tensor) -> int:
        """Adds the two buffers that list a grid's cells, which are not saved. Returns the number of cells."""
        corners = torch.cartesian_prod(*map(torch.arange, resolution.tolist()))
        self.register_buffer("grid_coords", corners, persistent=False)
        self.register_buffer("grid_indices", torch.arange(len(corners)), persistent=False)
        return len(corners)
