import subprocess
import sys
import threading

import pytest

from cupynn.runtime import loader
from cupynn.runtime.kernel import Kernel
from cupynn.runtime.loader import Loader
from tests.host.nvrtc import compile_for, limits_for
from tests.runtime.test_runtime import adder

KERNELS = [Kernel("none.cu", f"entry{number}") for number in range(2)]


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(Loader, "waited", 0.0)
    monkeypatch.setattr(Loader, "has_told", False)
    monkeypatch.setattr("os.cpu_count", lambda: 2)


def test_kernels_compile_side_by_side_and_once():
    both, loaded = threading.Barrier(2, timeout=60), []

    def load(kernel):
        both.wait()
        loaded.append(kernel)
        return kernel.entry

    ours = Loader(load, lambda: False)
    ours.start(KERNELS * 2)
    assert [ours.result(kernel) for kernel in KERNELS * 2] == ["entry0", "entry1"] * 2 and len(loaded) == 2


def test_a_failure_is_raised_and_not_remembered():
    divisors = [1, 0]
    ours = Loader(lambda kernel: 6 // divisors.pop(), lambda: False)
    with pytest.raises(ZeroDivisionError):
        ours.result(KERNELS[0])
    assert ours.result(KERNELS[0]) == 6


def test_it_works_once_python_starts_no_more_threads():
    ours = Loader(lambda kernel: kernel.entry, lambda: False)
    ours._pool.shutdown()
    assert ours.result(KERNELS[0]) == "entry0"


@pytest.mark.parametrize(("is_compiling", "quiet_seconds", "notices"), [(True, 0, 1), (False, 0, 0), (True, 600, 0)])
def test_the_notice_comes_once_and_only_for_long_compiling(monkeypatch, capsys, is_compiling, quiet_seconds, notices):
    monkeypatch.setattr(loader, "QUIET_SECONDS", quiet_seconds)
    is_awaited = threading.Semaphore(0)
    ours = Loader(lambda kernel: is_awaited.acquire(timeout=60), lambda: is_awaited.release() or is_compiling)
    for kernel in KERNELS:
        assert ours.result(kernel)
    out, err = capsys.readouterr()
    assert not out and err.count("cupynn is compiling") == err.count("\n") == notices


def test_a_real_compile_is_seen_but_not_cupys_look_at_the_version(tmp_path, monkeypatch):
    limits_for(80)
    import cupy

    from cupynn.runtime import compiler

    seen, nvrtc = [], cupy.cuda.compiler.nvrtc

    class Watched:
        def __getattr__(self, name):
            return self.compile_and_watch if name == "compileProgram" else getattr(nvrtc, name)

        def compile_and_watch(self, program, options):
            frame = sys._getframe(1)
            with monkeypatch.context() as patch:  # NVRTC's own function has no Python frame.
                patch.setattr(sys, "_current_frames", lambda: {0: frame})
                seen.append(compiler.is_compiling())
            nvrtc.compileProgram(program, options)

    monkeypatch.setattr(cupy.cuda.compiler, "nvrtc", Watched())
    monkeypatch.setattr(cupy.cuda.compiler, "_empty_file_preprocess_cache", {})
    compile_for(adder(tmp_path, 5), 80)
    assert seen == [False, True] and not compiler.is_compiling()


ASKING_AMID_GARBAGE = """
import gc, threading
from cupynn.runtime import compiler
gc.freeze()
for threshold in range(1, 30):
    gc.collect()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(threshold)
    assert not compiler.is_compiling() and gc.isenabled()
    gc.set_threshold(700)
"""


def test_asking_whether_it_compiles_survives_a_collection():
    """In a process of its own, since the deadlock would hold the interpreter's lock."""
    pytest.importorskip("cupy")
    subprocess.run([sys.executable, "-c", ASKING_AMID_GARBAGE], check=True, timeout=60)
