"""A PyTorch language model on a packed mixture. It stops on two processes, and resumes on three.

Each argument is a number of processes and the step at which they stop; the default is `2:40 3:80`.
A run goes on from the last checkpoint.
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

WORDS, CONTEXT, WIDTH = 64, 32, 32
ROWS = 36  # in each step, however many processes share them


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
        """Compute the loss. Each token predicts the next, from the earlier ones of its document."""
        ids, segments = batch["ids"], batch["ids_segments"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.words(ids) + self.positions(batch["ids_positions"]), ~visible)
        has_next = segments[:, :-1] == segments[:, 1:]
        logits, targets = self.head(hidden[:, :-1][has_next]), ids[:, 1:][has_next]
        return nn.functional.cross_entropy(logits, targets, reduction="sum") / ids.numel()


def train(rank, processes, stop, rendezvous):
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=processes)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    corpora = [tfrio.read("corpora/up.tfrecord"), tfrio.read("corpora/down.tfrecord")]
    mixture = tfrio.mix(corpora, weights=[3, 1])
    loader = mixture.batches(
        ROWS // processes, pack={"ids": CONTEXT}, shuffle="global", epochs=None
    )
    batches = loader.to_torch()  # which finds its rank in torch.distributed

    parts = {"model": model, "optimizer": optimizer, "batches": batches}
    checkpoint, step = Path("checkpoint.pt"), 0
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
        if step % 10 == 0:
            dist.reduce(total := loss.detach(), 0)
            if rank == 0:
                print(f"step {step}: loss {total / processes:.4f}", flush=True)
    dist.barrier()
    if rank == 0:  # its state serves every rank, of any number
        torch.save({"step": step} | {name: p.state_dict() for name, p in parts.items()}, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    write_corpora()
    is_linux = sys.platform == "linux"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if is_linux else "lo0")
    for argument in sys.argv[1:] or ["2:40", "3:80"]:
        processes, stop = map(int, argument.split(":"))
        with tempfile.TemporaryDirectory() as folder:
            arguments = processes, stop, Path(folder, "rendezvous").as_uri()
            method = "fork" if is_linux else "spawn"
            torch.multiprocessing.start_processes(train, arguments, processes, start_method=method)
        print(f"{processes} processes stopped at step {stop}", flush=True)
