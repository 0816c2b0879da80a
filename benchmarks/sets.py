"""Datasets that change: appending, shuffling, and filling a folder with files."""

import itertools
import time

import data
import numpy as np
from harness import Side, row

import tfrio


@row
def append(bench):
    shards, path = bench.size(5000, 2), bench.folder / "days" / "clicks.tfrecord"
    today = data.mixed(1000)
    tfrio.write(data.mixed(10 * shards), path, shards=shards)
    days = itertools.count()

    def ours(_):
        return tfrio.write(today, path, mode="append", append_id=str(next(days)))

    def check(name, _, result):
        if name == "tfrio":
            tail = tfrio.read(path).to_arrow().slice(10 * shards)
            assert tail == tfrio.decode(tfrio.encode(today), schema=result.schema)

    times = bench.time(
        Side("opening the set", lambda _: tfrio.read(path)), Side("tfrio", ours), check=check
    )
    bench.within("append to 5,000 shards", times, "opening the set", 3)


@row
def write_shuffled(bench):
    columns = data.sliced(data.array(bench.size(1_000_000, 100)))

    def check(name, _, result):
        found = tfrio.read(result.files).to_numpy()
        wanted = {name: values.astype(np.float32) for name, values in columns.items()}
        assert np.array_equal(found["Z"], wanted["Z"]) == (name != "tfrio")
        orders = [np.lexsort((each["X"][:, 0], each["Z"])) for each in (found, wanted)]
        assert all(np.array_equal(found[n][orders[0]], wanted[n][orders[1]]) for n in wanted)

    times = bench.time(
        Side("in order", lambda folder: tfrio.write(columns, bench.output(folder))),
        Side("tfrio", lambda folder: tfrio.write(columns, bench.output(folder), shuffle=True)),
        check=check,
    )
    bench.within("write array, shuffled", times, "in order", 4)


@row
def many_files(bench):
    count = bench.size(1000)

    def fill(folder, first, stop):
        start = time.perf_counter()
        for number in range(first, stop):
            tfrio.write({"id": [number]}, folder / f"{number}.tfrecord")
        return time.perf_counter() - start

    crowded, starts = bench.folder / "crowded", itertools.count(20 * count, count)
    fill(crowded, 0, 20 * count)
    times = bench.time(
        Side("an empty folder", lambda folder: fill(folder, 0, count)),
        Side("tfrio", lambda _: fill(crowded, first := next(starts), first + count)),
    )
    assert len(tfrio.read(crowded)) == next(starts)
    bench.within("write beside 20,000 files", times, "an empty folder", 2)
