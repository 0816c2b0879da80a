"""The stages that drop items as they stream past. Their position is that of their source."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Generator

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.views import View
from tfrio.training.items import Records
from tfrio.training.streams import (
    Length,
    Plan,
    Position,
    Run,
    Stream,
    joined,
    nothing_to_repeat,
    subset,
)

_PATIENCE = 16  # epochs for each consumer, after which a share that is dealt anew counts as empty


class Thinning(Stream):
    """Drops some items. An endless stream in which none is ever left is an error."""

    _what: str  # names the items that are left

    def __init__(self, source: Stream, plan: Plan) -> None:
        self._source, self._plan = source, plan

    @abc.abstractmethod
    def _thinned(
        self, runs: Generator[Run, None, None], workers: Workers
    ) -> Generator[Run, None, None]:
        """Yield what is left of the runs, even where that is nothing."""

    def start(self) -> Position:
        """Return the source's start."""
        return self._source.start()

    def check(self, position: Position) -> None:
        """Check the source's position."""
        self._source.check(position)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the runs that have items left."""
        plan, empty_since = self._plan, math.inf
        patience = _PATIENCE * plan.parts if plan.shuffle and plan.parts > 1 else 1
        runs = self._thinned(self._source.runs(position, workers), workers)
        with contextlib.closing(runs):
            for run in runs:
                if len(run):
                    empty_since = math.inf
                    yield run
                elif plan.epochs is None:
                    epoch = run.position(run.skipped)["epoch"]
                    empty_since = min(empty_since, epoch)
                    if epoch > empty_since + patience:
                        if plan.worker_count > 1:  # the rank's other workers may have some
                            return
                        raise nothing_to_repeat(plan, self._what, plan.parts > 1)
                del run


class Filtering(Thinning):
    """Keeps the records that pass a view's filters."""

    _what = "records that pass the filter"

    def __init__(self, source: Stream, view: View, plan: Plan) -> None:
        super().__init__(source, plan)
        self._view = view

    def _passing(self, task: in_order.Task[Run]) -> Run:
        run = joined(task.parts)
        records = run.items
        assert isinstance(records, Records)
        rows = self._view.passing(records.payloads)
        return subset(run, rows, Records(in_order.kept(records.payloads, rows), records.decoder))

    def _thinned(
        self, runs: Generator[Run, None, None], workers: Workers
    ) -> Generator[Run, None, None]:
        tasks = in_order.tasks(runs, in_order.FILTER_FEATURES)
        return workers.map(self._passing, tasks, lambda task: task.nbytes)

    def length(self, may_read: bool) -> Length | None:
        """Count the view, or else the records of this consumer's share that pass."""
        plan, view = self._plan, self._view
        if plan.epochs is None or not (may_read or (view.is_counted and plan.parts == 1)):
            return None
        if plan.parts == 1:
            return Length(plan.steps_for(view.count() * plan.epochs))
        with Workers(view.reader.workers) as workers:
            return Length(plan.steps_for(sum(map(len, self.runs(self.start(), workers)))))
