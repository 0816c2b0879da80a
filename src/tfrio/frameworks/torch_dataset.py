"""A loader as a PyTorch `IterableDataset`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as distributed

from tfrio.errors import TfrioError, whole_number
from tfrio.frameworks import accelerate
from tfrio.frameworks.labels import check_features, unmasked, with_label
from tfrio.reading.loader.batching import Batcher
from tfrio.schema.ragged import Ragged

_MOST_WORKERS = 1024
# The rows of the shared table: the next pass's epoch, a random seed, whether a loaded state is
# still to be used, and where the latest pass is.
_EPOCH, _SEED, _PENDING, _PASS = range(4)
_NOT_STARTED, _KNOWN, _IN_WORKERS = range(3)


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
        self._loader, self._label = copy.copy(loader), label
        self._rank = _distributed_rank()
        self._division: accelerate.Division | None = None
        # Workers get a fresh copy of this object for each pass, so what outlives one is in shared
        # memory. Worker w of n reads column w and writes every nth from there: no two touch one.
        self._shared = torch.zeros([4, _MOST_WORKERS], dtype=torch.int64).share_memory_()
        self._state: dict[str, Any] | None = None
        self._current: Any = None
        self._begin(self._loader, slice(None))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask, and cannot see who started it.
        rank, division = _distributed_rank() or self._rank, accelerate.division()
        return {**vars(self), "_rank": rank, "_division": division, "_current": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._shared.share_memory_()  # only a worker's copy arrives shared

    def _begin(self, loader: Any, columns: slice) -> None:
        """Make the next pass start where this loader's would."""
        cursor = loader._next
        self._state, self._current = loader.state_dict() if cursor.steps else None, None
        self._shared[_EPOCH, columns] = cursor.first_epoch
        self._shared[_SEED, columns] = loader._seed if loader._seed < 2**63 else -1
        self._shared[_PENDING, columns] = self._state is not None
        self._shared[_PASS, columns] = self._shared[_PASS, columns].clamp(max=_KNOWN)
        self._loader._seed = loader._seed

    @property
    def _has_started(self) -> bool:
        return bool(self._shared[_PASS].any())

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. Passes count themselves, so this is optional."""
        self._shared[_EPOCH] = whole_number("epoch", epoch, 0)
        self._shared[_PASS].clamp_(max=_KNOWN)
        self._current = None

    def _divided(self) -> tuple[Any, slice]:
        """This process's loader, at the start of its next pass, and its columns of the table."""
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        self._division = accelerate.division() or self._division
        if self._division is not None:
            self._check_division(workers)
        rank = None if self._division else _distributed_rank() or self._rank
        loader = self._loader._for_worker(rank, worker, workers)
        epoch, seed, pending, _ = self._shared[:, worker].tolist()
        loader.set_epoch(epoch)
        if seed >= 0:
            loader._seed = seed
        if self._state is not None and pending and self._state["first_epoch"] >= epoch:
            loader.load_state_dict(self._state)
        return loader, slice(worker, None, workers)

    def _check_division(self, workers: int) -> None:
        loader, unprepared = self._loader, "or leave the DataLoader out of accelerator.prepare()"
        if loader._parts > 1:
            raise TfrioError(
                "Accelerate divides this DataLoader's data among the processes, and "
                f"world_size={loader._parts} would divide it again; pass world_size=1 with no "
                f"rank, {unprepared}"
            )
        if self._division == "shard" and loader._shuffle and loader._seed_is_ours:
            raise TfrioError(
                "with dispatch_batches=False, Accelerate needs the same order in every process, "
                f"which seed=None does not give; pass a seed, such as seed=0, {unprepared}"
            )
        ends_short = loader._size > 1 and loader._epochs and not loader._drop_remainder
        if self._division == "dispatch" and workers > 1 and ends_short and not loader._has_ranks:
            raise TfrioError(
                "each worker ends with a short batch, and Accelerate drops records from a short "
                "batch unless it is the last; pass drop_remainder=True, use num_workers=1, "
                f"{unprepared}"
            )

    def __iter__(self) -> Iterator[Any]:
        info = torch.utils.data.get_worker_info()
        if info is None:
            self._division = None  # it may now be in another DataLoader
        self._current, columns = self._divided()
        first_epoch, batches = self._current._next.first_epoch, iter(self._current)
        self._shared[_EPOCH, columns] = self._current._next.first_epoch
        self._shared[_PENDING, columns] = False
        # Every worker marks all columns, since another may not have started yet.
        self._shared[_PASS] = _KNOWN if info is None else _IN_WORKERS
        return _Pass(self, batches, columns, first_epoch)

    def state_dict(self) -> dict[str, Any]:
        """This process's position. With workers each has its own, for `StatefulDataLoader`."""
        if torch.utils.data.get_worker_info() is None:
            if self._shared[_PASS, 0] == _IN_WORKERS:
                raise TfrioError(
                    "the position is in the DataLoader's workers, which a plain DataLoader cannot "
                    "ask; use torchdata's StatefulDataLoader and its state_dict(), or "
                    "num_workers=0. Between passes, save the epoch and call set_epoch()"
                )
            if (
                self._current is not None
                and self._current._next.first_epoch != self._shared[_EPOCH, 0]
            ):
                self._current = None  # a worker has made a pass since
        return dict((self._divided()[0] if self._current is None else self._current).state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make this process's next pass go on from a saved position."""
        self._state = None
        loader, columns = self._divided()
        loader.load_state_dict(state_dict)
        self._begin(loader, columns)


class _Pass(Iterator[Any]):
    """One pass. `StatefulDataLoader` saves its state beside the dataset's, and loads it second.

    The state of a dataset whose pass has ended is the start of the next. But a worker that had
    ended must give nothing until the others have too, so the pass itself records that it ended.
    """

    def __init__(
        self, dataset: TorchBatches, batches: Iterator[Any], columns: slice, first_epoch: int
    ) -> None:
        self._dataset, self._batches = dataset, batches
        self._columns, self._first_epoch = columns, first_epoch
        self._ended = False

    def __next__(self) -> Any:
        batch = next(self._batches, None)
        if batch is None:
            if not self._ended and self._columns.step == 1:  # the one worker's end is everyone's
                self._dataset._shared[_PASS] = _KNOWN
            self._ended = True
            raise StopIteration
        tensors = {name: _tensor(name, value) for name, value in batch.items()}
        return with_label(tensors, self._dataset._label)

    def close(self) -> None:
        """Stop reading ahead."""
        self._batches.close()  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, bool]:
        return {"ended": self._ended}

    def load_state_dict(self, state_dict: Mapping[str, bool]) -> None:
        if state_dict["ended"]:
            self.close()
            self._ended = True
            self._dataset._shared[_EPOCH, self._columns] = self._first_epoch
            self._dataset._current = None
