import json

import numpy as np
import pytest

import cupynn as cn
from cupynn.training.files.config import read_config
from cupynn.training.optimizers.base import MAX_NESTING
from tests import golden

CLEAN = {
    "loss": {"otype": "L1"},
    "optimizer": {"otype": "Adam", "learning_rate": 0.01, "beta3": 0.9},
    "encoding": {"otype": "Frequency", "n_frequencies": 2},
    "network": {"n_neurons": 16, "n_hidden_layers": 1},
}
TEXT = """// A comment with "a quote, and é.
{
\t"loss": {"otype": "L1"}, /* "optimizer": {},
\t// */
\t"optimizer": {
\t\t"otype": "Adam",  // "otype": "Shampoo",
\t\t"learning_rate": 1e-2,
\t\t"beta3": 0.9, // Only for Shampoo.
\t},

\t"encoding": {"otype": "Frequency", "n_frequencies": 2},
\t"network": {"n_neurons": 16, "n_hidden_layers": 1}
}
"""


def test_initial_parameters_match_the_recording():
    config = {key: golden.TRAINING[key] for key in ("encoding", "network")}
    trainer = cn.Trainer.from_config(config, 2, 3, device="cpu")
    np.testing.assert_array_equal(trainer.model.params.numpy(), golden.load("training")["trainer_init"])
    assert trainer.optimizer == cn.Adam()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "gbk"])
def test_files_as_people_save_them(encoding, line_end, tmp_path):
    (tmp_path / "config.json").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_config(tmp_path / "config.json") == CLEAN


def test_strings_keep_what_looks_like_a_comment(tmp_path):
    (tmp_path / "config.json").write_text(r'{"a": "b//c /* \" ,}"} // "')
    assert read_config(tmp_path / "config.json") == {"a": 'b//c /* " ,}'}


def test_the_deepest_optimizer_fits_the_parser(tmp_path):
    optimizer = {"otype": "Adam"}
    for _ in range(MAX_NESTING):
        optimizer = {"otype": "Composite", "nested": [optimizer]}
    (tmp_path / "config.json").write_text(json.dumps({"optimizer": optimizer}))
    assert read_config(tmp_path / "config.json") == {"optimizer": optimizer}


def test_a_file_gives_a_trainer_that_learns(tmp_path):
    (tmp_path / "config.json").write_text(TEXT.replace('"Adam"', '"ADAM"').replace("L1", "l1"), "utf-8")
    trainer = cn.Trainer.from_config(tmp_path / "config.json", 1, 1, device="cpu")
    x = np.linspace(0, 1, 50)[:, None]
    error = np.abs(trainer.model(x).numpy() - x).mean()
    history = trainer.fit(100, (x, x[:, 0]), progress=False)
    assert history[0] == pytest.approx(error, rel=1e-5) and history[-1] < error / 10
    assert trainer.learning_rate == 0.01


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("// Nothing.\n", "line 2, column 1: .*end of input"),
        (TEXT.replace("1e-2,", "1e-2"), "line 8, column 3: not valid JSON: Unexpected"),
        (TEXT.replace("*/", "").replace("\n", "\r\n"), "line 14, column 1: .*end of input"),
        (TEXT[:-3], "line 12"),
        ("[1]", "expected a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 2**21, "too large"),
        (TEXT.replace('"beta3"', '"learning_rate"'), "'learning_rate' is given twice"),
        (TEXT.replace('"network"', '"Network"'), "unknown key 'Network' .did you mean 'network'"),
        (TEXT.replace('"L1"', '"Hinge"'), "the loss's otype must be one of"),
        (TEXT.replace("1e-2", "-1"), "learning_rate must be 0 or more"),
        ('{"optimizer": {"otype": "Composite", "nested": [{}]}}', "n_params_to_optimize must add up"),
        (TEXT.replace(": 16", ": 0"), "n_neurons must be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_config_names_the_file_and_the_cause(text, message, tmp_path):
    (tmp_path / "bad.json").write_bytes(text.encode())
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        cn.Trainer.from_config(tmp_path / "bad.json", 1, 1, device="cpu")
