"""Memory, and jobs that are large in one direction."""

import json
import subprocess
import sys
import time

import data
import numpy as np
import psutil
from harness import Side, row

import tfrio

MIB = 1 << 20
JOBS = {
    "write a memory map": "tfrio.write(data.sliced(mapped), 'a.tfrecord', workers=2)",
    "write it with gzip": "tfrio.write(data.sliced(mapped), 'a.tfrecord.gz', workers=2)",
    "write it shuffled": "tfrio.write(data.sliced(mapped), 'b.tfrecord', shuffle=True, workers=2)",
    "stream it": "all(tfrio.read('a.tfrecord', workers=2).batches(4096))",
    "shuffle it": "all(tfrio.read('a.tfrecord', workers=2).batches(4096, shuffle=True))",
}
CHILD = """
import os, sys, time
sys.path[:0] = {path}
import data, numpy, tfrio
tfrio.write, tfrio.read
mapped = os.path.exists("array.npy") and numpy.load("array.npy", mmap_mode="r")
print(flush=True), input()
start = time.perf_counter()
{job}
print(time.perf_counter() - start)
"""


def anonymous(process):
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def peak(folder, job):
    """The most anonymous memory that a job adds to its process, and its time."""
    code = CHILD.format(path=json.dumps(sys.path[:1]), job=job)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", code], cwd=folder, text=True, **pipes) as child:
        child.stdout.readline()
        before = most = anonymous(child)
        print(file=child.stdin, flush=True)
        while child.status() != psutil.STATUS_ZOMBIE:
            most = max(most, anonymous(child))
            time.sleep(0.002)
        return (most - before) / MIB, float(child.stdout.readline())


@row
def memory(bench):
    block = data.array(bench.size(1_000_000) // 10)
    found = {}
    for copies in (10, 100):
        folder = bench.fresh()
        shape = (copies * len(block), 65)
        mapped = np.lib.format.open_memmap(folder / "array.npy", "w+", np.float64, shape)
        mapped.reshape(copies, *block.shape)[:] = block
        mapped.flush()
        del mapped
        for title, job in JOBS.items():
            found.setdefault(title, []).append(peak(folder, job)[0])
    for title, (small, large) in found.items():
        text = f"{large:.0f} MiB for {shape[0]:,} rows, {small:.0f} MiB for a tenth of them"
        bench.report(f"memory: {title}", text, max(small, large), most=256)
    bench.fresh()


STREAMS = {
    "clicks": [
        "batches(4096)",
        "batches(4096, format='arrow', shuffle=True)",
        "batches(4096, transform={f'C{n}': tfrio.Hashing(2**20) for n in range(1, 27)})",
        "filter(lambda b: b['label'] > 0, columns='label').batches(4096)",
        "stats()",
    ],
    "documents": [
        "batches(32, shuffle='global')",
        "batches(32, shuffle=True, pack={'ids': 2048})",
        "batches(32, shuffle=True, bucket_by='ids', pad='longest')",
    ],
    "images": [
        "batches(128, shuffle=True)",
        "sample(0.2).batches(64, shuffle=True, transform={'image': tfrio.Image((224, 224))})",
    ],
}


@row
def memory_of_loaders(bench):
    """At ten times each workload's size, by writing it ten times."""
    makers = {
        "clicks": lambda: data.clicks(bench.size(1_000_000)),
        "documents": lambda: {"ids": data.documents(bench.size(50_000))},
        "images": lambda: data.images(bench.size(5000, 8)),
    }
    for workload, calls in STREAMS.items():
        folder, batch = bench.fresh(), tfrio.Batch(makers[workload]())
        tfrio.write([batch] * 10, folder / "a.tfrecord")
        del batch
        for call in calls:
            job = f"for _ in tfrio.read('a.tfrecord', workers=2).{call}: pass"
            most = peak(folder, job)[0]
            bench.report(f"memory: {workload}", f"{most:.0f} MiB for {call}", most, most=256)
    bench.fresh()


@row
def memory_of_uneven_input(bench):
    count = bench.size(20_000, 100)
    jobs = {
        "empty rows, then large": f"[numpy.zeros(0)] * {5 * count} + [numpy.zeros(1 << 17)] * "
        f"{count // 13}; tfrio.write({{'x': rows}}, 'a')",
        "sparse records": f"({{f'f{{(n * 7919 + k * k * 131) % {count}}}': k for k in range(10)}} "
        f"for n in range({count})); tfrio.write(rows, 'a')",
    }
    for title, job in jobs.items():
        most, seconds = peak(bench.fresh(), f"rows = {job}")
        bench.report(f"memory: {title}", f"{most:.0f} MiB, {seconds:.1f} s", most, most=256)
    bench.fresh()


@row
def growth(bench):
    """Ten times the features or shards should take at most twelve times as long."""
    rng = np.random.default_rng(0)

    def features(count):
        columns = {f"feature_{n}": rng.integers(0, 999, bench.size(5000)) for n in range(count)}
        return lambda folder: tfrio.read(tfrio.write(columns, folder / "a").files).to_numpy()

    def shards(count):
        ids = {"id": np.arange(100 * count)}
        return lambda folder: (
            tfrio.write(ids, folder / "a", shards=count),
            tfrio.read(folder).to_numpy(),
        )

    for title, make in (("features", features), ("shards", shards)):
        small = bench.size(500)
        times = bench.time(Side("a tenth as many", make(small)), Side("tfrio", make(10 * small)))
        bench.within(f"{10 * small:,} {title}", times, "a tenth as many", 12)

    def transposing(count):
        """What no cache can spare a wide table: columns become rows, and rows columns again."""
        values = np.ones((count, bench.size(5000)), np.int64)
        return lambda _: values.T.astype(np.int16, "C").T.astype(np.int64, "C")

    sides = Side("a tenth as many", transposing(small)), Side("tfrio", transposing(10 * small))
    bench.within(f"{10 * small:,} features, bare", bench.time(*sides), "a tenth as many", None)


@row
def over_4_gib(bench):
    noise = np.random.default_rng(0).integers(0, 256, (64, MIB // 4), np.uint8)
    count = bench.size(270)
    for name in ("a.tfrecord", "a.tfrecord.gz"):
        path = bench.fresh() / name
        batches = (tfrio.Batch({"id": 64 * n + np.arange(64), "x": noise}) for n in range(count))
        start = time.perf_counter()
        result = tfrio.write(batches, path, schema={"x": "raw"})
        written = time.perf_counter()
        ds = tfrio.read(path, index_dir=path.parent / "_index")
        assert [i for batch in ds.batches(64) for i in batch["id"]] == list(range(64 * count))
        read = time.perf_counter()
        assert np.array_equal(ds[-1]["x"], noise[-1])
        assert tfrio.verify(path).ok
        times = f"written in {written - start:.1f} s, read in {read - written:.1f} s"
        text = f"{result.num_bytes / 2**30:.2f} GiB {times}"
        bench.report(f"one large {name}", text, result.num_bytes)
    bench.fresh()


@row
def dask_larger_than_memory(bench):
    import dask.dataframe as dd
    import pandas as pd
    from distributed import Client, LocalCluster

    vocabulary, sentences = data.text(1000)
    rows, partitions = bench.size(150_000, 1000), 180 if bench.scale >= 1 else 4

    def load(number):
        rng, ids = np.random.default_rng(number), number * rows + np.arange(rows)
        numbers = {f"x{n}": rng.random(rows) for n in range(20)}
        notes = pd.array(sentences, "str").take(ids % 1000)
        return pd.DataFrame({"claim": ids, "person": ids // 7, "notes": notes, **numbers})

    size = partitions * load(0).memory_usage(deep=True).sum() / 2**30
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    sizes = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GiB"}
    with LocalCluster(**sizes, **loopback) as cluster, Client(cluster) as client:
        before, start = client.run(lambda: psutil.Process().pid), time.perf_counter()
        result = tfrio.write(
            dd.from_map(load, range(partitions), meta=load(0).iloc[:0]),
            bench.fresh() / "{split}/data.tfrecord",
            transform={
                "notes": tfrio.TextVectorization(vocabulary=vocabulary, output_sequence_length=32)
            },
            split=tfrio.Split({"train": 0.8, "test": 0.2}, by="person"),
            sidecar=["person", "claim"],
        )
        elapsed = time.perf_counter() - start
        restarts = len(
            set(before.values()) - set(client.run(lambda: psutil.Process().pid).values())
        )
    assert result.num_records == rows * partitions
    text = f"{size:.1f} GiB on two workers of 1 GiB in {elapsed:.0f} s, {restarts} restarted"
    bench.report("Dask", text, restarts, most=0)
    bench.fresh()
