"""The workloads, all seeded."""

import io
import math

import numpy as np

BLOB_SHAPE = (15, 28, 60, 1)
BANDS = [f"B{number}" for number in range(10)]
VOCABULARY, CONTEXT = 150_000, 2048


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


def fields(folder, files, delimiter=",", quote=""):
    """Writes the CSV files, and returns their names and groups."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(files):
        values = rng.integers(0, 10_000, (rng.integers(40, 81), len(BANDS)))
        days = np.datetime64("2024-01-01") + np.arange(len(values))
        rows = [["date", *BANDS], *([day, *row] for day, row in zip(days, values.tolist()))]
        lines = [delimiter.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]
        (folder / f"{number}.csv").write_text("\n".join([*lines, ""]))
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


def clicks(rows):
    """An Arrow table like Criteo's: a label, 13 counts and 26 hashed categories, with nulls."""
    import pyarrow as pa

    rng = np.random.default_rng(0)

    def nulls():
        return rng.random(rows) < rng.choice([0, 0.01, 0.1, 0.3])

    columns = {"label": pa.array((rng.random(rows) < 0.25).astype(np.int64))}
    for number in range(1, 14):
        counts = rng.lognormal(rng.uniform(0, 6), 1.5, rows).astype(np.int64)
        columns[f"I{number}"] = pa.array(counts, mask=nulls())
    for number in range(1, 27):
        distinct = int(10 ** rng.uniform(1, 6))
        words = np.frombuffer(rng.bytes(4 * distinct).hex().encode(), "S8")
        chosen = words[zipf(rng, distinct, rows)]
        columns[f"C{number}"] = pa.array(chosen, pa.binary(8), mask=nulls()).cast(pa.string())
    return pa.table(columns)


def zipf(rng, limit, size):
    """Numbers below `limit`, each about as likely as the inverse of its rank."""
    ranks = np.exp(rng.random(size, np.float32) * math.log(limit))
    return np.minimum(ranks, limit).astype(np.int32) - 1


def tokens(rows):
    return zipf(np.random.default_rng(0), VOCABULARY, (rows, CONTEXT))


def documents(rows, longest=4000):
    """Rows of 10 to `longest` of the same ids."""
    import tfrio

    rng = np.random.default_rng(0)
    splits = np.concatenate([[0], rng.integers(10, longest + 1, rows).cumsum()])
    return tfrio.Ragged(zipf(rng, VOCABULARY, splits[-1]), splits)


def images(count):
    """JPEG files of 500 x 375 and about 110 KB. At most 250 are distinct, as each takes a while."""
    from PIL import Image

    def noise(rng, scale):
        small = rng.integers(0, 256, (375 // scale, 500 // scale, 3), np.uint8)
        return np.asarray(Image.fromarray(small).resize((500, 375), Image.BILINEAR)) / 255

    rng, distinct = np.random.default_rng(0), []
    for _ in range(min(count, 250)):
        pixels = sum(noise(rng, scale) * (31 + 1.5 * scale) for scale in (64, 16, 4, 1))
        file = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=95)
        distinct.append(file.getvalue())
    return {
        "image": [distinct[number % len(distinct)] for number in range(count)],
        "label": np.arange(count),
    }
