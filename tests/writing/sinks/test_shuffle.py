"""`write(shuffle=True)`."""

import collections
import contextlib
import io
import os
import sys
import tempfile
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import column, contents

import tfrio
from tfrio.columns import tables
from tfrio.writing.sinks import spill

ROWS = 3000
DATA = {"id": np.arange(ROWS), "text": ["x" * (row % 50) for row in range(ROWS)]}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(spill, "RUN_BYTES", 40_000)
    monkeypatch.setattr(spill, "SORT_BYTES", 2500)
    monkeypatch.setattr(spill, "_BATCH_BYTES", 700)


def test_the_order_depends_only_on_the_seed(tmp_path, request):
    def write(name, data=DATA, **options):
        return tfrio.write(data, tmp_path / name, shuffle=True, **options)

    expected = write("a", workers=1)
    ids = column(expected.files)
    assert sorted(ids) == list(range(ROWS)) != ids != column(write("b", seed=1).files)
    assert column(expected.files, "text") == [DATA["text"][row] for row in ids]
    request.getfixturevalue("little_memory")
    records = pd.DataFrame(DATA).to_dict("records")
    with tfrio.Writer(tmp_path / "c", shuffle=True) as writer:
        writer.write_batch(DATA)
    mapped = tfrio.write_map(dict, records, tmp_path / "d", shuffle=True, executor="thread")
    for result in (write("e", workers=3), write("f", iter(records)), writer.result, mapped):
        assert contents(result) == contents(expected)
    tfrio.write(DATA, opened := io.BytesIO(), shuffle=True)
    assert [opened.getvalue()] == contents(expected)
    assert column(tfrio.write(DATA, f"memory://{uuid.uuid4().hex}/t", shuffle=True).files) == ids


def test_every_order_is_equally_likely():
    counts = collections.Counter()
    for seed in range(480):
        tfrio.write([b"a", b"b", b"c", b"d"], file := io.BytesIO(), shuffle=True, seed=seed)
        counts[file.getvalue()[12::17]] += 1
    assert len(counts) == 24
    assert sum((count - 20) ** 2 / 20 for count in counts.values()) < 50  # chi-squared, p = 0.001


@pytest.mark.parametrize("rows", [0, 2, ROWS])
def test_shards_splits_and_sidecars(tmp_path, little_memory, rows):
    batches = (tfrio.Batch({"id": ids, "x": ids}) for ids in np.array_split(np.arange(rows), 7))
    options = {"split": {"a": 0.7, "b": 0.3}, "sidecar": "id", "shards": 4}
    result = tfrio.write(batches, tmp_path / "{split}/t.tfrecord.gz", shuffle=True, **options)
    found = []
    for name, split in result.splits.items():
        counts = [len(tfrio.read(file)) for file in split.files]
        assert (len(counts), counts[0] - counts[-1] <= 1) == (4, True)
        beside = pd.read_parquet(tmp_path / name / "sidecar")["id"]
        assert (beside.tolist(), beside.dtype) == (column(split.files, "x"), np.int64)
        found += beside.tolist()
    assert sorted(found) == list(range(rows))


def test_a_type_that_widens_late_starts_over(path, little_memory):
    tfrio.write({"x": [*range(ROWS), 0.5]}, path, shuffle=True, max_shard_records=1000)
    assert sorted(column(path, "x")) == sorted([*range(ROWS), 0.5])


def test_memory_is_bounded(path, monkeypatch):
    monkeypatch.setattr(spill, "RUN_BYTES", 2 << 20)

    def records():
        for _ in range(150):
            yield tfrio.Batch({"x": np.zeros((1000, 100), np.float32)})

    tracemalloc.start()
    try:
        assert tfrio.write(records(), path, shuffle=True, workers=1).num_bytes > 50e6
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def open_descriptors(folder):
    """Those of removed files too. Other tests' files, which may close meanwhile, do not count."""
    targets = []
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(link))
    return [target for target in targets if target.startswith(f"{folder}/")]


def test_a_failure_leaves_no_temporary_file(path, little_memory, monkeypatch):
    made, open_then, locks, make = [], [], [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **options: made.append(make(**options)) or made[-1]
    )

    def records():
        yield tfrio.Batch(DATA)
        open_then.extend(not file.closed for file in made)
        locks.extend(name for name in open_descriptors(path.parent) if name.endswith(".lock"))
        raise OSError("the source went away")

    with pytest.raises(OSError, match="went away") as caught:
        tfrio.write(records(), path, shuffle=True, shards=2)
    assert open_then == [True]
    assert locks or sys.platform != "linux"
    assert made[0].closed
    assert not open_descriptors(path.parent)  # the lock's among them
    assert list(path.parent.iterdir()) == []
    assert not hasattr(caught.value, "__notes__")


def test_resume_writes_what_is_not_finished_and_leaves_what_is(path):
    assert not tfrio.write(DATA, path, shuffle=True, shards=2, mode="resume").already_done
    assert tfrio.write(DATA, path, shuffle=True, shards=2, mode="resume").already_done
    with pytest.raises(tfrio.SchemaError, match="seed was None and is now 1"):
        tfrio.write(DATA, path, shuffle=True, seed=1, shards=2, mode="resume")
