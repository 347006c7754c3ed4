import json

import msgpack
import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from tests import golden
from tests.golden import relative_error
from tests.training.support import golden_field

SNAPSHOT = golden.FOLDER / "snapshot.msgpack"
ARRAYS = golden.load("training")
BATCH = ARRAYS["x"], ARRAYS["target"]


def make(optimizer=None, device=CPU):
    return cn.Trainer(golden_field(device), "L2", optimizer or cn.Adam(0.01))


def unpack(path):
    return msgpack.unpackb(path.read_bytes())


def test_the_recorded_snapshot_comes_in_and_goes_out_again(device, tmp_path):
    trainer = make(device=device)
    trainer.load_snapshot(SNAPSHOT)
    assert relative_error(trainer.model(ARRAYS["x"]).numpy(), ARRAYS["snapshot_prediction"]) < 5e-4
    assert trainer.steps == 50
    trainer.save_snapshot(tmp_path / "out.msgpack")
    theirs, ours = unpack(SNAPSHOT), unpack(tmp_path / "out.msgpack")
    weights = np.frombuffer(theirs["params_binary"], "<f2").astype("<f4").tobytes()
    theirs["optimizer"]["base_learning_rate"] = pytest.approx(0.01)
    assert ours == theirs | {"params_type": "float", "params_binary": weights}


ADAM_KEYS = {
    "current_step",
    "base_learning_rate",
    "first_moments_binary",
    "second_moments_binary",
    "param_steps_binary",
}
KEYS = {
    "adam": ADAM_KEYS,
    "sgd": {"current_step", "learning_rate"},
    "novograd": {"current_step", "base_learning_rate", "first_moments_binary", "per_layer_second_moments_binary"},
    "ema": {"nested", "weights_ema_binary"},
    "average": {"nested", "weights_samples_binary", "weights_average_binary"},
    "batched": {"nested", "current_step", "averaged_gradients_binary", "averaged_gradients_half_binary"},
    "lookahead": {"nested", "weights_lookahead_binary"},
    "exponential_decay": {"nested", "learning_rate", "learning_rate_factor"},
    "composite": {"nested", "base_learning_rates", "learning_rate_factor"},
}


@pytest.mark.parametrize("steps", [0, 7])
@pytest.mark.parametrize("key", KEYS)
def test_each_optimizer_goes_on_from_its_snapshot(key, steps, tmp_path):
    config, path = golden.TRAINING["optimizers"][key], tmp_path / "out.msgpack"
    trainer, resumed = make(config), make(config)
    trainer.model.params = ARRAYS["params"]
    trainer.fit(steps, BATCH, progress=False)
    trainer.save_snapshot(path)
    node = unpack(path)["optimizer"]
    assert set(node) == KEYS[key]
    if key == "exponential_decay":
        assert (node["learning_rate"], node["learning_rate_factor"]) == (0.01, 0.25 if steps else 1)
    resumed.fit(2, BATCH, progress=False)
    resumed.load_snapshot(path)
    trainer.model.params = start = trainer.inference_model().params.numpy()  # A snapshot has no other weights.
    for each in trainer, resumed:
        each.fit(3, BATCH, progress=False)
    moved = [each.inference_model().params.numpy() - start for each in (resumed, trainer)]
    kept = slice(512 if key == "novograd" else None)  # Its snapshot has no second moments for the tables.
    assert relative_error(moved[0][kept], moved[1][kept]) < 0.02
    assert resumed.steps == steps + 3


def test_json_text_and_missing_optional_keys(tmp_path):
    snapshot = unpack(SNAPSHOT)
    del snapshot["params_type"], snapshot["optimizer"]["param_steps_binary"]
    text = json.dumps(snapshot, default=lambda data: {"bytes": list(data), "subtype": None})
    (tmp_path / "text.json").write_text(text, "utf-8-sig")
    trainer = make()
    trainer.load_snapshot(tmp_path / "text.json")
    assert trainer.model.params.numpy().astype("<f2").tobytes() == snapshot["params_binary"]


def test_weights_alone_restart_the_optimizer(tmp_path):
    trainer = make(cn.optimizers.EMA(cn.optimizers.Shampoo()))
    trainer.fit(2, BATCH, progress=False)
    trainer.load_snapshot(SNAPSHOT, optimizer=False)
    assert trainer.steps == 0 and not any(memory.any() for memory in trainer._nest.state().values())
    assert trainer.inference_model().params.numpy().astype("<f2").tobytes() == unpack(SNAPSHOT)["params_binary"]
    with pytest.raises(ValueError, match="Shampoo's state; pass optimizer=False"):
        trainer.save_snapshot(tmp_path / "out")
    trainer.save_snapshot(tmp_path / "out", optimizer=False)
    assert "optimizer" not in unpack(tmp_path / "out")


def changed(**changes):
    return msgpack.packb(unpack(SNAPSHOT) | changes)


DAMAGE = {
    "is empty": b"",
    "cut off": SNAPSHOT.read_bytes()[:-9],
    "no 'params_binary'": msgpack.packb([1]),
    "params_type must be one of": changed(params_type="double"),
    "expected 672 values in 'params_binary', but it has 5": changed(params_binary=bytes(10)),
    "must be binary data": changed(params_binary={"bytes": [300]}),
    "not finite": changed(params_binary=b"\xff" * 1344),
    "lacks 'base_learning_rate'; optimizer=False": changed(optimizer={"current_step": 1, "learning_rate": 1}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_snapshot_names_the_file_and_the_cause_and_changes_nothing(cause, tmp_path):
    (tmp_path / "bad.msgpack").write_bytes(DAMAGE[cause])
    trainer = make()
    with pytest.raises(ValueError, match=f"bad.msgpack: .*{cause}"):
        trainer.load_snapshot(tmp_path / "bad.msgpack")
    np.testing.assert_array_equal(trainer.model.params.numpy(), golden_field(CPU).params.numpy())


def test_models_that_a_snapshot_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="holds one field"):
        cn.Trainer(cn.ones(3, device=CPU), cn.sum).save_snapshot(tmp_path / "out")
    with pytest.raises(ValueError, match="no biases"):
        cn.Trainer(cn.Field(2, 1, None, cn.MLP(bias=True), device=CPU), "L2").load_snapshot(SNAPSHOT)
