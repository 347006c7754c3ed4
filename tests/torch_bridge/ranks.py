"""One rank of `test_distributed.py`: BACKEND RANK RANKS FOLDER. It compares with training on whole batches."""

import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cupynn as cn
from cupynn.runtime.device import CPU
from cupynn.runtime.discovery import resolve
from cupynn.torch import Adam, GradientReducer
from tests.golden import relative_error
from tests.host.device import HostGpu
from tests.torch_bridge.support import HAS_GPU, Twin, assert_close, eikonal, points, slope, smooth_field
from tests.training.support import PlainLine, golden_field, line, line_batch, line_loss


def share(values):
    return np.split(values, dist.get_world_size())[dist.get_rank()]


def assert_same_everywhere(values):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, values.tobytes())
    assert len(set(everyones)) == 1


def check_a_loss_function(device):
    """Eager, recorded and replayed steps. The last rank alone gets a spoiled batch."""
    model, plain, rng = line(device), PlainLine(), np.random.default_rng(0)
    model["slope"][...] = model["slope"] + dist.get_rank()
    trainer = cn.Trainer(model, line_loss, cn.optimizers.SGD(0.1, l2_reg=0), reducer=GradientReducer())
    for step in range(6):
        x, y = line_batch(rng, 8)
        if step == 3:
            y[-1] = np.nan
            assert np.isnan(float(trainer.step(share(x), share(y))))
        else:
            assert float(trainer.step(share(x), share(y))) == pytest.approx(plain.step(x, y), rel=1e-4)
    plain.check(model)
    assert (trainer.steps, trainer.skipped_steps) == (6, 1)


def check_a_named_loss(device):
    optimizer, x = cn.optimizers.SGD(1.0), np.random.default_rng(0).random((200, 2), np.float32)
    whole, field, target = golden_field(CPU, seed=0), golden_field(device, seed=dist.get_rank()), x[:, [0, 1, 1]]
    start = whole.params.numpy()
    expected = cn.Trainer(whole, "L2", optimizer).fit(5, (x, target), progress=False)
    trainer = cn.Trainer(field, "L2", optimizer, reducer=GradientReducer())
    assert relative_error(trainer.fit(5, (share(x), share(target)), progress=False), expected) < 1e-4
    assert relative_error(field.params.numpy() - start, whole.params.numpy() - start) < 1e-2
    assert_same_everywhere(field.params.numpy())


def check_unequal_models(device):
    with pytest.raises(ValueError, match="must train the same model"):
        cn.Trainer(cn.ones(2 + dist.get_rank(), device=device), cn.sum, reducer=GradientReducer())


def check_a_busy_side_stream(device):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        values = cn.zeros(1000, device=device)
        for _ in range(2):  # The first round compiles, which would outlast the sleep.
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(10**8)
            values[...] = 0.0
            values[...] = values + dist.get_rank() + 1
            GradientReducer().average([values])
            assert (values.numpy() == (dist.get_world_size() + 1) / 2).all()


class Eikonal(torch.nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, x):
        return eikonal(self.field.value_and_grad(x)[1])


def check_a_module(device):
    field, x = smooth_field(device), points(64, device=device, dtype=torch.float64)
    twin = Twin(field)
    field.params.data += dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(Eikonal(field))
    for _ in range(2):
        model.zero_grad()
        model(x.chunk(dist.get_world_size())[dist.get_rank()]).backward()
    eikonal(slope(twin(x.requires_grad_())[:, 0], x)).backward()
    assert_close(field.params.grad, twin.params.grad)


class Calls(torch.nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, x):
        return sum(self.field(x * scale).sin().mean() for scale in (1, 0.9, 0.8)) + self.field.params.square().mean()


def check_several_calls_and_our_adam(device):
    """Each step sums two backward passes, and only the second is shared among the ranks."""
    x = points(16, device=device, dtype=torch.float64)
    for options in {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}:
        field = smooth_field(device)
        model, optimizer = torch.nn.parallel.DistributedDataParallel(Calls(field), **options), Adam(field.parameters())
        first, second = x.chunk(dist.get_world_size())[dist.get_rank()].chunk(2)
        for _ in range(3):
            twin = Twin(field)
            optimizer.zero_grad(set_to_none=False)
            with model.no_sync():
                model(first).backward()
            model(second).backward()
            assert_close(field.params.grad, torch.autograd.grad(2 * Calls(twin)(x), twin.params)[0])
            optimizer.step()
        assert_same_everywhere(field.params.detach().cpu().numpy())


def main(backend, rank, ranks, folder):
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=200))
    for device in [resolve("cuda")] if HAS_GPU else [CPU, HostGpu()]:
        check_a_loss_function(device)
    check_a_named_loss(device)
    if ranks > 1:
        check_unequal_models(device)
    if HAS_GPU:
        check_a_busy_side_stream(device)
    check_a_module(torch.device("cuda" if HAS_GPU else "cpu"))
    check_several_calls_and_our_adam(torch.device("cuda" if HAS_GPU else "cpu"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
