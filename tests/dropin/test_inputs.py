"""Batches, dtypes and values that tiny-cuda-nn's users have run into."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

import cupynn.tinycudann as tcnn
from tests.dropin.configs import HARMONICS, grid, mlp, nerfacto_base, small_field
from tests.older import require
from tests.torch_bridge.support import Twin, assert_close, assert_matches_twin, points, trained


def value_and_gradient(module, x):
    y = module(x)
    return y, *grad(y.sum(), module.params)


def test_a_huge_row_saturates_and_a_nan_row_spoils_no_other(place):
    network, x = tcnn.Network(3, 3, mlp(64, 2, output_activation="Sigmoid")).to(place), points(50, device=place)
    expected = network(x)
    x[3], x[17] = 1e4, torch.nan
    y, others = network(x), [row for row in range(50) if row not in (3, 17)]
    assert y[3].tolist() == [1, 1, 1] and torch.equal(y[others], expected[others])


def test_the_gradient_scaler_takes_a_finite_step_and_skips_an_infinite_one(place):
    require("torch", "2.3")
    field, x, scaler = small_field(place), points(1000, device=place), torch.amp.GradScaler(place.type, 65536)
    optimizer, twin = torch.optim.Adam(field.parameters(), eps=1e-15), Twin(field)

    def step(factor):
        before = field.params.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(place.type, torch.float16):
            loss = F.mse_loss(field(x), torch.full((1000, 1), 0.5, device=place))
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return not torch.equal(field.params, before)

    assert step(1)
    assert_close(field.params.grad, grad((twin(x) - 0.5).square().mean(), twin.params)[0], 1e-2)
    assert not step(torch.inf) and not field.params.grad.isfinite().all()


@pytest.mark.parametrize("cotangent", [1, 2**-20])
def test_many_identical_points_neither_saturate_nor_underflow(place, cotangent):
    encoding, count = tcnn.Encoding(3, grid()).to(place), 2**20 if place.type == "cuda" else 2**12
    y = encoding(torch.tensor([0.3, 0.6, 0.2], device=place).expand(count, 3))
    y.backward(y.new_full((1, 1), cotangent).expand_as(y))
    sums = torch.stack([level.sum(0) for level in encoding.params.grad.view(-1, 2).split([64, 512, 4096, 4096])])
    assert_close(sums, torch.full((4, 2), count * cotangent), 2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3), (None, 5e-4)])
def test_an_encodings_dtype(place, dtype, tolerance):
    encoding, x = trained(tcnn.Encoding(3, grid(), dtype=dtype), place), points(100, device=place)
    assert encoding(x).dtype == encoding.dtype == (dtype or torch.float16) and encoding.params.dtype == torch.float32
    assert_matches_twin(encoding, lambda module: value_and_gradient(module, x), tolerance)


def test_an_empty_batch(place):
    field, x = small_field(place), points(0, device=place).requires_grad_()
    y = field(x)
    (y.sum() + grad(y.sum(), x, create_graph=True)[0].sum()).backward()
    assert y.shape == (0, 1) and x.grad.shape == (0, 3)
    assert torch.equal(field.params.grad, torch.zeros_like(field.params))


def test_batches_of_any_size(place):
    field = small_field(place)
    for batch in 1, 255, 257, 100_003 if place.type == "cuda" else 1003, 1:
        x = points(batch, device=place)
        assert_matches_twin(field, lambda module, x=x: value_and_gradient(module, x), 1e-2)


def test_points_of_any_layout_and_dtype(place):
    field, x = small_field(place), points(40, device=place)
    big = points(41, 7, device=place)
    for odd in x.t().contiguous().t(), big[1:, 2:5], x[:1].expand(40, 3), x.double(), x.half(), x.view(4, 10, 3):
        plain = odd.float().reshape(40, 3).clone().requires_grad_()
        y, expected = field(odd.requires_grad_()), field(plain)
        assert torch.equal(y, expected.view(*odd.shape[:-1], 1))
        (gradient,) = grad(y.sum(), odd)
        assert gradient.dtype == odd.dtype
        assert_close(gradient, grad(expected.sum(), plain)[0].view(odd.shape), 1e-3)
    assert torch.equal(field(x.round().long()), field(x.round()))
    assert field(points(24, device=place).view(8, 3, 3)).shape == (8, 3, 1)


def test_points_outside_the_cube(place):
    encoding = trained(tcnn.Encoding(3, grid(), dtype=torch.float32), place)
    x = torch.tensor([[0, 0, 0], [1, 1, 1], [-1, -1, -1], [-10, 3, 10.0]], device=place)
    assert_matches_twin(encoding, lambda module: value_and_gradient(module, x), 1e-5)
    encoding.params.data.fill_(1)
    wild = torch.tensor([[1e30] * 3, [-1e30] * 3, [torch.nan] * 3], device=place)
    assert_close(value_and_gradient(encoding, torch.cat([x, wild]))[0][:4], torch.ones(4, 8), 1e-6)


def test_harmonics_off_the_sphere():
    encoding = tcnn.Encoding(3, {**HARMONICS, "degree": 3})
    expected = torch.tensor([[0.282, -1.466, 1.466, -1.466, 9.83, -9.83, 8.20, -9.83, 0]])
    assert_close(encoding(torch.full((1, 3), 2.0, device=encoding.params.device)), expected, 1e-3)


def test_a_grid_of_very_fine_levels():
    encoding = tcnn.Encoding(3, grid(16, 19, 16, 2), dtype=torch.float32)
    assert encoding.params.numel() == 14_229_504
    encoding.params.data.mul_(5000)
    x = points(50, device=encoding.params.device).requires_grad_()

    def by_level(module):
        y = module(x)
        slopes = [grad(level.sum(), x, retain_graph=True) for level in y.split(2, 1)]
        return y.split(2, 1), slopes, grad(y.sum(), module.params)

    assert_matches_twin(encoding, by_level, 1e-5)


def test_errors_name_what_came_and_what_was_expected():
    field = small_field("cpu")
    with pytest.raises(RuntimeError, match=r"\(\.\.\., 3\), got \(8, 4\)"):
        field(torch.rand(8, 4))
    with pytest.raises(RuntimeError, match="floating-point dtype, got torch.complex64"):
        field(torch.rand(8, 3).cfloat())
    with pytest.raises(RuntimeError, match="on cpu.*on meta"):
        field(torch.rand(8, 3, device="meta"))
    field.params.data = torch.zeros(5)
    with pytest.raises(RuntimeError, match="19,584 parameters.*got 5"):
        field(torch.rand(8, 3))


@pytest.mark.gpu
def test_points_on_the_cpu_are_moved_with_a_warning(cuda):
    field, x = small_field(cuda), points(10, device="cpu").requires_grad_()
    with pytest.warns(UserWarning, match="CUDA tensor"):
        y = field(x)
    assert torch.equal(y, field(x.to(cuda))) and grad(y.sum(), x)[0].is_cpu


@pytest.fixture
def large_gpu(cuda):
    tcnn.free_temporary_memory()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    yield cuda
    tcnn.free_temporary_memory()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    ("build", "batch"), [(nerfacto_base, 12_582_912), (lambda: tcnn.Encoding(3, grid(16, 19, 16, 1.38)), 2**26 + 1)]
)
def test_the_last_rows_of_a_huge_batch(large_gpu, build, batch):
    module, x = build(), torch.rand(batch, 3, device=large_gpu, requires_grad=True)
    module.params.data.uniform_(-0.5, 0.5)
    y, alone = module(x), module(x[-1000:])
    cotangent = torch.zeros_like(y)
    cotangent[-1000:] = 1
    assert_close(y[-1000:], alone, 1e-3)
    assert_close(grad(y, (x, module.params), cotangent), grad(alone.sum(), (x, module.params)), 1e-2)


@pytest.mark.gpu
@pytest.mark.large
def test_more_parameters_than_31_bits_count(large_gpu, monkeypatch):
    monkeypatch.setattr(
        "cupynn.fields.spec.initial.initial_pieces", lambda *_: ()
    )  # Slow, and no part of this gradient.
    encoding = tcnn.Encoding(3, grid(17, 24, 256, 1.2, n_features_per_level=8))
    assert encoding.params.numel() == 2_281_701_376
    encoding(points(1000, device=large_gpu))[:, -8:].sum().backward()
    assert_close(encoding.params.grad[-(2**27) :].sum(), torch.tensor(8000), 1e-4)
    assert not encoding.params.grad[: -(2**27)].any()


@pytest.mark.gpu
def test_memory_levels_off_survives_exhaustion_and_returns(cuda):
    tcnn.free_temporary_memory()
    start, field, x = torch.cuda.memory_reserved(), small_field(cuda), points(2**18, device=cuda)
    optimizer, reserved = torch.optim.Adam(field.parameters(), fused=True), []
    for batch in torch.randint(1, 2**18, (1000,), generator=torch.Generator().manual_seed(0)).tolist():
        optimizer.zero_grad()
        field(x[:batch]).float().square().mean().backward()
        optimizer.step()
        reserved.append(torch.cuda.memory_reserved() - start)
    assert reserved[-1] <= 1.5 * reserved[499] and reserved[-1] < 2**29
    with pytest.raises(torch.cuda.OutOfMemoryError):
        field(x[:1].expand(2**40, 3))
    field.load_state_dict(small_field(cuda).state_dict())  # Training has brought the outputs to zero.
    assert_matches_twin(field, lambda module, x=x: module(x[:1000]), 1e-2)
    del field, optimizer, x
    tcnn.free_temporary_memory()
    assert torch.cuda.memory_reserved() <= start + 2**26  # cuBLAS may have taken a workspace for the comparison.
