"""Draws the README's chart from the output of `run.py --json`: chart.py RESULTS > docs/speed.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path

BARS = [
    ("write array", "the TF loop", "Write an array", "a tf.train.Example loop"),
    ("write array", "tfx-bsl", "Write an array", "tfx-bsl"),
    ("write array, gzip", "TF's writer", "Write it with gzip", "TensorFlow's writer"),
    ("read array", "tuned tf.data", "Read it in batches", "tuned tf.data"),
    ("text to ids", "Keras", "Text to ids", "Keras"),
    ("windows", "faster than", "Sliding windows", "the best tf.data idiom"),
]
LEFT, DECADE, PITCH = 310, 130, 30

results = json.loads(Path(sys.argv[1]).read_text())
bottom = 40 + PITCH * len(BARS)
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {bottom + 28}" width="700" '
    'font-family="sans-serif" font-size="13" fill="#1f2328">'
)
print('<rect width="100%" height="100%" rx="6" fill="#fff"/>')
print('<text x="12" y="22" font-weight="bold">Times faster, on two cores (log scale)</text>')
for power in range(3):
    x = LEFT + power * DECADE
    print(f'<path d="M{x} 34V{bottom}" stroke="#d0d7de"/>')
    print(
        f'<text x="{x}" y="{bottom + 17}" text-anchor="middle" fill="#59636e">{10**power}x</text>'
    )
for index, (title, peer, job, against) in enumerate(BARS):
    ratio = next(r["value"] for r in results if r["title"] == title and peer in r["text"])
    y, width = 40 + PITCH * index, round(DECADE * math.log10(ratio))
    label = f'{job} <tspan fill="#59636e">vs {escape(against)}</tspan>'
    print(f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>')
    print(f'<rect x="{LEFT}" y="{y}" width="{width}" height="20" fill="#0969da"/>')
    print(f'<text x="{LEFT + width + 6}" y="{y + 15}" font-weight="bold">{ratio:.0f}x</text>')
print("</svg>")
