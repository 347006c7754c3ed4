"""Several processes that train one model. With a GPU, the ranks share it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import cupynn as cn
from cupynn.torch import GradientReducer
from tests.training.support import line_batch, line_trainer

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
    **LOOPBACK,
}


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_ranks_train_as_one_process_does_on_the_whole_batch(backend, ranks, tmp_path):
    command = [sys.executable, "-m", "tests.torch_bridge.ranks", backend]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), tmp_path], env=ENVIRONMENT) for rank in range(ranks)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_the_example_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    command = [
        sys.executable,
        *torchrun,
        ROOT / "examples" / "data_parallel.py",
        "--steps",
        "20",
        "--batch-size",
        "256",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.search(r"2 ranks took the loss from (\S+) to (\S+)", result.stdout).groups())
    field = cn.load(tmp_path / "sphere.safetensors", "cpu")
    assert last < first / 2 and float(field([0.5, 0.5, 0.5])[0]) < float(field([0.9, 0.9, 0.9])[0])


def test_the_collective_gets_the_trainers_own_buffer(device, monkeypatch):
    addresses = []
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        reducer = GradientReducer()
        monkeypatch.setattr(reducer, "broadcast", lambda arrays: None)
        monkeypatch.setattr(dist, "all_reduce", lambda tensor, *options: addresses.append(tensor.data_ptr()))
        trainer = line_trainer(device, reducer=reducer)
        trainer.step(*line_batch(np.random.default_rng(0)))
    finally:
        dist.destroy_process_group()
    assert trainer._parts._address(trainer._nest.buffers[0]) in addresses


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        GradientReducer()
    for reducer in GradientReducer, True:
        with pytest.raises(TypeError, match=r"GradientReducer\(\)"):
            line_trainer("cpu", reducer=reducer)
