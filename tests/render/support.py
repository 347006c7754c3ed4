"""A small scene whose rays hit, miss, start inside and run along the axes."""

import numpy as np

import cupynn as cn
from cupynn import render

BOUNDS = np.array([[-1.0, -0.5, 0.0], [1.0, 1.0, 1.2]])


def random_grid(device, levels=1, resolution=(5, 7, 4), share=0.5):
    grid = render.OccupancyGrid(BOUNDS, resolution, levels, device=device)
    cells = np.random.default_rng(0).random(grid.occupied.shape) < share
    grid.occupied[...] = render.library.library_of(grid.occupied).convert(cells)
    return grid, cells


def random_rays(count):
    rng = np.random.default_rng(1)
    origins = rng.normal(0, 1.5, (count, 3))
    directions = (rng.uniform(*BOUNDS, (count, 3)) - origins) * rng.uniform(0.1, 9, (count, 1))
    directions[::7] *= -1
    origins[1], directions[1] = (0.1, 0.2, -3), (0, 0, 2)
    origins[2], directions[2] = (99, 0.2, -3), (0, 0, 2)
    return render.Rays(origins.astype(np.float32), directions.astype(np.float32))


def on_host(samples):
    return render.Samples(
        *[each if isinstance(each, render.Rays | None) else cn.asarray(each).numpy() for each in samples]
    )


def by_ray(samples, values):
    return [
        values[start : start + count]
        for start, count in zip(samples.starts.tolist(), samples.counts.tolist(), strict=True)
    ]
