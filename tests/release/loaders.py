"""The files and the loaders whose order is pinned.

A shuffle reads 256 KiB at a time from 128 places and mixes 32 MiB; files of 2 MiB are cut; reading
in order goes by 4 MiB. The files lie on both sides of each of those sizes.
"""

import functools
import io
import struct
import warnings
import zlib
from typing import NamedTuple

from release.common import FIXTURES, digest, scatter
from support import entry, field, ints, strings

import tfrio

MIB = 1 << 20


def records(count, longest, first=0, extra=b""):
    """Numbered records of uneven size, whose key changes now and then."""
    for number in range(first, first + count):
        key = entry("key", ints(number // 37 + number // 101))
        text = entry("text", strings(b"x" * scatter(number, longest)))
        yield field(1, entry("id", ints(number)) + key + text + extra)


def framed(payloads):
    file = io.BytesIO()
    tfrio.write(payloads, file, workers=1)
    return file.getvalue()


def files(counts, longest, extra=b""):
    return [framed(records(n, longest, 100_000 * i, extra)) for i, n in enumerate(counts)]


def of_size(size, first):
    """A file of exactly this many bytes."""
    start = framed(records(size // 1100, 2000, first))
    last = [*records(1, 1, first + 99_999, entry("text", strings(b"x" * 20_000)))]
    filler = 20_000 + size - len(start) - len(framed(last))
    content = start + framed(records(1, 1, first + 99_999, entry("text", strings(b"x" * filler))))
    assert len(content) == size
    return content


def wide(features, count):
    return files([count], 4000, b"".join(entry(f"f{n}", ints(1)) for n in range(features - 3)))


def _stored_blocks(data):
    """Deflate without compressing. A state holds file sizes, and compressors differ in those."""
    pieces = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    blocks = (struct.pack("<BHH", 0, len(piece), len(piece) ^ 0xFFFF) + piece for piece in pieces)
    return b"".join(blocks) + b"\x01\x00\x00\xff\xff"


def as_gzip(data):
    trailer = struct.pack("<II", zlib.crc32(data), len(data))
    return bytes.fromhex("1f8b08000000000000ff") + _stored_blocks(data) + trailer


def as_zlib(data):
    return b"\x78\x01" + _stored_blocks(data) + struct.pack(">I", zlib.adler32(data))


def damaged(data):
    changed = bytearray(data)
    for place in (len(data) // 5, len(data) // 2):
        changed[place] ^= 255
    return bytes(changed[:-7])


def _mixed(compressed):
    contents = files([2500, 2600, 300], 2000)
    contents[compressed] = as_gzip(contents[compressed])
    return contents


SETS = {
    "small": lambda: files([700, 1, 0, 333], 1000),
    "plain": lambda: files([5000, 300, 2400], 2000),
    "big": lambda: files([9500, 500], 8000),
    "edges": lambda: [of_size(2 * MIB + n, 100_000 * (n + 1)) for n in (-1, 0, 1)],
    # About half of these reach over 16 KiB past the end of a range.
    "medium": lambda: files([500], 50_000),
    "large": lambda: files([30, 8], 700_000),
    "31 files": lambda: files([2300] + [20] * 30, 2000),
    "32 files": lambda: files([2300] + [20] * 31, 2000),
    # More files than a shuffle keeps open, most of them longer than one step.
    "140 files": lambda: files([22 + scatter(n, 30) for n in range(140)], 16_000),
    "gzip": lambda: [as_gzip(data) for data in files([4500, 400, 900], 2000)],
    "zlib": lambda: [as_zlib(data) for data in files([2400, 400], 2000)],
    "gzip first": lambda: _mixed(0),
    "gzip second": lambda: _mixed(1),
    "damaged": lambda: [damaged(data) for data in files([3000, 400], 2000)],
    # These take far more memory when decoded than on disk.
    "numbers": lambda: files([5000], 10, entry("many", ints(*[1] * 1000))),
    "words": lambda: files([5000], 10, entry("many", strings(*[b"a"] * 450))),
    "300 wide": lambda: wide(300, 800),
    "1100 wide": lambda: wide(1100, 350),
    "5300 wide": lambda: wide(5300, 290),
}
# Really compressed, and with a manifest: the release wrote them.
STORED_SETS = {"stored gzip": "data.tfrecord.gz", "stored zlib": "data.tfrecord.zz"}


class Folder:
    """Makes each set on first use."""

    def __init__(self, root):
        self.root = root
        self.paths = functools.cache(self._make)

    def _make(self, name):
        if name in STORED_SETS:
            return FIXTURES / "compressed" / STORED_SETS[name]
        (self.root / name).mkdir()
        paths = []
        for number, content in enumerate(SETS[name]()):
            paths.append(self.root / name / f"{number}.tfrecord")
            paths[-1].write_bytes(content)
        return paths

    def digest(self, name):
        return digest([zlib.crc32(path.read_bytes()) for path in self.paths(name)])


class Case(NamedTuple):
    set: str
    method: str
    options: dict
    reading: dict

    @property
    def name(self):
        options = {**self.reading, **self.options}
        return " ".join([f"{self.set}: {self.method}", *(f"{k}={v}" for k, v in options.items())])

    def dataset(self, folder, **reading):
        return tfrio.read(folder.paths(self.set), **self.reading, **reading)

    def loader(self, dataset):
        return getattr(dataset, self.method)(**{"epochs": 2, **self.options})


def batches(set, batch_size=97, reading=None, **options):
    options = {"batch_size": batch_size, **options}
    return Case(set, "batches", options, {"columns": "id", **(reading or {})})


def windows(set, length=4, batch_size=97, reading=None, **options):
    return Case(
        set, "windows", {"length": length, "batch_size": batch_size, **options}, reading or {}
    )


def ranks(world_size, **options):
    return [{"rank": rank, "world_size": world_size, **options} for rank in range(world_size)]


SHUFFLE = {"shuffle": True, "seed": 7}
BOTH = [{}, SHUFFLE]
RANK = {"rank": 1, "world_size": 3}
EVEN = {**RANK, "even": True}
USUAL = [*BOTH, RANK, RANK | SHUFFLE, EVEN | SHUFFLE]
SKIP = {"on_corrupt": "skip"}
IDS = {"columns": ["id", "key"]}

CASES = [
    *(batches("small", 10, **options) for options in USUAL),
    batches("small", shuffle=True),
    batches("small", shuffle=True, seed=2**40 + 5),
    batches("small", epochs=1, **SHUFFLE),
    batches("small", epochs=None, **SHUFFLE),
    # 1,034 records: one rank has a batch fewer, unless it repeats a record.
    *(batches("small", 43, epochs=1, **options) for options in ranks(3, even=True)),
    *(batches("plain", drop_remainder=True, **options) for options in BOTH),
    *(
        batches("plain", **order, **options)
        for order in BOTH
        for options in [{}, *ranks(3), *ranks(3, even=True), EVEN | {"drop_remainder": True}]
    ),
    *(batches("big", 500, **options) for options in [*BOTH, RANK | SHUFFLE]),
    *(batches("edges", **options) for options in [SHUFFLE, RANK]),
    *(batches("medium", 16, **options) for options in USUAL),
    *(batches("large", 3, **options) for options in USUAL),
    *(batches(f"{n} files", **EVEN, **order) for n in (31, 32) for order in BOTH),
    *(batches("140 files", 200, **options) for options in [SHUFFLE, EVEN | SHUFFLE]),
    *(batches(set, **options) for set in ("gzip", "stored gzip") for options in USUAL),
    *(batches(set, **options) for set in ("zlib", "stored zlib") for options in BOTH),
    *(batches(set, **RANK, **SHUFFLE) for set in ("gzip first", "gzip second")),
    *(batches("damaged", reading=SKIP, **options) for options in USUAL),
    batches("plain", reading=SKIP, **SHUFFLE),
    batches("gzip", reading=SKIP, **SHUFFLE),
    *(windows("plain", **options) for options in USUAL),
    *(
        windows("plain", reading=IDS, **shape, **options)
        for shape in [
            {"shift": 3},
            {"stride": 5},
            {"by": "key"},
            {"by": "key", "shift": 2, "stride": 3},
        ]
        for options in [*BOTH, EVEN | SHUFFLE]
    ),
    windows("plain", 400, reading=IDS, batch_size=1000, drop_remainder=True, **SHUFFLE),
    windows("big", batch_size=500, reading=IDS, **SHUFFLE),
    windows("140 files", batch_size=200, reading=IDS, **SHUFFLE),
    *(windows("large", 2, 3, reading=IDS, **options) for options in BOTH),
    *(windows("gzip", reading=IDS, **options) for options in [*BOTH, RANK | SHUFFLE]),
    windows("damaged", reading=SKIP | IDS, **SHUFFLE),
    windows("numbers", 2, 20, shift=20, **SHUFFLE),
    windows("words", 2, 20, shift=50, **SHUFFLE),
    *(windows("300 wide", 2, 200, **options) for options in BOTH),
    *(windows("1100 wide", 2, 150, **options) for options in BOTH),
    *(windows("5300 wide", 2, 10, shift=14, epochs=1, **options) for options in BOTH),
    # Files are cut by the features that they store, however few are read.
    *(
        windows(f"{n} wide", 2, 20, reading=IDS, **options)
        for n in (300, 1100, 5300)
        for options in [SHUFFLE, RANK]
    ),
]
WORKER_CASES = [batches("plain", **options) for options in USUAL] + [
    windows("gzip", **SHUFFLE, reading=IDS)
]

ENDLESS_STEPS = 40


def one_pass(loader, steps=None, after_each=lambda: None):
    """A digest of the ids in each batch, to the end or for so many steps."""
    found = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skipped bytes")
        for batch in loader if steps != 0 else ():
            ids = batch["id"]
            found.append(digest(repr(ids.shape).encode() + ids.astype("<i8").tobytes()))
            after_each()
            if len(found) == steps:
                break
    return found


def steps_of(case):
    return ENDLESS_STEPS if case.options.get("epochs", 2) is None else None


def worker_order(case, folder):
    """The batches that a DataLoader with two workers gives in two passes."""
    from torch.utils.data import DataLoader

    dataset = case.loader(case.dataset(folder)).to_torch()
    loader = DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=_ids)
    return [digest(list(loader)) for _ in range(2)]


def _ids(batch):
    return batch["id"].tolist()
