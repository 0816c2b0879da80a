"""A loader as a `tf.data.Dataset`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from tfrio.frameworks.labels import check_features, unmasked, with_label
from tfrio.frameworks.tensorflow_parser import tf_dtype_name
from tfrio.reading.loader.batching import Batcher, length_name
from tfrio.schema.ragged import Ragged
from tfrio.system import require


def _layouts(batcher: Batcher, batch: int | None) -> dict[str, tuple[str, list[Any], int]]:
    """For each key of a batch: its dtype, its shape, and how many of its dimensions are ragged."""
    outer = [batch] if batcher.length is None else [batch, batcher.length]
    layouts = {}
    for name, feature in batcher.schema.items():
        dtype = tf_dtype_name(str(feature.dtype))
        shape = [None] * feature.sequence + list(feature.shape or ())
        if name in batcher.widths:
            layouts[name] = dtype, [*outer, batcher.widths[name], *shape[1:]], 0
            layouts[length_name(name)] = "int64", outer, 0
        else:
            levels = shape.count(None)
            layouts[name] = dtype, outer + shape, levels and levels + len(outer) - 1
    return layouts


def to_tensorflow(
    loader: Iterable[Any], batcher: Batcher, label: Any, whole: bool, cardinality: int | None
) -> Any:
    """`whole` says that every batch is full."""
    tf = require("tensorflow", "tensorflow")
    check_features(batcher.schema, label)
    layouts = _layouts(batcher, batcher.batch_size if whole else None)

    # Ragged values cross as plain arrays: TensorFlow's own conversion runs ops for each batch.
    types, shapes = [], []
    for dtype, shape, levels in layouts.values():
        types += [tf.as_dtype(dtype)] + [tf.int64] * levels
        shapes.append([None, *shape[levels + 1 :]] if levels else shape)
        shapes += [[shape[0] and shape[0] + 1], *[[None]] * (levels - 1)] if levels else []

    def generate() -> Iterator[tuple[Any, ...]]:
        for batch in loader:
            arrays = []
            for name in layouts:
                value, splits = unmasked(name, batch[name]), []
                while isinstance(value, Ragged):
                    splits.append(value.row_splits)
                    value = value.values
                arrays += [value, *splits]
            yield tuple(arrays)

    def assemble(*arrays: Any) -> Any:
        rest, batch = list(arrays), {}
        for name, (_, shape, levels) in layouts.items():
            value, *splits = (rest.pop(0) for _ in range(levels + 1))
            for level in reversed(range(levels)):
                if shape[level + 1] is None:
                    value = tf.RaggedTensor.from_row_splits(value, splits[level], validate=False)
                else:
                    value = tf.RaggedTensor.from_uniform_row_length(
                        value, tf.constant(shape[level + 1], tf.int64), shape[0], validate=False
                    )
            batch[name] = value
        return with_label(batch, label)

    signature = tuple(tf.TensorSpec(shape, dtype) for shape, dtype in zip(shapes, types))
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    dataset = dataset.map(tf.autograph.experimental.do_not_convert(assemble))
    if cardinality is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
