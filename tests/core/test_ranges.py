"""Ranges of a file give the records that start in them, read natively or through Python."""

import itertools
import os
import random

import numpy as np
import pytest
from core import native, plain
from core.plain import BYTES, INTS

from tfrio._core import spans
from tfrio._core.ranges import LARGE_VALUE_BYTES, read_ranges

SEARCH = -1


@pytest.fixture(params=["path", "function"])
def source_of(request, tmp_path):
    def source(data):
        if request.param == "function":
            return lambda at, size: [native.exact(data[at : at + size])], len(data), 0
        (tmp_path / "file").write_bytes(data)
        return bytes(tmp_path / "file"), len(data), (tmp_path / "file").stat().st_mtime_ns

    return source


def read(source, ranges, exact=False, large_keys=(), margin=0):
    """For each range None, or its records' offsets and payloads. Then the large values."""
    wanted = np.array([(0, *each) for each in ranges], np.int64).reshape(-1, 4)
    data, starts, ends, payloads, found, large = read_ranges(
        [source], wanted, exact, large_keys, margin
    )
    for address, value in large.items():
        data[address - data.ctypes.data :][: len(value)] = np.frombuffer(value, np.uint8)
    results = []
    for first, count, shift, digest in found.tolist():
        rows = slice(first, first + count)
        records = list(
            zip((starts[rows] + shift).tolist(), spans.to_objects(payloads[rows], False))
        )
        if count >= 0:
            assert digest == plain.crc32c(b"".join(data[e - 4 : e].tobytes() for e in ends[rows]))
        results.append(records if count >= 0 else None)
    return results, list(large.values())


def framed(payloads):
    records = list(map(plain.frame, payloads))
    return b"".join(records), list(zip(itertools.accumulate([0, *map(len, records)]), payloads))


def test_ranges_hold_the_records_that_start_in_them(source_of):
    rng = random.Random(0)
    data, records = framed([rng.randbytes(rng.choice([0, 0, 5, 90, 5000])) for _ in range(120)])
    edges = [0, *sorted(rng.sample(range(len(data)), 60)), len(data)]
    found, _ = read(source_of(data), [(*pair, SEARCH) for pair in itertools.pairwise(edges)])
    for (low, high), ours in zip(itertools.pairwise(edges), found, strict=True):
        rows = [row for row, (start, _) in enumerate(records) if low <= start < high]
        assert ours == (records[rows[0] : rows[-1] + 1] if rows else [])


def test_an_exact_range_ends_where_a_record_does(source_of):
    data, records = framed([b"a", b"bb", b"ccc"])
    found, _ = read(source_of(data), [(17, 35, 17), (0, 17, 0), (0, 20, 0), (1, 17, 1)], exact=True)
    assert found == [records[1:2], records[:1], None, None]


def test_damage_spoils_only_its_own_range(source_of):
    data, records = framed([bytes([number]) * 20 for number in range(60)])
    for at in range(36 * 29, 36 * 30):
        damaged = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        ranges = [(0, 360, 0), (360, 1800, SEARCH), (1800, len(data), SEARCH)]
        assert read(source_of(damaged), ranges)[0] == [records[:10], None, records[50:]]
    for size in range(len(data) - 35, len(data)):
        assert read(source_of(data[:size]), [(0, size, 0)])[0] == [None]


def test_a_file_that_has_changed_gives_nothing(tmp_path):
    data, records = framed([b"a", b"b"])
    (tmp_path / "file").write_bytes(data)
    os.utime(tmp_path / "file", ns=(0, 7))
    ranges = [(0, 17, 0), (17, 34, 17)]
    assert read((bytes(tmp_path / "file"), 34, 7), ranges)[0] == [records[:1], records[1:]]
    assert read((bytes(tmp_path / "file"), 34, 8), ranges)[0] == [None, None]
    assert read((bytes(tmp_path / "gone"), 34, 7), ranges)[0] == [None, None]


def test_a_functions_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        read((lambda at, size: 1 / 0, 100, 0), [(0, 50, 0)])
    with pytest.raises(ValueError, match="outside its file"):
        read((lambda at, size: [], 100, 0), [(0, 101, 0)])


def test_large_values_are_read_into_objects_of_their_own(tmp_path):
    rng = random.Random(0)
    values = [rng.randbytes(2 * LARGE_VALUE_BYTES + number) for number in range(4)]
    data, records = framed(
        [
            plain.example({b"id": (INTS, [1]), b"image": (BYTES, values[:1])}),
            plain.example({b"image": (BYTES, [values[1], b"small", values[2]]), b"z": (INTS, [])}),
            b"not an Example",
            plain.example({b"other": (BYTES, values[3:])}),
        ]
    )

    def source(content):
        (tmp_path / "file").write_bytes(content)
        return bytes(tmp_path / "file"), len(data), (tmp_path / "file").stat().st_mtime_ns

    whole = [(0, len(data), 0)]
    assert read(source(data), whole, large_keys=(b"image",)) == ([records], values[:3])
    for at in [*range(60), *range(60, len(data), 9001), records[1][0] - 1, records[2][0] - 6]:
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert read(source(damaged), whole, large_keys=(b"image",))[0] == [None]


def test_a_buffer_that_is_mostly_holes_keeps_all_else_and_leaves_them_untouched(tmp_path):
    rng = random.Random(0)
    values = [rng.randbytes(200_000 + number) for number in range(6)]
    data, records = framed(
        [plain.example({b"image": (BYTES, [v]), b"z": (INTS, [len(v)])}) for v in values]
    )
    (tmp_path / "file").write_bytes(data)
    source = bytes(tmp_path / "file"), len(data), (tmp_path / "file").stat().st_mtime_ns
    cut = records[2][0]
    ranges = [(cut, len(data), cut), (0, cut, 0)]
    found = read(source, ranges, large_keys=(b"image",))
    assert found == ([records[2:], records[:2]], values[2:] + values[:2])
    buffer = read_ranges([source], np.array([[0, 0, len(data), 0]]), False, (b"image",))[0]
    assert np.count_nonzero(buffer) < 1000


def test_a_tiny_record_within_the_margin_makes_a_range_bad(source_of):
    data, records = framed([bytes(30), bytes(30), b"", bytes(30)])
    first = [(0, 10, 0)]
    assert read(source_of(data), first, margin=50)[0] == [records[:1]]
    assert read(source_of(data), first, margin=100)[0] == [None]
