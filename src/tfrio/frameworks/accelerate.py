"""Hugging Face Accelerate, which divides a prepared DataLoader's data among processes by itself."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from tfrio.errors import TfrioError


class Division(NamedTuple):
    """How a prepared DataLoader deals with its data when there are several processes.

    Attributes:
        dispatches: One process reads, and deals out its batches. Otherwise each reads everything.
        divides: False if each keeps all that it reads, as in a mesh that is only tensor-parallel.
        collates: The DataLoader joins several of the dataset's batches into one of its own.
        saves_ahead: It saves the dataset's state after reading part of the next step.
    """

    dispatches: bool = False
    divides: bool = True
    collates: bool = True
    saves_ahead: bool = False


def division(ranks_are_stated: bool) -> Division | None:
    """Find how Accelerate treats the DataLoader that is now calling. None if it is not prepared.

    Accelerate tells a dataset nothing, and a program that uses it may well leave its DataLoader
    unprepared, so only the callers show this. They do so through any wrapper round the dataset,
    and in a forked worker too.
    """
    if "accelerate" not in sys.modules:
        return None
    import torch

    kinds = torch.utils.data.DataLoader, torch.utils.data.IterableDataset
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "accelerate":
            continue
        caller = frame.f_locals.get("self")
        is_loader = isinstance(caller, kinds) or frame.f_code.co_name in ("__iter__", "__next__")
        if not is_loader or sys.modules["accelerate"].PartialState().num_processes == 1:
            continue
        try:
            if (found := _division_by(caller, frame)) is not None:
                return found
        except AttributeError:
            if ranks_are_stated:
                return None
            raise TfrioError(
                "tfrio does not recognise this version of Accelerate, so it cannot tell whether "
                "the data is divided among the processes already; leave the DataLoader out of "
                "accelerator.prepare(), or pass world_size=1 to leave the dividing to Accelerate"
            ) from None
    return None


def _division_by(caller: Any, frame: FrameType) -> Division | None:
    """Read one of Accelerate's frames. None if an outer one decides; AttributeError if unknown."""
    known = sys.modules["accelerate"].data_loader
    if isinstance(caller, known.DataLoaderDispatcher):
        # It saves a state while it is being made, when only its constructor has this option.
        splits = vars(caller).get("split_batches", frame.f_locals.get("split_batches"))
        if splits is None:
            if frame.f_code.co_name == "__iter__":
                raise AttributeError("split_batches")
            return None
        saves_ahead = caller.use_stateful_dataloader and not splits
        return Division(True, collates=caller.batch_size is not None, saves_ahead=saves_ahead)
    if isinstance(caller, known.IterableDatasetShard):
        return Division()
    if isinstance(caller, known.DataLoaderShard):
        return Division(divides=isinstance(caller.dataset, known.IterableDatasetShard))
    if isinstance(caller, known.SkipDataLoader):
        return None
    raise AttributeError(type(caller).__name__)
