"""The base of every kind of commit: locking, and finishing a commit that was interrupted."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tfrio.errors import SchemaError, TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit import attempts
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.intent import Intent, Move
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import JOB, PLAN, SET_PLAN, STATE, TICKET, Receipt
from tfrio.storage.stores.base import Upload

# How long to wait for another writer's lock, at the start of a write and at its commit.
BEGIN_SECONDS, COMMIT_SECONDS = 10.0, 120.0
_TRIES = 10

# For each output: the manifest of the new shards, and their receipts in the same order.
Staged: TypeAlias = Sequence[tuple[Manifest, Sequence[Receipt]]]
Parts: TypeAlias = Mapping[Output, Intent]  # each output's part of one commit


class UnfinishedCommitError(TfrioError):
    """An interrupted commit cannot be finished, and only an overwrite can mend its set."""


class Withdrawn(TfrioError):
    """Another commit stood in the way of a change, which has left every file as it was."""


class Transaction(abc.ABC):
    """One write to a set, or to a set for each split. A file under its final name is always whole.

    Attributes:
        finished: True if there is nothing to do, because an earlier call has committed this write.
        state: What the writer last saved, when resuming.
        tags: For an append, the id in the names of each output's new shards.
    """

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = list(outputs)
        self._is_remote = any(output.target.store.is_remote for output in outputs)
        self.finished = False
        self.tags: list[str] = []
        self.state: Any = None
        self._owns_staging = False  # so `end` may clear it
        self._ticket = ""  # shows that the staging is still this write's, while it has no lock

    @abc.abstractmethod
    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        """Finish or clear what a dead writer left, and check that the write may go ahead.

        If this or any later step raises, call `end`.

        Args:
            names: For each output, those names of its shards that are known already.
        """

    @abc.abstractmethod
    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        """Take over from a process that has detached. Call it in place of `begin`."""

    @abc.abstractmethod
    def detach(self) -> str:
        """Unlock, but leave the staging. Return the ticket that another process attaches with."""

    @abc.abstractmethod
    def restart(self) -> None:
        """Drop whatever is staged."""

    @abc.abstractmethod
    def commit(self, sets: Staged, keep_manifest: bool, upload: Upload | None = None) -> None:
        """Publish each output's shards. `upload` is a single file that was not staged."""

    @abc.abstractmethod
    def end(self, keep_shards: bool) -> str | None:
        """Tidy up and unlock. Return a note on what was left for the next write, if anything was.

        It may be called at any moment, and again if it was interrupted.
        """

    def keep(self, receipts: Sequence[Sequence[Receipt]]) -> None:
        """Go on with these of each output's staged shards, and drop the rest."""
        for output, kept in zip(self.outputs, receipts, strict=True):
            output.kept = list(kept)
            output.staging.clear(JOB, STATE, TICKET, *(n for each in kept for n in each.files))

    def save_state(self, state: Any) -> None:
        """Store what the writer needs in order to resume after the receipts that follow."""
        self.outputs[0].staging.save(STATE, STATE, state=state)

    def _sync_by_default(self) -> None:
        """Sync every output from now on, since the commit will replace data that exists."""
        for output in self.outputs:
            output.fsync = output.may_sync

    def _lock(self, patience: float) -> None:
        for output in sorted(self.outputs, key=lambda output: output.target.path):
            output.staging_at(None).refuse_link()
            if not output.lock.acquire(patience):
                raise TfrioError(
                    f"{output.target} is already being written by another process or Writer. A "
                    "file has one writer; to make its records in parallel, use tfrio.write_map"
                )

    def _unlock(self) -> None:
        for output in self.outputs:
            output.sidecar_lock.release()
            output.lock.release()

    def _close(self) -> None:
        self._unlock()
        for output in self.outputs:
            with contextlib.suppress(OSError):
                output.meta.store.prune(output.meta.path)

    def _leave_ticket(self) -> str:
        self._ticket = os.urandom(8).hex()
        for output in self.outputs:
            opened = output.opened and output.opened.to_json()  # for the process that commits
            output.staging.save(TICKET, TICKET, ticket=self._ticket, opened=opened)
        return self._ticket

    def _tickets(self) -> list[object]:
        outputs = self.outputs if self._ticket else ()
        return [(output.staging.load(TICKET) or {}).get(TICKET) for output in outputs]

    def _check_ticket(self) -> None:
        for output, ticket in zip(self.outputs, self._tickets()):
            if ticket != self._ticket:
                raise TfrioError(
                    f"another write of {output.target} has begun since this one did, or a delete "
                    "has erased records, so this one has changed nothing; run it again. Only jobs "
                    "with mode='append' can write side by side"
                )

    def _recover(self, patience: float) -> None:
        """Take the lock, and finish any commit that has left its intent."""
        self._lock(patience)
        try:
            for output in self.outputs:
                if intent := output.load_intent():
                    finish = attempts.land_together if intent.is_append else self._replay
                    finish(self._parts_of(intent))
                output.unfinished = None
        except (TfrioError, ValueError) as error:
            for output in self.outputs:  # so that an overwrite knows all their files
                with contextlib.suppress(ValueError):
                    output.load_intent()
            raise UnfinishedCommitError(
                f"an earlier write of {self.outputs[0].target} stopped while committing, and "
                f"cannot be finished: {error}; write it again with mode='overwrite'"
            ) from None

    def _parts_of(self, found: Intent) -> Parts:
        """Find each output's part of a commit. One whose intent is not written has staged it."""
        parts = {}
        for output in self.outputs:
            intent = output.load_intent()
            if intent is None or intent.commit != found.commit:
                plans = [attempt.plan()[0] for attempt in attempts.attempts_of(output)]
                if stat := (plan := output.staging_at(None).folder / SET_PLAN).stat():
                    plans += [] if found.is_append else [intents.read_intent(plan, stat)]
                intent = next((p for p in plans if p and p.commit == found.commit), None)
            if intent is not None:
                parts[output] = intent
        return parts

    def _replay(self, found: Parts) -> None:
        self._sync_by_default()
        (first, intent), *_ = found.items()
        if intent.is_direct and not intents.is_published(intent, first.folder):
            first.intent_file.remove()  # the upload died with its process: nothing happened
            return
        moves = moves_left(found, started=True)
        for output, intent in found.items():
            output.staging_at(intent.attempt).sync_upwards()
            if intent.base is None:
                output.intent_file.write(intent.dumps(), output.fsync)
        with contextlib.suppress(Withdrawn):
            carry_out(found if intent.base is None else claim(found), moves)
        for output, intent in found.items():
            output.staging_at(intent.attempt).clear()


def claim(planned: Parts) -> dict[Output, Intent]:
    """Write a change's intents, and take in the latest appends. No file has moved before."""
    for output in planned:
        output.load_manifest()  # one that is damaged is no reason to withdraw
    try:
        if not all(output.put_intent(intent) for output, intent in planned.items()):
            raise attempts.too_busy(next(iter(planned)))
        return {output: attempts.rebased(output, intent) for output, intent in planned.items()}
    except TfrioError as error:
        for output, intent in planned.items():
            (output.staging_at(intent.attempt).folder / PLAN).remove()
        attempts.remove_intents(planned)
        raise Withdrawn(str(error)) from None


def moves_left(planned: Parts, started: bool) -> dict[Output, list[Move]]:
    """Return each output's moves that are still to do. Raise if a staged file is lost."""
    return {
        o: intents.check_ready(intent, o.target, o.staging_at(intent.attempt), started)
        for o, intent in planned.items()
    }


def carry_out(planned: Parts, moves: Mapping[Output, list[Move]]) -> None:
    """Do what the written intents say, and remove them."""
    for output, intent in planned.items():
        intents.move_all(intent, moves[output], output.target, output.staging_at(intent.attempt))
        _set_manifest(output, intent)
        intents.remove_files(output.folder, intent.removals, output.fsync)
    for output, intent in planned.items():  # or a later writer would take it for unfinished
        (output.staging_at(intent.attempt).folder / (PLAN if intent.base else JOB)).remove()
    for output in planned:
        output.remove_intent()


def _set_manifest(output: Output, intent: Intent) -> None:
    """Write the intent's manifest, or remove the old one if there is to be none.

    In a bucket an append to one set takes no lock, so one that has not seen the intent may still
    land. A change then keeps it, and an overwrite removes it.
    """
    place, is_remote = output.manifest_file, output.meta.store.is_remote
    if not intent.keep_manifest:
        if is_remote:
            _remove_late_appends(output, intent)
        place.remove()
        if output.fsync:
            place.store.sync(output.meta.path)
        return
    for _ in range(_TRIES if is_remote else 0):
        if place.store.write_if(place.path, intent.manifest.dumps(), output.manifest_stat):
            return
        if intent.base is None:
            _remove_late_appends(output, intent)
        else:
            intent = attempts.rebased(output, intent)
    # Here the lock is enough, or the server's conditions never hold, so it takes no appends.
    place.write(intent.manifest.dumps(), output.fsync and not is_remote)


def _remove_late_appends(output: Output, intent: Intent) -> None:
    with contextlib.suppress(TfrioError, FileNotFoundError):  # a damaged one takes no appends
        listed = output.load_manifest()
        appended = (s for s in listed.shards if naming.append_tag(s.name)) if listed else ()
        late = intents.files_of(appended) - intent.names
        intents.remove_files(output.folder, late, fsync=False)
        intents.remove_block_tables(output.meta, late)


def resume_refused(target: object, which: str, why: str) -> SchemaError:
    """Make the error for a job to be resumed that is not the job that was started."""
    return SchemaError(
        f"cannot resume the {which} write of {target}: {why}. Repeat the original call, "
        "or start afresh with mode='overwrite'"
    )
