"""`Provenance`: what a set remembers about how its records were chosen and ordered."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from tfrio.errors import SchemaError


class SplitPart(NamedTuple):
    """A split that the records went through, and the parts of it that they are from."""

    by: tuple[str, ...]  # empty for a split by position
    seed: int
    fractions: tuple[tuple[str, float], ...]
    parts: frozenset[str]

    @property
    def rule(self) -> tuple[object, ...]:
        """What decides where a key goes. Splits by position have no keys, so they all agree."""
        return (self.by, self.seed, self.fractions) if self.by else ()

    @property
    def is_whole(self) -> bool:
        """Whether all the parts are together again."""
        return all(name in self.parts for name, share in self.fractions if share)

    def __str__(self) -> str:
        key = f", by={self.by[0] if len(self.by) == 1 else list(self.by)!r}" if self.by else ""
        return f"Split({dict(self.fractions)}{key}, seed={self.seed})"


class Provenance(NamedTuple):
    """How some records were chosen and ordered. The default says nothing, and agrees with any.

    Attributes:
        splits: The splits that they went through, oldest first.
        gaps: Why neighbouring records were not neighbours in the original input, such as
            "shuffled". None if they were.
        file_columns: The name of each `file_column`, and the folder that a split ignores in its
            paths. It is not stored.
    """

    splits: tuple[SplitPart, ...] = ()
    gaps: str | None = None
    file_columns: tuple[tuple[str, str], ...] = ()

    def with_gaps(self, why: str) -> Provenance:
        """Note that records were reordered or thinned. `why` completes "the records were"."""
        return self._replace(gaps=self.gaps or why)

    def with_split(self, part: SplitPart) -> Provenance:
        """Note that the records are one part of a further split."""
        return self if part.is_whole else self._replace(splits=(*self.splits, part))

    def with_file_column(self, name: str, paths: Sequence[str]) -> Provenance:
        """Note that a feature holds these paths. What they share is only where the data lies."""
        shared = os.path.commonprefix(list(paths))  # noqa: RUF071 (cut to a folder below)
        # Hive folders stay in the key even if all files share them, as more may be appended.
        folder = re.sub(r"([^/\\]*=[^/\\]*[/\\])*[^/\\]*$", "", shared, count=1)
        return self._replace(file_columns=((name, folder),))

    def check_split(self, by: tuple[str, ...], seed: int) -> None:
        """Raise if a split would repeat the draw that chose these records."""
        for earlier in self.splits:
            if by and (earlier.by, earlier.seed) == (by, seed):
                unused = max(each.seed for each in self.splits) + 1
                raise ValueError(
                    f"these records are the {' and '.join(sorted(earlier.parts))} part of "
                    f"{earlier}. The same key and seed would draw the same numbers again, and not "
                    f"give the fractions asked for; pass another seed, such as seed={unused}"
                )

    def check_consecutive(self, by: Collection[str]) -> None:
        """Raise unless windows that end where the features in `by` change are consecutive."""
        problem = self.gaps and f"were {self.gaps}"
        cure = "make the windows from the original set, or from a view of it"
        for split in self.splits:
            if not split.by:
                problem = problem or "were split by position"
            elif not problem and not set(split.by) <= set(by):
                problem, cure = f"are part of {split}", f"pass by={list(split.by)}, or {cure}"
        if problem:
            raise ValueError(
                f"these records {problem} when they were written, so a window would join records "
                f"that were not consecutive; {cure}"
            )

    def check_append(self, added: Provenance, stated: Collection[str]) -> None:
        """Raise unless an append is split as the set is, and holds only the set's own keys.

        Stating the key in `schema=` vouches for records that did not go through the split.
        """
        self.after_append(added)
        if not self.splits or set((old := self.splits[-1]).by) <= set(stated):
            return
        if not any(new.rule == old.rule and new.parts <= old.parts for new in added.splits):
            raise SchemaError(
                f"the set is the {' and '.join(sorted(old.parts))} part of {old}, and the append "
                f"may have keys of the other parts; pass split=tfrio.{old}, with '{{split}}' in "
                "the path, or state the key's type in schema= to accept that"
            )

    def after_append(self, added: Provenance) -> Provenance:
        """Return what a set remembers after an append. Raises if that is split another way."""
        if self.splits and added.splits:
            old, new = self.splits[-1], added.splits[-1]
            if new.rule not in [split.rule for split in self.splits]:
                raise SchemaError(
                    f"the set was written with {old}, and the append has {new}, so one key could "
                    f"land in two splits; pass split=tfrio.{old}"
                )
        return merge_provenance([self, added])

    def to_json(self) -> dict[str, Any]:
        """Return it as the manifest holds it."""
        splits = [split._asdict() | {"parts": sorted(split.parts)} for split in self.splits]
        return {"splits": splits, "gaps": self.gaps}

    @classmethod
    def from_json(cls, content: Any) -> Provenance:
        """Invert `to_json`. Raises KeyError, TypeError or ValueError for anything malformed."""
        if not isinstance(content, dict):
            raise TypeError("its provenance is malformed")
        splits = tuple(
            SplitPart(
                tuple(map(str, entry["by"])),
                int(str(entry["seed"])),
                tuple((str(name), float(str(share))) for name, share in entry["fractions"]),
                frozenset(map(str, entry["parts"])),
            )
            for entry in content.get("splits", ())
        )
        return cls(splits, str(content["gaps"]) if content.get("gaps") else None)


def merge_provenance(sources: Iterable[Provenance], stated: Collection[str] = ()) -> Provenance:
    """Return what holds for the records of all these sources together.

    Args:
        stated: The features in the user's `schema=`. Splits by those are not compared.

    Raises:
        SchemaError: Two were split by one key in different ways.
    """
    distinct = list(dict.fromkeys(sources))
    splits: dict[tuple[object, ...], SplitPart] = {}
    for source in distinct:
        for new in source.splits:
            if new.rule not in splits and new.by and not set(new.by) <= set(stated):
                _check_agrees(new, splits.values(), source)
            old = splits.get(new.rule, new)
            splits[new.rule] = old._replace(parts=old.parts | new.parts)
    # The parts of a split by key make a whole again, but the order of the records is lost for good.
    return Provenance(
        tuple(split for split in splits.values() if not (split.by and split.is_whole)),
        next((source.gaps for source in distinct if source.gaps), None),
        tuple(dict.fromkeys(pair for source in distinct for pair in source.file_columns)),
    )


def _check_agrees(new: SplitPart, others: Iterable[SplitPart], source: Provenance) -> None:
    """Raise if `new` stands in place of another split by its key, and does not just follow it."""
    own = [split.rule for split in source.splits]
    for old in others:
        if old.by == new.by and old.rule not in own:
            raise SchemaError(
                f"one set comes from {old} and another from {new}, so one key could be in two "
                "splits; split both alike, or state the key's type in schema= to accept that"
            )
