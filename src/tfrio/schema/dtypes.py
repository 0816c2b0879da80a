"""The dtypes that a feature can have. They go by NumPy's names, plus "string" and "bytes"."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import numpy as np

from tfrio._core.spans import SPAN

# What a record holds under a key. The three lists have their field numbers in Feature.
ABSENT, BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND = range(5)
WIRE_DTYPES = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}

INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
TEXT = ("string", "bytes")
# Only ever the type of an input, held as text until a schema says what to store.
DECIMAL = "decimal"

_NAMES = (*INTEGERS, *FLOATS, *COMPLEX, *TEXT)
_TIME = re.compile(r"(datetime64|timedelta64|date64|time)\[(D|s|ms|us|ns)(?:, *([^\]]+))?\]")
_UNITS = ("D", "s", "ms", "us", "ns")
_ALIASES = {"str": "string", "int": "int64", "float": "float32", "date": "datetime64[D]"}


def parse(dtype: Any) -> str:
    """Return our name for a dtype given as a name, a NumPy dtype or a Python type."""
    if isinstance(dtype, type) and dtype in (str, bytes, int, float):
        dtype = dtype.__name__
    if not isinstance(dtype, str):
        with contextlib.suppress(TypeError):
            if found := name_of(np.dtype(getattr(dtype, "as_numpy_dtype", dtype))):
                return found
    elif (name := _ALIASES.get(dtype, dtype)) in _NAMES:
        return name
    elif is_time(name):
        family, unit, zone = time_parts(name)
        # Only a date counts days, and only a timestamp has a zone.
        if not (zone and unit == "D") if family == "datetime64" else not zone and unit != "D":
            return time_name(family, unit, zone)
    raise ValueError(
        f"unknown dtype {dtype!r}; use one of {', '.join(_NAMES)}, "
        "or a time such as datetime64[D], datetime64[us, UTC] or timedelta64[ms]"
    )


@functools.lru_cache(256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """Return our name for a NumPy dtype, or None if it has none."""
    if dtype.kind in "UT":
        return "string"
    if dtype.kind == "S":
        return "bytes"
    if dtype.kind in "mM":
        unit = np.datetime_data(dtype)[0]
        if unit in ("ps", "fs", "as") or (dtype.kind == "m" and unit in "YM"):
            return None
        if unit not in _UNITS[1:]:
            unit = "D" if dtype.kind == "M" and unit in "YMWD" else "s"
        return f"{'datetime64' if dtype.kind == 'M' else 'timedelta64'}[{unit}]"
    return dtype.name if dtype.name in _NAMES else None


def is_time(name: str) -> bool:
    """Return whether this is a date, a timestamp, a time of day or a duration."""
    return name[-1:] == "]" and _TIME.fullmatch(name) is not None


def time_parts(name: str) -> tuple[str, str, str | None]:
    """Split a time dtype into its family, unit and zone."""
    match = _TIME.fullmatch(name)
    assert match is not None
    return match[1], match[2], match[3]


def time_name(family: str, unit: str, zone: str | None = None) -> str:
    """Join a family, a unit and a zone into a time dtype."""
    return f"{family}[{unit}]" if zone is None else f"{family}[{unit}, {zone}]"


@functools.lru_cache(256)
def storage(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype that holds a column's values."""
    if name in (*TEXT, DECIMAL):
        return SPAN
    if name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError as e:
            raise ImportError("NumPy needs a package for bfloat16: pip install ml_dtypes") from e
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if is_time(name):
        family, unit, _ = time_parts(name)
        return np.dtype(f"{'M' if family.startswith('date') else 'm'}8[{unit}]")
    return np.dtype(name)


def kind_of(name: str) -> int:
    """Return the kind of list that stores values of this dtype by default."""
    return BYTES_LIST if name in TEXT else FLOAT_LIST if name in FLOATS else INT64_LIST


def as_stored(name: str | None, encoding: str | None) -> str | None:
    """Return the dtype that values are read back as: float64 is rounded unless it is encoded."""
    return "float32" if name == "float64" and not encoding else name


def promote(first: str, second: str) -> str | None:
    """Return the dtype that one Example feature has for values of both, or None."""
    both = {first, second}
    if first == second:
        return first
    if both <= set(TEXT):
        return "bytes"
    if both <= set(INTEGERS):
        common = np.promote_types(first, second)
        return "int64" if common.kind == "f" else common.name
    if both <= {*INTEGERS, *FLOATS}:
        return "float32"
    return None


def widen(first: str, second: str) -> str | None:
    """Return a dtype in which values of both can be compared or held in memory, or None."""
    if is_time(first) and is_time(second):
        family, unit, zone = time_parts(first)
        other_family, other_unit, other_zone = time_parts(second)
        if family != other_family or (zone is None) != (other_zone is None):
            return None
        unit = max(unit, other_unit, key=_UNITS.index)
        return time_name(family, unit, zone if zone == other_zone else "UTC")
    if {first, second} <= {*INTEGERS, *FLOATS, *COMPLEX} - {"bfloat16"}:
        return np.promote_types(first, second).name
    return promote(first, second)
