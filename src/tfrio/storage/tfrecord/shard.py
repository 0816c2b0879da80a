"""A file's entry in a manifest, and the names that a set's metadata has in `_tfrio/`."""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

META = "_tfrio"
TAIL_BYTES = 8
_END_OF_SLUG = re.compile(r"[^A-Za-z0-9_]|(?i:tfrecord)")


class Shard(NamedTuple):
    """One data file. Its name and its sidecar's are paths from the set's folder."""

    name: str
    size: int
    records: int
    fingerprint: str  # over the payloads' checksums, in order
    tail: str  # the file's last bytes in hex, which are a checksum too
    sidecar: str | None = None


def fingerprint_text(digest: int) -> str:
    """Format a digest as the manifest does."""
    return f"crc32c:{digest:08x}"


def slug_of(name: str) -> str:
    """Return a prefix that a set's name shares with its shards', and that no data glob matches."""
    return _END_OF_SLUG.split(name, 1)[0][:40]


def set_key(name: str) -> str:
    """Return the prefix of this set's entries in `_tfrio/`."""
    data = name.encode(errors="surrogatepass")
    return f"{slug_of(name)}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
