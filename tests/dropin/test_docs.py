"""The examples in the manual's pages on PyTorch."""

import re
from pathlib import Path

import torch

from tests.torch_bridge.support import assert_close


def run_examples(page):
    names, text = {}, (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    return names


def test_pytorch():
    torch.manual_seed(0)
    names = run_examples("pytorch.md")
    x = names["x"]
    assert names["loss"] < 0.18 and torch.equal(names["tensor"], 2 * x)
    assert_close(names["slope"], torch.autograd.grad(torch.sin(9 * x.norm(dim=-1)).sum(), x)[0], 1e-5)


def test_migration():
    names = run_examples("migration.md")
    assert_close(names["field"].params.grad, names["model"].params.grad, 1e-2)
