"""A 1,000,000 x 65 float64 array, cut into X, Y and Z, written as Examples and read back."""

import tempfile
import time
from pathlib import Path

import numpy as np

import tfrio

array = np.random.default_rng(0).standard_normal((1_000_000, 65))
columns = {"X": array[:, :42], "Y": array[:, 42:64], "Z": array[:, 64]}

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "train.tfrecord")
    times = {"write": [], "read": []}
    for _ in range(3):
        path.unlink(missing_ok=True)
        start = time.perf_counter()
        result = tfrio.write(columns, path)
        written = time.perf_counter()
        rows = sum(len(batch["Z"]) for batch in tfrio.read(path).batches(4096))
        times["write"].append(written - start)
        times["read"].append(time.perf_counter() - written)

    for name, values in tfrio.read(path).to_numpy().items():
        assert np.array_equal(values, columns[name].astype(np.float32))

print(result.schema)
print(f"{rows:,} records, {result.num_bytes / 1e6:.0f} MB, read back and found equal")
for step, seconds in times.items():
    print(f"{step:>5}:", ", ".join(f"{each:.2f} s" for each in seconds))
