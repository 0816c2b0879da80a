"""Write on any cluster, in three steps. No engine is named here.

1. `Coordinator.prepare`, on the driver, takes the outputs, and gives a `Setup` to send to workers.
2. `write_partition`, on a worker, stages one partition's shards, and gives a small `Staged`.
   It may run twice for one partition: only the result that reaches the driver counts.
3. `Coordinator.commit`, on the driver, finds one schema for all partitions, and publishes them.
"""

from __future__ import annotations

import bisect
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio.errors import RowError, SchemaError
from tfrio.formats.source import BlockSource, digest
from tfrio.parallel import Threads
from tfrio.schema.ragged import splits_from
from tfrio.storage.sets.staging import Receipt, Staging
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.destination import OutputPath
from tfrio.writing.inference.types import Inference, State
from tfrio.writing.job import Job
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Pipeline, pull
from tfrio.writing.result import WriteResult
from tfrio.writing.resume import recorded_end
from tfrio.writing.sinks.base import Rows, Sink, range_end
from tfrio.writing.sinks.shards import ShardSink, open_sink, stored_rows, stored_sidecar
from tfrio.writing.sources.checksums import InputChanged, InputChecksum
from tfrio.writing.sources.inputs import source_for


class Setup:
    """What all tasks share. A plain class, so that an engine sends it whole, and once."""

    def __init__(self, job: Job) -> None:
        self.plan, self.resumable = job.plan, job.resumable
        self.stagings: list[Staging] = [output.staging for output in job.transaction.outputs]
        self.final_rules = job.rules
        # With `shards=`, partitions are staged plain, and then cut into that many ranges.
        self.rules = job.rules._replace(compression=None) if job.options.shards else job.rules
        self.seeds: dict[str, str] = {}  # the dtypes that features are known to have
        self.run = os.urandom(8).hex()  # tells this job's receipts from those of a stray task
        self.tags = job.transaction.tags  # of an append
        self.is_whole = job.source.length == 1  # so a transform may see all the rows at once
        self.ticket = ""  # lets another process commit


class Staged(NamedTuple):
    """A partition that is written, and not yet published."""

    receipts: list[list[Receipt]]  # for each split
    inference: State
    checksum: object = None  # of its records, to tell them from others on a resume


Merge: TypeAlias = Callable[[Setup], Receipt]  # a task that stages one of the `shards=`


class Coordinator:
    """The driver's side. Use it in a `with` block, which tidies up after any error.

    Args:
        partitions: Their number, if it is known.
        identity: JSON about the input that must be unchanged for the write to be resumed.
        empty_shards: False if a partition with no records is to have no shard.
        token: Changes whenever the input may have. A resume then checks the partitions' records.
            None if the engine never resumes, so that a failure is to leave nothing.

    Attributes:
        result: Set by `prepare` if there turns out to be nothing to do.
        staged: The partitions that are written, by number. A resumed write starts with some.
    """

    def __init__(
        self,
        path: OutputPath,
        options: Options,
        partitions: int | None,
        identity: Mapping[str, object],
        empty_shards: bool = True,
        token: str | None = None,
    ) -> None:
        if options.shuffle:
            raise ValueError(
                "shuffle=True needs all the records in one place, and a cluster's partitions are "
                "written apart; shuffle the frame first, or write it and then shuffle that dataset"
            )
        source = BlockSource(tuple, partitions, describe=lambda: {**identity, "partitioned": True})
        self._job = Job(path, options, source, in_parts=True)
        self._job.resumable &= token is not None
        self._empty_shards, self._token, self._count = empty_shards, token, partitions or 0
        self.result: WriteResult | None = None
        self.staged: dict[int, Staged] = {}

    def __enter__(self) -> Coordinator:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.result is None:
            self._job.fail(error)

    def prepare(
        self,
        find_seeds: Callable[[Setup], dict[str, str]] = lambda _: {},
        recompute: Callable[[Setup, Iterable[int]], list[object]] = lambda *_: [],
    ) -> Setup:
        """Take the outputs.

        `find_seeds` gives the dtypes that every partition is to start from. `recompute` gives the
        `checksum_of` some partitions, for a resume.
        """
        job, transaction = self._job, self._job.transaction
        self.result = job.begin()
        setup = Setup(job)
        if self.result is not None:
            return setup
        if transaction.finished:
            if not (recorded := recorded_end(transaction.outputs[0])):
                reason = "it has no manifest, which would tell whether its input was the same"
                raise job.refusal(InputChanged(reason))
            token, expected = recorded
            if token != self._token:
                setup.seeds = find_seeds(setup)
                self._require_same(digest(recompute(setup, range(self._count))), expected)
            self.result = job.already_done()
        elif (state := transaction.state) is not None:
            setup.run, setup.seeds = state["run"], state["seeds"]
            finished = _finished([output.kept for output in transaction.outputs], setup.run)
            known = {index: each.checksum for index, each in finished.items() if each.checksum}
            if state.get("token") != self._token:
                self._require_same(recompute(setup, known), list(known.values()))
            transaction.keep(_by_output(finished.values(), setup))
            for index, staged in finished.items():
                self.add(index, staged)
        else:
            setup.seeds = find_seeds(setup)
        if setup.resumable and self.result is None:
            transaction.save_state({"run": setup.run, "seeds": setup.seeds, "token": self._token})
        return setup

    def _require_same(self, found: object, expected: object) -> None:
        if found != expected:
            raise self._job.refusal(InputChanged(InputChanged.OTHER))

    def detach(self, setup: Setup) -> None:
        """After `prepare`, let go of the outputs, for another process to `attach` to."""
        setup.ticket = self._job.transaction.detach()

    def attach(self, setup: Setup) -> None:
        """In place of `prepare`. Raises TfrioError if another write has taken the staging since."""
        self._job.plan, self._job.rules = setup.plan, setup.final_rules
        self._job.transaction.attach(setup.ticket, setup.tags)

    def add(self, index: int, staged: Staged) -> None:
        """Take the result of `write_partition`."""
        self.staged[index] = staged
        shards = [receipt.shard for receipts in staged.receipts for receipt in receipts]
        self._job.progress.advance(1, sum(s.records for s in shards), sum(s.size for s in shards))

    def commit(
        self, setup: Setup, run: Callable[[list[Merge]], list[Receipt]] | None = None
    ) -> WriteResult:
        """Publish every partition that was added. With `shards=`, `run` does the cutting."""
        inference = Inference(setup.plan)
        partitions = dict(sorted(self.staged.items()))
        for index, staged in partitions.items():
            try:
                inference.absorb(staged.inference)
            except RowError as error:
                raise error.at(f"partition {index}") from None
        receipts = _by_output(partitions.values(), setup)
        if not self._empty_shards:
            receipts = [[r for r in some if r.shard.records] or some[:1] for some in receipts]
        if count := self._job.options.shards:
            merges = [merge for pair in enumerate(receipts) for merge in _even_ranges(*pair, count)]
            merged = run(merges) if run else [merge(setup) for merge in merges]
            receipts = [merged[start : start + count] for start in range(0, len(merged), count)]
        checksums = [staged.checksum for staged in partitions.values()]
        is_known = self._token and all(checksums)  # not of partitions that an old release kept
        checksum = [self._token, digest(checksums)] if is_known else None
        self.result = self._job.commit(inference, receipts, [], checksum)
        return self.result


def _through(
    setup: Setup, index: int, data: object, sinks: Sequence[Sink]
) -> tuple[Inference, object]:
    """Push a partition into the sinks, and return its types and its checksum."""
    inference = Inference(setup.plan, setup.seeds)
    checksum = InputChecksum(of_items=False, of_values=False)
    source, segment = source_for(data, Options()), None if setup.is_whole else index
    pipeline = Pipeline(
        inference, sinks, source, segment=segment, can_rewrite=False, checksum=checksum
    )
    try:
        pull(lambda _: pipeline, workers=1).flush(more_elsewhere=True)
    except SchemaError as error:
        raise SchemaError(f"partition {index}: {error}") from None
    return inference, checksum.end(*pipeline.position)


def dtypes_in(setup: Setup, sample: object) -> dict[str, str]:
    """Return the dtypes of the features that some rows give, for `find_seeds`."""
    return dict(_through(setup, 0, sample, [])[0].known.dtypes)


def checksum_of(setup: Setup, index: int, data: object) -> object:
    """Return the checksum that `write_partition` would give, and write nothing."""
    return _through(setup, index, data, [])[1]


def write_partition(setup: Setup, index: int, data: object) -> Staged:
    """Stage one partition: a table, an Arrow stream, or an iterable of tables or records."""
    sinks = [open_sink(setup.rules, each, Threads(1), segment=index) for each in setup.stagings]
    try:
        inference, checksum = _through(setup, index, data, sinks)
        # Receipts are left below, once all of the partition's shards are finished.
        receipts = [sink.finish() for sink in sinks]
    except BaseException:
        for sink in sinks:
            sink.abort(rewind=True)
        raise
    staged = Staged(receipts, inference.state(), checksum)
    # Two attempts at one partition may overlap, so each receipt says which attempt it is from.
    progress = {"run": setup.run, "attempt": os.urandom(8).hex(), "of": list(map(len, receipts))}
    first = {"inference": staged.inference, "checksum": staged.checksum}
    for output, staging in enumerate(setup.stagings if setup.resumable else ()):
        for receipt in receipts[output]:
            extra = first if output == receipt.number == 0 else {}
            staging.leave(receipt._replace(progress=progress | extra))
    return staged


def _finished(kept: Sequence[Sequence[Receipt]], run: str) -> dict[int, Staged]:
    """Find the partitions for which one attempt has left all of its shards."""
    attempts: dict[tuple[int, str], list[list[Receipt]]] = {}
    for output, found in enumerate(kept):
        for receipt in found:
            if isinstance(receipt.progress, dict) and receipt.progress.get("run") == run:
                key = (receipt.segment, receipt.progress["attempt"])
                attempts.setdefault(key, [[] for _ in kept])[output].append(receipt)
    return {
        segment: Staged(receipts, first["inference"], first.get("checksum"))
        for (segment, _), receipts in attempts.items()
        if receipts[0] and (first := receipts[0][0].progress)["of"] == list(map(len, receipts))
    }


def _by_output(partitions: Collection[Staged], setup: Setup) -> list[list[Receipt]]:
    outputs = range(len(setup.stagings))
    return [[r for staged in partitions for r in staged.receipts[index]] for index in outputs]


def _even_ranges(output: int, receipts: list[Receipt], count: int) -> Iterator[Merge]:
    """Cut one output's staged records into `count` equal ranges, and yield a task for each."""
    shards = [receipt.shard for receipt in receipts]
    firsts = splits_from([shard.records for shard in shards]).tolist()
    for number in range(count):
        start, stop = (range_end(n, count, firsts[-1]) for n in (number - 1, number))
        # An empty range still takes one shard, for the types of its sidecar.
        first = min(bisect.bisect_right(firsts, start), len(shards)) - 1
        last = max(bisect.bisect_left(firsts, stop), first + 1)
        start, stop = start - firsts[first], stop - firsts[first]
        yield functools.partial(_merge, output, shards[first:last], start, stop)


def _merge(output: int, shards: list[Shard], start: int, stop: int, setup: Setup) -> Receipt:
    """Stage one shard with the records from `start` to `stop` of these, end to end."""
    staging = setup.stagings[output]

    def in_range() -> Iterator[Rows]:
        row = 0
        for shard in shards:
            for rows in stored_rows(staging.folder, shard, stored_sidecar(staging.folder, shard)):
                count = len(rows.numbers)
                yield rows.slice(*np.clip([start - row, stop - row], 0, count))
                if (row := row + count) >= stop:
                    return

    return ShardSink(setup.final_rules, staging, Threads(1)).write_all(in_range())[0]
