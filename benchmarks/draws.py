"""Random models, configured as real projects configure them. A seed decides each one."""

from __future__ import annotations

import random

from cupynn.apps.bench.workloads import Config, Workload, hash_grid, rays, uniform

MOST_TABLE_VALUES = 2**29  # With Adam's state, that is 10 GB.
MOST_FEATURES = 128
_BLOBS: Config = {"otype": "OneBlob", "n_bins": 4}


def _grid(choose: random.Random, n_dims: int) -> Config:
    while True:
        levels, features, log2_size = (
            choose.choice([4, 8, 12, 16, 16]),
            choose.choice([1, 2, 2, 4, 8]),
            choose.randint(14, 24),
        )
        if levels * features <= MOST_FEATURES and levels * features << log2_size <= MOST_TABLE_VALUES:
            break
    finest = choose.choice([128, 256, 512] if n_dims == 4 else [512, 1024, 2048, 8192])
    interpolation = choose.choice(["Linear", "Linear", "Smoothstep"])
    return hash_grid(levels, features, log2_size, 16, (finest / 16) ** (1 / (levels - 1)), interpolation)


def _without_tables(choose: random.Random) -> Config:
    return choose.choice(
        [
            {"otype": "Frequency", "n_frequencies": choose.choice([4, 6, 10, 12])},
            {"otype": "TriangleWave", "n_frequencies": 12},
            {"otype": "OneBlob", "n_bins": choose.choice([4, 16, 32])},
        ]
    )


def _composite(*children: tuple[int, Config]) -> tuple[int, Config]:
    nested = [{"n_dims_to_encode": n_dims, **child} for n_dims, child in children]
    return sum(n_dims for n_dims, _ in children), {"otype": "Composite", "nested": nested}


def _encoding(choose: random.Random, kind: str) -> tuple[int, Config]:
    """The number of inputs, and their encoding."""
    n_dims = choose.choice([2, 3, 3, 4])
    identity: Config = {"otype": "Identity"}
    harmonics: tuple[int, Config] = 3, {"otype": "SphericalHarmonics", "degree": 4}
    if kind == "grid":
        return n_dims, _grid(choose, n_dims)
    if kind == "grid and more":  # A place, with a direction or a material.
        more = choose.choice([harmonics, (3, identity), (2, _BLOBS)])
        return _composite((n_dims, _grid(choose, n_dims)), more)
    if kind == "one encoding":
        return n_dims, _without_tables(choose)
    radiance_cache = (3, _without_tables(choose)), (5, _BLOBS), (6, identity)
    return _composite(*choose.choice([radiance_cache, (harmonics, (16, identity))]))


def draw(seed: int) -> Workload:
    choose = random.Random(seed)
    (kind,) = choose.choices(["grid", "grid and more", "one encoding", "several"], [9, 4, 4, 3])
    n_inputs, encoding = _encoding(choose, kind)
    width, depth = choose.choice([16, 32, 64, 64, 128, 256]), choose.randint(1, 4 if "grid" in kind else 6)
    points = choose.choice([uniform, rays]) if kind == "grid" else uniform
    return Workload(points, 2 ** choose.randint(10, 21), n_inputs, encoding, width, depth, choose.choice([1, 3, 4, 16]))


def describe(workload: Workload) -> str:
    children = workload.encoding.get("nested", [{"n_dims_to_encode": workload.n_inputs, **workload.encoding}])
    network = f"{workload.width}x{workload.depth} > {workload.n_outputs}"
    points = f"2^{workload.batch.bit_length() - 1} {workload.points.__name__}"
    return f"{' + '.join(map(_describe_encoding, children))} > {network}, {points}"


def _describe_encoding(config: Config) -> str:
    name = f"{config['n_dims_to_encode']}-D {config['otype']}"
    if config["otype"] == "HashGrid":
        return f"{name} {config['n_levels']}x{config['n_features_per_level']} 2^{config['log2_hashmap_size']}"
    return " ".join([name, *[str(config[key]) for key in ("n_frequencies", "n_bins") if key in config]])
