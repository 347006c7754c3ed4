"""`cupynn run`."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import click

# Found by its path: importing the drop-in would load PyTorch, into a process that is about to be replaced.
_ALIAS_FOLDER = Path(__file__).resolve().parents[1] / "tinycudann" / "alias"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script with cupynn in place of tinycudann.

    In SCRIPT, and in the processes that it starts, `import tinycudann` gives cupynn.tinycudann.
    """
    if not is_module and not Path(script).exists():
        raise click.ClickException(f"cannot run {script}: there is no such file")
    if find_spec("torch") is None:
        raise click.ClickException('this command needs PyTorch; run: pip install "cupynn[torch]"')
    command = [sys.executable, "-m" if is_module else "--", script, *args]
    search_path = filter(None, [str(_ALIAS_FOLDER), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    if os.name == "nt":  # There, exec starts a new process and leaves nobody to wait for it.
        import subprocess

        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
