"""`shuffle="global"`, and the permutation behind it."""

import os
import subprocess
import zlib

import numpy as np
import pytest
from support import python_command

import tfrio
from tfrio.reading.permutation import Permutation

# Saved states rely on these.
DIGESTS = [1619383792, 616584209, 3894173717, 2945759933]
ORDER = [7, 8, 9, 1, 0, 3, 5, 6, 4, 2, 9, 8, 6, 4, 1, 0, 7, 5, 2, 3]
STATE = {
    "format": "tfrio-loader",
    "version": 2,
    "loader": {
        "files": "844aca95",
        "windows": [],
        "columns or types": None,
        "on_corrupt": "raise",
        "shuffle": "global",
    },
    "content": {"ends": "ede1a2d5", "records": "aefaa967"},
    "seed": 1,
    "first_epoch": 0,
    "epoch": 1,
    "steps": 2,
    "position": {"epoch": 1, "offset": 2},
    "skip": 0,
}


@pytest.mark.parametrize("count", [1, 2, 4096, 4097, 10_007, 65_536])
def test_it_is_a_permutation(count):
    assert np.array_equal(np.sort(Permutation(count, 1, 2)(np.arange(count))), np.arange(count))


def test_the_order_is_frozen(path):
    digests = [
        zlib.crc32(Permutation(count, 7, 3)(np.arange(min(count, 5000))).astype("<i8").tobytes())
        for count in (100, 4097, 10**6, 10**11)
    ]
    assert digests == DIGESTS
    tfrio.write({"id": range(10)}, path)
    (batch,) = tfrio.read(path).batches(20, shuffle="global", seed=1, epochs=2)
    assert batch["id"].tolist() == ORDER


@pytest.mark.parametrize("count", [12, 5000])
def test_places_and_neighbours_are_uniform(count):
    trials, bins = 3000, 6
    pairs = np.array([Permutation(count, seed, 0)(np.array([0, 1])) for seed in range(trials)])
    for values, size in (
        (pairs[:, 0], count),
        ((pairs[:, 1] - pairs[:, 0]) % count - 1, count - 1),
    ):
        expected = trials * np.bincount(np.arange(size) * bins // size) / size
        found = np.bincount(values * bins // size)
        assert ((found - expected) ** 2 / expected).sum() < 25  # which 1 in 7,000 would exceed


def test_every_consumer_of_a_sorted_file_sees_every_class(path):
    tfrio.write({"label": np.arange(64_000) // 640}, path)
    loader = tfrio.read(path).batches(2000, shuffle="global", rank=5, world_size=32)
    assert len(set(next(iter(loader))["label"].tolist())) == 100


def test_even_divides_the_last_round(path):
    tfrio.write({"id": range(23)}, path)
    options = {"shuffle": "global", "world_size": 3, "even": True}
    ranks = [tfrio.read(path).batches(5, rank=rank, **options) for rank in range(3)]
    assert [[len(batch["id"]) for batch in rank] for rank in ranks] == [[5, 2], [5, 3], [5, 3]]


def test_small_records_in_gzip_are_refused_and_large_ones_are_not(tmp_path):
    tfrio.write({"id": range(9)}, tmp_path / "small.gz")
    with pytest.raises(ValueError, match=r"write\(shuffle=True\).*cache_dir"):
        tfrio.read(tmp_path / "small.gz").batches(2, shuffle="global")
    tfrio.write({"id": range(9), "x": [bytes(70_000)] * 9}, tmp_path / "large.gz")
    (batch,) = tfrio.read(tmp_path / "large.gz").batches(9, shuffle="global")
    assert sorted(batch["id"].tolist()) == list(range(9)) != batch["id"].tolist()


def test_damage_names_its_record(path):
    tfrio.write({"id": range(50)}, path, manifest=False)
    ds = tfrio.read(path)
    ds[0]
    content = bytearray(path.read_bytes())
    content[len(content) // 50 * 20 + 14] ^= 1
    stat = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(tfrio.CorruptRecordError) as caught:
        list(ds.batches(8, shuffle="global"))
    assert caught.value.record == 20


def test_ranks_that_start_together_share_one_index(tmp_path):
    tfrio.write({"id": np.arange(40_000)}, tmp_path / "data", shards=3)
    code = """
        import sys, tfrio
        ds = tfrio.read("data", index_dir="index")
        for batch in ds.batches(500, shuffle="global", rank=int(sys.argv[1]), world_size=6):
            print(*batch["id"])
    """
    command = python_command(tmp_path, code)
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=tmp_path, stdout=subprocess.PIPE)
        for rank in range(6)
    ]
    found = [int(word) for rank in ranks for word in rank.communicate()[0].split()]
    assert sorted(found) == list(range(40_000))
    assert len(list((tmp_path / "index").iterdir())) == 3


def test_a_state_that_cannot_move_says_why(path):
    tfrio.write({"ids": [[1, 2]] * 30}, path)
    ds = tfrio.read(path)
    for options in ({"shuffle": True}, {"shuffle": "global", "bucket_by": "ids"}):
        state = ds.batches(2, rank=0, world_size=2, **options).state_dict()
        with pytest.raises(ValueError, match="other world_size; only .*global"):
            ds.batches(2, rank=0, world_size=3, **options).load_state_dict(state)
    state = ds.batches(2, shuffle="global").state_dict(steps=3)
    for other, words in ((ds.sample(0.9), "other view"), (ds, "damaged")):
        with pytest.raises(ValueError, match=words):
            changed = state | {"position": {"epoch": 0, "offset": 31}}
            other.batches(2, shuffle="global").load_state_dict(changed)
    with pytest.raises(ValueError, match="more than the pass has"):
        ds.batches(2, shuffle="global").state_dict(steps=16)


def test_a_version_2_state_opens(path):
    tfrio.write({"id": range(10)}, path)
    loader = tfrio.read(path).batches(4, shuffle="global", seed=None, epochs=2)
    loader.load_state_dict(STATE)
    assert next(iter(loader))["id"].tolist() == ORDER[12:16]
