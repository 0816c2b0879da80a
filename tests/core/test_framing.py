"""Framing records, checking them, and finding them again after damage."""

import itertools

import numpy as np
import pytest
from core import native, plain

from tfrio._core import framing
from tfrio._core.framing import Stop

PAYLOADS = [b"abc", b"", b"", bytes(40), b"x" * 130]
FILE = b"".join(map(plain.frame, PAYLOADS))
OFFSETS = native.offsets_of(len(payload) + 16 for payload in PAYLOADS).tolist()
RECORDS = list(map(list, itertools.pairwise(OFFSETS)))


def flipped(data, bit):
    return (int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little")


def salvaged(data):
    return framing.salvage(native.exact(data), 0, True)[0].tolist()


def test_frame():
    held = native.Strings(PAYLOADS)
    data, offsets, crcs = framing.frame(held.spans)
    assert data[:19].tobytes() == bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")
    assert (data.tobytes(), offsets.tolist()) == (FILE, OFFSETS)
    assert framing.scan(data, 0)[1] == plain.crc32c(crcs.tobytes())


def test_scan_of_every_prefix():
    for size in range(len(FILE) + 1):
        offsets, _, stop, needed = framing.scan(native.exact(FILE[:size]), 0)
        whole = [offset for offset in OFFSETS if offset <= size]
        assert (offsets.tolist(), stop) == (whole, Stop.NEEDS_MORE)
        assert needed == (16 if size - whole[-1] < 12 else OFFSETS[len(whole)] - whole[-1])


def test_every_flipped_bit_is_found_and_costs_one_record():
    starts, ends = np.array(RECORDS).T
    for bit in range(8 * len(FILE)):
        data = flipped(FILE, bit)
        record = int(np.searchsorted(ends, bit // 8, "right"))
        offsets, _, stop, _ = framing.scan(native.exact(data), 0)
        assert offsets.tolist() == OFFSETS[: record + 1]
        assert stop == (Stop.BAD_LENGTH if bit // 8 - OFFSETS[record] < 12 else Stop.BAD_PAYLOAD)
        assert framing.first_damaged(native.exact(data), starts, ends) == record
        assert salvaged(data) == RECORDS[:record] + RECORDS[record + 1 :]


def test_neighbours_of_any_sizes():
    # Payloads are checked three at a time, by code that depends on the shortest and on size % 8.
    rng = np.random.default_rng(0)
    sizes = [*itertools.product([0, 7, 8, 9, 23], repeat=3), *rng.integers(8, 40, (200, 3))]
    sizes += itertools.product([15, 1535, 1536, 3100], repeat=3)
    payloads = [rng.bytes(size) for three in sizes for size in three]
    expected = b"".join(map(plain.frame, payloads))
    held = native.Strings(payloads)
    data, offsets, crcs = framing.frame(held.spans)
    assert data.tobytes() == expected
    found, digest, stop, _ = framing.scan(native.exact(expected), 0)
    assert (found.tolist(), stop) == (offsets.tolist(), Stop.NEEDS_MORE)
    assert digest == plain.crc32c(crcs.tobytes())


@pytest.mark.parametrize("later", [None, 0, 12])
def test_a_long_scan_stops_at_the_first_damage(later):
    # Headers are walked ahead of the payloads, so later damage may be seen first.
    records = [plain.frame(bytes([size]) * size) for size in range(8, 60)]
    offsets = native.offsets_of(map(len, records)).tolist()
    for bad in range(len(records) - 1):
        data = flipped(b"".join(records), 8 * (offsets[bad] + 12))
        if later is not None:
            data = flipped(data, 8 * (offsets[bad + 1] + later))
        found, digest, stop, size = framing.scan(native.exact(data), 0)
        assert found.tolist() == offsets[: bad + 1]
        assert (stop, size) == (Stop.BAD_PAYLOAD, len(records[bad]))
        assert digest == plain.crc32c(b"".join(record[-4:] for record in records[:bad]))


@pytest.mark.parametrize("size", [2**31, 2**32, 2**63, 2**64 - 16, 2**64 - 1])
def test_lengths_past_the_limit(size):
    data = native.exact(plain.header(size) + FILE)
    assert framing.scan(data, 0)[2:] == (Stop.TOO_LONG, size + 16)
    assert framing.find_header(data) == 12
    assert len(framing.salvage(data, 2**62, True)[0]) == len(RECORDS)


@pytest.mark.parametrize(
    "bounds", [(-1, 18), (0, 18), (0, 35), (1, 20), (19, 0), (0, 2**63 - 1), (0, -(2**63))]
)
def test_bounds_that_are_not_a_record(bounds):
    starts, ends = np.array([(0, 19), bounds]).T
    assert framing.first_damaged(native.exact(FILE), starts, ends) == 1


@pytest.mark.parametrize("junk", [b"\0", b"\xff", b"\0\0\0\1\0"])
@pytest.mark.parametrize("size", [0, 3, 300, 0x01010101])
def test_find_header_at_every_offset(junk, size):
    for offset in range(24):
        data = (junk * 24)[:offset] + plain.header(size)
        assert framing.find_header(native.exact(data)) == offset
        assert framing.find_header(native.exact(data[:-1])) == -1


@pytest.mark.parametrize("size", [4095, 4096, 4097, 4608, 70_000])
def test_salvage_of_long_records_at_any_offset(size):
    record = plain.frame((bytes(range(251)) * 300)[:size])
    for offset in 0, 1, 499, 500, 501, 512:
        assert salvaged(b"\xff" * offset + record) == [[offset, offset + size + 16]]
        assert salvaged(b"\xff" * offset + flipped(record, 999)) == []


@pytest.mark.parametrize("byte", [0, 9, 12])
def test_records_within_a_damaged_record_are_not_taken(byte):
    outer = plain.frame(b"prefix" + FILE)
    assert salvaged(flipped(outer, 8 * byte) + FILE[:19]) == [[len(outer), len(outer) + 19]]


def test_a_header_after_junk_is_not_taken_for_a_payload():
    assert salvaged(bytes(12) + FILE) == [[start + 12, end + 12] for start, end in RECORDS]


def test_a_record_cut_short_does_not_hide_those_after_it():
    # By chance, one changed byte would explain the mismatch of what it claims.
    torn = flipped(plain.frame(b"prefix" + FILE), 8 * 12) + b"\xff" * 12
    assert salvaged(torn) == [[start + 18, end + 18] for start, end in RECORDS]


def test_salvage_waits_for_a_record_only_if_the_file_can_hold_it():
    data = native.exact(FILE[:19] + plain.header(1000) + FILE[:19])
    found, done, needed = framing.salvage(data, 985, True)
    assert (found.tolist(), done, needed) == ([[0, 19]], 19, 1016)
    assert framing.salvage(data, 984, True)[0].tolist() == [[0, 19], [31, 50]]


@pytest.mark.parametrize("claim", [2**20 - 1, 2**22])
def test_salvage_is_linear_in_forged_lengths(claim):
    # Checking each claim for itself would go over 0.7 or 1.7 TB, and so in effect never end.
    forged = plain.header(claim) * 750_000
    assert salvaged(forged + FILE[:19]) == [[len(forged), len(forged) + 19]]
