"""Turn texts into sequences of ids."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column
from tfrio.errors import RowError, one_of, whole_number
from tfrio.schema.ragged import Array, Ragged, splits_from
from tfrio.storage.documents import Document
from tfrio.transforms.values import as_tokens, flat_values, in_ranges
from tfrio.transforms.vocabulary import VocabularyTransform, Words, refuse_unsupported


class TextVectorization(VocabularyTransform):
    """Turns each text into token ids, exactly as `keras.layers.TextVectorization` does.

    Id 0 is padding, 1 is any unknown token, and words start at 2.

    Args:
        max_tokens: The greatest size of the vocabulary, counting ids 0 and 1.
        standardize: `"lower_and_strip_punctuation"`, `"lower"`, `"strip_punctuation"` or None.
            Both steps touch ASCII only.
        split: `"whitespace"`, `"character"`, or None to keep each text as one token.
        ngrams: `n` for n-grams of every width up to `n`, or a sequence of widths.
        output_mode: Only `"int"`.
        output_sequence_length: Cut each row, and pad it with 0, to this length. Without it rows
            are not padded, where Keras would pad them to the longest in the batch.
        pad_to_max_tokens: Has no effect on ids.
        vocabulary: As for `set_vocabulary`. Without one, call `adapt`.
        idf_weights: Only None.
        sparse: Only False.
        ragged: Cut rows to `output_sequence_length`, but do not pad them.
        encoding: Only `"utf-8"`.
        name: Has no effect.
    """

    __module__ = "tfrio"
    _kind = "TextVectorization"

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: str | None = "lower_and_strip_punctuation",
        split: str | None = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Words | None = None,
        idf_weights: None = None,
        sparse: bool = False,
        ragged: bool = False,
        encoding: str = "utf-8",
        name: str | None = None,
    ) -> None:
        refuse_unsupported(output_mode, sparse, idf_weights, encoding=encoding)
        _check_choice(
            "standardize", standardize, "lower_and_strip_punctuation", "lower", "strip_punctuation"
        )
        _check_choice("split", split, "whitespace", "character")
        if isinstance(ngrams, Sequence):
            ngrams = [whole_number("each of ngrams", width) for width in ngrams]
            if not ngrams:
                raise ValueError("ngrams must have at least one width")
        elif ngrams is not None:
            ngrams = whole_number("ngrams", ngrams)
        if output_sequence_length is not None:
            output_sequence_length = whole_number("output_sequence_length", output_sequence_length)
        super().__init__(
            vocabulary,
            max_tokens,
            standardize=standardize,
            split=split,
            ngrams=ngrams,
            output_sequence_length=output_sequence_length,
            ragged=bool(ragged),
        )

    def __call__(self, column: Iterable[object]) -> Array | Ragged:
        """Return the ids of each text in a column.

        Returns:
            With `output_sequence_length`, an int64 array of that width, which is a masked array
            if any text is null. Without it, or with `ragged`, a `Ragged`.
        """
        return self._call(column)

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return the ids of a column in the internal layout."""
        vocabulary = self._ready().native()
        tokenizer = Tokenizer(**self._tokenizer_options())
        column = _one_text_each(as_tokens(column, integers=False))
        texts, length = flat_values(column), self._options["output_sequence_length"]
        nulls = np.zeros(len(texts), bool) if column.valid is None else ~column.valid
        if length is None or self._options["ragged"]:
            parts = in_ranges(
                lambda at: tokenizer.ragged(vocabulary, texts[at], nulls[at], length), texts
            )
            ids, lengths = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts))
            return Column("int64", ids, (splits_from(lengths),), column.valid)
        out = np.empty((len(texts), length), np.int64)
        in_ranges(lambda at: tokenizer.padded(vocabulary, texts[at], nulls[at], out[at]), texts)
        return Column("int64", out, (), column.valid)

    def _tokenizer_options(self) -> Document:
        standardize = self._options["standardize"] or ""
        ngrams = self._options["ngrams"] or 1
        return {
            "lower": "lower" in standardize,
            "strip": "strip" in standardize,
            "split": self._options["split"],
            "widths": ngrams if isinstance(ngrams, list) else range(1, ngrams + 1),
        }


def _check_choice(name: str, value: object, *choices: str) -> None:
    # A saved Keras config holds a function as a dict.
    if callable(value) or isinstance(value, dict):
        raise ValueError(
            f"{name} is a Python function, which cannot be reproduced; do that step to the column "
            f"beforehand, and use None or one of {', '.join(map(repr, choices))}"
        )
    if value is not None:
        one_of(name, value, *choices)


def _one_text_each(column: Column) -> Column:
    """Return a column with one string in each row. Like Keras, this also takes the shape (n, 1)."""
    if not column.shape:
        return column
    valid = np.ones(len(column), bool) if column.valid is None else column.valid
    lists = column.as_lists()
    wrong = valid & ((np.diff(lists.splits[0]) != 1) | (len(column.shape) > 1))
    if wrong.any():
        problem = "expected one text, but got a list; StringLookup takes lists of tokens"
        raise RowError(problem, int(wrong.argmax()))
    texts = lists.replace(values=lists.values.reshape(-1), splits=(), valid=None)
    return texts if column.valid is None else texts.spread(valid)
