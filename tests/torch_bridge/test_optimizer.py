"""`cupynn.torch.Adam` against its formula in float64, and against PyTorch's Adam where they should agree."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.optim import lr_scheduler

import cupynn.tinycudann as tcnn
from cupynn.torch import Adam
from tests.torch_bridge.support import assert_close, eikonal, points, smooth_field, trained

GRID = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 7, "base_resolution": 4}


def noise(*shape, device, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(device)


def train(module, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        module(points(3, device=module.params.device, seed=seed)).sin().sum().backward()
        optimizer.step()
    return module.params.detach().clone()


def new_module(kind, device):
    """And where its tables are among its parameters."""
    if kind == "encoding":
        return trained(tcnn.Encoding(3, GRID), device), slice(None)
    if kind == "drop-in":
        module = tcnn.NetworkWithInputEncoding(3, 1, GRID, {"n_neurons": 16, "n_hidden_layers": 1})
        return pickle.loads(pickle.dumps(trained(module, device))), slice(2 * 16 * 16, None)
    field = copy.deepcopy(smooth_field(device))
    first, last = (field.views()[f"grid0.level{level}"] for level in range(2))
    return field, slice(first.storage_offset(), last.storage_offset() + last.numel())


@pytest.mark.parametrize("kind", ["field", "encoding", "drop-in"])
def test_only_entries_of_a_table_sit_a_step_out(place, kind):
    module, tables = new_module(kind, place)
    plain = Parameter(noise(37, device=place, dtype=module.params.dtype))
    optimizer = Adam([module.params, plain], lr=0.01, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.1)
    start = torch.cat([module.params, plain]).detach().double()
    expected, (m, v, count) = start.clone(), torch.zeros(3, len(start)).to(start)
    in_table = torch.zeros_like(start, dtype=torch.bool)
    in_table[: len(module.params)][tables] = True
    for seed in range(5):
        g = noise(len(start), device=place, seed=seed).to(plain).double()
        g[g.abs() < 1] = 0
        module.params.grad, plain.grad = (part.to(plain, copy=True) for part in g.split([len(module.params), 37]))
        optimizer.step()
        assert torch.equal(torch.cat([module.params.grad, plain.grad]).double(), g)
        live = (g != 0) | ~in_table
        g, count = g + 0.1 * expected, count + live
        m, v = torch.where(live, 0.8 * m + 0.2 * g, m), torch.where(live, 0.99 * v + 0.01 * g * g, v)
        change = 0.01 * (1 - 0.99**count).sqrt() / (1 - 0.8**count) * m / (v.sqrt() + 1e-3)
        expected -= torch.where(live, change, 0)
    moved = torch.cat([module.params, plain]) - start
    assert_close(moved, expected - start, 1e-10 if kind == "field" else 1e-4)
    assert (count == 0).any() and not moved[count == 0].any()


def test_groups_schedulers_and_odd_tensors_as_in_pytorchs_adam(place):
    def moved(kind):
        tensors = [noise(*shape, device=place) for shape in [(), (5, 7), (2051,), (0,), (3,)]]
        tensors += [noise(3, 5, device=place).T, noise(12, device=place)[1:]]
        params, starts = list(map(Parameter, tensors)), [tensor.clone() for tensor in tensors]
        groups = [{"params": params[:2], "lr": 0.1, "weight_decay": 0.5}, {"params": params[2:6]}]
        optimizer = kind(groups, lr=0.01, betas=(0.8, 0.99), eps=1e-30)
        optimizer.add_param_group({"params": params[6:], "lr": torch.tensor(0.03, dtype=torch.float64)})
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            sum((3 * each + step).sin().sum() for each in params[:4] + params[5:]).backward()
            optimizer.step()
            scheduler.step()
        assert params[4] not in optimizer.state
        return torch.cat([(each - start).flatten() for each, start in zip(params, starts, strict=True)])

    assert_close(moved(Adam), moved(lambda *args, **options: torch.optim.Adam(*args, **options, foreach=False)))


def test_parameters_whose_gradients_share_their_memory(place):
    a, b = (Parameter(torch.zeros(6, dtype=torch.float64, device=place)) for _ in range(2))
    a.grad = b.grad = torch.ones_like(a)
    Adam([a, b], lr=0.5, eps=0).step()
    assert_close(torch.cat([a, b]), torch.full((12,), -0.5))


def test_a_saved_state_goes_on_where_it_stopped(place):
    field = smooth_field(place, deterministic=True)
    optimizer, file = Adam(field.parameters(), lr=0.01, betas=(0.8, 0.99)), io.BytesIO()
    train(field, optimizer, range(3))
    torch.save(optimizer.state_dict(), file)
    loaded = copy.deepcopy(field)
    fresh = Adam(loaded.parameters())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    copies = [(loaded, fresh), pickle.loads(pickle.dumps((field, optimizer))), copy.deepcopy((field, optimizer))]
    expected = train(field, optimizer, range(3, 6))
    for pair in copies:
        assert torch.equal(train(*pair, range(3, 6)), expected)


@pytest.mark.parametrize("steps", [3, 40_000, 100_000])
def test_it_takes_over_from_pytorchs_adam(place, steps):
    """The counts pass the limits of 16 bits, and then widen, because the second decay becomes a slow one."""
    ours, theirs = (Parameter(noise(9, device=place)) for _ in range(2))
    optimizers = Adam([ours]), torch.optim.Adam([theirs], betas=(0.8, 0.99), eps=1e-30)
    theirs.grad = torch.ones_like(theirs)
    optimizers[1].step()
    optimizers[1].state[theirs]["step"].fill_(steps)
    saved = copy.deepcopy(optimizers[1].state_dict())
    saved["param_groups"][0]["capturable"] = True
    optimizers[0].load_state_dict(saved)
    optimizers[0].load_state_dict(optimizers[0].state_dict())
    start = ours.data.copy_(theirs).clone()
    for beta2 in 0.99, 0.9999 if steps < 2**16 else 0.99:
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            optimizer.param_groups[0]["betas"], params.grad = (0.8, beta2), params.detach().sin()
            optimizer.step()
    assert_close(ours - start, theirs - start)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch has no scaler for the CPU")
def test_a_scaler_unscales_and_skips(place):
    field, plain = smooth_field(place), smooth_field(place)
    optimizer, scaler = Adam(field.parameters(), lr=0.01, eps=1.0), torch.amp.GradScaler(place.type)
    for seed, factor in (0, 1), (7, torch.inf), (1, 1):
        optimizer.zero_grad()
        scaler.scale(field(points(3, device=place, seed=seed)).sin().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert_close(field.params, train(plain, Adam(plain.parameters(), lr=0.01, eps=1.0), range(2)))


def test_a_backward_pass_through_old_values_is_refused(field, x):
    optimizer, stale = Adam(field.parameters()), field(x).sum()
    train(field, optimizer, [0])
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_settings_that_change_in_every_step_are_reported(kernels):
    params = Parameter(noise(3, device=kernels))
    optimizer, params.grad = Adam([params]), torch.ones_like(params)
    with pytest.warns(UserWarning, match="cycle_momentum"):
        for step in range(6):
            optimizer.param_groups[0]["eps"] = 1.0 if step % 2 else 1e-8
            optimizer.step()


@pytest.mark.parametrize(
    "setting", [{"lr": -1}, {"lr": torch.ones(2)}, {"betas": 0.9}, {"betas": (0.9, 1)}, {"eps": "0"}, {"amsgrad": True}]
)
def test_bad_settings(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        Adam([{"params": [Parameter(torch.ones(1))], **setting}])


@pytest.mark.parametrize("fault", ["float16", "sparse", "gradient like", "exp_avg of shape"])
def test_a_bad_tensor_stops_the_step_before_anything_changes(place, fault):
    good, bad = (Parameter(noise(3, device=place)) for _ in range(2))
    optimizer = Adam([{"params": [good]}, {"params": [bad]}])
    if fault == "float16":
        bad.data = bad.data.half()
    good.grad, bad.grad = torch.ones_like(good), torch.ones_like(bad)
    if fault == "sparse":
        bad.grad = bad.grad.to_sparse()
    if fault == "gradient like":
        bad.data = noise(4, device=place)
    if fault == "exp_avg of shape":
        optimizer.state[bad]["exp_avg"] = noise(2, device=place)
    with pytest.raises((ValueError, TypeError), match=fault):
        optimizer.step()
    assert torch.equal(good, noise(3, device=place))


@pytest.mark.gpu
def test_a_captured_step_of_several_calls_sees_a_new_rate(cuda):
    x, side, graph = points(999, device=cuda).double(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    field, eager = smooth_field(cuda), smooth_field(cuda)
    rate = torch.tensor(0.01, dtype=torch.float64, device=cuda)
    captured, plain = Adam(field.parameters(), lr=rate), Adam(eager.parameters(), lr=0.01)

    def step(module, optimizer):
        optimizer.zero_grad()
        (module(x).sin().sum() + module(x / 2).sum() + eikonal(module.value_and_grad(x)[1])).backward()
        optimizer.step()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(field, captured)
    side.synchronize()
    with torch.cuda.graph(graph):
        step(field, captured)
    step(eager, plain)
    for value in 0.02, 0.005:
        plain.param_groups[0]["lr"] = value
        step(eager, plain)
        rate.fill_(value)
        graph.replay()
    assert_close(field.params, eager.params, 1e-8)
