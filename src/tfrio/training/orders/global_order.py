"""The global order: one permutation of all the items in each epoch, whoever reads them.

The epochs of a pass are laid end to end, and cut into rounds of one batch for each rank. With a
batch size of 2 and three ranks, rank 1 takes offsets 2 and 3, then 8 and 9, and so on. A rank's
workers take its rounds in turn. A position is the offset at which a round starts, so it means the
same to any rank, at any world size and batch size.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Generator, Iterator

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading.files import DataFile, fit_in_cache
from tfrio.reading.orders.items import Numbered, Records
from tfrio.reading.orders.permutation import Permutation
from tfrio.reading.orders.runs import Plan, Position, Run, number_in
from tfrio.reading.orders.tasks import TASK_BYTES
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array

SMALLEST_SLOW_RECORD = 64 << 10  # below this, a costly seek for each record is refused
_PERMUTED_AT_ONCE = 8192  # since NumPy has a cost for each call


def check_seeks(reader: Reader) -> None:
    """Raise if fetching records one by one would take many times as long as streaming them."""
    files, is_cached = [file for file in reader.files if file.size], fit_in_cache(reader.files)
    slow = next((f for f in files if (f.file.is_remote and not is_cached) or f.is_compressed), None)
    if slow is not None and (size := slow.first_record_bytes()) < SMALLEST_SLOW_RECORD:
        raise ValueError(
            f"shuffle='global' seeks to every record, which is too slow for records of {size:.0f} "
            f"bytes in a {'compressed' if slow.is_compressed else 'remote'} file such as "
            f"{slow.name}. Shuffle the data once with write(shuffle=True) and read it with "
            "shuffle=True, or use plain files that are local, or in a cache_dir whose "
            "cache_limit holds them all"
        )


def _position(first_epoch: int, count: int, offset: int, used: int = 0) -> Position:
    # An epoch's end is not written as the next one's start, which a pass may not have.
    epochs = max(offset - 1, 0) // max(count, 1)
    position = {"epoch": first_epoch + epochs, "offset": offset - epochs * count}
    return position | {"used": used} if used else position


class GlobalOrder:
    """A `Stream`: see the module."""

    def __init__(self, reader: Reader, kind: Records, items: Numbered, plan: Plan) -> None:
        self._reader, self._items, self._plan = reader, items, plan
        self.decoder = kind
        self._round = plan.batch_size * plan.world_size

    def start(self, epoch: int) -> Position:
        """See `Stream`."""
        return {"epoch": epoch, "offset": 0}

    def check(self, position: Position) -> None:
        """See `Stream`."""
        number_in({"used": 0} | position, "used")
        if number_in(position, "offset") > self._items.count:
            raise ValueError("it is past the end of the data")

    def _extent(self, first_epoch: int, position: Position) -> tuple[int, int]:
        """The offsets in the pass at which it goes on, and ends."""
        count, epochs = self._items.count, self._plan.epochs
        start = (position["epoch"] - first_epoch) * count + position["offset"]
        return start, 2**62 if epochs is None else count * epochs

    def _last_batch(self, start: int, end: int) -> range:
        """This rank's offsets in the last round, which is short or empty."""
        plan, left = self._plan, (end - start) % self._round
        low = end - left
        if not plan.even or not left or plan.world_size == 1:
            first = low + plan.rank * plan.batch_size
            return range(min(first, end), min(first + plan.batch_size, end))
        if plan.drop_remainder:
            return range(0)
        if left < plan.world_size:  # some ranks repeat an item, so that all have a step
            return range(low + plan.rank % left, low + plan.rank % left + 1)
        first, stop = (low + left * rank // plan.world_size for rank in (plan.rank, plan.rank + 1))
        return range(first, stop)

    def step_count(self, may_read: bool = True) -> int:
        """This consumer's batches in a whole pass."""
        plan = self._plan
        start, end = self._extent(0, self.start(0))
        last = len(self._last_batch(start, end))
        has_last = last == plan.batch_size if plan.drop_remainder else last > 0
        return len(range(plan.worker, (end - start) // self._round + has_last, plan.worker_count))

    def after_steps(self, first_epoch: int, position: Position, steps: int) -> Position:
        """The position after so many more of this consumer's batches. It reads nothing."""
        start, end = self._extent(first_epoch, position)
        offset = start + steps * self._plan.worker_count * self._round
        if self._plan.worker_count == 1 and steps > -(-(end - start) // self._round):
            raise ValueError(f"steps={steps} is more than the pass has")
        return _position(first_epoch, self._items.count, min(offset, end))

    def _offsets(self, start: int, end: int, at_once: int) -> Iterator[tuple[int, Array]]:
        """This consumer's offsets, `at_once` batches at a time, with the first one's step."""
        plan = self._plan
        whole = (end - start) // self._round
        rounds = range(plan.worker, whole, plan.worker_count)
        within = start + plan.rank * plan.batch_size + np.arange(plan.batch_size * (whole > 0))
        for step in range(0, len(rounds), at_once):
            firsts = np.array(rounds[step : step + at_once]) * self._round
            yield step, (firsts[:, None] + within).reshape(-1)
        if whole % plan.worker_count == plan.worker and (last := self._last_batch(start, end)):
            yield len(rounds), np.array(last)

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        plan, items = self._plan, self._items
        count, size = items.count, plan.batch_size
        if not count:
            problem = self.decoder.explain_nothing()
            if problem or plan.epochs is None:
                raise ValueError(problem or "there are no records to repeat for ever")
            return
        start, end = self._extent(first_epoch, position)
        if self._reader.record_bytes < SMALLEST_SLOW_RECORD and any(
            file.cached for file in self._reader.files
        ):
            self._reader.each_file(DataFile.download)
        item_bytes = items.records_per_item * self._reader.record_bytes + 128
        per_run = max(int(TASK_BYTES / item_bytes), 1)
        per_run -= per_run % size if per_run > size else 0
        stride, used = plan.worker_count * self._round, position.get("used", 0)

        @functools.lru_cache(2)
        def permutation(epoch: int) -> Permutation:
            return Permutation(count, plan.seed, first_epoch + epoch)

        def after(taken: int) -> Position:
            steps, rest = divmod(taken, size)
            return _position(first_epoch, count, min(start + steps * stride, end), rest)

        def pieces() -> Iterator[tuple[int, Array]]:
            for step, offsets in self._offsets(start, end, -(-_PERMUTED_AT_ONCE // size)):
                epochs, numbers = np.divmod(offsets, count)
                edges = [0, *(np.diff(epochs).nonzero()[0] + 1).tolist(), len(offsets)]
                for low, high in itertools.pairwise(edges):
                    numbers[low:high] = permutation(int(epochs[low]))(numbers[low:high])
                for low in range(0 if step else used, len(numbers), per_run):
                    yield step * size + low, numbers[low : low + per_run]

        def read(piece: tuple[int, Array]) -> Run:
            return items.run(piece[1])._replace(position=after, skipped=piece[0])

        yield from workers.map(read, pieces(), lambda piece: int(len(piece[1]) * item_bytes))
