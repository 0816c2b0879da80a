"""A dataset or a loader that is written again keeps its schema and its values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import tfrio
from tfrio import Feature, SchemaError

COUNT = 20
STATED = {
    "time": "raw",
    "wave": "raw",
    "huge": "tensor",
    "grid": "tensor",
    "anything": "tensor",
    "names": "tensor",
    "moments": Feature("datetime64[s, Europe/Paris]", encoding="tensor"),
    "steps": Feature(sequence=True),
    "exact_steps": Feature(encoding="raw", sequence=True),
    "age": Feature(default=-1),
    "paris": "datetime64[ms, Europe/Paris]",
    "no_boxes": Feature("int16", (None, 4)),
    "never": Feature("uint8", (2,)),
}


def record(i):
    return {
        "id": i,
        "time": 1700000001.5 + i,
        "wave": np.full((2, 3), i + 1j),
        "huge": np.uint64(2**63 + i),
        "grid": np.full((1 + i % 2, 1 + i % 3), 0.1),
        "anything": np.full((2,) * (1 + i % 3), i, np.int8),
        "names": np.full((1 + i % 2, 1 + i % 3), "é"),
        "moments": np.full((1 + i % 2, 1 + i % 3), i, "M8[s]"),
        "steps": [[i], [1, 2]][: i % 3],
        "exact_steps": [0.1] * (i % 3),
        "age": None if i % 3 else i,
        "maybe": "text" if i % 2 else None,
        "paris": np.datetime64(i, "ms"),
        "ids": list(range(i % 4)),
        "image": np.full((2, 2), i, np.uint8),
        "no_boxes": [],
        "never": None,
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "p.tfrecord"
    tfrio.write(map(record, range(COUNT)), path, schema=STATED)
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "q.tfrecord"


def plain(value):
    if isinstance(value, tfrio.Ragged):
        return value.to_list()
    return value.tolist() if hasattr(value, "tolist") else value


def rows(dataset):
    return [{name: plain(value) for name, value in row.items()} for row in dataset]


def assert_same(path, dataset, times=1):
    copy = tfrio.read(path)
    assert dict(copy.schema) == dict(dataset.schema)
    assert rows(copy) == rows(dataset) * times


def push(data, path):
    with tfrio.Writer(path) as writer:
        writer.write_batch(data)


WAYS = {
    "copied": tfrio.write,
    "shards": lambda ds, q: tfrio.write(ds, q, shards=3),
    "columns": lambda ds, q: tfrio.write(ds, q, columns=list(ds.schema)),
    "schema": lambda ds, q: tfrio.write(ds, q, schema={"id": "int64", "time": "float64"}),
    "function": lambda ds, q: tfrio.write(ds, q, transform=lambda table: table),
    "mapping": lambda ds, q: tfrio.write(ds, q, transform=dict.fromkeys(ds.schema, lambda c: c)),
    "batch": lambda ds, q: tfrio.write(tfrio.Batch(ds), q),
    "item": lambda ds, q: tfrio.write([ds], q),
    "returned": lambda ds, q: tfrio.write_map(lambda _: ds, [0], q, executor="thread"),
    "pushed": push,
    "loader": lambda ds, q: tfrio.write(ds.batches(7), q),
    "loader in shards": lambda ds, q: tfrio.write(ds.batches(7), q, shards=2),
    "pushed loader": lambda ds, q: push(ds.batches(7), q),
}


@pytest.mark.parametrize("way", WAYS)
def test_schema_and_values_survive(source, out, way):
    WAYS[way](tfrio.read(source), out)
    assert_same(out, tfrio.read(source))


def test_what_was_chosen_and_stated_for_reading_is_written(source, out):
    dataset = tfrio.read(source, columns=["time", "maybe"], schema={"maybe": Feature(default="?")})
    tfrio.write(dataset, out)
    assert_same(out, dataset)
    assert set(tfrio.read(out, manifest=False).to_numpy()["maybe"]) == {b"?", b"text"}


def test_unchanged_records_are_copied_as_bytes(source, out):
    dataset = tfrio.read(source)
    tfrio.write(dataset, out)
    assert out.read_bytes() == source.read_bytes()


def test_with_no_manifest_defaults_go_into_the_records(source, out):
    dataset = tfrio.read(source)
    with out.open("wb") as file:
        tfrio.write(dataset, file)
    records = tfrio.encode(dataset)
    assert records.to_pylist() == list(tfrio.read(out).serialized())
    decoded = tfrio.decode(
        records, columns=["age", "time"], schema={"time": dataset.schema["time"]}
    )
    assert decoded.to_pylist()[1] == {"age": -1, "time": 1700000002.5}


def test_records_with_no_manifest_are_copied_and_described(tmp_path, out):
    b, a = (tfrio.encode({name: [[1, 2]]})[0].as_py() for name in "ba")
    tfrio.write([b + a], tmp_path / "p.tfrecord", manifest=False)  # keys out of our order
    result = tfrio.write(tfrio.read(tmp_path / "p.tfrecord"), out)
    assert list(tfrio.read(out).serialized()) == [b + a]
    assert dict(result.schema) == dict.fromkeys("ab", Feature("int64", (2,)))


@pytest.mark.parametrize("by", [None, "id"])
def test_splits_keep_the_schema(source, tmp_path, by):
    dataset, split = tfrio.read(source), tfrio.Split({"a": 0.5, "b": 0.5}, by=by)
    tfrio.write(dataset, tmp_path / "{split}.tfrecord", split=split)
    both = tfrio.read([tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"])
    assert dict(both.schema) == dict(dataset.schema)
    assert sorted(rows(both), key=lambda row: row["id"]) == rows(dataset)


def test_a_sidecar_leaves_the_rest_as_it_was(source, out):
    tfrio.write(tfrio.read(source, columns=["time", "maybe"]), out, sidecar="maybe")
    assert_same(out, tfrio.read(source, columns="time"))
    assert pq.read_table(out.parent / "sidecar")["maybe"].to_pylist()[:2] == [None, "text"]


def test_a_changed_feature_keeps_its_encoding_with_its_type(source, out):
    transform = {"time": lambda c: pc.add(c, 1), "steps": pc.list_value_length}
    schema = tfrio.write(tfrio.read(source), out, transform=transform).schema
    assert float(tfrio.read(out)[0]["time"]) == 1700000002.5
    assert schema["steps"] == Feature("int32", ())


def test_convert_keeps_the_encoding_of_a_changed_feature(source, out):
    tfrio.convert(source, out, transform={"time": lambda values: values + 1})
    assert float(tfrio.read(out)[0]["time"]) == 1700000002.5


@pytest.mark.parametrize("as_input", [lambda ds: ds, lambda ds: ds.batches(3, shuffle=True)])
@pytest.mark.parametrize("columns", [None, ["time", "steps", "age"]])
def test_resume_gives_the_same_files(source, tmp_path, monkeypatch, as_input, columns):
    from tfrio.writing.sinks.shards import ShardSink

    options = {"shards": 4, "columns": columns, "workers": 1}
    whole = tfrio.write(as_input(tfrio.read(source)), tmp_path / "a/q.tfrecord", **options)
    data, end_shard = as_input(tfrio.read(source)), ShardSink.end_shard

    def fail_at_the_third(sink, number, progress):
        if number == 2:
            raise OSError("the disk is full")
        end_shard(sink, number, progress)

    with monkeypatch.context() as patch:
        patch.setattr(ShardSink, "end_shard", fail_at_the_third)
        with pytest.raises(OSError, match="full"):
            tfrio.write(data, tmp_path / "b/q.tfrecord", **options)
    resumed = tfrio.write(data, tmp_path / "b/q.tfrecord", mode="resume", **options)
    assert_same(tmp_path / "b/q.tfrecord", tfrio.read(whole.files))
    assert resumed.schema["time"] == Feature("float64", (), encoding="raw")


def test_datasets_in_a_stream_must_agree(source, out):
    dataset = tfrio.read(source)
    tfrio.write([dataset, dataset], out)
    assert_same(out, dataset, times=2)
    for items in ([dataset, {"time": 1.0}], [{"time": 1.0}, dataset]):
        with pytest.raises(SchemaError, match=r"'time'.*schema="):
            tfrio.write(items, out, mode="overwrite")
        tfrio.write(items, out, mode="overwrite", schema={"time": "raw"})


def test_a_default_does_not_fill_the_nulls_of_other_records(source, out):
    tfrio.write([tfrio.read(source, columns=["id", "age", "time"]), {"id": 99}], out)
    assert [row["age"] for row in tfrio.read(out)][-2:] == [-1, None]
    assert float(tfrio.read(out)[0]["time"]) == 1700000001.5


def test_an_empty_dataset_keeps_its_schema(tmp_path, out):
    schema = {"x": Feature("float64", (None, 2), encoding="raw")}
    tfrio.write([], tmp_path / "p.tfrecord", schema=schema)
    dataset = tfrio.read(tmp_path / "p.tfrecord")
    for data in (dataset, [dataset], dataset.batches(2)):
        assert dict(tfrio.write(data, out, mode="overwrite").schema) == schema


@pytest.mark.parametrize("pad", [None, "longest", {"ids": 5, "exact_steps": 3}])
@pytest.mark.parametrize("window", [None, 3])
def test_each_window_or_padded_row_is_a_record(source, out, window, pad):
    columns = ["id", "time", "ids", "image", "paris", "steps", "exact_steps", "age", "grid"]
    if window:
        columns.remove("steps")  # a record has no room for lists of lists of lists
    dataset = tfrio.read(source, columns=columns)

    def loader():
        if window:
            return dataset.windows(window, batch_size=4, pad=pad)
        return dataset.batches(4, pad=pad)

    def nested(value):
        value = plain(value)
        return [nested(item) for item in value] if isinstance(value, list) else value

    result = tfrio.write(loader(), out)
    expected = [
        {name: nested(column[i]) for name, column in batch.items()}
        for batch in loader()
        for i in range(len(batch["id"]))
    ]
    assert result.num_records == COUNT - (window or 1) + 1
    assert [{n: nested(v) for n, v in row.items()} for row in tfrio.read(out)] == expected


def test_an_endless_loader_is_refused(source, out):
    with pytest.raises(ValueError, match="epochs=None"):
        tfrio.write(tfrio.read(source).batches(2, epochs=None), out, shards=2)


def test_a_function_gets_arrow_as_from_any_stream(source, out):
    def doubled(table):
        assert isinstance(table, pa.Table)
        return table.select(["time"]).append_column("twice", pc.multiply(table["id"], 2))

    tfrio.write(tfrio.read(source), out, transform=doubled)
    assert rows(tfrio.read(out))[1] == {"time": 1700000002.5, "twice": 2}


@pytest.mark.parametrize(
    "copy", [tfrio.convert, lambda paths, q: tfrio.write(tfrio.read(paths), q)]
)
def test_sets_with_different_defaults_keep_their_own_values(tmp_path, out, copy):
    paths = [tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"]
    tfrio.write({"x": [1, None]}, paths[0], schema={"x": Feature(default=-1)})
    tfrio.write({"x": [2, None]}, paths[1])
    copy(paths, out)
    assert [row["x"] for row in tfrio.read(out)] == [1, -1, 2, None]


def test_a_renamed_feature_keeps_its_encoding(source, out):
    dataset = tfrio.read(source)
    names = {name: f"my_{name}" for name in dataset.schema}
    result = tfrio.write(dataset, out, transform=lambda table: table.rename_columns(names))
    assert dict(result.schema) == {names[n]: f for n, f in dataset.schema.items()}
    assert rows(tfrio.read(out)) == [{names[n]: v for n, v in r.items()} for r in rows(dataset)]
