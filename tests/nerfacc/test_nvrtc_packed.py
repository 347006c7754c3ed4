"""The kernels behind the drop-in compile for the oldest card and for Hopper, and do not spill."""

import re

import pytest
import torch

from cupynn import nerfacc
from cupynn.runtime.kernel import SOURCE_ROOT
from cupynn.torch import queue
from tests.host.nvrtc import compile_for, limits_for
from tests.nerfacc.support import packed
from tests.render.test_nvrtc_render import Noting
from tests.torch_bridge.support import HostQueue


@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_compiles_every_kernel(capability, monkeypatch):
    limits_for(capability)
    gpu, x = Noting(), torch.ones(2, 3, requires_grad=True)
    monkeypatch.setattr(queue, "current", lambda tensor: HostQueue(gpu, tensor.device, 0))
    nerfacc.ray_marching(x, x, scene_aabb=torch.arange(6.0), render_step_size=1)
    edges = nerfacc.importance_sampling(nerfacc.RayIntervals(x), x, 2)[0]
    nerfacc.searchsorted(edges, edges)
    nerfacc.render_weight_from_density(x[0], x[1], x[0], packed("cpu", [3])[1])[0].sum().backward()
    sources = "".join(path.read_text() for path in SOURCE_ROOT.glob("render/packed/*.cu"))
    assert {kernel.entry for kernel in gpu.kernels} == set(re.findall(r"KERNEL\((\w+)", sources))
    assert not any(compile_for(kernel, capability).spilled_bytes for kernel in gpu.kernels)
