"""Commit a whole set: a new one, or one that replaces what is there.

On a local disk the set's lock is held throughout, so a second writer fails at once. In a bucket it
is held only to begin and to commit. A second writer then takes the staging, and the first fails.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tfrio.errors import TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets.commit import attempts, transaction
from tfrio.storage.sets.commit.output import Output, plan_commit
from tfrio.storage.sets.commit.transaction import (
    Staged,
    Transaction,
    UnfinishedCommitError,
    resume_refused,
    sync_upwards,
)
from tfrio.storage.sets.intent import Intent
from tfrio.storage.sets.staging import JOB, PLAN, STATE, TICKET
from tfrio.storage.stores.base import Upload

_SIDECAR_LOCK_SECONDS = 10
_ONLY_WHEN_FINISHED = {"checksum", "functions"}  # keys of a job, which the writer compares


class OverwriteTransaction(Transaction):
    """Serves the modes "error", "overwrite" and "resume".

    Args:
        job: What must be unchanged for the write to be resumed.
    """

    def __init__(self, outputs: Sequence[Output], mode: str, job: Mapping[str, Any]) -> None:
        super().__init__(outputs)
        self._mode, self._job = mode, dict(job)
        self._replaces = mode == "overwrite"
        self._committing = self._committed = False
        self._owns_staging = self._follows_failure = False

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        try:
            self._check_writable()
            for output in self.outputs:
                output.refuse_inside_partitions()
            self._lock(transaction.BEGIN_SECONDS if self._is_remote else 0)
            self._clear_up()
            resumed = self._mode == "resume" and self._resume()
            surveys = [output.survey(wanted) for output, wanted in zip(self.outputs, names)]
            existing = next((output for output in self.outputs if output.old), None)
            if existing and self._mode == "resume" and not resumed:
                self._check_finished(expects_manifest, existing)
            elif existing and not self._replaces:
                raise existing.exists_error()
            elif existing:
                self._sync_by_default()
            for output, listing, wanted in (
                () if self.finished else zip(self.outputs, surveys, names)
            ):
                output.refuse_taking(wanted, listing)
                output.refuse_if_changed()
            self._owns_staging = True
            if self.finished:
                self.end(keep_shards=False)
                return
            if not resumed:
                self.restart()
            if self._is_remote:
                self._leave_ticket()
                self._unlock()
        except BaseException:
            self.end(keep_shards=not self.finished and self._mode == "resume")
            raise

    def _clear_up(self) -> None:
        """Finish an interrupted commit, and remove what dead appends have left."""
        local = () if self._is_remote else self.outputs
        self._follows_failure = any(output.staging.folder.stat() for output in local)
        try:
            self._recover()
        except UnfinishedCommitError:
            if self._mode != "overwrite":
                raise
        for output in local:
            with contextlib.suppress(TfrioError):  # a damaged manifest
                attempts.sweep(output, len(self.outputs))

    def restart(self) -> None:
        self._check_ticket()
        for output in self.outputs:
            output.kept = []
            output.staging.clear(frozenset([JOB, TICKET] if self._ticket else [JOB]))
            output.open_staging(output.old[0] if output.old else None)
            output.staging.save(JOB, JOB, job=self._job, replaces=self._replaces)

    def detach(self) -> str:
        self._owns_staging = False
        ticket = self._ticket or self._leave_ticket()
        self._unlock()
        return ticket

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        self._ticket = ticket
        if not self._is_remote:
            self._lock(0)
        self._check_ticket()
        self._owns_staging = True

    def _resume(self) -> bool:
        """Take up an interrupted write. Return False if there is none."""
        jobs = [output.staging.load(JOB) for output in self.outputs]
        if not any(jobs):
            return False
        started = [job for job in jobs if job is not None]
        self._replaces = any(job.get("replaces") is True for job in started)
        if any(output.staging.has_receipts() for output in self.outputs):
            for job in started:
                self._compare(job.get("job"), "interrupted")
        saved = self.outputs[0].staging.load(STATE)
        if saved is None or not all(job and job.get("job") == self._job for job in jobs):
            self.restart()
            return True
        self.state = saved.get("state")
        for output in self.outputs:
            output.kept = output.staging.receipts()
        return True

    def _compare(self, earlier: Any, which: str) -> None:
        earlier = earlier if isinstance(earlier, dict) else {}
        changes = [
            f"{name} was {earlier.get(name)!r} and is now {self._job.get(name)!r}"
            for name in sorted({*earlier, *self._job} - _ONLY_WHEN_FINISHED)
            if earlier.get(name) != self._job.get(name)
        ]
        if changes:
            raise resume_refused(self.outputs[0].target, which, "; ".join(changes))

    def _check_finished(self, expects_manifest: bool, existing: Output) -> None:
        for output in self.outputs:
            if output.manifest is not None:
                self._compare(output.manifest.job, "finished")
                sizes = {name: stat.size for name, stat in output.survey().items()}
                if any(sizes.get(shard.name) != shard.size for shard in output.manifest.shards):
                    why = "its files are no longer those in its manifest"
                    raise resume_refused(output.target, "finished", why)
            elif expects_manifest or not output.old:
                raise existing.exists_error()
        self.finished = True

    def commit(self, sets: Staged, keep_manifest: bool, upload: Upload | None = None) -> None:
        self._lock(transaction.COMMIT_SECONDS)
        self._check_ticket()
        if any(described.shards[0].sidecar for described, _ in sets):
            self._lock_sidecars()
        names = {o: [s.name for s in new.shards] for o, (new, _) in zip(self.outputs, sets)}
        before = {output: output.survey(names[output]) for output in self.outputs}
        if any(output.old for output in self.outputs):
            self._sync_by_default()
        planned = plan_commit(before, sets, self._replaces, keep_manifest, staged=upload is None)
        moves, has_started = self._moves_left(planned, started=False), False
        try:
            self._write_intents(planned)
            for output, intent in planned.items():
                output.shut_out_appends(intent)
            has_started = True
            if upload is not None:
                _publish(upload, *next(iter(planned.items())))
            self._carry_out(planned, moves)
        except BaseException:
            # Withdraw the commit if no file has changed yet, so that the older data can be read.
            with contextlib.suppress(OSError):
                if self._committing and all(
                    output.unfinished is None
                    and (not has_started or output.survey(names[output]) == before[output])
                    for output in self.outputs
                ):
                    for output, intent in planned.items():
                        if output.has_intent(intent):
                            output.intent_file.remove()
                    self._committing = False
            raise
        self._committed, self._committing = True, False

    def _lock_sidecars(self) -> None:
        """Keep two sets that commit at once from choosing one name. Later, the intent does that."""
        local = {o.meta.path: o for o in self.outputs if not self._is_remote}
        for _, output in sorted(local.items()):
            output.sidecar_lock.acquire(_SIDECAR_LOCK_SECONDS)

    def _write_intents(self, planned: Mapping[Output, Intent]) -> None:
        for output, intent in planned.items():
            output.sync_staged(intent.moves)
            if len(planned) > 1:
                output.staging.save(PLAN, "intent", **intent.to_json())
            if output.fsync:
                sync_upwards(output.staging.folder)
        self._committing = True
        for output, intent in planned.items():
            if output.unfinished is not None:
                output.intent_file.write(intent.dumps(), output.fsync)
            elif not output.put_intent(intent):
                raise TfrioError(f"another write of {output.target} is being committed; try again")

    def end(self, keep_shards: bool) -> str | None:
        try:
            if self._owns_staging and self._committing:
                return (
                    f"The commit of {self.outputs[0].target} was interrupted, and the set cannot "
                    "be read until it is finished: repeat the call with mode='resume'."
                )
            with contextlib.suppress(OSError, TfrioError):
                if self._owns_staging:
                    return self._clear_staging(keep_shards and not self._committed)
            return None
        finally:
            self._owns_staging = False
            self._close()

    def _clear_staging(self, keep_shards: bool) -> str | None:
        if not self._committed:
            self._lock(transaction.BEGIN_SECONDS)
            tickets = self._tickets() if self._ticket else []
            if any(ticket not in (None, self._ticket) for ticket in tickets):
                return None  # the staging is a later write's
            keep_shards = keep_shards and all(tickets)
        if keep_shards and any(output.staging.has_receipts() for output in self.outputs):
            return (
                f"The finished shards of {self.outputs[0].target} are kept in "
                f"{self.outputs[0].staging.folder}. Repeat the call with mode='resume' to go on "
                "from them; any other write to that name removes them."
            )
        for output in self.outputs:
            output.staging.clear()
            if not self._is_remote:
                if self._follows_failure or not self._committed:
                    output.remove_temporaries()
                output.clear_sidecar_lock()
        return None


def _publish(upload: Upload, output: Output, intent: Intent) -> None:
    try:
        upload.publish()
    except OSError:
        # If only the reply was lost, the retry failed because the first try had worked.
        if not intents.is_published(intent, output.folder):
            raise
