"""Where Python's own cost shows: single records, wide tables, and the interpreter lock."""

import shutil
import subprocess
import sys
from pathlib import Path

import data
import numpy as np
from harness import BARE, NAME, Side, row
from reading import BATCH

import tfrio


@row
def small_calls(bench):
    from tensorflow.core.example.example_pb2 import Example
    from tensorflow.core.example.feature_pb2 import Feature, Features, FloatList

    table, calls = data.sliced(data.array(1)), range(bench.size(5000))
    record = {name: values[0] for name, values in table.items()}

    def their_encode():
        features = {
            "X": Feature(float_list=FloatList(value=record["X"].tolist())),
            "Y": Feature(float_list=FloatList(value=record["Y"].tolist())),
            "Z": Feature(float_list=FloatList(value=[record["Z"]])),
        }
        return Example(features=Features(feature=features)).SerializeToString()

    def their_decode():
        features = Example.FromString(payload).features.feature
        return {name: np.array(f.float_list.value, np.float32) for name, f in features.items()}

    def timed(theirs, ours):
        def repeated(call):
            return lambda _: sum(1 for _ in calls if call() is not None)

        return bench.time(Side("protobuf", repeated(theirs)), Side("tfrio", repeated(ours)))

    payload = their_encode()
    for title, given in (("a table of one row", table), ("a list of one record", [record])):
        (ours,) = tfrio.encode(given).to_pylist()
        assert Example.FromString(ours) == Example.FromString(payload)
        times = timed(their_encode, lambda given=given: tfrio.encode(given))
        bench.faster(f"encode {title}", times, "protobuf", 1)
    (decoded,) = tfrio.decode(payload).to_pylist()
    assert all(np.array_equal(np.ravel(decoded[n]), v) for n, v in their_decode().items())
    times = timed(their_decode, lambda: tfrio.decode(payload))
    bench.within("decode one record", times, "protobuf", 3)


@row
def wide_table(bench):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(features):
        values = np.random.default_rng(0).random((features, bench.size(5000)), np.float32)
        return pa.table({f"feature_{n}": column for n, column in enumerate(values)})

    wide, narrow = table(10 * bench.width(500)), table(bench.width(500))
    times = bench.time(
        Side("Parquet", lambda folder: pq.write_table(wide, folder / NAME)),
        Side("a tenth as many", lambda folder: tfrio.write(narrow, bench.output(folder))),
        Side("tfrio", lambda folder: tfrio.write(wide, bench.output(folder))),
    )
    bench.faster("write 5,000 features", times, "Parquet", 2)
    bench.within("write 5,000 features", times, "a tenth as many", 12)

    path, parquet = bench.folder / "wide.tfrecord", bench.folder / "wide.parquet"
    tfrio.write(wide, path, mode="overwrite")
    pq.write_table(wide, parquet)
    assert tfrio.read(path).to_arrow().equals(wide)
    times = bench.time(
        Side("Parquet", lambda _: pq.read_table(parquet).num_rows),
        Side("tfrio", lambda _: tfrio.read(path).to_arrow().num_rows),
    )
    bench.within("5,000 features, to_arrow", times, "Parquet", 2.5)


PROFILED = """
import os, sys, time
sys.path[:0] = {path!r}
import bare, data, tfrio

def job():
    {job}

def measured():
    start = time.perf_counter()
    while time.perf_counter() < start + {seconds}:
        job()
    print("seconds", time.perf_counter() - start, flush=True)

{setup}
job()
measured()
"""


def samples_per_second(folder, code, flag):
    """How often py-spy, with this flag, finds the job's thread running."""
    spy = shutil.which("py-spy", path=Path(sys.executable).parent)
    command = [spy, "record", flag, "--nonblocking", "--rate", "1000", "--format", "raw"]
    command += ["--output", folder / "stacks", "--", sys.executable, "-c", code]
    # Its exit status is not checked: it often loses a race to wait for the child.
    printed = subprocess.run(command, cwd=folder, text=True, capture_output=True).stdout
    (seconds,) = (line.split()[1] for line in printed.splitlines() if line.startswith("seconds"))
    stacks = [line.rpartition(" ") for line in (folder / "stacks").read_text().splitlines()]
    return sum(int(count) for stack, _, count in stacks if "measured" in stack) / float(seconds)


@row
def gil(bench):
    """The share of one thread's time with the GIL held, which bounds the cores that can help."""
    workloads = {
        "array": (f"data.sliced(data.array({bench.size(1_000_000)}))", f"{BATCH}"),
        "tokens": (f"{{'ids': data.tokens({bench.size(50_000)})}}", "32"),
        "clicks": (f"data.clicks({bench.size(1_000_000)})", f"{BATCH}, format='arrow'"),
    }
    for workload, (columns, batching) in workloads.items():
        folder = bench.fresh()
        tfrio.write(eval(columns), folder / NAME)
        read = f"for _ in tfrio.read({NAME!r}, workers=1).batches({batching}, prefetch=0"
        jobs = {"read": (f"{read}): pass", "")}
        if workload != "clicks":
            jobs["shuffle"] = f"{read}, shuffle=True): pass", ""
        if workload == "tokens":
            jobs[f"{BARE} of shuffled"] = f"for _ in bare.shuffled_tokens({NAME!r}, 32): pass", ""
        write = "tfrio.write(columns, 'out/a', workers=1, manifest=False); os.remove('out/a')"
        jobs["write"] = write, f"columns = {columns}"
        # A short run only shows that the row works, and one job is enough for that.
        for verb, (job, setup) in list(jobs.items())[: None if bench.scale >= 0.1 else 1]:
            code = PROFILED.format(path=sys.path[:1], job=job, setup=setup, seconds=3 * bench.scale)
            held, total = (samples_per_second(folder, code, flag) for flag in ("--gil", "--idle"))
            share = 100 * held / max(total, 1)
            most = None if verb.startswith(BARE) else 6
            bench.report(f"GIL: {verb} {workload}", f"{share:.1f}% of the time", share, most=most)
    bench.fresh()
