import os
import pickle

import numpy as np
import pytest
from support import example, frame, gzipped, ints, plain, snapshot

import tfrio
from tfrio.storage.tfrecord import index, seeking


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_indexing(tmp_path, monkeypatch, compression, manifest):
    monkeypatch.setattr(seeking, "PAGE_BYTES", 1000)
    monkeypatch.setattr(seeking, "_PAGES", seeking._Cache(5000))
    rows = [[row] * (row % 50) for row in range(300)]
    tfrio.write({"v": rows}, tmp_path / "a", shards=4, compression=compression, manifest=manifest)
    before = snapshot(tmp_path)
    ds = tfrio.read(tmp_path)
    for row in [7, 299, -1, np.int32(150), -300, 75, 74]:
        assert plain(ds[row]) == {"v": rows[row]}
    for chosen in [
        slice(70, 80),
        slice(None, None, -37),
        slice(290, 999),
        slice(5, 5),
        slice(-3, None),
    ]:
        assert plain(ds[chosen]) == {"v": rows[chosen]}
    shuffled = np.random.default_rng(0).integers(-300, 300, 200)
    for chosen in [[3, 1, 3], [], shuffled]:
        assert plain(ds[chosen]) == {"v": [rows[row] for row in chosen]}
    for chosen in (300, -301, [0, 300], 2**70):
        with pytest.raises(IndexError, match="300 records"):
            ds[chosen]
    for chosen in ("v", 1.0, [1.0]):
        with pytest.raises(TypeError):
            ds[chosen]
    assert len(pickle.dumps(ds)) < 4000
    assert plain(pickle.loads(pickle.dumps(ds))[149]) == {"v": rows[149]}
    assert snapshot(tmp_path) == before


def test_the_index_is_built_once_and_never_used_stale(tmp_path, monkeypatch):
    builds, build = [], index.build
    monkeypatch.setattr(index, "build", lambda blocks: builds.append(1) or build(blocks))
    file, folder = tmp_path / "a", tmp_path / "indexes"
    file.write_bytes(frame(example(v=ints(1)), example(v=ints(2, 3))))
    for _ in range(2):
        assert tfrio.read(file, index_dir=folder)[1]["v"].tolist() == [2, 3]
    assert (len(builds), len(os.listdir(folder))) == (1, 1)

    stat = file.stat()
    file.write_bytes(frame(example(v=ints(4, 5)), example(v=ints(6))))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert tfrio.read(file, index_dir=folder)[1]["v"].tolist() == [6]
    assert (len(builds), len(os.listdir(folder))) == (2, 2)
    assert tfrio.read(file, index_dir=file / "cannot be made")[1]["v"].tolist() == [6]


def test_only_the_files_that_are_needed_are_indexed(tmp_path):
    tfrio.write({"id": range(100)}, tmp_path / "data/a", shards=10, manifest=False)
    assert tfrio.read(tmp_path / "data", index_dir=tmp_path / "indexes")[15] == {"id": 15}
    assert len(os.listdir(tmp_path / "indexes")) == 2


def test_a_fetched_record_is_checked(path):
    tfrio.write({"id": range(10)}, path)
    ds, stat = tfrio.read(path), path.stat()
    ds[0]
    content = bytearray(path.read_bytes())
    content[5 * 31 + 26] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(tfrio.CorruptRecordError) as caught:
        ds[[4, 5]]
    assert (caught.value.record, caught.value.offset) == (5, 5 * 31)


def test_indexing_a_damaged_compressed_file(path):
    content = bytearray(frame(*(example(id=ints(i)) for i in range(10))))
    content[3 * 31 + 20] ^= 1
    path.write_bytes(gzipped(content))
    with pytest.warns(UserWarning, match="skipped bytes"):
        assert tfrio.read(path, on_corrupt="skip")[2:4]["id"].tolist() == [2, 4]


def test_write_index(tmp_path):
    tfrio.write([b"a", b"bcd", b""], tmp_path / "x.tfrecord-{shard}", max_shard_records=2)
    ds = tfrio.read(tmp_path)
    assert ds.write_index() == [str(tmp_path / f"x-{number}.tfindex") for number in range(2)]
    assert (tmp_path / "x-0.tfindex").read_text() == "0 17\n17 19\n"
    assert tfrio.read(tmp_path).files == ds.files
    assert ds.write_index(tmp_path / "new")[1] == str(tmp_path / "new/x-1.tfindex")
    assert tfrio.read(ds.files[1]).write_index(tmp_path / "my.idx") == [str(tmp_path / "my.idx")]
    with pytest.raises(ValueError, match="is a data file"):
        tfrio.read(ds.files[1]).write_index(ds.files[1])
