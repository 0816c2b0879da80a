"""Finding files, inferring schemas, and refusing damage."""

import os
import pickle
import shutil
import zlib

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from support import (
    column,
    example,
    field,
    floats,
    frame,
    gzipped,
    ints,
    masked_crc,
    plain,
    snapshot,
    strings,
)

import tfrio
from tfrio import CorruptRecordError, Feature, SchemaError
from tfrio.reading.files import DataFile

TEN = [example(id=ints(i)) for i in range(10)]
SIZE = len(frame(TEN[0]))


def foreign(path, *payloads):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(frame(*payloads))
    return path


def test_natural_order_for_folders_and_globs_and_given_order_for_lists(tmp_path):
    files = [foreign(tmp_path / f"part{i}.tfrecord", example(id=ints(i))) for i in (10, 2, 1)]
    for name in ("_SUCCESS", ".part1.tfrecord.crc", "info.JSON"):
        (tmp_path / name).write_text("not records")
    (tmp_path / "images").mkdir()
    before = snapshot(tmp_path)
    assert (
        column(tmp_path)
        == column(tmp_path / "*")
        == column(tmp_path / "**/p*.tfrecord")
        == [1, 2, 10]
    )
    assert column(files) == column(iter(files)) == [10, 2, 1]
    assert tfrio.read(tmp_path)[2] == {"id": 10}
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("other", [{"shards": 2}, {"max_shard_records": 1}, {}])
def test_a_folder_does_not_merge_train_with_test(tmp_path, manifest, other):
    tfrio.write({"id": [0, 1]}, tmp_path / "train.tfrecord", shards=2, manifest=manifest)
    tfrio.write({"id": [2, 3]}, tmp_path / "test.tfrecord", manifest=manifest, **other)
    with pytest.raises(tfrio.TfrioError, match="different sets"):
        tfrio.read(tmp_path)
    assert column(tmp_path / "train.tfrecord") == [0, 1]
    assert column(tmp_path / "*.tfrecord*") == [2, 3, 0, 1]


def test_nothing_to_read(tmp_path):
    for paths in (tmp_path, tmp_path / "a.tfrecord", tmp_path / "*.tfrecord", tmp_path / "no/such"):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            tfrio.read(paths)
    with pytest.raises(ValueError, match="empty"):
        tfrio.read([])


@pytest.mark.parametrize("options", [{"shards": 3}, {"max_shard_records": 1}])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_missing_shard(path, options, manifest):
    os.unlink(tfrio.write({"id": [0, 1, 2]}, path, manifest=manifest, **options).files[1])
    for paths in (path, path.parent):
        with pytest.raises(CorruptRecordError, match="00001.* is missing.*manifest=False"):
            tfrio.read(paths)
    assert column(path, manifest=False) == column(path.parent / "data-*", manifest=False) == [0, 2]


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], [1, 2, 9], [1, 9, 3]])
def test_a_shard_that_is_not_the_manifests(path, ids):
    tfrio.write({"id": [1, 2, 3]}, path)
    foreign(path, *(example(id=ints(i)) for i in ids))
    with pytest.raises(CorruptRecordError, match="does not match its manifest.*manifest=False"):
        column(path)
    assert column(path, manifest=False) == ids


def test_a_copy_and_a_single_shard_keep_their_schema(tmp_path):
    tfrio.write({"v": np.ones((4, 2, 2))}, tmp_path / "a/x.tfrecord", schema={"v": "raw"}, shards=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    for name in ("x.tfrecord", "x-00001-of-00002.tfrecord", "*0-of*"):
        assert tfrio.read(tmp_path / "b" / name)[0]["v"].tolist() == [[1, 1], [1, 1]]
    assert column(tmp_path / "b", "v", schema={"v": "bytes"})[0] == np.ones(4).tobytes()
    assert tfrio.read(tmp_path / "b", schema={"v": "float16"})[0]["v"].dtype == "float16"


def test_sets_are_merged_or_refused(tmp_path):
    sets = {
        "a": {"n": np.ones(1, "i1"), "l": [[1, 2]], "only": ["x"]},
        "b": {"n": [0.5], "l": [[3]]},
        "empty": {"other": np.zeros(0)},
        "text": {"n": ["x"], "l": [[4, 5]]},
    }
    a, b, empty, text = (tfrio.write(data, tmp_path / name).files[0] for name, data in sets.items())
    assert tfrio.read([a, empty, b]).to_arrow().to_pydict() == {
        "n": [1, 0.5],
        "l": [[1, 2], [3]],
        "only": ["x", None],
    }
    with pytest.raises(SchemaError, match="'n' is .* in one set"):
        tfrio.read([a, text])
    assert column([a, text], "l", columns="l") == [[1, 2], [4, 5]]
    assert column([a, foreign(tmp_path / "c", example(l=ints(6)))], "l") == [[1, 2], [6]]


def test_len_uses_the_manifest_or_counts_once(path, monkeypatch):
    tfrio.write({"id": range(1000)}, path)
    scans, blocks = [], DataFile.blocks
    monkeypatch.setattr(DataFile, "blocks", lambda *given: scans.append(1) or blocks(*given))
    listed, unlisted = tfrio.read(path), tfrio.read(path, manifest=False)
    assert (len(listed), list(listed.schema), scans) == (1000, ["id"], [])
    assert (len(unlisted), len(unlisted), scans) == (1000, 1000, [1])


def test_value_empty_unset_and_absent(path):
    foreign(path, example(v=floats(1.5)), example(v=floats()), example(v=b""), example())
    ds = tfrio.read(path)
    assert ds.schema["v"] == Feature("float32", (None,))
    assert [plain(r["v"]) for r in ds] == ds.to_arrow()["v"].to_pylist() == [[1.5], [], None, None]


def test_a_list_is_never_taken_for_a_scalar(tmp_path):
    foreign(
        tmp_path / "1", example(v=strings(b"a")), example(v=strings()), example(v=strings(b"b"))
    )
    foreign(tmp_path / "2", example(v=strings(b"a", b"b")))
    expected = [[b"a"], [], [b"b"], [b"a", b"b"]]
    assert column(tmp_path, "v") == [plain(r["v"]) for r in tfrio.read(tmp_path)] == expected


@pytest.fixture
def surprising(tmp_path):
    def make(last):
        usual = frame(example(v=ints(1), pad=strings(bytes(1000))))
        (tmp_path / "a").write_bytes(usual * 10_000 + frame(last))
        return tfrio.read(tmp_path / "a")

    return make


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (example(v=ints(2, 3)), {"v": [2, 3]}),
        (example(v=ints(2), new=floats(1)), {"v": 2, "new": 1.0}),
    ],
)
def test_a_record_that_contradicts_the_sample_raises_and_whole_reads_widen(
    surprising, last, expected
):
    ds = surprising(last)
    for stream in (ds, ds.batches(100, shuffle=True)):
        with pytest.raises(SchemaError, match=r"at byte 10\d+\): .*schema=.*infer_schema"):
            list(stream)
    assert tfrio.read(ds.files).to_arrow().slice(10_000).to_pylist() == [{"pad": None, **expected}]
    ds.infer_schema()
    assert plain(ds[-1]) == {"pad": None, **expected}


def test_kinds_that_differ_need_a_stated_type(surprising):
    ds = surprising(example(v=floats(0.5)))
    for read in (ds.to_numpy, lambda: list(ds)):
        with pytest.raises(SchemaError, match="'v', record 10000 .*int64.*float32.*schema="):
            read()
    assert column(ds.files, "v", schema={"v": "float32"})[-2:] == [1, 0.5]
    with pytest.raises(SchemaError, match="record 10000 .*0.5 does not fit int64"):
        column(ds.files, "v", schema={"v": "int64"})


def test_a_stated_schema_over_foreign_records(path):
    raw = np.arange(4, dtype="f8").tobytes()
    foreign(
        path,
        example(m=ints(1, 2, 3, 4), s=strings("é".encode()), r=strings(raw), b=strings(b"\xff")),
    )
    schema = {
        "m": Feature("uint8", (2, 2)),
        "s": "string",
        "r": Feature("float64", encoding="raw"),
        "absent": Feature("int64", default=7),
    }
    assert plain(tfrio.read(path, schema=schema)[0]) == {
        "m": [[1, 2], [3, 4]],
        "s": "é",
        "r": [0, 1, 2, 3],
        "absent": 7,
        "b": b"\xff",
    }
    for schema, message in [
        ({"b": "string"}, "UTF-8"),
        ({"s": "int64"}, "expected int64, got bytes"),
        ({"m": Feature(shape=(3,))}, "got 4 values"),
        ({"r": "raw"}, "do not say their type"),
        ({"s": Feature("int32", encoding="raw")}, "whole number"),
        ({"r": "tensor"}, "not a TensorProto"),
        ({"m": Feature(sequence=True)}, "feature list"),
    ]:
        with pytest.raises(SchemaError, match=message):
            tfrio.read(path, schema=schema).to_numpy()


@pytest.mark.parametrize("manifest", [True, False])
def test_columns(path, manifest):
    tfrio.write({"a": [1], "b": [2], "c": [3]}, path)
    ds = tfrio.read(path, columns=["c", "a"], manifest=manifest)
    assert list(ds[0].items()) == list(ds.to_arrow().to_pylist()[0].items()) == [("c", 3), ("a", 1)]
    with pytest.raises(SchemaError, match="columns names 'd'.*'a', 'b', 'c'"):
        tfrio.read(path, columns=["d"], manifest=manifest).batches(1)


def test_tables(path):
    table = pa.table(
        {
            "i": [1, None],
            "f": pa.array([np.nan, None], "f4"),
            "s": ["a", None],
            "l": [[1], None],
            "b": [True, None],
        }
    )
    tfrio.write(table, path)
    ds = tfrio.read(path)
    assert pa.table(ds).schema == ds.to_arrow().schema == table.schema
    assert (
        str(pl.DataFrame(ds).rows())
        == str(ds.to_polars().rows())
        == str(pl.from_arrow(table).rows())
    )
    data = ds.to_pandas()
    assert [str(dtype) for dtype in data.dtypes[["i", "f", "b"]]] == ["Int64", "Float32", "boolean"]
    assert data.isna().to_numpy().tolist() == [[False] * 5, [True] * 5]


@pytest.mark.parametrize("payload", [b"plain text", field(7, b"x"), field(1, b"\xff\xff")])
def test_other_messages_come_through_serialized(path, payload):
    ds = tfrio.read(foreign(path, payload, b""))
    assert (list(ds.serialized()), len(ds)) == ([payload, b""], 2)
    with pytest.raises(SchemaError, match=r"not a tf.train.Example.*serialized\(\)"):
        ds.to_numpy()


def test_compression_is_detected_from_content(tmp_path):
    data = frame(*TEN)
    members = gzipped(b"") + gzipped(data[:40]) + gzipped(data[40:])
    forms = {
        "0.gz": data,
        "1.tfrecord": gzipped(data),
        "2.tfrecord": zlib.compress(data),
        "3": members,
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    assert [tfrio.read(tmp_path / name).compression for name in forms] == [
        "",
        "GZIP",
        "ZLIB",
        "GZIP",
    ]
    assert column(tmp_path) == list(range(10)) * 4
    with pytest.raises(tfrio.TfrioError, match="not all compressed alike"):
        tfrio.read(tmp_path).compression  # noqa: B018


@pytest.mark.parametrize("size", [559_903, 40_056])
def test_a_length_that_looks_like_a_magic_number(path, size):
    tfrio.write([bytes(size)], path, manifest=False)
    assert path.read_bytes()[:2] in (b"\x1f\x8b", b"\x78\x9c")
    assert list(tfrio.read(path).serialized()) == [bytes(size)]


@pytest.mark.parametrize("compress", [bytes, gzipped])
@pytest.mark.parametrize("cut", [1, 5, SIZE - 5])
def test_a_cut_file_gives_its_good_records_and_then_an_error(path, cut, compress):
    path.write_bytes(compress(frame(*TEN)[:-cut]))
    good = []
    with pytest.raises(CorruptRecordError, match=f"byte {9 * SIZE}, after 9 good") as caught:
        for record in tfrio.read(path):
            good.append(record["id"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.record, error.offset, good) == (
        str(path),
        9,
        9 * SIZE,
        list(range(9)),
    )


@pytest.mark.parametrize("compress", [gzipped, zlib.compress])
def test_no_cut_of_a_compressed_file_goes_unnoticed(path, compress):
    whole = compress(frame(*TEN))
    for content in [
        *(whole[:size] for size in range(1, len(whole))),
        whole + b"\0",
        whole[:-1] + b"?",
    ]:
        path.write_bytes(content)
        with pytest.raises(CorruptRecordError):
            column(path)


def test_our_own_file_cut_between_records(path):
    tfrio.write({"id": range(10)}, path)
    os.truncate(path, 9 * SIZE)
    with pytest.raises(CorruptRecordError, match="9 good records") as caught:
        len(tfrio.read(path))
    assert (caught.value.record, caught.value.offset) == (9, 9 * SIZE)


@pytest.mark.parametrize("byte", [0, 3, 7, 9, 20, SIZE - 1])
def test_a_flipped_bit(path, byte):
    tfrio.write({"id": range(100)}, path)
    content = bytearray(path.read_bytes())
    content[40 * SIZE + byte] ^= 4
    path.write_bytes(content)
    with pytest.raises(CorruptRecordError) as caught:
        column(path)
    assert (caught.value.record, caught.value.offset) == (40, 40 * SIZE)
    ds = tfrio.read(path, on_corrupt="skip")
    with pytest.warns(UserWarning, match=f"skipped bytes {40 * SIZE} to {41 * SIZE}"):
        assert [record["id"] for record in ds] == [i for i in range(100) if i != 40]
    assert (len(ds), ds[40]["id"], len(ds.batches(1))) == (99, 41, 99)


@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
@pytest.mark.parametrize(
    "content",
    [
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        b"id,name\n1,a\n2,b\n3,c\n",
        b"x,y\n1,2\n",
        b"PAR1\x15\x04\x15\x20\x15\x20" + bytes(100),
        gzipped(b"id,name\n1,a\n2,b\n3,c\n"),
    ],
)
def test_impostors(path, content, on_corrupt):
    path.write_bytes(content)
    with pytest.raises(CorruptRecordError, match="Not a TFRecord file"):
        len(tfrio.read(path, on_corrupt=on_corrupt))


@pytest.mark.parametrize(
    ("length", "message"), [(2**31 - 1, "ends inside"), (2**62, "limit of 2 GiB")]
)
def test_a_length_that_the_file_cannot_hold(path, length, message):
    header = length.to_bytes(8, "little")
    path.write_bytes(header + masked_crc(header) + bytes(100))
    with pytest.raises(CorruptRecordError, match=message):
        len(tfrio.read(path))
