"""Checks a loader's options against each other, and puts its stages together."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Literal, TypedDict

import numpy as np

from tfrio.codec.decode import is_loose
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import may_be_null
from tfrio.errors import SchemaError, one_of, warn, whole_number
from tfrio.frameworks.outputs import Output
from tfrio.parallel import Workers
from tfrio.reading.orders.runs import Plan, Stream
from tfrio.schema.feature import Feature, Schema, unknown_names
from tfrio.training.batching import Batcher
from tfrio.training.content import Content
from tfrio.training.orders.global_order import GlobalOrder
from tfrio.training.padding import Pad, Padding, filler, padded_names
from tfrio.training.sources import MixedSource, Needs, Source, ViewSource
from tfrio.training.stages.bucketing import Bucketing
from tfrio.training.stages.packing import BestFit, Concatenating, Documents, Packer, label_names
from tfrio.training.transforming import Transform, Transforms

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
        plan: Plan,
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
        _refuse_clashes(source, plan, pad, bucket_by, pack, packing)
        source.check(plan)
        self.format, self._bucket_by, self._packing = format, bucket_by, packing
        staged = list(pack or filter(None, [bucket_by]))
        as_lists = [*padded_names(pad), *staged]
        known = Schema({name: output.feature for name, output in source.columns().items()})
        option = "pack" if pack else "bucket_by"
        if missing := [name for name in staged if name not in known]:
            raise unknown_names(option, missing, known)
        for name in pad_value if isinstance(pad_value, Mapping) else ():
            if name not in known:  # a warning, since earlier versions let it pass
                warn(str(unknown_names("pad_value", [name], known)))
        transforms = Transforms(transform, known, as_lists, source.reader.locate.storage_options)
        transforms.refuse_random(option, staged)
        # A transform may need the single value that it is given to stay one.
        lists = [n for n in as_lists if n in source.schema and n not in transforms.early]
        takes_objects = format == "numpy" and not (transforms.early or staged)
        as_bytes = list(known if format == "arrow" else transforms.early)
        self.source = source.given(Needs(lists, takes_objects, bool(transforms.early), as_bytes))
        self.content = Content(self.source.files)

        columns = self.source.columns()
        changed = [n for n in transforms.early if n in as_lists or isinstance(pad, str)]
        columns |= self._transformed(columns, changed, transforms)
        for name in staged:
            _check_is_list(option, name, columns[name].feature)
        self._packer = None
        if pack:
            longest = _pack_width(pack) if packing == "best_fit" else None
            fillers = {name: filler(pad_value, name, columns[name].feature) for name in pack}
            self._packer = Packer(fillers, _pack_width(pack), longest, truncate)
            columns = _packed_columns(fillers, self._packer.width)
            if missing := [n for n in (*transforms.early, *transforms.late) if n not in columns]:
                raise SchemaError(f"transform names {missing[0]!r}, which pack leaves out")
        self.schema = Schema({name: output.feature for name, output in columns.items()})
        padding = Padding(self.schema, pad, pad_value, pad_multiple, truncate)
        self.batcher = Batcher(columns, plan.batch_size, padding, transforms, bool(pack))

    def _transformed(
        self, columns: Mapping[str, Output], names: Sequence[str], transforms: Transforms
    ) -> dict[str, Output]:
        """What these features are after their early steps, judged by the first few items."""
        if not names:
            return {}
        stream = self.source.stream(Plan(), None)
        with contextlib.closing(stream.runs(0, stream.start(0), Workers(1))) as runs:
            first = next(runs, None)
        if first is None:
            raise ValueError("there are no records to transform")
        sample = [first.slice(0, _SAMPLE_ITEMS)]
        place, found = functools.partial(stream.decoder.place, sample), {}
        for name, column in stream.decoder.decode(sample).items():
            if name in names:
                result = transforms.apply_early(name, column, np.random.default_rng(0), place)
                found[name] = columns[name]._replace(
                    feature=_feature(result, columns[name].feature)
                )
        return found

    def without_functions(self) -> Recipe:
        """The recipe for NumPy batches as the late transforms get them."""
        plain = copy.copy(self)
        plain.format, plain.batcher = "numpy", copy.copy(self.batcher)
        plain.batcher.transforms = self.batcher.transforms.early_only()
        return plain

    def before_appends(self, marks: Container[object]) -> Recipe:
        """The recipe without the files that were appended after these marks."""
        source = self.source.before_appends(marks)
        if len(source.files) == len(self.source.files):
            return self
        earlier = copy.copy(self)
        earlier.source, earlier.content = source, Content(source.files)
        return earlier

    @property
    def has_uneven_passes(self) -> bool:
        """Whether the number of batches in a pass may depend on its epoch."""
        return self._packing == "best_fit" or isinstance(self.source, MixedSource)

    def is_arithmetic(self, plan: Plan) -> bool:
        """Whether the position after any number of steps follows without reading."""
        has_stages = self._packer or self._bucket_by or isinstance(self.source, MixedSource)
        return plan.shuffle == "global" and not has_stages

    def global_order(self, plan: Plan) -> GlobalOrder:
        """The order of a plan that `is_arithmetic`."""
        assert isinstance(self.source, ViewSource)
        order = self.source.order(plan)
        assert isinstance(order, GlobalOrder)
        return order

    def uses_seed(self, plan: Plan) -> bool:
        """Whether another seed would give other batches."""
        is_random = self.batcher.transforms.is_random or isinstance(self.source, MixedSource)
        return bool(plan.shuffle) or is_random

    def identity(self) -> dict[str, object]:
        """What a saved state must agree on."""
        found = self.source.identity()
        if self._packer is not None:
            found["pack"] = [list(self._packer.names), self._packer.width, self._packing]
        return found if self._bucket_by is None else found | {"bucket_by": self._bucket_by}

    def stream(self, plan: Plan) -> Stream:
        """One consumer's order, with the stages after it."""
        packer, transforms = self._packer, self.batcher.transforms
        if packer is not None:
            decode = functools.partial(transforms.decode, packer.names)
            documents = self.source.stream(plan, lambda own: Documents(own, packer, decode, plan))
            return (BestFit if self._packing == "best_fit" else Concatenating)(documents, packer)
        stream = self.source.stream(plan, None)
        if self._bucket_by is not None:
            return Bucketing(stream, functools.partial(transforms.decode, (self._bucket_by,)), plan)
        return stream

    def step_count(self, plan: Plan, may_read: bool) -> int | None:
        """One consumer's batches in a pass. None if that is unknown until the pass is made."""
        if plan.epochs is None or self._packer is not None:
            return None
        return self.source.step_count(plan, may_read)


def _refuse_clashes(
    source: Source, plan: Plan, pad: Pad, bucket_by: object, pack: object, packing: str
) -> None:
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
    if pack and plan.even and plan.epochs is not None:
        raise ValueError(
            "the number of packed rows is not known beforehand, so even=True cannot give the ranks "
            "equal steps; pass epochs=None, and stop after a set number"
        )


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


def _packed_columns(fillers: Mapping[str, Column], width: int) -> dict[str, Output]:
    columns = {}
    for name, item in fillers.items():
        encoding = "raw" if item.values.dtype.kind == "c" else None
        columns[name] = Output(Feature(item.dtype, (width, *item.shape), encoding=encoding))
        for key in label_names(name):
            if key in fillers:
                raise SchemaError(f"packing {name!r} gives {key!r}, which is packed too")
            columns[key] = Output(Feature("int32", (width,)))
    return columns


def _feature(column: Column, before: Feature) -> Feature:
    sequence = len(column.splits) > 1
    shape = column.shape[sequence:]
    return Feature(column.dtype or "int64", shape, sequence=sequence, nullable=may_be_null(before))
