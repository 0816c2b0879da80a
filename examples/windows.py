"""Batches of sliding windows that never span two files, repeated for ever."""

import itertools

import numpy as np

import tfrio

for start in (0, 1000):
    tfrio.write({"value": start + np.arange(8)}, f"series/{start}.tfrecord.gz", mode="overwrite")

loader = tfrio.read("series").windows(3, batch_size=16, epochs=None)
for batch in itertools.islice(loader, 1):
    print(batch["value"].tolist())
