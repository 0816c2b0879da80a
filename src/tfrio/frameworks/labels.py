"""What the TensorFlow and PyTorch adapters share: labels, and the refusal to drop a mask."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns.to_numpy import may_be_null
from tfrio.errors import SchemaError
from tfrio.frameworks.outputs import Output
from tfrio.schema.feature import column_names, is_loose, null_in_tensor, unknown_names
from tfrio.schema.ragged import Ragged

Label: TypeAlias = str | tuple[str, ...] | None


def parse_label(label: str | Iterable[str] | None) -> Label:
    """The `label` option, which may be any iterable of names."""
    return label if label is None or isinstance(label, str) else column_names("label", label)


def check_label(batch: object, label: Label) -> None:
    """Raise for a label that is not a key of the batch."""
    if label is None:
        return
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"label needs a transform that returns a dict, not a {type(batch).__name__}"
        )
    if missing := [name for name in column_names("label", label) if name not in batch]:
        raise unknown_names("label", missing, batch)


def check_outputs(outputs: Mapping[str, Output], label: Label) -> None:
    """Raise for a label that does not exist, or a feature that no tensor can hold."""
    check_label(outputs, label)
    for name, (feature, _, is_dense, *_) in outputs.items():
        if may_be_null(feature):
            raise null_in_tensor(name)
        if is_loose(feature) and not is_dense:
            raise SchemaError(
                f"feature {name!r} varies in more than its first dimension, so a batch of it is "
                "not a tensor; leave it out with columns=, or use the loader's NumPy batches"
            )


def unmasked(name: str, value: object) -> Any:
    """A batch's value with no mask, and with times as integers."""
    if isinstance(value, Ragged):
        if value.mask is not None and value.mask.any():
            raise null_in_tensor(name)
        return Ragged(unmasked(name, value.values), value.row_splits)
    if np.ma.is_masked(value):
        raise null_in_tensor(name)
    array = np.asarray(value)
    return array.view(np.int64) if array.dtype.kind in "mM" else array


def with_label(batch: Any, label: Label) -> object:
    """The batch, or a pair of its other features and its label, or dict of labels."""
    if label is None:
        return batch
    names = column_names("label", label)
    features = {name: value for name, value in batch.items() if name not in names}
    return features, batch[label] if isinstance(label, str) else {n: batch[n] for n in names}
