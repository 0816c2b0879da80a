"""An input that comes divided into splits, as one source, so that one commit publishes them all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping, Sequence

from tfrio.writing.sources.base import Cursor, Outcome, Request, Source, cut_at_stops
from tfrio.writing.sources.threads import ItemSource, RowSource, Unit, encoded


class SplitsSource(Source):
    """The splits one after another. With `shards`, the rows of each one's first shard come first.

    That is because the job ends a shard of every split at the same places in the input.
    """

    def __init__(self, splits: Mapping[str, RowSource | ItemSource], shards: int | None) -> None:
        self._splits = splits
        lengths = [source.length for source in splits.values()]
        known = [length for length in lengths if length is not None]
        self.length = sum(known) if known == lengths else None
        self.replayable = all(source.replayable for source in splits.values())
        self._turns: Sequence[tuple[int, int | None]] = list(enumerate(lengths))
        if shards and known == lengths:
            self._turns = list(_shard_by_shard(known, shards))

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        with contextlib.ExitStack() as stack:
            cursors = [stack.enter_context(source.cursor()) for source in self._splits.values()]
            cursor = _TurnsCursor(list(self._splits), cursors, self._turns)
            yield from encoded(cut_at_stops(cursor, request, self.length), request)

    def identity(self) -> Mapping[str, object]:
        return {"the lengths of the splits": [source.length for source in self._splits.values()]}


def _shard_by_shard(lengths: Sequence[int], shards: int) -> Iterator[tuple[int, int]]:
    """Each split's index and number of rows, for each shard in turn.

    The rows that are left over are dealt to the shards in one round, so that the totals are those
    of equal ranges: 5 and 4 rows in 3 shards are 2 + 1, 2 + 1 and 1 + 2.
    """
    for shard in range(shards):
        dealt = 0
        for split, length in enumerate(lengths):
            size, left_over = divmod(length, shards)
            yield split, size + ((shard - dealt) % shards < left_over)
            dealt += left_over


class _TurnsCursor:
    """Takes from each split in turn: so many items, or with None all that it has."""

    def __init__(
        self,
        names: Sequence[str],
        cursors: Sequence[Cursor[Unit]],
        turns: Sequence[tuple[int, int | None]],
    ) -> None:
        self._names, self._cursors = names, cursors
        self._turns = list(reversed(turns))
        self._positions = [0] * len(names)

    def skip(self, count: int) -> int:
        done = 0
        while self._turns and done < count:
            split, wanted = self._next_turn(count - done)
            done += self._moved(wanted, self._cursors[split].skip(wanted or 0))
        return done

    def take(self, count: int | None) -> Generator[Unit, None, int]:
        done = 0
        while self._turns and (count is None or done < count):
            split, wanted = self._next_turn(None if count is None else count - done)
            got = 0 if wanted == 0 else (yield from self._labelled(split, wanted))
            done += self._moved(wanted, got)
        return done

    def _next_turn(self, most: int | None) -> tuple[int, int | None]:
        split, left = self._turns[-1]
        return split, min((count for count in (left, most) if count is not None), default=None)

    def _moved(self, wanted: int | None, got: int) -> int:
        split, left = self._turns.pop()
        self._positions[split] += got
        if got == wanted != left:
            self._turns.append((split, None if left is None else left - got))
        return got

    def _labelled(self, split: int, count: int | None) -> Generator[Unit, None, int]:
        units, first = self._cursors[split].take(count), self._positions[split]
        while True:
            try:
                unit = next(units)
            except StopIteration as end:
                return int(end.value)
            if isinstance(unit, Unit):  # and not a barrier
                describe = functools.partial(_place, self._names[split], first)
                first += getattr(unit.chunk, "rows", 0) if unit.ends is None else len(unit.ends)
                unit = unit._replace(describe=describe, split=split)
            yield unit


def _place(split: str, first: int, item: int) -> str:
    return f"row {first + item} of the split {split!r}"
