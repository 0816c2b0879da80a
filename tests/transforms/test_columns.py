"""Every kind of column gives one result for each row, or a clear error."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tfrio.errors import SchemaError
from tfrio.schema.ragged import Ragged
from tfrio.transforms import IntegerLookup, StringLookup, TextVectorization

# No OOV slot, so that looking up whatever lies under a null would raise.
WORDS = StringLookup(vocabulary=["a", "é", "a rather long token"], num_oov_indices=0)
NUMBERS = IntegerLookup(vocabulary=[10, 20, 30], num_oov_indices=0)
PADDED = TextVectorization(vocabulary=["a", "é"], output_sequence_length=2)
UNPADDED = TextVectorization(vocabulary=["a", "é"])


def masked(rows, filler):
    filled = [filler if row is None else row for row in rows]
    return np.ma.MaskedArray(filled, [row is None for row in rows])


def sliced(kind):
    return lambda rows: pa.array(rows[:1] * 11 + rows + rows, kind)[11 : 11 + len(rows)]


def chunked(kind):
    return lambda rows: pa.chunked_array([pa.array(p, kind) for p in (rows[:1], [], rows[1:])])


def null_in_dictionary(rows):
    return pa.array(rows).dictionary_encode(null_encoding="encode")


def view_dictionary(rows):
    plain = pa.array(rows).dictionary_encode()
    return pa.DictionaryArray.from_arrays(plain.indices, plain.dictionary.cast(pa.string_view()))


STRING_TYPES = [pa.string(), pa.large_string(), pa.string_view()]
STRING_TYPES += [pa.binary(), pa.large_binary(), pa.binary_view()]
STRING_TYPES += [pa.dictionary(pa.int8(), pa.string())]
EITHER = {
    "list": list,
    "tuple": tuple,
    "objects": lambda rows: np.array(rows, object),
    "strided": lambda rows: np.array(rows, object).repeat(2)[::2],
    "pandas NA": lambda rows: [pd.NA if row is None else row for row in rows],
    "pandas object": lambda rows: pd.Series(rows, dtype=object),
    "pandas category": lambda rows: pd.Series(pd.Categorical(rows)),
    "pandas nullable": lambda rows: pd.Series(pd.array(rows)),
    "pandas nullable category": lambda rows: pd.Series(pd.array(rows)).astype("category"),
    "pandas arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
    "pandas index": lambda rows: pd.Index(pd.array(rows)),
    "polars": pl.Series,
    "polars object": lambda rows: pl.Series(rows, dtype=pl.Object),
    "null in dictionary": null_in_dictionary,
    "run ends": lambda rows: pa.RunEndEncodedArray.from_arrays(range(1, len(rows) + 1), rows),
}
STRING_COLUMNS = {
    **EITHER,
    "bytes": lambda rows: [row and row.encode() for row in rows],
    "masked": lambda rows: masked(rows, "?"),
    "masked bytes": lambda rows: masked([row and row.encode() for row in rows], b"?"),
    "NaN": lambda rows: [np.nan if row is None else row for row in rows],
    "pandas str": pd.Series,
    "pandas python": lambda rows: pd.Series(rows, dtype="string[python]"),
    "unused category": lambda rows: pd.Categorical(rows, ["?", *WORDS.get_vocabulary()]),
    "polars category": lambda rows: pl.Series(rows, dtype=pl.Categorical),
    "view dictionary": view_dictionary,
    **{f"sliced {kind}": sliced(kind) for kind in STRING_TYPES},
    **{f"chunked {kind}": chunked(kind) for kind in STRING_TYPES},
}
if hasattr(np.dtypes, "StringDType"):  # NumPy 2
    STRING_COLUMNS["StringDType"] = lambda rows: np.array(
        rows, np.dtypes.StringDType(na_object=None)
    )
INTEGER_COLUMNS = {
    **EITHER,
    "whole floats": lambda rows: [row and float(row) for row in rows],
    "masked": lambda rows: masked(rows, 7),
    "masked big-endian": lambda rows: masked(rows, 7).astype(">u2"),
    "masked NaN": lambda rows: masked(rows, np.nan),
    "chunked": chunked(pa.int32()),
    **{kind: sliced(kind) for kind in ["int8", "uint8", "int64", "uint64", "float32"]},
}


def check(result, expected):
    """Compare types and rows; None stands for a null row."""
    nulls = [row is None for row in expected]
    assert result.dtype == np.int64
    if isinstance(result, Ragged):
        assert (result.mask is not None) == any(nulls)
        assert result.to_list() == expected
        return
    assert type(result) is (np.ma.MaskedArray if any(nulls) else np.ndarray)
    mask = np.ma.getmaskarray(result)
    assert [row.all() for row in mask] == [row.any() for row in mask] == nulls
    assert [None if null else row for row, null in zip(result.tolist(), nulls)] == expected


@pytest.mark.parametrize("make", STRING_COLUMNS.values(), ids=STRING_COLUMNS)
def test_string_columns(make):
    rows = ["é", "a rather long token", "a"]
    check(WORDS(make(rows)), [1, 2, 0])
    column = make([None, *rows, None])
    check(WORDS(column), [None, 1, 2, 0, None])
    check(PADDED(column), [None, [3, 0], [2, 1], [2, 0], None])
    check(UNPADDED(column), [None, [3], [2, 1, 1, 1], [2], None])
    learner = StringLookup()
    learner.adapt(column)
    assert learner.get_vocabulary(False) == rows


@pytest.mark.parametrize("make", INTEGER_COLUMNS.values(), ids=INTEGER_COLUMNS)
def test_integer_columns(make):
    check(NUMBERS(make([30, 10, 20])), [2, 0, 1])
    column = make([None, 30, 10, None])
    check(NUMBERS(column), [None, 2, 0, None])
    learner = IntegerLookup()
    learner.adapt(column)
    assert learner.get_vocabulary(False) == [30, 10]


def test_large_integers_beside_nulls_stay_exact():
    rows = [2**62 + 1, None, 2**62]
    lookup = IntegerLookup(vocabulary=[2**62, 2**62 + 1])
    nullable = pd.Series(rows, dtype="Int64")
    categorical = pd.Categorical.from_codes([1, -1, 0], [2**62, 2**62 + 1])
    for column in rows, nullable, nullable.astype("category"), categorical, pl.Series(rows):
        check(lookup(column), [2, None, 1])


@pytest.mark.parametrize(
    "column",
    [
        [],
        np.array([]),
        pd.Series([], dtype=object),
        pa.array([], pa.string()),
        pa.chunked_array([], pa.int8()),
        [None, None],
        pa.nulls(2),
        pa.nulls(2, pa.bool_()),
        pl.Series([None, None]),
        pd.Categorical([None, None]),
        np.ma.masked_all(2),
    ],
)
def test_columns_without_values_may_have_any_type(column):
    for transform in WORDS, NUMBERS, PADDED, UNPADDED:
        check(transform(column), [None] * len(column))
    assert PADDED(column).shape == (len(column), 2)


def test_text_column_that_pandas_read_as_all_nan():
    check(PADDED(pd.Series([np.nan, np.nan])), [None, None])


@pytest.mark.parametrize(
    ("lookup", "a", "b", "kind"), [(WORDS, "a", "é", pa.string()), (NUMBERS, 10, 20, pa.int32())]
)
def test_rows_that_are_lists(lookup, a, b, kind):
    rows = [None, [a, b], [], [b]]
    for column in [
        rows,
        [row if row is None else np.array(row) for row in rows],
        pd.Series(rows),
        pl.Series(rows),
        sliced(pa.list_(kind))(rows),
        chunked(pa.large_list(kind))(rows),
        pa.array(rows, pa.list_view(kind)),
        Ragged([a, a, b, b], [0, 1, 3, 3, 4], [True, False, False, False]),
    ]:
        check(lookup(column), [None, [0, 1], [], [1]])
    for column in [[[a], []], None, [[b, a]]], pa.array([[[a], []], None, [[b, a]]]):
        check(lookup(column), [[[0], []], None, [[1, 0]]])


@pytest.mark.parametrize(
    ("lookup", "a", "b", "kind"), [(WORDS, "a", "é", pa.string()), (NUMBERS, 10, 20, pa.int32())]
)
def test_rows_of_fixed_shape(lookup, a, b, kind):
    grid = np.array([[a, b], [b, b], [b, a]])
    check(lookup(grid), [[0, 1], [1, 1], [1, 0]])
    check(lookup(grid.T[:, :, None]), [[[0], [1], [1]], [[1], [1], [0]]])
    assert lookup(grid[:0]).shape == (0, 2)
    assert lookup(grid[:, :0]).shape == (3, 0)
    for column in [
        np.ma.MaskedArray(grid, [[0, 0], [1, 1], [0, 0]]),
        sliced(pa.list_(kind, 2))([[a, b], None, [b, a]]),
    ]:
        assert isinstance(lookup(column), np.ndarray)
        check(lookup(column), [[0, 1], None, [1, 0]])
    boxes = lookup(Ragged(grid, [0, 1, 3]))
    assert boxes.shape == (2, None, 2)
    check(boxes, [[[0, 1]], [[1, 1], [1, 0]]])


def test_arrow_tensors():
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.array([10, 20, 30] * 4).reshape(2, 2, 3)
    )
    check(NUMBERS(column), [[[0, 1, 2]] * 2] * 2)
    check(NUMBERS(column[1:]), [[[0, 1, 2]] * 2])


def test_text_in_a_column_of_width_one():
    check(PADDED(np.array([["a é"], ["é"]])), [[2, 3], [3, 0]])
    check(UNPADDED([["a é"], None, ["é"]]), [[2, 3], None, [3]])


@pytest.mark.parametrize(
    ("transform", "column", "row", "message"),
    [
        (WORDS, ["a", None, "b"], 2, "'b' is not in the vocabulary"),
        (WORDS, [["a", "a"], [], None, ["a", "b"]], 3, "'b' is not in the vocabulary"),
        (NUMBERS, np.array([[10, 10], [10, -5]]), 1, "-5 is not in the vocabulary"),
        (WORDS, ["a", 1], 1, r"expected a string, but got 1 \(int\)"),
        (WORDS, np.array([np.nan, 1.5]), 1, "expected a string, but got 1.5"),
        (WORDS, pa.array([None, 4]), 1, "expected a string, but got 4"),
        (WORDS, pd.Categorical([None, 4]), 1, "expected a string, but got 4"),
        (WORDS, ["a", "\ud800"], 1, "lone surrogate"),
        (WORDS, ["a", ["a"]], 1, "expected a string"),
        (WORDS, [["a"], "a"], 1, "expected a list"),
        (WORDS, [["a", "a"], ["a", None]], 1, "a list holds a null"),
        (WORDS, pa.array([[["a"], ["a"]], [None]]), 1, "a list holds a null"),
        (NUMBERS, np.ma.masked_equal([[10, 10], [10, 0]], 0), 1, "a list holds a null"),
        (PADDED, [["a"], ["a", "b"]], 1, "expected one text"),
        (PADDED, [["a"], [None]], 1, "a list holds a null"),
        (PADDED, pa.array([{"a": 1}]), 0, "expected a string"),
        (NUMBERS, [10, 10.5], 1, "10.5 is not a whole number"),
        (NUMBERS, np.array([10, np.inf]), 1, "inf is not a whole number"),
        (NUMBERS, pd.Series([10, None]), 1, "nan is not an integer.*Int64"),
        (NUMBERS, np.array([10, 2**24], np.float32), 1, "may have been rounded"),
        (NUMBERS, [10, 2.0**53], 1, "may have been rounded"),
        (NUMBERS, [10, 2**63], 1, "does not fit in int64"),
        (NUMBERS, pa.array([10, 2**63], pa.uint64()), 1, "does not fit in int64"),
        (NUMBERS, [10, True], 1, "expected an integer, but got True"),
        (NUMBERS, np.array([True]), 0, "expected an integer"),
        (NUMBERS, [10, "10"], 1, "expected an integer, but got '10'"),
        (NUMBERS, pd.Series(["10"]), 0, "expected an integer, but got '10'"),
        (NUMBERS, np.array([10], "M8[ns]"), 0, "expected an integer"),
        (NUMBERS, [np.array([10], "m8[ns]")], 0, "expected an integer"),
    ],
)
def test_bad_values_name_their_row(transform, column, row, message):
    with pytest.raises(SchemaError, match=f"^row {row}: .*{message}") as caught:
        transform(column)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.row == row
    assert str(error) == f"row {row}: {error.problem}"


@pytest.mark.parametrize(
    "data",
    [
        "a",
        np.str_("a"),
        None,
        {"a"},
        iter("a"),
        pd.DataFrame({"a": ["a"]}),
        pa.table({"a": ["a"]}),
        np.zeros(1, [("a", "U1")]),
    ],
)
def test_what_is_not_a_column(data):
    with pytest.raises(TypeError, match="expected a column"):
        WORDS(data)


def test_results_do_not_depend_on_threads(monkeypatch):
    rng = np.random.default_rng(0)
    pieces = np.array(["a", "é", "b"])
    texts = [" ".join(rng.choice(pieces, n - 1)) if n else None for n in rng.integers(0, 6, 500)]
    numbers = rng.integers(0, 40, 500)

    def results(_=None):
        learner = TextVectorization(ngrams=2)
        learner.adapt(texts)
        return [
            PADDED(texts).tolist(),
            UNPADDED(texts).to_list(),
            StringLookup(num_oov_indices=5, vocabulary=["a"])(texts).tolist(),
            IntegerLookup(num_oov_indices=5, vocabulary=[7])(numbers).tolist(),
            learner.get_vocabulary(),
        ]

    expected = results()
    monkeypatch.setattr("tfrio.transforms.values.SHARE_BYTES", 16)
    monkeypatch.setattr("tfrio.transforms.values.worker_count", lambda _: 7)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, range(8))) == [expected] * 8
