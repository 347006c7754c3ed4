import numpy as np
import pytest
import torch

from cupynn import render
from cupynn.render.library import on_host
from tests.render.support import BOUNDS

DEVICES = ["cpu", torch.device("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_each_cell_is_probed_inside_itself(device):
    grid, seen = render.OccupancyGrid(BOUNDS, (3, 5, 4), 2, device=device), []
    grid.update(lambda x: seen.append(on_host(x)) or x[:, 0] * 0, 1)
    for level, points in enumerate(seen):
        places = ((points - BOUNDS.mean(0)) / np.ptp(BOUNDS, axis=0) / 2**level + 0.5) * (3, 5, 4)
        assert np.array_equal(np.floor(places), np.indices((3, 5, 4)).reshape(3, -1).T) and (places % 1).std() > 0.2
    assert len(seen) == 2 and not grid.occupied.any()


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_a_cell_is_forgotten_as_its_value_decays(device):
    grid, counts = render.OccupancyGrid((-1, 1), 4, device=device), []
    grid.update(lambda x: x[:, 0] * 0 + 1e-3, 1)
    assert grid.occupied.all()  # A new model is below the threshold everywhere.
    for peak in 5, 0, 0, 0:
        grid.update(lambda x, peak=peak: 100.0 * (x[:, 1] > 0.5) + peak * (x[:, 1] < -0.5), 1, decay=0.5)
        counts.append(int(grid.occupied.sum()))
    assert counts == [32, 32, 32, 16]


def test_values_that_are_not_finite_spoil_no_other_cell():
    grid = render.OccupancyGrid((0, 4), (4, 1, 1), device="cpu")
    grid.update(lambda x: np.array([np.nan, np.inf, 0, 5]), 1)
    assert grid.occupied.reshape(-1).tolist()[1:] == [True, False, True]


@pytest.mark.parametrize("device", DEVICES, ids=repr)
def test_cells_that_no_camera_sees_stay_empty(device):
    cameras = render.Cameras(np.eye(4)[None], (20, 10), 20.0, (5, 5), (-0.1, 0, 0, 0, 0, 0), device=device)
    grid = render.OccupancyGrid((-1, 1), 16, 2, cameras=cameras)
    grid.update(lambda x: x[:, 0] * 0 + 9, 1)
    full = render.OccupancyGrid((-1, 1), 16, 2, device=device)
    counts = [on_host(render.march(cameras.rays(0), each, 0.05, 20_000, jitter=False).counts) for each in (grid, full)]
    assert np.array_equal(*counts) and counts[0].all() and on_host(grid.occupied).mean() < 0.2
