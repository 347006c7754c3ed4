"""Gives the name `nerfacc`, and those of its modules, to one version of the drop-in."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from types import ModuleType

from cupynn.common import checks
from cupynn.nerfacc import v052

_MODULES_03 = "cdf contraction grid intersection losses pack ray_marching version vol_rendering".split()
_MODULES_05 = "data_specs estimators grid intersection losses pack pdf scan version volrend".split()
_MODULES_05 += "estimators.base", "estimators.occ_grid", "estimators.prop_net"

_installed: dict[str, ModuleType] = {}  # The package that each version was last installed as.


def install(version: str | None = None) -> None:
    """Makes `import nerfacc` give the drop-in, in this process.

    Call it before anything imports `nerfacc`. If another package or version has that name, it raises `RuntimeError`.

    Args:
        version: "0.5", "0.5.2" or "0.3". By default it is `CUPYNN_NERFACC_VERSION` in the environment, or else "0.5".

    Example:
        >>> import cupynn.nerfacc
        >>> cupynn.nerfacc.install("0.3")
        >>> import nerfacc
        >>> nerfacc.__version__
        '0.3.3'
    """
    key = "version"
    if version is None:
        key = "CUPYNN_NERFACC_VERSION"
        version = os.environ.get(key) or "0.5"
    version = checks.one_of("0.5", "0.5.2", "0.3")(key, version)
    if (present := sys.modules.get("nerfacc")) is not None:
        if present is _installed.get(version):
            return
        raise RuntimeError(f"another nerfacc is already imported ({present!r}); call install() before that import")
    package, names = ("cupynn.nerfacc.v03", _MODULES_03) if version == "0.3" else ("cupynn.nerfacc", _MODULES_05)
    modules = {"": import_module(package)} | {f".{name}": import_module(f"{package}.{name}") for name in names}
    if version == "0.5.2":
        changes = {"traverse_grids": v052.traverse_grids, "__version__": version}
        own = {name: _changed(modules[f".{name}"], changes) for name in ("grid", "version")}
        modules |= {f".{name}": module for name, module in own.items()} | {"": _changed(modules[""], changes | own)}
    sys.modules.update({f"nerfacc{name}": module for name, module in modules.items()})
    _installed[version] = modules[""]


def _changed(module: ModuleType, changes: dict[str, object]) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update({name: changes.get(name, value) for name, value in vars(module).items()})
    return copy


def replace() -> None:
    """For a module called `nerfacc`, while it is being imported."""
    del sys.modules["nerfacc"]
    install()
