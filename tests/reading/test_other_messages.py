"""A record that is no Example is an error, whatever lies beside it."""

import pytest
from support import entry, example, field, frame, ints, plain

import tfrio

GOOD, UNKNOWN = example(a=ints(1)), field(9, b"extra")
OTHERS = {
    "high field": b"\xb2\x03\x02\x12\x00",
    "event": b"\x09" + bytes(8) + field(3, b"brain.Event:2"),
    "text in field 2": field(2, b"some text"),
    "struct": field(1, field(1, b"") + field(2, b"\x20\x01")),
    "nested": field(1, field(1, field(1, b"name"))) + b"\x18\x05",
}
WAYS = {
    "arrow": lambda ds: ds.to_arrow(),
    "numpy": lambda ds: ds.to_numpy(),
    "rows": list,
    "index": lambda ds: ds[2],
    "shuffled": lambda ds: list(ds.batches(2, shuffle=True)),
    "windows": lambda ds: list(ds.windows(2)),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("way", WAYS)
def test_another_message_is_named(path, other, way):
    path.write_bytes(frame(GOOD, b"", OTHERS[other], GOOD + UNKNOWN))
    for options in ({}, {"columns": ["a"], "schema": {"a": tfrio.Feature("int64", ())}}):
        with pytest.raises(tfrio.SchemaError, match="not a tf.train.Example") as raised:
            WAYS[way](tfrio.read(path, **options))
        assert f"record 2 of {path}" in str(raised.value)


def test_decode_names_it_too():
    for other in (OTHERS["event"], field(1, field(1, field(1, b"\xff") + field(2, ints(1))))):
        with pytest.raises(tfrio.SchemaError, match="record 70"):
            tfrio.decode([GOOD] * 70 + [other] + [b""] * 9)


def test_empty_examples_and_unknown_fields_still_decode(path):
    empty = [b"", field(1, b""), field(1, b"") + UNKNOWN, example(a=b"") + UNKNOWN]
    others = [UNKNOWN + example(b=ints(2)), field(2, entry("s", field(1, ints(3)))) + UNKNOWN]
    path.write_bytes(frame(GOOD + UNKNOWN, *empty, *others))
    for options in ({}, {"columns": ["a"], "schema": {"a": tfrio.Feature("int64", ())}}):
        ds = tfrio.read(path, **options)
        assert plain(ds.to_numpy()["a"]) == [1] + [None] * 6
        assert [ds[row]["a"] for row in range(7)] == [1] + [None] * 6
