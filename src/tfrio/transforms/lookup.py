"""Look up strings and integers in a vocabulary: one id for each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column
from tfrio.errors import RowError, one_of
from tfrio.schema.ragged import Array
from tfrio.transforms import values
from tfrio.transforms.values import INT64, parse_salt, shown, within
from tfrio.transforms.vocabulary import VocabularyTransform, Words, refuse_unsupported

_WHOLE_STRINGS = Tokenizer()
_BUCKETS = range(2**32)


class _Lookup(VocabularyTransform):
    _is_elementwise = True

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return the ids of a column in the internal layout."""
        vocabulary, hashed = self._ready().native(), self._options.get("oov_method") == "farmhash"

        def fill(tokens: Array, ids: Array) -> None:
            if self._integers:
                vocabulary.integers(tokens, ids, hashed)
            else:
                _WHOLE_STRINGS.padded(vocabulary, tokens, None, ids.reshape(-1, 1))

        column = values.as_tokens(column, self._integers)
        ids = values.ids_of(column, fill)
        if not self._buckets and (unknown := ids.values < 0).any():
            position = int(unknown.argmax())
            raise RowError(
                f"{shown(values.value_at(column, position))} is not in the vocabulary, and "
                "num_oov_indices is 0; add it, or allow an OOV slot",
                column.row_of(position),
            )
        return ids


class StringLookup(_Lookup):
    """Turns each string into an id, exactly as `keras.layers.StringLookup` does.

    Ids run: the mask if there is one, the OOV slots, then the words.

    Args:
        max_tokens: The greatest size of the vocabulary, counting the mask and OOV slots.
        num_oov_indices: The number of ids that unknown strings are hashed into. With 0, an
            unknown string raises `SchemaError`.
        mask_token: The string that gets id 0, if any.
        oov_token: What `get_vocabulary` shows in the OOV slots.
        vocabulary: As for `set_vocabulary`. Without one, call `adapt`.
        idf_weights: Only None.
        invert: Only False.
        output_mode: Only `"int"`.
        pad_to_max_tokens: Has no effect on ids.
        sparse: Only False.
        encoding: Only `"utf-8"`.
        name: Has no effect.
        salt: One or two integers: hash with SipHash under this key, instead of FarmHash.
    """

    __module__ = "tfrio"
    _kind = "StringLookup"

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | bytes | None = None,
        oov_token: str | bytes | None = "[UNK]",
        vocabulary: Words | None = None,
        idf_weights: None = None,
        # Keras 2 and 3 order the rest differently.
        *,
        invert: bool = False,
        output_mode: str = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
        salt: int | Sequence[int] | None = None,
    ) -> None:
        refuse_unsupported(output_mode, sparse, idf_weights, invert, encoding)
        super().__init__(
            vocabulary,
            max_tokens,
            num_oov_indices=within("num_oov_indices", num_oov_indices, _BUCKETS),
            mask_token=_string("mask_token", mask_token),
            oov_token=_string("oov_token", oov_token),
            salt=parse_salt(salt),
        )


class IntegerLookup(_Lookup):
    """Turns each integer into an id, exactly as `keras.layers.IntegerLookup` does.

    Ids run: the mask if there is one, the OOV slots, then the vocabulary.

    Args:
        max_tokens: The greatest size of the vocabulary, counting the mask and OOV slots.
        num_oov_indices: The number of ids that unknown integers are spread over. With 0, an
            unknown integer raises `SchemaError`.
        mask_token: The integer that gets id 0, if any.
        oov_token: What `get_vocabulary` shows in the OOV slots.
        vocabulary: As for `set_vocabulary`. Without one, call `adapt`.
        vocabulary_dtype: Only `"int64"`.
        idf_weights: Only None.
        invert: Only False.
        output_mode: Only `"int"`.
        sparse: Only False.
        pad_to_max_tokens: Has no effect on ids.
        oov_method: `"floormod"` picks an OOV slot by remainder, `"farmhash"` by hashing.
        salt: With `"farmhash"`, one or two integers: hash with SipHash under this key instead.
        name: Has no effect.
    """

    __module__ = "tfrio"
    _kind = "IntegerLookup"
    _integers = True

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int | None = -1,
        vocabulary: Words | None = None,
        vocabulary_dtype: str = "int64",
        idf_weights: None = None,
        invert: bool = False,
        output_mode: str = "int",
        sparse: bool = False,
        pad_to_max_tokens: bool = False,
        oov_method: str = "floormod",
        salt: int | Sequence[int] | None = None,
        name: str | None = None,
    ) -> None:
        refuse_unsupported(output_mode, sparse, idf_weights, invert)
        one_of("vocabulary_dtype", vocabulary_dtype, "int64")
        one_of("oov_method", oov_method, "floormod", "farmhash")
        if salt is not None and oov_method != "farmhash":
            raise ValueError("salt needs oov_method='farmhash'")
        super().__init__(
            vocabulary,
            max_tokens,
            num_oov_indices=within("num_oov_indices", num_oov_indices, _BUCKETS),
            mask_token=None if mask_token is None else within("mask_token", mask_token, INT64),
            oov_token=None if oov_token is None else within("oov_token", oov_token, INT64),
            oov_method=oov_method,
            salt=parse_salt(salt),
        )


def _string(name: str, value: object) -> str | bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a string or None, not {shown(value)}")
    return values.readable(value.encode() if isinstance(value, str) else bytes(value))
