"""Parts of any record are read as the whole of it is, and no step index is trusted."""

import random

import numpy as np
from core import steps
from support import entry, field, floats, ints, masked_crc, strings

PADDING = field(1, entry("pad", strings(bytes(4096))))  # so that the record gets a directory
RECORDS = [steps.record(random.Random(seed)) + PADDING for seed in range(8)]
RECORDS.append(field(1, entry("s", strings(*steps.frames(random.Random(0), 12)))) + PADDING)
FILES = [(payload + masked_crc(payload), steps.table_of(payload, 12)) for payload in RECORDS]


def seeds():
    lists = {"i": ints(*range(700)), "f": floats(*range(300)), "r": strings(bytes(1500))}
    lists |= {"s": strings(*[bytes(99)] * 15), "u": field(3, b"\x08\x01" * 700)}
    yield from (b"\0\x05" + field(1, entry(*pair)) for pair in lists.items())
    yield b"\2\0" + field(1, entry("s", strings(bytes(1030), bytes(1100), b"end")))
    yield b"\0\x05" + field(2, entry("l", field(1, ints(1, 2, 3)) * 200))
    yield from (bytes([2 * number + 1, 5, 0, 50, 1]) for number in range(len(FILES)))


def check(recipe):
    if len(recipe) < 2:
        return
    low, rest = 2 * recipe[1], recipe[2:]
    if not recipe[0] & 1:
        steps.check(PADDING + rest, low, low + 1 + recipe[0] // 2)
        return
    data, table = FILES[recipe[0] // 2 % len(FILES)]
    wrong = table.copy().view(np.uint8)
    for high_byte, low_byte, value in zip(rest[::3], rest[1::3], rest[2::3]):
        wrong[(high_byte << 8 | low_byte) % len(wrong)] = value
    steps.excerpt(data, wrong.view(np.int64), low, low + 3)
    steps.values(data, wrong.view(np.int64), low % 12, low % 12 + 3)
