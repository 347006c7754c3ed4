"""Calls without gradients take a short way once their form is known. It must notice whatever has changed."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from cupynn.torch import function, internals
from tests.torch_bridge.support import Twin, assert_close, assert_matches_twin, points, smooth_field


@pytest.fixture
def known(kernels):
    """A field that has seen such points, and whose next calls are not compared with float32."""
    field, x = smooth_field(kernels), points(7, device=kernels, dtype=torch.float64)
    with torch.no_grad():
        for _ in range(16):
            field(x)
        yield field, x


def test_it_sees_new_values(known, monkeypatch):
    field, x = known
    if internals.is_plainly_eager():  # An older PyTorch cannot tell.
        monkeypatch.setattr(function.backend, "run", None)
    field.params.data, field.max_level = field.params * 0.5, 1.5
    assert_matches_twin(field, lambda module: [module(1 - x), module(x, module.params.flip(0))])


def test_other_forms_go_the_long_way(known):
    field, x = known
    negated = torch.complex(x, -x).conj().imag
    for _ in range(2):
        for other in x.T.contiguous().T, x[None], x.float(), negated, torch.complex(x, x).imag:
            assert_close(field(other), Twin(field)(other.double()))
    for wrong in x.tolist(), x.to_sparse(), x.long(), x[:, :2], x.to("meta"):
        with pytest.raises((TypeError, ValueError), match="expected"):
            field(wrong)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_see_the_call(known):
    field, x = known

    def results(module):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent
        return tangent, func.jvp(module, (x,), (x,)), func.vmap(module)(torch.stack([x, 1 - x]))

    assert_matches_twin(field, results)
    compiled = torch.compile(field, backend="aot_eager", fullgraph=True)
    for traced in make_fx(field)(x), torch.jit.trace(field, x), compiled:
        assert_close(traced(1 - x), Twin(field)(1 - x))
