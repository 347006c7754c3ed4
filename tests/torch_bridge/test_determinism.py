"""The two ways to ask PyTorch's modules for the same bits on every run."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

import cupynn.tinycudann as tcnn
from cupynn.torch import Field, load, queue, wrap
from tests import golden
from tests.torch_bridge.support import Twin, assert_close, eikonal, points, slope, trained
from tests.training.test_determinism import both_ways

MODEL = 2, 3, golden.TRAINING["encoding"], golden.TRAINING["network"]


@pytest.fixture(autouse=True)
def restored_flag():
    yield
    torch.use_deterministic_algorithms(False)


def assert_repeats(x, compute):
    one, other = both_ways(queue.current(x).gpu, lambda: compute().detach().cpu().numpy())
    assert (one == other).all()
    return torch.from_numpy(one)


@pytest.fixture
def x(kernels):
    return points(20_000 if kernels.type == "cuda" else 300, 2, device=kernels)


@pytest.mark.parametrize("by_flag", [False, True], ids=["argument", "flag"])
def test_a_second_order_gradient_repeats(x, by_flag):
    field = trained(Field(*MODEL, precision="float32", deterministic=not by_flag), x.device)
    loss, twin = eikonal(field.value_and_grad(x)[1]), Twin(field)
    expected = grad(eikonal(slope(twin(x.requires_grad_())[:, 0], x)), twin.params)[0]
    torch.use_deterministic_algorithms(by_flag)  # After the forward pass.
    assert_close(assert_repeats(x, lambda: grad(loss, field.params, retain_graph=True)[0]), expected, 1e-2)


def test_the_drop_in_trains_to_the_same_bits_whatever_torchs_seed(x):
    seeds, target = iter(range(2)), x[:, [0, 1, 1]]

    def train():
        torch.manual_seed(next(seeds))
        model = tcnn.NetworkWithInputEncoding(*MODEL).to(x.device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(100):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x).float(), target)
            loss.backward()
            optimizer.step()
        assert loss < 0.02
        return model.params

    torch.use_deterministic_algorithms(True)
    assert_repeats(x, train)


@pytest.mark.gpu
def test_a_wrapped_look_up_follows_the_flag(x):
    table, rows = torch.zeros(5, 2, device=x.device, requires_grad=True), (5 * x[:, 0]).long()
    expected = grad(table[rows], table, x)[0]
    torch.use_deterministic_algorithms(True)
    look_up = wrap(lambda table, rows: table[rows])
    assert_close(assert_repeats(x, lambda: grad(look_up(table, rows), table, x)[0]), expected, 1e-4)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_file_keeps_the_request(tmp_path, deterministic):
    Field(*MODEL, deterministic=deterministic, device="cpu").save(tmp_path / "field.safetensors")
    assert load(tmp_path / "field.safetensors", "cpu").deterministic is deterministic
