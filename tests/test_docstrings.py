"""What `help()` shows for a public name is enough to make the call, and its examples run.

Each docstring's examples run in an empty folder, with `cn` and `np` imported. They must print the same on every device
and with every supported NumPy and PyTorch, so they show shapes, lists and rounded numbers.
"""

import doctest
import inspect
import re
import sys

import numpy as np
import pytest

import cupynn as cn
from tests.test_public_api import INTERNAL, MODULES

# So their arguments are not documented.
NOT_CALLED = {"cupynn.Array", "cupynn.optimizers.Optimizer", "cupynn.nerfacc.ContractionType"}


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("cupynn")]
    for key in sorted({key for base in own for key in vars(base)}):
        is_public = not key.startswith("_") or (cls, key) == (cn.Field, "__call__")
        value = getattr(cls, key, None)
        if is_public and f"{name}.{key}" not in INTERNAL and (inspect.isroutine(value) or isinstance(value, property)):
            yield f"{name}.{key}", value


def public_objects():
    """Each one once, under its first name."""
    found = {}
    for prefix, module in MODULES.items():
        for key in module.__all__:
            name, value = f"{prefix}.{key}", getattr(module, key)
            if callable(value) and not value.__module__.startswith("numpy"):
                for entry in [(name, value), *(members(name, value) if inspect.isclass(value) else ())]:
                    found.setdefault(id(entry[1]), entry)
    return dict(found.values())


PUBLIC = public_objects()


def docstring(name):
    """Unlike `inspect.getdoc`, this takes none from a base class."""
    return inspect.cleandoc(PUBLIC[name].__doc__ or "")


def is_trivial(value):
    """A property, or an elementwise function that is one row of the table."""
    return isinstance(value, property) or (inspect.isfunction(value) and value.__code__.co_name != value.__name__)


def described_arguments(text):
    sections = re.findall(r"(?m)^(?:Args|Attributes):\n((?: {4}.*\n?)+)", text)
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^ {4}([*\w][*\w, ]*):", "".join(sections)))))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_every_argument_and_an_example(name):
    value, text = PUBLIC[name], docstring(name)
    assert text
    if callable(value) and name not in NOT_CALLED:
        assert set(inspect.signature(value).parameters) - {"self"} - described_arguments(text) == set()
    if not is_trivial(value):
        assert re.search(r"(?ms)^Examples?:$.*>>> ", text)


@pytest.fixture
def no_aliases():
    """`install()` adds modules of other projects' names, which other tests must not find."""

    def remove():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("tinycudann", "nerfacc"))}

    before = remove()
    yield
    remove()
    sys.modules.update(before)


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in docstring(name)])
def test_examples(name, tmp_path, monkeypatch, no_aliases):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(docstring(name), {"cn": cn, "np": np}, name, None, None)
    report = []
    assert not doctest.DocTestRunner(verbose=False).run(examples, out=report.append).failed, "".join(report)
