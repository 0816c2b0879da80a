"""Copy the intact records of damaged files."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from tfrio.columns.chunks import Serialized
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.origin import Origin, origin_of
from tfrio.dataset.read import read
from tfrio.display.values import counted
from tfrio.errors import CorruptRecordError, NotRecordsError, SchemaError
from tfrio.formats.source import Block
from tfrio.formats.stored import Input, StoredFile
from tfrio.schema.feature import Schema, schema_from_json, schema_to_json
from tfrio.schema.provenance import Provenance
from tfrio.schema.ragged import Array
from tfrio.storage.sets.find.catalog import find_sidecar
from tfrio.storage.sets.find.search import Found, as_list
from tfrio.storage.stores.paths import is_open_file
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.tools.choice import Choice
from tfrio.tools.outputs import check_output
from tfrio.tools.records import RecordsInput
from tfrio.tools.verify import Problem, find, intact_blocks, problem_of
from tfrio.writing.destination import OutputPath, stored_manifests
from tfrio.writing.job import Job
from tfrio.writing.options import Options, OutputOptions, parse_options
from tfrio.writing.plan import Plan

if TYPE_CHECKING:
    import pyarrow as pa


@dataclasses.dataclass(frozen=True)
class RepairResult:
    """Report what `repair` kept, and what was lost.

    Attributes:
        files: The files that were written.
        num_records: The records in them.
        num_bytes: Their size as stored.
        problems: Each range or file of the input that held no intact record, and each file
            whose sidecar rows were lost.
        lost_records: How many records fewer there are than the manifests list; None without them.
        already_done: True if `mode="resume"` found the repair finished, and wrote nothing.
    """

    files: list[str]
    num_records: int
    num_bytes: int
    problems: list[Problem]
    lost_records: int | None
    already_done: bool = dataclasses.field(default=False, compare=False)

    @property
    def lost_bytes(self) -> int:
        """The size of the damaged ranges, uncompressed. What was cut off cannot be counted."""
        return sum(problem.size for problem in self.problems)


class _Salvage(Input):
    """Read the intact records of some files, as they are stored."""

    def __init__(self, found: Found) -> None:
        super().__init__([StoredFile(file.location, file.stat) for file in found.files])
        self.found = found
        self._rescued: list[tuple[int, list[Problem]]] = []

    def parts(self, start: int) -> Generator[Block, None, None]:
        rescued, impostors = [], []
        for file in self.found.files:
            count, problems = 0, list[Problem]()
            try:
                for block in intact_blocks(file, problems):
                    count += len(block.starts)
                    yield Serialized(block.payloads(), block)
            # Any other error, such as a file that changed, means that more could be rescued.
            except NotRecordsError as error:
                impostors.append(error)
                problems.append(dataclasses.replace(problem_of(file, error), size=file.stat.size))
            rescued.append((count, problems))
        if len(impostors) == len(self.found.files):
            path, problem = impostors[0].path, impostors[0].problem
            raise NotRecordsError(f"Not a TFRecord file: {path}: {problem}", path, 0, 0)
        self._rescued = rescued

    def rescued(self) -> list[tuple[int, list[Problem]]]:
        """Return each file's number of intact records and its damage. Read them if need be."""
        if not self._rescued:
            collections.deque(self.parts(0), 0)
        return self._rescued

    def has_gap(self) -> bool:
        """Return whether the last whole pass lost records between two that it kept."""
        total, places = 0, []
        for count, damage in self._rescued:
            places += [total + (problem.record or 0) for problem in damage]
            total += count
        return bool(total and self.found.missing) or any(0 < place < total for place in places)


def _original_numbers(file: RecordFile, count: int, damage: list[Problem]) -> Array:
    """Return the number that each intact record had in its shard, or -1 where that is unknown."""
    assert file.expected is not None
    if damage and damage[0].message == file.mismatch(count, damage[0].offset or 0).problem:
        return np.full(count, -1)  # it was cut between two records, or else replaced
    numbers, lost = np.arange(count), file.expected.records - count
    gaps = np.searchsorted([problem.record or 0 for problem in damage], numbers, "right")
    # In a plain file of the listed size, each gap has cost a record, and the end is still there.
    is_in_place = file.stat.size == file.expected.size and not file.compression()
    if is_in_place and lost == len(damage):
        return numbers + gaps
    is_last = (gaps == len(damage)) & is_in_place
    return np.select([gaps == 0, is_last], [numbers, numbers + lost], -1)


def _intact_sidecar(file: RecordFile) -> pa.Table | None:
    """Read a shard's sidecar, unless it is missing or damaged."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        content = (place := find_sidecar(file)) and place.read()
    except CorruptRecordError:
        return None
    with contextlib.suppress(pa.ArrowException, OSError):
        table = pq.ParquetFile(pa.BufferReader(content or b"")).read()
        return table if file.expected and len(table) == file.expected.records else None
    return None


def _sidecar_rows(salvage: _Salvage, problems: list[Problem]) -> pa.Table | None:
    """Return a row for each intact record. One that cannot be matched is null, and a problem."""
    import pyarrow as pa

    from tfrio.writing.sidecar import joined

    tables, rows, first = [], [], 0
    for file, (count, damage) in zip(salvage.found.files, salvage.rescued()):
        numbers, why = np.full(count, -1), "its sidecar is missing or damaged"
        if (table := _intact_sidecar(file)) is not None:
            numbers, why = _original_numbers(file, count, damage), "damage hides their places"
            numbers[numbers >= 0] += first
            tables.append(table)
            first += len(table)
        if unknown := int((numbers < 0).sum()):
            lost = f"{counted(unknown, 'record')} got nulls for a sidecar row, since {why}"
            problems.append(Problem(file.name, lost))
        rows.append(numbers)
    numbers = np.concatenate(rows)
    return joined(tables).take(pa.array(numbers, mask=numbers < 0)) if tables else None


def _copied_schema(found: Found, read_intact: Callable[..., Dataset]) -> Schema | None:
    """Return the schema that reads the records' bytes as the input does, or None if none can.

    There is none if folders' names hold a feature, or if the sets' kinds or defaults differ.
    """
    first = found.manifests[0]
    is_one_schema = all((m and m.schema) == (first and first.schema) for m in found.manifests)
    if is_one_schema and not any(found.partitions):
        return schema_from_json(first.schema) if first else Schema()
    given = view_of(read_intact()).reader.given
    return given.schema if given.is_as_stored else None


def _listed_records(found: Found, origin: Origin) -> int:
    """Count the records that the manifests list for these files and for missing shards."""
    total = sum(file.expected.records for file in found.files if file.expected)
    gone = {error.path for error in found.missing}
    for folder, manifest in origin.sets:
        total += sum(s.records for s in manifest.shards if str(folder / s.name) in gone)
    return total


def _job(
    salvage: _Salvage,
    stored: Provenance,
    sidecar: pa.Table | None,
    read_intact: Callable[..., Dataset],
    output: OutputPath,
    options: Options,
) -> Job:
    """Copy straight from the files if their bytes are all there is, and else through a dataset."""
    found, carried = salvage.found, None
    with contextlib.suppress(SchemaError):  # the sets disagree, which schema= may settle below
        carried = _copied_schema(found, read_intact)
    if carried is None or sidecar is not None:
        records = RecordsInput(read_intact, options, Choice())
        options = records.prepare(output, {"sidecar": []})
        records.sidecar, names = sidecar, () if sidecar is None else tuple(sidecar.column_names)
        return Job(
            output, dataclasses.replace(options, sidecar=names, input_sidecar=names), records
        )
    if options.shards:
        salvage.length = sum(count for count, _ in salvage.rescued())
    salvage.described = not options.schema and all(
        m and m.complete and m.schema == schema_to_json(carried) for m in found.manifests
    )
    options = dataclasses.replace(
        options,
        schema=Schema({**carried, **options.schema}),
        provenance=lambda: stored.with_gaps("thinned by damage") if salvage.has_gap() else stored,
    )
    return Job(output, options, salvage)


def repair(
    paths: Any, output: Any, *, input_manifest: bool = True, **options: Unpack[OutputOptions]
) -> RepairResult:
    """Copy every intact record in order, and say what was lost.

    The input is never changed, and its sidecars and what its manifests say carry over. Records are
    encoded again only if their values would otherwise change, as when a Hive folder's name holds a
    feature. A record that damage keeps from being matched with its sidecar row gets nulls there.

    Args:
        paths: As for `read`.
        output: As for `write`. It must not be one of the inputs.
        input_manifest: False ignores the input's manifests.
        **options: Those of `write`, but for the ones that need a record's values.
    """
    checked = parse_options(options)
    if Plan.of(checked).needs_values:
        raise ValueError(
            "repair copies records untouched, so transform, rename, columns, strict, sidecar, "
            "partition_by and a split's by= do not apply; repair first, and then convert"
        )
    paths = as_list(paths)
    found, problems = find(paths, input_manifest, checked.storage_options)
    found.warn()
    if not found.files:
        raise found.missing[0]
    salvage, origin = _Salvage(found), origin_of(found, checked.schema, None)
    check_output(salvage.files, output, checked)

    access: Any = {"workers": checked.workers, "storage_options": checked.storage_options}
    read_intact = functools.partial(
        read, paths, manifest=any(found.manifests), on_corrupt="skip", **access
    )

    has_sidecars = any(file.expected and file.expected.sidecar for file in found.files)
    has_room = all(old.shards[0].sidecar for old in stored_manifests(output, checked))
    is_wanted = not (checked.drops_sidecars or is_open_file(output, "write"))
    sidecar = _sidecar_rows(salvage, problems) if has_sidecars and has_room and is_wanted else None
    with warnings.catch_warnings():  # the result lists the damage
        warnings.filterwarnings("ignore", r".*(skipped bytes|is missing)")
        result = _job(salvage, origin.stored, sidecar, read_intact, output, checked).run()
    missing = max(0, _listed_records(found, origin) - result.num_records)
    lost = None if None in found.manifests else missing
    problems += [problem for _, damage in salvage.rescued() for problem in damage]
    sizes = result.num_records, result.num_bytes
    return RepairResult(result.files, *sizes, problems, lost, result.already_done)
