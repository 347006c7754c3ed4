"""Imported as `tinycudann_bindings`, this lets the drop-in take that name too."""

import sys
from importlib import import_module

if __name__ == "tinycudann_bindings":
    del sys.modules[__name__]
    import_module("tinycudann").install()
