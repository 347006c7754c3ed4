import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.lazy import launches, layout
from cupynn.autodiff.lazy.fusion import deferred
from cupynn.runtime.dry_run import DryRun
from tests.autodiff.checks import assert_same, normal
from tests.autodiff.ops.test_elementwise import SMOOTH, SMOOTH_BINARY, STEPS, STEPS_BINARY
from tests.host.nvrtc import compile_for, limits_for


@pytest.fixture
def wide(monkeypatch):
    """Small arrays take the path that huge ones do."""
    monkeypatch.setattr(layout, "NARROW_LIMIT", 0)
    monkeypatch.setattr(launches, "_single_form", launches._single_form.__wrapped__)
    for name in "_map_launch", "_reduce_launch":
        monkeypatch.setattr(launches, name, getattr(launches, name).function)


def test_indexing_in_64_bits(gpu, wide):
    values = normal(37, 5, 11)
    x = cn.asarray(values, device=gpu)
    assert_same(x.T[::-1] * x[:, 0, 0], values.T[::-1] * values[:, 0, 0])
    assert_same(cn.sum(x, (0, 2)), values.sum((0, 2)), atol=1e-12)


def test_when_32_bits_are_enough():
    assert not layout.needs_64_bits([layout.Axis(2**20, (16, 0)), layout.Axis(16, (1, 1))])
    assert layout.needs_64_bits([layout.Axis(2**31, (0,))])
    assert layout.needs_64_bits([layout.Axis(3, (1, -(2**30)))])


def test_division_by_multiplication_is_exact():
    rng = np.random.default_rng(0)
    for size in [1, 2, 3, 7, 2**16 + 1, 2**30 - 1, *rng.integers(1, 2**30, 200).tolist()]:
        _, multiplier, shift = layout._divisor(size).words
        for number in (0, size - 1, size, 2**31 - 1, (2**31 - 1) // size * size - 1):
            assert multiplier < 2**32 and ((number * multiplier >> 32) + number) >> shift == number // size


def test_random_layouts(gpu):
    rng = np.random.default_rng(0)
    values = normal(6, 7, 5, 13)
    x = cn.asarray(values, device=gpu)
    for _ in range(40):
        key = tuple(slice(rng.integers(3), None, rng.choice([1, 1, 1, 2, -1])) for _ in range(4))
        order = rng.permutation(4) if rng.random() < 0.5 else range(4)
        ours, theirs = cn.permute_dims(x[key], order), values[key].transpose(order)
        target, expected = cn.zeros_like(x), np.zeros_like(values)
        cn.permute_dims(target[key], order)[...] = ours * ours[:1, :, :1]
        expected[key].transpose(order)[...] = theirs * theirs[:1, :, :1]
        assert_same(target, expected)


def a_spread_of_kernels(dtype, capability):
    device = DryRun(limits_for(capability))
    x = cn.asarray(np.ones((300, 600), dtype), device=device)
    indices = cn.random.Generator(0, device).integers(9, size=5, dtype="int32")
    with deferred():
        y = sum(getattr(cn, name)(x) for name in SMOOTH + STEPS)
        cn.max(y + sum(getattr(cn, name)(x, x[0]) for name in SMOOTH_BINARY + STEPS_BINARY), axis=0)
        cn.min((~indices << indices >> 1) // indices % 3 + indices**indices + abs(indices)).memory  # noqa: B018
        cn.grad(lambda x: cn.mean(cn.where(x > 0, x, 1)[indices] @ x.T @ x[:, :9]))(x).memory  # noqa: B018
    x @ x[:3].T
    cn.random.Generator(0, device).uniform(size=5, dtype=dtype)
    cn.random.Generator(0, device).normal(size=5, dtype=dtype)
    return dict.fromkeys(device.launched)


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "float64"), (90, "float32"), (120, "float32")])
def test_nvrtc_compiles_every_family(capability, dtype):
    kernels = a_spread_of_kernels(dtype, capability)
    assert {kernel.entry for kernel in kernels} == {"elementwise", "reduce", "scatter", "matmul", "draw"}
    for kernel in kernels:
        report = compile_for(kernel, capability)
        assert dtype == "float64" or report.spilled_bytes == 0, kernel.generated


def test_launches_at_ever_new_sizes_are_those_that_are_worked_out_in_full(monkeypatch):
    device, rng, answers = DryRun(limits_for(90)), np.random.default_rng(0), []

    def checked(formulas):
        def launch(key, sizes):
            answers.append(formulas.get(key, sizes))
            assert answers[-1] in (None, formulas.function(key, sizes))
            return formulas(key, sizes)

        return launch

    for name in "_map_launch", "_reduce_launch":
        monkeypatch.setattr(launches, name, checked(getattr(launches, name)))
    for rows in [*range(70_001, 70_041), *(2 ** rng.uniform(0, 17, 150)).astype(int)]:
        x = cn.zeros((rows, 5 if rows > 999 else rng.integers(1, 9)), device=device)
        for view in x, x.T, x[::-2, :3]:
            cn.sum(view * view[:1], axis=0), cn.max(view[:, :1] + view), cn.mean(view, axis=1)
    assert sum(answer is not None for answer in answers) > len(answers) / 2
