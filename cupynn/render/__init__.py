"""Volume rendering, for our arrays and for tensors. Only constructors make the host wait, so a step is one graph."""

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
