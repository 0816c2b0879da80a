"""Encode a piece again, in the rare case that its worker guessed a feature's kind wrongly.

The piece's own records are decoded for this, since its input may be in another process.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrio.codec import decode
from tfrio.codec.encode import Framed, ListColumn, as_kind
from tfrio.columns.column import Column
from tfrio.schema import dtypes
from tfrio.schema.ragged import splits_from
from tfrio.writing.inference.history import Correction


def corrected_lists(
    framed: Framed, corrections: Mapping[str, Correction]
) -> tuple[dict[str, ListColumn], set[str]]:
    """Return some records' corrected features, and those that took over a struct's empty list."""
    rows, took_over = len(framed.crcs), set()
    parsed = decode.parse(framed.payloads())
    lists = {name: _as_lists(found, rows, framed.data) for name, found in parsed.items()}
    was_valid: Any = {name: stored.column.valid for name, stored in lists.items()}
    for name, (kind, typed_from, parents) in corrections.items():
        if kind == dtypes.ABSENT:
            continue
        stored = lists.get(name) or _as_lists(decode.absent(rows, False), rows, None)
        column: Any = as_kind(stored.column, kind)
        for parent in parents:
            taken = was_valid[parent] & (np.arange(rows) >= typed_from)
            took_over |= {name} if taken.any() else set()
            column = column.replace(valid=column.valid | taken)
            left: Any = lists[parent].column
            lists[parent] = lists[parent]._replace(column=left.replace(valid=left.valid & ~taken))
        lists[name] = ListColumn(kind, column, stored.sequence, typed_from)
    dropped = {name for name, change in corrections.items() if change.kind == dtypes.ABSENT}
    return {name: stored for name, stored in lists.items() if name not in dropped}, took_over


def _as_lists(parsed: decode.Track, rows: int, owners: object) -> ListColumn:
    """Rebuild the encoder's input from one parsed feature, which has at most one kind."""
    kinds = [kind for kind in dtypes.WIRE_DTYPES if parsed.seen >> kind & 1]
    kind = kinds[0] if kinds else dtypes.INT64_LIST
    name = dtypes.WIRE_DTYPES[kind]
    values = parsed.values.get(kind, np.zeros(0, dtypes.storage(name)))
    splits: Any = (splits_from(parsed.counts),)
    valid = parsed.kinds != dtypes.ABSENT
    if parsed.steps is not None:
        splits, valid = (splits_from(parsed.steps.clip(0)), *splits), parsed.steps >= 0
    column = Column(name, values, splits, valid, owners)
    return ListColumn(kind, column, parsed.steps is not None, 0 if kinds else rows)
