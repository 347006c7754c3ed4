"""At the default precision, a run ends within three times float32's error. `pytest -s` prints the errors."""

from functools import partial

import pytest

from tests.training import problems


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the model goes on in float32")
@pytest.mark.parametrize("name", ["picture", "smooth_picture", "overfitted", "sound", "burgers", "eikonal"])
def test_beside_float32(name):
    problem = getattr(problems, name)()
    solve = partial(problem.solve, deterministic=name == "burgers")  # Two runs of that differ by up to 3 times.
    trainers = solve(), solve("float32"), solve(widen=False)
    default, exact, narrow = map(problem.error, trainers)
    print(f"{name}: {default:.1e} ending in {trainers[0].model.precision}, {exact:.1e} in float32, {narrow:.1e} if not")
    assert default < 3 * exact and exact < 0.02
    assert trainers[0].skipped_steps < problem.steps / 100
