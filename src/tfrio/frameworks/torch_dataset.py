"""A loader as a PyTorch `IterableDataset`."""

from __future__ import annotations

import copy
import json
import sys
import traceback
import zlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.distributed as distributed

from tfrio.errors import TfrioError, whole_number
from tfrio.frameworks import accelerate
from tfrio.frameworks.labels import Label, unmasked, with_label
from tfrio.frameworks.outputs import as_rows, map_leaves
from tfrio.frameworks.torch_ragged import to_tensor
from tfrio.schema.ragged import Array, Ragged, Record

_MOST_WORKERS = 1024
# The rows of the shared table: the next pass's epoch; a random seed; the checksum of a loaded state
# that is still to be used, or 0; where the latest pass is; its epoch, or -1; and whether it was
# resumed.
_EPOCH, _SEED, _PENDING, _PASS, _PASS_EPOCH, _PASS_RESUMED = _ROWS = range(6)
_NOT_STARTED, _KNOWN, _IN_WORKERS = range(3)


class _Loader(Protocol):
    """All that this module knows of a `Loader`."""

    _plan: Any
    _next: Any
    _has_ranks: bool

    @property
    def _uses_own_seed(self) -> bool: ...
    @property
    def _is_job_wide(self) -> bool: ...
    def _iterate(self, form: Any) -> Generator[Record, None, None]: ...
    def _for_worker(self, rank: tuple[int, int] | None, worker: int, workers: int) -> Self: ...
    def _known_length(self) -> int | None: ...
    def _reseed(self, seed: int) -> None: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self, steps: int | None = None) -> Record: ...
    def load_state_dict(self, state_dict: Record) -> None: ...


def _checksum(state: Record | None) -> int:
    return 0 if state is None else 1 + zlib.crc32(json.dumps(state).encode())


def _calling_workers() -> int:
    """The workers of the DataLoader that is asking for a length, which it does not pass on."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__len__" else None
        if isinstance(caller, torch.utils.data.DataLoader):
            return max(int(caller.num_workers), 1)
    return 1


def _distributed_rank() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _tensor(name: str, value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic | Ragged | list):
        return value  # a tensor, or anything else that the user's function made
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | Mapping | tuple):
        return [map_leaves(_tensor, item, name) for item in value]
    array = unmasked(name, as_rows(value))
    if isinstance(array, Ragged):
        return array
    return array.tolist() if array.dtype.kind in "OUST" else to_tensor(_forwards(array))


def _forwards(array: Array) -> Array:
    """A transform may give a flipped or read-only view, which PyTorch does not take."""
    return array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy()


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Numbers come as tensors, text as lists, and rows of varying length as `Ragged`."""

    def __init__(self, loader: _Loader, label: Label) -> None:
        self._loader, self._label = copy.copy(loader), label
        self._rank = _distributed_rank()
        self._division: accelerate.Division | None = None
        # Workers get a fresh copy of this object for each pass, so what outlives one is in shared
        # memory. Worker w of n reads column w and writes every nth from there: no two touch one.
        self._shared = torch.zeros([len(_ROWS), _MOST_WORKERS], dtype=torch.int64).share_memory_()
        self._state: Record | None = None
        self._current: _Loader | None = None
        self._begin(self._loader, slice(None))

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker has no process group to ask, and cannot see who started it.
        rank, division = _distributed_rank() or self._rank, accelerate.division()
        return {**vars(self), "_rank": rank, "_division": division, "_current": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state
        self._shared.share_memory_()  # only a worker's copy arrives shared

    def _begin(self, loader: _Loader, columns: slice) -> None:
        """Make the next pass start where this loader's would."""
        cursor, seed = loader._next, loader._plan.seed
        self._state, self._current = loader.state_dict() if cursor.steps else None, None
        self._shared[_EPOCH, columns] = cursor.first_epoch
        self._shared[_SEED, columns] = seed if seed < 2**63 else -1
        self._shared[_PENDING, columns] = _checksum(self._state)
        self._shared[_PASS, columns] = self._shared[_PASS, columns].clamp(max=_KNOWN)
        self._shared[_PASS_EPOCH] = -1
        self._loader._reseed(seed)

    def __bool__(self) -> bool:
        return True  # without asking for a length that may be unknown

    def __len__(self) -> int:
        """This rank's batches in a whole pass. TypeError if data would have to be read for it."""
        division = accelerate.division()
        rank = None if division else _distributed_rank() or self._rank
        workers = self._readers(division, _calling_workers())
        each = [self._loader._for_worker(rank, n, workers)._known_length() for n in range(workers)]
        if None in each:
            raise TypeError(
                "the number of batches is not known without reading the data; len() of the loader "
                "counts them, unless it is endless, packs or mixes"
            )
        return sum(filter(None, each))

    @property
    def _has_started(self) -> bool:
        return bool(self._shared[_PASS].any())

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. Passes count themselves, so this is optional."""
        self._shared[_EPOCH] = whole_number("epoch", epoch, 0)
        self._shared[_PASS].clamp_(max=_KNOWN)
        self._shared[_PASS_EPOCH] = -1
        self._current = None

    def _readers(self, division: accelerate.Division | None, workers: int) -> int:
        """How many of the workers read.

        Each one that does ends with a short batch, and Accelerate drops or repeats records at a
        short batch unless it is the last. So there one worker reads, with all the threads.
        """
        plan = self._loader._plan
        if division is None or plan.epochs is None:
            return workers
        return workers if plan.drop_remainder and not division.collates else 1

    def _positioned(self, worker: int, workers: int, epoch: int, resumes: bool) -> _Loader:
        """One worker's loader, at the start of a pass."""
        rank = None if self._division else _distributed_rank() or self._rank
        readers = self._readers(self._division, workers)
        loader = self._loader._for_worker(rank, worker % readers, readers)
        loader.set_epoch(epoch)
        if (seed := int(self._shared[_SEED, worker])) >= 0:
            loader._reseed(seed)
        if resumes and self._state is not None and self._state["first_epoch"] >= epoch:
            loader.load_state_dict(self._state)
        return loader

    def _divided(self) -> tuple[_Loader, slice]:
        """This process's loader, at the start of its next pass, and its columns of the table."""
        info = torch.utils.data.get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        self._division = accelerate.division() or self._division
        if self._division is not None:
            self._check_division(self._division)
        epoch, pending = (int(self._shared[row, worker]) for row in (_EPOCH, _PENDING))
        if pending and pending != _checksum(self._state):
            raise TfrioError(
                "a state was loaded after the DataLoader's persistent workers had started, and "
                "they cannot see it; load it before the first pass, or make a new DataLoader"
            )
        return self._positioned(worker, workers, epoch, bool(pending)), slice(worker, None, workers)

    def _check_division(self, division: accelerate.Division) -> None:
        loader, plan = self._loader, self._loader._plan
        unprepared = "or leave the DataLoader out of accelerator.prepare()"
        if plan.world_size > 1:
            raise TfrioError(
                "Accelerate divides this DataLoader's data among the processes, and "
                f"world_size={plan.world_size} would divide it again; pass world_size=1 with no "
                f"rank, {unprepared}"
            )
        if not division.dispatches and loader._uses_own_seed:
            raise TfrioError(
                "with dispatch_batches=False, Accelerate needs the same order in every process, "
                f"which seed=None does not give; pass a seed, such as seed=0, {unprepared}"
            )
        if division.saves_ahead:
            raise TfrioError(
                "with use_stateful_dataloader=True, Accelerate saves a position that is ahead of "
                "the model, so a resumed run would skip records; pass dispatch_batches=False or "
                f"split_batches=True, {unprepared}"
            )

    def __iter__(self) -> Iterator[object]:
        if torch.utils.data.get_worker_info() is None:
            self._division = None  # it may now be in another DataLoader
        return _Pass(self)

    def _start(self) -> tuple[Generator[Record, None, None], slice, int]:
        """Begin a pass. Returns its batches, this process's columns of the table, and its epoch."""
        info = torch.utils.data.get_worker_info()
        self._current, columns = self._divided()
        first_epoch, resumes = self._current._next.first_epoch, bool(self._current._next.steps)
        batches = self._current._iterate("numpy")
        if info is not None and info.id >= self._readers(self._division, info.num_workers):
            batches.close()
        self._shared[_EPOCH, columns] = self._current._next.first_epoch
        self._shared[_PENDING, columns] = 0
        # Every worker marks all columns, since another may not have started yet.
        self._shared[_PASS_EPOCH], self._shared[_PASS_RESUMED] = first_epoch, resumes
        self._shared[_PASS] = _KNOWN if info is None else _IN_WORKERS
        return batches, columns, first_epoch

    def state_dict(self, steps: int | None = None) -> Record:
        """This process's position. With workers each has its own, for `StatefulDataLoader`.

        Args:
            steps: As for `Loader.state_dict`. With `shuffle="global"`, this gives the position of
                a plain DataLoader's workers.
        """
        if torch.utils.data.get_worker_info() is None:
            in_workers = self._shared[_PASS, 0] == _IN_WORKERS
            current = self._current
            if current is not None and current._next.first_epoch != self._shared[_EPOCH, 0]:
                self._current = None  # a worker has made a pass since
            by_workers = self._current is None and self._shared[_PASS_EPOCH, 0] >= 0
            if steps is not None and self._loader._is_job_wide and (in_workers or by_workers):
                epoch, resumed = self._shared[_PASS_EPOCH:, 0].tolist()
                return self._positioned(0, 1, epoch, resumed).state_dict(steps)
            if in_workers:
                raise TfrioError(
                    "the position is in the DataLoader's workers, which a plain DataLoader cannot "
                    "ask; use shuffle='global' and state_dict(steps=n), torchdata's "
                    "StatefulDataLoader and its state_dict(), or num_workers=0. Between passes, "
                    "save the epoch and call set_epoch()"
                )
        return (self._divided()[0] if self._current is None else self._current).state_dict(steps)

    def load_state_dict(self, state_dict: Record) -> None:
        """Make this process's next pass go on from a saved position."""
        info = torch.utils.data.get_worker_info()
        self._state = None
        self._shared[_PENDING, 0 if info is None else info.id] = 0
        loader, columns = self._divided()
        loader.load_state_dict(state_dict)
        self._begin(loader, columns)


class _Pass(Iterator[object]):
    """One pass. `StatefulDataLoader` saves its state beside the dataset's, and loads it second.

    The state of a dataset whose pass has ended is the start of the next. But a worker that had
    ended must give nothing until the others have too, so the pass itself records that it ended.
    """

    def __init__(self, dataset: TorchBatches) -> None:
        self._dataset = dataset
        self._batches, self._columns, self._first_epoch = dataset._start()
        self._is_fresh, self._ended = True, False

    def __next__(self) -> object:
        if self._is_fresh and not self._ended and self._dataset._current is None:
            # Accelerate makes a stateful DataLoader's iterator first, and sets the epoch later.
            self._batches, self._columns, self._first_epoch = self._dataset._start()
        self._is_fresh = False
        batch = next(self._batches, None)
        if batch is None:
            if not self._ended and self._columns.step == 1:  # the one worker's end is everyone's
                self._dataset._shared[_PASS] = _KNOWN
            self._ended = True
            raise StopIteration
        return with_label(map_leaves(_tensor, batch), self._dataset._label)

    def close(self) -> None:
        """Stop reading ahead."""
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"ended": self._ended}

    def load_state_dict(self, state_dict: Mapping[str, bool]) -> None:
        if state_dict["ended"]:
            self.close()
            self._ended = True
            self._dataset._shared[_EPOCH, self._columns] = self._first_epoch
            self._dataset._current = None
