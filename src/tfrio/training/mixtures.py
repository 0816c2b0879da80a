"""Several views as one source.

Without weights, an epoch has every record once. With weights, it ends when the first view has been
read once. Each view's part of it is its *quota*, and the next epoch goes on from there.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from tfrio.columns.cast import cast
from tfrio.columns.column import Column, concat
from tfrio.errors import RowError, SchemaError
from tfrio.frameworks.outputs import Output
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.merge import meaning_conflict, merge_decoded, with_meaning
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.documents import Packer
from tfrio.training.items import Columns, Items, Names, Numbered, join
from tfrio.training.orders.sequences import ENDLESS, Blend, Chain, ItemSequence
from tfrio.training.orders.shares import exact_counts
from tfrio.training.sources import Source, ViewSource, sequence_of
from tfrio.training.stages.mixing import Mixing, Quota
from tfrio.training.stages.packing import Decoding
from tfrio.training.streams import Plan, Stream

_SMALL_BYTES = 256 << 10  # an epoch of less would cost more to set up than to read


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


class MixedRecords(Items):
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
        """The size of so many average records."""
        total = sum(items.nbytes for _, items in self._parts)
        return total * len(self) // max(int(self._firsts[-1]), 1)

    def slice(self, start: int, stop: int) -> MixedRecords:
        """Return consecutive records."""
        return MixedRecords(self._source, self._parts, self._rows[start:stop])

    def take(self, rows: Array) -> MixedRecords:
        """Return the records in these rows."""
        return MixedRecords(self._source, self._parts, self._rows[rows])

    @classmethod
    def concat(cls, parts: Sequence[MixedRecords]) -> MixedRecords:
        """Put records end to end."""
        before = splits_from([each._firsts[-1] for each in parts])
        rows = np.concatenate([each._rows + first for each, first in zip(parts, before)])
        return MixedRecords(parts[0]._source, [p for each in parts for p in each._parts], rows)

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
        """Decode each view's records, and bring them to the types that all share."""
        (views, places), source = self._by_view(), self._source
        parts = [source.decode(view, items, names) for view, items in views.items()]
        return {name: concat([part[name] for part in parts]).take(places) for name in parts[0]}

    def place(self, name: str, row: int) -> str:
        """Name a record by its file and number."""
        (items,) = self.slice(row, row + 1)._by_view()[0].values()
        return items.place(name, 0)

    def sizes(self) -> Array:
        """Measure each record in bytes."""
        return np.asarray(np.concatenate([items.sizes() for _, items in self._parts])[self._rows])


class _NumberedPart:
    """One view's numbered records, as records of the mixture."""

    def __init__(self, source: MixedSource, view: int, records: Numbered) -> None:
        self._source, self._view, self._records = source, view, records
        self.count, self.records_per_item = records.count, records.records_per_item

    def read(self, numbers: Array) -> Items:
        return self._source.labelled(self._view, self._records.read(numbers))


class MixedSource(Source):
    """Several views, whose features must agree.

    Args:
        weights: One for each view, or None for every record once.
        labels: Each view's number among the datasets that the user gave.
    """

    def __init__(
        self,
        views: Sequence[ViewSource],
        weights: Sequence[float] | None,
        labels: Sequence[int],
        source_column: str | None,
    ) -> None:
        self._views, self.weights, self._labels = views, weights, labels
        self._source_column, self.reader = source_column, views[0].reader
        self._is_sample = False
        self.files = [file for view in views for file in view.files]
        extra = {} if source_column is None else {source_column: Feature("int64", ())}
        self.schema = Schema(_joint_schema(views) | extra)

    @property
    def views(self) -> Sequence[ViewSource]:
        """The views that have a weight."""
        return self._views

    def with_views(self, views: Sequence[ViewSource]) -> MixedSource:
        """Mix other views in the same way."""
        return MixedSource(views, self.weights, self._labels, self._source_column)

    def for_sample(self) -> MixedSource:
        """Make a mixture with the same types, whose first records can be had without counting."""
        sample = self.with_views(self._views)
        sample._is_sample = True
        return sample

    def columns(self) -> dict[str, Output]:
        """Describe the features that the views share."""
        return {name: Output(feature) for name, feature in self.schema.items()}

    def labelled(self, view: int, records: Items) -> MixedRecords:
        """Make one view's records into records of the mixture."""
        return MixedRecords(self, [(view, records)], np.arange(len(records)))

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
        tables = [view.lengths(packer) for view in self._views]
        counts = [view.view.count() for view in self._views]
        totals = [n if t is None else int(t.sum(dtype="i8")) for n, t in zip(counts, tables)]
        if not all(totals):
            raise ValueError("a dataset of the mixture has no records; give it a weight of 0")
        time = min(total / weight for total, weight in zip(totals, self.weights))
        return [
            max(round(time * weight / total * (total if in_tokens else count)), 1)
            for weight, total, count in zip(self.weights, totals, counts)
        ]

    def stream(self, plan: Plan, packer: Packer | None = None) -> Stream:
        """Merge a stream of each view."""
        plans, weights = self._plans(plan), self.weights
        if plan.is_frozen or self._is_sample:
            orders = [view.order(own) for view, own in zip(self._views, plans)]
            weights = weights or [1.0] * len(orders)
        else:
            plans = [dataclasses.replace(p, batch_size=1, drop_remainder=False) for p in plans]
            if weights and plan.epochs is not None:
                orders = list(map(_quota_of, self._views, plans, self._quotas(packer, False)))
            else:
                orders = list(map(_all_of, self._views, plans))
            weights = weights or [max(view.at(0).view.count(), 1) for view in self._views]
        if packer is None:
            return Mixing(orders, weights, plan, self.labelled, False)
        documents = [Decoding(order, packer, plan) for order in orders]
        by_tokens = bool(self.weights) or plan.is_frozen
        return Mixing(documents, weights, plan, lambda _, items: items, by_tokens)

    def sequence(self, plan: Plan, packer: Packer | None = None) -> ItemSequence:
        """Permute all the records together, or with weights, blend a sequence of each view."""
        lasts = [*sorted({last for view in self._views for last, _ in view.earlier}), ENDLESS]
        eras = [
            [
                (
                    last,
                    _NumberedPart(self, n, view.at(last).numbered),
                    view.at(last).lengths(packer),
                )
                for last in lasts
            ]
            for n, view in enumerate(self._views)
        ]
        sizes = [view.reader.record_bytes for view in self._views]
        if self.weights is None:
            chained = [
                (last, Chain(parts), None if packer is None else np.concatenate(tables))
                for last, (_, parts, tables) in zip(lasts, (zip(*era) for era in zip(*eras)))
            ]
            return sequence_of(chained, plan, packer, max(sizes))
        quotas = self._quotas(packer, packer is not None and not packer.keeps_whole)
        sources = [
            sequence_of(own_eras, own, packer, size, None if plan.epochs is None else quota)
            for own_eras, own, size, quota in zip(eras, self._plans(plan), sizes, quotas)
        ]
        shares = self.weights if plan.epochs is None else [source.count for source in sources]
        return Blend(sources, shares, plan.seed)


def _all_of(view: ViewSource, plan: Plan) -> Stream:
    """Stream all of a view. A small one that repeats for ever is numbered, many epochs at once."""
    first = view.at(0)
    nbytes: float = sum(file.size for file in first.files)
    if plan.epochs is None and first.view.selection is not None:
        nbytes = first.view.unfiltered().count() * first.reader.record_bytes
    is_small = plan.epochs is None and nbytes <= _SMALL_BYTES
    return view.global_order(plan) if is_small else view.order(plan)


def _quota_of(view: ViewSource, plan: Plan, quota: int) -> Stream:
    """Stream a view's quota for each epoch of the pass, from where the earlier epochs stopped."""
    total, epochs = view.view.count(), (plan.first_epoch, plan.first_epoch + (plan.epochs or 0))
    first, stop = (int(exact_counts(plan, total, quota * n).flat[plan.part]) for n in epochs)
    endless = view.order(dataclasses.replace(plan, first_epoch=0, epochs=None), is_exact=True)
    return Quota(endless, first, stop - first, plan)
