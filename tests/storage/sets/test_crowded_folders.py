"""A write into a folder of many files does not list it."""

import pytest
from hardening.operations import observed
from support import column

import tfrio
from tfrio.storage.sets import listings


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "CROWDED", 8)
    for number in range(8):
        tfrio.write({"id": [number], "key": [0]}, tmp_path / f"f{number}.tfrecord", sidecar="key")
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"sidecar": "key"}])
def test_no_folder_that_grows_is_listed(crowded, options):
    seen = []
    with observed(crowded, seen.append):
        for mode in "error", "overwrite":
            tfrio.write({"id": [1], "key": [0]}, crowded / "f.tfrecord", mode=mode, **options)
    listed = {operation.path for operation in seen if operation.kind == "list"}
    assert listed
    assert listed.isdisjoint({".", "_tfrio", "sidecar"})


@pytest.mark.parametrize("old", [{"shards": 3}, {"max_shard_records": 1}, {}])
@pytest.mark.parametrize("manifest", [True, False])
def test_the_old_set_is_still_found(crowded, old, manifest):
    path = crowded / "g.tfrecord"
    tfrio.write({"id": [1, 2, 3]}, path, manifest=manifest, **old)
    with pytest.raises(FileExistsError):
        tfrio.write({"id": [4]}, path)
    tfrio.write({"id": [4]}, path, mode="overwrite")
    assert column(crowded / "g*") == [4]


def test_old_shards_that_crowd_their_own_folder_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "CROWDED", 8)
    for old in {"shards": 19}, {"max_shard_records": 1}:
        tfrio.write(
            {"id": range(19)}, tmp_path / "g.tfrecord", manifest=False, mode="overwrite", **old
        )
        tfrio.write({"id": [4]}, tmp_path / "g.tfrecord", mode="overwrite")
        assert [file.name for file in tmp_path.glob("*.tfrecord")] == ["g.tfrecord"]
