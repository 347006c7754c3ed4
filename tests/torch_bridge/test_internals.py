"""The bridge gives the same results under a PyTorch that has lost any of the private names that it uses."""

import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad

import cupynn as cn
from cupynn.torch import internals, wrap
from tests.torch_bridge.support import assert_close, assert_matches_twin, eikonal, slope

NAMES = re.findall(r"^(\w+): .* = _private\(", Path(internals.__file__).read_text(), re.MULTILINE)
NAMES += ["may_carry_tangents"]


@pytest.fixture(scope="module")
def stand_ins():
    """The module again, imported under a PyTorch with nothing private."""
    public = SimpleNamespace(**{name: getattr(torch, name) for name in ("cuda", "empty_strided", "Tensor", "dtype")})
    public.autograd = SimpleNamespace(forward_ad=SimpleNamespace())
    module = importlib.util.module_from_spec(internals.__spec__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", public)
        internals.__spec__.loader.exec_module(module)
    return module


@pytest.mark.parametrize("missing", [*NAMES, "all"])
def test_a_stand_in(field, x, stand_ins, monkeypatch, missing):
    assert len(NAMES) > 10
    for name in NAMES if missing == "all" else [missing]:
        monkeypatch.setattr(internals, name, getattr(stand_ins, name))

    def derivatives(module):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent
        y, pull = func.vjp(module, x)
        with torch.no_grad():
            pulled = pull(y)
        second = grad(eikonal(slope(module(x)[:, 0], x)), (x, module.params))
        total = grad(module(x).sin().sum() + module(x / 2).sum(), module.params)
        with torch.no_grad():
            values = [module(x) for _ in range(3)]
        return tangent, pulled, second, total, values, func.vmap(func.jacrev(module))(x)

    assert_matches_twin(field, derivatives)
    assert_close(grad(wrap(cn.sin)(x).sum(), x)[0], x.cos())
    with pytest.raises(RuntimeError, match="use torch.func|storage|Batching rule"):
        torch.autograd.functional.jacobian(field, x, vectorize=True)
