"""A small file is read in one go, with the records and the errors of a scan."""

import pytest
from support import frame, gzipped

import tfrio
from tfrio.storage.stores import local
from tfrio.storage.stores.paths import Locator
from tfrio.storage.tfrecord import scan

RECORDS = frame(b"a", b"", b"xyz" * 20)
PACKED = gzipped(RECORDS)


def outcome(file, block_bytes):
    found = []
    try:
        for block in file.blocks(block_bytes):
            records = [block.data[a:b].tobytes() for a, b in zip(block.starts, block.ends)]
            found.append((block.first, block.offset, records))
    except tfrio.CorruptRecordError as error:
        found.append(str(error))
    return found


@pytest.mark.parametrize("block_bytes", [len(RECORDS) - 1, len(RECORDS), 1 << 20])
@pytest.mark.parametrize("good", [RECORDS, PACKED], ids=["plain", "gzip"])
def test_any_cut_flip_or_addition_gives_what_a_scan_gives(path, monkeypatch, good, block_bytes):
    cut = [good[:size] for size in range(len(good) + 1)]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    longer = [good + more for more in (b"\0", bytes(8), good, gzipped(b""))]
    for content in [*cut, *flipped, *longer, gzipped(RECORDS[:-1])]:
        path.write_bytes(content)
        location = Locator()(path)
        file = scan.RecordFile(location, location.stat())
        found = outcome(file, block_bytes)
        with monkeypatch.context() as patch:
            patch.setattr(scan, "_SMALL_FILE", 0)
            assert found == outcome(file, block_bytes)


def test_a_small_gzip_shard_is_opened_once(path, monkeypatch):
    tfrio.write([b"a", b"b"], path, compression="gzip")
    dataset, reads, real = tfrio.read(path), [], local._LocalReader.read_into
    monkeypatch.setattr(local._LocalReader, "read_into", lambda *a: reads.append(1) or real(*a))
    assert (list(dataset.serialized()), len(reads)) == ([b"a", b"b"], 1)
