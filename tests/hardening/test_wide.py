"""Each column of each batch costs some Python, so many columns must not mean tiny batches."""

import gc

import numpy as np
import pandas as pd
import pytest

import tfrio
from tfrio._core import decode, encode

ROWS, COLUMNS = 300, 2500
VALUES = np.random.default_rng(0).integers(10**8, 10**9, (ROWS, COLUMNS))
FRAME = pd.DataFrame(VALUES, columns=[f"feature_{n:04}" for n in range(COLUMNS)])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.tfrecord"
    tfrio.write(FRAME, path)
    return path


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
    return calls


SAVERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "parquet": FRAME.to_parquet,
    "npz": lambda path: np.savez(path, **dict(FRAME.items())),
}


@pytest.mark.parametrize("source", [*SAVERS, "records", "write_map"])
def test_wide_input_is_encoded_in_few_batches(wide, tmp_path, path, monkeypatch, source):
    calls = counted(monkeypatch, encode, "encode")
    if source in SAVERS:
        SAVERS[source](tmp_path / f"input.{source}")
        tfrio.convert(tmp_path / f"input.{source}", path)
    elif source == "records":
        tfrio.write(FRAME.to_dict("records"), path)
    else:
        monkeypatch.setattr(
            "tfrio.writing.map.write_map.FEATURE_SECONDS", 1
        )  # whatever the machine
        monkeypatch.setattr("tfrio.writing.map.worker.MAX_TASK_SECONDS", 1000)
        tfrio.write_map(lambda record: record, iter(FRAME.to_dict("records")), path, workers=1)
    assert path.read_bytes() == wide.read_bytes()
    assert len(calls) <= (6 if source == "write_map" else 3)


READERS = {
    "with no manifest": lambda path: tfrio.read(path, manifest=False).to_numpy(),
    "windows": lambda path: next(iter(tfrio.read(path).windows(1, batch_size=ROWS))),
    "decode": lambda path: tfrio.decode(list(tfrio.read(path).serialized())),
}


@pytest.mark.parametrize("way", READERS)
def test_wide_records_are_decoded_in_few_batches(wide, monkeypatch, way):
    calls = counted(monkeypatch, decode, "decode")
    found = READERS[way](wide)
    assert np.array_equal(np.stack([np.ravel(found[name]) for name in FRAME], 1), VALUES)
    assert len(calls) <= 4  # one of which may be a look at the first record


def test_wide_windows_are_shuffled_in_few_batches(wide, monkeypatch):
    calls = counted(monkeypatch, decode, "decode")
    (found,) = tfrio.read(wide).windows(2, batch_size=ROWS, shuffle=True)
    pairs = np.stack([VALUES[:-1, 7], VALUES[1:, 7]], 1).tolist()
    assert sorted(found["feature_0007"].tolist()) == sorted(pairs) != found["feature_0007"].tolist()
    assert len(calls) <= 10


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("even", [False, True])
def test_ranks_that_read_other_columns_still_share_the_windows(wide, shuffle, even):
    found = [
        first
        for rank, columns in enumerate([None, ["feature_0007"], list(FRAME)[:600]])
        for batch in tfrio.read(wide, columns=columns).windows(
            4, batch_size=ROWS, shuffle=shuffle, even=even, rank=rank, world_size=3
        )
        for first in batch["feature_0007"][:, 0]
    ]
    assert sorted(found) == sorted(VALUES[:-3, 7])


def test_the_garbage_collector_is_left_alone(wide, path, monkeypatch):
    monkeypatch.setattr(gc, "set_threshold", lambda *_: pytest.fail("it is the program's to set"))
    tfrio.write(FRAME, path, workers=4, shards=6)
    assert len(tfrio.read(path).to_numpy()) == len(tfrio.read(wide)[0]) == COLUMNS
    with pytest.raises(tfrio.SchemaError):
        tfrio.read(path, workers=4, schema={"feature_0007": "int8"}).to_numpy()
