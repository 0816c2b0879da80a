import json

import grain
import numpy as np
import pytest
import torch
from support import run_python
from torch.utils.data import DataLoader

import tfrio

pytestmark = pytest.mark.framework

RANK = """
    import json, sys, warnings
    import torch, torch.distributed as dist, tfrio
    from torch.utils.data import DataLoader

    def work(rank, results):
        warnings.simplefilter("ignore")
        dist.init_process_group("gloo", f"file://{sys.path[0]}/rendezvous", rank=rank, world_size=2)
        ds, found = tfrio.read("ids"), {}
        for name, context, workers, options in CASES:
            batches = ds.batches(4, shuffle=True, **options).to_torch()
            how = dict(multiprocessing_context=context, persistent_workers=context == "spawn")
            loader = DataLoader(batches, batch_size=None, num_workers=workers, **how)
            found[name] = [[batch["id"].tolist() for batch in loader] for epoch in range(2)]
        with open(f"{rank}.json", "w") as file:
            json.dump(found, file)
        dist.destroy_process_group()

    CASES = [("fork", "fork", 4, {}), ("spawn", "spawn", 2, {})]
    CASES += [("none", None, 0, {})]
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, (None,), 2, start_method="fork")
"""


def test_each_id_comes_once_across_ranks_and_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for number, ids in enumerate(np.split(np.arange(103), [60, 70])):
        tfrio.write({"id": ids}, tmp_path / f"ids/{number}.tfrecord", manifest=False)
    run_python(tmp_path, RANK)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for case in ranks[0]:
        for epoch in range(2):
            ids = [i for rank in ranks for batch in rank[case][epoch] for i in batch]
            assert sorted(ids) == list(range(103))
            assert len(ranks[0][case][epoch]) == len(ranks[1][case][epoch])
        assert ranks[0][case][0] != ranks[0][case][1]


DDP = """
    import json, sys, warnings
    import torch, torch.distributed as dist, tfrio
    from torch.utils.data import DataLoader

    def work(rank, method, datasets):
        warnings.simplefilter("ignore")
        dist.init_process_group("gloo", f"file://{sys.path[0]}/{method}", rank=rank, world_size=2)
        model, found = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
        for dataset, workers in datasets:
            context = "fork" if workers else None
            loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context=context)
            if rank == 0:
                next(iter(loader))
            for epoch in range(2):
                found.append([])
                for batch in loader:  # each backward pass waits for the other rank
                    model(batch["id"].float()[:, None]).sum().backward()
                    found[-1] += batch["id"].tolist()
        with open(f"{method}{rank}.json", "w") as file:
            json.dump(found, file)
        dist.destroy_process_group()

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            ds = tfrio.read("data.tfrecord")
            cases = [(32, False, 0), (16, True, 0), (16, "global", 0)]
            cases += [(2, True, 2), (2, "global", 2)]
            datasets = [(ds.batches(n, shuffle=s).to_torch(), workers) for n, s, workers in cases]
            torch.multiprocessing.start_processes(work, (method, datasets), 2, start_method=method)
"""


def test_ddp_with_default_options_and_datasets_that_were_made_before_the_ranks(path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tfrio.write({"id": np.arange(65)}, path)
    run_python(path.parent, DDP)
    for method in ("fork", "spawn"):
        first, second = (
            json.loads((path.parent / f"{method}{r}.json").read_text()) for r in (0, 1)
        )
        assert [sorted(a + b) for a, b in zip(first, second)] == [list(range(65))] * 10
        assert all(set(first[n]) != set(first[n + 1]) for n in range(2, 10, 2))


def test_a_model_trains(path):
    x = np.random.default_rng(0).standard_normal((1024, 3))
    tfrio.write({"x": x, "y": x @ [1.0, -2.0, 0.5]}, path)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(tfrio.read(path).batches(64, shuffle=True).to_torch("y"), batch_size=None)
    for _ in range(4):
        for features, label in loader:
            optimizer.zero_grad()
            ((model(features["x"])[:, 0] - label) ** 2).mean().backward()
            optimizer.step()
    np.testing.assert_allclose(model.weight.detach()[0], [1, -2, 0.5], atol=0.01)


def test_types_nulls_and_state(path):
    data = {
        "s": list("abcd"),
        "l": [[1], [], [2, 3], []],
        "t": np.arange(4).astype("M8[s]"),
        "n": [1, None, 1, 1],
    }
    tfrio.write(data, path)
    with pytest.raises(tfrio.SchemaError, match="default"):
        tfrio.read(path).batches(2).to_torch()
    ds = tfrio.read(path, columns=["s", "l", "t"])
    batches = ds.batches(2, pad="longest").to_torch()
    first = next(iter(batches))
    assert (first["s"], first["l"].tolist(), first["t"].dtype) == (
        ["a", "b"],
        [[1], [0]],
        torch.int64,
    )
    resumed = ds.batches(2).to_torch()
    resumed.load_state_dict(batches.state_dict())
    (batch,) = resumed
    assert batch["l"].to_list() == [[2, 3], []]
    assert torch.equal(batch["l"].values, torch.tensor([2, 3]))
    assert len(list(resumed)) == 2


def test_a_dataset_is_a_map_style_dataset_and_a_grain_source(path):
    tfrio.write({"id": np.arange(50), "x": np.ones((50, 2))}, path, shards=3)
    ds = tfrio.read(path)
    batches = list(DataLoader(ds, batch_size=8, shuffle=True))
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(50))
    assert batches[0]["x"].shape == (8, 2)
    shuffled = grain.MapDataset.source(ds).shuffle(0).batch(50)
    assert sorted(shuffled[0]["id"].tolist()) == list(range(50))


def test_the_tfrecord_package_reads_our_index(path):
    tfrio.write({"v": [[1] * n for n in range(20)]}, path)
    tfrio.read(path).write_index()
    # In a process of its own, since its protobuf messages clash with TensorFlow's.
    code = """
        from tfrecord.reader import tfrecord_iterator as records
        from tfrecord.tools.tfrecord2idx import create_index
        create_index("data.tfrecord", "theirs.idx")
        halves = [records("data.tfrecord", "data.tfindex", (half, 2)) for half in (0, 1)]
        print([bytes(record) for half in halves for record in half])
    """
    assert run_python(path.parent, code).stdout.strip() == str(list(tfrio.read(path).serialized()))
    assert (path.parent / "data.tfindex").read_text() == (path.parent / "theirs.idx").read_text()
