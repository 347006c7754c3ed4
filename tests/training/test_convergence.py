"""At the default precision, a run ends within three times float32's error. `pytest -s` prints the errors."""

from statistics import geometric_mean

import pytest

from tests.training import problems


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the model goes on in float32")
@pytest.mark.parametrize("name", ["picture", "smooth_picture", "overfitted", "sound", "eikonal"])
def test_beside_float32(name):
    problem = getattr(problems, name)()
    trainers = problem.solve(), problem.solve("float32"), problem.solve(widen=False)
    default, exact, narrow = map(problem.error, trainers)
    print(f"{name}: {default:.1e} ending in {trainers[0].model.precision}, {exact:.1e} in float32, {narrow:.1e} if not")
    assert default < 3 * exact and exact < 0.02
    assert trainers[0].skipped_steps < problem.steps / 100


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the model goes on in float32")
def test_burgers_beside_float32():
    """The error is mostly the shock's place, and runs in one precision can differ threefold, so seeds are averaged."""
    problem, errors = problems.burgers(), {}
    for precision in "float16", "float32":
        trainers = [problem.solve(precision, seed, deterministic=True) for seed in (1337, 1, 2)]
        errors[precision] = list(map(problem.error, trainers))
        print(f"burgers in {precision}:", *[f"{error:.1e}" for error in errors[precision]])
        assert (
            all(trainer.skipped_steps < problem.steps / 100 for trainer in trainers) and max(errors[precision]) < 0.01
        )
    assert geometric_mean(errors["float16"]) < 3 * geometric_mean(errors["float32"])
