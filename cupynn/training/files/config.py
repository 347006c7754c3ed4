"""Reads a whole tiny-cuda-nn config: an encoding, a network, a loss and an optimizer."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.common.text import decode
from cupynn.fields.field import Field
from cupynn.runtime.discovery import DeviceLike
from cupynn.training.files import ngp
from cupynn.training.losses import Loss, named_loss
from cupynn.training.optimizers.base import Optimizer, as_optimizer
from cupynn.training.optimizers.nest import check_shares

ConfigLike = PathLike | Mapping[str, Any]

MAX_CONFIG_BYTES = 2**20
MAX_PARENTS = 32
_SECTIONS = "encoding", "network", "loss", "optimizer"


def read_config(path: PathLike) -> dict[str, Any]:
    """Reads a config file and those that it inherits from, without checking its keys or building anything.

    Args:
        path: A file of JSON5, which is JSON that may have comments and trailing commas. It may be in UTF-8, -16 or -32,
            with any line ends. Its key `parent` may name another file, from its own folder, whose keys it overrides.

    Returns:
        The file's object, as a dict.

    Raises:
        ValueError: The file is too large, is malformed, or gives one key two values. The message names the file.

    Example:
        >>> from pathlib import Path
        >>> from cupynn.training.files.config import read_config
        >>> _ = Path("config.json").write_text('{"loss": {"otype": "L1"}, /* A comment. */}')
        >>> read_config("config.json")
        {'loss': {'otype': 'L1'}}
    """
    return _inherited(_lineage(path))


def _lineage(path: PathLike) -> list[dict[str, Any]]:
    """The file's object, its parent's, and so on."""
    configs, latest = [_read_one(path)], Path(path)
    while (parent := configs[-1].pop("parent", None)) is not None:
        if not isinstance(parent, str):
            raise ValueError(f"{path}: {checks.refusal('parent', 'the name of a file', parent)}")
        if len(configs) > MAX_PARENTS:
            raise ValueError(f"{path}: its parents form a loop, or there are more than {MAX_PARENTS} of them")
        latest = latest.parent / parent.replace("\\", "/")
        if not latest.is_file():
            raise ValueError(f"{path}: its parent {latest} is not a file")
        configs.append(_read_one(latest))
    return configs


def _inherited(configs: list[dict[str, Any]]) -> dict[str, Any]:
    return reduce(ngp.merged, reversed(configs))


def _read_one(path: PathLike) -> dict[str, Any]:
    import json5

    with Path(path).open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path}: too large for a config, which has at most {MAX_CONFIG_BYTES:,} bytes")
    text = decode(data)
    if not text.strip():
        raise ValueError(f"{path}: the config is empty")
    try:
        config = json5.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{path}: the config is nested too deeply") from None
    except ValueError as error:
        if found := re.fullmatch(r"<string>:(\d+) (.*) at column (\d+)", str(error), re.DOTALL):
            raise ValueError(f"{path}, line {found[1]}, column {found[3]}: not valid JSON: {found[2]}") from None
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path}: expected a JSON object with the keys {', '.join(_SECTIONS)}")
    return config


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} is given twice, with different values")
        values[key] = value
    return values


def plain_config(
    source: ConfigLike,
    n_inputs: int,
    instant_ngp: bool,
    *,
    finest: float = ngp.FINEST,
    option: str = "instant_ngp=True",
) -> dict[str, Any]:
    """A config that means the same to tiny-cuda-nn as `source` does to the program that it was written for.

    A derived grid ends at the resolution `finest`. `option` is how the user asks for `instant_ngp`.
    """
    if isinstance(source, Mapping) and "parent" in source:
        raise ValueError("a config with a parent must be given as a file, since the parent is found from its folder")
    configs = [dict(source)] if isinstance(source, Mapping) else _lineage(source)
    config, is_file = _inherited(configs), not isinstance(source, Mapping)
    is_ngp = len(configs) > 1 or (is_file and ngp.is_only_ngp(config))
    config = ngp.one_field(config)
    with _naming(source):
        if not (instant_ngp or is_file) or not ngp.lacks_scale(config.get("encoding")):
            return config
        if instant_ngp or is_ngp:
            config["encoding"] = ngp.derived(
                config["encoding"], checks.integer(1, 2**31)("n_input_dims", n_inputs), finest
            )
            rule = f"it is {config['encoding']['per_level_scale']:.6g}, as in instant-ngp, which ends"
        else:
            rule = f"tiny-cuda-nn's default is used. If the file is instant-ngp's, pass {option} to end"
    if not instant_ngp:
        warnings.warn(f"{source}: its grid has no per_level_scale, so {rule} at resolution {finest:g}", stacklevel=2)
    return config


@contextmanager
def _naming(source: ConfigLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if isinstance(source, Mapping):
            raise
        raise ValueError(f"{source}: {error}") from None


def from_config(
    config: ConfigLike,
    n_input_dims: int,
    n_output_dims: int,
    *,
    seed: int = 1337,
    precision: str = "float16",
    deterministic: bool = False,
    device: DeviceLike = None,
    instant_ngp: bool = False,
) -> tuple[Field, Loss, Optimizer]:
    """Builds the field, the loss and the optimizer of a tiny-cuda-nn config. `Trainer.from_config` joins the three.

    Args:
        config: A dict with the keys `encoding`, `network`, `loss` and `optimizer`, or the path of a JSON file that
            holds one. A key that is left out takes its defaults.
        n_input_dims: The number of coordinates of a point.
        n_output_dims: The number of values that the field gives for a point.
        seed: From 0 to 2**32 - 1. The field starts with the parameters that tiny-cuda-nn's trainer gives it for this.
        precision: What the field computes in on a GPU, as for `Field`.
        deterministic: Whether gradients on a GPU are the same bit for bit in every run, as for `Field`.
        device: Where the field is kept, such as "cpu" or "cuda:0". By default, the GPU if there is one.
        instant_ngp: Whether a grid without `per_level_scale` ends at resolution 2,048, as for `Trainer.from_config`.

    Returns:
        The field, the loss and the optimizer. The field maps shape (..., n_input_dims) to (..., n_output_dims).

    Raises:
        ValueError: A key or a value is not valid. If the config is a file, the message names it.

    Example:
        >>> from cupynn.training.files.config import from_config
        >>> config = {"encoding": {"otype": "Frequency"}, "network": {"n_neurons": 16}, "optimizer": {"otype": "Adam"}}
        >>> field, loss, optimizer = from_config(config, 2, 3, device="cpu")
        >>> field(np.zeros((5, 2), np.float32)).shape
        (5, 3)
    """
    options: dict[str, Any] = {"precision": precision, "deterministic": deterministic, "device": device}
    values = plain_config(config, n_input_dims, instant_ngp)
    with _naming(config):
        return _build(values, n_input_dims, n_output_dims, seed, options)


def _build(
    config: dict[str, Any], n_input_dims: int, n_output_dims: int, seed: int, options: dict[str, Any]
) -> tuple[Field, Loss, Optimizer]:
    for key in config:
        if key not in _SECTIONS:
            hint = checks.nearest(key, _SECTIONS) or f"; a config has {', '.join(_SECTIONS)}"
            raise ValueError(f"unknown key {key!r}{hint}")
    encoding, network, loss, optimizer = (config.get(section, {}) for section in _SECTIONS)
    named = named_loss(loss)
    if named is None:
        raise checks.refusal("a config's loss", "a dict or a name", loss)
    optimizer = as_optimizer("optimizer", optimizer)
    seed = _mixed_seed(checks.integer(0, 2**32 - 1)("seed", seed))
    field = Field(n_input_dims, n_output_dims, encoding, network, seed=seed, **options)
    check_shares(optimizer, field.n_params)
    return field, named, optimizer


def _mixed_seed(seed: int) -> int:
    """The first of two words from C++'s `std::seed_seq{seed}`, whose general algorithm comes to this."""

    def scramble(word: int, multiplier: int) -> int:
        word %= 2**32
        return (word ^ word >> 27) * multiplier % 2**32

    # With n = 2 words the standard's lag t is 0, so both of its offsets p and q are 1.
    words = [0x8B8B8B8B] * 2
    for k, addend in enumerate([1, 1 + seed]):
        first = scramble(words[k], 1664525)  # It is XORed twice with the other word.
        second = (first + addend) % 2**32
        words[1 - k] = (words[1 - k] + first + second) % 2**32
        words[k] = second
    for k in range(2):
        first = scramble(words[k] + 2 * words[1 - k], 1566083941)
        second = (first - k) % 2**32
        words[1 - k] ^= first ^ second
        words[k] = second
    return words[0]
