"""A loader as a `tf.data.Dataset`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrio.errors import SchemaError, TfrioError, warn
from tfrio.frameworks.labels import Label, check_label, check_outputs, unmasked, with_label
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

    @property
    def is_single_text(self) -> bool:
        return self.dtype == "string" and len(self.shape) == 1


_ENDLESS = "make the loader with epochs=None, and give fit() a steps_per_epoch"


def _layout(output: Output, batch_size: int | None) -> _Layout:
    feature = output.feature
    outer = [None if output.has_own_rows else batch_size, *filter(None, [output.length])]
    dtype, shape = (
        tf_dtype_name(str(feature.dtype)),
        [*[None] * feature.sequence, *(feature.shape or ())],
    )
    if output.is_padded:
        return _Layout(dtype, [*outer, output.width, *shape[1:]], 0)
    levels = feature.sequence + ((feature.shape or ())[:1] == (None,))
    return _Layout(dtype, outer + shape, levels and levels + len(outer) - 1)


def _checked(batch: Record, layouts: Mapping[str, _Layout]) -> Record:
    """A function's batch, if it is like the first ones. TensorFlow would cast it without a word."""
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


def check_resumed_pass(has_cardinality: bool) -> None:
    """Raise where a first pass that is shorter than the others would go wrong."""
    if has_cardinality:
        raise TfrioError(
            "this dataset has the cardinality of a whole pass, and a state has been loaded since; "
            "call load_state_dict() before to_tensorflow()"
        )
    if _keras_repeats_first_length():
        raise TfrioError(
            "Keras would take the rest of the resumed pass for an epoch, and cut every later epoch "
            f"to that length; {_ENDLESS}"
        )


def check_uneven_passes() -> None:
    """Warn where passes that differ in length would be cut to the length of the first."""
    if _keras_repeats_first_length():
        warn(
            "the passes of this loader differ in length, and Keras will leave out the batches of "
            f"later epochs that are beyond the length of the first; {_ENDLESS}"
        )


def _keras_repeats_first_length() -> bool:
    """Whether Keras is fitting several epochs, and takes their length from the first."""
    # Keras tells a dataset nothing, and reads it on another thread, so only the stacks show this.
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if frame.f_code.co_name == "fit" and package in ("keras", "tf_keras"):
                given = frame.f_locals
                epochs = given.get("epochs", 1) - given.get("initial_epoch", 0)
                if epochs > 1 and given.get("steps_per_epoch") is None:
                    return True
    return False


def to_tensorflow(
    batches: Callable[[], Iterable[Record]],
    outputs: Mapping[str, Output],
    nesting: object,
    label: Label,
    batch_size: int | None,
    cardinality: int | None,
) -> tf.data.Dataset:
    """The dataset of these batches.

    Args:
        nesting: If the user's function made them: their dicts and tuples, with names for values.
        batch_size: None unless every batch is full.
    """
    tf = require("tensorflow", "tensorflow")
    check_label(outputs if nesting is None else nesting, label)
    check_outputs(outputs, None)
    layouts = {name: _layout(output, batch_size) for name, output in outputs.items()}
    joined = {name for name, layout in layouts.items() if nesting is None and layout.is_single_text}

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
        for batch in batches():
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
    if cardinality is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))


def _text_buffer(name: str, value: object) -> TextBuffer:
    if isinstance(value, TextBuffer):
        return value
    strings = [s.encode() if isinstance(s, str) else s for s in unmasked(name, value)]
    return TextBuffer(b"".join(strings), np.cumsum([0, *map(len, strings)]))
