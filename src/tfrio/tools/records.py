"""TFRecord files as the input of a write: their payloads as they are, or decoded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping

from tfrio.columns.column import Column
from tfrio.columns.tables import Table, is_in_memory
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.errors import warn
from tfrio.formats.rows import RowBlock
from tfrio.formats.stored import Input, StoredFile
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Feature, Schema, lineage, schema_to_json
from tfrio.tools.choosing.choice import Choice
from tfrio.writing.encoding.chunks import Records
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sources.datasets import decoded_parts
from tfrio.writing.sources.items import SerializedPart


class _DecodedPart:
    def __init__(
        self, columns: Mapping[str, Column], length: int, nbytes: int, features: Schema
    ) -> None:
        self._columns, self.length, self._nbytes, self._features = columns, length, nbytes, features

    def chunks(self, start: int, stop: int) -> Iterator[Records]:
        parts = {n: decoded_parts(n, c.slice(start, stop)) for n, c in self._columns.items()}
        nbytes = self._nbytes * (stop - start) // max(self.length, 1)
        yield Records(parts, stop - start, nbytes, self._features)


def files_of(dataset: Dataset) -> list[StoredFile]:
    """The files that a dataset reads."""
    return [
        StoredFile(file.file.location, file.file.stat) for file in view_of(dataset).reader.files
    ]


class RecordsInput(Input):
    """Decodes only if an option needs the values.

    Attributes:
        schema: What the writer is to be told, so that types and encodings carry over.
    """

    def __init__(self, read: Callable[..., Dataset], options: Options, choice: Choice) -> None:
        self._options, self._choice = options, choice
        columns = choice.to_read(needed_columns(options))
        self._dataset = read(columns=columns)
        super().__init__(files_of(self._dataset))
        described = view_of(self._dataset).reader.given
        # With these the user's schema must reach the writer as it is, so chunks bring their own.
        self._brings = bool(options.rename or options.strict or options.mode == "append")
        self._decodes = bool(Plan.of(options).needs_values or options.schema or self._brings)
        if described.converted and not self._decodes:
            names = ", ".join(map(repr, sorted(described.converted)))
            warn(f"the inputs store {names} in different ways, so the records are encoded again")
        self._decodes |= not view_of(self._dataset).reader.given.is_as_stored
        self.schema, self.described = described.schema, described.closed
        if options.schema and not self._brings:
            stated = {n: f for n, f in options.schema.items() if self._is_for_reading(n, f)}
            if stated:
                self._dataset = read(columns=columns, schema=stated)

    def _is_for_reading(self, name: str, stated: Feature) -> bool:
        """Whether a stated feature says what the input holds, and not only what to make of it."""
        if self._is_transformed(name):
            return False
        known = self.schema.get(name)
        return not known or known.dtype == "bytes" or stated.encoding in (None, known.encoding)

    def _is_transformed(self, name: str) -> bool:
        transform = self._options.transform
        return callable(transform) or not set(transform or ()).isdisjoint(lineage(name))

    def survey(self) -> None:
        """Make the passes that the options need before writing can start."""
        if self._decodes or self._choice.where:
            found = self._dataset.infer_schema()
        self._dataset = self._choice.apply(self._dataset)
        if self._decodes:
            self.schema = self._options.schema if self._brings else self._written(found)
        view = view_of(self._dataset)
        files = view.reader.files
        is_listed = all(file.file.expected for file in files) and not files[0].skip_damage
        if self._options.shards or (is_listed and not view.filters):
            self.length = view.count()
        self.settings = schema_to_json(self.schema)
        if self._choice:
            self.settings = [self.settings, repr(self._choice)]

    def _written(self, found: Schema) -> Schema:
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
            known = features.get(name, stated)
            features[name] = dataclasses.replace(
                known,
                dtype=stated.dtype or known.dtype,
                shape=known.shape if stated.shape is None else stated.shape,
                encoding=stated.encoding or known.encoding,
                sequence=stated.sequence or known.sequence,
                default=known.default if stated.default is None else stated.default,
            )
        return Schema({n: f for n, f in features.items() if plan.keeps(n) or n in options.schema})

    def _transformed_names(self) -> list[str]:
        with contextlib.closing(self.parts(0)) as parts:
            first = next(parts)
            assert isinstance(first, _DecodedPart)  # since there is a transform
            if not first.length or not callable(self._options.transform):
                return []
            result = self._options.transform(next(first.chunks(0, first.length)).native())
        return list(Table(result).columns) if is_in_memory(result) else []

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        """See `Input`."""
        if not self._decodes:
            yield from (
                SerializedPart(some.spans, some) for some in view_of(self._dataset).stream()
            )
            return
        fields = view_of(self._dataset).reader.fields
        # The others are in `schema`. What these keep depends on what their functions return.
        mapped = () if callable(self._options.transform) else self._options.transform or ()
        stored = Schema(
            {n: f for n, f in self._dataset.schema.items() if n in mapped or self._brings}
        )

        def decode(some: Payloads) -> _DecodedPart:
            return _DecodedPart(fields.decode(some), len(some), some.nbytes, stored)

        with contextlib.closing(view_of(self._dataset).map(decode)) as parts:
            yield next(parts, None) or _DecodedPart(fields.no_rows(), 0, 0, stored)
            yield from parts


def needed_columns(options: Options) -> list[str] | None:
    """The only columns that need be read, so that the others cannot get in the way."""
    if options.columns is None or options.transform is not None:
        return None
    plan = Plan.of(options)
    named = (name for names in plan.named_inputs().values() for name in names)
    return list(dict.fromkeys([*map(plan.before_rename, options.columns), *plan.rename, *named]))
