"""Imports point down the layers, also those inside functions and those that only serve annotations."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top. `cupynn` itself is the package's __init__, which gathers the public names of the layers below it.
LAYERS = [
    "__main__",
    "cli",
    "apps",
    "selfcheck",
    "tinycudann",
    "nerfacc",
    "render",
    "torch",
    "__init__",
    "training",
    "geometry",
    "fields",
    "autodiff",
    "runtime",
    "common",
    "_moved",
    "_version",
]
# The only places that may import these.
IMPORTERS = {
    "torch": (
        "cupynn/torch/",
        "cupynn/tinycudann/",
        "cupynn/nerfacc/",
        "cupynn/render/packed/",
        "cupynn/render/tensor_library.py",
    ),
    "cupy": ("cupynn/runtime/cuda.py", "cupynn/runtime/compiler.py", "cupynn/runtime/leases.py"),
    "cupy_backends": (),
    "kernels_cu": ("cupynn/runtime/",),
    "tests": (),
    "benchmarks": (),
}


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def is_allowed(path, name):
    package, part, *_ = [*name.split("."), ""]
    if package != "cupynn":
        return package != "" and path.startswith(IMPORTERS.get(package, ""))
    return LAYERS.index(part if part in LAYERS else "__init__") >= LAYERS.index(Path(path).parts[1].removesuffix(".py"))


def violations(path, source):
    return [f"{path} imports {name}" for name in imported(source) if not is_allowed(path, name)]


def test_the_package():
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.glob("cupynn/**/*.py")
    }
    assert {Path(path).parts[1].removesuffix(".py") for path in sources} == set(LAYERS)
    assert not [violation for path, source in sources.items() for violation in violations(path, source)]


@pytest.mark.parametrize(
    "source",
    [
        "import cupynn as cn",
        "from cupynn import training",
        "def late():\n    from cupynn.fields.field import Field",
        "from ..fields import field",
        "import torch.distributed",
        "from cupy import cuda",
    ],
)
def test_a_wrong_import_is_noticed(source):
    assert violations("cupynn/autodiff/tape.py", source)


def module_name(path):
    return ".".join(Path(path).with_suffix("").parts).removesuffix(".__init__")


def sort_modules(sources):
    """`from package import module` depends on that module, and any other name on the package itself."""
    modules = {module_name(path): source for path, source in sources.items()}

    def home(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {module: {home(name) for name in imported(source)} & set(modules) for module, source in modules.items()}
    return list(TopologicalSorter(graph).static_order())


def test_no_module_is_in_a_cycle():
    sources = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in ROOT.glob("cupynn/**/*.py")}
    assert len(sort_modules(sources)) == len(sources)


def test_a_cycle_through_a_function_is_noticed():
    with pytest.raises(CycleError):
        sort_modules({"p/a.py": "from p.b import late", "p/b.py": "def late():\n    from p import a"})
