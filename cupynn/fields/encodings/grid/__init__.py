"""Multiresolution grids: their configs, their shape, the encoding, and its NumPy twin."""
