"""Hugging Face Accelerate, which divides a prepared DataLoader's data among processes by itself."""

from __future__ import annotations

import sys
import traceback
from typing import Literal, TypeAlias

# Either one process reads and deals out its batches, or each reads everything and keeps a part.
Division: TypeAlias = Literal["dispatch", "shard"]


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
            return "dispatch" if module.PartialState().num_processes > 1 else None
        shard = caller.dataset if isinstance(caller, module.DataLoaderShard) else caller
        if isinstance(shard, module.IterableDatasetShard) and shard.num_processes > 1:
            return "shard"
    return None
