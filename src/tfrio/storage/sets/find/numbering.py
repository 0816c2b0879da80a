"""Work out from the numbers in files' names which shards a set with no manifest has, and lacks."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tfrio.storage.sets import naming

_AT = re.compile(r"(.+)@([1-9][0-9]{0,5}|\*)(\.[^@]*|)", re.S)
_COUNTED = re.compile(r"(.*[^0-9]|)([0-9]+)([-_]of[-_]([0-9]+).*)", re.S)
_NUMBERED = re.compile(r"(.*[^\W_][-_.])([0-9]+)(\.[A-Za-z].*|)()", re.S)
_HASHED = re.compile(r"(.*-)([0-9]+)(-of-[0-9]+[-_])([^.]+)(.*)", re.S)
_MOST_SHARDS = 10**5  # a larger number in a name is a date or an id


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
        """List the shards' names with the numbers in place of the `@`, and as `write` puts them."""
        if self.total is None:
            return []
        width = max(5, len(str(self.total)))
        numbers = (f"-{n:0{width}}-of-{self.total:0{width}}" for n in range(self.total))
        ours = naming.ShardNames(self.set_name).names(self.total, sharded=True, counted=True)
        return [[self.start + number + self.end for number in numbers], ours]

    def among(self, names: Iterable[str]) -> list[str]:
        """Return those names that are this set's shards."""
        places = ((name, naming.set_of(name)) for name in names)
        counts = {n: p[2] for n, p in places if p and p[0] == self.set_name and p[2]}
        shards = [name for name, count in counts.items() if self.total in (None, count)]
        exact = re.compile(f"{re.escape(self.start)}-[0-9]+-of-[0-9]+{re.escape(self.end)}")
        return list(filter(exact.fullmatch, shards)) or shards


def shard_spec(name: str) -> ShardSpec | None:
    """Parse a name that has an `@` and a count. Return None for any other."""
    match = _AT.fullmatch(name)
    return match and ShardSpec(match[1], None if match[2] == "*" else int(match[2]), match[3])


class Series(NamedTuple):
    """Files whose names differ only in one number, such as `data_1_of_4` and `data_2_of_4`."""

    start: str
    end: str
    total: int | None  # if the names state it
    numbers: dict[str, str]  # each file's, as it is spelled

    @property
    def set_name(self) -> str | None:
        """The name of the set, if these are numbered as `write` and TensorFlow number shards."""
        first = min(self.numbers.values(), key=int)
        place = naming.set_of(self.start + first + self.end)
        return place[0] if place and (self.total or not int(first)) else None

    def gaps(self) -> Iterator[str]:
        """Yield the names that are missing, unless the numbers may be ids or dates."""
        numbers, width = set(map(int, self.numbers.values())), min(map(len, self.numbers.values()))
        if self.total:
            first = int(self.total in numbers and 0 not in numbers)  # some writers count from one
            stop = min(first + self.total, _MOST_SHARDS)
        else:
            first, stop = min(numbers), max(numbers)
            may_count_from_one = width >= 5 or re.search(r"(shard|part|chunk).$", self.start)
            is_dense = stop < 2 * len(numbers)
            if not (self.set_name or (is_dense and first <= bool(may_count_from_one))):
                return
        for number in itertools.filterfalse(numbers.__contains__, range(first, stop)):
            yield f"{self.start}{number:0{width}}{self.end}"


def series_in(names: Collection[str]) -> list[Series]:
    """Group the numbered names into series. Appended shards are in none."""
    found: dict[tuple[str, str], Series] = {}
    for name, plain in _without_hashes(names).items():
        match = _COUNTED.fullmatch(plain) or _NUMBERED.fullmatch(plain)
        if match and (match[4] or int(match[2]) < _MOST_SHARDS) and not naming.append_tag(name):
            new = Series(match[1], match[3], int(match[4] or 0) or None, {})
            found.setdefault((new.start, new.end), new).numbers[name] = match[2]
    return list(found.values())


def _without_hashes(names: Collection[str]) -> dict[str, str]:
    """Put `*` in place of a hash that each shard has to itself: `a-00000-of-00002-9f3c.gz`."""
    hashed = {name: match for name in names if (match := _HASHED.fullmatch(name))}
    uses = collections.Counter(match.group(1, 3, 4, 5) for match in hashed.values())
    shared = {m.group(1, 3, 5) for m in hashed.values() if uses[m.group(1, 3, 4, 5)] > 1}
    own = {n: m.expand(r"\1\2\3*\5") for n, m in hashed.items() if m.group(1, 3, 5) not in shared}
    return {name: own.get(name, name) for name in names}


def shards_of(set_name: str, names: Collection[str]) -> list[str]:
    """Return the shards of a set that has no manifest. A gap does not end the set."""
    known = set(naming.ShardNames(set_name).recognise(names))
    related = (each.numbers for each in series_in(names) if not known.isdisjoint(each.numbers))
    return list(known.union(*related))
