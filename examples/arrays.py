"""A memory-mapped 1,000,000 x 65 float64 array, cut into X, Y and Z, as four numbered shards."""

import time

import numpy as np

import tfrio

np.save("array.npy", np.random.default_rng(0).standard_normal((1_000_000, 65)))
array = np.load("array.npy", mmap_mode="r")

start = time.perf_counter()
result = tfrio.write(
    {"X": array[:, :42], "Y": array[:, 42:64], "Z": array[:, 64:]},
    "array/data_{shard1:04d}_of_{num_shards:04d}.tfrecord",
    shards=4,
    mode="overwrite",
)
written = time.perf_counter()
rows = sum(len(batch["Z"]) for batch in tfrio.read("array").batches(4096))

print(result.schema)
print(f"wrote {result.num_bytes / 1e6:.0f} MB in {written - start:.2f} s")
print(f"read {rows:,} records in {time.perf_counter() - written:.2f} s")
