"""From strands to loads: interleave, shuffle in groups, and cut at the edges of batches."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tfrio.codec.decode import count_features
from tfrio.columns.column import batch_bytes
from tfrio.parallel import MAX_BYTES_IN_FLIGHT, Threads
from tfrio.reading.decoder import Fields
from tfrio.reading.loader.runs import CELL_BYTES, Records, Run
from tfrio.reading.loader.segments import Strand, permutation
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE

# Saved loader states rely on these two.
WIDTH = 128  # strands that a shuffle reads from in turn
GROUP_BYTES = 32 << 20

LOAD_BYTES = 1 << 20
_RUN_COST = 16 << 10  # so that tiny runs do not hold back the first batch


class Mark(NamedTuple):
    """The start of a group, with all that it takes to go on from there."""

    epoch: int
    group: int = 0
    admitted: int = 0  # strands that have been started
    active: tuple[tuple[int, int], ...] = ()  # those not yet finished, and their runs so far


class _Open:
    """A strand being read. Its next run may be on its way from another thread."""

    def __init__(self, number: int, runs: Generator[Run, None, None], taken: int = 0) -> None:
        self.number, self.taken = number, taken
        self.runs = itertools.islice(runs, taken, None)
        self.future: Any = None

    def take(self) -> Run | None:
        future, self.future = self.future, None
        self.taken += 1
        return next(self.runs, None) if future is None else future.result()


class _Interleaver:
    def __init__(
        self, start: Callable[[int], Generator[Run, None, None]], count: int, width: int, mark: Mark
    ) -> None:
        self._width = width
        self.admitted = mark.admitted
        self._active = collections.deque(_Open(n, start(n), taken) for n, taken in mark.active)
        self._unopened = (_Open(n, start(n)) for n in range(mark.admitted, count))
        self._waiting: collections.deque[_Open] = collections.deque()
        self._last_bytes = MAX_BYTES_IN_FLIGHT // 4

    def active(self) -> tuple[tuple[int, int], ...]:
        return tuple((strand.number, strand.taken) for strand in self._active)

    def take(self, threads: Threads | None) -> Run | None:
        """The next run. Which it is never depends on the threads."""
        while True:
            while len(self._active) < self._width:
                strand = self._waiting.popleft() if self._waiting else next(self._unopened, None)
                if strand is None:
                    break
                self._active.append(strand)
                self.admitted += 1
            if not self._active:
                return None
            if threads is not None:
                self._look_ahead(threads)
            strand = self._active.popleft()
            if (run := strand.take()) is not None:
                self._active.append(strand)
                self._last_bytes = run.held_bytes
                return run

    def _look_ahead(self, threads: Threads) -> None:
        count = min(threads.count, MAX_BYTES_IN_FLIGHT // (2 * self._last_bytes + 1) + 1)
        missing = count - len(self._active) - len(self._waiting)
        self._waiting.extend(itertools.islice(self._unopened, max(missing, 0)))
        for strand in itertools.islice(itertools.chain(self._active, self._waiting), count):
            strand.future = strand.future or threads.submit(next, strand.runs, None)


def groups(
    kind: Records, strands: Sequence[Strand], fields: Fields | None, mark: Mark, seed: int | None
) -> Generator[tuple[Mark, Run], None, None]:
    """The rest of an epoch, from `mark` on; shuffled if there is a seed."""
    order: Any = (
        range(len(strands)) if seed is None else permutation(len(strands), seed, mark.epoch)
    )

    def start(number: int) -> Generator[Run, None, None]:
        return kind.runs(strands[order[number]], fields, seed is not None)

    # Each open strand holds a step, so larger steps mean fewer strands.
    width = 1 if seed is None else WIDTH * CELL_BYTES // kind.step_bytes(fields, mixing=True)
    interleaver = _Interleaver(start, len(strands), width, mark)
    remote = any(file.file.is_remote for file in kind.files)
    with Threads(REQUESTS_AT_ONCE) as pool:
        for group in itertools.count(mark.group):
            mark = Mark(mark.epoch, group, interleaver.admitted, interleaver.active())
            runs, held = [], 0
            while (run := interleaver.take(pool if remote else None)) is not None:
                if len(run.items):
                    runs.append(run)
                    held += run.held_bytes + 1024
                    if seed is None or held >= GROUP_BYTES:
                        break
            if not runs:
                return
            if seed is not None:
                count = sum(len(run.items) for run in runs)
                runs = [kind.shuffled(runs, permutation(count, seed, mark.epoch, group))]
            yield mark, runs.pop()


class Place(NamedTuple):
    """Where in which group one run of a load lies."""

    mark: Mark
    start: int
    length: int


class Load(NamedTuple):
    """Items to be decoded together: whole batches, unless they are the last."""

    runs: list[Run]
    places: list[Place]
    length: int
    nbytes: int


def place_after(places: Sequence[Place], items: int) -> tuple[Mark, int]:
    """The group of the last of so many items of a load, and how many of its items are then used."""
    for place in places[:-1]:
        if items <= place.length:
            return place.mark, place.start + items
        items -= place.length
    return places[-1].mark, places[-1].start + min(items, places[-1].length)


def loads(
    source: Iterable[tuple[Mark, Run]], batch_size: int, features: int | None, skip: int = 0
) -> Generator[Load, None, None]:
    """Cut groups into loads, after the first `skip` items.

    If the number of `features` is not known, it is taken from the first record.
    """
    load = Load([], [], 0, 0)
    try:
        with contextlib.closing(iter(source)) as groups_:  # type: ignore[type-var]
            for mark, run in groups_:
                features = count_features(run.items) if features is None else features
                budget = batch_bytes(features, LOAD_BYTES, narrow=256)
                # Each feature takes some memory for every row, null or not.
                start, skip, item_bytes = skip, 0, run.item_bytes + features
                while start < len(run.items):
                    room = int(max(budget - load.nbytes, 0) / item_bytes)
                    batches = max(load.length // batch_size + 1, (load.length + room) // batch_size)
                    items = run.items[start : start + batches * batch_size - load.length]
                    load.runs.append(run._replace(items=items))
                    load.places.append(Place(mark, start, len(items)))
                    nbytes = load.nbytes + int(len(items) * item_bytes) + _RUN_COST
                    load = load._replace(length=load.length + len(items), nbytes=nbytes)
                    start += len(items)
                    if load.length == batches * batch_size:
                        yield load
                        load = Load([], [], 0, 0)
                del run
    except Exception:
        yield from _whole_batches(load, batch_size)  # the records before damage are good
        raise
    if load.length:
        yield load


def _whole_batches(load: Load, batch_size: int) -> Iterator[Load]:
    count = left = load.length - load.length % batch_size
    runs = []
    for run in load.runs:
        runs.append(run._replace(items=run.items[:left]))
        left -= len(runs[-1].items)
    if count:
        yield load._replace(runs=runs, length=count)


def in_order(
    kind: Records, features: int | None, strands: Any = None
) -> Generator[Load, None, None]:
    """Every record once, in loads."""
    strands = strands or [Strand(number) for number in range(len(kind.files))]
    return loads(groups(kind, strands, None, Mark(0), None), 1, features)
