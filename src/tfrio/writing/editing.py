"""Work out what a replace, a delete or a compaction makes of a set, and stage the new shards.

A shard that is rewritten keeps its name and its place, and its records are copied as bytes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfrio.errors import SchemaError, TfrioError
from tfrio.formats.tfds.metadata import INFO
from tfrio.parallel import Threads, thread_map
from tfrio.progress import Progress
from tfrio.schema.ragged import Array
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.commit.attempts import conflict
from tfrio.storage.sets.commit.change import Edit
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Staged
from tfrio.storage.sets.manifest import Manifest, Run
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE, Receipt
from tfrio.storage.tfrecord.deflate import DEFAULT_LEVEL
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.destination import warn_of_glob
from tfrio.writing.options import Options
from tfrio.writing.sinks.base import Rows
from tfrio.writing.sinks.shards import ShardRules, ShardSink, no_rows, stored_rows, stored_sidecar

Item = TypeVar("Item")
Result = TypeVar("Result")
# The shards that may lose records: True if all go, and False if they must be looked at.
Chosen: TypeAlias = dict[Shard, bool]


class _New(NamedTuple):
    """A shard that a change writes. In a dry run it has no receipt."""

    shard: Shard
    runs: tuple[Run, ...]
    receipt: Receipt | None


def _folder(shard: Shard) -> str:
    return naming.split_partition(shard.name)[0]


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
        _refuse_tfds(output, manifest.shards)
        self._shards, self._runs = manifest.shards, manifest.runs_by_shard()
        self._swaps: dict[str, list[_New]] = {}  # what takes the place of each shard that goes
        self._deleted, self._has_holes = 0, False
        self._added: list[_New] = []
        self._last: list[_New] = []  # those that take no shard's place

    def choose(self, staged: Sequence[Receipt] = ()) -> Chosen:
        """Choose by the options' `where` and `append_id`. A set that is new has only `staged`."""
        where, append_id = self._options.where, self._options.append_id
        if any(append.id == append_id and append.is_mixed for append in self._manifest.appends):
            raise TfrioError(
                f"{self._output.target} was rewritten after the append {append_id!r}, so which "
                "records that added is no longer known; choose them with where="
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
        if output.original and not folders.isdisjoint(map(_folder, known.difference(now.shards))):
            raise conflict(output)
        for shard in chosen.keys() - known if self._options.append_id or not only_grew else ():
            if chosen[shard] or self._mask(shard).any():
                raise conflict(output)
        return {shard: is_whole for shard, is_whole in chosen.items() if shard in known}

    def remove(self, chosen: Chosen) -> None:
        """Take out the chosen records."""

        def without(shard: Shard) -> tuple[Shard, list[_New], bool] | None:
            if chosen[shard]:
                return shard, [], False
            kept = ~self._mask(shard)
            if kept.all():
                return None
            has_holes = np.count_nonzero(np.diff(kept, prepend=False, append=False)) > 2
            return shard, [self._copy([shard], kept)] if kept.any() else [], bool(has_holes)

        for shard, left, has_holes in filter(None, self._each(without, list(chosen), "Deleting")):
            self._swaps[shard.name] = left
            self._deleted += shard.records - sum(new.shard.records for new in left)
            self._has_holes |= has_holes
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
            group, size = latest.get(_folder(shard), ([], max_bytes + 1))
            if size + shard.size > max_bytes:
                group, size = [], 0
                groups.append(group)
            group.append(shard)
            latest[_folder(shard)] = group, size + shard.size
        groups = [group for group in groups if len(group) > 1]
        for group, new in zip(groups, self._each(self._copy, groups, "Compacting")):
            self._swaps |= {shard.name: [] for shard in group} | {group[0].name: [new]}

    def add(self, added: Manifest, receipts: Sequence[Receipt]) -> None:
        """Put a replace's new shards where the records were that it removed from their folder."""
        self._check_match(added.shards, receipts)
        places: dict[str, list[Shard]] = {}
        for shard in self._shards:
            if shard.name in self._swaps:
                places.setdefault(_folder(shard), []).append(shard)
        for shard, receipt in zip(added.shards, receipts):
            new = _New(shard, (Run(self._options.append_id, shard.records),), receipt)
            free = places.get(_folder(shard), [])
            while free[1:] and self._swaps[free[0].name] and not self._swaps[free[1].name]:
                del free[0]
            if free and not self._swaps[free[0].name]:  # its name, so that globs go on matching
                new = _named_as(free[0], new)
            (self._swaps[free[0].name] if free else self._last).append(new)
            self._added.append(new)
        self._manifest = self._manifest._replace(appends=self._manifest.appends + added.appends)
        if any(new.shard.name not in self._swaps for new in self._added) and self._shards:
            warn_of_glob(self._output, self._manifest)

    def _check_match(self, shards: Sequence[Shard], receipts: Sequence[Receipt]) -> None:
        if self._options.where is None:
            return
        for answer, receipt in zip(self._where.by_folder(shards), receipts):
            if answer is None:
                answer = bool(self._where.mask(self._output.staging.folder, receipt.shard).all())
            if not answer:
                raise SchemaError(
                    f"every new row must match where={self._options.where!s}, or a second run "
                    "would add it again, and some do not. Nothing was changed"
                )

    def finish(self) -> Edit:
        """Describe the set after the change."""
        shards: list[Shard] = []
        for shard in self._shards:
            swapped = self._swaps.get(shard.name)
            shards += [shard] if swapped is None else [new.shard for new in swapped]
        if not (shards or self._last):
            self._last = [self._empty_shard()]
        written = {
            new.shard.name: new for new in itertools.chain(*self._swaps.values(), self._last)
        }
        runs = {n: r for n, r in (self._manifest.runs or {}).items() if n not in self._swaps}
        manifest = self._manifest._replace(
            shards=shards + [new.shard for new in self._last],
            runs=runs | {name: new.runs for name, new in written.items()} or None,
        )
        if self._deleted:  # no earlier version can be read now
            manifest = manifest._replace(earlier=())
        if self._has_holes:
            manifest = manifest._replace(provenance=manifest.provenance.with_gaps("thinned"))
        staged = {name: new.receipt for name, new in written.items()}
        return Edit(manifest, staged, self._deleted, [new.shard for new in self._added])

    def _each(
        self, function: Callable[[Item], Result], items: Sequence[Item], verb: str
    ) -> list[Result]:
        is_remote = self._output.folder.store.is_remote
        workers = REQUESTS_AT_ONCE // 2 if is_remote else self._options.workers
        results = []
        with contextlib.closing(Progress(self._options.progress, verb, len(items))) as progress:
            for result in thread_map(function, items, workers):
                results.append(result)
                progress.advance(1, 0, 0)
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
        names = (n and nulls + n.removeprefix(_folder(first)) for n in (first.name, first.sidecar))
        table = None
        with contextlib.suppress(TfrioError):  # its files may be gone
            table = stored_sidecar(self._output.folder, first)
        model = first._replace(name=next(names), sidecar=next(names))
        return self._stage(model, (), iter([no_rows(table)]))

    def _stage(self, model: Shard, runs: tuple[Run, ...], batches: Iterator[Rows]) -> _New:
        if self._dry_run:
            return _New(model._replace(records=sum(run.records for run in runs)), runs, None)
        job = self._manifest.job if isinstance(self._manifest.job, dict) else {}
        level = job.get("compression_level", DEFAULT_LEVEL)
        columns = tuple(job.get("sidecar", ["none"])) if model.sidecar else ()
        rules = ShardRules(self._manifest.compression, level, sidecar=columns)
        with Threads(self._options.workers) as threads:
            (receipt,) = ShardSink(rules, self._output.staging, threads).write_all(batches)
        return _named_as(model, _New(receipt.shard, runs, receipt))


def replace(outputs: Sequence[Output], sets: Staged, options: Options) -> list[Edit]:
    """Swap the records that the options select for the staged ones, in every split."""
    folders = {_folder(shard) for added, _ in sets for shard in added.shards if shard.records}
    edits = []
    for output, (added, receipts) in zip(outputs, sets):
        old = output.manifest
        if old is not None and not added.records:
            added, receipts = added._replace(shards=[]), []
        merged = merged_manifest(old, added._replace(appends=()))
        editor = Editor(output, merged._replace(shards=old.shards if old else []), options)
        chosen = editor.choose(receipts)
        if options.append_id is None and options.where is None:
            chosen = {shard: True for shard in chosen if _folder(shard) in folders}
        editor.remove(editor.as_opened(chosen, folders))
        editor.add(added, receipts)
        edits.append(editor.finish())
    return edits


def _refuse_tfds(output: Output, shards: Sequence[Shard]) -> None:
    """Raise if TFDS metadata, in the set's folder or the one above, describes these shards."""
    for place in output.folder / INFO, output.folder.parent / INFO:
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
            splits = json.loads(place.read())["splits"]
            if [shard.records for shard in shards] in (
                [*map(int, s["shardLengths"])] for s in splits
            ):
                raise TfrioError(
                    f"{output.target} is part of a TFDS folder, and {INFO} would miscount it. "
                    "Write the records that stay with tfds= and mode='overwrite'"
                )
