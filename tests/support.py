"""A second, tiny implementation of the format, and helpers for looking at what was written."""

import gzip
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import tfrio


def _table():
    for byte in range(256):
        for _ in range(8):
            byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
        yield byte


TABLE = list(_table())


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(*payloads):
    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    return b"".join(n + masked_crc(n) + p + masked_crc(p) for n, p in zip(lengths, payloads))


def gzipped(data, level=9):
    """The same bytes at every run: by default gzip stamps its header with the time."""
    return gzip.compress(data, level, mtime=0)  # noqa: TID251


def varint(value):
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))) if values else b"")


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)) if values else b"")


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def entry(name, feature):
    return field(1, field(1, name.encode()) + field(2, feature))


def example(**features):
    return field(1, b"".join(entry(name, feature) for name, feature in features.items()))


def plain(value):
    """Nested lists, with None for whatever is masked."""
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    if isinstance(value, tfrio.Ragged):
        return value.to_list()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [plain(member) for member in value] if isinstance(value, list) else value


def column(source, name="id", **options):
    return plain(tfrio.read(source, **options).to_numpy()[name])


def snapshot(folder):
    """Every file under a folder, and its content."""
    files = (file for file in sorted(Path(folder).rglob("*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def contents(result):
    return [Path(file).read_bytes() for file in result.files]


def python_command(folder, code):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(code), encoding="utf-8")
    return [sys.executable, str(script)]


def run_python(folder, code, check=True):
    done = subprocess.run(
        python_command(folder, code), cwd=folder, capture_output=True, text=True, timeout=240
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def shrink(patch):
    """Make a loader treat a few kilobytes as it does gigabytes."""
    from tfrio.reading import in_order
    from tfrio.storage.tfrecord import cell_table, ranges
    from tfrio.training import documents
    from tfrio.training.orders import lanes, packed, streaming

    patch.setattr(cell_table, "CELL_BYTES", 300)
    patch.setattr(cell_table, "SMALLEST_SHARD", 1000)
    patch.setattr(ranges, "RANGE_BYTES", 500)
    patch.setattr(in_order, "TASK_BYTES", 600)
    patch.setattr(lanes, "GROUP_BYTES", 1500)
    patch.setattr(lanes, "FEWEST_LANES", 3)
    patch.setattr(lanes, "SMALLEST_COMPRESSED_CUT", 200)
    patch.setattr(streaming, "BUNDLE_LANES", 2)
    patch.setattr(packed, "CHUNK_DOCUMENTS", 16)
    patch.setattr(documents, "POOL_ROWS", 4)
