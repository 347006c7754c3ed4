"""A plan from formulas makes the very launches of the plan that is worked out in full."""

import gc
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.render.passes.composite import Composite
from cupynn.render.passes.primitive import RENDERING
from cupynn.runtime.derived_plans import plan_for
from cupynn.runtime.device import Launcher
from cupynn.runtime.dry_run import DryRun, typical_limits
from cupynn.runtime.plan import Addresses
from cupynn.selfcheck import passes
from tests.fields.cuda.compare import DUAL, GRID, SMOOTH


class Place(NamedTuple):
    shape: tuple
    strides: tuple
    address: int


class Ledger(Launcher):
    """A queue without memory."""

    limits = typical_limits(90, warpgroups=True)

    def __init__(self):
        self.launches = []

    def empty(self, shape, dtype):
        return Place(shape, (), 2**44 + 512 * len(self.launches))

    zeros = empty

    def address(self, memory):
        return memory.address

    def strides(self, memory):
        return memory.strides

    def launch_all(self, launches):
        self.launches += launches


class Counting:
    """A primitive that counts the plans that it works out."""

    def __init__(self, primitive):
        self.primitive, self.count = primitive, 0

    def plan(self, *arguments):
        self.count += 1
        return self.primitive.plan(*arguments)


def training_pass(model, algebra):
    every = tuple(range(algebra.size))
    return replace(passes.training_pass(model, algebra), x=every, g=every)


def mlp(*arguments, precision="float16", encoding=GRID, **options):
    return build_model(3, 3, encoding, cn.MLP(*arguments, **options), precision)


LOSS = {"dparams": (0,), "loss": "L2"}
REQUESTS = {
    "values": Request(SMOOTH, y=(0,)),
    "second order": training_pass(SMOOTH, DUAL),
    "named loss": Request(SMOOTH, **LOSS),
    "count": replace(training_pass(SMOOTH, REAL), has_count=True),
    "streamed": training_pass(mlp(256, 3), REAL),
    "layered": training_pass(mlp(1024, 2), REAL),
    "narrow": training_pass(mlp(20, 3, "Tanh", precision="float64", encoding=None), DUAL),
    "weight norm": training_pass(mlp(32, 1, weight_norm=True), REAL),
    "encoding": training_pass(build_model(3, None, GRID, None, "float16"), REAL),
    "compositing": Composite("float32", 3, True, 1e-4),
}
ALLOCATING = {
    "deterministic": replace(training_pass(SMOOTH, REAL), deterministic=True),
    "encoding's loss": Request(build_model(3, None, GRID, None, "float16"), **LOSS),
}


def compare(primitive, request, rng, rows, is_tidy):
    """One run on random addresses. Untidy inputs may be unaligned, or in Fortran's order."""

    def address():
        return 512 * int(rng.integers(1, 2**30))

    def placed(kind):
        shape = tuple(size if isinstance(size, int) else rows for size in kind.shape)
        is_odd = not is_tidy and not kind.aligned and rng.random() < 0.3
        strides = (1,) if len(shape) == 1 else (1, rows) if is_odd else (shape[1], 1)
        return Place(shape, strides, address() + 8 * (is_odd and rng.random() < 0.5) if all(shape) else 0)

    inputs, ours, theirs = list(map(placed, request.signature.inputs)), Ledger(), Ledger()
    plan = plan_for(primitive, request, ours, inputs, False)
    expected = primitive.primitive.plan(request, theirs, inputs, False)
    assert (plan.outputs, plan.residual_parts) == (expected.outputs, expected.residual_parts)
    for name in "scratch_bytes", "residual_bytes":
        assert getattr(expected, name) <= getattr(plan, name) <= getattr(expected, name) * 33 / 32
    is_filled, is_sink = (not is_tidy and rng.random() < 0.5 for _ in range(2))
    outputs, residual = tuple(address() for _ in plan.outputs), address() * plan.residual_parts
    places = tuple(each.address for each in inputs), outputs, address(), residual
    flags = bool(is_filled and residual), is_sink
    plan.work_out(ours, (*flags, residual, places[2], *outputs, *places[0]))
    expected.launch(theirs, Addresses(*places, *flags))
    assert ours.launches == theirs.launches


@pytest.mark.parametrize("name", REQUESTS | ALLOCATING)
def test_the_launches_are_those_of_the_full_plan(name):
    request, rng = (REQUESTS | ALLOCATING)[name], np.random.default_rng(0)
    primitive = Counting(FIELD if isinstance(request, Request) else RENDERING)
    for steps in 80, 20:
        primitive.count = 0
        for _ in range(steps):
            compare(primitive, request, rng, int(rng.integers(90_000, 100_000)), is_tidy=True)
    assert primitive.count == (0 if name in REQUESTS else 20)
    for _ in range(150):
        compare(primitive, request, rng, int(2 ** rng.uniform(-1, 21)), is_tidy=False)


def test_a_plan_allocates_the_same_before_and_after_its_formulas():
    primitive, inputs = Counting(FIELD), [Place((90_001, 3), (3, 1), 512), Place((SMOOTH.n_params,), (1,), 1024)]
    plans = [plan_for(primitive, REQUESTS["values"], Ledger(), inputs, False) for _ in range(20)]
    assert not plans[0].is_cheap and plans[-1].is_cheap
    assert len({(plan.scratch_bytes, plan.residual_bytes) for plan in plans}) == 1


@pytest.mark.parametrize("name", ["second order", "deterministic"])
def test_one_plan_at_ever_new_addresses(name, monkeypatch):
    request, rng = (REQUESTS | ALLOCATING)[name], np.random.default_rng(0)
    shapes = request.signature.shapes(request.signature.inputs, [(999, 3)] * len(request.signature.inputs))
    inputs = [Place(shape, (*shape[1:], 1), 512) for shape in shapes]
    plan, worked_out = FIELD.plan(request, Ledger(), inputs, False), []
    launch = plan.launch
    monkeypatch.setattr(plan, "launch", lambda *arguments: worked_out.append(launch(*arguments)))
    for _ in range(30):
        addresses, ours, theirs = (512 * rng.integers(1, 2**30, len(inputs))).tolist(), Ledger(), Ledger()
        plan.run(ours, addresses)
        FIELD.plan(request, theirs, inputs, False).run(theirs, addresses)
        assert ours.launches == theirs.launches
    assert len(worked_out) == 30 if name in ALLOCATING else len(worked_out) < 15


class Forgetful(DryRun):
    def launch_all(self, launches, stream=None):
        pass


def test_steps_of_ever_new_sizes_leave_nothing_behind():
    device = Forgetful(typical_limits(90))
    field = cn.Field(3, 3, GRID, cn.MLP(32, 2, "Softplus"), device=device)
    trainer = cn.Trainer(field, lambda field, x: cn.mean(field.value_and_grad(x)[1] ** 2), widen=False)

    def count_after(sizes):
        for rows in sizes:
            trainer.step(cn.zeros((rows, 3), device=device))
        return sum(str(type(each).__module__).startswith("cupynn") for each in gc.get_objects())

    before = count_after(range(1100, 1400))
    assert count_after(range(1400, 1600)) - before < 100
