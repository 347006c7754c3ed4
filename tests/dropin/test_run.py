"""`cupynn run`, and what needs other processes."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.autograd import grad

import cupynn.tinycudann as tcnn
from tests.dropin.configs import grid, mlp
from tests.torch_bridge.support import Twin, assert_close, points, trained

ROOT = Path(__file__).parents[2]


def run(*arguments, **environment):
    command = [sys.executable, "-m", "cupynn", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    script = tmp_path / "my script.py"
    script.write_text("import sys, sibling\nprint(__name__, sys.argv[1:], 'torch' in sys.modules)\nsys.exit(7)")
    result = run(script, "--help", "-m", "a b", "--", "*")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--help', '-m', 'a b', '--', '*'] False\n")


def test_a_module_on_the_users_path(tmp_path):
    (tmp_path / "tool.py").write_text("import importlib.util\nprint(importlib.util.find_spec('tinycudann').origin)")
    result = run("-m", "tool", PYTHONPATH=str(tmp_path))
    assert Path(result.stdout.strip()).is_relative_to(Path(tcnn.__file__).resolve().parent)


def test_a_missing_script():
    result = run("absent.py")
    assert (result.returncode, result.stderr) == (1, "Error: cannot run absent.py: there is no such file\n")


def test_two_spawned_ranks_load_a_pickle_and_hold_the_mean_gradient(tmp_path):
    field = tcnn.NetworkWithInputEncoding(3, 1, grid(), mlp(activation="Softplus"))
    x = points(1000, device=trained(field, field.params.device).params.device)
    torch.save((field, x), tmp_path / "inputs.pt")
    result = run(Path(__file__).with_name("two_ranks.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    (y, first), (_, second) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    twin = Twin(field)
    assert torch.equal(y, field(x)) and torch.equal(first, second)
    assert_close(first, grad(twin(x).mean(), twin.params)[0], 1e-2)
