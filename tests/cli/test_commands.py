import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cupynn as cn
from cupynn.cli import main
from cupynn.runtime.discovery import gpu_problem

ROOT = Path(__file__).parents[2]


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_info():
    result = invoke("info")
    lines = dict(re.findall(r"^([\w ]+): +(.*)$", result.output, re.MULTILINE))
    assert result.exit_code == 0 and lines["cupynn"] == cn.__version__ and lines["NumPy"] == np.__version__
    assert lines["Device"].startswith("cpu" if gpu_problem() else "cuda:") and lines["Kernel cache"]


@pytest.mark.parametrize("pattern, cause", [("(", "not a regular expression"), ("fox", "the rows are image/train")])
def test_bench_refuses_a_pattern(pattern, cause):
    result = invoke("bench", pattern)
    assert result.exit_code == 2 and cause in result.output


def test_bench_times_a_row_or_says_that_it_needs_a_gpu():
    result = invoke("bench", "image_small")
    if gpu_problem():
        assert result.exit_code == 1 and "needs a GPU" in result.output
    else:
        assert result.exit_code == 0 and re.search(r"\| image_small/train +\| +\d\.\d+ \|", result.output)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cupynn", "fit", "sdf", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Usage: cupynn fit sdf [OPTIONS] [INPUT]" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"cupy", "matplotlib", "PIL", "scipy", "skimage", "torch", "trimesh"}


@pytest.mark.parametrize(
    "command, name, content, cause",
    [
        ("sdf", "gone.obj", None, "No such file"),
        ("sdf", "empty.stl", "", "the file is empty"),
        ("sdf", "bare.xyz", "1 2 3\n4 5 6\n", "expected at least 32 different points"),
        ("sdf", "nan.obj", "v 0 0 nan\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "1 of the 3 points have a NaN"),
        ("sdf", "line.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "the input has no surface"),
        ("image", "text.png", "hello", "cannot be read as an image"),
    ],
)
def test_bad_input_gets_one_line(command, name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_text(content)
    result = invoke("fit", command, tmp_path / name, "--out", tmp_path / "out")
    assert result.exit_code == 1 and result.output.count("\n") == 1
    assert result.output.startswith(f"Error: {tmp_path / name}: {cause}")
    assert not (tmp_path / "out").exists()


def test_fit_image(tmp_path):
    result = invoke("fit", "image", "--out", tmp_path, "--steps", 3, "--batch-size", 99, "--device", "cpu", "-q")
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.exit_code == 0 and (report["steps"], report["batch_size"]) == (3, 99)
    assert result.output.splitlines()[1:] == [f"PSNR: {report['psnr']:.2f} dB."]


def test_ctrl_c_saves_everything_and_the_fit_resumes(tmp_path):
    options = ["fit", "sdf", "--out", str(tmp_path), "--device", "cpu"]
    # A coarse mesh keeps this quick. The handler is the usual one, which a background job would lack.
    script = (
        "import dataclasses, signal; from cupynn.apps.sdf import fit; from cupynn.cli import main;"
        "fit.CPU_RECIPE = dataclasses.replace(fit.CPU_RECIPE, mesh_side=24);"
        "signal.signal(signal.SIGINT, signal.default_int_handler); main()"
    )
    command = [sys.executable, "-c", script, *options]
    with subprocess.Popen(
        [*command, "--steps", "100000", "--batch-size", "64"], cwd=ROOT, stderr=subprocess.PIPE
    ) as fit:
        try:
            shown = b""
            while b"loss" not in shown and (more := fit.stderr.read1()):
                shown += more
            fit.send_signal(signal.SIGINT)
            shown += fit.communicate(timeout=300)[1]
        finally:
            fit.kill()
    assert fit.returncode == 130 and b"add --resume" in shown and b"Traceback" not in shown, shown
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["interrupted"] and 0 < report["steps"] < 100_000
    assert cn.load(tmp_path / "field.safetensors").metadata["transform"] == report["transform"]
    assert {"surface.ply", "preview.png"} < {path.name for path in tmp_path.iterdir()}

    subprocess.run([*command, "--resume", "--steps", str(report["steps"] + 2), "-q"], cwd=ROOT, check=True)
    resumed = json.loads((tmp_path / "report.json").read_text())
    assert (resumed["first_step"], resumed["batch_size"], resumed["interrupted"]) == (report["steps"], 64, False)
