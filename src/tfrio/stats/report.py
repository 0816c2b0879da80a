"""Statistics as HTML: a row for each feature, and a column for each dataset."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from tfrio.display import charts, html
from tfrio.display import values as words
from tfrio.display.html import escaped
from tfrio.stats import text
from tfrio.stats.changes import Change, are_comparable
from tfrio.stats.figures import Distribution, FeatureStats, Summary, bin_edges

_BARS = 6
_FEW_VALUES = 8  # integers with no more values than this are shown as categories
_TAIL = 0.01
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


def _marked(stats: FeatureStats, figure: str) -> str:
    return _ESTIMATE * (figure in stats.approximate)


def _figures(stats: FeatureStats) -> str:
    rows, quantiles = stats.count + stats.nulls, stats.quantiles
    facts = [
        ("nulls", f"{stats.nulls:,} ({text.percent(stats.nulls, rows)})" if stats.nulls else "0")
    ]
    if quantiles:
        median = _marked(stats, "quantiles") + text.number(quantiles[0.5])
        facts += [
            ("mean", f"{text.number(stats.mean)} ± {text.number(stats.std)}"),
            ("median", median),
            ("range", f"{text.number(stats.min)} to {text.number(stats.max)}"),
        ]
    if stats.zeros and stats.feature.dtype != "bool":
        facts.append(("zeros", text.percent(stats.zeros, stats.num_values)))
    if stats.distinct:
        facts.append(("distinct", _marked(stats, "distinct") + text.number(stats.distinct)))
    facts += text.remarks(stats)
    return f"<dl>{''.join(f'<dt>{a}</dt><dd>{escaped(b)}</dd>' for a, b in facts)}</dl>"


def _histograms(sides: Sequence[Distribution], title: str) -> list[str]:
    """Charts with the same bins and scale. Far outliers are gathered in the outermost bins."""
    low, high = min(s.moments.low for s in sides), max(s.moments.high for s in sides)
    start = min(s.points.quantile(_TAIL) for s in sides)
    stop = max(s.points.quantile(1 - _TAIL) for s in sides)
    body = stop / 2 - start / 2
    cut_low, cut_high = 0 < body < start / 2 - low / 2, 0 < body < high / 2 - stop / 2
    edges = bin_edges(start if cut_low else low, stop if cut_high else high)
    labels = [text.number(sides[0].typed(edge)) for edge in edges]
    ends = "≤ " * cut_low + labels[0], "≥ " * cut_high + labels[-1]
    labels[0], labels[-1] = (text.number(sides[0].typed(edge)) for edge in (low, high))
    counts = [side.counts_between(edges) for side in sides]
    tallest = max(max(each) / side.moments.size for each, side in zip(counts, sides))
    drawn = []
    for each, side in zip(counts, sides):
        mark, size = _ESTIMATE * (not side.points.is_exact), side.moments.size
        bars = [
            (count / size / tallest, f"{first} to {last}: {mark}{text.percent(count, size)}")
            for count, first, last in zip(each, labels, labels[1:])
        ]
        drawn.append(
            charts.histogram(bars, ends, ", ".join(filter(None, [title, mark and "estimated"])))
        )
    return drawn


def _top_values(sides: Sequence[FeatureStats]) -> list[str]:
    """Charts of the same values, so that they can be read across."""
    tables = [side.frequencies for side in sides if side.frequencies]
    counts = [dict(zip(table.keys, table.counts)) for table in tables]
    values = {key: value for table in tables for key, value in zip(table.keys, table.values)}
    shares: dict[int, float] = {}
    for each, side in zip(counts, sides):
        for key, count in each.items():
            shares[key] = max(shares.get(key, 0), count / side.num_values)
    keys = sorted(shares, key=lambda key: (-shares[key], str(values[key])))
    keys = keys[: _FEW_VALUES if len(keys) <= _FEW_VALUES else _BARS]
    return [
        charts.bars(
            (
                text.label(values[key], side.feature, 60, quote=False),
                each.get(key, 0) / side.num_values / shares[keys[0]],
                _marked(side, "top") + text.percent(each.get(key, 0), side.num_values),
            )
            for key in keys
        )
        for each, side in zip(counts, sides)
    ]


def _is_categorical(stats: FeatureStats) -> bool:
    is_few = stats.feature.class_names or (stats.distinct or 0) <= _FEW_VALUES
    return bool(stats.frequencies and (stats.sizes or is_few))


def _charts(sides: Sequence[FeatureStats]) -> list[str]:
    numbers = [side.numbers for side in sides if side.numbers]
    if all(map(_is_categorical, sides)) and len(numbers) in (0, len(sides)):
        return _top_values(sides)
    if len(numbers) == len(sides) and are_comparable(numbers[0], numbers[-1]):
        return _histograms(numbers, "")
    return [_charts([side])[0] for side in sides] if len(sides) > 1 else [""]


def _row(name: str, datasets: Sequence[Summary], changes: Sequence[Change]) -> str:
    sides = [stats[name] for stats in datasets if name in stats]
    drawn = _charts(sides)
    lengths = [side.lengths for side in sides if side.lengths]
    if len(lengths) == len(sides) and any(each.min != each.max for each in lengths):
        drawn = list(map(str.__add__, drawn, _histograms(lengths, "lengths")))
    problems = "".join(f'<p class="problem">{escaped(each.message)}</p>' for each in changes)
    kind = escaped(text.full_type(sides[-1].feature))
    cells = [f'<td class="name"><b>{escaped(name)}</b><small>{kind}</small>{problems}</td>']
    for stats, style in zip(datasets, ("side before", "side")[-len(datasets) :]):
        if name in stats:
            body = f"{_figures(stats[name])}<div>{drawn.pop(0)}</div>"
            cells.append(f'<td><div class="{style}">{body}</div></td>')
        else:
            cells.append('<td class="faint">absent</td>')
    return "".join(cells)


def _title(stats: Summary) -> str:
    return "A view of " * stats.is_view + words.files_text(stats.files)


def fragment(now: Summary, before: Summary | None = None, found: Sequence[Change] = ()) -> str:
    """The report, for a notebook or inside a page."""
    datasets = [now] if before is None else [before, now]
    changes = collections.defaultdict(list)
    for change in found:
        changes[change.feature].append(change)
    names = dict.fromkeys([*changes, *now])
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
    rows = [_row(name, datasets, changes.get(name, ())) for name in names]
    body = f'<div class="report">{html.table(heads, rows)}</div>'
    return html.section(_title(now), facts, [body], _STYLE + charts.STYLE)


def page(now: Summary, before: Summary | None = None, found: Sequence[Change] = ()) -> str:
    """A whole document."""
    return html.document(_title(now), fragment(now, before, found))
