"""Dask: each partition goes through the pipeline on its worker, and only receipts come back."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import numpy as np

from tfrio.columns.tables import Table
from tfrio.errors import RowError, SchemaError, warn
from tfrio.parallel import Threads
from tfrio.schema import dtypes
from tfrio.storage.sets.staging import Receipt, Staging
from tfrio.writing.distributed import resharding
from tfrio.writing.encode import PREFIX_RECORDS, Plan
from tfrio.writing.inference.types import Inference
from tfrio.writing.job import Job
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Pipeline
from tfrio.writing.result import WriteResult
from tfrio.writing.sink import ShardRules, ShardSink
from tfrio.writing.sources.base import Source, digest
from tfrio.writing.sources.inputs import TableSource


class _Setup:
    """What all tasks share. A plain class, so that Dask sends it once and does not look inside."""

    def __init__(self, plan: Plan, rules: ShardRules, stagings: list[Staging], names: Any) -> None:
        self.plan, self.rules, self.stagings, self.names = plan, rules, stagings, names
        self.seeds: dict[str, str] = {}
        self.run = os.urandom(8).hex()  # tells this job's receipts from those of a stray task


class _Done(NamedTuple):
    """A partition that is staged."""

    receipts: list[list[Receipt]]  # for each split
    inference: Any
    printed: list[str]  # columns that look like lists turned into text


def _table_of(setup: _Setup, blocks: Sequence[Any]) -> Any:
    return blocks[0] if setup.names is None else dict(zip(setup.names, blocks))


def _through(setup: _Setup, index: int, data: Any, sinks: Sequence[Any]) -> Pipeline:
    inference = Inference(setup.plan, setup.seeds)
    pipeline = Pipeline(setup.plan, inference, sinks, segment=index, fixed_columns=True)
    try:
        TableSource(data, 1).pull(lambda _: pipeline)
        pipeline.finish(more_elsewhere=True)
    except SchemaError as error:
        raise SchemaError(f"partition {index}: {error}") from None
    return pipeline


def _look(setup: _Setup, *blocks: Any) -> dict[str, str]:
    """The dtypes in the first rows of the first partition."""
    head = [getattr(block, "iloc", block)[:PREFIX_RECORDS] for block in blocks]
    return dict(_through(setup, 0, _table_of(setup, head), []).inference.known.dtypes)


def _write_partition(setup: _Setup, index: int, *blocks: Any) -> _Done:
    data, threads = _table_of(setup, blocks), Threads(1)
    sinks = [ShardSink(setup.rules, staging, threads, segment=index) for staging in setup.stagings]
    try:
        pipeline = _through(setup, index, data, sinks)
        receipts = [sink.finish(lambda: None) for sink in sinks]
    except BaseException:
        for sink in sinks:
            sink.rewind()
        raise
    done = _Done(receipts, pipeline.inference.state(), _printed_lists(setup.plan, data))
    # Two attempts at one partition may overlap, so each receipt says which attempt it is from.
    progress = {"run": setup.run, "attempt": os.urandom(8).hex(), "of": list(map(len, receipts))}
    for output, (staging, staged) in enumerate(zip(setup.stagings, receipts)):
        for receipt in staged:
            extra = {"inference": done.inference} if output == receipt.number == 0 else {}
            staging.leave(receipt._replace(progress=progress | extra))
    return done


def _printed_lists(plan: Plan, data: Any) -> list[str]:
    """Dask's `convert-string` casts every object column to text, whatever it holds."""
    found = []
    for name, column in Table(data.iloc[:100]).originals.items() if hasattr(data, "iloc") else ():
        if str(column.dtype) in ("string", "str") and plan.keeps(name):
            texts = column.dropna()
            pattern = r"(?s)(\[\s*([-\d'\[{.]|nan|True|False|array\(|np\.).*\]|\[\]|\{'.*\})$"
            if len(texts) and texts.str.match(pattern).all():
                found.append(name)
    return found


def _finished(job: Job, run: str) -> dict[int, _Done]:
    """The partitions for which one attempt has left all of its shards."""
    outputs = job.transaction.outputs
    attempts: dict[tuple[int, str], list[list[Receipt]]] = {}
    for index, output in enumerate(outputs):
        for receipt in output.kept:
            if isinstance(receipt.progress, dict) and receipt.progress.get("run") == run:
                key = (receipt.segment, receipt.progress["attempt"])
                attempts.setdefault(key, [[] for _ in outputs])[index].append(receipt)
    return {
        segment: _Done(receipts, receipts[0][0].progress["inference"], [])
        for (segment, _), receipts in attempts.items()
        if receipts[0] and receipts[0][0].progress["of"] == list(map(len, receipts))
    }


class _Partitions(Source):
    def __init__(self, data: Any) -> None:
        self.names: list[str] | None = None
        self.meta: Any = None
        if isinstance(data, Mapping):
            self.names, self.blocks = list(data), _array_blocks(data)
            self._types = [
                [name, str(c.dtype), str(c.shape)]
                for name, c in data.items()
                if hasattr(c, "dtype")
            ]
        else:
            self.meta = Table(data._meta)
            self.blocks = [(partition,) for partition in data.to_delayed()]
            self._types = self.meta.types()
        self.length = len(self.blocks)

    def identity(self) -> dict[str, Any]:
        return {"the schema of the input": digest(self._types), "partitioned": True}

    def declared_floats(self, plan: Plan) -> dict[str, str]:
        """A column that `meta` calls float is one, even if the first partition holds integers."""
        if self.meta is None or callable(plan.transform):
            return {}
        return {
            name: "float32"
            for name, column in self.meta.originals.items()
            if column.dtype.kind == "f" and column.dtype.itemsize > 2
            if name not in (plan.transform or ()) and name not in plan.schema
        }


def _array_blocks(columns: Mapping[str, Any]) -> list[tuple[Any, ...]]:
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


def _computed(tasks: Sequence[Any], on_done: Callable[[Any], None]) -> list[Any]:
    """Compute on whichever scheduler is active, and show each result as it arrives."""
    client = getattr(dask.base.get_scheduler(collections=list(tasks)), "__self__", None)
    if not hasattr(client, "scheduler_info"):
        from dask.callbacks import Callback

        keys = {task.key for task in tasks}
        with Callback(posttask=lambda key, result, *_: on_done(result) if key in keys else None):
            return list(dask.compute(*tasks, optimize_graph=False))
    from distributed import as_completed

    futures = client.compute(list(tasks), optimize_graph=False)  # type: ignore[union-attr]
    results = {}
    try:
        for future in as_completed(futures):
            results[future.key] = future.result()
            on_done(results[future.key])
    finally:
        with contextlib.suppress(Exception):
            client.cancel(futures)  # type: ignore[union-attr]
    return [results[future.key] for future in futures]


def _tasks(function: Callable[..., Any], setup: _Setup, arguments: Iterator[Any]) -> list[Any]:
    shared = dask.delayed(setup, name=f"tfrio-setup-{os.urandom(8).hex()}", traverse=False)
    return [dask.delayed(function, pure=False)(shared, *each) for each in arguments]


def write_dask(data: Any, path: Any, options: Options) -> WriteResult:
    """`write`, for a Dask DataFrame or a mapping of Dask arrays."""
    source = _Partitions(data)
    job = Job(path, options, source, partitioned=True)
    if finished := job.begin():
        return finished
    try:
        return _run(job, source)
    except BaseException as error:
        job.fail(error)
        raise


def _run(job: Job, source: _Partitions) -> WriteResult:
    transaction, shards = job.transaction, job.options.shards
    # With `shards=`, partitions are staged plain, and then cut into that many ranges.
    rules = job.rules._replace(compression=None) if shards else job.rules
    setup = _Setup(
        job.plan, rules, [output.staging for output in transaction.outputs], source.names
    )
    done: dict[int, _Done] = {}
    if transaction.state is None:
        (seeds,) = _computed(_tasks(_look, setup, iter(source.blocks[:1])), lambda _: None)
        floats = source.declared_floats(job.plan)
        setup.seeds = seeds | {
            n: d for n, d in floats.items() if seeds.get(n) in dtypes.INTEGERS or n not in seeds
        }
        transaction.save_state({"run": setup.run, "seeds": setup.seeds})
    else:
        setup.run, setup.seeds = transaction.state["run"], transaction.state["seeds"]
        done = _finished(job, setup.run)
        transaction.keep(_by_output(list(done.values()), len(setup.stagings)))

    def advance(partition: _Done) -> None:
        staged = [receipt.shard for receipts in partition.receipts for receipt in receipts]
        job.progress.advance(1, sum(s.records for s in staged), sum(s.size for s in staged))

    for partition in done.values():
        advance(partition)
    todo = [index for index in range(len(source.blocks)) if index not in done]
    if todo:
        tasks = _tasks(_write_partition, setup, ((i, *source.blocks[i]) for i in todo))
        done |= zip(todo, _computed(tasks, advance))
    partitions = [done[index] for index in sorted(done)]
    inference = _one_schema(job.plan, partitions)
    receipts = _by_output(partitions, len(setup.stagings))
    if shards:
        receipts = _merged(setup, job.rules, receipts, shards)
    return job.commit(inference, receipts, [])


def _by_output(partitions: Sequence[_Done], outputs: int) -> list[list[Receipt]]:
    return [[r for done in partitions for r in done.receipts[index]] for index in range(outputs)]


def _one_schema(plan: Plan, partitions: Sequence[_Done]) -> Inference:
    inference = Inference(plan)
    for index, partition in enumerate(partitions):
        try:
            inference.absorb(partition.inference)
        except RowError as error:
            raise error.at(f"partition {index}") from None
    printed = dict.fromkeys(itertools.chain(*(partition.printed for partition in partitions)))
    if printed and dask.config.get("dataframe.convert-string", None) is not False:
        warn(
            f"the columns {list(printed)} hold text that looks like printed lists. Dask turns "
            "object columns into text; to keep the lists, make the frame under "
            "dask.config.set({'dataframe.convert-string': False}), or give them an Arrow dtype"
        )
    return inference


class _Range:
    def __init__(self, output: int, rules: ShardRules, parts: list[resharding.Slice]) -> None:
        self.output, self.rules, self.parts = output, rules, parts


def _merge(setup: _Setup, wanted: _Range) -> Receipt:
    return resharding.merge(setup.stagings[wanted.output], wanted.rules, wanted.parts)


def _merged(
    setup: _Setup, rules: ShardRules, staged: list[list[Receipt]], shards: int
) -> list[list[Receipt]]:
    ranges = (
        (_Range(output, rules, parts),)
        for output, receipts in enumerate(staged)
        for parts in resharding.even_ranges(receipts, shards)
    )
    merged = _computed(_tasks(_merge, setup, ranges), lambda _: None)
    return [merged[start : start + shards] for start in range(0, len(merged), shards)]
