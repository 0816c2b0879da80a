"""Define `Stats` and `Comparison`, and show them as a plain table or an HTML report."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfrio.display import html
from tfrio.display import values as words
from tfrio.display.html import escaped
from tfrio.display.values import Number
from tfrio.progress import readable_size
from tfrio.schema import dtypes
from tfrio.stats import figures
from tfrio.stats.figures import Change, Distribution, FeatureStats

_BARS = 6
_FEW_VALUES = 8  # integers with no more values than this are shown as categories
_TAIL = 0.01
_HEADS = ["feature", "type", "nulls", "mean", "std", "min", "median", "max", "distinct", ""]
_TILDE = "~"
_ESTIMATE = "≈"  # in a proportional font, a tilde looks like a minus

_STYLE = """
.tfrio .report td{vertical-align:top;padding:12px}
.tfrio .report td.name{white-space:normal;overflow-wrap:anywhere;min-width:11em;max-width:17em}
.tfrio .report td.name b{font-size:14px}
.tfrio .report td.name .problem{margin-top:6px;font-size:12px}
.tfrio .report th small{font-weight:400}
.tfrio .report th{white-space:normal;overflow-wrap:anywhere;vertical-align:bottom}
.tfrio .side{display:flex;gap:18px;align-items:flex-start}
.tfrio dl{display:grid;grid-template-columns:4.2em auto;gap:0 8px;margin:0;font-size:12px;
 font-variant-numeric:tabular-nums;width:17em;flex:none}
.tfrio dt{opacity:.68;font-weight:400;float:none;width:auto;padding:0}
.tfrio dd{margin:0;padding:0;float:none;width:auto;white-space:normal}
.tfrio .before{--bar:#d98a2b}
"""


class Stats(Mapping[str, FeatureStats]):
    """Map each feature's name to its `FeatureStats`. Made by `Dataset.stats`.

    It prints as a table, and shows a report in a notebook.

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
        """Return everything as plain values that `json.dumps` takes."""
        features = {name: feature.to_dict() for name, feature in self.items()}
        document = {"format": "tfrio.stats", "version": 1, "num_records": self.num_records}
        return document | {"features": features}

    def __repr__(self) -> str:
        rows = [_table_row(name, feature) for name, feature in _with_dimensions(self).items()]
        lines = [words.counted(self.num_records, "record")]
        if rows:
            shown = [n for n, cells in enumerate(zip(*rows)) if any(cells)]
            cells = [[row[n] for n in shown] for row in (_HEADS, *rows)]
            lines += ["", *words.aligned(cells, [2 <= n <= 8 for n in shown])]
        if any(feature.approximate for feature in self.values()):
            lines += ["", f"{_TILDE} marks an estimate."]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return _fragment(self)

    def to_html(self) -> str:
        """Render a page with a chart for each feature. It has no script, and loads nothing."""
        return html.document(_title(self), self._repr_html_())

    def compare(self, before: Stats, *, threshold: float = 0.1) -> Comparison:
        """List what has changed since `before`, worst first.

        Args:
            before: The statistics of the earlier dataset.
            threshold: The least drift that is reported, from 0 to 1.
        """
        if not isinstance(before, Stats):
            raise TypeError(f"compare takes the result of stats(), not a {type(before).__name__}")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be a number from 0 to 1, not {threshold!r}")
        return Comparison(self, before, threshold)


class Comparison(list[Change], Sequence[Change]):
    """List the changes, worst first. Made by `Stats.compare`, and empty if there are none.

    Attributes:
        now: The statistics that were compared.
        before: Those that they were compared with.
    """

    def __init__(self, now: Stats, before: Stats, threshold: float) -> None:
        super().__init__(figures.changes_between(now, before, threshold))
        self.now, self.before = now, before

    def __repr__(self) -> str:
        records = f"{words.counted(self.now.num_records, 'record')}, against "
        heading = f"{records}{self.before.num_records:,} before: "
        count = words.counted(len(self), "change") if self else "no changes"
        return "\n".join([heading + count, *map(str, self)])

    def _repr_html_(self) -> str:
        return _fragment(self.now, self.before, self)

    def to_dict(self) -> dict[str, object]:
        """Return the changes and both statistics, as plain values that `json.dumps` takes."""
        changes = list(map(dataclasses.asdict, self))
        return {"changes": changes, "now": self.now.to_dict(), "before": self.before.to_dict()}

    def to_html(self) -> str:
        """Render a page with the two datasets side by side, and the changed features first."""
        return html.document(_title(self.now), self._repr_html_())


def _with_dimensions(stats: Stats) -> dict[str, FeatureStats]:
    """List each feature, and below it its dimensions as `name[0]`, `name[1]` and so on."""
    rows = {}
    for name, feature in stats.items():
        rows[name] = feature
        rows |= {f"{name}[{n}]": each for n, each in enumerate(feature.dimensions or ())}
    return rows


def _extent(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _remarks(stats: FeatureStats) -> list[tuple[str, str]]:
    """Return the names and values of the figures that only some features have."""
    found = []
    if stats.nans:
        is_time = dtypes.is_time(str(stats.feature.dtype))
        found.append(("NaT" if is_time else "NaN", f"{stats.nans:,}"))
    if stats.infinities:
        found.append(("infinite", f"{stats.infinities:,}"))
    shape = stats.feature.shape
    if (lengths := stats.lengths) and (stats.feature.sequence or not shape or shape[0] is None):
        extent = _extent(words.number(lengths.min), words.number(lengths.max))
        mean = f" (mean {words.number(lengths.mean)})" * (lengths.min != lengths.max)
        found.append(("length", extent + mean))
    if stats.sizes:
        found.append(("size", _extent(*map(readable_size, stats.sizes[:2]))))
    return found


def _table_row(name: str, stats: FeatureStats) -> list[str]:
    def brief(value: Number | None) -> str:
        has_days = isinstance(value, np.datetime64) and stats.std >= np.timedelta64(1, "D")  # type: ignore[operator]
        return words.number(value)[:10] if has_days else words.number(value)

    notes, quantiles = list(map(" ".join, _remarks(stats))), stats.quantiles
    if (stats.sizes or stats.feature.class_names) and (top := stats.top) and top[0][1] > 1:
        share = _marked(stats, _TILDE, "top") + words.percent(top[0][1], stats.num_values)
        notes.append(f"top {words.label(top[0][0], stats.feature, 20)} {share}")
    return [
        words.abridged(name, 60),
        words.full_type(stats.feature),
        words.percent(stats.nulls, stats.count + stats.nulls),
        *map(brief, (stats.mean, stats.std, stats.min)),
        _marked(stats, _TILDE, "quantiles") + brief(quantiles[0.5]) if quantiles else "",
        brief(stats.max),
        _marked(stats, _TILDE, "distinct") + words.number(stats.distinct),
        ", ".join(notes),
    ]


def _marked(stats: FeatureStats, mark: str, figure: str) -> str:
    return mark * (figure in stats.approximate)


def _facts(stats: FeatureStats) -> str:
    share = words.percent(stats.nulls, stats.count + stats.nulls)
    facts = {"nulls": f"{stats.nulls:,} ({share})" if stats.nulls else "0"}
    if quantiles := stats.quantiles:
        facts["mean"] = f"{words.number(stats.mean)} ± {words.number(stats.std)}"
        facts["median"] = _marked(stats, _ESTIMATE, "quantiles") + words.number(quantiles[0.5])
        facts["range"] = f"{words.number(stats.min)} to {words.number(stats.max)}"
    if stats.zeros and stats.feature.dtype != "bool":
        facts["zeros"] = words.percent(stats.zeros, stats.num_values)
    if stats.distinct:
        facts["distinct"] = f"{_marked(stats, _ESTIMATE, 'distinct')}{stats.distinct:,}"
    facts.update(_remarks(stats))
    return f"<dl>{''.join(f'<dt>{a}</dt><dd>{escaped(b)}</dd>' for a, b in facts.items())}</dl>"


def _histograms(sides: Sequence[Distribution], title: str) -> list[str]:
    """Draw charts with the same bins and scale. Far outliers go in the outermost bins."""
    low, high = min(s.moments.low for s in sides), max(s.moments.high for s in sides)
    start = min(s.points.quantile(_TAIL) for s in sides)
    stop = max(s.points.quantile(1 - _TAIL) for s in sides)
    body = stop / 2 - start / 2
    cut_low, cut_high = 0 < body < start / 2 - low / 2, 0 < body < high / 2 - stop / 2
    edges = figures.bin_edges(start if cut_low else low, stop if cut_high else high)
    labels = [words.number(sides[0].typed(edge)) for edge in edges]
    ends = "≤ " * cut_low + labels[0], "≥ " * cut_high + labels[-1]
    labels[0], labels[-1] = (words.number(sides[0].typed(edge)) for edge in (low, high))
    counts = [side.counts_between(edges) for side in sides]
    tallest = max(max(each) / side.moments.size for each, side in zip(counts, sides))
    drawn = []
    for each, side in zip(counts, sides):
        mark, size = _ESTIMATE * (not side.points.is_exact), side.moments.size
        bars = [
            (count / size / tallest, f"{first} to {last}: {mark}{words.percent(count, size)}")
            for count, first, last in zip(each, labels, labels[1:])
        ]
        caption = ", ".join(filter(None, [title, mark and "estimated"]))
        drawn.append(html.histogram(bars, ends, caption))
    return drawn


def _top_values(sides: Sequence[FeatureStats]) -> list[str]:
    """Draw charts of the same values, so that they can be read across."""
    tables = [side.frequencies for side in sides if side.frequencies]
    values = {key: value for table in tables for key, value in table.values.items()}
    counts = [(table.counts, side) for table, side in zip(tables, sides)]
    shares = {k: max(each.get(k, 0) / side.num_values for each, side in counts) for k in values}
    keys = sorted(shares, key=lambda key: (-shares[key], str(values[key])))
    keys = keys[: _FEW_VALUES if len(keys) <= _FEW_VALUES else _BARS]
    return [
        html.bars(
            (
                words.label(values[key], side.feature, 60, quote=False),
                each.get(key, 0) / side.num_values / shares[keys[0]],
                _marked(side, _ESTIMATE, "top") + words.percent(each.get(key, 0), side.num_values),
            )
            for key in keys
        )
        for each, side in counts
    ]


def _is_categorical(stats: FeatureStats) -> bool:
    is_few = stats.feature.class_names or (stats.distinct or 0) <= _FEW_VALUES
    return bool(stats.frequencies and (stats.sizes or is_few))


def _charts(sides: Sequence[FeatureStats]) -> list[str]:
    numbers = [side.numbers for side in sides if side.numbers]
    if all(map(_is_categorical, sides)) and len(numbers) in (0, len(sides)):
        return _top_values(sides)
    if len(numbers) == len(sides) and figures.are_comparable(numbers[0], numbers[-1]):
        return _histograms(numbers, "")
    return [_charts([side])[0] for side in sides] if len(sides) > 1 else [""]


def _row(
    name: str, datasets: Sequence[Mapping[str, FeatureStats]], changes: Sequence[Change]
) -> str:
    sides = [stats[name] for stats in datasets if name in stats]
    drawn = _charts(sides)
    lengths = [side.lengths for side in sides if side.lengths]
    if len(lengths) == len(sides) and any(each.min != each.max for each in lengths):
        drawn = list(map(str.__add__, drawn, _histograms(lengths, "lengths")))
    problems = "".join(f'<p class="problem">{escaped(each.message)}</p>' for each in changes)
    kind = escaped(words.full_type(sides[-1].feature))
    cells = [f'<td class="name"><b>{escaped(name)}</b><small>{kind}</small>{problems}</td>']
    for stats, style in zip(datasets, ("side before", "side")[-len(datasets) :]):
        if name in stats:
            body = f"{_facts(stats[name])}<div>{drawn.pop(0)}</div>"
            cells.append(f'<td><div class="{style}">{body}</div></td>')
        else:
            cells.append('<td class="faint">absent</td>')
    return "".join(cells)


def _title(stats: Stats) -> str:
    return "A view of " * stats.is_view + words.files_text(stats.files)


def _fragment(now: Stats, before: Stats | None = None, found: Sequence[Change] = ()) -> str:
    """Render the report, for a notebook or inside a page."""
    datasets = [now] if before is None else [before, now]
    changes = collections.defaultdict(list)
    for change in found:
        changes[change.feature].append(change)
    sides = list(map(_with_dimensions, datasets))
    names = dict.fromkeys([*changes, *sides[-1]])
    facts = [words.counted(now.num_records, "record"), words.counted(len(now), "feature")]
    heads = ["<th>Feature</th>", "<th>Values</th>"]
    if before is not None:
        facts.append(f"{len(changes):,} changed, worst first" if changes else "no changes")
        heads[1:] = [
            f"<th>{when}<small>{escaped(stats.files[0])}{' …' * (len(stats.files) > 1)}"
            f"{', a view' * stats.is_view} · {words.counted(stats.num_records, 'record')}"
            "</small></th>"
            for when, stats in zip(("Before", "Now"), datasets)
        ]
    if any(feature.approximate for stats in datasets for feature in stats.values()):
        facts.append(f"{_ESTIMATE} marks an estimate")
    rows = [_row(name, sides, changes.get(name, ())) for name in names]
    body = f'<div class="report">{html.table(heads, rows)}</div>'
    return html.section(_title(now), facts, [body], _STYLE + html.CHART_STYLE)
