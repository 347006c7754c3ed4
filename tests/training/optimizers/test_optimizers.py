"""The optimizers alone, fed with gradients: against tiny-cuda-nn's recordings and against plain float64."""

import numpy as np
import pytest

from cupynn.fields.encodings import HashGrid
from cupynn.fields.spec.config import MLP
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.device import CPU
from cupynn.training import optimizers
from cupynn.training.optimizers.base import as_optimizer
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.schedules import CosineDecay
from cupynn.training.optimizers.spans import Group, field_groups
from tests import golden
from tests.golden import relative_error
from tests.training.optimizers.formulas import formula
from tests.training.support import put

# A field's matrices, a table that ends off any vector, and a bias; then a plain array.
LAYERS = [
    ("matrix", slice(0, 35), (7, 5)),
    ("matrix", slice(35, 77), (6, 7)),
    ("table", slice(77, 1090), None),
    ("table", slice(1090, 2403), None),
    ("bias", slice(2403, 2410), None),
    ("array", slice(2410, 2413), None),
]
SIZE, FIELD_SIZE = 2413, 2410


class Run:
    def __init__(self, optimizer, device, parameters):
        self.device = device
        self.weights = {name: device.upload(values) for name, (values, _) in parameters.items()}
        flat = {name: (self.weights[name], groups) for name, (_, groups) in parameters.items()}
        self.nest = Nest(as_optimizer("optimizer", optimizer), device, flat)
        self.loss = device.zeros((), self.nest.clock.dtype)

    def step(self, gradient):
        for memory in self.nest.gradients.values():
            put(self.device, memory, gradient[: memory.size])
            gradient = gradient[memory.size :]
        self.nest.clock.next_cell()
        self.nest.step(self.loss)
        assert not any(self.device.download(buffer).any() for buffer in self.nest.buffers)

    def params(self):
        return np.concatenate([self.device.download(memory) for memory in self.weights.values()])

    def inference(self):
        applied = self.nest.applied_steps()
        parts = [weights if applied >= after else span.weights for span, weights, after in self.nest.sources()]
        return np.concatenate([self.device.download(part) for part in parts])


def mixed_run(optimizer, device, weights):
    kinds = {"matrix": "network", "bias": "network", "table": "table"}
    groups = [Group(kinds[kind], part.start, part.stop, shape[0] if shape else 0) for kind, part, shape in LAYERS[:-1]]
    parameters = {
        "field": (weights[:FIELD_SIZE], tuple(groups)),
        "array": (weights[FIELD_SIZE:], (Group("array", 0, 3),)),
    }
    return Run(optimizer, device, parameters)


def array_run(optimizer, device, weights):
    return Run(optimizer, device, {"array": (weights, (Group("array", 0, weights.size),))})


def gradients(count, dtype=np.float32):
    """Of many sizes, with zeros alone and in runs."""
    rng = np.random.default_rng(1)
    values = rng.normal(size=(count, SIZE)) * 10 ** rng.uniform(-4, 0, SIZE)
    runs = np.repeat(rng.random((count, SIZE // 6 + 1)) < 0.7, 6, axis=1)[:, :SIZE]
    runs[0] = True
    values[1:] *= rng.random((count - 1, SIZE)) < 0.7
    return (values * runs).astype(dtype)


def initial(dtype=np.float32):
    return np.random.default_rng(0).uniform(-0.5, 0.5, SIZE).astype(dtype)


@pytest.mark.parametrize("key", golden.TRAINING["optimizers"])
def test_recordings(device, key):
    config, arrays = golden.TRAINING["optimizers"][key], golden.load("training")
    model = build_model(2, 3, golden.TRAINING["encoding"], golden.TRAINING["network"])
    start = arrays["params"].astype(np.float32)
    run = Run(config, device, {"params": (start, field_groups(model))})
    layers = [("matrix", slice(0, 256), None), ("matrix", slice(256, 512), None)]
    layers += [("table", slice(512, 544), None), ("table", slice(544, 672), None)]
    oracle, expected = formula(config, layers), start.astype(np.float64)
    for step, gradient in enumerate(arrays["gradients"], 1):
        run.step(gradient)
        oracle.step(expected, gradient.astype(np.float64))
        assert relative_error(run.params(), expected) < 1e-6
        assert relative_error(run.inference(), oracle.inference(expected)) < 1e-6
        if step not in (1, 5, 12) or key == "novograd":  # Its recording has a sum that was never cleared.
            continue
        index = (1, 5, 12).index(step)
        rounds_to_half = key in ("batched", "lookahead")
        assert relative_error(run.params() - start, arrays[f"params_{key}"][index] - start) < (
            3e-3 if rounds_to_half else 5e-5
        )
        if key != "average":  # Its recording never loses the initial weights.
            assert relative_error(run.inference(), arrays[f"inference_{key}"][index]) < 1e-3


ADAM = {"otype": "Adam", "learning_rate": 0.01}
LOOKAHEAD = {"otype": "Lookahead", "alpha": 0.3, "n_steps": 2, "nested": ADAM}
DECAY = {"otype": "ExponentialDecay", "decay_base": 0.5, "decay_start": 1, "decay_interval": 2, "decay_end": 5}
CONFIGS = {
    "adam": ADAM,
    "adam_clipped": ADAM | {"clipping_magnitude": 0.4, "gradient_clipping_magnitude": 0.01, "beta1": 0, "l2_reg": 0.1},
    "adam_dense": ADAM | {"skip_zero_grad_non_matrix_params": False, "non_matrix_l2_reg": 0.01, "beta2": 0.99999},
    "adam_matrices": ADAM | {"optimize_non_matrix_params": False, "adabound": True},
    "adam_tables": ADAM
    | {"optimize_matrix_params": False, "relative_decay": 0.5, "non_matrix_learning_rate_factor": 3},
    "novograd": {
        "otype": "Novograd",
        "learning_rate": 0.1,
        "beta2": 0.5,
        "relative_decay": 0.1,
        "absolute_decay": 0.01,
    },
    "shampoo": {"otype": "Shampoo", "learning_rate": 0.01},
    "shampoo_plain": {
        "otype": "Shampoo",
        "learning_rate": 0.01,
        "cg_on_momentum": False,
        "frobenius_normalization": False,
        "relative_decay": 0.1,
    },
    "average": {"otype": "Average", "n_samples": 3, "nested": LOOKAHEAD},
    "ema_of_batched": {
        "otype": "EMA",
        "decay": 0.8,
        "nested": {"otype": "Batched", "batch_size_multiplier": 3, "nested": LOOKAHEAD},
    },
    "batched_twice": {
        "otype": "Batched",
        "batch_size_multiplier": 2,
        "nested": DECAY | {"nested": {"otype": "Batched", "batch_size_multiplier": 2, "nested": ADAM}},
    },
    "composite": {
        "otype": "EMA",
        "decay": 0.5,
        "nested": DECAY
        | {
            "nested": {
                "otype": "Composite",
                "nested": [
                    {"otype": "Shampoo", "learning_rate": 0.01, "n_params_to_optimize": 77},
                    DECAY | {"nested": LOOKAHEAD, "n_params_to_optimize": 2000},
                    {"otype": "SGD", "learning_rate": 0.1, "n_params_to_optimize": 334},
                ],
            }
        },
    },
}


@pytest.mark.parametrize(
    ("key", "dtype"),
    [*((key, "float32") for key in CONFIGS), *((key, "float64") for key in ("adam", "novograd", "composite"))],
)
def test_against_float64_with_spoiled_steps_between(device, key, dtype):
    start = initial(dtype)
    run, oracle, expected = (
        mixed_run(CONFIGS[key], device, start),
        formula(CONFIGS[key], LAYERS),
        start.astype(np.float64),
    )
    spoilers = {0: (0, np.nan), 2: (SIZE - 1, np.inf), 5: (1500, -np.inf), 7: (FIELD_SIZE - 1, np.finfo(dtype).max)}
    tolerance = 2e-5 if dtype == "float32" else 1e-10
    for index, gradient in enumerate(gradients(13, dtype)):
        if index in spoilers:
            spoiled, before = gradient.copy(), run.params()
            spoiled[spoilers[index][0]] = spoilers[index][1]
            run.step(spoiled)
            np.testing.assert_array_equal(run.params(), before)
        run.step(gradient)
        oracle.step(expected, gradient.astype(np.float64))
        assert relative_error(run.params() - start, expected - start) < tolerance
        assert relative_error(run.inference(), oracle.inference(expected)) < tolerance / 10
    np.testing.assert_allclose(run.params(), expected, atol=tolerance / 5)
    assert run.nest.clock.read() == (17, 4)


def test_shampoo_refreshes_its_roots_rarely_after_a_hundred_steps(device):
    config, layers = {"otype": "Shampoo"}, [("matrix", slice(0, 12), (4, 3))]
    start, rng = initial()[:12], np.random.default_rng(2)
    run = Run(config, device, {"field": (start, (Group("network", 0, 12, 4),))})
    oracle, expected = formula(config, layers), start.astype(np.float64)
    for gradient in rng.normal(size=(205, 12)).astype(np.float32):
        run.step(gradient)
        oracle.step(expected, gradient.astype(np.float64))
    assert relative_error(run.params() - start, expected - start) < 1e-4


def test_novograd_starts_a_level_when_its_gradient_does(device):
    run = mixed_run(optimizers.Novograd(0.1, beta1=0), device, initial())
    first, second = gradients(2)
    first[LAYERS[3][1]] = 0
    run.step(first)
    run.step(second)
    assert np.linalg.norm((run.params() - initial())[LAYERS[3][1]]) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("epsilon", [1e-15, 0])
def test_adam_with_tiny_and_huge_gradients(device, epsilon):
    gradient = np.float32(10.0 ** np.arange(-44, 19))
    run = array_run(optimizers.Adam(1.0, epsilon=epsilon), device, np.zeros_like(gradient))
    run.step(gradient)
    exact = gradient.astype(np.float64)
    exact /= exact + epsilon / np.sqrt(1e-3)
    sound = gradient >= (1e-30 if epsilon else 1e-12)
    np.testing.assert_allclose(-run.params()[sound], exact[sound], rtol=2e-4)
    assert np.all(np.abs(run.params()) <= 1.0001)


@pytest.mark.parametrize(("beta2", "counter", "last"), [(0.999, np.uint16, 65535), (0.99999, np.uint32, 65538)])
def test_adams_counters_saturate_only_where_that_changes_nothing(device, beta2, counter, last):
    run = array_run(optimizers.Adam(1.0, beta2=beta2), device, np.zeros(5, np.float32))
    state = run.nest.updates[0].state
    assert state["param_steps"].dtype == counter
    for name, value in ("param_steps", 65534), ("first_moments", 1), ("second_moments", 1):
        put(device, state[name], np.full(5, value))
    for _ in range(4):
        run.step(np.ones(5))
    assert device.download(state["param_steps"]).tolist() == [last] * 5
    np.testing.assert_allclose(run.params(), -np.sqrt(1 - beta2 ** np.arange(65535, 65539)).sum(), rtol=1e-5)


def rates_seen(run, count):
    """With a gradient of -1, SGD moves by its learning rate."""
    rates = []
    for _ in range(count):
        announced, before = run.nest.learning_rate(), run.params()
        run.step(-np.ones(1))
        rates.append((run.params() - before).item())
        assert rates[-1] == pytest.approx(announced)
    return rates


def test_cosine_decay_with_warmup(device):
    run = array_run(optimizers.SGD(CosineDecay(1.0, 0.2, 6, warmup=2), l2_reg=0), device, np.zeros(1))
    falling = 0.2 + 0.8 * np.cos(np.pi / 8 * np.arange(5)) ** 2
    np.testing.assert_allclose(rates_seen(run, 9), [0.5, 1, *falling, 0.2, 0.2])


def test_an_assigned_rate_is_the_next_one_and_decay_goes_on(device):
    run = array_run(optimizers.ExponentialDecay(optimizers.SGD(1.0, l2_reg=0), 0.5, 1, 2), device, np.zeros(1))
    assert rates_seen(run, 3) == [1, 0.5, 0.5]
    run.nest.set_learning_rate(8.0)
    assert rates_seen(run, 3) == [8, 8, 4]


def test_fields_and_arrays_of_both_dtypes_skip_together(device):
    group = (Group("array", 0, 3),)
    run = Run(optimizers.SGD(1.0, 0), device, {"a": (np.zeros(3, np.float32), group), "b": (np.zeros(3), group)})
    for spoiled in 0, 5:
        run.step(np.where(np.arange(6) == spoiled, np.nan, 1))
    run.step(np.arange(6.0))
    assert run.params().tolist() == [0, -1, -2, -3, -4, -5] and run.nest.clock.read() == (3, 2)


def test_groups_of_a_field_with_additions():
    model = build_model(
        3, 1, HashGrid(n_levels=2, base_resolution=2), MLP(n_neurons=16, n_hidden_layers=2, bias=True, skips=(1,))
    )
    assert [(group.kind, group.end - group.begin, group.rows) for group in field_groups(model)] == [
        *[("network", 256, 16)] * 3,
        *[("table", 16, 0), ("table", 128, 0)],
        *[("network", 16, 0), ("network", 16, 0), ("network", 1, 0), ("network", 256, 16)],
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"otype": "Adma"}, "did you mean 'Adam'"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"beta1": 1}, "Adam's beta1 must be at least 0 and less than 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be a finite number"),
        ({"learning_rate": "0.1"}, "learning_rate must be a finite number"),
        ({"learning_rate": lambda step: 1}, "assign trainer.learning_rate"),
        ({"otype": "EMA", "nested": [ADAM]}, "EMA's nested must be an optimizer"),
        ({"otype": "Batched", "batch_size_multiplier": 0}, "batch_size_multiplier must be an integer from 1"),
        ({"otype": "Composite", "nested": []}, "not empty"),
        ({"otype": "Composite", "nested": [{}]}, "must add up to between 1 and 3, got 0"),
        ({"otype": "Composite", "nested": [{"n_params_to_optimize": 4}]}, "between 1 and 3, got 4"),
        (optimizers.Adam, "such as cupynn.Adam()"),
    ],
)
def test_bad_settings_are_named(config, message):
    with pytest.raises(ValueError, match=message):
        array_run(config, CPU, np.zeros(3))


def test_a_circular_config_is_refused():
    config = {"otype": "EMA"}
    config["nested"] = config
    with pytest.raises(ValueError, match="nested at most"):
        as_optimizer("optimizer", config)


@pytest.mark.gpu
def test_adam_at_full_size(gpu):
    size, rng = 12_199_313, np.random.default_rng(0)
    groups = Group("network", 0, 3072, 64), Group("table", 3072, size)
    start = rng.uniform(-1, 1, size).astype(np.float32)
    runs = [Run(optimizers.Adam(0.01, 0.9, 0.99, 1e-15), on, {"field": (start, groups)}) for on in (gpu, CPU)]
    for spoiled in None, size - 1, None, size // 2, None:
        gradient = (rng.normal(size=size) * 1e-9 * (rng.random(size) < 0.3)).astype(np.float32)
        if spoiled:
            gradient[spoiled] = np.nan
        for run in runs:
            run.step(gradient)
    np.testing.assert_allclose(runs[0].params(), runs[1].params(), atol=5e-7)
    assert runs[0].nest.clock.read() == (5, 2)
