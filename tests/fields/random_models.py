"""Seeded random fields over every feature, with parameters of the size that training gives."""

import random
from dataclasses import replace

from cupynn.fields import encodings
from cupynn.fields.spec import config
from cupynn.fields.spec.layout import build_model

SMOOTH = ("None", "Exponential", "Sine", "Sigmoid", "SiLU", "GELU", "Squareplus", "Softplus", "Tanh")
KINKED = ("ReLU", "LeakyReLU")
HASHES = ("Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng")
INTERPOLATIONS = ("Nearest", "Linear", "Smoothstep", "Cubic")


def random_config(seed, *, kinks=True):
    """The first four arguments of a small `Field`. Without `kinks` it has no ReLU or LeakyReLU."""
    rng = random.Random(seed)
    n_inputs = rng.choice([1, 2, 2, 3, 3, 3, 3, 4, 5, 7, 9])
    encoding = _encoding(rng, n_inputs, depth=0)
    if rng.random() < 0.2:
        return n_inputs, None, encoding, None
    return n_inputs, rng.choice([1, 1, 2, 3, 4, 16, 19]), encoding, _network(rng, SMOOTH + KINKED * kinks)


def random_model(seed, precision="float64", *, kinks=True):
    return build_model(*random_config(seed, kinks=kinks), precision)


def _encoding(rng, n_inputs, depth):
    if rng.random() > (0.35, 0.2, 0)[depth]:
        return _leaf(rng, n_inputs)

    def child():
        n_dims = rng.randint(1, min(n_inputs, 3))
        encoding, begin = _encoding(rng, n_dims, depth + 1), rng.randint(0, n_inputs - n_dims)
        return replace(encoding, n_dims_to_encode=n_dims, dims_to_encode_begin=begin)

    reduction, count = rng.choice(["Concatenation", "Concatenation", "Sum", "Product"]), rng.choice([2, 2, 3])
    if reduction == "Concatenation":
        empty = encodings.Empty(n_dims_to_encode=1, dims_to_encode_begin=0)
        return encodings.Composite([child() for _ in range(count)] + [empty] * (rng.random() < 0.2))
    while True:  # Until the children's widths are equal.
        composite = encodings.Composite([child() for _ in range(count)], reduction)
        try:
            build_model(n_inputs, None, composite, None)
            return composite
        except ValueError as error:
            assert "width" in str(error)


def _leaf(rng, n_dims):
    formulas = rng.choice(["clean", "tcnn", "tcnn_jit"])
    choices = [
        encodings.Identity(*rng.choice([(1, 0), (2, -1)])),
        encodings.Frequency(rng.randint(1, 4)),
        encodings.TriangleWave(rng.randint(1, 4)),
        encodings.OneBlob(rng.choice([4, 8, 64] if n_dims == 1 else [2, 4, 8]), formulas=formulas),
    ]
    if n_dims == 3:
        choices += [encodings.SphericalHarmonics(rng.randint(2, 8), formulas=formulas)] * 2
    if 2 <= n_dims <= 4:
        choices += [encodings.Planes(rng.sample(range(2, 12), rng.randint(1, 3)), rng.choice([1, 2, 3, 4, 8]))]
    if n_dims > 7:
        return rng.choice([*choices, *[encodings.NRC(rng.randint(1, 3), formulas=formulas)] * 4])
    return _grid(rng, n_dims) if rng.random() < 0.55 else rng.choice(choices)


def _grid(rng, n_dims):
    kind = rng.choice([encodings.HashGrid] * 3 + [encodings.TiledGrid] + [encodings.DenseGrid] * (n_dims < 4))
    table = {"log2_hashmap_size": rng.randint(3, 7), "hash": rng.choice(HASHES)} if kind is encodings.HashGrid else {}
    return kind(
        n_levels=rng.randint(1, 3 if kind is encodings.DenseGrid else 4),
        n_features_per_level=rng.choice([1, 2, 2, 4, 8]),
        base_resolution=rng.randint(2, 5 if n_dims < 4 else 3),
        per_level_scale=rng.uniform(1.3, 2),
        interpolation=rng.choice(["Nearest", *["Linear", "Smoothstep"] * 3, *["Cubic"] * 3 * (n_dims < 4)]),
        include_input=rng.random() < 0.2,
        **table,
    )


def _network(rng, names):
    def activation():
        name = rng.choice(names)
        with_parameter = {"Sine": config.Sine(30), "Softplus": config.Softplus(2)}
        return rng.choice([name, with_parameter.get(name, name)])

    depth, has_skips = rng.choice([0, 1, 1, 2, 2, 3]), rng.random() < 0.3
    return config.MLP(
        rng.choice([5, 16, 16, 24, 32, 32, 64]),
        depth,
        activation(),
        activation() if rng.random() < 0.4 else "None",
        bias=rng.random() < 0.5,
        skips=[layer for layer in range(1, depth + 1) if has_skips and rng.random() < 0.7],
        weight_norm=rng.random() < 0.25,
    )
