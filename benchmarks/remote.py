"""What an epoch downloads from S3, counted by a proxy in front of a server on this machine."""

import contextlib

import fsspec
import numpy as np
import servers
from harness import row

import tfrio


@contextlib.contextmanager
def bucket(bench):
    """Options that reach an empty bucket directly, and the proxy with the options for it."""
    with servers.s3_server(bench.fresh()) as port, servers.Proxy(port) as proxy:
        fsspec.filesystem("s3", **servers.s3_options(port)).call_s3("create_bucket", Bucket="data")
        yield servers.s3_options(port), proxy, servers.s3_options(proxy.port)


def workloads(bench):
    """Small records and large ones. Never so few that the shards would be read whole."""
    count = bench.size(1_000_000, least=50_000)
    yield "array", {"id": np.arange(count), "x": np.zeros((count, 65), "f4")}
    sizes = np.random.default_rng(0).integers(50_000, 250_000, bench.size(2000, least=100))
    yield "images", {"id": np.arange(len(sizes)), "x": [bytes(size) for size in sizes]}


def downloads(bench, name, columns, direct, proxy, counted):
    url, ids = f"s3://data/{name}.tfrecord", columns["id"].tolist()
    files = tfrio.write(columns, url, shards=4, storage_options=direct).files
    size = sum(fsspec.filesystem("s3", **direct).sizes(list(files)))

    def share_of(dataset, **options):
        """The ids of one pass, and the part of the data's size that it downloaded."""
        proxy.reset()
        batches = dataset.batches(256, shuffle=True, seed=0, **options)
        found = [number for batch in batches for number in batch["id"].tolist()]
        return found, sum(proxy.downloads) / size

    def report(title, share, most):
        bench.report(f"{title}, {name}", f"downloads {share:.2f}x the data", share, most=most)

    found, share = share_of(tfrio.read(url, storage_options=counted))
    assert sorted(found) == ids
    report("remote epoch", share, 1.2)
    cached = tfrio.read(url, storage_options=counted, cache_dir=bench.folder / "run/cache")
    for title, most in ("first cached epoch", 1.2), ("second cached epoch", 0):
        again, share = share_of(cached)
        assert again == found
        report(title, share, most)
    ranks = [
        share_of(tfrio.read(url, storage_options=counted), rank=rank, world_size=4, even=True)
        for rank in range(4)
    ]
    assert sorted({number for some, _ in ranks for number in some}) == ids
    report("4 even ranks", sum(share for _, share in ranks), 1.2)


@row
def remote_epoch(bench):
    if not bench.alone:  # it measures no time
        with bucket(bench) as connections:
            for name, columns in workloads(bench):
                downloads(bench, name, columns, *connections)
