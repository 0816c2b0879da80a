"""Commit an append. Appends to one set run side by side, and take turns only to commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from tfrio.errors import TfrioError
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets.commit import attempts
from tfrio.storage.sets.commit.attempts import Attempt
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output, moves_of
from tfrio.storage.sets.commit.transaction import (
    BEGIN_SECONDS,
    COMMIT_SECONDS,
    Staged,
    Transaction,
    sync_upwards,
)
from tfrio.storage.sets.intent import Intent
from tfrio.storage.sets.manifest import Append, Manifest
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.stores.base import Upload


class AppendTransaction(Transaction):
    """Adds shards, and never renames or rewrites one.

    An append whose id the set already has is staged all the same, so that it can be compared.
    """

    _IN_DOUBT = "and may still take effect. A call with an append_id is safe to repeat."

    def __init__(self, outputs: Sequence[Output], id: str | None) -> None:
        super().__init__(outputs)
        self._id = id
        self._use_tags([naming.new_tag(o.target.name, id, self._is_remote) for o in outputs])
        self._started: list[Attempt] = []
        self._in_doubt = False  # whether a request that failed may still change a manifest

    def _use_tags(self, tags: Sequence[str]) -> None:
        self.tags = list(tags)
        self._attempts = list(map(self._attempt, self.outputs, tags))
        for attempt in self._attempts:
            attempt.output.staging = attempt.staging

    def _attempt(self, output: Output, tag: str) -> Attempt:
        return Attempt(output, tag)

    def _stored(self, output: Output) -> Manifest | None:
        return output.live_manifest()

    @contextlib.contextmanager
    def _taking_turns(self, patience: float) -> Iterator[None]:
        """Finish any interrupted commit, and keep other local writers out of the block."""
        try:
            if not self._is_remote:  # there, the conditional write of the manifest does that
                self._lock(patience)
            self._recover(patience)
            yield
        finally:
            self._unlock()

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        try:
            self._check_writable()
            for output in self.outputs:  # a target that exists gets its error from `_lacking`
                if hive.is_partition(output.folder.name) and output.target.stat() is None:
                    output.refuse_inside_partitions()
            with self._taking_turns(BEGIN_SECONDS):
                for output in self.outputs:
                    attempts.sweep(output, len(self.outputs))
                self.finished = self._is_finished()
                if any(output.manifest for output in self.outputs):
                    self._sync_by_default()
                for attempt in () if self.finished else self._attempts:
                    self._start(attempt)
            if self.finished:
                self.end(keep_shards=False)
            else:
                self.restart()
                self._check_conditions()
        except BaseException:
            self.end(keep_shards=False)
            raise

    def _is_finished(self) -> bool:
        lacking = self._lacking()
        if any(self._was_deleted(attempt) for attempt in lacking):
            # Other records may have been compacted into a shard that has its first name.
            self._use_tags([naming.new_tag(o.target.name, self._id, True) for o in self.outputs])
        # Release 0.2.0 recorded no checksum, so its appends cannot be compared.
        return not (lacking or any(append.checksum for append in self._earlier()))

    @staticmethod
    def _was_deleted(attempt: Attempt) -> bool:
        listed = attempt.output.manifest
        return listed is not None and any(append.tag == attempt.tag for append in listed.deleted)

    def _start(self, attempt: Attempt) -> None:
        if attempt.output.manifest is None and not self._is_remote:
            attempt.output.manifest_file.remove()  # of deleted files, whose names may recur
        self._lock_attempt(attempt)
        self._started.append(attempt)
        attempt.discard()  # what an earlier process with the same id has left

    def _lock_attempt(self, attempt: Attempt) -> None:
        if not attempt.lock():
            raise TfrioError(
                f"the append {self._id!r} to {attempt.output.target} is already being written by "
                "another process or Writer"
            )

    def detach(self) -> str:
        ticket = self._leave_ticket()
        self._started = []
        self.end(keep_shards=False)
        return ticket

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        self._use_tags(tags)
        self._ticket = ticket
        with self._taking_turns(COMMIT_SECONDS):  # so that no sweep holds an attempt's lock
            for attempt in self._attempts:
                self._lock_attempt(attempt)
        self._check_ticket()
        self._started = list(self._attempts)
        self._lacking()

    def _lacking(self) -> list[Attempt]:
        """Read the manifests, and return the attempts whose sets do not have this append yet."""
        found = [(attempt, self._stored(attempt.output)) for attempt in self._attempts]
        for output in (attempt.output for attempt, listed in found if listed is None):
            listing = output.survey()
            if self._stored(output) is not None:  # another append has just made it
                continue
            name = output.target.name
            if name in listing and (owner := output.neighbours.owner(name, listing[name])):
                raise TfrioError(f"{output.target} is a shard of the set {owner!r}; append to that")
            if output.old:
                raise no_manifest(output.target)
        return [a for a, listed in found if not (listed and listed.append_like(a.tag))]

    def _earlier(self) -> list[Append]:
        """Return the entries for this append's id in the manifests that were last read."""
        found = (o.manifest and o.manifest.append_like(t) for o, t in zip(self.outputs, self.tags))
        return [append for append in found if append]

    def _check_conditions(self) -> None:
        first = self.outputs[0]
        probe = first.staging.folder / "probe"
        if self._is_remote and not probe.store.has_atomic_write_if(probe.path):
            raise TfrioError(
                f"cannot append to {first.target}: its store has no conditional writes, so of two "
                "appends at once one could be lost. Write each part under a name of its own in "
                "one folder, and read the folder"
            )

    def restart(self) -> None:
        for output in self.outputs:
            output.staging.clear()
            output.open_staging(output.manifest.shards[0].name if output.manifest else None)

    def commit(self, sets: Staged, keep_manifest: bool, upload: Upload | None = None) -> None:
        """Add each output's shards. Afterwards each output's `manifest` is its whole set's."""
        commit, given = os.urandom(8).hex(), dict(zip(self._attempts, sets, strict=True))
        entry = self._entry([receipt for _, receipts in sets for receipt in receipts])
        with self._taking_turns(COMMIT_SECONDS):
            for attempt in self._attempts:
                self._lock_attempt(attempt)  # a writer on another machine may have taken it
            lacking = self._lacking()
            self._refuse_other_records(entry)
            if any(output.manifest for output in self.outputs):
                self._sync_by_default()
            planned = {a: self._intent(a, commit, entry, *given[a]) for a in lacking}
            for attempt, intent in planned.items():
                attempt.output.sync_staged(intent.moves)
                attempt.save_plan(intent, len(planned))
                if attempt.output.fsync:
                    sync_upwards(attempt.staging.folder)
            for attempt, intent in planned.items():
                intents.move_in(intent, intent.moves, attempt.output.target, attempt.staging)
            self._in_doubt = self._is_remote or len(planned) > 1
            try:
                self._land({attempt.output: intent for attempt, intent in planned.items()})
            except TfrioError:
                self._in_doubt = any(
                    o.has_intent(i) for o in self.outputs for i in planned.values()
                )
                raise
            self._in_doubt = False
        self._refuse_other_records(entry)  # in a bucket, another run may have just landed
        landed = {append.tag for append in self._earlier()}
        self.finished = not any(attempt.tag in landed for attempt in planned)

    def _entry(self, receipts: Sequence[Receipt]) -> Append:
        """Describe the append as a whole, since a retry may deal its rows to other splits."""
        checksum = sum(receipt.checksum for receipt in receipts) % 2**64
        records = sum(receipt.shard.records for receipt in receipts)
        return Append("", self._id, records, f"{checksum:016x}" if self._id else None)

    def _refuse_other_records(self, entry: Append) -> None:
        for old in self._earlier():
            if old.checksum and (old.records, old.checksum) != (entry.records, entry.checksum):
                raise TfrioError(
                    f"{self.outputs[0].target} already has an append named {self._id!r}, with "
                    f"other records: that one had {old.records}, and this one has {entry.records}"
                    f"{' with other values' * (old.records == entry.records)}. Nothing was added; "
                    "to add these as well, pass another append_id"
                )

    def _intent(
        self,
        attempt: Attempt,
        commit: str,
        entry: Append,
        added: Manifest,
        receipts: Sequence[Receipt],
    ) -> Intent:
        output = attempt.output
        old = output.manifest
        if self._was_deleted(attempt):
            raise attempts.conflict(output)
        if old is not None and not added.records:
            added, receipts = added._replace(shards=[]), []  # only its id is recorded
        added = added._replace(appends=(entry._replace(tag=attempt.tag),))
        merged_manifest(old, added)  # raises before any file has moved
        moves = moves_of(added, receipts, staged=True)
        intent = Intent(commit, moves, [], added, keep_manifest=True, is_append=True)
        output.refuse_folded_names(intent.names, old)
        intents.check_ready(intent, output.target, attempt.staging, started=False)
        if old is not None:
            first = old.shards[0]
            output.pass_on_access(intent, [first.name], [first.sidecar] if first.sidecar else [])
        return intent

    def _land(self, parts: Mapping[Output, Intent]) -> None:
        if len(parts) < 2:
            for output, intent in parts.items():
                attempts.land(output, intent.manifest)
            return
        first, intent = next(iter(parts.items()))
        for tries in range(attempts.TRIES):
            if first.put_intent(intent):
                attempts.land_together(parts)
                return
            attempts.pause(tries)
            self._recover(COMMIT_SECONDS)
        raise attempts.too_busy(first)

    def end(self, keep_shards: bool) -> str | None:
        try:
            if self._in_doubt:
                return f"The commit to {self.outputs[0].target} was interrupted, {self._IN_DOUBT}"
            for attempt in self._started:
                with contextlib.suppress(OSError, TfrioError):
                    if attempt.lock():
                        attempt.discard()
                    if self._is_remote:  # earlier attempts with this id
                        attempts.sweep(attempt.output, len(self.outputs))
            return None
        finally:
            self._started = []
            for attempt in self._attempts:
                attempt.unlock()
            self._close()


def no_manifest(target: object) -> TfrioError:
    """Make the error for files that cannot be appended to or changed."""
    return TfrioError(
        f"cannot add to or change {target}: it has no manifest to say how its features are "
        f"stored. Copy it to a set that has one, with tfrio.convert({str(target)!r}, new_path)"
    )
