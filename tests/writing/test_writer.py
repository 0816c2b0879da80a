import gc
import os
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from support import column, example, ints, run_python, snapshot

import tfrio


def test_records_batches_and_bytes_keep_their_order(path):
    with tfrio.Writer(path, max_shard_records=4) as writer:
        writer.write({"id": 0})
        writer.write(example(id=ints(1)))
        writer.write_batch({"id": [2, 3]})
        writer.write({"id": np.int32(4)})
        writer.write_batch(pd.DataFrame({"id": [5]}))
        assert list(path.parent.glob("*.tfrecord*")) == []
    assert column(path) == list(range(6))
    assert writer.close() is writer.result
    assert len(writer.result.files) == 2
    with pytest.raises(ValueError, match="closed"):
        writer.write({"id": 6})


def test_arrays_may_be_reused(path):
    row, many = np.zeros(3, "i8"), np.zeros((500_000, 3), "i8")
    with tfrio.Writer(path) as writer:
        for value in (1, 2):
            row[:] = many[:] = value
            writer.write({"x": row})
            writer.write_batch({"x": many})
        row[:] = many[:] = 0
    assert tfrio.read(path).to_numpy()["x"][:, 0].tolist() == [1] * 500_001 + [2] * 500_001


def test_threads_share_a_writer(path):
    def work(thread):
        for row in range(0, 20_000, 10):
            writer.write({"id": thread * 20_000 + row})
            if row % 1000:
                for extra in range(1, 10):
                    writer.write({"id": thread * 20_000 + row + extra})
            else:
                writer.write_batch({"id": thread * 20_000 + row + np.arange(1, 10)})

    with tfrio.Writer(path) as writer:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    ids = np.array(column(path))
    for thread in range(4):
        assert (ids[ids // 20_000 == thread] % 20_000).tolist() == list(range(20_000))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_the_block_publishes_nothing(path, error):
    tfrio.write({"id": [7]}, path)
    before = snapshot(path.parent)
    with pytest.raises(error), tfrio.Writer(path, mode="overwrite") as writer:
        writer.write_batch({"id": np.arange(100_000)})
        raise error
    assert snapshot(path.parent) == before


def test_a_conflict_is_raised_by_its_own_call_and_is_not_forgotten(path):
    writer = tfrio.Writer(path)
    for row in range(5000):
        writer.write({"id": row})
    with pytest.raises(tfrio.SchemaError, match="'id', row 5000"):
        writer.write({"id": 1.5})
    for call in (lambda: writer.write({"id": 1}), writer.close):
        with pytest.raises(tfrio.TfrioError, match="failed earlier"):
            call()
    assert snapshot(path.parent) == {}


def test_a_writer_that_is_never_closed_says_so(path):
    writer = tfrio.Writer(path)
    writer.write({"id": 1})
    with pytest.warns(UserWarning, match="never closed"):
        del writer
        gc.collect()
    assert os.listdir(path.parent) == []


def test_one_writer_for_one_path(path):
    with tfrio.Writer(path) as writer:
        writer.write({"id": 1})
        with pytest.raises(TypeError, match="write_map"):
            pickle.dumps(writer)
        with pytest.raises(tfrio.TfrioError, match="write_map"):
            tfrio.write({"id": [2]}, path, mode="overwrite")
        code = "import tfrio; tfrio.write({'id': [2]}, 'data.tfrecord', mode='overwrite')"
        assert "write_map" in run_python(path.parent, code, check=False).stderr
    assert column(path) == [1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_neither_writes_nor_commits_nor_removes(tmp_path):
    code = """
        import glob, os, sys, tfrio
        with tfrio.Writer("data.tfrecord") as writer:
            writer.write_batch({"id": range(5000)})
            for ending in ("exit", "leave the block"):
                if not (child := os.fork()):
                    try:
                        writer.write({"id": -1})
                    except tfrio.TfrioError as error:
                        print("write_map" in str(error), flush=True)
                    if ending == "exit":
                        sys.exit(0)
                    break
                os.waitpid(child, 0)
                print(glob.glob("*.tfrecord") == [], flush=True)
    """
    assert run_python(tmp_path, code).stdout.split() == ["True"] * 4
    assert column(tmp_path / "data.tfrecord") == list(range(5000))
