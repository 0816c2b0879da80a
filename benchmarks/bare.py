"""Bare trials: the unavoidable part of a job, in C on two threads.

They parse no record. Unless their job is to make objects or to fill memory, they reuse buffers.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import BARE, NAME, Side
from isal import isal_zlib

import tfrio

HERE = Path(__file__).parent
READ_BYTES, TASK_BYTES, GROUP_BYTES = 256 << 10, 2 << 20, 32 << 20


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-I{HERE.parent}/src/tfrio/_core"]
        subprocess.run(["cc", *flags, HERE / "bare.c", "-o", f"{folder}/bare.so"], check=True)
        loaded = ctypes.CDLL(f"{folder}/bare.so")
    loaded.prepare()
    return loaded


def call(name, *arguments):
    words = (a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments)
    getattr(library(), name)(*map(ctypes.c_int64, words))


@functools.cache
def buffers(thread):
    return np.ones((2, GROUP_BYTES), np.uint8)


def side(work, tasks, name=BARE):
    """Each thread calls `work(task, folder, buffer, out)` for every other task."""

    def run(folder):
        def half(number):
            for task in tasks[number::2]:
                work(task, folder, *buffers(number))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(half, range(2)))

    return Side(name, run)


def read(path, places, buffer, keeps, out):
    with open(path, "rb", buffering=0) as file:
        call("read_places", file.fileno(), places, len(places), buffer, keeps, out)


def cells(path, task_bytes):
    starts = np.arange(0, os.path.getsize(path), READ_BYTES)
    places, step = np.stack([starts, np.full_like(starts, READ_BYTES)], 1), task_bytes // READ_BYTES
    return [places[low : low + step] for low in range(0, len(places), step)]


def in_order(path):
    """Read, checksum and copy a whole file."""
    return side(
        lambda places, _, buffer, out: read(path, places, buffer, False, out),
        cells(path, TASK_BYTES),
    )


def whole_table(path, size):
    """Read and checksum a whole file, and fill so many bytes of new memory."""
    tasks = cells(path, 4 * TASK_BYTES)

    def run(folder):
        def work(places, _, buffer, __):
            read(path, places, buffer, False, 0)
            kept.append(buffer[: size // len(tasks)].copy())

        kept = []
        side(work, tasks).run(folder)

    return Side(BARE, run)


def shuffled(path, record_bytes, value_bytes):
    """Read and checksum half a group on each thread, and copy its rows in a random order."""
    rows = np.random.default_rng(0).permutation(GROUP_BYTES // 2 // record_bytes)

    def work(places, _, buffer, out):
        read(path, places, buffer, True, 0)
        for some in np.array_split(rows[: len(places) * READ_BYTES // record_bytes], 8):
            call("copy_rows", out, buffer, some, len(some), record_bytes, value_bytes)

    return side(work, cells(path, GROUP_BYTES // 2))


def shuffled_tokens(path, batch_size):
    """A shuffled epoch by the core's own calls, with the least Python that can hand out batches."""
    from tfrio._core.files import read_records
    from tfrio._core.packing import shuffled_range
    from tfrio.reading.payloads import Payloads

    reader = tfrio.read(path)._view.reader
    (file,), plan = reader.files, reader.fields
    edges, source = file.cell_starts()[:, 0], [(file.native, *file.locator())]
    extents = np.stack([0 * edges[1:], edges[:-1], edges[1:]], 1)
    extents = extents[shuffled_range(len(extents), 0)]
    for group in np.array_split(extents, len(extents) * READ_BYTES // GROUP_BYTES + 1):
        parts = [read_records(source, group[low : low + 16]) for low in range(0, len(group), 16)]
        records = np.concatenate([part[1] for part in parts])
        records = records.take(shuffled_range(len(records), 0))
        for low in range(0, len(records), 32 * batch_size):
            ids = plan.decode(Payloads(records[low : low + 32 * batch_size], ()))["ids"].values
            yield from ({"ids": ids[at : at + batch_size]} for at in range(0, len(ids), batch_size))


def scattered(paths, count, size):
    """Read, checksum and copy so many random places of this size, from all the files."""
    rng, step = np.random.default_rng(0), max(TASK_BYTES // size, 1)

    def task(path):
        starts = np.sort(rng.integers(0, max(os.path.getsize(path) - size, 1), step))
        return path, np.stack([starts, np.full_like(starts, size)], 1)

    tasks = [task(paths[number % len(paths)]) for number in range(-(-count // step))]
    return side(lambda task, _, buffer, out: read(*task, buffer, False, out), tasks)


def random_cells(path):
    """Read the cells of a file in a random order, having told the system of the next 16."""
    places = np.random.default_rng(0).permutation(np.concatenate(cells(path, TASK_BYTES)))

    def work(low, _, buffer, out):
        with open(path, "rb", buffering=0) as file:
            for start, size in places[low : low + 16].tolist():
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)
        read(path, places[low : low + 16], buffer, True, 0)

    return side(work, range(0, len(places), 16))


def random_records(path, count, size):
    """Read so many random records, having told the system of them all."""
    starts = np.random.default_rng(0).integers(0, max(os.path.getsize(path) - size, 1), count)
    places = np.stack([np.sort(starts), np.full_like(starts, size)], 1)

    def work(some, _, buffer, out):
        with open(path, "rb", buffering=0) as file:
            call("advise_places", file.fileno(), some, len(some))
        read(path, some, buffer, False, 0)

    return side(work, np.array_split(places, 2))


def inflate(members, wbits):
    """Inflate some streams that are in memory."""
    return side(lambda data, *_: isal_zlib.decompress(data, wbits, 1 << 20), members)


def strings(table, batch_size):
    """Make and free a str for each distinct value of each batch, which takes the GIL."""
    import pyarrow as pa

    from tfrio._core import spans

    @functools.cache
    def distinct():
        batches = table.to_batches(batch_size)
        found = [c.drop_null().unique() for b in batches for c in b if c.type == pa.string()]
        buffers = [(*own.buffers()[1:], len(own) + 1) for own in found]
        return [(np.frombuffer(b, "u1"), np.frombuffer(a, "i4", n)) for a, b, n in buffers]

    def run(_):
        for text, offsets in distinct():
            spans.to_objects(spans.spans_between(text, offsets, None), True)

    return Side(BARE, run)


def fill(size):
    """Set so many bytes."""
    return side(lambda _, __, buffer, out: out[:TASK_BYTES].fill(1), range(size // TASK_BYTES))


def write(values, size):
    """Read the values, narrow and checksum them, and write as many bytes as the records have."""
    source, count = values.reshape(-1).view(np.uint8), -(-size // (1 << 20))
    step = len(source) // count // 8 * 8

    def work(number, folder, buffer, _):
        call("narrow", buffer, source[number * step :], step, values.itemsize)
        file = os.open(folder / NAME, os.O_WRONLY | os.O_CREAT)
        os.pwrite(file, buffer[: min(size, 1 << 20)], number << 20)
        os.close(file)

    return side(work, range(count))


def write_shuffled(values, size, record_bytes):
    """Write to a temporary file, read that back, copy its rows in a random order and write them."""
    first, rows = (
        write(values, size),
        np.random.default_rng(0).permutation(TASK_BYTES // record_bytes),
    )

    def work(places, folder, buffer, out):
        read(folder / NAME, places, buffer, True, 0)
        call("copy_rows", out, buffer, rows, len(rows), record_bytes, record_bytes)
        file = os.open(folder / "shuffled", os.O_WRONLY | os.O_CREAT)
        os.pwrite(file, out[:TASK_BYTES], places[0, 0])
        os.close(file)

    def run(folder):
        first.run(folder)
        side(work, cells(folder / NAME, TASK_BYTES)).run(folder)

    return Side(BARE, run)
