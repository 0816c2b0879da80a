"""A PyTorch policy on two RLDS datasets. It stops on two processes, and resumes on three."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import tfrio

ROBOTS = {"arm": ("steps/image", "steps/action"), "cart": ("steps/camera", "steps/velocity")}


def episode(rng, camera, action, scale):
    """A dot moves in a straight line. Two frames show its velocity, which is the action."""
    times, velocity = np.arange(rng.integers(6, 12)), rng.integers(-1, 2, 2)
    frames = np.zeros((len(times), 3, 3, 3), np.uint8)
    frames[times, *((rng.integers(3, size=2) + np.outer(times, velocity)) % 3).T] = 255
    return {camera: frames, action: np.tile(np.float32(scale * velocity), (len(times), 1))}


def samples(name, camera, action):
    """Each step with a frame of history and four normalized actions, under common keys."""
    episodes = tfrio.read(f"{name}/1.0.0", split="train")
    joints = episodes.stats(by_dimension=action)[action].dimensions
    mean, std = np.float32([(joint.mean, joint.std) for joint in joints]).T
    steps = episodes.explode("steps", offsets={camera: [-1, 0], action: range(4)})
    mask = f"{action}_mask"
    return steps.map(lambda b: {"x": b[camera], "y": (b[action] - mean) / std, "mask": b[mask]})


def train(rank, processes, steps, rendezvous):
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=processes)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(54, 256), nn.ReLU(), nn.Linear(256, 8), nn.Unflatten(1, (4, 2))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    mixture = tfrio.mix([samples(name, *keys) for name, keys in ROBOTS.items()], weights=[3, 1])
    options = {"shuffle": "global", "epochs": None, "transform": {"x": tfrio.Image(3)}}
    batches = mixture.batches(96 // processes, **options).to_torch()  # which finds its own rank

    parts = model, optimizer, batches
    if steps.start:
        for part, state in zip(parts, torch.load("checkpoint.pt")):
            part.load_state_dict(state)
    for step, batch in zip(steps, batches):
        loss = ((model(batch["x"] / 255) - batch["y"]).square() * batch["mask"][..., None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and rank == 0:
            print(f"step {step}, on {processes} processes: loss {loss:.4f}", flush=True)
    distributed.barrier()
    if rank == 0:  # its state serves every rank, of any number
        torch.save([part.state_dict() for part in parts], "checkpoint.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    for (name, (camera, action)), scale in zip(ROBOTS.items(), (1, 50)):
        rng = np.random.default_rng(scale)
        rows = [episode(rng, camera, action, scale) for _ in range(100)]
        path = f"{name}/1.0.0/train.tfrecord"
        tfrio.write(rows, path, schema={camera: "png"}, tfds=name, mode="overwrite")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    method = "fork" if sys.platform == "linux" else "spawn"
    for processes, steps in (2, range(30)), (3, range(30, 61)):
        rendezvous = Path(f"rendezvous-{os.getpid()}-{processes}").absolute().as_uri()
        arguments = processes, steps, rendezvous
        torch.multiprocessing.start_processes(train, arguments, processes, start_method=method)
