"""The benchmarks' peers do the same work as we do, and their figures are labelled for what they are."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cupynn as cn
from benchmarks import __main__ as command
from benchmarks import floors, peers, torch_rows
from benchmarks.worker import Worker
from cupynn.apps.bench import rows
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS
from cupynn.apps.sdf import geometry, shape, training
from cupynn.runtime.device import CPU

ROOT = Path(__file__).parents[1]


def trained_size(workload):
    field = workload.field(precision="float32", device="cpu")
    field.params = np.random.default_rng(3).normal(0, 0.15, field.n_params).astype(np.float32)
    return field


def unpadded_layers(field, n_features):
    """Matrices and biases. The constant columns that pad the first matrix's input become part of its bias."""
    views = {name: view.numpy() for name, view in field.views().items() if name.startswith("layer")}
    count = len(field._model.network.layers)
    layers = [(views[f"layer{i}.weight"], views.get(f"layer{i}.bias")) for i in range(count)]
    matrix, bias = layers[0]
    if n_features < matrix.shape[1] and (padding := field._model.encoding.children[-1].value):
        bias = bias + padding * matrix[:, n_features:].sum(axis=1)
    return [(matrix[:, :n_features], bias), *layers[1:]]


def table(views):
    return np.concatenate([view.ravel() for name, view in views.items() if name.startswith("grid")])


def grid_and_mlp(workload, field):
    """The peer's model with `field`'s parameters. Our drop-in has the same grid, and needs no GPU."""
    torch = pytest.importorskip("torch")
    from benchmarks.peers_torch import GridAndMlp
    from cupynn import tinycudann

    model = GridAndMlp(tinycudann, workload, "float32").cpu()
    model.grid.params.data = torch.tensor(table({name: view.numpy() for name, view in field.views().items()}))
    for layer, (matrix, bias) in zip(model.layers, unpadded_layers(field, model.grid.n_output_dims), strict=True):
        layer.load_state_dict({"weight": torch.tensor(matrix)} | ({} if bias is None else {"bias": torch.tensor(bias)}))
    return model


def loss_and_gradient(field, loss):
    value, gradient = cn.value_and_grad(lambda params: loss(field._bound(params)))(field.params)
    return float(value), {name: view.numpy() for name, view in field.views(gradient).items()}


def assert_same_gradient(model, gradient):
    for actual, expected in [(model.grid.params, table(gradient)), (model.layers[1].weight, gradient["layer1.weight"])]:
        assert np.linalg.norm(actual.grad.numpy() - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["eikonal", "eikonal_small", "eikonal_wide"])
def test_the_eikonal_peer_has_our_loss_and_gradient(name):
    workload = replace(WORKLOADS[name], batch=192, encoding=WORKLOADS[name].encoding | {"log2_hashmap_size": 12})
    field, data = trained_size(workload), workload.data()
    model = grid_and_mlp(workload, field)
    from benchmarks.peers_torch import adam_step, eikonal_loss, torch

    def peer_loss():
        return eikonal_loss(name, model, *map(torch.tensor, data))

    arrays = [cn.asarray(array, device="cpu") for array in data]
    loss, gradient = loss_and_gradient(field, lambda bound: LOSSES[name](bound, *arrays))
    assert peer_loss().item() == pytest.approx(loss, rel=1e-4)
    adam_step(model, peer_loss, rate=1e-4)()
    assert_same_gradient(model, gradient)
    assert peer_loss().item() < loss


def test_the_surface_peer_has_our_model_loss_and_gradient(monkeypatch):
    monkeypatch.setattr(shape, "MESH_SAMPLES", 2000)
    volume = np.random.default_rng(0).normal(0, 0.1, (9, 9, 9)).astype(np.float32)
    monkeypatch.setattr(training, "rough_distance", lambda *_: volume)
    recipe, gear = replace(training.GPU_RECIPE, batch_size=256), shape.normalise(geometry.gear())
    workload, ours = floors.surface_workload(recipe), training.build_trainer(gear, recipe, CPU).model
    field = trained_size(workload)
    assert (field._model.encoding, field._model.network) == (ours._model.encoding, ours._model.network)

    model = grid_and_mlp(workload, field)
    from benchmarks.peers_torch import draw_near_surface, surface_loss, torch

    torch.manual_seed(0)
    points, normals = draw_near_surface(torch.tensor(np.hstack([gear.points, gear.normals])).float(), 256)
    assert (points.shape, normals.shape) == ((256, 3), (128, 3))
    peer_loss = surface_loss(model, torch.tensor(volume.T.copy()), points, normals)
    peer_loss.backward()

    our_loss = training.SurfaceLoss(training.target_rows(gear), volume, 256, CPU)
    batch = [cn.asarray(array, device=CPU) for array in (points.numpy(), np.pad(normals.numpy(), [(0, 128), (0, 0)]))]
    monkeypatch.setattr(our_loss, "draw", lambda: batch)
    loss, gradient = loss_and_gradient(field, our_loss)
    assert peer_loss.item() == pytest.approx(loss, rel=1e-4)
    assert_same_gradient(model, gradient)


@pytest.mark.parametrize("stacked", [False, True])
def test_the_laplacian_peer_has_our_loss_and_gradient(stacked, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pytest.importorskip("optax")
    from benchmarks.peers_jax import jax, loss

    workload = replace(WORKLOADS["laplacian"], batch=77)
    field, data = trained_size(workload), workload.data()
    arrays = [cn.asarray(array, device="cpu") for array in data]
    expected, gradient = loss_and_gradient(field, lambda bound: LOSSES["laplacian"](bound, *arrays))
    layers = [(matrix.T, bias) for matrix, bias in unpadded_layers(field, 3)]
    with jax.default_matmul_precision("highest"):  # If JAX was imported earlier, it may be on a GPU, with TF32.
        actual, slopes = jax.jit(jax.value_and_grad(lambda layers: loss(layers, *data, stacked, np.float32)))(layers)
    assert float(actual) == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(slopes[1][0].T, gradient["layer1.weight"], atol=1e-6)


def test_the_drop_in_is_not_taken_for_the_peer(monkeypatch):
    pytest.importorskip("torch")
    from benchmarks.peers_torch import tiny_cuda_nn
    from cupynn import tinycudann

    monkeypatch.setitem(sys.modules, "tinycudann", tinycudann)
    with pytest.raises(peers.Unavailable, match="drop-in"):
        tiny_cuda_nn()


def test_a_failing_peer_costs_only_its_own_result(tmp_path, monkeypatch):
    (tmp_path / "idle_peer.py").write_text(
        "import time\n"
        "from benchmarks.peers import Work\n"
        "def build():\n"
        "    return Work(lambda: time.sleep(1e-3), lambda: None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    worker = Worker(deadline=3)
    runner, idle = peers.Runner(worker), peers.Setup("idle", "idle_peer:build")
    try:
        assert "no_such_peer" in runner.outcome(peers.Setup("missing", "no_such_peer:build"))["unavailable"]
        assert "ValueError" in runner.outcome(peers.Setup("raises", "math:sqrt", (-1,)))["error"]
        assert "error" in runner.outcome(peers.Setup("dies", "os:_exit", (1,)))
        assert "error" in runner.outcome(peers.Setup("hangs", "time:sleep", (600,)))
        one_step = runner.outcome(idle)["wall_ms"]
        assert one_step >= 1
        assert runner.outcome(idle, steps=2000) == {"wall_ms": 2000 * one_step}
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("outcomes", "recorded", "expected"),
    [
        ({"a": {"wall_ms": 3}, "b": {"wall_ms": 2}}, 1, ("b", 2)),
        ({"a": {"wall_ms": 3}, "b": {"error": ""}}, 1, ("recorded", 1)),
        ({"a": {"wall_ms": 3}, "b": {"unavailable": ""}}, 4, ("a", 3)),
        ({}, 4, ("recorded", 4)),
        ({"a": {"error": ""}}, None, (None, None)),
    ],
)
def test_a_missing_setup_does_not_flatter_us(outcomes, recorded, expected):
    assert peers.best(outcomes, recorded) == expected


def test_every_row_has_peers_and_a_floor_below_them():
    assert set(command.RECORDED) == set(rows.ROWS | torch_rows.ROWS)
    for name, recorded in command.RECORDED.items():
        setups = peers.setups(name)
        assert len({setup.name for setup in setups}) == len(setups) > 1
        for card in recorded.keys() & floors.COPY_BYTES_PER_MS.keys():
            assert 0 < floors.floor(floors.stages(name, f"NVIDIA {card}")) < recorded[card]
        assert floors.stages(name, "Tesla T4") is None


def test_floors_match_sums_worked_out_separately():
    assert floors.floor(floors.stages("mlp64/infer", "H100")) == pytest.approx(2**20 * 48 * 4 / 3e9)
    weights = 128 * 128 * 5 + 128 * 3
    assert floors.stages("oneblob128/train", "H200")["matrices"] == pytest.approx(6 * weights * 2**18 / 790e9)
    adam = 32 * 12.2e6 / 4.2e9
    assert floors.floor(floors.stages("nerf_rays/train", "H200")) == pytest.approx(0.052 + 0.162 + adam, rel=1e-2)


@pytest.mark.parametrize("no_peers", [False, True])
def test_the_report_names_its_peer(no_peers, tmp_path, monkeypatch, capsys):
    def outcome(self, setup):
        return {"error": "it broke"} if "Trainer" in setup.name else {"wall_ms": 1.0 if "TF32" in setup.name else 2.0}

    monkeypatch.setattr(peers.Runner, "_run", outcome)
    results = {"sdf/fit": {"wall_ms": 400.0}, "image/train": {"wall_ms": 0.223}, "mlp64/train": {"error": "wrong"}}
    options = argparse.Namespace(json=tmp_path / "rows.json", kernels=False, no_peers=no_peers)
    command.report("NVIDIA H100 80GB HBM3", results, options)
    surface, image, broken = json.loads(options.json.read_text())["rows"].values()
    peer, ratio = ("recorded", 7.2) if no_peers else ("tcnn grid + torch MLP, graph, TF32", 5)
    assert (surface["peer"], surface["ratio"], surface["recorded_ms"]) == (peer, ratio, 2880)
    assert surface["over_floor"] == 400 / surface["floor_ms"]
    assert (image["peer"], image["ratio"], broken["ratio"]) == ("recorded", 2, None)
    printed = capsys.readouterr().out
    assert printed.splitlines()[2].endswith(peer) and "wrong" in printed
    assert ("it broke" in printed) != no_peers


def test_a_row_through_pytorch_takes_turns_with_its_peers_and_an_idle_module(tmp_path, monkeypatch, capsys):
    times = {"benchmarks.torch_rows:work": 2.0, "benchmarks.torch_rows:idle_work": 1.5}
    monkeypatch.setattr(peers.Runner, "in_turns", lambda self, *setups: [times.get(s.function, 6.0) for s in setups])
    options = argparse.Namespace(json=tmp_path / "rows.json", kernels=False, no_peers=False)
    command.report("NVIDIA H200", {"eikonal/dropin": {"wall_ms": 9.0}}, options)
    (row,) = json.loads(options.json.read_text())["rows"].values()
    assert (row["wall_ms"], row["idle_ms"], row["ratio"]) == (2, 1.5, 3)
    assert "1.500 ms, a ratio of 4.00" in capsys.readouterr().out


@pytest.mark.parametrize("row", torch_rows.ROWS)
def test_an_idle_module_gets_a_gradient_through_the_rows_own_loss(row):
    torch = pytest.importorskip("torch")
    from benchmarks.idle import IdleModule

    workload = replace(WORKLOADS[row.split("/")[0]], batch=64)
    module = IdleModule(7, workload.n_outputs, torch.float16, "cpu")
    torch_rows.LOSSES[row](module, *map(torch.tensor, workload.data())).backward()
    assert module.params.grad.shape == (7,)


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("nothing", "image/train")])
def test_a_bad_pattern_is_refused(pattern, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", pattern])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err
