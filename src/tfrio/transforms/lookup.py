"""Strings and integers to ids, one for one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column
from tfrio.errors import RowError, one_of
from tfrio.transforms.values import (
    INT64,
    as_tokens,
    flat_values,
    in_ranges,
    parse_salt,
    readable,
    shown,
    value_at,
    with_ids,
    within,
)
from tfrio.transforms.vocabulary import VocabularyTransform, Words, refuse_unsupported

_WHOLE_STRINGS = Tokenizer()


class StringLookup(VocabularyTransform):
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
    _is_elementwise = True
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
        refuse_unsupported(
            output_mode=output_mode,
            idf_weights=idf_weights,
            sparse=sparse,
            invert=invert,
            encoding=encoding,
        )
        buckets = _buckets(num_oov_indices)
        mask, oov = _string("mask_token", mask_token), _string("oov_token", oov_token)
        options = {
            "max_tokens": max_tokens,
            "num_oov_indices": buckets,
            "mask_token": mask,
            "oov_token": oov,
            "salt": parse_salt(salt),
        }
        super().__init__(options, vocabulary, mask, oov, buckets)

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return the ids of a column in the internal layout."""
        vocabulary = self._ready().native()
        column = as_tokens(column, integers=False)
        strings = flat_values(column)
        ids = np.empty((len(strings), 1), np.int64)
        in_ranges(lambda at: _WHOLE_STRINGS.padded(vocabulary, strings[at], None, ids[at]), strings)
        return _checked(column, with_ids(column, ids), self._buckets)


class IntegerLookup(VocabularyTransform):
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
    _is_elementwise = True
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
        refuse_unsupported(
            output_mode=output_mode, idf_weights=idf_weights, sparse=sparse, invert=invert
        )
        one_of("vocabulary_dtype", vocabulary_dtype, "int64")
        one_of("oov_method", oov_method, "floormod", "farmhash")
        if salt is not None and oov_method != "farmhash":
            raise ValueError("salt needs oov_method='farmhash'")
        buckets = _buckets(num_oov_indices)
        mask = None if mask_token is None else within("mask_token", mask_token, INT64)
        oov = None if oov_token is None else within("oov_token", oov_token, INT64)
        options = {
            "max_tokens": max_tokens,
            "num_oov_indices": buckets,
            "mask_token": mask,
            "oov_token": oov,
            "oov_method": oov_method,
            "salt": parse_salt(salt),
        }
        super().__init__(options, vocabulary, mask, oov, buckets)

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return the ids of a column in the internal layout."""
        vocabulary = self._ready().native()
        column = as_tokens(column, integers=True)
        numbers = flat_values(column)
        ids = np.empty_like(numbers)
        hashed = self._options["oov_method"] == "farmhash"
        in_ranges(lambda at: vocabulary.integers(numbers[at], ids[at], hashed), numbers)
        return _checked(column, with_ids(column, ids), self._buckets)


def _checked(tokens: Column, ids: Column, oov_slots: int) -> Column:
    """Return the ids. Raises RowError for an unknown token with no OOV slot, marked by -1."""
    if not oov_slots and (unknown := ids.values < 0).any():
        position = int(unknown.argmax())
        raise RowError(
            f"{shown(value_at(tokens, position))} is not in the vocabulary, and num_oov_indices "
            "is 0; add it, or allow an OOV slot",
            tokens.row_of(position),
        )
    return ids


def _buckets(value: object) -> int:
    return within("num_oov_indices", value, range(2**32))


def _string(name: str, value: object) -> str | bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a string or None, not {shown(value)}")
    return readable(value.encode() if isinstance(value, str) else bytes(value))
