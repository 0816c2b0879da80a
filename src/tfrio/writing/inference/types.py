"""Infer the schema of a write from its pieces, in order.

Workers encode each chunk by what they can see. Here one rule is applied to all of them, and the
rare piece that breaks it is encoded again, so the output does not depend on how work was chunked.
The *prefix* is the first 1,000 records, or 16 MiB of input if that comes first.

- A feature's kind is that of its values in the prefix (floats, if any is), or of its first value.
- An empty list has that kind, unless it was written before the kind could be known.
- An empty list of structs is an empty list of each field.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio.codec.decode import check_defaults
from tfrio.codec.encode import NO_STEPS, RecordEncoder, ValueType, conflict
from tfrio.columns.column import errors_in
from tfrio.columns.from_python import values_parts
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, covers, lineage, with_open_length
from tfrio.schema.merge import with_meaning
from tfrio.writing.encoding.contract import takes_empty_lists_early
from tfrio.writing.encoding.encode import PREFIX_RECORDS, Known, Piece
from tfrio.writing.encoding.encode_plan import FeatureTypes
from tfrio.writing.encoding.rounding import RoundingCheck
from tfrio.writing.inference.history import NEVER, Correction, FeatureHistory, Layouts, recode
from tfrio.writing.plan import UNSTATED, Plan

# JSON for a resume, or for the driver of a cluster. Its keys are a stored format.
State: TypeAlias = dict[str, Any]

PREFIX_BYTES = 16 << 20


class KnownTooLate(RowError):
    """Records that are already written needed the dtypes in `seeds`.

    An input that can be read again starts over with them.
    """

    def __init__(self, problem: str, row: int, feature: str, seeds: Mapping[str, str]) -> None:
        super().__init__(problem, row, feature)
        self.seeds = seeds

    def __reduce__(self) -> tuple[object, ...]:
        return KnownTooLate, (self.problem, self.row, self.feature, self.seeds)


class Inference:
    """Finds a write's schema. `observe` each piece in order, and `settle` it before it is written.

    Args:
        seeds: The dtypes that features are known in advance to have.

    Attributes:
        inputs: The names of the input's columns.
        serialized: Whether any record came as bytes.
        known: What the workers should assume from now on.
    """

    def __init__(self, plan: Plan, seeds: Mapping[str, str] | None = None) -> None:
        self.plan, self._layouts = plan, Layouts(plan)
        self._copied: Schema | None = None
        self._seeds = {n: f.dtype for n, f in plan.stored.items() if f.dtype} | dict(seeds or {})
        self.seen: dict[str, FeatureHistory] = {}
        self.inputs: set[str] = set()
        self.rounding = RoundingCheck(plan)
        self._renamed: set[str] = set()  # the names in `rename` that the input has
        self.serialized = False
        self._always: set[str] | None = None  # the features that have had no null
        self._prefix_end: int | None = None
        self._prefix_rows = self._prefix_bytes = 0
        self._first_value: dict[str, int] = {}  # each feature's row
        self._first_empty: dict[str, int] = {}
        self._kept: dict[str, FeatureHistory] = {}  # as in the shards that a resume keeps
        self._kept_always: set[str] | None = None
        # Features with these types again teach nothing, and with these need no correction.
        self._observed: dict[str, FeatureTypes] = {}
        self._correct: dict[str, FeatureTypes] = {}
        self.known = Known(self._seeds, True, [])

    @property
    def in_prefix(self) -> bool:
        """Whether a later record may still change the kind of an earlier one's feature."""
        return self._prefix_end is None

    def _feature(self, name: str) -> FeatureHistory:
        if name not in self.seen:
            stated = self._stated(name)
            dtype = dtypes.as_stored(stated.dtype or self._seeds.get(name), stated.encoding)
            self.seen[name] = FeatureHistory(dtype, NEVER if dtype is None else 0)
        return self.seen[name]

    def observe(self, piece: Piece, first: int) -> None:
        """Take in the types of a piece that starts at row `first`. Raises RowError."""
        if self.in_prefix and piece.rows:
            self._extend_prefix(piece, first)
        self._layouts.observe(piece, self._was_written)
        self.serialized |= piece.features is None
        self.inputs.update(piece.inputs)
        self.rounding.add(piece.rounding, piece.spreads)
        self._renamed.update(piece.renamed)
        failures, features = [], _unlike(piece.features, self._observed)
        for name, found in features.items():
            seen = self._feature(name)
            try:
                for value_type in found.types:
                    # The types of a direct column say row 0, whichever rows are null.
                    row = max(value_type.row, piece.nulls.get(name, 0))
                    self._see(name, seen, value_type, first, row)
            except RowError as error:
                error.feature = name
                failures.append(error)
        failures += self._late_fields(first)
        if failures:
            raise min(failures, key=lambda error: (error.row, error.feature))
        self._observed = piece.features or {}
        if features or self.known.in_prefix != self.in_prefix:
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

    def _stated(self, name: str) -> Feature:
        return self._layouts.plan.schema.get(name) or UNSTATED

    def _was_written(self, name: str) -> bool:
        return name in self._first_value or name in self._first_empty

    def copy_from(self, schema: Schema) -> None:
        """Note that every record comes serialized, and has this schema."""
        try:
            self._layouts.agree(schema, self._was_written)
        except RowError as error:
            raise error.at("in the shards that were kept") from None
        self._copied = schema

    def _late_fields(self, first: int) -> list[RowError]:
        """Return an error for each list of structs whose earlier, empty lists lack its fields."""
        errors: list[RowError] = []
        for parent, empty_at in self._first_empty.items():
            if self.seen[parent].dtype is not None:
                continue
            leaves = self._leaves(parent)
            row = min((self._first_value.get(leaf, NEVER) for leaf in leaves), default=NEVER)
            late = self._dtypes_of([leaf for leaf in leaves if self.seen[leaf].typed_from == row])
            if late and row > empty_at and row >= first:
                problem = (
                    "it is a list of structs, which the empty lists before it could not show; "
                    f"state its fields, as in schema={late}"
                )
                errors.append(KnownTooLate(problem, row - first, parent, late))
        return errors

    def _dtypes_of(self, names: list[str]) -> dict[str, str]:
        return {name: str(self.seen[name].dtype) for name in names}

    def _publish(self) -> None:
        """Update `known`. Its compiled plan stays unless integers have become floats."""
        found = self._seeds | {name: seen.dtype for name, seen in self.seen.items() if seen.dtype}
        if found != self.known.dtypes:
            compiled = [plan for plan in self.known.compiled if plan.fits(found)]
            self.known, self._correct = Known(found, True, compiled), {}
        self.known = self.known._replace(in_prefix=self.in_prefix)

    def _see(self, name: str, seen: FeatureHistory, found: ValueType, first: int, row: int) -> None:
        """Widen a feature by one type, which first shows at `row` of the piece at `first`."""
        stated, (_, dtype, shape, present) = self._stated(name), found
        if not present:
            if dtype is not None:
                seen.declared = seen.declared or [dtype, shape]
            return
        if dtype is not None:
            self._first_value.setdefault(name, first + row)
        elif name not in self._first_empty:
            self._first_empty[name] = first + row
            typed = (leaf for leaf, feature in self._layouts.plan.schema.items() if feature.dtype)
            for leaf in (*typed, *self._seeds):
                if leaf != name and covers(name, leaf) and self.plan.keeps(leaf):
                    self._feature(leaf)
        in_prefix = self._prefix_end is None or first + row < self._prefix_end
        if seen.dtype is None and dtype is not None:
            seen.dtype, seen.typed_from = dtype, 0 if in_prefix else first + row
            if stated.default is not None and _is_text(stated.default) != (dtype in dtypes.TEXT):
                # No later value can make it fit, so do not wait for the end of the write.
                check_defaults({name: dataclasses.replace(stated, dtype=dtype)})
        elif dtype is not None and dtype != (had := str(seen.dtype)):
            common = dtypes.promote(had, dtype)
            if common is None or (stated.encoding and common != "bytes"):
                raise conflict(had, dtype, row)
            is_fixed = not in_prefix or (name in self._kept and self._kept[name].dtype)
            if dtypes.kind_of(common) != dtypes.kind_of(had) and is_fixed:
                raise KnownTooLate(conflict(had, dtype, row).problem, row, name, {name: "float32"})
            seen.dtype = common
        if shape is None:
            seen.empty = True
        elif shape != NO_STEPS:
            seen.add_shape(shape, stated, row)

    def end_prefix(self, row: int, *, of_input: bool) -> None:
        """Fix the kinds now. At the end of the input, lists that stayed empty become integers.

        In an append they stay without a kind, which a later append may give them.
        """
        if self._prefix_end is None:
            self._prefix_end = row
            for name, seen in self.seen.items():
                is_bare = of_input and seen.dtype is None and seen.empty and not self.plan.appends
                if is_bare and not (self._leaves(name) or self._has_early_leaves(name)):
                    seen.dtype, seen.typed_from = "int64", 0
            self._publish()

    def _leaves(self, parent: str) -> list[str]:
        """List the features that an empty list under `parent` stands for, if it is a struct."""
        return [
            name
            for name, seen in self.seen.items()
            if name != parent and covers(parent, name) and seen.dtype and seen.shapes != [()]
            if not (stated := self._stated(name)).sequence
            if not stated.encoding and (stated.shape or (None,))[0] is None
        ]

    def _has_early_leaves(self, parent: str) -> bool:
        return parent not in self.plan.schema and any(
            name != parent and covers(parent, name) and takes_empty_lists_early(stated)
            for name, stated in self.plan.schema.items()
            if self.plan.keeps(name)
        )

    def corrections(self, piece: Piece, first: int) -> dict[str, Correction]:
        """Return how to store each feature of a piece that breaks the rule."""
        wrong: dict[str, Correction] = {}

        def rule(name: str) -> Correction:
            seen = self.seen[name]
            typed_from = min(max(seen.typed_from - first, 0), piece.rows)
            return Correction(dtypes.kind_of(seen.dtype or "int64"), typed_from, [])

        for name, found in _unlike(piece.features, self._correct).items():
            if found.kind is None or self._stated(name).encoding:
                continue
            if found.typed:
                seen, empty_at = self.seen[name], found.first_empty
                is_early = empty_at is not None and first + empty_at < seen.typed_from
                if is_early or found.kind != dtypes.kind_of(seen.dtype or "int64"):
                    wrong.setdefault(name, rule(name))
            elif rule(name).typed_from < piece.rows:
                wrong.setdefault(name, rule(name))
            elif self.seen[name].dtype is None:
                for leaf in self._leaves(name):
                    if rule(leaf).typed_from < piece.rows:
                        wrong.setdefault(leaf, rule(leaf)).parents.append(name)
                if self._has_early_leaves(name):
                    wrong[name] = Correction(dtypes.ABSENT, 0, [])
        return wrong

    def settle(self, piece: Piece, first: int) -> Piece:
        """Return the piece as it is to be written, and note which features it has and lacks."""
        if piece.features is None or not piece.rows:
            return piece
        if piece.features is self._correct and not piece.nulls:  # as for most chunks of a table
            return piece
        features, fresh = piece.features, _unlike(piece.features, self._correct)
        written = [name for name, found in fresh.items() if found.kind is not None]
        full = features.keys() - piece.nulls.keys()
        if wrong := self.corrections(piece, first):
            piece, written, full = self._recoded(piece, wrong)
        else:  # whether an empty list is right depends on its row too
            correct = {n: found for n, found in features.items() if found.first_empty is None}
            self._correct = features if len(correct) == len(features) else correct
        for name in written:
            seen = self.seen[name]
            seen.written = True
            if name in features and (empty_at := features[name].first_empty) is not None:
                seen.unset |= seen.empty and first + empty_at < seen.typed_from
        self._always = full if self._always is None else self._always & full
        return piece

    def unsettle(self) -> None:
        """Forget what `settle` noted, because the pieces are going to be written again."""
        self._always, self._correct = self._kept_always, {}
        for name, seen in self.seen.items():
            kept = self._kept.get(name, FeatureHistory())
            seen.written, seen.unset = kept.written, kept.unset

    def _recoded(
        self, piece: Piece, wrong: Mapping[str, Correction]
    ) -> tuple[Piece, list[str], set[str]]:
        """Return the corrected piece, the features that it has, and those that every row has."""
        lists, given_empty_lists = recode(piece.framed, wrong)
        for name in given_empty_lists:
            self.seen[name].empty = True
        is_sequence = self.plan.with_features(piece.inherited).sequence_examples
        framed, rounding = RecordEncoder({}).encode(None, lists, piece.rows, is_sequence)
        self.rounding.add(rounding, ())
        counts = {name: np.asarray(stored.column.valid).sum() for name, stored in lists.items()}
        written = [name for name, count in counts.items() if count]
        full = {name for name in written if counts[name] == piece.rows}
        return dataclasses.replace(piece, framed=framed), written, full

    def state(self) -> State:
        """Return everything found so far, as JSON."""
        return {
            "seen": [[name, dict(vars(seen))] for name, seen in self.seen.items()],
            "seeds": self._seeds,
            "inputs": sorted(self.inputs),
            "renamed": sorted(self._renamed),
            "serialized": self.serialized,
            "always": None if self._always is None else sorted(self._always),
            "prefix": [self._prefix_rows, self._prefix_bytes] if self.in_prefix else None,
            **self.rounding.state(),
            **self._layouts.state(),
        }

    @staticmethod
    def can_resume(state: State, rows: int) -> bool:
        """Return False if the first `rows` records have empty lists that may yet get a kind."""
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
        self.rounding.absorb(state)
        self._renamed.update(state.get("renamed", ()))
        self.serialized |= state["serialized"]
        if state["always"] is not None:
            always = set(state["always"])
            self._always = always if self._always is None else self._always & always
        for name, fields in state["seen"]:
            with errors_in(name):
                self._feature(name).absorb(FeatureHistory(**fields), self._stated(name))
        self._publish()

    def check_names(self) -> None:
        """Raise for a misspelt name in the options, which would otherwise do nothing in silence."""
        for name, seen in self.seen.items():
            if seen.written and seen.dtype is None and (leaves := self._leaves(name)):
                raise SchemaError(
                    f"feature {name!r} is a list of structs, which its first, empty lists could "
                    f"not show; state its fields, as in schema={self._dtypes_of(leaves)}"
                )
        if not self.serialized and (self.inputs or self.seen):
            self.plan.check_names(self.inputs, self._renamed, self.seen)

    def schema(self) -> Schema:
        """Return the features as they will be read back. Raises if they would not be right."""
        self.rounding.check()
        if self._copied is not None:
            return self._copied
        features, stored = {}, self.plan.stored
        parents = {parent for name in (*self.seen, *stored) for parent in lineage(name)[:-1]}
        for name in dict.fromkeys(
            [*self.seen, *filter(self.plan.keeps, self._layouts.plan.schema)]
        ):
            stated, seen = self._stated(name), self.seen.get(name)
            if seen is None:
                features[name] = stated = stored.get(name) or _typed_by_default(name, stated)
                if self._always is not None:
                    features[name] = dataclasses.replace(stated, nullable=True)
            elif seen.written or seen.dtype or seen.declared or name not in parents:
                features[name] = self._final(name, stated, seen)
        if order := {name: index for index, name in enumerate(self.plan.columns or ())}:
            ranks = {n: min(order.get(each, len(order)) for each in lineage(n)) for n in features}
            features = {name: features[name] for name in sorted(features, key=ranks.__getitem__)}
        check_defaults(features)
        return Schema(features)

    def _final(self, name: str, stated: Feature, seen: FeatureHistory) -> Feature:
        nullable = self._always is not None and name not in self._always
        feature = seen.complete(stated, self.plan.stored.get(name), nullable)
        if meaning := self._layouts.meanings.get(name):
            feature = with_meaning(feature, meaning)
        if (inherited := (self._layouts.defaults or {}).get(name)) and stated.default is None:
            feature = dataclasses.replace(feature, default=inherited.default)
        # Records that came serialized may hold any length.
        return with_open_length(feature) if self.serialized and stated.shape is None else feature


def _unlike(
    features: dict[str, FeatureTypes] | None, earlier: dict[str, FeatureTypes]
) -> dict[str, FeatureTypes]:
    """Return the features whose types differ from the earlier ones. Usually none does."""
    if features is None or features is earlier or features == earlier:
        return {}
    return {name: found for name, found in features.items() if earlier.get(name) != found}


def _typed_by_default(name: str, stated: Feature) -> Feature:
    """Give a feature that has no values the dtype of its default, unless one is stated."""
    if stated.dtype or stated.default is None:
        return stated
    (part,) = values_parts(name, [stated.default])[name]
    return dataclasses.replace(stated, dtype=dtypes.as_stored(part.column.dtype, stated.encoding))


def _is_text(default: object) -> bool:
    return any(isinstance(item, str | bytes) for item in np.array(default, object).flat)
