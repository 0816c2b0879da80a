"""A stream cannot bring sidecars, so it may not replace the set that it is read from unasked."""

from pathlib import Path

import pytest

import tfrio
from tfrio import SchemaError

SET, DATA = "lake/data.tfrecord", {"n": [1, 2], "id": ["id1", "id2"]}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records_of(path):
    yield from tfrio.read(path)


def with_a_writer(path, **options):
    with tfrio.Writer(path, mode="overwrite", **options) as writer:
        for record in tfrio.read(path):
            writer.write(record)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda p, **o: tfrio.write(records_of(p), p, mode="overwrite", **o),
        lambda p, **o: tfrio.write((r for r in tfrio.read(p)), p, mode="overwrite", **o),
        lambda p, **o: tfrio.write(tfrio.read(p, manifest=False), p, mode="overwrite", **o),
        with_a_writer,
    ],
)
@pytest.mark.parametrize("manifest", [True, False])
def test_a_stream_from_the_set_itself_does_not_delete_its_sidecars(rewrite, manifest):
    tfrio.write(DATA, SET, sidecar="id", shards=2, manifest=manifest)
    with pytest.raises(SchemaError, match=r"delete its sidecars.*sidecar=\[\]"):
        rewrite(SET)
    assert tfrio.read(SET).sidecar()["id"].to_pylist() == DATA["id"]
    rewrite(SET, sidecar=[])
    assert not list(Path("lake").rglob("*.parquet"))


def test_a_stream_of_new_records_replaces_a_set_with_sidecars():
    tfrio.write(DATA, SET, sidecar="id")
    assert len(list(tfrio.read(SET))) == 2
    tfrio.write(iter([{"n": 1}]), SET, mode="overwrite")
    assert not list(Path("lake").rglob("*.parquet"))
