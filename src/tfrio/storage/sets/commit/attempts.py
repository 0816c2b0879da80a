"""Stage, commit and clean up one attempt at one append.

An attempt saves its plan, moves its files to their final names, and then adds them to the manifest.
Until that last step readers pass over the files, and the plan tells others what to remove.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Mapping, Sequence

from tfrio.errors import SchemaError, TfrioError
from tfrio.storage.sets import intent as intents
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit.locks import WriterLock
from tfrio.storage.sets.commit.merging import merged_manifest
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.intent import Intent
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import TICKET, Staging

TRIES = 50
_PLAN = "plan"


def pause(tries: int) -> None:
    """Let the writers that collided fall out of step."""
    time.sleep(random.SystemRandom().uniform(0, min(0.02 * tries, 1)))


class Attempt:
    """An append to one output, under one tag. On a local disk, its lock shows that it is alive."""

    def __init__(self, output: Output, tag: str) -> None:
        self.output, self.tag = output, tag
        self._lock = WriterLock(output.appends_folder, tag)

    @property
    def staging(self) -> Staging:
        """The folder of its own in which it is staged."""
        return Staging(self.output.appends_folder / self.tag, self.output.fsync)

    def lock(self, may_expire: bool = True) -> bool:
        """Take or confirm its lock. In a bucket each attempt has its own tag, and needs none."""
        self.staging.refuse_link()
        return self.output.target.store.is_remote or self._lock.acquire(may_expire=may_expire)

    def unlock(self) -> None:
        """Give up its lock."""
        self._lock.release()
        with contextlib.suppress(OSError):
            self.output.meta.store.prune(self.output.appends_folder.path)

    def save_plan(self, intent: Intent, outputs: int) -> None:
        """Record what is about to be moved, for an append to so many outputs."""
        self.staging.save(_PLAN, "intent", **intent.to_json(), outputs=outputs)

    def plan(self) -> tuple[Intent | None, int]:
        """Return what `save_plan` recorded, if it got so far."""
        saved = self.staging.load(_PLAN, "intent")
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if saved is not None:
                return intents.parse_intent(saved), int(saved["outputs"])
        return None, 0

    def discard(self) -> None:
        """Remove its staging, and whichever of its files the manifest does not list."""
        plan, _ = self.plan()
        if plan is not None:
            listed = self.output.load_manifest()
            if listed is None or self.tag not in (append.tag for append in listed.appends):
                names = [name for name in plan.names if naming.append_tag(name) == self.tag]
                intents.remove_files(self.output.folder, names, self.output.fsync)
                intents.remove_block_tables(self.output.meta, names)
        self.staging.clear()


def attempts_of(output: Output) -> list[Attempt]:
    """List the attempts that are under way, or were interrupted."""
    names = output.meta.store.names(output.appends_folder.path)
    tags = {name.partition(".")[0] for name in names}
    return [Attempt(output, tag) for tag in sorted(tags) if naming.is_append_tag(tag)]


def sweep(output: Output, outputs: int) -> None:
    """Remove what attempts have left that can no longer be committed.

    In a bucket or from another machine, a dead attempt looks like a live one, so it stays until its
    id is in the manifest.

    Args:
        outputs: The number of outputs whose interrupted commits have just been finished.
    """
    for attempt in attempts_of(output):
        listed = output.live_manifest()
        is_done = listed is not None and listed.append_like(attempt.tag) is not None
        try:
            if (is_done or not output.target.store.is_remote) and attempt.lock(may_expire=False):
                # The intent of an append to more outputs may lie with one that was not looked at.
                plan, parts = attempt.plan()
                is_waiting = plan is None and (attempt.staging.folder / TICKET).stat()
                if is_done or (parts <= outputs and not is_waiting):
                    if not output.target.store.is_remote:
                        output.remove_temporaries()
                    attempt.discard()
        finally:
            attempt.unlock()


def land(output: Output, added: Manifest) -> None:
    """Add shards that are in place to the manifest, unless it has them or another attempt's."""
    for tries in range(TRIES):
        old = output.live_manifest()
        if old is not None and old.append_like(added.appends[0].tag):
            return
        new, place = merged_manifest(old, added), output.manifest_file
        if not _is_being_overwritten(output) and place.store.write_if(
            place.path, new.dumps(), output.manifest_stat, output.fsync
        ):
            output.manifest = new
            return
        pause(tries)
    raise too_busy(output)


def _is_being_overwritten(output: Output) -> bool:
    """Look for an overwrite's intent. Do so after reading the manifest, or one could slip by."""
    intent = output.load_intent() if output.target.store.is_remote else None
    return intent is not None and not intent.is_append


def too_busy(output: Output) -> TfrioError:
    """Make the error for an append that lost the race every time."""
    return TfrioError(f"cannot append to {output.target}: other writers keep changing it")


def land_together(parts: Mapping[Output, Intent]) -> None:
    """Finish an append to several outputs, once one has its intent. Many may at once."""

    def remove_intents() -> None:
        for output, intent in reversed(list(parts.items())):
            if output.has_intent(intent):
                output.remove_intent()

    for output, intent in parts.items():
        output.put_intent(intent)
    olds = [(output.live_manifest(), intent.manifest) for output, intent in parts.items()]
    try:
        if not any(old and old.append_like(added.appends[0].tag) for old, added in olds):
            for old, added in olds:
                merged_manifest(old, added)
    except SchemaError:  # another append has just changed a set, and none has had this one yet
        remove_intents()
        raise
    for output, intent in parts.items():
        land(output, intent.manifest)
    remove_intents()


def finish_interrupted(outputs: Sequence[Output], intent: Intent, holder: Output) -> None:
    """Finish the append whose intent was found at `holder`, for each output with its plan."""
    parts = {}
    for output in outputs:
        plans = [intent] if output is holder else [a.plan()[0] for a in attempts_of(output)]
        for plan in plans:
            if plan and plan.commit == intent.commit:
                parts[output] = plan
    land_together(parts)
