"""Several views as one source.

Without weights, an epoch has every record once. With weights, it ends when the first view has been
read once. Each view's part of it is its *quota*, and the next epoch goes on from there.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from tfrio.columns.cast import cast
from tfrio.columns.column import Column, concat
from tfrio.errors import RowError, SchemaError, whole_number
from tfrio.parallel import Workers
from tfrio.reading.permutation import hashes
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.merge import meaning_conflict, merge_decoded, with_meaning
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.documents import Packer
from tfrio.training.items import Columns, Items, Names, Numbered, interleave, join
from tfrio.training.orders.sequences import ENDLESS, Blend, ItemSequence
from tfrio.training.orders.shares import exact_counts
from tfrio.training.sources import Era, ViewSource, global_order, sequence_of
from tfrio.training.stages import Decoding, Stage
from tfrio.training.streams import (
    Length,
    Plan,
    Position,
    Positions,
    Run,
    Stream,
    reached_epochs,
)

_SMALL_BYTES = 256 << 10  # an epoch of less would cost more to set up than to read


class MixedSource:
    """Several views, whose features must agree. It serves a loader as a `ViewSource` does.

    Args:
        weights: One for each view, or None for every record once.
        labels: Each view's number among the datasets that the user gave.
    """

    window = None

    def __init__(
        self,
        views: Sequence[ViewSource],
        weights: Sequence[float] | None,
        labels: Sequence[int],
        source_column: str | None,
    ) -> None:
        self.views, self.weights, self._labels = views, weights, labels
        self._source_column = source_column
        self.reader = views[0].reader  # for the number of threads and the storage options
        self.files = [file for view in views for file in view.files]
        extra = {} if source_column is None else {source_column: Feature("int64", ())}
        self.schema = Schema(_joint_schema(views) | extra)

    def with_views(self, views: Sequence[ViewSource]) -> MixedSource:
        """Mix other views in the same way."""
        return MixedSource(views, self.weights, self._labels, self._source_column)

    def labelled(self, view: int, records: Items) -> Items:
        """Make one view's records into records of the mixture."""
        return _MixedRecords(self, [(view, records)], np.arange(len(records)))

    def decode(self, view: int, records: Items, names: Names) -> Columns:
        """Decode one view's records into the mixture's types."""
        decoded, columns = records.decode(names), {}
        for name in names or self.schema:
            if name == self._source_column:
                columns[name] = Column("int64", np.full(len(records), self._labels[view]))
                continue
            column, feature = decoded[name], self.schema[name]
            if column.values.dtype != object:  # which tensors of any shape are
                try:
                    column = cast(column, str(feature.dtype))
                except RowError as error:
                    place = records.place(name, error.row)
                    raise RowError(error.problem, 0, name).at(place) from None
                column = column.as_lists() if None in (feature.shape or ()) else column
            columns[name] = column
        return columns

    def _plans(self, plan: Plan) -> list[Plan]:
        """Give each view a seed of its own, since those of equal size would be shuffled alike."""
        return [dataclasses.replace(plan, seed=plan.seed + (n << 32)) for n in self._labels]

    def _quotas(self, packer: Packer | None, in_tokens: bool) -> list[int]:
        """Work out each view's part of an epoch: in tokens, or else in records."""
        assert self.weights is not None
        tables = [view.lengths(packer) for view in self.views]
        counts = [view.view.count() for view in self.views]
        totals = [n if t is None else int(t.sum(dtype="i8")) for n, t in zip(counts, tables)]
        if not all(totals):
            raise ValueError("a dataset of the mixture has no records; give it a weight of 0")
        time = min(total / weight for total, weight in zip(totals, self.weights))
        return [
            max(round(time * weight / total * unit), 1)
            for weight, total, unit in zip(self.weights, totals, totals if in_tokens else counts)
        ]

    @staticmethod
    def is_small(view: ViewSource) -> bool:
        """Tell whether an endless pass numbers a view's records, to read many epochs at once."""
        first = view.at(0)
        if first.view.selection is None:
            return sum(file.size for file in first.files) <= _SMALL_BYTES
        return first.view.unfiltered().count() * first.reader.record_bytes <= _SMALL_BYTES

    def streaming_plans(self, plan: Plan) -> list[Plan]:
        """Make the plan by which each view is streamed, an item at a time."""
        plans = self._plans(dataclasses.replace(plan, batch_size=1, drop_remainder=False))
        if plan.epochs is not None or plan.world_size == 1:
            return plans
        # Ranks share out one permutation of a small view, so their own seeds must not change it.
        return [
            dataclasses.replace(own, seed=own.seed - plan.seed) if self.is_small(view) else own
            for view, own in zip(self.views, plans)
        ]

    def _all_of(self, view: ViewSource, plan: Plan) -> Stream:
        is_numbered = plan.epochs is None and self.is_small(view)
        return global_order(view.sequence(plan), [view], plan) if is_numbered else view.order(plan)

    def stream(self, plan: Plan, packer: Packer | None = None) -> Stream:
        """Merge a stream of each view's records, or of their documents."""
        if plan.is_frozen or plan.is_sample:
            orders = list(map(ViewSource.order, self.views, self._plans(plan)))
            weights = self.weights or [1.0] * len(orders)
        else:
            plans = self.streaming_plans(plan)
            weights = self.weights or [weight_in(view, 0) for view in self.views]
            if self.weights and plan.epochs is not None:
                orders = list(map(_Quota, self.views, plans, self._quotas(packer, False)))
            else:
                orders = list(map(self._all_of, self.views, plans))
        # Without weights, a view that has grown must come more often.
        changes = [
            [] if self.weights else [(last, weight_in(view, last + 1)) for last, _ in view.earlier]
            for view in self.views
        ]
        if packer is None:
            return _Mixing(orders, weights, changes, plan, self.labelled, by_size=False)
        documents = [Decoding(order, packer, plan) for order in orders]
        by_tokens = bool(self.weights) or plan.is_frozen
        return _Mixing(documents, weights, changes, plan, lambda _, items: items, by_tokens)

    def _eras(self, numbers: Sequence[int], packer: Packer | None) -> list[Era]:
        """Number the records of some of the views together, before each append and now."""
        eras = []
        for last in sorted({ENDLESS, *(last for view in self.views for last, _ in view.earlier)}):
            views = {number: self.views[number].at(last) for number in numbers}
            records = _NumberedMixture(self, {n: view.numbered for n, view in views.items()})
            tables = [t for view in views.values() if (t := view.lengths(packer)) is not None]
            eras.append(Era(last, records, np.concatenate(tables) if packer else None))
        return eras

    def sequence(self, plan: Plan, packer: Packer | None = None) -> ItemSequence:
        """Permute all the records together, or with weights, blend a sequence of each view."""
        sizes = [view.reader.record_bytes for view in self.views]
        if self.weights is None:
            return sequence_of(self._eras(range(len(sizes)), packer), plan, packer, max(sizes))
        quotas = self._quotas(packer, packer is not None and not packer.keeps_whole)
        sources = [
            sequence_of(self._eras([n], packer), own, packer, sizes[n], plan.epochs and quota)
            for n, (own, quota) in enumerate(zip(self._plans(plan), quotas))
        ]
        shares = self.weights if plan.epochs is None else [source.count for source in sources]
        return Blend(sources, shares, plan.seed)


def weight_in(view: ViewSource, epoch: int) -> int:
    """Return the weight that gives each of a view's records once in this epoch."""
    return max(view.at(epoch).view.count(), 1)


def _joint_schema(views: Sequence[ViewSource]) -> dict[str, Feature]:
    """Merge the views' features. Meanings that disagree are dropped if the user stated the type."""
    schemas = [dict(view.schema) for view in views]
    for name in {name for view in views for name in view.origin.stated}:
        pairs = itertools.combinations([each[name] for each in schemas if name in each], 2)
        if any(itertools.starmap(meaning_conflict, pairs)):
            for schema in (each for each in schemas if name in each):
                schema[name] = with_meaning(schema[name], None)
    features = schemas[0]
    for schema in schemas[1:]:
        if odd := sorted(set(schema) ^ set(features)):
            raise SchemaError(
                f"only some of the datasets have {', '.join(map(repr, odd))}, so they cannot be "
                "mixed; read the features that they share, with columns="
            )
        features = {name: merge_decoded(name, features[name], schema[name]) for name in features}
    return features


class _MixedRecords(Items):
    """Records from several views, each of which is decoded by its own schema.

    Args:
        parts: Some records of one view, each with that view's place in the mixture.
        rows: Which of those records, counted end to end, these are.
    """

    def __init__(
        self, source: MixedSource, parts: Sequence[tuple[int, Items]], rows: Array
    ) -> None:
        self._source, self._parts, self._rows = source, parts, rows
        self._firsts = splits_from([len(items) for _, items in parts])

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        total = sum(items.nbytes for _, items in self._parts)
        return total * len(self) // max(int(self._firsts[-1]), 1)

    def slice(self, start: int, stop: int) -> _MixedRecords:
        return _MixedRecords(self._source, self._parts, self._rows[start:stop])

    def take(self, rows: Array) -> _MixedRecords:
        return _MixedRecords(self._source, self._parts, self._rows[rows])

    @classmethod
    def concat(cls, parts: Sequence[_MixedRecords]) -> _MixedRecords:
        before = splits_from([each._firsts[-1] for each in parts])
        rows = np.concatenate([each._rows + first for each, first in zip(parts, before)])
        return _MixedRecords(parts[0]._source, [p for each in parts for p in each._parts], rows)

    def _by_view(self) -> tuple[dict[int, Items], Array]:
        """Collect each view's records. Also returns where each record lies among those."""
        owners = self._firsts.searchsorted(self._rows, "right") - 1
        views = np.array([view for view, _ in self._parts])
        order = np.argsort(views[owners] * len(views) + owners, kind="stable")
        found: dict[int, list[Items]] = {}
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            owner = owners[rows[0]]
            view, items = self._parts[owner]
            found.setdefault(view, []).append(items.take(self._rows[rows] - self._firsts[owner]))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return {view: join(parts) for view, parts in found.items()}, places

    def decode(self, names: Names = None) -> Columns:
        views, places = self._by_view()
        parts = [self._source.decode(view, items, names) for view, items in views.items()]
        return {name: concat([part[name] for part in parts]).take(places) for name in parts[0]}

    def place(self, name: str, row: int) -> str:
        (items,) = self.slice(row, row + 1)._by_view()[0].values()
        return items.place(name, 0)

    def sizes(self) -> Array:
        return np.asarray(np.concatenate([items.sizes() for _, items in self._parts])[self._rows])


class _NumberedMixture:
    """The records of some of a mixture's views, numbered on from one view to the next."""

    records_per_item = 1.0

    def __init__(self, source: MixedSource, views: Mapping[int, Numbered]) -> None:
        self._source, self._views = source, list(views.items())
        self._firsts = splits_from([records.count for records in views.values()])
        self.count = int(self._firsts[-1])

    def read(self, numbers: Array) -> Items:
        def own(owner: int, rows: Array) -> Items:
            view, records = self._views[owner]
            return self._source.labelled(view, records.read(numbers[rows] - self._firsts[owner]))

        return interleave(self._firsts.searchsorted(numbers, "right") - 1, own)


class _Quota(Stage):
    """A view's quota for each epoch of the pass, from where the earlier epochs stopped."""

    _counts = ("taken",)

    def __init__(self, view: ViewSource, plan: Plan, quota: int) -> None:
        total, self._epochs = view.view.count(), plan.epochs or 0
        ends = plan.first_epoch * quota, (plan.first_epoch + self._epochs) * quota
        first, stop = (int(exact_counts(plan, total, end).flat[plan.part]) for end in ends)
        self._first, self._count, self._first_epoch = first, stop - first, plan.first_epoch
        endless = dataclasses.replace(plan, first_epoch=0, epochs=None)
        self.source = view.order(endless, is_exact=True)

    def _position(self, after: Positions, taken: int, count: int) -> Position:
        epoch = self._first_epoch + (taken + count) * self._epochs // (self._count + 1)
        return {"epoch": epoch, "from": after(count), "taken": taken + count}

    def start(self) -> Position:
        return {"epoch": self._first_epoch, "from": self.source.seek(self._first)[0], "taken": 0}

    def length(self, may_read: bool) -> Length:
        return Length(self._count)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        taken = position["taken"]
        with contextlib.closing(self.source.runs(position["from"], workers)) as runs:
            while taken < self._count:
                run = next(runs).slice(0, self._count - taken)
                yield Run(run.items, functools.partial(self._position, Positions([run]), taken))
                taken += len(run)


# Where a source stands: the position after so many more items, and the amount given by then.
_Place = tuple[Callable[[int], Position], Array]


@dataclasses.dataclass
class _Mixing(Stream):
    """Merges streams in proportion to their weights, until all have ended.

    Each item is due at a time: the amount that its source has given before it, plus a seeded
    fraction of its own, over the source's weight. Items come in order of time. So no source is ever
    more than one item from its share, and the position is just each source's own, with its amount.

    Attributes:
        sources: Each with a batch size of 1, so that its length is its number of items.
        changes: For each source, the epochs after which its weight changes, and the new weights.
        label: Marks some items with the number of their source.
        by_size: Whether an item counts for its size, and not for 1.
    """

    sources: Sequence[Stream]
    weights: Sequence[float]
    changes: Sequence[Sequence[tuple[int, int]]]
    plan: Plan
    label: Callable[[int, Items], Items]
    by_size: bool

    def start(self) -> Position:
        each = [{"from": source.start(), "amount": 0} for source in self.sources]
        return {"epoch": self.plan.first_epoch, "sources": each}

    def check(self, position: Position) -> None:
        for source, own in zip(self.sources, position["sources"], strict=True):
            for amount in (own["amount"], *own.get("changed", ())):
                whole_number("each amount", amount, 0)
            source.check(own["from"])

    def length(self, may_read: bool) -> Length | None:
        lengths = [source.length(may_read) for source in self.sources]
        if None in lengths or self.plan.is_frozen:
            return None
        return Length(self.plan.steps_for(sum(each.steps for each in lengths if each)))

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield merged runs, each up to the end of some source's current run."""
        owns, plan = position["sources"], self.plan
        places = [_saved_place(own) for own in owns]
        changed = [list(own.get("changed", ())) for own in owns]  # the amount at each change
        heads: dict[int, tuple[Run, Array]] = {}  # each source's next items, and their times
        streams = {n: each.runs(owns[n]["from"], workers) for n, each in enumerate(self.sources)}
        try:
            while True:
                for number in sorted(streams.keys() - heads.keys()):
                    if (run := next(streams[number], None)) is not None:
                        sizes = run.items.sizes() if self.by_size else np.ones(len(run), np.int64)
                        amounts = places[number][1][-1] + splits_from(sizes)
                        bits = hashes(amounts[:-1], plan.seed, plan.first_epoch, plan.part, number)
                        due = amounts[:-1] + (bits >> np.uint64(48)) / 2**16 * sizes
                        heads[number] = run, self._times(number, run, due, changed[number])
                        places[number] = Positions([run]), amounts
                    elif plan.epochs is None:
                        raise ValueError(
                            f"a dataset of the mixture has no records for worker {plan.worker} of "
                            f"rank {plan.rank}; give it a weight of 0, or use fewer workers"
                        )
                    elif plan.is_frozen:  # such a pass ends with its first source
                        return
                    else:
                        del streams[number]
                if not heads:
                    return
                yield self._merge(heads, places, changed)
        finally:  # not an `ExitStack`, which fails if it is closed as the program ends
            for stream in streams.values():
                stream.close()

    def _times(self, number: int, run: Run, due: Array, changed: list[int]) -> Array:
        """Turn a run's amounts into times, and note in `changed` where its weight changes."""

        def epoch_of(row: int) -> int:
            return reached_epochs(run.position(run.skipped + row + 1))[0]

        weight, changes = self.weights[number], self.changes[number]
        for last, _ in changes[len(changed) :]:
            if epoch_of(len(run) - 1) > last:
                changed.append(int(due[bisect.bisect(range(len(run)), last, key=epoch_of)]))
        times = due / weight
        for amount, (_, following) in zip(changed, changes):
            times, weight = times + (due - amount).clip(0) * (1 / following - 1 / weight), following
        return np.asarray(times)

    def _merge(
        self, heads: dict[int, tuple[Run, Array]], places: list[_Place], changed: list[list[int]]
    ) -> Run:
        """Take items from the heads in order of time, until one of them has none left."""
        limit, ending = min((due[-1], number) for number, (_, due) in heads.items())
        parts, times, numbers, before = [], [], [], list(places)
        for number, (run, due) in sorted(heads.items()):
            # At equal times the earlier source comes first.
            if count := int(due.searchsorted(limit, "right" if number <= ending else "left")):
                parts.append(self.label(number, run.items.slice(0, count)))
                times.append(due[:count])
                numbers.append(np.full(count, number, np.int32))
                rest = run.after(count)
                heads[number] = rest, due[count:]
                places[number] = Positions([rest]), places[number][1][count:]
                if count == len(due):
                    del heads[number]
        order = np.argsort(np.concatenate(times), kind="stable")
        after = functools.partial(_mixed_position, before, changed, np.concatenate(numbers)[order])
        return Run(join(parts).take(order), after)


def _saved_place(own: Position) -> _Place:
    return lambda _: own["from"], np.array([own["amount"]])


def _mixed_position(
    places: Sequence[_Place], changed: Sequence[list[int]], sources: Array, count: int
) -> Position:
    used = np.bincount(sources[:count], minlength=len(places)).tolist()
    each: list[Position] = [
        {"from": after(n), "amount": int(amounts[n])} for (after, amounts), n in zip(places, used)
    ]
    for own, amounts in zip(each, changed):
        if passed := [amount for amount in amounts if amount < own["amount"]]:
            own["changed"] = passed
    return {"epoch": min(own["from"]["epoch"] for own in each), "sources": each}
