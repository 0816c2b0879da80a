"""`Resolver`: settle a dataset's features from its manifests, the user and then the records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError
from tfrio.formats.tfds.layouts import Layout
from tfrio.reading.decoding import patterns
from tfrio.reading.decoding.fields import Field, SetField, meaning, merge_described, stated_over
from tfrio.reading.decoding.folder_columns import FolderColumn
from tfrio.reading.decoding.inference import Observed, Survey
from tfrio.reading.decoding.plan import GUESSED, DecodePlan, is_chosen
from tfrio.schema.feature import (
    Feature,
    Schema,
    SchemaLike,
    column_names,
    is_empty_list,
    lineage,
    schema_from_json,
    unknown_names,
    with_open_length,
)
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.manifest import unreadable

_NOTHING = Feature()


def parse_options(
    schema: SchemaLike | None, columns: str | Sequence[str] | None, file_column: str | None = None
) -> tuple[Schema, tuple[str, ...] | None]:
    """Check `schema=` and `columns=`. The file's column is left out, since no record holds it."""
    stated = Schema(schema)
    check_defaults({name: f for name, f in stated.items() if not patterns.has_open_axis(f)})
    names = None if columns is None else column_names("columns", columns)
    return stated, names and tuple(name for name in names if name != file_column)


class Resolver:
    """Knows what the manifests and the user say, and makes a plan once the records add the rest.

    Args:
        described: The schema of each set.
        complete: Whether those schemas describe every record.
        set_of_file: For each file's name, its place in `described`, or None with no manifest.
        layouts: For a TFDS folder, the features that are put together from other keys.
        serialized: The name of the one feature, if that is each record's bytes.
        names: Other features that the records are known to have, for patterns to match.

    Attributes:
        draft: The plan so far, in which any dtype or shape may still be None.
        needs_records: Whether anything is left that only the records can tell.
        described_by: What describes the features, for messages.
        may_match_more: Whether a pattern or a group in `schema=` may stand for unseen features.
        messages: With `serialized`, the schema of what the records hold, as far as it is known.
    """

    messages: Schema | None = None

    def __init__(
        self,
        described: Sequence[Schema],
        complete: bool,
        stated: Schema,
        columns: tuple[str, ...] | None,
        folders: Iterable[FolderColumn] = (),
        file_column: str | None = None,
        set_of_file: Mapping[str, int | None] | None = None,
        layouts: Mapping[str, Layout] | None = None,
        serialized: str | None = None,
        names: Collection[str] = (),
    ) -> None:
        folders, self.columns, self.closed = list(folders), columns, complete
        self._described_names = {name for schema in described for name in schema}
        known = {*self._described_names, *names, *(each.name for each in folders)}
        self.may_match_more = not complete and any(
            key not in known and patterns.may_name_others(key, f) for key, f in stated.items()
        )
        self._with_names = functools.partial(
            Resolver,
            described,
            complete,
            stated,
            columns,
            folders,
            file_column,
            set_of_file,
            layouts,
            None,
        )
        stated, self._unmatched = patterns.expand(stated, known)
        self._open_axes = {n: f.shape or () for n, f in stated.items() if patterns.has_open_axis(f)}
        inferred = {name: dataclasses.replace(stated[name], shape=None) for name in self._open_axes}
        self._stated = stated = Schema({**stated, **inferred}) if inferred else stated
        self.folders = {each.name: each for each in folders if is_chosen(each.name, columns)}
        self.file_column = file_column
        self.described_by = "manifest" if layouts is None else "features.json"
        self.fields = fields = _merge_sets(described, stated, columns)
        if complete:
            self._check_names(self._described_names, True)
        is_reinterpreted = self._apply_stated(described)
        sets: list[Schema | None] = [*described, *[None] * (None in (set_of_file or {}).values())]
        by_set = self._tell_sets_apart(sets) if set_of_file and len(sets) > 1 else {}
        # Only the records can tell whether a name with a shape is a feature or a group.
        is_unsure = self._unmatched or any(f.shape and n not in known for n, f in stated.items())
        has_all = complete or (not is_unsure and all(name in fields for name in columns or ()))
        is_exact = columns is not None and has_all
        is_open = not is_exact or any(field.is_open for field in fields.values())
        self.needs_records = is_reinterpreted if complete else is_open
        files = set_of_file.items() if set_of_file and by_set else ()
        self.draft = DecodePlan(
            fields,
            columns,
            skips_others=is_exact,
            closed=complete,
            by_set=by_set,
            set_of_file={file: -1 if number is None else number for file, number in files},
            layouts={name: layout for name, layout in (layouts or {}).items() if name in fields},
            required=() if layouts is None else _required(fields, described[0]),
            folders=self.folders,
            file_column=file_column,
            serialized=serialized,
        )

    def knowing(self, names: Collection[str]) -> Resolver:
        """Return a resolver whose patterns and groups also match these features."""
        return self._with_names(names) if self.may_match_more else self

    @classmethod
    def of_sets(
        cls,
        found: Found,
        stated: Schema,
        columns: tuple[str, ...] | None,
        folders: Iterable[FolderColumn],
        file_column: str | None,
    ) -> Resolver:
        """Describe the files that were found by their manifests."""
        described: list[Schema] = []
        seen: list[object] = []
        set_of: dict[int, int | None] = {id(None): None}  # each manifest's place in `described`
        manifests = {id(m): m for m in found.manifests if m is not None}.values()
        # An empty set says nothing about the others, unless they are all empty.
        filled = [m for m in manifests if any(shard.records for shard in m.shards)]
        for manifest in filled or manifests:
            if manifest.schema not in seen[-8:]:
                seen.append(manifest.schema)
                try:
                    described.append(schema_from_json(manifest.schema))
                except SchemaError as error:
                    raise unreadable(f"of {manifest.name!r}", error) from None
            set_of[id(manifest)] = seen.index(manifest.schema, max(len(seen) - 8, 0))
        complete = all(m is not None and m.complete for m in found.manifests)
        pairs = zip(found.files, found.manifests, strict=True)
        sets = {file.name: set_of[id(m)] for file, m in pairs if id(m) in set_of}
        if None in found.manifests:  # other files may hold other lengths
            described = [Schema({n: with_open_length(f) for n, f in s.items()}) for s in described]
        return cls(described, complete, stated, columns, folders, file_column, sets)

    @classmethod
    def of_messages(
        cls,
        name: str,
        found: Found,
        stated: Schema,
        columns: tuple[str, ...] | None,
        folders: Iterable[FolderColumn],
        file_column: str | None,
    ) -> Resolver:
        """Describe each record as one bytes feature, whatever message it holds."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"serialized must name a feature, as 'proto' does, not be {name!r}")
        schema = Schema({name: Feature("bytes", ())})
        resolver = cls([schema], True, stated, columns, folders, file_column, serialized=name)
        if name in resolver.fields and not (stated or resolver.folders or file_column):
            resolver.messages = Schema()
            with contextlib.suppress(SchemaError):  # the bytes of any sets go together
                stored = cls.of_sets(found, Schema(), None, (), None)
                if stored.closed and stored.is_as_stored:
                    resolver.messages = stored.schema
        return resolver

    def _apply_stated(self, described: Sequence[Schema]) -> bool:
        """Lay `schema=` over the fields. Return whether that left any of them to be inferred."""
        is_reinterpreted = False
        for name, stated in self._stated.items():
            if not is_chosen(name, self.columns):
                continue
            # Raw uint8 values are the bytes as they are, whatever those stand for.
            as_raw = stated.encoding == "raw" and stated.dtype != "uint8"
            if as_raw and any(s.get(name, _NOTHING).encoding == "tensor" for s in described):
                raise SchemaError(
                    f"feature {name!r} was written with encoding='tensor', so it cannot be "
                    "read as 'raw'; leave the encoding out of schema="
                )
            known = self.fields.get(name)
            field = self.fields[name] = stated_over(known, stated)
            is_reinterpreted |= field.is_open and (not known or field.stored is not known.stored)
        return is_reinterpreted

    def _tell_sets_apart(self, sets: Sequence[Schema | None]) -> dict[str, list[SetField]]:
        """Find the features whose units, encodings or defaults differ from set to set."""
        by_set = {}
        for name, field in self.fields.items():
            features = [None if schema is None else schema.get(name) for schema in sets]
            own = [self._set_field(name, feature) for feature in features]
            meanings = {meaning(each.stored_for(field)) for each in own}
            defaults = {repr(each.default) for each in own}
            if meanings == {meaning(field.stored)} and defaults == {repr(field.wanted.default)}:
                continue
            by_set[name] = own
            # The schema shows a default only if it holds for every null.
            fills = [
                each.default
                for each, feature, schema in zip(own, features, sets)
                if schema is not None and (feature is None or feature.nullable)
            ]
            wanted = field.wanted
            if sets[-1] is not None and len(set(map(repr, fills))) <= 1:
                wanted = dataclasses.replace(wanted, default=(fills or [own[0].default])[0])
            elif len(defaults) > 1:
                nullable = any(fill is None for fill in fills)
                wanted = dataclasses.replace(wanted, default=None, nullable=nullable)
            self.fields[name] = field._replace(wanted=wanted)
        return by_set

    def _set_field(self, name: str, feature: Feature | None) -> SetField:
        stated = self._stated.get(name, _NOTHING)
        if feature is None:
            return SetField(None, stated.default)
        own = stated_over(Field(feature, feature), stated)
        default, shape = own.wanted.default, own.wanted.shape or ()
        joint_shape = self.fields[name].wanted.shape or ()
        was_fixed = None in joint_shape and None not in shape and not feature.sequence
        if was_fixed and default is not None and stated.default is None:
            default = np.broadcast_to(np.array(default, object), [d or 0 for d in shape]).tolist()
        return SetField(own.stored if feature.dtype else None, default)

    def _check_names(self, present: Collection[str], is_all: bool) -> None:
        """Refuse names that the records lack. `is_all` is False if only a sample was seen."""
        cure = "" if is_all else f". {GUESSED}"
        if self._unmatched:
            raise SchemaError(f"{unknown_names('schema', self._unmatched, sorted(present))}{cure}")
        if self.columns is None and not self._stated:
            return
        present = list({*present, *self.folders})
        covered = {parent for name in present for parent in lineage(name)}
        # A typed feature that is absent is null, unless it may be a slip for one that is unstated.
        may_be_slip = is_all and any(name not in self._stated for name in present)
        chosen = set(self.columns or ())
        covered |= {
            name
            for name, f in self._stated.items()
            if f.dtype
            and (f.nullable or f.default is not None or name in chosen or not may_be_slip)
        }
        for option, names in (("columns", self.columns or ()), ("schema", self._stated)):
            if missing := [n for n in names if n not in covered and is_chosen(n, self.columns)]:
                if option == "schema" and is_all:
                    cure = ". For a feature that may be absent, state a dtype and nullable=True"
                raise SchemaError(f"{unknown_names(option, missing, sorted(present))}{cure}")

    @property
    def schema(self) -> Schema:
        """The features, as far as they are known without the records."""
        return self.draft.schema

    @property
    def converted(self) -> set[str]:
        """The features whose lists may be of any kind."""
        return {name for name, field in self.fields.items() if field.converts}

    @property
    def is_as_stored(self) -> bool:
        """Whether the schema describes all of every record, just as it is stored."""
        draft = self.draft
        changes = (
            self._stated or self._unmatched or self.converted or draft.by_set or draft.file_column
        )
        return self.columns is None and not (
            changes or draft.layouts or draft.folders or draft.serialized
        )

    def settled_as(self, plan: DecodePlan) -> Resolver:
        """Return a resolver that has nothing left to infer, and reads this plan's features."""
        result = copy.copy(self)
        result.draft, result.fields, result.folders = plan, dict(plan.fields), dict(plan.folders)
        result.columns, result.file_column = plan.columns, plan.file_column
        result.needs_records, result._open_axes = False, {}
        return result

    def resolve(self, survey: Survey | None = None) -> DecodePlan:
        """Make the plan, taking whatever is open from the records that were surveyed."""
        survey = survey or Survey(is_whole=False)
        return (self.knowing(survey.names) if survey.names else self)._resolve(survey)

    def _resolve(self, survey: Survey) -> DecodePlan:
        if survey.rows and not self.closed:
            self._check_names(survey.names, survey.is_whole)
        fields = {
            name: self._inferred(name, survey)
            for name in [*self.fields, *sorted(survey.features.keys() - self.fields.keys())]
        }
        for name in self._open_axes.keys() & fields.keys():
            is_known = name in self._described_names or bool(
                survey.features.get(name, Observed()).shapes
            )
            wanted = patterns.with_axis_filled(
                name, fields[name].wanted, self._open_axes[name], is_known
            )
            fields[name] = fields[name]._replace(wanted=wanted)
        folders = {}
        for name, folder in self.folders.items():
            is_held = name in survey.features or name in self._described_names
            wanted = fields[name].wanted if is_held else self._stated.get(name, _NOTHING)
            if (typed := folder.typed(wanted, is_held)) is not None:
                # The default comes last, for what neither a record nor its folder has.
                wanted = dataclasses.replace(typed.feature, default=None)
                known = fields[name] if is_held else Field(wanted, wanted, converts=True)
                folders[name], fields[name] = typed, known._replace(wanted=wanted)
        if self.columns:
            order = {name: index for index, name in enumerate(self.columns)}
            ranks = {n: min(order.get(parent, len(order)) for parent in lineage(n)) for n in fields}
            fields = {name: fields[name] for name in sorted(fields, key=ranks.__getitem__)}
        if self.file_column in fields:
            raise SchemaError(f"file_column={self.file_column!r} is already a feature's name")
        closed = self.closed or survey.is_whole
        is_exact = self.columns is not None and (closed or all(n in fields for n in self.columns))
        return dataclasses.replace(
            self.draft, fields=fields, folders=folders, closed=closed, skips_others=is_exact
        )

    def _inferred(self, name: str, survey: Survey) -> Field:
        field = self.fields.get(name) or Field()
        wanted = field.wanted
        if not (survey.rows or field.is_open or wanted.default is not None) and field.stored.dtype:
            return field
        observed = survey.features.get(name) or Observed()
        fallback = "float32" if wanted.encoding else observed.hint or "bytes"
        has_defaults = any(own.default is not None for own in self.draft.by_set.get(name, ()))
        shape = wanted.shape
        if shape is None:
            any_rank = wanted.encoding == "tensor"
            shape = observed.shapes[0] if observed.shapes else None if any_rank else ()
        if is_empty_list(wanted.default) and shape and not wanted.sequence:
            shape = (None, *shape[1:])
        wanted = dataclasses.replace(
            wanted,
            dtype=wanted.dtype or observed.dtype or fallback,
            shape=shape,
            sequence=wanted.sequence or observed.sequence,
            nullable=wanted.nullable or (observed.present < survey.rows and not has_defaults),
        )
        guessed = field.is_open and survey.rows > 0 and not survey.is_whole
        return Field(
            field.stored if field.stored.dtype else wanted, wanted, field.converts, guessed
        )


def _merge_sets(
    described: Sequence[Schema], stated: Schema, columns: Sequence[str] | None
) -> dict[str, Field]:
    """Merge each chosen feature over the sets. It is nullable if some set lacks it."""
    found: dict[str, list[Feature]] = {}
    for schema in described:
        for name, feature in schema.items():
            if is_chosen(name, columns):
                found.setdefault(name, []).append(feature)
    fields = {}
    for name, features in found.items():
        field = merge_described(name, features, stated.get(name))
        if len(features) < len(described):
            field = field._replace(wanted=dataclasses.replace(field.wanted, nullable=True))
        fields[name] = field
    return fields


def _required(fields: Mapping[str, Field], declared: Schema) -> tuple[str, ...]:
    """List the features that TFDS declares, and that are neither optional nor have a default."""
    return tuple(
        name
        for name, (_, wanted, *_) in fields.items()
        if declared.get(name, _NOTHING).dtype and not wanted.nullable and wanted.default is None
    )
