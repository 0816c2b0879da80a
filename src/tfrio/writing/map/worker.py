"""The worker's side of `write_map`: call the function on some items, and encode what it gives."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import reprlib
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from tfrio.columns.column import batch_bytes
from tfrio.columns.tables import is_table
from tfrio.errors import RowError, TfrioError
from tfrio.formats.source import Block
from tfrio.storage.stores.paths import redacted
from tfrio.storage.stores.secrets import Shared
from tfrio.storage.tfrecord.inflate import NOTHING
from tfrio.writing.encoding.encode import Known
from tfrio.writing.encoding.selection import needs_rng
from tfrio.writing.map.pickling import Raised, SharedWork, describe_error
from tfrio.writing.map.shared_memory import SlotAddress, SlotFiller
from tfrio.writing.plan import Plan
from tfrio.writing.result import Skip
from tfrio.writing.sources.base import Outcome
from tfrio.writing.sources.items import Gatherer
from tfrio.writing.sources.threads import add_piece

# A task stops early past either limit, since its size was guessed from the items before it.
MAX_TASK_BYTES = 16 << 20
MAX_TASK_SECONDS = 2.0


class _Redacting(reprlib.Repr):
    """Hides credentials before shortening, which could cut a URL's secret off from its start."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redacted(text), level)

    def repr_instance(self, value: object, level: int) -> str:
        try:
            return redacted(repr(value))
        except Exception:
            return super().repr_instance(value, level)


_SHORT = _Redacting()
_SHORT.maxstring = 2000


def describe_item(item: object) -> str:
    """Show an item in a message: briefly, and with no credentials."""
    text = redacted(_SHORT.repr(item))
    return text if len(text) <= 200 else f"{text[:100]}...{text[-100:]}"


class Call:
    """The work of `write_map`. If the function takes `rng`, each item gets a generator."""

    def __init__(self, function: Callable[..., object], seed: int) -> None:
        self.function, self._seed = function, seed

    @contextlib.contextmanager
    def start(self, task: Task, outcome: Outcome) -> Iterator[Callable[..., object]]:
        """Give the function to call on each of the task's items, in order."""
        positions = itertools.count(task.first)

        def with_rng(item: object) -> object:
            seed = np.random.SeedSequence(self._seed, spawn_key=[next(positions)])
            return self.function(item, rng=np.random.default_rng(seed))

        yield with_rng if needs_rng(self.function) else self.function


class Task:
    """Some consecutive items. A plain class, because Dask looks inside tuples and dataclasses."""

    def __init__(
        self, work: SharedWork, known: Known, hints: Any, items: list[Any], first: int
    ) -> None:
        self.first = first  # the number of the first item
        self.work, self.known, self.hints, self.items = work, known, hints, items
        self.slot: SlotAddress | None = None
        self.expected_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "items": Shared(self.items)}  # which keeps their stated secrets

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, items=state["items"].value)


@dataclasses.dataclass
class Report:
    """What became of a task."""

    outcome: Outcome
    seconds: float = 0.0
    raised: Raised | None = None
    culprit: int = 0  # the item that was being worked on then
    returned: bool = False  # whether any item gave something other than None


class _Encoder:
    def __init__(self, plan: Plan, task: Task, outcome: Outcome) -> None:
        self._plan, self._task, self._outcome, self.pieces = plan, task, outcome, outcome.pieces
        self._slot = task.slot and SlotFiller(task.slot, task.expected_bytes)
        self.gatherer = Gatherer(pixels=plan.pixel_inputs)
        self.rows = self.nbytes = 0  # in the pieces

    def add(self, item: object) -> None:
        if item is not None and (blocks := self.gatherer.add(item)):
            self._encode(blocks)

    def flush(self) -> None:
        self._encode(self.gatherer.flush())

    def _encode(self, blocks: Iterator[Block]) -> None:
        for chunk in (chunk for block in blocks for chunk in block.chunks(0, block.length)):
            slot, task = self._slot, self._task
            place = task.first, len(self.pieces)
            allocate = slot.allocate if slot else None
            piece = add_piece(self._outcome, self._plan, task.known, chunk, place, allocate)
            self.rows += piece.rows
            self.nbytes += len(piece.framed.data)
            if slot and slot.latest is not None:
                piece.framed, piece.in_slot_at = piece.framed._replace(data=NOTHING), slot.latest

    def drop(self, pieces: int) -> None:
        """Forget all but this many pieces."""
        self.gatherer.collector.take()
        del self.pieces[pieces:]
        self.rows = sum(piece.rows for piece in self.pieces)


class _UserError(Exception):
    """Wraps what the user's own code raised, as opposed to what encoding its results did."""


def _guarded(results: Iterator[object]) -> Generator[object, None, None]:
    try:
        yield from results
    except (Exception, SystemExit) as error:
        raise _UserError from error


def run(task: Task) -> Report:
    """Do a task in a worker. A failure is reported, so that the items before it still count."""
    (plan, work, skip_errors), watch = task.work.open()
    started = time.perf_counter()
    ends: list[int] = []
    report = Report(Outcome([], ends))
    encoder = _Encoder(plan, task, report.outcome)
    collector = encoder.gatherer.collector
    most_bytes = batch_bytes(len(task.known.dtypes), MAX_TASK_BYTES, narrow=2048)
    try:
        with work.start(task, report.outcome) as function:
            for index, item in enumerate(task.items):
                try:
                    report.returned |= _call(function, item, encoder, skip_errors)
                except _UserError as wrapper:
                    error = wrapper.__cause__ or wrapper
                    if isinstance(error, SystemExit):
                        error = TfrioError(f"the function called sys.exit({error.code!r})")
                    if not skip_errors:
                        report.raised, report.culprit = Raised(error), index
                        break
                    report.outcome.skips.append(
                        (index, Skip(None, redacted(describe_error(error))))
                    )
                ends.append(encoder.rows + collector.rows)
                if (
                    encoder.nbytes + collector.nbytes > most_bytes
                    or time.perf_counter() - started > MAX_TASK_SECONDS
                ):
                    break
        encoder.flush()
    except RowError as error:
        report.outcome.failure = RowError(error.problem, encoder.rows + error.row, error.feature)
    except Exception as error:
        report.raised, report.culprit = Raised(error), min(len(ends), len(task.items) - 1)
        report.outcome.ends = [end for end in ends if end <= encoder.rows]
    if watch is not None:
        watch.check()
    report.seconds = time.perf_counter() - started
    return report


def _call(
    function: Callable[..., object], item: object, encoder: _Encoder, skip_errors: bool
) -> bool:
    """Encode what the function gives for one item. Return False if that is None."""
    try:
        returned = function(item)
    except (Exception, SystemExit) as error:
        raise _UserError from error
    is_many = type(returned) is not dict and not is_table(returned)
    if not (is_many and isinstance(returned, list | tuple | Iterator)):
        encoder.add(returned)
    else:
        # An item is written whole or not at all, so what may yet be skipped is kept apart.
        apart = skip_errors and isinstance(returned, Iterator)
        if apart:
            encoder.flush()
        pieces = len(encoder.pieces)
        try:
            for result in _guarded(iter(returned)):
                encoder.add(result)
        except _UserError:
            if apart:
                encoder.drop(pieces)
            raise
    return returned is not None
