"""Imported as `nerfacc`, this hands that name over to the drop-in."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

if __name__ == "nerfacc":
    if find_spec("cupynn") is None:  # The command ran from a checkout that is not installed.
        sys.path.append(str(Path(__file__).parents[3]))
    import_module("cupynn.nerfacc.aliasing").replace()
