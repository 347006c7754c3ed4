"""instant-ngp's configs, losses and snapshots."""

import gzip
import json

import msgpack
import numpy as np
import pytest

import cupynn as cn
from cupynn.training.files.config import plain_config, read_config

GRID = {"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 8, "base_resolution": 8}
BASE = {
    "encoding": GRID,
    "network": {"n_neurons": 16, "n_hidden_layers": 1},
    "optimizer": {"otype": "Ema", "decay": 0.9, "nested": {"otype": "Adam", "beta1": 0.8}},
}


@pytest.fixture
def saved(tmp_path):
    def save(name, **config):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
        return tmp_path / name

    save("base.json", **BASE)
    return save


def test_parents_merge_key_by_key(saved):
    saved("a/middle.json", parent="../base.json", optimizer={"decay": None, "nested": {"learning_rate": 0.5}})
    config = read_config(saved("a/child.json", parent="middle.json", encoding={"otype": "OneBlob", "n_bins": 4}))
    optimizer = {"otype": "Ema", "nested": {"otype": "Adam", "beta1": 0.8, "learning_rate": 0.5}}
    assert config == {**BASE, "encoding": {"otype": "OneBlob", "n_bins": 4}, "optimizer": optimizer}
    for parent, cause in ("loop.json", "loop"), ("gone.json", "gone.json is not a file"), (3, "name of a file"):
        with pytest.raises(ValueError, match=f"loop.json: .*{cause}"):
            read_config(saved("loop.json", parent=parent))


def test_a_missing_scale_is_derived_only_on_request_or_for_a_file_that_tcnn_cannot_read(saved, tmp_path):
    with pytest.warns(UserWarning, match="tiny-cuda-nn's default.*instant_ngp=True"):
        assert plain_config(tmp_path / "base.json", 3, False) == BASE
    assert plain_config(tmp_path / "base.json", 2, True, finest=72)["encoding"]["per_level_scale"] == pytest.approx(3)
    for path in saved("a.json", parent="base.json"), saved("b.json", **BASE, rgb_network={}):
        with pytest.warns(UserWarning) as said:
            config = plain_config(path, 3, False)
        assert config == {**BASE, "encoding": {**GRID, "per_level_scale": pytest.approx(16)}}
        assert "as in instant-ngp" in str(said[-1].message)


@pytest.mark.parametrize("name", ["Huber", "SmoothL1", "LogL1"])
def test_losses_and_their_slopes(name, device):
    field = cn.Field(1, 1, network=cn.MLP(16, 0), precision="float32", device=device)
    field.params = np.zeros(field.n_params)
    x, errors = np.ones((4, 1)), np.array([-2, -0.05, 0.02, 0.3])
    value = cn.Trainer(field, name, cn.optimizers.SGD(1.0, l2_reg=0)).step(x, -errors)
    if name == "LogL1":
        values, slopes = np.log(1 + abs(errors)), np.sign(errors) / (1 + abs(errors))
    else:
        values, slopes = [0.39, 0.0025, 0.0004, 0.05], [-0.2, -0.1, 0.04, 0.2]
    assert (float(value), field.params.numpy()[0]) == pytest.approx((np.mean(values), -np.mean(slopes)), rel=1e-4)


def test_ingp(tmp_path):
    trainer, path = cn.Trainer.from_config(BASE, 2, 1, device="cpu"), tmp_path / "a.ingp"
    weights = np.linspace(0, 1, trainer.model.n_params).astype("<f2")
    snapshot = {"mode": "Image", "params_type": "__half", "params_binary": weights.tobytes()}
    path.write_bytes(gzip.compress(msgpack.packb({**BASE, "snapshot": snapshot})))
    trainer.load_snapshot(path)
    np.testing.assert_array_equal(trainer.model.params.numpy(), weights)
    nerf = gzip.compress(msgpack.packb({**BASE, "snapshot": {**snapshot, "mode": "Nerf"}}))
    for data, cause in (nerf, "snapshot of a NeRF"), (nerf[:-20], "cut off"):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"a.ingp: .*{cause}"):
            trainer.load_snapshot(path)
