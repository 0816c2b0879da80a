"""The files that hold vocabularies: our JSON, and Keras's one token a line."""

from __future__ import annotations

from collections.abc import Mapping

from tfrio.storage.documents import (
    Document,
    PathLike,
    StorageOptions,
    check_version,
    display_path,
    read_bytes,
    read_json,
    write_json,
)

FORMAT = "tfrio.vocabulary"
VERSION = 1


def read_lines(path: PathLike, storage_options: StorageOptions = None) -> list[bytes]:
    """The tokens of a text file, cut as TensorFlow cuts them."""
    lines = read_bytes(path, storage_options).removesuffix(b"\n").split(b"\n")
    lines = [line.removesuffix(b"\r") for line in lines]
    if b"" in lines:
        raise ValueError(
            f"line {lines.index(b'') + 1} of {display_path(path)} is blank; "
            "a vocabulary file has one word a line, without the mask and OOV tokens"
        )
    return lines


def to_json(value: object) -> object:
    """A token or option for JSON, which has no form of its own for bytes."""
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _from_json(value: object) -> object:
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


def save(
    path: PathLike,
    kind: str,
    options: Mapping[str, object],
    words: list[bytes | str | int | None],
    storage_options: StorageOptions,
) -> None:
    """Write a transform. Its words leave out the mask and OOV tokens."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "class": kind,
        "options": {name: to_json(value) for name, value in options.items()},
        "vocabulary": [to_json(word) for word in words],
    }
    write_json(path, document, storage_options)


def load(
    path: PathLike, kind: str, storage_options: StorageOptions
) -> tuple[Document, list[object]]:
    """The options and words that `save` wrote."""
    document = read_json(path, storage_options)
    if document.get("format") != FORMAT:
        raise ValueError(
            f"{display_path(path)} was not written by save(); for a Keras config use from_keras"
        )
    check_version(path, document, VERSION)
    try:
        if not isinstance(document["vocabulary"], list):
            raise ValueError("the vocabulary is not a list")
        found = document["class"]
        options = {name: _from_json(value) for name, value in document["options"].items()}
        words = [_from_json(word) for word in document["vocabulary"]]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{display_path(path)} is damaged: {error!r}") from None
    if found != kind:
        raise ValueError(f"{display_path(path)} holds a {found}, not a {kind}; use {found}.load")
    return options, words
