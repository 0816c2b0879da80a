"""`Origin`: the sets that a dataset was opened from, and what they remember."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tfrio.dataset import versions
from tfrio.schema.provenance import Provenance, SplitPart, merge_provenance
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord.shard import Shard


class Origin(NamedTuple):
    """Where a dataset's records come from. A view passes it on, and a write reads it."""

    stored: Provenance  # how the records in the files were chosen and ordered
    sets: tuple[tuple[Location, Manifest], ...]  # each set's folder, and its manifest when opened
    stated: frozenset[str] = frozenset()  # in `read(schema=)`, so the merge rule does not insist
    shards: tuple[list[Shard], ...] = ()  # those opened, by set; none if a file has no manifest
    splits: tuple[SplitPart, ...] = ()  # those that were made of the dataset since then
    is_thinned: bool = False  # records may be left out or reordered, other than by a split's key

    @property
    def provenance(self) -> Provenance:
        """How the dataset's own records were chosen and ordered."""
        provenance = self.stored
        if any(hole.is_inside for _, manifest in self.sets for hole in manifest.holes):
            provenance = provenance.with_gaps("thinned")
        for part in self.splits:
            provenance = provenance.with_split(part)
        return provenance

    def check_windows(self, by: Collection[str], across_files: bool) -> None:
        """Raise if a window that ends where `by` changes could join records that lay apart."""
        self.stored.check_consecutive(by)
        for _, manifest in self.sets:
            if manifest.is_joined and not across_files:
                raise ValueError(
                    f"the set {manifest.name!r} was compacted, so windows cannot end where its "
                    "files did; pass across_files=True, with by= if it holds several series"
                )
            for hole in manifest.holes:
                if (hole.is_inside or across_files) and not (hole.by and set(hole.by) <= set(by)):
                    cure = f"; if whole series went, pass by={list(hole.by)}" if hole.by else ""
                    raise ValueError(
                        f"records were deleted from the middle of the set {manifest.name!r}, so a "
                        f"window would join records that were not consecutive{cure}"
                    )

    def thinned(self) -> Origin:
        """Note that a view chooses among the records."""
        return self._replace(is_thinned=True)

    def with_split(self, part: SplitPart) -> Origin:
        """Note that a view is one part of a split."""
        return self._replace(splits=(*self.splits, part), is_thinned=self.is_thinned or not part.by)


def origin_of(found: Found, stated: Collection[str], file_column: str | None) -> Origin:
    """Gather what the files' sets remember. Raises if their splits disagree."""
    sets: dict[int, tuple[Location, Manifest]] = {}
    for file, manifest in zip(found.files, found.manifests):
        folder = file.location
        if manifest and id(manifest) not in sets and isinstance(folder, Location):
            for _ in range(len(manifest.partition_by) + 1):
                folder = folder.parent
            sets[id(manifest)] = folder, manifest
    filled = (manifest for _, manifest in sets.values() if manifest.records)
    provenance = merge_provenance((manifest.provenance for manifest in filled), stated)
    if file_column is not None:
        provenance = provenance.with_file_column(file_column, [file.name for file in found.files])
    shards = versions.shards_by_set(found)
    return Origin(provenance, tuple(sets.values()), frozenset(stated), shards)
