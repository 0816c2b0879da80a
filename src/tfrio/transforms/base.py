"""What the three transforms share: holding, learning, saving and loading a vocabulary."""

from __future__ import annotations

import collections
import hashlib
import json
import os
from collections.abc import Iterable, KeysView, Mapping, Set
from typing import Any, ClassVar, Self

import numpy as np

from tfrio.columns.column import Column
from tfrio.columns.from_any import to_column
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import RowError, SchemaError, warn, whole_number
from tfrio.transforms import files
from tfrio.transforms.columns import flatten, is_column
from tfrio.transforms.counting import Counter
from tfrio.transforms.files import PathLike, StorageOptions
from tfrio.transforms.protocol import ColumnTransform
from tfrio.transforms.tables import Table
from tfrio.transforms.values import Packed, integers, readable, shown, strings


def refuse_unsupported(**options: Any) -> None:
    """Raise for a Keras option whose result we cannot reproduce."""
    encoding = options.get("encoding", "utf-8")
    supported = {
        "output_mode": (options["output_mode"] == "int", "'int'"),
        "idf_weights": (options["idf_weights"] is None, "None"),
        "sparse": (not options["sparse"], "False"),
        "invert": (not options.get("invert"), "False"),
        "encoding": (str(encoding).lower() in ("utf-8", "utf8", "utf_8"), "'utf-8'"),
    }
    cures = {
        "invert": "index get_vocabulary() to turn ids back into tokens",
        "encoding": "decode the text first",
    }
    for name, (fine, only) in supported.items():
        if not fine:
            cure = cures.get(name, "store ids, and encode them further in the model")
            raise ValueError(f"{name}={shown(options[name])} is not supported, only {only}; {cure}")


class Transform(ColumnTransform):
    """A vocabulary and the options that say how it is used.

    Inside, a token is bytes or an int.
    """

    _kind: ClassVar[str]
    _integers: ClassVar[bool] = False

    def __init__(
        self,
        options: dict[str, Any],
        vocabulary: Any,
        mask: Any,
        oov: Any,
        buckets: int,
    ) -> None:
        if options["max_tokens"] is not None:
            options["max_tokens"] = whole_number("max_tokens", options["max_tokens"], 2)
        self._options = options
        self._mask = self._token(mask)
        self._oov = self._token(oov)
        self._buckets = buckets
        self._table: Table | None = None
        if vocabulary is not None:
            self.set_vocabulary(vocabulary)

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """The ids of a column in the internal layout."""
        try:
            return to_column(self(to_numpy(column)))  # type: ignore[operator]
        except SchemaError as error:
            raise RowError(vars(error)["problem"], vars(error)["row"]) from None

    def adapt(self, data: Any) -> None:
        """Learn the vocabulary from data, replacing any earlier one.

        The most frequent tokens come first, and ties go to the greater token, as in Keras.
        Nulls are passed over.

        Args:
            data: A column, an iterable of columns, or a Dask Series or array, which is
                counted partition by partition on the current scheduler.
        """
        limit = self._options["max_tokens"]
        room = None if limit is None else limit - len(self._specials())
        if room is not None and room < 1:
            raise ValueError(
                f"max_tokens={limit} leaves no room for words, since it includes the "
                f"{len(self._specials())} mask and OOV slots"
            )
        counts = Counter(integers if self._integers else strings, self._steps()).count(data)
        found, times = Packed(counts.data, counts.offsets), counts.times
        # Only tokens that can make the cut become Python objects. Two may be special.
        if room is not None and len(times) > room + 2:
            chosen = np.flatnonzero(times >= np.partition(times, -room - 2)[-room - 2])
            data, offsets, _ = strings([found.item(index) for index in chosen.tolist()])
            found, times = Packed(data, offsets), times[chosen]
        ranked = sorted(zip(times.tolist(), self._unpack(found)), reverse=True)
        words = [token for _, token in ranked if token not in (self._mask, self._oov)]
        if not words:
            raise ValueError("adapt found no tokens in the data")
        self._set_words(words[:room])

    def set_vocabulary(self, vocabulary: Any) -> None:
        """Replace the vocabulary.

        Args:
            vocabulary: The tokens in order, with or without the leading mask and OOV tokens;
                or the path of a text file with one token a line, without them.
        """
        words = self._words_of(vocabulary)
        size, limit = len(self._specials()) + len(words), self._options["max_tokens"]
        # Keras does not hold a file to max_tokens.
        if limit is not None and size > limit and not isinstance(vocabulary, str | os.PathLike):
            raise ValueError(
                f"the vocabulary has {size} tokens with its mask and OOV slots, "
                f"more than max_tokens={limit}"
            )
        self._set_words(words)

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[Any]:
        """The tokens in order of id, ready to be a Keras layer's `vocabulary`.

        A token that is not valid UTF-8 is given as bytes.

        Args:
            include_special_tokens: Begin with the mask and OOV tokens, so that a token's
                position is its id.
        """
        tokens = self._specials() if include_special_tokens else []
        if self._table is not None:
            tokens += self._unpack(self._table.tokens)[self._table.masked :]
        return [readable(token) if isinstance(token, bytes) else token for token in tokens]

    def vocabulary_size(self) -> int:
        """The number of ids, including the mask and OOV slots."""
        return len(self._specials()) if self._table is None else self._table.size

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the options and vocabulary as JSON, replacing any file at this path or URL."""
        self._ready()
        files.save(path, self._kind, self._options, self.get_vocabulary(False), storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> Self:
        """Read what `save` wrote, from a path or URL."""
        options, words = files.load(path, cls._kind, storage_options)
        try:
            transform = cls(**options)
            transform._set_words(transform._tokens(words))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{files.shown(path)} is damaged: {error}") from None
        return transform

    def __repr__(self) -> str:
        options = "".join(f"{k}={v!r}, " for k, v in self._options.items() if v is not None)
        size = "none" if self._table is None else f"{self._table.size} tokens"
        return f"{type(self).__name__}({options}vocabulary=<{size}>)"

    def _digest(self) -> str:
        """A hash of the options and vocabulary that is the same in every process."""
        content = [self._kind, self._options, self._ready().digest]
        text = json.dumps(content, default=files.to_json, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _steps(self) -> dict[str, Any]:
        """The arguments of the core's tokenizer."""
        return {}

    def _ready(self) -> Table:
        if self._table is None:
            raise ValueError(
                f"this {self._kind} has no vocabulary; call adapt(data) or pass vocabulary="
            )
        return self._table

    def _specials(self) -> list[Any]:
        return [self._mask] * (self._mask is not None) + [self._oov] * self._buckets

    @staticmethod
    def _token(value: Any) -> Any:
        return value.encode() if isinstance(value, str) else value

    def _unpack(self, tokens: Packed) -> list[Any]:
        if not self._integers:
            return tokens.items()
        numbers: list[int] = tokens.data.view(np.int64).tolist()
        return numbers

    def _tokens(self, vocabulary: Any) -> list[Any]:
        """The tokens of a column, with None for nulls."""
        # A set has no order to give ids by.
        unordered = isinstance(vocabulary, Set) and not isinstance(vocabulary, KeysView)
        if not is_column(vocabulary):
            table = isinstance(vocabulary, Mapping) or hasattr(type(vocabulary), "columns")
            if unordered or table or not isinstance(vocabulary, Iterable):
                raise TypeError(
                    "vocabulary must be a sequence of tokens or a path, "
                    f"not {type(vocabulary).__name__}"
                )
            vocabulary = list(vocabulary)
        try:
            values, levels = flatten(vocabulary, integers if self._integers else strings)
        except SchemaError as error:
            raise ValueError(f"vocabulary, {error}") from None
        if levels:
            raise ValueError("vocabulary must be a flat sequence of tokens, but it holds lists")
        tokens = self._unpack(values)
        if values.nulls is not None:
            return [None if null else token for token, null in zip(tokens, values.nulls)]
        return tokens

    def _words_of(self, vocabulary: Any, storage_options: StorageOptions = None) -> list[Any]:
        """The words in a `vocabulary` argument, by Keras's rules."""
        words: list[Any]
        specials = self._specials()
        if isinstance(vocabulary, str | os.PathLike):
            words = files.read_lines(vocabulary, storage_options)
            if self._integers:
                try:
                    words = self._tokens([int(line) for line in words])
                except ValueError as error:
                    raise ValueError(
                        f"{files.shown(vocabulary)} must hold an integer a line: {error}"
                    ) from None
        else:
            words = self._tokens(vocabulary)
            if words[: len(specials)] == specials:
                del words[: len(specials)]
        if self._buckets and isinstance(self._oov, bytes) and self._oov in words:
            warn(
                f"the OOV token {readable(self._oov)!r} counts as an ordinary word here, as it "
                "would in Keras, and moves the ids after it; leave the special tokens out, or "
                f"begin a list with exactly {shown(self.get_vocabulary()[: len(specials)])}"
            )
        return words

    def _set_words(self, words: list[Any]) -> None:
        distinct = set(words)
        if not words:
            raise ValueError("the vocabulary is empty, mask and OOV tokens aside")
        if None in distinct:
            raise ValueError("the vocabulary holds a null")
        if len(distinct) < len(words):
            word = collections.Counter(words).most_common(1)[0][0]
            raise ValueError(f"the vocabulary repeats {self._shown(word)}")
        if self._mask in distinct:
            raise ValueError(
                f"the vocabulary holds the mask token {self._shown(self._mask)} as a word; leave "
                "it out, or begin a list with the mask and then the OOV token once for each slot"
            )
        masked = self._mask is not None
        tokens = (integers if self._integers else strings)([self._mask] * masked + words)
        self._table = Table(tokens, masked, self._buckets, self._options.get("salt"))

    @staticmethod
    def _shown(token: bytes | int) -> str:
        return shown(readable(token) if isinstance(token, bytes) else token)
