"""The ordered end of the writer: takes encoded units as they come, and feeds the sinks."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio.codec.encode import Framed
from tfrio.errors import RowError, SchemaError
from tfrio.progress import Progress
from tfrio.schema.ragged import Array
from tfrio.writing.encode import Piece, Plan
from tfrio.writing.inference.names import check_names
from tfrio.writing.inference.types import Inference, KnownTooLate
from tfrio.writing.result import Skip
from tfrio.writing.sink import Rows, Sink


@dataclasses.dataclass
class Outcome:
    """One unit of input, encoded."""

    pieces: list[Piece]
    # For each item that ends in this unit, the unit's rows up to there. None if each row is one.
    ends: Sequence[int] | None = None
    skips: list[tuple[int, Skip]] = dataclasses.field(default_factory=list)  # by item of the unit
    ends_shard: int | None = None
    failure: RowError | None = None  # at a row of the unit, after the pieces
    describe: Callable[[int], str] | None = None  # names an item of the unit, for errors
    notes: Any = None  # for the source


class Position(NamedTuple):
    """A boundary between items of the input."""

    item: int = 0
    row: int = 0


class _Placed(NamedTuple):
    outcome: Outcome
    row: int  # its first
    before: Position  # the last boundary at or before that row

    def boundary(self, row: int) -> Position:
        ends = self.outcome.ends
        if ends is None:
            return Position(self.before.item + row - self.row, row)
        items = bisect.bisect_right(ends, row - self.row)
        return (
            Position(self.before.item + items, self.row + ends[items - 1]) if items else self.before
        )


class StartOver(Exception):
    """The input has shown a wider type, and has to be read again from its start."""

    def __init__(self, seeds: Mapping[str, str] | None = None) -> None:
        super().__init__(seeds)
        self.seeds = dict(seeds or {})


class Pipeline:
    """Applies inference to pieces in order, splits them, and writes them.

    Args:
        start: Where the source is to begin.
        shard_ends: For the source: each shard that is a range of items, and where it ends.
        eager: Write the prefix at once, and again in the rare case that its kinds change, so that
            early shards survive a failure. Otherwise it is held back.
        replayable: A type that shows too late raises StartOver, instead of SchemaError.
        fixed_columns: The first piece shows every column that the input has.
        checkpoint: Called before a shard ends.
    """

    def __init__(
        self,
        plan: Plan,
        inference: Inference,
        sinks: Sequence[Sink],
        *,
        start: Position = Position(),  # noqa: B008
        shard_ends: Sequence[tuple[int, int]] = (),
        segment: int = 0,
        eager: bool = False,
        replayable: bool = False,
        fixed_columns: bool = False,
        progress: Progress | None = None,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        self.plan, self.inference, self.start = plan, inference, start
        self.row, self.position, self.shard_ends = start.row, start, shard_ends
        self.skips: list[tuple[int, Skip]] = []
        self._sinks, self._segment, self._eager = sinks, segment, eager
        self._replayable, self._fixed_columns = replayable, fixed_columns
        self._progress, self._checkpoint = progress, checkpoint
        self._prefix: list[_Placed] = []
        self._prefix_kinds: Any = None
        self._prefix_corrections: list[Any] = []
        self._skips_saved = [0] * len(sinks)

    def push(self, outcome: Outcome) -> None:
        """Take the next unit."""
        placed = _Placed(outcome, self.row, self.position)
        was_in_prefix = self.inference.in_prefix
        for piece in outcome.pieces:
            try:
                self.inference.observe(piece, self.row)
            except RowError as error:
                if isinstance(error, KnownTooLate) and self._replayable:
                    raise StartOver(error.seeds) from None
                raise self._located(error, placed, self.row + error.row) from None
            self.row += piece.rows
        if outcome.failure is not None:
            raise self._located(outcome.failure, placed, placed.row + outcome.failure.row)
        if self._fixed_columns and outcome.pieces:
            check_names(self.plan, self.inference, all_seen=True)
            self._fixed_columns = False
        self.skips += [(placed.before.item + item, skip) for item, skip in outcome.skips]
        self.position = placed.boundary(self.row)
        if was_in_prefix:
            self._prefix.append(placed)
            self._write_prefix()
        else:
            self._write(placed)
        if self._progress is not None:
            nbytes = sum(len(piece.framed.data) for piece in outcome.pieces)
            steps = self.position.item - placed.before.item
            self._progress.advance(steps, self.row - placed.row, nbytes)

    def _located(self, error: RowError, placed: _Placed, row: int) -> SchemaError:
        describe = placed.outcome.describe
        if describe is None:
            return error.at(f"row {row}")
        return error.at(f"row {row} ({describe(placed.boundary(row).item - placed.before.item)})")

    def _corrections(self, placed: _Placed) -> list[Any]:
        firsts = np.cumsum([placed.row, *(piece.rows for piece in placed.outcome.pieces)])
        return [
            self.inference.corrections(p, int(f)) for p, f in zip(placed.outcome.pieces, firsts)
        ]

    def _write_prefix(self) -> None:
        if self.inference.in_prefix and not self._eager:
            return
        written = self._prefix_corrections
        if self._prefix_kinds != self.inference.known.dtypes:
            self._prefix_kinds = self.inference.known.dtypes
            if written != [self._corrections(placed) for placed in self._prefix[: len(written)]]:
                for sink in self._sinks:
                    sink.rewind()
                self.inference.unsettle()
                self._skips_saved = [0] * len(self._sinks)
                written.clear()
        for placed in self._prefix[len(written) :]:
            written.append(self._corrections(placed))
            self._write(placed)
        if not self.inference.in_prefix:
            self._prefix, self._prefix_corrections = [], []

    def _write(self, placed: _Placed) -> None:
        row = placed.row
        for piece in placed.outcome.pieces:
            try:
                piece = self.inference.settle(piece, row)
            except RowError as error:
                raise self._located(error, placed, row + error.row) from None
            labels = piece.labels
            if self.plan.split is not None and labels is None:
                from tfrio.writing.split import labels_by_position

                labels = labels_by_position(self.plan.split, self._segment, row, piece.rows)
            for index, sink in enumerate(self._sinks):
                progress_at = functools.partial(self._progress_at, index, placed)
                if labels is None:
                    numbers = range(row, row + piece.rows)
                    sink.write(Rows(piece.framed, numbers, piece.sidecar, progress_at))
                else:
                    chosen = np.flatnonzero(labels == index)
                    framed, sidecar = _subset(piece, chosen)
                    sink.write(Rows(framed, row + chosen, sidecar, progress_at))
            row += piece.rows
        if placed.outcome.ends_shard is not None:
            for index, sink in enumerate(self._sinks):
                progress = functools.partial(self._progress_at, index, placed, row)
                sink.end_shard(placed.outcome.ends_shard, progress)

    def _progress_at(self, output: int, placed: _Placed, row: int) -> Any:
        return self.progress(output, placed.boundary(row), row)

    def progress(self, output: int, position: Position, row: int) -> Any:
        """What a receipt says of the input, for a shard that ends before `row`."""
        self._checkpoint()
        first = self._skips_saved[output]
        last = bisect.bisect_left(self.skips, position.item, key=lambda pair: pair[0])
        self._skips_saved[output] = last
        skips = [[item, skip.reason] for item, skip in self.skips[first:last]]
        return {"row": row, "item": position.item, "item_row": position.row, "skips": skips}

    def finish(self, more_elsewhere: bool = False) -> None:
        """The input is over: write what was held back."""
        if self.inference.in_prefix:
            self.inference.end_prefix(self.row, of_input=not more_elsewhere)
            self._write_prefix()


def _subset(piece: Piece, rows: Array) -> tuple[Framed, Any]:
    data, offsets, crcs = piece.framed
    joined = spans.join(spans.spans_in(data, offsets[rows], offsets[rows + 1]))
    sidecar = None
    if piece.sidecar is not None:
        from tfrio.writing.sidecar import take

        sidecar = take(piece.sidecar, rows)
    return Framed(*joined, crcs[rows]), sidecar
