"""`cupynn run`, and what needs other processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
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


@pytest.mark.parametrize("interpreter", [sys.executable, "/bin/sh"])
@pytest.mark.parametrize("by_path", [False, True])
def test_a_console_command(tmp_path, interpreter, by_path):
    code = "import importlib.util as u, sys; print(*sys.argv[1:], u.find_spec('tinycudann_bindings').name)"
    command = tmp_path / "ns-fake"
    body = code if interpreter == sys.executable else f'exec {sys.executable} -c "{code}" "$@"'
    command.write_text(f"#!{interpreter}\n{body}\n")
    command.chmod(0o755)
    search_path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    result = run(command if by_path else command.name, "nerfacto", "--help", PATH=search_path)
    assert result.stdout == "nerfacto --help tinycudann_bindings\n", result.stderr


def test_a_command_of_this_environment_needs_no_path():
    assert "pytest" in run("pytest", "--version", PATH="/absent").stdout


def test_waiting_for_a_child_lets_it_finish_after_ctrl_c():
    """As on Windows. Ctrl-C goes to the whole process group, and this child takes its time to save."""
    child = "import os, signal, sys, time; signal.signal(2, lambda *_: 0); os.killpg(0, 2); time.sleep(1); sys.exit(5)"
    parent = (
        "import os, signal, sys; from cupynn.cli.run import _wait_for; signal.signal(2, signal.default_int_handler);"
        f"sys.exit(_wait_for([sys.executable, '-c', {child!r}], os.environ))"
    )
    assert subprocess.run([sys.executable, "-c", parent], cwd=ROOT, start_new_session=True).returncode == 5


@pytest.mark.parametrize("folder", ["aliases/tinycudann", "cupynn/tinycudann/alias"])
def test_the_aliases_give_the_drop_in(folder):
    script = """
import tinycudann_bindings._90_C as extension, tinycudann, cupynn.tinycudann
from tinycudann.modules import _C
assert tinycudann is cupynn.tinycudann and extension is _C
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONPATH": folder}, check=True)


def test_a_missing_script():
    result = run("absent.py")
    assert (result.returncode, result.stderr) == (1, "Error: cannot run absent.py: there is no such file or command\n")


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
