"""A state that was saved before an append goes on over the shards that it had."""

import functools
import itertools
import json
from collections import Counter

import pyarrow.compute as pc
import pytest
from support import shrink

import tfrio
from tfrio.training import mixtures, stages
from tfrio.training.streams import reached_epochs

pytestmark = pytest.mark.filterwarnings("ignore:an append adds files")


def write(path, start, stop, **options):
    ids = range(start, stop)
    tfrio.write(
        {"id": ids, "day": [n % 3 for n in ids], "ids": [[n] for n in ids]}, path, **options
    )


def ids(batches, steps=None):
    return [batch["id"].reshape(-1).tolist() for batch in itertools.islice(batches, steps)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


LOADERS = {
    "in order": lambda ds: ds.batches(4),
    "shuffled": lambda ds: ds.batches(4, shuffle=True),
    "global": lambda ds: ds.batches(4, shuffle="global"),
    "rank": lambda ds: ds.batches(2, shuffle=True, rank=1, world_size=2),
    "view": lambda ds: ds.filter(pc.field("day") > 0).sample(0.9).batches(2, shuffle="global"),
    "buckets": lambda ds: ds.batches(4, bucket_by="ids"),
    "windows": lambda ds: ds.windows(2, batch_size=4, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, {"partition_by": "day"}], ids=["plain", "partitioned"])
@pytest.mark.parametrize("earlier_appends", [0, 2])
def test_the_pass_goes_on_and_the_next_has_everything(path, name, options, earlier_appends):
    def loader():
        return LOADERS[name](tfrio.read(path))

    write(path, 0, 40, **(options or {"shards": 2}))
    for start in range(40, 40 + 10 * earlier_appends, 10):
        write(path, start, start + 10, mode="append", **options)
    first = loader()
    batches = iter(first)
    ids(batches, 2)
    state, rest = saved(first), ids(batches)
    write(path, 100, 120, mode="append", **options)

    resumed = loader()
    resumed.load_state_dict(state)
    assert ids(resumed, 1) == rest[:1]
    state = saved(resumed)
    write(path, 120, 140, mode="append", **options)

    resumed, second_pass, after_the_end = loader(), loader(), loader()
    resumed.load_state_dict(state)
    assert ids(resumed) == rest[1:] != []
    second_pass.set_epoch(1)
    after_the_end.load_state_dict(saved(first))
    assert ids(resumed) == ids(after_the_end) == ids(second_pass)


@pytest.mark.parametrize("mixes", [False, True])
def test_several_sets(tmp_path, mixes):
    paths = [tmp_path / name / "data.tfrecord" for name in "ab"]

    def loader():
        source = tfrio.mix(map(tfrio.read, paths)) if mixes else tfrio.read(paths)
        return source.batches(4, shuffle=True)

    for number, path in enumerate(paths):
        write(path, 100 * number, 100 * number + 20, shards=2)
    write(paths[0], 20, 30, mode="append", append_id="monday")
    first = loader()
    batches = iter(first)
    next(batches)
    state, rest = saved(first), ids(batches)
    write(paths[0], 30, 40, mode="append", append_id="tuesday")
    write(paths[1], 130, 140, mode="append", append_id="monday")
    resumed = loader()
    resumed.load_state_dict(state)
    assert ids(resumed) == rest


def test_a_state_from_after_an_append_does_not_fit_the_files_before_it(path):
    write(path, 0, 20, shards=2)
    before = tfrio.read(path).batches(4)
    write(path, 20, 30, mode="append")
    with pytest.raises(ValueError, match="other files"):
        before.load_state_dict(tfrio.read(path).batches(4).state_dict())


@pytest.mark.parametrize("saver", [0, 1, "each"])
def test_endless_ranks_that_are_epochs_apart_take_in_an_append_together(path, saver):
    def loader(rank):
        ds = tfrio.read(path)
        return ds.batches(4, epochs=None, rank=rank, world_size=2)

    for start, stop, size in (0, 40, 1), (40, 44, 400):  # so equal bytes are unequal counts
        data = {"id": range(start, stop), "text": ["x" * size] * (stop - start)}
        tfrio.write(data, path, mode="append")
    loaders = [loader(rank) for rank in range(2)]
    found = [ids(each, 30) for each in loaders]
    states = list(map(saved, loaders))
    assert states[0]["epoch"] != states[1]["epoch"]
    tfrio.write({"id": range(44, 60), "text": ["x"] * 16}, path, mode="append")
    joins = set()
    for rank in range(2):
        resumed = loader(rank)
        resumed.load_state_dict(states[rank if saver == "each" else saver])
        found[rank] += ids(resumed, 400)
        joins.add(saved(resumed)["sources"][0]["earlier"][0][0])
    assert joins == {max(state["epoch"] for state in states)}
    assert max(itertools.chain(*found[0], *found[1])) == 59


def write_documents(path, start, stop, **options):
    """Shares of equal bytes get unequal numbers of records, of tokens, and of kept records."""
    rows = range(start, stop)
    tokens = [[10 * n + t for t in range(n * 7 % 5)] if n % 20 < 12 else [10 * n] for n in rows]
    text = ["x" * (200 if n % 40 < 5 else 1) for n in rows]
    tfrio.write({"id": rows, "ids": tokens, "text": text}, path, **options)


def documents(path, filters):
    ds = tfrio.read(path, workers=1)
    return ds.filter(lambda b: (b["id"] % 40 < 12) | (b["id"] % 3 == 0)) if filters else ds


def tokens(batches, steps=None):
    """List the tokens that are not padding, and not of the other dataset."""
    found = []
    for batch in itertools.islice(batches, steps):
        is_packed = "ids_segments" in batch
        values = batch["ids"][batch["ids_segments"] > 0] if is_packed else batch["ids"].values
        found += values[values < 10_000].tolist()
    return found


STAGED = {
    "filter": {},
    "pack": {"pack": {"ids": 3}},
    "filter, best fit": {"pack": {"ids": 4}, "packing": "best_fit"},
    "bucket": {"bucket_by": "ids"},
    "mix, filter": {},
    "mix, pack": {"pack": {"ids": 3}},
    "weighted mix, bucket": {"bucket_by": "ids"},
    "weighted mix, pack": {"pack": {"ids": 3}},
}


@pytest.mark.parametrize(
    ("name", "shuffle"),
    [
        *itertools.product(STAGED, [False, True]),
        ("small mix, pack", True),
        ("small weighted mix, pack", True),
        ("bucket", "global"),
    ],
)
def test_endless_ranks_with_stages_take_in_an_append_together(tmp_path, monkeypatch, name, shuffle):
    shrink(monkeypatch)
    monkeypatch.setattr(stages, "POOL_BATCHES", 2)
    monkeypatch.setattr(mixtures, "_SMALL_BYTES", 1e9 * ("small" in name))
    path, other = tmp_path / "a/data.tfrecord", tmp_path / "b/data.tfrecord"
    options = STAGED[name.removeprefix("small ")] | {"epochs": None, "prefetch": 0}
    ranks = [{"rank": n, "world_size": 2, "seed": n * (shuffle is True)} for n in (0, 1)]

    def loader(ds, rank):
        if "mix" in name:
            ds = tfrio.mix([ds, documents(other, False)], [3, 1] if "weighted" in name else None)
        return ds.batches(2, shuffle=shuffle, **options, **ranks[rank])

    @functools.cache
    def shares(is_new, epoch):
        """List each rank's tokens in one epoch of a plain loader."""
        ds, found = new if is_new else old, []
        for own in ranks:
            size, how = (1, {"shuffle": "global", "seed": 0}) if "small" in name else (2, {})
            plain = ds.batches(size, even=False, **{"shuffle": shuffle} | own | how)
            plain.set_epoch(epoch)
            found.append(tokens(plain))
        assert sorted(found[0] + found[1]) == tokens(ds.batches(100))
        return found

    write_documents(other, 1000, 1020)
    write_documents(path, 0, 40, shards=2)
    old = documents(path, "filter" in name)
    write_documents(path, 40, 52, mode="append")
    new = documents(path, "filter" in name)
    for steps, savers in (1, (0, 0)), (7, (0, 1)), (12, (1, 1)), (23, (0, 1)):
        before = [loader(old, rank) for rank in (0, 1)]
        found, states = [tokens(each, steps) for each in before], list(map(saved, before))
        lasts = set()
        for rank, saver in enumerate(savers):
            resumed = loader(new, rank)
            resumed.load_state_dict(states[saver])
            found[rank] += tokens(resumed, 40)
            lasts.add(saved(resumed)["sources"][0]["earlier"][0][0])
        (last,) = lasts
        begun = max(reached_epochs(state["position"])[0] for state in states)
        assert begun <= last <= begun + (name not in ("filter", "pack")) * (1 + ("fit" in name))
        for rank, own in enumerate(found):
            pool = 20 * ("bucket" in name or "fit" in name)
            epochs = (shares(n > last, n)[rank] for n in itertools.count())
            wanted = list(itertools.islice(itertools.chain.from_iterable(epochs), len(own) + pool))
            assert pool or own == wanted[: len(own)]
            assert Counter(wanted[: len(own) - pool]) <= Counter(own)
            assert Counter(own) <= Counter(wanted)
        assert max(found[0] + found[1]) >= 400


def test_a_document_that_is_partly_packed_keeps_its_epoch(path):
    def loader():
        return tfrio.read(path).batches(1, pack={"ids": 3}, shuffle=True, epochs=None)

    tfrio.write({"ids": [[10 * n + t for t in range(4)] for n in range(5)]}, path)
    first = loader()
    found = tokens(first, 7)  # one token of the second epoch
    tfrio.write(
        {"ids": [[10 * n + t for t in range(4)] for n in range(5, 12)]}, path, mode="append"
    )
    resumed = loader()
    resumed.load_state_dict(saved(first))
    found += tokens(resumed, 23)
    assert sorted(found[20:40]) == sorted(found[:20])
    assert sorted(found[40:88]) == [10 * n + t for n in range(12) for t in range(4)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("world_size", "small_bytes"), [(1, 0), (1, 1e9), (2, 1e9)])
def test_a_mixture_without_weights_gives_each_record_once_after_appends(
    tmp_path, monkeypatch, shuffle, small_bytes, world_size
):
    monkeypatch.setattr(mixtures, "_SMALL_BYTES", small_bytes)
    paths = [tmp_path / name / "data.tfrecord" for name in "ab"]
    write(paths[0], 200, 212)
    write(paths[1], 300, 308)
    found, states = [[] for _ in range(world_size)], [None] * world_size
    # The first append waits for the second epoch, and the second for the fourth.
    for steps, appended in (8, (212, 232)), (32, None), (28, (232, 252)), (48, None), (128, None):
        mixture = tfrio.mix(map(tfrio.read, paths))
        for rank, state in enumerate([states[0]] * world_size):
            loader = mixture.batches(
                1, shuffle=shuffle, epochs=None, seed=0, rank=rank, world_size=world_size
            )
            loader.load_state_dict(state or loader.state_dict())
            found[rank] += itertools.chain(*ids(loader, steps // world_size))
            states[rank] = saved(loader)
        if appended:
            write(paths[0], *appended, mode="append")
    order = itertools.chain(*zip(*found))
    for stop in 212, 232, 232, 252, 252:
        epoch = [*range(200, stop), *range(300, 308)]
        assert sorted(itertools.islice(order, len(epoch))) == epoch


def test_an_append_is_refused_if_counting_would_download_too_much(tmp_path, monkeypatch):
    path = f"memory://{tmp_path.name}/data.tfrecord"

    def loader():
        return tfrio.read(path).batches(2, pack={"ids": 2}, epochs=None, rank=0, world_size=2)

    write(path, 0, 40, shards=2)
    state = loader().state_dict(steps=3)
    write(path, 40, 50, mode="append")
    loader().load_state_dict(state)
    monkeypatch.setattr("tfrio.training.orders.lanes.LARGEST_DOWNLOAD", 500)
    with pytest.raises(ValueError, match="appended.*would download.*set_epoch"):
        loader().load_state_dict(state)


def test_a_worker_that_has_stopped_cannot_take_in_an_append(path):
    def worker():
        ds = tfrio.read(path).filter(lambda batch: batch["id"] < 10)
        return ds.batches(2, epochs=None)._for_worker(0, 2)

    write(path, 0, 40, shards=2)
    state = worker().state_dict(steps=3)
    write(path, 40, 50, mode="append")
    with pytest.raises(ValueError, match="worker 1 of rank 0 gets no records.*set_epoch"):
        worker().load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_endless_workers_take_in_an_append_together_or_refuse(path, shuffle):
    def worker(number):
        return tfrio.read(path).batches(2, shuffle=shuffle, epochs=None)._for_worker(number, 2)

    for start, stop, size in (0, 40, 1), (40, 44, 400):  # so equal bytes are unequal counts
        data = {"id": range(start, stop), "text": ["x" * size] * (stop - start)}
        tfrio.write(data, path, mode="append")
    states = [[worker(n).state_dict(steps=(s + 1 - n) // 2) for n in (0, 1)] for s in range(2, 30)]
    tfrio.write({"id": range(44, 60), "text": ["x"] * 16}, path, mode="append")
    accepted = 0
    for pair in states:
        workers = worker(0), worker(1)
        try:
            for each, state in zip(workers, pair):
                each.load_state_dict(state)
        except ValueError as error:
            assert "within a step of the end of an epoch" in str(error)
            continue
        first, second = (saved(each)["sources"] for each in workers)
        assert first == second
        accepted += 1
    assert accepted >= 8


def test_endless_ranks_count_their_windows_to_agree_on_an_append(path):
    def loader(rank):
        return tfrio.read(path).windows(2, by="text", epochs=None, rank=rank, world_size=2)

    for start, stop, size in (0, 40, 1), (40, 44, 400):
        data = {"id": range(start, stop), "text": ["x" * size] * (stop - start)}
        tfrio.write(data, path, mode="append")
    loaders = [loader(rank) for rank in range(2)]
    states = [ids(each, 30) and saved(each) for each in loaders]
    assert states[0]["epoch"] != states[1]["epoch"]
    tfrio.write({"id": range(44, 60), "text": ["x"] * 16}, path, mode="append")
    for rank, state in enumerate(states):
        resumed = loader(rank)
        resumed.load_state_dict(state)
        assert saved(resumed)["sources"][0]["earlier"][0][0] == max(s["epoch"] for s in states)


def test_a_rank_with_no_records_says_so_when_it_is_resumed(path):
    write(path, 0, 1)
    first, second = (tfrio.read(path).batches(1, epochs=None, rank=n, world_size=2) for n in (0, 1))
    second.load_state_dict(first.state_dict(steps=3))
    with pytest.raises(ValueError, match="no records to repeat"):
        next(iter(second))


CHANGES = {
    "replaced": lambda path: write(path, 43, 53, mode="replace", append_id="monday"),
    "deleted": lambda path: tfrio.delete(path, where=pc.field("id") == 25),
    "rolled back": lambda path: tfrio.delete(path, append_id="monday"),
    "compacted": tfrio.compact,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("then_appends", [False, True])
def test_a_state_whose_shards_were_changed_is_refused(path, change, then_appends):
    def loaders():
        ds = tfrio.read(path)
        kinds = itertools.product([ds, tfrio.mix([ds])], [False, True, "global"], [1, None])
        return [source.batches(4, shuffle=s, epochs=epochs) for source, s, epochs in kinds]

    write(path, 0, 40, shards=2)
    write(path, 40, 50, mode="append", append_id="monday")
    states = [loader.state_dict(steps=2) for loader in loaders()]
    CHANGES[change](path)
    if then_appends:
        write(path, 50, 60, mode="append")
    for loader, state in zip(loaders(), states):
        with pytest.raises(ValueError, match="replaced, deleted or compacted"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("epochs", [1, None])
def test_a_change_to_later_shards_leaves_a_state_its_own(path, epochs):
    write(path, 0, 40, shards=2)
    first = tfrio.read(path).batches(4, shuffle=True, epochs=epochs)
    state, rest = first.state_dict(steps=2), ids(first, 10)[2:]
    write(path, 40, 50, mode="append", append_id="monday")
    write(path, 60, 70, mode="replace", append_id="monday")
    resumed = tfrio.read(path).batches(4, shuffle=True, epochs=epochs)
    resumed.load_state_dict(state)
    assert ids(resumed, 8) == rest
    assert sorted([*itertools.chain(*ids(resumed, 13))][:50]) == [*range(40), *range(60, 70)]
