"""The workloads, all seeded."""

import numpy as np

BLOB_SHAPE = (15, 28, 60, 1)
BANDS = [f"B{number}" for number in range(10)]


def array(rows):
    return np.random.default_rng(0).standard_normal((rows, 65))


def sliced(values):
    return {"X": values[:, :42], "Y": values[:, 42:64], "Z": values[:, 64]}


def mixed(rows):
    rng = np.random.default_rng(0)
    return {
        "small": rng.integers(0, 100, rows),
        "medium": rng.integers(0, 50_000, rows),
        "large": rng.integers(0, 2**40, rows),
        "first": rng.random(rows, np.float32),
        "second": rng.random(rows, np.float32),
        "tokens": np.minimum(rng.zipf(1.2, (rows, 32)), 20_000),
    }


def as_arrow(columns):
    """With a list in every cell, the layout in which tfx-bsl is fastest."""
    import pyarrow as pa

    def lists(values):
        values = values.reshape(len(values), -1)
        flat = values.astype("f4" if values.dtype.kind == "f" else "i8").ravel()
        return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], flat)

    return pa.table({name: lists(values) for name, values in columns.items()})


def blob(item):
    return {"MFCC": np.random.default_rng(item).random(BLOB_SHAPE), "name": f"clip-{item}.wav"}


def fields(folder, files):
    """Writes the CSV files, and returns their names and groups."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(files):
        values = rng.integers(0, 10_000, (rng.integers(40, 81), len(BANDS)))
        days = np.datetime64("2024-01-01") + np.arange(len(values))
        lines = [",".join(map(str, [day, *row])) for day, row in zip(days, values.tolist())]
        (folder / f"{number}.csv").write_text("\n".join([",".join(["date", *BANDS]), *lines, ""]))
    return [f"{number}.csv" for number in range(files)], [number // 10 for number in range(files)]


def text(rows):
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = {}
    while len(words) < 20_000:
        words["".join(rng.choice(letters, rng.integers(3, 10)))] = None
    vocabulary = np.array(list(words), object)
    chosen = vocabulary[rng.integers(0, len(vocabulary), (rows, 20))]
    return list(words), [" ".join(row).capitalize() + "." for row in chosen]
