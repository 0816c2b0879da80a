"""Checks a loader's options against each other, and puts its stages together."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tfrio.columns.to_numpy import may_be_null
from tfrio.errors import SchemaError, one_of, whole_number
from tfrio.frameworks.outputs import Output
from tfrio.parallel import Workers
from tfrio.schema.feature import Feature, Schema, is_loose, unknown_names
from tfrio.training.batching import Batcher
from tfrio.training.content import Content
from tfrio.training.documents import Packer
from tfrio.training.mixtures import MixedSource
from tfrio.training.orders import lanes
from tfrio.training.orders.global_order import check_seeks
from tfrio.training.orders.steps import StepKind
from tfrio.training.padding import Pad, Padding, padded_names, varies
from tfrio.training.sources import Needs, ViewSource, global_order
from tfrio.training.stages import bucketed, packed
from tfrio.training.streams import Plan, Stream
from tfrio.training.transforming import Transforms
from tfrio.transforms.protocol import takes_rng, vocabulary_of
from tfrio.transforms.stages import Transform

Source: TypeAlias = ViewSource | MixedSource

_SAMPLE_ITEMS = 8
_UNCOUNTED = (
    "pass epochs=None and stop after a set number of steps, or even=False if the ranks need not "
    "take equal steps"
)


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
        self.format, self.bucket_by, self._packing = format, bucket_by, packing
        self.keeps_whole, self.mixes = packing == "best_fit", isinstance(source, MixedSource)
        self._packs_or_mixes = self.mixes or bool(pack)
        # Whether records that were neighbours come apart, even without a shuffle.
        self.reorders = self.mixes or self.keeps_whole or bucket_by is not None

        option, staged = "pack" if pack else "bucket_by", list(pack or filter(None, [bucket_by]))
        known = _schema(_outputs(source))
        valued = list(pad_value) if isinstance(pad_value, Mapping) else []
        for own_option, names in (option, staged), ("pad_value", valued):
            if missing := [name for name in names if name not in known]:
                raise unknown_names(own_option, missing, known)
        reshaped = as_lists = [*padded_names(pad), *staged]
        if isinstance(pad, str):  # a function may make lists of anything, but a window has a shape
            reshaped = as_lists + [n for n in known if source.window is None or varies(known[n])]
        targets = source.window.targets if source.window else ()
        options = source.reader.locate.storage_options
        self.transforms = transforms = Transforms(transform, known, reshaped, targets, options)
        for name in staged:
            if any(map(takes_rng, transforms.early.get(name, ()))):
                raise ValueError(
                    f"{option} needs the lengths of {name!r} before there are batches to seed its "
                    "random transform, so a state could not resume exactly; give a function of the "
                    "whole batch as transform= instead"
                )

        # A transform may need the single value that it is given to stay one.
        singles = [name for name in transforms.early if not _is_list(known[name])]
        lists = [name for name in as_lists if name in source.schema and name not in singles]
        as_bytes = list(known if format == "arrow" else transforms.early)
        needs = Needs(lists, bool(transforms.early), as_bytes)
        views = [ViewSource(each.view, each.window, each.origin, needs) for each in source.views]
        self.source: Source = source.with_views(views)
        self.content = Content(self.source.files)

        changed = [name for name in transforms.early if name in reshaped]
        outputs, found = _outputs(self.source), self.after_early_steps(changed)
        if not found and not all(_is_list(outputs[name].feature) for name in changed):
            raise ValueError("there are no records to transform")
        outputs |= found
        for name in staged:
            _check_is_list(option, name, outputs[name].feature)
        self.packer = None
        if pack:
            features, width = {name: outputs[name].feature for name in pack}, _pack_width(pack)
            packer = Packer(features, width, pad_value, self.keeps_whole, truncate, transforms)
            self.packer, outputs = packer, {n: Output(f) for n, f in packer.schema.items()}
            if missing := [n for n in (*transforms.early, *transforms.late) if n not in outputs]:
                raise SchemaError(f"transform names {missing[0]!r}, which pack leaves out")
        self.schema = _schema(outputs)
        padding = Padding(self.schema, pad, pad_value, pad_multiple, truncate)
        self.batcher = Batcher(outputs, padding, transforms, bool(pack))
        self._latest: tuple[Plan, Stream] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_latest": None}

    def after_early_steps(
        self, names: Collection[str], count: int = _SAMPLE_ITEMS
    ) -> dict[str, Output]:
        """Describe these features after their early steps, judged by the first items if any."""
        if not names:
            return {}
        stream = self.source.stream(Plan(is_sample=True))
        with contextlib.closing(stream.runs(stream.start(), Workers(1))) as runs:
            if (first := next(runs, None)) is None:
                return {}
        sample, outputs = first.items.slice(0, min(count, _SAMPLE_ITEMS)), _outputs(self.source)
        columns, rng = sample.decode(), np.random.default_rng(0)
        for name in names:
            result = self.transforms.apply_early(name, columns[name], rng, sample.place)
            is_sequence = len(result.splits) > 1
            feature = Feature(
                result.dtype or "int64",
                result.shape[is_sequence:],
                sequence=is_sequence,
                nullable=may_be_null(outputs[name].feature),
                vocabulary=vocabulary_of(self.transforms.early[name]),
            )
            outputs[name] = outputs[name]._replace(feature=feature)
        return {name: outputs[name] for name in names}

    def with_views(self, views: Sequence[ViewSource]) -> Recipe:
        """Make the same recipe for changed views."""
        changed = copy.copy(self)
        changed.source = self.source.with_views(views)
        if len(changed.source.files) != len(self.source.files):
            changed.content = Content(changed.source.files)
        return changed

    def stages(self) -> dict[str, object]:
        """Describe the stages, for a saved state."""
        if self.packer is not None:
            return {"pack": [list(self.packer.names), self.packer.width, self._packing]}
        return {} if self.bucket_by is None else {"bucket_by": self.bucket_by}

    def is_numbered(self, plan: Plan) -> bool:
        """Tell whether the whole job's items form one sequence, which is dealt out in rounds."""
        if plan.is_frozen:
            return plan.shuffle == "global" and not self._packs_or_mixes
        return plan.shuffle == "global" if plan.shuffle else self._packs_or_mixes and plan.evens

    def is_job_wide(self, plan: Plan) -> bool:
        """Tell whether a position is an offset that fits any rank, world size and batch size."""
        return plan.shuffle == "global" and self.is_numbered(plan) and self.bucket_by is None

    def has_uneven_passes(self, plan: Plan) -> bool:
        """Tell whether the number of batches in a pass may depend on its epoch."""
        is_weighted = bool(self.source.weights)
        streams_tokens = self.packer is not None and not self.is_numbered(plan)
        has_own_share = plan.world_size > 1 and not plan.even and plan.shuffle != "global"
        has_own_share &= plan.shuffle is True or is_weighted
        return self.keeps_whole or (is_weighted and streams_tokens) or has_own_share

    def uses_seed(self, plan: Plan) -> bool:
        """Tell whether another seed would give other batches."""
        return bool(plan.shuffle) or self.mixes or self.transforms.is_random

    def check(self, plan: Plan) -> None:
        """Raise if some item would not come exactly once, or would come too slowly."""
        source, is_weighted = self.source, bool(self.source.weights)
        if plan.draws_seed and plan.shuffle == "global" and plan.world_size > 1:
            raise ValueError(
                "with seed=None each rank would draw a global order of its own, so records would "
                "be repeated and missed; pass the same seed on every rank"
            )
        if plan.evens and self._packs_or_mixes and plan.shuffle is True:
            raise ValueError(
                "under shuffle=True, the steps of a loader that packs or mixes cannot be counted, "
                f"so the ranks might wait for each other for ever; {_UNCOUNTED}. "
                "shuffle='global' can count them"
            )
        if plan.shuffle == "global":
            for view in source.views:
                check_seeks(view.reader)
        elif plan.evens or (self.mixes and not (is_weighted and plan.epochs is None)):
            packs = self.packer is not None and (plan.evens or is_weighted)
            nbytes = sum(view.bytes_to_count(packs) for view in source.views)
            if nbytes > lanes.LARGEST_DOWNLOAD:
                cure = "pass weights= to mix, and epochs=None" if self.mixes else _UNCOUNTED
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

    def order(self, plan: Plan) -> Stream:
        """Stream one consumer's items or packed rows, before any bucketing."""
        source, packer = self.source, self.packer
        if self.is_numbered(plan):
            what = "tokens" if packer else "records"
            return global_order(source.sequence(plan, packer), source.views, plan, what)
        stream = source.stream(plan, packer)
        return stream if packer is None else packed(stream, packer)

    def stream(self, plan: Plan) -> Stream:
        """Put one consumer's order and stages together."""
        latest = self._latest
        if latest is not None and latest[0] == plan:  # it may have worked out where its rows lie
            return latest[1]
        stream = self.order(plan)
        if self.bucket_by is not None:
            stream = bucketed(stream, self.bucket_by, self.transforms, plan)
        self._latest = plan, stream
        return stream


def _outputs(source: Source) -> dict[str, Output]:
    """Describe each decoded column: the features, or the members and targets of windows."""
    if source.window is None:
        return {name: Output(feature) for name, feature in source.schema.items()}
    found = {}
    for key, (name, steps) in source.window.outputs(source.schema).items():
        feature = source.schema[name]
        if name in source.window.along:  # a step, or an item of the list
            shape = feature.shape if feature.sequence else (feature.shape or ())[1:]
            feature = dataclasses.replace(
                feature, shape=shape, sequence=False, nullable=False, default=None
            )
        found[key] = Output(feature, None if steps is None else len(steps))
    return found


def _schema(outputs: Mapping[str, Output]) -> Schema:
    return Schema({name: output.feature for name, output in outputs.items()})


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


def _is_list(feature: Feature) -> bool:
    return bool(feature.shape or feature.sequence)


def _check_is_list(option: str, name: str, feature: Feature) -> None:
    is_nested = feature.sequence and None in (feature.shape or ())
    if is_loose(feature) or (is_nested and option == "pack"):
        raise SchemaError(f"{option} names {name!r}, which varies in more than its first dimension")
    if not _is_list(feature):
        raise SchemaError(
            f"{option} names {name!r}, which is a single value and not a list; for text, give a "
            "tokenizer in transform="
        )


def _pack_width(pack: Mapping[str, int]) -> int:
    widths = {whole_number(f"pack[{name!r}]", width) for name, width in pack.items()}
    if len(widths) > 1 or max(widths) >= 2**31:
        raise ValueError(f"features that are packed together need one length under 2**31: {pack}")
    return widths.pop()
