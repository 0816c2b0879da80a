"""The schema of what is being written, found from its pieces in order.

Workers encode each chunk by what they can see. Here one rule is applied to all of them, and the
rare piece that breaks it is encoded again, so the output does not depend on how work was chunked:

- A feature's kind is that of its values in the prefix (floats, if any is), or of its first value.
- An empty list has that kind, unless it was written before the kind could be known.
- An empty list of structs is an empty list of each field.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio.codec import decode
from tfrio.codec.decode import check_defaults
from tfrio.codec.encode import NO_STEPS, Sighting, Wire, as_kind, conflict, encode_wires
from tfrio.columns.column import Column
from tfrio.columns.from_python import values_parts
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import (
    Feature,
    Schema,
    Shape,
    covers,
    lineage,
    merge_shapes,
    with_open_length,
)
from tfrio.schema.merge import has_meaning, with_meaning
from tfrio.schema.ragged import splits_from
from tfrio.writing.encoding.appending import seeds_of
from tfrio.writing.encoding.contract import takes_empty_lists_early
from tfrio.writing.encoding.encode import PREFIX_RECORDS, Known, Piece
from tfrio.writing.inference.encodings import Layouts
from tfrio.writing.inference.rounding import RoundingCheck
from tfrio.writing.plan import UNSTATED, Plan

# JSON for a resume, or for the driver of a cluster. Its keys are a stored format.
State: TypeAlias = dict[str, Any]
# See `Inference.corrections`.
Corrections: TypeAlias = dict[str, tuple[int, int, list[str]]]

PREFIX_BYTES = 16 << 20
NEVER = 2**62


class KnownTooLate(RowError):
    """Records that are already written needed the dtypes in `seeds`.

    An input that can be read again starts over with them.
    """

    seeds: Mapping[str, str]


def _too_late(problem: str, row: int, name: str, seeds: Mapping[str, str]) -> KnownTooLate:
    error = KnownTooLate(problem, row, name)
    error.seeds = seeds
    return error


@dataclasses.dataclass
class Seen:
    """One feature so far."""

    dtype: str | None = None
    typed_from: int = NEVER  # the first row whose empty list has a kind
    shapes: list[Any] = dataclasses.field(default_factory=list)  # none, or the widest so far
    declared: list[Any] | None = None  # the dtype and shape of a column with only nulls
    empty: bool = False  # it had lists with nothing in them
    unset: bool = False  # some of those were written with no kind
    written: bool = False


class Inference:
    """`observe` each piece in order, and `settle` it before it is written.

    `seeds` are dtypes that features are known in advance to have.
    """

    def __init__(self, plan: Plan, seeds: Mapping[str, str] | None = None) -> None:
        self._layouts = Layouts(plan)
        self._copied: Schema | None = None
        self._seeds = seeds_of(plan) | dict(seeds or {})
        self.seen: dict[str, Seen] = {}
        self.inputs: set[str] = set()
        self.rounding = RoundingCheck(plan)
        self.renamed: set[str] = set()
        self.serialized = False
        self._always: set[str] | None = None  # the features that have had no null
        self._prefix_end: int | None = None
        self._prefix_rows = self._prefix_bytes = 0
        self._first_value: dict[str, int] = {}  # each feature's row
        self._first_empty: dict[str, int] = {}
        self._kept: dict[str, Seen] = {}  # as in the shards that a resume keeps
        self._kept_always: set[str] | None = None
        self.known = Known(self._seeds, True)

    @property
    def in_prefix(self) -> bool:
        """Whether a later record may still change the kind of an earlier one's feature."""
        return self._prefix_end is None

    def _feature(self, name: str) -> Seen:
        if name not in self.seen:
            stated = self._plan.schema.get(name, UNSTATED)
            dtype = stated.dtype or self._seeds.get(name)
            dtype = "float32" if dtype == "float64" and not stated.encoding else dtype
            self.seen[name] = Seen(dtype, NEVER if dtype is None else 0)
        return self.seen[name]

    def observe(self, piece: Piece, first: int) -> None:
        """Take in the types of a piece that starts at row `first`. Raises RowError."""
        if self._prefix_end is None and piece.rows:
            self._extend_prefix(piece, first)
        self._layouts.observe(piece, self._was_written)
        self.serialized |= piece.features is None
        self.inputs.update(piece.inputs)
        self.rounding.add(piece.rounding)
        self.renamed.update(piece.renamed)
        failures = []
        for name, written in (piece.features or {}).items():
            seen = self._feature(name)
            try:
                for sighting in written.sightings:
                    self._see(name, seen, sighting, first)
            except RowError as error:
                failures.append(error if error.feature else decode.named(name, error))
        failures += self._late_fields(first)
        if failures:
            raise min(failures, key=lambda error: (error.row, error.feature))
        self._publish()

    def _extend_prefix(self, piece: Piece, first: int) -> None:
        assert piece.row_nbytes is not None
        start = max(first, self._prefix_rows)  # a resume sees some rows again
        totals = self._prefix_bytes + np.cumsum(piece.row_nbytes[start - first :])
        if len(totals):
            self._prefix_rows, self._prefix_bytes = start + len(totals), int(totals[-1])
            full = start + 1 + int(np.searchsorted(totals, PREFIX_BYTES))
            if (end := min(full, PREFIX_RECORDS)) <= self._prefix_rows:
                self._prefix_end = end

    @property
    def _plan(self) -> Plan:
        return self._layouts.plan

    def _was_written(self, name: str) -> bool:
        return name in self._first_value or name in self._first_empty

    def copy_from(self, schema: Schema) -> None:
        """Say that every record comes serialized, and has this schema."""
        try:
            self._layouts.agree(schema, self._was_written)
        except RowError as error:
            raise error.at("in the shards that were kept") from None
        self._copied = schema

    def _late_fields(self, first: int) -> list[RowError]:
        """Errors for lists whose first struct shows fields that their empty lists went without."""
        errors: list[RowError] = []
        for parent, empty_at in self._first_empty.items():
            if self.seen[parent].dtype is not None:
                continue
            leaves = self._leaves(parent)
            row = min((self._first_value.get(leaf, NEVER) for leaf in leaves), default=NEVER)
            late = {n: str(self.seen[n].dtype) for n in leaves if self.seen[n].typed_from == row}
            if late and row > empty_at and row >= first:
                problem = (
                    "it is a list of structs, which the empty lists before it could not show; "
                    f"state its fields, as in schema={late}"
                )
                errors.append(_too_late(problem, row - first, parent, late))
        return errors

    def stray_lists(self) -> dict[str, dict[str, str]]:
        """The names that were written as empty lists, but stand for these fields and dtypes."""
        return {
            name: {leaf: str(self.seen[leaf].dtype) for leaf in leaves}
            for name, seen in self.seen.items()
            if seen.written and seen.dtype is None and (leaves := self._leaves(name))
        }

    def _publish(self) -> None:
        known = {name: seen.dtype for name, seen in self.seen.items() if seen.dtype}
        self.known = Known(self._seeds | known, self.in_prefix)

    def _see(self, name: str, seen: Seen, sighting: Sighting, first: int) -> None:
        stated = self._plan.schema.get(name, UNSTATED)
        if not sighting.present:
            if sighting.dtype is not None:
                seen.declared = seen.declared or [sighting.dtype, sighting.shape]
            return
        if sighting.dtype is not None:
            self._first_value.setdefault(name, first + sighting.row)
        elif name not in self._first_empty:
            self._first_empty[name] = first + sighting.row
            typed = (leaf for leaf, feature in self._plan.schema.items() if feature.dtype)
            for leaf in (*typed, *self._seeds):
                if leaf != name and covers(name, leaf) and self._plan.keeps(leaf):
                    self._feature(leaf)
        in_prefix = self._prefix_end is None or first + sighting.row < self._prefix_end
        if seen.dtype is None and sighting.dtype is not None:
            seen.dtype, seen.typed_from = sighting.dtype, 0 if in_prefix else first + sighting.row
            if stated.default is not None and _is_text(stated.default) != (
                seen.dtype in dtypes.TEXT
            ):
                # No later value can make it fit, so do not wait for the end of the write.
                check_defaults({name: dataclasses.replace(stated, dtype=seen.dtype)})
        elif sighting.dtype not in (None, seen.dtype):
            had = str(seen.dtype)
            common = dtypes.promote(had, str(sighting.dtype))
            if common is None or (stated.encoding and common != "bytes"):
                raise conflict(had, sighting)
            is_fixed = not in_prefix or (name in self._kept and self._kept[name].dtype)
            if dtypes.kind_of(common) != dtypes.kind_of(had) and is_fixed:
                problem = conflict(had, sighting).problem
                raise _too_late(problem, sighting.row, name, {name: "float32"})
            seen.dtype = common
        if sighting.shape is None:
            seen.empty = True
        elif sighting.shape != NO_STEPS:
            _widen_shape(seen, sighting.shape, stated, sighting.row)

    def end_prefix(self, row: int, *, of_input: bool) -> None:
        """Fix the kinds now. At the end of the input, lists that stayed empty become integers.

        In an append they stay without a kind, which a later append may give them.
        """
        if self._prefix_end is None:
            self._prefix_end = row
            for name, seen in self.seen.items():
                is_bare = of_input and seen.dtype is None and seen.empty and not self._plan.appends
                if is_bare and not (self._leaves(name) or self._has_early_leaves(name)):
                    seen.dtype, seen.typed_from = "int64", 0
            self._publish()

    def _leaves(self, parent: str) -> list[str]:
        """If `parent` only ever held empty lists of structs, the features that it stood for."""
        return [
            name
            for name, seen in self.seen.items()
            if name != parent and covers(parent, name) and seen.dtype and seen.shapes != [()]
            if not (stated := self._plan.schema.get(name, UNSTATED)).sequence
            if not stated.encoding and (stated.shape or (None,))[0] is None
        ]

    def _has_early_leaves(self, parent: str) -> bool:
        return parent not in self._layouts.stated.schema and any(
            name != parent and covers(parent, name) and takes_empty_lists_early(stated)
            for name, stated in self._layouts.stated.schema.items()
            if self._plan.keeps(name)
        )

    def corrections(self, piece: Piece, first: int) -> Corrections:
        """The features of a piece that break the rule.

        For each: its kind (ABSENT if it is to be left out), the row from which its empty lists
        have that kind, and the names whose empty lists it takes over.
        """
        wrong: Corrections = {}

        def rule(name: str) -> tuple[int, int, list[str]]:
            seen = self.seen[name]
            typed_from = min(max(seen.typed_from - first, 0), piece.rows)
            return dtypes.kind_of(seen.dtype or "int64"), typed_from, []

        for name, written in (piece.features or {}).items():
            if written.kind is None or self._plan.schema.get(name, UNSTATED).encoding:
                continue
            kind, typed_from, _ = rule(name)
            untyped = [s.row for s in written.sightings if s.present and s.dtype is None]
            if written.typed:
                if kind != written.kind or (untyped and untyped[0] < typed_from):
                    wrong.setdefault(name, rule(name))
            elif typed_from < piece.rows:
                wrong.setdefault(name, rule(name))
            elif self.seen[name].dtype is None:
                for leaf in self._leaves(name):
                    if rule(leaf)[1] < piece.rows:
                        wrong.setdefault(leaf, rule(leaf))[2].append(name)
                if self._has_early_leaves(name):
                    wrong[name] = (dtypes.ABSENT, 0, [])
        return wrong

    def settle(self, piece: Piece, first: int) -> Piece:
        """The piece as it is to be written. Notes its nulls."""
        if piece.features is None or not piece.rows:
            return piece
        features = piece.features
        present = {name: written.present for name, written in features.items()}
        if wrong := self.corrections(piece, first):
            piece, present = self._recoded(piece, wrong)
        for name, count in present.items():
            seen = self.seen[name]
            seen.written |= count > 0
            if count and seen.typed_from > first and seen.empty:
                sightings = features[name].sightings if name in features else ()
                rows = [first + s.row for s in sightings if s.present and s.dtype is None]
                seen.unset |= min(rows, default=NEVER) < seen.typed_from
        full = {name for name, count in present.items() if count == piece.rows}
        self._always = full if self._always is None else self._always & full
        return piece

    def unsettle(self) -> None:
        """Forget what `settle` noted: the pieces are going to be written again."""
        self._always = self._kept_always
        for name, seen in self.seen.items():
            kept = self._kept.get(name, Seen())
            seen.written, seen.unset = kept.written, kept.unset

    def _recoded(self, piece: Piece, wrong: Corrections) -> tuple[Piece, dict[str, int]]:
        data = piece.framed.data
        tracks = decode.parse(piece.framed.payloads())
        wires = {name: _as_wire(track, piece.rows, data) for name, track in tracks.items()}
        parents: Any = {
            name: wires[name].column.valid for *_, names in wrong.values() for name in names
        }
        for name, (kind, typed_from, taken_from) in wrong.items():
            if kind == dtypes.ABSENT:
                continue
            wire = wires.get(name) or _as_wire(decode.absent(piece.rows, False), piece.rows, None)
            column: Any = as_kind(wire.column, kind)
            for parent in taken_from:
                taken = parents[parent] & (np.arange(piece.rows) >= typed_from)
                column = column.replace(valid=column.valid | taken)
                left: Any = wires[parent].column
                wires[parent] = wires[parent]._replace(
                    column=left.replace(valid=left.valid & ~taken)
                )
                self.seen[name].empty |= bool(taken.any())
            wires[name] = Wire(kind, column, wire.sequence, typed_from)
        wires = {n: w for n, w in wires.items() if n not in wrong or wrong[n][0] != dtypes.ABSENT}
        plan = self._layouts.stated.with_features(piece.brought)
        framed, rounding = encode_wires(wires, piece.rows, plan.sequence_examples)
        self.rounding.add(rounding)
        present = {name: int(np.sum(wire.column.valid)) for name, wire in wires.items()}  # type: ignore[arg-type]
        return dataclasses.replace(piece, framed=framed), present

    def state(self) -> State:
        """Everything found so far, as JSON."""
        return {
            "seen": [[name, dict(vars(seen))] for name, seen in self.seen.items()],
            "seeds": self._seeds,
            "inputs": sorted(self.inputs),
            "rounding": {name: list(measure) for name, measure in self.rounding.features.items()},
            "renamed": sorted(self.renamed),
            "serialized": self.serialized,
            "always": None if self._always is None else sorted(self._always),
            "prefix": [self._prefix_rows, self._prefix_bytes] if self.in_prefix else None,
            **self._layouts.state(),
        }

    @staticmethod
    def can_resume(state: State, rows: int) -> bool:
        """False if the shards that hold `rows` have empty lists whose kind may yet be found."""
        is_open = state["prefix"] is not None if "prefix" in state else rows < PREFIX_RECORDS
        return not (is_open and any(s["empty"] and not s["dtype"] for _, s in state["seen"]))

    def resume(self, state: State) -> None:
        """Go on from the state of an interrupted write, whose shards cannot change."""
        self._layouts.resume(state)
        self.absorb(state)
        self._kept = {name: dataclasses.replace(seen) for name, seen in self.seen.items()}
        self._kept_always = self._always
        self._first_value = {name: -1 for name, seen in self.seen.items() if seen.shapes}
        self._first_empty = {name: -1 for name, seen in self.seen.items() if seen.empty}
        if state.get("prefix"):
            self._prefix_rows, self._prefix_bytes = state["prefix"]
        else:
            self.end_prefix(0, of_input=False)

    def absorb(self, state: State) -> None:
        """Add the state of records that were written elsewhere, or earlier. Raises RowError."""
        self._seeds |= state["seeds"]
        self._layouts.absorb(state)
        self.inputs.update(state["inputs"])
        self.rounding.add({name: tuple(m) for name, m in state.get("rounding", {}).items()})
        self.renamed.update(state.get("renamed", ()))
        self.serialized |= state["serialized"]
        if state["always"] is not None:
            always = set(state["always"])
            self._always = always if self._always is None else self._always & always
        for name, fields in state["seen"]:
            other, seen = Seen(**fields), self._feature(name)
            stated = self._plan.schema.get(name, UNSTATED)
            try:
                if seen.dtype and other.dtype:
                    common = dtypes.promote(seen.dtype, other.dtype)
                    kinds = {dtypes.kind_of(seen.dtype), dtypes.kind_of(other.dtype)}
                    if (
                        not common
                        or len(kinds) > 1
                        or (stated.encoding and seen.dtype != other.dtype)
                    ):
                        raise conflict(seen.dtype, Sighting(0, other.dtype, None, True))
                    other.dtype = common
                for shape in other.shapes:
                    _widen_shape(seen, None if shape is None else tuple(shape), stated, 0)
            except RowError as error:
                raise RowError(error.problem, 0, name) from None
            seen.dtype = other.dtype or seen.dtype
            seen.typed_from = min(seen.typed_from, other.typed_from)
            seen.declared = seen.declared or other.declared
            for flag in ("empty", "unset", "written"):
                setattr(seen, flag, getattr(seen, flag) or getattr(other, flag))
        self._publish()

    def schema(self) -> Schema:
        """Return the features as they will be read back. Raises if they would not be right."""
        self.rounding.check()
        if self._copied is not None:
            return self._copied
        features = {}
        stored = self._plan.stored
        parents = {parent for name in (*self.seen, *stored) for parent in lineage(name)[:-1]}
        chosen = self._plan.columns
        stated_names = [name for name in self._plan.schema if self._plan.keeps(name)]
        for name in [*self.seen, *(name for name in stated_names if name not in self.seen)]:
            stated = self._plan.schema.get(name, UNSTATED)
            seen = self.seen.get(name)
            if seen is None:
                features[name] = stated = stored.get(name) or _typed_by_default(name, stated)
                if self._always is not None:
                    features[name] = dataclasses.replace(stated, nullable=True)
            elif seen.written or seen.dtype or seen.declared or name not in parents:
                features[name] = self._final(stated, seen, name)
        order = {name: index for index, name in enumerate(chosen or ())}
        ranks = {n: min(order.get(parent, len(order)) for parent in lineage(n)) for n in features}
        return Schema({name: features[name] for name in sorted(features, key=ranks.__getitem__)})

    def _final(self, stated: Feature, seen: Seen, name: str) -> Feature:
        dtype, declared_shape = seen.declared or (None, ())
        if not seen.shapes and (old := self._plan.stored.get(name)):  # nulls fit any shape
            declared_shape = old.shape
        shape = seen.shapes[0] if seen.shapes else declared_shape
        if shape is None and not seen.shapes and name not in self._plan.stored:
            shape = (None,)
        elif shape is not None:
            shape = () if tuple(shape) == NO_STEPS else tuple(shape)
            shape = (None, *shape[1:]) if seen.empty else shape
        brought = (self._layouts.defaults or {}).get(name, UNSTATED)
        feature = dataclasses.replace(
            stated
            if has_meaning(stated)
            else with_meaning(stated, self._layouts.meanings.get(name)),
            default=brought.default if stated.default is None else stated.default,
            dtype=seen.dtype or dtype,
            shape=shape if stated.shape is None else stated.shape,
            nullable=self._always is not None and name not in self._always,
            _unset_is_empty=seen.unset,
        )
        # Records that came serialized may hold any length.
        if self.serialized and stated.shape is None:
            feature = with_open_length(feature)
        check_defaults({name: feature})
        return feature


def _typed_by_default(name: str, stated: Feature) -> Feature:
    """Give a feature that has no values the dtype of its default, unless one is stated."""
    if stated.dtype or stated.default is None:
        return stated
    (part,) = values_parts(name, [stated.default])[name]
    dtype = part.column.dtype
    is_rounded = dtype == "float64" and not stated.encoding
    return dataclasses.replace(stated, dtype="float32" if is_rounded else dtype)


def _is_text(default: object) -> bool:
    return any(isinstance(item, str | bytes) for item in np.array(default, object).flat)


def _widen_shape(seen: Seen, shape: Shape | None, stated: Feature, row: int) -> None:
    if not seen.shapes or stated.shape is not None:
        seen.shapes = [shape]
    elif seen.shapes != [shape]:
        freely = stated.encoding == "tensor"
        wider = merge_shapes(seen.shapes[0], shape, freely=freely)
        if wider is None and not freely:
            raise RowError(
                f"expected the shape {seen.shapes[0]}, like the values before it, but got {shape}; "
                "only the first dimension may vary, unless schema= states the encoding 'tensor'",
                row,
            )
        seen.shapes = [wider]


def _as_wire(track: decode.Track, rows: int, owners: Any) -> Wire:
    """A track of one of our own pieces, which has one kind, as the encoder took it."""
    kinds = [kind for kind in dtypes.WIRE_DTYPES if track.seen >> kind & 1]
    kind = kinds[0] if kinds else dtypes.INT64_LIST
    name = dtypes.WIRE_DTYPES[kind]
    values = track.values.get(kind, np.zeros(0, dtypes.storage(name)))
    splits: Any = (splits_from(track.counts),)
    valid = track.kinds != dtypes.ABSENT
    if track.steps is not None:
        splits, valid = (splits_from(track.steps.clip(0)), *splits), track.steps >= 0
    column = Column(name, values, splits, valid, owners)
    return Wire(kind, column, track.steps is not None, 0 if kinds else rows)
