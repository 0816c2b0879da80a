"""The figures that a pass gives: of one feature, and of them all."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio.display import values as words
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.stats.sketches import Frequent, Moments, Points

Number: TypeAlias = "int | float | np.datetime64 | np.timedelta64"
Value: TypeAlias = "Number | str | bytes"

FORMAT, VERSION = "tfrio.stats", 1
QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
BINS = 20
TOP_VALUES = 20
LONGEST_VALUE = 120  # in bytes; only the start of a longer one is kept


class Histogram(NamedTuple):
    """`counts[i]` values lie from `edges[i]` up to `edges[i + 1]`, which the last bin includes."""

    edges: list[Number]
    counts: list[int]


class Sizes(NamedTuple):
    """The sizes of text values, in bytes."""

    min: int
    max: int
    mean: float


def bin_edges(low: float, high: float) -> list[int] | list[float]:
    """The edges of up to `BINS` equal bins. Bins of integers each hold equally many integers."""
    if isinstance(low, int) and isinstance(high, int):
        step = (high - low) // BINS + 1
        return [*range(low, high + 1, step), high]
    inner = (low * (1 - n / BINS) + high * (n / BINS) for n in range(1, BINS))  # cannot overflow
    return [low, *sorted({edge for edge in inner if low < edge < high}), high]


def _time(ticks: float, dtype: np.dtype[np.generic]) -> Number:
    time: Number = np.array([ticks], np.int64).view(dtype)[0]
    return time


class Distribution:
    """Finite numbers or times: their range, mean, deviation, quantiles and histogram."""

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
        """A point's value as users know it."""
        return _time(number, dtypes.storage(self.dtype)) if dtypes.is_time(self.dtype) else number

    @property
    def quantiles(self) -> dict[float, Number]:
        """For each of a few shares, the smallest value that so many do not exceed."""
        return {share: self.typed(self.points.quantile(share)) for share in QUANTILES}

    def counts_between(self, edges: list[int] | list[float]) -> list[int]:
        """The values in each bin. Those beyond the edges count in the first and the last."""
        points = self.points
        limits: Array = np.array(edges[1:-1], object if isinstance(edges[0], int) else np.float64)
        counts: list[int] = np.diff([0, *points.count_below(limits), self.moments.size]).tolist()
        return counts

    @property
    def histogram(self) -> Histogram:
        """Up to 20 equal bins from the least value to the greatest."""
        edges = bin_edges(self.moments.low, self.moments.high)
        return Histogram(list(map(self.typed, edges)), self.counts_between(edges))

    def to_dict(self) -> dict[str, object]:
        """As JSON can hold it."""
        edges, counts = self.histogram
        return {
            **{name: words.as_json(getattr(self, name)) for name in ("min", "max", "mean", "std")},
            "quantiles": {str(share): words.as_json(v) for share, v in self.quantiles.items()},
            "histogram": {"edges": words.as_json(edges), "counts": counts},
        }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureStats:
    """One feature. The items of lists and tensors are pooled. What does not apply is None.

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
        if (table := self._frequent) is not None:
            labels = [_label(data, self.feature.dtype == "string") for data in table.labels]
            return Frequencies(table.hashes.tolist(), labels, table.counts.tolist(), table.error)
        numbers = self.numbers
        if numbers is None or not numbers.points.is_exact or numbers.dtype not in dtypes.INTEGERS:
            return None
        keys = numbers.points.values.tolist()
        values = list(map(bool, keys)) if numbers.dtype == "bool" else keys
        return Frequencies(keys, values, numbers.points.counts.tolist(), 0)

    @property
    def top(self) -> list[tuple[Value, int]] | None:
        """The 20 most frequent values with their counts: of text, and of integers that are few."""
        if (kept := self.frequencies) is None:
            return None
        pairs = sorted(zip(kept.values, kept.counts), key=lambda pair: (-pair[1], pair[0]))
        return pairs[:TOP_VALUES]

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
        """As JSON can hold it, without what does not apply."""
        feature, top = self.feature, self.top
        counts = ("count", "nulls", "num_values", "nans", "infinities", "zeros", "distinct")
        optional = {
            **{name: getattr(self, name) for name in counts},
            **(self.numbers.to_dict() if self.numbers else {}),
            "top": [{"value": words.as_json(v), "count": n} for v, n in top] if top else None,
            "lengths": self.lengths and self.lengths.to_dict(),
            "sizes": self.sizes and self.sizes._asdict(),
        }
        return {
            "dtype": feature.dtype,
            "shape": None if feature.shape is None else list(feature.shape),
            "sequence": feature.sequence,
            **{name: value for name, value in optional.items() if value is not None},
            "approximate": list(self.approximate),
        }


class Frequencies(NamedTuple):
    """Values and their counts, which are too low by at most `error`. Keys identify the values."""

    keys: list[int]
    values: Sequence[Value]
    counts: list[int]
    error: int


def _label(data: bytes, is_text: bool) -> str | bytes:
    if len(data) > LONGEST_VALUE:
        start = data[:LONGEST_VALUE]
        return start.decode(errors="ignore") + "…" if is_text else start + b"..."
    return data.decode(errors="replace") if is_text else data


class Summary(Mapping[str, FeatureStats]):
    """The statistics of each feature, by name.

    Attributes:
        num_records: The records that were read.
        files: The files that they came from.
        is_view: Whether they are only some of those files' records.
    """

    def __init__(
        self, features: Mapping[str, FeatureStats], records: int, files: list[str], is_view: bool
    ) -> None:
        self._features, self.num_records, self.files = features, records, files
        self.is_view = is_view

    def __getitem__(self, name: str) -> FeatureStats:
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def to_dict(self) -> dict[str, object]:
        """Everything, as plain values that `json.dumps` takes."""
        features = {name: feature.to_dict() for name, feature in self.items()}
        document = {"format": FORMAT, "version": VERSION, "num_records": self.num_records}
        return {**document, "features": features}
