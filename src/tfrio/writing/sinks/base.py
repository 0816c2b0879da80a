"""The base class of sinks, and the records that a sink takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio.codec.encode import Framed
from tfrio.schema.ragged import Array
from tfrio.storage.sets.staging import Receipt

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio.writing.encoding.partition_keys import Keys


class Rows(NamedTuple):
    """Records on their way to one output."""

    framed: Framed
    numbers: Array | range  # each record's row in the whole input
    sidecar: pa.Table | None = None
    keys: Keys | None = None
    # Gives the bookmark of a shard that ends before a row: JSON that says where a resume goes on.
    bookmark_at: Callable[[int], object] = lambda _: None

    def number_array(self) -> Array:
        """Return `numbers` as an array."""
        numbers = self.numbers
        return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers

    def records(self) -> Array:
        """Return a span for each record, with its framing."""
        data, offsets, _ = self.framed
        return spans.spans_in(data, offsets[:-1], offsets[1:])

    def take(self, rows: Array) -> Rows:
        """Copy some of the records."""
        framed = Framed(*spans.join(self.records().take(rows)), self.framed.crcs[rows])
        sidecar = self.sidecar
        if sidecar is not None:
            from tfrio.writing.sidecar import take

            sidecar = take(sidecar, rows)
        keys = self.keys and self.keys._replace(codes=self.keys.codes[rows])
        return Rows(framed, self.number_array()[rows], sidecar, keys, self.bookmark_at)

    def slice(self, start: int, stop: int) -> Rows:
        """Return a view of consecutive records, without their keys."""
        data, offsets, crcs = self.framed
        framed = Framed(data, offsets[start : stop + 1], crcs[start:stop])
        sidecar = None if self.sidecar is None else self.sidecar.slice(start, stop - start)
        return Rows(framed, self.numbers[start:stop], sidecar)


class Sink:
    """Takes one split's records. This class only keeps them, in `rows`."""

    def __init__(self) -> None:
        self.rows: list[Rows] = []

    def write(self, rows: Rows) -> None:
        """Add records."""
        self.rows.append(rows)

    def end_shard(self, number: int, bookmark: object = None) -> None:
        """End the shard with this number. Input that is reordered is never cut into shards."""

    def finish(self, bookmark: object = None) -> list[Receipt]:
        """End the last shard, and return the staged shards in order."""
        return []

    def write_all(self, batches: Iterable[Rows]) -> list[Receipt]:
        """Write these records and finish, or else leave nothing."""
        try:
            for rows in batches:
                self.write(rows)
            return self.finish()
        except BaseException:
            self.abort(rewind=True)
            raise

    def abort(self, rewind: bool = False) -> None:
        """Let go of every file and thread. With `rewind`, also remove the finished shards."""
        self.rows.clear()


def range_end(number: int, count: int, length: int) -> int:
    """Return the end of range `number` of `count`. The first ranges take the remainder."""
    size, longer = divmod(length, count)
    return (number + 1) * size + min(number + 1, longer)
