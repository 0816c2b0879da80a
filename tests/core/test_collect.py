"""The collector: values sorted by their own type, with no reference kept or lost."""

import contextlib
import sys

import numpy as np
import pytest

from tfrio._core import spans
from tfrio._core.collect import Collector


class Deferred:
    nbytes = 3


def collector():
    return Collector(lambda value: list(value) if isinstance(value, range) else value, Deferred)


def contents(bucket):
    dtype, inner, rows, lengths, data, _ = bucket
    data = data.ravel()
    values = spans.to_objects(data, False) if data.dtype == spans.SPAN else data.tolist()
    return str(dtype), inner, rows.tolist(), lengths.tolist(), values


def collected(*values):
    gathered = collector()
    gathered.add_values("k", values)
    return list(map(contents, gathered.take()["k"]))


@pytest.mark.parametrize(
    ("value", "dtype", "inner", "values"),
    [
        (-(2**63), "int64", None, [-(2**63)]),
        (0.1, "float64", None, [0.1]),
        (True, "bool", None, [True]),
        ("é", "string", None, ["é".encode()]),
        (b"a\0", "bytes", None, [b"a\0"]),
        (np.float16(2), "float16", None, [2]),
        (np.complex128(1j), "complex128", None, [1j]),
        (np.array(3, np.uint8), "uint8", None, [3]),
        ([], "None", (), []),
        (np.array([]), "None", (), []),
        ((1, 2.5), "float64", (), [1, 2.5]),
        ([True, False], "bool", (), [True, False]),
        (["a", ""], "string", (), [b"a", b""]),
        (range(2), "int64", (), [0, 1]),
        (np.arange(6, dtype=np.int8).reshape(2, 3).T, "int8", (2,), [0, 3, 1, 4, 2, 5]),
    ],
)
def test_each_kind_of_value(value, dtype, inner, values):
    lengths = [] if inner is None else [len(value)] * 2
    assert collected(value, None, value) == [(dtype, inner, [0, 2], lengths, values * 2)]


def test_no_value_is_converted_to_suit_its_neighbours():
    found = collected(2**60 + 1, 0.5, [], 7, [0.5])
    assert [(dtype, rows, values) for dtype, _, rows, _, values in found] == [
        ("int64", [0, 3], [2**60 + 1, 7]),
        ("float64", [1], [0.5]),
        ("None", [2], []),
        ("float64", [4], [0.5]),
    ]


def test_arrays_are_copied_and_strings_are_kept_alive():
    gathered, array = collector(), np.zeros(2)
    for row in range(3):
        array[:] = row
        gathered.add_record({"s": {"a": array, "t": f"é{row}", "u": f"text {row}"}})
    taken = gathered.take()
    del gathered
    assert contents(taken["s/a"][0])[4] == [0, 0, 1, 1, 2, 2]
    assert contents(taken["s/t"][0])[4] == [f"é{row}".encode() for row in range(3)]
    assert contents(taken["s/u"][0])[4] == [b"text 0", b"text 1", b"text 2"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({1: 1}, "must be str"),
        ({"a": {1: 1}}, "must be str"),
        ({"a/b": 1, "a": {"b": 1}}, "used twice"),
        ({"a": 2**63}, "cannot store"),
        ({"a": [1, "x"]}, "cannot store"),
        ({"a": np.zeros(1, ">f4")}, "cannot store"),
        ({"a": "\ud800"}, "surrogates"),
    ],
)
def test_refusals(record, message):
    with pytest.raises(ValueError, match=message):
        collector().add_record(record)


def test_a_list_that_changes_after_its_type_was_judged():
    items = ["a", "b"]

    class Meddling(str):
        calls = 0

        def __hash__(self):
            self.calls += 1
            if self.calls > 2:  # the first two find the key's slot
                items[1] = None
            return 0

    with pytest.raises(RuntimeError, match="changed"):
        collector().add_values(Meddling("k"), [items])


@pytest.mark.parametrize("ending", ["taken", "dropped", "failed"])
def test_reference_counts(ending):
    dtype = np.dtype(np.uint16)
    text, array = "".join(["some ", "text"]), np.zeros((2, 2), dtype)
    record = {"s": text, "l": [text], "b": text.encode(), "d": Deferred(), "n": np.uint16(1)}
    record |= {"a": array, "t": array.T, "nested": {text: 10**12}}
    watched = [dtype, *record.values()]

    def use():
        gathered = collector()
        for _ in range(5):
            gathered.add_record(record)
        if ending == "taken":
            assert len(gathered.take()) == len(record)
        elif ending == "failed":
            with contextlib.suppress(ValueError):
                gathered.add_record(record | {"bad": object()})

    use()
    before = list(map(sys.getrefcount, watched))
    for _ in range(20):
        use()
    assert list(map(sys.getrefcount, watched)) == before
