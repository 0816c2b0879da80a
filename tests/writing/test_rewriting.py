"""Copying a set, or rewriting it in place, loses nothing that was not asked for."""

import io
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from support import example, frame, ints

import tfrio
from tfrio import Feature, SchemaError, TfrioError

SET = "lake/data.tfrecord"

pytestmark = pytest.mark.filterwarnings("ignore:an append adds files")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append_day(day):
    rows = range(10 * day, 10 * day + 10)
    data = {"n": rows, "day": [day] * 10, "id": [f"id{n}" for n in rows]}
    options = {"sidecar": "id", "partition_by": "day", "compression": "gzip"}
    return tfrio.write(data, SET, mode="append", append_id=f"day {day}", **options)


def matched(path):
    """Return the records' numbers, having checked that each still has its own sidecar row."""
    dataset = tfrio.read(path)
    numbers = dataset.to_numpy()["n"].tolist()
    assert dataset.sidecar()["id"].to_pylist() == [f"id{n}" for n in numbers]
    assert "id" not in dataset.schema
    return sorted(numbers)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sidecar": "id"}])
def test_a_rewrite_in_place_keeps_sidecars_ids_and_partitions(options):
    append_day(0), append_day(1)
    Path("link").symlink_to("lake")
    tfrio.write(tfrio.read("link").filter(pc.field("n") != 7), SET, mode="overwrite", **options)
    assert append_day(1).already_done
    append_day(2)
    assert matched(SET) == [n for n in range(30) if n != 7]
    assert [Path(file).parent.name for file in tfrio.read(SET).files] == ["day=0", "day=1", "day=2"]


@pytest.mark.parametrize("wrap", [lambda ds: ds, lambda ds: [ds], lambda ds: ds.batches(4)])
def test_a_rewrite_is_refused_if_the_set_has_changed(wrap):
    tfrio.write({"n": [1]}, SET)
    opened = tfrio.read(SET)
    tfrio.write({"n": [2]}, SET, mode="append")
    with pytest.raises(TfrioError, match="changed"):
        tfrio.write(wrap(opened), SET, mode="overwrite")
    assert len(tfrio.read(SET)) == 2


def test_a_loader_does_not_replace_the_sidecars_that_it_cannot_carry():
    append_day(0)
    with pytest.raises(SchemaError, match=r"sidecar=\[\]"):
        tfrio.write(tfrio.read(SET).batches(4), SET, mode="overwrite")
    assert matched(SET) == list(range(10))


@pytest.mark.parametrize(
    "copy",
    [
        tfrio.write,
        lambda ds, path: tfrio.write(ds, path, shuffle=True, shards=3),
        lambda ds, path: tfrio.write(ds, path, columns="n", max_shard_records=7),
        lambda ds, path: tfrio.write(ds, path, transform=lambda batch: batch, sidecar="day"),
        lambda ds, path: tfrio.write(ds.select(slice(None, None, -1)), path, mode="append"),
        lambda ds, path: tfrio.write([ds.select(range(5)), ds.select(range(5, 20))], path),
        lambda ds, path: tfrio.convert(SET, path),
        lambda ds, path: tfrio.convert(SET, path, columns=["n"], where="n >= 0"),
    ],
)
def test_a_dataset_brings_its_sidecars_to_any_path(copy):
    append_day(0), append_day(1)
    copy(tfrio.read(SET), "copy.tfrecord")
    assert matched("copy.tfrecord") == list(range(20))


def test_a_sidecar_column_may_share_a_name_with_a_feature():
    words = {"word": tfrio.Hashing(10)}
    tfrio.write({"word": ["a"]}, SET, sidecar="word", columns="word", transform=words)
    tfrio.write(tfrio.read(SET), SET, mode="overwrite", rename={"word": "word"})
    assert tfrio.read(SET).sidecar()["word"].to_pylist() == ["a"]
    assert tfrio.read(SET)[0]["word"] == words["word"](["a"])[0]


def test_sidecars_and_partitions_can_be_declined():
    append_day(0)
    tfrio.write({"n": [99]}, "plain.tfrecord")
    both = [tfrio.read(SET), tfrio.read("plain.tfrecord")]
    with pytest.raises(SchemaError, match=r"sidecar=\[\]"):
        tfrio.write(both, "both.tfrecord")
    assert tfrio.write(both, "both.tfrecord", sidecar=[]).num_records == 11
    assert tfrio.write(both[0], "plain.tfrecord", mode="append").num_records == 10
    assert tfrio.write(both[0], io.BytesIO()).num_records == 10
    for options in ({"shards": 2}, {"columns": "n"}):
        with pytest.raises(ValueError, match=r"partition_by=\[\]"):
            tfrio.write(both[0], SET, mode="overwrite", **options)
    tfrio.write(both[0], SET, mode="overwrite", sidecar=[], partition_by=[])
    assert not list(Path("lake").rglob("*.parquet"))
    assert Path(tfrio.read(SET).files[0]).parent.name == "lake"


@pytest.mark.parametrize("format", ["numpy", "arrow"])
def test_what_passes_untouched_through_a_loaders_function_keeps_its_feature(format):
    schema = {"time": "raw", "image": "raw", "label": Feature(class_names=["cat", "dog"])}
    data = {"time": [1700000001.25], "image": np.ones((1, 2, 2), np.uint8), "label": [0]}
    stored = tfrio.write(data, SET, schema=schema).schema
    loader = tfrio.read(SET).batches(1, format=format, transform=lambda batch: batch)
    assert repr(tfrio.write(loader, "copy.tfrecord").schema) == repr(stored)


def test_labels_that_a_loader_changes_lose_their_old_meaning():
    labels = {"label": Feature(class_names=["cat", "dog"])}
    tfrio.write({"label": [0, 1], "word": ["a", "b"]}, SET, schema=labels)
    doubled = tfrio.read(SET).batches(1, transform=lambda batch: {"label": batch["label"] * 2})
    assert tfrio.write(doubled, "doubled.tfrecord").schema["label"].class_names is None
    words = {"word": tfrio.Hashing(10)}
    hashed = tfrio.write(tfrio.read(SET).batches(1, transform=words), "hashed.tfrecord").schema
    direct = tfrio.write(tfrio.read(SET), "direct.tfrecord", transform=words).schema
    assert hashed["word"].vocabulary == direct["word"].vocabulary is not None


def test_repair_keeps_the_column_of_hive_folders():
    records = frame(*(example(n=ints(n)) for n in range(3)))
    for day, content in enumerate([records, records[:-2], b"\0" * 99]):
        Path(f"lake/day={day}").mkdir(parents=True)
        Path(f"lake/day={day}/part.tfrecord").write_bytes(content)
    result = tfrio.repair("lake", "repaired.tfrecord")
    assert (result.num_records, len(result.problems)) == (5, 2)
    table = tfrio.read("repaired.tfrecord").to_arrow().to_pydict()
    assert table == {"n": [0, 1, 2, 0, 1], "day": [0, 0, 0, 1, 1]}


def test_repair_keeps_the_default_of_each_set():
    for default in (-1, -2):
        tfrio.write(
            {"n": [1, None]}, f"{-default}.tfrecord", schema={"n": Feature(default=default)}
        )
    tfrio.repair(["1.tfrecord", "2.tfrecord"], "repaired.tfrecord")
    assert tfrio.read("repaired.tfrecord").to_arrow()["n"].to_pylist() == [1, -1, 1, -2]


@pytest.mark.parametrize(("damaged", "has_gap"), [(-3, False), (120, True)])
def test_a_repaired_set_remembers_a_gap(damaged, has_gap):
    tfrio.write({"n": range(10)}, "damaged.tfrecord")
    content = bytearray(Path("damaged.tfrecord").read_bytes())
    content[damaged] ^= 1
    Path("damaged.tfrecord").write_bytes(content)
    tfrio.repair("damaged.tfrecord", "repaired.tfrecord")
    if has_gap:
        with pytest.raises(ValueError, match="thinned by damage"):
            tfrio.read("repaired.tfrecord").windows(2)
    else:
        assert len(list(tfrio.read("repaired.tfrecord").windows(2))) == 8
