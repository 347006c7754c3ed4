"""The models and points that the rows are timed on. Every step repeats one batch, with random targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import cupynn as cn
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Model

Config = dict[str, Any]


def uniform(batch: int, dims: int) -> np.ndarray:
    return np.random.default_rng(0).random((batch, dims), np.float32)


def rays(batch: int, dims: int) -> np.ndarray:
    """64 consecutive samples, 1/512 apart, on each of many random rays inside the unit cube."""
    middles = 1 / 16 + 7 / 8 * uniform(batch // 64, dims)
    directions = np.random.default_rng(1).normal(size=middles.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    along = (np.arange(64)[:, None] - 31.5) / 512
    return (middles[:, None] + along * directions[:, None]).reshape(batch, dims).astype(np.float32)


@dataclass(frozen=True)
class Workload:
    points: Callable[[int, int], np.ndarray]
    batch: int
    n_inputs: int
    encoding: Config
    width: int
    depth: int
    n_outputs: int
    activation: str = "ReLU"
    bias: bool = False

    @property
    def network(self) -> Config:
        shape = {"n_neurons": self.width, "n_hidden_layers": self.depth, "activation": self.activation}
        return {"otype": "CutlassMLP" if self.width > 128 else "FullyFusedMLP", **shape, "cupynn": {"bias": self.bias}}

    def model(self) -> Model:
        return build_model(self.n_inputs, self.n_outputs, self.encoding, self.network)

    def field(self, **options: Any) -> cn.Field:
        return cn.Field(self.n_inputs, self.n_outputs, self.encoding, self.network, **options)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        targets = np.random.default_rng(2).random((self.batch, self.n_outputs), np.float32)
        return self.points(self.batch, self.n_inputs), targets


def hash_grid(
    levels: int, features: int, log2_size: int, base: int, scale: float, interpolation: str = "Linear"
) -> Config:
    sizes = {"n_levels": levels, "n_features_per_level": features, "log2_hashmap_size": log2_size}
    return {
        "otype": "HashGrid",
        **sizes,
        "base_resolution": base,
        "per_level_scale": scale,
        "interpolation": interpolation,
    }


_IMAGE_GRID, _NERF_GRID = hash_grid(16, 2, 15, 16, 1.5), hash_grid(16, 2, 19, 16, 1.3819128799677762)
_WIDE_GRID = hash_grid(8, 8, 19, 16, 1.2599210739135742, "Smoothstep")

WORKLOADS = {
    "image": Workload(uniform, 2**18, 2, _IMAGE_GRID, 64, 2, 3),
    "image_small": Workload(uniform, 4096, 2, _IMAGE_GRID, 64, 2, 3),
    "nerf_uniform": Workload(uniform, 2**18, 3, _NERF_GRID, 64, 1, 16),
    "nerf_rays": Workload(rays, 2**18, 3, _NERF_GRID, 64, 1, 16),
    "oneblob128": Workload(uniform, 2**18, 2, {"otype": "OneBlob", "n_bins": 64}, 128, 5, 3),
    "mlp64": Workload(uniform, 2**20, 32, {"otype": "Identity"}, 64, 3, 16),
    "eikonal": Workload(rays, 2**18, 3, _NERF_GRID, 64, 2, 16, "Softplus", bias=True),
    "eikonal_small": Workload(uniform, 51200, 3, hash_grid(4, 2, 15, 12, 1.5), 64, 1, 1, bias=True),
    "eikonal_wide": Workload(uniform, 2**18, 2, _WIDE_GRID, 256, 3, 1, bias=True),
    "laplacian": Workload(uniform, 2**16, 3, {"otype": "Identity"}, 64, 4, 1, "Tanh", bias=True),
}


def squared_error(field: cn.Field, x: cn.Array, targets: cn.Array) -> cn.Array:
    return cn.mean((field(x) - targets) ** 2)


def eikonal(field: cn.Field, x: cn.Array, targets: cn.Array) -> cn.Array:
    _, slope = field.value_and_grad(x)
    return cn.mean((cn.linalg.norm(slope, axis=1) - 1) ** 2)


def supervised_eikonal(field: cn.Field, x: cn.Array, targets: cn.Array) -> cn.Array:
    y, slope = field.value_and_grad(x)
    return cn.mean((y - targets) ** 2) + 0.1 * cn.mean((cn.linalg.norm(slope, axis=1) - 1) ** 2)


def poisson(field: cn.Field, x: cn.Array, targets: cn.Array) -> cn.Array:
    _, _, laplacian = field.value_grad_laplacian(x)
    return cn.mean((laplacian - targets[:, 0]) ** 2)


Loss = Callable[[cn.Field, cn.Array, cn.Array], cn.Array]
LOSSES: dict[str, Loss] = dict.fromkeys(WORKLOADS, squared_error)
LOSSES |= {"eikonal": supervised_eikonal, "eikonal_wide": supervised_eikonal, "eikonal_small": eikonal}
LOSSES |= {"laplacian": poisson}
