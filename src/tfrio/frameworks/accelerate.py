"""Hugging Face Accelerate, which divides a prepared DataLoader's data among processes by itself."""

from __future__ import annotations

import sys
import traceback
from typing import NamedTuple


class Division(NamedTuple):
    """How a prepared DataLoader divides its data among several processes.

    Attributes:
        dispatches: One process reads, and deals out its batches. Otherwise each reads everything
            and keeps a part.
        collates: The DataLoader joins several of the dataset's batches into one of its own.
        saves_ahead: It saves the dataset's state after reading part of the next step.
    """

    dispatches: bool
    collates: bool = True
    saves_ahead: bool = False


def division() -> Division | None:
    """How the DataLoader that is now calling will divide what it gets, if it will.

    Accelerate tells a dataset nothing, and a program that uses it may well leave its DataLoader
    unprepared, so only the callers show this. They do so through any wrapper round the dataset,
    and in a forked worker too.
    """
    module = sys.modules.get("accelerate.data_loader")
    if module is None:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is not vars(module):
            continue
        caller = frame.f_locals.get("self")
        if isinstance(caller, module.DataLoaderDispatcher):
            if module.PartialState().num_processes == 1:
                return None
            if "split_batches" not in vars(caller) and "split_batches" not in frame.f_locals:
                continue  # it saves a state while it is being made: ask its constructor
            splits = vars(caller).get("split_batches", frame.f_locals.get("split_batches"))
            saves_ahead = caller.use_stateful_dataloader and not splits
            return Division(True, caller.batch_size is not None, saves_ahead)
        shard = caller.dataset if isinstance(caller, module.DataLoaderShard) else caller
        if isinstance(shard, module.IterableDatasetShard) and shard.num_processes > 1:
            return Division(False)
    return None
