"""Arrays cross to and from other libraries, with the standard's options."""

import ctypes

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from tests.autodiff.checks import assert_same, normal
from tests.older import has, require

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def flags(capsule):
    """By the offsets of dlpack.h."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


def test_every_bfloat16_becomes_its_float32(where):
    tensor = torch.arange(-(2**15), 2**15, device=where).to(torch.int16).view(torch.bfloat16).reshape(256, 256)
    for part in tensor, tensor.T[1::3], tensor[200, 7], tensor[:0], tensor[190:191].expand(3, -1):
        for array in cn.from_dlpack(part), cn.asarray(part, device=where):
            assert array.dtype == np.float32 and array.device.name.startswith(where)
            np.testing.assert_array_equal(array.numpy().view(np.int32), part.float().view(torch.int32).cpu().numpy())
    assert tensor.dtype == torch.bfloat16


def test_a_field_takes_bfloat16_points(where):
    field, x = cn.Field(3, 1, None, cn.MLP(16, 1), device=where), torch.rand(9, 3, device=where).bfloat16()
    assert_same(field(x), field(x.float()).numpy())


def test_copy(where):
    tensor = torch.arange(6.0, device=where)
    shared = [cn.from_dlpack(tensor), cn.from_dlpack(tensor, copy=False), cn.from_dlpack(tensor, device=where)]
    apart = [cn.from_dlpack(tensor, copy=True), cn.from_dlpack(shared[0], copy=True)]
    tensor += 1
    assert [float(array[0]) for array in shared + apart] == [1, 1, 1, 0, 0]
    for needs_a_copy in tensor.bfloat16(), torch.complex(tensor, tensor).conj().imag, np.ones(2, ">f4"):
        with pytest.raises(BufferError, match="without a copy"):
            cn.from_dlpack(needs_a_copy, copy=False)
        with pytest.raises(ValueError, match="without a copy"):
            cn.asarray(needs_a_copy, copy=False)


def test_device(gpu):
    values = normal(4, 3)
    there = cn.from_dlpack(values, device=gpu)
    back = cn.from_dlpack(there, device="cpu", copy=True)
    assert there.device is gpu and back.device is CPU
    assert_same(back, values)
    with pytest.raises(BufferError, match="without a copy"):
        cn.from_dlpack(values, device=gpu, copy=False)


def test_a_copy_is_flagged(where):
    require("numpy", "2.1")
    x = cn.asarray(normal(4, 3), device=where)
    exports = [(x, {}), (x, {"copy": False}), (x, {"copy": True}), (x[::-1], {}), (x, {"dl_device": (1, 0)})]
    copied = [bool(flags(array.__dlpack__(max_version=(1, 0), **options)) & 2) for array, options in exports]
    assert copied == [False, False, True, True, where == "cuda"]


def test_read_only_memory_is_copied_for_a_borrower_that_cannot_be_told():
    values = normal(5)
    values.flags.writeable = False
    x = cn.from_dlpack(values)
    tensor = torch.from_dlpack(x.__dlpack__())
    assert tensor.tolist() == values.tolist() and tensor.data_ptr() != values.ctypes.data
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__(copy=False)
    assert np.shares_memory(np.from_dlpack(x), values) == has("numpy", "2.1")


def test_booleans_cross(where):
    class Foreign:
        """Hides that it is one of ours."""

        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    mask = np.array([[True, False], [False, False], [True, True]])
    assert_same(cn.from_dlpack(Foreign(cn.asarray(mask, device=where).T)), mask.T)
    assert_same(cn.asarray(torch.tensor(mask, device=where)), mask)


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool", "bfloat16"])
def test_a_round_trip_through_jax(where, dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    theirs = jax.device_put(jax.numpy.arange(12).reshape(3, 4).astype(dtype), jax.devices(where)[0])
    ours = cn.from_dlpack(theirs)
    for array, expected in (ours, theirs), (ours.T, theirs.T), (ours[::-1], theirs[::-1]), (ours * ours, theirs**2):
        back = jax.numpy.from_dlpack(array)
        assert back.device == theirs.device and back.dtype == array.dtype
        np.testing.assert_array_equal(np.asarray(back), np.asarray(expected.astype(array.dtype)))
