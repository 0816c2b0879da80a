"""What a loader's batches hold once transformed, which only running the transform can tell."""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

from tfrio.frameworks.outputs import Output, leaves, map_leaves, observed, varying_sizes
from tfrio.reading.orders.runs import Plan
from tfrio.training.batching import Batch
from tfrio.training.passes import Pass
from tfrio.training.recipe import Recipe
from tfrio.training.state import Cursor

_SAMPLE_BATCHES = 8  # that a user's function is run on, to see which of its sizes vary


class Signature(NamedTuple):
    """The values of a batch.

    Attributes:
        nesting: If a function makes the batch: its dicts and tuples, with names for the values.
    """

    outputs: dict[str, Output]
    nesting: object = None

    @property
    def is_flat(self) -> bool:
        """Whether a batch is one dict of values."""
        return self.nesting in (None, {name: name for name in self.outputs})


def first_batches(recipe: Recipe, batch_size: int, count: int) -> list[Batch]:
    """In the order of the files, and with no threads."""
    batches = Pass(recipe, Plan(batch_size), Cursor(0)).batches(recipe.format, 1, 0)
    with contextlib.closing(batches):
        return list(itertools.islice(batches, count))


def signature_of(recipe: Recipe, batch_size: int) -> Signature:
    """With no record to transform, it is that of the batches before the transform."""
    batcher, transforms = recipe.batcher, recipe.batcher.transforms
    plain = [] if transforms.is_empty else first_batches(recipe.without_functions(), batch_size, 1)
    if not plain:
        return Signature(batcher.outputs)
    (before,) = plain
    rows = len(next(iter(before.values()), ()))
    known = batcher.outputs | {n: batcher.early_output(n, before[n], rows) for n in batcher.early}
    if not (transforms.function or transforms.late):
        return Signature(known)
    batches = first_batches(recipe, batch_size, _SAMPLE_BATCHES)
    if recipe.format == "arrow" and hasattr(batches[0], "schema"):
        batches = [{name: batch[name] for name in batch.schema.names} for batch in batches]
    samples, varying = [leaves(batch) for batch in batches], varying_sizes(before, known)
    outputs = {
        name: observed(name, [s[name] for s in samples if name in s], rows, varying)
        if transforms.function or name in transforms.late
        else known[name]
        for name in samples[0]
    }
    return Signature(outputs, map_leaves(lambda name, _: name, batches[0]))
