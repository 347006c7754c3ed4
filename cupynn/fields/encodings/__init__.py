"""The encodings. Each module has a config class, which users write, and the `Encoding` that it makes."""

from cupynn.fields.encodings.composite import NRC, Composite, Empty
from cupynn.fields.encodings.grid.configs import DenseGrid, HashGrid, TiledGrid
from cupynn.fields.encodings.harmonics import SphericalHarmonics
from cupynn.fields.encodings.per_input import Frequency, Identity, OneBlob, TriangleWave
from cupynn.fields.encodings.planes import Planes

# Each of these is public, and is an "otype" in dicts and files.
__all__ = [
    "NRC",
    "Composite",
    "DenseGrid",
    "Empty",
    "Frequency",
    "HashGrid",
    "Identity",
    "OneBlob",
    "Planes",
    "SphericalHarmonics",
    "TiledGrid",
    "TriangleWave",
]
