"""One append, from its start to its commit. Appends to one set take turns only to commit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from tfrio.errors import TfrioError, warn
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit import attempts
from tfrio.storage.sets.commit.attempts import Attempt
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output, moves_of
from tfrio.storage.sets.commit.transaction import Transaction, sync_upwards
from tfrio.storage.sets.intent import Intent
from tfrio.storage.sets.manifest import Append, Manifest
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.stores.base import Upload

# How long to wait for the set's lock: another append holds it briefly, any other write throughout.
BEGIN_SECONDS, COMMIT_SECONDS = 10.0, 120.0


class AppendTransaction(Transaction):
    """Adds shards, and never renames or rewrites one.

    Attributes:
        finished: True if every output had the `append_id` already.
    """

    def __init__(self, outputs: Sequence[Output], fsync: bool, id: str | None) -> None:
        super().__init__(outputs, "append", fsync, {})
        self._id = id
        self._use_tags(
            [naming.new_tag(o.target.name, id, o.target.store.is_remote) for o in outputs]
        )
        self._claimed: list[Attempt] = []
        self._in_doubt = False  # whether a request that failed may still change a manifest

    def _use_tags(self, tags: Sequence[str]) -> None:
        self.tags = list(tags)
        self._attempts = [Attempt(output, tag) for output, tag in zip(self.outputs, tags)]
        for attempt in self._attempts:
            attempt.output.staging = attempt.staging

    @contextlib.contextmanager
    def _locked(self, patience: float) -> Iterator[None]:
        """Keep other local writers out, with any interrupted commit finished."""
        try:
            for output in sorted(self.outputs, key=lambda output: output.target.path):
                self._lock(output, patience)
            self._recover()
            yield
        finally:
            for output in self.outputs:
                output.lock.release()

    def begin(self, expects_manifest: bool, names: Sequence[Sequence[str]] = ()) -> None:
        """Find the sets, and clear what dead attempts have left."""
        try:
            with self._locked(BEGIN_SECONDS):
                for output in self.outputs:
                    attempts.sweep(output, len(self.outputs))
                self.finished = not self._lacking()
                for attempt in () if self.finished else self._attempts:
                    output = attempt.output
                    if output.manifest is None and not output.target.store.is_remote:
                        output.manifest_file.remove()  # of deleted files, whose names may recur
                    self._claim(attempt)
                    self._claimed.append(attempt)
                    attempt.discard()  # of an earlier process with the same id
            if self.finished:
                self.end(keep_shards=False)
            else:
                self.restart()
                self._check_conditions(quietly=False)
        except BaseException:
            self.end(keep_shards=False)
            raise

    def detach(self) -> str:
        """Unlock, but leave the staging for another process to `attach` to with this ticket."""
        ticket = super().detach()
        self._claimed = []
        self.end(keep_shards=False)
        return ticket

    def attach(self, ticket: str, tags: Sequence[str]) -> None:
        """In place of `begin`: take over from a process that has detached."""
        self._use_tags(tags)
        with self._locked(COMMIT_SECONDS):  # so that no sweep holds an attempt's lock
            for attempt in self._attempts:
                self._claim(attempt)
        self._check_ticket(ticket)
        self._claimed = list(self._attempts)
        self._lacking()
        self._check_conditions(quietly=True)

    def _claim(self, attempt: Attempt) -> None:
        if not attempt.claim():
            raise TfrioError(
                f"the append {self._id!r} to {attempt.output.target} is already being written by "
                "another process or Writer"
            )

    def _lacking(self) -> list[Attempt]:
        """The attempts whose sets do not have this append yet."""
        found = [(attempt, attempt.output.live_manifest()) for attempt in self._attempts]
        for output in (attempt.output for attempt, listed in found if listed is None):
            listing = output.survey()
            if output.live_manifest() is not None:  # another append has just made it
                continue
            name = output.target.name
            if name in listing and (owner := output.neighbours.owner(name, listing[name])):
                raise TfrioError(f"{output.target} is a shard of the set {owner!r}; append to that")
            if output.old:
                raise TfrioError(
                    f"cannot append to {output.target}: it has no manifest to say how its features "
                    "are stored. Copy it to a new name with tfrio.convert, and append to that"
                )
        return [a for a, listed in found if not (listed and listed.append_like(a.tag))]

    def _check_conditions(self, quietly: bool) -> None:
        first = self.outputs[0]
        store = first.target.store
        if store.is_remote and not store.has_atomic_write_if((first.staging.folder / "probe").path):
            for output in self.outputs:
                output.is_conditional = False
            if not quietly:
                warn(
                    f"the store of {first.target} has no conditional writes, so of two appends at "
                    "once one may be lost; append to this set from one job at a time"
                )

    def restart(self) -> None:
        """Drop whatever is staged."""
        for output in self.outputs:
            output.staging.clear()
            output.meta.store.make_folder(output.staging.folder.path)
            if output.manifest is not None:  # what joins a private set is private on its way, too
                model = output.folder / output.manifest.shards[0].name
                output.meta.store.copy_access(model.path, output.staging.folder.path)

    def commit(
        self,
        sets: Sequence[tuple[Manifest, Sequence[Receipt]]],
        keep_manifest: bool,
        upload: Upload | None = None,
    ) -> None:
        """Add each output's shards. Afterwards each output's `manifest` is its whole set's."""
        commit, given = os.urandom(8).hex(), dict(zip(self._attempts, sets, strict=True))
        with self._locked(COMMIT_SECONDS):
            planned = {a: self._intent(a, commit, *given[a]) for a in self._lacking()}
            for attempt, intent in planned.items():
                attempt.save_plan(intent, len(planned))
                if self._fsync:
                    sync_upwards(attempt.staging.folder)
            for attempt, intent in planned.items():
                intents.move_in(intent, intent.moves, attempt.output.target, attempt.staging)
            self._in_doubt = self.outputs[0].target.store.is_remote or len(planned) > 1
            try:
                self._land({attempt.output: intent for attempt, intent in planned.items()})
            except TfrioError:
                self._in_doubt = any(output.intent_file.stat() for output in self.outputs)
                raise
            self._in_doubt = False
        self.finished = not any(
            listed and any(append.tag == attempt.tag for append in listed.appends)
            for attempt in planned
            for listed in [attempt.output.manifest]
        )

    def _intent(
        self, attempt: Attempt, commit: str, added: Manifest, receipts: Sequence[Receipt]
    ) -> Intent:
        output = attempt.output
        old = output.manifest
        if old is not None and not any(shard.records for shard in added.shards):
            added, receipts = added._replace(shards=[]), []  # only its id is recorded
        added = added._replace(appends=(Append(attempt.tag, self._id),))
        merged_manifest(old, added)  # raises before any file has moved
        intent = Intent(commit, moves_of(added, receipts, staged=True), [], added, True, True)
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
            if attempts.put_intent(first, intent):
                attempts.land_together(parts)
                return
            attempts.pause(tries)
            self._recover()
        raise attempts.too_busy(first)

    def end(self, keep_shards: bool) -> str | None:
        """Tidy up and unlock. It may be called at any moment, and again if it was interrupted."""
        try:
            if self._in_doubt:
                return (
                    f"The commit of the append to {self.outputs[0].target} was interrupted, and "
                    "may still take effect. A call with an append_id is safe to repeat."
                )
            for attempt in self._claimed:
                with contextlib.suppress(OSError, TfrioError):
                    attempt.discard()
                    if attempt.output.target.store.is_remote:  # earlier attempts with this id
                        attempts.sweep(attempt.output, len(self.outputs))
            return None
        finally:
            self._claimed = []
            for attempt in self._attempts:
                attempt.release()
            self._unlock()
