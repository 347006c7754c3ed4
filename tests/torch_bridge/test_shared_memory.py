"""Memory that PyTorch and cupynn share stays valid until the work on it is done, whichever stream that is on."""

import weakref

import pytest
import torch

import cupynn as cn

pytestmark = pytest.mark.gpu

SIZE = 2**20
SLEEP_CYCLES = 10**8


@pytest.fixture
def side(cuda):
    """A stream whose allocator has memory to hand out, since asking the driver would wait for the device."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensors = [torch.full((SIZE,), 0.0, device=cuda).mul_(2) for _ in range(4)]
        arrays = [cn.ones(SIZE) * 2 for _ in range(4)]
    del tensors, arrays
    torch.cuda.synchronize()
    return stream


def keep_our_stream_busy():
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.cuda._sleep(SLEEP_CYCLES)


@pytest.mark.parametrize("afterwards", ["reused", "overwritten", "reused on its own stream"])
def test_a_tensor_that_our_kernel_has_yet_to_read(cuda, side, afterwards):
    with torch.cuda.stream(side):
        tensor = torch.full((SIZE,), 1.0, device=cuda)
    side.synchronize()
    with torch.cuda.stream(None if "own" in afterwards else side):
        keep_our_stream_busy()
        doubled = cn.multiply(tensor, 2)
    with torch.cuda.stream(side):
        if afterwards == "overwritten":
            tensor.fill_(5.0)
        del tensor
        torch.full((SIZE,), 5.0, device=cuda)
    assert set(doubled.numpy()) == {2.0}


@pytest.mark.parametrize("is_reused", [False, True])
def test_batches_of_a_trainer(cuda, side, is_reused):
    trainer = cn.Trainer(cn.ones(()), lambda model, batch: model * cn.mean(batch), cn.optimizers.SGD(0.0))
    with torch.cuda.stream(side):
        batch, losses = torch.zeros(SIZE, device=cuda), []
        for step in range(10):
            keep_our_stream_busy()
            losses.append(trainer.step(batch.fill_(step) if is_reused else torch.full_like(batch, step)))
    assert list(map(float, losses)) == list(range(10))


@pytest.mark.parametrize("convert", [torch.from_dlpack, lambda array: torch.as_tensor(array, device="cuda")])
def test_an_array_that_pytorch_has_yet_to_read(cuda, side, convert):
    with torch.cuda.stream(side):
        keep_our_stream_busy()
        tensor = convert(cn.ones(SIZE) * 1)
        torch.cuda._sleep(SLEEP_CYCLES)
        doubled = tensor.mul(2)
        del tensor
        others = [cn.ones(SIZE) * 5 for _ in range(4)]
    torch.cuda.synchronize()
    assert set(doubled.tolist()) == {2.0} and float(others[0][0]) == 5


def test_a_tensor_is_freed_once_the_work_is_done(cuda):
    before = torch.cuda.memory_allocated()
    keep_our_stream_busy()
    total = cn.sum(torch.ones(SIZE, device=cuda))
    assert float(total) == SIZE and torch.cuda.memory_allocated() == before


def test_dropping_a_borrowed_array_does_not_spoil_a_capture(cuda):
    tensor, graph = torch.ones(SIZE, device=cuda), torch.cuda.CUDAGraph()
    array = cn.from_dlpack(tensor)
    assert float(cn.sum(array)) == SIZE
    reference = weakref.ref(array)
    with torch.cuda.graph(graph):
        del array
        doubled = tensor * 2
    graph.replay()
    assert reference() is None and set(doubled.tolist()) == {2.0}
