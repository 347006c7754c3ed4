"""released.pickle holds every public class and function of the first release, and some configs."""

import pickle
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import cupynn as cn

PATH = Path(__file__).with_name("released.pickle")


def test_every_name_leads_to_todays_object():
    for package in "apps", "torch", "tinycudann":
        import_module(f"cupynn.{package}")
    names = pickle.loads(PATH.read_bytes())["names"]
    assert len(names) > 150
    for name, value in names.items():
        current = attrgetter(name.removeprefix("cupynn."))(cn)
        assert value is current or type(value) is type(current) in cn.losses.Loss.__subclasses__(), name


def test_configs():
    grid = cn.HashGrid(n_levels=2, log2_hashmap_size=4, n_dims_to_encode=2)
    objects = pickle.loads(PATH.read_bytes())["objects"]
    assert type(objects.pop("loss")) is cn.losses.L1
    assert objects == {
        "encoding": cn.Composite([grid, cn.OneBlob(4)]),
        "network": cn.MLP(4, 1, cn.Softplus(3.0), cn.Sine(2.0)),
        "optimizer": cn.optimizers.EMA(cn.Adam(cn.CosineDecay(1e-2, 1e-4, 9))),
    }


def test_an_old_path_works_before_cupynn_is_imported():
    script = r"import pickle; print(pickle.loads(b'ccupynn.fields.config\nHashGrid\n.')(n_levels=2))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "HashGrid(n_levels=2)"
