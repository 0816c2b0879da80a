"""`write(tfds=)`, checked by reading with TFDS itself."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds
from support import plain, snapshot
from tfds_folders import as_tfds_gives, records

import tfrio
from tfrio import Feature

pytestmark = pytest.mark.framework

IDS = {"id": np.arange(20)}
HALVES = {"train": 0.5, "test": 0.5}


def ids(folder, split):
    theirs = [record["id"] for record in records(folder, split)]
    assert plain(tfrio.read(folder, split=split).to_numpy()["id"]) == theirs
    return theirs


def test_tfds_reads_every_type(tmp_path):
    folder, n = tmp_path / "mine" / "2.1.0", np.arange(6)
    data = {
        "label": n % 2,
        "labels": [[1] * i for i in n],
        "flag": n > 2,
        "small": n.astype("uint8"),
        "huge": np.uint64(2**63 - 1) - n.astype("uint64"),
        "half": n.astype("float16"),
        "grid": np.arange(36, dtype="float32").reshape(6, 2, 3),
        "rows": [np.ones((i, 2), "int32") for i in n],
        "exact": [np.arange(i) / 3 for i in n],
        "waves": n * 1j,
        "text": ["é" * i for i in n],
        "words": [["a"] * i for i in n],
        "blob": [b"\xff" * i for i in n],
        "blob/name": list("abcdef"),
        "user": [{"age": i, "home": {"zip": str(i)}} for i in range(6)],
    }
    label = Feature(class_names=["no", "yes"])
    schema = {"label": label, "labels": label, "exact": "raw", "waves": "raw"}
    result = tfrio.write(data, folder / "data.tfrecord", tfds="mine", schema=schema, shards=2)
    info = tfds.builder_from_directory(folder).info
    assert (info.full_name, info.splits["train"].num_examples) == ("mine/2.1.0", 6)
    assert info.features["label"].names == info.features["labels"].names == ["no", "yes"]
    assert isinstance(info.features["user"]["home"]["zip"], tfds.features.Text)
    assert (info.features["grid"].shape, info.features["small"].np_dtype) == ((2, 3), np.uint8)
    expected = [as_tfds_gives(record) for record in tfrio.read(result.files)]
    assert records(folder, "train") == expected
    for manifest in (True, False):
        ds = tfrio.read(folder, split="train", manifest=manifest)
        assert [as_tfds_gives(record) for record in ds] == expected
        assert ds.schema["label"].class_names == ("no", "yes")
        for name, feature in result.schema.items():
            assert (ds.schema[name].dtype, ds.schema[name].shape) == (feature.dtype, feature.shape)


def test_what_tfds_reads_differently_warns_and_comes_back_to_us_unchanged(tmp_path):
    data = {
        "age": [3, None],
        "flag": [True, None],
        "score": [0.5, None],
        "name": ["a", None],
        "tags": [[1], None],
        "when": np.array([1, 2], "datetime64[s]"),
        "any": [np.zeros((1, 2)), np.zeros((2, 1))],
        "label": [0, 1],
        "nothing": [None, None],
    }
    schema = {"any": "tensor", "label": Feature(class_names=["two\nlines", " spaced"])}
    defaults = {"age": -1, "flag": False, "score": 0.0, "name": "?", "nothing": 0}
    schema |= {name: Feature(default=default) for name, default in defaults.items()}
    schema["tags"] = Feature(shape=(None,), default=[9])
    with pytest.warns(UserWarning) as caught:
        result = tfrio.write(data, tmp_path / "train.tfrecord", tfds="mine", schema=schema)
    named = {name for name in data for w in caught if f"{name!r}" in str(w.message)}
    assert named == {"any", "label"}
    first, second = records(tmp_path, "train")
    assert (first["age"], first["flag"], first["name"], first["when"]) == (3, 1, b"a", 1)
    assert (second["age"], second["name"], second["tags"]) == (-1, b"?", [9])
    assert tfrio.read(tmp_path, split="train").to_arrow() == tfrio.read(result.files).to_arrow()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{split}.tfrecord", {}),
        ("{split}.tfrecord", {"shards": 3, "sidecar": "key"}),
        ("{split}/00001/data.tfrecord", {"max_shard_records": 6}),
        ("mine-{split}.tfrecord-{shard:05d}-of-{num_shards:05d}", {"shards": 2, "shuffle": True}),
        ("{split}.tfrecord", {"max_shard_records": 100, "manifest": False}),
    ],
)
def test_splits_and_shards(tmp_path, name, options):
    data = IDS | {"key": np.arange(20)}
    result = tfrio.write(data, tmp_path / name, split=HALVES, tfds="mine", **options)
    for split, part in result.splits.items():
        assert ids(tmp_path, split) == plain(tfrio.read(part.files).to_numpy()["id"])


def test_the_other_writing_calls(tmp_path):
    with tfrio.Writer(tmp_path / "train.tfrecord", tfds="mine") as writer:
        writer.write({"id": 7})
    frame = dd.from_pandas(pd.DataFrame(IDS), npartitions=2)
    tfrio.write(frame, tmp_path / "test.tfrecord", tfds="mine")
    tfrio.write_map(lambda i: {"id": i}, [8], tmp_path / "val.tfrecord", tfds="mine", workers=1)
    assert ids(tmp_path, "all") == [7, *range(20), 8]


def test_splits_are_added_and_replaced_one_at_a_time(tmp_path):
    tfrio.write(IDS, tmp_path / "train.tfrecord", tfds="mine", shards=2)
    tfrio.write({"id": [1]}, tmp_path / "test.tfrecord", tfds="mine")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="already has the split 'train'"):
        tfrio.write(IDS, tmp_path / "data.tfrecord", tfds="mine")
    with pytest.raises(FileExistsError, match="another dataset"):
        tfrio.write(IDS, tmp_path / "val.tfrecord", tfds="yours")
    with pytest.raises(tfrio.SchemaError, match="other features"):
        tfrio.write({"id": ["a"]}, tmp_path / "train.tfrecord", tfds="mine", mode="overwrite")
    assert snapshot(tmp_path) == before
    tfrio.write({"id": [5, 6]}, tmp_path / "train.tfrecord", tfds="mine", mode="overwrite")
    assert ids(tmp_path, "train+test") == [5, 6, 1]


def test_metadata_that_a_later_write_left_behind_is_an_error(tmp_path):
    tfrio.write(IDS, tmp_path / "train.tfrecord", tfds="mine")
    tfrio.write({"id": [1]}, tmp_path / "train.tfrecord", mode="overwrite")
    with pytest.raises(tfrio.CorruptRecordError, match="has 1 records, but"):
        tfrio.read(tmp_path, split="train")


def test_class_names_that_were_edited_since_are_the_ones_read(tmp_path):
    schema = {"id": Feature(class_names=["a", "b"])}
    tfrio.write({"id": [0, 1]}, tmp_path / "train.tfrecord", tfds="mine", schema=schema)
    (tmp_path / "id.labels.txt").write_text("cat\ndog\n")
    assert tfrio.read(tmp_path, split="train").schema["id"].class_names == ("cat", "dog")


def test_resume_writes_metadata_that_is_missing(tmp_path):
    options = {"tfds": "mine", "shards": 2, "mode": "resume"}
    tfrio.write(IDS, tmp_path / "train.tfrecord", **options)
    before = snapshot(tmp_path)
    (tmp_path / "dataset_info.json").unlink()
    assert tfrio.write(IDS, tmp_path / "train.tfrecord", **options).already_done
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "name", "options", "problem"),
    [
        (IDS, "a.tfrecord", {"tfds": "my data"}, "a dataset's name"),
        (IDS, "a.tfrecord", {"tfds": True}, "a dataset's name"),
        (IDS, "a.tfrecord.gz", {}, "compression"),
        (IDS, "a_{shard}.tfrecord", {"shards": 2}, "cannot find shards"),
        (IDS, "{split}.tfrecord", {"split": {"all": 0.5, "b": 0.5}}, "to be named 'all'"),
        ({"x": [[[1], [2, 3]]]}, "a.tfrecord", {"schema": {"x": Feature(sequence=True)}}, "list"),
        ({"x": [1.0, None]}, "a.tfrecord", {"schema": {"x": "raw"}}, "nulls in 'x'"),
        ({"x": np.zeros((2, 0))}, "a.tfrecord", {}, "cannot parse the shape"),
        ([b""], "a.tfrecord", {}, "needs to know"),
        (IDS, "a.tfrecord", {"mode": "append"}, "append"),
        (IDS, "a.tfrecord", {"partition_by": "id"}, "partition_by"),
        (IDS, None, {}, "an open file"),
    ],
)
def test_what_tfds_could_not_read_is_refused(tmp_path, data, name, options, problem):
    with pytest.raises(ValueError, match=problem):
        tfrio.write(data, tmp_path / name if name else io.BytesIO(), **{"tfds": "mine"} | options)
    assert not snapshot(tmp_path)
