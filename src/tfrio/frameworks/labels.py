"""What the TensorFlow and PyTorch adapters share: labels, and the refusal to drop a mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrio.codec.decode import is_loose
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema, column_names, null_in_tensor, unknown_names
from tfrio.schema.ragged import Ragged


def parse_label(label: Any) -> str | tuple[str, ...] | None:
    """The `label` option, which may be any iterable of names."""
    return label if label is None or isinstance(label, str) else column_names("label", label)


def check_features(schema: Schema, label: Any) -> None:
    """Raise for a label that does not exist, or a feature that no tensor can hold."""
    names = () if label is None else column_names("label", label)
    if missing := [name for name in names if name not in schema]:
        raise unknown_names("label", missing, schema)
    for name, feature in schema.items():
        if feature.nullable and feature.default is None:
            raise null_in_tensor(name)
        if is_loose(feature):
            raise SchemaError(
                f"feature {name!r} varies in more than its first dimension, so a batch of it is "
                "not a tensor; leave it out with columns=, or use the loader's NumPy batches"
            )


def unmasked(name: str, value: Any) -> Any:
    """A batch's value with no mask, and with times as integers."""
    if isinstance(value, Ragged):
        if value.mask is not None and value.mask.any():
            raise null_in_tensor(name)
        return Ragged(unmasked(name, value.values), value.row_splits)
    if np.ma.is_masked(value):
        raise null_in_tensor(name)
    value = np.asarray(value)
    return value.view(np.int64) if value.dtype.kind in "mM" else value


def with_label(batch: Mapping[str, Any], label: Any) -> Any:
    """The batch, or a pair of its other features and its label, or dict of labels."""
    if label is None:
        return batch
    names = column_names("label", label)
    features = {name: value for name, value in batch.items() if name not in names}
    return features, batch[label] if isinstance(label, str) else {n: batch[n] for n in names}
