"""Fits a sphere's signed distance field on several GPUs. Each rank draws its own points; they share the gradient.

    torchrun --standalone --nproc-per-node gpu examples/data_parallel.py

With fewer GPUs than ranks, or with none (--nproc-per-node 2), the ranks talk over gloo instead of NCCL.
"""

import argparse
import os

import torch
import torch.distributed as dist

import cupynn as cn
from cupynn.torch import GradientReducer


def join_the_other_ranks():
    """Returns this rank's device."""
    n_gpus = torch.cuda.device_count()
    if not n_gpus:
        dist.init_process_group("gloo")
        return "cpu"
    index = int(os.environ["LOCAL_RANK"]) % n_gpus
    torch.cuda.set_device(index)
    dist.init_process_group("nccl" if n_gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return f"cuda:{index}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=4096, help="points in a step, on each rank")
    parser.add_argument("--out", default="sphere.safetensors")
    options = parser.parse_args()

    device = join_the_other_ranks()
    cn.random.seed(dist.get_rank())  # Or every rank would draw the same points.
    encoding = cn.HashGrid(n_levels=4, base_resolution=4)
    field = cn.Field(3, 1, encoding, cn.MLP(32, 1, "Softplus", bias=True), device=device)

    def loss(field):
        points = cn.random.uniform(size=(options.batch_size, 3), device=device)
        sphere = cn.linalg.norm(points - 0.5, axis=-1) - 0.3
        distance, normal = field.value_and_grad(points)
        return cn.mean((distance[:, 0] - sphere) ** 2 + 0.001 * (cn.linalg.norm(normal, axis=-1) - 1) ** 2)

    trainer = cn.Trainer(field, loss, cn.Adam(1e-2), reducer=GradientReducer())
    history = trainer.fit(options.steps, progress=dist.get_rank() == 0)
    if dist.get_rank() == 0:
        field.save(options.out)
        print(f"{dist.get_world_size()} ranks took the loss from {history[0]:.3g} to {history[-1]:.3g}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
