"""What has changed between two datasets, judged by their statistics.

A change in a share or a distribution is reported only if chance is unlikely to explain it, so that
two samples of one source compare as unchanged however small they are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from tfrio.display import values as words
from tfrio.schema import dtypes
from tfrio.stats import text
from tfrio.stats.figures import Distribution, FeatureStats, Summary

Kind: TypeAlias = Literal["lost", "type", "gained", "nulls", "nans", "drift", "lengths"]

_STRUCTURAL = ("lost", "type", "gained")  # in the order in which they are listed
_DEVIATIONS = 3.5  # a difference of this many standard errors arises once in 2,000 tries
_KOLMOGOROV = 2.04  # the same for the greatest distance between two distribution functions
_LEAST_RATE_CHANGE = 0.01


@dataclasses.dataclass(frozen=True)
class Change:
    """One way in which a feature has changed.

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
    """Whether two counts, each out of a total, show different rates."""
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
    return change, f"went from {text.percent(then, of_then)} to {text.percent(now, of_now)}"


def are_comparable(now: Distribution, then: Distribution) -> bool:
    """Whether both are numbers, or times in one unit."""
    kinds = {dtypes.storage(d.dtype) if dtypes.is_time(d.dtype) else "" for d in (now, then)}
    return len({str(kind) for kind in kinds}) == 1


def _shift(now: Distribution, then: Distribution, rows: tuple[int, int]) -> tuple[float, str]:
    """The Kolmogorov-Smirnov distance, or 0 if chance explains it."""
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
    moves = (f"{name} {text.number(old)} to {text.number(new)}" for name, old, new in figures)
    return distance, ", ".join(moves)


def _turnover(now: FeatureStats, then: FeatureStats) -> tuple[float, str]:
    """The total variation distance, over the values whose share has changed beyond chance."""
    first, second = now.frequencies, then.frequencies
    assert first is not None and second is not None
    new, old = dict(zip(first.keys, first.counts)), dict(zip(second.keys, second.counts))
    values = dict(zip([*second.keys, *first.keys], [*second.values, *first.values]))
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
    before, after = (
        text.percent(c.get(key, 0), f.num_values) for c, f in ((old, then), (new, now))
    )
    # What these gained or lost on balance went to, or came from, all the other values.
    distance = (sum(map(abs, moves.values())) + abs(sum(moves.values()))) / 2
    return min(distance, 1), f"{text.label(values[key], now.feature)} went from {before} to {after}"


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
    old, new = (text.full_type(each.feature) for each in (then, now))
    if old != new:
        yield Change(name, "type", 1.0, f"the type changed from {old} to {new}")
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


def _rank(change: Change) -> tuple[int, float]:
    is_structural = change.kind in _STRUCTURAL
    return _STRUCTURAL.index(change.kind) if is_structural else len(_STRUCTURAL), -change.score


def changes_between(now: Summary, before: Summary, threshold: float) -> list[Change]:
    """Worst first."""
    changes = [Change(n, "lost", 1.0, "the feature is gone") for n in before if n not in now]
    for name, feature in now.items():
        if name in before:
            changes += _changes(name, feature, before[name], threshold)
        else:
            changes.append(Change(name, "gained", 1.0, "the feature is new"))
    return sorted(changes, key=_rank)
