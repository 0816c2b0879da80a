"""What the numbers in shards' names say of a set that has no manifest."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tfrio.storage.sets import naming

_AT = re.compile(r"(.+)@([1-9][0-9]{0,5}|\*)(\.[^@]*|)", re.S)
_NUMBER = (
    re.compile(r"(.*-)([0-9]+)(-of-[0-9]+.*)", re.S),
    re.compile(r"(.*-)([0-9]{5,})(\..*|)", re.S),
)
_TAGGED = re.compile(r"(.*-)([0-9]+)(-of-[0-9]+[-_])([^.]+)(.*)", re.S)


class ShardSpec(NamedTuple):
    """A set as Google's tools name it: `name@3`, `name@3.gz`, or `name@*` for any count."""

    start: str
    total: int | None
    end: str

    @property
    def set_name(self) -> str:
        """The name without the count."""
        return self.start + self.end

    def spellings(self) -> list[list[str]]:
        """The shards' names with the numbers in place of the `@`, and as `write` puts them."""
        if self.total is None:
            return []
        width = max(5, len(str(self.total)))
        numbers = (f"-{n:0{width}}-of-{self.total:0{width}}" for n in range(self.total))
        ours = naming.ShardNames(self.set_name).names(self.total, sharded=True, counted=True)
        return [[self.start + number + self.end for number in numbers], ours]

    def among(self, names: Iterable[str]) -> list[str]:
        """Those names that are this set's shards."""
        shards = [
            name
            for name in names
            if (place := naming.set_of(name))
            and place[0] == self.set_name
            and place[2]
            and self.total in (None, place[2])
        ]
        exact = re.compile(f"{re.escape(self.start)}-[0-9]+-of-[0-9]+{re.escape(self.end)}")
        return list(filter(exact.fullmatch, shards)) or shards


def shard_spec(name: str) -> ShardSpec | None:
    """None unless the name has an `@` and a count."""
    match = _AT.fullmatch(name)
    return match and ShardSpec(match[1], None if match[2] == "*" else int(match[2]), match[3])


def by_write(names: Iterable[str]) -> dict[tuple[str, int | None], list[str]]:
    """The numbered names, by their set's name and the count that they state."""
    writes: dict[tuple[str, int | None], list[str]] = {}
    for name in names:
        if place := naming.set_of(name):
            writes.setdefault((place[0], place[2]), []).append(name)
    return writes


def without_own_tags(names: Collection[str]) -> list[str]:
    """The names, with `*` for a hash that each shard has to itself: `a-00000-of-00002-9f3c.gz`."""
    tagged = {name: match for name in names if (match := _TAGGED.fullmatch(name))}
    uses = collections.Counter(match.group(1, 3, 4, 5) for match in tagged.values())
    shared = {
        match.group(1, 3, 5) for match in tagged.values() if uses[match.group(1, 3, 4, 5)] > 1
    }
    return [
        match.expand(r"\1\2\3*\5")
        if (match := tagged.get(name)) and match.group(1, 3, 5) not in shared
        else name
        for name in names
    ]


def gaps(shards: Collection[str], count: int | None, most: int) -> Iterator[str]:
    """The names that one write's shards lack below number `most`, spelled as the others are."""
    parts = [
        m for name in shards if (m := _NUMBER[0].fullmatch(name) or _NUMBER[1].fullmatch(name))
    ]
    numbers, width = {int(part[2]) for part in parts}, min(len(part[2]) for part in parts)
    first = 1 if count in numbers and 0 not in numbers else 0  # some writers count from one
    for number in range(first, min(first + (count or max(numbers) + 1), most)):
        if number not in numbers:
            yield f"{parts[0][1]}{number:0{width}}{parts[0][3]}"
