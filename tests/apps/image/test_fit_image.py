import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cupynn as cn
from cupynn.apps import FitError, fit_image, run

CHECKPOINT = "checkpoint.safetensors"
CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "base_resolution": 4, "log2_hashmap_size": 6},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1},
    "loss": {"otype": "RelativeL2"},
    "optimizer": {"otype": "EMA", "decay": 0.5, "nested": {"otype": "Adam", "learning_rate": 1e-2}},
}


def waves(height, width, channels, dtype=np.uint8):
    y, x = np.indices((height, width))[..., None]
    values = (np.iinfo(dtype).max * (0.5 + 0.4 * np.sin(0.3 * x + 0.15 * y + np.arange(channels)))).astype(dtype)
    return values[..., 0] if channels == 1 else values


@pytest.fixture
def fit(tmp_path):
    """Fits a small picture into a folder of the test's."""
    Image.fromarray(waves(12, 17, 3)).save(tmp_path / "in.png")
    (tmp_path / "config.json").write_text("// A comment.\r\n" + json.dumps(CONFIG), encoding="utf-8-sig")

    def fit(out="out", source="in.png", config=None, **options):
        source, config = (name and tmp_path / name for name in (source, config))
        return fit_image(source, out=tmp_path / out, config=config, **{"device": "cpu", "progress": False, **options})

    return fit


@pytest.mark.parametrize(
    "pixels", [waves(21, 34, 3), waves(30, 9, 1, np.uint16), waves(1, 20, 2)], ids=["colour", "deep", "one row"]
)
def test_reconstruction_and_psnr(pixels, fit, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "in.png")
    report = fit(steps=120, batch_size=512).report
    field, white = cn.load(tmp_path / "out" / "field.safetensors", device="cpu"), np.iinfo(pixels.dtype).max
    y, x = np.indices(pixels.shape[:2]) + 0.5
    values = field(np.stack([x / pixels.shape[1], y / pixels.shape[0]], -1)).numpy().reshape(pixels.shape)
    assert report["psnr"] > 30
    assert report["psnr"] == pytest.approx(-10 * np.log10(np.mean((values - pixels / white) ** 2)), abs=0.01)
    written = np.asarray(Image.open(tmp_path / "out" / "reconstruction.png"))
    assert written.dtype == pixels.dtype
    np.testing.assert_allclose(written, values.clip(0, 1) * white, atol=0.6)


def after_step(monkeypatch, number, action):
    step = cn.Trainer.step

    def watched(trainer):
        loss = step(trainer)
        if trainer.steps == number:
            action()
        return loss

    monkeypatch.setattr(cn.Trainer, "step", watched)


def crash():
    raise SystemExit


@pytest.mark.parametrize("stop, config", [("interrupt", None), ("crash", "config.json")])
def test_a_resumed_fit_ends_where_an_unbroken_one_does(stop, config, fit, tmp_path, monkeypatch):
    whole = fit("whole", config=config, steps=12, batch_size=64)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if stop == "interrupt" else SystemExit):
            patch.setattr(run, "CHECKPOINT_SECONDS", 0)
            after_step(patch, 5, crash if stop == "crash" else lambda: signal.raise_signal(signal.SIGINT))
            fit(config=config, steps=12, batch_size=64)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    resumed = fit(resume=True)
    assert resumed.report["first_step"] == (5 if stop == "interrupt" else 4)
    np.testing.assert_array_equal(resumed.field.params.numpy(), whole.field.params.numpy())
    assert cn.Trainer.read_metadata(tmp_path / "out" / CHECKPOINT) == cn.Trainer.read_metadata(
        tmp_path / "whole" / CHECKPOINT
    )


def test_the_kernels_follow_numpy(fit, gpu):
    ours, twin = (fit(config="config.json", steps=6, batch_size=255, device=device).report for device in (gpu, "cpu"))
    assert ours["loss"] == pytest.approx(twin["loss"], rel=0.02) and ours["psnr"] == pytest.approx(
        twin["psnr"], abs=0.1
    )


def test_the_users_random_stream_is_left_alone(fit):
    cn.random.seed(5)
    first = fit(steps=3, batch_size=64).report["loss"]
    drawn = cn.random.uniform(size=4, device="cpu").numpy()
    np.testing.assert_array_equal(drawn, cn.random.Generator(5, "cpu").uniform(size=4).numpy())
    assert fit(steps=3, batch_size=64).report["loss"] == first


def test_a_long_run_keeps_a_bounded_loss_curve(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "MOST_LOSSES", 8)
    fit(config="config.json", steps=7, batch_size=16)
    fit(steps=21, resume=True)
    losses = cn.Trainer.read_metadata(tmp_path / "out" / CHECKPOINT)["losses"]
    assert [step for step, _ in losses] == [4, 8, 12, 16, 20, 21]


def test_the_first_version_of_a_checkpoint_resumes(fit, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "image-checkpoint-v1.safetensors", tmp_path / CHECKPOINT)
    report = fit(".", source=None, resume=True).report
    assert (report["first_step"], report["steps"], report["batch_size"]) == (100, 100, 256) and report["psnr"] > 10


def test_refusals_leave_earlier_results_alone(fit, tmp_path):
    fit(config="config.json", steps=3, batch_size=16)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (tmp_path / "syntax.json").write_text('{\n"loss": L2}')
    (tmp_path / "key.json").write_text('{"network": {"n_nuerons": 64}}')
    (tmp_path / "other.json").write_text(json.dumps(CONFIG).replace('"n_levels": 2', '"n_levels": 3'))
    (tmp_path / "taken" / "report.json").mkdir(parents=True)
    checkpoint, field = before[tmp_path / "out" / CHECKPOINT], before[tmp_path / "out" / "field.safetensors"]
    newer = checkpoint.replace(rb"\"image\", \"version\": 1", rb"\"image\", \"version\": 2")
    damaged = checkpoint.replace(rb"\"losses\": [[1,", rb"\"losses\": [   ").replace(b"], [2,", b" , [2,")
    of_a_surface = checkpoint.replace(rb"\"image\"", rb"\"sdf\"  ")
    for name, data in dict(cut=checkpoint[:-9], field=field, newer=newer, damaged=damaged, sdf=of_a_surface).items():
        (tmp_path / name).mkdir()
        (tmp_path / name / CHECKPOINT).write_bytes(data)
    for options, message in [
        (dict(source="gone.png"), "gone.png: No such file"),
        (dict(source="out"), "out: expected a file"),
        (dict(source="out/preview.png"), "preview.png: the results would overwrite this input"),
        (dict(config="gone.json"), "gone.json: No such file"),
        (dict(config="syntax.json"), "syntax.json, line 2, column 9: not valid JSON"),
        (dict(config="key.json"), "key.json: .*n_nuerons"),
        (dict(out="in.png"), "in.png: cannot write the results here"),
        (dict(out="in.png/out"), "out: cannot write the results here"),
        (dict(out="taken"), "report.json: cannot write this result"),
        (dict(steps=0), "number of steps"),
        (dict(batch_size=2**40), "batch size"),
        (dict(device="tpu"), "expected the device"),
        (dict(resume=True, out="new"), f"{CHECKPOINT}: there is no checkpoint"),
        (dict(resume=True, source=None), f"{CHECKPOINT}: .*another input: in.png"),
        (dict(resume=True, steps=2), f"{CHECKPOINT}: it is at step 3, past the 2"),
        (dict(resume=True, config="other.json"), f"{CHECKPOINT}: .*n_levels is 2"),
        (dict(resume=True, out="cut"), f"{CHECKPOINT}: .*cut off"),
        (dict(resume=True, out="field"), f"{CHECKPOINT}: it holds a field"),
        (dict(resume=True, out="newer"), f"{CHECKPOINT}: a newer version"),
        (dict(resume=True, out="damaged"), f"{CHECKPOINT}: .*losses are damaged"),
        (dict(resume=True, out="sdf"), f"{CHECKPOINT}: .*not a checkpoint of `cupynn fit image`"),
    ]:
        with pytest.raises(FitError, match=message) as refusal:
            fit(**options)
        assert str(refusal.value).count(str(tmp_path)) <= 1
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_a_failed_write_leaves_the_old_file_whole(fit, tmp_path, monkeypatch):
    fit(steps=2, batch_size=16)
    before = (tmp_path / "out" / "reconstruction.png").read_bytes()

    def disk_full(image, path, **options):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        fit(steps=3, batch_size=16)
    assert (tmp_path / "out" / "reconstruction.png").read_bytes() == before
    assert len(list((tmp_path / "out").iterdir())) == 5


@pytest.mark.gpu
def test_the_defaults_on_a_gpu(fit):
    report = fit(source=None, device="cuda").report
    assert report["psnr"] > 33 and report["skipped_steps"] == 0
