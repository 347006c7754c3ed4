"""Every kernel compiles under CuPy's own options. `.ci/run` runs this file under each of several compilers."""

import os
import subprocess
import sys

import pytest

from cupynn.selfcheck.cases import CASES
from cupynn.selfcheck.outcomes import kernels_of
from tests.host.nvrtc import compile_for, limits_for

compiler = pytest.importorskip("cupynn.runtime.compiler")


def test_the_compiler_is_the_one_that_was_asked_for():
    version = compiler.dotted(compiler.nvrtc_version())
    assert version == os.environ.get("EXPECTED_NVRTC", version)


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case.name for case in CASES])
def test_a_case_compiles(index):
    """The cases rotate through the architectures, and each compiler starts at another."""
    major, minor = compiler.nvrtc_version()
    capabilities = [75, 80, 86, 89, 90, 120][: 5 + ((major, minor) >= (12, 8))]
    capability = capabilities[(index + minor) % len(capabilities)]
    kernels = kernels_of(CASES[index], limits_for(capability))
    for kernel in {(kernel.file, kernel.generated): kernel for kernel in kernels}.values():
        assert compile_for(kernel, capability).registers and kernel.source().isascii()


def test_compiling_leaves_the_encoding_of_text_files_alone():
    script = """
import locale
from cupynn.runtime.transfers import _WRITE_WORDS
from tests.host.nvrtc import compile_for
compile_for(_WRITE_WORDS, 80)
print(locale.nl_langinfo(locale.CODESET))
"""
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "UTF-8\n"
