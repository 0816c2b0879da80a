"""Work out what a replace, a delete or a compaction makes of a set, and stage the new shards.

A shard that is rewritten keeps its name and its place, and its records are copied as bytes.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfrio.errors import SchemaError, TfrioError
from tfrio.formats.tfds.metadata import INFO
from tfrio.parallel import Threads, thread_map
from tfrio.progress import Progress
from tfrio.schema.ragged import Array
from tfrio.storage.sets import hive
from tfrio.storage.sets.commit.attempts import conflict
from tfrio.storage.sets.commit.change import Edit
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Staged
from tfrio.storage.sets.manifest import Hole, Manifest, Run
from tfrio.storage.sets.naming import partition_of
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.tfrecord.deflate import DEFAULT_LEVEL
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.destination import split_names, warn_of_glob
from tfrio.writing.options import Options
from tfrio.writing.sinks.base import Rows
from tfrio.writing.sinks.shards import (
    UPLOADS_AT_ONCE,
    ShardRules,
    ShardSink,
    no_rows,
    stored_rows,
    stored_sidecar,
)

Result = TypeVar("Result")
# The shards that may lose records: True if all go, and False if they must be looked at.
Chosen: TypeAlias = dict[Shard, bool]


class _New(NamedTuple):
    """A shard that a change writes. In a dry run it has no receipt."""

    shard: Shard
    runs: tuple[Run, ...]
    receipt: Receipt | None


def _counts(runs: Iterable[Run]) -> collections.Counter[str | None]:
    counts = collections.Counter[str | None]()
    for run in runs:
        counts[run.id] += run.records
    return counts


def _named_as(model: Shard, new: _New) -> _New:
    return new._replace(shard=new.shard._replace(name=model.name, sidecar=model.sidecar))


class Editor:
    """Edits one set. Call `remove`, `join` or `add`, and then `finish`.

    Args:
        manifest: The set's, with the features that a replace adds.
    """

    def __init__(
        self, output: Output, manifest: Manifest, options: Options, dry_run: bool = False
    ) -> None:
        self._output, self._manifest, self._options = output, manifest, options
        self._dry_run = dry_run
        _refuse_tfds(output, manifest)
        self._shards, self._runs = manifest.shards, manifest.runs_by_shard()
        self._swaps: dict[str, list[_New]] = {}  # what takes the place of each shard that goes
        self._deleted = 0
        self.lost: dict[str, set[str | None]] = {}  # by folder, the appends that lose records
        self._stretches: dict[str, str] = {}  # by shard: "kxk" is kept, deleted and kept records
        self._added: list[_New] = []
        self._last: list[_New] = []  # those that take no shard's place

    def choose(self, staged: Sequence[Receipt] = ()) -> Chosen:
        """Choose by the options' `where` and `append_id`. A set that is new has only `staged`."""
        where, append_id = self._options.where, self._options.append_id
        if any(append.id == append_id and append.is_mixed for append in self._manifest.appends):
            raise TfrioError(
                f"{self._output.target} has had the append {append_id!r} rewritten together with "
                "others, so which records are its own is no longer known; choose them with where="
            )
        answers: Sequence[bool | None] = [True] * len(self._shards)
        if where is not None:
            from tfrio.writing.where import Where

            folder = self._output.folder if self._shards else self._output.staging.folder
            shards = self._shards or [receipt.shard for receipt in staged]
            self._where = Where(where, folder, self._manifest._replace(shards=shards))
            answers = self._where.by_folder(self._shards)
        chosen = {}
        for shard, answer in zip(self._shards, answers):
            if answer is not False and any(runs := self._chosen_runs(shard)):
                chosen[shard] = bool(answer) and all(runs)
        return chosen

    def _chosen_runs(self, shard: Shard) -> list[bool]:
        return [self._options.append_id in (None, run.id) for run in self._runs[shard.name]]

    def _mask(self, shard: Shard) -> Array:
        """Return True for each record that is to go."""
        mask = np.repeat(self._chosen_runs(shard), [run.records for run in self._runs[shard.name]])
        if self._options.where is not None:
            mask &= self._where.mask(self._output.folder, shard)
        return mask

    def as_opened(self, chosen: Chosen, folders: set[str]) -> Chosen:
        """Keep a replace from undoing a commit that has landed since it began.

        What was only appended stays. If any other new shard would lose records, the replace fails.

        Args:
            folders: Those that it has rows for.
        """
        output, now = self._output, self._manifest
        opened = output.opened or now._replace(shards=[], commit=None)
        known = set(opened.shards)
        only_grew = opened.digest(len(known)) == now.digest(len(known))
        # Rows that were read from the set itself may be those that were deleted since.
        if output.original and folders & {partition_of(s.name) for s in known - set(now.shards)}:
            raise conflict(output)
        for shard in chosen.keys() - known if self._options.append_id or not only_grew else ():
            if chosen[shard] or self._mask(shard).any():
                raise conflict(output)
        return {shard: is_whole for shard, is_whole in chosen.items() if shard in known}

    def remove(self, chosen: Chosen) -> None:
        """Take out the chosen records."""

        def without(group: list[Shard]) -> list[_New] | None:
            kept = np.zeros(0, bool) if chosen[group[0]] else ~self._mask(group[0])
            if kept.all() and not chosen[group[0]]:
                return None
            edges = kept[np.flatnonzero(np.diff(kept, prepend=~kept[:1]))[:4]]
            stretches = "".join("k" if is_kept else "x" for is_kept in edges)
            self._stretches[group[0].name] = stretches or "x"
            return [self._copy(group, kept)] if kept.any() else []

        for shard, left in zip(chosen, self._each(without, [[s] for s in chosen], "Deleting")):
            if left is not None:
                self._swaps[shard.name] = left
                before = _counts(self._runs[shard.name])
                after = _counts(run for new in left for run in new.runs)
                self.lost.setdefault(self._scope(shard), set()).update(before - after)
                self._deleted += shard.records - sum(new.shard.records for new in left)
        if self._options.append_id and self._options.where is None:
            appends = self._manifest.appends
            gone = tuple(append for append in appends if append.id == self._options.append_id)
            self._manifest = self._manifest._replace(
                appends=tuple(append for append in appends if append not in gone),
                deleted=self._manifest.deleted + gone,
            )

    def join(self, max_bytes: int) -> None:
        """Join the shards that follow one another in a folder, as long as they fit in one."""
        groups: list[list[Shard]] = []
        latest: dict[str, tuple[list[Shard], int]] = {}
        for shard in self._shards:
            group, size = latest.get(partition_of(shard.name), ([], max_bytes + 1))
            if size + shard.size > max_bytes:
                group, size = [], 0
                groups.append(group)
            group.append(shard)
            latest[partition_of(shard.name)] = group, size + shard.size
        if self._manifest.records:
            self._swaps = {shard.name: [] for shard in self._shards if not shard.records}
        groups = [[shard for shard in group if shard.records] for group in groups]
        if groups := [group for group in groups if len(group) > 1]:
            # Between partitions the order changes, so counts no longer tell an earlier state.
            earlier = () if self._manifest.partition_by else self._manifest.earlier
            self._manifest = self._manifest._replace(is_joined=True, earlier=earlier)
        for group, new in zip(groups, self._each(self._copy, groups, "Compacting")):
            self._swaps |= {shard.name: [] for shard in group} | {group[0].name: [new]}

    def _scope(self, shard: Shard) -> str:
        """Name the records that stand in for one another in a replace: a partition's, or all."""
        return partition_of(shard.name) if self._options.where is None else ""

    def add(
        self, added: Manifest, receipts: Sequence[Receipt], lost: Mapping[str, set[str | None]]
    ) -> None:
        """Put a replace's new shards where the records were that it removed from their folder.

        They inherit the append id of those, or replacing that append would later double them.

        Args:
            lost: That of the editors of all the splits.
        """
        self._check_match(added.shards, receipts)
        places: dict[str, list[Shard]] = {}
        for shard in self._shards:
            if shard.name in self._swaps:
                places.setdefault(partition_of(shard.name), []).append(shard)
        for shard, receipt in zip(added.shards, receipts):
            ids = lost.get(self._scope(shard), set())
            heir = self._options.append_id or (next(iter(ids)) if len(ids) == 1 else None)
            new = _New(shard, (Run(heir, shard.records),), receipt)
            free = places.get(partition_of(shard.name), [])
            while free[1:] and self._swaps[free[0].name] and not self._swaps[free[1].name]:
                del free[0]
            if free and not self._swaps[free[0].name]:  # its name, so that globs go on matching
                new = _named_as(free[0], new)
            if free and self._stretches[free[0].name] == "xk":  # ahead of the records that stay
                self._swaps[free[0].name].insert(-1, new)
            else:
                (self._swaps[free[0].name] if free else self._last).append(new)
            self._added.append(new)
        mixed = {name for ids in lost.values() if len(ids) > 1 for name in ids if name}
        appends = [a._replace(is_mixed=a.is_mixed or a.id in mixed) for a in self._manifest.appends]
        self._manifest = self._manifest._replace(appends=(*appends, *added.appends))
        if any(new.shard.name not in self._swaps for new in self._added) and self._shards:
            warn_of_glob(self._output, self._manifest)

    def _check_match(self, shards: Sequence[Shard], receipts: Sequence[Receipt]) -> None:
        if self._options.where is None:
            return
        for answer, receipt in zip(self._where.by_folder(shards), receipts):
            if answer is None:
                answer = bool(self._where.mask(self._output.staging.folder, receipt.shard).all())
            if not answer:
                where = self._options.where
                shown = repr(where) if isinstance(where, str) else where
                raise SchemaError(
                    f"every new row must match where={shown}, or a second run would add it again, "
                    "and some do not. Nothing was changed"
                )

    def finish(self) -> Edit:
        """Describe the set after the change."""
        shards: list[Shard] = []
        for shard in self._shards:
            swapped = self._swaps.get(shard.name)
            shards += [shard] if swapped is None else [new.shard for new in swapped]
        if not (shards or self._last):
            self._last = [self._empty_shard()]
        staged = itertools.chain(*self._swaps.values(), self._last)
        written = {new.shard.name: new for new in staged}
        runs = {n: r for n, r in (self._manifest.runs or {}).items() if n not in self._swaps}
        manifest = self._manifest._replace(
            shards=shards + [new.shard for new in self._last],
            runs=runs | {name: new.runs for name, new in written.items()} or None,
        )
        if self._deleted:
            manifest = self._after_removal(manifest)
        receipts = {name: new.receipt for name, new in written.items()}
        return Edit(manifest, receipts, self._deleted, [new.shard for new in self._added])

    def _after_removal(self, manifest: Manifest) -> Manifest:
        """Note any hole that is left, or go back to the features from before the last appends."""
        added = {new.shard for new in self._added}
        parts = []  # with "k" for records that are kept, and "x" for those that went
        for shard in self._shards:
            part = self._stretches.get(shard.name, "k" * bool(shard.records))
            if any(new.shard in added for new in self._swaps.get(shard.name, ())):
                part = "k" if part == "xk" else part.rstrip("x") + "k"
            parts.append(part)
        if re.search("kx+k", whole := "".join(parts)):
            by = tuple(self._where.kinds) if self._options.where is not None else ()
            by = by if self._options.append_id is None else ()
            hole = Hole(by, any("kxk" in part for part in self._stretches.values()))
            manifest = manifest._replace(holes=tuple(dict.fromkeys((*manifest.holes, hole))))
        if self._options.where is not None or self._added or "xk" in whole:
            return manifest._replace(earlier=())
        for earlier in reversed(manifest.earlier):  # only the latest appends were rolled back
            if earlier.records >= manifest.records:
                manifest = manifest._replace(
                    schema=earlier.schema, complete=earlier.complete, earlier=manifest.earlier[:-1]
                )
        return manifest

    def _each(
        self, function: Callable[[list[Shard]], Result], groups: list[list[Shard]], verb: str
    ) -> list[Result]:
        is_remote = self._output.folder.store.is_remote
        workers = UPLOADS_AT_ONCE if is_remote else self._options.workers
        progress = Progress(self._options.progress, verb, len(groups))
        results = []
        with contextlib.closing(progress):
            for result, group in zip(thread_map(function, groups, workers), groups):
                progress.advance(1, sum(s.records for s in group), sum(s.size for s in group))
                results.append(result)
        return results

    def _copy(self, shards: Sequence[Shard], kept: Array | None = None) -> _New:
        """Stage one shard, named as the first of these, with their records or the `kept` ones."""
        runs = [run for shard in shards for run in self._runs[shard.name]]
        if kept is not None:
            parts = np.split(kept, np.cumsum([run.records for run in runs])[:-1])
            runs = [Run(run.id, int(part.sum())) for run, part in zip(runs, parts)]
        by_id = itertools.groupby(runs, lambda run: run.id)
        joined = tuple(Run(name, sum(run.records for run in group)) for name, group in by_id)
        return self._stage(shards[0], joined, self._rows(shards, kept))

    def _rows(self, shards: Sequence[Shard], kept: Array | None) -> Iterator[Rows]:
        folder, table, row = self._output.folder, None, 0
        if shards[0].sidecar:  # as one table, since appends may have widened its types
            from tfrio.writing import sidecar

            filled = [shard for shard in shards if shard.records] or shards[:1]
            table = sidecar.joined([stored_sidecar(folder, shard) for shard in filled])
        for shard in shards:
            own = None if table is None else table.slice(row, shard.records)
            for rows in stored_rows(folder, shard, own):
                yield rows if kept is None else rows.take(np.flatnonzero(kept[rows.number_array()]))
            row += shard.records

    def _empty_shard(self) -> _New:
        """Stage the one shard of a set with no records, which lies in the folder of nulls."""
        first = self._shards[0]
        nulls = "".join(hive.folder_name(n, None) + "/" for n in self._manifest.partition_by)
        folders = partition_of(first.name)
        name, beside = (nulls + n.removeprefix(folders) for n in (first.name, first.sidecar or ""))
        table = None
        with contextlib.suppress(TfrioError):  # its files may be gone
            table = stored_sidecar(self._output.folder, first)
        model = first._replace(name=name, sidecar=first.sidecar and beside)
        return self._stage(model, (), iter([no_rows(table)]))

    def _stage(self, model: Shard, runs: tuple[Run, ...], batches: Iterator[Rows]) -> _New:
        if self._dry_run:
            return _New(model._replace(records=sum(run.records for run in runs)), runs, None)
        job = self._manifest.job
        level = job.get("compression_level", DEFAULT_LEVEL)
        columns = tuple(job.get("sidecar", ["none"])) if model.sidecar else ()
        rules = ShardRules(self._manifest.compression, level, sidecar=columns)
        with Threads(self._options.workers) as threads:
            (receipt,) = ShardSink(rules, self._output.staging, threads).write_all(batches)
        return _named_as(model, _New(receipt.shard, runs, receipt))


def replace(outputs: Sequence[Output], sets: Staged, options: Options) -> list[Edit]:
    """Swap the records that the options select for the staged ones, in every split."""
    folders = {partition_of(s.name) for added, _ in sets for s in added.shards if s.records}
    editors, lost = [], collections.defaultdict[str, set[str | None]](set)
    for output, (added, receipts) in zip(outputs, sets):
        old = output.manifest
        if old is not None and not added.records:
            added, receipts = added._replace(shards=[]), []
        merged = merged_manifest(old, added._replace(appends=()))
        editor = Editor(output, merged._replace(shards=old.shards if old else []), options)
        chosen = editor.choose(receipts)
        if options.append_id is None and options.where is None:
            chosen = {shard: True for shard in chosen if partition_of(shard.name) in folders}
        editor.remove(editor.as_opened(chosen, folders))
        editors.append((editor, added, receipts))
        for scope, ids in editor.lost.items() if folders else ():
            lost[scope] |= ids
    for editor, added, receipts in editors:
        editor.add(added, receipts, lost)
    return [editor.finish() for editor, *_ in editors]


def _refuse_tfds(output: Output, manifest: Manifest) -> None:
    """Raise if TFDS metadata describes a set: in its folder, or above its split's."""
    counts = [str(shard.records) for shard in manifest.shards]
    if not counts or manifest.has_grown_or_changed or manifest.partition_by:
        return
    is_in_own_folder = output.folder.name in split_names(manifest)
    place = (output.folder.parent if is_in_own_folder else output.folder) / INFO
    with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
        if counts in (split["shardLengths"] for split in json.loads(place.read())["splits"]):
            raise TfrioError(
                f"{output.target} is part of a TFDS folder, and {INFO} would miscount it. "
                "Write the records that stay with tfds= and mode='overwrite'"
            )
