"""`read(folder, split=)`: the files, features and counts that a TFDS folder's metadata gives."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.errors import CorruptRecordError, SchemaError, TfrioError, warn
from tfrio.formats.tfds import features, splits
from tfrio.formats.tfds.documents import (
    FEATURES,
    INFO,
    LABELS,
    read_document,
    read_text,
    understood,
)
from tfrio.formats.tfds.layouts import Layout
from tfrio.formats.tfds.splits import SplitInfo
from tfrio.reading.files import DataFile
from tfrio.schema.feature import Feature, Schema, covers, schema_from_json
from tfrio.schema.ragged import Array
from tfrio.storage.documents import Document
from tfrio.storage.sets import naming
from tfrio.storage.sets.find.search import Found, as_list, discover
from tfrio.storage.sets.listings import Folder
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import Locator, is_open_file, natural_key


@dataclasses.dataclass(frozen=True)
class Ranges:
    """A `Selector` of some runs of records, one after another."""

    ranges: tuple[range, ...]

    def positions(self, count_to: Callable[[float], int]) -> Array | range:
        """See `Selector`."""
        count_to(np.inf)
        if len(self.ranges) == 1:
            return self.ranges[0]
        return np.concatenate([np.arange(each.start, each.stop) for each in self.ranges])


class Described(NamedTuple):
    """The features in `features.json`."""

    schema: Schema
    complete: bool  # False if some come as they are stored, and so have to be inferred
    layouts: dict[str, Layout]  # of those that are not stored as tfrio would store them


class TfdsSplit:
    """The records that `split=` names.

    Attributes:
        found: The files that hold any of them.
        selector: Which records of those files they are, or None for all.
    """

    def __init__(
        self,
        paths: object,
        split: str,
        use_manifests: bool,
        skip_damage: bool,
        storage_options: Mapping[str, object] | None,
    ) -> None:
        if not isinstance(split, str):
            raise TypeError(
                f"split must be text such as 'train', not {split!r}; to divide a dataset by "
                "fractions, use its method split"
            )
        path, *others = as_list(paths)
        if others or is_open_file(path, "read"):
            raise ValueError("with split=, give one TFDS folder")
        self._folder = folder = Locator(storage_options)(path)
        info = read_document(folder / INFO)
        if info is None:
            raise FileNotFoundError(_no_metadata(folder))
        with understood(folder / INFO):
            self._splits = splits.parse_splits(info)
        self._shards: list[tuple[str, int]] = []  # each file's split, and its number there
        self.selector = self._choose(splits.parse_slices(str(split), self._splits))
        if not self._shards:
            raise TfrioError(f"{folder / INFO} lists no files for {split!r}")
        if skip_damage and self.selector is not None:
            raise ValueError(
                "on_corrupt='skip' moves the records after any damage, so it cannot be used with "
                "a slice that cuts a shard; read the whole split, or whole shards"
            )
        self._drop_missing(skip_damage)
        self.found = discover(self._places(), use_manifests, storage_options)
        if not skip_damage:
            self._compare_with_manifests()

    def _choose(self, slices: Sequence[splits.Slice]) -> Ranges | None:
        ranges: list[range] = []
        total = 0
        for name, start, stop in slices:
            first, lengths = 0, self._splits[name].lengths
            is_whole = stop - start == sum(lengths)
            for number, length in enumerate(lengths):
                low, high = max(start - first, 0), min(stop - first, length)
                if low < high or is_whole:
                    self._shards.append((name, number))
                    joins = ranges and ranges[-1].stop == total + low
                    ranges.append(range(ranges.pop().start if joins else total + low, total + high))
                    total += length
                first += length
        if not self._shards:  # a dataset has a file, even if it has no records
            self._shards = [(name, 0) for name, _, _ in slices if self._splits[name].files][:1]
            return Ranges((range(0),))
        return None if ranges == [range(total)] else Ranges(tuple(ranges))

    def _places(self) -> list[Location]:
        return [self._folder / self._splits[name].files[number] for name, number in self._shards]

    def _drop_missing(self, skip_damage: bool) -> None:
        places, wanted = self._places(), dict[Location, list[str]]()
        for place in places:
            wanted.setdefault(place.parent, []).append(place.name)
        present = {folder: Folder(folder).look_up(names) for folder, names in wanted.items()}
        kept = [place.name in present[place.parent] for place in places]
        for place in (place for place, is_kept in zip(places, kept) if not is_kept):
            message = f"{place} is missing, but {INFO} lists it"
            if not (skip_damage and any(kept)):
                raise CorruptRecordError(message, str(place), 0, 0)
            warn(message)
        self._shards = [shard for shard, is_kept in zip(self._shards, kept) if is_kept]

    def _compare_with_manifests(self) -> None:
        """Shards that tfrio wrote are known without reading them."""
        for (name, number), file, manifest in zip(
            self._shards, self.found.files, self.found.manifests, strict=True
        ):
            lengths = self._splits[name].lengths
            if file.expected is not None and file.expected.records != lengths[number]:
                raise _miscounted(file.name, lengths[number], file.expected.records)
            if manifest is not None and len(manifest.shards) > len(lengths):
                raise CorruptRecordError(
                    f"{file.name} is one of {len(manifest.shards)} shards, but {INFO} lists "
                    f"{len(lengths)}; write the split again with tfds=",
                    file.name,
                )

    def state_counts(self, files: Sequence[DataFile]) -> None:
        """Tell each file how many records it must have."""
        sizes: dict[str, dict[int, int]] = {}
        for (name, number), file in zip(self._shards, files, strict=True):
            sizes.setdefault(name, {})[number] = file.size
        trusted = {name: _adds_up(self._splits[name], sizes[name]) for name in sizes}
        for name in (name for name in trusted if not trusted[name]):
            warn(
                f"the files of the split {name!r} in {self._folder} do not have the size that "
                f"{INFO} gives, so records may be missing; len() counts them, and fails if so"
            )
        for (name, number), file in zip(self._shards, files):
            file.expect(self._splits[name].lengths[number], INFO, trusted[name])

    def described(self, columns: Sequence[str] | None) -> Described | None:
        """None if tfrio wrote the metadata, since then its manifests say the same and more."""
        folder = self._folder
        document = read_document(folder / FEATURES)
        if document is None:
            warn(f"{folder} has no {FEATURES}, so the features come as they are stored")
            return Described(_labels_alone(folder), False, {})
        manifests = {id(manifest): manifest for manifest in self.found.manifests}.values()
        if all(manifest and self._follows(manifest, document) for manifest in manifests):
            return None
        with understood(folder / FEATURES):
            layouts, unknown = features.parse_features(document, lambda n: read_text(folder / n))
        for name, why in unknown.items():
            if columns is None or any(covers(c, name) or covers(name, c) for c in columns):
                warn(f"the feature {name!r} of {folder} comes as it is stored: {why}")
        schema = Schema({name: layout.feature for name, layout in layouts.items()})
        return Described(schema, not unknown, {n: v for n, v in layouts.items() if not v.is_plain})

    def _follows(self, manifest: Manifest, document: Document) -> bool:
        """Whether the metadata is just what tfrio would write for this manifest."""
        try:
            ours = features.describe(schema_from_json(manifest.schema))
        except SchemaError:
            return False
        labels = ours.labels.items()
        return ours.document == document and all(
            read_text(self._folder / n) == t for n, t in labels
        )


def _adds_up(split: SplitInfo, sizes: Mapping[int, int]) -> bool:
    """False if the files' sizes show that the counts may be wrong."""
    if any(size < splits.FRAMING_BYTES * split.lengths[n] for n, size in sizes.items()):
        return False
    if not split.num_bytes or len(sizes) < len(split.files):
        return True
    return sum(sizes.values()) - split.num_bytes in (0, splits.FRAMING_BYTES * sum(split.lengths))


def _miscounted(file: str, listed: int, found: int) -> CorruptRecordError:
    return CorruptRecordError(f"{file} has {found} records, but {INFO} says {listed}", file, found)


def _labels_alone(folder: Location) -> Schema:
    """The class names in a folder from before `features.json`, where a file's name is enough."""
    names = [name.removesuffix(LABELS) for name in _listing(folder) if name.endswith(LABELS)]
    texts = {name: read_text(folder / (name + LABELS)) for name in names if name.isidentifier()}
    return Schema({n: Feature(class_names=features.class_names(t)) for n, t in texts.items() if t})


def _listing(folder: Location) -> list[str]:
    try:
        return sorted(folder.list(), key=natural_key)
    except OSError:  # not every store can be listed
        return []


def _no_metadata(folder: Location) -> str:
    inner = [folder / name for name in _listing(folder)[-20:]]
    near = next((place for place in [*inner[::-1], folder.parent] if _has_info(place)), None)
    hint = "" if near is None else f"; {near} has one"
    return f"split= needs a TFDS folder, but there is no {INFO} in {folder}{hint}"


def _has_info(folder: Location) -> bool:
    try:
        return (folder / INFO).stat() is not None
    except OSError:
        return False


def discover_any_splits(
    paths: object, use_manifests: bool, storage_options: Mapping[str, object] | None
) -> Found:
    """As `discover`, but with a warning if a folder or a glob mixes the splits of a TFDS folder."""
    if not isinstance(paths, str | os.PathLike):
        return discover(paths, use_manifests, storage_options)
    try:
        found = discover(paths, use_manifests, storage_options)
    except TfrioError:  # the splits of a folder are different sets
        if len(_listed_splits(Locator(storage_options)(paths))) < 2:
            raise
        found = TfdsSplit(paths, "all", use_manifests, False, storage_options).found
    places = [file.location for file in found.files if isinstance(file.location, Location)]
    names = {place.name for place in places}
    if len({(naming.set_of(name) or (name,))[0] for name in names}) > 1:
        folder = places[0].parent
        mixed = [n for n, split in _listed_splits(folder).items() if names & set(split.files)]
        if len(mixed) > 1:
            warn(
                f"{folder} is a TFDS dataset, and its splits {', '.join(map(repr, mixed))} are "
                f"read together; pass split={mixed[0]!r} for one of them, or split='all'"
            )
    return found


def _listed_splits(folder: Location) -> dict[str, SplitInfo]:
    """Empty for bad metadata too, since it was not asked for."""
    try:
        with understood(folder):
            return splits.parse_splits(read_document(folder / INFO) or {})
    except (TfrioError, OSError):
        return {}
