"""Volume rendering, for our arrays and for tensors. No call makes the host wait, so a whole step can be one graph."""

from cupynn.render.cameras import Cameras, Rays
from cupynn.render.compositing import Picture, composite, distortion
from cupynn.render.occupancy import OccupancyGrid
from cupynn.render.photos import Photos
from cupynn.render.samples import Samples, march, visible

__all__ = [
    "Cameras",
    "OccupancyGrid",
    "Photos",
    "Picture",
    "Rays",
    "Samples",
    "composite",
    "distortion",
    "march",
    "visible",
]
