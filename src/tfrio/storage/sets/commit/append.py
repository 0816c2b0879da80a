"""Commit an append. Appends to one set run side by side, and take turns only to commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from tfrio.errors import TfrioError
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets.commit import attempts, transaction
from tfrio.storage.sets.commit.attempts import Attempt
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Parts, Staged, Transaction
from tfrio.storage.sets.intent import Intent, moves_of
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
        self._in_doubt = False  # whether a request that failed may still change a manifest

    def _use_tags(self, tags: Sequence[str]) -> None:
        self.tags = list(tags)
        self._attempts = list(map(self._attempt, self.outputs, tags))
        for attempt in self._attempts:
            attempt.output.attempt = attempt.tag

    def _attempt(self, output: Output, tag: str) -> Attempt:
        return Attempt(output, tag)

    def _stored(self, output: Output) -> Manifest | None:
        return output.live_manifest()

    @contextlib.contextmanager
    def _taking_turns(self, patience: float) -> Iterator[None]:
        """Finish any interrupted commit, and keep other local writers out of the block."""
        try:
            if not self._is_remote:
                self._recover(patience)
            elif any(output.intent_file.stat() for output in self.outputs):
                self._recover(transaction.COMMIT_SECONDS)  # its writer may be alive
                self._unlock()  # in a bucket, the manifest's conditional write keeps others out
            yield
        finally:
            self._unlock()

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        for output in self.outputs:
            output.target.store.check_writable(output.target.path)
            # A target that exists gets its error from `_lacking`.
            if hive.is_partition(output.folder.name) and output.target.stat() is None:
                output.refuse_inside_partitions()
        with self._taking_turns(transaction.BEGIN_SECONDS):
            for output in self.outputs:
                attempts.sweep(output, len(self.outputs))
            self.finished = self._is_finished()
            if not self.finished:
                self._start()
        if self.finished:
            self.end(keep_shards=False)
        else:
            self.restart()
            self._check_conditions()

    def _start(self) -> None:
        self._lock_attempts()
        self._owns_staging = True
        for attempt in self._attempts:
            if attempt.output.manifest is None and not self._is_remote:
                attempt.output.manifest_file.remove()  # of deleted files, whose names may recur
            attempt.discard()  # what an earlier process with the same id has left

    def _is_finished(self) -> bool:
        lacking = self._lacking()
        if any(map(_was_deleted, lacking)):
            # Other records may have been compacted into a shard that has its first name.
            self._use_tags([naming.new_tag(o.target.name, self._id, True) for o in self.outputs])
        # Release 0.2.0 recorded no checksum, so its appends cannot be compared.
        return not (lacking or any(append.checksum for append in self._earlier()))

    def _lock_attempts(self) -> None:
        """Take each attempt's lock, or confirm that it is still held."""
        patience = transaction.BEGIN_SECONDS if self._is_remote else 0  # for a sweep to pass
        for attempt in self._attempts:
            if attempt.lock(patience):
                continue
            if self._is_remote:  # a change has taken it for dead
                raise attempts.conflict(attempt.output)
            raise TfrioError(
                f"the append {self._id!r} to {attempt.output.target} is already being written by "
                "another process or Writer"
            )

    def detach(self) -> str:
        ticket = self._leave_ticket()
        self._owns_staging = False
        self.end(keep_shards=False)
        return ticket

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        self._use_tags(tags)
        self._ticket = ticket
        # In turn, so that no sweep holds an attempt's lock.
        with self._taking_turns(transaction.COMMIT_SECONDS):
            self._lock_attempts()
        self._check_ticket()
        self._owns_staging = True
        self._lacking()

    def _lacking(self) -> list[Output]:
        """Read the manifests, and return the outputs that do not have this append yet."""
        found = [(output, self._stored(output)) for output in self.outputs]
        for output in (output for output, listed in found if listed is None):
            listing = output.survey()
            if self._stored(output) is not None:  # another append has just made it
                continue
            name = output.target.name
            if name in listing and (owner := output.neighbours.owner(name, listing[name])):
                raise TfrioError(f"{output.target} is a shard of the set {owner!r}; append to that")
            if output.old:
                raise no_manifest(output.target)
        if any(output.manifest for output in self.outputs):
            self._sync_by_default()
        return [o for o, listed in found if not (listed and listed.append_like(str(o.attempt)))]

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
        commit, entry, planned = os.urandom(8).hex(), self._entry(sets), dict[Output, Intent]()
        with self._taking_turns(transaction.COMMIT_SECONDS):
            self._lock_attempts()  # a writer on another machine may have taken them
            lacking = self._lacking()
            self._refuse_other_records(entry)
            for output, tag, (added, receipts) in zip(self.outputs, self.tags, sets, strict=True):
                if output in lacking:
                    added = added._replace(appends=(entry._replace(tag=tag),))
                    planned[output] = _intent(output, commit, added, receipts)
            for output, intent in planned.items():
                output.prepare(intent, len(planned))
            for output, intent in planned.items():
                intents.move_in(intent, intent.moves, output.target, output.staging)
            self._in_doubt = self._is_remote or len(planned) > 1
            try:
                self._land(planned)
            except TfrioError:
                self._in_doubt = any(o.has_intent(intent) for o, intent in planned.items())
                raise
            self._in_doubt = False
        self._refuse_other_records(entry)  # in a bucket, another run may have just landed
        landed = {append.tag for append in self._earlier()}
        if not landed:  # a change has rolled it back, or taken it for dead
            raise attempts.conflict(self.outputs[0])
        self.finished = not any(output.attempt in landed for output in planned)

    def _entry(self, sets: Staged) -> Append:
        """Describe the append as a whole, since a retry may deal its rows to other splits."""
        receipts = [receipt for _, staged in sets for receipt in staged]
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

    def _land(self, parts: Parts) -> None:
        # Removals are unconditional, so only the lock keeps a slow writer from removing a later
        # commit's intent in place of its own.
        if len(parts) > 1:
            self._recover(transaction.COMMIT_SECONDS)
        if self._is_remote:  # a sweep that saw no plan yet has cleared the staging
            self._lock_attempts()
        if len(parts) < 2:
            for output, intent in parts.items():
                attempts.land(output, intent.manifest)
            return
        first = next(iter(parts))
        if not first.put_intent(parts[first]):
            raise attempts.too_busy(first)
        attempts.land_together(parts)

    def end(self, keep_shards: bool) -> str | None:
        try:
            if self._in_doubt:
                return f"The commit to {self.outputs[0].target} was interrupted, {self._IN_DOUBT}"
            for attempt in self._attempts if self._owns_staging else ():
                with contextlib.suppress(OSError, TfrioError):
                    if self._is_remote or attempt.lock():
                        attempt.discard()
                    attempt.unlock()
                    if self._is_remote:  # earlier attempts with this id
                        attempts.sweep(attempt.output, len(self.outputs))
            return None
        finally:
            self._owns_staging = False
            for attempt in self._attempts:
                attempt.unlock()
            self._close()


def _was_deleted(output: Output) -> bool:
    """Return whether the tag of an output's attempt is that of an append that was rolled back."""
    return bool(output.manifest and any(a.tag == output.attempt for a in output.manifest.deleted))


def _intent(output: Output, commit: str, added: Manifest, receipts: Sequence[Receipt]) -> Intent:
    old = output.manifest
    if _was_deleted(output):
        raise attempts.conflict(output)
    if old is not None and not added.records:
        added, receipts = added._replace(shards=[]), []  # only its id is recorded
    merged_manifest(old, added)  # raises before any file has moved
    moves = moves_of(added.shards, receipts)
    intent = Intent(commit, moves, [], added, keep_manifest=True, is_append=True)
    output.refuse_folded_names(intent.names, old)
    intents.check_ready(intent, output.target, output.staging, started=False)
    if first := old and old.shards[0]:
        output.pass_on_access(intent, [first.name], [first.sidecar] if first.sidecar else [])
    return intent


def no_manifest(target: object) -> TfrioError:
    """Make the error for files that cannot be appended to or changed."""
    return TfrioError(
        f"cannot add to or change {target}: it has no manifest to say how its features are "
        f"stored. Copy it to a set that has one, with tfrio.convert({str(target)!r}, new_path)"
    )
