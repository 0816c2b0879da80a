"""The training scripts in examples/ run, and their models learn."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.framework


def losses(name, folder, *arguments):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    folder.mkdir(exist_ok=True)
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]


def test_click_model(tmp_path):
    first, *_, last = losses("click_model", tmp_path)
    assert last < 0.9 * first < 0.6  # a constant guess has about 0.69
    assert json.loads((tmp_path / "clicks/position.json").read_text())["steps"] == 150


@pytest.mark.parametrize("name", ["image_classifier", "forecaster"])
def test_the_loss_on_unseen_data_halves(tmp_path, name):
    first, *_, last = losses(name, tmp_path)
    assert last < first / 2


def test_a_resumed_language_model_equals_one_that_never_stopped(tmp_path):
    resumed = losses("language_model", tmp_path / "resumed", "17", "40")
    assert resumed == losses("language_model", tmp_path / "whole", "40")
    assert resumed[-1] < resumed[0] / 2
    for rank in range(2):
        first, second = (
            torch.load(tmp_path / run / f"checkpoint-{rank}.pt") for run in ("resumed", "whole")
        )
        assert first["batches"] == second["batches"]
        torch.testing.assert_close(first["model"], second["model"])
