"""Build HTML previews and charts that have no script and load nothing."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfrio.codec.images import encode_png
from tfrio.display import values as words
from tfrio.display.values import Preview
from tfrio.progress import readable_size
from tfrio.schema.ragged import Array

_LARGEST_IMAGE = 4 << 20
_IMAGE_BUDGET = 32 << 20
_IMAGES_IN_A_CELL = 4
_THUMBNAIL = 96
_SHORTEST_LINE = 9
_LINE_WIDTH, _LINE_HEIGHT = 140, 28

# Colours are inherited or translucent, so that they suit light and dark notebooks alike.
_STYLE = """
.tfrio{font:14px/1.45 system-ui,sans-serif}
.tfrio h2{font-size:20px;margin:0;overflow-wrap:anywhere}
.tfrio h3{font-size:15px;margin:22px 0 6px}
.tfrio p{margin:2px 0;overflow-wrap:anywhere}
.tfrio .scroll{overflow-x:auto}
.tfrio table{border-collapse:collapse;margin:0;table-layout:auto;font-size:13px}
.tfrio table th,.tfrio table td{padding:6px 12px;text-align:left;vertical-align:middle;
 border-bottom:1px solid #8884;white-space:nowrap;unicode-bidi:isolate}
.tfrio table th{border-bottom:2px solid #8888;font-weight:600}
.tfrio table .number{text-align:right;font-variant-numeric:tabular-nums}
.tfrio table .text{white-space:pre-wrap;overflow-wrap:anywhere;min-width:18em;max-width:30em}
.tfrio .faint,.tfrio small{opacity:.68}
.tfrio small{display:block;font-size:11px}
.tfrio .problem{border-left:3px solid #d9534f;padding-left:8px;margin-top:10px}
.tfrio img{width:96px;height:72px;object-fit:contain;object-position:left;margin:0 4px 0 0;
 max-width:none;vertical-align:top}
.tfrio img.pixels{image-rendering:pixelated}
.tfrio svg{display:block;fill:none;stroke:#3b82d6;stroke-width:1.3;stroke-linejoin:round;
 stroke-linecap:round}
"""

CHART_STYLE = """
.tfrio .chart{width:250px;font-size:12px}
.tfrio .chart+.chart{margin-top:8px}
.tfrio .bins{display:flex;gap:1px;height:62px;align-items:flex-end;border-bottom:1px solid #8888}
.tfrio .bins i{flex:1;height:100%;display:flex;align-items:flex-end}
.tfrio .bins i:hover{background:#8882}
.tfrio .bins i::after{content:"";width:100%;height:var(--size);background:var(--bar,#3b82d6)}
.tfrio .axis{display:flex;justify-content:space-between;gap:8px;font-size:11px;opacity:.68;
 white-space:normal}
.tfrio .axis :last-child{text-align:right}
.tfrio .bar{display:flex;gap:6px;position:relative;margin-bottom:1px;padding:0 4px}
.tfrio .bar::before{content:"";position:absolute;inset:0;width:var(--size);opacity:.3;
 background:var(--bar,#3b82d6)}
.tfrio .bar bdi{flex:1;overflow:hidden;text-overflow:ellipsis;white-space:pre}
"""


def escaped(text: str) -> str:
    """Escape any text for use as the content of an element."""
    # A dollar in an element of its own does not start a formula in a notebook.
    return html.escape(words.printable(text)).replace("$", "<span>$</span>")


def _thumbnail(pixels: Array) -> bytes:
    step = -(-max(pixels.shape[:2]) // (2 * _THUMBNAIL))
    return encode_png(np.atleast_3d(pixels[::step, ::step]))


def _is_picture(array: Array) -> bool:
    planar = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    return array.dtype == np.uint8 and planar and min(array.shape[:2]) >= 8


def _sparkline(array: Array) -> str | None:
    with np.errstate(all="ignore"):
        values = array.reshape(-1).astype(np.float64)
    finite = np.isfinite(values)
    if not finite.any():
        return None
    known = array.reshape(-1)[finite]
    low, high = values[finite].min(), values[finite].max()
    values[~finite] = np.nan
    # The extremes under each pixel, so that a lone spike is not lost.
    starts = np.unique(np.linspace(0, len(values), _LINE_WIDTH, endpoint=False).astype(np.int64))
    pairs = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    spread = high / 2 - low / 2  # halved, since the difference may overflow
    heights = (pairs / 2 - low / 2) / spread if spread else pairs * 0 + 0.5
    path, pen = [], "M"
    for x, pair in zip(np.linspace(1, _LINE_WIDTH - 1, len(starts)), heights):
        if np.isnan(pair[0]):
            pen = "M"
            continue
        for y in _LINE_HEIGHT - 1 - pair * (_LINE_HEIGHT - 2):
            path.append(f"{pen}{x:.1f} {y:.1f}")
            pen = "L"
    ends = [f"{v:.4g}" if array.dtype.kind == "f" else str(v) for v in (known.min(), known.max())]
    gaps = "" if finite.all() else f", {len(values) - len(known):,} not finite"
    return (
        f'<svg width="{_LINE_WIDTH}" height="{_LINE_HEIGHT}" role="img" aria-label="the values">'
        f'<title>{html.escape(words.abridged(array, 200))}</title><path d="{"".join(path)}"/></svg>'
        f"<small>{' × '.join(map(str, array.shape))} values, {' to '.join(ends)}{gaps}</small>"
    )


class _Cells:
    def __init__(self) -> None:
        self._room = _IMAGE_BUDGET

    def _image(self, data: Any, style: str = "") -> str | None:
        kind = words.image_format(data)
        if kind is None or len(data) > min(self._room, _LARGEST_IMAGE):
            return None
        self._room -= len(data)
        source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        return f'<img{style} alt="{kind.upper()} image" src="{source}">'

    def _drawing(self, value: Any) -> str | None:
        if image := self._image(value):
            kind = str(words.image_format(value)).upper()
            return f"{image}<small>{kind}, {readable_size(len(value))}</small>"
        if not isinstance(value, np.ndarray):
            return None
        if _is_picture(value) and (image := self._image(_thumbnail(value), ' class="pixels"')):
            return f"{image}<small>{' × '.join(map(str, value.shape))}</small>"
        if value.dtype == object:
            images = [self._image(item) for item in value.reshape(-1)[:_IMAGES_IN_A_CELL]]
            if images and all(images):
                return f"{''.join(filter(None, images))}<small>{value.size:,} in all</small>"
        is_numeric = value.dtype.kind in "iuf" or value.dtype.name == "bfloat16"
        return _sparkline(value) if is_numeric and value.size >= _SHORTEST_LINE else None

    def cell(self, value: Any, is_number: bool) -> str:
        if drawing := self._drawing(value):
            return f"<td>{drawing}</td>"
        text = words.abridged(value, 240 if isinstance(value, str | bytes) else 80)
        style = "faint" if value is None else "text" if len(text) > 40 else ""
        return f'<td class="{style}{" number" * is_number}">{escaped(text)}</td>'


def table(heads: list[str], rows: list[str]) -> str:
    """Build a table from `th` elements, and each row's `td` elements."""
    body = "".join(f"<tr>{row}</tr>\n" for row in rows)
    head = f"<thead><tr>{''.join(heads)}</tr></thead>"
    return f'<div class="scroll"><table>{head}<tbody>\n{body}</tbody></table></div>'


def section(title: str, facts: list[str], parts: list[str], style: str = "") -> str:
    """Put some HTML under a heading and a line of facts, with the style that it needs."""
    return "\n".join(
        [
            f'<div class="tfrio tex2jax_ignore mathjax_ignore"><style>{_STYLE}{style}</style>',
            f"<h2>{escaped(title)}</h2>",
            f'<p class="faint">{escaped(" · ".join(facts))}</p>',
            *parts,
            "</div>",
        ]
    )


def document(title: str, body: str) -> str:
    """Build a whole page, whose policy forbids scripts and requests."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(words.printable(title))}</title>\n"
        "<style>:root{color-scheme:light dark}body{margin:28px}</style></head>\n"
        f"<body>\n{body}\n</body></html>\n"
    )


def fragment(preview: Preview) -> str:
    """Render the records and the schema, for a notebook or inside a page."""
    files, total = len(preview.files), preview.total
    facts = [] if total is None else [words.counted(total, "record")]
    facts += [words.counted(files, "file"), readable_size(preview.size)]
    problems = [str(problem) for problem in (preview.undecoded, preview.damage) if problem]
    features = [
        "".join(f"<td>{escaped(text)}</td>" for text in row)
        for row in words.schema_rows(preview.schema)
    ]
    heads = ['<th class="number faint">#</th>']
    numbers = preview.numeric_columns()
    for name, is_number in zip(preview.schema, numbers):
        heads.append(f'<th class="{"number" * is_number}">{escaped(name)}</th>')
    cells = _Cells()
    records = [
        f'<td class="number faint">{number}</td>'
        + "".join(map(cells.cell, record.values(), numbers))
        for number, record in zip(preview.numbers, preview.records)
    ]
    is_first = list(preview.numbers) == list(range(len(records))) and total != len(records)
    parts = [
        *(f'<p class="problem">{escaped(problem)}</p>' for problem in problems),
        f"<h3>{'First records' if is_first else 'Records'}</h3>",
        table(heads, records),
        f"<h3>Features{', judging by these records' * preview.is_guess}</h3>",
        table([f"<th>{head}</th>" for head in ("Name", "Type", "Shape", "Nulls")], features),
    ]
    return section(words.files_text(preview.files), facts, parts)


def _bar_size(fraction: float) -> str:
    """Return a bar's style. One that is not empty is large enough to be seen."""
    return f'style="--size:{max(100 * fraction, 2) if fraction else 0:.3g}%"'


def histogram(bins: Iterable[tuple[float, str]], ends: tuple[str, str], title: str) -> str:
    """Draw upright bars, each given by its height from 0 to 1 and its tooltip."""
    drawn = "".join(f'<i {_bar_size(size)} title="{html.escape(tip)}"></i>' for size, tip in bins)
    axis = "".join(f"<span>{escaped(text)}</span>" for text in (ends[0], title, ends[1]))
    return f'<div class="chart"><div class="bins">{drawn}</div><div class="axis">{axis}</div></div>'


def bars(rows: Iterable[tuple[str, float, str]]) -> str:
    """Draw horizontal bars, each given by its label, its length from 0 to 1 and its figure."""
    drawn = "".join(
        f'<div class="bar" {_bar_size(size)} title="{html.escape(words.printable(label))}">'
        f"<bdi>{escaped(label)}</bdi><span>{escaped(figure)}</span></div>"
        for label, size, figure in rows
    )
    return f'<div class="chart">{drawn}</div>'
