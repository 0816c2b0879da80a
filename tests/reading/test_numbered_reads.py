"""Each way of reading a part of a file gives the records that reading all of it does."""

import itertools
import random
import zlib

import numpy as np
import pytest
from support import frame, gzipped

import tfrio
from tfrio._core import spans
from tfrio.parallel import Workers
from tfrio.reading import extents
from tfrio.reading.extents import Extent, Unread, file_parts, loaded, read_extents, records_of
from tfrio.reading.payloads import Payloads

KINDS = ["ours", "ours.gz", "foreign", "foreign.gz", "foreign.zz", "damaged", "remote"]


def contents(payloads):
    return spans.to_objects(payloads.spans, False)


@pytest.fixture(scope="module")
def records():
    rng = random.Random(0)
    values = [rng.randbytes(rng.choice([0, 30, 900, 5000, 5000])) for _ in range(1500)]
    values[700] = frame(*[b"inner"] * 30_000)
    return tfrio.encode({"x": values}).to_pylist()


@pytest.fixture(scope="module", params=KINDS)
def opened(request, records, tmp_path_factory):
    """Return a function that opens the file anew, and its records."""
    kind, folder = request.param, tmp_path_factory.mktemp("numbered")
    path, content = folder / f"a.{kind}", frame(*records)
    if kind == "remote":
        path = f"memory://{folder.name}/a"
    if kind in ("ours", "ours.gz", "remote"):
        tfrio.write(records, path)
    elif kind == "damaged":
        path.write_bytes(content[:12] + b"?" + content[13:])
        records = records[1:]
    else:
        compress = {"gz": gzipped, "zz": zlib.compress}.get(kind[-2:])
        path.write_bytes(compress(content) if compress else content)
    options = {"on_corrupt": "skip" if kind == "damaged" else "raise", "index_dir": folder / "i"}
    return lambda: tfrio.read(path, **options)._reader.files[0], records


@pytest.mark.filterwarnings("ignore:.*skipped bytes")
def test_parts_of_a_file(opened):
    open_file, records = opened
    file = open_file()
    for first, stop in [(0, 1), (3, 699), (699, 702), (1400, len(records)), (5, 5)]:
        part = records_of(file, first, stop)
        assert contents(part) == records[first:stop]
        assert first == stop or f"record {stop - 1} of" in part.copied().place(len(part) - 1)
    joined = Payloads.join(
        [Unread([Extent(file, a, b)], b - a, 0) for a, b in [(9, 20), (20, 30), (0, 4)]]
    )
    assert contents(joined.slice(15, 23)) == records[24:30] + records[:2]
    scattered = np.array([[0, 800, 803], [0, 0, 2]])
    assert contents(read_extents([file], scattered)) == records[800:803] + records[:2]

    cells = file.cell_starts().tolist()
    for (number, start), (last, stop) in itertools.pairwise(cells):
        assert contents(records_of(file, number, last)) == records[number:last]
        blocks = list(file.blocks_from(number, start, stop, 100_000))
        assert contents(Payloads.of(blocks)) == records[number:last]
        assert file.record_at(start) == number
    with Workers(2) as workers:
        for first in (0, 900):
            parts = file_parts(open_file(), workers, first)
            assert [record for part in parts for record in contents(part)] == records[first:]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_shard_is_entered_by_its_table_without_an_index(records, path, tmp_path, compression):
    tfrio.write(records, path, compression=compression)
    file = tfrio.read(path, index_dir=tmp_path / "indexes")._reader.files[0]
    assert contents(records_of(file, 701, 705)) == records[701:705]
    assert not (tmp_path / "indexes").exists()


def test_parts_that_are_read_in_any_order_still_check_the_fingerprint(path):
    tfrio.write({"id": np.arange(200, 200_200) % 10_000 + 200}, path)
    content = path.read_bytes()
    path.write_bytes(content[32:64] + content[:32] + content[64:])
    first, *others = file_parts(tfrio.read(path)._reader.files[0])
    for part in others:
        part.load()
    with pytest.raises(tfrio.CorruptRecordError, match="does not match its manifest"):
        first.load()


def test_a_filter_reads_each_record_once(path, monkeypatch):
    tfrio.write({"id": np.arange(200_000)}, path)
    counts, read = [], extents.read_records

    def counted(files, table, consumer):
        counts.append((table[:, 2] - table[:, 1]).sum())
        return read(files, table, consumer)

    monkeypatch.setattr(extents, "read_records", counted)
    kept = tfrio.read(path).filter(lambda batch: batch["id"] % 1000 == 0)
    assert sum(len(batch["id"]) for batch in kept.batches(64)) == 200
    assert sum(counts) == 200_000


def test_a_derived_array_is_built_once_for_each_label(path, tmp_path):
    tfrio.write({"id": range(10)}, path)

    def derived(label, values):
        file = tfrio.read(path, index_dir=tmp_path / "indexes")._reader.files[0]
        return file.derived(label, lambda: np.array(values)).tolist()

    assert [derived("a", [3, -1, 2]), derived("a", [0]), derived("b", [0])] == [[3, -1, 2]] * 2 + [
        [0]
    ]
    tfrio.write({"id": range(11)}, path, mode="overwrite")
    assert derived("a", [7]) == [7]


@pytest.mark.parametrize("byte", [0, 20])  # in the header, and in the payload
def test_a_stream_gives_every_record_before_damage(path, byte):
    tfrio.write({"id": np.arange(200_000) % 10_000 + 200}, path)
    content = bytearray(path.read_bytes())
    content[32 * 150_001 + byte] ^= 1
    path.write_bytes(content)
    counts = []
    with Workers(2) as workers, pytest.raises(tfrio.CorruptRecordError) as caught:
        counts.extend(map(len, loaded(file_parts(tfrio.read(path)._reader.files[0]), workers)))
    assert sum(counts) == caught.value.record == 150_001
