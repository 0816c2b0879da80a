"""Files of good records, forged headers and junk, with some bytes flipped."""

import itertools

import numpy as np
from core import native, plain

from tfrio._core import framing
from tfrio._core.framing import MAX_RECORD_BYTES, Stop

SEPARATOR = b"\xfe\xfe"


def seeds():
    for recipe in itertools.product(range(7), repeat=3):
        yield SEPARATOR.join(bytes([step]) + b"\x15\0\0\0\0\0\0\0abc" for step in recipe)


def file_from(recipe):
    """Checksums are out of a fuzzer's reach, so its input says where to put right ones."""
    data = bytearray()
    for piece in recipe.split(SEPARATOR)[:12]:
        step, body = piece[0] % 7 if piece else 0, piece[1:]
        if step == 0:
            # Short ones come in runs, since a scan takes two dozen records at a time.
            data += plain.frame(body) * (1 + piece[0] // 7 if 0 < len(body) < 20 else 1)
        elif step == 1:
            data += body
        elif step == 2:
            data += plain.header(int.from_bytes(body[:8], "little")) + body[8:]
        elif step == 3 and data and len(body) > 2:
            data[int.from_bytes(body[:2], "little") % len(data)] ^= body[2]
        elif step == 4:
            data = bytearray(plain.frame(bytes(data)))
        elif step == 5 and len(data) < 4096:
            data += plain.frame(body.ljust(4090 + len(body), b"x"))
        elif step == 6:
            del data[max(len(data) - len(body), 0) :]
    return bytes(data)


def check(recipe):
    data = file_from(recipe)
    buffer = native.exact(data)
    # A length under 2^32 ends in four zeros.
    places = [at for at in range(len(data) - 11) if data[at + 4 : at + 8] == bytes(4)]
    sizes = {at: plain.claimed_size(data, at) for at in places}
    headers = [at for at, size in sizes.items() if size is not None and size <= MAX_RECORD_BYTES]
    ends = {at: end for at in headers if (end := plain.record_end(data, at))}
    assert framing.find_header(buffer) == min(headers, default=-1)
    assert framing.crc32c(buffer) == framing.crc32c(buffer, portable=True)
    offsets = _check_scan(data, buffer, ends)

    claims = [(at, at + sizes[at] + 16) for at in headers] + [(-1, 15), (0, len(data))]
    for start, end in claims:
        damaged = framing.first_damaged(buffer, np.array([start]), np.array([end]))
        assert damaged == (-1 if ends.get(start) == end else 0)

    for remaining, aligned in itertools.product([0, 1 << 40], [True, False]):
        found, done, needed = framing.salvage(buffer, remaining, aligned)
        found = found.tolist()
        assert all(ends.get(start) == end for start, end in found)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*found, [done]]))
        assert found[: len(offsets) - 1] == list(map(list, itertools.pairwise(offsets)))
        assert done <= len(data) < done + needed
        assert remaining or needed == 16
        # Only a record that starts within another, whole or damaged, may be passed over.
        for start in ends.keys() - {start for start, _ in found}:
            within = any(at < start < at + sizes[at] + 16 for at in headers)
            assert start >= done or within or _follows_mended_length(data, start)


def _follows_mended_length(data, start):
    """Whether `start` lies in a record whose payload is good and whose length is a bit off."""
    for at in range(start):
        for bit in range(33):
            end = at + 16 + (int.from_bytes(data[at : at + 4], "little") ^ (1 << bit) % 2**32)
            good = start < end <= len(data) and end != start + 12  # which is its own header
            if good and data[end - 4 : end] == plain.checksum(data[at + 12 : end - 4]):
                return True
    return False


def _check_scan(data, buffer, ends):
    expected = [0]
    while expected[-1] in ends:
        expected.append(ends[expected[-1]])
    offsets, digest, stop, needed = framing.scan(buffer, 7)
    assert offsets.tolist() == expected
    assert digest == plain.crc32c(b"".join(data[end - 4 : end] for end in expected[1:]), 7)
    left, size = len(data) - expected[-1], plain.claimed_size(data, expected[-1])
    if size is None:
        assert (stop, needed) == (Stop.NEEDS_MORE if left < 12 else Stop.BAD_LENGTH, 16)
    elif size > MAX_RECORD_BYTES:
        assert stop == Stop.TOO_LONG
    else:
        assert stop == (Stop.NEEDS_MORE if left < size + 16 else Stop.BAD_PAYLOAD)
        assert needed == size + 16
    return expected
