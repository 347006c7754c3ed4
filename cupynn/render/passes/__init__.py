"""The requests of the rendering primitive. Each module has one, with its launches and its NumPy twin."""
