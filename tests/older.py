"""Lets the tests run on the oldest libraries that cupynn supports."""

from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.version import Version

_STANDARD_NAMES = {"pow": np.power, "concat": np.concatenate, "permute_dims": np.transpose}
_STANDARD_NAMES |= {f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()}
_STANDARD_NAMES |= {"astype": np.ndarray.astype, "matrix_transpose": lambda x: np.swapaxes(x, -1, -2)}

# NumPy under the array API standard's names, which it has only from version 2 on.
standard_numpy = SimpleNamespace(**_STANDARD_NAMES | vars(np))


def has(package, least):
    return Version(version(package)).release >= Version(least).release


def require(package, least):
    """Skips a test whose own tools are newer than the package."""
    if not has(package, least):
        pytest.skip(f"this test needs {package} {least}")
