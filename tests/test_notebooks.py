"""The notebooks run at their CPU sizes. Each one asserts its own result."""

import os
import re
from pathlib import Path

import pytest

pytest.importorskip("nbclient")

from notebooks.execute import NOTEBOOKS, executed  # noqa: E402

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_runs_without_a_warning_and_draws(path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    outputs = [output for cell in executed(path).cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert sum(kind.startswith("image/") for kind in kinds) >= 2
    assert "Warning" not in capsys.readouterr().err


@each_notebook
def test_the_stored_file_is_small_and_clean(path):
    text = path.read_text(encoding="utf-8")
    assert len(text) < 450_000
    assert not re.search(r'"output_type": "error"|"name": "stderr"|site-packages', text)
