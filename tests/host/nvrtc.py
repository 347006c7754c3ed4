"""Compiles a kernel for any architecture, with no GPU or driver."""

import io
import re
from dataclasses import dataclass

import pytest

from cupynn.runtime.dry_run import typical_limits


@dataclass(frozen=True)
class Report:
    registers: int
    spilled_bytes: int
    stack_bytes: int
    serialises_products: bool


def limits_for(capability):
    """Those of such a card under the installed compiler. It skips the test if the compiler is older than the card."""
    pytest.importorskip("cupy")
    from cupynn.runtime import compiler

    try:
        compiler.check_target("this card", capability)
    except RuntimeError as error:
        if "newer than" not in str(error):
            raise
        pytest.skip(str(error))
    return typical_limits(capability, compiler.has_warpgroups(capability))


_reports = {}  # Many models share their small kernels.


def compile_for(kernel, capability):
    key = kernel.source(), kernel.warpgroups, capability
    if key not in _reports:
        _reports[key] = _compile(kernel, capability)
    return _reports[key]


def _compile(kernel, capability):
    from cupynn.runtime import compiler

    log = io.StringIO()
    uncached = ["--no-cache"] * (compiler.nvrtc_version() >= (12, 9))  # A cached binary comes without its report.
    with compiler.without_gpu():
        compiler.compile_only(kernel, capability, "--ptxas-options=-v", *uncached, log=log)
    usage = (
        rf"properties for {kernel.entry}\b.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    )
    stack, spilled, registers = map(int, re.search(usage, log.getvalue(), re.DOTALL).groups())
    return Report(registers, spilled, stack, "instructions are serialized" in log.getvalue())


def ptx_for_warpgroups(kernel):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(kernel.source(), "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, ["--std=c++17", "-DCAPABILITY=90", "-default-device", "-arch=compute_90a"])
        return nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)
