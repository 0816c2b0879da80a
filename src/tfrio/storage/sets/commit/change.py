"""Commit a replace, a delete or a compaction: swap some of a set's shards for others.

Changes to one set take turns, under a lock of their own, so appends go on while one copies records.
A change is staged as an append is. It is committed as an overwrite is, by an intent, and then keeps
the appends that have landed meanwhile.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tfrio.errors import TfrioError
from tfrio.storage.sets import manifest, naming
from tfrio.storage.sets.commit import attempts, transaction
from tfrio.storage.sets.commit.append import AppendTransaction
from tfrio.storage.sets.commit.attempts import Attempt
from tfrio.storage.sets.commit.locks import WriterLock
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Parts, Staged, Withdrawn
from tfrio.storage.sets.intent import Base, Intent, files_of, moves_of
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import JOB, TICKET, Receipt
from tfrio.storage.stores.base import Upload
from tfrio.storage.tfrecord.shard import Shard

TURN_SECONDS = 3600.0  # to wait for another change, which may be copying the whole set
_COPYING = "copying"  # in a staging folder: it may hold copies of the set's records


class Edit(NamedTuple):
    """What a change makes of one set."""

    manifest: Manifest
    staged: Mapping[str, Receipt | None]  # the shards that it writes. None in a dry run
    deleted: int  # records
    added: list[Shard]  # those with a replace's new records


class ChangeTransaction(AppendTransaction):
    """Changes the sets that are there.

    Args:
        id: The `append_id` of a replace.
        edit: Stages the shards that must be rewritten, given those with a replace's new records.
            Each output's `manifest` is then current, and no other change can land.
        adds: Whether there are new records, so that a set whose files are all gone starts afresh.
    """

    _IN_DOUBT = "and readers may be refused until it is finished: repeat the call."

    def __init__(
        self,
        outputs: Sequence[Output],
        id: str | None,
        edit: Callable[[Staged], Sequence[Edit]],
        adds: bool = True,
    ) -> None:
        super().__init__(outputs, id)
        self._use_tags([naming.new_tag(output.target.name, id, True) for output in outputs])
        self._edit, self._adds = edit, adds
        ordered = sorted(outputs, key=lambda output: output.target.path)
        self._turns = [WriterLock(output.meta, f"{output.key}.change") for output in ordered]

    def _attempt(self, output: Output, tag: str) -> Attempt:
        # Not the part that stands for the id, or a sweep would take it for a finished append.
        return Attempt(output, tag[-naming.ID_DIGITS :])

    def _stored(self, output: Output) -> Manifest | None:
        if self._adds:
            return output.live_manifest(may_lack_shards=True)
        output.manifest = output.load_manifest()
        return output.manifest

    def _is_finished(self) -> bool:
        self._lacking()
        for output in self.outputs:
            output.opened = output.original or output.manifest
        return False

    def _check_conditions(self) -> None:
        """Accept any store. With no conditional writes it takes no appends, so a lock will do."""

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        super().attach(ticket, tags)
        for output in self.outputs:
            saved = (output.staging.load(TICKET) or {}).get("opened")
            output.opened = manifest.parse_manifest(saved) if saved else None

    def commit(self, sets: Staged, keep_manifest: bool, upload: Upload | None = None) -> None:
        """Edit each output. Afterwards its `manifest` is the new one."""
        if not all(turn.acquire(TURN_SECONDS) for turn in self._turns):
            raise TfrioError(f"{self.outputs[0].target} is being changed by another process")
        remote = self.outputs if self._is_remote else []  # on a disk, `begin` has swept
        with self._taking_turns(transaction.COMMIT_SECONDS):
            # The files of a killed append may hold records that are to go.
            dead = {o: attempts.sweep(o, len(self.outputs), waits=True) for o in remote}
            self._lacking()
            self._lock_attempts()
            bases = list(map(_take_over, self.outputs))
        entry = self._entry(sets)
        sets = [
            (added._replace(appends=(entry._replace(tag=tag),) if self._id else ()), receipts)
            for (added, receipts), tag in zip(sets, self.tags)
        ]
        commit, planned, edits = os.urandom(8).hex(), {}, self._edit(sets)
        for output, edit, base in zip(self.outputs, edits, bases):
            new = edit.manifest._replace(deleted=edit.manifest.deleted + dead.get(output, ()))
            if edit.staged or new != output.manifest:
                planned[output] = _intent(output, edit._replace(manifest=new), commit, base)
        if not self._adds and any(edit.deleted and edit.staged for edit in edits):
            self._end_detached()
        if planned:
            self._swap(planned, any(edit.deleted for edit in edits))
        for output in filter(dead.get, remote):
            attempts.sweep(output, len(self.outputs))

    def run(self) -> None:
        """Make a change that has no new records."""
        try:
            self.begin(True, [])
            self.commit([], keep_manifest=True)
        except BaseException as error:
            if note := self.end(keep_shards=False):
                error.add_note(note)
            raise
        self.end(keep_shards=False)

    def _end_detached(self) -> None:
        """Remove what Spark's unfinished jobs have staged, which may hold the erased records.

        They hold no lock, so a killed one looks like a live one. That loses its ticket, and fails.
        """
        with self._taking_turns(transaction.COMMIT_SECONDS):
            for other in (each for o in self.outputs for each in attempts.attempts_of(o)):
                if (other.staging.folder / TICKET).stat():
                    try:
                        if other.lock() and other.plan()[0] is None:
                            other.discard()
                    finally:
                        other.unlock()

    def _swap(self, planned: Parts, deletes: bool) -> None:
        for output, intent in planned.items():
            output.prepare(intent, len(planned))
        self._recover(transaction.COMMIT_SECONDS)
        if not all(turn.acquire() for turn in self._turns):  # this process had stalled
            raise attempts.conflict(self.outputs[0])
        # An unfinished overwrite may have staged the deleted records. A resume writes its shards
        # again, and one that is still running loses its ticket, and so fails.
        for output in self.outputs if deletes else ():
            output.staging_at(None).clear(JOB)
        moves = transaction.moves_left(planned, started=False)
        self._in_doubt = True
        try:
            planned = transaction.claim(planned)
        except Withdrawn:
            self._in_doubt = False
            raise
        transaction.carry_out(planned, moves)
        self._in_doubt = False
        for output, intent in planned.items():
            output.manifest = intent.manifest

    def _close(self) -> None:
        for turn in self._turns:
            turn.release()
        super()._close()


def _take_over(output: Output) -> Base:
    """Remove the copies that killed changes have left, and note what this one starts from."""
    for other in attempts.attempts_of(output):
        if (other.staging.folder / _COPYING).stat():
            other.discard()
    output.meta.store.touch((output.staging.folder / _COPYING).path)
    # In a bucket, the manifest of a set whose files are all gone is still there.
    return Base.of(output.listed, str(output.attempt))


def _intent(output: Output, edit: Edit, commit: str, base: Base) -> Intent:
    new, old = edit.manifest._replace(commit=commit), output.manifest
    written = [shard for shard in new.shards if shard.name in edit.staged]
    receipts = list(filter(None, (edit.staged[shard.name] for shard in written)))
    moves = moves_of(written, receipts)
    before = old.shards if old else []
    gone = set(before).difference(new.shards)
    indexes = output.stale_indexes(shard.name for shard in gone)
    removals = sorted(files_of(gone) - files_of(written)) + indexes
    intent = Intent(commit, moves, removals, new, keep_manifest=True, base=base)
    new.check_size()
    output.refuse_folded_names(files_of(written), old)
    sidecars = [shard.sidecar for shard in before if shard.sidecar]
    output.pass_on_access(intent, [shard.name for shard in before], sidecars)
    return intent
