"""Hash strings and integers to ids, with no vocabulary."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from tfrio._core.hashing import Hasher
from tfrio.columns.column import Column
from tfrio.transforms import values
from tfrio.transforms.protocol import ColumnTransform
from tfrio.transforms.vocabulary import refuse_unsupported


class Hashing(ColumnTransform):
    """Hashes each string or integer to an id, exactly as `keras.layers.Hashing` does.

    Args:
        num_bins: The number of ids, counting that of the mask.
        mask_value: The string or integer that has id 0 to itself, if any.
        salt: One or two integers: hash with SipHash under this key, instead of FarmHash.
        output_mode: Only `"int"`.
        sparse: Only False.
        name: Has no effect.
    """

    __module__ = "tfrio"
    _is_elementwise = True

    def __init__(
        self,
        num_bins: int,
        mask_value: str | bytes | int | None = None,
        salt: int | Sequence[int] | None = None,
        *,
        output_mode: str = "int",
        sparse: bool = False,
        name: str | None = None,
    ) -> None:
        refuse_unsupported(output_mode, sparse)
        self._bins = values.within("num_bins", num_bins, range(1, 2**63))
        self._salt = values.parse_salt(salt)
        self._mask: bytes | int | None = None
        if isinstance(mask_value, str | bytes):
            self._mask = mask_value.encode() if isinstance(mask_value, str) else bytes(mask_value)
        elif mask_value is not None:
            self._mask = values.within("mask_value, if not a string,", mask_value, values.INT64)

    def __repr__(self) -> str:
        mask = values.shown_token(self._mask)
        return f"Hashing(num_bins={self._bins}, mask_value={mask}, salt={self._salt})"

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return the ids of a column in the internal layout."""
        integers = not column.is_spans if self._mask is None else isinstance(self._mask, int)
        column = values.as_tokens(column, integers)
        mask = str(self._mask).encode() if isinstance(self._mask, int) else self._mask
        hasher = Hasher(self._bins, mask, values.unsigned_salt(self._salt))
        return values.ids_of(column, hasher.integers if integers else hasher.strings)

    def _to_column(self, data: object) -> Column:
        integers = None if self._mask is None else isinstance(self._mask, int)
        return values.token_column(data, integers)

    def _digest(self) -> str:
        options = ("Hashing", self._bins, self._mask, self._salt)
        return hashlib.sha256(repr(options).encode()).hexdigest()

    _id_digest = _digest
