"""Batches of a new size each time, whose plans come from formulas."""

import torch
from torch.testing import assert_close

from tests.torch_bridge.support import points, smooth_field


def test_an_eikonal_gradient_is_the_mean_of_those_of_its_rows(kernels):
    def gradient(field, x):
        x = x.to(field.params.device).requires_grad_()
        y = field(x)
        (slope,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad(y.square().mean() + slope.square().mean(), field.params)[0].cpu()

    field, x = smooth_field(kernels), points(70, device="cpu", dtype=torch.float64)
    each_row = torch.stack([gradient(field, x[row : row + 1]) for row in range(len(x))])
    for rows in [*range(35, 60), 70, 2]:
        assert_close(gradient(field, x[:rows]), each_row[:rows].mean(0))
