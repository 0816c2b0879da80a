"""A flat run of values, checked and laid out as the core takes it.

The run is a list, a one-dimensional NumPy array or an Arrow array. A `RowError` from here counts
from the start of the run.
"""

from __future__ import annotations

import reprlib
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tfrio._core.tokenize import pack
from tfrio.errors import RowError
from tfrio.schema.ragged import Array

INT64 = range(-(2**63), 2**63)

_abridger = reprlib.Repr()
_abridger.maxstring = _abridger.maxother = 80


class Packed(NamedTuple):
    """Values end to end: value `i` is `data[offsets[i]:offsets[i + 1]]`.

    An integer is the 8 bytes of an int64. `nulls` is None unless at least one value is null.
    """

    data: Array
    offsets: Array
    nulls: Array | None = None

    def part(self, start: int, stop: int) -> Packed:
        """A range of the values, without a copy."""
        nulls = None if self.nulls is None else self.nulls[start:stop]
        return Packed(self.data, self.offsets[start : stop + 1], nulls)

    def item(self, index: int) -> bytes:
        """The bytes of one value."""
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def items(self) -> list[bytes]:
        """The bytes of each value."""
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]


def shown(value: Any) -> str:
    """A value as an error message gives it."""
    plain = isinstance(value, np.generic) and value.dtype.kind not in "mM"
    return _abridger.repr(value.item() if plain else value)


def readable(token: bytes) -> str | bytes:
    """A token as a str, unless it is not UTF-8."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return token


def is_null(value: Any) -> bool:
    """Whether this is None or one of its NumPy and pandas counterparts. NaN is not."""
    if value is None or value is np.ma.masked:
        return True
    pandas = sys.modules.get("pandas")
    return pandas is not None and value is getattr(pandas, "NA", None)


def is_nan(value: Any) -> bool:
    """Whether this is a NaN of any float type."""
    return isinstance(value, float | np.floating) and bool(value != value)


def if_any(nulls: Array) -> Array | None:
    """The flags, or None if none is set."""
    return np.ascontiguousarray(nulls) if nulls.any() else None


def arrow_nulls(array: Any) -> Array | None:
    """The null flags of an Arrow array, if it has any nulls."""
    if not array.null_count:
        return None
    validity = array.buffers()[0]
    if validity is None:
        return np.ones(len(array), bool)
    skip, first = divmod(array.offset, 8)
    valid = np.frombuffer(validity, np.uint8)[skip:]
    bits = np.unpackbits(valid, count=first + len(array), bitorder="little")
    nulls: Array = bits[first:] == 0
    return nulls


def _arrow_values(array: Any, dtype: Any, extra: int = 0) -> Array:
    # Array.to_numpy would import pandas, and turn integers with nulls into floats.
    start = array.offset * np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array) + extra, start)


def _nulls_or_error(array: Any, wanted: str) -> list[None]:
    """An Arrow array of the wrong type is still usable if it holds no values."""
    if array.null_count == len(array):
        return [None] * len(array)
    nulls = arrow_nulls(array)
    row = 0 if nulls is None else int(nulls.argmin())
    raise RowError(f"expected {wanted}, but got {shown(array[row].as_py())} ({array.type})", row)


def _wrong(value: Any, wanted: str, row: int) -> RowError:
    return RowError(f"expected {wanted}, but got {shown(value)} ({type(value).__name__})", row)


def strings(values: Any) -> Packed:
    """Pack str and bytes values. NaN is null, since pandas marks missing text with it."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind in "USOT":
            values = values.tolist()
        else:
            nulls = np.ma.getmaskarray(values)
            if values.dtype.kind == "f":
                nulls = nulls | np.isnan(np.asarray(values))
            if not nulls.all():
                row = int(nulls.argmin())
                raise _wrong(values[row], "a string", row)
            values = [None] * len(values)
    if not isinstance(values, list):
        return _arrow_strings(values)
    data, offsets, flags = pack(values)
    if not flags.any():
        return Packed(data, offsets)
    for row in np.flatnonzero(flags == 2).tolist():
        value = values[row]
        if isinstance(value, str):
            raise RowError(f"{shown(value)} has a lone surrogate, so it has no UTF-8 form", row)
        if not (is_null(value) or is_nan(value)):
            raise _wrong(value, "a string", row)
    return Packed(data, offsets, flags != 0)


def _arrow_strings(array: Any) -> Packed:
    import pyarrow as pa

    if array.type in (pa.string_view(), pa.binary_view()) or pa.types.is_fixed_size_binary(
        array.type
    ):
        array = array.cast(pa.large_binary())
    large = array.type in (pa.large_string(), pa.large_binary())
    if not len(array) or not (large or array.type in (pa.string(), pa.binary())):
        return strings(_nulls_or_error(array, "a string"))
    offsets = _arrow_values(array, np.int64 if large else np.int32, extra=1)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
    return Packed(data, np.require(offsets, np.int64, ["C", "A"]), arrow_nulls(array))


def integers(values: Any) -> Packed:
    """Pack integers. A float passes only if it is whole and too small to have been rounded."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, list):
        numbers, nulls = _listed_integers(values)
    elif isinstance(values, np.ndarray):
        nulls = if_any(np.ma.getmaskarray(values)) if np.ma.isMaskedArray(values) else None
        numbers = _exact(np.asarray(values), nulls)
    else:
        import pyarrow as pa

        kind = values.type
        if not len(values) or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return integers(_nulls_or_error(values, "an integer"))
        letter = "f" if pa.types.is_floating(kind) else "u" if str(kind)[0] == "u" else "i"
        nulls = arrow_nulls(values)
        numbers = _exact(_arrow_values(values, f"{letter}{kind.bit_width // 8}"), nulls)
    data = np.require(numbers, np.int64, ["C", "A"]).view(np.uint8)
    return Packed(data, np.arange(0, len(data) + 1, 8, dtype=np.int64), nulls)


def _exact(numbers: Array, nulls: Array | None) -> Array:
    """Check that an array converts to int64 without loss."""
    kind = numbers.dtype.kind
    if kind not in "iuf":
        if len(numbers) and (nulls is None or not nulls.all()):
            row = 0 if nulls is None else int(nulls.argmin())
            raise _wrong(numbers[row], "an integer", row)
        return np.zeros(len(numbers), np.int64)
    if np.can_cast(numbers.dtype, np.int64):
        return numbers
    if nulls is not None:
        numbers = np.where(nulls, 0, numbers)
    if kind == "u":
        good = numbers < INT64.stop
    else:
        good = (np.abs(numbers) < _whole_limit(numbers.dtype)) & (numbers == np.trunc(numbers))
    if not good.all():
        row = int(good.argmin())
        raise _inexact(numbers[row], row)
    return numbers


def _whole_limit(dtype: Any) -> int:
    """The size from which a float of this type stands for more than one integer."""
    return 1 << min(int(np.finfo(dtype).nmant) + 1, 63)


def _inexact(value: Any, row: int) -> RowError:
    if isinstance(value, int | np.integer):
        problem = "does not fit in int64"
    elif is_nan(value):
        problem = "is not an integer; for missing values use None or pandas' Int64 dtype"
    elif float(value).is_integer():
        problem = "is a float so large that it may have been rounded; use an integer type"
    else:
        problem = "is not a whole number"
    return RowError(f"{shown(value)} {problem}", row)


def _listed_integers(values: list[Any]) -> tuple[Array, Array | None]:
    if set(map(type, values)) <= {int, np.int64, np.int32}:
        try:
            return np.array(values, np.int64), None
        except OverflowError:
            pass  # The loop below finds the row.
    numbers = [0] * len(values)
    nulls = np.zeros(len(values), bool)
    for row, value in enumerate(values):
        if isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64):
            if int(value) not in INT64:
                raise _inexact(value, row)
        elif isinstance(value, float | np.floating):
            limit = _whole_limit(value.dtype if isinstance(value, np.floating) else float)
            if not (float(value).is_integer() and abs(float(value)) < limit):
                raise _inexact(value, row)
        elif is_null(value):
            nulls[row] = True
            continue
        else:
            raise _wrong(value, "an integer", row)
        numbers[row] = int(value)
    return np.array(numbers, np.int64), if_any(nulls)
