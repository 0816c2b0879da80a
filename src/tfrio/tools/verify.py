"""Check every checksum of a dataset, and report its damage."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfrio.errors import CorruptRecordError, NotRecordsError, TfrioError
from tfrio.parallel import Threads, Workers, ordered_map
from tfrio.progress import Progress
from tfrio.storage.sets.find.catalog import find_sidecar
from tfrio.storage.sets.find.search import Found, as_list, discover
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.tfrecord import ranges
from tfrio.storage.tfrecord.inflate import InflatingStream
from tfrio.storage.tfrecord.scan import Block, Damage, RecordFile, Scanner, salvaged_blocks
from tfrio.system import worker_count

# TensorFlow's inflater takes its input in pieces of this size.
_TF_BUFFER = 256 << 10
_TF_SLACK = 12  # a gzip trailer, and the end of a deflate stream, which gives no output

_Advance = Callable[[int, int], None]  # by records and stored bytes


@dataclasses.dataclass(frozen=True)
class Problem:
    """Describe something wrong with a file.

    Attributes:
        path: The file.
        message: What is wrong.
        offset: Where it starts, in bytes of the uncompressed stream; None for the whole file.
        size: How many bytes from there hold no intact record.
        record: The number of intact records before it.
    """

    path: str
    message: str
    offset: int | None = None
    size: int = 0
    record: int | None = None

    def __str__(self) -> str:
        if self.offset is None:
            return f"{self.path}: {self.message}"
        end = self.offset + self.size
        where = f"bytes {self.offset} to {end}" if self.size else f"at byte {self.offset}"
        return f"{self.path}: {where}, after {self.record} good records: {self.message}"


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """Report what `verify` found. It is true if it is `ok`.

    Attributes:
        files: The files that were read.
        num_records: The intact records in them.
        num_bytes: Their size as stored.
        problems: Each damaged range, missing shard and difference from a manifest.
        warnings: Intact files that TensorFlow would not read to the end, and files whose place
            in the dataset is in doubt, such as hidden ones that hold records.
    """

    files: list[str]
    num_records: int
    num_bytes: int
    problems: list[Problem]
    warnings: list[Problem]

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def find(
    paths: Any, manifest: bool, storage_options: Mapping[str, object] | None, as_one: bool = True
) -> tuple[Found, list[Problem]]:
    """Find the files, and what is wrong with the set as a whole."""
    paths, problems = as_list(paths), []
    try:
        found = discover(paths, manifest, storage_options, as_one=as_one)
    except TfrioError as error:
        if not manifest:
            raise
        # This raises again, unless the fault is in a manifest.
        found = discover(paths, False, storage_options, as_one=as_one)
        problems.append(Problem(found.files[0].name, error.problem))
    for missing in found.missing:
        problems.append(Problem(str(missing.path), missing.problem))
    return found, problems


def intact_blocks(file: RecordFile, problems: list[Problem]) -> Iterator[Block]:
    """Yield every record that can be rescued, and add the damage to `problems`."""

    def report(damage: Damage) -> None:
        where = damage.offset, damage.size, damage.record
        problems.append(Problem(file.name, damage.problem, *where))

    with file.open(read_ahead=True) as source:
        yield from salvaged_blocks(file, file.stream(source, salvaging=True), report)


def problem_of(file: RecordFile, error: OSError) -> Problem:
    """Describe an error that ended the reading of a file."""
    if isinstance(error, NotRecordsError):
        return Problem(file.name, f"Not a TFRecord file: {error.problem}")
    return Problem(file.name, error.problem if isinstance(error, TfrioError) else str(error))


def _cut_short_by_tensorflow(stream: InflatingStream, compression: str | None) -> str | None:
    filled = [number for number, (_, empty) in enumerate(stream.members) if not empty]
    followed = stream.members[: filled[-1]] if filled else []  # by more records
    if compression == "zlib":
        return "it is several zlib streams, and TensorFlow reads just one" if followed else None
    last_buffer = (stream.size - 1) // _TF_BUFFER * _TF_BUFFER
    for end, empty in followed:
        if end > last_buffer and (empty or (last_buffer and end - last_buffer <= _TF_SLACK)):
            member = "an empty gzip member" if empty else "a gzip member"
            return f"{member} ends at stored byte {end}, where TensorFlow may stop reading"
    return None


def _count_in_ranges(file: RecordFile, threads: int, advance: _Advance) -> int | None:
    """Count a large, plain, local file's records on several threads; None for other files."""
    source = ranges.native_source(file)
    if threads < 2 or source is None or file.stat.size <= ranges.RANGE_BYTES or file.compression():
        return None
    count = 0
    with Workers(threads) as workers:
        for block in ranges.parallel_blocks(file, source, workers):
            count += len(block.starts)
            advance(len(block.starts), int(block.ends[-1] - block.starts[0]))
    return count


def _check(
    file: RecordFile, threads: int, advance: _Advance
) -> tuple[int, list[Problem], list[Problem]]:
    """Return a file's number of intact records, its problems and its warnings."""
    problems: list[Problem] = []
    if file.expected and file.expected.sidecar:
        try:
            find_sidecar(file)
        except CorruptRecordError as error:
            problems.append(Problem(str(error.path), "the manifest lists it, but it is missing"))
    count = 0
    try:
        try:
            count, warnings = _check_strictly(file, threads, advance)
            return count, problems, warnings
        except CorruptRecordError as error:
            # Only now the slower search, which finds every damaged range and not just the first.
            before = len(problems)
            for block in intact_blocks(file, problems):
                count += len(block.starts)
                advance(0, 0)
            if len(problems) == before:
                problems.append(problem_of(file, error))
    except OSError as error:
        problems.append(problem_of(file, error))
    return count, problems, []


def _check_strictly(file: RecordFile, threads: int, advance: _Advance) -> tuple[int, list[Problem]]:
    """Return a file's number of records and its warnings, or raise at the first damage."""
    if (count := _count_in_ranges(file, threads, advance)) is not None:
        return count, []
    with file.open(read_ahead=True) as source:
        compression, stream = file.compression(source), file.stream(source)
        scanner, position = Scanner(file, stream), 0
        for block in scanner:
            advance(len(block.starts), stream.position - position)
            position = stream.position
        advance(0, file.stat.size - position)
        if not (file.matches(scanner.count, scanner.digest) and file.looks_as_expected(source)):
            raise file.mismatch(scanner.count, scanner.offset)
    why = isinstance(stream, InflatingStream) and _cut_short_by_tensorflow(stream, compression)
    cure = "converting it again with tfrio gives a file that is safe"
    return scanner.count, [Problem(file.name, f"{why}; {cure}")] if why else []


def verify(
    paths: Any,
    *,
    manifest: bool = True,
    workers: int | None = None,
    storage_options: Mapping[str, object] | None = None,
    progress: bool | None = None,
) -> VerifyReport:
    """Check every checksum, the end of each compressed stream, and the manifest.

    Damage is reported, not raised. What the records hold is not looked at.

    Args:
        paths: As for `read`.
        manifest: False checks the files alone.
        workers: Threads, for files and for ranges of plain ones. By default, one for each core.
        storage_options: For fsspec.
        progress: By default, a bar is shown at a terminal and in a notebook.
    """
    threads = worker_count(workers)
    found, problems = find(paths, manifest, storage_options, as_one=False)
    if workers is None and any(file.is_remote for file in found.files):
        threads = max(threads, REQUESTS_AT_ONCE // 4)  # each file keeps several requests going
    size = sum(file.stat.size for file in found.files)
    stopped = threading.Event()
    records, warnings = 0, [Problem(*note) for note in found.notes]

    def advance(count: int, nbytes: int) -> None:
        if stopped.is_set():  # or Ctrl-C would wait for whole files
            raise KeyboardInterrupt
        bar.advance(nbytes, count, nbytes)

    with contextlib.closing(Progress(progress, "Verifying", size)) as bar, Threads(threads) as pool:
        parts = threads // max(len(found.files), 1)
        executor = pool if threads > 1 and len(found.files) > 1 else None
        try:
            for count, damage, doubts in ordered_map(
                lambda file: _check(file, parts, advance), found.files, executor, 4 * threads
            ):
                records += count
                problems += damage
                warnings += doubts
        finally:
            stopped.set()
    return VerifyReport([file.name for file in found.files], records, size, problems, warnings)
