"""A new primitive gets every order, in both modes and on both tapes, with no code for either tape."""

import json

import numpy as np
import torch

import cupynn as cn
from cupynn.autodiff import primitives
from cupynn.runtime.kernel import Kernel, constants
from cupynn.runtime.plan import Plan
from cupynn.runtime.primitive import ROWS, ArrayType, Derivative, Primitive, Signature
from cupynn.torch import function
from tests.torch_bridge.support import assert_close

VECTOR = ArrayType((ROWS,), "float64")


class Product(Primitive):
    """A request is the number of inputs, and the outputs. An output is a sum of terms, which multiply some inputs."""

    def signature(self, request):
        n_inputs, outputs = request
        return Signature((VECTOR,) * n_inputs, (VECTOR,) * len(outputs), rows_are_independent=True)

    def twin(self, request, inputs, residual=None, keep_residual=False, sink=None):
        zero = np.zeros_like(inputs[0])
        return [sum((np.prod([inputs[i] for i in term], 0) for term in terms), zero) for terms in request[1]], None

    def plan(self, request, queue, inputs, deterministic):
        return ProductPlan(request, inputs[0].shape[0], [queue.strides(memory)[0] for memory in inputs])

    def reverse(self, request, present, wanted):
        n_inputs, outputs = request
        seeds = [k for k, has in enumerate(present) if has]
        gradients = [
            tuple(term for at, k in enumerate(seeds) for term in replaced(outputs[k], i, n_inputs + at))
            for i in range(n_inputs)
        ]
        return self._derivative(n_inputs, seeds, gradients)

    def forward(self, request, present):
        n_inputs, outputs = request
        seeds = [i for i, has in enumerate(present) if has]
        tangents = [
            tuple(term for at, i in enumerate(seeds) for term in replaced(terms, i, n_inputs + at)) for terms in outputs
        ]
        return self._derivative(n_inputs, seeds, tangents)

    def _derivative(self, n_inputs, seeds, outputs):
        sources = *range(n_inputs), *[n_inputs + seed for seed in seeds]
        return Derivative(self, (len(sources), tuple(outputs)), sources, tuple(range(len(outputs))))

    def to_text(self, request):
        return json.dumps(request)

    def from_text(self, text):
        n_inputs, outputs = json.loads(text)
        return n_inputs, tuple(tuple(map(tuple, terms)) for terms in outputs)


def replaced(terms, old, new):
    """The product rule."""
    return [(*term[:at], new, *term[at + 1 :]) for term in terms for at, factor in enumerate(term) if factor == old]


class ProductPlan(Plan):
    def __init__(self, request, rows, strides):
        n_inputs, outputs = request
        super().__init__([((rows,), "float64")] * len(outputs))
        sums = [" + ".join(["0", *[" * ".join(f"x({i})" for i in term) for term in terms]]) for terms in outputs]
        generated = constants(INPUTS=n_inputs, OUTPUTS=len(outputs)) + f"#define SUMS {', '.join(sums)}"
        self.kernel, self.rows, self.strides = Kernel(SOURCE, "product", generated, threads=32), rows, strides

    def launch(self, queue, addresses):
        inputs, outputs = list(addresses.inputs), list(addresses.outputs)
        queue.launch(self.kernel, 1, inputs=inputs, strides=self.strides, outputs=outputs, rows=self.rows)


SOURCE = __file__.replace("test_primitive.py", "product.cu")
PRODUCT = Product("product of the tests")
REQUEST = 2, (((0, 0, 0, 1),),)  # a³b
A, B = np.random.default_rng(0).normal(size=(2, 7))


def test_on_our_tape(device):
    a, b = (cn.asarray(values, "float64", device=device) for values in (A, B))
    slope = cn.grad(lambda a: cn.sum(primitives.apply(PRODUCT, REQUEST, [a, b])[0]))
    np.testing.assert_allclose(cn.grad(lambda a: cn.sum(slope(a)))(a).numpy(), 6 * A * B)
    np.testing.assert_allclose(cn.jvp(slope, [a], [b])[1].numpy(), 6 * A * B * B)


def test_on_pytorchs_tape(place):
    a, b = (torch.tensor(values, device=place) for values in (A, B))

    def cubic(a):
        return function.apply(PRODUCT, REQUEST, [a, b])[0]

    (slope,) = torch.autograd.grad(cubic(a.requires_grad_()).sum(), a, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), a)[0], 6 * a * b)
    assert_close(torch.func.jvp(cubic, (a,), (b,))[1], 3 * a * a * b * b)
    assert_close(torch.func.vmap(cubic)(torch.stack([a, b]))[1], b**4)
