"""Small files that ask for a great deal are refused, in a process that has 1 GiB at most."""

import json
import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
from core import plain
from core.plain import BYTES, INTS, NO_KIND

import tfrio

capped = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")

SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
import tfrio
read = lambda **options: tfrio.read(sys.argv[1], workers=1, **options)
try:
    print(eval(sys.argv[2]))
except tfrio.TfrioError as error:
    print(f"{type(error).__name__}: {error}")
"""


def outcome(path, expression):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, path, expression]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_records(path, payloads):
    tfrio.write(payloads, path, manifest=False)


def bomb(head, block, times):
    """A gzip stream of `head`, then `block` over and over. It is not ended."""
    packer = zlib.compressobj(9, wbits=31)
    start, part = (packer.compress(b) + packer.flush(zlib.Z_FULL_FLUSH) for b in (head, block))
    return start + part * times


GOOD = plain.frame(plain.example({b"a": (INTS, [1])}))


@capped
@pytest.mark.parametrize("compress", [bytes, zlib.compress])
@pytest.mark.parametrize(("size", "message"), [(2**31 - 1, "ends inside"), (2**64 - 1, "2 GiB")])
def test_a_forged_length(path, compress, size, message):
    path.write_bytes(compress(GOOD + plain.header(size) + GOOD))
    found = outcome(path, "len(read(on_corrupt='skip')) == 2 and read().to_numpy()")
    assert found.startswith("CorruptRecordError")
    assert message in found


@capped
@pytest.mark.parametrize("options", ["", "on_corrupt='skip'"])
def test_a_gzip_bomb_in_one_record(path, options):
    path.write_bytes(bomb(GOOD + plain.header(2**31 - 1), bytes(1 << 22), 600))
    assert "memory" in outcome(path, f"read({options}).to_numpy()")


@capped
def test_a_gzip_bomb_of_zeros(path):
    path.write_bytes(bomb(GOOD, bytes(1 << 22), 2500))
    assert "length does not match its checksum" in outcome(path, "read().to_numpy()")


@capped
def test_a_gzip_bomb_of_good_records_is_streamed(path):
    path.write_bytes(bomb(b"", plain.frame(bytes(1 << 16)) * 64, 300))
    assert f"cut short at byte {(65536 + 16) * 64 * 300}" in outcome(path, "len(read())")


@capped
@pytest.mark.parametrize(
    "proto",
    [
        plain.tensor(2, [2**31 - 1]),
        plain.tensor(2, [2**32, 2**32]),
        plain.tensor(2, [0, 2**40]),
        plain.tensor(2, [1] * 33),
        plain.tensor(2, [2**22]),  # harmless alone
        plain.tensor(7, [2**12], plain.delimited(8, bytes(1 << 14))),
        plain.tensor(7, [2**31 - 1], plain.delimited(4, b"\0")),
    ],
    ids=["long", "overflow", "empty", "rank", "many", "repeated string", "packed strings"],
)
def test_tensors_of_forged_shape(path, proto):
    write_records(path, [plain.example({b"t": (BYTES, [proto])})] * 100)
    found = outcome(path, "read(schema={'t': 'tensor'}).to_numpy()")
    assert found.startswith("SchemaError")
    assert "shape" in found


@capped
def test_forged_tensors_under_many_keys(path):
    cell = BYTES, [plain.tensor(2, [2**25 - 1])]
    write_records(path, [plain.example({b"%d" % key: cell for key in range(20)})])
    found = outcome(path, "read(schema={str(key): 'tensor' for key in range(20)}).to_numpy()")
    assert found.startswith("SchemaError")


@capped
@pytest.mark.parametrize(
    "entry",
    [
        {"name": "a"},
        {"name": "absent", "nullable": True},
        {"name": "absent", "default": 0},
    ],
    ids=["present", "null", "default"],
)
def test_a_manifest_with_a_huge_shape(path, entry):
    tfrio.write({"a": np.arange(1000)}, path)
    (manifest,) = path.parent.glob("_tfrio/*.json")
    document = json.loads(manifest.read_text())
    document["schema"].append({"dtype": "int64", "shape": [2**31 - 1], **entry})
    manifest.write_text(json.dumps(document))
    assert outcome(path, "read().to_numpy()").startswith(("SchemaError", "TfrioError"))


@capped
@pytest.mark.parametrize("forged", [{"records": 2**60}, {"records": 2**55, "size": 2**62}])
def test_a_manifest_with_huge_counts(path, forged):
    tfrio.write({"a": np.arange(1000)}, path, compression="gzip")
    (manifest,) = path.parent.glob("_tfrio/*.json")
    document = json.loads(manifest.read_text())
    document["shards"][0] |= forged
    manifest.write_text(json.dumps(document))
    assert "manifest=False" in outcome(path, "next(iter(read().batches(9, shuffle=True)))")


@capped
def test_too_many_features(path):
    write_records(path, [plain.example({b"%d" % key: (INTS, [key]) for key in range(100_001)})])
    assert "more than 100000 features" in outcome(path, "read().to_numpy()")
    assert tfrio.read(path, columns=["7"], schema={"7": tfrio.Feature(int, ())})[0] == {"7": 7}


@capped
def test_a_new_feature_in_every_record(path):
    write_records(path, [plain.example({b"%d" % key: (NO_KIND, [])}) for key in range(40_000)])
    assert "nearly all of them null" in outcome(path, "read().to_numpy()")


def test_nested_groups():
    def nested(depth):
        return plain.example({b"a": (INTS, [1])}) + b"\x1b" * depth + b"\x1c" * depth

    assert tfrio.decode([nested(100)]).to_pydict() == {"a": [1]}
    for depth in 101, 1_000_000:
        with pytest.raises(tfrio.SchemaError, match="not a tf.train.Example"):
            tfrio.decode([nested(depth)])


def test_a_record_that_holds_itself():
    record = {}
    record["again"] = record
    with pytest.raises(tfrio.SchemaError, match="nested more than 32"):
        tfrio.encode([record])
