"""Track the types, shapes, encodings and meanings of a write, and correct pieces to agree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrio.codec import decode
from tfrio.codec.encode import NO_STEPS, Framed, ListColumn, as_kind, conflict
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Shape, merge_shapes, schema_from_json, schema_to_json
from tfrio.schema.merge import has_meaning, meaning_conflict, merge_meanings
from tfrio.schema.ragged import splits_from
from tfrio.writing.encoding.encode import Piece
from tfrio.writing.plan import UNSTATED, Plan

NEVER = 2**62
_plain_feature = functools.lru_cache(256)(Feature)  # a wide table has few distinct ones


class Correction(NamedTuple):
    """How one feature of a piece has to be stored, to agree with its history."""

    kind: int  # ABSENT if it is to be left out
    typed_from: int  # the first row whose empty list has that kind
    parents: list[str]  # the structs whose empty lists it takes over


@dataclasses.dataclass
class FeatureHistory:
    """One feature so far. The fields' names are a stored format, in the state of a write."""

    dtype: str | None = None
    typed_from: int = NEVER  # the first row whose empty list has a kind
    shapes: list[Any] = dataclasses.field(default_factory=list)  # none, or the widest so far
    declared: list[Any] | None = None  # the dtype and shape of a column with only nulls
    empty: bool = False  # it had lists with nothing in them
    unset: bool = False  # some of those were written with no kind
    written: bool = False

    def add_shape(self, shape: Shape | None, stated: Feature, row: int) -> None:
        """Widen the shape to hold this one too. Raises RowError if there is no such shape."""
        if not self.shapes or stated.shape is not None:
            self.shapes = [shape]
        elif self.shapes != [shape]:
            freely = stated.encoding == "tensor"
            wider = merge_shapes(self.shapes[0], shape, freely=freely)
            if wider is None and not freely:
                raise RowError(
                    f"expected the shape {self.shapes[0]}, like the values before it, but got "
                    f"{shape}; only the first dimension may vary, unless schema= states the "
                    "encoding 'tensor'",
                    row,
                )
            self.shapes = [wider]

    def absorb(self, other: FeatureHistory, stated: Feature) -> None:
        """Add the history of records that are already written. Raises RowError if they differ."""
        dtype = self.dtype or other.dtype
        if self.dtype and other.dtype and self.dtype != other.dtype:
            dtype = dtypes.promote(self.dtype, other.dtype)
            is_other_kind = dtypes.kind_of(self.dtype) != dtypes.kind_of(other.dtype)
            if not dtype or is_other_kind or stated.encoding:
                raise conflict(self.dtype, other.dtype, 0)
        for shape in other.shapes:
            self.add_shape(None if shape is None else tuple(shape), stated, 0)
        self.dtype, self.typed_from = dtype, min(self.typed_from, other.typed_from)
        self.declared = self.declared or other.declared
        self.empty |= other.empty
        self.unset |= other.unset
        self.written |= other.written

    def complete(self, stated: Feature, stored: Feature | None, nullable: bool) -> Feature:
        """Fill in what `stated` leaves open. `stored` is the feature of a set being appended to."""
        dtype, shape = self.declared or (None, ())
        if self.shapes:
            shape = self.shapes[0]
        elif stored:  # nulls fit any shape
            shape = stored.shape
        elif shape is None:
            shape = (None,)
        if shape is not None:
            shape = () if tuple(shape) == NO_STEPS else tuple(shape)
            shape = (None, *shape[1:]) if self.empty else shape
        if stated is UNSTATED and not self.unset:
            return _plain_feature(self.dtype or dtype, shape, nullable=nullable)
        return dataclasses.replace(
            stated,
            dtype=self.dtype or dtype,
            shape=shape if stated.shape is None else stated.shape,
            nullable=nullable,
            _unset_is_empty=self.unset,
        )


class Layouts:
    """Merges the features that come with pieces. `observe` each piece in order.

    Attributes:
        stated: The user's plan.
        plan: That, with the input's encodings and sequences.
        defaults: Those that every piece has alike, so that they fill no other records' nulls.
        meanings: Each feature's class names, vocabulary or type of image. None where two pieces
            disagree, and the user has accepted that by stating the feature.
    """

    def __init__(self, stated: Plan) -> None:
        self.stated = self.plan = stated
        self.defaults: dict[str, Feature] | None = None
        self.meanings: dict[str, Feature | None] = {}
        self._adopted: dict[str, Feature] = {}

    def observe(self, piece: Piece, was_written: Callable[[str], bool]) -> None:
        """Take in a piece's features. Raises RowError or SchemaError if earlier ones differ."""
        if piece.rows or piece.inherited:
            defaults = {n: f for n, f in piece.inherited.items() if f.default is not None}
            earlier = defaults if self.defaults is None else self.defaults
            self.defaults = {
                name: Feature(default=feature.default)
                for name, feature in defaults.items()
                if repr(earlier.get(name, UNSTATED).default) == repr(feature.default)  # NaN too
            }
        for name, feature in piece.inherited.items():
            if has_meaning(feature):
                self._add_meaning(name, feature)
        if piece.inherited or self._adopted:
            features = {
                name: piece.inherited.get(name) or self.stated.schema.get(name, UNSTATED)
                for name, found in (piece.features or {}).items()
                if found.kind is not None or name in piece.inherited
            }
            self.agree(features, was_written)

    def _add_meaning(self, name: str, new: Feature) -> None:
        old = self.meanings.setdefault(name, new)
        if old is None or old is new:
            return
        is_stated = name in self.stated.user_schema and not new.image
        is_accepted = is_stated and meaning_conflict(old, new)
        self.meanings[name] = None if is_accepted else merge_meanings(name, old, new)

    def absorb(self, state: Mapping[str, Any]) -> None:
        """Take in the meanings in the state of records that were written elsewhere."""
        whole = schema_from_json(state.get("meanings", []))
        for name, names in state.get("class_names", {}).items():
            if names or name in whole:
                self._add_meaning(name, whole.get(name) or Feature(class_names=names))
            else:
                self.meanings[name] = None

    def agree(self, features: Mapping[str, Feature], was_written: Callable[[str], bool]) -> None:
        """Note how these features are stored. Raises RowError if earlier records differ."""
        new = {}
        for name, own in features.items():
            had = self.plan.schema.get(name, UNSTATED)
            if (had.encoding, had.sequence) == (own.encoding, own.sequence):
                continue
            if name in self._adopted or was_written(name):
                problem = (
                    f"it has encoding={own.encoding!r}, sequence={own.sequence} here, but "
                    f"encoding={had.encoding!r}, sequence={had.sequence} in the records before; "
                    "state how to store it in schema="
                )
                raise RowError(problem, 0, name)
            new[name] = dataclasses.replace(had, encoding=own.encoding, sequence=own.sequence)
        self._adopted |= new
        self.plan = self.plan.with_features(new)

    def state(self) -> dict[str, Any]:
        """Return JSON for `resume` and `absorb`."""
        return {
            "layouts": schema_to_json(self._adopted),
            "defaults": None if self.defaults is None else schema_to_json(self.defaults),
            "class_names": {name: f and f.class_names for name, f in self.meanings.items()},
            "meanings": schema_to_json({n: f for n, f in self.meanings.items() if f}),
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, which may lack these keys."""
        self._adopted = dict(schema_from_json(state.get("layouts", [])))
        self.plan = self.stated.with_features(self._adopted)
        if state.get("defaults") is not None:
            self.defaults = dict(schema_from_json(state["defaults"]))


def recode(
    framed: Framed, corrections: Mapping[str, Correction]
) -> tuple[dict[str, ListColumn], set[str]]:
    """Return some records' corrected features, and those that took over a struct's empty list.

    The records themselves are decoded for this, since their input may be in another process.
    """
    rows, took_over = len(framed.crcs), set()
    parsed = decode.parse(framed.payloads())
    lists = {name: _as_lists(found, rows, framed.data) for name, found in parsed.items()}
    was_valid: Any = {name: stored.column.valid for name, stored in lists.items()}
    for name, (kind, typed_from, parents) in corrections.items():
        if kind == dtypes.ABSENT:
            continue
        stored = lists.get(name) or _as_lists(decode.absent(rows, False), rows, None)
        column: Any = as_kind(stored.column, kind)
        for parent in parents:
            taken = was_valid[parent] & (np.arange(rows) >= typed_from)
            took_over |= {name} if taken.any() else set()
            column = column.replace(valid=column.valid | taken)
            left: Any = lists[parent].column
            lists[parent] = lists[parent]._replace(column=left.replace(valid=left.valid & ~taken))
        lists[name] = ListColumn(kind, column, stored.sequence, typed_from)
    dropped = {name for name, change in corrections.items() if change.kind == dtypes.ABSENT}
    return {name: stored for name, stored in lists.items() if name not in dropped}, took_over


def _as_lists(parsed: decode.Track, rows: int, owners: object) -> ListColumn:
    """Rebuild the encoder's input from one parsed feature, which has at most one kind."""
    kinds = [kind for kind in dtypes.WIRE_DTYPES if parsed.seen >> kind & 1]
    kind = kinds[0] if kinds else dtypes.INT64_LIST
    name = dtypes.WIRE_DTYPES[kind]
    values = parsed.values.get(kind, np.zeros(0, dtypes.storage(name)))
    splits: Any = (splits_from(parsed.counts),)
    valid = parsed.kinds != dtypes.ABSENT
    if parsed.steps is not None:
        splits, valid = (splits_from(parsed.steps.clip(0)), *splits), parsed.steps >= 0
    column = Column(name, values, splits, valid, owners)
    return ListColumn(kind, column, parsed.steps is not None, 0 if kinds else rows)
