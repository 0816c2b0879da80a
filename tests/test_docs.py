"""Each page's examples run, in order, in an empty folder."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import tfrio

pytestmark = pytest.mark.framework

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M):
        if language == "python":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(compile(code, page.name, "exec"), namespace)
        for command in re.findall(r"^\$ (.*)", code, re.M) if language == "console" else ():
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, (command, done.stderr)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_jobs_in_the_readme_run_on_data_like_a_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("0.csv").write_text("B2,B3\n1,2\n")
    config = {"standardize": "lower", "output_sequence_length": 2, "vocabulary_size": 3}
    Path("notes.json").write_text(json.dumps(config))
    tfrio.write({"value": range(50)}, "series/0.tfrecord.gz")
    steps = {"observation/image": np.zeros((3, 8, 8, 3), "uint8"), "action": np.ones((3, 7))}
    schema = {"steps/observation/image": "jpeg"}
    tfrio.write([{"steps": steps}], "arm/1.0.0/train.tfrecord", schema=schema, tfds="arm")
    given = {
        "tfrio": tfrio,
        "array": np.ones((8, 65)),
        "make_record": lambda name: {"MFCC": np.ones((15, 28)), "name": name},
        "names": list("abcd"),
        "listing": {"field": [7, 7], "crop": [1, 1], "uri": ["0.csv", "absent.csv"]},
        "frame": dd.from_pandas(pd.DataFrame({"person": range(20), "notes": "pain"}), 2),
        "words": ["", "[UNK]", "pain"],
    }
    text, shapes = PAGES[0].read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```py\n(.*?)^```", text, re.S | re.M):
        with warnings.catch_warnings(action="ignore"):
            exec(code, given)
        for batch in given.pop("loader", ()):
            shapes |= {name: value.shape for name, value in batch.items()}

    assert len(tfrio.read("data_0004_of_0004.tfrecord")) == 2
    assert tfrio.read("mfcc.tfrecord")[3]["name"] == "d"
    assert tfrio.read("fields.tfrecord")[0]["B3"].tolist() == [2]
    assert tfrio.read("train_partition_1.tfrecord")[0]["notes"].tolist() == [2, 0]
    assert (shapes["value"], shapes["steps/action"]) == ((3, 48), (3, 16, 7))


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in tfrio.__all__ if not re.search(rf"`{name}\b", text)] == []
