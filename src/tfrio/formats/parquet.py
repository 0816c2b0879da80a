"""Read Parquet files ahead of the encoder, under one schema that fits them all."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tfrio.columns.column import batch_bytes
from tfrio.columns.tables import Table
from tfrio.errors import SchemaError, TfrioError
from tfrio.formats.partition_columns import PartitionColumns
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.parallel import prefetched, thread_map
from tfrio.schema.feature import ARROW_KEY, feature_from_json, lineage, unknown_names
from tfrio.schema.merge import meaning_conflict
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE

# Row groups up to this size are decoded whole, several at once. Larger ones are streamed.
_WHOLE_BYTES = 32 << 20
_BATCH_BYTES = 2 << 20


class _Group(NamedTuple):
    file: StoredFile
    metadata: Any
    number: int
    rows: int
    nbytes: int  # once decoded, roughly


@contextlib.contextmanager
def _opened(file: StoredFile, metadata: Any = None) -> Iterator[Any]:
    path = file.local_path
    with pa.OSFile(path) if path else file.open(read_ahead=False) as source:
        try:
            # Buffered, so that a huge column chunk is not fetched whole.
            yield pq.ParquetFile(
                source,
                metadata=metadata,
                buffer_size=(1 if path else 8) << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, TfrioError | MemoryError) or getattr(error, "errno", None):
                raise
            raise SchemaError(f"{file.name} cannot be read as Parquet: {error}") from None


def _footer(file: StoredFile) -> tuple[Any, Any]:
    with _opened(file) as parquet:
        return parquet.metadata, parquet.schema_arrow


def _widened(first: Any, second: Any) -> Any:
    """Return a type that holds the values of both, or None."""
    if first == second:
        return first
    pair = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)]
    with contextlib.suppress(pa.ArrowException):
        schemas = [pa.schema([("value", kind)]) for kind in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    has_text = any(str(kind) in ("string", "large_string", "string_view") for kind in pair)
    return pa.large_string() if has_text and not any(map(pa.types.is_nested, pair)) else None


def _merged(earlier: Any, field: Any, file: StoredFile) -> Any:
    """Return a field that fits a file's column and the same column of the files before it."""
    name, earlier = field.name, field if earlier is None else earlier
    cure = "convert them apart, or leave it out with columns="
    if (kind := _widened(earlier.type, field.type)) is None:
        raise SchemaError(
            f"column {name!r} is {field.type} in {file.name} but {earlier.type} in the files "
            f"before it; {cure}"
        )
    # The feature that an export attached is kept only if every file has one.
    first, second = ((each.metadata or {}).get(ARROW_KEY) for each in (earlier, field))
    if not (first and second):
        return pa.field(name, kind)
    features = (feature_from_json(json.loads(each)) for each in (first, second))
    if problem := first != second and meaning_conflict(*features):
        raise SchemaError(
            f"column {name!r} means something else in {file.name} than in the files before it "
            f"({problem}); {cure}"
        )
    return pa.field(name, kind, metadata={ARROW_KEY: first})


def _chosen(names: Sequence[str], columns: Sequence[str] | None) -> set[str]:
    """Return the names that `columns` lists, with their parents and their members."""
    if columns is None:
        return set(names)
    parents, wanted = {parent for name in columns for parent in lineage(name)}, set(columns)
    chosen = {name for name in names if name in parents or wanted.intersection(lineage(name))}
    covered = {parent for name in chosen for parent in lineage(name)}
    if absent := [n for n in columns if n not in covered and chosen.isdisjoint(lineage(n))]:
        raise unknown_names("columns", absent, names)
    return chosen


class ParquetInput(Input):
    """Read Parquet files. A column that some lack is null there, and types are widened."""

    def __init__(
        self, partitions: PartitionColumns, columns: list[str] | None, workers: int
    ) -> None:
        super().__init__(files := partitions.files)
        self._workers, self._partitions = workers, partitions
        at_once = 1 if files[0].local_path else REQUESTS_AT_ONCE
        footers = list(thread_map(_footer, files, at_once))
        present = dict.fromkeys(name for _, schema in footers for name in schema.names)
        in_folders = [name for name in partitions.names if name not in present]
        self._fields: dict[str, Any] = {}
        self._groups: list[_Group] = []
        chosen = _chosen([*present, *in_folders], columns)
        for file, (metadata, schema) in zip(files, footers):
            if len(set(schema.names)) < len(schema.names):
                raise SchemaError(f"{file.name} has two columns of one name; rename one")
            for field in schema:
                if field.name in chosen:
                    self._fields[field.name] = _merged(self._fields.get(field.name), field, file)
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                values = sum(group.column(i).num_values for i in range(group.num_columns))
                nbytes = max(group.total_byte_size, 8 * values, 1)
                if group.num_rows:
                    self._groups.append(_Group(file, metadata, number, group.num_rows, nbytes))
        if added := [name for name in in_folders if name in chosen]:
            self._fields |= {name: pa.field(name, partitions.type_of(name)) for name in added}
            self.settings = added
        self._schema = pa.schema(self._fields.values())
        self.length = sum(group.rows for group in self._groups)

    def parts(self, start: int) -> Generator[Any, None, None]:
        """Yield the rows as tables, without reading the row groups before `start`."""
        tables = self._tables(start)
        return prefetched(tables, 4) if self._workers > 1 else tables

    def _tables(self, start: int) -> Generator[Any, None, None]:
        if not self._groups:
            yield Table(pa.Table.from_batches([], self._schema))
        ends = list(itertools.accumulate(group.rows for group in self._groups))
        done = sum(end <= start for end in ends)
        if done:
            yield Passed(ends[done - 1])
        runs = itertools.groupby(self._groups[done:], lambda group: group.nbytes <= _WHOLE_BYTES)
        for is_small, groups in runs:
            if is_small:
                whole = thread_map(
                    lambda g: list(self._streamed(g)), groups, self._workers, lambda g: g.nbytes
                )
                with contextlib.closing(whole):
                    yield from itertools.chain.from_iterable(whole)
            else:
                for group in groups:
                    yield from self._streamed(group, threads=self._workers > 2)

    def _streamed(self, group: _Group, threads: bool = False) -> Iterator[Table]:
        nbytes = batch_bytes(len(self._fields), _BATCH_BYTES, narrow=512)
        rows = max(1, min(group.rows, group.rows * nbytes // group.nbytes))
        with _opened(group.file, group.metadata) as parquet:
            have = parquet.schema_arrow.names
            names = [name for name in have if name in self._fields]
            chosen = None if len(names) == len(have) else names
            # Arrow's own threads must not call back into a Python file.
            threads = threads and group.file.local_path is not None
            for batch in parquet.iter_batches(rows, [group.number], chosen, use_threads=threads):
                yield self._partitions.table(group.file, batch, self._schema)
