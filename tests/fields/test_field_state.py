"""A field's parameters, copies and files."""

import copy
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import cupynn as cn
from cupynn.fields import field as field_module
from cupynn.fields import files
from cupynn.runtime.device import CPU
from tests.fields.random_models import random_config

VERSION_1 = Path(__file__).parent / "field-v1.safetensors"
GRID = cn.HashGrid(n_levels=3, log2_hashmap_size=5, base_resolution=2, max_resolution=9, include_input=True)
NETWORK = cn.MLP(4, 1, cn.Softplus(100), bias=True)
X = np.array([[0.1, 0.7], [0.55, 0.3]], np.float32)


def small(device=CPU, **options):
    return cn.Field(2, 1, GRID, NETWORK, device=device, **options)


def assert_same(actual, expected):
    assert actual._config() == expected._config()
    assert (actual.max_level, actual.metadata) == (expected.max_level, expected.metadata)
    np.testing.assert_array_equal(actual.params.numpy(), expected.params.numpy(), strict=True)


def test_assigning_parameters_copies_in_place(device):
    field = small(device)
    params, view, values = field.params, field.views()["grid0.level0"], np.arange(field.n_params, dtype=np.float32)
    field.params = values
    values[:] = 0
    field.params += 1
    assert field.params is params
    np.testing.assert_array_equal(view.numpy(), 129 + np.arange(16).reshape(8, 2))


def test_parameters_of_another_size_are_refused_naming_both():
    field = small()
    before = field.params.numpy()
    with pytest.raises(
        ValueError, match=rf"expected {field.n_params} parameters in one axis, got 1,024 of shape \(1024,\)"
    ):
        field.params = np.zeros(1024)
    with pytest.raises(ValueError, match="got 1 of shape"):
        field.params = 0.0
    with pytest.raises(TypeError, match="got None"):
        field.params = None
    np.testing.assert_array_equal(field.params.numpy(), before)


def test_views_can_be_written_and_differentiated():
    field = small()
    assert {name: view.shape for name, view in field.views().items()} == {
        "layer0.weight": (4, 16), "layer1.weight": (1, 4), "layer0.bias": (4,), "layer1.bias": (1,),
        "grid0.level0": (8, 2), "grid0.level1": (32, 2), "grid0.level2": (32, 2),
    }  # fmt: skip
    before = field(X).numpy()
    field.views()["layer1.bias"][...] = 2
    np.testing.assert_allclose(field(X).numpy(), before + 2, rtol=1e-6)
    gradient = cn.grad(lambda params: cn.sum(field.views(params)["grid0.level1"] ** 2))(field.params).numpy()
    expected = np.zeros_like(gradient)
    expected[144:208] = 2 * field.params.numpy()[144:208]
    np.testing.assert_array_equal(gradient, expected)


def test_a_large_table_goes_to_the_gpu_in_pieces(gpu, monkeypatch):
    expected = small(precision="float64")
    monkeypatch.setattr(field_module, "_ONE_UPLOAD", 10)
    monkeypatch.setattr("cupynn.fields.encodings.base.PIECE_SIZE", 50)
    assert_same(small(gpu, precision="float64"), expected)


def test_max_level_is_checked():
    with pytest.raises(ValueError, match="max_level must be a number from 0 to 128, got nan"):
        small().max_level = float("nan")
    bare = cn.Field(2, 1, None, NETWORK, device=CPU)
    assert bare.max_level is None
    with pytest.raises(ValueError, match="has no grid"):
        bare.max_level = 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_survives_copies_and_files(gpu, tmp_path, deterministic):
    field, path = small(deterministic=deterministic), tmp_path / "field.safetensors"
    field.save(path)
    for duplicate in pickle.loads(pickle.dumps(field)), copy.copy(field), field.to(gpu), cn.load(path, gpu):
        assert duplicate.deterministic is deterministic


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda field: pickle.loads(pickle.dumps(field))])
def test_copies_are_equal_and_independent(device, duplicate):
    field = small(device, seed=5)
    field.max_level, field.metadata = 2, {"steps": [1]}
    other = duplicate(field)
    assert_same(other, field)
    other.params, other.max_level = np.zeros(field.n_params), 1
    other.metadata["steps"].append(2)
    assert field.params.numpy().any() and field._max_level.item() == 2 and field.metadata == {"steps": [1]}


def test_a_field_moves_between_devices(gpu):
    field = small(precision="float32")
    field.max_level = 1
    moved = field.to(gpu)
    assert field.to("cpu") is field and field.device is CPU
    assert moved.device is moved.params.device is moved._max_level.device is gpu
    assert_same(moved.to(CPU), field)
    assert_same(
        cn.Field._from_config(json.loads(json.dumps(field._config())), gpu, field.params), small(precision="float32")
    )


def test_descriptions_name_the_parts():
    text, page = repr(small()), small()._repr_html_()
    assert text.startswith("Field(2, 1, encoding=HashGrid(n_levels=3, ") and "Softplus(beta=100.0)" in text
    assert text.endswith("device='cpu', n_params=277)")
    assert "<td>grid0.level2</td><td>32 × 2</td><td>64</td>" in page and "hashed" in page


@pytest.mark.parametrize("seed", range(25))
def test_any_field_survives_its_file(seed, tmp_path):
    field = cn.Field(*random_config(seed), precision=["bfloat16", "float64"][seed % 2], seed=seed, device=CPU)
    field.save(tmp_path / "field.safetensors")
    loaded = cn.load(tmp_path / "field.safetensors", device="cpu")
    assert_same(loaded, field)
    x = np.random.default_rng(seed).random((3, field.n_input_dims))
    np.testing.assert_array_equal(loaded(x).numpy(), field(x).numpy())


def test_max_level_and_metadata_are_saved_and_kept(device, tmp_path):
    field, first, second = small(device), tmp_path / "first", str(tmp_path / "größe 2.safetensors")
    field.max_level = 1
    field.save(first, {"centre": np.array([1.0, 2.0]), "scale": np.float32(0.5), "name": "größe"})
    loaded = cn.load(first, device)
    assert loaded.device is device and loaded._max_level.item() == loaded.max_level == 1
    assert loaded.metadata == {"centre": [1, 2], "scale": 0.5, "name": "größe"}
    loaded.save(second)
    assert first.read_bytes() == Path(second).read_bytes()
    loaded.params = np.zeros(field.n_params)
    assert cn.load(first, CPU).params.numpy().any()
    (tmp_path / "plain").touch()
    assert first.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_file_of_version_1_opens():
    field = cn.load(VERSION_1, CPU)
    assert field._config() == small()._config() and field.max_level == 2
    np.testing.assert_allclose(field(field.metadata["x"]).numpy(), field.metadata["y"], rtol=1e-5)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "field.safetensors"
    small().save(path)

    def fill_the_disk(tensors, partial, metadata):
        Path(partial).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(ValueError, match="field.safetensors: its metadata is not JSON-able.* type set"):
        small(seed=1).save(path, {"tags": {1}})
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        small().save(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        small().save(tmp_path / "missing" / "field.safetensors")
    monkeypatch.setattr("safetensors.numpy.save_file", fill_the_disk)
    with pytest.raises(OSError, match="cannot save .*field.safetensors: No space left"):
        small(seed=1).save(path)
    assert os.listdir(tmp_path) == [path.name]
    assert_same(cn.load(path, CPU), small())


def rewritten(tensors=None, config=None, **changes):
    def write(path):
        with safe_open(VERSION_1, "numpy") as file:
            header, params = json.loads(file.metadata()["cupynn"]), file.get_tensor("params")
        header = header | {"config": header["config"] | (config or {})} | changes
        save_file({"params": params} if tensors is None else tensors, path, {"cupynn": json.dumps(header)})

    return write


def with_bytes(change):
    return lambda path: path.write_bytes(change(VERSION_1.read_bytes()))


HUGE_GRID = {"otype": "HashGrid", "log2_hashmap_size": 28, "base_resolution": 65536}
DAMAGE = {
    "is empty": with_bytes(lambda data: b""),
    "cut off or damaged at 100 bytes": with_bytes(lambda data: data[:100]),
    "cut off or damaged": with_bytes(lambda data: data[:-1]),
    "cut off or damaged at": with_bytes(lambda data: struct.pack("<Q", 2**62) + data[8:]),
    "not a safetensors file": with_bytes(lambda data: pickle.dumps({"params": [1.0]})),
    "Git LFS pointer": with_bytes(lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
    "cupynn did not write": lambda path: save_file({"params": np.zeros(3)}, path),
    "header is damaged": lambda path: save_file({"a": np.zeros(1)}, path, {"cupynn": "[" * 100_000}),
    "header must be a JSON object": lambda path: save_file({"a": np.zeros(1)}, path, {"cupynn": "[]"}),
    "lacks 'config'": lambda path: files.write(path, "field", 1, {}, {"a": np.zeros(1)}),
    "holds a checkpoint, not a field": rewritten(format="checkpoint"),
    "version is 3, and this cupynn reads up to 2": rewritten(version=3),
    "version must be an integer": rewritten(version="1"),
    "'metadata' must be of type dict": rewritten(metadata=[]),
    "max_level must be a number": rewritten(max_level=-1),
    "config must be a dict with the keys": rewritten(config={"code": "import os"}),
    "activation must be one of": rewritten(config={"network": {"activation": "ReLU); trap("}}),
    r"shape \(8589934\d+,\), but it is F32 of shape \(277,\)": rewritten(
        config={"encoding": HUGE_GRID, "network": {"n_neurons": 4}}
    ),
    "lacks the tensor 'params'": rewritten(tensors={"weights": np.zeros(277, np.float32)}),
    "to be F32 of shape .* but it is F16": rewritten(tensors={"params": np.zeros(277, np.float16)}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name_and_cause_without_allocating(cause, tmp_path):
    path = tmp_path / "bad.safetensors"
    DAMAGE[cause](path)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot load .*bad.safetensors: .*{cause}"):
            cn.load(path, CPU)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere.safetensors"):
        cn.load(tmp_path / "nowhere.safetensors", CPU)


def test_any_value_in_any_key_of_a_config_is_accepted_or_refused_cleanly():
    odd_values = [None, True, -1, 0, 3, 2**70, 0.5, 1e300, float("nan"), "", "Sum", [], [{}], [1], {}, {"otype": []}]

    def holders(value):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield value, key
                yield from holders(value[key])

    encoding = cn.Composite([cn.NRC(n_dims_to_encode=8), cn.Identity(n_dims_to_encode=1), GRID])
    config = cn.Field(11, 1, encoding, cn.MLP(4, 2, cn.Sine(), skips=[1]), device=CPU)._config()
    refused = 0
    for holder, key in list(holders(config)):
        original = holder[key]
        for holder[key] in odd_values:
            try:
                cn.Field._unplaced(config)
            except ValueError:
                refused += 1
        holder[key] = original
    assert refused > 500


def test_importing_cupynn_does_not_import_safetensors():
    code = "import sys, cupynn; cupynn.Field; sys.exit('safetensors' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(cn.__file__).parents[1]).returncode == 0


@pytest.mark.gpu
@pytest.mark.large
def test_the_last_level_of_more_than_2_to_the_31_parameters_gets_its_gradient(gpu):
    """It takes 18 GB."""
    grid = cn.HashGrid(
        n_levels=17, n_features_per_level=8, log2_hashmap_size=24, base_resolution=256, per_level_scale=1.2
    )
    field, x = cn.Field(3, None, grid, device=gpu), np.random.default_rng(0).random((1000, 3))
    assert 0.99e-4 < float(cn.max(field.params[-(2**20) :])) <= 1e-4
    gradient = cn.grad(lambda params: cn.sum(field(x, params)[:, -8:]))(field.params)
    assert float(cn.sum(gradient[-(2**27) :])) == pytest.approx(8000, rel=1e-4)
    assert float(cn.max(gradient[: -(2**27)])) == 0
