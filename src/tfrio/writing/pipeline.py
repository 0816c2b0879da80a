"""Pass encoded pieces, in order, through inference and the split, and into the sinks."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.errors import RowError, SchemaError
from tfrio.formats.source import Source
from tfrio.progress import Progress
from tfrio.storage.sets.staging import Receipt
from tfrio.writing.inference.history import Correction
from tfrio.writing.inference.types import Inference, KnownTooLate
from tfrio.writing.result import Skip
from tfrio.writing.sinks.base import Rows, Sink
from tfrio.writing.sources.base import Outcome, Request, StartOver
from tfrio.writing.sources.checksums import InputChecksum
from tfrio.writing.sources.threads import outcomes

# Once rounding is sure to be refused, so much more of an input that can be read again is encoded,
# so that the one error can name the other damaged features too.
_LOOK_AHEAD_BYTES = 256 << 20


class Position(NamedTuple):
    """A boundary between items of the input."""

    item: int = 0
    row: int = 0


class _Placed(NamedTuple):
    """An outcome, and where it lies in the whole input."""

    outcome: Outcome
    row: int  # its first
    before: Position  # the last boundary at or before that row
    shards: Sequence[int] = ()  # those that end with it

    def boundary(self, row: int) -> Position:
        """Return the last boundary at or before this row."""
        ends = self.outcome.ends
        if ends is None:
            return Position(self.before.item + row - self.row, row)
        items = bisect.bisect_right(ends, row - self.row)
        if not items:
            return self.before
        return Position(self.before.item + items, self.row + ends[items - 1])

    def located(self, error: RowError, first: int) -> SchemaError:
        """Name the row and item of an error, whose row counts from `first`."""
        row, describe = first + error.row, self.outcome.describe
        item = f" ({describe(self.boundary(row).item - self.before.item)})" if describe else ""
        return error.at(f"row {row}{item}")


@dataclasses.dataclass(eq=False)
class Pipeline:
    """One pass over a source: applies inference to pieces in order, splits them, and writes."""

    inference: Inference
    sinks: Sequence[Sink]  # one for each split
    source: Source
    start: Position = Position()  # noqa: RUF009
    skipped: Collection[int] = ()  # the items before `start` that an earlier attempt left out
    stops: Sequence[int] = ()  # with `shards=`, the item at which each shard ends
    done: int = 0  # the number of those shards that are finished
    segment: int | None = None  # the number of this part of the input, if parts are written apart
    # Write the first records at once, and again in the rare case that their kinds change, so that
    # early shards survive a failure. Otherwise they are held back.
    eager: bool = False
    can_rewrite: bool = True  # whether the sinks can start over when a type shows too late
    progress: Progress | None = None
    # Called before a shard ends. Only with one do shards get bookmarks.
    checkpoint: Callable[[], None] | None = None
    checksum: InputChecksum | None = None  # takes the input's checksums, which bookmarks keep

    def __post_init__(self) -> None:
        self.plan, self.row, self.position = self.inference.plan, self.start.row, self.start
        self.skips: list[tuple[int, Skip]] = []
        self._not_rowwise: SchemaError | None = None
        self._chunks = int(self.segment is not None or self.row > 0)  # that had rows, so far
        self._prefix: list[_Placed] = []
        self._prefix_kinds: Mapping[str, str] | None = None
        self._prefix_corrections: list[list[dict[str, Correction]]] = []
        self._skips_saved = [0] * len(self.sinks)
        self._may_start_over = self.can_rewrite and self.source.replayable
        self._checks_names = self.source.fixed_columns  # as soon as a piece shows them all
        self._look_ahead = _LOOK_AHEAD_BYTES if self._may_start_over else 0

    def request(self, workers: int) -> Request:
        """Describe what a source is to give next."""
        checksum = self.checksum if self.checksum and self.checksum.of_values else None
        place = self.position.item, self.stops[self.done :], self.skipped, self.segment
        return Request(self.plan, lambda: self.inference.known, workers, *place, checksum)

    def push(self, outcome: Outcome) -> None:
        """Take the next outcome."""
        placed = _Placed(outcome, self.row, self.position)
        was_in_prefix = self.inference.in_prefix
        self._chunks += sum(piece.rows > 0 for piece in outcome.pieces)
        self._not_rowwise = self._not_rowwise or outcome.not_rowwise
        if self._not_rowwise and self._chunks > 1:
            for sink in self.sinks:  # so that a resume, with a mended function, keeps none
                sink.abort(rewind=True)
            raise self._not_rowwise
        for piece in outcome.pieces:
            try:
                self.inference.observe(piece, self.row)
            except RowError as error:
                if isinstance(error, KnownTooLate) and self._may_start_over:
                    raise StartOver(error.seeds) from None
                raise placed.located(error, self.row) from None
            self.row += piece.rows
        if outcome.failure is not None:
            raise placed.located(outcome.failure, placed.row)
        nbytes = sum(int(piece.framed.offsets[-1]) for piece in outcome.pieces)
        if self._checks_names and outcome.pieces:
            self.inference.check_names()
            self._checks_names = False
        if self.inference.rounding.is_certain and not self.inference.in_prefix:
            self._look_ahead -= nbytes
            if self._look_ahead < 0:
                self.inference.rounding.check()
        self.skips += [(placed.before.item + item, skip) for item, skip in outcome.skips]
        self.position = placed.boundary(self.row)
        if self.stops:
            ended = bisect.bisect_right(self.stops, self.position.item)
            placed, self.done = placed._replace(shards=range(self.done, ended)), ended
        if was_in_prefix:
            self._prefix.append(placed)
            self._write_prefix()
        else:
            self._write(placed)
        if self.progress is not None:
            steps = self.position.item - placed.before.item
            self.progress.advance(steps, self.row - placed.row, nbytes)

    def _corrections(self, placed: _Placed) -> list[dict[str, Correction]]:
        pieces = placed.outcome.pieces
        firsts = itertools.accumulate((piece.rows for piece in pieces), initial=placed.row)
        return list(map(self.inference.corrections, pieces, firsts))

    def _write_prefix(self) -> None:
        """Write the first records, and start again if a later one has changed their kinds."""
        if self.inference.in_prefix and not self.eager:
            return
        written = self._prefix_corrections
        if self._prefix_kinds != self.inference.known.dtypes:
            self._prefix_kinds = self.inference.known.dtypes
            if written != [self._corrections(placed) for placed in self._prefix[: len(written)]]:
                for sink in self.sinks:
                    sink.abort(rewind=True)
                self.inference.unsettle()
                if self.checksum:
                    self.checksum.rewind()
                self._skips_saved = [0] * len(self.sinks)
                written.clear()
        for placed in self._prefix[len(written) :]:
            written.append(self._corrections(placed) if self.inference.in_prefix else [])
            self._write(placed)
        if not self.inference.in_prefix:
            self._prefix, self._prefix_corrections = [], []

    def _write(self, placed: _Placed) -> None:
        row = placed.row
        if self.checksum and placed.outcome.checksums is not None:
            self.checksum.add(placed.outcome.checksums)
        for piece in placed.outcome.pieces:
            try:
                piece = self.inference.settle(piece, row)
            except RowError as error:
                raise placed.located(error, row) from None
            if self.checksum and not self.checksum.of_values:
                self.checksum.add(piece.framed.crcs)
            labels = piece.labels
            if self.plan.split is not None and labels is None:
                from tfrio.transforms.split import labels_by_position

                first = self.plan.first_position + row
                labels = labels_by_position(self.plan.split, self.segment or 0, first, piece.rows)
            numbers = range(row, row + piece.rows)
            for index, sink in enumerate(self.sinks):
                bookmark_at = functools.partial(self._bookmark, index, placed)
                rows = Rows(piece.framed, numbers, piece.sidecar, piece.partitions, bookmark_at)
                sink.write(rows if labels is None else rows.take(np.flatnonzero(labels == index)))
            row += piece.rows
        for shard in placed.shards:
            for index, sink in enumerate(self.sinks):
                sink.end_shard(shard, self._bookmark(index, placed, row))

    def _bookmark(self, output: int, placed: _Placed | None, row: int) -> object:
        """Say where the input goes on after a shard that ends before `row`, for its receipt."""
        if self.checkpoint is None:
            return None
        self.checkpoint()
        position = placed.boundary(row) if placed else self.position
        first = self._skips_saved[output]
        last = bisect.bisect_left(self.skips, position.item, key=lambda pair: pair[0])
        self._skips_saved[output] = last
        skips = [(item, skip.reason) for item, skip in self.skips[first:last]]
        # The item that the row belongs to, its first row, and the skips since the last shard.
        bookmark = {"row": row, "item": position.item, "item_row": position.row, "skips": skips}
        if self.checksum:
            count = position.item + (row > position.row) if self.checksum.of_items else row
            bookmark["checksum"] = count, self.checksum.at(count)
        return bookmark

    def flush(self, more_elsewhere: bool = False) -> None:
        """End the input, and write what was held back. `more_elsewhere` is for a partition."""
        if self.done < len(self.stops):  # empty shards, of an input that gave nothing
            self.push(Outcome([], ()))
        if self.inference.in_prefix:
            self.inference.end_prefix(self.row, of_input=not more_elsewhere)
            if not (more_elsewhere or any(any(self._corrections(p)) for p in self._prefix)):
                self.inference.rounding.check()  # before an open file gets any record
            self._write_prefix()

    def finish(self) -> list[list[Receipt]]:
        """After `flush`, end each sink, and return its shards."""
        return [sink.finish(self._bookmark(n, None, self.row)) for n, sink in enumerate(self.sinks)]


def pull(new_pass: Callable[[dict[str, str]], Pipeline], workers: int) -> Pipeline:
    """Push a whole source through a pipeline, and through a new one whenever a type widens late.

    `new_pass` makes a pipeline, given the dtypes that features have turned out to have.
    """
    seeds: dict[str, str] = {}
    while True:
        pipeline = new_pass(seeds)
        if (schema := pipeline.source.copied_schema()) is not None:
            pipeline.inference.copy_from(schema)
        encoded = outcomes(pipeline.source, pipeline.request(workers))
        try:
            with contextlib.closing(encoded):
                for outcome in encoded:
                    pipeline.push(outcome)
                    del outcome
            return pipeline
        except StartOver as reason:
            seeds |= reason.seeds
