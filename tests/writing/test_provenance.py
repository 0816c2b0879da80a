"""A set remembers the split that made it, and whether its records are still consecutive."""

import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import tfrio
from tfrio import SchemaError, Split

FRACTIONS = {"train": 0.8, "test": 0.2}
BY_USER = Split(FRACTIONS, by="user")
USERS = {"user": np.arange(400) // 4, "t": np.arange(400)}
OUT, TRAIN, TEST = "{split}.tfrecord", "train.tfrecord", "test.tfrecord"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(source, name="user"):
    dataset = source if isinstance(source, tfrio.Dataset) else tfrio.read(source)
    return dataset.to_numpy()[name].tolist()


@pytest.mark.parametrize(
    "other",
    [
        Split(FRACTIONS, by="user", seed=1),
        Split({"test": 0.2, "train": 0.8}, by="user"),
        Split({"train": 0.7, "test": 0.3}, by="user"),
        Split({"train": 0.8, "val": 0.1, "test": 0.1}, by="user"),
        Split(FRACTIONS, by="t"),
        Split(FRACTIONS),
    ],
)
def test_an_append_must_be_split_as_the_set_is(other):
    tfrio.write(USERS, OUT, split=BY_USER, mode="append")
    with pytest.raises(SchemaError, match=r"pass split=tfrio.Split\(.*by='user', seed=0\)"):
        tfrio.write(USERS, OUT, split=other, mode="append")
    tfrio.write(USERS, OUT, split=BY_USER, mode="append")
    assert len(tfrio.read([TRAIN, TEST])) == 800
    assert not set(column(TRAIN)) & set(column(TEST))


def test_an_appended_view_must_come_from_the_same_split():
    tfrio.write(USERS, "all.tfrecord")
    parts = tfrio.read("all.tfrecord").split
    tfrio.write(parts(BY_USER)["train"], TRAIN, mode="append")
    with pytest.raises(SchemaError, match="seed=1"):
        tfrio.write(parts(Split(FRACTIONS, by="user", seed=1))["train"], TRAIN, mode="append")
    tfrio.write(parts(BY_USER)["train"], TRAIN, mode="append")


@pytest.mark.filterwarnings("ignore:an append adds files")
def test_one_part_of_a_split_takes_no_append_with_other_keys():
    tfrio.write(USERS, OUT, split=BY_USER)
    for data in (USERS, tfrio.read(TEST)):
        with pytest.raises(SchemaError, match="keys of the other parts"):
            tfrio.write(data, TRAIN, mode="append")
    tfrio.write({"user": [1000]}, TRAIN, mode="append", schema={"user": "int64"})
    assert not set(column(TRAIN)) & set(column(TEST))


def test_small_appends_are_split_by_position_as_one_write_is():
    for start in range(0, 120, 3):
        tfrio.write(
            {"t": range(start, start + 3)}, OUT, split=FRACTIONS, mode="append", fsync=False
        )
    tfrio.write({"t": range(120)}, "one/" + OUT, split=FRACTIONS)
    assert column(TEST, "t") == column("one/" + TEST, "t")
    assert 15 < len(tfrio.read(TEST)) < 33


def test_sets_whose_splits_disagree_are_not_combined():
    tfrio.write(USERS, "a/" + OUT, split=BY_USER)
    tfrio.write(USERS, "b/" + OUT, split=Split(FRACTIONS, by="user", seed=1))
    tfrio.write(USERS, "c/" + OUT, split=BY_USER)
    a, b, c = (f"{folder}/{TRAIN}" for folder in "abc")
    for combine in (
        tfrio.read,
        lambda paths: tfrio.write(list(map(tfrio.read, paths)), "list.tfrecord"),
        lambda paths: tfrio.mix(map(tfrio.read, paths)),
        lambda paths: tfrio.repair(paths, "repaired.tfrecord"),
    ):
        with pytest.raises(SchemaError, match="seed=0.*seed=1"):
            combine([a, b])
        combine([a, c])
    assert len(tfrio.read([a, b], schema={"user": "int64"})) > 400


def train_as_a_view():
    tfrio.write(USERS, "all.tfrecord")
    return tfrio.read("all.tfrecord").split(BY_USER)["train"].filter(pc.field("t") >= 0)


def train_from_its_files():
    tfrio.write(USERS, OUT, split=BY_USER)
    return tfrio.read(TRAIN)


def copied(copy):
    copy(train_from_its_files(), "copy.tfrecord")
    return tfrio.read("copy.tfrecord")


def train_with_its_key_renamed():
    data = {"id": USERS["user"]}
    tfrio.write(data, OUT, split=Split(FRACTIONS, by="id"), rename={"id": "user"})
    return tfrio.read(TRAIN)


@pytest.mark.parametrize(
    "train",
    [
        train_as_a_view,
        train_from_its_files,
        train_with_its_key_renamed,
        lambda: copied(tfrio.write),
        lambda: copied(lambda ds, path: tfrio.write([ds], path, shuffle=True)),
        lambda: copied(lambda ds, path: tfrio.write(ds.batches(64), path)),
        lambda: copied(lambda ds, path: tfrio.convert(ds.files, path)),
        lambda: copied(lambda ds, path: tfrio.repair(ds.files, path)),
    ],
)
def test_splitting_again_needs_another_seed(train):
    dataset, halves = train(), {"fit": 0.5, "val": 0.5}
    with pytest.raises(ValueError, match="another seed, such as seed=1"):
        dataset.split(Split(halves, by="user"))
    with pytest.raises(ValueError, match="another seed"):
        tfrio.write(dataset, "again/" + OUT, split=Split(halves, by="user"))
    result = tfrio.write(dataset, "again/" + OUT, split=Split(halves, by="user", seed=1))
    assert 0.35 < result.splits["val"].num_records / len(dataset) < 0.65
    with pytest.raises(ValueError, match="such as seed=2"):
        tfrio.read("again/fit.tfrecord").split(BY_USER)


def test_all_the_parts_together_may_be_split_again():
    tfrio.write(USERS, OUT, split=BY_USER)
    assert column(tfrio.read([TRAIN, TEST]).split(BY_USER)["test"]) == column(TEST)


@pytest.mark.parametrize("name", ["{}.tfrecord", "day={}/data.tfrecord", "site{}/data.tfrecord"])
def test_a_split_by_file_does_not_depend_on_the_folder(name):
    for number in range(16):
        tfrio.write({"t": [number]}, "here/" + name.format(number), manifest=False)
    shutil.copytree("here", "far/away")
    split, found = Split({"train": 0.5, "test": 0.5}, by="file"), []
    for folder in ("here", "far/away"):
        dataset = tfrio.read(f"{folder}/{name.format('*')}", file_column="file")
        tfrio.write(dataset, OUT, split=split, mode="overwrite")
        found += [column(dataset.split(split)["test"], "t"), column(TEST, "t")]
    assert 0 < len(found[0]) < 16 and found == found[:1] * 4


def rewritten(choose):
    def write():
        tfrio.write(USERS, "all.tfrecord", shards=2)
        tfrio.write(choose(tfrio.read("all.tfrecord")), TRAIN)

    return write


def copy_of_shuffled():
    tfrio.write(USERS, "shuffled.tfrecord", shuffle=True)
    tfrio.convert("shuffled.tfrecord", TRAIN)


@pytest.mark.parametrize(
    "write",
    [
        lambda: tfrio.write(USERS, TRAIN, shuffle=True),
        lambda: tfrio.write(USERS, OUT, split=FRACTIONS),
        lambda: tfrio.write(USERS, OUT, split=Split(FRACTIONS, by="t")),
        copy_of_shuffled,
        rewritten(lambda ds: ds.sample(0.5)),
        rewritten(lambda ds: ds.select(slice(None, None, -1))),
        rewritten(lambda ds: ds.filter(pc.field("t") != 7)),
        rewritten(lambda ds: ds.filter(pc.field("t") != 200)),
        rewritten(lambda ds: [ds.select([1, 2, 4, 5])]),
        rewritten(lambda ds: ds.batches(32, shuffle=True)),
    ],
)
def test_windows_are_refused_where_neighbours_were_not_consecutive(write):
    write()
    with pytest.raises(ValueError, match="not consecutive"):
        tfrio.read(TRAIN).windows(3, by="user")


@pytest.mark.parametrize(
    "write",
    [
        lambda: tfrio.write(USERS, OUT, split=BY_USER),
        rewritten(lambda ds: ds),
        rewritten(lambda ds: ds.split(BY_USER)["train"]),
        rewritten(lambda ds: ds.filter(pc.field("t") > 100)),
        rewritten(lambda ds: ds.select(range(20, 300))),
        rewritten(lambda ds: ds.batches(32)),
    ],
)
def test_windows_over_records_that_stayed_consecutive(write):
    write()
    windows = next(iter(tfrio.read(TRAIN).windows(3, by="user", batch_size=1000)))["t"]
    assert len(windows) > 100 and (np.diff(windows) == 1).all()
