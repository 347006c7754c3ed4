"""Executes notebooks side by side, and stores their outputs in them: `python notebooks/execute.py [NOTEBOOK ...]`."""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs, from this interpreter. An error in a cell is raised."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # Sockets in a private folder cannot collide with those of the other kernels, as TCP ports can.
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/socket")
        NotebookClient(notebook, km=manager, record_timing=False).execute(cwd=folder, cleanup_kc=True)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Warnings name this machine's files, so they go to the terminal.
            sys.stderr.writelines(output.text for output in cell.outputs if output.get("name") == "stderr")
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def refresh(path: Path) -> None:
    nbformat.write(executed(path), path)
    print(f"{path.name}: {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]] or NOTEBOOKS
    with ProcessPoolExecutor(len(paths)) as pool:
        runs = [pool.submit(refresh, path) for path in paths]
    failures = [f"{path.name}: {run.exception()}" for path, run in zip(paths, runs, strict=True) if run.exception()]
    sys.exit("\n".join(failures) or 0)
