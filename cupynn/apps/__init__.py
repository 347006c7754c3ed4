"""Whole jobs, from a file to a folder of results. The `cupynn fit` and `render` commands are these functions."""

from cupynn.apps.files import FitError
from cupynn.apps.image.fit import fit_image
from cupynn.apps.nerf.fit import fit_nerf
from cupynn.apps.neus.fit import fit_neus
from cupynn.apps.run import FitResult
from cupynn.apps.sdf.fit import fit_sdf
from cupynn.apps.views import render_nerf

__all__ = ["FitError", "FitResult", "fit_image", "fit_nerf", "fit_neus", "fit_sdf", "render_nerf"]
