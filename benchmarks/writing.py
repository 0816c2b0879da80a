"""Writing arrays, tables and records."""

import compileall
import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import bare
import data
import numpy as np
from harness import NAME, Side, row

import tfrio


def plain_write(size):
    content = functools.cache(lambda: memoryview(np.random.default_rng(0).bytes(size)))

    def run(folder):
        with open(folder / NAME, "wb", buffering=0) as file:
            for start in range(0, size, 1 << 20):
                file.write(content()[start : start + (1 << 20)])

    return Side("plain write", run)


def tf_example(record):
    import tensorflow as tf

    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        values = np.atleast_1d(value).tolist()  # several times faster than passing the array
        if value.dtype.kind == "f":
            return tf.train.Feature(float_list=tf.train.FloatList(value=values))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    features = {name: feature(value) for name, value in record.items()}
    return tf.train.Example(features=tf.train.Features(feature=features))


def tf_loop(columns, fraction):
    import tensorflow as tf

    total = len(next(iter(columns.values())))
    rows = max(1, int(total * fraction))

    def run(folder):
        with tf.io.TFRecordWriter(str(folder / NAME)) as writer:
            for index in range(rows):
                record = {name: values[index] for name, values in columns.items()}
                writer.write(tf_example(record).SerializeToString())

    def run_array(folder):
        """The loop's best form: one expression, with nothing to decide for each value."""
        Example, Features = tf.train.Example, tf.train.Features
        Feature, Floats = tf.train.Feature, tf.train.FloatList
        with tf.io.TFRecordWriter(str(folder / NAME)) as writer:
            for x, y, z in zip(*(values[:rows].tolist() for values in columns.values())):
                features = {
                    "X": Feature(float_list=Floats(value=x)),
                    "Y": Feature(float_list=Floats(value=y)),
                    "Z": Feature(float_list=Floats(value=[z])),
                }
                writer.write(Example(features=Features(feature=features)).SerializeToString())

    return Side("the TF loop", run_array if list(columns) == ["X", "Y", "Z"] else run, rows / total)


@contextlib.contextmanager
def tfx_bsl(bench, workload, rows):
    """No side, unless TFX_BSL_PYTHON names the Python of an environment that has it."""
    python = os.environ.get("TFX_BSL_PYTHON")
    if not python or bench.alone:
        yield []
        return
    command = [python, str(Path(__file__).with_name("tfx_peer.py")), workload, str(rows)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as peer:

        def run(folder):
            print(folder / NAME, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield [Side("tfx-bsl", run)]


def holds(columns):
    """A check that a side wrote these columns, or their first rows if it ran on a fraction."""

    def check(side, folder, _):
        if side != "plain write":
            start = 0
            for batch in tfrio.read(folder, manifest=False).batches(100_000):
                count = len(next(iter(batch.values())))
                for name, values in columns.items():
                    expected = values[start : start + count].astype(batch[name].dtype)
                    assert np.array_equal(batch[name], expected), (side, name)
                start += count
            assert start == len(values) or "TF" in side, side

    return check


def _write_columns(bench, workload, columns, values=None):
    ours = Side("tfrio", lambda folder: tfrio.write(columns, bench.output(folder)))
    size = ours.run(bench.fresh()).num_bytes
    with tfx_bsl(bench, workload, len(columns[next(iter(columns))])) as peer:
        loop = tf_loop(columns, 0.03 / max(bench.scale, 1))
        limits = [plain_write(size), *([] if values is None else [bare.write(values, size)])]
        return bench.time(loop, *peer, *limits, ours, check=holds(columns))


@row
def write_array(bench):
    values = data.array(bench.size(1_000_000))
    times = _write_columns(bench, "array", data.sliced(values), values)
    bench.faster("write array", times, "the TF loop", 150)
    if "tfx-bsl" in times:
        bench.faster("write array", times, "tfx-bsl", 12)
    bench.within("write array", times, "plain write", 1.4)


@row
def write_mixed(bench):
    times = _write_columns(bench, "mixed", data.mixed(bench.size(1_000_000)))
    bench.faster("write mixed", times, "the TF loop", None)
    if "tfx-bsl" in times:
        bench.faster("write mixed", times, "tfx-bsl", 10)


@row
def write_blobs(bench):
    count = bench.size(2000)
    tensors = np.random.default_rng(0).random((count, *data.BLOB_SHAPE))
    columns = {"MFCC": tensors, "name": [f"clip-{item}.wav" for item in range(count)]}

    def check(side, folder, _):
        if side == "tfrio":
            ds = tfrio.read(folder)
            assert all(np.array_equal(r["MFCC"], t) for r, t in zip(ds, tensors, strict=True))

    ours = Side(
        "tfrio", lambda folder: tfrio.write(columns, bench.output(folder), schema={"MFCC": "raw"})
    )
    times = bench.time(plain_write(ours.run(bench.fresh()).num_bytes), ours, check=check)
    bench.within("write blobs", times, "plain write", 1.5)


@row
def write_gzip(bench):
    import tensorflow as tf

    columns = data.sliced(data.array(bench.size(1_000_000)))
    total = len(columns["Z"])
    rows = max(1, int(total * 0.1 / max(bench.scale, 1)))
    records = tfrio.encode({name: values[:rows] for name, values in columns.items()}).to_pylist()
    sizes = {}

    def theirs(folder):
        with tf.io.TFRecordWriter(str(folder / NAME), "GZIP") as writer:
            for record in records:
                writer.write(record)

    def check(side, folder, result):
        holds(columns)(side, folder, result)
        sizes[side] = (folder / NAME).stat().st_size / (total if side == "tfrio" else rows)

    ours = Side(
        "tfrio", lambda folder: tfrio.write(columns, bench.output(folder), compression="gzip")
    )
    times = bench.time(Side("TF's writer", theirs, rows / total), ours, check=check)
    bench.faster("write array, gzip", times, "TF's writer", 12)
    if not bench.alone:
        ratio = sizes["tfrio"] / sizes["TF's writer"]
        bench.report(
            "write array, gzip", f"{ratio:.3f}x the size of TensorFlow's", ratio, most=1.05
        )


@row
def writer(bench):
    columns = data.sliced(data.array(bench.size(1_000_000)))
    x, y, z = columns.values()

    def ours(folder):
        with tfrio.Writer(bench.output(folder)) as writer:
            for index in range(len(z)):
                writer.write({"X": x[index], "Y": y[index], "Z": z[index]})

    loop = tf_loop(columns, 0.03 / max(bench.scale, 1))
    times = bench.time(loop, Side("tfrio", ours), check=holds(columns))
    bench.faster("Writer.write(dict)", times, "the TF loop", 8)


@row
def new_process(bench):
    def python(code):
        return lambda folder: subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)

    # As installing does, and as NumPy is. A checkout may be set not to keep bytecode.
    compileall.compile_dir(Path(tfrio.__file__).parent, quiet=1)
    job = "import numpy, tfrio; tfrio.write({'x': numpy.ones((10, 3))}, 'a.tfrecord')"
    times = bench.time(Side("importing NumPy", python("import numpy")), Side("tfrio", python(job)))
    bench.within("a new process", times, "importing NumPy", 2)
