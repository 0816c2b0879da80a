"""A file that shrinks, vanishes or is replaced under a reader gives an error, never other data."""

import os

import numpy as np
import pytest

import tfrio

ROWS = 6000


def write(path, seed, **options):
    values = np.random.default_rng(seed).random((ROWS, 512), np.float32)
    tfrio.write({"seed": np.full(ROWS, seed), "x": values}, path, mode="overwrite", **options)


def shrink(path):
    os.truncate(path, path.stat().st_size // 2)


def replace(path):
    other, old = path.with_name("other-" + path.name), path.stat()
    write(other, 2, manifest=False)
    os.replace(other, path)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns + 10**9))  # however coarse the clock


# With no prefetching, or a thread could read the whole file before it changes.
READERS = {
    "records": iter,
    "batches": lambda ds: iter(ds.batches(50, prefetch=0)),
    "windows": lambda ds: iter(ds.windows(2, shift=2, batch_size=50, prefetch=0)),
    "by number": lambda ds: (ds[row] for row in range(0, ROWS, 500)),
}


@pytest.mark.parametrize("change", [shrink, replace, os.remove])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["data.tfrecord", "data.tfrecord.gz"])
def test_in_the_middle_of_a_read(tmp_path, name, reader, change):
    path = tmp_path / name
    write(path, 1, compression_level=0)
    items = READERS[reader](tfrio.read(path, workers=1))
    next(items)
    change(path)
    expected = FileNotFoundError if change is os.remove else tfrio.CorruptRecordError
    with pytest.raises(expected, match=name):
        for item in items:
            assert np.all(item["seed"] == 1)


@pytest.mark.parametrize("change", [shrink, replace])
@pytest.mark.parametrize("options", [{}, {"manifest": False}, {"on_corrupt": "skip"}])
def test_between_finding_and_reading(path, change, options):
    write(path, 1)
    dataset = tfrio.read(path, **options)
    change(path)
    for read in dataset.to_numpy, lambda: list(dataset.batches(50, shuffle=True)):
        with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
            read()
