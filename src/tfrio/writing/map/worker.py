"""Call the function of `write_map` on some items in a worker, and encode what it gives."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import reprlib
import time
from collections.abc import Callable, Iterator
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
from tfrio.writing.map.shared_memory import SlotFiller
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


@dataclasses.dataclass
class Call:
    """The work of `write_map`. If the function takes `rng`, each item gets a generator."""

    function: Callable[..., object]
    seed: int
    skips_errors: bool

    @contextlib.contextmanager
    def start(self, task: Task, outcome: Outcome) -> Iterator[Callable[..., object]]:
        """Give the function to call on each of the task's items, in order."""
        positions = itertools.count(task.first)

        def with_rng(item: object) -> object:
            seed = np.random.SeedSequence(self.seed, spawn_key=[next(positions)])
            return self.function(item, rng=np.random.default_rng(seed))

        yield with_rng if needs_rng(self.function) else self.function


class Task:
    """Some consecutive items. A plain class, because Dask looks inside tuples and dataclasses."""

    def __init__(
        self, work: SharedWork, known: Known, hints: Any, items: list[Any], first: int
    ) -> None:
        self.first = first  # the number of the first item
        self.work, self.known, self.hints, self.items = work, known, hints, items
        self.slot: SlotFiller | None = None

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


class _UserError(Exception):
    """Wraps what the user's own code raised, as opposed to what encoding its results did."""


def _guarded(results: Iterator[object]) -> Iterator[object]:
    try:
        yield from results
    except (Exception, SystemExit) as error:
        raise _UserError from error


class _Encoder:
    """Encodes what a task's items give into its outcome."""

    def __init__(self, plan: Plan, task: Task, outcome: Outcome) -> None:
        self._plan, self._task, self._outcome = plan, task, outcome
        self.gatherer = Gatherer(pixels=plan.pixel_inputs)
        self.rows = self.nbytes = 0  # in the pieces

    def call(self, function: Callable[..., object], item: object, may_skip: bool) -> bool:
        """Encode what the function gives for one item. Return False if that is None."""
        try:
            returned = function(item)
        except (Exception, SystemExit) as error:
            raise _UserError from error
        is_many = type(returned) is not dict and not is_table(returned)
        if not (is_many and isinstance(returned, list | tuple | Iterator)):
            self._add(returned)
            return returned is not None
        # An item is written whole or not at all, so what may yet be skipped is kept apart.
        if is_apart := may_skip and isinstance(returned, Iterator):
            self.encode(self.gatherer.flush())
        rows, count = self.rows, len(self._outcome.pieces)
        try:
            for result in _guarded(iter(returned)):
                self._add(result)
        except _UserError:
            if is_apart:
                self.gatherer.collector.take()
                self.rows, self._outcome.pieces[count:] = rows, []
            raise
        return True

    def _add(self, result: object) -> None:
        if result is not None and (blocks := self.gatherer.add(result)):
            self.encode(blocks)

    def encode(self, blocks: Iterator[Block]) -> None:
        task, outcome, slot = self._task, self._outcome, self._task.slot
        for chunk in (chunk for block in blocks for chunk in block.chunks(0, block.length)):
            place, allocate = (task.first, len(outcome.pieces)), slot.allocate if slot else None
            piece = add_piece(outcome, self._plan, task.known, chunk, place, allocate)
            self.rows += piece.rows
            self.nbytes += len(piece.framed.data)
            if slot and slot.latest is not None:
                piece.framed, piece.in_slot_at = piece.framed._replace(data=NOTHING), slot.latest


def run(task: Task) -> Report:
    """Do a task in a worker. A failure is reported, so that the items before it still count."""
    (plan, work), watch = task.work.open()
    started = time.perf_counter()
    ends: list[int] = []
    report = Report(outcome := Outcome([], ends))
    encoder = _Encoder(plan, task, outcome)
    collector = encoder.gatherer.collector
    most_bytes = batch_bytes(len(task.known.dtypes), MAX_TASK_BYTES, narrow=2048)
    try:
        with work.start(task, outcome) as function:
            for index, item in enumerate(task.items):
                try:
                    report.returned |= encoder.call(function, item, work.skips_errors)
                except _UserError as wrapper:
                    error = wrapper.__cause__ or wrapper
                    if isinstance(error, SystemExit):
                        error = TfrioError(f"the function called sys.exit({error.code!r})")
                    if not work.skips_errors:
                        report.raised, report.culprit = Raised(error), index
                        break
                    outcome.skips.append((index, Skip(None, redacted(describe_error(error)))))
                ends.append(encoder.rows + collector.rows)
                is_large = encoder.nbytes + collector.nbytes > most_bytes
                if is_large or time.perf_counter() - started > MAX_TASK_SECONDS:
                    break
        encoder.encode(encoder.gatherer.flush())
    except RowError as error:
        outcome.failure = RowError(error.problem, encoder.rows + error.row, error.feature)
    except Exception as error:
        report.raised, report.culprit = Raised(error), len(ends)
        outcome.ends = [end for end in ends if end <= encoder.rows]
    if watch is not None:
        watch.check()
    report.seconds = time.perf_counter() - started
    return report
