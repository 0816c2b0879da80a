"""Cut a view into parts that other processes can read: the tasks of Dask and Spark."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.decoder import Decoder
from tfrio.reading.extents import file_parts
from tfrio.reading.files import DataFile
from tfrio.reading.filters import BoundFilter, passing
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.storage.stores.secrets import Shared
from tfrio.storage.tfrecord import cell_table

_READ_BYTES = 4 << 20


class Part:
    """Some of a view's records, and their decoder. A plain class, since Dask looks in others."""

    def __init__(
        self, read: Callable[[Workers], Iterator[Payloads]], fields: Decoder, token: object = None
    ) -> None:
        self._read, self.fields, self._token = Shared(read), fields, token or os.urandom(16)

    def __dask_tokenize__(self) -> object:
        return self._token

    def payloads(self) -> Iterator[Payloads]:
        """Read the records in this thread."""
        return self._read.value(Workers(1))


def _read_file(
    file: DataFile,
    bounds: Sequence[int] | None,
    filters: Sequence[BoundFilter],
    decoder: Decoder,
    workers: Workers,
) -> Iterator[Payloads]:
    def parts() -> Generator[Payloads, None, None]:
        if bounds is None:
            yield from file_parts(file)
        else:
            first, offset, last, stop = bounds
            for block in file.blocks_from(first, offset, stop, _READ_BYTES, last):
                yield Payloads.of([block])

    test = functools.partial(passing, filters, decoder) if filters else None
    return in_order.regrouped(parts(), test, len(decoder.schema), workers)


def _cuts(file: DataFile, part_bytes: int) -> Sequence[Sequence[int] | None]:
    """List each part's first record and offset, and the next part's. None is the whole file."""
    is_small = file.size <= part_bytes + cell_table.SMALLEST_SHARD
    if is_small or file.skip_damage or file.is_compressed:
        return [None]
    cells = file.cell_starts()
    chosen = np.arange(0, file.size, part_bytes) // cell_table.CELL_BYTES
    edges = np.unique(cells[[*chosen, -1]], axis=0).tolist()
    return [low + high for low, high in itertools.pairwise(edges)]


def split(view: View, part_bytes: int) -> list[Part]:
    """Make at least one part: for each file, or each range of about this size in a plain one.

    A large file with no cell table is indexed here, so that every part starts at a true record.
    """
    reader, decoder = view.reader, view.decoder
    if view.selection is not None or not view.is_stored:
        count, step = view.count(), max(int(part_bytes / reader.record_bytes), 1)
        lows = range(0, max(count, 1), step)
        return [Part(view.resolved(low, low + step).payloads, decoder) for low in lows]
    parts, schema = [], repr(decoder.schema)
    for file, cuts in zip(reader.files, reader.each_file(lambda file: _cuts(file, part_bytes))):
        for bounds in cuts:
            # A part carries its own file, and not the others.
            read = functools.partial(_read_file, file, bounds, view.filters, decoder)
            token = file.name, tuple(file.file.stat), bounds, file.skip_damage, schema
            parts.append(Part(read, decoder, None if view.filters else token))
    return parts
