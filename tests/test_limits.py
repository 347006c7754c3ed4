"""Each limit of docs/limits.md is refused at once: in a process with little memory and little time to spare."""

import functools
import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import cupynn as cn
from cupynn.apps import fit_image
from cupynn.fields import files

SPARE_BYTES, SPARE_SECONDS = 256 * 2**20, 10


def field(encoding=None, network=None, n_inputs=3, n_outputs=None):
    return cn.Field(n_inputs, n_outputs, encoding, network, device="cpu")


def nested(depth, wrap, innermost):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), innermost)


def from_text(text):
    Path("config.json").write_text(text)
    return cn.Trainer.from_config("config.json", 2, 1, device="cpu")


def load_field(n_levels, metadata=None):
    config = field(cn.HashGrid(n_levels=1))._config()
    config["encoding"] |= {"n_levels": n_levels, "log2_hashmap_size": 31, "base_resolution": 2048}
    header = {"config": config, "max_level": 1, "metadata": metadata or {}}
    files.write("field.safetensors", "field", 1, header, {"params": np.zeros(1, np.float32)})
    return cn.load("field.safetensors", "cpu")


def fit_png(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    Path("picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT"))
    return fit_image("picture.png", out="out", device="cpu")


def derivative(order):
    waves = field(cn.Frequency(1), n_inputs=1)
    return nested(order, cn.grad, lambda x: cn.sum(waves(x[None])))(cn.asarray(0.3, device="cpu"))


# What the refusal says, and the attempt.
PAST_A_LIMIT = {
    "at most 17,179,869,184 parameters": lambda: field(cn.HashGrid(log2_hashmap_size=31, base_resolution=2048)),
    "at most 17,179,869,184 parameters, got 34": lambda: field(None, cn.MLP(16_384, 128), n_outputs=1),
    "n_input_dims .* to 16,384": lambda: field(cn.Identity(), n_inputs=16_385),
    "n_output_dims .* to 16,384": lambda: field(None, cn.MLP(), n_outputs=16_385),
    "at most 16,384 features": lambda: field(cn.OneBlob(4096), n_inputs=16_384),
    "n_neurons .* to 16,384": lambda: cn.MLP(16_385),
    "n_hidden_layers .* to 128": lambda: cn.MLP(16, 129),
    "1 to 7 inputs": lambda: field(cn.HashGrid(), n_inputs=8),
    "n_levels .* to 128": lambda: cn.HashGrid(n_levels=129),
    "log2_hashmap_size .* to 31": lambda: cn.HashGrid(log2_hashmap_size=32),
    "base_resolution .* to 16,777,216": lambda: cn.HashGrid(base_resolution=2**24 + 1),
    r"below 2\^32": lambda: field(cn.HashGrid(n_levels=29)),
    "n_frequencies .* to 64": lambda: cn.Frequency(65),
    "n_bins .* 4096": lambda: cn.OneBlob(8192),
    "degree .* to 8": lambda: cn.SphericalHarmonics(9),
    "at most 8 deep": lambda: field(nested(9, lambda inner: cn.Composite([inner]), cn.Identity())),
    "at most 256 nested": lambda: field(nested(8, lambda inner: cn.Composite([inner] * 256), cn.Identity())),
    "up to order 4": lambda: derivative(6),
    "n_samples .* to 65,536": lambda: cn.optimizers.Average(n_samples=2**16 + 1),
    "at most 16 deep": lambda: from_text(
        json.dumps({"optimizer": nested(17, lambda inner: {"otype": "EMA", "nested": inner}, {})})
    ),
    "at most 1,048,576 bytes": lambda: from_text(" " * 2**20 + "{}"),
    "nested too deeply": lambda: from_text("[" * 2**20),
    "not valid JSON": lambda: from_text('"\\' * 2**15),
    "the limit is 16,777,216": lambda: load_field(1, {"note": "x" * 2**24}),
    "cannot load .* at most 17,179,869,184 parameters": lambda: load_field(16),
    r"cannot load .* of shape \(8589934592,\)": lambda: load_field(2),
    "exceeds limit of 178956970 pixels": lambda: fit_png(13_400),
    "16,?777,?216": lambda: fit_image(out="out", batch_size=2**24 + 1, device="cpu"),
}


def main():
    import resource

    from PIL import Image

    Image.init()
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    used_seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (used_seconds + SPARE_SECONDS,) * 2)
    for message, attempt in PAST_A_LIMIT.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    with pytest.raises(MemoryError):  # Within the limits, but not within this process's means.
        field(cn.HashGrid(log2_hashmap_size=26))
    assert float(derivative(5)) == pytest.approx(np.pi**5 * (np.cos(0.3 * np.pi) - np.sin(0.3 * np.pi)), rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_every_limit_under_a_memory_cap(tmp_path):
    script = f"import os; from tests.test_limits import main; os.chdir({str(tmp_path)!r}); main()"
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
