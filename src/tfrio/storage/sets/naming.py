"""The names of a set's files: its shards, their sidecars, and its entries in `_tfrio/`."""

from __future__ import annotations

import hashlib
import os
import re
import zlib
from collections.abc import Iterable

from tfrio.storage.stores.base import redacted
from tfrio.storage.stores.paths import Url
from tfrio.storage.tfrecord.deflate import compression_suffix
from tfrio.storage.tfrecord.shard import META

SIDECARS = "sidecar"
APPENDS = ".appends"  # after a set's key: the folder in which its appends are staged
ID_DIGITS = 16  # of an append's tag. Any more tell attempts at one append apart
PLACEHOLDER = re.compile(r"\{(shard|shard1|num_shards)(?::([^{}]*))?\}")
_TAG = "[0-9a-f]{16}(?:[0-9a-f]{8})?"
_APPENDED = re.compile(rf"(?:^|[-/])a({_TAG})-[0-9]{{5,}}(?:-of-[0-9]{{5,}})?(?=\.|$)")
_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(snappy|gz|gzip|zstd?|lz4))?$", re.I)
_FIELD = re.compile(r"\{ *\w* *(?:[:!+.(\[][^{}]*)?\}")
_BRACES = re.compile(r"\{\{|\}\}|" + _FIELD.pattern)
_NUMBERED = re.compile(r"(.*)-([0-9]{5,})(?:-of-([0-9]{5,}))?(\..*|)", re.S)
_COUNTED = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(.*)", re.S)


def split_suffix(name: str) -> tuple[str, str]:
    """Split a name at its extension: ("train.v2", ".tfrecord.gz")."""
    cut = name.lower().rfind(".tfrecord")
    if cut < 0:
        plain = name[: len(name) - len(compression_suffix(name))]
        cut = plain.rfind(".") if re.search(r".\.[A-Za-z]\w*$", plain) else len(plain)
    return name[:cut], name[cut:]


def split_partition(shard_name: str) -> tuple[str, str]:
    """Split a shard's path into its Hive folders and its name: ("y=1/m=2/", "data.tfrecord")."""
    cut = shard_name.rfind("/") + 1
    return shard_name[:cut], shard_name[cut:]


def partition_of(shard_name: str) -> str:
    """Return the Hive folders in a shard's path."""
    return split_partition(shard_name)[0]


def companion_name(shard_name: str, extension: str) -> str:
    """Give a shard's name another extension, which globs for data do not match."""
    stem, suffix = split_suffix(shard_name)
    numbers = "".join(re.findall(r"-[0-9]+(?:-of-[0-9]+)?", suffix))  # data.tfrecord-00001
    return stem + numbers + extension


def companion_names(shard_name: str, extension: str) -> tuple[str, str, str]:
    """Return `companion_name`, and two fallbacks for where another shard has taken it."""
    whole = re.sub(r"(?i)\.(?=tfrecord)", "_", shard_name)
    checksum = zlib.crc32(shard_name.encode(errors="surrogatepass"))
    usual = companion_name(shard_name, extension)
    return usual, whole + extension, f"{whole}.{checksum:08x}{extension}"


def sidecar_name(shard_name: str) -> str:
    """Return the usual path of a shard's sidecar, from the set's folder."""
    partition, name = split_partition(shard_name)
    return f"{partition}{SIDECARS}/{companion_name(name, '.parquet')}"


def sidecar_names(shard_name: str) -> list[str]:
    """List the paths that a sidecar may have unless the user names it, the usual one first."""
    partition, name = split_partition(shard_name)
    return [f"{partition}{SIDECARS}/{each}" for each in companion_names(name, ".parquet")]


def is_parquet_path(path: object) -> bool:
    """Return whether a path can be a sidecar's: Parquet, and inside the set's folder."""
    return (
        isinstance(path, str)
        and _PARQUET.search(path) is not None
        and all(is_plain_name(part) and part != META for part in path.split("/"))
    )


def new_tag(set_name: str, append_id: str | None, needs_attempt: bool) -> str:
    """Make the `<id>` in the names of an append's shards, `<stem>-a<id>-00000<suffix>`.

    Args:
        needs_attempt: No lock keeps two attempts at this append apart, so their names must differ.
    """
    if append_id is None:
        return os.urandom(ID_DIGITS // 2).hex()
    digest = hashlib.sha256(f"{set_name}/{append_id}".encode(errors="surrogatepass")).hexdigest()
    return digest[:ID_DIGITS] + os.urandom(4 * needs_attempt).hex()


def is_append_tag(text: object) -> bool:
    """Return whether text has the form of an append's tag."""
    return isinstance(text, str) and re.fullmatch(_TAG, text) is not None


def append_tag(name: str) -> str | None:
    """Return the tag in the name of an appended shard or sidecar, or None for any other name."""
    tags = _APPENDED.findall(name)
    return tags[-1] if tags else None


def appended_to(shard_name: str) -> str:
    """Return the name of an appended shard's set, without any template's field."""
    return _APPENDED.sub("", shard_name)


def fill_path(path: str, split: str = "", fields: bool = True) -> str:
    """Fill in `{split}`, and turn `{{` and `}}` into braces. Raise for an unknown field.

    Args:
        fields: Whether the path may hold fields at all. Those of shards are left in it.
    """

    def fill(match: re.Match[str]) -> str:
        if match[0] in ("{{", "}}"):
            return match[0][0]
        if fields and match[0] == "{split}":
            return split
        if (fields and PLACEHOLDER.fullmatch(match[0])) or match[0] not in redacted(path):
            return match[0]
        known = "the fields are" if fields else "only TFRecord output has the fields"
        raise ValueError(
            f"{match[0]} in {redacted(path)!r} would not be filled in: {known} {{shard}}, "
            "{shard1}, {num_shards} and {split}. Put the value in yourself, as an f-string "
            f"does, or write {{{match[0]}}} for real braces"
        )

    filled = _BRACES.sub(fill, path)
    if fields and "{{" in path:
        stated = sum(bool(PLACEHOLDER.fullmatch(found)) for found in _BRACES.findall(path))
        if len(PLACEHOLDER.findall(filled)) > stated:
            raise ValueError(
                f"{redacted(filled)!r} would be read as a template; use single braces for a field"
            )
    return Url.of(filled, path.options) if isinstance(path, Url) else filled


def is_plain_name(name: object) -> bool:
    """Return whether an untrusted name stays inside its folder."""
    return (
        isinstance(name, str)
        and name not in ("", ".", "..")
        and not re.search(r"[/\\\0]|^[A-Za-z]:", name)
    )


def set_of(shard_name: str) -> tuple[str, int, int | None] | None:
    """Parse a shard's name into its set's name, its number, and the count if it has one."""
    match = _COUNTED.fullmatch(shard_name) or _NUMBERED.fullmatch(shard_name)
    if match is None:
        return None
    return match[1] + match[4], int(match[2]), int(match[3]) if match[3] else None


def likely_sets(name: str) -> list[str]:
    """List the names that a shard's set may have been written under: plain, or a usual template."""
    name = split_partition(name)[1]
    if append_tag(name):
        return [appended_to(name)]
    place = set_of(name)
    sets = [place[0]] if place else []
    numbers = re.fullmatch(r"(.*?)([0-9]+)(-of-[0-9]+)(.*)", name, re.S)
    if numbers := numbers or re.fullmatch(r"(.*?)([0-9]+)()([^0-9]*)", name, re.S):
        start, digits, total, end = numbers.groups()
        for form in ("", f":0{len(digits)}d", f":0{len(digits)}")[: 3 if digits[1:] else 1]:
            totals = (f"-of-{{num_shards{form}}}", total) if total else ("",)
            for field in "shard", "shard1":
                sets += [f"{start}{{{field}{form}}}{count}{end}" for count in totals]
    return sets


class ShardNames:
    """How the set written under `name` names its shards."""

    _split = staticmethod(split_suffix)

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_template = PLACEHOLDER.search(name) is not None
        self.prefix = PLACEHOLDER.split(name)[0] if self.is_template else self._split(name)[0]

    def names(self, count: int, *, sharded: bool, counted: bool) -> list[str]:
        """Name `count` shards. `counted` says whether the count was known in advance."""
        if self.is_template:
            return [self._filled(index, count) for index in range(count)]
        if not sharded:
            return [self.name]
        stem, suffix = self._split(self.name)
        width = max(5, len(str(count))) if counted else 5
        total = f"-of-{count:0{width}}" if counted else ""
        return [f"{stem}-{index:0{width}}{total}{suffix}" for index in range(count)]

    def appended(self, tag: str, count: int, counted: bool = False) -> list[str]:
        """Name an append's shards. A template loses its field: `p_-a<id>-00000.tfrecord`.

        Args:
            counted: Add `-of-<count>`, so that a glob for `*-of-*` matches them too.
        """
        stem, suffix = self._split(PLACEHOLDER.sub("", self.name))
        if self.is_template:
            stem, suffix = stem.removesuffix("-"), suffix.rstrip("-_.")
        stem = re.sub("^/+|(?<=/)/+", "", stem)  # a sidecar's field may have been a folder
        stem += "-" * (stem[-1:] not in ("", "/"))
        total = f"-of-{count:05}" if counted else ""
        return [f"{stem}a{tag}-{index:05}{total}{suffix}" for index in range(count)]

    def has_appended(self, shard_name: str) -> bool:
        """Return whether a file is named as one of this set's appended shards."""
        tag, own = append_tag(shard_name), split_partition(shard_name)[1]
        return tag is not None and appended_to(own) == appended_to(self.appended(tag, 1)[0])

    def glob(self) -> str:
        """Return a pattern that matches all the set's shards, appended or not."""
        stem, suffix = self._split(PLACEHOLDER.sub("*", self.name))
        return stem.partition("*")[0] + "*" + re.sub(r"[-_.]*\*.*", "*", suffix)

    def _filled(self, index: int, count: int | None) -> str:
        numbers = {"shard": index, "shard1": index + 1, "num_shards": count}
        return PLACEHOLDER.sub(lambda match: format(numbers[match[1]], match[2] or ""), self.name)

    def recognise(self, names: Iterable[str]) -> list[str]:
        """Pick this set's shards by their names alone, for where there is no manifest."""
        numbered: dict[str, tuple[int, int | None]] = {}
        if self.is_template:
            parts = PLACEHOLDER.split(self.name)
            pattern = re.compile(" *([0-9]+)".join(map(re.escape, parts[::3])))
            for name in names:
                if match := pattern.fullmatch(name):
                    numbers = dict(zip(parts[1::3], map(int, match.groups())))
                    index = numbers.get("shard", numbers.get("shard1", 1) - 1)
                    if index >= 0 and self._filled(index, numbers.get("num_shards")) == name:
                        numbered[name] = index, numbers.get("num_shards")
        else:
            found = {name: set_of(name) for name in names}
            numbered = {n: s[1:] for n, s in found.items() if s and s[0] == self.name}
        # With no count, only a run from zero: data-20240101 is not a shard of data.
        uncounted = {index for index, count in numbered.values() if count is None}
        run = next(index for index in range(len(uncounted) + 1) if index not in uncounted)
        return [n for n, (index, count) in numbered.items() if count is not None or index < run]


class SidecarNames(ShardNames):
    """How `sidecar_name` names a set's sidecars. They are numbered as its shards are."""

    @staticmethod
    def _split(name: str) -> tuple[str, str]:
        match = _PARQUET.search(name)
        assert match is not None
        return name[: match.start()], match[0]
