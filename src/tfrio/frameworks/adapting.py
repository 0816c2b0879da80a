"""What the frameworks' adapters share: the loader, labels, and the refusal to drop a mask."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from tfrio.columns.to_numpy import may_be_null
from tfrio.errors import SchemaError
from tfrio.frameworks.outputs import Output
from tfrio.schema.feature import column_names, is_loose, null_in_tensor, unknown_names
from tfrio.schema.ragged import Ragged, Record

Label: TypeAlias = str | tuple[str, ...] | None
ENDLESS = "make the loader with epochs=None, and give fit() a steps_per_epoch"
WORKERS_STATE = "tfrio-workers"  # the format of a state that holds one for each worker


class Loader(Protocol):
    """The part of `tfrio.Loader` that the adapters use."""

    _plan: Any
    _recipe: Any
    _next: Any
    _has_ranks: bool

    @property
    def _is_job_wide(self) -> bool: ...
    def __len__(self) -> int: ...
    def _length(self, may_read: bool) -> int | None: ...
    def _steps_left(self, may_read: bool) -> int | None: ...
    def _iterate(self, form: Any) -> Generator[Record, None, None]: ...
    def _take_rank(self, rank: int, world_size: int) -> None: ...
    def _for_worker(self, worker: int, workers: int) -> Self: ...
    def _go_to(self, cursor: Any) -> None: ...
    def _reseed(self, seed: int) -> None: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self, steps: int | None = None) -> Record: ...
    def load_state_dict(self, state_dict: Record) -> None: ...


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
    """Return a batch's value with times as integers. Raises for a null."""
    if isinstance(value, Ragged):
        if value.mask is not None and value.mask.any():
            raise null_in_tensor(name)
        return Ragged(unmasked(name, value.values), value.row_splits)
    if np.ma.is_masked(value):
        raise null_in_tensor(name)
    array = np.asarray(value)
    return array.view(np.int64) if array.dtype.kind in "mM" else array


def with_label(batch: Any, label: Label) -> object:
    """Split a batch into its other features and its label, or dict of labels, if it has any."""
    if label is None:
        return batch
    names = column_names("label", label)
    features = {name: value for name, value in batch.items() if name not in names}
    return features, batch[label] if isinstance(label, str) else {n: batch[n] for n in names}
