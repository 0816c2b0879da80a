"""Small charts made of HTML alone."""

from __future__ import annotations

import html
from collections.abc import Iterable

from tfrio.display.html import escaped
from tfrio.display.values import printable

STYLE = """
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


def _size(fraction: float) -> str:
    """What is there at all is drawn large enough to be seen."""
    return f'style="--size:{max(100 * fraction, 2) if fraction else 0:.3g}%"'


def histogram(bins: Iterable[tuple[float, str]], ends: tuple[str, str], title: str) -> str:
    """Upright bars, each given by its height from 0 to 1 and its tooltip."""
    drawn = "".join(f'<i {_size(size)} title="{html.escape(tip)}"></i>' for size, tip in bins)
    axis = "".join(f"<span>{escaped(text)}</span>" for text in (ends[0], title, ends[1]))
    return f'<div class="chart"><div class="bins">{drawn}</div><div class="axis">{axis}</div></div>'


def bars(rows: Iterable[tuple[str, float, str]]) -> str:
    """Level bars, each given by its label, its length from 0 to 1 and its figure."""
    drawn = "".join(
        f'<div class="bar" {_size(size)} title="{html.escape(printable(label))}">'
        f"<bdi>{escaped(label)}</bdi><span>{escaped(figure)}</span></div>"
        for label, size, figure in rows
    )
    return f'<div class="chart">{drawn}</div>'
