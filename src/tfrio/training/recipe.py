"""Checks a loader's options against each other, and puts its stages together."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

import numpy as np

from tfrio.columns.column import Column
from tfrio.columns.to_numpy import may_be_null
from tfrio.errors import SchemaError, one_of, whole_number
from tfrio.frameworks.outputs import Output
from tfrio.parallel import Workers
from tfrio.schema.feature import Feature, Schema, is_loose, unknown_names
from tfrio.training.batching import Batcher
from tfrio.training.content import Content
from tfrio.training.documents import Packer, label_names
from tfrio.training.mixtures import MixedSource
from tfrio.training.orders import lanes
from tfrio.training.orders.global_order import check_seeks
from tfrio.training.orders.steps import StepKind
from tfrio.training.padding import Pad, Padding, filler, padded_names, varies
from tfrio.training.sources import Needs, Source, ViewSource
from tfrio.training.stages.bucketing import Bucketing
from tfrio.training.stages.packing import BestFit, Concatenating
from tfrio.training.streams import Plan, Stream
from tfrio.training.transforming import Transforms
from tfrio.transforms.stages import Transform

_SAMPLE_ITEMS = 8


class BatchOptions(TypedDict, total=False):
    """The options that say what a batch holds."""

    format: Literal["numpy", "arrow"]
    transform: Transform
    pad: Pad
    pad_value: object
    pad_multiple: int | None
    truncate: bool
    bucket_by: str | None
    pack: Mapping[str, int] | None
    packing: Literal["concatenate", "best_fit"]


class Recipe:
    """Everything about a loader that is the same for every rank and every pass."""

    def __init__(
        self,
        source: Source,
        *,
        format: Literal["numpy", "arrow"] = "numpy",
        transform: Transform = None,
        pad: Pad = None,
        pad_value: object = None,
        pad_multiple: int | None = None,
        truncate: bool = False,
        bucket_by: str | None = None,
        pack: Mapping[str, int] | None = None,
        packing: Literal["concatenate", "best_fit"] = "concatenate",
    ) -> None:
        one_of("format", format, "numpy", "arrow")
        one_of("packing", packing, "concatenate", "best_fit")
        _refuse_clashes(source, pad, bucket_by, pack, packing, truncate)
        self.format, self._bucket_by, self._packing = format, bucket_by, packing
        self.keeps_whole = packing == "best_fit"
        staged = list(pack or filter(None, [bucket_by]))
        as_lists = [*padded_names(pad), *staged]
        known = Schema({name: output.feature for name, output in source.columns().items()})
        option = "pack" if pack else "bucket_by"
        valued = list(pad_value) if isinstance(pad_value, Mapping) else []
        for own_option, names in (option, staged), ("pad_value", valued):
            if missing := [name for name in names if name not in known]:
                raise unknown_names(own_option, missing, known)
        reshaped = as_lists
        if isinstance(pad, str):  # a function may make lists of anything, but a window has a shape
            reshaped = as_lists + [n for n in known if source.window is None or varies(known[n])]
        targets = source.window.targets if source.window else ()
        options = source.reader.locate.storage_options
        transforms = Transforms(transform, known, reshaped, targets, options)
        transforms.refuse_random(option, staged)
        # A transform may need the single value that it is given to stay one.
        singles = [n for n in transforms.early if not (known[n].shape or known[n].sequence)]
        lists = [n for n in as_lists if n in source.schema and n not in singles]
        as_bytes = list(known if format == "arrow" else transforms.early)
        needs = Needs(lists, bool(transforms.early), as_bytes)
        self.source = source.with_views([view.given(needs) for view in source.views])
        self.content = Content(self.source.files)

        columns = self.source.columns()
        columns |= self._transformed(
            columns, [n for n in transforms.early if n in reshaped], transforms
        )
        for name in staged:
            _check_is_list(option, name, columns[name].feature)
        self._packer = None
        if pack:
            fillers = {name: filler(pad_value, name, columns[name].feature) for name in pack}
            width = _pack_width(pack)
            self._packer = Packer(fillers, width, self.keeps_whole, truncate, transforms)
            columns = _packed_columns(fillers, columns, width)
            if missing := [n for n in (*transforms.early, *transforms.late) if n not in columns]:
                raise SchemaError(f"transform names {missing[0]!r}, which pack leaves out")
        self.schema = Schema({name: output.feature for name, output in columns.items()})
        padding = Padding(self.schema, pad, pad_value, pad_multiple, truncate)
        self.batcher = Batcher(columns, padding, transforms, bool(pack))
        self._latest: tuple[Plan, Stream] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_latest": None}

    def _transformed(
        self, columns: Mapping[str, Output], names: Sequence[str], transforms: Transforms
    ) -> dict[str, Output]:
        """Describe these features after their early steps, judged by the first few items."""
        if not names:
            return {}
        stream = self.sample_source.stream(Plan())
        with contextlib.closing(stream.runs(stream.start(), Workers(1))) as runs:
            first = next(runs, None)
        if first is None:
            if all(columns[name].feature.shape or columns[name].feature.sequence for name in names):
                return {}  # they are lists already, and no batch will show another type
            raise ValueError("there are no records to transform")
        sample, found = first.items.slice(0, _SAMPLE_ITEMS), {}
        for name, column in sample.decode().items():
            if name in names:
                result = transforms.apply_early(
                    name, column, np.random.default_rng(0), sample.place
                )
                feature = _feature(result, columns[name].feature)
                found[name] = columns[name]._replace(feature=feature)
        return found

    @property
    def sample_source(self) -> Source:
        """A source with the same types, whose first items can be had without counting any."""
        return self.source.for_sample() if isinstance(self.source, MixedSource) else self.source

    def for_sample(self, runs_functions: bool) -> Recipe:
        """Make a recipe for a look at the first batches: whole, or as the late steps get them."""
        plain = copy.copy(self)
        plain.source = self.sample_source
        if not runs_functions:
            plain.format, plain.batcher = "numpy", copy.copy(self.batcher)
            plain.batcher.transforms = self.batcher.transforms.early_only()
        return plain

    def with_views(self, views: Sequence[ViewSource]) -> Recipe:
        """Make the same recipe for changed views."""
        changed = copy.copy(self)
        changed.source = self.source.with_views(views)
        if len(changed.source.files) != len(self.source.files):
            changed.content = Content(changed.source.files)
        return changed

    @property
    def mixes(self) -> bool:
        """Whether the source is a mixture."""
        return isinstance(self.source, MixedSource)

    @property
    def reorders(self) -> bool:
        """Whether records that were neighbours come apart, even without a shuffle."""
        return self.mixes or self.keeps_whole or self._bucket_by is not None

    def stages(self) -> dict[str, object]:
        """Describe the stages, for a saved state."""
        if self._packer is not None:
            return {"pack": [list(self._packer.names), self._packer.width, self._packing]}
        return {} if self._bucket_by is None else {"bucket_by": self._bucket_by}

    def is_numbered(self, plan: Plan) -> bool:
        """Tell whether the whole job's items form one sequence, which is dealt out in rounds."""
        has_stages = self.mixes or self._packer is not None
        if plan.is_frozen:
            return plan.shuffle == "global" and not has_stages
        return plan.shuffle == "global" or (has_stages and plan.evens and not plan.shuffle)

    def is_job_wide(self, plan: Plan) -> bool:
        """Tell whether a position is an offset that fits any rank, world size and batch size."""
        return plan.shuffle == "global" and self.is_numbered(plan) and self._bucket_by is None

    def has_uneven_passes(self, plan: Plan) -> bool:
        """Tell whether the number of batches in a pass may depend on its epoch."""
        is_weighted = isinstance(self.source, MixedSource) and bool(self.source.weights)
        streams_tokens = self._packer is not None and not self.is_numbered(plan)
        has_own_share = plan.world_size > 1 and not plan.even and plan.shuffle != "global"
        has_own_share &= plan.shuffle is True or is_weighted
        return self.keeps_whole or (is_weighted and streams_tokens) or has_own_share

    def order_uses_seed(self, plan: Plan) -> bool:
        """Tell whether another seed would give other items, or the same in another order."""
        return bool(plan.shuffle) or self.mixes

    def uses_seed(self, plan: Plan) -> bool:
        """Tell whether another seed would give other batches."""
        return self.order_uses_seed(plan) or self.batcher.transforms.is_random

    def check(self, plan: Plan) -> None:
        """Raise if some item would not come exactly once, or would come too slowly."""
        source, has_stages = self.source, self.mixes or self._packer is not None
        ways_out = (
            "pass epochs=None and stop after a set number of steps, or even=False if the ranks "
            "need not take equal steps"
        )
        if plan.evens and has_stages and plan.shuffle is True:
            raise ValueError(
                "under shuffle=True, the steps of a loader that packs or mixes cannot be counted, "
                f"so the ranks might wait for each other for ever; {ways_out}. "
                "shuffle='global' can count them"
            )
        is_weighted = isinstance(source, MixedSource) and bool(source.weights)
        if plan.shuffle == "global":
            for view in source.views:
                check_seeks(view.reader)
        elif plan.evens or (self.mixes and not (is_weighted and plan.epochs is None)):
            packs = self._packer is not None and (plan.evens or is_weighted)
            nbytes = sum(view.bytes_to_count(packs) for view in source.views)
            if nbytes > lanes.LARGEST_DOWNLOAD:
                cure = "pass weights= to mix, and epochs=None" if self.mixes else ways_out
                raise ValueError(
                    f"counting the loader's steps would download {nbytes / 2**30:,.1f} GiB; {cure}"
                )
        has_steps = any(isinstance(view.kind, StepKind) for view in source.views)
        if plan.shuffle_buffer is not None and not has_steps and source.reader.is_stored:
            largest = max(source.files, key=lambda file: file.size)
            nbytes = int(plan.batch_size * largest.first_record_bytes()) if largest.size else 0
            if plan.shuffle_buffer < nbytes:
                raise ValueError(
                    f"shuffle_buffer is {plan.shuffle_buffer:,} bytes, but one batch takes about "
                    f"{nbytes:,}; give it room for many batches, as in shuffle_buffer='1GB'"
                )

    def stream(self, plan: Plan) -> Stream:
        """Put one consumer's order and stages together."""
        latest, packer = self._latest, self._packer
        if latest is not None and latest[0] == plan:  # it may have worked out where its rows lie
            return latest[1]
        stream: Stream
        if self.is_numbered(plan):
            stream = self.source.global_order(plan, packer)
        else:
            stream = self.source.stream(plan, packer)
            if packer is not None:
                stream = (BestFit if self.keeps_whole else Concatenating)(stream, packer)
        if self._bucket_by is not None:
            stream = Bucketing(stream, self._bucket_by, self.batcher.transforms, plan)
        self._latest = plan, stream
        return stream

    def step_count(self, plan: Plan, may_read: bool) -> int | None:
        """Count one consumer's batches in a pass. None if that is not known until it is made."""
        is_numbered, packer = self.is_numbered(plan), self._packer
        if plan.epochs is None or (packer is not None and not is_numbered):
            return None
        for view in () if may_read else self.source.views:
            if not view.is_counted(packer):
                return None
        length = self.stream(plan).length(may_read)
        return length and length.steps


def _refuse_clashes(
    source: Source, pad: Pad, bucket_by: object, pack: object, packing: str, truncate: object
) -> None:
    if not isinstance(truncate, bool | np.bool_):
        raise TypeError(
            f"truncate must be True or False, not {truncate!r}. It keeps a row's first values; "
            "to keep the last three, transform the feature by lambda rows: rows[:, -3:]"
        )
    if not isinstance(bucket_by, str | None):
        raise TypeError(f"bucket_by must be one feature's name, not {bucket_by!r}")
    if pack is not None and not (isinstance(pack, Mapping) and pack):
        raise TypeError(f"pack must map features to a length, as in {{'ids': 2048}}, not {pack!r}")
    if source.window is not None and (pack or bucket_by is not None):
        raise ValueError("windows all have one length, so pack and bucket_by do not apply to them")
    if pack is None and packing != "concatenate":
        raise ValueError(f"packing={packing!r} needs pack=, which says what to pack")
    if pack and (pad or bucket_by is not None):
        raise ValueError("pack makes rows of one length, so pad and bucket_by do not go with it")


def _check_is_list(option: str, name: str, feature: Feature) -> None:
    is_nested = feature.sequence and None in (feature.shape or ())
    if is_loose(feature) or (is_nested and option == "pack"):
        raise SchemaError(f"{option} names {name!r}, which varies in more than its first dimension")
    if not (feature.shape or feature.sequence):
        raise SchemaError(
            f"{option} names {name!r}, which is a single value and not a list; for text, give a "
            "tokenizer in transform="
        )


def _pack_width(pack: Mapping[str, int]) -> int:
    widths = {whole_number(f"pack[{name!r}]", width) for name, width in pack.items()}
    if len(widths) > 1 or max(widths) >= 2**31:
        raise ValueError(f"features that are packed together need one length under 2**31: {pack}")
    return widths.pop()


def _packed_columns(
    fillers: Mapping[str, Column], before: Mapping[str, Output], width: int
) -> dict[str, Output]:
    columns = {}
    for name, item in fillers.items():
        encoding = "raw" if item.values.dtype.kind == "c" else None
        feature = Feature(item.dtype, (width, *item.shape), encoding=encoding)
        vocabulary = before[name].feature.vocabulary
        columns[name] = Output(dataclasses.replace(feature, vocabulary=vocabulary))
        for key in label_names(name):
            if key in fillers:
                raise SchemaError(f"packing {name!r} gives {key!r}, which is packed too")
            columns[key] = Output(Feature("int32", (width,)))
    return columns


def _feature(column: Column, before: Feature) -> Feature:
    sequence = len(column.splits) > 1
    shape = column.shape[sequence:]
    return Feature(column.dtype or "int64", shape, sequence=sequence, nullable=may_be_null(before))
