"""Ranges and numbered extents of a file give their records, read natively or through Python."""

import itertools
import os
import random

import numpy as np
import pytest
from core import disk, native, plain
from core.plain import BYTES, INTS
from core.typed import spec

from tfrio._core import framing, results, spans
from tfrio._core.files import read_range, read_records
from tfrio._core.typed import TypedDecoder


@pytest.fixture(params=["path", "function"])
def source_of(request, tmp_path):
    def source(data):
        if request.param == "function":
            return lambda at, size: [native.exact(data[at : at + size])], len(data), 0
        (tmp_path / "file").write_bytes(data)
        return bytes(tmp_path / "file"), len(data), (tmp_path / "file").stat().st_mtime_ns

    return source


def read(source, low, high, searches=False):
    """Return None, or the range's records as (offset, payload)."""
    if (found := read_range(source, low, high, searches)) is None:
        return None
    data, payloads, edges, offset, digest = found
    assert digest == plain.crc32c(b"".join(data[end - 4 : end].tobytes() for end in edges[1:]))
    return list(zip((edges + offset).tolist(), spans.to_objects(payloads, False)))


def by_number(source, table, is_index, *extents):
    rows = np.array([(0, *extent) for extent in extents])
    found = read_records([(source, np.array(table), is_index)], rows)
    return found and spans.to_objects(found[1], False)


def framed(payloads):
    records = list(map(plain.frame, payloads))
    return b"".join(records), list(zip(itertools.accumulate([0, *map(len, records)]), payloads))


def test_ranges_hold_the_records_that_start_in_them(source_of):
    rng = random.Random(0)
    data, records = framed([rng.randbytes(rng.choice([0, 0, 5, 90, 9000])) for _ in range(120)])
    edges, source = [0, *sorted(rng.sample(range(len(data)), 60)), len(data)], source_of(data)
    for low, high in itertools.pairwise(edges):
        assert read(source, low, high, True) == [r for r in records if low <= r[0] < high]


def test_an_extent_must_be_just_what_its_table_says(source_of):
    source = source_of(framed([b"a", b"bb", b"ccc"])[0])
    index, cells = [[0, 17], [17, 35], [35, 54]], [[0, 0], [2, 35], [2, 35], [3, 54]]
    for table in ((index, True), (cells, False)):
        assert by_number(source, *table, (1, 2), (0, 1), (1, 3)) == [b"bb", b"a", b"bb", b"ccc"]
        for outside in [(2, 4), (-1, 1), (1, 1), (3, 4)]:
            assert by_number(source, *table, outside) is None
    for wrong in ([[0, 20]], [[1, 17]], [[0, 35]], [[0, 55]], [[17, 0]]):
        assert by_number(source, wrong, True, (0, 1)) is None
    for wrong in ([[0, 0], [1, 35]], [[0, 0], [3, 35]], [[0, 0]], [[1, 17], [3, 54]]):
        assert by_number(source, wrong, False, (0, 1)) is None


def test_damage_spoils_only_its_own_range(source_of):
    data, records = framed([bytes([number]) * 20 for number in range(60)])
    for at in range(36 * 29, 36 * 30):
        source = source_of(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        found = [read(source, *ends, True) for ends in [(0, 360), (360, 1800), (1800, len(data))]]
        assert found == [records[:10], None, records[50:]]
        assert by_number(source, [[0, 0], [60, len(data)]], False, (20, 40)) is None
    for size in range(len(data) - 35, len(data)):
        assert read(source_of(data[:size]), 0, size) is None


def test_a_file_that_has_changed_gives_nothing(tmp_path):
    data, records = framed([b"a", b"b"])
    (tmp_path / "file").write_bytes(data)
    os.utime(tmp_path / "file", ns=(0, 7))
    assert read((bytes(tmp_path / "file"), 34, 7), 0, 34) == records
    for source in [(bytes(tmp_path / "file"), 34, 8), (bytes(tmp_path / "gone"), 34, 7)]:
        assert read(source, 0, 34) is by_number(source, [[0, 17]], True, (0, 1)) is None


def test_a_functions_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        read((lambda at, size: 1 / 0, 100, 0), 0, 50)
    with pytest.raises(ValueError, match="outside its file"):
        read((lambda at, size: [], 100, 0), 0, 101)


@pytest.mark.parametrize("dtype", ["string", "bytes"])  # only text lets the buffer be reused
def test_records_that_are_decoded_as_they_are_read(source_of, dtype):
    rng = random.Random(0)
    texts = [b"%d" % row * rng.choice([0, 2, 40, 3000]) for row in range(500)]
    cells = [{b"id": (INTS, [row]), b"text": (BYTES, [text])} for row, text in enumerate(texts)]
    held = native.Strings(list(map(plain.example, cells)))
    data, offsets, _ = framing.frame(held.spans)
    assert len(data) > 1 << 19
    table = np.array([[row, offsets[row]] for row in (0, 300, 500)])
    files = [(source_of(data.tobytes()), table, False)]
    batch = TypedDecoder([spec("id", "int16"), spec("text", dtype)], False).start()
    buffer = read_records(files, np.array([[0, 7, 450], [0, 1, 3]]), batch)
    found = [(r["id"], r["text"]) for r in results.records(batch)]
    expected = texts if dtype == "bytes" else [text.decode() for text in texts]
    assert buffer and found == [(row, expected[row]) for row in [*range(7, 450), 1, 2]]


@pytest.mark.parametrize("seed", range(20))
def test_numbers_are_sorted_into_runs_within_files(seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 2, 30]) for _ in range(rng.randrange(8))] + [3]
    disk.check_extents([rng.randrange(sum(counts)) for _ in range(rng.randrange(60))], counts)


@pytest.mark.parametrize("number", [-1, 5])
def test_a_number_outside_the_files_is_refused(number):
    with pytest.raises(IndexError):
        disk.check_extents([0, number], [2, 3])
