"""A vocabulary's tokens, which are pickled, and its native hash table, which is rebuilt."""

from __future__ import annotations

import hashlib
from collections import OrderedDict

import numpy as np

from tfrio._core.tokenize import Vocabulary
from tfrio.system import ProcessLock
from tfrio.transforms.values import Packed, unsigned_salt

# Dask unpickles a transform for every task. These bound what a process keeps for the next one.
CACHE_TABLES = 128
CACHE_BYTES = 256 << 20

_cache: OrderedDict[str, Vocabulary] = OrderedDict()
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

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_native": None}

    @property
    def size(self) -> int:
        """The number of ids."""
        return len(self.tokens.offsets) - 1 + self.buckets

    def native(self) -> Vocabulary:
        """The hash table, built on first use unless this process has an equal one."""
        if self._native is None:
            with _lock:
                if self.digest not in _cache:
                    column = self.tokens.column()
                    _cache[self.digest] = Vocabulary(
                        column.values, self.masked, self.buckets, unsigned_salt(self.salt)
                    )
                _cache.move_to_end(self.digest)
                self._native = _cache[self.digest]
                while len(_cache) > CACHE_TABLES or (
                    len(_cache) > 1 and sum(table.nbytes for table in _cache.values()) > CACHE_BYTES
                ):
                    _cache.popitem(last=False)
        return self._native
