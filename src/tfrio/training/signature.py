"""What a loader's batches hold once transformed, which only running the transform can tell."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from tfrio.frameworks.outputs import Output, leaves, map_leaves, observed, varying_sizes
from tfrio.schema.ragged import Ragged
from tfrio.training.batching import Batch
from tfrio.training.passes import Cursor, Pass
from tfrio.training.recipe import Recipe
from tfrio.training.streams import Plan
from tfrio.transforms.protocol import vocabulary_of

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


def first_batches(
    recipe: Recipe, batch_size: int, count: int, runs_functions: bool = True
) -> list[Batch]:
    """Make the first batches, in the order of the files and with no threads."""
    recipe = recipe.for_sample(runs_functions)
    batches = Pass(recipe, Plan(batch_size), Cursor(0)).batches(recipe.format, 1, 0)
    with contextlib.closing(batches):
        return list(itertools.islice(batches, count))


def signature_of(recipe: Recipe, batch_size: int) -> Signature:
    """Describe a loader's batches. With no records, the transform is taken to change nothing."""
    batcher, transforms = recipe.batcher, recipe.batcher.transforms
    plain = [] if transforms.is_empty else first_batches(recipe, batch_size, 1, False)
    if not plain:
        return Signature(batcher.outputs)
    (before,) = plain
    rows = len(next(iter(before.values()), ()))
    known = batcher.outputs | {n: batcher.early_output(n, before[n], rows) for n in batcher.early}
    for name, steps in transforms.early.items():
        known[name] = _with_vocabulary(known[name], vocabulary_of(steps))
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
    for name, steps in transforms.late.items() if not transforms.function else ():
        vocabulary = vocabulary_of([*transforms.early.get(name, ()), *steps])
        outputs[name] = _with_vocabulary(outputs[name], vocabulary)
    if transforms.function and recipe.format == "numpy":
        kept = _untouched(recipe, before, rows)
        outputs |= {name: known[key] for name, key in kept.items() if name in outputs}
    return Signature(outputs, map_leaves(lambda name, _: name, batches[0]))


def _with_vocabulary(output: Output, vocabulary: str | None) -> Output:
    if vocabulary is None:
        return output
    feature = dataclasses.replace(output.feature, vocabulary=vocabulary, class_names=None)
    return output._replace(feature=feature)


def _untouched(recipe: Recipe, batch: dict[str, Batch], rows: int) -> dict[str, str]:
    """Find the values that the functions pass on unchanged, and the keys that those came from."""
    copies = copy.deepcopy(batch)
    result = leaves(recipe.batcher.finished(dict(batch), rows, np.random.default_rng(0), "numpy"))
    keys = {id(value): key for key, value in batch.items() if _is_same(value, copies[key])}
    return {name: keys[id(value)] for name, value in result.items() if id(value) in keys}


def _is_same(first: Batch, second: Batch) -> bool:
    if isinstance(first, Ragged):
        return _is_same(first.values, second.values)
    return bool(first.dtype == object or first.tobytes() == second.tobytes())
