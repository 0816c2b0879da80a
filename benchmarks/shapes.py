"""What people really store: click tables, token rows and images; gzip; single records."""

import os
import subprocess
import sys

import bare
import data
import numpy as np
from harness import BARE, NAME, Side, row
from isal import igzip, isal_zlib
from reading import BATCH, drain, written
from writing import plain_write

import tfrio


def tf_batches(files, spec, size, compression="", shuffle=0, then=lambda batch: batch):
    import tensorflow as tf

    reads = None if isinstance(files, str) else tf.data.AUTOTUNE
    records = tf.data.TFRecordDataset(files, compression, 8 << 20, num_parallel_reads=reads)
    batches = (records.shuffle(shuffle) if shuffle else records).batch(size)
    parsed = batches.map(lambda b: then(tf.io.parse_example(b, spec)), tf.data.AUTOTUNE)
    return parsed.prefetch(tf.data.AUTOTUNE)


def click_spec(table):
    """With defaults, since dense tensors are tf.data's fastest form."""
    import tensorflow as tf

    text, number = tf.io.FixedLenFeature([], tf.string, ""), tf.io.FixedLenFeature([], tf.int64, 0)
    return {name: text if name[0] == "C" else number for name in table.column_names}


def with_defaults(path, table):
    schema = {n: tfrio.Feature(default="" if n[0] == "C" else 0) for n in table.column_names}
    return tfrio.read(path, schema=schema)


def assert_same_batches(theirs, ours, count=3):
    for _, expected, found in zip(range(count), theirs, ours):
        for name, value in expected.items():
            got = found[name]
            if np.ma.isMaskedArray(got):
                got = got.filled("" if got.dtype == object else 0)
            got = np.asarray(got)
            if got.dtype == object:
                got = np.array([s.encode() if isinstance(s, str) else s for s in got], object)
            assert np.array_equal(value.numpy(), got), name


@row
def clicks(bench):
    import pyarrow.parquet as pq

    table = data.clicks(bench.size(1_000_000))
    path, parquet, spec = written(bench, table), bench.folder / "clicks.parquet", click_spec(table)
    pq.write_table(table, parquet)

    def theirs():
        return tf_batches(str(path), spec, BATCH)

    def to_tensorflow():
        return with_defaults(path, table).batches(BATCH).to_tensorflow()

    if not bench.alone:
        import pyarrow as pa

        assert_same_batches(theirs(), tfrio.read(path).batches(BATCH))
        assert_same_batches(theirs(), to_tensorflow())
        assert tfrio.read(path).to_arrow().equals(table)
        assert pa.Table.from_batches(tfrio.read(path).batches(BATCH, format="arrow")).equals(table)
    forms = {
        "NumPy": (lambda: tfrio.read(path).batches(BATCH), 3),
        "Arrow": (lambda: tfrio.read(path).batches(BATCH, format="arrow"), 8),
        "to_tensorflow": (to_tensorflow, 1),
    }
    sides = [
        Side(f"tfrio {form}", lambda _, m=make: drain(m())) for form, (make, _) in forms.items()
    ]
    peer = Side("tuned tf.data", lambda _: drain(theirs()))
    times = bench.time(peer, bare.strings(table, BATCH), *sides)
    for form, (_, target) in forms.items():
        own = {name: time for name, time in times.items() if name != BARE or form == "NumPy"}
        own["tfrio"] = times[f"tfrio {form}"]
        bench.faster(f"read clicks, {form}", own, "tuned tf.data", target)
    times = bench.time(
        Side("Parquet", lambda _: pq.read_table(parquet).num_rows),
        bare.whole_table(path, table.nbytes),
        Side("tfrio", lambda _: tfrio.read(path).to_arrow().num_rows),
    )
    bench.faster("read clicks, to_arrow", times, "Parquet", 0.8)
    times = bench.time(
        Side("Parquet", lambda folder: pq.write_table(table, folder / NAME)),
        Side(BARE, plain_write(path.stat().st_size).run),
        Side("tfrio", lambda folder: tfrio.write(table, bench.output(folder))),
    )
    bench.faster("write clicks", times, "Parquet", 3)


READ_TOKENS = """
import sys, time, tfrio
for line in sys.stdin:
    start = time.perf_counter()
    for batch in tfrio.read(sys.argv[1]).batches(32):
        pass
    print(time.perf_counter() - start, flush=True)
"""


@row
def tokens(bench):
    import tensorflow as tf

    ids = data.tokens(bench.size(50_000))
    path, spec = (
        written(bench, {"ids": ids}),
        {"ids": tf.io.FixedLenFeature([data.CONTEXT], tf.int64)},
    )
    assert np.array_equal(tfrio.read(path).to_numpy()["ids"], ids)
    if not bench.alone:
        assert_same_batches(tf_batches(str(path), spec, 32), tfrio.read(path).batches(32))
    # The instruction set is chosen on import, so the limited one needs a process of its own.
    command, pipes = [sys.executable, "-c", READ_TOKENS, path], [subprocess.PIPE] * 2
    environment = os.environ | {"TFRIO_SIMD": "avx2"}
    with subprocess.Popen(command, -1, None, *pipes, text=True, env=environment) as child:

        def with_avx2(_):
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        times = bench.time(
            Side("tuned tf.data", lambda _: drain(tf_batches(str(path), spec, 32))),
            Side("tfrio", lambda _: drain(tfrio.read(path).batches(32))),
            Side("tfrio with AVX2", with_avx2),
        )
    bench.faster("read tokens", times, "tuned tf.data", 8)
    limited = times | {"tfrio": times["tfrio with AVX2"]}
    bench.faster("read tokens, AVX2 alone", limited, "tuned tf.data", 5)
    ours = Side("tfrio", lambda folder: tfrio.write({"ids": ids}, bench.output(folder)))
    size = path.stat().st_size
    times = bench.time(plain_write(size), bare.write(ids, size), ours)
    bench.within("write tokens", times, "plain write", 2.5)


def image_files(bench, count):
    columns = data.images(bench.size(count, 8))
    path = bench.folder / "images" / "images.tfrecord"
    return columns, tfrio.write(columns, path, shards=8, mode="overwrite").files


def image_spec():
    import tensorflow as tf

    return {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }


@row
def images(bench):
    columns, files = image_files(bench, 5000)

    def theirs():
        return tf_batches(files, image_spec(), 128, shuffle=300)

    def ours():
        return tfrio.read(files).batches(128, shuffle=True)

    for batches in () if bench.alone else (theirs().as_numpy_iterator(), ours()):
        found = {int(n): image for b in batches for n, image in zip(b["label"], b["image"])}
        assert found == dict(enumerate(columns["image"]))
        del found
    times = bench.time(
        Side("tuned tf.data", lambda _: drain(theirs())), Side("tfrio", lambda _: drain(ours()))
    )
    bench.faster("read images, shuffled", times, "tuned tf.data", 2.5)


@row
def read_gzip(bench):
    path = bench.folder / "array.tfrecord.gz"
    tfrio.write(data.sliced(data.array(bench.size(1_000_000))), path, mode="overwrite")
    spec = tfrio.read(path).schema.tf_features()

    def theirs():
        return tf_batches(str(path), spec, BATCH, "GZIP")

    blocks = []
    if not bench.alone:
        assert_same_batches(theirs(), tfrio.read(path).batches(BATCH), count=1000)
        with igzip.open(path) as file:
            blocks = [isal_zlib.compress(b, 2, -15) for b in iter(lambda: file.read(1 << 20), b"")]
    times = bench.time(
        Side("tuned tf.data", lambda _: drain(theirs())),
        bare.inflate(blocks, -15),
        Side("tfrio", lambda _: drain(tfrio.read(path).batches(BATCH))),
    )
    bench.faster("read array, gzip", times, "tuned tf.data", 4.5)


@row
def one_record(bench):
    from tensorflow.core.example.example_pb2 import Example

    count = bench.size(1_000_000)
    path = written(bench, data.sliced(data.array(count)))
    ds, size = tfrio.read(path), path.stat().st_size // count
    wanted = np.random.default_rng(0).integers(0, count, bench.size(20_000)).tolist()

    def by_hand(_):
        descriptor = os.open(path, os.O_RDONLY)
        for index in wanted:
            features = Example.FromString(
                os.pread(descriptor, size - 16, index * size + 12)
            ).features
            record = {
                n: np.array(f.float_list.value, np.float32) for n, f in features.feature.items()
            }
        os.close(descriptor)
        return record

    def ours(_):
        for index in wanted:
            record = ds[index]
        return record

    def check(_, folder, record):
        assert all(np.array_equal(np.ravel(v), np.ravel(record[n])) for n, v in ours(0).items())

    times = bench.time(Side("pread and protobuf", by_hand), Side("tfrio", ours), check=check)
    bench.faster("ds[i]", times, "pread and protobuf", 1)
