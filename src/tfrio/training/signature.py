"""What a loader's batches hold once transformed, which only running the transform can tell."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.frameworks.outputs import Output, has_values, leaves, map_leaves
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array, Ragged
from tfrio.training.batching import Batch, Format
from tfrio.training.padding import varies
from tfrio.training.passes import Cursor, Pass
from tfrio.training.recipe import Recipe
from tfrio.training.streams import Plan
from tfrio.transforms.protocol import BatchRng, ColumnTransform, Step, vocabulary_of

_SAMPLE_BATCHES = 8  # that a user's function is run on, to see which of its sizes vary


class Signature(NamedTuple):
    """The values of a batch.

    Attributes:
        nesting: If a function makes the batch: its dicts and tuples, with names for the values.
    """

    outputs: dict[str, Output]
    nesting: object = None


def first_batches(recipe: Recipe, batch_size: int, count: int, form: Format) -> list[Batch]:
    """Make the first batches, in the order of the files and with no threads."""
    batches = Pass(recipe, Plan(batch_size, is_sample=True), Cursor(0)).batches(form, 1, 0)
    with contextlib.closing(batches):
        return list(itertools.islice(batches, count))


def signature_of(recipe: Recipe, batch_size: int) -> Signature:
    """Describe a loader's batches. With no records, the transform is taken to change nothing."""
    known, transforms = dict(recipe.batcher.outputs), recipe.transforms
    unpadded = [name for name in recipe.batcher.early if not known[name].is_padded]
    for name, output in recipe.after_early_steps(unpadded, batch_size).items():
        known[name] = _with_varying_axes(output, transforms.early[name])
    is_finished = not (transforms.function or transforms.late)
    if is_finished or not (unfinished := first_batches(recipe, batch_size, 1, "unfinished")):
        return Signature(known)
    (before,) = unfinished
    batches = first_batches(recipe, batch_size, _SAMPLE_BATCHES, recipe.format)
    if recipe.format == "arrow" and hasattr(batches[0], "schema"):
        batches = [{name: batch[name] for name in batch.schema.names} for batch in batches]
    rows = len(next(iter(before.values()), ()))
    samples, varying = [leaves(batch) for batch in batches], _varying_sizes(before, known)
    outputs = {} if transforms.function else known
    for name in samples[0] if transforms.function else transforms.late:
        outputs[name] = _observed(name, [s[name] for s in samples if name in s], rows, varying)
        if not transforms.function:
            vocabulary = vocabulary_of([*transforms.early.get(name, ()), *transforms.late[name]])
            feature = dataclasses.replace(outputs[name].feature, vocabulary=vocabulary)
            outputs[name] = outputs[name]._replace(feature=feature)
    if transforms.function and recipe.format == "numpy":
        kept = _untouched(recipe, before)
        outputs |= {name: known[key] for name, key in kept.items() if name in outputs}
    return Signature(outputs, map_leaves(lambda name, _: name, batches[0]))


def _with_varying_axes(output: Output, steps: Sequence[Step]) -> Output:
    """Allow for sizes that differ from batch to batch, as those of images that keep their own."""
    own = [step for step in steps if isinstance(step, ColumnTransform)]
    if not (axes := [axis for step in own for axis in step._varying_axes]):
        return output
    shape, is_dense = list(output.feature.shape or ()), not varies(output.feature)
    for axis in axes:
        shape[axis] = None
    feature = dataclasses.replace(output.feature, shape=tuple(shape), encoding="tensor")
    return Output(feature, output.length, is_dense, shape[0] if is_dense else None)


def _varying_sizes(batch: Mapping[str, object], outputs: Mapping[str, Output]) -> set[int]:
    """List the sizes in this batch that will differ in the next: those of its longest rows."""
    sizes = set()
    for name, output in outputs.items():
        value = batch[name]
        if isinstance(value, Ragged):
            sizes.add(int(value.lengths.max(initial=0)))
        elif output.is_padded and output.width is None:
            sizes.add(np.shape(np.asarray(value))[1 + (output.length is not None)])
    # A language model's inputs and targets are one shorter.
    return {size + change for size in sizes for change in (-1, 0, 1)}


def _observed(name: str, samples: Sequence[Array | Ragged], rows: int, varying: set[int]) -> Output:
    """Describe what a transform gives, judging by its results for some batches.

    Args:
        rows: The items in the first of those batches.
        varying: Sizes in the first batch that are known to differ in others.
    """
    # Empty lists do not show their type.
    value, levels, nullable = max(samples, key=has_values), 0, False
    while isinstance(value, Ragged):
        levels, nullable, value = levels + 1, nullable or value.mask is not None, value.values
    array = np.asanyarray(value)
    if array.dtype == object:
        first = array.flat[0] if array.size else ""
        dtype = (
            "string" if isinstance(first, str) else "bytes" if isinstance(first, bytes) else None
        )
    else:
        dtype = "bfloat16" if array.dtype.name == "bfloat16" else dtypes.name_of(array.dtype)
    if dtype is None or not array.ndim or levels > 2:
        raise TypeError(
            f"the transform must give an array or a Ragged, with a row for each item, for {name!r}"
        )
    others = [sample.shape[1 + levels :] for sample in samples]
    inner = [
        None if size in varying or len(set(sizes)) > 1 else size
        for size, sizes in zip(array.shape[1:], zip(*others))
    ]
    shape = (None,) * min(levels, 1) + tuple(inner)
    # Only this encoding allows any shape and dtype.
    encoding = "tensor" if None in shape[1:] or dtype in dtypes.COMPLEX else None
    nullable = nullable or bool(np.ma.is_masked(array))
    feature = Feature(dtype, shape, encoding=encoding, sequence=levels > 1, nullable=nullable)
    is_dense = not levels and None in shape
    width = shape[0] if is_dense else None
    return Output(feature, None, is_dense, width, not levels and len(samples[0]) != rows)


def _untouched(recipe: Recipe, batch: dict[str, Batch]) -> dict[str, str]:
    """Find the values that the functions pass on unchanged, and the keys that those came from."""
    copies, rng = copy.deepcopy(batch), BatchRng(np.random.default_rng(0))
    result = leaves(recipe.batcher.finished(dict(batch), rng, "numpy"))
    keys = {id(value): key for key, value in batch.items() if _is_same(value, copies[key])}
    return {name: keys[id(value)] for name, value in result.items() if id(value) in keys}


def _is_same(first: Batch, second: Batch) -> bool:
    if isinstance(first, Ragged):
        return _is_same(first.values, second.values)
    return bool(first.dtype == object or first.tobytes() == second.tobytes())
