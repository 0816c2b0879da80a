"""Hold, learn, save and load a vocabulary: the base of the three vocabulary transforms."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column, concat
from tfrio.columns.from_python import NULL_IN_LIST, is_null
from tfrio.errors import RowError, warn, whole_number
from tfrio.schema.ragged import Array
from tfrio.storage import documents
from tfrio.storage.documents import Document, PathLike, StorageOptions, display_path
from tfrio.transforms import values
from tfrio.transforms.protocol import ColumnTransform, row_error
from tfrio.transforms.tables import Table, shared_table
from tfrio.transforms.values import Packed, Token, readable, shown, shown_token

Words: TypeAlias = "Iterable[str | bytes | int] | PathLike"
_Counts: TypeAlias = tuple[Packed, Array]  # distinct tokens, and how often each occurred

FORMAT, VERSION = "tfrio.vocabulary", 1
_FAN_IN = 8


def refuse_unsupported(
    output_mode: str,
    sparse: bool,
    idf_weights: object = None,
    invert: bool = False,
    encoding: str = "utf-8",
) -> None:
    """Raise for a Keras option whose result we cannot reproduce."""
    later = "store ids, and encode them further in the model"
    is_utf8 = str(encoding).lower() in ("utf-8", "utf8", "utf_8")
    for name, value, is_fine, only, cure in (
        ("output_mode", output_mode, output_mode == "int", "int", later),
        ("idf_weights", idf_weights, idf_weights is None, None, later),
        ("sparse", sparse, not sparse, False, later),
        ("invert", invert, not invert, False, "index get_vocabulary() to turn ids into tokens"),
        ("encoding", encoding, is_utf8, "utf-8", "decode the text first"),
    ):
        if not is_fine:
            raise ValueError(f"{name}={shown(value)} is not supported, only {only!r}; {cure}")


class VocabularyTransform(ColumnTransform):
    """A vocabulary and the options that say how it is used. It pickles as what `save` writes."""

    _kind: ClassVar[str]
    _integers: ClassVar[bool] = False
    _table: Table | None = None
    _pickled: Document | None = None  # kept, since Dask and Spark may pickle it for every task

    def __init__(self, vocabulary: Words | None, max_tokens: int | None, **options: Any) -> None:
        limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 2)
        self._options: Document = {"max_tokens": limit, **options}
        if vocabulary is not None:
            self.set_vocabulary(vocabulary)

    def adapt(self, data: Iterable[object]) -> None:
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
        found, times = _Counter(self._integers, self._tokenizer_options()).count(data)
        # Only tokens that can make the cut become Python objects. Two may be special.
        tokens = found.column()
        if room is not None and len(times) > room + 2:
            chosen = np.flatnonzero(times >= np.partition(times, -room - 2)[-room - 2])
            tokens, times = tokens.take(chosen), times[chosen]
        ranked = sorted(zip(times.tolist(), Packed.of(tokens).unpack(self._integers)), reverse=True)
        specials = self._mask, self._oov
        words = [token for _, token in ranked if token not in specials]
        if not words:
            raise ValueError("adapt found no tokens in the data")
        self._set_words(words[:room])

    def set_vocabulary(self, vocabulary: Words) -> None:
        """Replace the vocabulary.

        Args:
            vocabulary: The tokens in order, with or without the leading mask and OOV tokens;
                the path of such a list in JSON; or that of a text file with one token a line,
                without them.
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
        """Return the tokens in order of id, ready to be a Keras layer's `vocabulary`.

        A token that is not valid UTF-8 is given as bytes.

        Args:
            include_special_tokens: Begin with the mask and OOV tokens, so that a token's
                position is its id.
        """
        tokens = self._specials() if include_special_tokens else []
        if self._table is not None:
            tokens += self._table.tokens.unpack(self._integers)[self._table.masked :]
        return [readable(token) if isinstance(token, bytes) else token for token in tokens]

    def vocabulary_size(self) -> int:
        """Return the number of ids, including the mask and OOV slots."""
        return len(self._specials()) if self._table is None else self._table.size

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the options and vocabulary as JSON, replacing any file at this path or URL."""
        self._ready()
        documents.write_json(path, self._document(), storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> Self:
        """Read what `save` wrote, from a path or URL."""
        document, name = documents.read_json(path, storage_options), display_path(path)
        if document.get("format") != FORMAT:
            raise ValueError(f"{name} was not written by save(); for a Keras config use from_keras")
        documents.check_version(path, document, VERSION)
        if (found := document.get("class", cls._kind)) != cls._kind:
            raise ValueError(f"{name} holds a {found}, not a {cls._kind}; use {found}.load")
        try:
            transform = cls(**_options_in(document))
            transform._load_words(document["vocabulary"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is damaged: {error!r}") from None
        return transform

    def _document(self) -> Document:
        """Return the options and words as JSON. The words leave out the mask and OOV tokens."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "class": self._kind,
            "options": {name: _to_json(value) for name, value in self._options.items()},
            "vocabulary": [_to_json(word) for word in self.get_vocabulary(False)],
        }

    def _load_words(self, words: object) -> Table:
        if not isinstance(words, list):
            raise ValueError("the vocabulary is not a list")
        self._set_words(self._tokens([_from_json(word) for word in words]))
        return self._ready()

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled is None:
            document = self._document()
            # As text, the words need not be parsed by a process that already has their table.
            words = None if self._table is None else json.dumps(document["vocabulary"])
            self._pickled = document | {"vocabulary": words}
        return {
            key: value for key, value in vars(self).items() if key not in ("_options", "_table")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Releases up to 0.2.0 pickled the attributes themselves.
        if document := state.get("_pickled"):
            self._options = _options_in(document)
            if words := document["vocabulary"]:
                key = f"{self._kind}{self._options}{words}"
                self._table = shared_table(key, lambda: self._load_words(json.loads(words)))
        vars(self).update(state)

    def __repr__(self) -> str:
        options = "".join(f"{k}={v!r}, " for k, v in self._options.items() if v is not None)
        size = "none" if self._table is None else f"{self._table.size} tokens"
        return f"{type(self).__name__}({options}vocabulary=<{size}>)"

    def _digest(self) -> str:
        """Hash the options and the vocabulary, alike in every process."""
        content = [self._kind, self._options, self._ready().digest]
        text = json.dumps(content, default=_to_json, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _id_digest(self) -> str:
        # Lengths, limits and the way text is cut into tokens do not change what an id stands for.
        hashes = self._options.get("oov_method") == "farmhash" and self._buckets > 1
        return self._ready().digest + "+farmhash" * hashes

    def _to_column(self, data: object) -> Column:
        return values.token_column(data, self._integers)

    def _tokenizer_options(self) -> Document:
        """Return the arguments of the native tokenizer."""
        return {}

    def _ready(self) -> Table:
        if self._table is None:
            raise ValueError(
                f"this {self._kind} has no vocabulary; call adapt(data) or pass vocabulary="
            )
        return self._table

    # The defaults are those of TextVectorization, which has no such options.

    @property
    def _mask(self) -> Token | None:
        return values.as_token(self._options.get("mask_token", ""))

    @property
    def _oov(self) -> Token | None:
        return values.as_token(self._options.get("oov_token", "[UNK]"))

    @property
    def _buckets(self) -> int:
        return int(self._options.get("num_oov_indices", 1))

    def _specials(self) -> list[Token | None]:
        return [self._mask] * (self._mask is not None) + [self._oov] * self._buckets

    def _tokens(self, vocabulary: object) -> list[Token | None]:
        """List the tokens in a sequence or column, with None for nulls."""
        if not values.is_column(vocabulary):
            # A set has no order to give ids by.
            is_set = isinstance(vocabulary, Set) and not isinstance(vocabulary, KeysView)
            is_table = isinstance(vocabulary, Mapping) or hasattr(type(vocabulary), "columns")
            if is_set or is_table or not isinstance(vocabulary, Iterable):
                kind = type(vocabulary).__name__
                raise TypeError(f"vocabulary must be a sequence of tokens or a path, not {kind}")
            vocabulary = list(vocabulary)
        try:
            column = self._to_column(vocabulary)
        except RowError as error:
            raise ValueError(f"vocabulary, {row_error(error)}") from None
        if column.shape:
            raise ValueError("vocabulary must be a flat sequence of tokens, but it holds lists")
        tokens = Packed.of(column).unpack(self._integers)
        valid = [True] * len(tokens) if column.valid is None else column.valid
        return [token if is_valid else None for token, is_valid in zip(tokens, valid)]

    def _words_of(
        self, vocabulary: Words, storage_options: StorageOptions = None, has_specials: bool = False
    ) -> list[Token | None]:
        """List the words in a `vocabulary` argument, by Keras's rules.

        Args:
            has_specials: A text file may begin with the mask and OOV tokens, as a list always may.
        """
        specials = self._specials()
        if isinstance(vocabulary, str | os.PathLike):
            content = documents.read_bytes(vocabulary, storage_options)
            if (listed := _json_list(content)) is not None:
                return self._words_of(listed)
            lines = _lines(
                content, display_path(vocabulary), self._integers, specials * has_specials
            )
            words = self._tokens(lines)
        else:
            words, has_specials = self._tokens(vocabulary), True
        if has_specials and words[: len(specials)] == specials:
            del words[: len(specials)]
        if self._buckets and isinstance(self._oov, bytes) and self._oov in words:
            warn(
                f"the OOV token {readable(self._oov)!r} counts as an ordinary word here, as it "
                "would in Keras, and moves the ids after it; leave the special tokens out, or "
                f"begin a list with exactly {shown(self.get_vocabulary()[: len(specials)])}"
            )
        return words

    def _set_words(self, words: Sequence[Token | None]) -> None:
        distinct = set(words)
        if not words:
            raise ValueError("the vocabulary is empty, mask and OOV tokens aside")
        if None in distinct:
            raise ValueError("the vocabulary holds a null")
        if len(distinct) < len(words):
            word = collections.Counter(words).most_common(1)[0][0]
            raise ValueError(f"the vocabulary repeats {shown_token(word)}")
        if self._mask in distinct:
            raise ValueError(
                f"the vocabulary holds the mask token {shown_token(self._mask)} as a word; leave "
                "it out, or begin a list with the mask and then the OOV token once for each slot"
            )
        masked = self._mask is not None
        tokens = Packed.of(self._to_column([self._mask, *words][not masked :]))
        self._table = Table(tokens, masked, self._buckets, self._options.get("salt"))
        self._pickled = None


def _json_list(content: bytes) -> list[Any] | None:
    try:
        listed = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return listed if isinstance(listed, list) else None


def _lines(content: bytes, name: str, integers: bool, leading: list[Token | None]) -> list[Token]:
    """Cut a text file as TensorFlow does. Only the `leading` tokens may be blank."""
    lines = [line.removesuffix(b"\r") for line in content.removesuffix(b"\n").split(b"\n")]
    start = len(leading) if lines[: len(leading)] == leading else 0
    if b"" in lines[start:]:
        raise ValueError(
            f"line {lines.index(b'', start) + 1} of {name} is blank; "
            "a vocabulary file has one word a line, without the mask and OOV tokens"
        )
    try:
        return [int(line) if integers else line for line in lines]
    except ValueError as error:
        raise ValueError(f"{name} must hold an integer a line: {error}") from None


def _to_json(value: object) -> object:
    """Convert a token or option for JSON, which has no form of its own for bytes."""
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _from_json(value: object) -> object:
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


def _options_in(document: Document) -> Document:
    return {name: _from_json(value) for name, value in document["options"].items()}


def _counts(tokenizer: Tokenizer, strings: Array, weights: Array | None = None) -> _Counts:
    data, offsets, times = tokenizer.count(strings, None, weights)
    return Packed(data, offsets), times


def _merge(*parts: _Counts) -> _Counts:
    if len(parts) == 1:
        return parts[0]
    strings = concat([tokens.column() for tokens, _ in parts])
    return _counts(Tokenizer(), strings.values, np.concatenate([times for _, times in parts]))


@dataclasses.dataclass
class _Counter:
    """Counts one transform's tokens. It is small and picklable, so Dask tasks can carry it."""

    integers: bool
    tokenizer_options: Document

    def count(self, data: object) -> _Counts:
        """Count a column, an iterable of columns, or a Dask Series or array."""
        kind = type(data)
        # A Dask Series has columns too.
        is_table = hasattr(kind, "columns") and getattr(data, "ndim", 2) != 1
        if not (is_table or isinstance(data, str | bytes | Mapping)):
            if hasattr(kind, "__dask_graph__") and hasattr(kind, "to_delayed"):
                return self._dask(data)
            if values.is_column(data) and not _is_list_of_chunks(data):
                return self._column(data)
            if isinstance(data, Iterable):
                return self._chunks(data)
        raise TypeError(
            f"adapt takes a column, an iterable of columns or a Dask Series, not {kind.__name__}"
        )

    def _column(self, data: object, within: str = "") -> _Counts:
        try:
            column = self._tokens(data)
        except RowError as error:
            raise row_error(error, within) from None
        strings = values.as_byte_strings(column.without_nulls())
        spans, tokenizer = strings.values, Tokenizer(**self.tokenizer_options)
        return _merge(*values.in_ranges(lambda at: _counts(tokenizer, spans[at]), spans))

    def _tokens(self, data: object) -> Column:
        try:
            return values.token_column(data, self.integers)
        except RowError as error:
            # A column cannot hold a null inside a list, but counting can pass over it.
            if error.problem is not NULL_IN_LIST:
                raise
            return values.token_column(_without_nulls(data, keep=True), self.integers)

    def _chunks(self, chunks: Iterable[object]) -> _Counts:
        total, parts, waiting = self._column([]), [], 0
        for number, chunk in enumerate(chunks):
            parts.append(self._column(chunk, f"chunk {number}, "))
            waiting += len(parts[-1][1]) + 64
            # Merging only when the new counts outweigh the old keeps the total work linear.
            if waiting > max(len(total[1]), 1 << 16):
                total, parts, waiting = _merge(total, *parts), [], 0
        return _merge(total, *parts)

    def _dask(self, data: Any) -> _Counts:
        from dask import delayed

        partitions = data.to_delayed()
        partitions = partitions.ravel() if isinstance(partitions, np.ndarray) else partitions
        count, merge = delayed(self._column), delayed(_merge)
        tasks = [count(part, f"partition {number}, ") for number, part in enumerate(partitions)]
        while len(tasks) > 1:
            tasks = [merge(*tasks[i : i + _FAN_IN]) for i in range(0, len(tasks), _FAN_IN)]
        tokens, times = tasks[0].compute()
        return tokens, times


def _without_nulls(value: object, keep: bool = False) -> object:
    """Convert to nested Python lists without nulls or NaN. With `keep`, null rows stay."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            value = getattr(value, method)()
    if not isinstance(value, list | tuple):
        return value
    items = map(_without_nulls, value)
    return [item for item in items if keep or not (is_null(item) or item != item)]


def _is_list_of_chunks(data: object) -> bool:
    # Nested lists and arrays count the same as rows, which is quicker when there are many.
    first = data[0] if isinstance(data, list | tuple) and data else None
    return values.is_column(first) and not isinstance(first, list | tuple | np.ndarray)
