"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order, in one namespace and an empty folder. A comment above a block changes that:

    <!-- test: 2000 -> 5; 2**18 -> 256 -->    replaces that text, to make the example small
    <!-- test: gpu -->                        runs it only where there is a GPU
    <!-- test: skip, because ... -->          only compiles it
"""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cupynn as cn
from cupynn.runtime.discovery import gpu_problem
from tests.torch_bridge.support import assert_close

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^(?: *<!-- test: ([^\n]*) -->\n+)?( *)```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def run_examples(text, name):
    names = {}
    for block in BLOCK.finditer(text):
        directive, indent, code = block.groups("")
        for change in [] if directive.startswith("skip, because ") else directive.split(";"):
            if "->" in change:
                old, new = (side.strip() for side in change.split("->"))
                assert old in code, f"{name} scales down {old!r}, which is not in the example"
                code = code.replace(old, new)
            else:
                assert change in ("", "gpu"), f"{name} has the unknown directive {change!r}"
        # The blank lines give a traceback the page's own line numbers.
        code = "\n" * text.count("\n", 0, block.start(3)) + re.sub(f"(?m)^{indent}", "", code)
        program = compile(code, name, "exec")
        if not directive.startswith("skip") and not (directive.startswith("gpu") and gpu_problem()):
            exec(program, names)
    return SimpleNamespace(**names)


def check_arrays(page):
    assert page.curvature.shape == (1000, 3) and float(page.value) > 0


def check_derivatives(page):
    assert page.laplacian_gradient(page.x).shape == (1000, 2) and page.hessian_vector.numpy().any()
    assert page.hessian.shape == (1000, 2, 2)


def check_fields(page):
    assert page.normal.shape == (1000, 3) and page.gradient.numpy().any() and page.colour.n_output_dims == 3


def check_meshes(page):
    assert len(page.faces) == 2 * len(page.vertices) > 0  # As a torus has.


def check_migration(page):
    assert_close(page.field.params.grad, page.model.params.grad, 1e-2)


def check_pytorch(page):
    assert page.loss < 0.18 and torch.equal(page.tensor, 2 * page.x)
    assert_close(page.slope, torch.autograd.grad(torch.sin(9 * page.x.norm(dim=-1)).sum(), page.x)[0], 1e-5)


def check_training(page):
    assert page.history[-1] < page.history[0] / 10 and page.metadata == {"scene": "sphere"}


CHECKS = {f"{name.removeprefix('check_')}.md": check for name, check in globals().items() if name.startswith("check_")}


@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if "```python" in path.read_text("utf-8")])
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    cn.random.seed(0)
    page = run_examples(PAGES[name].read_text("utf-8"), str(PAGES[name]))
    if name in CHECKS:
        CHECKS[name](page)


def test_directives():
    blocks = {"2000 -> 5": "steps = 2000", "skip, because it fails": "1 / 0"}
    page = "\n".join(f"<!-- test: {directive} -->\n```python\n{code}\n```" for directive, code in blocks.items())
    assert run_examples(page, "page").steps == 5
    with pytest.raises(ZeroDivisionError):
        run_examples("1. Then:\n\n   ```python\n   1 / 0\n   ```", "page")


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", [*PAGES.values(), *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda path: path.name)
def test_links(path):
    prose = re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
