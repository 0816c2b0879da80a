"""What a loader reads: the records or windows of a view. `mixtures.py` has several views."""

from __future__ import annotations

import copy
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from tfrio.errors import whole_number
from tfrio.reading.files import DataFile
from tfrio.reading.views import View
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
from tfrio.training.stages import Decoding, Filtering
from tfrio.training.streams import Plan, Stream


class Needs(NamedTuple):
    """What a loader's other options ask of its source."""

    any_length: Sequence[str] = ()  # features whose length must not be guessed from a sample
    names_records: bool = False  # an error after decoding may have to name its record
    as_bytes: Sequence[str] = ()  # features whose strings the user never gets as objects


class Era(NamedTuple):
    """The records of some epochs. An endless pass has a new era after each append."""

    last_epoch: int
    items: Numbered
    lengths: Array | None  # of their documents, if they are packed


def sequence_of(
    eras: Sequence[Era],
    plan: Plan,
    packer: Packer | None,
    record_bytes: float,
    quota: int | None = None,
) -> ItemSequence:
    """Lay numbered records end to end for a pass, and pack them if asked.

    Args:
        quota: What a mixture takes of them in each of its own epochs, if not just all: tokens if
            they are concatenated, and otherwise records.
    """
    (_, first, lengths), epoch, start = eras[0], plan.first_epoch, 0
    by_tokens = packer is not None and not packer.keeps_whole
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


def global_order(
    sequence: ItemSequence, views: Sequence[ViewSource], plan: Plan, what: str = "records"
) -> GlobalOrder:
    """Deal out the whole job's sequence of these views' items. `what` names them in an error."""

    def prepare(count: int) -> None:
        problem = views[0].kind.explain_nothing()
        if not count and (problem or plan.epochs is None):
            raise ValueError(problem or f"there are no {what} to repeat for ever")
        for reader in (view.reader for view in views if plan.shuffle == "global"):
            is_cached = any(file.cached for file in reader.files)
            if is_cached and reader.record_bytes < SMALLEST_SLOW_RECORD:
                reader.each_file(DataFile.download)

    return GlobalOrder(sequence, plan, prepare)


class ViewSource:
    """The records of a view, or windows over them. It remembers what it has counted.

    Args:
        origin: The dataset's, which is passed on for a write of the loader's batches.
    """

    weights = None  # which only a mixture has

    def __init__(
        self, view: View, window: WindowShape | None, origin: Any, needs: Needs | None = None
    ) -> None:
        if window and window.across_files and len(view.reader.all_files) > len(view.reader.files):
            # The folders that a filter has pruned are gaps, which windows must not span.
            view = view.over(view.reader.of_files(view.reader.all_files))
        self.view, self.window, self.origin = view, window, origin
        self.reader, self.files = view.reader, view.reader.files
        self._needs = needs = needs or Needs()
        along = window.along if window else ()
        decoder = view.decoder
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

    # Saved states

    def before_appends(self, marks: Container[object]) -> ViewSource:
        """Leave out the files that were appended after these marks."""
        files = content.files_up_to(self.files, marks)
        if len(files) in (0, len(self.files)):
            return self
        reader = self.reader.of_files(files)
        reader.all_files = files
        return ViewSource(self.view.over(reader), self.window, self.origin, self._needs)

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
        if plan.shuffle == "global":
            return global_order(self.sequence(plan), [self], plan)
        # Filters that cannot run late, as a stage, cost a pass beforehand.
        late = bool(self.view.filters) and self.window is None and not (plan.evens or is_exact)
        stream: Stream
        if plan.is_frozen:
            numbered = self._numbered_for(late)
            numbered = numbered.holding() if isinstance(numbered, NumberedSteps) else numbered
            stream = FrozenOrder(self.reader, self.kind, numbered, plan)
        else:
            layout = self._layout_for(plan)
            plan = self.kind.with_buffer(plan, layout) if isinstance(self.kind, StepKind) else plan
            kind = Shuffled if plan.shuffle else InOrder
            stream = kind(self._lanes_for(plan, layout, late), layout, plan, is_exact)
            stream.earlier = [(n, view._lanes_for(plan, layout, late)) for n, view in self.earlier]
        return Filtering(stream, self.view, plan) if late else stream

    def _layout_for(self, plan: Plan) -> Layout:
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

    def sequence(self, plan: Plan, packer: Packer | None = None) -> ItemSequence:
        """Number the whole job's items, or its packed rows if there is a `packer`."""
        eras = []
        for last, view in [*self.earlier, (ENDLESS, self)]:
            items = scattered(view.numbered) if plan.shuffle else view.numbered
            eras.append(Era(last, items, view.lengths(packer)))
        return sequence_of(eras, plan, packer, self.reader.record_bytes)
