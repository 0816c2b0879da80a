"""The formats again, in the plainest Python, to hold the native code against.

A cell is `(kind, values)`, with floats as their 32 bits. A record is `(context, lists)`: a cell
for each key, and a list of cells for each key.
"""

import re
import string
import struct

BYTES, FLOATS, INTS, NO_KIND = 1, 2, 3, 4


def _shifted(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_shifted(byte) for byte in range(256)]


def crc32c(data, start=0):
    crc = start ^ 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(size):
    length = struct.pack("<Q", size)
    return length + checksum(length)


def frame(payload):
    return header(len(payload)) + payload + checksum(payload)


def claimed_size(data, at):
    """The length in a good header at `at`, or None."""
    size = int.from_bytes(data[at : at + 8], "little")
    return size if data[at : at + 12] == header(size) else None


def record_end(data, at):
    """The end of a whole, good record at `at`, or None."""
    size = claimed_size(data, at)
    if size is None or at + size + 16 > len(data):
        return None
    end = at + size + 16
    return end if data[end - 4 : end] == checksum(data[at + 12 : end - 4]) else None


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def number(field, value):
    return varint(field << 3) + varint(value)


def delimited(field, body):
    return varint(field << 3 | 2) + varint(len(body)) + body


def feature(cell):
    kind, values = cell
    if kind == NO_KIND:
        return b""
    if kind == BYTES:
        return delimited(kind, b"".join(delimited(1, value) for value in values))
    packed = b"".join(varint(v) if kind == INTS else struct.pack("<I", v) for v in values)
    return delimited(kind, delimited(1, packed) if packed else b"")


def entry(key, value):
    return delimited(1, delimited(1, key) + delimited(2, value))


def example(context, lists=None):
    """An Example, or with `lists` a SequenceExample, with its keys in the order given."""
    result = delimited(1, b"".join(entry(key, feature(cell)) for key, cell in context.items()))
    if lists is None:
        return result
    steps = {key: [delimited(1, feature(cell)) for cell in cells] for key, cells in lists.items()}
    return result + delimited(2, b"".join(entry(key, b"".join(s)) for key, s in steps.items()))


def tensor(dtype, shape, rest=b""):
    """A TensorProto, given the fields that hold its values."""
    dims = b"".join(delimited(2, number(1, length)) for length in shape)
    return number(1, dtype) + delimited(2, dims) + rest


def quieted(bits):
    """A float32 as it is after a trip through a double."""
    return bits | 1 << 22 if bits & 0x7FFFFFFF > 0x7F800000 else bits


def grams(text, lower, strip, split, widths):
    text = text.lower() if lower else text
    text = text.translate(None, string.punctuation.encode()) if strip else text
    if split == "character":
        tokens = [character.encode() for character in text.decode(errors="replace")]
    else:
        tokens = re.findall(rb"[^ \t\n\v\f\r]+", text) if split else [text]
    return [b" ".join(tokens[i : i + n]) for n in widths for i in range(len(tokens) - n + 1)]
