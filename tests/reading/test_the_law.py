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
from tfrio.training import passes
from tfrio.training.orders import global_order

ROWS = 120
SIZES = {"one": [ROWS], "several": [70, 0, 9, 41], "gzip": [50, 70]}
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
def layouts(tmp_path_factory):
    folders = {}
    for name, sizes in SIZES.items():
        folders[name] = tmp_path_factory.mktemp(name)
        for number, rows in enumerate(np.split(np.arange(ROWS), np.cumsum(sizes)[:-1])):
            tokens = tfrio.Ragged(
                np.array([t for row in rows for t in tokens_of(row)], np.int32),
                np.cumsum([0, *(len(tokens_of(row)) for row in rows)]),
            )
            path = folders[name] / f"{number}.tfrecord{'.gz' * (name == 'gzip')}"
            tfrio.write({"id": rows, "tokens": tokens}, path)
    return folders


@pytest.fixture(scope="module", autouse=True)
def _small():
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        patch.setattr(global_order, "SMALLEST_SLOW_RECORD", 0)
        patch.setattr(passes, "_REMEMBERED_TASKS", 2)
        yield


def noisy(batch, rng):
    return {**batch, "noise": rng.integers(0, 1000, 2)}


def make(folder, view, stage, size, threads=2, mixed=False, **options):
    ds = VIEWS[view][0](tfrio.read(folder, workers=threads))
    options |= STAGES[stage]
    if stage == "windows":
        return ds.windows(2, 2, batch_size=size, horizon=1, targets="id", **options)
    if stage == "along":
        return ds.windows(2, 3, batch_size=size, along="tokens", **options)
    if mixed:
        ds = tfrio.mix([ds, tfrio.read(folder).select(range(100))], [1, 2], source_column="from")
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


@settings(max_examples=400)
@given(
    **combinations,
    world=st.integers(1, 4),
    workers=st.integers(1, 2),
    epochs=st.integers(1, 2),
    even=st.booleans(),
    drop=st.booleans(),
)
def test_each_item_comes_once(
    layouts, layout, view, stage, shuffle, size, world, workers, epochs, even, drop
):
    expected, packs = expected_items(layout, view, stage), "pack" in STAGES[stage]
    assume(expected and not (packs and even))
    options = {"shuffle": shuffle, "epochs": epochs, "even": even, "drop_remainder": drop}
    found, steps = [], []
    for rank in range(world):
        loader = make(layouts[layout], view, stage, size, rank=rank, world_size=world, **options)
        steps.append(0)
        for worker in range(workers):
            own = loader._for_worker(None, worker, workers)
            batches = [items(batch, stage) for batch in iter(own)]
            assert packs or len(own) == len(batches)
            found += itertools.chain(*batches)
            steps[-1] += len(batches)
    counts, wanted = collections.Counter(found), collections.Counter(expected * epochs)
    assert not even or len(set(steps)) == 1
    if drop:
        assert counts <= wanted
        assert len(found) >= wanted.total() - world * workers * (size * 9 if packs else size + 1)
    elif even:
        assert wanted <= counts
        assert len(found) < wanted.total() + world * workers * epochs
    else:
        assert counts == wanted
        if world == workers == 1 and not shuffle and stage not in ("bucket", "best_fit"):
            assert found == expected * epochs


@settings(max_examples=200)
@given(
    **combinations,
    stop=st.integers(0, 30),
    ahead=st.sampled_from([0, 0, 3, 25]),
    epochs=st.sampled_from([1, 2, None]),
    ranked=st.booleans(),
    mixed=st.booleans(),
)
def test_a_state_resumes_with_the_same_batches(
    layouts, layout, view, stage, shuffle, size, stop, ahead, epochs, ranked, mixed
):
    assume(len(expected_items(layout, view, stage)) > 5)
    assume(not (ranked and view == "rare"))  # a rank may have nothing to repeat
    options = {"shuffle": shuffle, "epochs": epochs, "mixed": mixed, "transform": noisy}
    options |= {"rank": 1, "world_size": 2} if ranked else {}
    unbroken = iter(make(layouts[layout], view, stage, size, 1, prefetch=0, **options))
    state = None
    for steps in (stop, 4, 0, 11):
        loader = make(layouts[layout], view, stage, size, 3, **options)
        if state is not None:
            loader.load_state_dict(json.loads(state))
        found = list(itertools.islice(loader, steps + ahead))[:steps]
        assert plain(found) == plain(list(itertools.islice(unbroken, steps)))
        state = json.dumps(loader.state_dict(steps=len(found)))
        assert len(state) < 1000


@settings(max_examples=60)
@given(
    view=combinations["view"],
    stage=st.sampled_from(["none", "windows", "along"]),
    phases=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 3)), max_size=3),
)
def test_a_global_state_loads_into_any_world_size_and_batch_size(layouts, view, stage, phases):
    assume(expected_items("several", view, stage))
    whole = make(layouts["several"], view, stage, 1000, shuffle="global", seed=5, epochs=2)
    order = [item for batch in whole for item in items(batch, stage)]
    found, state = [], None
    for world, size, steps in [*phases, (3, 7, None)]:
        options = {"shuffle": "global", "seed": 5, "epochs": 2, "world_size": world}
        loaders = [
            make(layouts["several"], view, stage, size, rank=r, **options) for r in range(world)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        ranks = [list(itertools.islice(iter(loader), steps)) for loader in loaders]
        for batches in itertools.zip_longest(*ranks):
            found += [item for batch in filter(None, batches) for item in items(batch, stage)]
        state = loaders[-1].state_dict(steps=len(ranks[0]))
    assert found == order
