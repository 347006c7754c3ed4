import logging

import numpy as np

import cupynn as cn


def rows(field):
    return {line[:20].strip(): line[20:].split(None, 2) for line in field.explain().splitlines()[1:]}


def test_the_table_and_the_log_agree_on_a_fallback(gpu, caplog):
    field = cn.Field(2, 1, cn.Frequency(12), cn.MLP(16, 1, "Tanh"), device=gpu)
    table = rows(field)
    assert table["values"] == table["a loss on gradients"] == ["float16", "fused"]
    precision, path, why = table["Laplacians"]
    assert (precision, path) == ("float32", "layered") and "steepest feature" in why
    with caplog.at_level(logging.INFO, "cupynn"):
        for _ in range(2):
            field.value_grad_laplacian(np.zeros((3, 2), np.float32))
    (message,) = caplog.messages
    assert message.endswith(f"float32, layered ({why})")


def test_other_reasons(gpu):
    assert "skips" in rows(cn.Field(2, 1, None, cn.MLP(16, 2, skips=(1,)), device=gpu))["values"][2]
    assert rows(cn.Field(2, None, cn.Frequency(2), device=gpu))["values"] == ["float32", "encoding"]
    assert rows(cn.Field(2, 1, None, cn.MLP(16, 1), device="cpu"))["values"][:2] == ["float32", "NumPy"]
