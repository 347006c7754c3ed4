"""A drop-in for nerfacc 0.5: `import cupynn.nerfacc as nerfacc`. That for 0.3 is `cupynn.nerfacc.v03`."""

from cupynn.nerfacc.aliasing import install
from cupynn.nerfacc.data_specs import RayIntervals, RaySamples
from cupynn.nerfacc.estimators.occ_grid import OccGridEstimator
from cupynn.nerfacc.estimators.prop_net import PropNetEstimator
from cupynn.nerfacc.grid import ray_aabb_intersect, traverse_grids
from cupynn.nerfacc.losses import distortion
from cupynn.nerfacc.pack import pack_info
from cupynn.nerfacc.pdf import importance_sampling, searchsorted
from cupynn.nerfacc.scan import exclusive_prod, exclusive_sum, inclusive_prod, inclusive_sum
from cupynn.nerfacc.v03 import ContractionType, OccupancyGrid, ray_marching
from cupynn.nerfacc.version import __version__ as __version__
from cupynn.nerfacc.volrend import (
    accumulate_along_rays,
    render_transmittance_from_alpha,
    render_transmittance_from_density,
    render_visibility_from_alpha,
    render_visibility_from_density,
    render_weight_from_alpha,
    render_weight_from_density,
    rendering,
)

__all__ = [
    "ContractionType",
    "OccGridEstimator",
    "OccupancyGrid",
    "PropNetEstimator",
    "RayIntervals",
    "RaySamples",
    "accumulate_along_rays",
    "distortion",
    "exclusive_prod",
    "exclusive_sum",
    "importance_sampling",
    "inclusive_prod",
    "inclusive_sum",
    "install",
    "pack_info",
    "ray_aabb_intersect",
    "ray_marching",
    "render_transmittance_from_alpha",
    "render_transmittance_from_density",
    "render_visibility_from_alpha",
    "render_visibility_from_density",
    "render_weight_from_alpha",
    "render_weight_from_density",
    "rendering",
    "searchsorted",
    "traverse_grids",
]
