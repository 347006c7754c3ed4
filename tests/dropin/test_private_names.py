"""What tiny-cuda-nn keeps private, and programs use all the same."""

import importlib
import os
import pickle
import sys
import warnings
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.autograd import grad

import cupynn.tinycudann as tcnn
from cupynn.runtime import discovery, disk_cache
from cupynn.runtime.driver import Driver
from cupynn.tinycudann.modules import _C, _module_function, _module_function_backward, _torch_precision
from cupynn.torch import Field, queue
from tests.dropin.configs import HARMONICS, grid, mlp
from tests.torch_bridge.support import Twin, assert_close, eikonal, points, slope, trained


@pytest.fixture
def own_imports():
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith("tinycudann"):
            del sys.modules[name]


@pytest.fixture
def encoding(place):
    return trained(tcnn.Encoding(3, {**grid(), "interpolation": "Smoothstep"}, dtype=torch.float32), place)


def test_the_function_pads_its_outputs_and_differentiates_twice(place):
    module = trained(tcnn.NetworkWithInputEncoding(3, 2, grid(), mlp(activation="Softplus")), place)
    native, twin, x = module.native_tcnn_module, Twin(module), points(50, device=place).requires_grad_()
    y = _module_function.apply(native, x, module.params.to(_torch_precision(native.param_precision())), 128.0)
    assert y.shape == (50, 16) and y.dtype == torch.float16
    ours = y[:, :2], *grad(eikonal(slope(y[:, 0], x)), module.params)
    assert_close(ours, (twin(x), *grad(eikonal(slope(twin(x)[:, 0], x)), twin.params)), 1e-2)


def test_the_backward_function_and_the_native_passes(encoding):
    native, twin, params = encoding.native_tcnn_module, Twin(encoding), encoding.params
    x, dy, ddx = (points(20, width, device=params.device, seed=i).requires_grad_() for i, width in enumerate((3, 8, 3)))
    first = grad(twin(x), (x, twin.params), dy.double(), create_graph=True)
    second = grad(first[0], (dy, twin.params, x), ddx)

    context, y = native.fwd(x, params)
    assert not y.requires_grad
    assert_close((y, *native.bwd(context, x, params, y, dy)), (twin(x), *first), 1e-5)
    assert_close(native.bwd_bwd_input(context, x, params, ddx, dy), second, 1e-5)
    assert native.bwd(context, x.detach(), params, y, dy)[0] is None

    ctx = SimpleNamespace(native_tcnn_module=native, native_ctx=context, loss_scale=128.0)
    dx, dparams = _module_function_backward.apply(ctx, dy, x, params, y)
    assert_close((dx, dparams, *grad(dx, (dy, params, x), ddx)), (*first, *second), 1e-5)
    assert _module_function_backward.apply(ctx, dy, x, params.detach(), y)[1].shape == ()
    _, dparams = _module_function_backward.apply(ctx, dy, x + (params.sum() - params.sum().detach()), params, y)
    assert_close(dparams, first[1], 1e-5)


def test_jit_fusion_is_set_through_the_native_module():
    module = tcnn.NetworkWithInputEncoding(3, 1, {**HARMONICS, "degree": 2}, mlp(16, 0, otype="CutlassMLP"))
    native, x = module.native_tcnn_module, points(4, device=module.params.device)
    plain, native.jit_fusion = module(x), True
    assert module.jit_fusion and not torch.equal(module(x), plain)
    module.jit_fusion = False
    assert not native.jit_fusion and torch.equal(native.fwd(x, module.params)[1][:, :1], plain)


def test_the_extension_makes_what_the_modules_do(own_imports):
    tcnn.install()
    from tinycudann_bindings import _C as unnumbered

    assert importlib.import_module("tinycudann_bindings._86_C") is unnumbered is _C
    for native, module in [
        (_C.create_encoding(3, grid(), _C.preferred_precision()), tcnn.Encoding(3, grid())),
        (_C.create_network(3, 16, mlp()), tcnn.Network(3, 16, mlp())),
        (
            _C.create_network_with_input_encoding(3, 16, grid(), mlp()),
            tcnn.NetworkWithInputEncoding(3, 16, grid(), mlp()),
        ),
    ]:
        x = points(5, device=module.params.device)
        assert torch.equal(native.fwd(x, native.initial_params(1337))[1], module(x))


def test_an_encoding_that_tiny_cuda_nn_pickled_whole(own_imports, encoding):
    class Precision:
        """Pickles as pybind11's enums do."""

        __module__, __qualname__ = "tinycudann_bindings._89_C", "Precision"

        def __getstate__(self):
            return 0

    class Encoding(torch.nn.Module):
        __module__, __qualname__ = "tinycudann.modules", "Encoding"

    original, x = Encoding(), points(5, device=encoding.params.device)
    for name in "n_input_dims n_output_dims encoding_config seed dtype loss_scale params".split():
        setattr(original, name, getattr(encoding, name))
    original.precision = Precision()
    with pytest.MonkeyPatch.context() as patch:
        for kind in Precision, Encoding:
            patch.setitem(sys.modules, kind.__module__.split(".")[0], ModuleType("package"))
            patch.setitem(sys.modules, kind.__module__, SimpleNamespace(**{kind.__qualname__: kind}))
        saved = pickle.dumps(original)
    tcnn.install()
    loaded = pickle.loads(saved)
    assert torch.equal(loaded(x), encoding(x)) and loaded.precision is _C.Precision.Fp32
    assert pickle.loads(pickle.dumps(loaded)).precision is _C.Precision.Fp32


def test_the_cache_folder(tmp_path, monkeypatch):
    before = disk_cache.folder()
    for name in "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY":
        monkeypatch.setenv(name, os.environ.get(name, before or ""))
    try:
        tcnn.modules.rtc_set_cache_dir(tmp_path)
        assert disk_cache.folder() == str(tmp_path)
        tcnn.Network(3, 1, mlp(24, 1, "Squareplus"))(torch.ones(1, 3, device=queue.default_device()))
        assert any(tmp_path.iterdir()) == torch.cuda.is_available()
        with pytest.raises(OSError, match="absent"):
            tcnn.modules.rtc_set_cache_dir(tmp_path / "absent")
        tcnn.modules.rtc_set_cache_dir("")
        assert disk_cache.folder() is None
    finally:
        os.makedirs(before or tmp_path, exist_ok=True)
        disk_cache.move(before)


@pytest.mark.parametrize(
    ("driver", "built_for", "available", "phrase"),
    [
        (Driver(12), None, False, "built without CUDA"),
        (Driver(12), "13.0", False, "CUDA 13.0 cannot use the CUDA 12 driver"),
        (Driver(12, "error 803"), "12.1", False, "error 803"),
        (Driver(12), "12.1", True, "move it with .cuda()"),
        (Driver(), None, False, None),
    ],
)
def test_numpy_beside_a_gpu_is_announced_once(monkeypatch, driver, built_for, available, phrase):
    module = pickle.loads(pickle.dumps(tcnn.Network(3, 1, mlp()).cpu()))
    monkeypatch.setattr(discovery, "driver", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    for use in [lambda: module(torch.ones(1, 3)), *[lambda: Field(3, 1, None, mlp())] * (not available)]:
        queue.warn_if_gpu_is_idle.cache_clear()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            use(), use()
        assert [phrase in str(warning.message) for warning in said] == [True] * bool(phrase)
