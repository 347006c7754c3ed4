import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import cupynn as cn
from tests.autodiff.checks import assert_same, normal
from tests.older import require


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        (3, "int64"),
        ([True], "bool"),
        (np.float64(1), "float64"),
        ([np.ones(2)], "float64"),
        (np.ones(2, np.uint16), "uint16"),
        (np.ones(2, ">f4"), "float32"),
    ],
)
def test_default_dtypes(device, value, dtype):
    assert_same(cn.asarray(value, device=device), np.asarray(value, dtype))


def test_a_requested_dtype_sees_every_digit():
    assert cn.asarray([0.1], "float64", "cpu").item() == 0.1


@pytest.mark.parametrize(
    "value",
    [1j, np.ones(2, np.complex64), np.ones(2, np.longdouble), "1", None, [None], {1: 2}, np.ma.ones(2)],
    ids=repr,
)
def test_unsupported_values(value):
    with pytest.raises(TypeError):
        cn.asarray(value, device="cpu")


def test_unsupported_dtypes_are_named():
    with pytest.raises(TypeError, match="float64, got bfloat17"):
        cn.zeros(1, dtype="bfloat17", device="cpu")
    with pytest.raises(TypeError, match="float64, got complex128"):
        cn.zeros(1, device="cpu").astype(complex)


def test_creation(device):
    like = cn.asarray(np.ones((2, 1)), device=device)
    assert_same(cn.zeros((2, 3), device=device), np.zeros((2, 3), np.float32))
    assert_same(cn.full(3, 7, device=device), np.full(3, 7))
    assert_same(cn.full_like(like, 2.5), np.full((2, 1), 2.5))
    assert np.signbit(cn.full_like(like, -0.0).numpy()).all()
    assert_same(cn.arange(2, 9, 3, device=device), [2, 5, 8])
    assert_same(cn.arange(2.0, device=device), np.float32([0, 1]))
    assert_same(cn.linspace(0, 1, 3, device=device), np.float32([0, 0.5, 1]))
    assert_same(cn.eye(2, 3, k=1, device=device), np.eye(2, 3, 1, np.float32))
    assert (cn.empty_like(like).shape, cn.empty_like(like).device) == ((2, 1), device)


def test_host_memory_is_shared_unless_a_copy_is_asked_for():
    values = normal(4, 3)[::2]
    x = cn.asarray(values, device="cpu")
    assert cn.asarray(x) is x
    for shared in (np.asarray(x), np.from_dlpack(x), cn.from_dlpack(values).memory):
        assert np.shares_memory(shared, values)
    copies = x.numpy(), np.array(x), cn.asarray(x, copy=True), copy.deepcopy(x), np.from_dlpack(x[::-1])[::-1]
    for separate in copies:
        assert not np.shares_memory(separate, values) and np.array_equal(separate, values)
    with pytest.raises(ValueError, match="without a copy"):
        cn.asarray(values, "float32", "cpu", copy=False)


def test_tensors_come_and_go_without_a_copy():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3).T
    x = cn.from_dlpack(tensor)
    assert torch.from_dlpack(x).data_ptr() == tensor.data_ptr()
    assert_same(x * tensor, tensor * tensor)
    assert_same(tensor * x, tensor * tensor)
    with pytest.raises((BufferError, RuntimeError), match="grad"):
        x * tensor.clone().requires_grad_()


def test_devices_do_not_mix(gpu):
    here, there = cn.ones(2, device="cpu"), cn.ones(2, device=gpu)
    for mix in (cn.add, cn.matmul, lambda a, b: cn.concat([a, b]), lambda a, b: cn.where(a > 0, b, 0)):
        with pytest.raises(ValueError, match="one device, got cpu and"):
            mix(here, there)
    assert there.to_device(gpu) is there
    assert_same(there[::-1].to_device("cpu") + here, np.float32([2, 2]))


def test_python_numbers(device):
    x = cn.asarray([[3]], device=device)
    assert (int(x), float(x), bool(x), x.item(), [0, 1, 2, 7][x[0, 0]], f"{x:03d}", len(x)) == (
        3,
        3,
        True,
        3,
        7,
        "003",
        1,
    )
    assert (x == None) is False  # noqa: E711
    with pytest.raises(ValueError, match=r"one element.*\(2,\)"):
        bool(cn.ones(2, device=device))


def test_pickling(device):
    x = cn.asarray(normal(3, 2), device=device).T
    restored = pickle.loads(pickle.dumps(x))
    assert_same(restored, normal(3, 2).T)
    assert restored.device.name == device.name.replace("host", "cpu")


def test_an_old_pickle_opens():
    require("numpy", "1.26.1")  # NumPy 2 wrote its values.
    with open(Path(__file__).parent / "array.pickle", "rb") as file:
        assert_same(pickle.load(file), np.float32([1, 2]))


def test_display(device):
    x = cn.asarray(np.arange(4000).reshape(2, 100, 20), device=device)
    assert repr(x[0, 0, :2]) == f"Array([0, 1], shape=(2,), dtype=int64, device={device})"
    table = x._repr_html_()
    assert "<th>1, 99</th>" in table and "<td>3999</td>" in table and table.count("<tr>") == 12
    assert "shape=()" in x[0, 0, 0]._repr_html_()


def test_printing_does_not_break_a_capture(gpu):
    x = cn.ones(2, device=gpu)
    assert "being captured" in gpu.capture(lambda: repr(x + 1)).result


@pytest.mark.gpu
def test_cupy_arrays_come_and_go_without_a_copy(gpu):
    cupy = pytest.importorskip("cupy")
    theirs = cupy.asarray(normal(4, 3))[1:, ::2]
    x = cn.asarray(theirs)
    assert x.device is gpu
    assert cupy.from_dlpack(x).data.ptr == cupy.asarray(x).data.ptr == theirs.data.ptr
    for product in (theirs * x, x * theirs):
        assert_same(product, theirs.get() ** 2)
    np.testing.assert_array_equal(np.asarray(x), theirs.get())


@pytest.mark.gpu
def test_a_consumer_on_another_stream_waits(gpu):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    with cupy.cuda.Stream(non_blocking=True):
        x = cn.zeros(2**26, device=gpu)
        for _ in range(50):
            x = x + 1
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.from_dlpack(x).min().item() == 50
