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


def test_a_language_model_that_moves_to_three_processes_equals_one_that_never_stopped(tmp_path):
    resumed = losses("language_model", tmp_path / "resumed", "2:17", "3:40")
    assert resumed == pytest.approx(losses("language_model", tmp_path / "whole", "1:40"), abs=0.01)
    assert resumed[-1] < resumed[0] / 2
    first, second = (torch.load(tmp_path / run / "checkpoint.pt") for run in ("resumed", "whole"))
    assert first["batches"] == second["batches"]
