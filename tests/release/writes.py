"""The writing calls that are pinned. Paths are relative, since a job's identity may hold them."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
from release.common import FixedStore, digest, scatter
from support import plain

import tfrio
from tfrio import Feature

NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905


def _numbers():
    return {dtype: np.array([0, 1, 100]).astype(dtype) for dtype in NUMBERS} | {
        "extremes": np.array([-(2**63), -1, 2**63 - 1]),
        "special": np.array([np.nan, -np.inf, -0.0], "float32"),
        "matrix": np.arange(18, dtype="float32").reshape(3, 2, 3) / 4,
    }


def _table():
    moments = [datetime.datetime(2024, 2, 29, 12), None, datetime.datetime(1960, 1, 1)]
    return pa.table(
        {
            "text": ["naïve", None, ""],
            "bytes": [b"\xff\x00", b"", None],
            "gaps": [1, None, 3],
            "lists": [[1, 2], [], None],
            "words": [["a"], ["b", "c"], []],
            "struct": [{"x": 1, "y": "a"}, {"x": 2, "y": None}, None],
            "moment": pa.array(moments, pa.timestamp("us", "UTC")),
            "day": [datetime.date(2024, 2, 29), datetime.date(1960, 1, 1), None],
            "duration": pa.array([1, None, -5], pa.duration("ms")),
            "price": [decimal.Decimal("1.50"), None, decimal.Decimal("-2.25")],
            "category": pa.array(["a", "b", "a"]).dictionary_encode(),
        }
    )


def _encodings(path):
    values = np.arange(12).reshape(3, 2, 2) / 8
    data = {"raw": values, "tensor": values, "complex": values * 1j, "filled": [1, None, 3]}
    schema = {
        "raw": "raw",
        "tensor": "tensor",
        "complex": Feature(encoding="raw"),
        "filled": Feature("int32", default=-1),
    }
    return tfrio.write(data, path, schema=schema)


def _sequences(path):
    rows = [{"id": n, "steps": [[1.5] * (k + 1) for k in range(n + 1)]} for n in range(3)]
    return tfrio.write(rows, path, schema={"steps": Feature(sequence=True)})


SETS = {
    "numbers": lambda path: tfrio.write(_numbers(), path, shards=2),
    "table": lambda path: tfrio.write(_table(), path, schema={"price": "string"}),
    "encodings": _encodings,
    "sequences": _sequences,
    "rolled": lambda path: tfrio.write(
        ({"id": n, "text": "x" * n} for n in range(30)), path, max_shard_bytes=700
    ),
}


def describe(path):
    """A set's schema and values, as JSON."""
    dataset = tfrio.read(path)
    return {
        "files": [Path(file).name for file in dataset.files],
        "length": len(dataset),
        "schema": {name: feature_fields(feature) for name, feature in dataset.schema.items()},
        "records": [repr(plain(record)) for record in dataset],
    }


def feature_fields(feature):
    names = ("dtype", "shape", "encoding", "sequence", "default", "nullable")
    return repr([plain(getattr(feature, name)) for name in names])


def shard_digests(result):
    return {Path(file).name: digest(Path(file).read_bytes()) for file in result.files}


# Each job stores `run` in its records, which shows whether a shard was kept or written again.
ROWS = 60


def _columns(run):
    return {
        "id": np.arange(ROWS, dtype="int64"),
        "run": np.full(ROWS, run, "int32"),
        "word": [f"w{n % 3}" for n in range(ROWS)],
    }


def _sharded(run, **options):
    return tfrio.write(_columns(run), "out/data.tfrecord", shards=4, **options)


def _with_options(run, **options):
    return tfrio.write(
        pa.table(_columns(run) | {"note": ["n"] * ROWS, "unused": [0.5] * ROWS}),
        "out/data.tfrecord.gz",
        transform={"word": tfrio.StringLookup(vocabulary=["w0", "w1"]), "id": lambda ids: ids},
        columns=["id", "run", "word"],
        schema={"id": Feature("int32", (), default=0)},
        sidecar="note",
        compression_level=1,
        shards=4,
        **options,
    )


def _stream(run, **options):
    rows = ({"id": n, "run": run, "list": [0.5] * (n % 3)} for n in range(ROWS))
    return tfrio.write(rows, "out/data.tfrecord", max_shard_records=16, **options)


def _split(run, **options):
    split = tfrio.Split({"train": 0.6, "test": 0.4}, by="id", seed=3)
    return tfrio.write(_columns(run), "out/{split}.tfrecord", split=split, shards=3, **options)


def _mapped(run, **options):
    def record(number):
        return {"id": number, "run": run}

    return tfrio.write_map(
        record, range(ROWS), "out/data.tfrecord", executor="thread", shards=4, **options
    )


def _groups(run, csv=None, **options):
    Path("in").mkdir(exist_ok=True)
    uris = [f"in/{number}.csv" for number in range(16)]
    for number, uri in enumerate(uris):
        rows = "".join(f"{run},{row}.5\n" for row in range(1 + number % 3))
        Path(uri).write_text("run,level\n" + rows)
    listing = {"id": [n // 2 for n in range(16)], "crop": ["rye"] * 16, "uri": uris}
    return tfrio.write_groups(
        listing,
        "out/data.tfrecord",
        by="id",
        series=["run", "level"],
        context="crop",
        csv=csv,
        shards=4,
        **options,
    )


def _converted(run, **options):
    rows = "".join(f"{n},{run},w{n},2024-01-02,{n}.5\n" for n in range(ROWS))
    url = FixedStore.holding("table.csv", f"id,run,word,day,level\n{rows}".encode())
    return tfrio.convert(url, "out/data.tfrecord", max_shard_records=16, **options)


JOBS = {
    "sharded": _sharded,
    "options": _with_options,
    "stream": _stream,
    "split": _split,
    "map": _mapped,
    "groups": _groups,
    "groups_csv": lambda run, **options: _groups(run, tfrio.CsvOptions(delimiter=","), **options),
    "convert": _converted,
}
COMMITS = ["sharded", "options", "split"]


def outcome(result):
    """What a job left in its folder: the visible files, and the records with the run of each."""
    visible = [path for path in Path("out").rglob("*") if "_tfrio" not in path.parts]
    dataset = tfrio.read(result.files)
    return {
        "files": sorted(path.as_posix() for path in visible),
        "count": result.num_records,
        "runs": "".join(str(np.ravel(record["run"])[0]) for record in dataset),
        "records": digest([record.hex() for record in dataset.serialized()]),
        "schema": {name: feature_fields(feature) for name, feature in dataset.schema.items()},
    }


def split_members(folder):
    """Which records go to which split, for each kind of key."""
    numbers = [scatter(n, 10**6) - 500_000 for n in range(300)]
    table = pa.table(
        {
            "id": range(300),
            "integer": numbers,
            "float": [n / 4 for n in numbers],
            "text": [f"é{n}" for n in numbers],
            "bytes": [b"\xff%d" % n for n in numbers],
            "bool": [n % 2 == 0 for n in numbers],
            "time": pa.array(numbers, pa.timestamp("s")),
            "decimal": [decimal.Decimal(n) / 100 for n in numbers],
            "nulls": [n if n % 3 else None for n in numbers],
        }
    )
    found = {}
    for by in [None, *table.column_names[1:], ["text", "integer"]]:
        split = tfrio.Split({"a": 0.5, "b": 0.3, "c": 0.2}, by=by, seed=len(found))
        path = f"{folder}/{len(found)}/{{split}}.tfrecord"
        result = tfrio.write(table, path, split=split, columns="id")
        parts = [tfrio.read(part.files, columns="id") for part in result.splits.values()]
        found[str(by)] = digest([part.to_numpy()["id"].tolist() for part in parts])
    return found
