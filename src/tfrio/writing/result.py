"""The result of a writing call."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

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
    """

    files: list[str]
    num_records: int
    num_bytes: int
    schema: Schema
    skipped: list[Skip] = dataclasses.field(default_factory=list)
    splits: dict[str, WriteResult] = dataclasses.field(default_factory=dict)
    already_done: bool = dataclasses.field(default=False, compare=False)

    def __repr__(self) -> str:
        files = repr(self.files) if len(self.files) < 3 else f"<{len(self.files)} files>"
        skipped = f", skipped=<{len(self.skipped)} items>" if self.skipped else ""
        counts = {name: result.num_records for name, result in self.splits.items()}
        splits = f", splits={counts}" if counts else ""
        sizes = f"num_records={self.num_records}, num_bytes={self.num_bytes}"
        done = ", already_done=True" if self.already_done else ""
        return f"WriteResult(files={files}, {sizes}{skipped}{splits}{done})"
