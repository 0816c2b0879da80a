"""`repair`."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import Any, Unpack

from tfrio.columns.chunks import Serialized
from tfrio.errors import NotRecordsError, SchemaError, warn
from tfrio.formats.source import Block
from tfrio.formats.stored import Input, StoredFile
from tfrio.reading.decoding.fields import Fields
from tfrio.schema.feature import Schema, schema_from_json, schema_to_json, with_open_length
from tfrio.storage.sets.find.search import Found
from tfrio.storage.stores.base import Location
from tfrio.tools.overwriting import check_output
from tfrio.tools.verify import Problem, find, intact_blocks, problem_of
from tfrio.writing.job import Job
from tfrio.writing.options import OutputOptions, parse_options
from tfrio.writing.plan import Plan


@dataclasses.dataclass(frozen=True)
class RepairResult:
    """What `repair` kept, and what was lost.

    Attributes:
        files: The files that were written.
        num_records: The records in them.
        num_bytes: Their size as stored.
        problems: Each range or file of the input that held no intact record.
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
    def __init__(self, found: Found) -> None:
        super().__init__([StoredFile(file.location, file.stat) for file in found.files])
        self._files = found.files
        self.problems: list[Problem] | None = None  # until every file has been read

    def parts(self, start: int) -> Generator[Block, None, None]:
        problems: list[Problem] = []
        impostors = []
        for file in self._files:
            try:
                for block in intact_blocks(file, problems):
                    yield Serialized(block.payloads(), block)
            # Any other error, such as a file that changed, means that more could be rescued.
            except NotRecordsError as error:
                impostors.append(error)
                problems.append(dataclasses.replace(problem_of(file, error), size=file.stat.size))
        if len(impostors) == len(self._files):
            path, problem = impostors[0].path, impostors[0].problem
            raise NotRecordsError(f"Not a TFRecord file: {path}: {problem}", path, 0, 0)
        self.problems = problems

    def count(self) -> int:
        return sum(part.length for part in self.parts(0))


def _carried_schema(found: Found) -> Schema:
    manifests = {id(m): m for m in found.manifests if m is not None}.values()
    try:
        schemas = [schema_from_json(manifest.schema) for manifest in manifests]
        fields = Fields(schemas, False, Schema(), None)
        fields.tell_sets_apart({})
    except SchemaError as error:
        warn(f"the schema is not carried over: {error}")
        return Schema()
    features = {n: f for n, f in fields.schema.items() if n not in fields.converted}
    if None in found.manifests:
        features = {name: with_open_length(feature) for name, feature in features.items()}
    return Schema(features)


def _listed(found: Found) -> int:
    """The records that the manifests give these files, and the shards that are missing."""
    total = sum(file.expected.records for file in found.files if file.expected)
    gone = {error.path for error in found.missing}
    sets = {id(manifest): (file, manifest) for file, manifest in zip(found.files, found.manifests)}
    for file, manifest in sets.values():
        if manifest is not None and isinstance(file.location, Location):
            folder = file.location.parent
            for _ in manifest.partition_by:
                folder = folder.parent
            total += sum(s.records for s in manifest.shards if str(folder / s.name) in gone)
    return total


def repair(
    paths: Any, output: Any, *, input_manifest: bool = True, **options: Unpack[OutputOptions]
) -> RepairResult:
    """Copy every intact record, untouched and in order, and say what was lost.

    The input is never changed. Its manifest's schema carries over.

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
    found, problems = find(paths, input_manifest, checked.storage_options)
    found.warn()
    if not found.files:
        raise found.missing[0]
    salvage = _Salvage(found)
    check_output(salvage.files, output, checked)
    if checked.shards:
        salvage.length = salvage.count()
    carried = _carried_schema(found)
    schema = Schema({**carried, **checked.schema})
    salvage.described = not checked.schema and all(
        m and m.complete and m.schema == schema_to_json(carried) for m in found.manifests
    )
    result = Job(output, dataclasses.replace(checked, schema=schema), salvage).run()
    if salvage.problems is None:  # the write that was to be resumed had finished
        salvage.count()
    lost = None if None in found.manifests else max(0, _listed(found) - result.num_records)
    problems += salvage.problems or []
    sizes = result.num_records, result.num_bytes
    return RepairResult(result.files, *sizes, problems, lost, result.already_done)
