"""`verify`, `repair` and `on_corrupt="skip"`, which must agree on what is intact."""

import io
import os
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import frame, gzipped, masked_crc

import tfrio
from tfrio import CorruptRecordError
from tfrio.tools import verify as verifying

SIZE = 56  # of each of these records, framed
PAYLOADS = [b"record %033d" % number for number in range(100)]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


def framed(payloads):
    return frame(*payloads)


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]


def rescued(data, path="bad.tfrecord"):
    """The intact payloads, and the problems."""
    Path(path).write_bytes(data)
    report = tfrio.verify(path)
    result = tfrio.repair(path, "fixed.tfrecord", mode="overwrite")
    payloads = list(tfrio.read("fixed.tfrecord").serialized())
    assert not report.ok and report.problems == result.problems
    assert report.num_records == result.num_records == len(payloads)
    with pytest.warns(UserWarning, match="skipped bytes"):
        assert list(tfrio.read(path, on_corrupt="skip").serialized()) == payloads
    assert tfrio.verify("fixed.tfrecord").ok and Path(path).read_bytes() == data
    return payloads, report.problems


def error_of(path="bad.tfrecord"):
    with pytest.raises(CorruptRecordError) as caught:
        list(tfrio.read(path).serialized())
    assert caught.value.path.endswith(path)
    return caught.value.offset, caught.value.record


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
@pytest.mark.parametrize("count", [0, 100])
def test_good_files(compression, count):
    written = tfrio.write(PAYLOADS[:count], "t.tfrecord", shards=3, compression=compression)
    report = tfrio.verify("t.tfrecord")
    assert report == tfrio.VerifyReport(written.files, count, written.num_bytes, [], [])


@pytest.mark.parametrize("payloads", [PAYLOADS, [framed(PAYLOADS)] * 2], ids=["flat", "nested"])
def test_a_plain_file_in_ranges(monkeypatch, payloads):
    monkeypatch.setattr("tfrio.storage.tfrecord.ranges.RANGE_BYTES", 100)
    tfrio.write(payloads, "t.tfrecord")
    (file,) = verifying.find("t.tfrecord", True, None)[0].files
    proved = verifying._count_in_ranges(file, 3, lambda *_: None)
    assert proved == len(payloads)
    report = tfrio.verify("t.tfrecord", workers=3)
    assert report.ok and report.num_records == len(payloads)
    data = Path("t.tfrecord").read_bytes()
    swapped = framed([b"x" * len(payloads[0]), *payloads[1:]])
    for changed in [swapped, *(flipped(data, at) for at in range(20, len(data), 500))]:
        Path("t.tfrecord").write_bytes(changed)
        report = tfrio.verify("t.tfrecord", workers=3)
        assert not report.ok and report == tfrio.verify("t.tfrecord", workers=1)


@pytest.mark.parametrize("kept", [1, 11, 12, 30, SIZE - 4, SIZE - 1])
def test_cut_inside_the_last_record(kept):
    payloads, (problem,) = rescued(framed(PAYLOADS[:10])[: 9 * SIZE + kept])
    assert payloads == PAYLOADS[:9]
    assert (problem.offset, problem.record, problem.size) == (9 * SIZE, 9, kept)
    assert error_of() == (9 * SIZE, 9)


@pytest.mark.parametrize(("compress", "cut"), [(gzipped, 8), (gzipped, 1), (zlib.compress, 4)])
def test_a_stream_without_its_trailer(compress, cut):
    payloads, (problem,) = rescued(compress(framed(PAYLOADS[:10]))[:-cut])
    assert payloads == PAYLOADS[:10] and "cut short" in problem.message
    assert error_of() == (problem.offset, problem.record) == (10 * SIZE, 10)


def test_our_own_file_cut_between_records():
    tfrio.write(PAYLOADS[:10], "bad.tfrecord")
    payloads, (problem,) = rescued(framed(PAYLOADS[:9]))
    assert payloads == PAYLOADS[:9] and "expected 10 records" in problem.message
    assert error_of() == (9 * SIZE, 9)
    assert tfrio.repair("bad.tfrecord", "again.tfrecord").lost_records == 1
    assert tfrio.verify("bad.tfrecord", manifest=False).ok


@pytest.mark.parametrize("record", [0, 40])
@pytest.mark.parametrize("within", [0, 5, 9, 20, SIZE - 1])
def test_one_flipped_bit(record, within):
    payloads, (problem,) = rescued(flipped(framed(PAYLOADS), record * SIZE + within))
    assert payloads == PAYLOADS[:record] + PAYLOADS[record + 1 :]
    assert (problem.offset, problem.size, problem.record) == (record * SIZE, SIZE, record)
    assert error_of() == (record * SIZE, record)


def parquet_bytes():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"a": [1]}), buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [b"version https://git-lfs.github.com/spec/v1\nsize 12\n", b"a,b\n1,2\n" * 9, parquet_bytes()],
    ids=["lfs", "csv", "parquet"],
)
def test_other_files_under_a_tfrecord_name(content):
    Path("train.tfrecord").write_bytes(content)
    (problem,) = tfrio.verify("train.tfrecord").problems
    assert "Not a TFRecord file" in problem.message
    with pytest.raises(CorruptRecordError, match="Not a TFRecord file"):
        len(tfrio.read("train.tfrecord"))
    with pytest.raises(CorruptRecordError, match="Not a TFRecord file"):
        tfrio.repair("train.tfrecord", "fixed.tfrecord")
    assert not Path("fixed.tfrecord").exists()


@pytest.mark.parametrize("within", [1, 20, 200])
def test_records_inside_a_payload_are_not_records(within):
    nested = [b"first", framed(PAYLOADS[:5]), framed(PAYLOADS[5:9]), b"last"]
    payloads, _ = rescued(flipped(framed(nested), 21 + within))
    assert payloads == [nested[0], *nested[2:]]


@pytest.mark.parametrize("length", [60, 2**20, 2**31 - 1, 2**31, 2**63])
@pytest.mark.parametrize("compress", [bytes, gzipped])
def test_forged_lengths(length, compress):
    data = framed(PAYLOADS[:50]) + header(length) * 20_000 + framed(PAYLOADS[50:])
    payloads, (problem,) = rescued(compress(data))
    assert payloads == PAYLOADS
    assert (problem.offset, problem.size) == (50 * SIZE, 240_000)


WRITER = """
import os, sys
data, flags = open(sys.argv[1], "rb").read(), os.O_WRONLY | os.O_CREAT | int(sys.argv[2])
descriptor, position = os.open("shared", flags), 0
for line in sys.stdin:
    position += os.write(descriptor, data[position : position + int(line)])
    print(flush=True)
"""


@pytest.mark.parametrize("appending", [False, True])
def test_processes_that_wrote_over_each_other(appending):
    rng = random.Random(1)
    written = [[rng.randbytes(rng.randrange(20, 300)) for _ in range(150)] for _ in range(3)]
    processes = []
    for number, payloads in enumerate(written):
        Path(f"part{number}").write_bytes(framed(payloads))
        command = [
            sys.executable,
            "-SI",
            "-c",
            WRITER,
            f"part{number}",
            str(os.O_APPEND * appending),
        ]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    for _ in range(16):  # in turns, so that the outcome is the same each time
        for process in rng.sample(processes, 3):
            process.stdin.write(b"2048\n")
            process.stdin.flush()
            process.stdout.readline()
    for process in processes:
        process.communicate()
    data = Path("shared").read_bytes()
    whole = [p for payloads in written for p in payloads if framed([p]) in data]
    payloads, problems = rescued(data)
    assert payloads == sorted(whole, key=data.index) and len(whole) > 100
    assert sum(problem.size for problem in problems) == len(data) - len(framed(whole))


def text_payloads(count, size=500):
    rng = random.Random(2)
    return [rng.randbytes(size // 2).hex().encode() for _ in range(count)]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("seed", range(3))
def test_damage_in_our_compressed_files_costs_a_block(compression, seed):
    written = text_payloads(700, 5000)
    tfrio.write(written, "bad.tfrecord", compression=compression)
    data = Path("bad.tfrecord").read_bytes()
    at = random.Random(seed).randrange(100, len(data) // 2)
    payloads, _ = rescued(data[:at] + random.Random(seed).randbytes(300) + data[at + 300 :])
    kept = set(payloads)
    assert payloads == [p for p in written if p in kept]
    assert 700 - 212 <= len(payloads) < 700 and payloads[-1] == written[-1]


@pytest.mark.parametrize(("compress", "bits"), [(gzipped, 31), (zlib.compress, 15)])
def test_a_cut_stream_gives_all_that_inflates(compress, bits):
    written = text_payloads(100)
    data = compress(framed(written))[:15_000]
    assert rescued(data)[0] == written[: len(zlib.decompressobj(bits).decompress(data)) // 516]


@pytest.mark.parametrize("cut", [4, 8, 9, 500, 3000, 9000])
def test_a_member_appended_to_a_cut_one(cut):
    written = text_payloads(100)
    first = gzipped(framed(written[:50]))[:-cut]
    payloads, _ = rescued(first + gzipped(framed(written[50:])))
    count = len(zlib.decompressobj(31).decompress(first)) // 516
    assert payloads == written[:count] + written[50:]


@pytest.mark.parametrize("layout", ["gzip", "zlib", "members"])
def test_random_damage_never_invents_or_reorders_records(layout):
    rng, written = random.Random(3), text_payloads(60, 600)
    parts = [framed(written[start : start + 10]) for start in range(0, 60, 10)]
    deflater = zlib.compressobj(6, zlib.DEFLATED, 15 if layout == "zlib" else 31)
    flushed = [deflater.compress(part) + deflater.flush(zlib.Z_FULL_FLUSH) for part in parts]
    pieces = map(gzipped, parts) if layout == "members" else [*flushed, deflater.flush()]
    whole = b"".join(pieces)
    for _ in range(40):
        at = rng.randrange(600, len(whole) - 300)
        data = whole[:at] + rng.randbytes(rng.randrange(50)) + whole[at + rng.randrange(50, 200) :]
        fixed = io.BytesIO()
        assert tfrio.repair(io.BytesIO(data), fixed).problems
        payloads = list(tfrio.read(io.BytesIO(fixed.getvalue())).serialized())
        assert payloads == [payload for payload in written if payload in payloads]
        assert len(payloads) >= 10


def test_junk_after_the_stream_and_a_wrong_trailer():
    data = gzipped(framed(PAYLOADS))
    payloads, (problem,) = rescued(data + bytes(100))
    assert payloads == PAYLOADS and "followed by other bytes" in problem.message
    payloads, (problem,) = rescued(flipped(data, len(data) - 6))
    assert payloads == PAYLOADS and "damaged" in problem.message


def test_a_set_with_a_missing_shard_and_a_damaged_one():
    written = tfrio.write(
        {"x": [n / 10 for n in range(30)]}, "t.tfrecord", shards=3, schema={"x": "raw"}
    )
    first, second, _ = map(Path, written.files)
    first.unlink()
    second.write_bytes(flipped(second.read_bytes(), 20))
    report = tfrio.verify("t.tfrecord")
    assert [problem.path for problem in report.problems] == written.files[:2]
    result = tfrio.repair("t.tfrecord", "new/t.tfrecord.gz", shards=2)
    assert (result.num_records, result.lost_records, len(result.files)) == (19, 11, 2)
    assert tfrio.read("new").to_numpy()["x"].tolist() == [n / 10 for n in range(11, 30)]
    assert tfrio.repair("t.tfrecord", "new/t.tfrecord.gz", shards=2, mode="resume") == result
    with pytest.raises(ValueError, match="is an input"):
        tfrio.repair("t.tfrecord", "t.tfrecord", mode="overwrite")


def test_a_bad_manifest_and_a_missing_sidecar_are_problems():
    tfrio.write({"x": [1], "id": [2]}, "t.tfrecord", sidecar="id")
    Path("sidecar/t.parquet").unlink()
    assert "missing" in tfrio.verify("t.tfrecord").problems[0].message
    next(Path("_tfrio").glob("*.json")).write_text("{")
    report = tfrio.verify("t.tfrecord")
    assert report.num_records == 1 and "cannot use the manifest" in report.problems[0].message


def member_of_size(size):
    """A stored gzip member of exactly this many bytes, with one record in it."""
    overhead = len(gzipped(bytes(size - 100), 0)) - (size - 100)
    members = (gzipped(framed([bytes(size - overhead - 16 + n)]), 0) for n in (0, -5, 5))
    return next(member for member in members if len(member) == size)


TAIL, EMPTY = gzipped(framed(PAYLOADS)), gzipped(b"")
LAYOUTS = {
    "two members": lambda: TAIL + TAIL,
    "empty last": lambda: TAIL + EMPTY,
    "empty first": lambda: EMPTY + TAIL,
    "empty between": lambda: TAIL + EMPTY + TAIL,
    "empty early": lambda: EMPTY + member_of_size(600_000) + TAIL,
    "zlib twice": lambda: zlib.compress(framed(PAYLOADS)) * 2,
    "boundary early": lambda: member_of_size(2**18 + 4) + member_of_size(600_000),
} | {f"{n} past": lambda n=n: member_of_size(2**18 + n) + TAIL for n in (-1, 0, 1, 8, 40)}


@pytest.mark.framework
@pytest.mark.parametrize("layout", LAYOUTS)
def test_warnings_match_what_tensorflow_drops(layout):
    tf = pytest.importorskip("tensorflow")
    Path("t.tfrecord").write_bytes(LAYOUTS[layout]())
    report = tfrio.verify("t.tfrecord")
    dataset = tf.data.TFRecordDataset("t.tfrecord", "ZLIB" if "zlib" in layout else "GZIP")
    assert report.ok and report.num_records >= 2
    assert bool(report.warnings) == (sum(1 for _ in dataset) < report.num_records)


def test_repair_does_not_give_one_sets_default_to_another(tmp_path):
    schema = {"v": tfrio.Feature("int64", default=-1)}
    tfrio.write([{"id": 0, "v": 1}], tmp_path / "a", schema=schema)
    tfrio.write([{"id": 1, "v": 2}, {"id": 2}], tmp_path / "b")
    tfrio.repair([tmp_path / "a", tmp_path / "b"], tmp_path / "c")
    assert tfrio.read(tmp_path / "c").to_arrow()["v"].to_pylist() == [1, 2, None]


def with_sidecar(name="t.tfrecord", count=10, **options):
    """Write records of one size, whose sidecar has ten times their number."""
    columns = {"n": range(count), "key": range(0, 10 * count, 10)}
    return list(map(Path, tfrio.write(columns, name, sidecar="key", **options).files))


def repaired_keys(source="t.tfrecord", **options):
    """Map each rescued record's number to its sidecar's value."""
    result = tfrio.repair(source, "new/t.tfrecord", **options)
    fixed = tfrio.read("new/t.tfrecord")
    assert tfrio.verify("new/t.tfrecord").ok
    keys = dict(zip(fixed.to_numpy()["n"].tolist(), fixed.sidecar()["key"].to_pylist()))
    nulls = [int(p.message.split()[0]) for p in result.problems if "got nulls" in p.message]
    assert sum(nulls) == list(keys.values()).count(None)
    return keys


@pytest.mark.parametrize(
    ("damaged", "unmatched"),
    [([], []), ([0], []), ([3, 4], []), ([2, 5, 9], []), ([1, 2, 6], [3, 4, 5])],
)
def test_repair_keeps_the_sidecar_row_of_each_record_that_it_can_place(damaged, unmatched):
    first, _ = with_sidecar(count=20, shards=2)
    data = first.read_bytes()
    for number in damaged:
        data = flipped(data, number * len(data) // 10 + 14)
    first.write_bytes(data)
    expected = {n: None if n in unmatched else 10 * n for n in range(20) if n not in damaged}
    assert repaired_keys(shards=3) == expected


def test_repair_matches_sidecar_rows_only_up_to_where_a_file_changed_its_size():
    (file,) = with_sidecar()
    data = file.read_bytes()
    size = len(data) // 10
    file.write_bytes(data[: 2 * size + 5] + data[4 * size : 7 * size])
    assert repaired_keys() == {0: 0, 1: 10, 4: None, 5: None, 6: None}
    file.write_bytes(data[size : 3 * size])  # intact, but not the file that the sidecar describes
    assert repaired_keys(mode="overwrite") == {1: None, 2: None}


def test_repair_of_a_cut_compressed_shard_and_of_lost_sidecars():
    files = with_sidecar("t.tfrecord.gz", 400, shards=4)
    files[0].write_bytes(files[0].read_bytes()[:-100])
    _, missing, garbled, _ = sorted(Path("sidecar").iterdir())
    missing.unlink()
    garbled.write_bytes(b"PAR1" + bytes(40) + garbled.read_bytes()[44:])
    keys = repaired_keys("t.tfrecord.gz")
    assert 300 < len(keys) < 400
    assert keys == {n: None if 100 <= n < 300 else 10 * n for n in keys}
    tfrio.repair("t.tfrecord.gz", "bare/t.tfrecord", sidecar=[])
    assert not Path("bare/sidecar").exists()
