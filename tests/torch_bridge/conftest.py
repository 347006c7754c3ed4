import pytest
import torch

from tests.torch_bridge.support import cuda, kernels, place, points, smooth_field  # noqa: F401 (fixtures)


@pytest.fixture
def field(place):  # noqa: F811
    return smooth_field(place)


@pytest.fixture
def x(place):  # noqa: F811
    return points(7, device=place, dtype=torch.float64).requires_grad_()
