"""Strings and integers to ids, one for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.errors import one_of, whole_number
from tfrio.schema.ragged import Array, Ragged
from tfrio.transforms.base import Transform, refuse_unsupported
from tfrio.transforms.columns import Column, flatten
from tfrio.transforms.threads import in_ranges
from tfrio.transforms.values import INT64, integers, readable, shown, strings

_AS_IT_STANDS = Tokenizer()


class StringLookup(Transform):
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

    _kind = "StringLookup"

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | bytes | None = None,
        oov_token: str | bytes | None = "[UNK]",
        vocabulary: Any = None,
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
            "salt": _salt(salt),
        }
        super().__init__(options, vocabulary, mask, oov, buckets)

    def __call__(self, column: Any) -> Array | Ragged:
        """The id of each string in a column, whose rows may also be lists or arrays.

        Returns:
            An int64 array of the column's shape, which is a masked array if any row is null;
            a `Ragged` if the rows are lists.
        """
        vocabulary = self._ready().native()
        flat = flatten(column, strings)
        flat.refuse_inner_nulls()
        values = flat.values
        ids = np.empty(len(values.offsets) - 1, np.int64)
        in_ranges(
            lambda a, b: _AS_IT_STANDS.padded(vocabulary, *values.part(a, b), ids[a:b, None]),
            values,
        )
        return _checked(self, flat, ids)


class IntegerLookup(Transform):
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

    _kind = "IntegerLookup"
    _integers = True

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int | None = -1,
        vocabulary: Any = None,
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
        mask = None if mask_token is None else _within("mask_token", mask_token, INT64)
        oov = None if oov_token is None else _within("oov_token", oov_token, INT64)
        options = {
            "max_tokens": max_tokens,
            "num_oov_indices": buckets,
            "mask_token": mask,
            "oov_token": oov,
            "oov_method": oov_method,
            "salt": _salt(salt),
        }
        super().__init__(options, vocabulary, mask, oov, buckets)

    def __call__(self, column: Any) -> Array | Ragged:
        """The id of each integer in a column, whose rows may also be lists or arrays.

        Returns:
            An int64 array of the column's shape, which is a masked array if any row is null;
            a `Ragged` if the rows are lists.
        """
        vocabulary = self._ready().native()
        flat = flatten(column, integers)
        flat.refuse_inner_nulls()
        numbers = flat.values.data.view(np.int64)
        ids = np.empty_like(numbers)
        hashed = self._options["oov_method"] == "farmhash"
        in_ranges(lambda a, b: vocabulary.integers(numbers[a:b], ids[a:b], hashed), flat.values)
        return _checked(self, flat, ids)


def _checked(lookup: Transform, column: Column, ids: Array) -> Array | Ragged:
    """The ids in the column's shape, unless a value had no slot to go to."""
    if not lookup._buckets:
        unknown = ids < 0
        if column.values.nulls is not None:
            unknown &= ~column.values.nulls
        if unknown.any():
            index = int(unknown.argmax())
            (token,) = lookup._unpack(strings([column.values.item(index)]))
            raise column.error(
                f"{lookup._shown(token)} is not in the vocabulary, and num_oov_indices is 0; "
                "add it, or allow an OOV slot",
                index,
            )
    return column.shaped(ids)


def _within(name: str, value: object, allowed: range) -> int:
    number = whole_number(name, value, allowed.start)
    if number not in allowed:
        raise ValueError(f"{name} must be less than {allowed.stop}, not {number}")
    return number


def _buckets(value: object) -> int:
    return _within("num_oov_indices", value, range(2**32))


def _string(name: str, value: object) -> str | bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a string or None, not {shown(value)}")
    return readable(value.encode() if isinstance(value, str) else bytes(value))


def _salt(salt: object) -> list[int] | None:
    if salt is None:
        return None
    halves = salt if isinstance(salt, Sequence) else [salt, salt]
    if len(halves) != 2:
        raise ValueError(f"salt must be one integer or two, not {shown(salt)}")
    return [_within("salt", half, INT64) for half in halves]
