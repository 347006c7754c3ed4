"""`cupynn run`."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import click

# Aliases are found by path: importing a drop-in would load PyTorch, into a process that is about to be replaced.
_PACKAGE = Path(__file__).resolve().parents[1]
_NERFACC_VERSION = "CUPYNN_NERFACC_VERSION"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m.")
@click.option(
    "--float32-outputs", is_flag=True, help="The modules return float32, so small gradients do not underflow."
)
@click.option(
    "--nerfacc",
    type=click.Choice(["0.5", "0.5.2", "0.3", "installed"]),
    envvar=_NERFACC_VERSION,
    help="The version of nerfacc to stand in for, or the installed package itself. By default it is 0.3 if that is "
    "installed, and otherwise 0.5.",
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, float32_outputs: bool, nerfacc: str | None, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script or a command with cupynn in place of tinycudann and nerfacc.

    SCRIPT is a file, or a command such as ns-train. In it, and in the processes that it starts, `import tinycudann`
    gives cupynn.tinycudann, and `import nerfacc` gives cupynn.nerfacc.
    """
    command = [*([sys.executable, "-m", script] if is_module else _program(script)), *args]
    if find_spec("torch") is None:
        raise click.ClickException('this command needs PyTorch; run: pip install "cupynn[torch]"')
    environment, names = dict(os.environ), ["tinycudann"]
    if nerfacc != "installed":
        environment[_NERFACC_VERSION] = nerfacc or _default_nerfacc()
        names.append("nerfacc")
    search_path = [*(str(_PACKAGE / name / "alias") for name in names), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    if float32_outputs:
        environment["CUPYNN_FLOAT32_OUTPUTS"] = "1"
    try:
        if os.name == "nt":  # There, exec starts a new process and leaves nobody to wait for it.
            sys.exit(_wait_for(command, environment))
        os.execve(command[0], command, environment)
    except OSError as error:
        raise click.ClickException(f"cannot run {script}: {error.strerror}") from error


def _default_nerfacc() -> str:
    """A program that has 0.3 installed is written for it."""
    from importlib.metadata import distributions

    return "0.3" if any(each.version.startswith("0.3.") for each in distributions(name="nerfacc")) else "0.5"


def _program(script: str) -> list[str]:
    """A file comes before a command, and this environment's commands before the rest of PATH."""
    path = Path(script)
    if _is_python(path):
        return [sys.executable, "--", script]
    if path.is_file():
        return [str(path.absolute())]
    if found := shutil.which(script, path=sysconfig.get_path("scripts")) or shutil.which(script):
        return [found]
    raise click.ClickException(f"cannot run {script}: there is no such file or command")


def _is_python(path: Path) -> bool:
    """Anything that exists, but for a folder without a program, and an executable that names another interpreter."""
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.is_file() or path.suffix == ".py" or not os.access(path, os.X_OK):
        return path.exists()
    with path.open("rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else not line.startswith((b"\x7fELF", b"MZ"))


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C reaches the child too. If it interrupted the wait, `subprocess` would kill the child as it saves."""
    import subprocess

    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.call(command, env=environment)
