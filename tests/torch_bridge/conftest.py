import pytest
import torch

from cupynn.torch import backend
from tests.torch_bridge.support import cuda, kernels, place, points, smooth_field  # noqa: F401 (fixtures)


@pytest.fixture
def field(place):  # noqa: F811
    return smooth_field(place)


@pytest.fixture
def x(place):  # noqa: F811
    return points(7, device=place, dtype=torch.float64).requires_grad_()


@pytest.fixture
def passes(monkeypatch):
    """For each pass that runs: its number of ε's, the names of what it computes, and whether it had a residual."""
    seen, run = [], backend.run

    def watched(bound, inputs, max_level, residual=None, keep_residual=False):
        call = bound.call
        names = " ".join(name for name in ("y", "dx", "dparams") if getattr(call.pass_, name))
        seen.append((call.pass_.algebra.duals, names, residual is not None))
        return run(bound, inputs, max_level, residual, keep_residual)

    monkeypatch.setattr(backend, "run", watched)
    return seen
