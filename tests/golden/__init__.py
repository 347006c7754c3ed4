"""Loads the recordings of tiny-cuda-nn in this folder. README.md says what each array is."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent

# In each of these, tiny-cuda-nn's half rounding gave one near-zero pre-activation the wrong sign.
RELU_FLIPS = ("mlp_width_64", "mlp_width_128", "mlp_sigmoid_output", "cutlass_256", "field_composite")


@dataclass(frozen=True)
class Case:
    name: str
    n_input_dims: int
    n_output_dims: int
    encoding: dict | None
    network: dict | None
    dtype: str
    n_params: int
    amplitude: float
    jit_fusion: bool = False

    def arrays(self):
        return load(self.name)

    def field_arguments(self):
        """The first five arguments of `Field` and of `build_model`."""
        encoding = {**self.encoding, "cupynn": {"formulas": "tcnn_jit"}} if self.jit_fusion else self.encoding
        return self.n_input_dims, self.n_output_dims if self.network else None, encoding, self.network, self.dtype

    def params(self):
        """The parameters that the outputs were recorded with."""
        h = np.arange(1, self.n_params + 1, dtype=np.uint32)
        h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
        h ^= h >> 16
        return (self.amplitude * (h / 2.0**31 - 1.0)).astype(np.float16).astype(np.float32)


def load(name):
    """The arrays of a module's case, or of "training"."""
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return dict(arrays)


def relative_error(actual, expected):
    """In the L2 norm. Where zeros are expected, the norm of what came."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"expected shape {expected.shape}, got {actual.shape}"
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0)


CASES = {case["name"]: Case(**case) for case in json.loads((FOLDER / "index.json").read_text())}
TRAINING = json.loads((FOLDER / "training.json").read_text())
