import re
from pathlib import Path

import cupynn.autodiff
from cupynn.runtime.discovery import gpu_problem

PAGE = (Path(__file__).parents[2] / "docs" / "arrays.md").read_text(encoding="utf-8")


def test_the_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        if "import cupy\n" not in code or not gpu_problem():
            exec(code, names)
    assert names["curvature"].shape == (1000, 3) and float(names["value"]) > 0


def test_every_public_function_is_listed():
    functions = {name for name in cupynn.autodiff.__all__ if not re.fullmatch(r"(u?int|float)\d+", name)}
    assert functions <= set(re.findall(r"[`.](\w+)", PAGE))
