"""Copy the intact records of damaged files."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Generator
from typing import Any, Unpack

from tfrio.columns.chunks import Serialized
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.origin import Origin, origin_of
from tfrio.dataset.read import read
from tfrio.errors import NotRecordsError, SchemaError
from tfrio.formats.source import Block
from tfrio.formats.stored import Input, StoredFile
from tfrio.schema.feature import Schema, schema_from_json, schema_to_json
from tfrio.schema.provenance import Provenance
from tfrio.storage.sets.find.search import Found, as_list
from tfrio.tools.choice import Choice
from tfrio.tools.outputs import check_output
from tfrio.tools.records import RecordsInput
from tfrio.tools.verify import Problem, find, intact_blocks, problem_of
from tfrio.writing.destination import OutputPath
from tfrio.writing.job import Job
from tfrio.writing.options import Options, OutputOptions, parse_options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult


@dataclasses.dataclass(frozen=True)
class RepairResult:
    """Report what `repair` kept, and what was lost.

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
    """Read the intact records of some files, as they are stored."""

    def __init__(self, found: Found) -> None:
        super().__init__([StoredFile(file.location, file.stat) for file in found.files])
        self.found = found
        self.has_gap = False  # whether records were lost between two that were kept
        self.problems: list[Problem] | None = None  # until every file has been read

    def parts(self, start: int) -> Generator[Block, None, None]:
        problems: list[Problem] = []
        impostors = []
        lost_before = None  # the problems before the first record that was kept
        for file in self.found.files:
            try:
                for block in intact_blocks(file, problems):
                    lost_before = len(problems) if lost_before is None else lost_before
                    self.has_gap |= len(problems) > lost_before or bool(self.found.missing)
                    self.has_gap |= bool((block.starts[1:] != block.ends[:-1]).any())
                    yield Serialized(block.payloads(), block)
            # Any other error, such as a file that changed, means that more could be rescued.
            except NotRecordsError as error:
                impostors.append(error)
                problems.append(dataclasses.replace(problem_of(file, error), size=file.stat.size))
        if len(impostors) == len(self.found.files):
            path, problem = impostors[0].path, impostors[0].problem
            raise NotRecordsError(f"Not a TFRecord file: {path}: {problem}", path, 0, 0)
        self.problems = problems

    def count(self) -> int:
        return sum(part.length for part in self.parts(0))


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


def _write(
    salvage: _Salvage,
    stored: Provenance,
    read_intact: Callable[..., Dataset],
    output: OutputPath,
    options: Options,
) -> WriteResult:
    found = salvage.found
    try:
        carried = _copied_schema(found, read_intact)
    except SchemaError:
        carried = None  # the sets disagree: below, either schema= settles it or it is raised
    if carried is None:
        records = RecordsInput(read_intact, options, Choice())
        # Rows of a sidecar cannot be matched with what is left of its shard.
        return Job(output, records.prepare(output, {"sidecar": []}), records).run()
    if options.shards:
        salvage.length = salvage.count()
    salvage.described = not options.schema and all(
        m and m.complete and m.schema == schema_to_json(carried) for m in found.manifests
    )
    options = dataclasses.replace(
        options,
        schema=Schema({**carried, **options.schema}),
        provenance=lambda: stored.with_gaps("thinned by damage") if salvage.has_gap else stored,
    )
    return Job(output, options, salvage).run()


def repair(
    paths: Any, output: Any, *, input_manifest: bool = True, **options: Unpack[OutputOptions]
) -> RepairResult:
    """Copy every intact record in order, and say what was lost.

    The input is never changed, and what its manifests say carries over. Records are encoded again
    only if their values would otherwise change, as when a Hive folder's name holds a feature.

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

    def read_intact(**choices: Any) -> Dataset:
        return read(
            paths,
            manifest=any(found.manifests),
            on_corrupt="skip",
            workers=checked.workers,
            storage_options=checked.storage_options,
            **choices,
        )

    with warnings.catch_warnings():  # the result lists the damage
        warnings.filterwarnings("ignore", r".*(skipped bytes|is missing)")
        result = _write(salvage, origin.stored, read_intact, output, checked)
    if salvage.problems is None:  # the records came another way, or a resume had nothing to do
        salvage.count()
    missing = max(0, _listed_records(found, origin) - result.num_records)
    lost = None if None in found.manifests else missing
    problems += salvage.problems or []
    sizes = result.num_records, result.num_bytes
    return RepairResult(result.files, *sizes, problems, lost, result.already_done)
