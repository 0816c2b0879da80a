"""`read(split=)` on folders that TFDS itself generates."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
import tensorflow_datasets as tfds
from support import example, frame, ints, plain, run_python, strings
from tfds_folders import as_tfds_gives, generate, records

import tfrio
from tfrio import Feature

pytestmark = pytest.mark.framework

F = tfds.features
COLOURS = ["red", "dark green", "blü"]


class Celsius(F.Tensor):
    @classmethod
    def from_json_content(cls, value):
        return cls(shape=(), dtype=np.float32)


def tensor(shape, dtype, encoding="none"):
    return F.Tensor(shape=shape, dtype=dtype, encoding=encoding)


def numbers(i, shape, dtype="int32"):
    return ((np.arange(np.prod(shape, dtype=int)).reshape(shape) + i) / 3).astype(dtype)


def lists(i, item):
    return [[item(i + j + k) for k in range((i + j) % 3)] for j in range(i % 4)]


# Each feature: as TFDS declares it, its value in record i, and what tfrio makes of it.
CASES = {
    "id": (np.int64, int, Feature("int64", ())),
    "flag": (np.bool_, lambda i: i % 2 == 0, Feature("bool", ())),
    "half": (F.Scalar(np.float16), lambda i: np.float16(i / 4), Feature("float16", ())),
    "double": (np.float64, lambda i: i / 8, Feature("float64", ())),
    "huge": (np.uint64, lambda i: np.uint64(2**64 - 1 - i), Feature("uint64", (), encoding="raw")),
    "text": (F.Text(), lambda i: "é" * i, Feature("string", ())),
    "blob": (np.object_, lambda i: b"\xff" * i, Feature("bytes", ())),
    "label": (F.ClassLabel(names=COLOURS), lambda i: i % 4 - 1, Feature("int64", ())),
    "a/b": (F.ClassLabel(names=COLOURS[:2]), lambda i: i % 2, Feature("int64", ())),
    "one": (tensor((1,), np.int8), lambda i: [-i], Feature("int8", (1,))),
    "grid": (tensor((2, 3), np.int32), lambda i: numbers(i, (2, 3)), Feature("int32", (2, 3))),
    "rows": (
        tensor((None, 2), np.int32),
        lambda i: numbers(i, (i % 3, 2)),
        Feature("int32", (None, 2)),
    ),
    "wide": (
        tensor((2, None), np.int32),
        lambda i: numbers(i, (2, 1 + i % 3)),
        Feature("int32", (2, None), encoding="tensor"),
    ),
    "raw": (
        tensor((2, 2), np.float64, "bytes"),
        lambda i: numbers(i, (2, 2), "float64"),
        Feature("float64", (2, 2), encoding="raw"),
    ),
    "mask": (
        tensor((None,), np.bool_, "zlib"),
        lambda i: numbers(i, (i % 5,), "int8") % 2 == 0,
        Feature("bool", (None,), encoding="raw"),
    ),
    "free": (
        tensor((None, None, 2), np.uint8, "zlib"),
        lambda i: numbers(i, (1 + i % 2, 1 + i % 3, 2), "uint8"),
        Feature("uint8", (None, None, 2), encoding="tensor"),
    ),
    "audio": (F.Audio(), lambda i: np.arange(i), Feature("int64", (None,))),
    "pair": (F.Sequence(F.Text(), length=2), lambda i: ["a", str(i)], Feature("string", (2,))),
    "packed": (
        F.Sequence(tensor((2,), np.float64, "bytes"), length=2),
        lambda i: numbers(i, (2, 2), "float64"),
        Feature("float64", (2, 2), encoding="raw"),
    ),
    "words": (
        F.Sequence(F.Sequence(F.Text())),
        lambda i: lists(i, str),
        Feature("string", (None,), sequence=True),
    ),
    "points": (
        F.Sequence(F.Sequence(tensor((2,), np.int16))),
        lambda i: lists(i, lambda n: [n, -n]),
        Feature("int16", (None, 2), sequence=True),
    ),
}
STEP = {
    "action": (tensor((3,), np.float32), lambda n: numbers(n, (3,), "float32")),
    "state": (tensor((2,), np.float64, "zlib"), lambda n: numbers(n, (2,), "float64")),
    "cloud": (tensor((None, 3), np.int32, "bytes"), lambda n: numbers(n, (n % 3, 3))),
    "depth": (tensor((None, None), np.int32, "zlib"), lambda n: numbers(n, (1 + n % 2, 2))),
    "near": (F.Sequence(np.int64), lambda n: list(range(n % 3))),
    "deep": (
        F.Sequence(tensor((2,), np.uint16, "bytes")),
        lambda n: list(numbers(n, (1 + n % 2, 2), "uint16")),
    ),
    "is_last": (np.bool_, lambda n: n % 2 == 1),
    "order": (F.Text(), lambda n: f"pick {n}"),
}


def picture(i):
    return numbers(i, (4, 5, 3), "uint8")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    features = {name: case[0] for name, case in CASES.items()} | {
        "image": F.Image(),
        "video": F.Video((None, 4, 5, 3)),
        "said": F.Translation(["de", "en"]),
        "told": F.TranslationVariableLanguages(["de", "en"]),
        "objects": F.Sequence({"box": F.BBoxFeature(), "kind": F.ClassLabel(names=COLOURS)}),
    }

    def record(i):
        return {name: case[1](i) for name, case in CASES.items()} | {
            "image": picture(i),
            "video": [picture(i)] * (i % 3),
            "said": {"de": "ja", "en": str(i)},
            "told": {"de": ["so"] * (i % 2), "en": "thus"},
            "objects": [
                {"box": F.BBox(0.0, 0.0, 0.5, 1.0), "kind": COLOURS[j]} for j in range(i % 3)
            ],
        }

    splits = {"train": list(map(record, range(13)))}
    return generate(tmp_path_factory.mktemp("zoo"), features, splits, shards=2)


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    steps = F.Dataset({name: case[0] for name, case in STEP.items()})
    rows = [
        {"id": i, "steps": [{k: case[1](i + t) for k, case in STEP.items()} for t in range(length)]}
        for i, length in enumerate([4, 1, 6, 3])
    ]
    features = {"id": np.int64, "steps": steps}
    return generate(tmp_path_factory.mktemp("rlds"), features, {"train": rows}, shards=2)


@pytest.fixture(scope="module")
def _counted(tmp_path_factory):
    features = {"id": np.int64, "label": F.ClassLabel(names=COLOURS)}
    rows = [{"id": i, "label": i % 3} for i in range(60)]
    splits = {"train": rows[:50], "test": rows[50:]}
    return generate(tmp_path_factory.mktemp("counted"), features, splits, shards=4)


@pytest.fixture
def folder(_counted, tmp_path):
    return shutil.copytree(_counted, tmp_path / "made" / "1.2.3")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def train(info):
    return next(split for split in info["splits"] if split["name"] == "train")


def rows_of(batch):
    columns = as_tfds_gives(batch)
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def test_every_feature_has_the_type_and_values_that_tfds_gives(zoo):
    ds = tfrio.read(zoo, split="train")
    assert {name: ds.schema[name] for name in CASES} == {n: c[2] for n, c in CASES.items()}
    assert ds.schema["objects/box"] == Feature("float32", (None, 4))
    assert ds.schema["video"] == Feature("bytes", (None,))
    names = {name: f.class_names for name, f in ds.schema.items() if f.class_names}
    assert names == {"a/b": tuple(COLOURS[:2])} | dict.fromkeys(
        ["label", "objects/kind"], tuple(COLOURS)
    )
    skip = tfds.decode.SkipDecoding()
    expected = records(zoo, "train", {"image": skip, "video": skip})
    assert [as_tfds_gives(record) for record in ds] == expected
    assert as_tfds_gives(ds[5]) == expected[5]
    assert rows_of(ds.to_numpy()) == expected
    assert as_tfds_gives(ds.to_arrow().to_pylist()) == expected
    assert [row for batch in ds.batches(4) for row in rows_of(batch)] == expected
    assert rows_of(pickle.loads(pickle.dumps(ds))[2:9]) == expected[2:9]
    assert ds.select([]).to_arrow().schema == ds.to_arrow().schema


def test_no_tensorflow_parser_is_made_that_would_misread_the_records(zoo):
    with pytest.raises(tfrio.SchemaError, match="TFDS stores 'mask'"):
        tfrio.read(zoo, split="train", columns=["id", "mask"]).schema.tf_parser()
    ds = tfrio.read(zoo, split="train", columns=["rows", "raw"])
    assert plain(ds.schema.tf_parser()(list(ds.serialized())[2])["raw"].numpy()) == plain(
        ds[2]["raw"]
    )
    ds = tfrio.read(zoo, split="train", columns=["words", "mask"])
    batch = next(iter(ds.batches(4).to_tensorflow()))
    assert as_tfds_gives(batch) == as_tfds_gives(ds[:4])


@pytest.mark.parametrize("name", ["words", "free", "huge", "objects"])
def test_one_feature_can_be_chosen(zoo, name):
    whole = tfrio.read(zoo, split="train").to_arrow()
    some = tfrio.read(zoo, split="train", columns=name).to_arrow()
    assert some.num_columns and some == whole.select(some.column_names)


def test_views_transforms_and_stated_types_work_on_assembled_features(zoo):
    ds = tfrio.read(zoo, split="train", schema={"points": "float32", "huge": "uint64"})
    assert ds[2]["points"].dtype == np.float32
    long = ds.filter(pc.list_value_length(pc.field("words")) == 3)
    assert plain(long.to_numpy()["id"]) == [3, 7, 11]
    batch = next(iter(ds.batches(2, transform={"image": tfrio.Image()})))
    np.testing.assert_array_equal(batch["image"], [picture(0), picture(1)])


def test_a_copy_keeps_values_and_class_names(zoo, episodes, tmp_path):
    for number, source in enumerate([zoo, episodes]):
        ds = tfrio.read(source, split="train")
        copy = tfrio.read(tfrio.write(ds, tmp_path / f"{number}.tfrecord").files)
        assert copy.to_arrow().to_pylist() == ds.to_arrow().to_pylist()
        for name, feature in ds.schema.items():
            assert copy.schema[name].class_names == feature.class_names


def test_episodes_slide_along_their_steps(episodes):
    ds, expected = tfrio.read(episodes, split="train"), records(episodes, "train")
    assert [as_tfds_gives(record) for record in ds] == expected
    along = [f"steps/{name}" for name in STEP]
    windows = [
        {name: value[t : t + 3] if name in along else value for name, value in episode.items()}
        for episode in expected
        for t in range(len(episode["steps/action"]) - 2)
    ]
    assert len(windows) == 7
    loader = ds.windows(3, batch_size=2, along="steps")
    assert [row for batch in loader for row in rows_of(batch)] == windows


SLICES = """train test all train+test train[:90%] train[90%:] train[:25%] train[:75%] train[33%:67%]
    train[-10%:] train[:-15%] train[:0.5%] train[10:20%] train[:13] train[7:31] train[-5:]
    train[12:13] train[1shard] train[-1shard] train[:2shard] train[1:-1shard] train[-3shard:]
    train[:0shard] train[1_0:] test[:50%]+train[40:] train[:5]+train[3:8] train[30:10] train[:0]
    train[:100%] train[50:]""".split()  # noqa: SIM905


def test_slices_choose_the_records_that_tfds_does(folder):
    splits = tfds.builder_from_directory(folder).info.splits
    for text in SLICES:
        expected = []
        for part in splits[text].file_instructions:
            ids = plain(tfrio.read(part.filename).to_numpy()["id"])
            expected += ids[part.skip :][: part.take]
        ds = tfrio.read(folder, split=text)
        assert (len(ds), plain(ds.to_numpy()["id"])) == (len(expected), expected), text
    ds = tfrio.read(folder, split="train[10%:90%]")
    assert [as_tfds_gives(record) for record in ds] == records(folder, "train[10%:90%]")
    for shuffle in (True, "global"):
        ids = [i for batch in ds.batches(8, shuffle=shuffle) for i in batch["id"]]
        assert sorted(ids) == list(range(5, 45)) != ids


@pytest.mark.parametrize(
    "text", ["", "tain", "train[]", "train[:]", "train[5]", "train[:101%]", "train[:51]", "all[:5]"]
)
def test_what_tfds_refuses_is_refused(folder, text):
    with pytest.raises(ValueError, match="split|percentage"):
        tfrio.read(folder, split=text)


def test_the_length_needs_no_reading(folder):
    for file in folder.glob("*.tfrecord-*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert [len(tfrio.read(folder, split=s)) for s in ("train", "all", "test[:35%]")] == [50, 60, 4]


def test_counts_that_disagree_with_the_files_are_an_error(folder):
    def shift(info):
        lengths = train(info)["shardLengths"]
        lengths[:2] = str(int(lengths[0]) + 1), str(int(lengths[1]) - 1)

    edit(folder / "dataset_info.json", shift)
    for use in (list, tfrio.Dataset.to_arrow, lambda ds: ds[0], lambda ds: list(ds.batches(4))):
        for split in ("train", "train[:5]"):
            with pytest.raises(tfrio.CorruptRecordError, match="but dataset_info.json says"):
                use(tfrio.read(folder, split=split))


def test_a_shard_that_lost_or_gained_records_fails_len_too(folder):
    shard = next(folder.glob("*train*-00001-*"))
    for content in (b"", shard.read_bytes() * 2):
        shard.write_bytes(content)
        with pytest.warns(UserWarning, match="do not have the size"):
            ds = tfrio.read(folder, split="train")
        with pytest.raises(tfrio.CorruptRecordError, match="but dataset_info.json says"):
            len(ds)


def test_a_missing_shard_is_an_error_unless_damage_is_skipped(folder):
    next(folder.glob("*train*-00003-*")).unlink()
    with pytest.raises(tfrio.CorruptRecordError, match="00003-of-00004 is missing"):
        tfrio.read(folder, split="train")
    assert len(tfrio.read(folder, split="train[:3shard]")) == 38
    with pytest.warns(UserWarning, match="is missing"):
        assert len(tfrio.read(folder, split="train", on_corrupt="skip")) == 38
    with pytest.raises(ValueError, match="cuts a shard"):
        tfrio.read(folder, split="train[:5]", on_corrupt="skip")


def declare(folder, **features):
    F.FeaturesDict(features).save_config(folder)


@pytest.mark.parametrize(
    ("features", "problem"),
    [
        ({"id": np.float32}, "expected float32 values, got int64"),
        ({"id": tensor((2,), np.int64)}, "expected the shape"),
        ({"id": np.bool_}, "does not fit bool"),
        ({"id": tensor((), np.int64, "zlib")}, "expected bytes"),
        ({"id": np.int64, "other": np.int64}, "'other'.* the record lacks it"),
        ({"id": np.int64, "other": F.Sequence(F.Sequence(np.int64))}, "the record lacks it"),
    ],
)
def test_features_that_disagree_with_the_records_are_an_error(folder, features, problem):
    declare(folder, label=np.int64, **features)
    for use in (list, tfrio.Dataset.to_numpy, lambda ds: ds[3]):
        with pytest.raises(tfrio.SchemaError, match=problem):
            use(tfrio.read(folder, split="train"))


def one_record(folder, record):
    (folder / "data").write_bytes(frame(record))
    split = {"name": "train", "shardLengths": ["1"], "filepathTemplate": "data"}
    edit(folder / "dataset_info.json", lambda info: info.update(splits=[split]))


RAGGED = F.Sequence(F.Sequence(np.int64))
FREE = tensor((None, None), np.uint8, "bytes")


@pytest.mark.parametrize(
    ("feature", "stored", "problem"),
    [
        (RAGGED, {"/ragged_flat_values": ints(1, 2), "/ragged_row_lengths_0": ints(1)}, "add up"),
        (RAGGED, {"/ragged_flat_values": ints(1), "/ragged_row_lengths_0": ints(2, -1)}, "add up"),
        (RAGGED, {"/ragged_flat_values": ints(1)}, "add up"),
        (FREE, {"/value": strings(b"abc"), "/shape": ints(2, 2)}, "do not make the shape"),
        (FREE, {"/value": strings(b"abc"), "/shape": ints(-1, -3)}, "do not make the shape"),
        (FREE, {"/value": strings(b"abc"), "/shape": ints(3)}, "a shape of 2 dimensions"),
        (tensor((1,), np.uint8, "zlib"), {"": strings(b"abc")}, "not zlib data"),
        (tensor((1,), np.uint8, "zlib"), {"": strings(b"x\x9c")}, "cut short"),
        (tensor((2, None), np.int64), {"": ints(1, 2, 3)}, "do not make the shape"),
        (F.Sequence(tensor((2,), np.uint8, "bytes")), {"": strings(b"a", b"bcd")}, "the shape"),
    ],
)
def test_parts_that_do_not_fit_together_are_an_error(folder, feature, stored, problem):
    declare(folder, x=feature)
    one_record(folder, example(**{f"x{key}": value for key, value in stored.items()}))
    with pytest.raises(tfrio.SchemaError, match=f"feature 'x', record 0 of .*{problem}"):
        tfrio.read(folder, split="train")[0]


def test_optional_features_are_null_where_they_are_absent(tmp_path):
    features = {"id": np.int64, "x": F.Scalar(np.int32, optional=True)}
    folder = generate(tmp_path, features, {"train": [{"id": 0, "x": 5}, {"id": 1, "x": None}]})
    assert tfrio.read(folder, split="train").to_arrow()["x"].to_pylist() == [5, None]


def test_unknown_types_come_as_they_are_stored(tmp_path):
    features = {
        "heat": Celsius(shape=(), dtype=np.float32),
        "cube": F.Sequence(F.Sequence(F.Sequence(np.int64))),
        "small": np.int8,
    }
    row = {"heat": 1.5, "cube": [[[1, 2], [3]], [[4]]], "small": 3}
    folder = generate(tmp_path, features, {"train": [row]})
    with pytest.warns(UserWarning, match="comes as it is stored") as caught:
        ds = tfrio.read(folder, split="train")
    assert ["'cube'" in str(caught[0].message), "Celsius" in str(caught[1].message)] == [True] * 2
    assert plain(ds[0]) == {
        "small": 3,
        "heat": 1.5,
        "cube/ragged_flat_values": [1, 2, 3, 4],
        "cube/ragged_row_lengths_0": [2, 1],
        "cube/ragged_row_lengths_1": [2, 1, 1],
    }
    assert tfrio.read(folder, split="train", columns="small").schema["small"].dtype == "int8"


def test_folders_of_older_versions(folder, zoo, tmp_path):
    expected = tfrio.read(folder, split="test").to_arrow()
    edit(folder / "dataset_info.json", lambda i: [s.pop("filepathTemplate") for s in i["splits"]])
    edit(folder / "dataset_info.json", lambda info: info.pop("fileFormat"))
    (folder / "features.json").unlink()
    with pytest.warns(UserWarning, match="has no features.json"):
        ds = tfrio.read(folder, split="test")
    assert ds.to_arrow().select(["id", "label"]) == expected
    assert ds.schema["label"].class_names == tuple(COLOURS)

    def early(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    number = early("feature.Tensor", {"shape": [], "dtype": "int32"})
    content = {
        "id": early("sequence_feature.Sequence", {"feature": number, "length": None}),
        "label": early("class_label_feature.ClassLabel", {"num_classes": 3}),
    }
    (folder / "features.json").write_text(json.dumps(early("features_dict.FeaturesDict", content)))
    ds = tfrio.read(folder, split="test")
    assert [as_tfds_gives(record) for record in ds] == records(folder, "test")
    assert ds.schema["id"] == Feature("int32", (None,)) and ds.schema["label"].class_names

    copy = shutil.copytree(zoo, tmp_path / "zoo")
    between = tfds.builder_from_directory(zoo).info.features.to_json()
    (copy / "features.json").write_text(json.dumps(between))
    assert tfrio.read(copy, split="train").schema == tfrio.read(zoo, split="train").schema


@pytest.mark.parametrize(
    ("file", "change", "problem"),
    [
        ("dataset_info.json", lambda i: i.update(fileFormat="array_record"), "not TFRecord"),
        ("dataset_info.json", lambda i: train(i).update(shardLengths=["-1"]), "out of range"),
        ("dataset_info.json", lambda i: train(i).update(filepathTemplate="x"), "one name"),
        ("dataset_info.json", lambda i: train(i).update(filepathTemplate="{X}"), "unknown field"),
        (
            "dataset_info.json",
            lambda i: train(i).update(filepathTemplate="../{SHARD_INDEX}"),
            "not inside",
        ),
        ("features.json", lambda f: f.pop("pythonClassName"), "lacks 'pythonClassName'"),
        (
            "features.json",
            lambda f: f["featuresDict"]["features"]["label"]["classLabel"].update(numClasses="4"),
            "4 classes, but label.labels.txt names 3",
        ),
    ],
)
def test_bad_metadata_is_named(folder, file, change, problem):
    edit(folder / file, change)
    with pytest.raises(tfrio.TfrioError, match=f"{file}: .*{problem}"):
        tfrio.read(folder, split="train")


def test_the_wrong_folder_points_to_the_right_one(folder):
    with pytest.raises(FileNotFoundError, match="1.2.3 has one"):
        tfrio.read(folder.parent, split="train")


def test_several_splits_need_split_but_a_glob_reads_the_files_as_stored(folder):
    with pytest.raises(ValueError, match="splits 'train', 'test'; choose with split="):
        tfrio.read(folder)
    assert len(tfrio.read(folder / "*.tfrecord*")) == 60
    assert tfrio.read(folder / "*train*").schema["label"].class_names is None


def test_a_url_is_read_and_tfds_is_not_imported(folder):
    code = """
        import pathlib, sys, fsspec, tfrio
        for file in pathlib.Path().glob("*"):
            fsspec.filesystem("memory").pipe(f"/made/{file}", file.read_bytes())
        ds = tfrio.read("memory://made", split="test[2:]")
        assert ds[0]["id"] == 52 and ds.schema["label"].class_names[0] == "red"
        tfrio.write(ds, "memory://copy/1.0.0/test.tfrecord", tfds="copy")
        assert len(tfrio.read("memory://copy/1.0.0", split="test[:50%]")) == 4
        assert not [name for name in sys.modules if name.startswith("tensorflow")]
    """
    run_python(folder, code)
