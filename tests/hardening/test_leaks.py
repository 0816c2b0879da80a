"""Repeated calls leave no memory, threads or descriptors behind."""

import ctypes
import gc
import itertools
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import tfrio

ROWS = 1500
DATA = {
    "id": np.arange(ROWS),
    "x": np.ones((ROWS, 400), np.float32),
    "text": np.array(["some words"] * ROWS),
}
RECORDS = [{"id": row, "text": "é" * 200, "x": [1.0] * (row % 9)} for row in range(300)]
OPTIONS = {"mode": "overwrite", "workers": 2}
REPEATS = 12


def write(source, target):
    tfrio.write(DATA, target, compression="gzip", shards=2, **OPTIONS)


def write_splits(source, target):
    split = {"a": 0.5, "b": 0.5}
    tfrio.write(RECORDS, target.with_name("{split}.tfrecord"), split=split, sidecar="id", **OPTIONS)


def writer(source, target):
    with tfrio.Writer(target, **OPTIONS) as opened:
        for record in RECORDS:
            opened.write(record)
        opened.write_batch(DATA)


def map_on_threads(source, target):
    tfrio.write_map(dict, RECORDS, target, executor="thread", **OPTIONS)


def map_on_processes(source, target):
    tfrio.write_map(dict, RECORDS, target, **OPTIONS)


def read(source, target):
    dataset = tfrio.read(source, workers=2)
    assert len(dataset.to_numpy()["id"]) == len(dataset.to_arrow()) == ROWS
    assert dataset[[5, 1400]]["id"].tolist() == [5, 1400]


def abandon_readers(source, target):
    dataset = tfrio.read(source, workers=2)
    for items in dataset, dataset.batches(8, shuffle=True, epochs=None), dataset.windows(3):
        next(iter(items))


def fail_to_write(source, target):
    with pytest.raises(tfrio.SchemaError):
        tfrio.write([tfrio.Batch(DATA), {"id": "text"}], target, compression="gzip", **OPTIONS)
    with pytest.raises(ZeroDivisionError):
        tfrio.write_map(lambda n: {"a": 1 / n}, range(99, -1, -1), target, executor="thread")
    with pytest.raises(KeyError), tfrio.Writer(target, **OPTIONS) as opened:
        opened.write_batch(DATA)
        raise KeyError


def fail_to_read(source, target):
    with pytest.raises(tfrio.SchemaError):
        tfrio.read(source, schema={"x": tfrio.Feature(shape=(3,))}, workers=2).to_numpy()
    target.write_bytes(source.read_bytes()[:-9])
    with pytest.raises(tfrio.CorruptRecordError):
        list(tfrio.read(target, workers=2).batches(100))


CALLS = [
    *(write, write_splits, writer, map_on_threads, map_on_processes),
    *(read, abandon_readers, fail_to_write, fail_to_read),
]


def handles():
    gc.collect()
    process = psutil.Process()
    count = process.num_handles if sys.platform == "win32" else process.num_fds
    return threading.active_count(), count(), len(process.children())


@pytest.mark.parametrize("call", CALLS)
def test_repeated_calls(tmp_path, call):
    paths = tmp_path / "source.tfrecord", tmp_path / "target.tfrecord"
    tfrio.write(DATA, paths[0])
    for _ in range(2):
        call(*paths)
    before = handles()
    tracemalloc.start()
    try:
        call(*paths)
        gc.collect()
        start = tracemalloc.get_traced_memory()[0]
        for _ in range(REPEATS):
            call(*paths)
        after = handles()
        grown = tracemalloc.get_traced_memory()[0] - start
    finally:
        tracemalloc.stop()
    assert all(now <= then for now, then in zip(after, before)), (before, after)
    assert grown < REPEATS * 4096


class _HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_in_use():
    """What glibc has handed out, which includes the buffers that tracemalloc cannot see."""
    info = ctypes.CDLL(None).mallinfo2
    info.restype = _HeapInfo
    gc.collect()
    counts = info().counts
    return counts[4] + counts[7]  # in maps of their own, and in arenas


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc"
)
def test_the_core_frees_its_buffers():
    # Each buffer is too small to be kept for reuse, and too large to be lost in the noise.
    records = [{"i": [7] * 20, "f": [1.5] * 20, "s": "text", "t": np.ones(20)}] * 100
    schema = {"t": "tensor", "i": tfrio.Feature(sequence=True)}
    words = tfrio.TextVectorization(vocabulary=["a"], ngrams=2)

    def work():
        payloads = tfrio.encode(records, schema=schema, workers=1).to_pylist()
        tfrio.decode(payloads, schema=schema, workers=1)
        words(["a b c d"] * 100)
        for bad in (
            b"\xff",
            payloads[0] + b"\x12\1\xff\xff",
            payloads[0].replace(b"\x08\x02", b"\0\0"),
        ):
            with pytest.raises(tfrio.SchemaError):
                tfrio.decode([*payloads, bad], schema=schema, workers=1)
        with pytest.raises(tfrio.SchemaError):
            tfrio.encode(itertools.chain(records, [{"f": [1e300]}]), schema=schema, workers=1)

    for _ in range(10):
        work()

    def growth():
        before = heap_in_use()
        for _ in range(100):
            work()
        return heap_in_use() - before

    # A leak shows in every round, unlike what another library's thread allocates meanwhile.
    assert any(growth() < 100 * 300 for _ in range(3))
