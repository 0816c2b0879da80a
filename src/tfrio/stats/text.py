"""Statistics in words and as a plain table."""

from __future__ import annotations

import numpy as np

from tfrio.display import tables
from tfrio.display import values as words
from tfrio.progress import readable_size
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.stats.figures import FeatureStats, Number, Summary, Value

_ESTIMATE = "~"
_SECONDS = {"days": 86400, "h": 3600, "min": 60, "s": 1}
_UNIT_SECONDS = {"D": 86400, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def number(value: Number | None) -> str:
    """A figure, with few enough digits to be read at a glance."""
    if value is None:
        return ""
    if isinstance(value, np.datetime64):
        return str(value)[:19].replace("T", " ").removesuffix(" 00:00:00")
    if isinstance(value, np.timedelta64):
        seconds = int(value.astype(np.int64)) * _UNIT_SECONDS[np.datetime_data(value.dtype)[0]]
        unit = next((unit for unit, size in _SECONDS.items() if abs(seconds) >= 2 * size), "s")
        return f"{number(seconds / _SECONDS[unit])} {unit}"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0:.4g}"


def percent(part: int, whole: int) -> str:
    """A share that reads 0% or 100% only if it is."""
    if part in (0, whole):
        return "100%" if part else "0%"
    share = 100 * part / whole
    return "<0.1%" if share < 0.1 else ">99.9%" if share > 99.9 else f"{share:.1f}%"


def label(value: Value, feature: Feature, width: int = 30, quote: bool = True) -> str:
    """One of a feature's top values, with its class's name if it has one."""
    names = feature.class_names or ()
    if type(value) is int and 0 <= value < len(names):
        return f"{value} ({words.abridged(names[value], width)})"
    if isinstance(value, bytes) and (kind := words.image_format(value)):
        return f"<{kind.upper()} image>"
    if isinstance(value, bytes) and value.endswith(b"...") and words.as_text(value) is None:
        return f"<{value[:4].hex(' ')} …>"  # cut short, so its size is not known
    return words.abridged(value, width, quote)


def full_type(feature: Feature) -> str:
    """The dtype, with the encoding and the shape unless they are the usual ones."""
    is_scalar = feature.shape == () and not feature.sequence
    return words.type_text(feature) + ("" if is_scalar else f" [{words.shape_text(feature)}]")


def _marked(stats: FeatureStats, figure: str) -> str:
    return _ESTIMATE * (figure in stats.approximate)


def _extent(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def remarks(stats: FeatureStats) -> list[tuple[str, str]]:
    """The figures that only some features have, and their names."""
    found = []
    if stats.nans:
        is_time = dtypes.is_time(str(stats.feature.dtype))
        found.append(("NaT" if is_time else "NaN", f"{stats.nans:,}"))
    if stats.infinities:
        found.append(("infinite", f"{stats.infinities:,}"))
    shape = stats.feature.shape
    if (lengths := stats.lengths) and (stats.feature.sequence or not shape or shape[0] is None):
        mean = f" (mean {number(lengths.mean)})" * (lengths.min != lengths.max)
        found.append(("length", _extent(number(lengths.min), number(lengths.max)) + mean))
    if stats.sizes:
        found.append(("size", _extent(*map(readable_size, stats.sizes[:2]))))
    return found


def _row(name: str, stats: FeatureStats) -> list[str]:
    def brief(value: Number | None) -> str:
        has_days = isinstance(value, np.datetime64) and stats.std >= np.timedelta64(1, "D")  # type: ignore[operator]
        return number(value)[:10] if has_days else number(value)

    notes, quantiles = list(map(" ".join, remarks(stats))), stats.quantiles
    if (stats.sizes or stats.feature.class_names) and (top := stats.top) and top[0][1] > 1:
        share = _marked(stats, "top") + percent(top[0][1], stats.num_values)
        notes.append(f"top {label(top[0][0], stats.feature, 20)} {share}")
    return [
        words.abridged(name, 60),
        full_type(stats.feature),
        percent(stats.nulls, stats.count + stats.nulls),
        *map(brief, (stats.mean, stats.std, stats.min)),
        _marked(stats, "quantiles") + brief(quantiles[0.5]) if quantiles else "",
        brief(stats.max),
        _marked(stats, "distinct") + number(stats.distinct),
        ", ".join(notes),
    ]


def table(stats: Summary) -> str:
    """A line for each feature."""
    heads = ["feature", "type", "nulls", "mean", "std", "min", "median", "max", "distinct", ""]
    rows = [_row(name, feature) for name, feature in stats.items()]
    lines = [words.counted(stats.num_records, "record")]
    if rows:
        shown = [n for n, cells in enumerate(zip(*rows)) if any(cells)]
        cells = [[row[n] for n in shown] for row in (heads, *rows)]
        lines += ["", *tables.aligned(cells, [2 <= n <= 8 for n in shown])]
    if any(feature.approximate for feature in stats.values()):
        lines += ["", f"{_ESTIMATE} marks an estimate."]
    return "\n".join(lines)
