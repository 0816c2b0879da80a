"""The results of the calls that write or change a set."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tfrio.schema.feature import Schema


class Skip(NamedTuple):
    """Something that was left out, and why."""

    item: Any
    reason: str


@dataclasses.dataclass(frozen=True)
class WriteResult:
    """The files that were written. After an append: the new shards, and the whole set's schema.

    Attributes:
        files: The data files, in order.
        num_records: The records in them.
        num_bytes: Their size as stored.
        schema: The features, as they will be read back.
        skipped: Each item that was left out, as a pair with the fields `item` and `reason`.
        splits: A result for each split, if there are any.
        already_done: True if `mode="resume"` found the job finished, or the set already had the
            `append_id`, so that nothing was written and the rest describes the earlier write.
        num_deleted: The records that `mode="replace"` took out.
    """

    files: list[str]
    num_records: int
    num_bytes: int
    schema: Schema
    skipped: list[Skip] = dataclasses.field(default_factory=list)
    splits: dict[str, WriteResult] = dataclasses.field(default_factory=dict)
    already_done: bool = dataclasses.field(default=False, compare=False)
    num_deleted: int = 0

    def __repr__(self) -> str:
        files = repr(self.files) if len(self.files) < 3 else f"<{len(self.files)} files>"
        skipped = f", skipped=<{len(self.skipped)} items>" if self.skipped else ""
        counts = {name: result.num_records for name, result in self.splits.items()}
        splits = f", splits={counts}" if counts else ""
        sizes = f"num_records={self.num_records}, num_bytes={self.num_bytes}"
        done = ", already_done=True" if self.already_done else ""
        deleted = f", num_deleted={self.num_deleted}" if self.num_deleted else ""
        return f"WriteResult(files={files}, {sizes}{deleted}{skipped}{splits}{done})"


@dataclasses.dataclass(frozen=True)
class ChangeResult:
    """What `delete` or `compact` did to a set, or in a dry run would do.

    Attributes:
        num_deleted: The records that were taken out.
        num_records: Those that are left.
        files: The set's data files afterwards, in order.
        rewritten: Those of them that were written anew.
        removed: The data files that are gone.
        splits: A result for each split, if the path has `{split}`.
        dry_run: True if nothing was touched.
    """

    num_deleted: int
    num_records: int
    files: list[str] = dataclasses.field(repr=False)
    rewritten: list[str] = dataclasses.field(repr=False)
    removed: list[str] = dataclasses.field(repr=False)
    splits: dict[str, ChangeResult] = dataclasses.field(default_factory=dict)
    dry_run: bool = False


Result = TypeVar("Result", WriteResult, ChangeResult)


def combined(results: Sequence[Result], splits: Iterable[str]) -> Result:
    """Add up the counts and join the lists of files, in the results of these splits or one set."""
    totals: dict[str, Any] = {"splits": dict(zip(splits, results))}
    for name, value in vars(results[0]).items():
        if type(value) in (int, list):
            totals[name] = sum((getattr(result, name) for result in results[1:]), value)
    return dataclasses.replace(results[0], **totals)
