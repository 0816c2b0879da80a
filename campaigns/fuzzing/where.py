"""Any text as a condition: it is refused with a ValueError, or it gives an answer for each row."""

import datetime

import pyarrow as pa

from tfrio import Feature
from tfrio.conditions.expressions import to_expression
from tfrio.conditions.matching import evaluate
from tfrio.conditions.parser import parse

ROWS = pa.record_batch(
    {
        "n": pa.array([0, 255, None], pa.uint8()),
        "x": pa.array([0.1, float("nan"), None], pa.float32()),
        "on": [True, False, None],
        "s": ["", "it's", None],
        "b": [b"\xff", b"a", None],
        "ids": [[], [1, 2], None],
        "day": [datetime.date(2024, 3, 31), datetime.date(1, 1, 1), None],
        "at": pa.array([0, 2**62, None], pa.timestamp("ns", "UTC")),
        "time": pa.array([0, 5, None], pa.time32("s")),
        "a b": pa.nulls(3),
    }
)
KINDS = dict(zip(ROWS.schema.names, ROWS.schema.types))
FEATURES = {"n": Feature("uint8", class_names=["cat"])}


def seeds():
    return [
        b"n > 1e3 and not (x <= -.5 or on) and n != x",
        b"s in ('', 'it''s') or b not in [\"a\"] or s < b",
        b"0 < len(ids) <= 2 and `a b` is not null or x is nan or n = 'cat'",
        b"day >= 2024-03-31 and at < '2024-03-31 10:00:00.123456789+02:00' or time = '00:00:05'",
    ]


def check(data):
    text = data.decode(errors="surrogateescape")
    try:
        mask, opposite = (
            evaluate(to_expression(parse(each), KINDS, FEATURES), ROWS)
            for each in (text, f"not ({text})")
        )
    except ValueError as error:
        assert not isinstance(error, pa.ArrowException | UnicodeError), error
        return
    assert mask.type == pa.bool_()
    assert [v if v is None else not v for v in mask.to_pylist()] == opposite.to_pylist()
