"""The names of a set's files: its shards, their sidecars, and its entries in `_tfrio/`."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable

from tfrio.storage.tfrecord.deflate import compression_suffix

META = "_tfrio"
SIDECARS = "sidecar"
PLACEHOLDER = re.compile(r"\{(shard|num_shards)(?::([^{}]*))?\}")
_FIELD = re.compile(r"\{ *\w* *(?:[:!+.\[][^{}/]*)?\}")
_NUMBERED = re.compile(r"(.*)-([0-9]{5,})(?:-of-([0-9]{5,}))?(\..*|)", re.S)
_COUNTED = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(.*)", re.S)


def split_suffix(name: str) -> tuple[str, str]:
    """A name before and from its extension: ("train.v2", ".tfrecord.gz")."""
    cut = name.lower().rfind(".tfrecord")
    if cut < 0:
        plain = name[: len(name) - len(compression_suffix(name))]
        cut = plain.rfind(".") if re.search(r".\.[A-Za-z]\w*$", plain) else len(plain)
    return name[:cut], name[cut:]


def companion_name(shard_name: str, extension: str) -> str:
    """A shard's name with another extension, which globs for data do not match."""
    stem, suffix = split_suffix(shard_name)
    numbers = "".join(re.findall(r"-[0-9]+(?:-of-[0-9]+)?", suffix))  # data.tfrecord-00001
    return stem + numbers + extension


def companion_names(shard_name: str, extension: str) -> tuple[str, str, str]:
    """`companion_name`, and the names to fall back on where another shard has taken that."""
    whole = re.sub(r"(?i)\.(?=tfrecord)", "_", shard_name)
    checksum = zlib.crc32(shard_name.encode(errors="surrogatepass"))
    usual = companion_name(shard_name, extension)
    return usual, whole + extension, f"{whole}.{checksum:08x}{extension}"


def sidecar_name(shard_name: str) -> str:
    """The usual path of a shard's sidecar, from the shard's folder."""
    return f"{SIDECARS}/{companion_name(shard_name, '.parquet')}"


def sidecar_names(shard_name: str) -> list[str]:
    """Every path that a shard's sidecar may have, the usual one first."""
    return [f"{SIDECARS}/{name}" for name in companion_names(shard_name, ".parquet")]


def fields_in(path: str) -> list[str]:
    """Whatever in a path looks like a field for `str.format`, with its braces."""
    return _FIELD.findall(path)


def slug(name: str) -> str:
    """A start that a set's name shares with those of its shards, and that no data glob matches."""
    return re.split(r"[^A-Za-z0-9_]|(?i:tfrecord)", name)[0][:40]


def set_key(name: str) -> str:
    """What the entries of the set of this name start with, in `_tfrio/`."""
    data = name.encode(errors="surrogatepass")
    return f"{slug(name)}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def is_plain_name(name: object) -> bool:
    """Whether a name from a file that cannot be trusted stays inside its folder."""
    return (
        isinstance(name, str)
        and name not in ("", ".", "..")
        and not re.search(r"[/\\\0]|^[A-Za-z]:", name)
    )


def set_of(shard_name: str) -> tuple[str, int, int | None] | None:
    """The set that a file's name puts it in, its number, and the count, if the name has one."""
    match = _COUNTED.fullmatch(shard_name) or _NUMBERED.fullmatch(shard_name)
    if match is None:
        return None
    return match[1] + match[4], int(match[2]), int(match[3]) if match[3] else None


class ShardNames:
    """How the set written under `name` names its shards."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_template = PLACEHOLDER.search(name) is not None
        self.prefix = PLACEHOLDER.split(name)[0] if self.is_template else split_suffix(name)[0]

    def names(self, count: int, *, sharded: bool, counted: bool) -> list[str]:
        """The names of `count` shards; `counted` says whether the count was known in advance."""
        if self.is_template:
            return [self._filled(shard=index, num_shards=count) for index in range(count)]
        if not sharded:
            return [self.name]
        stem, suffix = split_suffix(self.name)
        width = max(5, len(str(count))) if counted else 5
        total = f"-of-{count:0{width}}" if counted else ""
        return [f"{stem}-{index:0{width}}{total}{suffix}" for index in range(count)]

    def _filled(self, **numbers: int) -> str:
        return PLACEHOLDER.sub(lambda match: format(numbers[match[1]], match[2] or ""), self.name)

    def recognise(self, names: Iterable[str]) -> list[str]:
        """Those names that, with no manifest to ask, must be this set's shards."""
        numbered: dict[str, tuple[int, int | None]] = {}
        if self.is_template:
            parts = PLACEHOLDER.split(self.name)
            pattern = re.compile(" *([0-9]+)".join(map(re.escape, parts[::3])))
            for name in names:
                if match := pattern.fullmatch(name):
                    numbers = dict(zip(parts[1::3], map(int, match.groups())))
                    if self._filled(**numbers) == name:
                        numbered[name] = numbers.get("shard", 0), numbers.get("num_shards")
        else:
            found = {name: set_of(name) for name in names}
            numbered = {n: s[1:] for n, s in found.items() if s and s[0] == self.name}
        # With no count, only a run from zero: data-20240101 is not a shard of data.
        uncounted = {index for index, count in numbered.values() if count is None}
        run = next(index for index in range(len(uncounted) + 1) if index not in uncounted)
        return [n for n, (index, count) in numbered.items() if count is not None or index < run]
