"""`Resolver`: settle a dataset's features from its manifests, the user and then the records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError
from tfrio.formats.tfds.layouts import Layout
from tfrio.reading.decoding import fields as rules
from tfrio.reading.decoding.fields import Field, Observed, SetField, Survey, meaning, stated_over
from tfrio.reading.decoding.folder_columns import FolderColumn, is_one_value
from tfrio.reading.decoding.plan import GUESSED, DecodePlan, is_chosen
from tfrio.schema.feature import (
    Feature,
    Schema,
    SchemaLike,
    column_names,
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
    check_defaults({name: f for name, f in stated.items() if not rules.has_open_axis(f)})
    names = None if columns is None else column_names("columns", columns)
    return stated, names and tuple(name for name in names if name != file_column)


@dataclasses.dataclass(eq=False)
class Resolver:
    """Knows what the manifests and the user say, and makes a plan once the records add the rest.

    Attributes:
        described: The schema of each set.
        closed: Whether those schemas describe every record.
        set_of_file: For each file's name, its place in `described`, or -1 with no manifest.
        layouts: For a TFDS folder, the features that are put together from other keys.
        serialized: The name of the one feature, if that is each record's bytes.
        messages: With that, the schema of what the records hold, as far as it is known.
        names: Other features that the records are known to have, for patterns to match.
        may_match_more: Whether a pattern or a group in `schema=` may stand for unseen features.
        draft: The plan so far, in which any dtype or shape may still be None.
        needs_records: Whether anything is left that only the records can tell.
    """

    described: Sequence[Schema]
    closed: bool
    stated: Schema
    columns: tuple[str, ...] | None
    all_folders: Sequence[FolderColumn] = ()
    file_column: str | None = None
    set_of_file: Mapping[str, int] = dataclasses.field(default_factory=dict)
    layouts: Mapping[str, Layout] | None = None
    serialized: str | None = None
    messages: Schema | None = None
    names: Collection[str] = ()

    def __post_init__(self) -> None:
        columns, closed = self.columns, self.closed
        self.described_by = "manifest" if self.layouts is None else "features.json"
        self._described_names = {name for schema in self.described for name in schema}
        known = {*self._described_names, *self.names, *(each.name for each in self.all_folders)}
        self.may_match_more = not closed and any(
            key not in known and rules.may_name_others(key, f) for key, f in self.stated.items()
        )
        stated, self._unmatched = rules.expand(self.stated, known)
        self._open_axes = {n: f.shape or () for n, f in stated.items() if rules.has_open_axis(f)}
        inferred = {name: dataclasses.replace(stated[name], shape=None) for name in self._open_axes}
        self._stated = stated = Schema({**stated, **inferred}) if inferred else stated
        self.folders = {f.name: f for f in self.all_folders if is_chosen(f.name, columns)}
        self.fields = fields = self._merge_sets()
        if closed:
            self._check_names(self._described_names, True)
        is_reinterpreted = self._apply_stated()
        by_set = self._tell_sets_apart()
        # Only the records can tell whether a name with a shape is a feature or a group.
        is_unsure = self._unmatched or any(f.shape and n not in known for n, f in stated.items())
        is_exact = columns is not None and (closed or (not is_unsure and {*columns} <= {*fields}))
        is_open = not is_exact or any(field.is_open for field in fields.values())
        self.needs_records = is_reinterpreted if closed else is_open
        self.draft = DecodePlan(
            fields,
            columns,
            skips_others=is_exact,
            closed=closed,
            by_set=by_set,
            set_of_file=self.set_of_file if by_set else {},
            layouts={name: each for name, each in (self.layouts or {}).items() if name in fields},
            required=() if self.layouts is None else tuple(filter(self._is_required, fields)),
            folders=self.folders,
            file_column=self.file_column,
            serialized=self.serialized,
        )

    def knowing(self, names: Collection[str]) -> Resolver:
        """Return a resolver whose patterns and groups also match these features."""
        return dataclasses.replace(self, names=names) if names and self.may_match_more else self

    @classmethod
    def of_sets(
        cls,
        found: Found,
        stated: Schema,
        columns: tuple[str, ...] | None,
        folders: Sequence[FolderColumn] = (),
        file_column: str | None = None,
        serialized: str | None = None,
    ) -> Resolver:
        """Describe files by their manifests; or each record as the bytes feature `serialized`."""
        if serialized is None:
            described, sets = _described(found)
            closed = all(manifest and manifest.complete for manifest in found.manifests)
            return cls(described, closed, stated, columns, folders, file_column, sets)
        if not isinstance(serialized, str) or not serialized:
            raise TypeError(f"serialized must name a feature, such as 'proto', not {serialized!r}")
        schema = Schema({serialized: Feature("bytes", ())})
        resolver = cls([schema], True, stated, columns, folders, file_column, serialized=serialized)
        if serialized in resolver.fields and not (stated or resolver.folders or file_column):
            resolver.messages = Schema()
            with contextlib.suppress(SchemaError):  # the bytes of any sets go together
                stored = cls.of_sets(found, Schema(), None)
                if stored.closed and stored.is_as_stored:
                    resolver.messages = stored.schema
        return resolver

    def _merge_sets(self) -> dict[str, Field]:
        """Merge each chosen feature over the sets. It is nullable if some set lacks it."""
        fields = {}
        for name in dict.fromkeys(name for schema in self.described for name in schema):
            if is_chosen(name, self.columns):
                features = [schema[name] for schema in self.described if name in schema]
                field = rules.merge_described(name, features, self._stated.get(name))
                is_everywhere = len(features) == len(self.described)
                fields[name] = field if is_everywhere else field.wanting(nullable=True)
        return fields

    def _is_required(self, name: str) -> bool:
        """Tell whether TFDS declares a feature, which is neither optional nor has a default."""
        declared, wanted = self.described[0].get(name, _NOTHING), self.fields[name].wanted
        return bool(declared.dtype) and not wanted.nullable and wanted.default is None

    def _apply_stated(self) -> bool:
        """Lay `schema=` over the fields. Return whether that left any of them to be inferred."""
        is_reinterpreted = False
        for name, stated in self._stated.items():
            if not is_chosen(name, self.columns):
                continue
            # Raw uint8 values are the bytes as they are, whatever those stand for.
            as_raw = stated.encoding == "raw" and stated.dtype != "uint8"
            if as_raw and any(s.get(name, _NOTHING).encoding == "tensor" for s in self.described):
                raise SchemaError(
                    f"feature {name!r} was written with encoding='tensor', so it cannot be "
                    "read as 'raw'; leave the encoding out of schema="
                )
            known = self.fields.get(name)
            field = self.fields[name] = stated_over(known, stated)
            is_reinterpreted |= field.is_open and (not known or field.stored is not known.stored)
        return is_reinterpreted

    def _tell_sets_apart(self) -> dict[str, list[SetField]]:
        """Find the features whose units, encodings or defaults differ from set to set."""
        has_others = -1 in self.set_of_file.values()  # files with no manifest, which come last
        if len(self.described) + has_others < 2:
            return {}
        by_set = {}
        for name, field in self.fields.items():
            features = [schema.get(name) for schema in self.described]
            own = [self._set_field(name, feature) for feature in features + [None] * has_others]
            meanings = {meaning(each.stored_for(field)) for each in own}
            defaults = {repr(each.default) for each in own}
            if meanings == {meaning(field.stored)} and defaults == {repr(field.wanted.default)}:
                continue
            by_set[name] = own
            # The schema shows a default only if it holds for every null.
            fills = [each.default for each, f in zip(own, features) if f is None or f.nullable]
            if not has_others and len(set(map(repr, fills))) <= 1:
                self.fields[name] = field.wanting(default=(fills or [own[0].default])[0])
            elif len(defaults) > 1:
                nullable = any(fill is None for fill in fills)
                self.fields[name] = field.wanting(default=None, nullable=nullable)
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
    def is_as_stored(self) -> bool:
        """Whether the schema describes all of every record, just as it is stored."""
        draft = self.draft
        if self.stated or draft.columns is not None or draft.by_set or draft.layouts:
            return False
        has_others = draft.folders or draft.file_column or draft.serialized
        return not (has_others or any(field.converts for field in self.fields.values()))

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
        return self.knowing(survey.names)._resolve(survey)

    def _resolve(self, survey: Survey) -> DecodePlan:
        if survey.rows and not self.closed:
            self._check_names(survey.names, survey.is_whole)
        names = [*self.fields, *sorted(survey.features.keys() - self.fields.keys())]
        fields = {name: self._inferred(name, survey) for name in names}
        folders = {}  # which give the default too, for what neither a record nor its folder has
        for name, folder in self.folders.items():
            if name not in survey.features and name not in self._described_names:
                folders[name] = folder.typed(self._stated.get(name, _NOTHING))
                unfilled = dataclasses.replace(folders[name].feature, default=None)
                fields[name] = Field(unfilled, unfilled, converts=True)
            elif is_one_value(wanted := fields[name].wanted):
                folders[name] = dataclasses.replace(folder, feature=wanted, is_held=True)
                fields[name] = fields[name].wanting(default=None)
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
        field, observed = self.fields.get(name) or Field(), survey.features.get(name) or Observed()
        stored, wanted = field.stored, field.wanted
        if survey.rows or field.is_open or wanted.default is not None or not stored.dtype:
            has_defaults = any(own.default is not None for own in self.draft.by_set.get(name, ()))
            wanted = observed.completed(wanted, observed.present < survey.rows and not has_defaults)
            stored = stored if stored.dtype else wanted
        if name in self._open_axes:
            is_known = name in self._described_names or observed.has_shape
            wanted = rules.with_axis_filled(name, wanted, self._open_axes[name], is_known)
        guessed = field.guessed or (field.is_open and survey.rows > 0 and not survey.is_whole)
        return Field(stored, wanted, field.converts, guessed)


def _described(found: Found) -> tuple[list[Schema], dict[str, int]]:
    """List the manifests' distinct schemas, and each file's place among them."""
    manifests = {id(m): m for m in found.manifests if m is not None}.values()
    # An empty set says nothing about the others, unless they are all empty.
    filled = [m for m in manifests if any(shard.records for shard in m.shards)]
    described: list[Schema] = []
    seen: list[object] = []
    set_of = {id(None): -1}
    for manifest in filled or manifests:
        if manifest.schema not in seen[-8:]:
            seen.append(manifest.schema)
            try:
                described.append(schema_from_json(manifest.schema))
            except SchemaError as error:
                raise unreadable(f"of {manifest.name!r}", error) from None
        set_of[id(manifest)] = seen.index(manifest.schema, max(len(seen) - 8, 0))
    if None in found.manifests:  # other files may hold other lengths
        described = [Schema({n: with_open_length(f) for n, f in s.items()}) for s in described]
    pairs = zip(found.files, found.manifests, strict=True)
    return described, {file.name: set_of[id(m)] for file, m in pairs if id(m) in set_of}
