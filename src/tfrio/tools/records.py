"""Open TFRecord files as the input of `convert` and `repair`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from tfrio.columns.tables import Table, is_in_memory
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.errors import SchemaError
from tfrio.formats.stored import Input
from tfrio.schema.feature import Feature, Schema, lineage, schema_to_json
from tfrio.schema.merge import overlay
from tfrio.tools.choice import Choice
from tfrio.tools.outputs import files_of
from tfrio.writing.destination import OutputPath
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sources.datasets import DatasetInput
from tfrio.writing.sources.inheriting import inherit


class RecordsInput(DatasetInput, Input):
    """Open a dataset as the options require, so that it can be read again from its files."""

    as_arrow = False

    def __init__(self, read: Callable[..., Dataset], options: Options, choice: Choice) -> None:
        self._options, self._choice = options, choice
        # With these the user's schema must reach the writer as it is, so chunks bring their own.
        self._keeps_user_schema = bool(options.rename or options.strict or options.joins_set)
        columns = choice.to_read(needed_columns(options))
        try:
            self._opened = read(columns=columns)
        except SchemaError:
            if not options.schema:
                raise
            # The sets disagree, and what is stated may settle that.
            self._opened = read(columns=columns, schema=options.schema)
        self.files, self._given = files_of(self._opened), view_of(self._opened).reader.given
        if options.schema and not self._keeps_user_schema:
            stated = {n: f for n, f in options.schema.items() if self._is_for_reading(n, f)}
            if stated:
                self._opened = read(columns=columns, schema=stated)

    def _is_for_reading(self, name: str, stated: Feature) -> bool:
        """Return whether a stated feature describes the input, and not only the output."""
        if self._is_transformed(name):
            return False
        known = self._given.schema.get(name)
        return not known or known.dtype == "bytes" or stated.encoding in (None, known.encoding)

    def _is_transformed(self, name: str) -> bool:
        transform = self._options.transform
        return callable(transform) or not set(transform or ()).isdisjoint(lineage(name))

    def prepare(self, output: OutputPath, given: Mapping[str, object]) -> Options:
        """Make the passes that are needed before writing, and return the options to write with.

        Args:
            given: The options as the user passed them.
        """
        options, schema = self._options, self._given.schema
        needs_defaults = options.tfds and any(f.default is not None for f in schema.values())
        decodes = (
            Plan.of(options).needs_values
            or options.schema
            or self._keeps_user_schema
            or needs_defaults
        )
        decodes = decodes or not self._opened._is_verbatim
        found = self._opened.infer_schema() if decodes or self._choice.where else schema
        DatasetInput.__init__(self, dataset := self._choice.apply(self._opened), found)
        self.copies, self.described = not decodes, self._given.closed
        prepared = inherit([self], output, options, given)
        if self._keeps_user_schema or (decodes and self.copies):  # or messages are copied
            schema = options.schema
        elif decodes:
            schema = self._written(found)
            # The others are in `schema`. What these keep depends on what their functions return.
            mapped = () if callable(options.transform) else options.transform or ()
            self.features = Schema({name: f for name, f in found.items() if name in mapped})
        view = view_of(dataset)
        files = view.reader.files
        is_listed = all(file.file.expected for file in files) and not files[0].skip_damage
        if options.shards or (is_listed and view.is_stored and not view.filters):
            self.length = view.count()
        self.settings = schema_to_json(schema)
        if self._choice:
            self.settings = [self.settings, repr(self._choice)]
        if not view.is_stored:
            self.settings = [self.settings, view.identity()]
        return dataclasses.replace(prepared, schema=schema)

    def copied_schema(self) -> Schema | None:
        """Return what the manifests say. Records are not read to complete it."""
        is_plain = self.copies and self.dataset._messages is None
        return self._given.schema if is_plain else super().copied_schema()

    def _written(self, found: Schema) -> Schema:
        """Return the schema to write with, so that the input's types and encodings carry over.

        The writer could take them from the chunks, but the identity of an interrupted conversion
        holds this schema.
        """
        options, plan = self._options, Plan.of(self._options)
        features = {n: f for n, f in found.items() if not self._is_transformed(n)}
        if callable(options.transform):
            # It may change types and shapes, but what keeps its name keeps its encoding.
            stored = {n: f for n, f in found.items() if f.encoding or f.sequence}
            names = self._transformed_names() if stored else []
            features = {
                name: Feature(encoding=feature.encoding, sequence=feature.sequence)
                for name, feature in stored.items()
                if name in names
            }
        for name, stated in options.schema.items():
            features[name] = overlay(stated, features.get(name, stated))
        return Schema({n: f for n, f in features.items() if plan.keeps(n) or n in options.schema})

    def _transformed_names(self) -> list[str]:
        with contextlib.closing(self.parts(0)) as blocks:
            first = next(blocks)
            if not first.length or not callable(self._options.transform):
                return []
            result = self._options.transform(next(first.chunks(0, first.length)).native())
        return list(Table(result).columns) if is_in_memory(result) else []


def needed_columns(options: Options) -> list[str] | None:
    """List the only columns that need to be read, so that the others cannot get in the way."""
    if options.columns is None or options.transform is not None:
        return None
    plan = Plan.of(options)
    named = (name for names in plan.named_inputs().values() for name in names)
    # Stated features are read even if they are left out, so that a mistyped name shows.
    stated = (n for n, f in options.schema.items() if f.default is None and not f.nullable)
    chosen = map(plan.before_rename, [*options.columns, *stated])
    return list(dict.fromkeys([*chosen, *plan.rename, *named]))
