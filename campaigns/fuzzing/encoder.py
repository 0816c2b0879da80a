"""Columns of any layout through the encoder and back, against plain Python."""

import itertools
import random

from core import native
from core.plain import BYTES, FLOATS, INTS, NO_KIND


def seeds():
    generator = random.Random(0)
    return [generator.randbytes(size) for size in range(8, 400, 4)]


def _cell(take, kind, width):
    if width is None:
        choice = take()
        if choice % 8 == 0:
            return NO_KIND, []
        width = choice // 8
    if kind == BYTES:
        return kind, [bytes([take()]) * take() for _ in range(width % 4)]
    if kind == FLOATS:
        return kind, [take() << 24 | take() << 16 | 1 for _ in range(width)]
    return kind, [((1 << take() % 65) - take() % 3 + 2**63) % 2**64 - 2**63 for _ in range(width)]


def check(data):
    take = itertools.chain(data, itertools.repeat(1)).__next__
    rows = take()
    records = [({}, {}) for _ in range(rows if rows > 250 else rows % 12)]
    keys, list_keys = [], [] if take() % 2 else None
    for index in range(take() % 5):
        key, kind, style = (
            b"k" * (take() % 140) + b"%d" % index,
            (BYTES, FLOATS, INTS)[take() % 3],
            take(),
        )
        width = take() % (3 if rows > 250 else 40) if style & 1 else None
        is_list = list_keys is not None and style & 2
        (list_keys if is_list else keys).append(key)
        for context, lists in records:
            if style & 4 and take() % 4 == 0:
                continue
            if is_list:
                lists[key] = [_cell(take, kind, width) for _ in range(take() % 4)]
            else:
                context[key] = _cell(take, kind, width)
    native.check_encoder(records, keys, list_keys)
