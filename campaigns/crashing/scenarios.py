"""The jobs that get interrupted: a way of writing, a layout, and what was there before."""

import warnings
from typing import Any, NamedTuple

import numpy as np

import tfrio

OLD, NEW = 1, 2


def columns(version, rows):
    # Different counts, or resume could not tell a job that left no trace from the older one.
    rows += 7 * (version == OLD)
    values = np.random.default_rng(version).integers(0, 50, (rows, 40)).astype(np.float32)
    ids = np.arange(rows)
    return {"id": ids + version * 10**6, "x": values, "day": ids % 2 + version}


def _pieces(data):
    step = len(data["id"]) // 9
    return [
        tfrio.Batch({name: column[start : start + step] for name, column in data.items()})
        for start in range(0, len(data["id"]), step)
    ]


def by_columns(data, path, **options):
    tfrio.write(data, path, **options)


def by_stream(data, path, **options):
    tfrio.write(iter(_pieces(data)), path, **options)


def by_map(data, path, **options):
    pieces = _pieces(data)
    tfrio.write_map(lambda n: pieces[n], range(len(pieces)), path, executor="thread", **options)


def by_writer(data, path, **options):
    with tfrio.Writer(path, **options) as writer:
        for piece in _pieces(data):
            writer.write_batch(piece)


def by_delete(_, path, where=None, append_id=None, **options):
    tfrio.delete(path, where=where, append_id=append_id, workers=options.get("workers"))


def by_compact(_, path, **options):
    tfrio.compact(path, workers=options.get("workers"))


class Scenario(NamedTuple):
    name: str
    writer: Any
    path: str
    new: dict
    old: dict | None = None

    @property
    def sets(self):
        return [self.path.format(split=name) for name in (PARTS if "split" in self.new else [""])]

    @property
    def appends(self):
        return self.new.get("mode") == "append"

    @property
    def changes(self):
        """Whether it swaps some of a set's shards. Its manifests then differ from run to run."""
        return self.new.get("mode") == "replace" or self.writer in (by_delete, by_compact)

    @property
    def again(self):
        """The options that finish an interrupted job."""
        return {} if self.changes else {"mode": "append" if self.appends else "resume"}

    @property
    def glob(self):
        is_partitioned = "partition_by" in self.new or "partition_by" in (self.old or {})
        return "**/*.tfrecord*" if is_partitioned else "*.tfrecord*"

    def write(self, folder, version, rows, **more):
        options = self.new if version == NEW else self.old
        options = {"mode": "error" if self.old is None else "overwrite", **options, **more}
        if "max_shard_records" in options:
            options["max_shard_records"] = int(options["max_shard_records"] * rows)
        writer = self.writer if version == NEW else by_columns
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an append adds files")
            if self.changes and version == OLD and "append_id" in self.new:
                writer(columns(0, rows), f"{folder}/{self.path}", **options)
                options |= APPEND
            writer(columns(version, rows), f"{folder}/{self.path}", progress=False, **options)


PLAIN, GZIP, SPLIT = "data.tfrecord", "data.tfrecord.gz", "{split}/data.tfrecord"
COUNTED = {"shards": 3}
ROLLING = {"max_shard_records": 0.4}  # of the rows
PARTS = {"train": 0.7, "test": 0.3}
SPLITS = {"split": PARTS, "sidecar": ["id"]}
KEYED = SPLITS | {"split": tfrio.Split(PARTS, by="id")}  # so that a repeat deals the rows alike
APPEND = {"mode": "append", "append_id": "today"}
DAYS = {"partition_by": "day"}
REPLACE = {"mode": "replace"}
SOME = {"where": "id > 1000020 and day == 2"}
SHUFFLE = {"shuffle": True}
NAMED = {"sidecar": ["id"], "sidecar_name": "ids.parquet"}

SCENARIOS = [
    Scenario("file", by_columns, PLAIN, {}),
    Scenario("file over file", by_writer, GZIP, {"fsync": True}, {}),
    Scenario("file over shards", by_columns, PLAIN, {}, COUNTED | {"sidecar": ["id"]}),
    Scenario("counted shards", by_map, GZIP, COUNTED),
    Scenario("counted over counted", by_columns, PLAIN, COUNTED | {"fsync": True}, COUNTED),
    Scenario("counted over file", by_columns, PLAIN, COUNTED, {}),
    Scenario("rolling shards", by_writer, PLAIN, ROLLING),
    Scenario("rolling over more", by_stream, PLAIN, ROLLING, {"max_shard_records": 0.22}),
    Scenario("no manifest over rolling", by_columns, PLAIN, ROLLING | {"manifest": False}, ROLLING),
    Scenario("splits", by_stream, SPLIT, SPLITS | ROLLING),
    Scenario("splits over splits", by_columns, SPLIT, SPLITS | {"shards": 2}, SPLITS | ROLLING),
    Scenario("split files over split files", by_map, SPLIT, SPLITS | {"fsync": True}, SPLITS),
    Scenario("named sidecars", by_columns, PLAIN, NAMED | {"shards": 2}, NAMED | COUNTED),
    Scenario("first append", by_writer, PLAIN, APPEND | ROLLING),
    Scenario("append to file", by_map, GZIP, APPEND | COUNTED | {"fsync": True}, {}),
    Scenario("append to splits", by_stream, SPLIT, APPEND | SPLITS | ROLLING, SPLITS),
    Scenario("append to partitions", by_columns, PLAIN, APPEND | DAYS | NAMED, DAYS | NAMED),
    Scenario("partitions", by_stream, SPLIT, DAYS | SPLITS),
    Scenario("partitions over partitions", by_columns, GZIP, DAYS | {"fsync": True}, DAYS),
    Scenario("partitions over file", by_writer, PLAIN, DAYS | ROLLING, {}),
    Scenario("shuffle over shards", by_stream, PLAIN, SHUFFLE | {"shards": 2}, COUNTED),
    Scenario("shuffled append", by_columns, PLAIN, SHUFFLE | APPEND, ROLLING),
    Scenario("replace partitions", by_columns, GZIP, REPLACE | DAYS | ROLLING, DAYS | NAMED),
    Scenario("replace where", by_writer, PLAIN, REPLACE | {"where": "day >= 2"}, COUNTED),
    Scenario("replace an append", by_map, SPLIT, APPEND | REPLACE | KEYED, KEYED),
    Scenario("delete records", by_delete, GZIP, SOME, COUNTED | NAMED),
    Scenario("delete a partition", by_delete, PLAIN, {"where": "day == 1"}, DAYS | NAMED),
    Scenario("delete from splits", by_delete, SPLIT, SOME | SPLITS, SPLITS | ROLLING),
    Scenario("delete an append", by_delete, PLAIN, {"append_id": "today"}, {}),
    Scenario("delete everything", by_delete, PLAIN, {"where": "day > 0"} | DAYS, DAYS),
    Scenario("compact", by_compact, GZIP, DAYS, DAYS | {"max_shard_records": 0.2}),
    Scenario("compact splits", by_compact, SPLIT, SPLITS, SPLITS | {"shards": 3}),
]
