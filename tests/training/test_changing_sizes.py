"""Steps whose batch has a new size each time, as after ray marching. Most are replayed by a formula."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.selfcheck.passes import random_params, relative_error
from tests.fields.cuda.compare import GRID
from tests.training.support import replays_since_a_check

SIZES = [*range(33, 63), 131, 3, 47]


def eikonal(field, x, target):
    y, slope = field.value_and_grad(x)
    half = len(x) // 2
    return cn.sum((y - target) ** 2) / len(x) + 0.1 * cn.mean((cn.linalg.norm(slope[:half], axis=1) - 1) ** 2)


@pytest.mark.parametrize("loss", ["L2", eikonal])
def test_each_step_has_the_loss_and_the_gradient_of_float64(gpu, loss):
    network, rng = cn.MLP(32, 2, "Softplus", bias=True), np.random.default_rng(0)
    fields = cn.Field(3, 3, GRID, network, device=gpu), cn.Field(3, 3, GRID, network, "float64", device="cpu")
    trainers = [cn.Trainer(field, loss, cn.optimizers.SGD(1.0, l2_reg=0)) for field in fields]
    params = random_params(fields[0]._model, rng)
    for rows in SIZES:
        batch, losses, gradients = rng.random((2, rows, 3), np.float32), [], []
        for trainer in trainers:
            trainer.model.params = params
            losses.append(float(trainer.step(*batch)))
            gradients.append(params - trainer.model.params.numpy())
        assert losses[0] == pytest.approx(losses[1], rel=1e-2)
        assert relative_error(*gradients) < 1e-2
    assert replays_since_a_check(trainers[0]._replayer)
