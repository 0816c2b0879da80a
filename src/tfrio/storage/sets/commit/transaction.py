"""One write, from taking its locks to its commit, over one set or a set for each split."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tfrio.errors import SchemaError, TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets.commit import attempts
from tfrio.storage.sets.commit.output import Output, plan_commit
from tfrio.storage.sets.intent import Intent
from tfrio.storage.sets.manifest import INTENT, Manifest
from tfrio.storage.sets.staging import Receipt, Staging, staging_for
from tfrio.storage.stores.base import Location, Upload, exists

_JOB, _STATE, _COMMIT = "job", "state", "commit"
_SIDECAR_LOCK_SECONDS = 10


class Transaction:
    """Stages and commits. Whatever happens, a file under its final name is whole.

    Attributes:
        finished: True if there is nothing to do: the job being resumed is already committed.
        state: What the writer last saved, when resuming.
        tags: For an append, the id in the names of each output's new shards.
    """

    def __init__(
        self, outputs: Sequence[Output], mode: str, fsync: bool, job: Mapping[str, Any]
    ) -> None:
        self.outputs = list(outputs)
        self.finished = False
        self.tags: list[str] = []
        self.state: Any = None
        self._mode, self._fsync, self._job = mode, fsync, dict(job)
        self._replaces = mode == "overwrite"
        self._committing = self._committed = False
        self._owns_staging = self._follows_failure = False

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]] = ()) -> None:
        """Lock, finish or clear what a dead writer left, and check that the write may go ahead.

        Args:
            names: For each output, those names of its shards that are known already.
        """
        try:
            for output in self.outputs:
                self._lock(output)
            self._recover()
            for output in self.outputs:
                if not output.target.store.is_remote:
                    self._follows_failure |= output.staging.folder.stat() is not None
                    with contextlib.suppress(TfrioError):  # a damaged manifest
                        attempts.sweep(output, len(self.outputs))
            resumed = self._mode == "resume" and self._resume()
            names = names or [()] * len(self.outputs)
            surveys = [output.survey(wanted) for output, wanted in zip(self.outputs, names)]
            existing = [output.folder / output.old[0] for output in self.outputs if output.old]
            if existing and self._mode == "resume" and not resumed:
                self._check_finished(expects_manifest, existing[0])
            elif existing and not self._replaces:
                raise next(output for output in self.outputs if output.old).exists_error()
            for output, listing, wanted in zip(self.outputs, surveys, names):
                output.refuse_taking(() if self.finished else wanted, listing)
            self._owns_staging = True
            if self.finished:
                self.end(keep_shards=False)
            elif not resumed:
                self.restart()
        except BaseException:
            self.end(keep_shards=not self.finished and self._mode == "resume")
            raise

    def restart(self) -> None:
        """Drop whatever is staged, and start the job afresh."""
        for output in self.outputs:
            output.kept = []
            output.staging.clear(frozenset([_JOB]))
            output.staging.folder.store.make_folder(output.staging.folder.path)
            if output.old:  # what replaces a private set is private on its way, too
                model = (output.folder / output.old[0]).path
                output.folder.store.copy_access(model, output.staging.folder.path)
            output.staging.save(_JOB, "job", job=self._job, replaces=self._replaces)

    def detach(self) -> str:
        """Unlock, but leave the staging for another process to `attach` to with this ticket."""
        ticket = os.urandom(8).hex()
        for output in self.outputs:
            output.staging.save(attempts.TICKET, "ticket", ticket=ticket)
        self._owns_staging = False
        self._unlock()
        return ticket

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        """In place of `begin`: take over from a process that has detached."""
        for output in self.outputs:
            self._lock(output)
        self._check_ticket(ticket)
        self._owns_staging = True

    def _check_ticket(self, ticket: str) -> None:
        for output in self.outputs:
            stat = (output.staging.folder / attempts.TICKET).stat()
            if (output.staging.load(attempts.TICKET, stat, "ticket") or {}).get("ticket") != ticket:
                raise TfrioError(f"another write of {output.target} has begun since this one did")

    def _lock(self, output: Output, patience: float = 0) -> None:
        output.target.store.check_writable(output.target.path)
        if output.target.store.is_remote:
            return
        if os.path.islink(output.staging.folder.path):  # clearing it would empty some other folder
            raise TfrioError(
                f"{output.staging.folder} is a link, which tfrio never makes; remove it"
            )
        if not output.lock.acquire(patience):
            raise TfrioError(
                f"{output.target} is already being written by another process or Writer. A file "
                "has one writer; to make its records in parallel, use tfrio.write_map"
            )

    def _unlock(self) -> None:
        for output in self.outputs:
            output.sidecar_lock.release()
            output.lock.release()
            with contextlib.suppress(OSError):
                output.meta.store.prune(output.meta.path)

    def _recover(self) -> None:
        found: dict[Output, Intent] = {}
        try:
            for output in self.outputs:
                if stat := output.entry(INTENT):
                    output.stranded = set()
                    with contextlib.suppress(FileNotFoundError):  # its writer has just finished
                        intent = intents.read_intent(output.intent_file, stat)
                        output.stranded = intent.names
                        if not intent.is_append:
                            found[output] = intent
                            continue
                        attempts.finish_interrupted(self.outputs, intent, output)
                    output.stranded = None
            if not found:
                return
            # With no lock, one that finished it late would undo the appends that came meanwhile.
            if self._mode == "append" and self.outputs[0].target.store.is_remote:
                raise TfrioError("an append in a bucket leaves that to mode='resume'")
            # A split whose intent was not yet written has left the same plan in its staging.
            for output in self.outputs:
                plan = _staging(output).folder / _COMMIT
                if output not in found and (stat := plan.stat()):
                    intent = intents.read_intent(plan, stat)
                    if any(intent.commit == other.commit for other in found.values()):
                        found[output] = intent
            (first, intent), *_ = found.items()
            if intent.moves[0].staged is None and not intents.is_published(intent, first.folder):
                first.intent_file.remove()  # the upload died with its process: nothing happened
            else:
                self._carry_out(found, started=True)
                for output in found if self._mode == "append" else ():
                    _staging(output).clear()
        except (TfrioError, ValueError) as error:
            if self._mode != "overwrite":
                raise TfrioError(
                    f"an earlier write of {self.outputs[0].target} stopped while committing, and "
                    f"cannot be finished: {error}; write it again with mode='overwrite'"
                ) from None
            return
        for output in self.outputs:
            output.stranded = None

    def _resume(self) -> bool:
        def load(output: Output, name: str) -> dict[str, Any] | None:
            return output.staging.load(name, (output.staging.folder / name).stat(), name)

        jobs = [load(output, _JOB) for output in self.outputs]
        if not any(jobs):
            return False
        started = [job for job in jobs if job is not None]
        self._replaces = any(job.get("replaces") is True for job in started)
        if any(output.staging.has_receipts() for output in self.outputs):
            for job in started:
                self._compare(job.get("job"), "interrupted")
        saved = load(self.outputs[0], _STATE)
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
            for name in sorted({*earlier, *self._job})
            if earlier.get(name) != self._job.get(name)
        ]
        if changes:
            raise resume_refused(self.outputs[0].target, which, "; ".join(changes))

    def _check_finished(self, expects_manifest: bool, example: Location) -> None:
        for output in self.outputs:
            if output.manifest is not None:
                self._compare(output.manifest.job, "finished")
                sizes = {name: stat.size for name, stat in output.survey().items()}
                if any(sizes.get(shard.name) != shard.size for shard in output.manifest.shards):
                    why = "its files are no longer those in its manifest"
                    raise resume_refused(output.target, "finished", why)
            elif expects_manifest or not output.old:
                raise exists(example)
        self.finished = True

    def keep(self, receipts: Sequence[Sequence[Receipt]]) -> None:
        """Of each output's staged shards, go on with these and drop the rest."""
        for output, kept in zip(self.outputs, receipts, strict=True):
            output.kept = list(kept)
            output.staging.clear(frozenset([_JOB, _STATE]), kept)

    def save_state(self, state: Any) -> None:
        """Keep what the writer needs in order to go on after the receipts that follow."""
        self.outputs[0].staging.save(_STATE, _STATE, state=state)

    def commit(
        self,
        sets: Sequence[tuple[Manifest, Sequence[Receipt]]],
        keep_manifest: bool,
        upload: Upload | None = None,
    ) -> None:
        """Publish each output's shards. `upload` is a single file that was not staged."""
        if any(described.shards[0].sidecar for described, _ in sets):
            self._lock_sidecars()
        names = {o: [s.name for s in new.shards] for o, (new, _) in zip(self.outputs, sets)}
        before = {output: output.survey(names[output]) for output in self.outputs}
        planned = plan_commit(before, sets, self._replaces, keep_manifest, staged=upload is None)
        try:
            self._carry_out(planned, started=False, upload=upload)
        except BaseException:
            # Withdrawn if no file has changed yet, so that the older data can still be read.
            with contextlib.suppress(OSError):
                if self._committing and all(
                    output.stranded is None and output.survey(names[output]) == before[output]
                    for output in self.outputs
                ):
                    for output in self.outputs:
                        output.intent_file.remove()
                    self._committing = False
            raise
        self._committed = True

    def _lock_sidecars(self) -> None:
        """Keep two sets that commit at once from choosing one name. Later, the intent does that."""
        local = {o.meta.path: o for o in self.outputs if not o.target.store.is_remote}
        for _, output in sorted(local.items()):
            output.sidecar_lock.acquire(_SIDECAR_LOCK_SECONDS)

    def _carry_out(
        self, planned: Mapping[Output, Intent], started: bool, upload: Upload | None = None
    ) -> None:
        left = {
            output: intents.check_ready(intent, output.target, _staging(output), started)
            for output, intent in planned.items()
        }
        for output, intent in planned.items():
            if len(planned) > 1 and not started:
                output.staging.save(_COMMIT, "intent", **intent.to_json())
            if self._fsync:
                sync_upwards(_staging(output).folder)
        self._committing = True
        for output, intent in planned.items():
            output.intent_file.write(intent.dumps(), self._fsync)
        if upload is not None:
            self._publish(upload, *next(iter(planned.items())))
        for output, intent in planned.items():
            intents.apply(intent, left[output], output.target, _staging(output))
        for output in planned:
            (_staging(output).folder / _JOB).remove()  # or a resume would take it for unfinished
        for output in planned:
            output.intent_file.remove()
            if self._fsync:
                output.target.store.sync(output.meta.path)
        self._committing = False

    def _publish(self, upload: Upload, output: Output, intent: Intent) -> None:
        try:
            upload.publish()
        except OSError:
            # If only the reply was lost, the retry failed because the first try had worked.
            if not intents.is_published(intent, output.folder):
                raise

    def end(self, keep_shards: bool) -> str | None:
        """Tidy up and unlock. Says what was left for the next write, if anything was.

        It may be called at any moment, and again if it was interrupted.
        """
        name = self.outputs[0].target
        keep_shards = keep_shards and not self._committed
        try:
            if not self._owns_staging:
                return None
            if self._committing:
                return (
                    f"The commit of {name} was interrupted, and the set cannot be read until it is "
                    "finished: repeat the call with mode='resume'."
                )
            with contextlib.suppress(OSError):
                if keep_shards and any(output.staging.has_receipts() for output in self.outputs):
                    return (
                        f"The finished shards of {name} are kept in "
                        f"{self.outputs[0].staging.folder}. Repeat the call with mode='resume' to "
                        "go on from them; any other write to that name removes them."
                    )
                for output in self.outputs:
                    output.staging.clear()
                    if not output.target.store.is_remote:
                        if self._follows_failure or not self._committed:
                            output.remove_temporaries()
                        output.clear_sidecar_lock()
            return None
        finally:
            self._owns_staging = False
            self._unlock()


def resume_refused(target: object, which: str, why: str) -> SchemaError:
    """The error for a job to be resumed that is not the job that was started."""
    return SchemaError(
        f"cannot resume the {which} write of {target}: {why}. Repeat the original call, "
        "or start afresh with mode='overwrite'"
    )


def _staging(output: Output) -> Staging:
    """Where the set's writes are staged, which an append's own are not."""
    return staging_for(output.target, output.fsync)


def sync_upwards(folder: Location) -> None:
    """Any of these folders may be new, and a new folder is only an entry in its parent."""
    while not folder.store.is_remote:
        with contextlib.suppress(PermissionError):  # then it is not one that was made here
            folder.store.sync(folder.path)
        if folder.parent == folder:
            return
        folder = folder.parent
