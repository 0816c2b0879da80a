"""A PyTorch policy on two RLDS datasets. It stops on two processes, and resumes on three."""

import os

import numpy as np
import torch
from torch import distributed, multiprocessing, nn

import tfrio

ROBOTS = [("arm", "steps/image", "steps/action"), ("cart", "steps/camera", "steps/velocity")]


def samples(name, camera, action):
    """Each step with a frame of history and four normalized actions, under common keys."""
    episodes = tfrio.read(f"{name}/1.0.0", split="train")
    joints = episodes.stats(by_dimension=action)[action].dimensions
    mean, std = np.float32([(joint.mean, joint.std) for joint in joints]).T
    steps = episodes.explode("steps", offsets={camera: [-1, 0], action: range(4)})
    mask = f"{action}_mask"
    return steps.map(lambda b: {"x": b[camera], "y": (b[action] - mean) / std, "mask": b[mask]})


def train(rank, processes, steps):
    store = distributed.FileStore(f"rendezvous-{os.getppid()}-{processes}", processes)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=processes)
    layers = nn.Flatten(), nn.Linear(54, 256), nn.ReLU(), nn.Linear(256, 8), nn.Unflatten(1, (4, 2))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    mixture = tfrio.mix([samples(*robot) for robot in ROBOTS], weights=[3, 1])
    options = {"shuffle": "global", "epochs": None, "transform": {"x": tfrio.Image(3)}}
    batches = mixture.batches(96 // processes, **options).to_torch()  # which finds its own rank
    if steps.start:
        for part, state in zip((model, optimizer, batches), torch.load("checkpoint.pt")):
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
        torch.save([part.state_dict() for part in (model, optimizer, batches)], "checkpoint.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    # A dot moves in a straight line. Two frames show its velocity, which is the action.
    rng = np.random.default_rng(0)
    dot_at = np.eye(9, dtype=np.uint8).repeat(3).reshape(9, 3, 3, 3) * 255  # a frame for each pixel
    for (name, camera, action), scale in zip(ROBOTS, (1, 50)):
        velocities = rng.integers(-1, 2, (100, 1, 2)).repeat(8, axis=1)  # 100 episodes of 8 steps
        places = (rng.integers(3, size=(100, 1, 2)) + velocities.cumsum(axis=1)) % 3
        data = {camera: dot_at[places @ [3, 1]], action: np.float32(scale * velocities)}
        path = f"{name}/1.0.0/train.tfrecord"
        tfrio.write(data, path, schema={camera: "png"}, tfds=name, mode="overwrite")
    for processes, steps in (2, range(30)), (3, range(30, 61)):
        multiprocessing.start_processes(train, (processes, steps), processes, start_method=None)
