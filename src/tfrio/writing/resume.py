"""`mode="resume"`: what tells one job from another, and where an interrupted one goes on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfrio.formats.source import digest
from tfrio.schema.feature import schema_to_json
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Transaction
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.inference.types import Inference
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Position
from tfrio.writing.sources.base import Source


def identity_of(options: Options, compression: str | None, source: Source) -> dict[str, object]:
    """What must be unchanged for a write to be resumed. Options at their default are left out."""
    split = options.split
    identity = {
        "the number of items": source.length,
        "schema": digest(schema_to_json(options.schema)) if options.schema else None,
        "columns": options.columns and digest(options.columns),
        "transform": function_identity(options.transform),
        "compression": compression,
        "compression_level": compression and options.compression_level,
        "shards": options.shards,
        "max_shard_bytes": options.max_shard_bytes,
        "max_shard_records": options.max_shard_records,
        "split": split and [list(split.fractions.items()), split.by, split.seed],
        "sidecar": options.sidecar or None,
        "sidecar_name": options.sidecar_name,
        "rename": digest(options.rename) if options.rename else None,
        "strict": options.strict or None,
        "shuffle": options.shuffle or None,
        "seed": options.seed or None,
        "partition_by": options.partition_by or None,
        "append": options.mode == "append" or None,
        **source.identity(),
    }
    return dict(json.loads(json.dumps({k: v for k, v in identity.items() if v is not None})))


def function_identity(function: object) -> object:
    """As much of a function, or of a `transform`, as stays the same from one run to the next."""
    if isinstance(function, Mapping):
        return {name: function_identity(member) for name, member in function.items()}
    if isinstance(function, tuple):
        steps = list(map(function_identity, function))
        return steps[0] if len(steps) == 1 else steps
    if function is None:
        return None
    return function._digest() if hasattr(function, "_digest") else "a function"


class Resumption(NamedTuple):
    """Where the input starts, and the number and reason of each skip before that."""

    start: Position = Position()
    skips: Sequence[tuple[int, str]] = ()


def take_over(transaction: Transaction, inference: Inference, source: Source) -> Resumption:
    """Keep what can be used of an interrupted write's shards, and restore the state they left."""
    state = transaction.state
    if state is None:
        return Resumption()
    kept = [_unbroken(output.kept) for output in transaction.outputs]
    rows = max((receipts[-1].progress["row"] for receipts in kept if receipts), default=0)
    if not Inference.can_resume(state["inference"], rows):
        kept = [[] for _ in kept]
    transaction.keep(kept)
    if not any(kept):
        return Resumption()
    inference.resume(state["inference"])
    source.restore(state["source"])
    # Splits end their shards at different rows. The others drop the rows that come again.
    behind = min(kept, key=lambda receipts: receipts[-1].progress["item"] if receipts else -1)
    if not behind or source.pushes:
        return Resumption()
    last = behind[-1].progress
    return Resumption(Position(last["item"], last["item_row"]), _saved_skips(behind))


def _unbroken(receipts: list[Receipt]) -> list[Receipt]:
    """The shards from the first up to one that is missing."""
    kept: list[Receipt] = []
    for receipt in receipts:
        if receipt.number == len(kept):
            kept.append(receipt)
    return kept


def _saved_skips(receipts: list[Receipt]) -> list[tuple[int, str]]:
    """Each skip once: after a resume, a receipt may repeat those of the receipts before it."""
    saved: list[tuple[int, str]] = []
    done = 0
    for receipt in receipts:
        saved += [(item, reason) for item, reason in receipt.progress["skips"] if item >= done]
        done = receipt.progress["item"]
    return saved


def finished_set(output: Output) -> Manifest:
    """The manifest of a set that is already written, or as much as its files can tell."""
    if output.manifest is not None:
        return output.manifest
    shards = []
    for name in sorted(output.old, key=natural_key):
        stat = (output.folder / name).stat()
        assert stat is not None
        count = sum(len(block.starts) for block in RecordFile(output.folder / name, stat).blocks())
        shards.append(Shard(name, stat.size, count, "", ""))
    return Manifest(output.target.name, shards, None, [], False, None)
