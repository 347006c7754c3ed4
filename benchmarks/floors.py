"""The time that the hardware needs for a row, if everything that can overlap does.

    floor = max(batch bytes / copy rate, matrix FLOPs / matrix rate, gather + scatter) + Adam's bytes / copy rate

Gathers and scatters add up because both wait on the L2 cache, and Adam cannot start before the last gradient is in.
Activations, encodings without tables and launches count as free, so small batches stay far above their floor.

The table rates are those of the best single kernels that we know, not limits. They were measured on an H200, with a
3-D grid of 16 levels × 2 features and 2^19 entries a level. Other grids and the H100 get the same time per corner,
which a table that fits a nearer cache can beat.
"""

from __future__ import annotations

from cupynn.apps.bench.workloads import LOSSES, WORKLOADS, Workload, eikonal, poisson, squared_error, uniform
from cupynn.apps.sdf.training import GPU_RECIPE, Recipe

COPY_BYTES_PER_MS = {"H100": 3.0e9, "H200": 4.2e9}  # Counting reads and writes.
MATRIX_FLOPS_PER_MS = 790e9  # Large products in half, on either card.
ADAM_BYTES = 32  # A parameter, its gradient and two moments, each read and written in float32.

_MEASURED_CORNERS = 2**18 * 16 * 8
_GATHER_MS = {"uniform": 0.11, "rays": 0.052}  # From a table in half.
_SCATTER_MS = {"uniform": 0.29, "rays": 0.162}  # Float32 atomics, after summing a warp's rows that share a cell.


def surface_workload(recipe: Recipe) -> Workload:
    """The model and the batch size of a surface fit."""
    scale = (recipe.resolution / 8) ** (1 / (recipe.levels - 1))
    grid = {"otype": "HashGrid", "n_levels": recipe.levels, "base_resolution": 8, "per_level_scale": scale}
    return Workload(uniform, recipe.batch_size, 3, grid, recipe.neurons, 2, 1, "Softplus")


def _products(name: str, workload: Workload) -> int:
    """How many times a training step multiplies by each matrix, or forms a gradient of its size."""
    loss = LOSSES.get(name, eikonal)
    if loss is squared_error:
        return 3  # Forward, backward, and the matrix's gradient.
    if loss is poisson:
        return 3 * (workload.n_inputs + 2)  # The same for the value, each slope and the Laplacian.
    # The value, its slope and a tangent each take a pass, and the matrix's gradient one more. A curved activation, or
    # other outputs, add a backward pass and its part of the gradient.
    return 4 if workload.activation == "ReLU" and workload.n_outputs == 1 else 6


def stages(row: str, card: str) -> dict[str, float] | None:
    """The milliseconds of each term, or None on a card whose rates we have not measured."""
    copy_rate = next((rate for model, rate in COPY_BYTES_PER_MS.items() if model in card), None)
    if copy_rate is None:
        return None
    name, kind = row.split("/")
    workload, steps = (surface_workload(GPU_RECIPE), GPU_RECIPE.steps) if name == "sdf" else (WORKLOADS[name], 1)
    model = workload.model()
    trains = kind != "infer"
    weights = sum(layer.n_in * layer.n_out for layer in model.network.layers) if model.network else 0
    corners = workload.batch * sum(len(encoding.tables) * encoding.corners for encoding in model.trainable)
    step = {
        "batch": 4 * workload.batch * (workload.n_inputs + workload.n_outputs) / copy_rate,
        "matrices": 2 * weights * workload.batch * (_products(name, workload) if trains else 1) / MATRIX_FLOPS_PER_MS,
        "gather": corners / _MEASURED_CORNERS * _GATHER_MS[workload.points.__name__],
        "scatter": trains * corners / _MEASURED_CORNERS * _SCATTER_MS[workload.points.__name__],
        "adam": trains * ADAM_BYTES * model.n_params / copy_rate,
    }
    return {stage: steps * time for stage, time in step.items()}


def floor(times: dict[str, float]) -> float:
    return max(times["batch"], times["matrices"], times["gather"] + times["scatter"]) + times["adam"]
