"""A pass with a count equals a pass over only the counted rows, whatever the other rows hold."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda import kernels as field_kernels
from cupynn.fields.cuda.encoding import shared_tables
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import TOLERANCES, training_pass
from tests.fields.cuda.compare import DUAL, GRID, SMOOTH, Limited, assert_close, on_kernels, on_numpy, operands_for

BATCH = 700


def check(queue, model, algebra, count, path="resident", **options):
    request, operands = training_pass(model, algebra), operands_for(model, algebra, BATCH)
    used = min(max(count, 0), BATCH)
    x, g = ([part[:used].copy() for part in number] for number in (operands.x, operands.g))
    expected = on_numpy(request, replace(operands, x=x, g=g))
    for part in (*operands.x, *operands.g):
        part[used:] = np.nan
    operands = replace(operands, count=np.array([count], np.int32), **options)
    for actual in on_kernels(queue, request, operands, path), on_numpy(request, operands):
        for name, values in actual.items():
            if values.shape != expected[name].shape:
                assert not values[used:].any(), name
                actual[name] = values[:used]
        if used:
            assert_close(actual, expected, TOLERANCES[model.precision])
        else:
            assert not any(values.any() for values in actual.values())


@pytest.mark.parametrize(("path", "algebra"), [("resident", DUAL), ("streamed", REAL), ("layered", REAL)], ids=str)
def test_each_path(gpu, path, algebra):
    for count in -3, 0, 37, 256, 301, BATCH + 5:
        check(Limited(gpu, multiprocessors=2), SMOOTH, algebra, count, path)


def test_in_chunks_and_deterministic(gpu, monkeypatch):
    monkeypatch.setattr(field_kernels, "SCRATCH_BYTES", 2**14)
    for count in 0, 301:
        check(Limited(gpu, multiprocessors=1), SMOOTH, REAL, count, deterministic=True)


def test_an_encoding_alone_in_shared_memory(gpu, monkeypatch):
    monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
    monkeypatch.setattr(shared_tables, "MOST_SHARES", 16)
    queue = Limited(gpu, multiprocessors=1)
    for count in 0, 301:
        check(queue, build_model(3, None, GRID, None, "float32"), REAL, count)
    assert "shared_tables" in {kernel.entry for kernel in queue.launched}


@pytest.mark.parametrize("query", ["__call__", "value_and_grad", "value_grad_laplacian"])
def test_every_query_and_its_gradient(query):
    field = cn.Field(3, 2, GRID, cn.MLP(16, 1, "Tanh", bias=True), "float64", device="cpu")
    x = np.random.default_rng(0).random((9, 3))

    def loss(params, x, **count):
        results = getattr(field, query)(x, params, **count)
        return sum(cn.sum(cn.sin(each)) for each in (results if isinstance(results, tuple) else [results]))

    expected = cn.grad(loss)(field.params, x[:4]).numpy()
    for count in 4, np.int64(4), cn.asarray([4], "uint8", device="cpu"), cn.asarray(4, device="cpu"):
        np.testing.assert_allclose(cn.grad(loss)(field.params, x, count=count).numpy(), expected, atol=1e-12)
    assert np.array_equal(field(x, count=np.array(2**32)).numpy(), field(x).numpy())
    mapped = cn.vmap(lambda x: field(x, count=4))(cn.asarray(np.stack([x, x]), device="cpu")).numpy()
    assert mapped[1, :4].all() and not mapped[:, 4:].any()


@pytest.mark.parametrize("count", [-1, 1.5, True, np.ones(1), np.ones(2, int)], ids=repr)
def test_a_bad_count_is_named(count):
    with pytest.raises(ValueError, match="count"):
        cn.Field(2, 1, network=cn.MLP(16, 1), device="cpu")(np.zeros((3, 2)), count=count)
