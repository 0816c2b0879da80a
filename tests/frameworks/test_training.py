"""`to_torch()` under the real DataLoader, StatefulDataLoader and Accelerate."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
from support import run_python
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


ACCELERATE = """
    import json, os, sys
    import torch, torch.distributed as dist, tfrio
    from accelerate import Accelerator, DataLoaderConfiguration
    from torch.utils.data import DataLoader, IterableDataset

    class Records(IterableDataset):
        def __init__(self, batches):
            self.batches = batches
        def __iter__(self):
            return ({"id": one[None]} for batch in self.batches for one in batch["id"])

    def join(items):
        return {"id": torch.cat([item["id"] for item in items])}

    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        dist.init_process_group("gloo", f"file://{sys.path[0]}/rendezvous", rank=rank, world_size=2)
        found = {}

        def batches(size, **options):
            return tfrio.read("data.tfrecord").batches(size, shuffle=True, **options).to_torch()

        def prepared(dispatch, dataset, **options):
            config = DataLoaderConfiguration(dispatch_batches=dispatch)
            accelerator = Accelerator(cpu=True, dataloader_config=config)
            assert accelerator.num_processes == 2
            return accelerator.prepare(DataLoader(dataset, **options))

        trainer = dict(batch_size=4, collate_fn=join)  # as the Trainer builds its DataLoader
        forked = dict(num_workers=2, multiprocessing_context="fork")
        loaders = {
            "batches": prepared(None, batches(4), batch_size=None),
            "workers": prepared(None, batches(1), **trainer, **forked),
            "spawned": prepared(
                None, batches(4), batch_size=None, num_workers=1,
                multiprocessing_context="spawn", persistent_workers=True,
            ),
            "sharded workers": prepared(False, batches(1), **trainer, **forked),
            "unprepared": DataLoader(batches(4), batch_size=None),
        }
        for dispatch in (True, False):
            loaders[f"trainer {dispatch}"] = prepared(dispatch, batches(1), **trainer)
            loaders[f"wrapped {dispatch}"] = prepared(dispatch, Records(batches(5)), **trainer)
            loaders[f"whole {dispatch}"] = prepared(dispatch, batches(1, world_size=1), **trainer)
        for name, loader in loaders.items():
            found[name] = [[i for b in loader for i in b["id"].tolist()] for epoch in range(2)]

        refused = {
            "world_size=1": prepared(False, batches(1, rank=rank, world_size=2), **trainer),
            "seed=0": prepared(False, batches(1, seed=None), **trainer),
        }
        if rank == 0:  # the only one that reads
            refused["drop_remainder"] = prepared(True, batches(5), batch_size=None, **forked)
        for advice, loader in refused.items():
            try:
                next(iter(loader))
            except tfrio.TfrioError as error:
                assert advice in str(error), error
            else:
                raise AssertionError(advice)
        with open(f"{rank}.json", "w") as file:
            json.dump(found, file)
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, (), 2, start_method="fork")
"""


def test_accelerate_trains_on_every_record_once(path, monkeypatch):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    environment |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    for name, value in (environment | dict.fromkeys(offline, "1")).items():
        monkeypatch.setenv(name, value)
    tfrio.write({"id": np.arange(48)}, path, shards=2)
    run_python(path.parent, ACCELERATE)
    first, second = (json.loads((path.parent / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) == 11
    for case in first:
        for epoch in range(2):
            assert sorted(first[case][epoch] + second[case][epoch]) == list(range(48)), case
        assert first[case][0] != first[case][1], case
