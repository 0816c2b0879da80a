"""Write on Dask, with a task for each partition. Only receipts come back."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
from dask.base import tokenize

from tfrio.columns.tables import Table, slice_rows
from tfrio.errors import SchemaError
from tfrio.formats.source import digest
from tfrio.schema import dtypes
from tfrio.writing.destination import OutputPath
from tfrio.writing.distributed import steps
from tfrio.writing.distributed.steps import Setup, Staged
from tfrio.writing.encoding.encode import PREFIX_RECORDS
from tfrio.writing.options import Options
from tfrio.writing.plan import UNSTATED, Plan
from tfrio.writing.result import WriteResult

if TYPE_CHECKING:
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from dask.delayed import Delayed

_TEXT = ("string", "empty")
# How Python and NumPy print a list, an array, a tuple of numbers or a dict.
_PRINTED = re.compile(
    r"(?s)(\[\s*([-\d'\[({.]|nan|None|True|False|array\(|np\.|b').*\]|\[\]|\([-\d].*,.*\)|\{'.*\})$"
)


def write_dask(
    data: dd.DataFrame | Mapping[str, da.Array], path: OutputPath, options: Options
) -> WriteResult:
    """Write a Dask DataFrame or a mapping of Dask arrays."""
    meta = None
    if isinstance(data, Mapping):
        partitions, token = _array_blocks(data), tokenize(data)
        typed = {name: column for name, column in data.items() if hasattr(column, "dtype")}
        types = [[name, str(column.dtype), str(column.shape)] for name, column in typed.items()]
    else:
        partitions, token, meta = data.to_delayed(), _data_token(data), Table(data._meta)
        types = meta.types()
        _refuse_converted_objects(data, Plan.of(options))

    def find_seeds(setup: Setup) -> dict[str, str]:
        seeds: dict[str, str] = _run(setup, [(_look, partitions[0])])[0]
        floats = _declared_floats(meta, setup.plan) if meta else []
        return seeds | {n: "float32" for n in floats if seeds.get(n, "int64") in dtypes.INTEGERS}

    def recompute(setup: Setup, indices: Iterable[int]) -> list[object]:
        return _run(setup, [(steps.checksum_of, index, partitions[index]) for index in indices])

    identity = {"the schema of the input": digest(types)}
    with steps.Coordinator(path, options, len(partitions), identity, token=token) as coordinator:
        setup = coordinator.prepare(find_seeds, recompute)
        if coordinator.result is not None:
            return coordinator.result
        todo = [pair for pair in enumerate(partitions) if pair[0] not in coordinator.staged]
        tasks = [(_write_partition, *pair) for pair in todo]
        _run(setup, tasks, lambda done: coordinator.add(*done))
        return coordinator.commit(setup, lambda merges: _run(setup, [(each,) for each in merges]))


def _data_token(frame: dd.DataFrame) -> str:
    """Hash the frame's graph without the user's functions, which may be mended before a resume."""
    nodes = []
    for node in frame.expr.walk():
        inputs = [each for each in node.operands if not hasattr(each, "operands")]
        kept = [each for each in inputs if not inspect.isroutine(each)]
        nodes.append(node._name if len(kept) == len(node.operands) else [type(node).__name__, kept])
    return str(tokenize(nodes))


def _look(setup: Setup, partition: Any) -> dict[str, str]:
    """Find the dtypes in the first rows of the first partition."""
    if isinstance(partition, dict):
        return steps.dtypes_in(setup, {n: block[:PREFIX_RECORDS] for n, block in partition.items()})
    return steps.dtypes_in(setup, slice_rows(partition, 0, PREFIX_RECORDS))


def _write_partition(setup: Setup, index: int, partition: Any) -> tuple[int, Staged]:
    # Refuse text that looks like printed lists, since not all objects can be inspected earlier.
    for name in _unstated_text(partition, setup.plan) if hasattr(partition, "iloc") else ():
        texts = partition[name].iloc[:1000].dropna()
        if len(texts) and all(map(_PRINTED.match, texts)):
            raise _turned_into_text(name)
    return index, steps.write_partition(setup, index, partition)


def _declared_floats(meta: Table, plan: Plan) -> list[str]:
    """List the columns that `meta` calls float, even if the first partition holds integers."""
    if callable(plan.transform):
        return []
    return [
        plan.renamed(name)
        for name, column in meta.columns.items()
        if getattr(getattr(column, "dtype", None), "kind", "") == "f" and column.dtype.itemsize > 2
        if name not in (plan.transform or ()) and plan.renamed(name) not in plan.schema
        if name in plan.rename or name not in plan.rename.values()
    ]


def _unstated_text(frame: pd.DataFrame, plan: Plan) -> list[str]:
    """List the columns that will be written as text, though the user has not said so."""
    if callable(plan.transform):
        return []
    return [
        name
        for name, dtype in frame.dtypes.items()
        if str(dtype) in ("string", "str") and name not in (plan.transform or ())
        if plan.keeps(new := plan.renamed(str(name)))
        if plan.user_schema.get(new, UNSTATED).dtype not in ("string", "bytes")
    ]


def _refuse_converted_objects(frame: dd.DataFrame, plan: Plan) -> None:
    """Raise for a column of objects that Dask's `convert-string` has cast to text."""
    from pandas.api.types import infer_dtype

    texts = _unstated_text(frame._meta, plan)
    for node in frame.expr.walk():
        if type(node).__name__ == "FromPandas" and node.operand("pyarrow_strings_enabled"):
            given = node.operand("frame")
            for name in (name for name in texts if name in getattr(given, "columns", ())):
                column = given.loc[:, name]
                if column.dtype == object and infer_dtype(column) not in _TEXT:
                    raise _turned_into_text(name)


def _turned_into_text(name: str) -> SchemaError:
    return SchemaError(
        f"the column {name!r} holds lists or other objects as text, as Dask makes of every object "
        "column. To keep them, make the frame under "
        "dask.config.set({'dataframe.convert-string': False}), or give them an Arrow dtype. "
        f"If text is meant, pass schema={{{name!r}: 'string'}}"
    )


def _array_blocks(columns: Mapping[str, object]) -> list[dict[str, Delayed]]:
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
    return [dict(zip(columns, each)) for each in zip(*blocks)]


def _run(
    setup: Setup, calls: list[Any], on_done: Callable[[Any], None] = lambda _: None
) -> list[Any]:
    """Run a task for each tuple of a function and its arguments, which follow the setup."""
    # The setup is one node of the graph, so it is sent once.
    shared = dask.delayed(setup, name=f"tfrio-setup-{os.urandom(8).hex()}", traverse=False)
    tasks = [dask.delayed(function, pure=False)(shared, *rest) for function, *rest in calls]
    return _computed(tasks, on_done) if tasks else []


def _computed(tasks: list[Delayed], on_done: Callable[[Any], None]) -> list[Any]:
    """Compute on whichever scheduler is active, and show each result once, as it arrives."""
    client = getattr(dask.base.get_scheduler(collections=tasks), "__self__", None)
    if client is None or not hasattr(client, "scheduler_info"):
        from dask.callbacks import Callback

        unseen = {task.key for task in tasks}

        def after_task(key: object, result: object, *_: object) -> None:
            if key in unseen:
                unseen.remove(key)
                on_done(result)

        with Callback(posttask=after_task):
            computed = list(dask.compute(*tasks))  # this culls the graph, as old schedulers do not
        for task, result in zip(tasks, computed):  # not every scheduler makes the calls
            after_task(task.key, result)
        return computed
    from distributed import as_completed, wait

    futures = client.compute(tasks, optimize_graph=False)
    results = {}
    try:
        for future in as_completed(futures):
            results[future.key] = future.result()
            on_done(results[future.key])
        wait(futures)  # a dead worker's finished tasks run again, and must not outlast the commit
    finally:
        with contextlib.suppress(Exception):
            client.cancel(futures)
    return [results[future.key] for future in futures]
