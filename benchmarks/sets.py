"""Datasets that change: appending, replacing, shuffling, and filling a folder with files."""

import itertools
import time
import warnings

import bare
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
def change_partition(bench):
    days, rows = bench.size(1000, 50), 200
    path, old = bench.folder / "lake" / "clicks.tfrecord", data.array(rows * days)[:, :8]
    tfrio.write({"x": old, "day": np.arange(len(old)) // rows}, path, partition_by="day")
    # Each call takes a day of its own, and appends go to the last.
    replaced, deleted = itertools.count(0, 2), itertools.count(1, 2)

    def write(day, **options):
        today = {"x": old[:rows], "day": np.full(rows, day)}
        return tfrio.write(today, path, partition_by="day", **options)

    def check(name, _, result):
        assert result.num_deleted == (0 if name == "an append" else rows)

    append = Side("an append", lambda _: write(days - 1, mode="append"))
    for verb, call in (
        ("replace", lambda _: write(next(replaced), mode="replace")),
        ("delete", lambda _: tfrio.delete(path, where=f"day == {next(deleted)}")),
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an append adds files")
            times = bench.time(append, Side("tfrio", call), check=check)
        bench.within(f"{verb} one partition of 1,000", times, "an append", 3)


@row
def write_permuted(bench):
    columns = data.sliced(data.array(bench.size(200_000, 100)))
    order = np.random.default_rng(0).permutation(len(columns["Z"]))
    plain, packed = (bench.folder / name for name in ("a/data.tfrecord", "b/data.tfrecord.gz"))
    for path in plain, packed:
        tfrio.write(columns, path, shards=4)

    def permuted(path):
        return lambda folder: tfrio.write(tfrio.read(path).select(order), bench.output(folder))

    def check(name, _, result):
        found = tfrio.read(result.files).to_numpy()["Z"]
        assert np.array_equal(found, columns["Z"][order].astype(np.float32))

    times = bench.time(
        Side("a plain set", permuted(plain)), Side("tfrio", permuted(packed)), check=check
    )
    bench.within("write a permutation of a gzip set", times, "a plain set", 3)


@row
def write_shuffled(bench):
    values = data.array(bench.size(1_000_000, 100))
    columns = data.sliced(values)

    def check(name, _, result):
        found = tfrio.read(result.files).to_numpy()
        wanted = {name: values.astype(np.float32) for name, values in columns.items()}
        assert np.array_equal(found["Z"], wanted["Z"]) == (name != "tfrio")
        orders = [np.lexsort((each["X"][:, 0], each["Z"])) for each in (found, wanted)]
        assert all(np.array_equal(found[n][orders[0]], wanted[n][orders[1]]) for n in wanted)

    def write(folder, **options):
        return tfrio.write(columns, bench.output(folder), **options)

    spilled = 332 * len(columns["Z"])  # each record, and its entry in the spill's index
    times = bench.time(
        Side("in order", write),
        bare.write_shuffled(values, 316 * len(values), 316),
        Side("tfrio", lambda folder: write(folder, shuffle=True), temporary_bytes=spilled),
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

    crowded, others = bench.folder / "crowded", 20 * bench.width(1000)
    starts = itertools.count(others, count)
    fill(crowded, 0, others)
    times = bench.time(
        Side("an empty folder", lambda folder: fill(folder, 0, count)),
        Side("tfrio", lambda _: fill(crowded, first := next(starts), first + count)),
    )
    assert len(tfrio.read(crowded)) == next(starts)
    bench.within("write beside 20,000 files", times, "an empty folder", 2)
