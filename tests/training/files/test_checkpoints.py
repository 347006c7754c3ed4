import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import cupynn as cn
from cupynn import optimizers
from cupynn.runtime.device import CPU
from tests.golden import relative_error
from tests.training.support import golden_field

VERSION_1 = Path(__file__).parents[1] / "checkpoint_v1.safetensors"
ADAM = cn.Adam(cn.CosineDecay(0.01, 0.001, 12, warmup=2))
EVERYTHING = optimizers.EMA(
    optimizers.Batched(
        optimizers.Composite(
            [
                optimizers.Shampoo(0.01),
                optimizers.Average(optimizers.Novograd(0.01), 3),
                optimizers.Lookahead(optimizers.ExponentialDecay(ADAM, 0.5, 1, 2), n_steps=2),
            ],
            [256, 256, 163],
        ),
        2,
    )
)


def loss(model):
    x = cn.random.uniform(size=(32, 2), device=model["gain"].device)
    return cn.mean((model["field"](x) * model["gain"] - x[:, :1]) ** 2)


def make(device, optimizer=ADAM, seed=1337):
    cn.random.seed(seed)
    return cn.Trainer({"field": golden_field(device, seed=seed), "gain": cn.ones(3, device=device)}, loss, optimizer)


def flat(model):
    return np.concatenate([model["field"].params.numpy(), model["gain"].numpy()])


def first_half(trainer):
    trainer.fit(3, progress=False)
    trainer.model["field"].max_level = 1
    trainer.learning_rate = cn.CosineDecay(0.02, 0.01, 9)
    trainer.fit(2, progress=False)


def outcome(trainer):
    history = trainer.fit(6, progress=False)
    return np.concatenate([history, flat(trainer.model), flat(trainer.inference_model())])


@pytest.mark.parametrize("optimizer", [ADAM, EVERYTHING], ids=["adam", "everything"])
def test_resuming_is_exact_and_moves_between_devices(gpu, optimizer, tmp_path):
    path = tmp_path / "run.safetensors"
    for source, other in (gpu, CPU), (CPU, gpu):
        unbroken = make(source, optimizer)
        first_half(unbroken)
        unbroken.save(path, {"note": [1, "two"]})
        expected = outcome(unbroken)
        for device in source, other:
            resumed = make(device, optimizer, seed=5)
            resumed.fit(3, progress=False)  # Its recorded step must follow the load.
            assert resumed.load(path) == cn.Trainer.read_metadata(path) == {"note": [1, "two"]}
            assert (resumed.steps, resumed.model["field"].max_level) == (5, 1)
            # A GPU adds gradients in no fixed order.
            assert relative_error(outcome(resumed), expected) <= (0 if device is source is CPU else 1e-3)


def test_every_bit_of_the_state_comes_back(device, tmp_path):
    def contents(trainer):
        trainer.save(tmp_path / "run")
        with safetensors.safe_open(tmp_path / "run", "numpy") as file:
            return file.metadata(), {name: file.get_tensor(name).tobytes() for name in file.keys()}

    trainer = make(device, EVERYTHING)
    first_half(trainer)
    saved = contents(trainer)
    other = make(device, EVERYTHING, seed=5)
    other.load(tmp_path / "run")
    assert contents(other) == saved


def test_a_killed_run_ends_where_an_unbroken_one_does(tmp_path):
    script = (
        "import os, signal, sys; from tests.training.files.test_checkpoints import *;"
        "trainer = make('cpu'); first_half(trainer); trainer.save(sys.argv[1]); trainer.step();"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL); trainer.save(sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "run"], cwd=Path(__file__).parents[3])
    assert killed.returncode == -signal.SIGKILL
    unbroken = make(CPU)
    first_half(unbroken)
    expected = outcome(unbroken)
    resumed = make(CPU, seed=5)
    resumed.load(tmp_path / "run")
    np.testing.assert_array_equal(outcome(resumed), expected)


def test_a_resumed_run_keeps_its_own_schedule_unless_one_was_assigned(tmp_path):
    trainer = make(CPU)
    trainer.fit(5, progress=False)
    trainer.save(tmp_path / "run")
    longer = make(CPU, cn.Adam(cn.CosineDecay(0.01, 0, 10), beta2=0.99999))
    longer.learning_rate = 7
    longer.load(tmp_path / "run")
    assert longer.learning_rate == pytest.approx(0.005)


def test_version_1_still_loads():
    trainer, tensors = make(CPU, seed=5), safetensors.numpy.load_file(VERSION_1)
    assert trainer.load(VERSION_1) == {"note": "version 1"}
    np.testing.assert_array_equal(trainer.model["field"].params.numpy(), tensors["model.field"])
    resumed = outcome(trainer)
    unbroken = make(CPU)
    first_half(unbroken)
    assert relative_error(resumed, outcome(unbroken)) < 1e-3


def rewrite(path, without=None, **changes):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        header = json.loads(file.metadata()["cupynn"]) | changes
        tensors = {name: file.get_tensor(name) for name in file.keys() if name != without}
    safetensors.numpy.save_file(tensors, path, {"cupynn": json.dumps(header)})


DAMAGE = {
    "is empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(VERSION_1.read_bytes()[:-10]),
    "not a safetensors file": lambda path: path.write_bytes(b"PK\3\4" + bytes(100)),
    "cupynn did not write": lambda path: safetensors.numpy.save_file({"a": np.zeros(1)}, path),
    "holds a field, not a checkpoint": lambda path: golden_field(CPU).save(path),
    "version is 2.*upgrade": lambda path: rewrite(path, version=2),
    "lacks the tensor 'random'": lambda path: rewrite(path, without="random"),
    "skipped_steps must be": lambda path: rewrite(path, skipped_steps=6),
    "max_level must be": lambda path: rewrite(path, max_levels={"field": "all"}),
    "CosineDecay's final": lambda path: rewrite(path, learning_rate={"initial": 1}),
    r'optimizer\[0\].otype is "SGD", and this one\'s is "Adam"': lambda path: make(CPU, optimizers.SGD()).save(path),
    "model.field is missing": lambda path: cn.Trainer({"gain": cn.ones(3, device=CPU)}, loss).save(path),
    "model.field.network is missing": lambda path: rewrite(
        path, model={"field": golden_field(CPU)._config() | {"network": None}}
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_checkpoint_names_the_file_and_the_cause_and_changes_nothing(cause, tmp_path):
    DAMAGE[cause](tmp_path / "bad.safetensors")
    trainer = make(CPU, seed=5)
    before = flat(trainer.model)
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{cause}"):
        trainer.load(tmp_path / "bad.safetensors")
    np.testing.assert_array_equal(flat(trainer.model), before)
    assert (trainer.steps, trainer.model["field"].max_level) == (0, 2)


def test_a_failed_save_leaves_the_previous_checkpoint_whole(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half of it")
        raise OSError(28, os.strerror(28))

    trainer, path = make(CPU), tmp_path / "run"
    trainer.save(path)
    saved = path.read_bytes()
    trainer.step()
    with pytest.raises(ValueError, match="not JSON-able"):
        trainer.save(path, {"function": loss})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="cannot save .*run: No space"):
        trainer.save(path)
    assert path.read_bytes() == saved and list(tmp_path.iterdir()) == [path]
