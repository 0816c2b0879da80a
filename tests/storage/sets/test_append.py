"""`mode="append"` on a local disk."""

import datetime
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hardening.operations import observed
from support import column, example, ints, python_command, run_python, snapshot

import tfrio
from tfrio import Feature, SchemaError, TfrioError
from tfrio.storage.sets.commit import transaction

SPLIT = {"a": 0.5, "b": 0.5}


def ids(start, stop):
    return {"id": np.arange(start, stop)}


def append(data, path, append_id=None, **options):
    return tfrio.write(data, path, mode="append", append_id=append_id, **options)


def data_files(folder):
    return {name: content for name, content in snapshot(folder).items() if "_tfrio" not in name}


def entries(folder):
    return sorted(file.suffix for file in (folder / "_tfrio").iterdir())


def test_every_spelling_reads_in_the_order_of_the_commits(path):
    tfrio.write(ids(0, 4), path, shards=2)
    opened = tfrio.read(path)
    for day in range(1, 9):
        before = {file: file.stat() for file in path.parent.glob("*.tfrecord")}
        result = append(ids(4 * day, 4 * day + 4), path, str(day), max_shard_records=3)
        assert all(file.stat().st_mtime_ns == was.st_mtime_ns for file, was in before.items())
        assert (result.num_records, result.already_done) == (4, False)
        for number, file in enumerate(result.files):
            name = f"data-a[0-9a-f]{{16}}-0000{number}-of-00002.tfrecord"
            assert re.fullmatch(name, Path(file).name)
    for spelling in path, path.parent, path.parent / "*.tfrecord", path.parent / "data-*-of-*":
        assert column(spelling) == list(range(36))
    assert column(result.files) == list(range(32, 36))
    assert column(path.parent / "data-0*") == list(range(4))
    assert opened.to_numpy()["id"].tolist() == list(range(4))
    assert tfrio.verify(path).ok
    assert entries(path.parent) == [".json"]


def test_one_file_becomes_a_set(path):
    tfrio.write(ids(0, 2), path)
    with pytest.warns(UserWarning, match=r"need the glob '.*data\*\.tfrecord'"):
        append(ids(2, 4), path)
    append(ids(4, 6), path)
    link = path.parent / "links" / "latest.tfrecord"
    link.parent.mkdir()
    link.symlink_to(path)
    for spelling in path, link, path.parent, path.parent / "data*":
        assert column(spelling) == list(range(6))
    assert sorted(column(sorted(path.parent.glob("*.tfrecord")))) == list(range(6))
    assert sorted(column(path, manifest=False)) == list(range(6))


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        ("p_{shard}.tfrecord", "p_*.tfrecord"),
        ("{shard1:03d}.tfrecord.gz", "*.tfrecord.gz"),
        ("p.tfrecord-{shard:05d}", "p*.tfrecord*"),
    ],
)
def test_a_template(tmp_path, name, glob):
    options = {"sidecar": "key", "sidecar_name": "ids/{shard}.parquet"}
    tfrio.write(ids(0, 4) | {"key": [0, 1, 2, 3]}, tmp_path / name, shards=2, **options)
    with pytest.warns(UserWarning, match=re.escape(f"{glob}'")):
        append({"id": [4], "key": [4]}, tmp_path / name, **options)
    for spelling in name, glob, "":
        assert column(tmp_path / spelling) == list(range(5))
    assert pq.read_table(tmp_path / "ids")["key"].to_pylist() == list(range(5))
    tfrio.write(ids(0, 1), tmp_path / name, mode="overwrite")
    assert len(data_files(tmp_path)) == 1
    assert "ids" not in {file.name for file in tmp_path.iterdir()}


def test_an_id_is_applied_once(path):
    first = append(ids(0, 4), path, "monday")
    before = snapshot(path.parent)
    again = append({"id": [3, 2, 1, 0]}, path, "monday", shards=2)
    assert again.already_done
    assert again == first
    assert snapshot(path.parent) == before
    tfrio.write(ids(0, 1), path, mode="overwrite", shards=1)
    assert not append(ids(1, 2), path, "monday").already_done
    assert column(path) == [0, 1]


def test_an_empty_append_records_only_its_id(path):
    append(ids(0, 2), path)
    assert append(ids(0, 0), path, "holiday").files == []
    assert append(ids(0, 0), path, "holiday").already_done
    assert column(path) == [0, 1]
    assert not tfrio.read(path).schema["id"].nullable


def test_a_set_whose_files_were_deleted_starts_afresh(path):
    (first,) = append(ids(0, 2), path, "monday").files
    (second,) = append(ids(2, 4), path, "tuesday").files
    Path(second).unlink()
    with pytest.raises(TfrioError, match="is missing"):
        append(ids(4, 6), path)
    Path(first).unlink()
    assert not append(ids(6, 8), path, "monday").already_done
    assert column(path) == [6, 7]


def test_every_writing_call(tmp_path):
    path = tmp_path / "out" / "data.tfrecord"
    source = tmp_path / "more.csv"
    source.write_text("id\n4\n5\n")

    def by_writer(**options):
        with tfrio.Writer(path, **options) as writer:
            writer.write_batch(ids(0, 2))
        return writer.result

    calls = [
        by_writer,
        lambda **more: tfrio.write_map(lambda n: {"id": n}, [2, 3], path, workers=1, **more),
        lambda **more: tfrio.convert(source, path, **more),
        lambda **more: tfrio.write(ids(6, 7), path, shuffle=True, **more),
    ]
    for is_repeat in False, True:
        for number, call in enumerate(calls):
            assert call(mode="append", append_id=str(number)).already_done == is_repeat
    assert column(path) == list(range(7))


def test_groups(tmp_path):
    (tmp_path / "pixel.csv").write_text("B2\n1\n2\n")
    path = tmp_path / "out" / "data.tfrecord"
    for field in 1, 2, 2:
        table = pd.DataFrame({"field": [field], "file": [str(tmp_path / "pixel.csv")]})
        options = {"mode": "append", "append_id": str(field), "workers": 1}
        tfrio.write_groups(
            table, path, by="field", uri="file", series="B2", context="field", **options
        )
    assert column(path, "field") == [1, 2]


def test_splits_with_sidecars(tmp_path):
    path = tmp_path / "{split}" / "data.tfrecord.gz"
    options = {"split": tfrio.Split(SPLIT, by="id"), "sidecar": "key", "shards": 2}
    for day in 0, 1, 1:
        data = ids(20 * day, 20 * day + 20)
        result = append(data | {"key": data["id"]}, path, str(day), **options)
    assert result.already_done
    assert sum(part.num_records for part in result.splits.values()) == 20
    found = [column(tmp_path / name) for name in SPLIT]
    assert sorted(found[0] + found[1]) == list(range(40))
    for name, values in zip(SPLIT, found):
        assert sorted(pq.read_table(tmp_path / name / "sidecar")["key"].to_pylist()) == values
        assert entries(tmp_path / name) == [".blocks"] * 4 + [".json"]


def test_features_are_added_and_widened(path):
    append({"n": np.int8([1]), "x": np.float32([0.5]), "gone": ["a"], "v": [[1, 2]]}, path)
    result = append({"n": np.int32([300]), "x": [2], "new": [True], "v": [[3]]}, path)
    dataset = tfrio.read(path)
    assert dataset.to_arrow().to_pylist() == [
        {"n": 1, "x": 0.5, "gone": "a", "v": [1, 2], "new": None},
        {"n": 300, "x": 2.0, "gone": None, "v": [3], "new": True},
    ]
    assert result.schema == dataset.schema
    assert [dataset.schema[name].dtype for name in ("n", "x")] == ["int32", "float32"]


@pytest.mark.parametrize("nulls", [{}, dict.fromkeys(["pair", "grid", "raw", "any", "struct"])])
def test_nulls_change_no_shape(path, nulls):
    grid = np.zeros((2, 2))
    first = {"id": 0, "pair": [1, 2], "grid": grid, "raw": grid, "any": grid, "struct": {"x": 1}}
    records = [first, first | {"any": np.zeros(3)}]
    old = append(records, path, schema={"raw": "raw", "any": "tensor"}).schema
    new = append([{"id": 1} | nulls], path).schema
    assert {n: (f.dtype, f.shape) for n, f in new.items()} == {
        n: (f.dtype, f.shape) for n, f in old.items()
    }
    assert tfrio.read(path).to_arrow().to_pylist()[2] == dict.fromkeys(old) | {"id": 1}


def test_values_take_the_stored_forms(path):
    day = np.array(["2026-01-02"], "M8[s]")
    first = {"n": [1], "t": day, "raw": np.array([0.1]), "s": [[1, 2]]}
    append(first, path, schema={"raw": "raw", "s": Feature(sequence=True)})
    append({"n": [2.0], "t": day.astype("M8[ns]"), "raw": [1e-300], "s": [[3]]}, path)
    assert tfrio.read(path).to_arrow().to_pydict() == {
        "n": [1, 2],
        "t": [datetime.datetime(2026, 1, 2)] * 2,
        "raw": [0.1, 1e-300],
        "s": [[1, 2], [3]],
    }


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ([1], [2.0, 2.5], {}, "'x', row 1: the set stores it as int64"),
        ([1], ["a"], {}, "'x', row 0"),
        (["a"], [1], {}, "'x', row 0"),
        ([-1], np.uint64([2**63]), {}, "'x', row 0"),
        (np.array([0], "M8[s]"), np.array([1], "M8[ms]"), {}, "'x', row 0"),
        (np.array([0], "M8[s]"), [1], {}, "'x', row 0"),
        ([1], np.array([0], "M8[s]"), {}, "'x', row 0"),
        (pd.to_datetime([0], utc=True), np.array([0], "M8[s]"), {}, "'x', row 0"),
        ([1], [1.0, np.nan], {}, "'x', row 1.*NaN is no null"),
        (np.zeros((1, 2, 3)), np.zeros((1, 3, 2)), {}, "the set has"),
        ([1], [1], {"schema": {"x": "float32"}}, "the set has"),
        ([1], [1], {"schema": {"x": "raw"}}, "the set has"),
        ([1, None], [1], {"schema": {"x": Feature(default=7)}}, "the set has"),
        (np.int8([1]), [300], {"strict": True}, "'x', row 0"),
        ([1], [1, None], {"strict": True}, "'x', row 1"),
        ([1], [1], {"strict": True, "rename": {"x": "y"}}, "strict=True"),
        ([1], [1], {"compression": "gzip"}, "compression=None"),
        ([1], [1], {"partition_by": "x"}, "partition_by=None"),
        ([1], [1], {"sidecar": "x"}, "no sidecar"),
    ],
)
def test_what_does_not_fit_changes_nothing(path, old, new, options, message):
    append({"x": old}, path)
    before = snapshot(path.parent)
    with pytest.raises(SchemaError, match=message):
        append({"x": new}, path, **options)
    assert snapshot(path.parent) == before
    assert entries(path.parent) == [".json"]


def test_the_set_is_the_contract_and_gives_the_compression(path):
    append({"x": np.int8([1])}, path, compression="zlib")
    assert append({"x": [2]}, path, strict=True).schema["x"].dtype == "int8"
    assert column(path, "x") == [1, 2]


def test_a_dataset_is_copied_or_conformed(tmp_path):
    path, other = tmp_path / "data.tfrecord", tmp_path / "other.tfrecord"
    append({"x": [0.5], "y": np.array([0.1])}, path, schema={"y": "raw"})
    tfrio.write({"x": [2], "y": [4]}, other)
    append(tfrio.read(other), path)
    append(tfrio.read(path), path)
    assert tfrio.read(path).to_arrow().to_pydict() == {"x": [0.5, 2] * 2, "y": [0.1, 4] * 2}


def test_a_label_keeps_its_meaning(tmp_path):
    def labelled(*names):
        source = tmp_path / f"{'_'.join(names)}.tfrecord"
        tfrio.write({"y": [1]}, source, schema={"y": Feature("int64", class_names=names)})
        return tfrio.read(source)

    path = tmp_path / "out" / "data.tfrecord"
    append(labelled("cat", "dog"), path)
    assert append(labelled("cat", "dog", "eel"), path).schema["y"].class_names[2] == "eel"
    with pytest.raises(SchemaError, match="the set has"):
        append(labelled("dog", "cat"), path)


def test_serialized_records_open_the_schema(path):
    append({"id": [1], "v": [[1, 2]]}, path)
    append([example(v=ints(3), extra=ints(4))], path)
    rows = tfrio.read(path).to_arrow().to_pylist()
    assert rows == [{"id": 1, "v": [1, 2], "extra": None}, {"id": None, "v": [3], "extra": 4}]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("d_{shard}_{num_shards}.tfrecord", {"mode": "append"}, "num_shards"),
        ("d.tfrecord", {"mode": "append", "manifest": False}, "needs manifest=True"),
        ("d.tfrecord", {"append_id": "x"}, "needs mode='append'"),
        ("d.tfrecord", {"mode": "append", "append_id": ""}, "must not be empty"),
    ],
)
def test_options_that_are_refused(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        tfrio.write(ids(0, 1), tmp_path / name, **options)


def test_files_with_no_usable_manifest_are_left_alone(path):
    tfrio.write(ids(0, 2), path, shards=2)
    (manifest,) = path.parent.glob("_tfrio/*.json")
    manifest.write_text("{")
    with pytest.raises(TfrioError, match="cannot use the manifest"):
        append(ids(2, 4), path)
    manifest.unlink()
    with pytest.raises(TfrioError, match="has no manifest"):
        append(ids(2, 4), path)
    assert column(path) == [0, 1]


def test_appends_overlap_and_land_in_the_order_of_their_commits(path, monkeypatch):
    with tfrio.Writer(path, mode="append", append_id="slow", max_shard_records=1) as slow:
        slow.write_batch(ids(2, 2000))
        append(ids(0, 2), path)
        with pytest.raises(TfrioError, match="already being written"):
            append(ids(0, 2), path, "slow")
        assert column(path) == column(path.parent) == [0, 1]
    assert column(path) == list(range(2000))
    monkeypatch.setattr(transaction, "BEGIN_SECONDS", 0)
    with tfrio.Writer(path, mode="overwrite") as writer:
        writer.write_batch(ids(0, 1))
        with pytest.raises(TfrioError, match="already being"):
            append(ids(0, 2), path)


def test_an_append_that_no_longer_fits_fails_at_its_commit(path):
    with pytest.raises(SchemaError, match="the set has"), tfrio.Writer(path, mode="append") as late:
        late.write({"x": "text"})
        append({"x": [1]}, path)
    assert column(path.parent, "x") == [1]
    assert len(data_files(path.parent)) == 1


def test_processes_append_at_once(tmp_path):
    code = """
        import sys, tfrio
        for day in range(10):
            first = 100 * int(sys.argv[1]) + 10 * day
            data = {"id": list(range(first, first + 10))}
            tfrio.write(data, "{split}/d.tfrecord", mode="append", split={"a": 0.5, "b": 0.5})
    """
    command = python_command(tmp_path, code)
    jobs = [subprocess.Popen([*command, str(number)], cwd=tmp_path) for number in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert sorted(column(tmp_path / "a") + column(tmp_path / "b")) == list(range(300))


@pytest.mark.parametrize("is_first", [False, True])
def test_readers_see_all_of_an_append_or_none_at_every_step(path, is_first):
    old = [] if is_first else [0, 1]
    if old:
        tfrio.write(ids(0, 2), path, shards=2)
    found, busy = [], threading.Lock()

    def read_all(_):
        if busy.acquire(blocking=False):
            for spelling in path, path.parent, path.parent / "*.tfrecord":
                try:
                    found.append(column(spelling, workers=1))
                except FileNotFoundError:
                    found.append([])
            busy.release()

    with observed(path.parent, read_all):
        append(ids(2, 6), path, shards=2, workers=1)
    assert set(map(tuple, found)) == {tuple(old), (*old, 2, 3, 4, 5)}


@pytest.mark.parametrize("spelling", ["data.tfrecord", "", "*.tfrecord"])
def test_a_reader_is_overtaken_by_an_append_at_every_step(path, spelling):
    append(ids(0, 2), path)
    count, busy = [2], threading.Lock()

    def append_more(_):
        if busy.acquire(blocking=False):
            append(ids(count[0], count[0] + 2), path, shards=2, workers=1)
            count[0] += 2
            busy.release()

    def on_listing(operation):
        if operation.kind in ("list", "open"):
            append_more(operation)

    with observed(path.parent, on_listing):
        dataset = tfrio.read(path.parent / spelling)
    found = dataset.to_numpy()["id"].tolist()
    assert found == list(range(len(found)))
    assert len(found) % 2 == 0 < len(found)


def test_appended_shards_are_never_left_out_in_silence(tmp_path):
    (file,) = append(ids(0, 2), tmp_path / "one" / "data.tfrecord").files
    (tmp_path / "two").mkdir()
    shutil.copy(file, tmp_path / "two")
    assert column(tmp_path / "two") == [0, 1]
    append(ids(2, 4), tmp_path / "two" / "data.tfrecord")
    with pytest.warns(UserWarning, match="never committed"):
        assert column(tmp_path / "two") == [2, 3]


@pytest.mark.parametrize("spelling", ["data.tfrecord", "", "*.tfrecord"])
def test_a_missing_shard_is_an_error(path, spelling):
    append(ids(0, 2), path)
    Path(append(ids(2, 4), path).files[0]).unlink()
    with pytest.raises(tfrio.CorruptRecordError, match="is missing from the set"):
        tfrio.read(path.parent / spelling)


def test_new_shards_are_as_private_as_the_old(path):
    (first,) = append(ids(0, 2), path).files
    Path(first).chmod(0o600)
    assert Path(append(ids(2, 4), path).files[0]).stat().st_mode == Path(first).stat().st_mode


RELEASED = Path(__file__).parents[2] / "release" / "fixtures"


@pytest.mark.filterwarnings("ignore:an append adds files")
@pytest.mark.parametrize("name", ["encodings", "numbers", "rolled", "sequences", "table"])
@pytest.mark.parametrize("options", [{}, {"transform": lambda table: table}, {"strict": True}])
def test_a_set_of_the_first_release(tmp_path, name, options):
    path = shutil.copytree(RELEASED / "sets" / name, tmp_path / name) / "data.tfrecord"
    old = tfrio.read(path)
    assert append(old, path, **options).schema == old.schema
    assert repr(tfrio.read(path).to_arrow().to_pylist()) == repr(old.to_arrow().to_pylist() * 2)


def test_an_interrupted_overwrite_is_finished_first(tmp_path):
    folders = [shutil.copytree(RELEASED / "committing/sharded", tmp_path / n) for n in "ab"]
    append([], folders[0] / "data.tfrecord")
    count = len(tfrio.read(folders[0]))
    append(tfrio.read(folders[0]), folders[1] / "data.tfrecord")
    assert len(tfrio.read(folders[1])) == 2 * count > 0
    assert entries(folders[1]) == [".json"]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_the_next_write_removes_what_a_killed_append_left(path, mode):
    tfrio.write(ids(0, 2), path, shards=1)
    code = f"""
        import os, tfrio
        from tfrio.storage.sets.commit import attempts
        attempts.land = lambda *_: os._exit(0)
        tfrio.write({{"id": [8, 9]}}, {str(path)!r}, mode="append", shards=2)
    """
    run_python(path.parent, code)
    assert len(list(path.parent.glob("*.tfrecord"))) == 3
    assert column(path.parent) == [0, 1]
    tfrio.write(ids(2, 4), path, mode=mode)
    assert column(path.parent / "*.tfrecord", manifest=False) == column(path)
    assert entries(path.parent) == [".json"]
