"""Sets that share a folder: no write touches another set's files."""

import json
import os
import threading
import warnings
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import column, snapshot

import tfrio

MANIFEST_OR_NOT = pytest.mark.parametrize("manifest", [True, False])


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *ids, **options):
    return tfrio.write({"id": ids, "key": ids}, name, **options)


def sidecars():
    return {p.name: pq.read_table(p)["key"].to_pylist() for p in Path("sidecar").iterdir()}


@MANIFEST_OR_NOT
@pytest.mark.parametrize(
    ("first", "second", "usual", "other"),
    [
        ("data.train", "data.test", "data.parquet", "data.test.parquet"),
        ("t.tfrecord", "t.tfrecord.gz", "t.parquet", "t_tfrecord.gz.parquet"),
        ("d.tfrecord-00001", "d-00001.tfrecord", "d-00001.parquet", "d-00001_tfrecord.parquet"),
        ("data.train", "data", "data.parquet", "data.adf3f363.parquet"),
    ],
)
def test_each_set_keeps_its_own_sidecar(first, second, usual, other, manifest):
    options = {"sidecar": "key", "manifest": manifest}
    write(first, 1, **options)
    with pytest.warns(UserWarning, match=f"belongs to another set.*{other}"):
        write(second, 2, **options)
    assert sidecars() == {usual: [1], other: [2]}
    write(second, 3, mode="overwrite", **options)
    write(first, 4, mode="overwrite", **options)
    assert sidecars() == {usual: [4], other: [3]}
    assert tfrio.verify([first, second]).ok
    write(second, 5, mode="overwrite", manifest=manifest)
    assert sidecars() == {usual: [4]}


@MANIFEST_OR_NOT
def test_a_set_with_no_sidecar_does_not_remove_its_namesakes(manifest):
    write("data.train", 1, sidecar="key", manifest=manifest)
    write("data.test", 2, manifest=False)
    write("data.test", 3, mode="overwrite")
    assert sidecars() == {"data.parquet": [1]}


def test_a_namesake_that_is_no_set_changes_nothing():
    Path("data.csv").write_text("id,key\n1,1\n2,2\n3,3\n4,4\n")
    for value in 1, 2:
        write("data.tfrecord", value, sidecar="key", manifest=False, mode="overwrite")
        assert sidecars() == {"data.parquet": [value]}


def test_shards_and_splits_get_sidecars_of_their_own():
    with pytest.warns(UserWarning, match="belongs to another set"):
        write("d.{split}", *range(40), sidecar="key", shards=2, split={"a": 0.5, "b": 0.5})
    assert sidecars() == {
        f"d-0000{n}-of-00002{end}.parquet": column(f"d-0000{n}-of-00002.{split}")
        for n in (0, 1)
        for split, end in (("a", ""), ("b", ".b"))
    }


def test_a_renamed_sidecar_is_under_a_key_that_the_first_release_ignores():
    write("data.train", 1, sidecar="key")
    with pytest.warns(UserWarning, match="another set"):
        write("data.test", 2, sidecar="key")
    shards = [json.loads(p.read_text())["shards"][0] for p in Path("_tfrio").iterdir()]
    named = {shard["name"]: shard.get("sidecar") for shard in shards}
    assert named == {"data.train": "sidecar/data.parquet", "data.test": None}
    os.remove("sidecar/data.test.parquet")
    assert "data.test.parquet" in tfrio.verify("data.test").problems[0].path


def test_sets_that_commit_at_once():
    writers = [tfrio.Writer(f"data.v{n}", sidecar="key") for n in range(4)]
    for number, writer in enumerate(writers):
        writer.write({"id": number, "key": number})
    threads = [threading.Thread(target=writer.close) for writer in writers]
    with warnings.catch_warnings(action="ignore"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(sidecars().values()) == [[0], [1], [2], [3]]


def test_the_names_in_an_interrupted_commit_are_taken(monkeypatch):
    def replace(source, target, call=os.replace):
        if target.endswith(".parquet"):
            raise OSError("injected")
        call(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
        patch.setattr(os, "replace", replace)
        write("data.train", 1, sidecar="key")
    with pytest.warns(UserWarning, match="another set"):
        write("data.test", 2, sidecar="key")
    write("data.train", 1, sidecar="key", mode="resume")
    assert sidecars() == {"data.parquet": [1], "data.test.parquet": [2]}


@pytest.mark.parametrize("mode", ["error", "overwrite", "resume"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("d.tfrecord", {"shards": 2}), ("d-00001-of-00002.tfrecord", {})),
        (("d.tfrecord", {"max_shard_records": 1}), ("d-{shard:05d}.tfrecord", {"shards": 3})),
        (("d-{shard:05d}.tfrecord", {"shards": 2}), ("d.tfrecord", {"max_shard_records": 2})),
        (("p_1.tfrecord", {}), ("p_{shard}.tfrecord", {"shards": 2})),
        (("p_2.tfrecord", {}), ("p_{shard}.tfrecord", {"max_shard_records": 1})),
    ],
)
def test_another_sets_shard_is_never_replaced(first, second, mode):
    write(first[0], 1, 2, **first[1])
    before = snapshot(".")
    with pytest.raises(FileExistsError, match="part of the set") as caught:
        write(second[0], 3, 4, 5, mode=mode, **second[1])
    assert repr(first[0]) in str(caught.value)
    assert {name: data for name, data in snapshot(".").items() if ".staged" not in name} == before


def test_another_sets_shards_are_not_removed_as_old_ones():
    write("d-{shard:05d}.tfrecord", 1, 2, shards=2)
    write("d.tfrecord", 3, mode="overwrite")
    write("d-00000.tfrecord", 4, 5, shards=2, mode="overwrite")
    assert column("d-{shard:05d}.tfrecord") == [1, 2]


def test_a_name_that_has_passed_to_another_set_stays_there():
    write("d.tfrecord", 1, 2, max_shard_records=1)
    os.remove("d-00001.tfrecord")
    write("d-00001.tfrecord", 3)
    write("d.tfrecord", 4, mode="overwrite")
    assert column("d-00001.tfrecord") == [3]


def test_splits_whose_shards_would_share_a_name():
    with pytest.raises(FileExistsError, match="a10.tfrecord is also being written"):
        write("{split}{shard}.tfrecord", *range(99), shards=11, split={"a": 0.5, "a1": 0.5})
    assert not list(Path().glob("*.tfrecord"))


def test_an_export_does_not_replace_a_shard():
    write("a.tfrecord", 1)
    (shard,) = write("b.tfrecord", 2, shards=1).files
    with pytest.raises(FileExistsError, match="part of the set 'b.tfrecord'"):
        tfrio.convert("a.tfrecord", shard, output_format="jsonl", mode="overwrite")
    assert column("b.tfrecord") == [2]


def test_namesakes_that_are_indexed_one_after_the_other():
    write("data.train", 1, 2, 3)
    write("data.test", 4)
    for _ in range(2):
        indexes = [tfrio.read(name).write_index()[0] for name in ("data.train", "data.test")]
        found = {Path(index).name: Path(index).read_text().count("\n") for index in indexes}
        assert found == {"data.tfindex": 3, "data.test.tfindex": 1}
