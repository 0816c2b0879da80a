"""Recognize files that are not TFRecord files, and say what to do with each."""

from __future__ import annotations

import re
import shlex

_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; run `git annex get`",
    b"PAR1": "a Parquet file; `tfrio convert` takes those",
    b"\x93NUMPY": "a NumPy file; `tfrio convert` takes those",
    b"PK\x03\x04": "a zip archive",
}
_CODECS = {
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": ("bzip2 (Hadoop's BZip2Codec)", "bzip2 -d"),
    rb"\x28\xb5\x2f\xfd": ("Zstandard (Hadoop's ZStandardCodec)", "zstd -d"),
    rb"\xfd7zXZ\x00": ("xz", "xz -d"),
    rb"\x04\x22\x4d\x18": ("LZ4", "lz4 -d"),
    rb"\x89LZO\x00": ("lzop (Hadoop's LzopCodec)", "lzop -d"),
    rb"\xff\x06\x00\x00sNaPpY": ("framed Snappy", "snzip -d"),
}
# These have no magic number: a block starts with its two sizes, and Hadoop goes by the extension.
_HADOOP_CODECS = {"snappy": "SnappyCodec", "lz4": "Lz4Codec", "lzo_deflate": "LzoCodec"}
_LARGEST_BLOCK = 1 << 26


def known_format(head: bytes) -> str | None:
    """Describe a file that starts with these bytes, if it is a common mistake."""
    return next((what for magic, what in _FORMATS.items() if head.startswith(magic)), None)


def text_format(name: str, head: bytes) -> str | None:
    """Describe a file that starts with text. A record's length always has zero bytes."""
    is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff")) and any(head[4:8])
    if not head or (re.search(rb"[\x00-\x08]", head) and not is_utf16):
        return None
    return (
        f"a text file, which starts with {head[:16]!r}; for CSV or JSON Lines, "
        f"`tfrio convert {shlex.quote(name)} data.tfrecord` makes records of it"
    )


def foreign_codec(name: str, head: bytes, size: int) -> str | None:
    """Describe a file that is compressed in a way that cannot be read."""
    found = next((found for magic, found in _CODECS.items() if re.match(magic, head)), None)
    if found is None and (codec := _hadoop_codec(name, head, size)):
        found = f"Hadoop's {codec}", "hadoop fs -text"
    if found is None:
        return None
    return (
        f"compressed with {found[0]}, and only gzip and zlib are read; decompress it with "
        f"`{found[1]}`, or write it again with gzip (in Spark, the option codec='gzip')"
    )


def _hadoop_codec(name: str, head: bytes, size: int) -> str | None:
    named = _HADOOP_CODECS.get(name.rpartition(".")[2].lower())
    plain, stored = int.from_bytes(head[:4]), int.from_bytes(head[4:8])
    if size == 4 and not plain:  # a partition with no records
        return named
    if not (0 < plain <= _LARGEST_BLOCK and 0 < stored <= size - 8):
        return None
    repeated = 0  # Snappy's own data starts with the plain size again, as a varint
    for place, byte in enumerate(head[8:12]):
        repeated |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return named or (_HADOOP_CODECS["snappy"] if repeated == plain else None)
