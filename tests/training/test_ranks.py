"""Ranks take equal steps, see well-mixed data, and agree on the epoch."""

import itertools
import json
import zlib

import numpy as np
import pytest

import tfrio


def ids(loader, steps=None, name="id"):
    return [batch[name].tolist() for batch in itertools.islice(loader, steps)]


def flat(loader, name="id"):
    return list(itertools.chain(*ids(loader, name=name)))


def ranks(source, size, world, **options):
    return [source.batches(size, rank=rank, world_size=world, **options) for rank in range(world)]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize(("count", "size", "world"), [(65, 32, 2), (201, 25, 8), (9, 2, 4)])
def test_equal_steps_and_each_record_once(path, shuffle, count, size, world):
    tfrio.write({"id": range(count)}, path)
    found = [ids(loader) for loader in ranks(tfrio.read(path), size, world, shuffle=shuffle)]
    assert len(set(map(len, found))) == 1
    batches = list(itertools.chain(*found))
    assert sorted(itertools.chain(*batches)) == list(range(count))
    assert all(0 < len(batch) <= size for batch in batches)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize(("count", "size", "rows"), [(7, 1, 8), (3, 5, 4)])
def test_a_record_is_repeated_only_where_nothing_else_would_do(path, shuffle, count, size, rows):
    tfrio.write({"id": range(count)}, path)
    found = [flat(loader) for loader in ranks(tfrio.read(path), size, 4, shuffle=shuffle)]
    assert list(map(len, found)) == [rows // 4] * 4
    assert set(itertools.chain(*found)) == set(range(count))


ROWS = 24_000


@pytest.fixture(scope="module")
def sorted_sets(tmp_path_factory):
    """100 classes in order, in 100 MB: three times what a shuffle holds."""
    folder = tmp_path_factory.mktemp("sorted")
    data = {"id": np.arange(ROWS), "x": np.zeros((ROWS, 1040), "f4")}
    for name in "plain/a.tfrecord", "gzip/a.tfrecord.gz", "zlib/a.tfrecord.zz":
        tfrio.write(data, folder / name)
    tfrio.write(data, folder / "shards/a.tfrecord.gz", shards=8)
    edges = [0, *range(6000, ROWS + 1, 300)]  # one file that is cut, among many that are not
    for low, high in itertools.pairwise(edges):
        part = {name: values[low:high] for name, values in data.items()}
        tfrio.write(part, folder / f"uneven/{low:05}.tfrecord.gz", manifest=False)
    return folder


@pytest.mark.parametrize(
    ("name", "reading", "world"),
    [
        ("plain", {}, 1),
        ("plain", {}, 8),
        ("plain", {"manifest": False}, 1),
        ("plain", {"on_corrupt": "skip"}, 1),
        ("gzip", {}, 1),
        ("gzip", {"manifest": False, "on_corrupt": "skip"}, 1),
        ("zlib", {}, 1),
        ("shards", {}, 4),
        ("uneven", {}, 1),
    ],
)
def test_every_batch_of_sorted_data_has_half_of_the_classes(sorted_sets, name, reading, world):
    dataset = tfrio.read(sorted_sets / name, columns="id", **reading)
    batches = ids(dataset.batches(256, shuffle=True, rank=world - 1, world_size=world))
    assert min(len({n * 100 // ROWS for n in batch}) for batch in batches[:-1]) >= 50
    assert world > 1 or sorted(itertools.chain(*batches)) == list(range(ROWS))


def test_a_view_of_sorted_gzip_is_mixed_too(sorted_sets):
    view = tfrio.read(sorted_sets / "gzip", columns="id").sample(0.9)
    for batch in ids(view.batches(256, shuffle=True), 10):
        assert len({n * 100 // ROWS for n in batch}) >= 50


def test_shuffle_buffer_sets_how_much_is_mixed_at_once(sorted_sets):
    dataset = tfrio.read(sorted_sets / "plain", columns="id")
    classes = []
    for size in "4MiB", "1GB":
        found = flat(dataset.batches(256, shuffle=True, shuffle_buffer=size))
        assert sorted(found) == list(range(ROWS))
        classes.append(len({n * 100 // ROWS for n in found[:256]}))
    assert classes[0] <= 16 and classes[1] >= 85


def test_every_rank_sees_every_class_of_sorted_shards(path):
    tfrio.write({"id": np.arange(800) // 100}, path, shards=8)
    for loader in ranks(tfrio.read(path), 200, 4, shuffle=True):
        assert set(flat(loader)) == set(range(8))


def test_shares_change_with_the_epoch(path):
    tfrio.write({"id": range(400)}, path, shards=4)
    loader = tfrio.read(path).batches(9, shuffle=True, rank=0, world_size=2)
    assert set(flat(loader)) != set(flat(loader))


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_look_at_one_batch_on_one_rank_changes_nothing(path, shuffle):
    tfrio.write({"id": range(100)}, path)
    first, second = ranks(tfrio.read(path), 8, 2, shuffle=shuffle)
    for _ in range(2):
        next(iter(first)), next(iter(first))
        assert sorted(flat(first) + flat(second)) == list(range(100))


def test_taking_one_batch_at_a_time_does_not_give_the_same_for_ever(path):
    tfrio.write({"id": range(100)}, path)
    loader = tfrio.read(path).batches(8, shuffle=True)
    assert len({tuple(*ids(loader, 1)) for _ in range(5)}) == 4


def test_a_new_loader_goes_on_where_the_last_one_ended(path):
    tfrio.write({"id": range(50)}, path)

    def script(**options):
        dataset, transform = tfrio.read(path), {"id": lambda id, rng: id + rng.random(len(id))}
        return [
            flat(dataset.batches(8, shuffle=True, transform=transform, **options)) for _ in "abc"
        ]

    epochs = script()
    assert len({tuple(map(int, epoch)) for epoch in epochs}) == 3
    assert len({epoch[0] % 1 for epoch in epochs}) == 3
    assert script() == epochs
    assert script(seed=0) == [epochs[0]] * 3


def test_only_finished_passes_with_the_same_options_count(path):
    tfrio.write({"id": range(50)}, path)
    dataset, expected = tfrio.read(path), flat(tfrio.read(path).batches(8, shuffle=True))
    ids(dataset.batches(8, shuffle=True), 3)
    flat(dataset.batches(9, shuffle=True)), flat(dataset.sample(0.5).batches(8, shuffle=True))
    assert flat(dataset.batches(8, shuffle=True)) == expected


@pytest.mark.parametrize("epochs", [3, None])
def test_the_first_rank_s_state_serves_ranks_with_other_seeds(sorted_sets, epochs):
    dataset = tfrio.read(sorted_sets / "plain", columns="id")
    options = {"shuffle": True, "world_size": 2, "epochs": epochs}
    state = json.dumps(dataset.batches(1000, rank=0, seed=0, **options).state_dict(steps=20))
    resumed, unbroken = (dataset.batches(1000, rank=1, seed=1, **options) for _ in "ab")
    resumed.load_state_dict(json.loads(state))
    assert ids(resumed, 2) == ids(unbroken, 22)[20:]
    with pytest.raises(ValueError, match="seed=None it does not tell"):
        dataset.batches(1000, rank=1, seed=None, **options).load_state_dict(json.loads(state))


def test_the_shuffled_order_never_changes(sorted_sets):
    """Saved states are positions in it."""
    dataset = tfrio.read(sorted_sets / "plain", columns="id")
    loaders = [dataset.batches(ROWS, shuffle=True, rank=0, world_size=n, seed=3) for n in (1, 8)]
    assert [zlib.crc32(str(flat(loader)).encode()) for loader in loaders] == [1500008534, 242385481]


def test_a_pass_can_be_made_longer_until_its_last_batches(path):
    tfrio.write({"id": range(45)}, path)
    dataset = tfrio.read(path)
    first, longer = (ranks(dataset, 4, 2, shuffle=True, seed=0, epochs=n) for n in (1, 2))
    found = [n for loader in first for batch in ids(loader, 3) for n in batch]
    with pytest.raises(ValueError, match="other epochs"):
        longer[0].load_state_dict(first[0].state_dict(steps=6))
    for loader in longer:
        loader.load_state_dict(first[0].state_dict(steps=3))
    assert sorted(found + flat(longer[0]) + flat(longer[1])) == sorted([*range(45)] * 2)


def test_ranks_share_sorted_files_that_are_too_small_to_cut(path):
    rows = 85 * 48  # a class in each file, of just under 2 MiB
    tfrio.write({"id": np.arange(rows) // 48, "x": [bytes(42_000)] * rows}, path, shards=85)
    loader = tfrio.read(path, columns="id").batches(256, shuffle=True, rank=1, world_size=2)
    assert min(len(set(batch)) for batch in ids(loader)[:-1]) >= 50
