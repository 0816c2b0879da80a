"""The robot policy in examples/ learns without TensorFlow, and resumes on another world size."""

import re

import pytest
from support import run_python

pytestmark = pytest.mark.framework


def test_robot_policy(tmp_path, request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = request.config.rootpath / "examples/robot_policy.py"
    setup = "import sys; sys.modules['tensorflow'] = None; import torch; torch.manual_seed(0)"
    code = f"{setup}\n{script.read_text(encoding='utf-8')}"
    found = re.findall(
        r"step (\d+), on (\d) processes: loss (\S+)", run_python(tmp_path, code).stdout
    )
    steps, processes, losses = zip(*found)
    assert list(map(int, steps)) == list(range(0, 61, 10)) and "".join(processes) == "2223333"
    first, *_, resumed, _, _, last = map(float, losses)
    assert max(resumed, last) < first / 2
    features = (tmp_path / "cart/1.0.0/features.json").read_text(encoding="utf-8")
    assert "dataset_feature.Dataset" in features and "image_feature.Image" in features
