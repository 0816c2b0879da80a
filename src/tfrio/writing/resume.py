"""Resume a write: tell one job from another, and find where an interrupted one goes on."""

from __future__ import annotations

import functools
import json
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrio.formats.source import Source, digest
from tfrio.schema.feature import schema_to_json
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.commit.transaction import Transaction
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import Receipt, record_crcs
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.inference.types import Inference
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Position
from tfrio.writing.sources.base import ComputedSource
from tfrio.writing.sources.checksums import InputChecksum

# In a manifest's `job`: the numbers of items and rows, and the `InputChecksum` at their end.
CHECKSUM = "checksum"
FUNCTIONS = "functions"  # there too: the Python that ran the user's functions, and their digest


def identity_of(options: Options, compression: str | None, source: Source) -> dict[str, object]:
    """List what must be unchanged for a write to be resumed. Default options are left out."""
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
        "append": options.joins_set or None,
        **source.identity(),
    }
    return dict(json.loads(json.dumps({k: v for k, v in identity.items() if v is not None})))


def function_identity(function: object) -> object:
    """Describe a function or a `transform` by what stays the same from one run to the next."""
    if isinstance(function, Mapping):
        return {name: function_identity(member) for name, member in function.items()}
    if isinstance(function, tuple):
        steps = list(map(function_identity, function))
        return steps[0] if len(steps) == 1 else steps
    if function is None:
        return None
    return function._digest() if hasattr(function, "_digest") else "a function"


def _steps(options: Options) -> list[object]:
    transform = options.transform or {}
    return [transform] if callable(transform) else [s for each in transform.values() for s in each]


def functions_of(options: Options, source: Source) -> list[str] | None:
    """Hash the code and the defaults of a write's functions, but not what they call or read."""
    codes = []
    computed = [source.function] if isinstance(source, ComputedSource) else []
    for function in [*_steps(options), *computed]:
        while isinstance(function, functools.partial):
            function = function.func
        if code := getattr(function, "__code__", None):
            defaults = getattr(function, "__defaults__", None) or ()
            codes.append([_code(code), [d for d in defaults if isinstance(d, int | float | str)]])
    return [sys.implementation.cache_tag, digest(codes)] if codes else None


def _code(value: object) -> object:
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, list(map(_code, value.co_consts))]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def has_other_functions(output: Output, functions: list[str] | None) -> bool:
    """Return whether a finished set is known to have been made by other code."""
    recorded = output.manifest and output.manifest.job.get(FUNCTIONS)
    return bool(recorded and functions and recorded[0] == functions[0] and recorded != functions)


def new_checksum(
    options: Options, source: Source, transaction: Transaction
) -> InputChecksum | None:
    """Start the checksum of a write's input, unless no resume could need it."""
    if transaction.finished and transaction.outputs[0].manifest is None:
        # The records are all that there is to compare with, and may have been split or shuffled.
        checksum = InputChecksum(of_items=False, of_values=False)
        files = [_summed(output, name) for output in transaction.outputs for name in output.old]
        checksum.unordered = sum(count for count, _ in files), sum(total for _, total in files)
        return checksum
    if source.identified or options.joins_set:
        return None
    # Vocabularies and hashes always give the same, and a sidecar has values that the records lack.
    of_values = any(getattr(step, "_is_random", True) for step in _steps(options))
    return InputChecksum(isinstance(source, ComputedSource), of_values or bool(options.sidecar))


def recorded_end(output: Output) -> Any:
    """Return the checksum that a finished set keeps of its input. Older releases kept none."""
    return output.manifest and output.manifest.job.get(CHECKSUM)


def take_over(
    transaction: Transaction,
    inference: Inference,
    source: Source,
    checksum: InputChecksum | None,
    is_pushed: bool,
) -> tuple[Position, list[tuple[int, str]]]:
    """Keep what can be used of an earlier attempt, and tell `checksum` what input that had.

    Return where the input starts, and the number and reason of each skip before that.
    """
    # Where records are summed, they are made again, and the sinks drop those that are kept.
    starts_again = is_pushed or (checksum is not None and not checksum.of_values)
    if transaction.finished and checksum is not None and not checksum.unordered:
        items, rows, crc = recorded_end(transaction.outputs[0])
        checksum.limit = items if checksum.of_items else rows
        checksum.expected = {checksum.limit: crc}
        return Position() if starts_again else Position(items, rows), []
    state = transaction.state
    if state is None:
        return Position(), []
    kept = [_unbroken(output.kept) for output in transaction.outputs]
    rows = max((receipts[-1].progress["row"] for receipts in kept if receipts), default=0)
    if not Inference.can_resume(state["inference"], rows):
        kept = [[] for _ in kept]
    transaction.keep(kept)
    if not any(kept):
        return Position(), []
    inference.resume(state["inference"])
    source.restore(state["source"])
    if checksum is not None:
        marks = (receipts[-1].progress.get(CHECKSUM) for receipts in kept if receipts)
        checksum.expected = dict(filter(None, marks))
    # Splits end their shards at different rows. The others drop the rows that come again.
    behind = min(kept, key=lambda receipts: receipts[-1].progress["item"] if receipts else -1)
    if not behind or starts_again:
        return Position(), []
    last = behind[-1].progress
    return Position(last["item"], last["item_row"]), _saved_skips(behind)


def _unbroken(receipts: list[Receipt]) -> list[Receipt]:
    """Return the shards from the first up to one that is missing."""
    kept: list[Receipt] = []
    for receipt in receipts:
        if receipt.number == len(kept):
            kept.append(receipt)
    return kept


def _saved_skips(receipts: list[Receipt]) -> list[tuple[int, str]]:
    """List each skip once: after a resume, a receipt may repeat those of the receipts before it."""
    saved: list[tuple[int, str]] = []
    done = 0
    for receipt in receipts:
        saved += [(item, reason) for item, reason in receipt.progress["skips"] if item >= done]
        done = receipt.progress["item"]
    return saved


def _summed(output: Output, name: str) -> tuple[int, int]:
    """Count the records in one of a set's files, and add up their CRCs."""
    count = total = 0
    for crcs in record_crcs(output.folder / name):
        count, total = count + len(crcs), total + int(crcs.sum(dtype=np.uint64))
    return count, total


def finished_set(output: Output) -> Manifest:
    """Return the manifest of a finished set, or as much as its files can tell."""
    if output.manifest is not None:
        return output.manifest
    shards = []
    for name in sorted(output.old, key=natural_key):
        stat = (output.folder / name).stat()
        shards.append(Shard(name, stat.size if stat else 0, _summed(output, name)[0], "", ""))
    return Manifest(output.target.name, shards, None, [], False, {})
