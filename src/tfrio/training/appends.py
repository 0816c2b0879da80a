"""Finds the epoch at which a resumed endless pass takes in appended shards.

All ranks and workers must choose the same epoch, and none may have begun it. Each has only one
state, and after equal steps they may be epochs apart. So each counts every consumer's share of each
epoch, and bounds how far those steps can have led. No bound depends on a seed that ranks may not
share.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.reading.random_access import as_array
from tfrio.schema.ragged import Array
from tfrio.training import stages
from tfrio.training.mixtures import MixedSource, weight_in
from tfrio.training.orders import lanes
from tfrio.training.orders.sequences import Epochs
from tfrio.training.orders.shares import Shares
from tfrio.training.passes import Pass
from tfrio.training.recipe import Recipe
from tfrio.training.sources import ViewSource
from tfrio.training.streams import Plan, reached_epochs


def cannot_take_appends(reason: str) -> ValueError:
    """Word the error for consumers that cannot agree on an epoch."""
    return ValueError(
        "shards were appended since the state was saved, and all ranks and workers must take them "
        f"in at the same epoch, but {reason}. Start a new pass with the same set_epoch() on every "
        "rank, or go on over the old shards with tfrio.read(path, version=...)"
    )


def begun_epochs(saved: Pass, more_steps: int, appended: Sequence[int]) -> list[int]:
    """List the last epoch of these views that any consumer may have begun, so many steps on."""
    recipe, plan = saved.recipe, saved.plan
    if saved.is_job_wide:
        epochs = reached_epochs(saved.cursor_after(more_steps).position or {})
    elif plan.parts == 1:
        epochs = reached_epochs(saved.settled_position())
    else:
        steps = saved.cursor.steps + more_steps + stages.POOL_BATCHES * bool(recipe.bucket_by)
        if plan.shuffle != "global":
            return _Reach(recipe, plan, steps, appended).epochs()
        epochs = reached_epochs(recipe.order(plan).seek(steps * plan.batch_size)[0])
    return [epochs[number % len(epochs)] for number in appended]


class _EpochEnd(NamedTuple):
    """What a source of a mixture without weights has given by the end of an epoch, and when."""

    time: float
    items: int
    size: int
    weight: int


def _epoch_at(ends: Sequence[_EpochEnd], time: float) -> int:
    return bisect.bisect_left(ends, time, 1, len(ends) - 1, key=lambda end: end.time) - 1


class _Reach:
    """Bounds the epochs that so many steps of a streaming order reach."""

    def __init__(self, recipe: Recipe, plan: Plan, steps: int, appended: Sequence[int]) -> None:
        self._source, self._packer, self._plan = recipe.source, recipe.packer, plan
        self._appended, self._views = appended, recipe.source.views
        self._sizes: dict[tuple[ViewSource, bool], Array] = {}
        self._wanted, self._longest = steps * plan.batch_size, 1  # in tokens, if they are packed
        packer = recipe.packer
        counts_all = packer is not None or not recipe.source.weights
        counted = self._views if counts_all else [self._views[number] for number in appended]
        nbytes = sum(view.bytes_to_count(packer is not None) for view in counted)
        if nbytes > lanes.LARGEST_DOWNLOAD:
            raise cannot_take_appends(f"finding it would download {nbytes / 2**30:,.1f} GiB")
        if packer is not None:
            self._wanted = self._wanted * packer.width + packer.pool_tokens * packer.keeps_whole
            self._longest = max(int(self._sizes_of(view, False).max(initial=1)) for view in counted)

    def epochs(self) -> list[int]:
        """List the last epoch of each appended view."""
        plan = self._plan
        places = itertools.product(range(plan.world_size), range(plan.worker_count))
        found = [self._of_consumer(dataclasses.replace(plan, rank=r, worker=w)) for r, w in places]
        return [plan.first_epoch + max(epochs) for epochs in zip(*found)]

    def _of_consumer(self, plan: Plan) -> list[int]:
        """Count the epochs that one consumer may have left behind, in each appended view."""
        source, longest = self._source, self._longest
        if not isinstance(source, MixedSource):
            return [_epochs_before(self._wanted, self._totals(source, plan))]
        totals = list(map(self._totals, source.views, source.streaming_plans(plan)))
        if (weights := source.weights) is None:
            return self._epochs_without_weights(totals)
        # Each source is within one item of its share, and has looked at its next.
        per_weight = (self._wanted + (len(weights) + 1) * longest) / sum(weights)
        return [
            _epochs_before(per_weight * weights[number] + longest + 1, totals[number])
            for number in self._appended
        ]

    def _epochs_without_weights(self, totals: Sequence[Iterator[tuple[int, int]]]) -> list[int]:
        """Go on by epochs, until the sources surely give enough before any leaves the latest."""
        ends = [[_EpochEnd(0, 0, 0, 1)] for _ in totals]
        for epoch, latest in enumerate(zip(*totals), self._plan.first_epoch):
            for view, own, (count, size) in zip(self._views, ends, latest):
                weight = weight_in(view, epoch)
                time = own[-1].time + (count - own[-1].items) / weight
                own.append(_EpochEnd(time, count, size, weight))
            # A source looks into the next epoch once it has given its last item.
            item_time = 1 / min(end.weight for own in ends for end in (own[1], own[-1]))
            time = min(own[-1].time for own in ends) - item_time
            if sum(self._least_size(own, time) for own in ends) >= self._wanted:
                break
        return [_epoch_at(ends[number], time + item_time) for number in self._appended]

    def _least_size(self, ends: Sequence[_EpochEnd], time: float) -> float:
        """Bound from below what a source has given by this time."""
        epoch = _epoch_at(ends, time)
        before, after = ends[epoch], ends[epoch + 1]
        items_left = (after.time - time) * after.weight + 1
        return max(before.size, after.size - items_left * self._longest)

    def _totals(self, view: ViewSource, plan: Plan) -> Iterator[tuple[int, int]]:
        """Yield a consumer's items so far, and their total size, at the end of each epoch."""
        count = size = empty = 0
        for items, tokens in self._shares(view, plan):
            count, size, empty = count + items, size + tokens, 0 if items else empty + 1
            if empty > stages.PATIENCE * plan.parts:
                raise cannot_take_appends(
                    f"worker {plan.worker} of rank {plan.rank} gets no records, and has stopped"
                )
            yield count, size

    def _shares(self, view: ViewSource, plan: Plan) -> Iterator[tuple[int, int]]:
        """Yield a consumer's items in each epoch, and their total size."""
        is_numbered = isinstance(self._source, MixedSource) and self._source.is_small(view)
        order = view.sequence(plan) if is_numbered else view.order(plan)
        filters_late = isinstance(order, stages.Filtering)
        order = order.source if isinstance(order, stages.Filtering) else order
        first = 0
        for epoch in itertools.count(plan.first_epoch):
            if isinstance(order, Epochs):  # dealt an item at a time, by `GlobalOrder`
                turn = (plan.worker * plan.world_size + plan.rank - first) % plan.parts
                stop = first + view.at(epoch).numbered.count
                offsets, first = np.arange(first + turn, stop, plan.parts), stop
                numbers = order.locate(offsets)[1] if len(offsets) else offsets
            else:
                assert isinstance(order, Shares)
                if self._packer is None and not filters_late:
                    yield (count := order.epoch_count(epoch)), count
                    continue
                numbers = order.item_numbers(epoch)
            sizes = self._sizes_of(view.at(epoch), filters_late)[numbers]
            yield int(np.count_nonzero(sizes)), int(sizes.sum())

    def _sizes_of(self, view: ViewSource, filters_late: bool) -> Array:
        """Measure each record: its tokens, or else 1. One that a late filter drops has 0."""
        if (view, filters_late) not in self._sizes:
            packer, sizes = self._packer, view.lengths(self._packer)
            if packer is None or sizes is None:
                sizes = np.ones(view.view.count(), np.int8)
            elif packer.keeps_whole:
                sizes = sizes.clip(max=packer.width)
            if filters_late:
                every, kept = view.view.unfiltered().numbers(), view.view.numbers()
                passing, sizes = sizes, np.zeros(len(every), sizes.dtype)
                sizes[np.isin(as_array(every), as_array(kept))] = passing
            self._sizes[view, filters_late] = sizes
        return self._sizes[view, filters_late]


def _epochs_before(wanted: float, totals: Iterator[tuple[int, int]]) -> int:
    return next(epochs for epochs, (_, size) in enumerate(totals) if size >= wanted)
