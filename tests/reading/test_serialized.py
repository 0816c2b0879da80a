"""`serialized=` makes each record one bytes feature, whatever message it holds."""

import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
from support import frame

import tfrio

MESSAGES = [b"\x08" + bytes([number]) + b"\xff" * (number % 7) for number in range(100)] + [b""]


@pytest.fixture
def scenes(tmp_path):
    (tmp_path / "in").mkdir()
    for number, some in enumerate((MESSAGES[:60], MESSAGES[60:])):
        (tmp_path / f"in/{number}.tfrecord").write_bytes(frame(*some))
    return tfrio.read(tmp_path / "in", serialized="proto")


def stored(path):
    return list(tfrio.read(path).serialized())


def test_every_way_of_reading(scenes):
    assert dict(scenes.schema) == {"proto": tfrio.Feature("bytes", ())}
    assert [record["proto"] for record in scenes] == MESSAGES
    assert scenes[61] == {"proto": MESSAGES[61]} and len(scenes) == 101
    assert scenes[[5, 2]]["proto"].tolist() == [MESSAGES[5], MESSAGES[2]]
    assert scenes.to_arrow()["proto"].to_pylist() == scenes.to_numpy()["proto"].tolist() == MESSAGES
    assert pickle.loads(pickle.dumps(scenes.select([3])))[0]["proto"] == MESSAGES[3]
    short = scenes.filter(pc.binary_length(pc.field("proto")) < 3)
    assert [record["proto"] for record in short] == [m for m in MESSAGES if len(m) < 3]
    assert scenes.stats().num_records == 101 and scenes.infer_schema() == scenes.schema
    assert scenes.select([]).to_arrow().column_names == ["proto"]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_loaders(scenes, shuffle):
    found = [m for batch in scenes.batches(16, shuffle=shuffle) for m in batch["proto"]]
    assert sorted(found) == sorted(MESSAGES) and (found == MESSAGES) == (not shuffle)


def test_writing_copies_the_messages(scenes, tmp_path):
    tfrio.write(scenes, tmp_path / "a/data.tfrecord", shards=3)
    assert stored(tmp_path / "a") == MESSAGES
    tfrio.write(scenes, tmp_path / "b.tfrecord.gz", shuffle=True)
    assert stored(tmp_path / "b.tfrecord.gz") != MESSAGES
    assert sorted(MESSAGES) == sorted(stored(tmp_path / "b.tfrecord.gz"))
    tfrio.write(scenes.select([7, 1]), tmp_path / "a/data.tfrecord", mode="append")
    assert stored(tmp_path / "a") == [*MESSAGES, MESSAGES[7], MESSAGES[1]]
    tfrio.write([scenes.select([4]), scenes.select([2])], tmp_path / "c.tfrecord")
    assert stored(tmp_path / "c.tfrecord") == [MESSAGES[4], MESSAGES[2]]
    split = tfrio.Split({"train": 0.8, "test": 0.2})
    tfrio.write(scenes, tmp_path / "d/{split}.tfrecord", split=split)
    for name, part in scenes.split(split).items():
        assert stored(tmp_path / f"d/{name}.tfrecord") == list(part.serialized())


def test_a_changed_feature_is_written_as_examples(scenes, tmp_path):
    tfrio.write(scenes, tmp_path / "a.tfrecord", rename={"proto": "scene"})
    assert tfrio.read(tmp_path / "a.tfrecord").to_numpy()["scene"].tolist() == MESSAGES
    with pytest.raises(tfrio.SchemaError, match="already serialized"):
        tfrio.write(
            scenes, tmp_path / "{split}", split=tfrio.Split({"a": 0.5, "b": 0.5}, by="proto")
        )


def test_a_copy_of_examples_keeps_their_types(path, tmp_path):
    tfrio.write({"t": np.array([1700000001.25, 0.1])}, path, schema={"t": "raw"})
    tfrio.write(tfrio.read(path, serialized="proto").select([1, 0]), tmp_path / "copy/a.tfrecord")
    assert tfrio.read(tmp_path / "copy").to_numpy()["t"].tolist() == [0.1, 1700000001.25]


def test_the_file_and_its_folders_are_features_too(tmp_path):
    for city in ("a", "b"):
        (tmp_path / f"city={city}").mkdir()
        (tmp_path / f"city={city}/0.tfrecord").write_bytes(frame(city.encode() * 3))
    scenes = tfrio.read(tmp_path, serialized="proto", file_column="file")
    (record,) = scenes.filter(pc.field("city") == "b")
    assert record == {"proto": b"bbb", "city": "b", "file": str(tmp_path / "city=b/0.tfrecord")}


def test_errors_name_the_option(scenes):
    with pytest.raises(tfrio.SchemaError, match="serialized='proto'"):
        tfrio.read(scenes.files).to_numpy()
    with pytest.raises(TypeError, match="serialized must name a feature"):
        tfrio.read(scenes.files, serialized=True)
    with pytest.raises(tfrio.SchemaError, match="'label'"):
        tfrio.read(scenes.files, serialized="proto", columns="label")
