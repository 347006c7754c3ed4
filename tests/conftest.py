import gc

import pytest

from cupynn.autodiff.lazy import fusion
from cupynn.runtime import derived_plans
from cupynn.runtime.device import CPU
from cupynn.runtime.discovery import gpu_problem, resolve
from cupynn.runtime.loader import Loader
from tests.host.device import HostGpu


def pytest_addoption(parser):
    parser.addoption(
        "--no-pool", action="store_true", help="allocate each array apart, so that a sanitizer sees its ends"
    )


def pytest_sessionstart(session):
    Loader.has_told = True  # Otherwise the notice of compiling would be in the output of whichever test is running.
    if session.config.getoption("--no-pool"):
        import cupy

        cupy.cuda.set_allocator(None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Lets `-k kernels` find the tests of our own arrays that run only on the kernels."""
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.extra_keyword_matches.add("kernels")


def pytest_collection_finish():
    """Otherwise every full collection of garbage would walk all the tests and all the libraries."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        pytest.skip(gpu_problem())


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    """A GPU's warning about stray points comes at the next read, which could be another test's."""
    fusion._unread.clear()


@pytest.fixture(autouse=True)
def no_earlier_formulas():
    """Tests share models, and some of them patch the code that a formula stands for."""
    for formulas in derived_plans._needs, derived_plans._launches:
        formulas._known.clear()


@pytest.fixture
def gpu():
    """Where the kernels run: the real GPU if there is one, else the host build of the same source."""
    return HostGpu() if gpu_problem() else resolve("cuda")


@pytest.fixture(params=["numpy", "kernels"])
def device(request):
    """Each back end in turn."""
    return CPU if request.param == "numpy" else request.getfixturevalue("gpu")
