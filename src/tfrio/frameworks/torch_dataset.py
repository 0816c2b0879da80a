"""A loader as a PyTorch `IterableDataset`."""

from __future__ import annotations

import copy
import json
import math
import sys
import traceback
import zlib
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as distributed

from tfrio.errors import TfrioError, whole_number
from tfrio.frameworks import accelerate
from tfrio.frameworks.adapting import WORKERS_STATE, Label, Loader, unmasked, with_label
from tfrio.frameworks.outputs import as_rows, map_leaves
from tfrio.frameworks.torch_passes import PassTable
from tfrio.frameworks.torch_ragged import moved, to_tensor
from tfrio.schema.ragged import Ragged, Record


class _Caller(NamedTuple):
    """The options of the DataLoader that is calling, which it does not pass on."""

    workers: int = 0
    prefetch: int = 0  # the DataLoader's batches that each worker is asked for ahead
    collated: int = 1  # the dataset's batches in each of those


def _caller() -> _Caller | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("__len__", "__iter__", "_get_iterator"):
            found = frame.f_locals.get("self")
            if isinstance(found, torch.utils.data.DataLoader):
                return _Caller(found.num_workers, found.prefetch_factor or 0, found.batch_size or 1)
    return None


def _checksum(state: Record | None) -> int:
    return 0 if state is None else 1 + zlib.crc32(json.dumps(state).encode())


def _distributed_rank() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _this_worker() -> tuple[int, int]:
    """Return this process's number among the workers, and theirs. With none, it is the only one."""
    info = torch.utils.data.get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def _tensor(name: str, value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic | Ragged | list):
        return value  # a tensor, or anything else that the user's function made
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | Mapping | tuple):
        return [map_leaves(_tensor, item, name) for item in value]
    array = unmasked(name, as_rows(value))
    if isinstance(array, Ragged):
        return moved(array, lambda values: values)
    return array.tolist() if array.dtype.kind in "OUST" else to_tensor(array)


def _is_of_workers(state: object) -> bool:
    return isinstance(state, Mapping) and state.get("format") == WORKERS_STATE


def _steps_of_workers(steps: int, lengths: list[float]) -> tuple[list[int], int]:
    """Deal steps to workers in turn, as a DataLoader does. Also return whose turn is next."""
    count = len(lengths)
    taken = [int(min(steps // count, *lengths))] * count
    worker = 0
    for _ in range(int(min(steps, sum(lengths))) - sum(taken)):
        while taken[worker] == lengths[worker]:
            worker = (worker + 1) % count
        taken[worker] += 1
        worker = (worker + 1) % count
    return taken, worker


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Numbers come as tensors, text as lists, and rows of varying length as `Ragged` tensors."""

    def __init__(self, loader: Loader, label: Label) -> None:
        self._table, self._loader, self._label = PassTable(), copy.copy(loader), label
        self._rank = _distributed_rank()
        self._division: accelerate.Division | None = None
        self._caller = _Caller()
        self._state: Record | None = None  # the loaded state
        self._current: Loader | None = None  # that of this process's latest pass
        self._start_at(loader, loader.state_dict() if loader._next.steps else None, slice(None))

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker has no process group to ask, and cannot see who started it.
        return vars(self) | {
            "_rank": _distributed_rank() or self._rank,
            "_division": accelerate.division(self._loader._has_ranks),
            "_caller": _caller() or _Caller(),
            "_current": None,
        }

    def _start_at(self, loader: Loader, state: Record | None, columns: slice) -> None:
        """Make the next pass start at this loader's epoch, and from the state if there is one."""
        seed, rows = loader._plan.seed, self._table.rows
        self._state = state
        self._loader._reseed(seed)
        rows.seed[columns] = seed if seed < 2**63 else -1
        rows.state[columns] = _checksum(state)
        self._rewind(loader._next.first_epoch, columns)

    def _rewind(self, epoch: int, columns: slice) -> None:
        rows, self._current = self._table.rows, None
        rows.epoch[columns], rows.has_begun[columns], rows.counted[columns] = epoch, 0, -1

    def __bool__(self) -> bool:
        return True  # without asking for a length that may be unknown

    def __len__(self) -> int:
        """Count this rank's batches in a whole pass. Raises TypeError if that would read data."""
        self._division = accelerate.division(self._loader._has_ranks)
        length = self._length(max((_caller() or _Caller()).workers, 1))
        if length is None:
            raise TypeError(
                "the number of batches is not known without reading the data; len() of the loader "
                "counts them, if it has a length"
            )
        return length

    def _length(self, workers: int) -> int | None:
        workers, epoch = self._readers(workers), int(self._table.rows.epoch[0])
        each = [self._for_worker(n, workers, epoch)._length(False) for n in range(workers)]
        return None if None in each else sum(filter(None, each))

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. Passes count themselves, so this is optional."""
        self._table.rows.state[:] = self._next_pass(0)[1]
        self._rewind(whole_number("epoch", epoch, 0), slice(None))

    # Dividing

    def _readers(self, workers: int) -> int:
        """Decide how many of the workers read.

        Each one that does ends with a short batch, and Accelerate drops or repeats records at a
        short batch unless it is the last. So there one worker reads, with all the threads.
        """
        plan, division = self._loader._plan, self._division
        if division is None or not division.divides or plan.epochs is None:
            return workers
        return workers if plan.drop_remainder and not division.collates else 1

    def _for_worker(self, worker: int, workers: int, epoch: int, resumes: bool = False) -> Loader:
        """Make one worker's loader, at the start of a pass."""
        readers, state = self._readers(workers), self._state if resumes else None
        if state is not None and state["first_epoch"] < epoch:
            state = None
        share = worker % readers
        if state is not None and _is_of_workers(state):
            if len(state["workers"]) != readers:
                raise ValueError(
                    f"the state is from a DataLoader with num_workers={len(state['workers'])}; "
                    "only a state of shuffle='global' loads into another number"
                )
            share = (share + state["next"]) % readers  # as a DataLoader asks its first one first
            most_steps = max(own["steps"] for own in state["workers"])
            state = state["workers"][share] | {"most_steps": most_steps}
        loader = self._loader._for_worker(share, readers)
        if not self._division and (rank := _distributed_rank() or self._rank):
            loader._take_rank(*rank)
        loader.set_epoch(epoch)
        if (seed := int(self._table.rows.seed[worker])) >= 0:
            loader._reseed(seed)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    def _next_pass(self, worker: int) -> tuple[int, int]:
        """Return the first epoch of a worker's next pass, and the checksum of its state."""
        rows = self._table.rows
        epoch = int(rows.epoch[worker])
        if rows.has_begun[worker] and rows.counted[worker] >= epoch:
            return epoch + (self._loader._plan.epochs or 1), 0
        return epoch, int(rows.state[worker])

    def _next_loader(self) -> Loader:
        """Make this process's loader, at the start of its next pass."""
        self._division = accelerate.division(self._loader._has_ranks) or self._division
        if self._division is not None:
            self._check_division(self._division)
        worker, workers = _this_worker()
        epoch, pending = self._next_pass(worker)
        if pending and pending != _checksum(self._state):
            raise TfrioError(
                "a state was loaded after the DataLoader's persistent workers had started, and "
                "they cannot see it; load it before the first pass, or make a new DataLoader"
            )
        return self._for_worker(worker, workers, epoch, bool(pending))

    def _check_division(self, division: accelerate.Division) -> None:
        loader, plan = self._loader, self._loader._plan
        unprepared = "or leave the DataLoader out of accelerator.prepare()"
        if division.divides and plan.world_size > 1:
            raise TfrioError(
                "Accelerate divides this DataLoader's data among the processes, and "
                f"world_size={plan.world_size} would divide it again; pass world_size=1 with no "
                f"rank, {unprepared}"
            )
        if not division.dispatches and plan.draws_seed and loader._recipe.uses_seed(plan):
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
            self._division, self._caller = None, _Caller()  # it may be in another DataLoader now
        self._caller = _caller() or self._caller
        return _Pass(self)

    # Saving and resuming

    @property
    def _has_started(self) -> bool:
        return bool(self._table.rows.has_begun.any() or self._table.rows.workers.any())

    def state_dict(self, steps: int | None = None) -> Record:
        """Return the position. In a worker it is that worker's, for `StatefulDataLoader`.

        Args:
            steps: As for `Loader.state_dict`. A plain DataLoader with workers needs it.
        """
        rows = self._table.rows
        if torch.utils.data.get_worker_info() is None and rows.workers[0]:
            self._current = None
            if steps is not None:
                return self._state_of_workers(whole_number("steps", steps, 0))
            if rows.has_begun[0] and not self._table.is_taken_whole:
                raise TfrioError(
                    "the position is in the DataLoader's workers, which a plain DataLoader cannot "
                    "ask; call state_dict(steps=n) with the batches that you have taken, or use "
                    "torchdata's StatefulDataLoader and its state_dict()"
                )
        if self._current is None and _is_of_workers(self._state) and self._next_pass(0)[1]:
            return copy.deepcopy(self._state or {})
        return (self._next_loader() if self._current is None else self._current).state_dict(steps)

    def _state_of_workers(self, steps: int) -> Record:
        """Work out the position after so many steps of the workers' latest pass."""
        rows = self._table.rows
        workers = self._readers(int(rows.workers[0]))
        epoch, resumes = int(rows.epoch[0]), bool(rows.state[0])
        if workers == 1 or self._loader._is_job_wide:
            return self._for_worker(0, 1, epoch, resumes).state_dict(steps)
        loaders = [self._for_worker(n, workers, epoch, resumes) for n in range(workers)]
        is_endless = self._loader._plan.epochs is None
        left = [math.inf if is_endless else each._steps_left(may_read=True) for each in loaders]
        if None in left:
            raise TfrioError(
                "the workers' positions cannot be worked out, since the loader has no length; use "
                "torchdata's StatefulDataLoader and its state_dict(), or num_workers=0"
            )
        taken, turn = _steps_of_workers(steps, [count or 0 for count in left])
        states = {each._plan.worker: each.state_dict(n) for each, n in zip(loaders, taken)}
        return {
            "format": WORKERS_STATE,
            "version": 1,
            "first_epoch": states[0]["first_epoch"],
            "steps": sum(state["steps"] for state in states.values()),
            "next": loaders[turn]._plan.worker,
            "workers": [states[share] for share in range(workers)],
        }

    def load_state_dict(self, state_dict: Record) -> None:
        """Make this process's next pass go on from a saved position, of any rank."""
        worker, workers = _this_worker()
        columns, state = slice(worker, None, workers), state_dict
        self._division = accelerate.division(self._loader._has_ranks) or self._division
        if _is_of_workers(state):
            if state.get("version") != 1:
                raise ValueError(f"the state's version, {state['version']!r}, needs a newer tfrio")
            worker, workers, state = 0, len(state["workers"]), state["workers"][0]
        loader = self._for_worker(worker, workers, 0)
        loader.load_state_dict(state)
        has_begun = state_dict["steps"] or state_dict.get("has_begun")
        self._start_at(loader, copy.deepcopy(state_dict) if has_begun else None, columns)


class _Pass(Iterator[object]):
    """One pass. `StatefulDataLoader` saves its state beside the dataset's, and loads it second.

    The state of a dataset whose pass has ended is the start of the next. But a worker that had
    ended must give nothing until the others have too, so the pass itself records that it ended.
    """

    def __init__(self, dataset: TorchBatches) -> None:
        self._dataset, self._rows = dataset, dataset._table.rows
        self._asked, self._ended = 0, False
        self._worker, self._workers = _this_worker()
        self._columns = slice(self._worker, None, self._workers)
        self._batches = self._begin()

    def _begin(self) -> Generator[Record, None, None]:
        dataset, rows, columns = self._dataset, self._rows, self._columns
        pending = dataset._next_pass(self._worker)[1]
        loader = dataset._current = dataset._next_loader()
        self._epoch, self._steps = loader._next.first_epoch, loader._steps_left(may_read=False)
        # A look at one batch does not count as a pass, since the other ranks may not have looked.
        # It asks the first worker for one batch more than every worker prefetches.
        caller = dataset._caller
        self._look = (caller.prefetch + (self._worker == 0)) * caller.collated
        looks_again = rows.has_begun[self._worker] and rows.epoch[self._worker] == self._epoch
        if looks_again and loader._plan.world_size == 1 and dataset._division is None:
            self._look = 0  # or code that takes one batch at a time would always get the same
        rows.epoch[columns], rows.state[columns] = self._epoch, pending
        rows.has_begun[columns], rows.has_ended[columns], rows.reached[columns] = 1, 0, 0
        rows.workers[:] = 0 if torch.utils.data.get_worker_info() is None else self._workers
        batches = loader._iterate("numpy")
        if self._worker >= dataset._readers(self._workers):
            batches.close()
        return batches

    def __next__(self) -> object:
        if self._ended:
            raise StopIteration
        dataset, rows = self._dataset, self._rows
        if not self._asked and dataset._current is None:
            # Accelerate makes a stateful DataLoader's iterator first, and sets the epoch later.
            self._batches = self._begin()
        self._asked += 1
        batch = next(self._batches, None)
        self._ended = batch is None
        # Lightning stops at the length. The first worker has the most batches, unless it had
        # ended when a state was saved.
        is_last = self._ended or self._asked == self._steps
        is_end = is_last and (self._worker == 0 or rows.state[self._worker])
        following = self._epoch + (dataset._loader._plan.epochs or 1)
        if is_end:
            rows.reached[:] = following
        if self._asked == self._look + 1 or (is_end and not self._may_be_look()):
            rows.counted[:] = self._epoch
            if is_end:
                rows.finished[:] = following
        if batch is None:
            rows.has_ended[self._columns] = self._asked
            raise StopIteration
        return with_label(map_leaves(_tensor, batch), dataset._label)

    def _may_be_look(self) -> bool:
        """Tell whether this worker may have read to its end for just one batch of several."""
        dataset, one = self._dataset, self._dataset._caller.collated
        if self._asked > self._look or not (self._rows.workers[0] and dataset._table.is_watched):
            return False
        if self._steps is None or self._steps > one:
            return True
        return not self._rows.state[self._worker] and (dataset._length(self._workers) or 0) > one

    def close(self) -> None:
        """Stop reading ahead."""
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"ended": self._ended}

    def load_state_dict(self, state_dict: Mapping[str, bool]) -> None:
        if state_dict["ended"]:
            self.close()
            self._ended = True
            self._dataset._rewind(self._epoch, self._columns)
