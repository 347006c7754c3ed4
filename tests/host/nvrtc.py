"""Compiles a kernel for any architecture, with no GPU or driver."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    registers: int
    spilled_bytes: int
    stack_bytes: int


def compile_for(kernel, capability):
    from cupy_backends.cuda.libs import nvrtc

    from cupynn.runtime.cuda import compile_options

    program = nvrtc.createProgram(kernel.source(), "kernel.cu", (), ())
    options = [*compile_options(kernel, capability), f"-arch=sm_{capability}", "-ftz=true", "--ptxas-options=-v"]
    options += ["--no-cache"] * (nvrtc.getVersion() >= (12, 9))  # A cached binary comes without its report.
    try:
        nvrtc.compileProgram(program, options)
        log = nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
    usage = (
        rf"properties for {kernel.entry}\b.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    )
    stack, spilled, registers = map(int, re.search(usage, log, re.DOTALL).groups())
    return Report(registers, spilled, stack)
