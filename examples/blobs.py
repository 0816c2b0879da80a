"""Tensors that are slow to compute, made on all cores and stored as raw bytes with their names."""

import numpy as np

import tfrio

names = [f"clip-{number}.wav" for number in range(200)]


def make_record(name):
    # Stands in for loading the clip and computing its features.
    rng = np.random.default_rng(list(name.encode()))
    return {"MFCC": rng.random((15, 28, 60, 1)), "name": name}


# If this is interrupted, running it again goes on from the last finished shard.
result = tfrio.write_map(
    make_record,
    names,
    "blobs/mfcc.tfrecord",
    schema={"MFCC": tfrio.Feature("float64", (15, 28, 60, 1), encoding="raw"), "name": "string"},
    strict=True,
    shards=4,
    mode="resume",
)
print(result)
