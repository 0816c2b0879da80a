"""The manifest: a set's shards, schema, appends and provenance.

Version 2 added `partition_by` and `appends`. The keys `provenance` and `earlier`, and an append's
`records` and `checksum`, are optional: a reader that ignores them still reads every record right.

Version 3 is written only once the shards' names no longer tell their order and their appends. It
adds `commit`, `deleted`, `runs`, `holes`, `is_joined` and an append's `is_mixed`.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfrio.errors import TfrioError
from tfrio.schema.provenance import Provenance
from tfrio.storage.sets import hive, naming
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.shard import Shard

VERSION = 3
MAX_DOCUMENT_BYTES = 64 << 20
_SURELY_FIT = 10_000  # shards
MANIFEST, INTENT = ".json", ".intent"
# A shard's entry has one of these keys in place of "sidecar", if that has not the usual name.
_RENAMED_SIDECAR = "renamed_sidecar"  # to avoid another set's
_NAMED_SIDECAR = "named_sidecar"  # by the user


class Append(NamedTuple):
    """One append that a set has had."""

    tag: str  # in the names of its shards
    id: str | None  # the user's
    records: int | None = None  # None in manifests from before this was recorded
    checksum: str | None = None  # of those records, whatever their order
    is_mixed: bool = False  # it was rewritten with others, so which records are its is not known


class Run(NamedTuple):
    """Consecutive records of a shard that came with one `append_id`, or with none."""

    id: str | None
    records: int


class Hole(NamedTuple):
    """A place where records were deleted from between others, which so were not neighbours."""

    by: tuple[str, ...]  # the features that chose them
    is_inside: bool  # a shard, and not only between two


class Earlier(NamedTuple):
    """What a manifest said of the features while its set had so many records, before an append."""

    records: int
    schema: Any
    complete: bool


class Manifest(NamedTuple):
    """One set of shards."""

    name: str
    shards: list[Shard]
    compression: str | None
    schema: Any
    complete: bool  # False if some records came already serialized, and may hold anything
    job: dict[str, Any]  # what resume compares
    partition_by: tuple[str, ...] = ()  # the features that name its shards' folders
    appends: tuple[Append, ...] = ()
    provenance: Provenance = Provenance()
    earlier: tuple[Earlier, ...] = ()
    commit: str | None = None  # of the latest replace, delete or compact
    deleted: tuple[Append, ...] = ()  # the appends that were rolled back, replaced or found dead
    runs: Mapping[str, tuple[Run, ...]] | None = None  # of the shards that those commits wrote
    holes: tuple[Hole, ...] = ()
    is_joined: bool = False  # whether shards were compacted

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def has_grown_or_changed(self) -> bool:
        """Whether the order of its shards may not be that of their names."""
        return bool(self.appends or self.commit)

    @property
    def format_version(self) -> int:
        """The lowest version that holds it, so that older releases read what they can."""
        return 3 if self.commit or any(append.is_mixed for append in self.appends) else 2

    def digest(self, shards: int) -> int:
        """Hash its first shards and its latest change. An append leaves that as it is."""
        return zlib.crc32(ascii([self.commit, *map(tuple, self.shards[:shards])]).encode())

    def runs_by_shard(self) -> dict[str, tuple[Run, ...]]:
        """Find which append each record of each shard came with."""
        ids = {append.tag[: naming.ID_DIGITS]: append.id for append in self.appends if append.id}
        found = {}
        for shard in self.shards:
            tag = naming.append_tag(shard.name) or "" if ids else ""
            found[shard.name] = (Run(ids.get(tag[: naming.ID_DIGITS]), shard.records),)
        return {**found, **(self.runs or {})}

    def append_like(self, tag: str) -> Append | None:
        """Find the append with this tag, or another attempt with the same `append_id`."""
        start = tag[: naming.ID_DIGITS]
        return next((append for append in self.appends if append.tag.startswith(start)), None)

    def part_of(self, tag: str) -> Manifest:
        """Return the manifest with only the shards that hold records of this append."""
        start, append = f"a{tag[: naming.ID_DIGITS]}", self.append_like(tag)
        runs = self.runs or {}

        def holds_it(shard: Shard) -> bool:
            if shard.name not in runs:
                return start in shard.name
            return any(append and run.id and run.id == append.id for run in runs[shard.name])

        return self._replace(shards=list(filter(holds_it, self.shards)))

    def to_json(self) -> dict[str, Any]:
        content = self._asdict() | {
            "shards": list(map(_shard_to_json, self.shards)),
            "appends": list(map(_append_to_json, self.appends)),
            "deleted": list(map(_append_to_json, self.deleted)),
            "provenance": self.provenance.to_json(),
        }
        for key in "earlier", "commit", "deleted", "runs", "holes", "is_joined":
            if not content[key]:
                del content[key]
        return document("manifest", self.format_version, **content)

    def check_size(self) -> None:
        """Raise now, while nothing has changed yet, if `dumps` would."""
        if len(self.shards) > _SURELY_FIT:
            self.dumps()

    def dumps(self) -> bytes:
        """Serialize the manifest. Raises if it is larger than a reader would accept."""
        data = dumps(self.to_json())
        if len(data) > MAX_DOCUMENT_BYTES:
            raise TfrioError(
                f"the set {self.name!r} would have {len(self.shards)} shards, too many for its "
                "manifest; write fewer and larger ones"
            )
        return data


def fields_of(kind: Any, entry: Any) -> dict[str, Any]:
    """Pick a named tuple's fields from a JSON object, to which a later release may have added."""
    return {name: entry[name] for name in kind._fields if name in entry}


def _append_to_json(append: Append) -> dict[str, object]:
    return {key: value for key, value in append._asdict().items() if value is not False}


def _parse_appends(entries: Any) -> tuple[Append, ...]:
    appends = tuple(Append(**fields_of(Append, entry)) for entry in entries)
    if not all(naming.is_append_tag(append.tag) for append in appends):
        raise ValueError("the tag of an append is malformed")
    return appends


def _parse_runs(content: Any, shards: list[Shard]) -> dict[str, tuple[Run, ...]]:
    runs = {name: tuple(Run(*run) for run in listed) for name, listed in dict(content).items()}
    records = {shard.name: shard.records for shard in shards}
    for name, listed in runs.items():
        counts = [run.records for run in listed]
        if not all(type(n) is int and n >= 0 for n in counts) or sum(counts) != records.get(name):
            raise ValueError(f"the runs of {name!r} are not its records")
    return runs


def _shard_to_json(shard: Shard) -> dict[str, object]:
    entry: dict[str, object] = dict(zip(Shard._fields[:-1], shard))
    if shard.sidecar is None:
        return entry
    if shard.sidecar == naming.sidecar_name(shard.name):
        return entry | {"sidecar": shard.sidecar}
    is_ours = shard.sidecar in naming.sidecar_names(shard.name)
    return entry | {_RENAMED_SIDECAR if is_ours else _NAMED_SIDECAR: shard.sidecar}


def document(kind: str, version: int = 1, **content: Any) -> dict[str, Any]:
    """Add a format name and a version to some content."""
    return {"format": f"tfrio-{kind}", "version": version, **content}


def dumps(content: Any) -> bytes:
    """Serialize a document."""
    return json.dumps(content, allow_nan=False).encode() + b"\n"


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
    if content.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"its version, {content.get('version')!r}, needs a newer tfrio")
    return content


def is_set_file(name: object) -> bool:
    """Return whether a stored name can be a shard's or a sidecar's inside the set's folder."""
    return _is_shard_path(name) or naming.is_parquet_path(name)


def _is_shard_path(path: object) -> bool:
    if not isinstance(path, str) or "/" not in path:
        return naming.is_plain_name(path)
    parts = path.split("/")
    return all(map(naming.is_plain_name, parts)) and all(map(hive.is_partition, parts[:-1]))


def parse_shard(entry: Any) -> Shard:
    """Parse and check a shard's entry."""
    shard = Shard(**fields_of(Shard, entry))
    if _NAMED_SIDECAR in entry or _RENAMED_SIDECAR in entry:
        shard = shard._replace(sidecar=entry.get(_NAMED_SIDECAR, entry.get(_RENAMED_SIDECAR)))
    is_inside = naming.is_parquet_path if _NAMED_SIDECAR in entry else is_set_file
    sidecar_is_inside = shard.sidecar is None or is_inside(shard.sidecar)
    if not _is_shard_path(shard.name) or not sidecar_is_inside:
        raise ValueError(f"the shard {shard.name!r} is not inside the set's folder")
    if not all(type(number) is int and number >= 0 for number in (shard.size, shard.records)):
        raise ValueError(f"the size and count of {shard.name!r} must be whole numbers")
    return shard


def parse_manifest(content: Any, is_addition: bool = False) -> Manifest:
    """Parse and check a manifest. One that describes only an append may have no shards."""
    shards = [parse_shard(entry) for entry in content["shards"]]
    partition_by = tuple(map(str, content.get("partition_by", ())))
    appends = _parse_appends(content.get("appends", ()))
    has_twins = len({shard.name for shard in shards}) != len(shards)
    if has_twins or not (shards or (is_addition and appends)):
        raise ValueError("it must list at least one shard, and none twice")
    compression = content["compression"]
    if compression not in (None, "gzip", "zlib"):
        raise ValueError(f"the compression {compression!r} is unknown")
    for shard, entry in zip(shards, content["shards"]):
        if shard.name.count("/") != len(partition_by):
            raise ValueError(f"the shard {shard.name!r} is not inside the set's folder")
        if shard.sidecar is not None and not (
            shard.sidecar.startswith(naming.partition_of(shard.name))
            if _NAMED_SIDECAR in entry
            else shard.sidecar == naming.sidecar_name(shard.name)
            or shard.sidecar in naming.sidecar_names(shard.name)
        ):
            raise ValueError(f"{shard.sidecar!r} is not the sidecar of {shard.name!r}")
        if shard.records * 16 > shard.size * (1032 if compression else 1):
            raise ValueError(f"{shard.name!r} is too small for {shard.records} records")
    return Manifest(
        str(content["name"]),
        shards,
        compression,
        content["schema"],
        bool(content["complete"]),
        job if isinstance(job := content.get("job"), dict) else {},
        partition_by,
        appends,
        Provenance.from_json(content.get("provenance", {})),
        tuple(Earlier(int(n), s, bool(c)) for n, s, c in content.get("earlier", ())),
        content.get("commit"),
        _parse_appends(content.get("deleted", ())),
        _parse_runs(content["runs"], shards) if "runs" in content else None,
        tuple(Hole(tuple(map(str, by)), bool(inside)) for by, inside in content.get("holes", ())),
        bool(content.get("is_joined")),
    )


def read_manifest(location: Location, stat: Stat) -> Manifest:
    """Read a manifest. Raises TfrioError if it cannot be used."""
    try:
        return parse_manifest(load(location, stat, "manifest"))
    except (KeyError, TypeError, ValueError) as error:
        raise unreadable(location, error) from None


def unreadable(location: object, error: Exception) -> TfrioError:
    """Make the error for a manifest that cannot be used."""
    why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    problem = f"cannot use the manifest {location}: {why}"
    return TfrioError(f"{problem}; pass manifest=False to read without it").stating(problem)
