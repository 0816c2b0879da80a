"""A write does not lose the data that is there, or leave it in a state that misleads."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hardening.operations import observed
from support import column, snapshot

import tfrio

DAYS = {"day": np.arange(2000) % 10, "id": np.arange(2000)}
THREE, TWO = {"train": 0.6, "val": 0.2, "test": 0.2}, {"train": 0.8, "test": 0.2}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(start, stop):
    return {"id": np.arange(start, stop)}


def never():
    raise AssertionError("the input was read")
    yield


def edit_manifests(change):
    for file in Path().rglob("_tfrio/*.json"):
        content = json.loads(file.read_text())
        change(content)
        file.write_text(json.dumps(content))


def test_the_error_describes_the_set_and_the_modes():
    tfrio.write(DAYS, "lake/data.tfrecord", partition_by="day")
    with pytest.raises(FileExistsError, match="10 partitions and 2,000 records") as caught:
        tfrio.write({"day": [3], "id": [0]}, "lake/data.tfrecord", partition_by="day")
    assert "mode='append'" in str(caught.value)
    assert "mode='overwrite', every partition is deleted" in str(caught.value)
    tfrio.write(ids(0, 5), "plain.tfrecord", shards=2)
    with pytest.raises(FileExistsError, match="overwrite.*its 5 records in 2 files.*append"):
        tfrio.write(ids(0, 1), "plain.tfrecord")


@pytest.mark.parametrize("mode", ["error", "overwrite", "resume", "append"])
@pytest.mark.parametrize("name", ["day=11/data.tfrecord", "day=3/more.tfrecord"])
def test_a_write_inside_a_partitioned_set_is_refused(name, mode):
    tfrio.write({"day": [3]}, "lake/data.tfrecord", partition_by="day")
    before = snapshot(".")
    with pytest.raises(FileExistsError, match=r"partition_by=\['day'\] and mode='append'"):
        tfrio.write(never(), f"lake/{name}", mode=mode)
    assert snapshot(".") == before
    assert os.listdir("lake/day=3") == ["data.tfrecord"]
    assert not Path("lake/day=11").exists()


def test_hive_folders_may_be_written_one_by_one():
    for day in 1, 2:
        tfrio.write({"id": [day]}, f"lake/day={day}/data.tfrecord")
    assert column("lake", "day") == [1, 2]


def changes(call):
    seen = []
    with observed(Path.cwd(), seen.append):
        call()
    return [operation for operation in seen if operation.kind in ("fsync", "rename", "remove")]


def assert_synced_first(operations):
    first = next(n for n, op in enumerate(operations) if op.target and "_tfrio" not in op.target)
    synced = {op.path for op in operations[:first] if op.kind == "fsync"}
    staged = {op.path for op in operations if op.kind == "rename" and op.path.endswith(".part")}
    assert staged and staged <= synced


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_only_what_replaces_data_is_synced(mode):
    def write(**options):
        return changes(lambda: tfrio.write(ids(0, 4), "d.tfrecord", shards=2, mode=mode, **options))

    assert "fsync" not in {operation.kind for operation in write()}
    assert_synced_first(write())
    assert "fsync" not in {operation.kind for operation in write(fsync=False)}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
def test_an_append_is_synced_if_the_set_appears_while_it_runs():
    def both():
        with tfrio.Writer("d.tfrecord", mode="append") as slow:
            slow.write_batch(ids(0, 2))
            tfrio.write(ids(2, 4), "d.tfrecord", mode="append")

    operations = changes(both)
    landed = next(n for n, op in enumerate(operations) if str(op.target).endswith(".json"))
    assert_synced_first(operations[landed + 1 :])


@pytest.mark.parametrize("other", [ids(0, 3), ids(1, 5), {"id": [0, 0, 3, 3]}, ids(0, 0)])
def test_an_append_id_with_other_records_is_refused(other):
    options = {"mode": "append", "append_id": "monday"}
    tfrio.write(ids(0, 4), "d.tfrecord", **options)
    tfrio.write({"id": [9], "new": [1]}, "d.tfrecord", mode="append")
    before = snapshot(".")
    with pytest.raises(tfrio.TfrioError, match="'monday', with other records.*another append_id"):
        tfrio.write(other, "d.tfrecord", **options)
    again = tfrio.write([{"id": n} for n in (2, 0, 3, 1)], "d.tfrecord", shuffle=True, **options)
    assert (again.already_done, again.num_records) == (True, 4)
    assert snapshot(".") == before


def test_an_append_id_covers_all_splits_and_partitions():
    options = {"mode": "append", "append_id": "x", "split": TWO, "partition_by": "day"}
    tfrio.write(DAYS, "{split}/d.tfrecord.gz", **options)
    assert tfrio.write(DAYS, "{split}/d.tfrecord.gz", **options).already_done
    with pytest.raises(tfrio.TfrioError, match="had 2000, and this one has 2000 with other values"):
        tfrio.write(DAYS | {"id": -DAYS["id"]}, "{split}/d.tfrecord.gz", **options)


@pytest.mark.parametrize("keys", [[7, None], ["", "b"], [b"\xff", b""], [[1], [2, 3]]])
def test_an_append_id_covers_the_sidecar(keys):
    options = {"mode": "append", "append_id": "x", "sidecar": "key"}
    tfrio.write({"id": [0, 1], "key": keys}, "d.tfrecord", **options)
    again = tfrio.write({"id": [1, 0], "key": keys[::-1]}, "d.tfrecord", shards=2, **options)
    assert again.already_done
    with pytest.raises(tfrio.TfrioError, match="with other values"):
        tfrio.write({"id": [0, 1], "key": keys[::-1]}, "d.tfrecord", **options)


def test_an_older_append_has_no_checksum_to_compare():
    def forget(manifest):
        manifest["appends"] = [{"tag": a["tag"], "id": a["id"]} for a in manifest["appends"]]

    tfrio.write(ids(0, 4), "d.tfrecord", mode="append", append_id="x")
    edit_manifests(forget)
    assert tfrio.write(never(), "d.tfrecord", mode="append", append_id="x").already_done


def test_the_usual_glob_matches_what_is_appended_to_a_counted_set():
    tfrio.write(ids(0, 100) | {"key": range(100)}, "train.tfrecord", shards=4, sidecar="key")
    tfrio.write({"id": [100], "key": [100]}, "train.tfrecord", mode="append", sidecar="key")
    files = sorted(Path().glob("train-*-of-*"))
    assert column(files, manifest=False) == column("train.tfrecord") == list(range(101))


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("path", ["{split}.tfrecord", "{split}/data.tfrecord"])
def test_an_overwrite_leaves_no_old_split_behind(path, is_older):
    tfrio.write(ids(0, 50), path, split=THREE)
    if is_older:
        edit_manifests(lambda manifest: manifest.pop("provenance"))
    before = snapshot(".")
    with pytest.raises(FileExistsError, match="the 'val' split.*include 'val' in split="):
        tfrio.write(never(), path, split=TWO, mode="overwrite")
    assert snapshot(".") == before
    os.remove(path.format(split="val"))
    tfrio.write(ids(0, 50), path, split=TWO, mode="overwrite")
    assert tfrio.write(ids(0, 50), path, split=THREE, mode="overwrite").num_records == 50


@pytest.mark.parametrize("options", [{}, {"schema": {"id": "int64"}}, {"max_shard_records": 5}])
@pytest.mark.parametrize("empty", [list, dict, pd.DataFrame, lambda: iter(())])
def test_input_with_neither_rows_nor_columns_replaces_nothing(empty, options):
    tfrio.write(empty(), "d.tfrecord", **options)
    tfrio.write(empty(), "d.tfrecord", mode="overwrite", **options)
    tfrio.write(ids(0, 3), "d.tfrecord", mode="overwrite")
    with pytest.raises(tfrio.TfrioError, match="neither rows nor columns") as caught:
        tfrio.write(empty(), "d.tfrecord", mode="overwrite", **options)
    assert column("d.tfrecord") == [0, 1, 2]
    assert not hasattr(caught.value, "__notes__")


def test_every_call_refuses_to_erase_but_a_table_may_be_empty():
    tfrio.write(ids(0, 3), "d.tfrecord", manifest=False)
    with pytest.raises(tfrio.TfrioError, match="neither rows nor columns"):
        tfrio.write_map(dict, [], "d.tfrecord", mode="overwrite", workers=1)
    with pytest.raises(tfrio.TfrioError, match="neither rows nor columns"):
        tfrio.Writer("d.tfrecord", mode="overwrite").close()
    tfrio.write(ids(0, 3), "other.tfrecord")
    for empty in ids(0, 0), pd.DataFrame(ids(0, 0)), tfrio.read("other.tfrecord").select([]):
        tfrio.write(ids(0, 3), "d.tfrecord", mode="overwrite")
        assert tfrio.write(empty, "d.tfrecord", mode="overwrite").num_records == 0


@pytest.mark.parametrize("field", ["{day}", "{}", "{0}", "{Shard}", "{t:%Y/%m}", "{today()}"])
@pytest.mark.parametrize("path", ["FIELD/t.tfrecord", "log-FIELD-{shard}.tfrecord"])
def test_an_unknown_field_is_refused(path, field):
    with pytest.raises(ValueError, match="f-string") as caught:
        tfrio.write(never(), path.replace("FIELD", field), mode="overwrite")
    assert str(caught.value).startswith(field)
    assert not os.listdir()


def test_doubled_braces_are_real():
    data, options = {"id": [1, 2], "key": [1, 2]}, {"split": {"a": 1}, "sidecar": "key"}
    result = tfrio.write(data, "{{x}}/{{{split}}}-{shard}.tfrecord", **options)
    assert result.files == [os.path.abspath("{x}/{a}-0.tfrecord")]
    assert column(result.files) == [1, 2]
    with pytest.raises(ValueError, match="{day} in 'ids-{day}.parquet'"):
        tfrio.write(data, "t.tfrecord", sidecar="key", sidecar_name="ids-{day}.parquet")
    with pytest.raises(ValueError, match="would be read as a template"):
        tfrio.write(data, "t-{{shard}}.tfrecord")


@pytest.mark.parametrize(
    ("path", "advice"), [("dbfs:/x/d", "'/dbfs/x/d'"), ("dbfs:/Volumes/x/d", "'/Volumes/x/d'")]
)
def test_a_databricks_path_names_its_local_form(path, advice):
    with pytest.raises(ValueError, match=advice):
        tfrio.write(ids(0, 1), path)


@pytest.mark.parametrize("name", ["{split}/d.tfrecord", "{split}.tfrecord.gz"])
def test_an_old_split_with_no_manifest_is_told_by_its_records(tmp_path, name):
    def write(start, **split):
        data = {"id": range(start, start + 200)}
        tfrio.write(data, tmp_path / name, split=split, manifest=False, mode="overwrite")

    write(0, train=0.6, val=0.2, test=0.2)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="is the 'val' split"):
        write(0, train=0.8, test=0.2)
    assert snapshot(tmp_path) == before
    write(1000, train=0.8, test=0.2)  # which shares nothing with `val`


def test_rows_that_a_conversion_thinned_give_no_windows(tmp_path, path):
    (tmp_path / "a.csv").write_text("u\n0\n1\n2\n3\n")
    tfrio.convert(tmp_path / "a.csv", path, where="u != 1")
    with pytest.raises((ValueError, tfrio.TfrioError), match="thinned"):
        list(tfrio.read(path).windows(3))
