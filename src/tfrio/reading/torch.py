"""A loader as a PyTorch `IterableDataset`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as distributed

from tfrio.reading.batching import Batcher
from tfrio.reading.labels import check_features, unmasked, with_label
from tfrio.schema.ragged import Ragged

_MOST_WORKERS = 1024


def _distributed_rank() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _tensor(name: str, value: Any) -> Any:
    value = unmasked(name, value)
    if isinstance(value, Ragged):
        return value
    if value.dtype == object:
        return value.tolist()
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(value)


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Numbers come as tensors, text as lists, and rows of varying length as `Ragged`."""

    def __init__(self, loader: Any, batcher: Batcher, label: Any) -> None:
        check_features(batcher.schema, label)
        self._loader, self._label = loader, label
        self._rank = _distributed_rank()
        # Workers get a fresh copy of this object for each pass, so the epoch is in shared memory.
        # Worker w of n reads entry w and advances every nth from there: no two touch one entry.
        self._epochs = torch.full([_MOST_WORKERS], loader._next.first_epoch).share_memory_()
        self._state = loader.state_dict() if loader._next.steps else None
        self._current: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**vars(self), "_rank": _distributed_rank() or self._rank, "_current": None}

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. Passes count themselves, so this is optional."""
        self._epochs.fill_(epoch)

    def _divided(self) -> tuple[Any, slice]:
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        loader = self._loader._for_worker(_distributed_rank() or self._rank, worker, workers)
        loader.set_epoch(int(self._epochs[worker]))
        if self._state is not None and self._state["first_epoch"] >= int(self._epochs[worker]):
            loader.load_state_dict(self._state)
        return loader, slice(worker, None, workers)

    def __iter__(self) -> Iterator[Any]:
        self._current, entries = self._divided()
        batches = iter(self._current)
        self._epochs[entries] = self._current._next.first_epoch
        return (
            with_label({name: _tensor(name, value) for name, value in batch.items()}, self._label)
            for batch in batches
        )

    def state_dict(self) -> dict[str, Any]:
        """This process's position: with workers, each has its own."""
        return dict((self._divided()[0] if self._current is None else self._current).state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make this process's next pass go on from a saved position."""
        self._state, self._current = None, None
        loader, entries = self._divided()
        loader.load_state_dict(state_dict)
        self._state = dict(state_dict)
        self._epochs[entries] = state_dict["first_epoch"]
