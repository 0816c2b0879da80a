"""The sets, loaders and objects that release 0.2.0 is pinned on."""

import shutil
from pathlib import Path

import numpy as np
from release.common import digest, scatter
from release.loaders import framed
from support import example, ints, plain

import tfrio
from tfrio import Feature

FIXTURES = Path(__file__).parent / "fixtures"
SPLIT = tfrio.Split({"train": 0.7, "test": 0.3}, by="user", seed=4)

# Sets


def day(number, rows=12):
    ids = range(100 * number, 100 * number + rows)
    return {
        "id": list(ids),
        "day": [number] * rows,
        "user": [scatter(n, 9) for n in ids],
        "label": [n % 2 for n in ids],
        "note": [f"note {n}" for n in ids],
    }


LABELS = {"label": Feature("int64", class_names=["cat", "dog"])}
LAYOUTS = {
    "appended": {"schema": LABELS},
    "partitioned": {"partition_by": "day", "sidecar": "note", "compression": "gzip"},
    "sidecars": {"sidecar": "note", "sidecar_name": "ids/{shard}.parquet", "max_shard_records": 5},
    "split": {"split": SPLIT},
}


def path_of(folder, layout):
    return f"{folder}/{'{split}' if layout == 'split' else 'data'}.tfrecord"


def sets_of(folder, layout):
    path = path_of(folder, layout)
    return [path.format(split=name) for name in SPLIT.fractions] if layout == "split" else [path]


def append(folder, layout, number):
    options = {"mode": "append", "append_id": f"day {number}", **LAYOUTS[layout]}
    return tfrio.write(day(number), path_of(folder, layout), **options)


def contents(folder, layout):
    """The records, class names and sidecar rows of each set."""
    found = []
    for dataset in map(tfrio.read, sets_of(folder, layout)):
        names = dataset.schema["label"].class_names
        notes = dataset.sidecar().to_pylist() if "sidecar" in LAYOUTS[layout] else None
        found.append([plain(dataset.to_numpy()), names and list(names), notes])
    return found


def write_large(path):
    """A set that is large enough for a block table or a cell table."""
    rows = {"id": range(700), "text": ["x" * scatter(n, 9000) for n in range(700)]}
    return tfrio.write(rows, path)


# Loaders


def documents(count, first):
    """Each token is unique, so a repeated or lost one shows."""
    for number in range(first, first + count):
        tokens = [1 + 64 * number + n for n in range(1 + scatter(number, 40))]
        yield {"id": number, "day": number // 150 % 4, "tokens": tokens}


def write_sources(folder):
    tfrio.write(documents(600, 0), folder / "a/data.tfrecord", max_shard_records=170)
    tfrio.write(documents(200, 1000), folder / "b/data.tfrecord.gz")
    tfrio.write(documents(400, 2000), folder / "c/data.tfrecord", partition_by="day")
    tfrio.write(documents(90, 3000), folder / "d/data.tfrecord", mode="append")
    tfrio.write(documents(70, 3100), folder / "d/data.tfrecord", mode="append")


def copy_sources(folder):
    """Add a set with no manifest, which has more cells than a rank has and fills several pools."""
    shutil.copytree(FIXTURES / "sources", folder, dirs_exist_ok=True)
    (folder / "e").mkdir()
    padding = example(padding=ints(*[1] * 900))
    records = (
        example(id=ints(row["id"]), tokens=ints(*row["tokens"])) + padding
        for row in documents(3000, 5000)
    )
    (folder / "e/data.tfrecord").write_bytes(framed(records))


def odd(batch):
    return batch["id"] % 2 == 1


def _field(name):
    import pyarrow.compute as pc

    return pc.field(name)


def _mix(read, **options):
    return tfrio.mix([read("a"), read("c")], **options)


BY_ID = tfrio.Split({"train": 0.8, "test": 0.2}, by="id", seed=1)
BY_POSITION = tfrio.Split({"train": 0.8, "test": 0.2}, seed=1)
PACK = {"pack": {"tokens": 50}}
# Each makes a loader from a function that opens a source, and from the options of an order.
LOADERS = {
    "records": lambda read, **o: read("a").batches(16, **o),
    "appended": lambda read, **o: read("d").batches(16, **o),
    "no manifest": lambda read, **o: read("e", columns="id").batches(100, **o),
    "expression": lambda read, **o: read("a").filter(_field("id") > 99).batches(16, **o),
    "isin": lambda read, **o: read("a").filter(_field("day").isin([1, 3])).batches(16, **o),
    "function": lambda read, **o: read("a").filter(odd, columns="id").batches(16, **o),
    "pruned": lambda read, **o: read("c").filter(_field("day") == 2).batches(8, **o),
    "sample": lambda read, **o: read("a").sample(0.5, seed=3).batches(16, **o),
    "sample, pruned": lambda read, **o: (
        read("c").sample(0.9).filter(_field("day") == 2).batches(8, **o)
    ),
    "select": lambda read, **o: read("a").select(np.arange(599, 0, -3)).batches(16, **o),
    "slice": lambda read, **o: read("a").select(range(50, 500)).batches(16, **o),
    "split by key": lambda read, **o: read("a").split(BY_ID)["train"].batches(16, **o),
    "split by position": lambda read, **o: read("a").split(BY_POSITION)["train"].batches(16, **o),
    "packed": lambda read, **o: read("a").batches(8, **PACK, **o),
    "packed, no manifest": lambda read, **o: read("e").batches(64, **PACK, **o),
    "best fit": lambda read, **o: read("a").batches(8, **PACK, packing="best_fit", **o),
    "best fit, no manifest": lambda read, **o: read("e").batches(
        64, **PACK, packing="best_fit", **o
    ),
    "bucketed": lambda read, **o: read("a").batches(2, bucket_by="tokens", pad="longest", **o),
    "mixed": lambda read, **o: _mix(read, weights=[3, 1]).batches(16, **o),
    "mixed, no weights": lambda read, **o: _mix(read).batches(16, **o),
    "mixed and packed": lambda read, **o: _mix(read, weights=[2, 1]).batches(8, **PACK, **o),
    "windows": lambda read, **o: read("a", columns="id").windows(4, 2, batch_size=16, **o),
    "along": lambda read, **o: read("a").windows(8, 3, batch_size=64, along="tokens", **o),
}
RANK = {"rank": 1, "world_size": 2}
ORDERS = {
    "in order": {},
    "shuffled": {"shuffle": True, "seed": 7, "epochs": 2},
    "shuffled rank": {"shuffle": True, **RANK},
    "global": {"shuffle": "global", "seed": 7, "epochs": 2},
    "global rank": {"shuffle": "global", **RANK},
    "endless": {"shuffle": True, "epochs": None},
}
CASES = {
    f"{name}: {order}": (make, options)
    for name, make in LOADERS.items()
    for order, options in ORDERS.items()
} | {
    "gzip: shuffled": (lambda read, **o: read("b").batches(16, **o), ORDERS["shuffled"]),
    "records: even": (LOADERS["records"], {"shuffle": True, "even": True, **RANK}),
    "records: global, even": (LOADERS["records"], {"shuffle": "global", "even": True, **RANK}),
}
ENDLESS_STEPS = 30


def loader(name, folder):
    make, options = CASES[name]
    if name.endswith("shuffled rank") and name.startswith(("packed", "best fit", "mixed")):
        options = {"even": False, **options}  # which was the default, and has to be stated now
    return make(lambda source, **o: tfrio.read(folder / source, **o), **options)


def items(batch):
    """The ids of the records or windows in a batch, or its tokens if they are packed or slide."""
    is_tokens = "id" not in batch or ("tokens" in batch and "tokens_length" not in batch)
    if is_tokens and isinstance(batch["tokens"], np.ndarray):
        return [token for token in batch["tokens"].ravel().tolist() if token]
    return batch["id"].ravel().tolist()


def summary(batches):
    """The count and a digest of the items of some batches, in whatever order they came."""
    found = sorted(item for batch in batches for item in batch)
    return [len(found), digest(found)]


# Objects


def values():
    schema = tfrio.Schema(
        {
            **LABELS,
            "when": Feature("datetime64[us, UTC]", (), nullable=True),
            "pixels": Feature("uint8", (None, 3), encoding="raw"),
            "steps": Feature("string", (), sequence=True),
            "pair": Feature("float32", (2,), default=[0.5, float("inf")]),
        }
    )
    return {"schema": schema, "feature": schema["label"]}


def hashers():
    return {"hashing": tfrio.Hashing(1000), "salted hashing": tfrio.Hashing(50, salt=[1, 2])}
