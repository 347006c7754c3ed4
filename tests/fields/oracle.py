"""A field in plain float64 PyTorch, straight from the formulas, for autograd to differentiate.

It shares no code with the back ends. Stochastic interpolation changes no value, so it is ignored here.
"""

import itertools
import math

import torch
import torch.nn.functional as F

from cupynn.fields.encodings.base import Constant
from cupynn.fields.encodings.composite import Concatenation, Reduction
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.encodings.harmonics import Harmonics
from cupynn.fields.encodings.per_input import FrequencyBasis, IdentityBasis, OneBlobBasis, TriangleWaveBasis
from cupynn.fields.encodings.planes import PlaneProduct
from cupynn.fields.encodings.waves import FourierFeatures, PeriodicBasis

WORD = 2**32 - 1
PRIMES = (1958374283, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)
KINKED = ("ReLU", "LeakyReLU")

ACTIVATIONS = {
    "None": lambda z, _: z,
    "ReLU": lambda z, _: torch.relu(z),
    "LeakyReLU": lambda z, _: torch.where(z > 0, z, 0.01 * z),
    "Exponential": lambda z, _: torch.exp(z),
    "Sine": lambda z, omega: torch.sin(omega * z),
    "Sigmoid": lambda z, _: torch.sigmoid(z),
    "SiLU": lambda z, _: z * torch.sigmoid(z),
    "GELU": lambda z, _: z * torch.erfc(-z / math.sqrt(2)) / 2,
    "Squareplus": lambda z, _: (10 * z + torch.sqrt(100 * z * z + 4)) / 20,
    "Softplus": lambda z, beta: F.softplus(z, beta, threshold=40),
    "Tanh": lambda z, _: torch.tanh(z),
}


def evaluate(model, x, params, max_level=None):
    """Takes x (batch, n_inputs) and params (n_params,) to y (batch, n_outputs), in float64.

    Unless the model is float64, grid positions are rounded to float32, and that rounding has derivative 1.
    """
    x, params = x.double(), params.double()
    features = _features(model, x, params, max_level)
    if model.network is None:
        return features
    return _activate(model.network.output_activation, _preactivations(model.network, features, params)[-1])


def gradient(scalar, tensor):
    """As `torch.autograd.grad`, but differentiable in turn, and zero where nothing depends on `tensor`."""
    if not scalar.requires_grad:
        return torch.zeros_like(tensor)
    return torch.autograd.grad(scalar, tensor, create_graph=True, materialize_grads=True)[0]


@torch.no_grad()
def kink_distance(model, x, params, max_level=None):
    """For each row, how near a ReLU comes to switching, relative to the size of its layer's inputs to the ReLUs."""
    x, params = x.double(), params.double()
    distance = torch.full((len(x),), math.inf, dtype=x.dtype, device=x.device)
    if network := model.network:
        *hidden, last = _preactivations(network, _features(model, x, params, max_level), params)
        for z in hidden * (network.activation.name in KINKED) + [last] * (network.output_activation.name in KINKED):
            relative = z.abs() / z.square().mean().sqrt()
            distance = torch.minimum(distance, relative.masked_fill(z == 0, math.inf).amin(1))
    return distance


def _activate(activation, z):
    return ACTIVATIONS[activation.name](z, activation.parameter)


def _preactivations(network, features, params):
    def block(offset, rows, columns):
        return params[offset : offset + rows * columns].reshape(rows, columns)

    results = []
    for layer in network.layers:
        a = _activate(network.activation, results[-1]) if results else features
        weights = block(layer.weights, layer.n_out, layer.n_in)
        if layer.skip is not None:
            weights = torch.cat([weights, block(layer.skip, layer.n_out, features.shape[1])], 1)
            a = torch.cat([a, features], 1)
        if network.constant_columns and (not results or layer.skip is not None):
            columns = torch.arange(weights.shape[1], device=a.device) - (weights.shape[1] - features.shape[1])
            constant = torch.isin(columns, columns.new_tensor(network.constant_columns))
            weights = torch.where(constant, weights.detach(), weights)
        if layer.gain is not None:
            weights = block(layer.gain, layer.n_out, 1) * weights / weights.square().sum(1, keepdim=True).sqrt()
        z = a @ weights.T
        results.append(z if layer.bias is None else z + block(layer.bias, 1, layer.n_out))
    return results


def _features(model, given, params, max_level):
    x = given
    if model.bounds:
        low, high = given.new_tensor(model.config["bounds"])
        x = (given - low) / (high - low)
    return _encode(model.encoding, x, given, params, model.dtype, max_level)


def _encode(node, x, given, params, dtype, max_level):
    match node:
        case FourierFeatures():
            angle = 2 * math.pi * x[:, node.begin : node.begin + node.n_dims] @ x.new_tensor(node.matrix).T
            return torch.stack([angle.sin(), angle.cos()], -1).flatten(1)
        case PeriodicBasis():
            harmonics = x.new_tensor(range(1, node.n_harmonics + 1))
            angle = 2 * math.pi * harmonics * given[:, node.begin : node.begin + node.n_dims, None] / node.period
            return torch.stack([angle.sin(), angle.cos()], -1).flatten(1)
        case Constant():
            return x.new_full((len(x), node.width), node.value)
        case Concatenation() | Reduction():
            children = [_encode(child, x, given, params, dtype, max_level) for child in node.children]
            if isinstance(node, Concatenation):
                return torch.cat([x[:, :0], *children], 1)
            return sum(children) if node.operation == "Sum" else math.prod(children)
        case Harmonics():
            return _spherical_harmonics(node.degree, *(2 * x[:, node.begin : node.begin + 3] - 1).unbind(1))
        case Grid():
            x = x[:, node.begin : node.begin + node.n_dims]
            levels = [_grid_level(node, level, x, params, dtype) for level in node.levels]
            return _faded(levels, max_level)
        case PlaneProduct():
            x = x[:, node.begin : node.begin + node.n_dims].clamp(0, 1)
            levels = [_planes_level(table, x, params) for table in node.tables]
            return _faded(levels, max_level)
    return _each_input(node, x[:, node.begin : node.begin + node.n_dims, None]).flatten(1)


def _faded(levels, max_level):
    """`max_level` is None, a number, or one for each row."""
    limit = torch.as_tensor(len(levels) if max_level is None else max_level, dtype=torch.float64).reshape(-1, 1)
    return torch.cat([level * (limit - number).clamp(0, 1).to(level) for number, level in enumerate(levels)], 1)


def _each_input(node, x):
    def arange(n):
        return torch.arange(n, dtype=x.dtype, device=x.device)

    match node:
        case IdentityBasis():
            return x * node.scale + node.offset
        case FrequencyBasis():
            angle = 2 ** arange(node.n_frequencies) * math.pi * x
            return torch.stack([angle.sin(), angle.cos()], -1)
        case TriangleWaveBasis():
            k = arange(node.n_frequencies)
            v = 2 ** (k - 1) * x + k / 4
            offset = v - v.detach().floor() - 0.5
            return 4 * torch.where(offset < 0, -offset, offset) - 1
        case OneBlobBasis():
            n, k = node.n_bins, arange(node.n_bins)

            def integral(edge):
                images = [(n * (edge / n - x + j)).clamp(-1, 1) for j in (-1, 0, 1)]
                return sum(0.5 + (15 * u - 10 * u**3 + 3 * u**5) / 16 for u in images)

            if not node.wrap:
                return integral(k + 1) - integral(k)
            return integral(k - k % node.wrap + (k + 1) % node.wrap) - integral(k) + (k == n - 1)
    raise TypeError(node)


def _spherical_harmonics(degree, x, y, z):
    cosines, sines = [torch.ones_like(x)], [torch.zeros_like(x)]  # Re and Im of (x + iy)^a.
    for _ in range(degree):
        c, s = cosines[-1], sines[-1]
        cosines.append(c * x - s * y)
        sines.append(s * x + c * y)
    columns = []
    for n in range(degree):
        for order in range(-n, n + 1):
            a = abs(order)
            legendre = sum(  # The a-th derivative of P_n, term by term.
                (-1) ** k * math.comb(n, k) * math.comb(2 * n - 2 * k, n) / 2**n
                * math.perm(n - 2 * k, a) * math.prod([z] * (n - 2 * k - a))
                for k in range((n - a) // 2 + 1)
            )  # fmt: skip
            norm = math.sqrt((2 * n + 1) / (4 * math.pi) * math.factorial(n - a) / math.factorial(n + a))
            around = cosines[0] if order == 0 else math.sqrt(2) * (cosines if order > 0 else sines)[a]
            columns.append((-1) ** a * norm * legendre * around)
    return torch.stack(columns, 1)


def _planes_level(table, x, params):
    """Weighs every vertex with its hat function, so that no cell is ever looked for."""
    side = table.shape[1]
    hats = (1 - (x[..., None] * (side - 1) - torch.arange(side, device=x.device)).abs()).clamp(min=0)
    planes = params[table.offset : table.offset + table.size].reshape(table.shape)
    return math.prod(
        torch.einsum("nu,nv,vuf->nf", hats[:, first], hats[:, second], plane)
        for plane, (first, second) in zip(planes, itertools.combinations(range(x.shape[1]), 2), strict=True)
    )


def _grid_level(grid, level, x, params, dtype):
    exact = level.scale * x + 0.5
    position = exact.detach().to(getattr(torch, dtype)).double()
    cell = position.floor().nan_to_num().clamp(-(2**31), 2**31 - 1).long()
    t = position - position.floor() + (exact - exact.detach())

    if grid.interpolation == "Nearest":
        weights = {0: torch.ones_like(t)}
    elif grid.interpolation == "Cubic":
        s = 1 - t
        weights = {-1: s**3 / 6, 0: 2 / 3 - t**2 + t**3 / 2, 1: 2 / 3 - s**2 + s**3 / 2, 2: t**3 / 6}
    else:
        w = t if grid.interpolation == "Linear" else t * t * (3 - 2 * t)
        weights = {0: 1 - w, 1: w}

    steps = torch.tensor(list(weights), device=x.device)
    corners = torch.tensor(list(itertools.product(range(len(steps)), repeat=grid.n_dims)), device=x.device)
    by_axis = torch.stack(list(weights.values()), -1)
    corner_weights = math.prod(by_axis[:, d].index_select(1, corners[:, d]) for d in range(grid.n_dims))
    entries = _entry(grid, level, (cell[:, None] + steps[corners]) & WORD) % level.size
    table = params[level.offset : level.offset + level.size * grid.n_features].reshape(level.size, grid.n_features)
    values = table.index_select(0, entries.flatten()).reshape(*entries.shape, grid.n_features)
    return (values * corner_weights[..., None]).sum(1)


def _entry(grid, level, vertices):
    """int64 products wrap, so their low 32 bits are those of uint32 arithmetic."""
    key = torch.zeros_like(vertices[..., 0])
    if level.addressing == "first_entry":
        return key
    for d, v in enumerate(vertices.unbind(-1)):
        if level.addressing == "dense":
            key = key + v * (level.resolution**d & WORD)
        elif grid.hash == "BaseConvert":
            key = (key + v) * 2531011
        elif grid.hash == "Rng":
            key = key ^ (v << d * (64 // grid.n_dims))
        elif grid.hash == "ReversedPrime":
            key = key ^ (v * PRIMES[6 - d])
        else:
            key = key ^ (v if d == 0 and grid.hash == "CoherentPrime" else v * PRIMES[d])
    return pcg32(key) if level.addressing == "hashed" and grid.hash == "Rng" else key & WORD


def pcg32(positions):
    """The outputs of PCG32(1337) at int64 `positions`, which are read as unsigned."""

    def signed(value):
        return (value + 2**63) % 2**64 - 2**63

    def shift_right(value, bits):
        return (value >> bits) & (2 ** (64 - bits) - 1)

    positions, inverse = positions.unique(return_inverse=True)
    multiplier, increment = 6364136223846793005, 3
    state = torch.full_like(positions, signed((1337 + 3) * multiplier + 3))
    for bit in range(64):
        state = torch.where((positions >> bit) & 1 == 1, state * multiplier + increment, state)
        multiplier, increment = signed(multiplier * multiplier), signed((multiplier + 1) * increment)
    word, turn = shift_right(state ^ shift_right(state, 18), 27) & WORD, shift_right(state, 59)
    return (((word >> turn) | (word << (32 - turn))) & WORD)[inverse]
