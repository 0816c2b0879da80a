"""What a loader reads: the records or windows of a view. `mixtures.py` has several views."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tfrio.errors import whole_number
from tfrio.frameworks.outputs import Output
from tfrio.reading.decoder import Decoder
from tfrio.reading.files import DataFile
from tfrio.reading.reader import Reader
from tfrio.reading.views import View
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array
from tfrio.training import content
from tfrio.training.documents import Packer
from tfrio.training.frozen import FrozenOrder
from tfrio.training.items import ItemKind, Numbered
from tfrio.training.orders import lanes, packed
from tfrio.training.orders.global_order import SMALLEST_SLOW_RECORD, GlobalOrder
from tfrio.training.orders.lanes import FileLanes, Lanes, Layout, NumberedLanes
from tfrio.training.orders.sequences import ENDLESS, Epochs, ItemSequence
from tfrio.training.orders.steps import NumberedSteps, StepKind, WindowsAlong
from tfrio.training.orders.streaming import InOrder, Shuffled
from tfrio.training.orders.window_shapes import WindowShape
from tfrio.training.orders.windows import Windows, scattered
from tfrio.training.stages.filtering import Filtering
from tfrio.training.stages.packing import Decoding
from tfrio.training.streams import Plan, Stream


class Needs(NamedTuple):
    """What a loader's other options ask of its source."""

    any_length: Sequence[str] = ()  # features whose length must not be guessed from a sample
    names_records: bool = False  # an error after decoding may have to name its record
    as_bytes: Sequence[str] = ()  # features whose strings the user never gets as objects


class Source(abc.ABC):
    """One view, or a mixture of several. It remembers what it has counted.

    Attributes:
        reader: The first view's, which gives the number of threads and the storage options.
    """

    schema: Schema
    reader: Reader
    files: Sequence[DataFile]
    window: WindowShape | None = None

    @property
    @abc.abstractmethod
    def views(self) -> Sequence[ViewSource]:
        """The sources that are single views."""

    @abc.abstractmethod
    def with_views(self, views: Sequence[ViewSource]) -> Self:
        """Make the same source out of changed views."""

    @abc.abstractmethod
    def columns(self) -> dict[str, Output]:
        """Describe each decoded column."""

    @abc.abstractmethod
    def stream(self, plan: Plan, packer: Packer | None = None) -> Stream:
        """Stream one consumer's items, or their documents if there is a `packer`."""

    @abc.abstractmethod
    def sequence(self, plan: Plan, packer: Packer | None = None) -> ItemSequence:
        """Number the whole job's items, or its packed rows if there is a `packer`."""

    def global_order(self, plan: Plan, packer: Packer | None = None) -> GlobalOrder:
        """Deal out the whole job's sequence."""

        def prepare(count: int) -> None:
            problem = self.views[0].kind.explain_nothing()
            if not count and (problem or plan.epochs is None):
                what = "tokens" if packer else "records"
                raise ValueError(problem or f"there are no {what} to repeat for ever")
            for reader in (view.reader for view in self.views if plan.shuffle == "global"):
                is_cached = any(file.cached for file in reader.files)
                if is_cached and reader.record_bytes < SMALLEST_SLOW_RECORD:
                    reader.each_file(DataFile.download)

        return GlobalOrder(self.sequence(plan, packer), plan, prepare)


def sequence_of(
    eras: Sequence[tuple[int, Numbered, Array | None]],
    plan: Plan,
    packer: Packer | None,
    record_bytes: float,
    quota: int | None = None,
) -> ItemSequence:
    """Lay numbered records end to end for a pass, and pack them if asked.

    Args:
        eras: Each set of records with its last epoch, and with their lengths if they are packed.
        quota: What a mixture takes of them in each of its own epochs, if not just all: tokens if
            they are concatenated, and otherwise records.
    """
    (_, first, lengths), epoch, start = eras[0], plan.first_epoch, 0
    by_tokens = packer is not None and lengths is not None and not packer.keeps_whole
    total = int(lengths.sum(dtype="i8")) if by_tokens and lengths is not None else first.count
    if quota is not None:
        epoch, start = divmod(plan.first_epoch * quota, total)
    count = ENDLESS if plan.epochs is None else plan.epochs * (quota or total)
    seed = plan.seed if plan.shuffle else None
    if packer is None:
        return Epochs([era[:2] for era in eras], seed, epoch, start, count, record_bytes)
    documents = [(last, packed.NumberedDocuments(items, packer)) for last, items, _ in eras]
    endless = Epochs(documents, seed, epoch, 0, ENDLESS, record_bytes)
    kind = packed.Concatenated if by_tokens else packed.BestFitted
    tables = [table for last, _, table in eras if last >= epoch and table is not None]
    return kind(endless, tables, packer, start, count)


class ViewSource(Source):
    """The records of a view, or windows over them.

    Args:
        origin: The dataset's, which is passed on for a write of the loader's batches.
    """

    def __init__(
        self,
        view: View,
        window: WindowShape | None,
        origin: Any,
        needs: Needs | None = None,
    ) -> None:
        if window and window.across_files and len(view.reader.all_files) > len(view.reader.files):
            # The folders that a filter has pruned are gaps, which windows must not span.
            view = view.over(view.reader.of_files(view.reader.all_files))
        self.view, self.window, self.origin = view, window, origin
        self.reader, self.files = view.reader, view.reader.files
        self._needs = needs = needs or Needs()
        along = window.along if window else ()
        decoder: Decoder = view.decoder
        if view.is_stored:
            decoder = self.reader.fields.with_any_length([*needs.any_length, *along])
        self.schema, self.kind = decoder.schema, ItemKind(decoder)
        if window is not None and along:
            self.kind = WindowsAlong(view, window, needs.any_length, needs.as_bytes)
        elif window is not None:
            self.kind = Windows(decoder, window, needs.names_records, needs.as_bytes)
        elif not view.reader.is_stored:
            self.kind = StepKind(view)
        self._layout: Layout | None = None
        self._lanes: dict[object, Lanes] = {}
        self._lengths: Array | None = None
        # For an endless pass: the view before each append, and the last epoch that reads it so.
        self.earlier: list[tuple[int, ViewSource]] = []

    @property
    def views(self) -> Sequence[ViewSource]:
        """Just this one."""
        return [self]

    def with_views(self, views: Sequence[ViewSource]) -> ViewSource:
        """Return the one view."""
        return views[0]

    def given(self, needs: Needs) -> ViewSource:
        """Set the view up for a loader."""
        return ViewSource(self.view, self.window, self.origin, needs)

    def columns(self) -> dict[str, Output]:
        """Describe the features, or the members and targets of windows."""
        if self.window is None:
            return {name: Output(feature) for name, feature in self.schema.items()}
        found = {}
        for key, (name, steps) in self.window.outputs(self.schema).items():
            feature = self.schema[name]
            if name in self.window.along:  # a step, or an item of the list
                shape = feature.shape if feature.sequence else (feature.shape or ())[1:]
                feature = dataclasses.replace(
                    feature, shape=shape, sequence=False, nullable=False, default=None
                )
            found[key] = Output(feature, None if steps is None else len(steps))
        return found

    # Saved states

    def before_appends(self, marks: Container[object]) -> ViewSource:
        """Leave out the files that were appended after these marks."""
        files = content.files_up_to(self.files, marks)
        if len(files) in (0, len(self.files)):
            return self
        reader = self.reader.of_files(files)
        reader.all_files = files
        view = self.view.over(reader)
        return ViewSource(view, self.window, self.origin, self._needs)

    def at(self, epoch: int) -> ViewSource:
        """Return the view as an epoch of the pass reads it."""
        return next((view for last, view in self.earlier if epoch <= last), self)

    def saved(self) -> dict[str, object]:
        """Describe what a state must keep for its pass to go on as it began."""
        earlier = [[last, content.latest_marks(view.files)] for last, view in self.earlier]
        return {"layout": self._layout and list(map(int, self._layout)), "earlier": earlier}

    def restored(self, saved: Mapping[str, Any]) -> ViewSource:
        """Invert `saved`. Raises KeyError, TypeError or ValueError if it is malformed."""
        restored = copy.copy(self)
        restored.earlier = [
            (whole_number("an epoch", last, 0), self.before_appends(list(marks)))
            for last, marks in saved["earlier"]
        ]
        if saved["layout"] is not None:
            *flags, expansion = saved["layout"]
            restored._layout = Layout(*map(bool, flags))._replace(
                expansion=whole_number("expansion", expansion)
            )
        return restored

    # Counting

    @functools.cached_property
    def numbered(self) -> Numbered:
        """The view's items, counted."""
        return self.kind.numbered(self.view)

    def is_counted(self, packer: Packer | None) -> bool:
        """Tell whether the items can be counted without reading any records."""
        if packer is not None:
            return self._lengths is not None
        if "numbered" in vars(self) or (self.view.is_counted and self.kind.counts_by_records):
            return True
        return self.view.is_whole and any(each.is_counted for each in self._lanes.values())

    def lengths(self, packer: Packer | None) -> Array | None:
        """Count the tokens in each record, once, if they are packed."""
        if self._lengths is None and packer is not None:
            self._lengths = packed.document_lengths(self.view, self.kind, packer)
        return self._lengths

    def bytes_to_count(self, reads_values: bool) -> int:
        """Add up what would have to be downloaded to count the items."""
        remote = [file for file in self.files if file.file.is_remote]
        if reads_values or self.view.filters or not self.kind.counts_by_records:
            return sum(file.size for file in remote)
        unknown = [file for file in remote if file.listed_count is None]
        if (total := sum(file.size for file in unknown)) <= lanes.LARGEST_DOWNLOAD:
            return total
        return sum(file.size for file in unknown if file.saved_index() is None)

    # Orders

    def _filters_late(self, plan: Plan) -> bool:
        """Tell whether the filters can run as a stage. Otherwise they cost a pass beforehand."""
        return bool(self.view.filters) and self.window is None and not plan.evens

    def _lanes_for(self, plan: Plan, layout: Layout, filters_late: bool) -> Lanes:
        parts = plan.parts if plan.shuffle else None
        key = parts, plan.parts > 1 and layout.reads_steps, layout, filters_late
        if key not in self._lanes and isinstance(self.kind, StepKind):
            self._lanes[key] = self.kind.lanes(plan, layout, filters_late)
        elif key not in self._lanes:
            numbered = self._numbered_for(filters_late)
            is_stuck = parts and layout.may_index and not self.kind.can_cut
            if numbered is None and is_stuck and lanes.is_oversized(self.files, parts or 1).any():
                numbered = self.numbered
            self._lanes[key] = (
                FileLanes(self.reader, self.kind, layout, parts)
                if numbered is None
                else NumberedLanes(self.reader, self.kind, numbered, parts)
            )
        return self._lanes[key]

    def _numbered_for(self, filters_late: bool) -> Numbered | None:
        """Number the items, unless they are just those of each file in turn."""
        view = self.view.unfiltered() if filters_late else self.view
        if view.is_whole and not (self.window and self.window.across_files):
            return None
        return self.kind.numbered(view) if filters_late else self.numbered

    def order(self, plan: Plan, is_exact: bool = False) -> Stream:
        """Stream one consumer's items. If `is_exact`, they are counted and dealt by counts."""
        late = self._filters_late(plan) and not is_exact
        stream: Stream
        if plan.shuffle == "global":
            return self.global_order(plan)
        if plan.is_frozen:
            numbered = self._numbered_for(late)
            numbered = numbered.holding() if isinstance(numbered, NumberedSteps) else numbered
            stream = FrozenOrder(self.reader, self.kind, numbered, plan)
        else:
            layout = self.layout(plan)
            plan = self.kind.with_buffer(plan, layout) if isinstance(self.kind, StepKind) else plan
            kind = Shuffled if plan.shuffle else InOrder
            stream = kind(self._lanes_for(plan, layout, late), layout, plan, is_exact)
            stream.earlier = [(n, view._lanes_for(plan, layout, late)) for n, view in self.earlier]
        return Filtering(stream, self.view, plan) if late else stream

    def layout(self, plan: Plan) -> Layout:
        """Choose the layout, once, if the plan's order depends on one."""
        if self._layout is None and (plan.shuffle is True or plan.parts > 1):
            kind = self.kind if self.reader.is_stored else ItemKind(self.kind.decoder)
            self._layout = lanes.layout_of(self.files, kind)
            if isinstance(self.kind, StepKind) and self.kind.reader.prefers_parts:
                self._layout = self._layout._replace(reads_steps=True, expansion=1)
        return self._layout or Layout()

    def stream(self, plan: Plan, packer: Packer | None = None) -> Stream:
        """Stream one consumer's items, or their documents."""
        return self.order(plan) if packer is None else Decoding(self.order(plan), packer, plan)

    def sequence(
        self, plan: Plan, packer: Packer | None = None, quota: int | None = None
    ) -> ItemSequence:
        """Number the items or packed rows of each epoch, or a mixture's quota of them."""
        eras = [
            (
                last,
                scattered(view.numbered) if plan.shuffle else view.numbered,
                view.lengths(packer),
            )
            for last, view in [*self.earlier, (ENDLESS, self)]
        ]
        return sequence_of(eras, plan, packer, self.reader.record_bytes, quota)
