"""Fits a scene with the defaults of `cupynn fit nerf` or `fit neus`, once for each budget of training time.

Each row gives the PSNR of the held-out views, the time of a step and of a whole picture, and the memory that the
training held. The last fit is then profiled, which needs PyTorch.
"""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from pathlib import Path

from benchmarks import measure
from cupynn.apps.bench.rows import Step
from cupynn.apps.bench.timing import milliseconds_per_step
from cupynn.apps.nerf.fit import NERF
from cupynn.apps.neus.fit import NEUS
from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.framing import frame_scene
from cupynn.apps.scene.read import read_scene
from cupynn.apps.stopwatch import Stopwatch
from cupynn.apps.volume.drawing import Painter
from cupynn.apps.volume.job import photos_in
from cupynn.apps.volume.scores import score
from cupynn.apps.volume.training import Training
from cupynn.runtime.discovery import resolve

MOST_VIEWS = 25  # Of Blender's 200, every eighth.
PROFILED_STEPS = 192  # Several updates of the grid, and several recordings of the step.


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.nerf", description=__doc__)
    parser.add_argument("scene", type=Path, help="as for `cupynn fit nerf`")
    parser.add_argument("seconds", type=float, nargs="+", help="the budgets")
    parser.add_argument("--kernels", action="store_true", help="list the time of each launch")
    parser.add_argument("--neus", action="store_true", help="fit a surface")
    options = parser.parse_args()
    scene, gpu, method = read_scene(options.scene), resolve("cuda"), NEUS if options.neus else NERF
    framing, views = frame_scene(scene), scene.test[:: max(1, len(scene.test) // MOST_VIEWS)]
    if not views:
        parser.error("the scene has no held-out views")
    print("seconds    PSNR   steps  ms a step  ms a picture    MiB")
    for seconds in options.seconds:
        training = None
        measure.release_memory()
        training = method.training(framing, method.gpu_recipe, photos_in(scene, 1, gpu))
        spent, mib, steps = train(training, seconds), measure.reserved_bytes() / 2**20, training.trainer.steps
        psnr, draw = score(training.layers, views, 1).mean, drawing(training, views)
        picture_ms = milliseconds_per_step(measure.on_gpu(draw), 3) / len(views)
        print(
            f"{spent:7.2f} {psnr:7.2f} {steps:7,} {1e3 * spent / steps:10.3f} {picture_ms:13.2f} {mib:6.0f}", flush=True
        )
    if training and find_spec("torch"):
        print(f"The GPU is busy for {busy_share(training):.0%} of a step.")
        if options.kernels:
            list_launches("step", lambda: training.trainer.step(1.0))
            list_launches("picture", drawing(training, views[:1]))


def train(training: Training, seconds: float) -> float:
    stopwatch = Stopwatch(training.n_rays.device, 0.0)
    while stopwatch.seconds < seconds:
        training.trainer.step(*training.schedule(stopwatch.seconds / seconds))
        stopwatch.note_step()
    stopwatch.settle()
    return stopwatch.seconds


def drawing(training: Training, views: list[Frame]) -> Step:
    painter = Painter(training.layers, views)

    def draw() -> None:
        for index in range(len(views)):
            painter.draw(index)

    draw()
    return draw


def busy_share(training: Training) -> float:
    """The kernels' time under the profiler, over the time that as many steps take without it."""
    from torch.profiler import DeviceType, ProfilerActivity, profile

    work = measure.on_gpu(lambda: training.trainer.step(*training.schedule(1.0)))
    wall_ms = milliseconds_per_step(work, PROFILED_STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        milliseconds_per_step(work, PROFILED_STEPS)
    busy_us = sum(event.device_time for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return busy_us / 1e3 / PROFILED_STEPS / wall_ms


def list_launches(name: str, step: Step) -> None:
    launches = measure.launch_times(step)
    print(f"The launches of a {name} take {sum(map(sum, launches.values())):.0f} microseconds:")
    for kernel, times in launches.items():
        print(f"    {kernel[:24]:24} {sum(times):6.0f} = {' + '.join(f'{each:.0f}' for each in times)}")


if __name__ == "__main__":
    main()
