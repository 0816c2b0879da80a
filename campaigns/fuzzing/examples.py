"""Batches of payloads through the decoder, against the protobuf runtime."""

from core import native, plain, runtime
from core.plain import BYTES, FLOATS, INTS, NO_KIND, delimited, entry

from tfrio._core.decode import Status

SEPARATOR = b"\xfe\xfe"
OPEN, CLOSE = 0xFD, 0xFC

CELLS = [(BYTES, [b"x", b""]), (FLOATS, [1 << 30]), (INTS, [1, -1, 300]), (INTS, []), (NO_KIND, [])]


def seeds():
    payloads = [plain.example({b"a": cell, b"b": CELLS[1]}) for cell in CELLS]
    payloads += [plain.example({b"a": cell}, {b"s": [cell, cell]}) for cell in CELLS]
    payloads += [
        plain.example({b"a_long_key_" * 2: (FLOATS, [0] * 40), b"\xc3\xa9": (INTS, [200] * 70)}),
        plain.example({b"%d" % i: (NO_KIND, []) for i in range(70)}),
        delimited(1, entry(b"a", delimited(3, b"\x08\x01") + delimited(2, b"\x0d1234"))),
        payloads[0] + b"\x1b\x08\x01\x1c\x25abcd\x29abcdefgh",
    ]
    for first in payloads:
        for second in payloads[:10]:
            yield b"\0" + first + SEPARATOR + second
    for kind in b"\x0a\x12\x1a":
        feature = bytes([kind]) + b"(\x0a(abcd))"
        for text in b"\x0a(\x0a(\x0a(a)\x12(%s)))", b"\x12(\x0a(\x0a(s)\x12(\x0a(%s))))":
            text = (text % feature).translate(bytes.maketrans(b"()", bytes([OPEN, CLOSE])))
            yield b"\1" + text + SEPARATOR + text + text


def with_lengths(text):
    """Make each bracketed part length-prefixed, so that edits deep inside keep it well formed."""
    stack = [bytearray()]
    for byte in text + bytes([CLOSE]) * text.count(OPEN):
        if byte == OPEN:
            stack.append(bytearray())
        elif byte != CLOSE:
            stack[-1].append(byte)
        elif len(stack) > 1:
            body = stack.pop()
            stack[-1] += plain.varint(len(body)) + body
    return bytes(stack[0])


def payloads_in(data):
    pieces = data[1:].split(SEPARATOR)[:6]
    return list(map(with_lengths, pieces)) if data[:1] and data[0] & 1 else pieces


def _quieted(cell):
    kind, values = cell
    return (kind, list(map(plain.quieted, values))) if kind == FLOATS else cell


def check(data):
    payloads = payloads_in(data)
    good, records = [], []
    for payload in payloads:
        context, lists = runtime.record(payload)
        ours = native.decoded([payload])
        if ours == (Status.MALFORMED, 0):
            assert context is None, "protobuf accepts it"
            continue
        good.append(payload)
        records += ours
        if context is not None:
            assert {key: _quieted(cell) for key, cell in ours[0][0].items()} == context
        if lists is not None:
            assert {key: list(map(_quieted, cells)) for key, cells in ours[0][1].items()} == lists

    # A record reads the same in company, twice over, and when only some keys are wanted.
    assert native.decoded(good * 2) == records * 2
    if good != payloads:
        row = next(row for row, payload in enumerate(payloads) if payload not in good)
        assert native.decoded(payloads) == (Status.MALFORMED, row)
    wanted = [b"a", b"s", b""]
    for ours, whole, payload in zip(native.decoded(good, wanted), records, good, strict=True):
        chosen = [{key: part[key] for key in wanted if key in part} for part in whole]
        assert ours[0] == chosen[0]
        assert ours[1] == chosen[1] or runtime.record(payload)[1] is None
