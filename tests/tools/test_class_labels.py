"""A class keeps its label across appends and splits, and only its examples are stored."""

from pathlib import Path

import pytest

import tfrio
from tfrio import Feature, SchemaError, TfrioError


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*paths):
    for path in paths:
        path = Path(path if "." in path else f"{path}/1.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xff\xd8" + str(path).encode())


def labels(path, label="label"):
    ds = tfrio.read(path)
    pairs = {(record["class_name"], int(record[label])) for record in ds}
    assert all(ds.schema[label].class_names[number] == name for name, number in pairs)
    return dict(pairs)


@pytest.mark.parametrize("label", ["label", "y"])
def test_an_append_keeps_the_numbers(label):
    put("a/cat", "a/dog", "b/dog", "b/emu", "b/ant")
    options = {"mode": "append", "rename": {"label": "y"} if label == "y" else None}
    for folder in "ab":
        tfrio.convert(folder, "out/d.tfrecord", **options)
    assert labels("out", label) == {"cat": 0, "dog": 1, "ant": 2, "emu": 3}


@pytest.mark.filterwarnings("ignore:an append adds files")
def test_an_append_to_a_set_whose_labels_have_no_names():
    put("b/cat", "b/emu")
    old = {"data": [b"", b""], "label": [1, 0], "class_name": ["cat", "dog"], "path": ["a", "b"]}
    tfrio.write(old, "out/d.tfrecord")
    tfrio.convert("b", "out/d.tfrecord", mode="append")
    assert labels("out") == {"dog": 0, "cat": 1, "emu": 2}
    tfrio.write(old | {"label": [2, 0]}, "gap.tfrecord")
    with pytest.raises(SchemaError, match="class_names="):
        tfrio.convert("b", "gap.tfrecord", mode="append")
    schema = {"label": Feature(class_names=["dog", "emu", "cat"])}
    tfrio.convert("b", "gap.tfrecord", mode="append", schema=schema)
    assert labels("gap.tfrecord") == {"dog": 0, "emu": 1, "cat": 2}


def test_stated_class_names_give_the_numbers():
    put("a/cat", "a/dog")
    tfrio.convert("a", "d.tfrecord", schema={"label": Feature(class_names=["dog", "x", "cat"])})
    assert labels("d.tfrecord") == {"dog": 0, "cat": 2}
    with pytest.raises(SchemaError, match="class 'cat'"):
        tfrio.convert("a", "e.tfrecord", schema={"label": Feature(class_names=["dog"])})


def test_sibling_splits_agree():
    put("d/train/cat", "d/train/dog", "d/test/dog", "d/test/ant", "d/other_test/bee")
    for name in ("test", "train"):
        tfrio.convert(f"d/{name}", f"{name}.tfrecord")
    assert labels("train.tfrecord") == {"cat": 0, "dog": 1}
    assert labels(["train.tfrecord", "test.tfrecord"]) == {"cat": 0, "dog": 1, "ant": 2}
    assert tfrio.read("test.tfrecord").schema["label"].class_names == ("cat", "dog", "ant")


@pytest.mark.parametrize("options", [{}, {"shards": 2}, {"mode": "append"}, {"tfds": "pets"}])
def test_a_folder_of_splits_gives_a_set_for_each(options):
    put("d/train/cat", "d/train/dog", "d/test/dog")
    result = tfrio.convert("d", "out/{split}.tfrecord", **options)
    assert {name: part.num_records for name, part in result.splits.items()} == {
        "test": 1,
        "train": 2,
    }
    assert labels("out/train.tfrecord") == {"cat": 0, "dog": 1}
    assert labels("out/test.tfrecord") == {"dog": 1}


@pytest.mark.parametrize(
    "paths", ["train/cat test/cat", "train/cat", "train val", "Train/a Test/a x/a"]
)
def test_splits_are_not_taken_for_classes(paths):
    put(*(f"d/{path}" for path in paths.split()))
    with pytest.raises(TfrioError, match="splits, not classes") as caught:
        tfrio.convert("d", "out/d.tfrecord")
    assert ("{split}" in str(caught.value)) == ("/" in paths)
    assert not Path("out").exists()


def test_a_class_may_be_a_train():
    put("d/car", "d/train")
    assert labels(tfrio.convert("d", "d.tfrecord").files) == {"car": 0, "train": 1}


def test_notes_among_images_are_left_out():
    put("d/cat/1.jpg", "d/cat/2.png", "d/cat/3.cr2", "d/cat/notes.txt", "d/dog/1.jpg")
    with pytest.warns(UserWarning, match="left out: cat/notes.txt$"):
        result = tfrio.convert("d", "d.tfrecord")
    assert result.num_records == 4 and [Path(s.item).name for s in result.skipped] == ["notes.txt"]


def test_classes_of_text_are_kept_whole():
    put("d/good/1.txt", "d/good/2.txt", "d/bad/1.txt", "d/scans/1.pdf", "d/scans/2.pdf")
    assert tfrio.convert("d", "d.tfrecord").num_records == 5
