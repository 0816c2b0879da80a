"""Convert and check the tokens that vocabularies and hashing take: strings or exact integers."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfrio._core import spans
from tfrio.columns import from_any, from_python
from tfrio.columns.cast import cast, first_valid_position
from tfrio.columns.column import Column, Part, errors_in, span_sizes
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError, whole_number
from tfrio.parallel import thread_map
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import worker_count

INT64 = range(-(2**63), 2**63)
Token: TypeAlias = bytes | int
T = TypeVar("T")
_ARRAY_METHODS = ("__array__", "__arrow_c_array__", "__arrow_c_stream__")

# Less than this is done in the calling thread: starting another would cost more than it saves,
# and a writer that calls with small chunks has threads of its own.
SHARE_BYTES = 2 << 20

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 80
shown = _abridger.repr  # formats a value for an error message


class Packed(NamedTuple):
    """Tokens in one buffer: token `i` is `data[offsets[i]:offsets[i + 1]]`.

    An integer is the 8 bytes of an int64.
    """

    data: Array
    offsets: Array
    nulls: None = None  # never set, but released pickles have three fields

    @classmethod
    def of(cls, column: Column) -> Packed:
        """Copy the values of a column of strings or int64."""
        return cls(*spans.join(as_byte_strings(column).values))

    def column(self) -> Column:
        """Return the tokens as a column of byte strings."""
        offsets = np.require(self.offsets, None, "A")  # an unpickled array may not be aligned
        strings = spans.spans_in(self.data, offsets[:-1], offsets[1:])
        return Column("bytes", strings, owners=self.data)

    def unpack(self, integers: bool) -> list[Token]:
        """Return the tokens as Python objects."""
        values = self.data.view(np.int64) if integers else plain_values(self.column())
        tokens: list[Token] = values.tolist()
        return tokens


def flat_values(column: Column) -> Array:
    """Return the values as a flat, contiguous and aligned array."""
    values, flags = column.values, column.values.flags
    return (values if flags.c_contiguous and flags.aligned else values.copy()).reshape(-1)


def in_ranges(work: Callable[[slice], T], values: Array) -> list[T]:
    """Call `work` on slices that cover a flat array of spans or integers; results are in order."""
    sizes = span_sizes(values) if values.dtype.kind == "V" else None
    shares = min((values.nbytes if sizes is None else int(sizes.sum())) // SHARE_BYTES, len(values))
    if shares < 2 or (shares := min(shares, worker_count(None))) < 2:
        return [work(slice(None))]
    ends = np.arange(len(values)) if sizes is None else sizes.cumsum()
    edges = [0, *ends.searchsorted(np.arange(1, shares) * ends[-1] // shares), len(values)]
    return list(thread_map(work, itertools.starmap(slice, itertools.pairwise(edges)), shares))


def as_byte_strings(column: Column) -> Column:
    """Flatten a column of strings or int64 to one value a row. An integer is its 8 bytes."""
    values = flat_values(column)
    if column.is_spans:
        return Column("bytes", values, owners=column.owners)
    return Column("bytes", spans.spans_of_rows(values), owners=values)


def ids_of(tokens: Column, fill: Callable[[Array, Array], object]) -> Column:
    """Return a column of the same shape, with the ids that `fill` writes, and 0 under null rows."""
    flat, ids = flat_values(tokens), np.empty(tokens.values.shape, np.int64)
    in_ranges(lambda at: fill(flat[at], ids.reshape(-1)[at]), flat)
    if tokens.valid is not None and not tokens.splits:
        ids[~tokens.valid] = 0
    return Column("int64", ids, tokens.splits, tokens.valid)


def is_column(data: object) -> bool:
    """Return whether this is one column in memory, rather than a table, a value or a stream."""
    if isinstance(data, list | tuple | range | Ragged):
        return True
    if isinstance(data, np.ndarray | np.generic):
        return data.ndim > 0 and data.dtype.names is None
    # Asked of the type: a pandas Series offers its index labels as attributes.
    kind = type(data)
    if hasattr(kind, "columns") or hasattr(kind, "__dask_graph__"):
        return False
    return any(hasattr(kind, name) for name in _ARRAY_METHODS)


def require_column(data: object) -> None:
    """Raise TypeError unless this is one column in memory."""
    if not is_column(data):
        cure = ""
        if isinstance(data, str | bytes | int | np.generic):
            cure = "; put a single value in a list"
        elif hasattr(type(data), "__dask_graph__"):
            cure = "; for Dask, pass the transform to tfrio.write as transform="
        raise TypeError(
            "expected a column (a list, or a NumPy, pandas, polars or Arrow array), "
            f"not {type(data).__name__}{cure}"
        )


def token_column(data: object, integers: bool | None) -> Column:
    """Convert a user's column to strings or int64; with `integers=None`, to whichever comes first.

    Rows that are lists stay lists, even if they happen to have one length.
    """
    require_column(data)
    data = from_any.sliceable(data)
    wanted = "an integer" if integers else "a string"
    if (found := from_any.leaf_parts(data)) is None:
        raise RowError(f"expected {wanted}, but got a struct")
    # Python values come as one part for each type, in order of first appearance.
    parts = [part for part in found if first_valid_position(part.column) is not None]
    first = next((part.column for part in parts if not _is_all_nan(part.column)), None)
    if integers is None:
        integers = first is not None and not first.is_spans
    are_lists = first is not None and bool(first.shape)
    checked = []
    for part in found:
        if len(found) > 1 and (are_lists or not integers) and _is_all_nan(part.column):
            continue
        with errors_in(row=part.row):
            if are_lists and part.column.dtype and not part.column.shape:
                value = shown(value_at(part.column, 0))
                raise RowError(f"expected a list, as in the rows before, but got {value}")
            if first is not None and part.column.shape and not are_lists:
                raise RowError(f"expected {wanted}, but got a list")
            checked.append(Part(part.rows, as_tokens(part.column, integers)))
    column = as_tokens(from_python.unified(checked, len(data)), integers)
    return from_any.with_declared_shape(column, data)


def as_tokens(column: Column, integers: bool) -> Column:
    """Convert a column to int64 or to strings. Raises RowError for a value that is not one."""
    if column.dtype == "int64" if integers else column.dtype in dtypes.TEXT:
        return column
    if not integers and _is_all_nan(column):
        column = column.replace(valid=np.zeros(len(column), bool))
    position = first_valid_position(column)
    if position is None:
        return cast(column, "int64" if integers else "bytes")
    is_number = column.dtype in (*dtypes.INTEGERS, *dtypes.FLOATS) and column.dtype != "bool"
    if integers and is_number and column.values.dtype.kind in "iuf":
        return _exact_integers(column)
    if column.values.dtype.kind == "f" and not column.shape:  # skip the NaNs, which are nulls
        present = ~np.isnan(column.values)
        position = int((present if column.valid is None else present & column.valid).argmax())
    value = value_at(column, position)
    wanted = "an integer" if integers else "a string"
    problem = f"expected {wanted}, but got {shown(value)} ({type(value).__name__})"
    raise RowError(problem, column.row_of(position))


def _is_all_nan(column: Column) -> bool:
    if column.shape or column.values.dtype.kind != "f":
        return False
    return bool(np.isnan(column.without_nulls().values).all())


def _exact_integers(column: Column) -> Column:
    """Convert to int64. A float must be whole, and too small to have been rounded."""
    numbers = column.values
    if column.valid is not None and not column.splits:
        numbers = numbers.copy()
        numbers[~column.valid] = 0
    if not np.can_cast(numbers.dtype, np.int64):
        if numbers.dtype.kind == "u":
            good = numbers < INT64.stop
        else:
            limit = 2 << np.finfo(numbers.dtype).nmant
            good = (np.abs(numbers) < limit) & (numbers == np.trunc(numbers))
        if not good.all():
            position = int(good.argmin())
            raise RowError(_why_inexact(numbers.flat[position].item()), column.row_of(position))
    return column.replace(dtype="int64", values=numbers.astype(np.int64))


def _why_inexact(value: int | float) -> str:
    if isinstance(value, int):
        return f"{value} does not fit in int64"
    if value != value:
        return "nan is not an integer; for missing values use None or pandas' Int64 dtype"
    if value.is_integer():
        return f"{value} is a float so large that it may have been rounded; use an integer type"
    return f"{value} is not a whole number"


def value_at(column: Column, position: int) -> object:
    """Return the value at a position of the flattened values, for an error message."""
    one = column.values.flat[position : position + 1]
    if column.is_spans:
        return readable(spans.to_objects(one, False)[0])
    return one[0] if one.dtype.kind in "mM" else one.item()


def as_token(value: str | Token | None) -> Token | None:
    """Encode a string as UTF-8. Any other token stays as it is."""
    return value.encode() if isinstance(value, str) else value


def shown_token(token: Token | None) -> str:
    """Format a token for an error message."""
    return shown(readable(token) if isinstance(token, bytes) else token)


def readable(token: bytes) -> str | bytes:
    """Decode a token, unless it is not UTF-8."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return token


def within(name: str, value: object, allowed: range) -> int:
    """Check an argument that must be an integer in a range."""
    number = whole_number(name, value, allowed.start)
    if number not in allowed:
        raise ValueError(f"{name} must be less than {allowed.stop}, not {number}")
    return number


def parse_salt(salt: object) -> list[int] | None:
    """Return the two halves of a SipHash key. As in Keras, one integer serves as both."""
    if salt is None:
        return None
    halves = salt if isinstance(salt, Sequence) else [salt, salt]
    if len(halves) != 2:
        raise ValueError(f"salt must be one integer or two, not {shown(salt)}")
    return [within("salt", half, INT64) for half in halves]


def unsigned_salt(salt: list[int] | None) -> list[int] | None:
    """Return the key as the unsigned integers that native code takes."""
    return salt and [half % 2**64 for half in salt]
