"""Makes one field of a radiance field's two, for drawing, so that nothing goes through memory between them.

Its first layer computes the density field's hidden layer, and passes the harmonics on. The density field's last layer
is linear, so it folds into the colour field's first. From there on the density's logarithm is passed on. A value passes
a ReLU if it is lifted above zero, or else as a positive and a negative part.
"""

from __future__ import annotations

import numpy as np

import cupynn as cn

_LIFT = 1.0  # No harmonic up to the fourth degree is below -1.


def merged(density: cn.Field, colour: cn.Field, harmonics: cn.SphericalHarmonics) -> cn.Field:
    """From a position and a direction in the unit cube to a colour before its sigmoid, and the density's logarithm."""
    (hidden, features), (first, *later) = (_weights(field) for field in (density, colour))
    neurons, n_features, n_given = len(hidden), len(features), colour.n_input_dims
    n_harmonics, by_harmonics = n_given - n_features, first[:, n_features:n_given]

    encoding = cn.Composite([density._config()["encoding"] | {"n_dims_to_encode": 3}, harmonics])
    network = cn.MLP(neurons + max(n_harmonics, 2), 1 + len(later), bias=True)
    field = cn.Field(6, 4, encoding, network, device=density.device)
    field.params[...] = 0
    views = field.views()
    tables = {name: table for name, table in density.views().items() if name.startswith("grid")}
    n_encoded = sum(table.shape[1] for table in tables.values())
    for name, table in tables.items():
        views[name][...] = table

    def put(name: str, values: np.ndarray, *corner: int) -> None:
        place = tuple(slice(at, at + size) for at, size in zip(corner, values.shape, strict=True))
        views[name][place] = cn.asarray(values, "float32", density.device)

    put("layer0.weight", hidden[:, :n_encoded], 0, 0)
    put("layer0.weight", np.eye(n_harmonics), neurons, n_encoded)
    put("layer0.bias", np.full(n_harmonics, _LIFT), neurons)
    put("layer1.weight", np.hstack([first[:, :n_features] @ features, by_harmonics]), 0, 0)
    put("layer1.bias", first[:, n_given:].sum(1) - _LIFT * by_harmonics.sum(1), 0)  # Padding columns hold ones.
    put("layer1.weight", np.stack([features[0], -features[0]]), neurons, 0)
    for index, weights in enumerate(later, 2):
        put(f"layer{index}.weight", weights, 0, 0)
        put(f"layer{index}.weight", np.array([[1, -1]]) if weights is later[-1] else np.eye(2), len(weights), neurons)
    return field


def _weights(field: cn.Field) -> list[np.ndarray]:
    return [view.numpy().astype(np.float64) for name, view in field.views().items() if name.endswith(".weight")]
