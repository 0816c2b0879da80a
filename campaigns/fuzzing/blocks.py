"""A gzip shard gives the same records whatever its block table holds."""

import functools
import struct
import tempfile
from pathlib import Path

import numpy as np

import tfrio
from tfrio._core import framing

ROWS = 2000
SEAL_BYTES = 16  # the magic, the version, and the checksum of the rest


@functools.cache
def _shard():
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "data.tfrecord.gz")
    values = np.random.default_rng(0).integers(0, 2**40, (ROWS, 250))
    tfrio.write({"id": np.arange(ROWS), "values": values}, path)
    (table,) = Path(folder.name).glob("_tfrio/*.blocks")
    return folder, path, table, table.read_bytes(), values


def seeds():
    yield _shard()[3]


def check(data):
    folder, path, table, _, values = _shard()
    # The checksum is out of a fuzzer's reach, so it is put right.
    checksum = framing.crc32c(np.frombuffer(data[SEAL_BYTES:], np.uint8))
    table.write_bytes(data[: SEAL_BYTES - 4] + struct.pack("<I", checksum) + data[SEAL_BYTES:])
    ds = tfrio.read(path, workers=2, index_dir=Path(folder.name, "_index"))
    assert np.array_equal(ds.to_numpy()["values"], values)
    assert np.array_equal(ds[len(data) * 37 % ROWS]["values"], values[len(data) * 37 % ROWS])
