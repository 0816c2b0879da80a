"""Extents of real files come back whole, however the reads are joined and hinted at."""

import random
import tempfile
from pathlib import Path

from core import disk

FOLDER = tempfile.TemporaryDirectory()
SIZES = [0, 1, 30, 500, 2032, 2033, 17_000, 66_000]


def seeds():
    return [random.Random(size).randbytes(size) for size in range(40, 200, 8)]


def check(recipe):
    if len(recipe) < 35:
        return
    files = [[SIZES[byte % 8] for byte in recipe[at : at + 16]] for at in (1, 17)]
    extents = [(byte >> 7, byte & 15, 1 + (byte >> 4 & 3)) for byte in recipe[33:]]
    disk.check(Path(FOLDER.name), files, extents, recipe[0] & 1)
