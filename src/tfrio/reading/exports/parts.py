"""A view in parts that other processes can read, each by itself: the tasks of Dask and Spark."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from tfrio.parallel import Workers
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.files import DataFile
from tfrio.reading.filters import Filter
from tfrio.reading.orders import cells, order_v1
from tfrio.reading.orders.items import Records
from tfrio.reading.orders.order_v1 import Segment
from tfrio.reading.orders.segments import FileSegments
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View, read_segments


class Part:
    """Some of a view's records. A plain class, so that Dask does not look inside."""

    def __init__(self, view: View) -> None:
        self._view: View | None = view
        self.fields = view.reader.fields
        self._token: object = os.urandom(16)

    def __dask_tokenize__(self) -> object:
        return self._token

    def payloads(self) -> Iterator[Payloads]:
        """The records, read in this thread."""
        assert self._view is not None
        return self._view.payloads(Workers(1))


class _FilePart(Part):
    """A file or a range of one. It does not carry the other files with it."""

    def __init__(
        self, file: DataFile, segment: Segment, fields: Fields, filters: Sequence[Filter]
    ) -> None:
        self._file, self._segment, self.fields, self._filters = file, segment, fields, filters
        where = file.name, tuple(file.file.stat), segment.low, file.skip_damage
        self._token = os.urandom(16) if filters else (*where, repr(fields.schema))

    def payloads(self) -> Iterator[Payloads]:
        source = FileSegments([self._file], Records(self.fields))
        return read_segments(source, [self._segment], self._filters, self.fields, Workers(1))


def split(view: View, part_bytes: int) -> list[Part]:
    """At least one part: for each file, and for each range of about this size in a plain one."""
    reader = view.reader
    if view.selection is not None:
        count, step = view.count(), max(int(part_bytes / reader.record_bytes), 1)
        return [Part(view.resolved(low, low + step)) for low in range(0, max(count, 1), step)]
    parts: list[Part] = []
    cut = []
    for file in reader.files:
        segments = [Segment(0)]
        is_large = file.size > part_bytes + order_v1.SMALLEST_CUT
        if is_large and not (file.skip_damage or file.is_compressed):
            lows = range(0, file.size, part_bytes)
            segments = [Segment(0, low, min(low + part_bytes, file.size)) for low in lows]
            cut.append(file)
        parts += [_FilePart(file, segment, reader.fields, view.filters) for segment in segments]
    with Workers(reader.workers) as workers:
        cells.prepare(cut, workers)
    return parts
