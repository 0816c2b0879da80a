import gc
import itertools
import json
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import frame, plain, run_python, shrink

import tfrio
from tfrio.reading.decoding.plan import DecodePlan


def ids(loader, steps=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, steps)]


def flat(loader):
    return [item for batch in ids(loader) for item in batch]


def write_files(folder, sizes, suffix="", filler=0, **options):
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        noise = [np.random.default_rng(row).bytes(filler + row % 7) for row in rows]
        data = {"id": rows, "key": rows // 10, "filler": noise}
        tfrio.write(data, folder / f"{number}.tfrecord{suffix}", **options)
    return folder


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    def make(*arguments, **options):
        return write_files(tmp_path_factory.mktemp("layout"), *arguments, **options)

    return {
        "one": make([103], filler=30),
        "three": make([60, 0, 43], manifest=False),
        "gzip": make([50, 53], ".gz"),
        "many": make([2, 3] * 20 + [3]),
    }


def test_batches_in_order_with_epochs_joined(layouts):
    ds = tfrio.read(layouts["three"])
    twice = [*range(103)] * 2
    assert ids(ds.batches(50, epochs=2)) == [twice[i : i + 50] for i in range(0, 206, 50)]
    assert (
        len(ids(ds.batches(50, drop_remainder=True)))
        == len(ds.batches(50, drop_remainder=True))
        == 2
    )
    with pytest.raises(TypeError, match="no length"):
        len(ds.batches(1, epochs=None))


def test_windows_stay_inside_one_file(tmp_path):
    for start in (0, 1000):
        tfrio.write({"id": start + np.arange(8)}, tmp_path / f"{start}.tfrecord.gz", manifest=False)
    tfrio.write({"id": [5, 6]}, tmp_path / "5.tfrecord", manifest=False)
    expected = [[i, i + 1, i + 2] for start in (0, 1000) for i in range(start, start + 6)]
    ds = tfrio.read(tmp_path)
    assert ids(ds.windows(3, batch_size=16, epochs=None), 1) == [expected + expected[:4]]
    with pytest.raises(ValueError, match="no window at all"):
        next(iter(ds.windows(9, epochs=None)))


def expected_windows(sizes, length, shift, stride, by):
    rows = np.split(np.arange(103), np.cumsum(sizes)[:-1])
    series = [
        list(g)
        for file in rows
        for _, g in itertools.groupby(file.tolist(), lambda i: by and i // 10)
    ]
    span = (length - 1) * stride + 1
    return [s[i : i + span : stride] for s in series for i in range(0, len(s) - span + 1, shift)]


SIZES = {"one": [103], "three": [60, 0, 43], "gzip": [50, 53], "many": [2, 3] * 20 + [3]}
windows = st.none() | st.tuples(
    st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.sampled_from([None, "key"])
)


def make_loader(folder, window, size, workers=2, **options):
    ds = tfrio.read(folder, workers=workers)
    return (
        ds.batches(size, **options)
        if window is None
        else ds.windows(*window[:3], size, window[3], **options)
    )


@settings(max_examples=150)
@given(
    st.sampled_from(list(SIZES)),
    windows,
    st.integers(1, 9),
    st.sampled_from([1, 2, 3, 8]),
    *[st.booleans()] * 4,
)
def test_ranks_cover_everything_once(
    layouts, name, window, size, world, shuffle, even, drop, small
):
    expected = list(range(103)) if window is None else expected_windows(SIZES[name], *window)
    if not expected:
        return
    with pytest.MonkeyPatch.context() as patch:
        if small:
            shrink(patch)
        options = {"shuffle": shuffle, "even": even, "drop_remainder": drop, "world_size": world}
        loaders = [
            make_loader(layouts[name], window, size, rank=r, seed=r, **options)
            for r in range(world)
        ]
        lengths, batches = list(map(len, loaders)), [ids(loader) for loader in loaders]
        assert lengths == list(map(len, batches))
    found = [item for rank in batches for batch in rank for item in batch]
    if even:
        assert len(set(map(len, batches))) == 1
    if drop:
        assert all(found.count(item) == 1 and item in expected for item in found)
        assert len(found) >= len(expected) - world * size
    elif even and (size == 1 or len(expected) < world):
        assert all(item in found for item in expected)
        assert len(found) < len(expected) + world
    else:
        assert (found if world == 1 and not shuffle else sorted(found)) == expected


@settings(max_examples=100)
@given(
    st.sampled_from(list(SIZES)),
    windows,
    st.integers(1, 9),
    st.integers(0, 60),
    st.sampled_from([1, 2, None]),
    *[st.booleans()] * 3,
)
def test_a_state_goes_on_with_the_same_batches(
    layouts, name, window, size, stop, epochs, shuffle, ranked, even
):
    if window is not None and len(expected_windows(SIZES[name], *window)) < 5:
        return
    options = {"shuffle": shuffle, "epochs": epochs, "even": even}
    options |= {"rank": 1, "world_size": 2} if ranked else {}
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        unbroken = make_loader(layouts[name], window, size, 1, prefetch=0, **options)
        batches, state = iter(unbroken), None
        for steps in (stop, 7, 0, 33):
            loader = make_loader(layouts[name], window, size, 3, **options)
            if state is not None:
                loader.load_state_dict(json.loads(state))
            found = ids(loader, steps)
            assert found == ids(batches, steps)
            state = json.dumps(loader.state_dict())
            if len(found) < steps:  # the pass has ended
                batches = iter(unbroken)
    assert len(state) < 600


def test_a_version_1_state_opens(layouts):
    state = {
        "format": "tfrio-loader",
        "version": 1,
        "loader": {
            "files": "0a035a75",
            "batch_size": 4,
            "windows": [],
            "columns or types": None,
            "on_corrupt": "raise",
            "shuffle": True,
            "rank": [0, 1],
            "even": False,
        },
        "seed": 5,
        "first_epoch": 0,
        "epoch": 1,
        "steps": 30,
        "position": [0, 0, 17],
        "open": "eJyLjo7VUYiOjQUACw8CdQ==",
    }
    loader = tfrio.read(layouts["one"]).batches(4, shuffle=True, seed=None, epochs=2)
    loader.load_state_dict(state)
    assert ids(loader, 1) == [[46, 56, 22, 75]]
    for change, message in [
        ({"version": 4}, "newer"),
        ({"open": "?"}, "damaged"),
        ({"steps": -1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state | change)
    with pytest.raises(ValueError, match="other files, batch_size"):
        tfrio.read(layouts["gzip"]).batches(5, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="seed"):
        tfrio.read(layouts["one"]).batches(4, shuffle=True, seed=9, epochs=2).load_state_dict(state)


@pytest.mark.parametrize(
    "options", [{"columns": ["a"]}, {"schema": {"b": "int64"}}, {"manifest": False}]
)
def test_a_state_of_windows_fits_other_columns_or_types(path, options):
    tfrio.write({"a": range(9), "b": np.arange(9, dtype="i1")}, path)
    first, other = (tfrio.read(path, **own).windows(2, shuffle=True) for own in ({}, options))
    other.load_state_dict(first.state_dict(steps=3))
    assert [b["a"].tolist() for b in other] == [b["a"].tolist() for b in first][3:]


@pytest.mark.parametrize(("saved", "loaded"), [("raise", "skip"), ("skip", "raise")])
def test_a_state_is_refused_for_another_on_corrupt(layouts, saved, loaded):
    state = tfrio.read(layouts["one"], on_corrupt=saved).batches(4).state_dict()
    with pytest.raises(ValueError, match="other on_corrupt"):
        tfrio.read(layouts["one"], on_corrupt=loaded).batches(4).load_state_dict(state)


def test_the_shuffle_is_seeded_and_differs_each_epoch(layouts):
    ds = tfrio.read(layouts["three"])
    both = flat(ds.batches(7, shuffle=True, seed=3, epochs=2))
    assert sorted(both[:103]) == sorted(both[103:]) == list(range(103))
    assert both[:103] != both[103:]
    loader = ds.batches(7, shuffle=True, seed=3)
    assert flat(loader) + flat(loader) == both
    loader.set_epoch(1)
    assert flat(loader) == both[103:]
    assert flat(ds.batches(7, shuffle=True, seed=4)) != both[:103]


@pytest.mark.parametrize(("name", "shards"), [("a.tfrecord", 1), ("a.tfrecord.gz", 200)])
def test_sorted_labels_are_mixed_at_once_with_no_index(tmp_path, name, shards):
    rows = 100_000
    data = {"id": np.arange(rows), "x": np.zeros((rows, 250), "f4")}
    tfrio.write(data, tmp_path / "data" / name, shards=shards, manifest=shards == 1)
    ds = tfrio.read(tmp_path / "data", index_dir=tmp_path / "index")
    for rank in range(2):
        (first,) = ids(ds.batches(256, shuffle=True, rank=rank, world_size=2), 1)
        assert len({i * 20 // rows for i in first}) >= 18
    assert sorted(flat(ds.batches(4096, shuffle=True))) == list(range(rows))
    assert not (tmp_path / "index").exists()


def test_records_inside_payloads_are_not_taken_for_records(tmp_path, monkeypatch):
    inner = frame(*tfrio.encode({"id": [-1, -2]}).to_pylist())
    tfrio.write({"id": range(300), "file": [inner] * 300}, tmp_path / "small")
    tfrio.write({"id": range(3), "file": [inner * 15_000] * 3}, tmp_path / "large")
    loader = tfrio.read(tmp_path / "large").batches(1, shuffle=True)
    assert sorted(flat(loader)) == [0, 1, 2]
    shrink(monkeypatch)
    assert sorted(flat(tfrio.read(tmp_path / "small").batches(9, shuffle=True))) == list(range(300))


def test_a_shuffle_notices_damage_anywhere(tmp_path, monkeypatch):
    shrink(monkeypatch)
    tfrio.write({"id": range(60)}, tmp_path / "a", manifest=False)
    whole = (tmp_path / "a").read_bytes()
    for offset in range(280, 350, 3):
        (tmp_path / "a").write_bytes(whole[:offset] + b"\x55" + whole[offset + 1 :])
        with pytest.raises(tfrio.CorruptRecordError) as caught:
            flat(
                tfrio.read(
                    tmp_path / "a", schema={"id": tfrio.Feature("int64", ())}, columns="id"
                ).batches(1, shuffle=True)
            )
        assert caught.value.record == offset // (len(whole) // 60)


def test_windows_decode_each_record_once(layouts, monkeypatch):
    shrink(monkeypatch)
    decoded, decode = [], DecodePlan.decode
    monkeypatch.setattr(
        DecodePlan, "decode", lambda f, p: decoded.append(len(p.spans)) or decode(f, p)
    )
    assert len(flat(tfrio.read(layouts["one"]).windows(5, batch_size=8))) == 99
    assert (sum(decoded), len(decoded) > 5) == (103, True)


def test_lists_text_and_nulls_in_windows(path):
    tfrio.write({"l": [[1], [], [2, 3]], "s": ["a", "b", "c"], "n": [1, None, 3]}, path)
    (batch,) = tfrio.read(path).windows(2, batch_size=2)
    assert plain(batch) == {
        "l": [[[1], []], [[], [2, 3]]],
        "s": [["a", "b"], ["b", "c"]],
        "n": [[1, None], [None, 3]],
    }
    (batch,) = tfrio.read(path).windows(2, batch_size=2, pad="longest")
    assert (batch["l"].shape, batch["l_length"].tolist()) == ((2, 2, 2), [[1, 0], [0, 2]])


def test_padding(path):
    tfrio.write({"ids": [[1], [], [2, 3, 4]], "words": [["a"], [], []]}, path)
    ds = tfrio.read(path)
    assert plain(
        list(ds.batches(3, pad={"ids": 2, "words": "longest"}, truncate=True, pad_value=-1))
    ) == [
        {
            "ids": [[1, -1], [-1, -1], [2, 3]],
            "ids_length": [1, 0, 2],
            "words": [["a"], [""], [""]],
            "words_length": [1, 0, 0],
        }
    ]
    assert [batch["ids"].shape for batch in ds.batches(2, pad="longest")] == [(2, 1), (1, 3)]
    with pytest.raises(tfrio.SchemaError, match="'ids' has a row of 3.*truncate=True"):
        list(ds.batches(3, pad={"ids": 2}))
    with pytest.raises(ValueError, match="pad_value"):
        ds.batches(3, pad={"ids": 4}, pad_value=0.5)


def test_batches_own_their_memory(path):
    tfrio.write(
        {"id": np.arange(300_000), "l": tfrio.Ragged(np.arange(300_000), np.arange(300_001))}, path
    )
    for size in (100, 100_000):
        kept = list(tfrio.read(path).batches(size))
        assert not np.shares_memory(kept[0]["id"], kept[1]["id"])
        kept[0]["l"].values[:] = 0
        assert np.concatenate([batch["id"] for batch in kept]).tolist() == list(range(300_000))
        assert kept[1]["l"].values[0] == size


def test_prefetch_stops_with_its_consumer(layouts):
    before = set(threading.enumerate())
    batches = iter(tfrio.read(layouts["one"], workers=3).batches(2, epochs=None))
    next(batches)
    assert set(threading.enumerate()) - before
    del batches
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_loader_pickles(layouts):
    loader = tfrio.read(layouts["gzip"]).batches(10, shuffle=True)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_nothing_to_repeat_is_an_error(tmp_path):
    tfrio.write([], tmp_path / "none")
    tfrio.write([{"id": 1}], tmp_path / "one")
    with pytest.raises(ValueError, match="no records to repeat"):
        ids(tfrio.read(tmp_path / "none").batches(1, epochs=None))
    with pytest.raises(ValueError, match="rank 1 of 2 gets no records"):
        ids(tfrio.read(tmp_path / "one").batches(1, epochs=None, rank=1, world_size=2))


@pytest.mark.parametrize(
    "make",
    [
        lambda ds: ds.batches(0),
        lambda ds: ds.batches(1, epochs=0),
        lambda ds: ds.batches(1, rank=2, world_size=2),
        lambda ds: ds.batches(1, rank=1),
        lambda ds: ds.batches(1, world_size=2),
        lambda ds: ds.batches(1, pad={"nope": 3}),
        lambda ds: ds.windows(0),
        lambda ds: ds.windows(2, shift=0),
        lambda ds: ds.windows(2, stride=-1),
        lambda ds: ds.windows(2, by="nope"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(layouts, make):
    with pytest.raises(ValueError, match="must be|names"):
        make(tfrio.read(layouts["one"]))


def test_ten_thousand_files_with_few_descriptors(tmp_path):
    pytest.importorskip("resource")
    content = frame(*tfrio.encode({"id": range(4)}).to_pylist())
    (tmp_path / "data").mkdir()
    for number in range(10_000):
        (tmp_path / "data" / f"{number}.tfrecord").write_bytes(content)
    code = """
        import resource, tfrio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(len(b["id"]) for b in tfrio.read("data").windows(3, batch_size=64, shuffle=True)))
    """
    assert run_python(tmp_path, code).stdout.strip() == "20000"
