import subprocess
import sys
import threading

import numpy as np
import pytest

from cupynn.common.files import replacing
from cupynn.runtime import discovery, dlpack
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import CPU, CaptureError, Launch
from cupynn.runtime.kernel import Kernel, literal

SOURCE = """#include "common.cuh"
#include "{header}"
struct Arguments {{ float* values; double amount; }};
KERNEL(add, Arguments, 1) {{ args.values[threadIdx.x] += STEP * args.amount; }}
"""


def adder(folder, step):
    (folder / "step.cuh").write_text(f"constexpr int STEP = {step};")
    (folder / "add.cu").write_text(SOURCE.format(header=folder / "step.cuh"))
    return Kernel(str(folder / "add.cu"), "add", threads=32)


def test_editing_a_header_gives_a_new_binary(gpu, tmp_path):
    values = gpu.zeros((32,), np.float32)
    for step in (1, 10):
        gpu.launch(adder(tmp_path, step), 1, values=gpu.address(values), amount=0.5)
    gpu.launch(adder(tmp_path, 10), 0, values=gpu.address(values), amount=0.5)
    assert gpu.download(values).tolist() == [5.5] * 32


def test_a_graph_runs_only_when_replayed(gpu, tmp_path):
    kernel, total = adder(tmp_path, 1), gpu.zeros((32,), np.float32)

    def work():
        fresh, frozen = gpu.zeros((32,), np.float32), gpu.upload(np.full(32, 7, np.float32))
        for memory in (total, fresh):
            gpu.launch(kernel, 1, values=gpu.address(memory), amount=1.0)
        return fresh, frozen

    graph = gpu.capture(work)
    assert not gpu.download(total).any()
    graph.replay()
    graph.replay()
    assert [gpu.download(memory)[0] for memory in (total, *graph.result)] == [2, 1, 7]


def test_reading_during_a_capture_is_refused_and_does_no_harm(gpu):
    values = gpu.upload(np.arange(3.0))
    with pytest.raises(CaptureError, match="capture=False"):
        gpu.capture(lambda: gpu.download(values))
    assert gpu.download(values).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"amount": 1.0, "values": 0}, "amount is out of order"),
        ({"values": 0, "amount": 1}, "amount is out of order, or of the wrong type"),
        ({"values": 0}, "an argument is missing"),
        ({"values": 0, "amuont": 1.0}, "amuont"),
    ],
)
def test_arguments_that_do_not_match_the_struct_cannot_launch(gpu, tmp_path, arguments, complaint):
    with pytest.raises(Exception, match=complaint):  # g++ and NVRTC each have their own kind.
        gpu.launch(adder(tmp_path, 1), 1, **arguments)


def test_threads_launch_side_by_side(gpu, tmp_path):
    kernel, results = adder(tmp_path, 1), []

    def count():
        values = gpu.zeros((32,), np.float32)
        for _ in range(50):
            gpu.launch(kernel, 1, values=gpu.address(values), amount=1.0)
        results.append(gpu.download(values)[0])

    threads = [threading.Thread(target=count) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == [50] * 4


@pytest.mark.gpu
def test_a_dropped_graph_gives_its_memory_back(gpu):
    gpu.release_unused()
    before = gpu.reserved_bytes()
    graph = gpu.capture(lambda: [gpu.zeros((size,), np.uint8).shape for size in (2**28, 2**20)])
    gpu.release_unused()
    assert gpu.reserved_bytes() >= before + 2**28
    del graph
    gpu.release_unused()
    assert gpu.reserved_bytes() <= before


@pytest.mark.gpu
def test_pinned_memory_is_read_before_an_upload_returns(gpu):
    import cupyx

    pinned = cupyx.zeros_pinned(2**24, np.float32)
    for _ in range(20):  # Work that the copy has to wait for.
        gpu.zeros((2**28,), np.uint8)
    memory = gpu.upload(pinned)
    pinned[-1] = 1
    assert not gpu.download(memory).any()


@pytest.mark.gpu
def test_launches_follow_the_current_stream(gpu, tmp_path):
    import cupy

    kernel, values = adder(tmp_path, 1), gpu.zeros((32,), np.float32)
    gpu.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()  # Only launches on this very stream are recorded and not run.
    with stream:
        gpu.launch(kernel, 1, values=gpu.address(values), amount=1.0)
    gpu.launch_all([Launch.of(kernel, 1, Struct(values=gpu.address(values), amount=2.0))], stream.ptr)
    graph = stream.end_capture()
    assert not gpu.download(values).any()
    graph.launch()
    assert gpu.download(values)[0] == 3


@pytest.mark.gpu
def test_processes_share_a_cache_and_survive_its_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    script = "import cupynn as cn; assert float(cn.sum(cn.asarray([1.0, 2.0], device='cuda') * 2)) == 6"
    for _ in range(2):
        processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(8)]
        assert [process.wait() for process in processes] == [0] * 8
        binaries = list(tmp_path.glob("*.cubin"))
        assert binaries
        for binary in binaries:
            binary.write_bytes(binary.read_bytes()[:500])


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "1", None])
def test_only_finite_numbers_become_source(value):
    with pytest.raises(ValueError, match="finite number"):
        literal(value)


def test_a_tensor_is_borrowed_with_its_strides_and_sign():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3).T
    memory, device, *_ = dlpack.borrow(tensor)
    tensor[0, 1] = 9
    assert device is CPU and memory.tolist() == tensor.tolist()
    assert dlpack.borrow(torch.tensor([2j]).conj().imag)[0].tolist() == [-2]


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="'gpu'"):
        discovery.resolve("gpu")


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_the_next_save_removes_what_a_killed_one_left_but_not_one_under_way(tmp_path):
    script = """
import sys
from cupynn.common.files import replacing
with replacing(sys.argv[1]) as partial:
    partial.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""
    command, pipes = [sys.executable, "-c", script], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    killed, slow = (subprocess.Popen([*command, tmp_path / name], **pipes) for name in ("killed", "slow"))
    with killed, slow:
        assert killed.stdout.readline() and slow.stdout.readline()
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.iterdir())) == 2
        with replacing(tmp_path / "next") as partial:
            partial.write_text("whole")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"slow": "half", "next": "whole"}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_rights_and_a_new_one_gets_the_usual(tmp_path, mode):
    from cupynn import MLP, Field, Trainer

    field, usual = Field(1, 1, None, MLP(16, 1), device="cpu"), tmp_path / "usual"
    usual.touch()
    for save in field.save, Trainer(field, "L2").save, Trainer(field, "L2").save_snapshot:
        path = tmp_path / "file"
        save(path)
        assert path.stat().st_mode == usual.stat().st_mode
        path.chmod(mode)
        save(path)
        assert path.stat().st_mode & 0o777 == mode
        path.unlink()


def test_importing_needs_nothing_heavy():
    script = "import sys, cupynn; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not set(loaded) & {"torch", "cupy", "scipy", "matplotlib", "trimesh", "safetensors", "tqdm", "skimage"}
