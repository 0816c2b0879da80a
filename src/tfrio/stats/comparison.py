"""`Comparison`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import overload

from tfrio.display import values as words
from tfrio.stats import report
from tfrio.stats.changes import Change, changes_between
from tfrio.stats.figures import Summary


class Comparison(Sequence[Change]):
    """The changes, worst first. Made by `Stats.compare`, and empty if nothing has changed.

    Attributes:
        now: The statistics that were compared.
        before: Those that they were compared with.
    """

    def __init__(self, now: Summary, before: Summary, threshold: float) -> None:
        self.now, self.before = now, before
        self._changes = changes_between(now, before, threshold)

    @overload
    def __getitem__(self, index: int) -> Change: ...

    @overload
    def __getitem__(self, index: slice) -> list[Change]: ...

    def __getitem__(self, index: int | slice) -> Change | list[Change]:
        return self._changes[index]

    def __len__(self) -> int:
        return len(self._changes)

    def __repr__(self) -> str:
        records = f"{words.counted(self.now.num_records, 'record')}, against "
        heading = f"{records}{self.before.num_records:,} before: "
        count = words.counted(len(self), "change") if self else "no changes"
        return "\n".join([heading + count, *map(str, self)])

    def _repr_html_(self) -> str:
        return report.fragment(self.now, self.before, self)

    def to_dict(self) -> dict[str, object]:
        """The changes and both statistics, as plain values that `json.dumps` takes."""
        changes = list(map(dataclasses.asdict, self))
        return {"changes": changes, "now": self.now.to_dict(), "before": self.before.to_dict()}

    def to_html(self) -> str:
        """A page with the two datasets side by side, and the changed features first."""
        return report.page(self.now, self.before, self)
