"""The release of nerfacc that these names follow."""

__version__ = "0.3.3"
