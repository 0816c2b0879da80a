"""Columns that are read in place, at any offset and stride, against plain Python."""

import numpy as np
import pyarrow as pa
import pytest
from core import plain
from core.plain import BYTES, FLOATS, INTS

from tfrio._core.buffers import Buffers
from tfrio._core.encode import encode

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8"]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]


def random_column(rng, rows):
    """A column, and each row's values or None."""
    dtype, skip = NUMBERS[rng.integers(len(NUMBERS))], int(rng.integers(10))
    values = rng.integers(-9, 9, (skip + rows, 4)) * 7 ** rng.integers(0, 9, (skip + rows, 4))
    values, form = values.astype(dtype), rng.integers(3)
    if form == 0:
        array = values[skip:, : rng.integers(1, 5)][:: rng.choice([1, -1])]
        return array, array.tolist()
    mask = rng.random(skip + rows) < rng.choice([0, 0.02, 0.5, 0.98])
    array = pa.array(values[:, 0].copy(), mask=mask)
    if form == 2:
        texts = ["x" * size for size in rng.choice([0, 3, 9, 140], skip + rows)]
        array = pa.array(texts, mask=mask).cast(TEXTS[rng.integers(len(TEXTS))])
    return array[skip:], [None if v is None else [v] for v in array[skip:].to_pylist()]


def cell(values):
    if isinstance(values[0], str | bytes):
        return BYTES, [v.encode() if isinstance(v, str) else v for v in values]
    if isinstance(values[0], float):
        return FLOATS, np.float32(values).view(np.uint32).tolist()
    return INTS, list(map(int, values))


def encoded(buffers, names):
    taken = [index for index, found in enumerate(buffers.types) if found]
    keys = [names[index].encode() for index in taken]
    return encode(keys, taken, buffers.rows, False, None, buffers)[0].tobytes()


def test_any_slice_of_any_columns():
    rng = np.random.default_rng(0)
    for _ in range(120):
        rows = int(rng.choice([1, 8, 30, 150]))
        names = [str(n) * rng.choice([1, 30, 70]) for n in range(rng.integers(1, 5))]
        columns, values = zip(*(random_column(rng, rows) for _ in names))
        arrow = {n: c for n, c in zip(names, columns) if isinstance(c, pa.Array)}
        whole = Buffers(names, rows, list(columns), 0, pa.record_batch(arrow) if arrow else None)
        start, stop = sorted(rng.choice(rows + 1, 2, replace=False))
        part, cut = whole.slice(start, stop - start), [each[start:stop] for each in values]
        del whole, columns, arrow  # the slice keeps them alive
        records = [{n.encode(): cell(v) for n, v in zip(names, row) if v} for row in zip(*cut)]
        assert encoded(part, names) == b"".join(plain.frame(plain.example(r)) for r in records)
        assert part.nulls == {
            name: list(map(bool, each)).index(True)
            for name, each in zip(names, cut)
            if any(each) and not all(each)
        }


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_runs_of_single_floats(dtype):
    values = np.random.default_rng(2).normal(size=(140, 53)).astype(dtype)
    names, columns = [f"f{n:02}" for n in range(53)], list(values.T)
    columns[20] = np.arange(140)
    rows = zip(*(column.tolist() for column in columns))
    records = [{n.encode(): cell([v]) for n, v in zip(names, row)} for row in rows]
    expected = b"".join(plain.frame(plain.example(record)) for record in records)
    assert encoded(Buffers(names, 140, columns), names) == expected


def test_types_and_sizes():
    batch = pa.record_batch({"t": ["abc", None, ""], "b": [True, None, False], "l": [[1]] * 3})
    buffers = Buffers(["x", "t", "b", "l"], 3, [np.zeros((5, 2), "i2"), None, None, None], 2, batch)
    assert buffers.types == [("int16", (2,)), ("string", ()), ("bool", ()), None]
    assert buffers.row_nbytes([0, 1, 2], 2).tolist() == [4 + 19 + 1, 4 + 16 + 1]
    assert buffers.strings_nbytes() == 3 + 3 * 4


@pytest.mark.parametrize(
    "array",
    [np.zeros(4), np.zeros((5, 4))[:, ::2], np.zeros(5, ">f4"), np.zeros(5, "u8"), np.zeros(())],
)
def test_arrays_that_are_not_taken(array):
    buffers = Buffers(["x"], 3, [array], 2)
    assert buffers.types == [None]
    with pytest.raises(ValueError, match="cannot take"):
        encode([b"x"], [0], 3, False, None, buffers)


@pytest.mark.parametrize("middle", [-5, 3, 10**9])
@pytest.mark.parametrize("start", [0, 1])
def test_offsets_outside_their_buffer(middle, start):
    offsets = pa.py_buffer(np.array([0, middle, 2], np.int32))
    text = pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")])
    buffers = Buffers(["t"], 2, [None], 0, pa.record_batch({"t": text}))
    with pytest.raises(ValueError, match="outside their buffer"):
        encoded(buffers.slice(start, 1), ["t"])
