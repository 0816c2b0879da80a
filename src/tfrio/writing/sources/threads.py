"""Read a source in one thread, and encode its chunks on many."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfrio.codec.encode import Allocate
from tfrio.columns.chunks import Chunk
from tfrio.columns.tables import CHUNK_BYTES
from tfrio.errors import RowError
from tfrio.formats.source import Block, Source
from tfrio.parallel import BARRIER, thread_map
from tfrio.writing.encoding.encode import Known, Piece, encode
from tfrio.writing.plan import Plan
from tfrio.writing.sources.base import ComputedSource, Outcome, Request, cut
from tfrio.writing.sources.checksums import row_checksums
from tfrio.writing.sources.items import TableItem
from tfrio.writing.sources.splits import SplitBlock

# Less than this is encoded in less time than it takes to hand it to a thread.
LIGHT_BYTES = 64 << 10


class _Task(NamedTuple):
    chunk: Chunk | None
    outcome: Outcome  # for the task to fill
    split: int | None = None


def outcomes(source: Source, request: Request) -> Generator[Outcome, None, None]:
    """Yield the source's items from `request.start` on, encoded."""
    if isinstance(source, ComputedSource):
        yield from source.outcomes(request)
        return
    # A stream's length may be an estimate, which only matters if shards are cut by it.
    length = source.length if request.stops or source.fixed_columns else None
    whole = length if request.segment is None else None
    with contextlib.closing(source.parts(0 if request.checksum else request.start)) as blocks:
        yield from _encoded(_tasks(blocks, request, length), request, whole)


def pushed(blocks: Iterable[Block], request: Request) -> Generator[Outcome, None, None]:
    """Encode blocks that follow the item `request.start`."""
    tasks = (task for block in blocks for task in _tasks_of(block, 0, block.length))
    head, nbytes = [], 0
    for task in tasks:
        head.append(task)
        nbytes += 0 if task is BARRIER or task.chunk is None else task.chunk.nbytes
        if nbytes > 2 * CHUNK_BYTES:
            break
    else:  # threads are only worth starting for more than one chunk
        request = request._replace(workers=1)
    return _encoded(itertools.chain(head, tasks), request, None)


def _tasks(blocks: Iterable[Block], request: Request, length: int | None) -> Iterator[_Task]:
    try:
        for first, block, start, stop in cut(blocks, request.start, request.stops, length):
            if first >= request.start:
                yield from _tasks_of(block, start, stop)
            elif request.checksum:
                for chunk in block.chunks(start, stop):
                    request.checksum.skip(row_checksums(chunk, request.plan))
    except RowError as error:
        yield _Task(None, Outcome([], failure=error))


def _tasks_of(block: Block, start: int, stop: int) -> Iterator[_Task]:
    of_split = block if isinstance(block, SplitBlock) else None
    is_table = isinstance(of_split.block if of_split else block, TableItem)
    for chunk in block.chunks(start, stop):
        outcome = Outcome([], () if is_table else None)
        if of_split:
            outcome.describe = functools.partial(of_split.describe, start)
            start += 0 if is_table else chunk.rows
        yield _Task(chunk, outcome, of_split.split if of_split else None)
    if is_table:
        yield _Task(None, Outcome([], (0,)))
        yield BARRIER  # the producer may fill the same arrays again


def _encoded(
    tasks: Iterator[_Task], request: Request, whole: int | None
) -> Generator[Outcome, None, None]:
    """Run the tasks, and yield their outcomes in order. A chunk of `whole` rows is the only one."""

    def work(numbered: tuple[int, _Task]) -> Outcome:
        number, (chunk, outcome, split) = numbered
        if chunk is None:
            return outcome
        try:
            if request.checksum:  # first, since a transform may change its input in place
                outcome.checksums = row_checksums(chunk, request.plan)
            place = request.segment or 0, request.start, number
            is_alone = chunk.rows == whole
            piece = add_piece(outcome, request.plan, request.known(), chunk, place, None, is_alone)
            if split is not None:
                piece.labels = np.full(piece.rows, split)
        except RowError as error:
            outcome.failure = copy.copy(error)  # without its frames, which hold the outcome
        return outcome

    def weigh(numbered: tuple[int, _Task]) -> int:
        return 0 if (chunk := numbered[1].chunk) is None else chunk.nbytes

    def is_light(numbered: tuple[int, _Task]) -> bool:
        chunk = numbered[1].chunk
        if chunk is None or chunk.rows == whole:
            return True
        return chunk.nbytes < LIGHT_BYTES and request.plan.transform is None

    queue = (task if task is BARRIER else (n, task) for n, task in enumerate(tasks))
    return thread_map(work, queue, request.workers, weigh, is_light)


def add_piece(
    outcome: Outcome,
    plan: Plan,
    known: Known,
    chunk: Chunk,
    place: tuple[int, ...],
    allocate: Allocate | None,
    is_alone: bool = False,
) -> Piece:
    """Encode a chunk into an outcome. Unless it is the whole input, check users' transforms."""
    if plan.transform is not None and not is_alone:
        from tfrio.transforms.row_check import RowCheck

        chunk.row_check = RowCheck(thorough=known.in_prefix)
    piece = encode(plan, known, chunk, place, allocate)
    outcome.pieces.append(piece)
    if chunk.row_check is not None:
        outcome.not_rowwise = outcome.not_rowwise or chunk.row_check.error
    return piece
