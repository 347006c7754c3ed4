"""The optimizers in plain float64, each keeping its own counts: an oracle that shares no code with cupynn."""

import numpy as np
import scipy.linalg


def decay(w, rate, c):
    return (1 - rate * c.get("relative_decay", 0)) * w - np.copysign(rate * c.get("absolute_decay", 0), w)


class Formula:
    """`layers` lists (kind, slice, shape); kind is "matrix", "bias", "table" or "array"."""

    def __init__(self, config, layers):
        self.c, self.layers, self.k = config, layers, 0
        self.n = layers[-1][1].stop
        self.m, self.v = np.zeros(self.n), np.zeros(self.n)
        self.kinds = np.concatenate([[kind] * (part.stop - part.start) for kind, part, _ in layers])
        self.rate = config.get("learning_rate", 1e-3)
        if isinstance(config.get("nested"), dict):
            self.nested = formula(config["nested"], layers)

    def step(self, w, g, factor=1.0):
        self.k += 1
        self.apply(w, g, factor)

    def inference(self, w):
        return self.nested.inference(w) if hasattr(self, "nested") else w


class Adam(Formula):
    counts = 0

    def apply(self, w, g, factor):
        c, matrix = self.c, np.isin(self.kinds, ["matrix", "bias"])
        b1, b2 = c.get("beta1", 0.9), c.get("beta2", 0.999)
        idle = (self.kinds == "table") & (g == 0) & c.get("skip_zero_grad_non_matrix_params", True)
        live = (
            np.where(matrix, c.get("optimize_matrix_params", True), c.get("optimize_non_matrix_params", True)) & ~idle
        )
        g = g + np.where(matrix, c.get("l2_reg", 1e-8), c.get("non_matrix_l2_reg", 0)) * w
        limit = c.get("gradient_clipping_magnitude", np.inf)
        g = g.clip(-limit, limit)
        self.m[live] = (b1 * self.m + (1 - b1) * g)[live]
        self.v[live] = (b2 * self.v + (1 - b2) * g * g)[live]
        self.counts = self.counts + live
        k = np.maximum(self.counts, 1)
        rate = self.rate * factor * np.sqrt(1 - b2**k) / (1 - b1**k)
        rate = rate * np.where(matrix, 1, c.get("non_matrix_learning_rate_factor", 1))
        r = rate / (np.sqrt(self.v) + c.get("epsilon", 1e-8))
        if c.get("adabound"):
            r = r.clip(0.1 - 0.1 / ((1 - b2) * self.k + 1), 0.1 + 0.1 / ((1 - b2) * self.k))
        limit = c.get("clipping_magnitude", np.inf)
        w[live] = (decay(w, rate, c) - r * self.m).clip(-limit, limit)[live]


class SGD(Formula):
    def apply(self, w, g, factor):
        w -= self.rate * factor * (g + self.c.get("l2_reg", 1e-8) * w)


class Novograd(Formula):
    def apply(self, w, g, factor):
        b1, b2 = (self.c.get("beta1", 0.9), self.c.get("beta2", 0.999)) if self.k > 1 else (0, 0)
        for _, part, _ in self.layers:
            self.v[part] = b2 * self.v[part] + (1 - b2) * np.sum(g[part] ** 2)
        self.m = b1 * self.m + (1 - b1) * g / (np.sqrt(self.v) + self.c.get("epsilon", 1e-8))
        w[:] = decay(w, self.rate * factor, self.c) - self.rate * factor * self.m


class Shampoo(Formula):
    def __init__(self, config, layers):
        super().__init__(config, layers)
        self.sums, self.roots = {}, {}

    def averaged(self, key, value, beta):
        total, count = self.sums.get(key, (0, 0))
        total, count = self.sums[key] = beta * total + (1 - beta) * value, count + 1
        return total / (1 - beta**count)

    def apply(self, w, g, factor):
        c, rate = self.c, self.rate * factor
        regularised = g + c.get("l2_reg", 1e-5) * w
        m, v = self.averaged("m", regularised, 0.9), self.averaged("v", regularised**2, 0.99)
        directions = m / (np.sqrt(v) + 1e-8)
        for index, (kind, part, shape) in enumerate(self.layers):
            if kind != "matrix":
                w[part] = decay(w[part], rate, c) - rate * directions[part]
                continue
            u = directions[part].reshape(shape)
            if self.k > 1:
                left, right = self.roots[index]
                p = self.averaged(("p", index), left @ u @ right, 0.9)
                scaled = rate * (np.linalg.norm(u) / np.linalg.norm(p) if c.get("frobenius_normalization", True) else 1)
                w[part] = decay(w[part], scaled, c) - scaled * p.ravel()
            s = u if c.get("cg_on_momentum", True) else g[part].reshape(shape)
            sides = self.averaged(("l", index), s @ s.T, 0.9), self.averaged(("r", index), s.T @ s, 0.9)
            if self.k == 1 or self.k % (10 if self.k < 100 else 200) == 0:
                blends = [0.99 * side + 0.01 * np.eye(len(side)) for side in sides]
                self.roots[index] = [scipy.linalg.fractional_matrix_power(blend, -0.25).real for blend in blends]


class EMA(Formula):
    def apply(self, w, g, factor):
        self.nested.step(w, g, factor)
        self.m = self.c["decay"] * self.m + (1 - self.c["decay"]) * self.nested.inference(w)

    def inference(self, w):
        return self.m / (1 - self.c["decay"] ** self.k) if self.k else w


class Average(Formula):
    samples = ()

    def apply(self, w, g, factor):
        self.nested.step(w, g, factor)
        self.samples = [*self.samples, w.copy()][-self.c["n_samples"] :]

    def inference(self, w):
        return np.mean(self.samples, axis=0) if self.k else w


class Batched(Formula):
    def apply(self, w, g, factor):
        self.m += g
        if self.k % self.c["batch_size_multiplier"] == 0:
            self.nested.step(w, self.m / self.c["batch_size_multiplier"], factor)
            self.m[:] = 0


class Lookahead(Formula):
    def apply(self, w, g, factor):
        if self.k == 1:
            self.m = w.copy()
        if (self.k - 1) % self.c["n_steps"] == 0:
            self.m = w[:] = (1 - self.c["alpha"]) * self.m + self.c["alpha"] * w
        self.nested.step(w, g, factor)

    def inference(self, w):
        return self.m if self.k else w


class ExponentialDecay(Formula):
    factor = 1.0

    def apply(self, w, g, factor):
        c, done = self.c, self.k - 1
        if c["decay_start"] <= done <= c.get("decay_end", 1e7) and (done - c["decay_start"]) % c["decay_interval"] == 0:
            self.factor *= c["decay_base"]
        self.nested.step(w, g, factor * self.factor)


class Composite(Formula):
    def __init__(self, config, layers):
        super().__init__(config, layers)
        self.children, begin = [], 0
        for child in config["nested"]:
            end = begin + child["n_params_to_optimize"]
            own = [
                (kind, slice(max(part.start, begin) - begin, min(part.stop, end) - begin), shape)
                for kind, part, shape in layers
                if part.start < end and part.stop > begin
            ]
            self.children.append((formula(child, own), slice(begin, end)))
            begin = end

    def apply(self, w, g, factor):
        for child, part in self.children:
            child.step(w[part], g[part], factor)

    def inference(self, w):
        result = w.copy()
        for child, part in self.children:
            result[part] = child.inference(w[part])
        return result


def formula(config, layers):
    kinds = {kind.__name__.lower(): kind for kind in Formula.__subclasses__()}
    return kinds[config.get("otype", "Adam").lower()](config, layers)
