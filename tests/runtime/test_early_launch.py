"""Launches that start early reach the driver as it expects them, and still see all that came before."""

import ctypes

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.early_launch import early_launcher

POINTER = ctypes.c_void_p


class Attribute(ctypes.Structure):
    _fields_ = ("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int)


class Config(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", POINTER),
        ("attributes", ctypes.POINTER(Attribute)),
        ("count", ctypes.c_uint),
    )


class Library(dict):
    def __init__(self, version, status=0):
        self.version, self.launched = version, []

        def launch(config, *pointers):
            config = config.contents
            attributes = [(each.id, each.value) for each in config.attributes[: config.count]]
            self.launched.append((list(config.sizes), config.stream, attributes, *pointers))
            return status

        self.callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Config), POINTER, POINTER, POINTER)(launch)
        self["cuLaunchKernelEx"] = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(self.callback, POINTER).value)

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version


ARGUMENTS = 2**40, 5, 6, 7, 128, 1, 1, 4096, 2**41, 2**42, 0


def test_what_the_driver_gets():
    early_launcher(library := Library(13000), RuntimeError)(*ARGUMENTS)
    assert library.launched == [([5, 6, 7, 128, 1, 1, 4096], 2**41, [(6, 1)], 2**40, 2**42, None)]


def test_a_refusal_is_raised():
    library = Library(13000, status=701)
    with pytest.raises(RuntimeError, match="701"):
        early_launcher(library, RuntimeError)(*ARGUMENTS)


def test_a_driver_that_cannot_capture_them_gets_none():
    assert early_launcher(Library(12020), RuntimeError) is None


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1001, 300_007, 5_000_011])
def test_each_kernel_of_a_graph_sees_the_writes_of_the_one_before(gpu, size):
    """Each reads its input backward, so its first blocks need what the last blocks before it write."""

    @cn.jit
    def rounds(values):
        for _ in range(21):
            values = cn.asarray(values[::-1] + 1, copy=True)
        return values

    values = cn.arange(size, device=gpu)
    for _ in range(30):
        values = rounds(values)
    np.testing.assert_array_equal(values.numpy(), np.arange(size) + 630)
