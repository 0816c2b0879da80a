"""The stage that drops the records which a view's filters refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.filters import Filter, passing
from tfrio.reading.orders.items import payloads_of
from tfrio.reading.orders.runs import Decoder, Plan, Position, Run, Stream, joined, subset
from tfrio.reading.orders.tasks import Task, tasks

_TASK_FEATURES = 40  # sizes the tasks: a test has as much set-up as so many columns


def filtered(runs: Sequence[Run], filters: Sequence[Filter], fields: Fields) -> Run:
    """The records of these runs that pass."""
    run = joined(runs)
    kept = subset(run, passing(filters, fields, payloads_of([run])))
    if 4 * len(kept.items) > len(run.items):
        return kept
    few = payloads_of([kept]).copied()
    return kept._replace(items=few.spans, store=few.owners, held_bytes=few.nbytes)


def kept_runs(
    runs: Generator[Run, None, None], keep: Callable[[Sequence[Run]], Run], workers: Workers
) -> Generator[Run, None, None]:
    """`keep` applied to the runs, in parallel. Some results may be empty."""

    def apply(task: Task) -> Run:
        return keep(task.runs)

    return workers.map(apply, tasks(runs, _TASK_FEATURES), lambda task: task.nbytes)


def not_empty(runs: Generator[Run, None, None], plan: Plan, what: str) -> Iterator[Run]:
    """The runs that have items. An endless stream with none for a whole epoch is an error."""
    empty_since = np.inf
    with contextlib.closing(runs):
        for run in runs:
            if len(run.items):
                empty_since = np.inf
                yield run
            elif plan.epochs is None:
                epoch = run.position(run.skipped)["epoch"]
                empty_since = min(empty_since, epoch)
                if epoch > empty_since + 1:
                    if plan.worker_count > 1:  # the rank's other workers may have some
                        return
                    whose = f"rank {plan.part} of {plan.parts} gets"
                    whose = whose if plan.parts > 1 else "there are"
                    raise ValueError(f"{whose} no {what} to repeat for ever")
            del run


class Filtering:
    """A `Stream` of the records that pass. Its position is that of the records before the test."""

    def __init__(
        self, source: Stream, filters: Sequence[Filter], fields: Fields, plan: Plan
    ) -> None:
        self._source, self._filters, self._fields, self._plan = source, filters, fields, plan
        self.decoder: Decoder = source.decoder
        self.start, self.check = source.start, source.check

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        runs = self._source.runs(first_epoch, position, workers)
        kept = kept_runs(runs, lambda some: filtered(some, self._filters, self._fields), workers)
        yield from not_empty(kept, self._plan, "records that pass the filter")
