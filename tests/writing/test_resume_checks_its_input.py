"""`mode="resume"` keeps only shards that the input in hand would give."""

import contextlib
import pathlib

import numpy as np
import pandas as pd
import pytest
from support import column, run_python, snapshot

import tfrio
from tfrio import Batch, SchemaError

IDS = np.arange(100)
OTHER = {
    "reversed": IDS[::-1],
    "one value": np.where(IDS == 17, 5, IDS),
    "two swapped": np.array([1, 0, *IDS[2:]]),
}


def failing(ids, stop):
    yield from ids[:stop]
    if stop:
        raise KeyError


def table(ids, path, stop, **options):
    values = [object() if n == stop else "ok" for n in range(len(ids))]
    tfrio.write({"id": ids, "v": values}, path, shards=5, **options)


def transformed(ids, path, stop, **options):
    def noise(places):
        if stop in places:
            raise KeyError
        return np.random.default_rng().integers(2**62, size=len(places))

    files = [pathlib.Path(f"{n}.wav") for n in ids]
    steps = {"place": noise, "id": lambda paths: [int(p.stem) for p in paths]}
    tfrio.write({"id": files, "place": IDS}, path, shards=5, transform=steps, **options)


def stream(ids, path, stop, **options):
    tfrio.write(({"id": n} for n in failing(ids, stop)), path, max_shard_records=20, **options)


def batches(ids, path, stop, **options):
    parts = (Batch({"id": ids[n : n + 7]}) for n in failing(range(0, 105, 7), stop and stop // 7))
    tfrio.write(parts, path, max_shard_records=20, transform={"id": abs}, **options)


def pushed(ids, path, stop, **options):
    with tfrio.Writer(path, max_shard_records=20, **options) as writer:
        for number in failing(ids, stop):
            writer.write_batch({"id": [number]})


def mapped(ids, path, stop, **options):
    def make(item):
        return {"id": item["id"] + 0 // (item["place"] != stop)}

    items = [{"id": n, "place": place} for place, n in enumerate(ids)]
    tfrio.write_map(make, items, path, shards=5, workers=1, **options)


def mapped_stream(ids, path, stop, **options):
    options |= {"max_shard_records": 20, "workers": 1}
    tfrio.write_map(lambda s: {"id": int(s)}, map(str, failing(ids, stop)), path, **options)


WAYS = [table, transformed, stream, batches, pushed, mapped, mapped_stream]


@pytest.mark.parametrize("stop", [70, None])
@pytest.mark.parametrize("write", WAYS)
def test_other_input_is_refused_and_the_same_resumes(path, write, stop):
    with (
        pytest.raises((KeyError, SchemaError, ZeroDivisionError))
        if stop
        else contextlib.nullcontext()
    ):
        write(IDS, path, stop)
    before = snapshot(path.parent)
    which = "interrupted" if stop else "finished"
    for ids in OTHER.values():
        with pytest.raises(SchemaError, match=f"(?s)resume the {which}.*other values.*overwrite"):
            write(ids, path, None, mode="resume")
        assert snapshot(path.parent) == before
    write(IDS, path, None, mode="resume")
    after = snapshot(path.parent)
    assert column(path) == IDS.tolist()
    assert stop or after == before
    write(IDS, path, None, mode="resume")
    assert snapshot(path.parent) == after


@pytest.mark.parametrize("write", [stream, batches, pushed, mapped_stream])
def test_a_finished_stream_must_have_the_same_length(path, write):
    write(IDS[:90], path, None)
    with pytest.raises(SchemaError, match="had fewer items"):
        write(IDS, path, None, mode="resume")
    with pytest.raises(SchemaError, match="had more items"):
        write(IDS[:80], path, None, mode="resume")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "shards": 2},
        {"partition_by": "day"},
        {"split": {"a": 0.5, "b": 0.5}, "compression": "gzip"},
        {"sidecar": "id"},
        {"manifest": False},
        {"manifest": False, "shuffle": True, "shards": 2, "split": {"a": 0.5, "b": 0.5}},
    ],
)
def test_a_finished_set_with_any_layout(tmp_path, options):
    target = tmp_path / ("{split}/a" if "split" in options else "a")
    frame = pd.DataFrame({"id": IDS, "day": IDS % 3})
    tfrio.write(frame, target, **options)
    assert tfrio.write(frame.copy(), target, mode="resume", **options).already_done
    with pytest.raises(SchemaError, match="other values"):
        tfrio.write(frame.assign(id=OTHER["one value"]), target, mode="resume", **options)


def test_a_functions_input_is_compared_whatever_it_holds(path):
    def write(**changes):
        data = {"lists": [[1], [], None], "words": [["a"], ["b", ""], []], "grid": grid[:, ::2]}
        data |= {"rows": grid[:, 1:3], "when": np.arange(3).astype("M8[s]")} | changes
        return tfrio.write(data, path, transform={"grid": abs}, mode="resume", shards=2)

    grid = np.arange(12).reshape(3, 4)
    write()
    assert write(grid=grid[:, ::2].copy(), rows=grid[:, 1:3].copy()).already_done
    for change in [
        {"lists": [[], [1], None]},
        {"lists": [[1], None, None]},
        {"words": [["a"], ["", "b"], []]},
        {"grid": grid[:, 1::2]},
        {"rows": grid[:, 2:]},
    ]:
        with pytest.raises(SchemaError, match="other values"):
            write(**change)


def test_other_input_adds_no_shard_to_a_split_that_is_behind(tmp_path):
    def write(ids, stop):
        options = {"split": {"a": 0.9, "b": 0.1}, "max_shard_records": 8, "mode": "resume"}
        records = (Batch({"id": [n]}) for n in failing(ids, stop))
        tfrio.write(records, tmp_path / "{split}/a", **options)

    with pytest.raises(KeyError):
        write(IDS, 70)
    with pytest.raises(SchemaError, match="other values"):
        write(IDS + 1, None)
    write(IDS, None)
    assert sorted(column(tmp_path / "a") + column(tmp_path / "b")) == IDS.tolist()


def test_types_that_show_late_do_not_pass_for_other_values(path):
    def records(stop):
        for n in failing(range(3000), stop):
            yield {"id": n, "tags": ["x"] * (n == 1500), "v": 0.5 if n == 500 else 1}
            if n % 100 == 0:
                yield Batch({"id": [-n]})

    options = {"max_shard_records": 300, "mode": "resume"}
    with pytest.raises(KeyError):
        tfrio.write(records(2500), path, **options)
    assert not tfrio.write(records(None), path, **options).already_done
    assert tfrio.write(records(None), path, **options).already_done


def test_what_items_share_is_hashed_once(path):
    class Table:
        def __reduce__(self):
            pickled.append(1)
            return dict, ()

    shared, pickled = Table(), []
    tfrio.write_map(lambda item: {"id": item[1]}, [(shared, n) for n in range(50)], path, workers=1)
    assert len(pickled) == 1


def test_items_are_known_again_in_another_run(tmp_path):
    code = """
        import os, threading, numpy, tfrio
        class Clip:
            def __init__(self, n):
                self.n, self.lock = n, threading.Lock()
        shared = numpy.zeros(100_000)
        items = [Clip(1), ({"a", "b", "c", "d"}, shared, len), f"https://127.0.0.1/a?sig={os.getpid()}"]
        result = tfrio.write_map(lambda _: {"id": 1}, items, "a", workers=1, mode="resume")
        print(result.already_done)
    """
    assert [run_python(tmp_path, code).stdout.strip() for _ in range(2)] == ["False", "True"]
