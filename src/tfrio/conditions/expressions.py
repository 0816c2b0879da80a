"""Compile a parsed condition to a pyarrow expression, with values in their feature's type."""

from __future__ import annotations

import datetime
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tfrio.conditions.parser import Condition, Name, Test, names_in
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, unknown_names

_COMPARE: dict[str, Callable[..., pc.Expression]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_PER_SECOND: dict[str, Fraction | int] = {
    "D": Fraction(1, 86400),
    "s": 1,
    "ms": 10**3,
    "us": 10**6,
    "ns": 10**9,
}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_FRACTION = re.compile(r"(?<=:[0-9]{2}:[0-9]{2})\.[0-9]{1,30}")


def _family(kind: pa.DataType) -> str:
    """Name a type's family. Features of one family can be compared with each other."""
    if re.match("(large_|fixed_size_)?(string|binary)(\\[|$)", str(kind)):
        return "text"
    if types.is_integer(kind) or types.is_floating(kind):
        return "number"
    return str(kind)


def _compare_integers(
    values: pc.Expression, kind: pa.DataType, sign: str, number: Fraction
) -> pc.Expression:
    """Compare integers exactly with any number: `x < 2.5` is `x < 3`; no uint8 equals 300."""
    limits = np.iinfo(str(kind))
    whole = math.ceil(number) if sign in ("<", ">=") else math.floor(number)
    if limits.min <= whole <= limits.max and (whole == number or sign not in ("==", "!=")):
        return _COMPARE[sign](values, pa.scalar(whole, kind))
    is_always_true = _COMPARE[sign](0, number) if sign not in ("==", "!=") else sign == "!="
    if is_always_true:  # but null for a null, as any comparison is
        return values >= pa.scalar(limits.min, kind)
    return values < pa.scalar(limits.min, kind)


def _compare_features(
    left: pc.Expression, kind: pa.DataType, sign: str, right: pc.Expression, other: pa.DataType
) -> pc.Expression:
    """Compare two features exactly. Arrow's own casts fail on an integer that they change."""
    compare, kinds = _COMPARE[sign], (kind, other)
    are_alike = any(all(map(test, kinds)) for test in (types.is_floating, types.is_signed_integer))
    if kind == other or are_alike or _family(kind) != "number":
        return compare(left, right)
    # Rounding keeps the order, so only values that tie as floats need the exact comparison.
    rounded = [side.cast(pa.float64(), safe=False) for side in (left, right)]
    is_tie = (rounded[0] == rounded[1]) & (pc.abs(rounded[0]) >= float(2**53))
    exact = [
        pc.if_else(is_tie, side if types.is_integer(each) else wide, pa.scalar(None)).cast(
            pa.decimal128(38)
        )
        for side, wide, each in zip((left, right), rounded, kinds)
    ]
    return pc.if_else(is_tie, compare(*exact), compare(*rounded))


def _rounded(number: Fraction, dtype: str) -> float:
    """Round as a feature's values were rounded, so that `x == 0.1` finds a float32 0.1."""
    wide = float(number) if abs(number) < 2**1023 else math.inf * (1 if number > 0 else -1)
    with np.errstate(all="ignore"):
        return float(dtypes.storage(dtype).type(wide))


def _ticks(name: str, text: str, kind: pa.DataType) -> Fraction:
    """Parse an ISO 8601 date or time as a count of the type's unit, in UTC by default."""
    digits = _FRACTION.search(text)  # apart, since Python keeps only microseconds
    whole = _FRACTION.sub("", text, count=1)
    try:
        moment = datetime.datetime.fromisoformat("1970-01-01T" * types.is_time(kind) + whole)
    except ValueError:
        example = "14:30:00" if types.is_time(kind) else "2024-03-31 or 2024-03-31T14:30"
        problem = f"the condition compares {name!r} with {text!r}"
        raise SchemaError(f"{problem}; write it as {example}") from None
    elapsed = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
    seconds = Fraction(elapsed // datetime.timedelta(microseconds=1), 10**6)
    seconds += Fraction(digits[0]) if digits else 0
    unit = getattr(kind, "unit", "D" if types.is_date32(kind) else "ms")
    return seconds * _PER_SECOND[unit]


def _operand(side: Name, kind: pa.DataType) -> tuple[pc.Expression, pa.DataType]:
    """Return the values of a feature or its lengths, in a form that Arrow can compare."""
    values = pc.field(side.name)
    if types.is_dictionary(kind):
        values, kind = values.cast(kind.value_type), kind.value_type
    if side.is_length and not types.is_null(kind):
        if re.match("(large_|fixed_size_)?list<", str(kind)):
            values = pc.list_value_length(values)
        elif _family(kind) == "text":
            values = (pc.utf8_length if "string" in str(kind) else pc.binary_length)(values)
        else:
            raise SchemaError(f"len() takes a list or text, but {side.name!r} is {kind}")
        return values.cast(pa.int64()), pa.int64()
    if types.is_float16(kind):  # for which Arrow has no comparisons
        return values.cast(pa.float32()), kind
    if types.is_decimal(kind):
        return values.cast(pa.string()).cast(pa.float64()), pa.float64()
    return values, kind


def _compile_test(test: Test, kinds: Mapping[str, pa.DataType], feature: Feature) -> pc.Expression:
    name, sign, value = test.left.name, test.operator, test.right
    values, kind = _operand(test.left, kinds[name])
    if sign == "null":
        return values.is_null()
    if types.is_null(kind):
        return values.cast(pa.bool_())
    if types.is_nested(kind):
        raise SchemaError(
            f"a condition compares single values, but {name!r} holds several; it can test "
            f"len({name}), or whether that is null"
        )
    if sign == "nan" and _family(kind) == "number":
        return values.is_nan()
    if sign == "true" and types.is_boolean(kind):
        return values
    if value is None:
        raise SchemaError(f"{name!r} is {kind}, so the condition must compare it with something")
    if value in (classes := feature.class_names or ()) and not test.left.is_length:
        value = Fraction(classes.index(value))
    if isinstance(value, Name):
        others, other = _operand(value, kinds[value.name])
        if _family(kind) == _family(other):
            return _compare_features(values, kind, sign, others, other)
        given = f"{value.name!r}, which is {other}"
    elif isinstance(value, str):
        if _family(kind) == "text":
            data = pa.scalar(value.encode(errors="surrogateescape"), pa.large_binary())
            return _COMPARE[sign](values.cast(data.type), data)
        if types.is_temporal(kind) and not types.is_duration(kind):
            stored = pa.int32() if kind.bit_width == 32 else pa.int64()
            return _compare_integers(values.cast(stored), stored, sign, _ticks(name, value, kind))
        given = f"the text {value!r}" + ", which is none of its classes" * bool(classes)
    else:
        if types.is_boolean(kind) or types.is_duration(kind):
            values, kind = values.cast(pa.int64()), pa.int64()
        if types.is_integer(kind):
            return _compare_integers(values, kind, sign, Fraction(value))
        if types.is_floating(kind):
            rounded = _rounded(Fraction(value), feature.dtype or f"float{kind.bit_width}")
            return _COMPARE[sign](values, pa.scalar(rounded, pa.float64()))
        given = "a number" + "; put the value in quotes" * (_family(kind) == "text")
    raise SchemaError(f"the condition compares {name!r}, which is {kind}, with {given}")


def check_names(condition: Condition, known: Collection[str]) -> None:
    """Refuse an unknown name, which is often text that has lost its quotes."""
    if missing := [name for name in names_in(condition) if name not in known]:
        raise SchemaError(f"{unknown_names('the condition', missing, known)}. Put text in quotes")


def to_expression(
    condition: Condition, kinds: Mapping[str, pa.DataType], features: Mapping[str, Feature]
) -> pc.Expression:
    """Compile a condition for columns of these types. Raise SchemaError if it does not fit them.

    `features` gives the class names and the precision of the columns that have them.
    """

    def compiled(term: Condition) -> pc.Expression:
        if isinstance(term, Test):
            return _compile_test(term, kinds, features.get(term.left.name) or Feature())
        terms = list(map(compiled, term.terms))
        if term.operator == "not":
            return ~terms[0]
        join = operator.and_ if term.operator == "and" else operator.or_
        while len(terms) > 1:  # as a balanced tree, since Arrow walks it by recursion
            terms = [*map(join, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
        return terms[0]

    check_names(condition, kinds)
    return compiled(condition)
