"""The manual's recipes, and Keras's and TensorFlow's own sharding, on two real processes."""

import json
import os
import re
import socket
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import python_command, run_python

import tfrio

pytestmark = pytest.mark.framework

MANUAL = (Path(__file__).parents[2] / "docs/frameworks.md").read_text(encoding="utf-8")
EVERY = list(range(48))


def recipe(name):
    """The imports and the definition in the manual's block that has this name."""
    (block,) = (b for b in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if name in b)
    return block.partition("\n\n\nassert")[0] + "\n"


@pytest.fixture(autouse=True)
def _records(path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    tfrio.write({"id": np.arange(48, dtype="int32"), "y": np.zeros(48, "float32")}, path, shards=2)


def on_two_processes(folder, code, **environment):
    """Run code that sets `found`, and that gets `rank` and two free `addresses`."""
    with socket.socket() as first, socket.socket() as second:
        for probe in (first, second):
            probe.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in (first, second)]
    start = f"import json, sys\nrank, addresses = int(sys.argv[1]), {addresses}\n"
    end = "with open(f'{rank}.json', 'w') as file:\n    json.dump(found, file)\n"
    command, logs = python_command(folder, start + code + end), folder / "log"
    with open(logs, "w") as log:
        options = {"cwd": folder, "env": os.environ | environment, "stderr": log}
        ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
        try:
            codes = [process.wait(280) for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    assert codes == [0, 0], logs.read_text()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


LIGHTNING = """
    import json, logging, warnings
    import torch, tfrio
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.weight, self.name, self.seen = torch.nn.Parameter(torch.ones(1)), name, []
        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return (self.weight * batch["id"]).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
        def on_train_end(self):
            with open(f"{self.name} {self.global_rank}.json", "w") as file:
                json.dump(self.seen, file)

    def fit(name, workers, options, checkpoint=None):
        dataset = tfrio.read("data.tfrecord").batches(4, **options).to_torch()
        every = dict(dirpath=name, save_top_k=-1)
        saving = [
            ModelCheckpoint(filename="{step}", every_n_train_steps=1, **every),
            ModelCheckpoint(filename="{epoch}", save_on_train_epoch_end=True, **every),
        ]
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp_fork", max_steps=18, logger=False,
            callbacks=[Position(dataset), *saving], enable_progress_bar=False,
            enable_model_summary=False, plugins=LightningEnvironment(),
        ).fit(
            Model(f"{name} {checkpoint}"),
            torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers),
            ckpt_path=checkpoint and f"{name}/{checkpoint}.ckpt",
        )

    warnings.simplefilter("ignore")
    for name, (workers, options, checkpoints) in json.loads(open("runs.json").read()).items():
        for checkpoint in (None, *checkpoints):
            fit(name, workers, options, checkpoint)
"""
# Six steps make an epoch. Each checkpoint is listed with the steps before it.
LIGHTNING_RUNS = {
    "streamed": (0, {"shuffle": True}, {"step=5": 5, "step=6": 6, "epoch=0": 6}),
    "workers": (2, {"shuffle": True}, {"step=3": 3, "epoch=1": 12}),
    "endless": (0, {"shuffle": "global", "epochs": None}, {"step=9": 9}),
}


def test_lightning_goes_on_exactly_from_any_checkpoint(tmp_path):
    def seen(name, checkpoint, rank):
        return json.loads((tmp_path / f"{name} {checkpoint} {rank}.json").read_text())

    (tmp_path / "runs.json").write_text(json.dumps(LIGHTNING_RUNS))
    run_python(tmp_path, recipe("class Position") + textwrap.dedent(LIGHTNING))
    for name, (_, _, checkpoints) in LIGHTNING_RUNS.items():
        whole = np.array([seen(name, None, rank) for rank in range(2)]).reshape(2, 3, 24)
        assert [sorted(whole[:, epoch].flat) for epoch in range(3)] == [EVERY] * 3, name
        assert len({frozenset(share) for share in whole[0].tolist()}) == 3, name
        for checkpoint, steps in checkpoints.items():
            for rank in range(2):
                assert seen(name, checkpoint, rank) == seen(name, None, rank)[steps:], checkpoint


WITHOUT_TENSORFLOW = """
    import sys, warnings
    sys.modules["tensorflow"] = None
    warnings.simplefilter("ignore")
    import jax, numpy as np, tfrio

    def recorder():
        import keras

        class Recorder(keras.Model):
            def call(self, batch):
                return batch["id"] * 1.0
            def train_step(self, state, data):
                ids = data[0]["id"]
                return {f"{n}": ids[n] for n in range(len(ids))}, state

        model, seen = Recorder(), []
        model.compile("sgd", "mse")
        callback = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: seen.append([]),
            on_train_batch_end=lambda _, logs: seen[-1].extend(
                int(logs[name]) for name in sorted(logs, key=int)
            ),
        )
        callback.async_safe = False

        def fit(loader, **options):
            seen.clear()
            model.fit(loader.to_keras(label="y"), callbacks=[callback], verbose=0, **options)
            return list(seen)

        return model, fit

    ds = tfrio.read("data.tfrecord")
"""

KERAS = """
    def order(**options):
        return [i for batch in ds.batches(5, seed=0, **options) for i in batch["id"].tolist()]

    model, fit = recorder()
    epochs = fit(ds.batches(5, shuffle=True), epochs=3)
    assert [sorted(epoch) for epoch in epochs] == [list(range(48))] * 3
    assert epochs[0] == order(shuffle=True) != epochs[1] != epochs[2]
    assert model.predict(ds.batches(5).to_keras(label="y"), verbose=0).tolist() == list(range(48))

    loader = ds.batches(5, shuffle="global", epochs=None)
    whole = sum(fit(loader, epochs=3, steps_per_epoch=4), [])
    assert whole == order(shuffle="global", epochs=2)[:60]
    resumed = ds.batches(5, shuffle="global", epochs=None)
    resumed.load_state_dict(loader.state_dict(steps=7))
    assert fit(resumed, epochs=1, steps_per_epoch=5) == [whole[35:]]

    try:
        ds.map({"id": lambda ids: ids.astype(str)}).batches(5).to_keras()[0]
    except tfrio.SchemaError as error:
        print(error)
"""


def test_keras_on_jax_needs_no_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert "turn it into ids" in run_python(tmp_path, WITHOUT_TENSORFLOW + KERAS).stdout


JAX = """
    from jax.experimental.multihost_utils import process_allgather
    batches = global_batches(ds, 4, shuffle=True)
    found = {"jax": [i for b in batches for i in process_allgather(b["id"], tiled=True).tolist()]}

    import keras
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    _, fit = recorder()
    found["keras"] = fit(ds.batches(4, shuffle=True), epochs=2)
    found["stated"] = fit(ds.batches(4, rank=rank, world_size=2), epochs=1)
    jax.distributed.shutdown()
    if rank == 0:
        del sys.modules["tensorflow"]
        try:
            ds.batches(4, rank=rank, world_size=2).to_tensorflow()
        except tfrio.TfrioError as error:
            found["refusal"] = str(error)
"""


def test_jax_and_a_keras_distribution_get_each_record_once(tmp_path):
    start = (
        "jax.distributed.initialize(addresses[0], 2, rank, coordinator_bind_address=addresses[0])\n"
    )
    code = textwrap.dedent(WITHOUT_TENSORFLOW) + start + recipe("def global_batches")
    found, _ = on_two_processes(tmp_path, code + textwrap.dedent(JAX), KERAS_BACKEND="jax")
    epochs = [found["jax"], *found["keras"], *found["stated"]]
    assert list(map(sorted, epochs)) == [EVERY] * 4
    assert found["keras"][0] != found["keras"][1]
    assert "auto_shard_dataset=False" in found["refusal"]


MULTI_WORKER = """
    import os
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    import tensorflow as tf, tfrio
    strategy, found = tf.distribute.MultiWorkerMirroredStrategy(), []
    for ranks in ({"rank": rank, "world_size": 2}, {}):
        dataset = tfrio.read("data.tfrecord").batches(4, shuffle=True, **ranks).to_tensorflow()
        batches = strategy.experimental_distribute_dataset(dataset)
        parts = (strategy.experimental_local_results(batch["id"])[0] for batch in batches)
        found.append([i for part in parts for i in part.numpy().tolist()])
    strategy.reduce("sum", strategy.run(lambda: tf.ones(())), None)  # so that neither leaves early
"""


def test_a_multi_worker_strategy_does_not_shard_again(tmp_path):
    first, second = on_two_processes(tmp_path, textwrap.dedent(MULTI_WORKER))
    assert [sorted(a + b) for a, b in zip(first, second)] == [EVERY] * 2
