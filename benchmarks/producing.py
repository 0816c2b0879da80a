"""Records made by functions, from files and from text, and uploads."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import time
import urllib.request

import cloudpickle
import data
import loky
import numpy as np
import servers
from harness import BARE, NAME, Side, row
from writing import tf_example

import tfrio

cloudpickle.register_pickle_by_value(data)

SLOW_SERVER = """
import asyncio, pathlib, sys
from aiohttp import web

async def serve(request):
    await asyncio.sleep(0.02)
    return web.Response(body=pathlib.Path(sys.argv[1], request.match_info["name"]).read_bytes())

async def main():
    app = web.Application()
    app.router.add_get("/{name}", serve)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@row
def write_map(bench):
    count = bench.size(8000, 8)

    def side(name, **options):
        schema = {"MFCC": "raw"}
        return Side(
            name,
            lambda f: tfrio.write_map(
                data.blob, range(count), bench.output(f), schema=schema, **options
            ),
        )

    if bench.alone:
        bench.faster("write_map", bench.time(side("tfrio")), None, None)
        return

    def check(_, folder, result):
        ds = tfrio.read(folder)
        assert len(ds) == count
        assert np.array_equal(ds[count // 3]["MFCC"], data.blob(count // 3)["MFCC"])

    def independent(folder):
        # The most that two cores can give: two processes that share nothing.
        halves = [(range(half, count, 2), folder / str(half)) for half in range(2)]
        write = functools.partial(tfrio.write_map, data.blob, schema={"MFCC": "raw"}, workers=1)
        list(pool.map(write, *zip(*halves)))

    jobs = [("into shards", {"shards": 8}, 1.6), ("into one file", {}, 1.3)]
    with loky.ProcessPoolExecutor(2) as pool:
        for title, options, target in jobs:
            one, two = side("workers=1", workers=1, **options), side("tfrio", workers=2, **options)
            times = bench.time(one, Side(BARE, independent), two, check=check)
            bench.faster(f"write_map {title}", times, "workers=1", target)


def _pandas_loop(uris, groups, fraction, fetch=lambda uri: uri, prepare=lambda frame: frame):
    import pandas as pd
    import tensorflow as tf

    count = max(10, int(len(uris) * fraction) // 10 * 10)

    def run(folder):
        with tf.io.TFRecordWriter(str(folder / NAME)) as writer:
            for _, members in itertools.groupby(zip(groups[:count], uris), lambda pair: pair[0]):
                frames = [prepare(pd.read_csv(fetch(uri))) for _, uri in members]
                padded = np.zeros((len(data.BANDS), len(frames), max(map(len, frames))), np.int64)
                for index, frame in enumerate(frames):
                    padded[:, index, : len(frame)] = frame[data.BANDS].to_numpy().T
                record = {band: values.ravel() for band, values in zip(data.BANDS, padded)}
                writer.write(tf_example(record).SerializeToString())

    return Side("the pandas loop", run, count / len(uris))


def _groups_side(name, uris, groups, **options):
    listing, options = {"uri": uris, "field": groups}, {"series": data.BANDS, **options}
    return Side(name, lambda f: tfrio.write_groups(listing, f / NAME, by="field", **options))


def _compare_groups(bench, uris, groups, peer, **options):
    found = []

    def check(_, folder, __):
        found.append(tfrio.read(folder, columns=data.BANDS).to_arrow().to_pylist())
        assert found[-1][: len(found[0])] == found[0]

    return bench.time(peer, _groups_side("tfrio", uris, groups, **options), check=check)


@row
def write_groups(bench):
    folder = bench.folder / "fields"
    names, groups = data.fields(folder, bench.size(100) * 10)
    paths = [str(folder / name) for name in names]
    times = _compare_groups(
        bench, paths, groups, _pandas_loop(paths, groups, 1 / max(bench.scale, 1))
    )
    bench.faster("write_groups, local", times, "the pandas loop", 6)

    def prepare(frame):
        return frame.iloc[1:]

    loop = _pandas_loop(paths, groups, 1 / max(bench.scale, 1), prepare=prepare)
    times = _compare_groups(bench, paths, groups, loop, prepare=prepare)
    bench.faster("write_groups, with prepare", times, "the pandas loop", 1.5)

    for form, dialect in {"quoted": {"quote": '"'}, "semicolons": {"delimiter": ";"}}.items():
        data.fields(bench.folder / form, len(names), **dialect)
        others = [str(bench.folder / form / name) for name in names]
        times = _compare_groups(bench, others, groups, _groups_side("plain files", paths, groups))
        bench.within(f"write_groups, {form}", times, "plain files", 2)

    command = [sys.executable, "-c", SLOW_SERVER, folder]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.kill)
        port = int(server.stdout.readline())
        urls = [f"http://{servers.HOST}:{port}/{name}" for name in names]
        serial = _pandas_loop(urls, groups, 0.05 / max(bench.scale, 1), urllib.request.urlopen)
        times = _compare_groups(bench, urls, groups, serial)
        few = bench.time(_groups_side("tfrio", urls[:300], groups[:300]))
    few["the sum of the waits"] = 0.02 * len(urls[:300])
    bench.faster("write_groups, 300 such files", few, "the sum of the waits", 8)
    bench.faster("write_groups, 20 ms latency", times, "the pandas loop", 15)


@row
def upload(bench):
    import fsspec

    columns = data.sliced(data.array(bench.size(1_000_000)))
    (finished,) = tfrio.write(columns, bench.folder / "input.tfrecord", mode="overwrite").files
    numbers = itertools.count()
    with servers.s3_server(bench.folder) as port:
        options = servers.s3_options(port)
        fs = fsspec.filesystem("s3", **options, use_listings_cache=False)
        fs.call_s3("create_bucket", Bucket="bucket")

        def timed(send):
            def run(_):
                url = f"s3://bucket/{next(numbers)}/{NAME}"
                start = time.perf_counter()
                send(url)
                elapsed = time.perf_counter() - start
                assert fs.size(url) == os.path.getsize(finished)
                fs.rm_file(url)
                return elapsed

            return run

        theirs = Side("s3fs", timed(lambda url: fs.put_file(finished, url)))
        ours = Side("tfrio", timed(lambda url: tfrio.write(columns, url, storage_options=options)))
        bench.within("upload array to S3", bench.time(theirs, ours), "s3fs", 1.3)


@row
def text(bench):
    import keras
    import pyarrow as pa
    import tensorflow as tf

    vocabulary, sentences = data.text(bench.size(200_000))
    layer = keras.layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=32)
    ours, tensor, column = tfrio.from_keras(layer), tf.constant(sentences), pa.array(sentences)
    assert np.array_equal(layer(tensor), ours(column))
    times = bench.time(
        Side("Keras", lambda _: layer(tensor)), Side("tfrio", lambda _: ours(column))
    )
    bench.faster("text to ids", times, "Keras", 5)
