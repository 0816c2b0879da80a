"""What a loader reads: the records or windows of a view, or a mixture of views."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol

from tfrio.frameworks.outputs import Output
from tfrio.parallel import Workers
from tfrio.reading.files import DataFile
from tfrio.reading.orders.filtering import Filtering
from tfrio.reading.orders.items import Numbered, Records
from tfrio.reading.orders.runs import Plan, Stream
from tfrio.reading.orders.segments import NumberedSegments, Segments
from tfrio.reading.reader import Reader
from tfrio.reading.views import View
from tfrio.schema.feature import Feature, Schema
from tfrio.training import appends
from tfrio.training.orders.global_order import GlobalOrder, check_seeks
from tfrio.training.orders.streaming import StreamingOrder
from tfrio.training.orders.window_shapes import WindowShape
from tfrio.training.orders.windows import Compacting, Windows, WindowsAlong, scattered
from tfrio.training.stages.mixing import MixedDecoder, Mixing
from tfrio.training.stages.packing import Documents


class Needs(NamedTuple):
    """What a loader's other options ask of its source."""

    any_length: Sequence[str] = ()  # features whose length must not be guessed from a sample
    takes_objects: bool = False  # nothing looks at the bytes of a value before the user does
    names_records: bool = False  # an error after decoding may have to name its record
    as_bytes: Sequence[str] = ()  # features whose strings the user never gets as objects


class Source(Protocol):
    """It remembers what it has counted."""

    schema: Schema
    reader: Reader  # the first, which gives the number of threads and the storage options
    files: Sequence[DataFile]
    window: WindowShape | None

    def given(self, needs: Needs) -> Source:
        """This source, set up for a loader."""

    def before_appends(self, marks: Container[object]) -> Source:
        """This source without the files that were appended after these marks."""

    def columns(self) -> dict[str, Output]:
        """What each decoded column holds."""

    def identity(self) -> dict[str, object]:
        """What a saved state must agree on, beyond the files. "windows" is always there."""

    def check(self, plan: Plan) -> None:
        """Raise if some item would not come exactly once, or would come too slowly."""

    def stream(self, plan: Plan, documents: Callable[[Stream], Documents] | None) -> Stream:
        """One consumer's items; or, given that stage, its documents."""

    def step_count(self, plan: Plan, may_read: bool) -> int | None:
        """The batches in a pass, if that is known or `may_read` allows finding it out."""


class ViewSource:
    """The records of a view, or windows over them."""

    def __init__(
        self, view: View, window: WindowShape | None = None, needs: Needs | None = None
    ) -> None:
        self._view, self.window, self.reader, self.files = (
            view,
            window,
            view.reader,
            view.reader.files,
        )
        self._needs = needs = needs or Needs()
        along = window.along if window else ()
        self._fields = fields = self.reader.fields.with_any_length([*needs.any_length, *along])
        self.schema = fields.schema
        if window is not None:
            kind = WindowsAlong if along else Windows
            self._kind: Records = kind(fields, window, needs.names_records, needs.as_bytes)
        else:
            large = fields.plain_bytes if needs.takes_objects and not view.filters else ()
            self._kind = Records(fields, tuple(name.encode(errors="replace") for name in large))
        self._counted_steps: dict[Plan, int] = {}

    def given(self, needs: Needs) -> ViewSource:
        """See `Source`."""
        return ViewSource(self._view, self.window, needs)

    def before_appends(self, marks: Container[object]) -> ViewSource:
        """See `Source`."""
        files = appends.up_to(self.files, marks)
        if len(files) in (0, len(self.files)):
            return self
        return ViewSource(_over(self._view, self.reader.of_files(files)), self.window, self._needs)

    def columns(self) -> dict[str, Output]:
        """See `Source`."""
        if self.window is None:
            return {name: Output(feature) for name, feature in self.schema.items()}
        found = {}
        for key, (name, steps) in self.window.outputs(self.schema).items():
            feature = self.schema[name]
            if name in self.window.along:  # a step, or an item of the list
                shape = feature.shape if feature.sequence else (feature.shape or ())[1:]
                feature = Feature(feature.dtype, shape, encoding=feature.encoding)
            found[key] = Output(feature, None if steps is None else len(steps))
        return found

    def identity(self) -> dict[str, object]:
        """See `Source`."""
        found: dict[str, object] = {"windows": self._kind.identity()}
        if self.window is not None and not self.window.is_released:
            found["constants"] = list(self.window.constants)
        return found if self._view.is_whole else found | {"view": self._view.describe()}

    def check(self, plan: Plan) -> None:
        """See `Source`."""
        if plan.shuffle == "global":
            check_seeks(self.reader)

    @functools.cached_property
    def _numbered(self) -> Numbered:
        return self._kind.numbered(self._view)

    @functools.cached_property
    def _unfiltered(self) -> Segments:
        return self._view.segments(self._kind)

    def _filters_late(self, plan: Plan) -> bool:
        """Whether the filters run as a stage. Otherwise they cost a pass beforehand."""
        needs_numbers = self.window is not None or plan.evens or plan.shuffle == "global"
        return bool(self._view.filters) and not needs_numbers

    def order(self, plan: Plan) -> GlobalOrder | StreamingOrder:
        """One consumer's items, before any stage."""
        if plan.shuffle == "global":
            return GlobalOrder(self.reader, self._kind, scattered(self._numbered), plan)
        if self._view.is_whole or self._filters_late(plan):
            return StreamingOrder(self._unfiltered, plan)
        return StreamingOrder(NumberedSegments(self.reader, self._kind, self._numbered), plan)

    def stream(self, plan: Plan, documents: Callable[[Stream], Documents] | None = None) -> Stream:
        """See `Source`."""
        stream: Stream = self.order(plan)
        if self._filters_late(plan):
            stream = Filtering(stream, self._view.filters, self._fields, plan)
        if self.window is not None:
            stream = Compacting(stream)
        return stream if documents is None else documents(stream)

    def step_count(self, plan: Plan, may_read: bool) -> int | None:
        """See `Source`."""
        is_numbered = "_numbered" in vars(self) or self._kind.counts_by_records
        streams_files = self._view.is_whole and plan.shuffle != "global"
        if not (may_read or streams_files or (self._view.is_counted and is_numbered)):
            return None
        if not self._filters_late(plan):
            return self.order(plan).step_count(may_read)
        if plan.parts == 1:
            return plan.steps_for(self._view.count())
        if may_read and plan not in self._counted_steps:
            stream = self.stream(dataclasses.replace(plan, epochs=1))
            with Workers(self.reader.workers) as workers:
                runs = stream.runs(0, stream.start(0), workers)
                with contextlib.closing(runs):
                    self._counted_steps[plan] = plan.steps_for(sum(len(r.items) for r in runs))
        return self._counted_steps.get(plan)


def _over(view: View, reader: Reader) -> View:
    """The same choice of records, made from another reader's."""
    selection = view.selection and (_over(view.selection[0], reader), view.selection[1])
    return View(reader, selection, view.filters)


class MixedSource:
    """Several views, whose features have been found to agree.

    Args:
        labels: Each one's number among the datasets that the user gave.
        merge: Gives the schema of sources' records together.
    """

    window: WindowShape | None = None

    def __init__(
        self,
        sources: Sequence[ViewSource],
        weights: Sequence[float],
        labels: Sequence[int],
        source_column: str | None,
        merge: Callable[[Sequence[Schema]], Schema],
    ) -> None:
        self._sources, self._weights, self._labels = sources, weights, labels
        self._source_column, self._merge = source_column, merge
        self.reader = sources[0].reader
        self.files: Sequence[DataFile] = [file for source in sources for file in source.files]
        extra = {} if source_column is None else {source_column: Feature("int64", ())}
        self.schema = Schema({**merge([source.schema for source in sources]), **extra})

    def given(self, needs: Needs) -> MixedSource:
        """See `Source`."""
        sources = [source.given(needs._replace(takes_objects=False)) for source in self._sources]
        return MixedSource(sources, self._weights, self._labels, self._source_column, self._merge)

    def before_appends(self, marks: Container[object]) -> MixedSource:
        """See `Source`."""
        sources = [source.before_appends(marks) for source in self._sources]
        return MixedSource(sources, self._weights, self._labels, self._source_column, self._merge)

    def columns(self) -> dict[str, Output]:
        """See `Source`."""
        return {name: Output(feature) for name, feature in self.schema.items()}

    def identity(self) -> dict[str, object]:
        """See `Source`."""
        views = [[len(each.files), each.identity().get("view")] for each in self._sources]
        return {"windows": [], "mixture": views, "weights": list(self._weights)}

    def check(self, plan: Plan) -> None:
        """See `Source`."""
        if plan.even and plan.epochs is not None:
            raise ValueError(
                "a mixture ends on each rank when its first dataset runs out there, so even=True "
                "cannot give the ranks equal steps; pass epochs=None, and stop after a set number"
            )
        for source in self._sources:
            source.check(plan)

    def stream(self, plan: Plan, documents: Callable[[Stream], Documents] | None) -> Stream:
        """See `Source`."""
        # Datasets of equal size would otherwise be shuffled alike.
        plans = [dataclasses.replace(plan, seed=plan.seed + (n << 32)) for n in self._labels]
        streams = [source.stream(own, documents) for source, own in zip(self._sources, plans)]
        decoders = [stream.decoder for stream in streams]
        decoder = MixedDecoder(decoders, self._labels, self._source_column, self.schema)
        sizes = streams[0].decoder.lengths if isinstance(streams[0], Documents) else None
        return Mixing(streams, self._weights, decoder, plan, sizes)

    def step_count(self, plan: Plan, may_read: bool) -> int | None:
        """See `Source`."""
        return None
