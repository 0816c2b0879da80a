"""Draws the README's chart from the output of `run.py --json`: chart.py RESULTS > docs/speed.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path

BARS = [
    ("write array", "the TF loop", "Write floats", "a tf.train.Example loop"),
    ("write clicks", "Parquet", "Write a click table", "Parquet"),
    ("read array", "tf.data", "Read floats", "tuned tf.data"),
    ("read tokens", "tf.data", "Read token rows", "tuned tf.data"),
    ("read clicks, Arrow", "tf.data", "Read a click table as Arrow", "tuned tf.data"),
    ("read array, gzip", "tf.data", "Read floats from gzip", "tuned tf.data"),
    ("read clicks, NumPy", "tf.data", "Read a click table as NumPy", "tuned tf.data"),
    ("read images, shuffled", "tf.data", "Shuffle encoded images", "tuned tf.data"),
    ("decode images", "tf.data", "Decode and resize images", "tuned tf.data"),
    ("read clicks, to_arrow", "Parquet", "Load a whole click table", "Parquet"),
]
LEFT, ONE, DECADE, PITCH = 310, 370, 120, 26

results = json.loads(Path(sys.argv[1]).read_text())
bottom = 40 + PITCH * len(BARS)
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {bottom + 28}" width="700" '
    'font-family="sans-serif" font-size="13" fill="#1f2328">'
)
print('<rect width="100%" height="100%" rx="6" fill="#fff"/>')
print('<text x="12" y="22" font-weight="bold">Times faster, on two cores (log scale)</text>')
for power in range(3):
    x = ONE + power * DECADE
    print(f'<path d="M{x} 34V{bottom}" stroke="#d0d7de"/>')
    print(
        f'<text x="{x}" y="{bottom + 17}" text-anchor="middle" fill="#59636e">{10**power}x</text>'
    )
for index, (title, peer, job, against) in enumerate(BARS):
    ratio = next(r["value"] for r in results if r["title"] == title and peer in r["text"])
    y, width = 40 + PITCH * index, round(DECADE * math.log10(ratio))
    label = f'{job} <tspan fill="#59636e">vs {escape(against)}</tspan>'
    print(f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>')
    x, colour = (ONE, "#0969da") if ratio >= 1 else (ONE + width, "#cf222e")
    print(f'<rect x="{x}" y="{y}" width="{abs(width)}" height="20" fill="{colour}"/>')
    figure = f"{ratio:.{int(ratio < 10)}f}x"
    print(f'<text x="{x + abs(width) + 6}" y="{y + 15}" font-weight="bold">{figure}</text>')
print("</svg>")
