"""An export brings its features when it is written again."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import column, contents, plain

import tfrio
from tfrio import Feature


@pytest.fixture
def stored(tmp_path):
    data = {
        "time": 1700000001.25 + np.arange(4),
        "image": np.arange(24, dtype="uint8").reshape(4, 2, 3),
        "label": [0, 1, 1, 0],
        "wave": np.arange(8).reshape(4, 2) * 1j,
        "any": [np.ones((1, 2)), np.ones((2, 1)), np.ones((3, 3)), np.ones((1, 1))],
        "steps": [[[1, 2]], [[3, 4], [5, 6]], [], [[7, 8]]],
        "filled": [1, 2, 3, 4],
    }
    schema = {
        "time": "raw",
        "image": "raw",
        "label": Feature(class_names=["cat", "dog"]),
        "wave": "raw",
        "any": "tensor",
        "steps": Feature(sequence=True),
        "filled": Feature(default=-1),
    }
    return tfrio.write(data, tmp_path / "in/a", schema=schema)


EXPORTS = {
    "arrow": lambda ds: ds.to_arrow(),
    "stream": lambda ds: pa.RecordBatchReader.from_stream(ds),
    "batches": lambda ds: ds.to_arrow().to_batches(3),
    "pandas": lambda ds: ds.to_pandas(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_is_written_as_it_was_stored(stored, path, export):
    result = tfrio.write(EXPORTS[export](tfrio.read(stored.files)), path)
    assert result.schema == stored.schema
    assert result.schema["label"].class_names == ("cat", "dog")
    assert contents(result) == contents(stored)


def test_changed_columns_lose_what_no_longer_holds(stored, path):
    frame = tfrio.read(stored.files).to_pandas()
    frame["time"] = ["a", "b", "c", "d"]
    frame["image"] = [image[:1] for image in frame["image"]]
    frame["label"] += 5
    frame["filled"] = pd.array([1, None, 3, 4], "Int64")
    schema = tfrio.write(frame.drop(columns="wave").iloc[1:], path).schema
    assert (schema["time"], schema["label"].class_names) == (Feature("string", ()), None)
    assert plain(tfrio.read(path)[0]["image"]) == [[6, 7, 8]]
    assert (column(path, "filled"), schema["any"].encoding) == ([None, 3, 4], "tensor")


def relabelled_in_place(frame):
    frame.loc[0, "label"] = 1
    return frame


EDITS = {
    "chosen": (True, lambda f: f[f["filled"] > 1].sort_values("label")),
    "indexed": (True, lambda f: f.set_index("filled")),
    "another column": (True, lambda f: f.assign(filled=0)),
    "pickled": (True, lambda f: pickle.loads(pickle.dumps(f))),
    "swapped": (False, lambda f: f.assign(label=1 - f["label"])),
    "chosen and renumbered": (False, lambda f: f[f["label"] == 1].replace({"label": {1: 0}})),
    "in place": (False, relabelled_in_place),
}


@pytest.mark.parametrize("edit", EDITS)
def test_labels_keep_their_names_unless_they_are_renumbered(stored, path, edit):
    is_kept, function = EDITS[edit]
    frame = tfrio.read(stored.files, columns=["label", "filled", "time"]).to_pandas()
    schema = tfrio.write(function(frame), path).schema
    assert schema["label"].class_names == (("cat", "dog") if is_kept else None)
    assert schema["time"].encoding == "raw"


def test_lists_of_labels_and_arrow_columns_lose_their_names_too(path, tmp_path):
    tags = Feature(class_names=["a", "b"])
    tfrio.write({"tags": [[0, 1], [1], []]}, path, schema={"tags": tags})
    frame, table = tfrio.read(path).to_pandas(), tfrio.read(path).to_arrow()
    swapped = [1 - tags for tags in frame["tags"]]
    edits = frame[::-1], frame.assign(tags=swapped), table.set_column(0, "tags", [swapped])
    results = [tfrio.write(edit, tmp_path / str(n)) for n, edit in enumerate(edits)]
    assert [each.schema["tags"].class_names for each in results] == [("a", "b"), None, None]


def test_a_stated_schema_wins_and_damaged_metadata_is_ignored(stored, path):
    frame = tfrio.read(stored.files, columns=["label", "filled"]).to_pandas()
    frame.attrs["tfrio.features"]["filled"] = "{"
    schema = tfrio.write(frame, path, schema={"label": "int8"}).schema
    assert (schema["label"].dtype, schema["filled"].default) == ("int8", None)
