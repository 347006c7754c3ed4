"""A damaged file is read, or refused with a `ValueError` that names it. `FUZZ_ROUNDS=50000` searches further."""

import copy
import json
import os
import random
import struct

import msgpack
import pytest

import cupynn as cn
from cupynn import optimizers
from tests.training.support import golden_field

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**53, 2**64 - 1, 10**400, 0.5, -0.0, 1e-45, 3e38, 1e300, float("nan")]
ODD_VALUES += [float("inf"), "", "1", "\ud800", "ReLU", "Composite", "Shampoo", "float64", "0); trap(", "F64", "BF16"]
ODD_VALUES += [[], [0], [[]], [{}], [2**62, 4], {}, {"otype": []}, {"bytes": [256]}]

OPTIMIZER = optimizers.EMA(
    optimizers.Batched(
        optimizers.Composite(
            [optimizers.Average(optimizers.Novograd(), 2), optimizers.ExponentialDecay(optimizers.Lookahead())],
            [512, 100],
        ),
        2,
    )
)
CONFIG = {
    "encoding": {
        "otype": "Composite",
        "nested": [
            {"otype": "HashGrid", "n_dims_to_encode": 1, "n_levels": 2, "log2_hashmap_size": 4, "per_level_scale": 2},
            {"otype": "OneBlob", "n_dims_to_encode": 1, "n_bins": 4, "cupynn": {"formulas": "clean"}},
            {"otype": "Identity", "scale": 2, "offset": 1},
        ],
    },
    "network": {
        "n_neurons": 4,
        "n_hidden_layers": 1,
        "activation": "Softplus",
        "cupynn": {"beta": 5, "bias": True, "skips": [1], "weight_norm": True, "init": "sphere"},
    },
    "loss": {"otype": "L2"},
    "optimizer": {
        "otype": "Composite",
        "nested": [
            {"otype": "Adam", "n_params_to_optimize": 9, "learning_rate": 0.1, "beta2": 0.9, "epsilon": 1e-9},
            {"otype": "Shampoo", "n_params_to_optimize": 130, "identity": 0.5, "beta3": 0.5},
            {
                "otype": "ExponentialDecay",
                "n_params_to_optimize": 9,
                "decay_base": 0.5,
                "decay_start": 0,
                "nested": {"otype": "Batched", "batch_size_multiplier": 1, "nested": {"otype": "SGD", "l2_reg": 0}},
            },
        ],
    },
}


def places(tree):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def mutated(tree, rng):
    """With one entry dropped, or replaced by an odd value or by another entry."""
    tree = copy.deepcopy(tree)
    (holder, key), (other, other_key) = rng.choices(list(places(tree)), k=2)
    if rng.random() < 0.1:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice([*ODD_VALUES, *[other[other_key]] * 5]))
    return tree


def scrambled(data, rng):
    start = rng.randrange(min(len(data), rng.choice([16, 2000, len(data)])))
    return data[:start] + rng.randbytes(rng.choice([0, 1, 1, 8])) + data[start + rng.choice([1, 1, 8, len(data)]) :]


def mutated_json(data, rng):
    return json.dumps(mutated(json.loads(data), rng)).encode()


def mutated_msgpack(data, rng):
    try:
        return msgpack.packb(mutated(msgpack.unpackb(data), rng))
    except (OverflowError, UnicodeError):  # It has no form for this value.
        return data


def mutated_safetensors(data, rng):
    end = 8 + struct.unpack_from("<Q", data)[0]
    index = json.loads(data[8:end])
    if rng.random() < 0.2:
        index = mutated(index, rng)
    else:
        index["__metadata__"]["cupynn"] = mutated_json(index["__metadata__"]["cupynn"], rng).decode()
    text = json.dumps(index).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def step(trainer):
    field = trainer.model
    trainer.step([[0.3] * field.n_input_dims], [[0.5] * field.n_output_dims])


def new_trainer():
    trainer = cn.Trainer(golden_field("cpu"), "L2", OPTIMIZER)
    trainer.learning_rate = cn.CosineDecay(0.1, 0.01, 9, warmup=1)
    step(trainer)
    return trainer


def load_and_step(method):
    def read(path):
        trainer = new_trainer()
        getattr(trainer, method)(path)
        return lambda: (step(trainer), trainer.learning_rate, trainer.inference_model())

    return read


def read_config(path):
    trainer = cn.Trainer.from_config(path, 3, 1, device="cpu")
    return lambda: step(trainer)


def read_field(path):
    field = cn.load(path, "cpu")
    return lambda: (field([0.3] * field.n_input_dims), repr(field))


# How to write one, how to damage its structure, and how to read it, which gives a function that uses what was read.
FORMATS = {
    "config": (lambda path: path.write_text(json.dumps(CONFIG)), mutated_json, read_config),
    "field": (
        lambda path: cn.Trainer.from_config(CONFIG, 3, 1, device="cpu").model.save(path),
        mutated_safetensors,
        read_field,
    ),
    "checkpoint": (lambda path: new_trainer().save(path), mutated_safetensors, load_and_step("load")),
    "snapshot": (lambda path: new_trainer().save_snapshot(path), mutated_msgpack, load_and_step("load_snapshot")),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Scrambled weights overflow.
@pytest.mark.parametrize("kind", FORMATS)
def test_damaged_files(kind, tmp_path):
    (write, mutate, read), path, refused = FORMATS[kind], tmp_path / "damaged", 0
    write(path)
    original = path.read_bytes()
    read(path)()
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        path.write_bytes((scrambled if seed % 4 == 0 else mutate)(original, rng))
        try:
            use = read(path)
        except ValueError as error:
            assert str(path) in str(error), seed
            refused += 1
        else:
            use()
    assert ROUNDS / 4 < refused < ROUNDS
