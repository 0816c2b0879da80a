"""Reading from a cold disk, and random batches beside the formats that were made for them."""

import contextlib
import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bare
import data
import numpy as np
from episodes import our_batches, write_episodes
from harness import BARE, Side, row
from reading import BATCH, drain, read_bytes, written

import tfrio

NO_HINTS = "itself without hints"


def cold(bench, name, work):
    """A side that first drops every file of this row from the page cache."""

    def run(_):
        for path in filter(Path.is_file, bench.folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        own = work()
        return own if type(own) is float else time.perf_counter() - start

    return Side(name, run)


def warm(_, name, work):
    return Side(name, lambda _: work())


def without_hints(work):
    def run():
        from tfrio._core.disk import set_patience

        usual, _ = set_patience(2**60)
        try:
            return work()
        finally:
            set_patience(usual)

    return run


def workloads(bench):
    yield "array", data.sliced(data.array(bench.size(1_000_000, 100))), BATCH
    yield "tokens", {"ids": data.tokens(bench.size(50_000, 100))}, 32


@row
def cold_streams(bench):
    for title, columns, size in workloads(bench):
        path = written(bench, columns)

        def epoch(shuffle, path=path, size=size):
            return lambda: drain(tfrio.read(path).batches(size, shuffle=shuffle))

        times = bench.time(
            cold(bench, "a plain read", lambda path=path: read_bytes(path)),
            cold(bench, "tfrio", epoch(False)),
            cold(bench, "tfrio shuffled", epoch(True)),
            cold(bench, "cells", functools.partial(bare.random_cells(path).run, None)),
            warm(bench, "cached", epoch(False)),
        )
        bench.within(f"cold {title}", times, "a plain read", 1.2)
        bench.within(f"cold {title}", times, "cached", None)
        renamed = {"tfrio shuffled": "tfrio", "tfrio": "the same in order", "cells": BARE}
        times = {renamed[name]: times[name] for name in renamed if name in times}
        bench.within(f"cold {title}, shuffled", times, "the same in order", 1.5)


@contextlib.contextmanager
def peers(bench, ds, indices):
    """Functions that fetch these records from copies in ArrayRecord and in Lance."""
    if bench.alone:
        yield {}
        return
    os.environ["LANCE_LOG"] = "error"
    import lance
    from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

    path, table, wanted = str(bench.folder / "copy.array_record"), ds.to_arrow(), indices.tolist()
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
    for record in ds.serialized():
        writer.write(record)
    writer.close()
    # It gives the same serialized records, and is not charged for decoding them.
    reader = ArrayRecordReader(path, "readahead_buffer_size:0", file_reader_buffer_size=4096)
    parts = [part.tolist() for part in np.array_split(indices, 32)]
    columns = lance.write_dataset(table, bench.folder / "copy.lance", mode="overwrite")
    assert tfrio.decode(reader.read(wanted), schema=ds.schema).equals(table.take(indices))
    assert columns.take(wanted).equals(table.take(indices))
    del table
    with ThreadPoolExecutor(16) as pool, contextlib.closing(reader):
        yield {
            "ArrayRecord": lambda: reader.read(wanted),
            "ArrayRecord on 16 threads": lambda: list(pool.map(reader.read, parts)),
            "Lance": lambda: columns.take(wanted),
        }


@row
def random_batches(bench):
    """A few percent of an epoch, which gives the rate on a set far larger than memory."""
    for title, columns, size in workloads(bench):
        ds = tfrio.read(path := written(bench, columns))
        count = min(4096, len(ds) // size * size or len(ds))
        indices = np.random.default_rng(0).permutation(len(ds))[:count]
        for name, found in ds[indices].items():
            assert np.array_equal(found, columns[name][indices].astype(found.dtype))
        del columns
        limit = bare.random_records(path, count, path.stat().st_size // len(ds))

        def fetch(ds=ds, indices=indices):
            return ds[indices]

        def shuffle(skipped=0, ds=ds, size=size, count=count):
            """Time so many records. The loader is then reading further, which is not counted."""
            start, batches = time.perf_counter(), iter(ds.batches(size, shuffle="global", seed=0))
            if drain(itertools.islice(batches, skipped // size)):
                start = time.perf_counter()
            drain(itertools.islice(batches, count // size))
            return time.perf_counter() - start

        jobs = [("array, ds[indices]", fetch, 1.2)]
        if title == "tokens":
            later = functools.partial(shuffle, count)
            jobs = [("tokens, global", shuffle, 1.5), ("tokens, global, under way", later, 1.5)]
        with peers(bench, ds, indices) as theirs:
            for (job, ours, target), state in itertools.product(jobs, (cold, warm)):
                sides = theirs | {NO_HINTS: without_hints(ours), "tfrio": ours}
                sides |= {BARE: functools.partial(limit.run, None)} if state is cold else {}
                times = bench.time(*(state(bench, *side) for side in sides.items()))
                name, is_cold = f"{state.__name__} {job}", state is cold
                for peer in theirs:
                    bench.faster(name, times, peer, target if is_cold and "Array" in peer else None)
                bench.within(name, times, NO_HINTS, None if is_cold else 1.1)


@row
def cold_episodes(bench):
    folder = bench.folder / "episodes"
    write_episodes(bench, folder)
    loader = our_batches(folder, "global")

    def steps():
        loader.set_epoch(0)
        return drain(itertools.islice(loader, 20))

    times = bench.time(cold(bench, NO_HINTS, without_hints(steps)), cold(bench, "tfrio", steps))
    bench.faster("cold episodes, global", times, NO_HINTS, None)
