"""Dask as an engine for the three steps: a task for each partition, and only receipts come back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import dask
import numpy as np

from tfrio.columns.tables import Table
from tfrio.errors import SchemaError, warn
from tfrio.formats.source import digest
from tfrio.schema import dtypes
from tfrio.writing.destination import OutputPath
from tfrio.writing.distributed import steps
from tfrio.writing.distributed.steps import Argument, Result, Setup, Staged
from tfrio.writing.encoding.encode import PREFIX_RECORDS
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from dask.delayed import Delayed


def write_dask(
    data: dd.DataFrame | Mapping[str, da.Array], path: OutputPath, options: Options
) -> WriteResult:
    """`write`, for a Dask DataFrame or a mapping of Dask arrays."""
    names, meta = None, None
    if isinstance(data, Mapping):
        names, blocks = list(data), _array_blocks(data)
        typed = {name: column for name, column in data.items() if hasattr(column, "dtype")}
        types = [[name, str(column.dtype), str(column.shape)] for name, column in typed.items()]
    else:
        meta = Table(data._meta)
        blocks, types = [(partition,) for partition in data.to_delayed()], meta.types()

    def find_seeds(setup: Setup) -> dict[str, str]:
        (seeds,) = _run(_look, setup, [(names, *blocks[0])])
        floats = _declared_floats(meta, setup.plan) if meta else []
        return seeds | {n: "float32" for n in floats if seeds.get(n, "int64") in dtypes.INTEGERS}

    identity = {"the schema of the input": digest(types)}
    with steps.Coordinator(path, options, len(blocks), identity) as coordinator:
        setup = coordinator.prepare(find_seeds)
        if coordinator.result is not None:
            return coordinator.result
        todo = [(i, names, *each) for i, each in enumerate(blocks) if i not in coordinator.staged]
        done = _run(_write_partition, setup, todo, lambda d: coordinator.add(d.number, d.staged))
        _warn_of_printed_lists(name for one in done for name in one.printed)
        return coordinator.commit(setup, _run_each)


class _Done(NamedTuple):
    number: int
    staged: Staged
    printed: list[str]  # columns that look like lists turned into text


def _look(setup: Setup, names: list[str] | None, *blocks: pd.DataFrame) -> dict[str, str]:
    """The dtypes in the first rows of the first partition."""
    head = [getattr(block, "iloc", block)[:PREFIX_RECORDS] for block in blocks]
    return steps.dtypes_in(setup, head[0] if names is None else dict(zip(names, head)))


def _write_partition(
    setup: Setup, index: int, names: list[str] | None, *blocks: pd.DataFrame
) -> _Done:
    if names is not None:
        return _Done(index, steps.write_partition(setup, index, dict(zip(names, blocks))), [])
    staged = steps.write_partition(setup, index, blocks[0])
    return _Done(index, staged, _printed_lists(setup.plan, blocks[0]))


def _declared_floats(meta: Table, plan: Plan) -> list[str]:
    """A column that `meta` calls float is one, even if the first partition holds integers."""
    if callable(plan.transform):
        return []
    return [
        plan.renamed(name)
        for name, column in meta.originals.items()
        if column.dtype.kind == "f" and column.dtype.itemsize > 2
        if name not in (plan.transform or ()) and plan.renamed(name) not in plan.schema
        if name in plan.rename or name not in plan.rename.values()
    ]


def _printed_lists(plan: Plan, frame: pd.DataFrame) -> list[str]:
    """Dask's `convert-string` casts every object column to text, whatever it holds."""
    found = []
    for name, column in Table(frame.iloc[:100]).originals.items() if hasattr(frame, "iloc") else ():
        if str(column.dtype) in ("string", "str") and plan.keeps(plan.renamed(name)):
            texts = column.dropna()
            pattern = r"(?s)(\[\s*([-\d'\[{.]|nan|True|False|array\(|np\.).*\]|\[\]|\{'.*\})$"
            if len(texts) and texts.str.match(pattern).all():
                found.append(name)
    return found


def _warn_of_printed_lists(names: Iterable[str]) -> None:
    printed = list(dict.fromkeys(names))
    if printed and dask.config.get("dataframe.convert-string", None) is not False:
        warn(
            f"the columns {printed} hold text that looks like printed lists. Dask turns "
            "object columns into text; to keep the lists, make the frame under "
            "dask.config.set({'dataframe.convert-string': False}), or give them an Arrow dtype"
        )


def _array_blocks(columns: Mapping[str, object]) -> list[tuple[Delayed, ...]]:
    import dask.array as da

    arrays = {name: da.asarray(column) for name, column in columns.items()}
    for name, array in arrays.items():
        if not array.ndim:
            raise SchemaError(f"feature {name!r}: a column needs a row per record, but is a scalar")
    lazy = [array for name, array in arrays.items() if isinstance(columns[name], da.Array)]
    rows = max((array.chunks[0] for array in lazy), key=len)
    blocks = []
    for name, array in arrays.items():
        known = not np.isnan(sum(rows) + array.shape[0])
        if array.shape[0] != sum(rows) if known else array.numblocks[0] != len(rows):
            raise SchemaError(
                f"columns must have one length, but {name!r} has {array.shape[0]} rows in "
                f"{array.numblocks[0]} chunks, and another has {sum(rows)} in {len(rows)}"
            )
        whole_rows = dict.fromkeys(range(1, array.ndim), -1)
        array = array.rechunk({0: rows, **whole_rows} if known else whole_rows)
        # Optimizing each array alone would repeat the work that they share.
        blocks.append(array.to_delayed(optimize_graph=False).ravel())
    return list(zip(*blocks))


def _run_each(
    function: Callable[[Setup, Argument], Result], setup: Setup, arguments: Sequence[Argument]
) -> list[Result]:
    return _run(function, setup, [(argument,) for argument in arguments])


def _run(
    function: Callable[..., Result],
    setup: Setup,
    arguments: Sequence[tuple[object, ...]],
    on_done: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    """Run a task for each tuple of arguments. The setup is one node of the graph, sent once."""
    shared = dask.delayed(setup, name=f"tfrio-setup-{os.urandom(8).hex()}", traverse=False)
    tasks = [dask.delayed(function, pure=False)(shared, *each) for each in arguments]
    return _computed(tasks, on_done) if tasks else []


def _computed(tasks: list[Delayed], on_done: Callable[[Result], None]) -> list[Result]:
    """Compute on whichever scheduler is active, and show each result once, as it arrives."""
    client = getattr(dask.base.get_scheduler(collections=tasks), "__self__", None)
    if client is None or not hasattr(client, "scheduler_info"):
        from dask.callbacks import Callback

        unseen = {task.key for task in tasks}

        def after_task(key: object, result: Result, *_: object) -> None:
            if key in unseen:
                unseen.remove(key)
                on_done(result)

        with Callback(posttask=after_task):
            computed = list(dask.compute(*tasks, optimize_graph=False))
        for task, result in zip(tasks, computed):  # not every scheduler makes the calls
            after_task(task.key, result)
        return computed
    from distributed import as_completed

    futures = client.compute(tasks, optimize_graph=False)
    results = {}
    try:
        for future in as_completed(futures):
            results[future.key] = future.result()
            on_done(results[future.key])
    finally:
        with contextlib.suppress(Exception):
            client.cancel(futures)
    return [results[future.key] for future in futures]
