"""Shards, compression, modes and the commit, on the local disk."""

import gzip
import io
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import column, contents, example, frame, ints, snapshot

import tfrio
from tfrio.storage.stores import local, paths

IDS = {"id": np.arange(10)}


def names(result):
    return [Path(file).name for file in result.files]


def counts(result):
    return [len(tfrio.read(file, manifest=False)) for file in result.files]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "a.tfrecord.gz",
            {"shards": 2},
            ["a-00000-of-00002.tfrecord.gz", "a-00001-of-00002.tfrecord.gz"],
        ),
        (
            "a.v1.tfrecords",
            {"max_shard_records": 5},
            ["a.v1-00000.tfrecords", "a.v1-00001.tfrecords"],
        ),
        ("a", {"shards": 1}, ["a-00000-of-00001"]),
        ("a.tfr.gz", {"max_shard_bytes": "1GB"}, ["a-00000.tfr.gz"]),
        (
            "a.tfrecord-{shard:02d}-of-{num_shards}",
            {"max_shard_records": 6},
            ["a.tfrecord-00-of-2", "a.tfrecord-01-of-2"],
        ),
        ("{x-1}{shard}.tfrecord", {}, ["{x-1}0.tfrecord"]),
    ],
)
@pytest.mark.parametrize("manifest", [True, False])
def test_shard_names(tmp_path, name, options, expected, manifest):
    result = tfrio.write(IDS, tmp_path / name, manifest=manifest, **options)
    assert names(result) == expected
    assert sorted(os.listdir(tmp_path)) == sorted(expected + ["_tfrio"] * manifest)
    assert tfrio.read(tmp_path / name).files == tfrio.read(tmp_path).files == result.files


@pytest.mark.parametrize("data", [IDS, [{"id": i} for i in range(10)]])
@pytest.mark.parametrize(("shards", "expected"), [(3, [4, 3, 3]), (12, [1] * 10 + [0, 0])])
def test_shards_are_contiguous_ranges(path, data, shards, expected):
    assert counts(tfrio.write(data, path, shards=shards)) == expected
    assert column(path) == list(range(10))


def test_shards_need_a_length(path):
    records = iter([{"id": 1}])
    with pytest.raises(ValueError, match="known length.*max_shard_bytes"):
        tfrio.write(records, path, shards=2)
    assert list(records) == [{"id": 1}]


def test_rolling_by_bytes_counts_before_compression(tmp_path):
    sizes = [100, 100, 100, 1000, 100, 100]
    data = [bytes(size - 16) for size in sizes]
    result = tfrio.write(data, tmp_path / "a.tfrecord.gz", max_shard_bytes=200)
    assert [len(gzip.decompress(content)) for content in contents(result)] == [200, 100, 1000, 200]
    both = tfrio.write(data, tmp_path / "b.tfrecord", max_shard_bytes="0.3kB", max_shard_records=2)
    assert counts(both) == [2, 1, 1, 2]


@pytest.mark.parametrize("level", [None, 0, 1, 3, 6])
@pytest.mark.parametrize(("compression", "bits"), [("GZip", 31), ("zlib", 15)])
def test_compression_is_one_member_whatever_the_workers(tmp_path, compression, bits, level):
    data = {"x": np.random.default_rng(0).integers(0, 50, (60_000, 20))}
    options = {"compression": compression, "compression_level": level}
    (one,) = contents(tfrio.write(data, tmp_path / "1", workers=1, **options))
    batches = (tfrio.Batch({"x": rows}) for rows in np.array_split(data["x"], 7))
    assert contents(tfrio.write(batches, tmp_path / "4", workers=4, **options)) == [one]
    inflater = zlib.decompressobj(bits)
    assert [inflater.decompress(one)] == contents(tfrio.write(data, tmp_path / "plain"))
    assert (inflater.eof, inflater.unused_data) == (True, b"")


def test_the_name_chooses_the_compression_unless_told(tmp_path):
    found = [
        tfrio.read(tfrio.write(IDS, tmp_path / name, **options).files).compression
        for name, options in [
            ("a.GZ", {}),
            ("b.zz", {}),
            ("c.gz", {"compression": None}),
            ("d", {}),
        ]
    ]
    assert found == ["GZIP", "ZLIB", "", ""]
    with pytest.raises(ValueError, match="only gzip and zlib"):
        tfrio.write(IDS, tmp_path / "e.tfrecord.zst")


LAYOUTS = [{}, {"shards": 4}, {"shards": 2}, {"max_shard_records": 3}]


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("old", LAYOUTS)
@pytest.mark.parametrize("new", LAYOUTS)
def test_overwrite_replaces_the_set_and_nothing_else(tmp_path, old, new, manifest):
    for folder in (tmp_path / "used", tmp_path / "fresh"):
        tfrio.write(IDS, folder / "data-00007.tfrecord")
        tfrio.write(IDS, folder / "data.tfrecord.gz", shards=2)
        for name in ("data-20240101.tfrecord", "data2-00000-of-00001.tfrecord", "notes.txt"):
            (folder / name).write_bytes(b"theirs")
    target = tmp_path / "used" / "data.tfrecord"
    tfrio.write(
        {"id": np.arange(20), "key": np.arange(20)}, target, sidecar="key", manifest=manifest, **old
    )
    with pytest.raises(FileExistsError, match="mode='overwrite'"):
        tfrio.write(IDS, target, **new)
    tfrio.write(IDS, target, mode="overwrite", **new)
    tfrio.write(IDS, tmp_path / "fresh" / "data.tfrecord", **new)
    assert snapshot(tmp_path / "used") == snapshot(tmp_path / "fresh")


def test_overwriting_with_no_manifest_removes_the_old_one(path):
    tfrio.write({"id": ["a"]}, path)
    tfrio.write(IDS, path, mode="overwrite", manifest=False)
    assert os.listdir(path.parent) == [path.name]


def test_only_whole_data_files_ever_match_the_data_glob(tmp_path):
    def records():
        for row in range(200_000):
            if row % 50_000 == 49_999:
                assert list(tmp_path.rglob("*.tfrecord*")) == []
                seen.append(len(snapshot(tmp_path)))
            yield {"id": row}

    seen = []
    result = tfrio.write(records(), tmp_path / "a.tfrecord", max_shard_records=1000, workers=1)
    assert seen[-1] > 100
    assert sorted(map(str, tmp_path.rglob("*.tfrecord*"))) == result.files


MANIFEST_1 = {
    "format": "tfrio-manifest",
    "version": 1,
    "name": "data.tfrecord",
    "shards": [
        {
            "name": "data.tfrecord",
            "size": 31,
            "records": 1,
            "fingerprint": "crc32c:35e0ab6e",
            "tail": "030a01052ad7e337",
        }
    ],
    "compression": None,
    "schema": [{"name": "id", "dtype": "int8", "shape": []}],
    "complete": True,
    "job": {"the number of items": 1, "the schema of the input": "3ac1e5d242680576"},
}


def test_a_version_1_manifest_opens(path):
    path.write_bytes(frame(example(id=ints(5))))
    (path.parent / "_tfrio").mkdir()
    place = path.parent / "_tfrio" / "data-a2ae19a423410522.json"
    place.write_text(json.dumps(MANIFEST_1))
    assert [record["id"].dtype for record in tfrio.read(path)] == ["int8"]
    place.write_text(json.dumps({**MANIFEST_1, "version": 4}))
    with pytest.raises(tfrio.TfrioError, match="newer tfrio.*manifest=False"):
        tfrio.read(path)


@pytest.mark.parametrize("method", ["write", "close", "move"])
@pytest.mark.parametrize("options", [{}, {"shards": 2}])
def test_a_failing_disk_leaves_the_older_data(path, monkeypatch, method, options):
    tfrio.write(IDS, path, **options)
    owner = local.LocalStore if method == "move" else local._LocalUpload
    real = getattr(owner, method)

    def fail(self, *arguments):
        if method == "move" or self._path.endswith(".part"):
            if method == "write":
                real(self, arguments[0][:1024])
            raise OSError(28, "No space left on device")
        return real(self, *arguments)

    monkeypatch.setattr(owner, method, fail)
    with pytest.raises(OSError, match="No space"):
        tfrio.write({"id": np.arange(5000)}, path, mode="overwrite", **options)
    assert column(path) == list(range(10))


@pytest.mark.parametrize("wrap", [str, Path])
@pytest.mark.parametrize("options", [{}, {"shards": 2}])
def test_awkward_paths(tmp_path, wrap, options):
    folder = tmp_path / "new folder" / "données [1]"
    tfrio.write({"id": [1]}, folder / "a1.tfrecord", **options)
    target = wrap(folder / "a[1].tfrecord")
    for mode in ("error", "overwrite"):
        tfrio.write({"id": [2, 3]}, target, mode=mode, **options)
    assert column(target) == [2, 3]
    assert column(folder / "a1*.tfrecord") == [1]


def test_a_drive_letter_is_not_a_scheme():
    for text in ("C:\\data\\a.tfrecord", "c://data/a.tfrecord", "file:///data/a.tfrecord", "a::b"):
        assert not paths.Locator()(text).store.is_remote


def test_a_folder_or_a_device_is_not_overwritten(tmp_path):
    with pytest.raises(IsADirectoryError):
        tfrio.write(IDS, tmp_path, mode="overwrite")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or a device"):
        tfrio.write(IDS, tmp_path / "pipe", mode="overwrite")
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_file_like_object_gets_bytes_in_small_pieces(tmp_path):
    class Pieces(list):
        write = list.append

    data = {"x": np.arange(3 << 18, dtype=np.float32).reshape(3, -1)}
    tfrio.write(data, tmp_path / "a")
    tfrio.write(data, pieces := Pieces())
    assert b"".join(pieces) == (tmp_path / "a").read_bytes()
    assert all(type(piece) is bytes and len(piece) <= 1 << 20 for piece in pieces)


def test_open_files(tmp_path):
    buffer = io.BytesIO(b"head")
    buffer.seek(4)
    with tfrio.Writer(buffer, compression="gzip") as writer:
        writer.write_batch(IDS)
    buffer.seek(4)
    assert column(buffer) == list(range(10))
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        tfrio.write(IDS, file)
    assert column(tmp_path / "a.gz") == list(range(10))
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as file:
        tfrio.write(IDS, file)
    with open(reading, "rb") as file:
        assert tfrio.read(file)[-1] == {"id": 9}
    with pytest.raises(ValueError, match="need a path"):
        tfrio.write(IDS, buffer, shards=2)
    with pytest.raises(TypeError, match="binary"):
        tfrio.Writer(io.StringIO())
