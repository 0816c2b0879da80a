"""The values that vocabularies and hashing take: columns of strings or of exact integers."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio.columns import from_any, from_python
from tfrio.columns.cast import cast, first_valid_position
from tfrio.columns.column import Column, Part
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError, whole_number
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, Ragged

INT64 = range(-(2**63), 2**63)
Token: TypeAlias = bytes | int

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 80


class Packed(NamedTuple):
    """Tokens in a form that can be pickled: token `i` is `data[offsets[i]:offsets[i + 1]]`.

    An integer is the 8 bytes of an int64.
    """

    data: Array
    offsets: Array
    nulls: None = None  # never set, but saved pickles have three fields

    @classmethod
    def of(cls, column: Column) -> Packed:
        """A copy of the values of a column of strings or int64."""
        return cls(*spans.join(as_byte_strings(column).values))

    def column(self) -> Column:
        """The tokens as byte strings."""
        offsets = np.require(self.offsets, None, "A")  # an unpickled array may not be aligned
        strings = spans.spans_in(self.data, offsets[:-1], offsets[1:])
        return Column("bytes", strings, owners=self.data)

    def unpack(self, integers: bool) -> list[Token]:
        """The tokens as Python objects."""
        values = self.data.view(np.int64) if integers else plain_values(self.column())
        tokens: list[Token] = values.tolist()
        return tokens


def flat_values(column: Column) -> Array:
    """The values in one dimension, laid out as native code needs them."""
    values, flags = column.values, column.values.flags
    return (values if flags.c_contiguous and flags.aligned else values.copy()).reshape(-1)


def as_byte_strings(column: Column) -> Column:
    """A row for each value of a column of strings or int64. An integer is its 8 bytes."""
    values = flat_values(column)
    if column.is_spans:
        return Column("bytes", values, owners=column.owners)
    return Column("bytes", spans.spans_of_rows(values), owners=values)


def with_ids(tokens: Column, ids: Array) -> Column:
    """A column of the same shape, with an id for each token, and 0 under null rows."""
    ids = ids.reshape(tokens.values.shape)
    if tokens.valid is not None and not tokens.splits:
        ids[~tokens.valid] = 0
    return Column("int64", ids, tokens.splits, tokens.valid)


def is_column(data: object) -> bool:
    """Whether this is one column in memory, rather than a table, a value or a stream."""
    if isinstance(data, list | tuple | range | Ragged):
        return True
    if isinstance(data, np.ndarray | np.generic):
        return data.ndim > 0 and data.dtype.names is None
    # Asked of the type: a pandas Series offers its index labels as attributes.
    kind = type(data)
    if hasattr(kind, "columns") or hasattr(kind, "__dask_graph__"):
        return False
    return any(
        hasattr(kind, name) for name in ("__array__", "__arrow_c_array__", "__arrow_c_stream__")
    )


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


def is_missing(value: object) -> bool:
    """Whether this is a null, or the NaN with which pandas marks missing text."""
    return from_python.is_null(value) or (isinstance(value, float) and value != value)


def token_column(data: object, integers: bool | None) -> Column:
    """A user's column as strings or int64; with `integers=None`, as whichever comes first.

    Rows that are lists stay lists, even if they happen to have one length.
    """
    require_column(data)
    data = from_any.sliceable(data)
    found = from_any.leaf_parts(data)
    wanted = "an integer" if integers else "a string"
    if found is None:
        raise RowError(f"expected {wanted}, but got a struct")
    # Python values come as one part for each type, in order of first appearance.
    parts = [part for part in found if first_valid_position(part.column) is not None]
    first = next((part.column for part in parts if not _is_all_nan(part.column)), None)
    if integers is None:
        integers = first is not None and not first.is_spans
    are_lists = first is not None and bool(first.shape)
    checked = []
    for part in found:
        try:
            if len(found) > 1 and (are_lists or not integers) and _is_all_nan(part.column):
                continue
            if are_lists and part.column.dtype and not part.column.shape:
                value = shown(value_at(part.column, 0))
                raise RowError(f"expected a list, as in the rows before, but got {value}")
            if first is not None and part.column.shape and not are_lists:
                raise RowError(f"expected {wanted}, but got a list")
            checked.append(Part(part.rows, as_tokens(part.column, integers)))
        except RowError as error:
            raise RowError(error.problem, part.row(error.row)) from None
    column = as_tokens(from_python.unified(checked, len(data)), integers)
    return from_any.with_declared_shape(column, data)


def as_tokens(column: Column, integers: bool) -> Column:
    """The column as int64 or as strings. Raises RowError for a value that is not one."""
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
    values = column.values if column.valid is None else column.values[column.valid]
    return bool(np.isnan(values).all())


def _exact_integers(column: Column) -> Column:
    """A float passes only if it is whole, and too small to have been rounded."""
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
    """The value at a position of the flattened values, for an error message."""
    one = column.values.flat[position : position + 1]
    if column.is_spans:
        return readable(spans.to_objects(one, False)[0])
    return one[0] if one.dtype.kind in "mM" else one.item()


def shown(value: object) -> str:
    """A value as an error message gives it."""
    return _abridger.repr(value)


def shown_token(token: Token | None) -> str:
    """A token as an error message gives it."""
    return shown(readable(token) if isinstance(token, bytes) else token)


def readable(token: bytes) -> str | bytes:
    """A token as a str, unless it is not UTF-8."""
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
    """The two halves of a SipHash key. As in Keras, one integer serves as both."""
    if salt is None:
        return None
    halves = salt if isinstance(salt, Sequence) else [salt, salt]
    if len(halves) != 2:
        raise ValueError(f"salt must be one integer or two, not {shown(salt)}")
    return [within("salt", half, INT64) for half in halves]


def unsigned_salt(salt: list[int] | None) -> list[int] | None:
    """The key as native code takes it."""
    return salt and [half % 2**64 for half in salt]
