"""Name the state of a set, find an earlier state among its shards, and list its appends.

A version is `<records>-<CRC of their checksums, in order>`. The manifest's fingerprints give it,
and it does not depend on how records are cut into files. With several sets, each has its count.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfrio._core import framing
from tfrio.errors import TfrioError
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.tfrecord.shard import Shard

_MOST_COUNTS = 8  # more sets than this have one count, so that a version stays short


class Appended(NamedTuple):
    """An `append_id`, and how many of its records the set has: None if that is no longer known."""

    id: str
    num_records: int | None


def shards_by_set(found: Found) -> tuple[list[Shard], ...]:
    """Group the files' shards by set. Return nothing if a file has no manifest."""
    shards = [file.expected for file in found.files if file.expected]
    if len(shards) < len(found.files):
        return ()
    groups = itertools.groupby(zip(shards, found.manifests), lambda pair: id(pair[1]))
    sets = tuple([shard for shard, _ in group] for _, group in groups)
    return sets if len(sets) <= _MOST_COUNTS else (shards,)


def version_of(sets: Sequence[Sequence[Shard]]) -> str | None:
    """Return the version of these shards."""
    crc = 0
    for shard in itertools.chain(*sets):
        crc = framing.joined_crc(crc, int(shard.fingerprint[-8:], 16), 4 * shard.records)
    counts = [str(sum(shard.records for shard in shards)) for shards in sets]
    return "-".join([*counts, f"{crc:08x}"]) if sets else None


def as_of(found: Found, version: object) -> Found:
    """Leave out the shards and features that were appended after a version."""
    if not isinstance(version, str) or not re.fullmatch("([0-9]{1,19}-)+[0-9a-f]{8}", version):
        raise ValueError(f"version must be an earlier Dataset.version, not {version!r}")
    sets = shards_by_set(found)
    if not sets:
        raise TfrioError("only files that a manifest lists have a version")
    then, kept, first = [], list[int](), 0
    for shards, count in zip(sets, version.split("-")[:-1]):
        ends = list(itertools.accumulate(shard.records for shard in shards))
        then.append(shards[: max(bisect.bisect_right(ends, int(count)), 1)])
        kept += range(first, first + len(then[-1]))
        first += len(shards)
    if version_of(then) != version:
        if found.missing:
            raise found.missing[0]
        raise TfrioError(
            f"the version {version} cannot be read, and the data is now at {version_of(sets)}: its "
            "records were replaced, deleted or compacted since, or it is that of other data. Old "
            "files are not kept"
        )
    if len(kept) == len(found.files):
        return found
    last = {id(found.manifests[number]): number for number in kept}
    manifests = {
        key: _up_to(found.manifests[n], found.files[n].expected) for key, n in last.items()
    }
    return found._replace(
        files=[found.files[number] for number in kept],
        manifests=[manifests[id(found.manifests[number])] for number in kept],
        partitions=[found.partitions[number] for number in kept],
        missing=[],  # the version shows that they came later
    )


def _up_to(manifest: Manifest | None, last: Shard | None) -> Manifest:
    """Return a manifest as it was when this was its last shard."""
    assert manifest is not None and last is not None
    then = manifest._replace(shards=manifest.shards[: manifest.shards.index(last) + 1])
    for earlier in reversed(manifest.earlier):
        if earlier.records >= then.records:
            then = then._replace(schema=earlier.schema, complete=earlier.complete)
    later = {each.id for each in appends_of([manifest]) if each.num_records}
    later -= {each.id for each in appends_of([then]) if each.num_records}
    return then._replace(appends=tuple(each for each in then.appends if each.id not in later))


def appends_of(manifests: Iterable[Manifest]) -> list[Appended]:
    """Count the records of each `append_id` in these sets."""
    counts: dict[str, int] = {}
    mixed = set()
    for manifest in manifests:
        for append in manifest.appends:
            if append.id:
                counts.setdefault(append.id, 0)
            if append.is_mixed:
                mixed.add(append.id)
        runs = manifest.runs_by_shard()
        for run in (run for shard in manifest.shards for run in runs[shard.name]):
            if run.id in counts:
                counts[run.id] += run.records
    return [Appended(name, None if name in mixed else count) for name, count in counts.items()]
