"""Commit a whole set: a new one, or one that replaces what is there.

On a local disk the set's lock is held throughout, so a second writer fails at once. In a bucket it
is held only to begin and to commit. A second writer then takes the staging, and the first fails.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tfrio.errors import TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets.commit import attempts, transaction
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Parts, Staged, Transaction, resume_refused
from tfrio.storage.sets.intent import Intent, moves_of
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.ownership import not_ours
from tfrio.storage.sets.staging import JOB, STATE, TICKET
from tfrio.storage.stores.base import Stat, Upload, exists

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
        self._committing = self._committed = self._follows_failure = False

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]]) -> None:
        for output in self.outputs:
            output.target.store.check_writable(output.target.path)
            output.refuse_inside_partitions()
        self._clear_up()
        resumed = self._mode == "resume" and self._resume()
        surveys = [output.survey(wanted) for output, wanted in zip(self.outputs, names)]
        existing = next((output for output in self.outputs if output.old), None)
        if existing and self._mode == "resume" and not resumed:
            self._check_finished(expects_manifest, existing)
            self.finished = self._owns_staging = True
            self.end(keep_shards=False)
            return
        if existing and not self._replaces:
            raise existing.exists_error()
        if existing:
            self._sync_by_default()
        for output, listing, wanted in zip(self.outputs, surveys, names):
            _check_survey(output, listing, wanted)
        self._owns_staging = True
        if not resumed:
            self.restart()
        if self._is_remote:
            self._leave_ticket()
            self._unlock()

    def _clear_up(self) -> None:
        """Finish an interrupted commit, and remove what dead appends have left."""
        local = () if self._is_remote else self.outputs
        self._follows_failure = any(output.staging.folder.stat() for output in local)
        try:
            self._recover(transaction.BEGIN_SECONDS if self._is_remote else 0)
        except transaction.UnfinishedCommitError:
            if self._mode != "overwrite":
                raise
        for output in local:
            with contextlib.suppress(TfrioError):  # a damaged manifest
                attempts.sweep(output, len(self.outputs))

    def restart(self) -> None:
        self._check_ticket()
        for output in self.outputs:
            output.kept = []
            output.staging.clear(JOB, *([TICKET] if self._ticket else []))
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
        if not (started := list(filter(None, jobs))):
            return False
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

    def commit(self, sets: Staged, keep_manifest: bool, upload: Upload | None = None) -> None:
        self._lock(transaction.COMMIT_SECONDS)
        self._check_ticket()
        if not self._is_remote and any(described.shards[0].sidecar for described, _ in sets):
            # Keep two sets that commit at once from choosing one name. Later, the intent does that.
            for _, output in sorted({o.meta.path: o for o in self.outputs}.items()):
                output.sidecar_lock.acquire(_SIDECAR_LOCK_SECONDS)
        names = {o: [s.name for s in new.shards] for o, (new, _) in zip(self.outputs, sets)}
        before = {output: output.survey(names[output]) for output in self.outputs}
        if any(output.old for output in self.outputs):
            self._sync_by_default()
        commit, planned = os.urandom(8).hex(), dict[Output, Intent]()
        for output, (described, receipts) in zip(self.outputs, sets, strict=True):
            busy = self._names_in_use(output, names[output], planned)
            described = self._checked(output, described, before[output], busy)
            moves, old_sidecars = moves_of(described.shards, receipts), output.old_sidecars()
            if upload is not None:
                moves = [move._replace(staged=None) for move in moves]
            removals = {*output.old, *old_sidecars, *output.stale_indexes(output.old)}
            removals -= {*(move.final for move in moves), *busy}
            planned[output] = Intent(commit, moves, sorted(removals), described, keep_manifest)
            if keep_manifest:
                described.check_size()
            output.refuse_folded_names(planned[output].names, None)
            output.pass_on_access(planned[output], output.old, old_sidecars)
        left, has_started = transaction.moves_left(planned, started=False), False
        try:
            self._write_intents(planned)
            has_started = True
            if upload is not None:
                _publish(upload, *next(iter(planned.items())))
            transaction.carry_out(planned, left)
        except BaseException:
            # Withdraw the commit if no file has changed yet, so that the older data can be read.
            with contextlib.suppress(OSError):
                if self._committing and all(
                    output.unfinished is None
                    and (not has_started or output.survey(names[output]) == before[output])
                    for output in self.outputs
                ):
                    attempts.remove_intents(planned)
                    self._committing = False
            raise
        self._committed, self._committing = True, False

    def _names_in_use(self, output: Output, names: Sequence[str], planned: Parts) -> dict[str, str]:
        """Map each file that another commit or another split is about to write to its set."""
        # What this commit supersedes stands in no one's way.
        ours = {other.target.name for other in self.outputs if other.folder == output.folder}
        busy = {n: s for n, s in output.neighbours.being_committed(names).items() if s not in ours}
        for other, intent in planned.items():
            if other.folder == output.folder:
                busy.update({move.final: other.target.name for move in intent.moves})
        return busy

    def _checked(
        self, output: Output, new: Manifest, listing: Mapping[str, Stat], busy: Mapping[str, str]
    ) -> Manifest:
        """Raise if a file is in the way. Return the manifest, with its sidecars' final names."""
        names = [shard.name for shard in new.shards]
        _check_survey(output, listing, names)
        for name in busy.keys() & names:
            raise FileExistsError(
                f"{output.folder / name} is also being written as part of the set {busy[name]!r}; "
                "choose names that tell the sets apart"
            )
        if not self._replaces and output.old:
            raise output.exists_error()
        if not self._replaces and (taken := sorted(listing.keys() & names)):
            raise exists(output.folder / taken[0])
        if new.shards[0].sidecar and output.sidecar_names:
            output.refuse_taking_sidecars([str(shard.sidecar) for shard in new.shards], busy)
        elif new.shards[0].sidecar:
            new = new._replace(shards=output.name_sidecars(new.shards, busy))
        appends = output.original.appends if output.original else ()
        return new._replace(appends=tuple(a._replace(is_mixed=bool(a.id)) for a in appends))

    def _write_intents(self, planned: Parts) -> None:
        for output, intent in planned.items():
            output.prepare(intent, len(planned))
        self._committing = True
        for output, intent in planned.items():
            if output.unfinished is not None:
                output.intent_file.write(intent.dumps(), output.fsync)
            elif not output.put_intent(intent):
                raise TfrioError(f"another write of {output.target} is being committed; try again")
        # In a bucket an append takes no lock. A rewrite in place fails its conditional write, and
        # it then finds the intent. If it has landed already, it is the rewrite that fails.
        for output, intent in planned.items():
            if output.original and self._is_remote and not output.fence(intent, output.original):
                raise _changed(output)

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
            tickets = self._tickets()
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


def _check_survey(output: Output, listing: Mapping[str, Stat], names: Sequence[str]) -> None:
    """Raise if a name is another set's shard, or if a set that is rewritten has changed."""
    for name in sorted(listing.keys() & set(names) - set(output.old)):
        if owner := output.neighbours.owner(name, listing[name]):
            raise not_ours(output.folder / name, owner)
    old, now = output.original, output.manifest
    if old and not (now and (now.shards, now.appends) == (old.shards, old.appends)):
        raise _changed(output)


def _changed(output: Output) -> TfrioError:
    return TfrioError(
        f"{output.target} has changed since the input was opened, so rewriting it would erase "
        "that change; call tfrio.read again"
    )


def _publish(upload: Upload, output: Output, intent: Intent) -> None:
    try:
        upload.publish()
    except OSError:
        # If only the reply was lost, the retry failed because the first try had worked.
        if not intents.is_published(intent, output.folder):
            raise
