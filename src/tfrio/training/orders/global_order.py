"""The global order: one sequence of items for the whole job, whoever reads them.

The sequence is cut into rounds of one batch for each rank. With a batch size of 2 and three ranks,
rank 1 takes offsets 2 and 3, then 8 and 9, and so on. A rank's workers take its rounds in turn. A
position is the offset at which a round starts, so it means the same to any rank, at any world size
and batch size.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.files import fit_in_cache
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array
from tfrio.training.orders.sequences import ItemSequence, Selection
from tfrio.training.streams import Length, Plan, Position, Run, Stream, number_in

SMALLEST_SLOW_RECORD = 64 << 10  # below this, a costly seek for each record is refused
_SELECTED_AT_ONCE = 8192  # since NumPy has a cost for each call


def check_seeks(reader: Reader) -> None:
    """Raise if fetching records one by one would take many times as long as streaming them."""
    files, is_cached = [file for file in reader.files if file.size], fit_in_cache(reader.files)
    slow = next((f for f in files if (f.file.is_remote and not is_cached) or f.is_compressed), None)
    if slow is not None and not reader.is_stored:
        raise ValueError(
            "shuffle='global' reads each step by itself, which a "
            f"{'compressed' if slow.is_compressed else 'remote'} file such as {slow.name} does not "
            "allow. Pass shuffle=True, or use plain files that are local, or in a cache_dir whose "
            "cache_limit holds them all"
        )
    if slow is not None and (size := slow.first_record_bytes()) < SMALLEST_SLOW_RECORD:
        raise ValueError(
            f"shuffle='global' seeks to every record, which is too slow for records of {size:.0f} "
            f"bytes in a {'compressed' if slow.is_compressed else 'remote'} file such as "
            f"{slow.name}. Shuffle the data once with write(shuffle=True) and read it with "
            "shuffle=True, or use plain files that are local, or in a cache_dir whose "
            "cache_limit holds them all"
        )


class _Rounds:
    """The rounds from an offset to the end of a sequence."""

    def __init__(self, start: int, end: int, plan: Plan) -> None:
        self._start, self._end, self._plan = min(start, end), end, plan
        self._size, world = plan.batch_size * plan.world_size, plan.world_size
        self.whole, left = divmod(end - self._start, self._size)
        self.count = self.whole + (left > 0)
        # With fewer items left than ranks, the round before gives up some of its own.
        self._borrows = plan.even and 0 < left < world and self.whole > 0 and plan.batch_size > 1
        self._borrows &= not plan.drop_remainder
        self.whole -= self._borrows

    def offset(self, number: int) -> int:
        """Return the offset at which a round starts."""
        if self._borrows and number == self.count - 1:
            return self._end - self._plan.world_size
        return min(self._start + number * self._size, self._end)

    def short_batch(self, number: int) -> range:
        """Return this rank's offsets in a round that is not whole."""
        plan, low, high = self._plan, self.offset(number), self.offset(number + 1)
        rank, world, left = plan.rank, plan.world_size, high - low
        if not plan.even or world == 1:
            first = low + rank * plan.batch_size
            return range(min(first, high), min(first + plan.batch_size, high))
        if plan.drop_remainder:
            return range(0)
        if left < world:  # only a repeated item can give every rank this step
            return range(low + rank % left, low + rank % left + 1)
        return range(low + left * rank // world, low + left * (rank + 1) // world)

    def short_batches(self) -> list[range]:
        """List this consumer's last batches, which come from rounds that are not whole."""
        plan, numbers = self._plan, range(self.whole, self.count)
        return [self.short_batch(n) for n in numbers if n % plan.worker_count == plan.worker]


class GlobalOrder(Stream):
    """One consumer's batches of a sequence.

    Args:
        prepare: Called before any item is read. It raises if having none is an error.
    """

    def __init__(self, sequence: ItemSequence, plan: Plan, prepare: Callable[[int], None]) -> None:
        self._sequence, self._plan, self._prepare = sequence, plan, prepare

    def start(self) -> Position:
        """Return the start of the sequence."""
        return {"epoch": self._plan.first_epoch, "offset": 0}

    def check(self, position: Position) -> None:
        """Check that the offset lies within an epoch."""
        number_in({"used": 0} | position, "used")
        if number_in(position, "offset") > self._sequence.per_epoch:
            raise ValueError("it is past the end of the data")
        for mark in position.get("sources", ()):
            for key in {"epoch", *mark}:
                number_in(mark, key)

    def _rounds(self, position: Position) -> _Rounds:
        sequence, done = self._sequence, position["epoch"] - self._plan.first_epoch
        sequence.restore(position.get("sources", ()))
        return _Rounds(done * sequence.per_epoch + position["offset"], sequence.count, self._plan)

    def _position(self, offset: int, used: int = 0) -> Position:
        # An epoch's end is not written as the next one's start, which a pass may not have.
        per_epoch = self._sequence.per_epoch
        done = max(offset - 1, 0) // max(per_epoch, 1)
        position = {
            "epoch": self._plan.first_epoch + done,
            "offset": offset - done * per_epoch,
            "sources": self._sequence.marks(offset + used),
        }
        return position | {"used": used} if used else position

    def length(self, may_read: bool = True, position: Position | None = None) -> Length:
        """Count this consumer's batches, from the start or from a position."""
        plan, rounds = self._plan, self._rounds(position or self.start())
        sizes = [len(batch) for batch in rounds.short_batches()]
        sizes = [n for n in sizes if n >= (plan.batch_size if plan.drop_remainder else 1)]
        whole = len(range(plan.worker, rounds.whole, plan.worker_count))
        return Length(whole + len(sizes), sizes == [plan.batch_size - 1, 1])

    def after_steps(self, position: Position, steps: int) -> Position:
        """Return the position after so many more of this consumer's batches. It reads nothing."""
        rounds, workers = self._rounds(position), self._plan.worker_count
        if workers == 1 and steps > rounds.count:
            raise ValueError(f"steps={steps} is more than the pass has")
        return self._position(rounds.offset(steps * workers))

    def seek(self, count: int) -> tuple[Position, int]:
        """Pass over whole batches by arithmetic."""
        steps, used = divmod(count, self._plan.batch_size)
        offset = self._rounds(self.start()).offset(steps * self._plan.worker_count)
        return self._position(offset, used), 0

    def _offsets(self, rounds: _Rounds) -> Iterator[Array]:
        """Yield this consumer's offsets, a good number of batches at a time."""
        plan, size = self._plan, self._plan.batch_size
        stride = size * plan.parts
        at_once = max(min(_SELECTED_AT_ONCE // size, self._sequence.span // stride), 1)
        numbers = range(plan.worker, rounds.whole, plan.worker_count)
        for step in range(0, len(numbers), at_once):
            first = rounds.offset(numbers[step]) + plan.rank * size
            firsts = first + stride * np.arange(len(numbers[step : step + at_once]))
            yield (firsts[:, None] + np.arange(size)).reshape(-1)
        yield from (np.array(batch) for batch in rounds.short_batches() if batch)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Look the items up in this thread, and read them on the workers."""
        plan, sequence, size = self._plan, self._sequence, self._plan.batch_size
        self._prepare(sequence.count)
        rounds, used = self._rounds(position), position.get("used", 0)
        per_run = max(int(in_order.TASK_BYTES / sequence.item_bytes), 1)
        per_run -= per_run % size if per_run > size else 0

        def after(taken: int) -> Position:
            steps, rest = divmod(taken, size)
            return self._position(rounds.offset(steps * plan.worker_count), rest)

        def parts() -> Iterator[tuple[Selection, int, slice]]:
            before = 0
            for offsets in self._offsets(rounds):
                selection, count = sequence.select(offsets), len(offsets)
                low = max(used - before, 0)
                while low < count:
                    # Runs start small, so that the first batches do not wait behind later reads.
                    high = min(low + min(per_run, size * (1 + (before + low) // (4 * size))), count)
                    yield selection, before + low, slice(low, high)
                    low = high
                before += count

        def read(part: tuple[Selection, int, slice]) -> Run:
            selection, before, rows = part
            return Run(selection(rows).compacted(), after, before)

        nbytes = int(per_run * sequence.item_bytes)
        yield from workers.map(read, parts(), lambda _: nbytes, depth=workers.count + 2)
