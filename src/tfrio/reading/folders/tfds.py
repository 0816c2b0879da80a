"""Read a TFDS folder: take the files, features and counts from its metadata."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.errors import CorruptRecordError, SchemaError, TfrioError, warn
from tfrio.formats.tfds import features, metadata
from tfrio.formats.tfds.describe import describe
from tfrio.formats.tfds.metadata import FEATURES, INFO, LABELS, read_document, read_text, understood
from tfrio.reading.decoding.resolver import Resolver
from tfrio.reading.files import DataFile
from tfrio.schema.feature import Feature, Schema, covers, schema_from_json
from tfrio.schema.ragged import Array
from tfrio.storage.documents import Document
from tfrio.storage.sets.find.classify import is_named_like_records
from tfrio.storage.sets.find.search import Found, as_list, discover
from tfrio.storage.sets.listings import Folder, stat_or_denial
from tfrio.storage.sets.manifest import MAX_DOCUMENT_BYTES, Manifest
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.paths import Locator, is_open_file, natural_key

_STALE = "write the split again with tfds=, or read the set by its name"


@dataclasses.dataclass(frozen=True)
class Ranges:
    """Selects ranges of records, one after another. Saved states hold its repr."""

    ranges: tuple[range, ...]

    def positions(self, count_to: Callable[[float], int]) -> Array | range:
        """Return the numbers of the records."""
        count_to(np.inf)
        if len(self.ranges) == 1:
            return self.ranges[0]
        return np.concatenate([np.arange(each.start, each.stop) for each in self.ranges])

    def identity(self) -> object:
        """Return JSON that a saved state must agree on."""
        return [[each.start, each.stop] for each in self.ranges]


def find_files(
    paths: object,
    split: str | None,
    use_manifests: bool,
    skip_damage: bool,
    storage_options: Mapping[str, object] | None,
) -> tuple[Found, TfdsSplit | None]:
    """Find the files of `read`: by a TFDS folder's metadata if the path is one."""
    if not isinstance(split, str | None):
        raise TypeError(
            f"split must be text such as 'train', not {split!r}; to divide a dataset by "
            "fractions, use its method split"
        )
    locate = Locator(storage_options)
    places = [path if is_open_file(path, "read") else locate(path) for path in as_list(paths)]
    folder = places[0] if len(places) == 1 and isinstance(places[0], Location) else None
    if folder is not None and (split is not None or _is_tfds(folder)):
        tfds = TfdsSplit(folder, split, use_manifests, skip_damage)
        return tfds.found, tfds
    if split is not None:
        raise ValueError("with split=, give one TFDS folder")
    found = discover(places, use_manifests, None)
    bare = (file.location for file in found.files if file.expected is None and places[1:])
    folders = {place.parent for place in bare if isinstance(place, Location)}
    for place in places:
        if isinstance(place, Location) and place in folders and _is_tfds(place):
            raise ValueError(
                f"{place} is a TFDS folder, whose metadata describes it alone; read each folder "
                "by itself, and join the datasets with tfrio.mix or tfrio.write"
            )
    return found, None


def _is_tfds(folder: Location) -> bool:
    """Check for TFDS's own metadata. Hugging Face, for one, has a file of the same name."""
    if is_named_like_records(folder.name) or "*" in folder.path or "?" in folder.path:
        return False
    stat = stat_or_denial(folder / INFO)
    is_small = isinstance(stat, Stat) and not stat.is_folder and stat.size <= MAX_DOCUMENT_BYTES
    return is_small and b'"shardLengths"' in (folder / INFO).read()


class _Shard(NamedTuple):
    split: str
    file: str
    records: int


class TfdsSplit:
    """Finds the files that `split=` names, and a `selector` unless it wants all their records."""

    def __init__(
        self, folder: Location, split: str | None, use_manifests: bool, skip_damage: bool
    ) -> None:
        self._folder = folder
        info = read_document(folder / INFO)
        if info is None:
            raise _no_metadata(folder)
        with understood(folder / INFO):
            self._splits = metadata.parse_splits(info)
        split = self._only_split() if split is None else split
        self._shards: list[_Shard] = []
        self.selector = self._choose(metadata.parse_slices(str(split), self._splits))
        if not self._shards:
            raise TfrioError(f"{folder / INFO} lists no files for {split!r}")
        if skip_damage and self.selector is not None:
            raise ValueError(
                "on_corrupt='skip' moves the records after any damage, so it cannot be used with "
                "a slice that cuts a shard; read the whole split, or whole shards"
            )
        present = Folder(folder).find([shard.file for shard in self._shards])
        gone = [str(folder / shard.file) for shard in self._shards if shard.file not in present]
        errors = [CorruptRecordError(f"{p} is missing, but {INFO} lists it", p, 0, 0) for p in gone]
        self._shards = [shard for shard in self._shards if shard.file in present]
        if not self._shards:
            raise errors[0]
        self.found = discover([folder / shard.file for shard in self._shards], use_manifests, None)
        self.found.missing.extend(errors)
        if not skip_damage:
            self._compare_with_manifests()

    def _only_split(self) -> str:
        """Return the one split that has files here, as people often copy just one."""
        names = [name for name, split in self._splits.items() if split.files]
        present = Folder(self._folder).find([f for name in names for f in self._splits[name].files])
        names = [name for name in names if present.keys() & set(self._splits[name].files)] or names
        if len(names) > 1:
            raise ValueError(
                f"{self._folder} is a TFDS dataset with the splits {', '.join(map(repr, names))}; "
                f"choose with split=, which takes a name such as {names[0]!r}, or 'all'"
            )
        return names[0] if names else "all"

    def _shards_of(self, name: str) -> list[_Shard]:
        split = self._splits[name]
        return [_Shard(name, *pair) for pair in zip(split.files, split.lengths)]

    def _choose(self, slices: Sequence[metadata.Slice]) -> Ranges | None:
        """List the shards that the slices touch, and return the ranges of their records."""
        ranges: list[range] = []
        total = 0
        for name, start, stop in slices:
            first, is_whole = 0, stop - start == sum(self._splits[name].lengths)
            for shard in self._shards_of(name):
                low, high = max(start - first, 0), min(stop - first, shard.records)
                if low < high or is_whole:
                    self._shards.append(shard)
                    joins = ranges and ranges[-1].stop == total + low
                    ranges.append(range(ranges.pop().start if joins else total + low, total + high))
                    total += shard.records
                first += shard.records
        if not self._shards:  # a dataset has a file, even if it has no records
            self._shards = [shard for name, _, _ in slices for shard in self._shards_of(name)][:1]
            return Ranges((range(0),))
        return None if ranges == [range(total)] else Ranges(tuple(ranges))

    def _compare_with_manifests(self) -> None:
        """Check the counts of shards that tfrio wrote, which needs no reading."""
        found = self.found
        for shard, file, manifest in zip(self._shards, found.files, found.manifests, strict=True):
            if file.expected and (count := file.expected.records) != shard.records:
                problem = f"has {count} records, but {INFO} says {shard.records}"
                raise CorruptRecordError(f"{file.name} {problem}; {_STALE}", file.name, count)
            if manifest and len(manifest.shards) > (listed := len(self._splits[shard.split].files)):
                problem = f"is one of {len(manifest.shards)} shards, but {INFO} lists {listed}"
                raise CorruptRecordError(f"{file.name} {problem}; {_STALE}", file.name)

    def state_counts(self, files: Sequence[DataFile]) -> None:
        """Tell each file how many records it must have."""
        pairs = list(zip(self._shards, files, strict=True))
        for name in dict.fromkeys(shard.split for shard in self._shards):
            own = [(shard, file) for shard, file in pairs if shard.split == name]
            if not (is_trusted := _adds_up(self._splits[name], {s: f.size for s, f in own})):
                warn(
                    f"the files of the split {name!r} in {self._folder} do not have the size that "
                    f"{INFO} gives, so records may be missing; len() counts them, and fails if so"
                )
            for shard, file in own:
                file.expect(shard.records, INFO, is_trusted)

    def resolver(
        self, stated: Schema, columns: tuple[str, ...] | None, file_column: str | None
    ) -> Resolver | None:
        """Parse `features.json`. Return None if tfrio wrote it, as its manifests say more."""
        folder = self._folder
        document = read_document(folder / FEATURES)
        if document is None:
            warn(f"{folder} has no {FEATURES}, so the features come as they are stored")
            return Resolver([_labels(folder)], False, stated, columns, (), file_column, layouts={})
        manifests = {id(manifest): manifest for manifest in self.found.manifests}.values()
        if all(manifest and self._is_ours(manifest, document) for manifest in manifests):
            return None
        with understood(folder / FEATURES):
            layouts, unknown = features.parse_features(document, lambda n: read_text(folder / n))
        for name, why in unknown.items():
            if columns is None or any(covers(c, name) or covers(name, c) for c in columns):
                warn(f"the feature {name!r} of {folder} comes as it is stored: {why}")
        schema = Schema({name: layout.feature for name, layout in layouts.items()})
        if columns is None and "" not in unknown:  # as in TFDS, keys that it lacks are not read
            columns = tuple(dict.fromkeys([*layouts, *unknown, *stated]))
        layouts = {name: layout for name, layout in layouts.items() if not layout.is_plain}
        return Resolver([schema], not unknown, stated, columns, (), file_column, layouts=layouts)

    def _is_ours(self, manifest: Manifest, document: Document) -> bool:
        """Return whether the metadata is just what tfrio would write for this manifest."""
        for episodes in True, False:  # 0.2.0 declared steps like any other group
            with contextlib.suppress(SchemaError):
                ours = describe(schema_from_json(manifest.schema), episodes)
                if document == ours.document:
                    return all(read_text(self._folder / n) == t for n, t in ours.labels.items())
        return False


def _adds_up(split: metadata.SplitInfo, sizes: Mapping[_Shard, int]) -> bool:
    """Return False if the files' sizes show that the counts may be wrong."""
    if any(size < metadata.FRAMING_BYTES * shard.records for shard, size in sizes.items()):
        return False
    if not split.num_bytes or len(sizes) < len(split.files):
        return True
    return sum(sizes.values()) - split.num_bytes in (0, metadata.FRAMING_BYTES * sum(split.lengths))


def _labels(folder: Location) -> Schema:
    """Read the class names in a folder from before `features.json`."""
    names = [name.removesuffix(LABELS) for name in _listing(folder) if name.endswith(LABELS)]
    texts = {name: read_text(folder / (name + LABELS)) for name in names if name.isidentifier()}
    return Schema({n: Feature(class_names=features.class_names(t)) for n, t in texts.items() if t})


def _listing(folder: Location) -> list[str]:
    try:
        return sorted(folder.list(), key=natural_key)
    except OSError:  # not every store can be listed
        return []


def _no_metadata(folder: Location) -> FileNotFoundError:
    """Make the error for a wrong folder, which names the right one if that is next to it."""
    inner = [folder / name for name in _listing(folder)[-20:]]
    near = next(filter(_is_tfds, [*inner[::-1], folder.parent]), None)
    hint = "" if near is None else f"; {near} has one"
    return FileNotFoundError(
        f"split= needs a TFDS folder, but there is no {INFO} in {folder}{hint}"
    )
