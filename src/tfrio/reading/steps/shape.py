"""`StepShape`: the arguments of `Dataset.explode`, checked against the schema."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Sized
from typing import Literal, NamedTuple

import numpy as np

from tfrio.errors import SchemaError
from tfrio.reading.filters import known_names
from tfrio.schema.feature import Feature, Schema, column_names, covers, is_loose, lineage
from tfrio.schema.ragged import Array

_MOST_OFFSETS = 1 << 24
_FURTHEST = 1 << 31  # no record has this many items


class Output(NamedTuple):
    """Where one feature of a step comes from.

    Attributes:
        kind: An item of a list, a feature of the whole record, a mask, or the step's position.
        name: The record's feature, for the first two kinds.
        offsets: The distances from the step, if the feature gains an axis.
    """

    kind: Literal["item", "record", "mask", "position"]
    name: str = ""
    offsets: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class StepShape:
    """Says which steps a record has, and what each holds.

    Attributes:
        names: The lists, which must be equally long in each record.
        identity: JSON that identifies it in a saved state.
        span: The items from its position on that a step needs, as a window does.
        shift: The items from one step to the next.
        verb: What the lists do together, for an error.
    """

    names: tuple[str, ...]
    outputs: Mapping[str, Output]
    identity: object = None
    span: int = 1
    shift: int = 1
    verb: str = "are exploded"

    def counts(self, lengths: Array) -> Array:
        """Count the steps in records with lists of these lengths."""
        return np.asarray((lengths - self.span) // self.shift + 1).clip(0)

    def schema(self, source: Schema) -> Schema:
        """Describe the steps of records with these features."""
        return Schema({key: _feature(output, source) for key, output in self.outputs.items()})


def _feature(output: Output, source: Schema) -> Feature:
    kind, name, offsets = output
    axis = () if offsets is None else (len(offsets),)
    if kind != "item":
        added = Feature("bool" if kind == "mask" else "int64", axis)
        return source[name] if kind == "record" else added
    lists = source[name]
    shape = lists.shape if lists.sequence else (lists.shape or ())[1:]
    varies = shape is None or None in shape
    return dataclasses.replace(
        lists,
        shape=shape if varies else (*axis, *(shape or ())),
        sequence=varies and bool(axis),
        default=None,
        nullable=False,
        _unset_is_empty=False,
    )


def check_lists(option: str, names: Iterable[str], schema: Schema) -> None:
    """Raise unless each of these features has items."""
    for name in names:
        feature = schema[name]
        if not feature.sequence and (is_loose(feature) or not feature.shape):
            cure = "Feature(shape=(None,))" if feature.shape == () else "a shape for its items"
            raise SchemaError(
                f"{option} names {name!r}, which is not a list or a sequence; leave it out, or "
                f"state {cure} for it in schema="
            )


def _distances(name: str, given: object) -> Array:
    if isinstance(given, Sized) and len(given) > _MOST_OFFSETS:
        raise ValueError(
            f"offsets asks for {len(given):,} items of {name!r} in each step, so no batch could "
            "fit in memory"
        )
    listed = np.array(list(given) if isinstance(given, Iterable) else given)
    if listed.ndim == 1 and not len(listed):
        raise ValueError(f"offsets[{name!r}] is empty; give it at least one distance")
    if listed.ndim != 1 or listed.dtype.kind not in "iu" or isinstance(given, set | bytes):
        raise TypeError(
            f"offsets[{name!r}] must be a list or range of integers, such as [-1, 0], not {given!r}"
        )
    return listed.astype(np.float64).clip(-_FURTHEST, _FURTHEST).astype(np.int64)


def parse_explode(schema: Schema, names: object, offsets: object, index: object) -> StepShape:
    """Check the arguments of `explode`."""
    lists = known_names("explode", column_names("explode", names), schema)
    check_lists("explode", lists, schema)
    offsets = {} if offsets is None else offsets
    if not isinstance(offsets, Mapping):
        raise TypeError(
            f"offsets must map features to distances, as in {{{lists[0]!r}: [-1, 0]}}, "
            f"not be {offsets!r}"
        )
    if not isinstance(index, str | None):
        raise TypeError(f"index_column must be the name of the new feature, not {index!r}")
    known_names("offsets", column_names("offsets", list(offsets), allow_empty=True), schema)
    distinct: dict[bytes, Array] = {}  # features that share an array are read together
    distances = {}
    for group, given in offsets.items():
        if not any(covers(group, name) for name in lists):
            raise SchemaError(f"offsets names {group!r}, which is not exploded; add it to names")
        found = _distances(group, given)
        distances[group] = distinct.setdefault(found.tobytes(), found)

    outputs = {name: Output("record", name) for name in schema}
    for name in lists:
        own = [distances[group] for group in lineage(name) if group in distances]
        outputs[name] = Output("item", name, own[-1] if own else None)
    added = [(f"{group}_mask", Output("mask", "", own)) for group, own in distances.items()]
    for key, output in added + ([] if index is None else [(index, Output("position"))]):
        if any(covers(key, name) or covers(name, key) for name in outputs):
            cure = "rename that with map" if output.kind == "mask" else "choose another name"
            raise SchemaError(f"explode would add {key!r}, which the data already has; {cure}")
        outputs[key] = output
    digests = sorted([name, zlib.crc32(own.astype("<i8").data)] for name, own in distances.items())
    return StepShape(lists, outputs, ["explode", sorted(lists), digests, index])
