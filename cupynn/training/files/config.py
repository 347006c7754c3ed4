"""Reads a whole tiny-cuda-nn config: an encoding, a network, a loss and an optimizer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields.field import Field
from cupynn.runtime.discovery import DeviceLike
from cupynn.training.losses import Loss, named_loss
from cupynn.training.optimizers.base import Optimizer, as_optimizer
from cupynn.training.optimizers.nest import check_shares

ConfigLike = PathLike | Mapping[str, Any]

MAX_CONFIG_BYTES = 2**20
_SECTIONS = "encoding", "network", "loss", "optimizer"
_STRING = r'"(?:[^"\\\n]|\\.)*"?'  # An unclosed one matches too, or each quote inside it would start a new search.
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")


def read_config(path: PathLike) -> dict[str, Any]:
    """JSON with comments and trailing commas, in UTF-8, -16 or -32, with any line ends."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path}: too large for a config, which has at most {MAX_CONFIG_BYTES:,} bytes")
    # Keys and names are ASCII, so bytes of another encoding can only be in comments, or in something refused anyway.
    text = re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))
    text = _TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text))
    if not text.strip():
        raise ValueError(f"{path}: the config is empty")
    try:
        config = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{path}: the config is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path}: expected a JSON object with the keys {', '.join(_SECTIONS)}")
    return config


def _blanked(match: re.Match[str]) -> str:
    """Spaces in place of what the first group found, so that errors keep their line and column."""
    if match[1] is None or (match[1].startswith("/*") and not match[1][2:].endswith("*/")):
        return match[0]
    return re.sub(r"[^\n]", " ", match[0])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise ValueError(f"the key {key!r} is given twice, with different values")
        values[key] = value
    return values


def from_config(
    config: ConfigLike,
    n_input_dims: int,
    n_output_dims: int,
    *,
    seed: int = 1337,
    precision: str = "float16",
    deterministic: bool = False,
    device: DeviceLike = None,
) -> tuple[Field, Loss, Optimizer]:
    """The field starts with the parameters that tiny-cuda-nn's own trainer gives it for `seed`."""
    options: dict[str, Any] = {"precision": precision, "deterministic": deterministic, "device": device}
    if not isinstance(config, Mapping):
        values = read_config(config)
        try:
            return from_config(values, n_input_dims, n_output_dims, seed=seed, **options)
        except ValueError as error:
            raise ValueError(f"{config}: {error}") from None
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
