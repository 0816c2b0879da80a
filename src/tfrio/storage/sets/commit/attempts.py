"""Stage, commit and clean up one attempt at one append.

An attempt saves its plan, moves its files to their final names, and then adds them to the manifest.
Until that last step readers pass over the files, and the plan tells others what to remove.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Mapping

from tfrio.errors import SchemaError, TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit.locks import WriterLock
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.intent import Base, Intent
from tfrio.storage.sets.manifest import Append, Manifest
from tfrio.storage.sets.staging import PLAN, TICKET

TRIES = 50


class Attempt:
    """An append to one output, under one tag. Its lock shows that it is alive."""

    def __init__(self, output: Output, tag: str) -> None:
        self.output, self.tag = output, tag
        self.staging = output.staging_at(tag)
        self._lock = WriterLock(output.appends_folder, tag)

    def lock(self, patience: float = 0, may_expire: bool = True) -> bool:
        """Take or confirm its lock."""
        self.staging.refuse_link()
        return self._lock.acquire(patience, may_expire)

    def unlock(self) -> None:
        self._lock.release()
        with contextlib.suppress(OSError):
            self.output.meta.store.prune(self.output.appends_folder.path)

    def plan(self) -> tuple[Intent | None, int]:
        """Return what it was about to move, if it got so far, and its number of outputs."""
        saved = self.staging.load(PLAN, "intent")
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if saved is not None:
                return intents.parse_intent(saved), int(saved["outputs"])
        return None, 0

    def discard(self) -> None:
        """Remove its staging, and whichever of its files the manifest does not list."""
        plan, _ = self.plan()
        if plan is not None and plan.is_append:
            listed = self.output.load_manifest()
            unlisted = plan.names - intents.files_of(listed.shards if listed else ())
            names = [name for name in unlisted if naming.append_tag(name) == self.tag]
            intents.remove_files(self.output.folder, names, self.output.fsync)
            intents.remove_block_tables(self.output.meta, names)
        self.staging.clear()


def attempts_of(output: Output) -> list[Attempt]:
    """List the attempts that are under way, or were interrupted."""
    names = output.meta.store.names(output.appends_folder.path)
    tags = {name.partition(".")[0] for name in names}
    return [Attempt(output, tag) for tag in sorted(tags) if naming.is_append_tag(tag)]


def sweep(output: Output, outputs: int, waits: bool = False) -> tuple[Append, ...]:
    """Remove what attempts have left that can no longer be committed.

    On a disk, a dead attempt from another machine looks like a live one, so it stays.

    Args:
        outputs: The number of outputs whose interrupted commits have just been finished.
        waits: In a bucket, wait for each lock to be renewed or to expire. Otherwise an attempt
            stays there until its id is in the manifest.

    Returns:
        The dead appends in a bucket that may have moved files in. One could yet wake and land, so
        a later sweep removes it, once the manifest lists it as deleted.
    """
    is_remote, dead = output.target.store.is_remote, []
    for attempt in attempts_of(output):
        listed = output.live_manifest(may_lack_shards=True)
        is_done = listed is not None and _has_had(listed, attempt.tag)
        if is_remote and not (is_done or (waits and attempt.tag != output.attempt)):
            continue
        try:
            # In a bucket no two attempts share a tag, so one that is done needs no lock.
            if attempt.lock(may_expire=waits and not is_done) or (is_remote and is_done):
                # The intent of an append to more outputs may lie with one that was not looked at.
                plan, parts = attempt.plan()
                is_waiting = plan is None and (attempt.staging.folder / TICKET).stat()
                if not is_done and (parts > outputs or is_waiting):
                    continue
                if not is_remote:
                    output.remove_temporaries()
                if is_remote and not is_done and plan and plan.is_append:
                    dead.append(Append(attempt.tag, None))
                else:
                    attempt.discard()
        finally:
            attempt.unlock()
    return tuple(dead)


def land(output: Output, added: Manifest) -> None:
    """Add shards that are in place to the manifest, unless it has them or another attempt's."""
    for tries in range(TRIES):
        old = output.live_manifest()
        if old is not None and _has_had(old, added.appends[0].tag):
            return
        new, place = merged_manifest(old, added), output.manifest_file
        is_shut_out = place.store.is_remote and output.is_being_changed()
        if not is_shut_out and place.store.write_if(
            place.path, new.dumps(), output.manifest_stat, output.fsync
        ):
            output.manifest = new
            return
        _pause(tries)
    raise too_busy(output)


def _pause(tries: int) -> None:
    """Let the writers that collided fall out of step."""
    time.sleep(random.SystemRandom().uniform(0, min(0.02 * tries, 1)))


def _has_had(listed: Manifest, tag: str) -> bool:
    """Return whether an append has landed, or was rolled back or found dead."""
    return bool(listed.append_like(tag)) or any(append.tag == tag for append in listed.deleted)


def too_busy(output: Output) -> TfrioError:
    """Make the error for an append that lost the race every time."""
    return TfrioError(f"cannot commit to {output.target}: other writers keep changing it")


def land_together(parts: Mapping[Output, Intent]) -> None:
    """Finish an append to several outputs, once one has its intent. It needs their locks."""
    for output, intent in parts.items():
        output.put_intent(intent)
    olds = [(output.live_manifest(), intent.manifest) for output, intent in parts.items()]
    try:
        if not any(old and _has_had(old, added.appends[0].tag) for old, added in olds):
            for old, added in olds:
                merged_manifest(old, added)
    except SchemaError:  # another append has just changed a set, and none has had this one yet
        remove_intents(parts)
        raise
    for output, intent in parts.items():
        land(output, intent.manifest)
    remove_intents(parts)


def remove_intents(parts: Mapping[Output, Intent]) -> None:
    """Remove those intents of a commit that were written, the first one last."""
    for output, intent in reversed(list(parts.items())):
        if output.has_intent(intent):
            output.remove_intent()


def rebased(output: Output, intent: Intent) -> Intent:
    """Add to a change's manifest the appends that have landed since it was worked out.

    In a bucket those take no lock, so call this only once the intent is written. It then changes
    the manifest's version, which fails the conditional write of any append that has not seen it.

    Raises:
        TfrioError: If anything else has landed, or an append that does not fit the change.
    """
    assert intent.base is not None
    store, probe = output.meta.store, output.staging_at(intent.attempt).folder / "probe"
    takes_no_lock = store.is_remote and store.has_atomic_write_if(probe.path)
    for tries in range(TRIES):
        now = output.load_manifest()
        if (new := _with_appends(intent, intent.base, now)) is None:
            raise conflict(output)
        if not takes_no_lock or output.fence(intent, now or new):
            output.manifest_stat, output.listed = output.manifest_file.stat(), None
            return intent._replace(manifest=new, base=Base.of(now, intent.base.attempt))
        _pause(tries)
    raise too_busy(output)


def _with_appends(intent: Intent, base: Base, now: Manifest | None) -> Manifest | None:
    shards, appends, digest, _ = base
    if now is None:
        return None if shards else intent.manifest
    if now.commit == intent.commit:  # an earlier try has got this far
        return now
    late = now._replace(shards=now.shards[shards:], appends=now.appends[appends:])
    is_repeated = any(intent.manifest.append_like(append.tag) for append in late.appends)
    if is_repeated or (now.digest(shards) != digest if shards else not late.appends):
        return None
    return merged_manifest(intent.manifest, late) if late.appends else intent.manifest


def conflict(output: Output) -> TfrioError:
    """Make the error for a change that would undo another commit."""
    return TfrioError(
        f"another commit has changed the same records of {output.target} since this call began, "
        "so this one has changed nothing; repeat it if it is still wanted"
    )
