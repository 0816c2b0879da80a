"""The manifest: a set's shards, and its schema as JSON that this layer does not look into."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from tfrio.errors import TfrioError
from tfrio.storage.sets import naming
from tfrio.storage.stores.base import Location, Stat

VERSION = 1
TAIL_BYTES = 8
MAX_DOCUMENT_BYTES = 64 << 20
MANIFEST, INTENT = ".json", ".intent"
# The first release refuses a "sidecar" that has not the usual name, but ignores unknown keys.
_RENAMED_SIDECAR = "renamed_sidecar"


class Shard(NamedTuple):
    """One data file."""

    name: str
    size: int
    records: int
    fingerprint: str  # over the payloads' checksums, in order
    tail: str  # the file's last bytes in hex, which are a checksum too
    sidecar: str | None = None


class Manifest(NamedTuple):
    """One set of shards."""

    name: str
    shards: list[Shard]
    compression: str | None
    schema: Any
    complete: bool  # False if some records came already serialized, and may hold anything
    job: Any  # what resume compares

    def to_json(self) -> dict[str, Any]:
        """The document."""
        shards = [{k: v for k, v in s._asdict().items() if v is not None} for s in self.shards]
        for shard in shards:
            if "sidecar" in shard and shard["sidecar"] != naming.sidecar_name(shard["name"]):
                shard[_RENAMED_SIDECAR] = shard.pop("sidecar")
        return document("manifest", **{**self._asdict(), "shards": shards})


def fingerprint_text(digest: int) -> str:
    """A digest as the manifest spells it."""
    return f"crc32c:{digest:08x}"


def document(kind: str, **content: Any) -> dict[str, Any]:
    """The content, under a format name and version."""
    return {"format": f"tfrio-{kind}", "version": VERSION, **content}


def dumps(content: Any) -> bytes:
    """The bytes of a document."""
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


def load(location: Location, stat: Stat, kind: str) -> dict[str, Any]:
    """Read a document of this kind. Raises ValueError if it is not one."""
    if stat.size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES} bytes")
    try:
        content = json.loads(location.read())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict) or content.get("format") != f"tfrio-{kind}":
        raise ValueError(f"it is not a tfrio {kind}")
    if content.get("version") != VERSION:
        raise ValueError(f"its version, {content.get('version')!r}, needs a newer tfrio")
    return content


def is_set_file(name: object) -> bool:
    """Whether a name from a document is that of a shard or a sidecar, inside the set's folder."""
    if isinstance(name, str) and name.endswith(".parquet"):
        name = name.removeprefix(f"{naming.SIDECARS}/")
    return naming.is_plain_name(name)


def parse_shard(entry: Any) -> Shard:
    """A shard from JSON that cannot be trusted."""
    shard = Shard(**{name: entry[name] for name in Shard._fields if name in entry})
    if _RENAMED_SIDECAR in entry:
        shard = shard._replace(sidecar=entry[_RENAMED_SIDECAR])
    sidecar_is_inside = shard.sidecar is None or is_set_file(shard.sidecar)
    if not naming.is_plain_name(shard.name) or not sidecar_is_inside:
        raise ValueError(f"the shard {shard.name!r} is not inside the set's folder")
    if not all(type(number) is int and number >= 0 for number in (shard.size, shard.records)):
        raise ValueError(f"the size and count of {shard.name!r} must be whole numbers")
    return shard


def parse_manifest(content: Any) -> Manifest:
    """A manifest from JSON that cannot be trusted."""
    shards = [parse_shard(entry) for entry in content["shards"]]
    if not shards or len({shard.name for shard in shards}) != len(shards):
        raise ValueError("it must list at least one shard, and none twice")
    compression = content["compression"]
    if compression not in (None, "gzip", "zlib"):
        raise ValueError(f"the compression {compression!r} is unknown")
    for shard in shards:
        if shard.sidecar is not None and shard.sidecar not in naming.sidecar_names(shard.name):
            raise ValueError(f"{shard.sidecar!r} is not the sidecar of {shard.name!r}")
        if shard.records * 16 > shard.size * (1032 if compression else 1):
            raise ValueError(f"{shard.name!r} is too small for {shard.records} records")
    name, schema, complete = str(content["name"]), content["schema"], bool(content["complete"])
    return Manifest(name, shards, compression, schema, complete, content.get("job"))


def read_manifest(location: Location, stat: Stat) -> Manifest:
    """The manifest at this place."""
    try:
        return parse_manifest(load(location, stat, "manifest"))
    except (KeyError, TypeError, ValueError) as error:
        raise unreadable(location, error) from None


def unreadable(location: object, error: Exception) -> TfrioError:
    """The error for a manifest that cannot be used."""
    why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return TfrioError(
        f"cannot use the manifest {location}: {why}; pass manifest=False to read without it"
    )
