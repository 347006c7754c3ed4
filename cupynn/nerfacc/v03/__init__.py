"""A drop-in for nerfacc 0.3: `import cupynn.nerfacc.v03 as nerfacc`. Samples' values have the shape (N, 1)."""

from cupynn.nerfacc.v03.cdf import ray_resampling
from cupynn.nerfacc.v03.contraction import ContractionType, contract, contract_inv
from cupynn.nerfacc.v03.grid import Grid, OccupancyGrid, query_grid
from cupynn.nerfacc.v03.intersection import ray_aabb_intersect
from cupynn.nerfacc.v03.losses import distortion as loss_distortion
from cupynn.nerfacc.v03.pack import pack_data, pack_info, unpack_data, unpack_info
from cupynn.nerfacc.v03.ray_marching import ray_marching
from cupynn.nerfacc.v03.version import __version__ as __version__
from cupynn.nerfacc.v03.vol_rendering import (
    accumulate_along_rays,
    render_transmittance_from_alpha,
    render_transmittance_from_density,
    render_visibility,
    render_weight_from_alpha,
    render_weight_from_density,
    rendering,
)

__all__ = [
    "ContractionType",
    "Grid",
    "OccupancyGrid",
    "accumulate_along_rays",
    "contract",
    "contract_inv",
    "loss_distortion",
    "pack_data",
    "pack_info",
    "query_grid",
    "ray_aabb_intersect",
    "ray_marching",
    "ray_resampling",
    "render_transmittance_from_alpha",
    "render_transmittance_from_density",
    "render_visibility",
    "render_weight_from_alpha",
    "render_weight_from_density",
    "rendering",
    "unpack_data",
    "unpack_info",
]
