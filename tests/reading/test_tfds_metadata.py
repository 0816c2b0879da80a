"""A TFDS folder is always read with its metadata, and is written so that TFDS reads it right."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import column, snapshot

import tfrio
from tfrio import Feature, SchemaError


def write(folder, split="train", **extra):
    """Write a split with no manifest, as TFDS would. Its metadata does not list `extra`."""
    data = {"id": np.arange(30), "m": np.ones((30, 2, 2), np.uint8)}
    path = folder / f"{split}.tfrecord"
    tfrio.write(data, path, tfds="mine", manifest=False)
    if extra:
        tfrio.write(data | extra, path, manifest=False, mode="overwrite")
        info = json.loads((folder / "dataset_info.json").read_text())
        del info["splits"][0]["numBytes"]
        (folder / "dataset_info.json").write_text(json.dumps(info))


def test_one_split_needs_no_argument_and_several_need_split(tmp_path):
    write(folder := tmp_path / "d")
    assert tfrio.read(folder).schema["m"] == Feature("uint8", (2, 2))
    write(folder, "other")
    with pytest.raises(ValueError, match="'train', 'other'; choose with split="):
        tfrio.read(folder)
    with pytest.raises(ValueError, match="choose with input_split="):
        tfrio.convert(folder, tmp_path / "out.parquet")
    assert len(tfrio.read(folder, split="all")) == 60
    (folder / "train.tfrecord").unlink()
    assert tfrio.read([folder]).to_numpy()["m"].shape == (30, 2, 2)


def test_a_list_of_tfds_folders_is_refused(tmp_path):
    for name in "ab":
        write(tmp_path / name)
    with pytest.raises(ValueError, match="TFDS folder"):
        tfrio.read([tmp_path / "a", tmp_path / "b"])


def test_another_programs_dataset_info_is_only_a_companion(tmp_path):
    tfrio.write({"id": [1]}, tmp_path / "a.tfrecord")
    (tmp_path / "dataset_info.json").write_text('{"splits": {"train": {"num_examples": 1}}}')
    assert column(tmp_path) == [1]


def test_keys_that_the_metadata_lacks_are_not_read(tmp_path):
    write(folder := tmp_path / "d", url=["u"] * 30)
    ds = tfrio.read(folder, split="train")
    assert (
        list(ds[3]) == list(next(iter(ds.batches(4)))) == ds.to_arrow().column_names == ["id", "m"]
    )
    for result in (tfrio.write(ds, tmp_path / "a"), tfrio.convert(folder, tmp_path / "b")):
        assert tfrio.read(result.files).to_arrow() == ds.to_arrow()
    assert column(folder, "url", schema={"url": "string"}) == ["u"] * 30
    with pytest.raises(SchemaError, match="idd"):
        tfrio.read(folder, schema={"idd": "raw"})


def test_a_negative_percentage_that_rounds_to_no_records(tmp_path):
    write(tmp_path)
    slices = {"[-1%:]": 0, "[:-1%]": 30, "[-10%:-1%]": 3, "[-2%:]": 1, "[0%:]": 30}
    assert {text: len(tfrio.read(tmp_path, split=f"train{text}")) for text in slices} == slices


@pytest.mark.parametrize("values", [[3, None], ["a", None], [[1], [1, 2], None]])
def test_nulls_need_a_default(tmp_path, values):
    with pytest.raises(SchemaError, match="'x'.*default="):
        tfrio.write({"x": values}, tmp_path / "train.tfrecord", tfds="mine")
    assert not snapshot(tmp_path)
    schema = {"x": Feature(default=values[0])}
    tfrio.write({"x": values}, tmp_path / "train.tfrecord", tfds="mine", schema=schema)
    assert column(tmp_path, "x", manifest=False) == [*values[:-1], values[0]]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("holdout.tfrecord", "holdout"),
        ("calibration.tfrecord", "calibration"),
        ("mine-extra.tfrecord-{shard:05d}-of-{num_shards:05d}", "extra"),
        ("hard_{shard:05d}.tfrecord", "hard"),
        ("cifar_test.tfrecord", "test"),
        ("data.tfrecord", "train"),
        ("mine.tfrecord", "train"),
    ],
)
def test_the_split_is_named_after_the_file(tmp_path, name, split):
    tfrio.write({"id": [1]}, tmp_path / name, tfds="mine", shards=1)
    assert column(tmp_path, split=split) == [1]


@pytest.mark.skipif("TFRIO_PUBLIC_FILES" not in os.environ, reason="TFRIO_PUBLIC_FILES is not set")
def test_a_public_folder_with_one_of_its_splits():
    ds = tfrio.read(Path(os.environ["TFRIO_PUBLIC_FILES"]) / "rlds/bridge_dataset/1.0.0")
    assert len(ds) == 25 and ds.schema["steps/action"].shape == (None, 7)
