import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import cupynn as cn
from cupynn.apps import lattice
from cupynn.autodiff.lazy.fusion import deferred


@pytest.mark.parametrize(
    "shape, dtype, centred",
    [((5, 6, 7, 1), np.float32, False), ((9, 4, 3), np.uint8, True), ((1, 5, 1), np.uint16, True)],
)
def test_interpolation_matches_scipy(shape, dtype, centred, device):
    rng = np.random.default_rng(0)
    values, sizes = rng.uniform(0, 256 ** min(np.dtype(dtype).itemsize, 2), shape).astype(dtype), np.array(shape[:-1])
    points = rng.random((101, len(sizes)), np.float32)
    points[0], points[1] = 0, 1
    table, columns = lattice.Lattice(values, device, centred=centred), cn.asarray(points, device=device)
    with deferred():
        result = table.at([columns[:, axis, None] for axis in range(len(sizes))]).numpy()
    where = (points * sizes - 0.5 if centred else points * (sizes - 1)).T
    channels = [
        map_coordinates(channel, where, float, order=1, mode="nearest") for channel in np.moveaxis(values, -1, 0)
    ]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, np.column_stack(channels), atol=2e-6 * values.max())


def test_evaluation_covers_every_slice_in_chunks(monkeypatch):
    monkeypatch.setattr(lattice, "_CPU_ROWS", 7)
    rng = np.random.default_rng(0)
    slices, within, result = rng.random((5, 2)), rng.random((3, 2)), np.zeros((5, 3, 2))
    for part, values in lattice.evaluate(cn.Field(2, None, cn.Identity(), None, device="cpu"), slices, within):
        result[part] += values
    np.testing.assert_allclose(result, slices[:, None] + within, rtol=1e-6)
