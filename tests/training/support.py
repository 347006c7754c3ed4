import numpy as np

import cupynn as cn
from tests import golden


def put(device, memory, values):
    """Overwrites contiguous memory on any device."""
    values = np.ascontiguousarray(values, memory.dtype).reshape(memory.shape)
    if isinstance(memory, np.ndarray):
        memory[...] = values
    else:
        memory.set(values)


def golden_field(device, precision="float32", **options):
    """The model of the recordings, whose few kernels the tests share."""
    model = golden.TRAINING
    return cn.Field(2, 3, model["encoding"], model["network"], precision=precision, device=device, **options)


def line(device):
    return {"slope": cn.asarray([0.5, -1.0], device=device), "offset": cn.asarray(0.25, device=device)}


def line_loss(model, x, y, weight=1.0):
    return weight * cn.mean((cn.sum(x * model["slope"], axis=-1) + model["offset"] - y) ** 2)


def line_batch(rng, count=7):
    return rng.normal(size=(count, 2)).astype(np.float32), rng.normal(size=count).astype(np.float32)


class PlainLine:
    """SGD on `line_loss`, worked out by hand."""

    def __init__(self, rate=0.1):
        self.slope, self.offset, self.rate = np.array([0.5, -1.0]), 0.25, rate

    def step(self, x, y, weight=1.0):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        error = x @ self.slope + self.offset - y
        self.slope = self.slope - self.rate * weight * 2 * error @ x / len(x)
        self.offset = self.offset - self.rate * weight * 2 * error.mean()
        return weight * np.mean(error**2)

    def check(self, model):
        np.testing.assert_allclose(model["slope"].numpy(), self.slope, atol=1e-5)
        np.testing.assert_allclose(model["offset"].numpy(), self.offset, atol=1e-5)


def line_trainer(device, loss=line_loss, **options):
    return cn.Trainer(line(device), loss, cn.optimizers.SGD(0.1, l2_reg=0), **options)


def replays_since_a_check(replayer):
    """Of calls whose sizes keep changing."""
    return sum(entry.unchecked for family in replayer.families.values() for entry in family.entries)
