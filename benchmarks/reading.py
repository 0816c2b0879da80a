"""Reading, windows, and the command's work."""

from pathlib import Path

import bare
import data
import numpy as np
from harness import Side, row

import tfrio

BATCH = 4096


def tuned(path, spec, shuffle=False):
    import tensorflow as tf

    records = tf.data.TFRecordDataset(str(path), buffer_size=8 << 20)
    batches = (records.shuffle(10_000) if shuffle else records).batch(BATCH)
    parsed = batches.map(lambda b: tf.io.parse_example(b, spec), tf.data.AUTOTUNE)
    return parsed.prefetch(tf.data.AUTOTUNE)


def drain(batches):
    count = 0
    for _ in batches:
        count += 1
    return count


def read_bytes(path):
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def flat(value):
    return np.asarray(getattr(value, "values", value))


def compare(bench, path, ours, *others, shuffle=False):
    spec = tfrio.read(path).schema.tf_features()
    totals = []
    for batches in () if bench.alone else (tuned(path, spec, shuffle), ours()):
        # Exact sums of the values' bits, which do not depend on the order.
        sums = [[int(flat(b[name]).view("u4").sum(dtype="u8")) for name in spec] for b in batches]
        totals.append(np.sum(sums, axis=0).tolist() if shuffle else sums)
    assert bench.alone or totals[0] == totals[1]
    theirs = Side("tuned tf.data", lambda _: drain(tuned(path, spec, shuffle)))
    return bench.time(theirs, *others, Side("tfrio", lambda _: drain(ours())))


def written(bench, columns):
    path = bench.folder / "input.tfrecord"
    tfrio.write(columns, path, mode="overwrite")
    return path


@row
def read_array(bench):
    path = written(bench, data.sliced(data.array(bench.size(1_000_000))))
    times = compare(bench, path, lambda: tfrio.read(path).batches(BATCH), bare.in_order(path))
    bench.faster("read array", times, "tuned tf.data", 35)
    times = compare(
        bench, path, lambda: tfrio.read(path).batches(BATCH, shuffle=True), shuffle=True
    )
    bench.faster("read array, shuffled", times, "tuned tf.data", 5)
    times = bench.time(
        Side("the same in order", lambda _: drain(tfrio.read(path).batches(BATCH))),
        bare.shuffled(path, record_bytes=316, value_bytes=260),
        Side("tfrio", lambda _: drain(tfrio.read(path).batches(BATCH, shuffle=True))),
    )
    bench.within("read array, shuffled", times, "the same in order", 1.5)
    times = compare(bench, path, lambda: tfrio.read(path).batches(BATCH).to_tensorflow())
    bench.faster("read array, to_tensorflow", times, "tuned tf.data", 3)


@row
def read_mixed(bench):
    path = written(bench, data.mixed(bench.size(1_000_000)))
    times = compare(bench, path, lambda: tfrio.read(path).batches(BATCH))
    bench.faster("read mixed", times, "tuned tf.data", 10)


@row
def read_foreign(bench):
    import tensorflow as tf
    from writing import tf_example

    # Building Examples is slow, so a tenth of the rows are built, and written ten times.
    rng, rows = np.random.default_rng(1), bench.size(1_000_000, 10)
    columns = data.mixed(min(rows // 10, 100_000))
    records = []
    for index in range(len(columns["small"])):
        record = {name: columns[name][index] for name in rng.permutation(list(columns))}
        record["tokens"] = np.minimum(rng.zipf(1.2, rng.integers(1, 65)), 20_000)
        records.append(tf_example(record).SerializeToString())
    path = bench.folder / "foreign.tfrecord"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for index in range(rows):
            writer.write(records[index % len(records)])
    times = compare(bench, path, lambda: tfrio.read(path).batches(BATCH))
    bench.faster("read mixed, TF's own file", times, "tuned tf.data", 6)
    path.unlink()


@row
def windows(bench):
    import tensorflow as tf

    folder = bench.folder / "series"
    folder.mkdir()
    files = [str(folder / f"{number}.tfrecord.gz") for number in range(bench.size(200, 2))]
    for number, file in enumerate(files):
        with tf.io.TFRecordWriter(file, "GZIP") as writer:
            for record in tfrio.encode({"v": 1000 * number + np.arange(1000)}).to_pylist():
                writer.write(record)

    def values(file):
        spec = {"v": tf.io.FixedLenFeature([], tf.int64)}
        records = tf.data.TFRecordDataset(file, "GZIP").batch(1 << 20)
        return records.map(lambda batch: tf.io.parse_example(batch, spec)["v"])

    def framed(_):
        frames = tf.data.Dataset.from_tensor_slices(files).flat_map(values)
        frames = frames.map(lambda series: tf.signal.frame(series, 3, 1), tf.data.AUTOTUNE)
        return [b.numpy() for b in frames.unbatch().batch(256).prefetch(tf.data.AUTOTUNE)]

    few = files[: max(1, len(files) // 50)]

    def windowed(_):
        def of_file(file):
            return values(file).unbatch().window(3, 1, 1, True).flat_map(lambda w: w.batch(3))

        batches = tf.data.Dataset.from_tensor_slices(few).flat_map(of_file).batch(256)
        return [b.numpy() for b in batches.prefetch(tf.data.AUTOTUNE)]

    def ours(_):
        ds = tfrio.read(folder, schema={"v": tfrio.Feature("int64", ())})
        return [batch["v"] for batch in ds.windows(3, batch_size=256)]

    expected = np.concatenate(ours(None))

    def check(side, _, batches):
        rows = 998 * len(few if side == "window" else files)
        assert np.array_equal(np.concatenate(batches), expected[:rows]), side

    sides = [Side("window", windowed, len(few) / len(files)), Side("tf.signal.frame", framed)]
    limit = bare.inflate([Path(file).read_bytes() for file in files], 31)
    times = bench.time(*sides, limit, Side("tfrio", ours), check=check)
    bench.faster(
        "windows", times, min(("window", "tf.signal.frame"), key=lambda n: times.get(n, 0)), 6
    )


@row
def verify(bench):
    path = written(bench, data.sliced(data.array(bench.size(1_000_000))))

    assert tfrio.verify(path).ok
    times = bench.time(
        Side("reading its bytes", lambda _: read_bytes(path)),
        Side("tfrio", lambda _: tfrio.verify(path)),
    )
    bench.within("verify", times, "reading its bytes", 4)


@row
def convert(bench):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from writing import holds

    columns, path = data.mixed(bench.size(1_000_000)), bench.folder / "mixed.parquet"
    tokens = data.as_arrow({"tokens": columns["tokens"]})["tokens"].cast(pa.list_(pa.int64()))
    pq.write_table(pa.table({**columns, "tokens": tokens}), path)
    times = bench.time(
        Side("pyarrow reading it", lambda _: pq.read_table(path).num_rows),
        Side("tfrio", lambda folder: tfrio.convert(path, bench.output(folder))),
        check=lambda side, *rest: side == "tfrio" and holds(columns)(side, *rest),
    )
    bench.within("convert mixed from Parquet", times, "pyarrow reading it", 2)
