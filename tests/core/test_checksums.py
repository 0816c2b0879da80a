"""CRC32C, in hardware and in the portable code."""

import random

import pytest
from core import native, plain

from tfrio._core.framing import crc32c

both = pytest.mark.parametrize("portable", [False, True])


@both
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", 0),
        (b"123456789", 0xE3069283),
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
        (bytes(range(32)), 0x46DD794E),
    ],
)
def test_known_values(data, expected, portable):
    assert crc32c(data, portable=portable) == plain.crc32c(data) == expected


@both
@pytest.mark.parametrize("alignment", range(8))
def test_every_length(alignment, portable):
    # The hardware path takes 1,536 bytes at a time.
    data = random.Random(alignment).randbytes(3200)
    expected = 0
    for end in range(alignment, len(data)):
        assert crc32c(native.exact(data[:end])[alignment:], portable=portable) == expected
        expected = plain.crc32c(data[end : end + 1], expected)


@both
def test_a_checksum_can_be_continued(portable):
    data = random.Random(0).randbytes(20_000)
    expected = plain.crc32c(data)
    for cut in range(0, len(data), 997):
        assert crc32c(data[cut:], crc32c(data[:cut]), portable=portable) == expected
