"""`to_torch()` under the real DataLoader and StatefulDataLoader."""

import copy
import itertools
import json
import pickle
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tfrio

pytestmark = pytest.mark.framework
# torchdata calls a function that torch has deprecated.
stateful = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


@pytest.fixture
def ds(path):
    tfrio.write({"id": np.arange(17)}, path)
    return tfrio.read(path)


def ids(loader, steps=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, steps)]


def plain_loader(dataset, workers):
    context = "fork" if workers else None
    return DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=context
    )


def test_one_worker_gives_no_state_until_its_last_batch_has_been_taken(ds):
    dataset = ds.batches(4).to_torch()
    batches = iter(plain_loader(dataset, 1))
    assert len(ids(batches, 4)) == 4
    while not dataset._table.rows.has_ended[0]:  # it has read the fifth, and found the end
        time.sleep(0.01)
    with pytest.raises(tfrio.TfrioError, match="steps=n"):
        dataset.state_dict()
    assert ids(batches, 1) == [[16]]
    assert dataset.state_dict()["first_epoch"] == 1


@stateful
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_data_loader_resumes_exactly(ds, workers, persistent):
    def make():
        return StatefulDataLoader(
            ds.batches(4, shuffle=True, seed=None).to_torch(),
            batch_size=None,
            num_workers=workers,
            persistent_workers=persistent,
            multiprocessing_context="fork" if workers else None,
        )

    first, batches, states = make(), [], []
    for batch in first:
        batches.append(batch["id"].tolist())
        states.append(copy.deepcopy(first.state_dict()))
    ended = copy.deepcopy(first.state_dict())
    second, third = ids(first), ids(first)
    assert batches != second != third
    for steps in (1, len(batches) - 1, len(batches)):
        resumed = make()
        resumed.load_state_dict(states[steps - 1])
        assert [ids(resumed), ids(resumed)] == [batches[steps:], second]
    resumed = make()
    resumed.load_state_dict(ended)
    assert [ids(resumed), ids(resumed)] == [second, third]


@stateful
def test_a_worker_that_had_ended_waits_for_the_others(tmp_path):
    tfrio.write({"id": range(2), "x": [bytes(3000)] * 2}, tmp_path / "0.tfrecord")
    tfrio.write({"id": range(2, 122), "x": [b""] * 120}, tmp_path / "1.tfrecord")

    def make():
        batches = tfrio.read(tmp_path).batches(10, shuffle=True).to_torch()
        return StatefulDataLoader(
            batches, batch_size=None, num_workers=2, multiprocessing_context="fork"
        )

    first, resumed = make(), make()
    batches = iter(first)
    ids(batches, 9)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    rest = [batch["id"].tolist() for batch in batches]
    assert rest
    assert [ids(resumed), ids(resumed)] == [rest, ids(first)]


def noisy(batch, rng):
    return {"id": batch["id"] + rng.random(batch["id"].shape) / 2}


STAGES = {
    "global": lambda ds: ds.batches(3, shuffle="global", epochs=2, transform=noisy),
    "filter": lambda ds: ds.filter(lambda b: b["id"] % 3 > 0).batches(2, transform=noisy),
    "pack": lambda ds: ds.batches(
        2, pack={"id": 5}, transform={"id": lambda a: a[:, None] + [0, 1]}
    ),
    "mix": lambda ds: tfrio.mix([ds, ds.sample(0.5)], [2, 1]).batches(3, shuffle="global"),
    "windows": lambda ds: ds.windows(2, batch_size=2, horizon=1, shuffle=True, transform=noisy),
}


@stateful
@pytest.mark.parametrize("name", STAGES)
def test_a_stateful_data_loader_resumes_every_stage(ds, name):
    first, resumed = (
        StatefulDataLoader(
            STAGES[name](ds).to_torch(),
            batch_size=None,
            num_workers=2,
            multiprocessing_context="fork",
        )
        for _ in range(2)
    )
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert ids(resumed) == [batch["id"].tolist() for batch in batches] != []
    assert ids(resumed) == ids(first)


@pytest.mark.parametrize("workers", [0, 1])
def test_steps_give_the_global_position_of_a_plain_data_loader(ds, workers):
    first, resumed = (STAGES["global"](ds).to_torch() for _ in range(2))
    ids(plain_loader(first, 2))
    whole = ids(plain_loader(first, 2))
    resumed.load_state_dict(first.state_dict(steps=5))
    assert ids(plain_loader(resumed, workers), 3) == whole[5:8]
    first.load_state_dict(resumed.state_dict(steps=2))
    assert ids(plain_loader(first, 2)) == whole[7:]


@pytest.mark.parametrize("epochs", [1, None])
def test_steps_give_the_position_of_workers_that_stream(ds, epochs):
    def make():
        return ds.batches(2, shuffle=True, epochs=epochs, transform=noisy, seed=0).to_torch()

    first, second, third = make(), make(), make()
    whole = ids(plain_loader(first, 2), 9)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(steps=3))))
    assert ids(plain_loader(second, 2), 6) == whole[3:]
    third.load_state_dict(second.state_dict(steps=2))
    assert ids(plain_loader(third, 2), 4) == whole[5:]
    third.load_state_dict(second.state_dict(steps=2))
    with pytest.raises(ValueError, match="num_workers=2"):
        ids(third, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_new_loader_in_each_epoch_has_a_new_order(ds, workers):
    def one_epoch():
        return ids(plain_loader(ds.batches(4, shuffle=True).to_torch(), workers))

    assert one_epoch() != one_epoch() != one_epoch()


@pytest.mark.filterwarnings("ignore:an append adds files")
def test_workers_resume_a_state_from_before_an_append(ds, path):
    before = ds.batches(4, shuffle="global")
    tfrio.write({"id": [17, 18]}, path, mode="append")
    resumed = tfrio.read(path).batches(4, shuffle="global").to_torch()
    resumed.load_state_dict(before.state_dict(steps=1))
    assert ids(plain_loader(resumed, 2)) == ids(before)[1:]
    assert sorted(itertools.chain(*ids(plain_loader(resumed, 2)))) == list(range(19))


@stateful
@pytest.mark.filterwarnings("ignore:an append adds files")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_worker_that_had_given_no_batch_keeps_the_shards_of_its_pass(ds, path, kind):
    def make():
        dataset = tfrio.read(path).batches(2, shuffle=True).to_torch()
        return kind(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")

    first = make()
    batches = iter(first)
    next(batches)
    state = first.dataset.state_dict(steps=1) if kind is DataLoader else first.state_dict()
    state, rest = copy.deepcopy(state), [batch["id"].tolist() for batch in batches]
    tfrio.write({"id": range(17, 30)}, path, mode="append")
    resumed = make()
    (resumed.dataset if kind is DataLoader else resumed).load_state_dict(state)
    assert ids(resumed) == rest
    assert sorted(itertools.chain(*ids(resumed))) == list(range(30))


@pytest.mark.filterwarnings("ignore:an append adds files")
def test_endless_workers_that_filter_take_in_an_append_at_an_epoch_s_end(path):
    def make():
        return (
            tfrio.read(path).filter(lambda b: b["id"] % 2 == 0).batches(2, epochs=None).to_torch()
        )

    tfrio.write({"id": range(16)}, path, shards=2)
    first = make()
    assert ids(plain_loader(first, 2), 4) == [[0, 2], [8, 10], [4, 6], [12, 14]]
    tfrio.write({"id": range(16, 32)}, path, mode="append")
    resumed = make()
    resumed.load_state_dict(first.state_dict(steps=4))
    assert sorted(itertools.chain(*ids(plain_loader(resumed, 2), 8))) == list(range(0, 32, 2))


@pytest.mark.parametrize(
    ("size", "workers", "persistent"), [(3, 1, False), (2, 1, True), (2, 2, False), (6, 2, True)]
)
def test_a_look_at_a_few_batches_of_workers_is_no_pass(path, size, workers, persistent):
    tfrio.write({"id": range(12 * workers)}, path)
    ds, how = (
        tfrio.read(path),
        {"multiprocessing_context": "fork", "persistent_workers": persistent},
    )

    def make(rank):
        dataset = ds.batches(size, shuffle=True, rank=rank, world_size=2).to_torch()
        return DataLoader(dataset, batch_size=None, num_workers=workers, **how)

    first, second = make(0), make(1)
    look = iter(first)
    batch = next(look)["id"].tolist()
    deadline = time.monotonic() + 60
    while not first.dataset._table.rows.reached[0] and time.monotonic() < deadline:
        time.sleep(0.01)  # until the first worker has read to its end
    del look
    later = make(0)  # which does not go on from the look either
    # Lightning stops at the length.
    epochs = [(ids(first, len(first)), ids(second)) for _ in range(2)]
    assert epochs[0][0][0] == batch and epochs[0] != epochs[1]
    for ours, theirs in epochs:
        assert sorted(itertools.chain(*ours, *theirs)) == list(range(len(ds)))
    assert [ids(later, len(later)), ids(make(0))] == [ours for ours, _ in epochs]


def test_taking_the_only_batch_of_workers_is_a_pass(ds):
    loader = plain_loader(ds.batches(9, shuffle=True, rank=0, world_size=2).to_torch(), 1)
    assert ids(loader, 1) != ids(loader, 1)


def test_a_plain_data_loader_with_workers_has_no_position(ds):
    loader = ds.batches(1)
    dataset = loader.to_torch()
    ids(plain_loader(dataset, 2), 6)
    for holder in (dataset, loader):
        with pytest.raises(tfrio.TfrioError, match="StatefulDataLoader"):
            holder.state_dict()
    dataset.set_epoch(3)
    assert dataset.state_dict()["epoch"] == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_the_state_after_a_whole_pass_leads_to_the_next(ds, workers):
    first, resumed = (ds.batches(4, shuffle=True).to_torch() for _ in range(2))
    ids(plain_loader(first, workers))
    resumed.load_state_dict(first.state_dict())
    assert ids(plain_loader(resumed, workers)) == ids(first) != []


def test_a_loader_shares_its_position_with_its_dataset(ds):
    first, resumed = ds.batches(4), ds.batches(4)
    ids(first.to_torch(), 4)
    dataset = resumed.to_torch()
    resumed.load_state_dict(first.state_dict())
    assert ids(dataset) == [[16]]


def test_a_loaded_state_is_used_once(ds):
    first, resumed = (ds.batches(4).to_torch() for _ in range(2))
    first.set_epoch(5)
    ids(first, 4)
    resumed.load_state_dict(first.state_dict())
    for epoch, steps in enumerate([1, 5]):
        resumed.set_epoch(epoch)  # as Accelerate does
        assert len(ids(resumed)) == steps


@pytest.mark.parametrize("clone", [lambda d: pickle.loads(pickle.dumps(d)), copy.deepcopy])
def test_a_copy_shuffles_anew_in_each_epoch(ds, clone):
    dataset = ds.batches(4, shuffle=True).to_torch()
    loader = plain_loader(clone(dataset), 1)
    epochs = [ids(loader), ids(loader)]
    assert epochs[0] != epochs[1]
    assert epochs == [ids(dataset), ids(dataset)]


def test_labels_may_be_any_iterable(path):
    tfrio.write({"x": [1], "y": [2], "z": [3]}, path)
    for label in (np.array(["y", "z"]), iter("yz")):
        features, labels = next(iter(tfrio.read(path).batches(1).to_torch(label)))
        assert (list(features), list(labels)) == (["x"], ["y", "z"])
