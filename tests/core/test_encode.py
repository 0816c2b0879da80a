"""The encoder's templates and word-wide stores, against plain Python, and decoded again."""

import numpy as np
import pytest
from core import native, plain
from core.plain import BYTES, FLOATS, INTS, NO_KIND
from hypothesis import given
from hypothesis import strategies as st

from tfrio._core import spans
from tfrio._core.encode import FloatOverflow, RecordTooLarge, encode

VARINTS = [0, -1, -(2**63), 2**63 - 1, *(2**bit - less for bit in range(63) for less in (0, 1))]


def cell(kind, size):
    """Values that take about `size` bytes."""
    return kind, {BYTES: [b"v" * size], FLOATS: [0x3F800000] * (size // 4), INTS: [5] * size}[kind]


def check(cells, key=b"k"):
    """As a context feature and as steps, with a neighbour that an overrun would spoil."""
    records = [({key: one, b"z": (INTS, [1])}, {key: [one]}) for one in cells]
    native.check_encoder(records, [key, b"z"])
    native.check_encoder(records, [key], [key])


def wire(values, kind=FLOATS, splits=None, steps=None):
    return kind, values, splits, None, steps, None


@pytest.mark.parametrize("kind", [BYTES, FLOATS, INTS])
def test_every_key_length(kind):
    for length in [*range(135), *range(16370, 16386, 3)]:
        check([cell(kind, 4)] * 2, b"k" * length)
        check([cell(kind, size) for size in (0, 4, max(119 - length, 0), 120)], b"k" * length)


@pytest.mark.parametrize("kind", [BYTES, FLOATS, INTS])
def test_sizes_around_each_longer_length(kind):
    check([cell(kind, size) for size in [*range(140), *range(16362, 16388)]])
    for size in [*range(0, 140, 4), *range(16360, 16392, 4)]:
        native.check_encoder([({b"k": cell(kind, size)}, {})], [b"k"])


def test_varints_of_every_length():
    check([(INTS, [value]) for value in VARINTS])
    check([(INTS, VARINTS), (INTS, [value for value in VARINTS if 0 <= value < 2**21])])


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8"])
def test_integers_are_taken_in_their_own_type(dtype, width):
    values = np.resize(np.array(VARINTS).astype(dtype), (140, 2 * width))[::-1, :width]
    data = encode([b"x"], [wire(values, INTS)], len(values), False)[0]
    expected = [plain.frame(plain.example({b"x": (INTS, row)})) for row in values.tolist()]
    assert data.tobytes() == b"".join(expected)


@pytest.mark.parametrize("key_length", [0, 12, 13, 56, 57])
def test_many_single_values_with_nulls(key_length):
    rng = np.random.default_rng(key_length)
    makers = [
        lambda: (INTS, [VARINTS[rng.integers(len(VARINTS))]]),
        lambda: (FLOATS, [int(rng.integers(2**30))]),
        lambda: (BYTES, [rng.bytes(rng.integers(140 if rng.random() < 0.3 else 20))]),
    ] * 3
    keys = [bytes([97 + number]) * max(key_length, number) for number in range(len(makers))]
    records = [
        {key: make() for key, make in zip(keys, makers) if rng.random() < 0.8} for _ in range(300)
    ]
    columns, owners = [], []
    for key, make in zip(keys, makers):
        filled = [record.get(key) or make() for record in records]
        kind, values, splits, _ = native._wire(filled, owners)
        present = np.array([key in record for record in records])
        columns.append((kind, values, splits, present, None, None))
    data = encode(keys, columns, len(records), False)[0]
    assert data.tobytes() == b"".join(plain.frame(plain.example(record)) for record in records)


@pytest.mark.parametrize("rows", [0, 1, 127, 128, 129, 300])
def test_rows_around_a_tile(rows):
    check([(FLOATS, [row]) for row in range(rows)])
    check([(INTS, [row] * (row % 3)) for row in range(rows)])


def cells(kind, values):
    return st.tuples(st.just(kind), st.lists(values, max_size=4)) | st.just((NO_KIND, []))


CELLS = {
    b"": cells(BYTES, st.binary(max_size=9)),
    b"f": cells(FLOATS, st.integers(0, 2**32 - 1) | st.just(0x7F800001)),
    b"i": cells(INTS, st.sampled_from(VARINTS)),
}
STEPS = {key: st.lists(strategy, max_size=3) for key, strategy in CELLS.items()}


@given(st.lists(st.tuples(*(st.fixed_dictionaries({}, optional=o) for o in (CELLS, STEPS)))))
def test_any_mixture_of_absent_empty_and_unset(records):
    native.check_encoder(records, list(CELLS))
    native.check_encoder(records, list(CELLS), list(STEPS))


WIDE = (-np.finfo(float).max, np.finfo(float).max, 0, 0, 0, False)


@pytest.mark.parametrize("rows", [np.s_[:, 1:4], np.s_[::-2, :], np.s_[:, 2:3]])
def test_strided_doubles_are_rounded_as_numpy_rounds_them(rows):
    values = np.random.default_rng(0).normal(size=(20, 5))[rows]
    expected = [
        plain.frame(plain.example({b"x": (FLOATS, row)}))
        for row in values.astype(np.float32).view(np.uint32).tolist()
    ]
    data, _, _, rounded = encode([b"x"], [wire(values)], len(values), False)
    assert (data.tobytes(), rounded) == (b"".join(expected), {"x": WIDE})


@pytest.mark.parametrize("splits", [None, np.arange(3)])
def test_doubles_that_change(splits):
    def run(value):
        return encode([b"x"], [wire(np.array([[0.0], [value]]), splits=splits)], 2, False)[3]["x"][
            3
        ]

    for value in (2.0**24 + 1, 2.0**24 + 0.5, 1 - 2.0**53):
        assert run(value) == value
    assert run(2.0**24 + 2) == run(2.0**24 - 0.5) == run(1e30) == run(np.inf) == run(np.nan) == 0
    with pytest.raises(FloatOverflow) as raised:
        run(-1e39)
    assert raised.value.args == (1, 0)


def test_a_record_past_the_limit():
    megabyte = np.zeros((1, 1 << 20), np.uint8)
    values = spans.spans_of_rows(megabyte).repeat(2049)[:, None]
    with pytest.raises(RecordTooLarge) as raised:
        encode([b"x"], [wire(values, BYTES, np.array([0, 1, 2049]))], 2, False)
    assert raised.value.args[0] == 1


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (wire(np.zeros(2)), "two-dimensional"),
        (wire(np.zeros((2, 1), np.float64), INTS), "kind's type"),
        (wire(np.zeros((2, 1), ">i4"), INTS), "kind's type"),
        (wire(np.zeros((2, 1), np.int32)), "kind's type"),
        (wire(np.zeros((2, 4))[:, ::2]), "contiguous"),
        (wire(np.zeros((3, 1))), "differs in length"),
        (wire(np.zeros((2, 1)), splits=np.array([0, 1, 3])), "outside"),
        (wire(np.zeros((2, 1)), splits=np.array([-1, 1, 2])), "outside"),
        (wire(np.zeros((2, 1)), splits=np.array([0, 2, 1])), "outside"),
        (wire(np.zeros((2, 1)), splits=np.zeros(0, np.int64)), "splits"),
        (wire(np.zeros((2, 1)), splits=np.arange(3, dtype=np.int32)), "items of 8 bytes"),
        (wire(np.zeros((2, 1)), steps=np.arange(3)), "no feature lists"),
    ],
)
def test_columns_that_do_not_add_up(column, message):
    with pytest.raises(ValueError, match=message):
        encode([b"x"], [column], 2, False)
