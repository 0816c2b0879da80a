"""What transforms see, what a mixture holds, and which states fit."""

import itertools
import json

import numpy as np
import pyarrow.compute as pc
import pytest
from support import plain, run_python

import tfrio

pytestmark = pytest.mark.filterwarnings("ignore:an append adds files")


def values(loader, name="id", steps=None):
    return [v for batch in itertools.islice(loader, steps) for v in plain(batch[name])]


def dataset(path, data, **options):
    tfrio.write(data, path, **options)
    return tfrio.read(path)


def test_a_transform_runs_before_truncating_and_bucketing(path):
    ds = dataset(path, {"hist": [[1, 2, 3, 4, 5], [6], [7, 8, 9, 10]]})
    last_three = {"hist": lambda rows: [row[-3:] for row in rows]}
    expected = [[3, 4, 5], [6, 0, 0], [8, 9, 10]]
    for options in {"pad": {"hist": 3}, "truncate": True}, {"pad": "longest"}:
        assert values(ds.batches(3, transform=last_three, **options), "hist") == expected
    loader = ds.batches(3, transform=last_three, bucket_by="hist")
    assert values(loader, "hist") == [[6], [3, 4, 5], [8, 9, 10]]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_an_end_token_is_added_to_each_document(path, shuffle):
    ds = dataset(path, {"ids": [[1, 2, 3], [4], [5, 6]]})
    ended = {"ids": lambda documents: [[*document, 99] for document in documents]}
    (batch,) = ds.batches(5, pack={"ids": 3}, transform=ended, shuffle=shuffle)
    assert sorted(batch["ids"].ravel().tolist()) == [1, 2, 3, 4, 5, 6, 99, 99, 99]


def test_a_transform_that_gives_other_lengths_each_time_is_refused(path):
    ds, calls = dataset(path, {"ids": [[1, 2, 3]] * 4}), itertools.count(1)
    growing = {"ids": lambda documents: [[0] * next(calls) for _ in documents]}
    with pytest.raises(ValueError, match="always give the same result"):
        list(ds.batches(5, pack={"ids": 3}, transform=growing, shuffle="global"))


def test_a_target_is_transformed_like_its_feature_unless_it_has_an_entry(path):
    ds, scale = dataset(path, {"y": [1, 2, 3]}), {"y": lambda y: y * 10}
    (batch,) = ds.windows(2, horizon=1, transform=scale)
    assert plain(batch) == {"y": [[10, 20]], "y_target": [[30]]}
    (batch,) = ds.windows(2, horizon=1, transform=scale | {"y_target": np.negative})
    assert plain(batch["y_target"]) == [[-3]]


def test_a_result_has_one_type_in_every_batch(path):
    ds = dataset(path, {"n": [3, 3, 1, 2, 0, 0]})
    transforms = {
        "lists": lambda ns: [[0.5] * n for n in ns],
        "numbers": lambda ns: [n / 2 if n == 3 else int(n) for n in ns],
        "text": lambda ns: np.array(["x" * n for n in ns]),
    }
    for function in transforms.values():
        found = [batch["n"] for batch in ds.batches(2, transform={"n": function})]
        assert len({(type(value), value.dtype) for value in found}) == 1
    halves = {"n": lambda ns: [n / 2 if n == 1 else int(n) for n in ns]}
    with pytest.raises(tfrio.SchemaError, match="int64 at first and float64 here"):
        list(ds.batches(2, transform=halves))


@pytest.mark.parametrize("format", ["numpy", "arrow"])
def test_a_list_holds_mappings_and_functions_of_the_batch(path, format):
    ds = dataset(path, {"x": [1, 2]})
    double = {"x": lambda x: np.asarray(x) * 2}
    transform = [
        double,
        double,
        lambda batch: {"z": np.asarray(batch["x"]) + 1},
        {"z": np.negative},
    ]
    assert values(ds.batches(2, transform=transform, format=format), "z") == [-5, -9]


def test_nan_lies_under_the_mask(path):
    (batch,) = dataset(path, {"x": [1.5, None]}).batches(2)
    assert np.isnan(batch["x"].data).tolist() == batch["x"].mask.tolist() == [False, True]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_mixture_with_no_weights_has_every_record_once(tmp_path, shuffle):
    big = dataset(tmp_path / "big", {"id": range(9900)})
    small = dataset(tmp_path / "small", {"id": range(9900, 10_000)})
    loader = tfrio.mix([big, small]).batches(32, shuffle=shuffle)
    found = values(loader)
    assert sorted(found) == list(range(10_000))
    assert len(loader) == 313
    assert 30 <= sum(n >= 9900 for n in found[:5000]) <= 70


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_every_rank_gets_its_part_of_a_source_with_one_record(tmp_path, shuffle):
    sources = [dataset(tmp_path / f"{n}", {"id": [n] * n}) for n in (1, 500)]
    for rank in range(3):
        options = {"shuffle": shuffle, "epochs": None, "rank": rank, "world_size": 3}
        found = values(tfrio.mix(sources, [1, 3]).batches(100, **options), steps=4)
        assert 90 <= found.count(1) <= 110


def test_a_packed_global_mixture_resumes_without_reading_what_came_before(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        lengths = rng.integers(1, 40, 20_000)
        ids = tfrio.Ragged(rng.integers(1, 999, lengths.sum()), np.append(0, lengths.cumsum()))
        tfrio.write({"ids": ids}, tmp_path / name)

    def loader(size, **options):
        sources = [tfrio.read(tmp_path / name, index_dir=tmp_path / "index") for name in "ab"]
        return tfrio.mix(sources, [3, 1]).batches(
            size, pack={"ids": 64}, shuffle="global", **options
        )

    rows = values(loader(1000), "ids")
    assert len(list((tmp_path / "index").iterdir())) == 4  # offsets and lengths
    state = json.loads(json.dumps(loader(100, rank=0, world_size=2).state_dict(steps=35)))
    assert all(mark["chunk"] for mark in state["position"]["sources"])
    resumed = loader(10, rank=2, world_size=3)
    resumed.load_state_dict(state)
    assert values(resumed, "ids", 1) == rows[7020:7030]


def test_a_state_tells_sets_of_values_apart_whatever_their_order(path):
    ds = dataset(path, {"id": range(300)})
    ends = [*range(10), *range(290, 300)]

    def loader(middle):
        return ds.filter(pc.field("id").isin([*ends[:10], *middle, *ends[10:]])).batches(4)

    state = loader(range(20, 100)).state_dict(steps=1)
    loader(range(99, 19, -1)).load_state_dict(state)
    with pytest.raises(ValueError, match="other view"):
        loader(range(120, 200)).load_state_dict(state)


AFTER_APPENDS = {
    "pruned": lambda ds: ds.sample(1.0).filter(pc.field("p") == 1).batches(2, shuffle=True),
    "windows": lambda ds: ds.windows(2, batch_size=2, shuffle=True),
}


@pytest.mark.parametrize("name", AFTER_APPENDS)
def test_a_state_loads_after_an_append_with_a_new_feature(path, name):
    loader = AFTER_APPENDS[name](
        dataset(path, {"id": range(20), "p": [0, 1] * 10}, partition_by="p")
    )
    state, rest = loader.state_dict(steps=2), values(loader)[4:]
    tfrio.write(
        {"id": [50, 51], "p": [1, 2], "new": ["a", "b"]}, path, mode="append", partition_by="p"
    )
    resumed = AFTER_APPENDS[name](tfrio.read(path))
    resumed.load_state_dict(state)
    assert values(resumed) == rest


ENDLESS = {
    "records": lambda ds: (ds, {}),
    "mixed": lambda ds: (tfrio.mix([ds]), {}),
    "weighted": lambda ds: (tfrio.mix([ds], [1]), {}),
    "packed": lambda ds: (ds, {"pack": {"id": 1}}),
}


@pytest.mark.parametrize("name", ENDLESS)
@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_an_endless_loader_takes_in_appends_at_its_next_epoch(path, name, shuffle):
    def loader(state=None):
        source, options = ENDLESS[name](tfrio.read(path))
        made = source.batches(16, shuffle=shuffle, epochs=None, **options)
        if state is not None:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    def epochs(found, *counts):
        parts = np.split(np.ravel(found), np.cumsum(counts))
        return [sorted(part.tolist()) for part in parts[:-1]]

    tfrio.write({"id": np.arange(64)[:, None]}, path, shards=2)
    found, state = values(loader(), steps=5), loader().state_dict(steps=5)
    for count, steps in (80, 4), (96, 10):
        tfrio.write({"id": np.arange(count - 16, count)[:, None]}, path, mode="append")
        resumed = loader(state)
        found, state = found + values(resumed, steps=steps), resumed.state_dict()
    assert epochs(found, 64, 64, 80, 96) == [list(range(n)) for n in (64, 64, 80, 96)]


def test_windows_across_the_files_of_daily_appends(path):
    for day in range(3):
        times = [2 * day, 2 * day + 1]
        data = {"site": list("aabb"), "t": [*times, *(100 + t for t in times)]}
        tfrio.write(data, path, mode="append")
    ds = tfrio.read(path)

    def starts(source, length, **options):
        windows = values(source.windows(length, across_files=True, **options), "t")
        assert all(window == list(range(window[0], window[0] + length)) for window in windows)
        return sorted(window[0] for window in windows)

    for shuffle in False, True, "global":
        assert starts(ds, 4, by="site", shuffle=shuffle) == [0, 1, 2, 100, 101, 102]
    assert starts(ds.filter(pc.field("site") == "b"), 5, by="site") == [100, 101]
    assert starts(ds.filter(pc.field("t") != 2), 3, by="site") == [3, 100, 101, 102, 103]
    assert len(values(ds.windows(5, across_files=True), "t")) == 8
    with pytest.raises(ValueError, match="pass across_files=True"):
        list(ds.windows(5))


def test_windows_across_files_end_at_a_partition_that_a_filter_prunes(path):
    ds = dataset(path, {"t": range(8), "day": np.arange(8) // 2}, partition_by="day")
    windows = ds.filter(pc.field("day") != 2).windows(2, across_files=True)
    assert values(windows, "t") == [[0, 1], [1, 2], [2, 3], [6, 7]]


def test_iterators_left_alive_at_exit_are_silent(tmp_path):
    tfrio.write({"id": range(300_000), "ids": np.ones((300_000, 3), int)}, tmp_path / "a", shards=2)
    code = """
        import os, tfrio
        ds = tfrio.read("a")
        kinds = {}, {"shuffle": True}, {"shuffle": "global"}, {"pack": {"ids": 8}}, {"prefetch": 0}
        loaders = [s.batches(4, epochs=None, **o) for o in kinds for s in (ds, tfrio.mix([ds]))]
        # `os` is torn down after tfrio's own modules.
        os.alive = alive = [iter(each) for each in (*loaders, ds, ds.windows(2, shuffle=True))]
        for each in alive:
            next(each)
    """
    assert run_python(tmp_path, code).stderr == ""


@pytest.mark.parametrize("options", [{"pad": {"hist": 3}}, {"pack": {"hist": 3}}])
def test_an_empty_view_with_a_transform_gives_no_batches(path, options):
    view = dataset(path, {"id": [1, 2], "hist": [[1, 2], [3]]}).filter(pc.field("id") > 2)
    assert not list(view.batches(2, transform={"hist": lambda rows: rows[:, -3:]}, **options))
