"""A script written for tiny-cuda-nn, for `cupynn run`: two ranks load a saved model and take half a batch each."""

import os
import sys
from datetime import timedelta
from pathlib import Path


def main(rank, folder):
    import tinycudann as tcnn
    import torch
    import torch.distributed as dist

    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    field, x = torch.load(folder / "inputs.pt", map_location=device, weights_only=False)
    harmonics = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 2})

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.field, self.harmonics = field, harmonics

        def forward(self, x):
            return self.field(x).float() + self.harmonics(x)[:, :1]

    model = torch.nn.parallel.DistributedDataParallel(Model(), find_unused_parameters=False)
    for _ in range(2):  # A parameter that got no gradient is reported at the second step.
        model.zero_grad()
        model(x.chunk(2)[rank]).mean().backward()
    torch.save((field(x).detach(), field.params.grad), folder / f"rank{rank}.pt")
    dist.barrier()
    os._exit(0)  # PyTorch can deadlock when it destroys a gloo group whose worker still needs the GIL.


if __name__ == "__main__":
    import multiprocessing

    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=main, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
