"""Batches of a new size each time, whose plans come from formulas."""

import pytest
import torch
from torch.testing import assert_close

from cupynn.torch import backend, internals, queue
from tests.torch_bridge.support import HAS_GPU, Twin, points, smooth_field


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


@pytest.fixture
def seasoned(kernels):
    """A field that has been trained on so many sizes that a new one is not planned in full."""
    field, x = smooth_field(kernels), points(60, device=kernels, dtype=torch.float64)
    for rows in range(2, 50):
        field(x[:rows]).square().sum().backward()
    return field, x


def test_a_new_size_is_not_checked_or_planned_again(seasoned, monkeypatch):
    (field, x), twin = seasoned, Twin(seasoned[0])
    monkeypatch.setattr(backend, "_readable", None)
    for rows in 53, 59, 53, 53:
        results = [(y := each(x[:rows]), torch.autograd.grad(y.square().sum(), each.params)) for each in (field, twin)]
        assert_close(*results)


def test_only_the_number_of_rows_may_be_new(seasoned):
    field, x = seasoned
    with pytest.raises(ValueError, match="points of shape"):
        field(x[:55, :2])
    with pytest.raises(ValueError, match="parameters in one axis"):
        field(x[:55], field.params[:-2])
    y = field(points := x[:55].detach())
    points.data = x[:54]
    with pytest.raises(RuntimeError, match="was the module changed"):
        y.square().sum().backward()
    assert field(x[:0]).shape == (0, 2)


def test_the_quick_allocator_gives_what_the_plain_one_does(kernels, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(
            internals, "empty_on_current_gpu", lambda *form: torch.empty_strided(*form[:2], dtype=form[2])
        )
    gpu, types = queue.current(torch.ones(1, device=kernels)).gpu, [((5, 3), "float16"), ((7,), "float64")]
    forms = []
    for kind in queue.TorchQueue, queue._QuickQueue:
        tensors, scratch, addresses = kind(gpu, kernels, 0).allocate(types, 11)
        assert addresses == [each.data_ptr() for each in (scratch, *tensors)]
        forms.append([(each.shape, each.stride(), each.dtype, each.device) for each in (scratch, *tensors)])
    assert forms[0] == forms[1]
