"""Records that hold TFRecord files of their own."""

import numpy as np
import pytest
from support import frame

import tfrio

INNER_RECORD = frame(tfrio.encode({"id": [-1], "file": [bytes(1000)]})[0].as_py())
INNER = INNER_RECORD * 2000


def ids(loader):
    return [int(item) for batch in loader for item in np.ravel(batch["id"])]


def write(path, files):
    tfrio.write({"id": range(len(files)), "file": files}, path)


@pytest.fixture(scope="module")
def far_inside(tmp_path_factory):
    path = tmp_path_factory.mktemp("nested") / "data.tfrecord"
    write(path, [b"x" * (1 << 20)] * 40 + [INNER * 8, b"", INNER * 2])
    return path


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "even": False}])
@pytest.mark.parametrize("files", [[INNER] * 4, [b"x" * 9000] * 99 + [INNER]], ids=["all", "last"])
def test_each_rank_gets_only_outer_records(path, tmp_path, files, options):
    write(path, files)
    for make in (
        lambda ds, **o: ds.batches(128, **o),
        lambda ds, **o: ds.windows(1, batch_size=128, **o),
    ):
        found = []
        for rank in range(3):  # as on three machines, which share no index
            ds = tfrio.read(path, index_dir=tmp_path / f"index{rank}")
            found += ids(make(ds, rank=rank, world_size=3, **options))
        assert sorted(found) == list(range(len(files)))


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "even": False}])
def test_one_far_into_a_file_never_gives_its_inner_records(far_inside, tmp_path, manifest, options):
    found = []
    for rank in range(4):
        ds = tfrio.read(far_inside, manifest=manifest, index_dir=tmp_path / f"{rank}")
        found += ids(ds.batches(4, rank=rank, world_size=4, **options))
    assert sorted(found) == list(range(43))
    assert not (manifest and any(tmp_path.iterdir()))  # the cell table serves instead of an index


@pytest.mark.framework
def test_dask_partitions_hold_only_outer_records(path):
    write(path, [INNER * 3] * 12)
    frame = tfrio.read(path, columns=["id"]).to_dask()
    parts = [part.compute(scheduler="sync")["id"].tolist() for part in frame.partitions]
    assert parts == [list(range(11)), [11]]
