"""The encodings. Each module has a config class, which users write, and the `Encoding` that it makes."""

from cupynn.fields.encodings.composite import NRC, Composite, Empty
from cupynn.fields.encodings.grid.configs import DenseGrid, HashGrid, TiledGrid
from cupynn.fields.encodings.harmonics import SphericalHarmonics
from cupynn.fields.encodings.per_input import Frequency, Identity, OneBlob, TriangleWave
from cupynn.fields.encodings.planes import Planes
from cupynn.fields.encodings.waves import Fourier, Periodic

# Each of these is public, and is an "otype" in dicts and files.
__all__ = [
    "NRC",
    "Composite",
    "DenseGrid",
    "Empty",
    "Fourier",
    "Frequency",
    "HashGrid",
    "Identity",
    "OneBlob",
    "Periodic",
    "Planes",
    "SphericalHarmonics",
    "TiledGrid",
    "TriangleWave",
]
