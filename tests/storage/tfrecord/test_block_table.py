"""The block table of a gzip shard: it reads what gzip reads, and its loss costs only time."""

import gzip
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest

import tfrio
from tfrio._core import framing
from tfrio.storage.sets import manifest
from tfrio.storage.stores.paths import Locator
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.deflate import BLOCK_BYTES
from tfrio.storage.tfrecord.scan import RecordFile

ROWS = 2600
DATA = {
    "id": np.arange(ROWS),
    "x": np.random.default_rng(0).integers(0, 4, (ROWS, 300)).astype("float32"),
}


def table_of(shard):
    location = Locator()(shard)
    meta = location.parent / "_tfrio"
    ((name, stat),) = [item for item in meta.list().items() if item[0].endswith(".json")]
    shards = manifest.read_manifest(meta / name, stat).shards
    expected = next(entry for entry in shards if entry.name == location.name)
    return block_table.load(RecordFile(location, location.stat(), expected))


def tables(folder):
    return sorted(Path(folder).glob("_tfrio/*.blocks"))


@pytest.fixture
def shard(tmp_path):
    return Path(tfrio.write(DATA, tmp_path / "data.tfrecord.gz").files[0])


def test_any_range_is_what_gzip_gives(shard):
    table, whole = table_of(shard), gzip.decompress(shard.read_bytes())
    assert table.size == len(whole)
    for offset in (0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, len(whole) - 1, len(whole), len(whole) + 9):
        for size in (0, 1, 2, BLOCK_BYTES, BLOCK_BYTES + 1, 2 * len(whole)):
            assert table.read(offset, size).tobytes() == whole[offset : offset + size]


@pytest.mark.parametrize("level", [0, 1, 9])
@pytest.mark.parametrize("sizes", [[], [0], [BLOCK_BYTES - 16], [2 * BLOCK_BYTES - 16, 5]])
def test_streams_that_end_at_the_edge_of_a_block(tmp_path, sizes, level):
    path = tmp_path / "a.tfrecord.gz"
    tfrio.write([bytes(size) for size in sizes], path, compression_level=level)
    assert table_of(path).read(0, 1 << 30).tobytes() == gzip.decompress(path.read_bytes())


def test_a_change_to_any_part_of_the_shard_is_noticed(shard):
    good = shard.read_bytes()
    for place in (4, 10, len(good) // 2, len(good) - 6):
        shard.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        with pytest.raises(block_table.TableMismatch):
            table_of(shard).read(0, 1 << 30)


def test_a_bad_table_costs_only_time(shard, tmp_path):
    (table,) = tables(tmp_path)
    good = table.read_bytes()
    tfrio.write({**DATA, "id": DATA["id"][::-1]}, tmp_path / "other" / shard.name)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for content in [
        b"",
        good[:-8],
        good * 999,
        tables(tmp_path / "other")[0].read_bytes(),
        *flipped,
    ]:
        table.write_bytes(content)
        assert table_of(shard) is None

    body = good[16:60] + good[68:76] + good[60:68] + good[76:]  # two blocks change places
    forged = good[:12] + struct.pack("<I", framing.crc32c(body)) + body
    for content in (b"", forged):
        table.write_bytes(content)
        ds = tfrio.read(shard)
        assert ds[[2599, 0, 1000]]["id"].tolist() == [2599, 0, 1000]
        assert ds.to_numpy()["id"].tolist() == list(range(ROWS))


def test_a_record_is_found_without_inflating_those_before_it(shard, monkeypatch):
    tfrio.read(shard)[0]  # builds the index
    offsets, read = [], block_table.BlockTable.read
    monkeypatch.setattr(
        block_table.BlockTable, "read", lambda *args: offsets.append(args[1]) or read(*args)
    )
    assert tfrio.read(shard)[-1]["id"] == ROWS - 1
    assert offsets[-1] >= 3 * BLOCK_BYTES


@pytest.mark.parametrize("is_remote", [False, True])
def test_tables_come_and_go_with_their_shards(tmp_path, is_remote):
    folder = f"memory://{tmp_path.name}" if is_remote else str(tmp_path)
    store, inside = fsspec.url_to_fs(folder)

    def write(**options):
        files = tfrio.write({"id": range(9)}, f"{folder}/a", mode="overwrite", **options).files
        return files, len([name for name in store.find(inside) if name.endswith(".blocks")])

    for shards in (3, 2):
        files, count = write(shards=shards, compression="gzip")
        assert count == shards
        assert all(table_of(file) for file in files)
    assert write(shards=2)[1] == 0
    assert write(compression="gzip")[1] == 1
    assert write(compression="zlib")[1] == 0
    assert write(compression="gzip")[1] == 1
    assert write(compression="gzip", manifest=False)[1] == 0


def test_a_resumed_write_keeps_the_tables_of_its_finished_shards(tmp_path):
    def rows(fail):
        for number in range(5000):
            if fail and number == 4999:
                raise RuntimeError("stop")
            yield {"id": number}

    options = {"max_shard_records": 1000, "mode": "resume"}
    with pytest.raises(RuntimeError):
        tfrio.write(rows(True), tmp_path / "a.gz", **options)
    assert list(tmp_path.glob("_tfrio/*/*.receipt"))
    files = tfrio.write(rows(False), tmp_path / "a.gz", **options).files
    assert [table_of(file) is not None for file in files] == [True] * 5
