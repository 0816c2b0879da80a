"""`Table`: a vocabulary's tokens and its native hash table, shared among unpickled copies."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from tfrio._core.tokenize import Vocabulary
from tfrio.system import ProcessLock
from tfrio.transforms.values import Packed, unsigned_salt

# Dask unpickles a transform for every task. These bound what a process keeps for the next one.
CACHE_TABLES = 128
CACHE_BYTES = 256 << 20

_BYTES_PER_TOKEN = 64  # in the offsets and the hash table

_cache: OrderedDict[bytes, Table] = OrderedDict()
_lock = ProcessLock()


class Table:
    """Tokens in order of id, starting with the mask if there is one. It never changes."""

    def __init__(self, tokens: Packed, masked: bool, buckets: int, salt: list[int] | None) -> None:
        self.tokens = tokens
        self.masked = masked
        self.buckets = buckets
        self.salt = salt
        content = hashlib.sha256(repr((len(tokens.offsets), masked, buckets, salt)).encode())
        content.update(np.asarray(tokens.offsets, "<i8").data)
        content.update(tokens.data.data)
        self.digest = content.hexdigest()
        self._native: Vocabulary | None = None

    @property
    def size(self) -> int:
        """The number of ids."""
        return len(self.tokens.offsets) - 1 + self.buckets

    def native(self) -> Vocabulary:
        """Return the hash table, which is built on first use."""
        with _lock:
            if self._native is None:
                column, salt = self.tokens.column(), unsigned_salt(self.salt)
                self._native = Vocabulary(column.values, self.masked, self.buckets, salt)
            return self._native


def shared_table(document: str, build: Callable[[], Table]) -> Table:
    """Return the table that this process has for a saved document, or build and keep one."""
    key = hashlib.sha256(document.encode()).digest()
    with _lock:
        _cache[key] = table = _cache.pop(key, None) or build()
        sizes = [t.tokens.data.nbytes + _BYTES_PER_TOKEN * t.size for t in _cache.values()]
        while len(sizes) > CACHE_TABLES or (len(sizes) > 1 and sum(sizes) > CACHE_BYTES):
            _cache.popitem(last=False)
            del sizes[0]
    return table
