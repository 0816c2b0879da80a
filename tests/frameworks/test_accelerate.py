"""`to_torch()` under the real Accelerate and Hugging Face Trainer, on two processes."""

import json

import numpy as np
import pytest
from support import run_python

import tfrio

pytestmark = pytest.mark.framework

TWO_PROCESSES = """
    import copy, itertools, json, os, sys
    from unittest import mock
    import accelerate, torch, torch.distributed as dist, tfrio
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader, IterableDataset

    def join(items):
        return {name: torch.cat([item[name] for item in items]) for name in items[0]}

    def batches(size, name="48", **options):
        options.setdefault("shuffle", True)
        return tfrio.read(f"{name}.tfrecord").batches(size, **options).to_torch()

    def prepared(dispatch, dataset, stateful=False, split=False, **options):
        config = DataLoaderConfiguration(split, dispatch, use_stateful_dataloader=stateful)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        assert accelerator.num_processes == 2
        return accelerator.prepare(DataLoader(dataset, **options))

    def ids(loader, steps=None):
        return [i for batch in itertools.islice(loader, steps) for i in batch["id"].tolist()]

    collated = dict(batch_size=4, collate_fn=join)  # as the Trainer builds its DataLoader
    forked = dict(num_workers=2, multiprocessing_context="fork")

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        dist.init_process_group("gloo", f"file://{sys.path[0]}/rendezvous", rank=rank, world_size=2)
        with open(f"{rank}.json", "w") as file:
            json.dump(work(rank), file)
        dist.barrier()
        dist.destroy_process_group()

    {work}

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, (), 2, start_method="fork")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs code that defines `work(rank)`, and gives each rank's result."""
    environment = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    environment |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    for name, value in (environment | dict.fromkeys(offline, "1")).items():
        monkeypatch.setenv(name, value)
    for count in (48, 46):
        tfrio.write({"id": np.arange(count)}, tmp_path / f"{count}.tfrecord", shards=2)

    def run(work):
        run_python(tmp_path, TWO_PROCESSES.replace("{work}", work.strip()))
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    return run


PREPARED = """
    class Records(IterableDataset):
        def __init__(self, batches):
            self.batches = batches
        def __iter__(self):
            return ({"id": one[None]} for batch in self.batches for one in batch["id"])

    def work(rank):
        loaders = {
            "batches": prepared(None, batches(4), batch_size=None),
            "spawned": prepared(
                None, batches(4), batch_size=None, num_workers=1,
                multiprocessing_context="spawn", persistent_workers=True,
            ),
            "unprepared": DataLoader(batches(4), batch_size=None),
            "full": prepared(True, batches(4, drop_remainder=True), batch_size=None, **forked),
            "sharded workers": prepared(False, batches(1), **collated, **forked),
            # Each of two workers would end with a batch of an odd size.
            "46 short": prepared(True, batches(5, "46", world_size=1), batch_size=None, **forked),
            "46 collated": prepared(True, batches(1, "46"), **collated, **forked),
            "46 global": prepared(True, batches(1, "46", shuffle="global"), **collated, **forked),
            "46 split": prepared(True, batches(1, "46"), split=True, **collated, **forked),
        }
        for dispatch in (True, False):
            loaders[f"collated {dispatch}"] = prepared(dispatch, batches(1), **collated)
            loaders[f"wrapped {dispatch}"] = prepared(dispatch, Records(batches(5)), **collated)
            loaders[f"whole {dispatch}"] = prepared(dispatch, batches(1, world_size=1), **collated)
        for name in ("46 short", "46 collated", "sharded workers"):
            assert len(loaders[name]) == sum(1 for _ in loaders[name]), name
        found = {name: [ids(loader), ids(loader)] for name, loader in loaders.items()}

        refused = {
            "world_size=1": (False, batches(1, rank=rank, world_size=2)),
            "seed=0": (False, batches(1, seed=None)),
            "dispatch_batches=False or": (True, batches(1), True),
        }
        for advice, arguments in refused.items():
            try:
                next(iter(prepared(*arguments, **collated)))
            except tfrio.TfrioError as error:
                assert advice in str(error), error
            else:
                raise AssertionError(advice)

        # The ranks of a mesh that is only tensor-parallel must agree.
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        loader = prepare_data_loader(
            DataLoader(batches(4), batch_size=None), dispatch_batches=False, torch_device_mesh=mesh
        )
        assert ids(loader) == ids(batches(4, world_size=1)) and len(loader) == 12

        loader = prepared(True, batches(4), batch_size=None)
        with mock.patch.object(accelerate.data_loader, "DataLoaderDispatcher", type("New", (), {})):
            try:
                len(loader)
            except tfrio.TfrioError as error:
                assert "does not recognise" in str(error), error
            else:
                raise AssertionError("an unknown Accelerate was taken for none")

        for dispatch, workers in itertools.product((True, False), ({}, forked)):
            first, resumed = (
                prepared(dispatch, batches(1), True, dispatch, **collated, **workers)
                for _ in range(2)
            )
            rest = iter(first)
            start = ids(rest, 2)
            resumed.load_state_dict(copy.deepcopy(first.state_dict()))
            end = ids(resumed)
            assert end == ids(rest), (dispatch, workers)
            found[f"resumed {dispatch} {bool(workers)}"] = [start + end, ids(resumed)]
        return found
"""


def test_accelerate_gives_every_record_once(run):
    first, second = run(PREPARED)
    assert len(first) == 19
    for case in first:
        for ours, theirs in zip(first[case], second[case], strict=True):
            assert sorted(ours + theirs) == list(range(46 if "46" in case else 48)), case
        assert first[case][0] != first[case][1], case


TRAINER = """
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        def forward(self, id):
            self.seen += id.tolist()
            return {"loss": (self.weight * id).mean()}

    def seen(name, dataset, collator=join, checkpoint=None, **options):
        arguments = TrainingArguments(
            name, use_cpu=True, report_to=[], disable_tqdm=True, per_device_train_batch_size=4,
            num_train_epochs=2, save_steps=8, **options,
        )
        model = Model()
        Trainer(model, arguments, collator, dataset).train(checkpoint)
        return model.seen

    def work(rank):
        workers = dict(dataloader_num_workers=2, dataloader_multiprocessing_context="fork")
        view = tfrio.read("48.tfrecord").filter(lambda batch: batch["id"] < 46)
        return {
            "plain": seen("plain", batches(1, "46")),
            "resumed": seen("resumed", batches(1, "46"), checkpoint="plain/checkpoint-8"),
            "workers": seen("workers", batches(1, "46"), **workers),
            "no length": seen("unknown", view.batches(1, shuffle=True).to_torch(), max_steps=12),
            "map-style": seen("map", tfrio.read("48.tfrecord"), None),
        }
"""


def test_the_trainer_sees_every_record_once_in_each_epoch(run):
    first, second = run(TRAINER)
    for found in (first, second):
        assert found.pop("resumed") == found["plain"][23 + 2 * 4 :]
    for case in first:
        half = len(first[case]) // 2
        assert first[case][:half] != first[case][half:], case
        for epoch in (slice(half), slice(half, None)):
            expected = list(range(48 if case == "map-style" else 46))
            assert sorted(first[case][epoch] + second[case][epoch]) == expected, case
