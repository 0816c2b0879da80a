"""A small language model in PyTorch, on a packed mixture. Two processes stop, and then resume.

Each argument is a step to stop at; the default is `40 80`. A run goes on from the last checkpoint.
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import tfrio

WORDS, CONTEXT, WIDTH, PROCESSES = 64, 32, 32, 2


def write_corpora():
    """Two languages: one counts up, and the other counts down in threes."""
    rng = np.random.default_rng(0)
    for name, step in {"up": 1, "down": -3}.items():
        lengths = rng.integers(3, 50, 2000)
        ids = [(rng.integers(WORDS) + step * np.arange(length)) % WORDS for length in lengths]
        tfrio.write({"ids": ids}, f"corpora/{name}.tfrecord", shards=4, mode="overwrite")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, batch):
        """The loss. Each token predicts the next, from the earlier ones of its own document."""
        ids, segments = batch["ids"], batch["ids_segments"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.words(ids) + self.positions(batch["ids_positions"]), ~visible)
        has_next = segments[:, :-1] == segments[:, 1:]
        return nn.functional.cross_entropy(
            self.head(hidden[:, :-1][has_next]), ids[:, 1:][has_next]
        )


def train(rank, stop, rendezvous):
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=PROCESSES)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    corpora = [tfrio.read("corpora/up.tfrecord"), tfrio.read("corpora/down.tfrecord")]
    mixture = tfrio.mix(corpora, weights=[3, 1])
    # The dataset finds its rank in torch.distributed.
    batches = mixture.batches(16, pack={"ids": CONTEXT}, shuffle=True, epochs=None).to_torch()

    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    checkpoint, step = Path(f"checkpoint-{rank}.pt"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for batch in itertools.islice(batches, max(stop - step, 0)):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    torch.save({"step": step} | {name: p.state_dict() for name, p in parts.items()}, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    write_corpora()
    is_linux = sys.platform == "linux"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if is_linux else "lo0")
    for stop in map(int, sys.argv[1:] or [40, 80]):
        with tempfile.TemporaryDirectory() as folder:
            arguments = stop, Path(folder, "rendezvous").as_uri()
            method = "fork" if is_linux else "spawn"
            torch.multiprocessing.start_processes(train, arguments, PROCESSES, start_method=method)
        print(f"stopped at step {stop}", flush=True)
