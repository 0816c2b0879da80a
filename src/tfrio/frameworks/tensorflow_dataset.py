"""A loader as a `tf.data.Dataset`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrio.errors import SchemaError, TfrioError
from tfrio.frameworks import adapting
from tfrio.frameworks.adapting import ENDLESS, Label, Loader, unmasked, with_label
from tfrio.frameworks.outputs import Output, TextBuffer, has_values, leaves, map_leaves
from tfrio.frameworks.tensorflow_parser import tf_dtype_name
from tfrio.schema.ragged import Ragged, Record
from tfrio.system import require

if TYPE_CHECKING:
    import tensorflow as tf


class _Layout(NamedTuple):
    """One key of a batch, as TensorFlow sees it."""

    dtype: str
    shape: list[int | None]
    levels: int  # how many of its dimensions are ragged


def _layout(output: Output, batch_size: int | None) -> _Layout:
    feature = output.feature
    outer = [None if output.has_own_rows else batch_size, *filter(None, [output.length])]
    dtype = tf_dtype_name(str(feature.dtype))
    shape = [*[None] * feature.sequence, *(feature.shape or ())]
    if output.is_padded:
        return _Layout(dtype, [*outer, output.width, *shape[1:]], 0)
    levels = feature.sequence + ((feature.shape or ())[:1] == (None,))
    return _Layout(dtype, outer + shape, levels and levels + len(outer) - 1)


def _checked(batch: Record, layouts: Mapping[str, _Layout]) -> Record:
    """Raise unless a function's batch is like the first ones. TensorFlow would just cast it."""
    if batch.keys() != layouts.keys():
        raise SchemaError(f"the transform gave {list(layouts)} at first, but now {list(batch)}")
    for name, (dtype, shape, levels) in layouts.items():
        value = batch[name]
        if (
            len(value.shape) != len(shape)
            or isinstance(value, Ragged) != bool(levels)
            or any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(value.shape, shape))
        ):
            raise SchemaError(
                f"the transform gave {name!r} the shape {tuple(shape)} at first, but now "
                f"{value.shape}. A TensorFlow dataset has one signature: pad to a fixed length, "
                "or return a tfrio.Ragged in every batch"
            )
        found = "string" if value.dtype.kind in "OSUT" else value.dtype.name
        if has_values(value) and tf_dtype_name(found) != dtype:
            raise SchemaError(
                f"the transform gave {name!r} the dtype {dtype} at first, but now {found}; "
                "a TensorFlow dataset needs the same one in every batch"
            )
    return batch


def _refuse_sharding_twice(world_size: int) -> None:
    module = getattr(sys.modules.get("keras"), "distribution", None)
    distribution: Any = module and module.distribution()
    if getattr(distribution, "auto_shard_dataset", False) and distribution.num_processes > 1:
        raise TfrioError(
            f"the loader divides the data among world_size={world_size} ranks, and Keras would "
            "divide each part again; make the distribution with auto_shard_dataset=False, or use "
            "to_keras()"
        )


class _Passes:
    """Starts a loader's passes for one dataset, and refuses those that would be cut short.

    If a dataset has no cardinality, Keras takes the length of its first pass for every epoch's.

    Attributes:
        length: The batches in a whole pass, if that is known.
        resumes: Whether the first pass is only the rest of one.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._has_ended = loader, False
        self.resumes = loader._plan.epochs is not None and bool(loader._next.steps)
        self._is_uneven = loader._recipe.has_uneven_passes(loader._plan)
        self.length = None if self._is_uneven else loader._length(may_read=self.resumes)

    def batches(self, form: str) -> Iterator[Record]:
        """Yield the next pass."""
        loader = self._loader
        if self.length is not None and loader._next.steps and not self.resumes:
            raise TfrioError(
                "this dataset has the cardinality of a whole pass, and a state has been loaded "
                "since; call load_state_dict() before to_tensorflow()"
            )
        self.resumes |= bool(loader._next.steps)
        if self.length is None and self._has_ended and (self.resumes or self._is_uneven):
            raise TfrioError(
                "this pass may be longer than the first, to whose length Keras cuts every epoch; "
                f"{ENDLESS}. In a loop of your own, call to_tensorflow() for each pass"
            )
        batches = loader._iterate(form)
        for number, batch in enumerate(batches, 1):
            if self.resumes and number == self.length and next(batches, None) is not None:
                raise TfrioError(f"the resumed pass is longer than a new one; {ENDLESS}")
            yield batch
        self._has_ended = True


def to_tensorflow(
    loader: Loader, label: Label, outputs: Mapping[str, Output], nesting: object
) -> tf.data.Dataset:
    """Make the dataset of a loader's batches.

    Args:
        nesting: If the user's function made them: their dicts and tuples, with names for values.
    """
    tf, plan = require("tensorflow", "tensorflow"), loader._plan
    batch_size = plan.batch_size if plan.epochs is None or plan.drop_remainder else None
    if plan.world_size > 1:
        _refuse_sharding_twice(plan.world_size)
        if "keras" in sys.modules and sys.modules["keras"].backend.backend() != "tensorflow":
            batch_size = None  # so that a distribution which is set later refuses to shard it
    passes = _Passes(loader)
    adapting.check_label(outputs if nesting is None else nesting, label)
    adapting.check_outputs(outputs, None)
    layouts = {name: _layout(output, batch_size) for name, output in outputs.items()}
    texts = {n for n, each in layouts.items() if each.dtype == "string" and len(each.shape) == 1}
    joined = texts if nesting is None else set()

    # Ragged values cross as plain arrays: TensorFlow's own conversion runs ops for each batch. And
    # strings cross as one, which an op cuts up, since converting them one by one holds the GIL.
    signature = []
    for name, (dtype, shape, levels) in layouts.items():
        splits = tf.TensorSpec([shape[0] and shape[0] + 1], tf.int64)
        if name in joined:
            signature += [tf.TensorSpec([], tf.string), splits]
        elif levels:
            values = tf.TensorSpec([None, *shape[levels + 1 :]], dtype)
            signature += [values, splits, *[tf.TensorSpec([None], tf.int64)] * (levels - 1)]
        else:
            signature.append(tf.TensorSpec(shape, dtype))

    def generate() -> Iterator[tuple[object, ...]]:
        for batch in passes.batches("buffers" if nesting is None else "numpy"):
            arrays: list[object] = []
            batch = batch if nesting is None else _checked(leaves(batch), layouts)
            for name in layouts:
                if name in joined:
                    arrays += _text_buffer(name, batch[name])
                    continue
                value, splits = unmasked(name, batch[name]), []
                while isinstance(value, Ragged):
                    splits.append(value.row_splits)
                    value = value.values
                arrays += [value, *splits]
            yield tuple(arrays)

    def assemble(*arrays: Any) -> object:
        rest, batch = list(arrays), {}
        for name, (_, shape, levels) in layouts.items():
            value, *splits = (rest.pop(0) for _ in range(2 if name in joined else levels + 1))
            if name in joined:
                starts, ends = splits[0][:-1], splits[0][1:]
                value = tf.ensure_shape(tf.strings.substr(value, starts, ends - starts), shape)
            for level in reversed(range(levels)):
                if shape[level + 1] is None:
                    value = tf.RaggedTensor.from_row_splits(value, splits[level], validate=False)
                else:
                    value = tf.RaggedTensor.from_uniform_row_length(
                        value, tf.constant(shape[level + 1], tf.int64), shape[0], validate=False
                    )
            batch[name] = value
        nested = batch if nesting is None else map_leaves(lambda name, _: batch[name], nesting)
        return with_label(nested, label)

    dataset = tf.data.Dataset.from_generator(generate, output_signature=tuple(signature))
    assembler = tf.autograph.experimental.do_not_convert(assemble)
    dataset = dataset.map(assembler, num_parallel_calls=2 if joined else None)
    length = -1 if plan.epochs is None else passes.length  # -1 is TensorFlow's infinity
    if length is not None and passes.resumes:
        # This has the cardinality of a whole pass, and yet may end early: an empty dataset that
        # repeats counts as infinite.
        empty = tf.data.Dataset.from_generator(tuple, output_signature=dataset.element_spec)
        dataset = dataset.concatenate(empty.repeat()).take(length)
    elif length is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    if plan.world_size == 1:
        return dataset
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _text_buffer(name: str, value: object) -> TextBuffer:
    if isinstance(value, TextBuffer):
        return value
    strings = [s.encode() if isinstance(s, str) else s for s in unmasked(name, value)]
    return TextBuffer(b"".join(strings), np.cumsum([0, *map(len, strings)]))
