"""A model's place in the world."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupynn import render
from cupynn.apps.scene.frames import Frame
from cupynn.common import checks
from cupynn.render.occupancy import MOST_LEVELS
from cupynn.runtime.device import Device


@dataclass(frozen=True)
class Space:
    """The fields read the unit cube, which is the last cascade. Cameras are moved into it, and lengths are its own."""

    centre: tuple[float, ...]  # In the world.
    side: float  # Of the last cascade, in the world's units.
    levels: int
    steps_across: float  # The diagonal of the first cascade.
    growth: float

    @property
    def inner_side(self) -> float:
        return 2.0 ** (1 - self.levels)

    @property
    def step_size(self) -> float:
        return self.inner_side * math.sqrt(3) / self.steps_across

    @property
    def near(self) -> float:
        """Only one camera sees what is just before it, and would paint its own picture there."""
        return self.inner_side / 10

    def grid(self, resolution: int, device: Device, cameras: render.Cameras | None = None) -> render.OccupancyGrid:
        bounds = 0.5 - self.inner_side / 2, 0.5 + self.inner_side / 2
        return render.OccupancyGrid(bounds, resolution, self.levels, cameras=cameras, device=device)

    def cameras(self, frames: Sequence[Frame], device: Device) -> render.Cameras:
        poses, sizes = np.array([frame.pose for frame in frames]), np.array([frame.size for frame in frames])
        poses[:, :, 3] = (poses[:, :, 3] - self.centre) / self.side + 0.5
        focal, centre = (sizes * [getattr(frame, name) for frame in frames] for name in ("focal", "centre"))
        distortion, fisheye = [frame.distortion for frame in frames], [frame.fisheye for frame in frames]
        return render.Cameras(poses, sizes, focal, centre, distortion, fisheye, device=device)


def checked_space(entries: dict[str, Any]) -> Space:
    centre = entries.get("centre")
    if not isinstance(centre, list) or len(centre) != 3:
        raise checks.refusal("its centre", "three numbers", centre)
    side, steps_across = (checks.positive(f"its {key}", entries.get(key)) for key in ("side", "steps_across"))
    levels, growth = (
        checks.integer(1, MOST_LEVELS)("its levels", entries.get("levels")),
        checks.real("its growth", entries.get("growth")),
    )
    return Space(tuple(checks.real("its centre", each) for each in centre), side, levels, steps_across, growth)
