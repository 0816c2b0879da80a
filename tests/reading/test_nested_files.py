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


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "even": True}])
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


def test_one_far_into_a_file_is_an_error_and_then_right(path, tmp_path):
    write(path, [b"x" * (1 << 20)] * 36 + [INNER * 2, b"", INNER * 2])
    for seed in range(3):
        loader = tfrio.read(path, index_dir=tmp_path / f"{seed}").batches(
            4, shuffle=True, seed=seed
        )
        with pytest.raises(tfrio.TfrioError, match="record 36 of .* TFRecord data of its own"):
            ids(loader)
        assert sorted(ids(loader)) == list(range(39))


@pytest.mark.framework
def test_dask_partitions_hold_only_outer_records(path):
    write(path, [INNER * 3] * 12)
    frame = tfrio.read(path, columns=["id"]).to_dask()
    parts = [part.compute(scheduler="sync")["id"].tolist() for part in frame.partitions]
    assert parts == [list(range(11)), [11]]
