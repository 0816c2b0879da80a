"""Hold one feature's statistics, and find what has changed since earlier ones.

A change in a share or a distribution is reported only if chance is unlikely to explain it, so that
two samples of one source compare as unchanged however small they are.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tfrio.display import values as words
from tfrio.display.values import Number, Value
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.merge import meaning_conflict
from tfrio.schema.ragged import Array
from tfrio.stats.sketches import Frequent, Moments, Points

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
BINS = 20
TOP_VALUES = 20
LONGEST_VALUE = 120  # in bytes; only the start of a longer one is kept

Kind: TypeAlias = Literal["lost", "type", "gained", "nulls", "nans", "drift", "lengths"]

_STRUCTURAL = ("lost", "type", "gained")  # in the order in which they are listed
_DEVIATIONS = 3.5  # a difference of this many standard errors arises once in 2,000 tries
_KOLMOGOROV = 2.04  # the same for the greatest distance between two distribution functions
_LEAST_RATE_CHANGE = 0.01


class Histogram(NamedTuple):
    """Count the values from `edges[i]` up to `edges[i + 1]`, which only the last bin includes."""

    edges: list[Number]
    counts: list[int]


class Sizes(NamedTuple):
    """Summarize the sizes of text values, in bytes."""

    min: int
    max: int
    mean: float


def bin_edges(low: float, high: float) -> list[int] | list[float]:
    """Return the edges of up to `BINS` equal bins. Bins of integers hold equally many each."""
    if isinstance(low, int) and isinstance(high, int):
        step = (high - low) // BINS + 1
        return [*range(low, high + 1, step), high]
    inner = (low * (1 - n / BINS) + high * (n / BINS) for n in range(1, BINS))  # cannot overflow
    return [low, *sorted({edge for edge in inner if low < edge < high}), high]


def _time(ticks: float, dtype: np.dtype[np.generic]) -> Number:
    time: Number = np.array([ticks], np.int64).view(dtype)[0]
    return time


class Distribution:
    """Summarize finite numbers or times: range, mean, deviation, quantiles and histogram."""

    def __init__(self, dtype: str, moments: Moments, points: Points) -> None:
        self.dtype, self.moments, self.points = dtype, moments, points
        self.min, self.max = self.typed(moments.low), self.typed(moments.high)
        self.mean: Number = float(moments.mean)
        self.std: Number = moments.std
        if dtypes.is_time(dtype):
            unit = np.dtype(f"m8[{dtypes.time_parts(dtype)[1]}]")
            self.mean = self.typed(round(moments.mean))
            self.std = _time(min(round(moments.std), 2**63 - 1), unit)

    def __repr__(self) -> str:
        return f"<from {self.min} to {self.max}, mean {self.mean}, std {self.std}>"

    def typed(self, number: float) -> Number:
        """Convert a stored number to the feature's type, if that is a time."""
        return _time(number, dtypes.storage(self.dtype)) if dtypes.is_time(self.dtype) else number

    @property
    def quantiles(self) -> dict[float, Number]:
        """For each of a few shares, the smallest value that so many do not exceed."""
        return {share: self.typed(self.points.quantile(share)) for share in QUANTILES}

    def counts_between(self, edges: list[int] | list[float]) -> list[int]:
        """Count the values in each bin. Those beyond the edges go in the first and last."""
        limits: Array = np.array(edges[1:-1], object if isinstance(edges[0], int) else np.float64)
        return list(map(int, np.diff([0, *self.points.count_below(limits), self.moments.size])))

    @property
    def histogram(self) -> Histogram:
        """Up to 20 equal bins from the least value to the greatest."""
        edges = bin_edges(self.moments.low, self.moments.high)
        return Histogram(list(map(self.typed, edges)), self.counts_between(edges))

    def to_dict(self) -> dict[str, object]:
        """Return the figures as plain values for JSON."""
        figures = {name: getattr(self, name) for name in ("min", "max", "mean", "std")}
        quantiles = {str(share): value for share, value in self.quantiles.items()}
        figures |= {"quantiles": quantiles, "histogram": self.histogram._asdict()}
        return {name: words.as_json(figure) for name, figure in figures.items()}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureStats:
    """Summarize one feature. Items of lists and tensors are pooled; what does not apply is None.

    The range, mean, deviation, quantiles and histogram are those of the finite values.

    Attributes:
        feature: Its type and shape.
        count: The records in which it is not null.
        nulls: The other records.
        num_values: The values in all the records.
        nans: How many of those are NaN or NaT.
        infinities: How many are infinite.
        zeros: How many are zero or false.
        distinct: The number of different values, for text, integers and times.
        lengths: The lengths of lists, with `min`, `max`, `mean`, `std`, `quantiles`, `histogram`.
        sizes: The sizes of text values in bytes, with `min`, `max` and `mean`.
        numbers: The distribution from which `min` to `histogram` are taken.
        dimensions: With `by_dimension`, the same for each position of the last axis.
    """

    feature: Feature
    count: int
    nulls: int
    num_values: int
    nans: int
    infinities: int
    zeros: int
    distinct: int | None
    lengths: Distribution | None
    sizes: Sizes | None
    numbers: Distribution | None
    _frequent: Frequent | None
    _distinct_is_exact: bool
    dimensions: list[FeatureStats] | None = None

    def __repr__(self) -> str:
        names = ("count", "nulls", "nans", "min", "max", "mean", "std", "distinct", "lengths")
        facts = (f"{n}={value}" for n in names if (value := getattr(self, n)) is not None)
        return f"<tfrio.FeatureStats: {self.feature.dtype}, {', '.join(facts)}>"

    @property
    def min(self) -> Number | None:
        """The least value."""
        return self.numbers.min if self.numbers else None

    @property
    def max(self) -> Number | None:
        """The greatest value."""
        return self.numbers.max if self.numbers else None

    @property
    def mean(self) -> Number | None:
        """The mean."""
        return self.numbers.mean if self.numbers else None

    @property
    def std(self) -> Number | None:
        """The standard deviation, as `numpy.std` gives it."""
        return self.numbers.std if self.numbers else None

    @property
    def quantiles(self) -> dict[float, Number] | None:
        """The values at 0.01, 0.05, 0.25, 0.5, 0.75, 0.95 and 0.99, without interpolation."""
        return self.numbers.quantiles if self.numbers else None

    @property
    def histogram(self) -> Histogram | None:
        """The `edges` and `counts` of up to 20 equal bins."""
        return self.numbers.histogram if self.numbers else None

    @functools.cached_property
    def frequencies(self) -> Frequencies | None:
        """Every value whose count is kept."""
        values: Iterable[Value]
        numbers, table = self.numbers, self._frequent
        if table is not None:
            keys, counts, error = table.hashes.tolist(), table.counts, table.error
            values = (_label(data, self.feature.dtype == "string") for data in table.labels)
        elif numbers and numbers.points.is_exact and numbers.dtype in dtypes.INTEGERS:
            keys, counts, error = numbers.points.values.tolist(), numbers.points.counts, 0
            values = map(bool, keys) if numbers.dtype == "bool" else keys
        else:
            return None
        return Frequencies(dict(zip(keys, values)), dict(zip(keys, counts.tolist())), error)

    @property
    def top(self) -> list[tuple[Value, int]] | None:
        """The 20 most frequent values with their counts: of text, and of integers that are few."""
        if (kept := self.frequencies) is None:
            return None
        pairs = zip(kept.values.values(), kept.counts.values())
        return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:TOP_VALUES]

    @property
    def approximate(self) -> tuple[str, ...]:
        """The names of the figures that are estimates. All the others are exact."""
        names = [] if self._distinct_is_exact else ["distinct"]
        if self._frequent is not None and self._frequent.error:
            names.append("top")
        for prefix, numbers in (("", self.numbers), ("lengths.", self.lengths)):
            if numbers is not None and not numbers.points.is_exact:
                names += [f"{prefix}quantiles", f"{prefix}histogram"]
        return tuple(names)

    def to_dict(self) -> dict[str, object]:
        """Return the figures that apply, as plain values for JSON."""
        feature, top = self.feature, self.top
        counts = ("count", "nulls", "num_values", "nans", "infinities", "zeros", "distinct")
        optional = {
            **{name: getattr(self, name) for name in counts},
            **(self.numbers.to_dict() if self.numbers else {}),
            "top": [{"value": words.as_json(v), "count": n} for v, n in top] if top else None,
            "lengths": self.lengths and self.lengths.to_dict(),
            "sizes": self.sizes and self.sizes._asdict(),
            "dimensions": [each.to_dict() for each in self.dimensions or ()] or None,
        }
        return {
            "dtype": feature.dtype,
            "shape": None if feature.shape is None else list(feature.shape),
            "sequence": feature.sequence,
            **{name: value for name, value in optional.items() if value is not None},
            "approximate": list(self.approximate),
        }


class Frequencies(NamedTuple):
    """Map keys to values, and to their counts, which are too low by at most `error`."""

    values: dict[int, Value]
    counts: dict[int, int]
    error: int


def _label(data: bytes, is_text: bool) -> str | bytes:
    if len(data) > LONGEST_VALUE:
        start = data[:LONGEST_VALUE]
        return start.decode(errors="ignore") + "…" if is_text else start + b"..."
    return data.decode(errors="replace") if is_text else data


@dataclasses.dataclass(frozen=True)
class Change:
    """Describe one way in which a feature has changed.

    Attributes:
        feature: Its name.
        kind: "lost", "type", "gained", "nulls", "nans", "drift" or "lengths".
        score: From 0 to 1. It is 1 for the first three kinds, and otherwise about the share of the
            values that would have to change to undo it.
        message: The change in words.
    """

    feature: str
    kind: Kind
    score: float
    message: str

    def __str__(self) -> str:
        return f"{words.printable(self.feature)}: {self.message}"


def _is_beyond_chance(first: int, of_first: int, second: int, of_second: int) -> bool:
    """Return whether two counts, each out of a total, show different rates."""
    pooled = (first + second) / (of_first + of_second)
    error = math.sqrt(pooled * (1 - pooled) * (1 / of_first + 1 / of_second))
    return abs(first / of_first - second / of_second) > _DEVIATIONS * error


def _rate_change(now: int, of_now: int, then: int, of_then: int) -> tuple[float, str] | None:
    if not (of_now and of_then):
        return None
    change = abs(now / of_now - then / of_then)
    is_large = change >= _LEAST_RATE_CHANGE and _is_beyond_chance(now, of_now, then, of_then)
    if not (is_large or (now and not then)):  # a parser may fail on the very first
        return None
    return change, f"went from {words.percent(then, of_then)} to {words.percent(now, of_now)}"


def are_comparable(now: Distribution, then: Distribution) -> bool:
    """Return whether both are numbers, or both are times in one unit."""
    units = {str(dtypes.storage(d.dtype)) if dtypes.is_time(d.dtype) else "" for d in (now, then)}
    return len(units) == 1


def _shift(now: Distribution, then: Distribution, rows: tuple[int, int]) -> tuple[float, str]:
    """Return the Kolmogorov-Smirnov distance, or 0 if chance explains it."""
    points = [now.points, then.points]
    if now.dtype != then.dtype and {now.dtype, then.dtype} & {*dtypes.FLOATS}:
        # Or 0.1 would differ from 0.1 in another precision.
        with np.errstate(all="ignore"):
            points = [each._replace(values=each.values.astype(np.float32)) for each in points]
    limits = np.concatenate([each.values for each in points])
    first, second = (each.count_below(limits, True) / each.counts.sum() for each in points)
    distance = float(np.abs(first - second).max())
    # The values within one record are not independent.
    sizes = min(rows[0], now.moments.size), min(rows[1], then.moments.size)
    if distance <= _KOLMOGOROV * math.sqrt(1 / sizes[0] + 1 / sizes[1]):
        return 0, ""
    figures = (("mean", then.mean, now.mean), ("std", then.std, now.std))
    moves = (f"{name} {words.number(old)} to {words.number(new)}" for name, old, new in figures)
    return distance, ", ".join(moves)


def _turnover(now: FeatureStats, then: FeatureStats) -> tuple[float, str]:
    """Return the total variation distance, over the shares that changed beyond chance."""
    first, second = now.frequencies, then.frequencies
    assert first is not None and second is not None
    new, old, values = first.counts, second.counts, second.values | first.values
    slack = first.error / now.num_values + second.error / then.num_values
    moves = {}
    for key in values:
        pair = new.get(key, 0), now.num_values, old.get(key, 0), then.num_values
        move = pair[0] / pair[1] - pair[2] / pair[3]
        if abs(move) > slack and _is_beyond_chance(*pair):
            moves[key] = move
    if not moves:
        return 0, ""
    key = max(moves, key=lambda key: abs(moves[key]))
    before = words.percent(old.get(key, 0), then.num_values)
    after = words.percent(new.get(key, 0), now.num_values)
    # What these gained or lost on balance went to, or came from, all the other values.
    distance = (sum(map(abs, moves.values())) + abs(sum(moves.values()))) / 2
    label = words.label(values[key], now.feature)
    return min(distance, 1), f"{label} went from {before} to {after}"


def _drift(now: FeatureStats, then: FeatureStats) -> tuple[float, str]:
    rows = now.count, then.count
    if now.sizes and then.sizes:
        return _turnover(now, then)
    if not (now.numbers and then.numbers and are_comparable(now.numbers, then.numbers)):
        return 0, ""
    found = [_shift(now.numbers, then.numbers, rows)]
    if now.frequencies and then.frequencies and now.num_values == now.count:  # such as labels
        found.append(_turnover(now, then))
    return max(found, key=lambda each: round(each[0], 9))


def _changes(name: str, now: FeatureStats, then: FeatureStats, least: float) -> Iterator[Change]:
    old, new = (words.full_type(each.feature) for each in (then, now))
    if old != new:
        yield Change(name, "type", 1.0, f"the type changed from {old} to {new}")
    elif conflict := meaning_conflict(then.feature, now.feature):
        yield Change(name, "type", 1.0, conflict)
    totals = now.count + now.nulls, then.count + then.nulls
    if found := _rate_change(now.nulls, totals[0], then.nulls, totals[1]):
        yield Change(name, "nulls", found[0], f"nulls {found[1]}")
    bad = now.nans + now.infinities, then.nans + then.infinities
    if found := _rate_change(bad[0], now.num_values, bad[1], then.num_values):
        yield Change(name, "nans", found[0], f"NaNs and infinities {found[1]}")
    distance, how = _drift(now, then)
    if distance and distance >= least:
        yield Change(name, "drift", distance, f"the values drifted by {distance:.2f}: {how}")
    if now.lengths and then.lengths and (old == new or None in (now.feature.shape or ())):
        distance, how = _shift(now.lengths, then.lengths, (now.count, then.count))
        if distance and distance >= least:
            yield Change(name, "lengths", distance, f"the lengths drifted by {distance:.2f}: {how}")


def changes_between(
    now: Mapping[str, FeatureStats], before: Mapping[str, FeatureStats], threshold: float
) -> list[Change]:
    """List the changes, worst first."""
    changes = [Change(n, "lost", 1.0, "the feature is gone") for n in before if n not in now]
    for name, feature in now.items():
        if name in before:
            changes += _changes(name, feature, before[name], threshold)
            pairs = zip(feature.dimensions or (), before[name].dimensions or ())
            for position, pair in enumerate(pairs):
                found = _changes(f"{name}[{position}]", *pair, threshold)
                changes += (change for change in found if change.kind in ("nans", "drift"))
        else:
            changes.append(Change(name, "gained", 1.0, "the feature is new"))
    ranks = {kind: rank for rank, kind in enumerate(_STRUCTURAL)}
    return sorted(changes, key=lambda each: (ranks.get(each.kind, len(ranks)), -each.score))
