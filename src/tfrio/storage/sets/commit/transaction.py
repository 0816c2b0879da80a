"""The base of every kind of commit: locking, and finishing a commit that was interrupted."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tfrio.errors import SchemaError, TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit import attempts
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.intent import Intent, Move
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import JOB, PLAN, STATE, TICKET, Receipt
from tfrio.storage.stores.base import Location, Upload

# How long to wait for another writer's lock, at the start of a write and at its commit.
BEGIN_SECONDS, COMMIT_SECONDS = 10.0, 120.0
_TRIES = 10

# For each output: the manifest of the new shards, and their receipts in the same order.
Staged: TypeAlias = Sequence[tuple[Manifest, Sequence[Receipt]]]


class UnfinishedCommitError(TfrioError):
    """An interrupted commit cannot be finished, and only an overwrite can mend its set."""


class Withdrawn(TfrioError):
    """Another commit stood in the way of a change, which has left every file as it was."""


class Busy(Withdrawn):
    """That commit was an append to several splits in a bucket, so the change may try again."""


class Transaction(abc.ABC):
    """One write to a set, or to a set for each split. A file under its final name is always whole.

    Attributes:
        finished: True if there is nothing to do, because an earlier call has committed this write.
        state: What the writer last saved, when resuming.
        tags: For an append, the id in the names of each output's new shards.
    """

    def __init__(self, outputs: Sequence[Output]) -> None:
        self.outputs = list(outputs)
        self.finished = False
        self.tags: list[str] = []
        self.state: Any = None
        self._ticket = ""  # shows that the staging is still this write's, while it has no lock

    @abc.abstractmethod
    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        """Finish or clear what a dead writer left, and check that the write may go ahead.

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
            output.staging.clear(frozenset([JOB, STATE, TICKET]), kept)

    def save_state(self, state: Any) -> None:
        """Store what the writer needs in order to resume after the receipts that follow."""
        self.outputs[0].staging.save(STATE, STATE, state=state)

    @property
    def _is_remote(self) -> bool:
        return self.outputs[0].target.store.is_remote

    def _check_writable(self) -> None:
        for output in self.outputs:
            output.target.store.check_writable(output.target.path)

    def _sync_by_default(self) -> None:
        """Sync every output from now on, since the commit will replace data that exists."""
        for output in self.outputs:
            output.sync_by_default()

    def _lock(self, patience: float) -> None:
        for output in sorted(self.outputs, key=lambda output: output.target.path):
            output.set_staging.refuse_link()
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
            output.staging.save(TICKET, TICKET, ticket=self._ticket)
        return self._ticket

    def _tickets(self) -> list[object]:
        return [(output.staging.load(TICKET) or {}).get(TICKET) for output in self.outputs]

    def _check_ticket(self) -> None:
        for output, ticket in zip(self.outputs, self._tickets() if self._ticket else ()):
            if ticket != self._ticket:
                raise TfrioError(
                    f"another write of {output.target} has begun since this one did, so this one "
                    "has changed nothing; run one job at a time, or use mode='append'"
                )

    def _recover(self, patience: float = 0) -> None:
        """Finish any commit that has left its intent, or wait so long for its writer to."""
        needs_lock = not all(output.lock.is_held for output in self.outputs)
        for output in self.outputs:
            with self._recovering():
                intent = output.load_intent()
                if intent and intent.is_append:
                    attempts.land_together(self._parts_of(intent))
                elif intent and not needs_lock:
                    self._replay(self._parts_of(intent))
            if intent and needs_lock and not intent.is_append:
                self._lock(patience)
                self._recover()
                self._unlock()
                return
            output.unfinished = None

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except (TfrioError, ValueError) as error:
            for output in self.outputs:  # so that an overwrite knows all their files
                with contextlib.suppress(ValueError):
                    output.load_intent()
            raise UnfinishedCommitError(
                f"an earlier write of {self.outputs[0].target} stopped while committing, and "
                f"cannot be finished: {error}; write it again with mode='overwrite'"
            ) from None

    def _parts_of(self, found: Intent) -> dict[Output, Intent]:
        """Find each output's part of a commit. One whose intent is not written has staged it."""
        parts = {}
        for output in self.outputs:
            intent = output.load_intent()
            if intent is None or intent.commit != found.commit:
                plans = list(attempts.plans_of(output))
                if stat := (plan := output.set_staging.folder / PLAN).stat():
                    plans += [] if found.is_append else [intents.read_intent(plan, stat)]
                intent = next((plan for plan in plans if plan.commit == found.commit), None)
            if intent is not None:
                parts[output] = intent
        return parts

    def _replay(self, found: dict[Output, Intent]) -> None:
        self._sync_by_default()
        (first, intent), *_ = found.items()
        if intent.is_direct and not intents.is_published(intent, first.folder):
            first.intent_file.remove()  # the upload died with its process: nothing happened
            return
        moves = self._moves_left(found, started=True)
        for output, intent in found.items():
            if output.fsync:
                sync_upwards(output.staging_of(intent).folder)
            if intent.base is None:
                output.intent_file.write(intent.dumps(), output.fsync)
        with contextlib.suppress(Withdrawn):
            self._carry_out(found if intent.base is None else self._claim(found), moves)
        for output, intent in found.items():
            output.staging_of(intent).clear()

    @staticmethod
    def _claim(planned: Mapping[Output, Intent]) -> dict[Output, Intent]:
        """Write a change's intents, and take in the latest appends. No file has moved before."""
        for output in planned:
            output.load_manifest()  # one that is damaged is no reason to withdraw
        try:
            if not all(output.put_intent(intent) for output, intent in planned.items()):
                raise Busy(f"cannot commit to {next(iter(planned)).target}: it keeps changing")
            return {output: attempts.rebased(output, intent) for output, intent in planned.items()}
        except TfrioError as error:
            for output, intent in planned.items():
                (output.staging_of(intent).folder / attempts.PLAN).remove()
            for output, intent in planned.items():
                if output.has_intent(intent):
                    output.remove_intent()
            raise error if isinstance(error, Busy) else Withdrawn(str(error)) from None

    @staticmethod
    def _moves_left(planned: Mapping[Output, Intent], started: bool) -> dict[Output, list[Move]]:
        return {
            output: intents.check_ready(intent, output.target, output.staging_of(intent), started)
            for output, intent in planned.items()
        }

    @staticmethod
    def _carry_out(planned: Mapping[Output, Intent], moves: Mapping[Output, list[Move]]) -> None:
        """Do what the written intents say, and remove them."""
        for output, intent in planned.items():
            intents.move_all(intent, moves[output], output.target, output.staging_of(intent))
            _set_manifest(output, intent)
            intents.remove_files(output.folder, intent.removals, output.fsync)
        for output, intent in planned.items():  # or a later writer would take it for unfinished
            (output.staging_of(intent).folder / (attempts.PLAN if intent.base else JOB)).remove()
        for output in planned:
            output.remove_intent()


def _set_manifest(output: Output, intent: Intent) -> None:
    """Write the intent's manifest, or remove the old one if there is to be none.

    In a bucket an append takes no lock, so one that has not seen the intent may still land.
    A change then keeps it, and an overwrite removes it.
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


def sync_upwards(folder: Location) -> None:
    """Sync a folder and all above it. Any may be new, and so be only an entry in its parent."""
    while not folder.store.is_remote:
        with contextlib.suppress(PermissionError):  # then it is not one that was made here
            folder.store.sync(folder.path)
        if folder.parent == folder:
            return
        folder = folder.parent
