"""Reads of real files by the core, for its tests and the fuzzer."""

import contextlib
import itertools

import numpy as np
from core import native

from tfrio._core import framing, spans
from tfrio._core.disk import set_patience
from tfrio._core.files import extents_of, read_records


@contextlib.contextmanager
def reads(is_slow):
    """Count every read as a wait for the disk, or none. The list then gets the bytes hinted."""
    hinted, (usual, _) = [], set_patience(-(2**60) if is_slow else 2**60)
    try:
        yield hinted
    finally:
        hinted.append(set_patience(usual)[1])


def check(folder, files, extents, is_slow):
    """Read (file, first, count) from files of records of these sizes. Return the bytes hinted."""
    sources, records = [], []
    for number, sizes in enumerate(files):
        path = folder / str(number)
        records.append([bytes([(7 * number + n) % 256]) * size for n, size in enumerate(sizes)])
        held = native.Strings(records[-1])
        data, edges, _ = framing.frame(held.spans)
        path.write_bytes(data)
        index = np.array(list(itertools.pairwise(edges)))
        sources.append(((bytes(path), len(data), path.stat().st_mtime_ns), index, True))
    rows = []
    for file, first, count in extents:
        first %= len(files[file])
        rows.append((file, first, min(first + count, len(files[file]))))
    with reads(is_slow) as hinted:
        found = read_records(sources, np.array(rows))
    expected = [record for file, first, stop in rows for record in records[file][first:stop]]
    assert spans.to_objects(found[1], False) == expected
    return hinted[0]


def check_extents(numbers, counts):
    """The runs have each wanted record once and in order, and no two could be one."""
    firsts = np.cumsum([0, *counts])
    places, extents, order = extents_of(np.array(numbers, np.int64), firsts)
    runs = [(places[file], first, stop) for file, first, stop in extents.tolist()]
    assert all(0 <= first < stop <= counts[file] for file, first, stop in runs)
    assert all(a[0] < b[0] or a[2] < b[1] for a, b in itertools.pairwise(runs))
    listed = [firsts[file] + row for file, first, stop in runs for row in range(first, stop)]
    assert listed == sorted(set(numbers)) and [listed[at] for at in order] == numbers
    assert places == sorted({file for file, _, _ in runs})
