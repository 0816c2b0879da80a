"""Read records in a scattered order from files in which each seek is costly.

A record of a gzip shard costs its whole block, and a remote one a request. So the wanted records
are copied once, in their stored order, to a nameless temporary file, and are picked from there.
"""

from __future__ import annotations

import os
from collections.abc import Generator

import numpy as np

from tfrio._core import framing
from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.files import DataFile, index_files
from tfrio.reading.payloads import Origins, Payloads, grouped
from tfrio.reading.random_access import Numbering
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.tfrecord.scan import RecordFile


def is_worth_spooling(reader: Reader, numbers: Array | range) -> bool:
    """Tell whether these records are many, out of order, and in files that are slow to seek in."""
    if isinstance(numbers, range) or not reader.is_stored or (numbers[1:] >= numbers[:-1]).all():
        return False
    largest = max(reader.files, key=lambda file: file.size)
    is_slow = largest.file.is_remote or largest.is_compressed
    return is_slow and len(numbers) * reader.record_bytes > 2 * in_order.TASK_BYTES


def spooled(reader: Reader, numbers: Array, workers: Workers) -> Generator[Payloads, None, None]:
    """Yield the records with these numbers, in this order."""
    import tempfile

    distinct, ranks = np.unique(numbers, return_inverse=True)
    stored, size = reader.numbering, reader.record_bytes
    used = np.unique(stored.locate(distinct)[0]).tolist()
    index_files([reader.files[place] for place in used], reader.workers)

    def framed(at: Array) -> Array:
        records = stored.fetch(distinct[at])
        return framing.frame(records.spans)[0]

    def origins(rows: Array) -> Origins:
        places, rows = stored.locate(distinct[rows])
        offsets = np.empty_like(rows)
        for own in grouped(places):
            offsets[own] = reader.files[places[own[0]]].index()[rows[own], 0]
        return Origins([file.name for file in reader.files], places, offsets, rows)

    def picked(at: Array) -> Payloads:
        wanted, order = np.unique(ranks[at], return_inverse=True)
        found = copy.fetch(wanted)
        found = found if len(found.owners) == 1 else found.copied()
        return Payloads.inside(found, found.spans, lambda rows: origins(wanted[rows])).take(order)

    with tempfile.TemporaryFile() as scratch:
        for data in in_order.of_positions(framed, len(distinct), size, workers):
            scratch.write(data.data)
        scratch.seek(0)
        opened = OpenFile(scratch)
        file = DataFile(RecordFile(opened, opened.measure()), False, None)
        if os.path.exists(path := f"/dev/fd/{scratch.fileno()}"):  # so that the core reads it
            file.native = path.encode(), file.size, os.stat(path).st_mtime_ns
        copy = Numbering([file], 1)
        copy.count_to(np.inf)
        yield from in_order.of_positions(picked, len(numbers), size, workers)
