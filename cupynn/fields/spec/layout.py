"""From configs to a `Model`. The flat parameters are the matrices, the grids, the biases, the skips, the gains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cupynn.common import checks
from cupynn.fields.activations import ACTIVATIONS
from cupynn.fields.encodings import Identity
from cupynn.fields.encodings.base import EncodingConfig
from cupynn.fields.encodings.waves import check_fourier_entries
from cupynn.fields.spec import columns, config
from cupynn.fields.spec.bounds import parse_bounds
from cupynn.fields.spec.config import MLP, EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import field_dict, parse_encoding, parse_network
from cupynn.fields.spec.model import Activation, Layer, Model, Network, Precision
from cupynn.runtime.kernel import round_up

TILE = 16  # A network's input and its stored output rows are padded to a multiple of this.

_check_columns = checks.integer(1, checks.MAX_COLUMNS)
_check_precision = checks.one_of("float16", "bfloat16", "float32", "float64")


def build_model(
    n_input_dims: int,
    n_output_dims: int | None,
    encoding: EncodingLike,
    network: NetworkLike,
    precision: str = "float16",
    bounds: Any = None,
    *,
    lenient: bool = False,
) -> Model:
    """Raises `ValueError` for an impossible config. It allocates nothing, and leaves dicts as they are."""
    n_inputs = _check_columns("n_input_dims", n_input_dims)
    checked_precision = _check_precision("precision", precision)
    mlp = parse_network(network, lenient=lenient)
    if encoding is None and mlp is None:
        raise ValueError("a field needs an encoding, a network or both")
    parsed = parse_encoding(encoding, lenient=lenient)
    part = _plan(parsed or Identity(), n_inputs)
    if mlp is None:
        model = _without_network(part, n_output_dims, checked_precision)
    else:
        n_outputs = _check_columns("with a network, n_output_dims", n_output_dims)
        model = _with_network(part, mlp, n_outputs, checked_precision)
    model = replace(_within_limit(model), bounds=parse_bounds(bounds, n_inputs, model.dtype))
    return replace(model, config=field_dict(model, parsed, mlp))


def _without_network(part: columns.Part, n_output_dims: int | None, precision: Precision) -> Model:
    if n_output_dims is not None and checks.plain(n_output_dims) != part.width:
        allowed = f"None or the encoding's width, {part.width}"
        raise checks.refusal("without a network, n_output_dims", allowed, n_output_dims)
    emitter = columns.Emitter(0)
    features = emitter.emit(part, row_major=True)
    return Model(part.n_dims, part.width, emitter.offset, features, None, precision)


def _with_network(part: columns.Part, mlp: MLP, n_outputs: int, precision: Precision) -> Model:
    part = part.aligned(TILE)
    widths = [part.width, *[mlp.n_neurons] * mlp.n_hidden_layers, n_outputs]
    if mlp.weight_norm and not part.width:
        raise ValueError("weight_norm needs an encoding with at least one feature")
    stored_rows = [*widths[1:-1], round_up(n_outputs, TILE)]
    matrices, end = _allocate(0, [rows * n_in for rows, n_in in zip(stored_rows, widths, strict=False)])
    emitter = columns.Emitter(end)
    features = emitter.emit(part, columns.prefers_rows(part))
    if mlp.init == "sphere" and not columns.find_coordinates(features):
        raise ValueError(
            "init='sphere' needs the coordinates among the network's inputs: use no encoding, an Identity, or a grid "
            "with include_input=True"
        )
    layers, n_params = _layers(mlp, widths, matrices, emitter.offset)
    # Each column of ones is one more bias. Adam would move them all by its full rate at once, and lose the sphere.
    constant = columns.columns_of_ones(features) if mlp.init == "sphere" else ()
    net = Network(layers, _activation(mlp.activation), _activation(mlp.output_activation), constant)
    return Model(part.n_dims, n_outputs, n_params, features, net, precision)


def _plan(encoding: EncodingConfig, n_inputs: int) -> columns.Part:
    if encoding.n_dims_to_encode not in (None, n_inputs) or encoding.dims_to_encode_begin:
        raise ValueError(
            f"an encoding reads all {n_inputs} inputs; n_dims_to_encode and dims_to_encode_begin choose fewer only "
            "inside a Composite"
        )
    part = columns.plan(encoding, 0, n_inputs)
    if part.width > checks.MAX_COLUMNS:
        raise ValueError(f"an encoding may have at most {checks.MAX_COLUMNS:,} features, got {part.width:,}")
    return part


def _allocate(offset: int, sizes: Iterable[int]) -> tuple[list[int], int]:
    """The offsets of consecutive blocks, and their end."""
    offsets = []
    for size in sizes:
        offsets.append(offset)
        offset += size
    return offsets, offset


def _layers(mlp: MLP, widths: Sequence[int], matrices: Sequence[int], offset: int) -> tuple[tuple[Layer, ...], int]:
    rows = widths[1:]
    biases, offset = _allocate(offset, [n_out * mlp.bias for n_out in rows])
    skips, offset = _allocate(offset, [n_out * widths[0] * (i in mlp.skips) for i, n_out in enumerate(rows)])
    gains, offset = _allocate(offset, [n_out * mlp.weight_norm for n_out in rows])
    layers = tuple(
        Layer(
            widths[index],
            n_out,
            matrices[index],
            bias=biases[index] if mlp.bias else None,
            skip=skips[index] if index in mlp.skips else None,
            gain=gains[index] if mlp.weight_norm else None,
        )
        for index, n_out in enumerate(rows)
    )
    return layers, offset


def _activation(activation: str | config.Softplus | config.Sine | None) -> Activation:
    kind = ACTIVATIONS[config.activation_name(activation)]
    return Activation(kind.name, getattr(activation, kind.parameter)) if kind.parameter else Activation(kind.name)


def _within_limit(model: Model) -> Model:
    check_fourier_entries(model.encoding)
    if model.n_params > checks.MAX_PARAMS:
        raise ValueError(
            f"a field may have at most {checks.MAX_PARAMS:,} parameters, got {model.n_params:,}; lower a grid's "
            "log2_hashmap_size, n_levels or resolution, or the network's n_neurons"
        )
    return model
