"""`cupynn check` covers every kernel, passes on sound ones, and fails on a wrong one."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from cupynn.cli import main
from cupynn.runtime.discovery import gpu_problem
from cupynn.runtime.dry_run import typical_limits
from cupynn.runtime.kernel import SOURCE_ROOT
from cupynn.selfcheck import cases
from cupynn.selfcheck.outcomes import kernels_of, outcomes, path_of

SMALL = cases.CASES[-1]


def invoke(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_the_cases_launch_every_kernel_and_take_every_path(capability):
    needs = [kernels_of(case, typical_limits(capability, capability == 90)) for case in cases.CASES]
    own = [path for path in SOURCE_ROOT.rglob("*.cu") if path.parent.name != "packed"]  # Those need PyTorch.
    sources = "".join(path.read_text() for path in own)
    entries = set(re.findall(r"KERNEL\((\w+)", sources)) - ({"narrow_network"} if capability < 80 else set())
    assert {kernel.entry for kernels in needs for kernel in kernels} == entries
    paths = {"resident", "streamed", "layered"}
    assert set(map(path_of, needs)) >= paths | {f"{path}, wgmma" for path in paths if capability == 90}


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_a_case_agrees_with_numpy(gpu, case):
    (outcome,) = outcomes([case], gpu.limits, id, gpu)
    assert outcome.passed, outcome.detail


@pytest.mark.parametrize("wrong", [0.0, np.nan])
def test_a_wrong_block_and_an_error_fail_the_command(gpu, monkeypatch, wrong):
    def spoiled(device):
        results = cases.CASES[7].compute(device)
        results["dparams[0] layer2.bias"][:] *= wrong if device is gpu else 1
        return results

    def raising(device):
        if device is gpu:
            raise RuntimeError("an illegal\ninstruction")

    table = [SMALL, replace(cases.CASES[7], compute=spoiled), replace(SMALL, compute=raising)]
    monkeypatch.setattr(sys.modules["cupynn.cli.check"], "_compared", lambda name: outcomes(table, gpu.limits, id, gpu))
    result = invoke()
    verdicts = re.findall(r"\| (ok|FAILED) +\| (.*) \|$", result.output, re.MULTILINE)
    assert result.exit_code == 1 and [verdict for verdict, _ in verdicts] == ["ok", "FAILED", "FAILED"]
    assert verdicts[1][1].endswith("layer2.bias") and verdicts[2][1] == "RuntimeError: an illegal instruction"
    assert "1 of 3 cases agree" in result.output and "NVRTC:" in result.output


def test_only_compiling(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(cases, "CASES", [SMALL])
    result = invoke("--arch", "86")
    assert result.exit_code == 0 and "1 of 1 cases compiled for sm_86" in result.output
    monkeypatch.setattr("cupynn.runtime.kernel.Kernel.source", lambda kernel: "not CUDA")
    result = invoke("--arch", "86")
    assert result.exit_code == 1 and "FAILED | CompileException" in result.output


def test_the_command_on_this_machine(monkeypatch):
    monkeypatch.setattr(cases, "CASES", [SMALL])
    result = invoke()
    assert result.exit_code == bool(gpu_problem()) and (gpu_problem() or "1 of 1 cases agree") in result.output


@pytest.mark.parametrize("arguments", [["--arch", "70"], ["--device", "cpu"], ["--arch", "86", "--device", "cuda"]])
def test_wrong_options(arguments):
    assert invoke(*arguments).exit_code == 2
