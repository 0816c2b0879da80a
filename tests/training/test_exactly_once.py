"""Each chosen item comes once in an epoch, and a state resumes exactly, in every combination."""

import collections
import itertools
import json

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import plain, shrink

import tfrio
from tfrio.training import passes, stages
from tfrio.training.orders import global_order

ROWS, OTHER_ROWS = 120, 30
SIZES = {"one": [ROWS], "several": [70, 0, 9, 41], "gzip": [50, 70], "foreign": [100, 20]}
ODD = [n for n in range(ROWS) if n % 3]
VIEWS = {
    "all": (lambda ds: ds, list(range(ROWS))),
    "function": (lambda ds: ds.filter(lambda b: b["id"] % 3 > 0, columns="id"), ODD),
    "rare": (
        lambda ds: ds.filter(pc.field("id").isin([*range(40, 52), 119])),
        [*range(40, 52), 119],
    ),
    "range": (lambda ds: ds.select(range(10, 100)), list(range(10, 100))),
    "both": (
        lambda ds: ds.select(range(110, 5, -1)).filter(pc.field("id") != 50),
        [n for n in range(110, 5, -1) if n != 50],
    ),
}
STAGES = {
    "none": {},
    "bucket": {"bucket_by": "tokens", "pad": "longest", "pad_multiple": 2},
    "concatenate": {"pack": {"tokens": 5}},
    "best_fit": {"pack": {"tokens": 9}, "packing": "best_fit"},
    "windows": {},
    "along": {},
}


def tokens_of(row):
    return [100 * row + n for n in range(row * 7 % 9)]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory, _small):
    folders = {}
    for name, sizes in SIZES.items():
        folders[name] = tmp_path_factory.mktemp(name)
        for number, rows in enumerate(np.split(np.arange(ROWS), np.cumsum(sizes)[:-1])):
            tokens = tfrio.Ragged(
                np.array([t for row in rows for t in tokens_of(row)], np.int32),
                np.cumsum([0, *(len(tokens_of(row)) for row in rows)]),
            )
            path = folders[name] / f"{number}.tfrecord{'.gz' * (name == 'gzip')}"
            tfrio.write({"id": rows, "tokens": tokens}, path, manifest=name != "foreign")
    return folders


@pytest.fixture(scope="module", autouse=True)
def _small():
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        patch.setattr(global_order, "SMALLEST_SLOW_RECORD", 0)
        patch.setattr(passes, "_REMEMBERED_TASKS", 2)
        patch.setattr(stages, "POOL_BATCHES", 3)
        yield


def noisy(batch, rng):
    return {**batch, "noise": rng.integers(0, 1000, 2)}


def make(folder, view, stage, size, threads=2, mixed=None, **options):
    ds = VIEWS[view][0](tfrio.read(folder, workers=threads))
    options |= STAGES[stage]
    if stage == "windows":
        return ds.windows(2, 2, batch_size=size, horizon=1, targets="id", **options)
    if stage == "along":
        return ds.windows(2, 3, batch_size=size, along="tokens", **options)
    if mixed:
        other = tfrio.read(folder).select(range(OTHER_ROWS))
        ds = tfrio.mix([ds, other], [1, 2] if mixed == "weighted" else None, source_column="from")
    return ds.batches(size, **options)


def items(batch, stage):
    if "pack" in STAGES[stage]:
        return batch["tokens"][batch["tokens_segments"] > 0].tolist()
    if stage == "windows":
        return list(map(tuple, np.hstack([batch["id"], batch["id_target"]]).tolist()))
    return list(map(tuple, batch["tokens"].tolist())) if stage == "along" else batch["id"].tolist()


def expected_items(layout, view, stage):
    rows = VIEWS[view][1]
    if "pack" in STAGES[stage]:
        return [token for row in rows for token in tokens_of(row)]
    if stage == "along":
        series = map(tokens_of, rows)
        return [tuple(s[i : i + 2]) for s in series for i in range(0, len(s) - 1, 3)]
    if stage != "windows":
        return rows
    series = []
    for before, row in itertools.pairwise([None, *rows]):
        if before != row - 1 or row in np.cumsum(SIZES[layout]):
            series.append([])
        series[-1].append(row)
    return [tuple(s[i : i + 3]) for s in series for i in range(0, len(s) - 2, 2)]


combinations = {
    "layout": st.sampled_from(list(SIZES)),
    "view": st.sampled_from(list(VIEWS)),
    "stage": st.sampled_from(list(STAGES)),
    "shuffle": st.sampled_from([False, True, "global"]),
    "size": st.integers(1, 9),
}


def is_refused(stage, mixed, shuffle, world, epochs, even=True):
    """Whether the steps would have to be counted, and cannot be."""
    has_stages = "pack" in STAGES[stage] or (mixed and stage not in ("windows", "along"))
    return has_stages and shuffle is True and even and world > 1 and epochs is not None


@settings(max_examples=350)
@given(
    **combinations,
    world=st.integers(1, 4),
    workers=st.integers(1, 2),
    epochs=st.integers(1, 2),
    even=st.sampled_from([True, True, False]),
    drop=st.sampled_from([False, False, True]),
    mixed=st.sampled_from([None, None, "all"]),
    epoch=st.integers(0, 2),
)
def test_each_item_comes_once_and_ranks_take_equal_steps(
    layouts, layout, view, stage, shuffle, size, world, workers, epochs, even, drop, mixed, epoch
):
    expected, packs = expected_items(layout, view, stage), "pack" in STAGES[stage]
    assume(expected)
    if mixed and stage not in ("windows", "along"):
        rows = range(OTHER_ROWS)
        expected = [*expected, *(itertools.chain(*map(tokens_of, rows)) if packs else rows)]
    options = {"shuffle": shuffle, "epochs": epochs, "drop_remainder": drop, "mixed": mixed}
    options |= {"world_size": world} | ({} if even else {"even": False})
    if is_refused(stage, mixed, shuffle, world, epochs, even):
        with pytest.raises(ValueError, match="epochs=None.*even=False"):
            make(layouts[layout], view, stage, size, rank=0, **options)
        return
    found, steps, rows = [], [], 0
    for rank in range(world):
        seed = rank if shuffle is True else 0  # streaming ranks need not agree on it
        loader = make(layouts[layout], view, stage, size, rank=rank, seed=seed, **options)
        loader.set_epoch(epoch)
        steps.append(0)
        for worker in range(workers):
            own = loader._for_worker(worker, workers)
            length = None if packs and shuffle != "global" else len(own)
            batches = list(iter(own))
            assert length in (None, len(batches))
            found += [item for batch in batches for item in items(batch, stage)]
            rows += sum(len(batch["tokens"]) for batch in batches)
            steps[-1] += len(batches)
    counts, wanted = collections.Counter(found), collections.Counter(expected * epochs)
    assert not even or len(set(steps)) == 1
    if drop:
        assert counts <= wanted
        assert len(found) >= wanted.total() - world * workers * (size * 9 if packs else size + 1)
    elif even and world > 1 and (size == 1 or rows <= world * epochs):
        assert wanted <= counts
        assert len(found) < wanted.total() + world * (9 if packs else 1)
    else:
        assert counts == wanted
        is_in_order = not (shuffle or mixed or stage in ("bucket", "best_fit"))
        assert not (world == workers == 1 and is_in_order) or found == expected * epochs


@settings(max_examples=120)
@given(
    **combinations,
    stop=st.integers(0, 30),
    ahead=st.sampled_from([0, 0, 3, 25]),
    epochs=st.sampled_from([1, 2, None]),
    world=st.integers(1, 3),
    mixed=st.sampled_from([None, None, "all", "weighted"]),
    saver=st.integers(0, 2),
)
def test_any_rank_s_state_resumes_with_the_same_batches(
    layouts, layout, view, stage, shuffle, size, stop, ahead, epochs, world, mixed, saver
):
    assume(len(expected_items(layout, view, stage)) > 5)
    assume(not (world > 1 and view == "rare"))  # a rank may have nothing to repeat
    assume(not is_refused(stage, mixed, shuffle, world, epochs))
    options = {"shuffle": shuffle, "epochs": epochs, "mixed": mixed, "transform": noisy}

    def loader(rank, threads, state=None):
        made = make(
            layouts[layout], view, stage, size, threads, rank=rank, world_size=world, **options
        )
        if state is not None:
            made.load_state_dict(json.loads(state))
        return made

    unbroken, state = iter(loader(world - 1, 1)), None
    for steps in (stop, 4, 0, 11):
        own = saving = loader(world - 1, 3, state)
        found = list(itertools.islice(own, steps + ahead))[:steps]
        assert plain(found) == plain(list(itertools.islice(unbroken, steps)))
        if saver < world - 1:
            saving = loader(saver, 1, state)
            collections.deque(itertools.islice(saving, ahead), 0)
        state = json.dumps(saving.state_dict(steps=len(found)))
        assert len(state) < 1100


@settings(max_examples=50)
@given(
    view=combinations["view"],
    stage=st.sampled_from(["none", "windows", "along", "concatenate", "best_fit"]),
    mixed=st.sampled_from([None, "all", "weighted"]),
    phases=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 3)), max_size=3),
)
def test_a_global_state_loads_into_any_world_size_and_batch_size(
    layouts, view, stage, mixed, phases
):
    assume(expected_items("several", view, stage))
    options = {"shuffle": "global", "seed": 5, "epochs": 2, "mixed": mixed, "even": False}
    whole = make(layouts["several"], view, stage, 1000, **options)
    order = [item for batch in whole for item in items(batch, stage)]
    found, state = [], None
    for world, size, steps in [*phases, (3, 7, None)]:
        loaders = [
            make(layouts["several"], view, stage, size, rank=rank, world_size=world, **options)
            for rank in range(world)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        ranks = [list(itertools.islice(iter(loader), steps)) for loader in loaders]
        for batches in itertools.zip_longest(*ranks):
            found += [item for batch in filter(None, batches) for item in items(batch, stage)]
        state = loaders[-1].state_dict(steps=len(ranks[0]))
    assert found == order


@settings(max_examples=30)
@given(
    layout=combinations["layout"],
    shuffle=combinations["shuffle"],
    packs=st.booleans(),
    world=st.integers(1, 3),
)
def test_with_weights_each_source_goes_on_in_the_next_pass(layouts, layout, shuffle, packs, world):
    ds = tfrio.read(layouts[layout])
    mixture = tfrio.mix([ds.select(range(90)), ds.select(range(90, 108))], [1, 1])
    options = {"shuffle": shuffle, "world_size": world, "even": False}
    options |= {"pack": {"tokens": 5}} if packs else {}
    loaders = [mixture.batches(4, rank=rank, **options) for rank in range(world)]
    stage, found = "concatenate" if packs else "none", collections.Counter()
    for _ in range(5):  # the large source is five times as large, in records and in tokens
        found.update(item for each in loaders for batch in each for item in items(batch, stage))
    of_row = tokens_of if packs else lambda row: [row]
    assert found == {item: 5 if row >= 90 else 1 for row in range(108) for item in of_row(row)}
