"""The ways to make `import nerfacc` give the drop-in."""

import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch

import cupynn.nerfacc
from tests.dropin.test_run import ROOT, run


@pytest.fixture(autouse=True)
def no_nerfacc():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "nerfacc"]:
        del sys.modules[name]


@pytest.mark.parametrize(("version", "release", "results"), [("0.5", "0.5.3", 3), ("0.5.2", "0.5.2", 2)])
def test_the_modules_of_05(version, release, results):
    cupynn.nerfacc.install(version)
    cupynn.nerfacc.install(version)
    import nerfacc
    from nerfacc.estimators.occ_grid import OccGridEstimator
    from nerfacc.grid import traverse_grids
    from nerfacc.intersection import ray_aabb_intersect

    assert (nerfacc.__version__, OccGridEstimator) == (release, cupynn.nerfacc.OccGridEstimator)
    assert traverse_grids is nerfacc.traverse_grids is nerfacc.grid.traverse_grids
    assert ray_aabb_intersect is cupynn.nerfacc.v03.ray_aabb_intersect
    grid, rays = OccGridEstimator([0, 0, 0, 1, 1, 1], 1), torch.ones(1, 3)
    assert len(traverse_grids(rays, rays, grid.binaries, grid.aabbs)) == results
    with pytest.raises(RuntimeError, match="already imported"):
        cupynn.nerfacc.install("0.3")


def test_refusals(monkeypatch):
    monkeypatch.setenv("CUPYNN_NERFACC_VERSION", "0.4")
    with pytest.raises(ValueError, match="CUPYNN_NERFACC_VERSION must be one of"):
        cupynn.nerfacc.install()
    sys.modules["nerfacc"] = ModuleType("nerfacc")
    with pytest.raises(RuntimeError, match="already imported"):
        cupynn.nerfacc.install("0.5")


@pytest.mark.parametrize("folder", ["aliases/nerfacc", "cupynn/nerfacc/alias"])
def test_the_aliases_follow_the_environment(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / folder)
    monkeypatch.setenv("CUPYNN_NERFACC_VERSION", "0.3")
    intersection = import_module("nerfacc.intersection")
    assert import_module("nerfacc") is cupynn.nerfacc.v03 and intersection is cupynn.nerfacc.v03.intersection


@pytest.mark.parametrize(
    ("installed", "flags", "expected"),
    [
        ("0.5.2", [], "0.5 alias"),
        ("0.3.5", [], "0.3 alias"),
        ("0.3.5", ["--nerfacc", "0.5.2"], "0.5.2 alias"),
        ("0.3.5", ["--nerfacc", "installed"], "None site"),
    ],
)
def test_the_commands_choice(tmp_path, installed, flags, expected):
    record = tmp_path / "site" / f"nerfacc-{installed}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: nerfacc\nVersion: {installed}\n")
    (record.parent / "nerfacc.py").write_text("")
    (tmp_path / "script.py").write_text(
        "import importlib.util, os, pathlib\n"
        "folder = pathlib.Path(importlib.util.find_spec('nerfacc').origin).parent\n"
        "print(os.getenv('CUPYNN_NERFACC_VERSION'), folder.name)"
    )
    assert run(*flags, tmp_path / "script.py", PYTHONPATH=str(record.parent)).stdout.strip() == expected
