"""Hugging Face datasets, as input and as output."""

import datetime
import decimal
import io
import random
import warnings
import wave
import zipfile

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, IterableDataset, List, Value
from support import column, contents, plain, run_python, snapshot

import tfrio
from tfrio.columns import tables
from tfrio.writing.sources import huggingface, huggingface_values

pytestmark = pytest.mark.framework
JSON = [datasets.Json] if hasattr(datasets, "Json") else []  # which 4.0 lacks


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def no_rows(monkeypatch):
    """Fails a write that makes a Python object of each value."""

    def refuse(*_):
        raise AssertionError("it went row by row")

    monkeypatch.setattr(Dataset, "__iter__", refuse)
    monkeypatch.setattr(IterableDataset, "__iter__", refuse)
    monkeypatch.setattr(huggingface_values, "_from_values", refuse)


def outcome(data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = tfrio.write(data, "out.tfrecord", mode="overwrite", **options)
        except tfrio.SchemaError:
            return None
    read = tfrio.read("out.tfrecord")
    features = [(name, f.dtype, f.shape, f.nullable) for name, f in result.schema.items()]
    return features, repr([plain(row) for row in read]), [str(w.message) for w in caught]


def assert_same_as_its_rows(data, must_write=True, **options):
    """A list of the rows is what the first release made of a dataset."""
    expected = outcome(list(data), **options)
    assert expected is not None or not must_write
    if expected is not None:
        assert outcome(data, **options) == expected
    return expected is not None


def numbered(count, start=0):
    ids = list(range(start, start + count))
    features = {
        "id": Value("int32"),
        "text": Value("string"),
        "tokens": List(Value("int16")),
        "label": ClassLabel(names=["cat", "dog", "eel"]),
    }
    rows = {
        "id": ids,
        "text": [f"row {n}" for n in ids],
        "tokens": [list(range(n % 4)) for n in ids],
        "label": [n % 3 for n in ids],
    }
    return Dataset.from_dict(rows, Features(features))


def in_batches(count):
    return datasets.concatenate_datasets([numbered(20, n) for n in range(0, count, 20)])


NOON = datetime.datetime(2020, 5, 17, 12, 30, 1)
SCALARS = {
    "bool": [True, False],
    "int8": [-128, 7],
    "int32": [2**31 - 1, -5],
    "int64": [-(2**63), 2**40],
    "uint8": [255, 0],
    "uint64": [2**63 - 1, 3],
    "float16": [np.float16(0.5), np.float16(3)],
    "float32": [0.1, float("nan"), 2.0**30],
    "float64": [0.1, 2.0**24 + 1, float("inf")],
    "string": ["", "naïve"],
    "large_string": ["a", "bc"],
    "binary": [b"", b"\xff\x00"],
    "date32": [NOON.date()],
    "date64": [NOON.date()],
    "time32[s]": [NOON.time()],
    "duration[ms]": [datetime.timedelta(seconds=1.5)],
    "timestamp[s]": [NOON],
    "timestamp[ns]": [NOON],
    "timestamp[ms, tz=Europe/Paris]": [NOON],
    "timestamp[us, tz=+01:00]": [NOON],
    "null": [None],
}
if isinstance(pa.scalar(np.float16(1)).as_py(), np.float16):  # in older Arrow, so the rows differ
    del SCALARS["float16"]


def random_feature(rng, depth=0):
    """A feature, and a function that draws a value of it."""
    kind = rng.choice(
        ["value", "value", "list", "list", "fixed", "struct"][: 6 if depth < 3 else 1]
    )
    if kind == "value":
        dtype = rng.choice(list(SCALARS))
        feature, draw = Value(dtype), lambda: rng.choice(SCALARS[dtype])
    elif kind == "struct":
        fields = {name: random_feature(rng, depth + 1) for name in "ab"}
        feature = {name: field[0] for name, field in fields.items()}
        draw = lambda: {name: field[1]() for name, field in fields.items()}  # noqa: E731
    else:
        inner, item = random_feature(rng, depth + 1)
        lengths = [2] if kind == "fixed" else rng.choice([[2], [1], [0], [0, 2], [0, 1, 3], [1, 2]])
        feature = List(inner, length=2 if kind == "fixed" else -1)
        draw = lambda: [item() for _ in range(rng.choice(lengths))]  # noqa: E731
    nulls = rng.choice([0, 0, 0, 0.4, 1] if depth == 0 else [0] * 12 + [0.4, 1])
    return feature, lambda: None if rng.random() < nulls else draw()


def random_dataset(seed):
    rng = random.Random(seed)
    feature, draw = random_feature(rng)
    features = Features({"before": Value("int8"), "x": feature, "after": Value("string")})
    rows = [{"before": 1, "x": draw(), "after": "z"} for _ in range(rng.choice([1, 4, 30]))]
    return Dataset(pa.Table.from_pylist(rows, features.arrow_schema), fingerprint="random")


@pytest.mark.parametrize("chunk_bytes", [None, 400])
def test_any_types_give_the_schema_and_values_of_the_rows(chunk_bytes, monkeypatch):
    if chunk_bytes:
        monkeypatch.setattr(tables, "CHUNK_BYTES", chunk_bytes)
    seeds = range(200)
    assert sum(assert_same_as_its_rows(random_dataset(seed), False) for seed in seeds) > 80


@pytest.mark.parametrize(
    ("feature", "values", "stated"),
    [
        (Value("float32"), [0.1, 0.2], "raw"),
        (List(Value("int8")), [[1, 2], [3, 4]], "tensor"),
        (List(Value("int8")), [[1, 2], []], "raw"),
        (Value("uint64"), pa.array([2**64 - 1, 2**63], pa.uint64()), "tensor"),
        (Value("decimal128(5, 2)"), [decimal.Decimal("1.50"), None], "string"),
        (List(List(Value("int32"))), [[[1], [2, 3]], [], [[]]], tfrio.Feature(sequence=True)),
        (List(List(Value("int32"))), [[[1, 2]], None, [[3, 4]]], tfrio.Feature(sequence=True)),
        (List(List(Value("int32"))), [[[1, 2]], [[3], [4], [5]]], "tensor"),
        (datasets.Array2D((2, 2), "float32"), [np.eye(2), np.ones((2, 2))], None),
        (datasets.Array3D((None, 1, 2), "uint8"), [np.ones((n, 1, 2)) for n in (1, 3)], None),
        *[(kind(), [{"a": 1, "b": ["x"]}, {"a": 2}], None) for kind in JSON],
        (datasets.Translation(["de", "en"]), [{"de": "Hund", "en": "dog"}], None),
        (datasets.LargeList(Value("bool")), [[True], [False]], None),
        (datasets.Image(decode=False), [{"bytes": b"abc", "path": "a.png"}], None),
    ],
)
def test_special_and_stated_types_are_those_of_the_rows(feature, values, stated):
    data = Dataset.from_dict({"x": values}, Features({"x": feature}))
    assert_same_as_its_rows(data, schema=stated and {"x": stated})


def test_lists_of_one_length_keep_their_fixed_shape(no_rows):
    data = Dataset.from_dict({"v": [[1.0, 2.0], None, [3.0, 4.0]], "n": [1, 2, None]})
    assert tfrio.write(data, "a.tfrecord").schema == {
        "v": tfrio.Feature("float32", (2,)),
        "n": tfrio.Feature("int64", ()),
    }


VIEWS = {
    "whole": lambda data: data,
    "range": lambda data: data.select(range(15, 70)),
    "picked": lambda data: data.select([99, 3, 3, 42]),
    "shuffled": lambda data: data.shuffle(seed=1),
    "filtered": lambda data: data.filter(lambda row: row["id"] % 3 == 1),
    "nothing": lambda data: data.filter(lambda row: False),
    "all of them": lambda data: (
        data.shuffle(seed=2).filter(lambda row: row["id"] > 9).sort("label")
    ),
    "some columns": lambda data: data.with_format(None, columns=["label", "id"]),
    "other columns last": lambda data: data.with_format(None, ["label"], output_all_columns=True),
    "arrow": lambda data: data.select([5, 1, 2]).with_format("arrow"),
    "numpy": lambda data: data.with_format("numpy"),
    "pandas": lambda data: data.select([5, 1]).with_format("pandas"),
    "transformed": lambda data: data.with_transform(lambda b: {"id": [-n for n in b["id"]]}),
    "stream": lambda data: data.to_iterable_dataset(num_shards=3),
    "stream, cut": lambda data: data.to_iterable_dataset().skip(7).take(50),
    "stream, shuffled": lambda data: data.to_iterable_dataset(4).shuffle(seed=1, buffer_size=9),
    "stream, mapped": lambda data: data.to_iterable_dataset().map(lambda row: {"n": row["id"] / 2}),
    "stream, filtered": lambda data: data.to_iterable_dataset().filter(lambda row: row["id"] % 2),
    "stream, chosen": lambda data: data.to_iterable_dataset().select_columns(["text", "id"]),
    "stream, renamed": lambda data: data.to_iterable_dataset().rename_column("id", "key"),
    "stream, cast": lambda data: data.to_iterable_dataset().cast_column("id", Value("float32")),
    "stream, batched": lambda data: data.to_iterable_dataset().select_columns("id").batch(7),
    "stream, numpy": lambda data: data.to_iterable_dataset().with_format("numpy"),
    "streams, mixed": lambda data: datasets.interleave_datasets(
        [data.to_iterable_dataset(), numbered(30, 500).to_iterable_dataset()], [0.7, 0.3], seed=1
    ),
    "streams, joined": lambda data: datasets.concatenate_datasets([data.to_iterable_dataset()] * 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("is_large", [False, True])
def test_views_and_formats_are_respected(view, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(huggingface, "COMBINE_BYTES", 0)
        monkeypatch.setattr(huggingface, "GATHER_BYTES", 1000)
    assert_same_as_its_rows(VIEWS[view](in_batches(100)))


@pytest.mark.parametrize("view", ["whole", "shuffled", "range", "stream", "stream, cut"])
def test_no_python_object_is_made_of_a_value(view, no_rows):
    if view == "stream, cut" and not JSON:
        pytest.skip("in datasets 4.0, skip and take go row by row")
    assert tfrio.write(VIEWS[view](in_batches(100)), "a.tfrecord").num_records >= 50


def test_a_stream_keeps_its_epoch_and_its_loaded_state():
    stream = VIEWS["stream, shuffled"](in_batches(100))
    stream.set_epoch(3)
    assert_same_as_its_rows(stream)
    stream = numbered(10).to_iterable_dataset()
    for row in stream:
        if row["id"] == 5:
            stream.load_state_dict(stream.state_dict())
            break
    tfrio.write(stream, "rest.tfrecord")
    assert column("rest.tfrecord") == [6, 7, 8, 9]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": {"id": lambda ids: ids * 2**32, "tokens": lambda lists: lists.lengths}},
        {"transform": lambda batch: {"kind": [type(batch["text"]).__name__] * len(batch["id"])}},
        {"columns": ["text", "id"], "rename": {"id": "key", "label": "id"}},
        {"shards": 3},
        {"max_shard_records": 30, "sidecar": "text"},
        {"shuffle": True},
    ],
)
def test_options_see_what_they_would_in_the_rows(options):
    assert_same_as_its_rows(in_batches(100).shuffle(seed=0), **options)


def test_a_dataset_on_disk_gives_the_same_bytes_with_any_workers(monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 1000)
    in_batches(200).save_to_disk("saved", num_shards=3)
    data = datasets.load_from_disk("saved")
    written = [contents(tfrio.write(data, f"{n}.tfrecord", workers=n)) for n in (1, 3)]
    assert written == [contents(tfrio.write(list(data), "rows.tfrecord"))] * 2


def test_an_append_takes_the_encodings_of_the_set():
    data = Dataset.from_dict({"x": [[1, 2]]}, Features({"x": List(Value("int8"))}))
    tfrio.write(data, "a.tfrecord", schema={"x": "raw"}, shards=1)
    tfrio.write(data, "a.tfrecord", mode="append")
    assert column("a.tfrecord", "x") == [[1, 2], [1, 2]]


def test_a_bad_value_names_its_feature_and_row():
    data = Dataset.from_dict({"ids": [[1], [2], [3, None]]}).select([1, 0, 2])
    with pytest.raises(tfrio.SchemaError, match="feature 'ids', row 2"):
        tfrio.write(data, "a.tfrecord")


@pytest.mark.parametrize(
    "view", ["whole", "shuffled", "arrow", "numpy", "stream", "stream, filtered"]
)
def test_class_names_are_kept(view):
    tfrio.write(VIEWS[view](in_batches(100)), "a.tfrecord", rename={"label": "y"})
    schema = tfrio.read("a.tfrecord").schema
    assert (schema["y"].class_names, schema["id"].class_names) == (("cat", "dog", "eel"), None)


def test_class_names_in_lists_and_structs_are_kept_unless_the_labels_are_transformed():
    label = ClassLabel(names=["a", "b"])
    features = Features({"tags": List(label), "boxes": List({"kind": label}), "y": label})
    rows = {"tags": [[0, 1], []], "boxes": [[], [{"kind": 1}]], "y": [0, -1]}
    data = Dataset.from_dict(rows, features)
    schema = tfrio.write(data, "a.tfrecord", transform={"y": lambda y: y + 1}).schema
    found = {name: feature.class_names for name, feature in schema.items()}
    assert found == {"tags": ("a", "b"), "boxes/kind": ("a", "b"), "y": None}


def jpeg(shade):
    file = io.BytesIO()
    PIL.Image.new("RGB", (8, 6), (shade, 0, 0)).save(file, "JPEG")
    return file.getvalue()


def sound(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(2 * samples))
    return file.getvalue()


def with_features(rows, features):
    info = datasets.DatasetInfo(features=Features(features))
    return Dataset(pa.table(rows, info.features.arrow_schema), info)


@pytest.mark.parametrize("form", ["table", "shuffled", "stream"])
@pytest.mark.parametrize(("feature", "make"), [(datasets.Image(), jpeg), (datasets.Audio(), sound)])
def test_images_and_sounds_are_written_as_their_files(feature, make, form, tmp_path):
    files = [make(n) for n in (10, 90, 200)]
    (tmp_path / "file").write_bytes(files[1])
    with zipfile.ZipFile("files.zip", "w") as archive:
        archive.writestr("inner", files[2])
    held = {"bytes": files[0], "path": "a name that is no file"}
    local, zipped = {"path": str(tmp_path / "file")}, {"path": f"zip://inner::{tmp_path}/files.zip"}
    data = with_features(
        {
            "held": [held, None, held],
            "paths": [local, zipped, None],
            "several": [[held, local], [], [zipped]],
            "pair": [{"file": local, "n": 1}, None, {"file": held, "n": 3}],
        },
        {
            "held": feature,
            "paths": feature,
            "several": List(feature),
            "pair": {"file": feature, "n": Value("int8")},
        },
    )
    order = [2, 0, 1] if form == "shuffled" else [0, 1, 2]
    tfrio.write(
        data.to_iterable_dataset() if form == "stream" else data.select(order), "a.tfrecord"
    )
    expected = {
        "held": [files[0], None, files[0]],
        "paths": [files[1], files[2], None],
        "several": [files[:2], [], files[2:]],
        "pair/file": [files[1], None, files[0]],
        "pair/n": [1, None, 3],
    }
    found = tfrio.read("a.tfrecord").to_arrow().to_pydict()
    assert found == {name: [values[n] for n in order] for name, values in expected.items()}


def test_images_from_a_generator_are_not_encoded_again(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(50))

    def rows():
        yield from ({"image": image} for image in (str(tmp_path / "a.jpg"), jpeg(99), None))

    stream = IterableDataset.from_generator(rows, Features({"image": datasets.Image()}))
    tfrio.write(stream, "a.tfrecord")
    assert column("a.tfrecord", "image") == [jpeg(50), jpeg(99), None]
    (tmp_path / "a.jpg").unlink()
    with pytest.raises(tfrio.SchemaError, match=r"feature 'image', row 0: .*a\.jpg"):
        tfrio.write(stream, "b.tfrecord")


def test_images_that_a_transform_made_are_written_without_loss():
    data = with_features({"image": [{"bytes": jpeg(200)}]}, {"image": datasets.Image()})
    data.set_transform(lambda batch: {"image": [image.rotate(90) for image in batch["image"]]})
    tfrio.write(data, "a.tfrecord")
    written = PIL.Image.open(io.BytesIO(column("a.tfrecord", "image")[0]))
    assert written.tobytes() == data[0]["image"].tobytes()


def test_a_missing_file_is_an_error_only_if_its_column_is_written():
    rows = {"id": [0, 1], "image": [{"bytes": jpeg(1)}, {"path": "gone.jpg"}]}
    data = with_features(rows, {"id": Value("int8"), "image": datasets.Image()})
    with pytest.raises(tfrio.SchemaError, match=r"feature 'image', row 1: .*gone\.jpg"):
        tfrio.write(data, "a.tfrecord")
    assert tfrio.write(data, "a.tfrecord", columns="id").num_records == 2


def test_files_behind_paths_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_values, "CHUNK_BYTES", 3000)
    (tmp_path / "file").write_bytes(bytes(1000))
    data = with_features({"x": [[{"path": "file"}]] * 30}, {"x": List(datasets.Image())})
    sizes = []
    tfrio.write(data, "a.tfrecord", transform={"x": lambda x: sizes.append(len(x)) or x})
    assert (max(sizes), sizes.count(3)) == (3, 10)  # the smaller calls check the function


def three_splits():
    train = in_batches(100).shuffle(seed=0)
    return DatasetDict({"train": train, "none": numbered(0), "test": numbered(7, 1000)})


@pytest.mark.parametrize(
    "options", [{}, {"shards": 3}, {"shards": 9}, {"max_shard_records": 6}, {"sidecar": "text"}]
)
def test_each_split_of_a_dict_gets_its_own_set(options):
    data = three_splits()
    result = tfrio.write(data, "out/{split}.tfrecord", **options)
    for name, split in data.items():
        assert column(f"out/{name}.tfrecord") == list(split["id"])
        assert result.splits[name].num_records == len(split)
        if "shards" in options:
            counts = [len(tfrio.read(file)) for file in result.splits[name].files]
            assert len(counts) == options["shards"] and max(counts) - min(counts) <= 1
    assert tfrio.read("out/test.tfrecord").schema["label"].class_names == ("cat", "dog", "eel")


def test_splits_may_be_streams_or_transformed_or_shuffled():
    streams = {"a": numbered(9).to_iterable_dataset(), "b": VIEWS["stream, filtered"](numbered(4))}
    tfrio.write(datasets.IterableDatasetDict(streams), "{split}.tfrecord")
    assert (column("a.tfrecord"), column("b.tfrecord")) == (list(range(9)), [1, 3])
    data = VIEWS["transformed"](three_splits())
    tfrio.write(data, "{split}.tfrecord", shuffle=True, shards=2)
    assert sorted(column("test.tfrecord")) == list(range(-1006, -999))
    assert sorted(column("train.tfrecord")) == list(range(-99, 1))


@pytest.mark.parametrize("options", [{"shards": 4}, {"max_shard_records": 3}])
def test_splits_are_published_together_and_can_be_resumed(options):
    data, broken = three_splits(), [True]

    def check(ids):
        if broken and 1006 in ids:
            raise OSError("injected")
        return ids

    options = options | {"transform": {"id": check}}
    with pytest.raises(OSError, match="injected"):
        tfrio.write(data, "out/{split}.tfrecord", **options)
    assert all(name.startswith("_tfrio/") for name in snapshot("out"))
    broken.clear()
    tfrio.write(data, "out/{split}.tfrecord", mode="resume", **options)
    assert all(column(f"out/{name}.tfrecord") == list(data[name]["id"]) for name in data)


def test_splits_can_be_partitioned_and_appended_to():
    for _ in range(2):
        tfrio.write(three_splits(), "{split}/a.tfrecord", partition_by="label", mode="append")
    assert sorted(column("test")) == sorted(list(range(1000, 1007)) * 2)
    assert column("test/label=0") == [1002, 1005] * 2


def test_splits_can_become_a_tfds_folder():
    data = DatasetDict({"train": numbered(9), "test": numbered(3, 100)})
    tfrio.write(data, "pets/1.0.0/{split}.tfrecord", tfds="pets")
    test = tfrio.read("pets/1.0.0", split="test")
    assert test.to_huggingface().to_dict() == data["test"].to_dict()
    assert test.schema["label"].class_names == ("cat", "dog", "eel")


def test_an_error_names_the_split_and_its_row():
    with pytest.raises(tfrio.SchemaError, match="row 0 of the split 'test'"):
        tfrio.write(three_splits(), "{split}.tfrecord", schema={"id": "int8"})


def test_a_dict_of_splits_needs_a_path_for_each():
    with pytest.raises(ValueError, match=r"splits \['train', 'none', 'test'\], so the path needs"):
        tfrio.write(three_splits(), "a.tfrecord")
    with pytest.raises(ValueError, match="already has splits"):
        tfrio.write(three_splits(), "{split}.tfrecord", split={"a": 1})
    with pytest.raises(TypeError, match="choose one"):
        tfrio.encode(three_splits())


def test_a_dataset_comes_back_with_its_labels_and_images():
    label = ClassLabel(names=["cat", "dog"])
    features = {
        "id": Value("int64"),
        "text": Value("string"),
        "vector": List(Value("float32"), length=2),
        "label": label,
        "tags": List(label),
        "image": datasets.Image(),
    }
    rows = {
        "id": [1, None],
        "text": ["a", "é"],
        "vector": [[0.5, 1.5], [2.5, 3.5]],
        "label": [1, -1],
        "tags": [[0, 1], []],
        "image": [{"bytes": jpeg(1)}, {"bytes": jpeg(200)}],
    }
    data = with_features(rows, features)
    tfrio.write(data, "a.tfrecord")
    back = tfrio.read("a.tfrecord").to_huggingface().cast_column("image", datasets.Image())
    assert back.features == data.features
    assert list(back) == list(data)
    assert back.filter(lambda row: row["label"] > 0)["text"][:] == ["a"]


def test_any_view_and_type_can_become_a_dataset():
    columns = {
        "small": np.array([0, 1, 1], np.uint8),
        "grid": np.arange(12.0).reshape(3, 2, 2),
        "when": np.array(["2020-01-01"] * 3, "datetime64[ms]"),
        "box": {"x": [1, 2, 3]},
        "free": [np.ones(2), np.ones((1, 1)), np.ones(())],
    }
    schema = {"small": tfrio.Feature(class_names=["no", "yes"]), "free": "tensor"}
    tfrio.write(columns, "a.tfrecord", schema=schema)
    view = tfrio.read("a.tfrecord").select([2, 0])
    back = view.to_huggingface()
    assert list(back) == view.to_arrow().to_pylist()
    assert back.features["small"].int2str(back[0]["small"]) == "yes"
    assert view.select([]).to_huggingface().features == back.features


def test_classes_of_one_name_stay_integers():
    tfrio.write({"y": [1]}, "a.tfrecord", schema={"y": tfrio.Feature(class_names=["a", "a"])})
    with pytest.warns(UserWarning, match="'y' stays an integer"):
        assert tfrio.read("a.tfrecord").to_huggingface().features == {"y": Value("int64")}


def test_the_library_is_not_needed_until_it_is_used(tmp_path):
    code = """
        import sys
        sys.modules["datasets"] = None
        import tfrio
        tfrio.write([{"x": 1}], "a.tfrecord")
        tfrio.read("a.tfrecord").to_huggingface()
    """
    assert "pip install 'tfrio[huggingface]'" in run_python(tmp_path, code, check=False).stderr
