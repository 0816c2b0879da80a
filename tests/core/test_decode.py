"""What other writers may send: every layout that protobuf allows, and some that it does not."""

import pytest
from core import native, plain
from core.plain import BYTES, FLOATS, INTS, NO_KIND, delimited, entry, number

from tfrio._core.decode import MAX_FEATURES, Status, decode

ONE, TWO = plain.feature((INTS, [1])), plain.feature((INTS, [2]))
KEY, UNKNOWN = delimited(1, b"a"), number(9, 1)
USUAL = plain.example({b"a": (INTS, [7, 8])})


def holding(feature):
    return delimited(1, entry(b"a", feature))


def raw_entry(body):
    return delimited(1, delimited(1, body))


ACCEPTED = {
    "unpacked ints": (holding(delimited(3, number(1, 1) + number(1, -1))), (INTS, [1, -1])),
    "unpacked floats": (holding(delimited(2, b"\x0d\1\0\0\0" * 2)), (FLOATS, [1, 1])),
    "chunks": (holding(delimited(3, b"\x0a\1\1\x08\2\x0a\0\x0a\1\3")), (INTS, [1, 2, 3])),
    "a kind twice": (holding(ONE + TWO), (INTS, [1, 2])),
    "two kinds": (holding(ONE + plain.feature((BYTES, [b"x"]))), (BYTES, [b"x"])),
    "a kind that returns": (holding(ONE + delimited(2, b"") + TWO), (INTS, [2])),
    "a key twice": (holding(ONE) + holding(TWO), (INTS, [2])),
    "then no kind": (holding(ONE) + holding(b""), (NO_KIND, [])),
    "value first": (raw_entry(delimited(2, ONE) + KEY), (INTS, [1])),
    "two values": (raw_entry(KEY + delimited(2, ONE) + delimited(2, TWO)), (INTS, [1, 2])),
    "no value": (raw_entry(KEY), (NO_KIND, [])),
    "unknown in an entry": (raw_entry(KEY + delimited(2, ONE) + UNKNOWN), None),
    "unknown elsewhere": (
        UNKNOWN + holding(UNKNOWN + delimited(3, UNKNOWN + b"\x08\1")),
        (INTS, [1]),
    ),
    "all wire types": (holding(ONE) + b"\x1b\x08\1\x1c\x25abcd\x29abcdefgh", (INTS, [1])),
    "excess bits": (holding(delimited(3, delimited(1, b"\xff" * 9 + b"\x7f"))), (INTS, [-1])),
    "a padded length": (b"\x0a\x8c\0" + holding(ONE)[2:], (INTS, [1])),
    "a padded entry": (delimited(1, b"\x0a\x8a\0" + holding(ONE)[4:]), (INTS, [1])),
    "text in field 2": (holding(ONE) + delimited(2, b"some text"), (INTS, [1])),
    "field 2 wrong deep down": (
        delimited(2, entry(b"s", b"\x0a\1\xff")) + holding(ONE),
        (INTS, [1]),
    ),
    "field 2 with a bad key": (holding(ONE) + delimited(2, entry(b"\xff", b"")), (INTS, [1])),
    "field 2 good, then bad": (delimited(2, entry(b"s", b"")) + delimited(2, b"\xff"), None),
}
REFUSED = {
    "an 11-byte varint": holding(delimited(3, delimited(1, b"\x80" * 10 + b"\0"))),
    "an open varint": holding(delimited(3, delimited(1, b"\1\x80"))),
    "spare float bytes": holding(delimited(2, delimited(1, b"12345"))),
    "a 6-byte length": b"\x0a\x80\x80\x80\x80\x80\0",
    "a huge length": b"\x0a\xff\xff\xff\xff\x7f",
    "field zero": b"\2\0",
    "wire type 6": b"\x1e",
    "an open group": b"\x1b\x08\1",
    "another group's end": b"\x1b\x24",
    "after a bad field 2": delimited(2, b"\xff") + b"\xff",
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_unusual_layouts(name):
    payload, cell = ACCEPTED[name]
    odd, usual = ({b"a": cell} if cell else {}, {}), ({b"a": (INTS, [7, 8])}, {})
    assert native.decoded([payload]) == [odd]
    assert native.decoded([USUAL, payload, USUAL]) == [usual, odd, usual]


@pytest.mark.parametrize("name", REFUSED)
def test_malformed(name):
    assert native.decoded([USUAL, REFUSED[name], USUAL]) == (Status.MALFORMED, 1)


def test_lists_are_kept_beside_a_record_whose_field_2_is_something_else():
    record = {}, {b"s": [(INTS, [1])]}
    payloads = [plain.example(*record), delimited(2, b"\xff")]
    assert native.decoded(payloads) == [record, ({}, {})]


def test_a_repeated_list_replaces_the_first():
    first, second = ({b"s": [(kind, [1]), (kind, [2, 3])]} for kind in (INTS, FLOATS))
    payloads = [plain.example({}, first), plain.example({}, first) + plain.example({}, second)]
    assert native.decoded(payloads) == [({}, first), ({}, second)]


def test_every_cut_is_refused():
    payload = plain.example({b"a": (INTS, [300] * 70), b"b": (FLOATS, [1]), b"c": (BYTES, [b"x"])})
    for size in range(1, len(payload)):
        assert native.decoded([payload, payload[:size]]) == (Status.MALFORMED, 1)


def test_keys_in_changing_orders_and_a_choice_of_them():
    keys = [b"%d" % n * (n % 9) + b"." * (n // 9) for n in range(1, 400)]
    orders = [keys, keys[::-1], keys[::7], keys]
    records = [({key: (INTS, [row, len(key)]) for key in o}, {}) for row, o in enumerate(orders)]
    payloads = [plain.example(context) for context, _ in records]
    assert native.decoded(payloads) == records
    wanted = [keys[7], keys[7], b"missing"]
    assert native.decoded(payloads, wanted) == [({keys[7]: c[keys[7]]}, {}) for c, _ in records]


def test_the_limit_on_features():
    payload = delimited(1, b"".join(entry(b"%d" % key, b"") for key in range(MAX_FEATURES)))
    held = native.Strings([payload, USUAL])
    assert len(decode(held.spans[:1])[3]) == MAX_FEATURES
    assert decode(held.spans)[:2] == (Status.TOO_MANY_FEATURES, 1)
    assert [track[0] for track in decode(held.spans, [b"a"])[3]] == [b"a"]
