"""The files that hold vocabularies: our JSON, and Keras's one token a line."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tfrio.storage.stores.paths import Locator, redacted

PathLike: TypeAlias = "str | os.PathLike[str]"
StorageOptions: TypeAlias = "Mapping[str, Any] | None"

FORMAT = "tfrio.vocabulary"
VERSION = 1


def shown(path: PathLike) -> str:
    """A path or URL for a message, without credentials."""
    return redacted(os.fsdecode(path))


def _read(path: PathLike, storage_options: StorageOptions) -> bytes:
    location = Locator(storage_options)(path)
    if fs := getattr(location.store, "fs", None):
        # A cached listing would give the old size of a file that another process has replaced.
        fs.invalidate_cache(location.path)
    return location.read()


def _write(path: PathLike, content: bytes, storage_options: StorageOptions) -> None:
    location = Locator(storage_options)(path)
    if location.store.is_remote:
        location.write(content)
        return
    target = Path(location.path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with staged.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, target)
    finally:
        staged.unlink(missing_ok=True)


def read_lines(path: PathLike, storage_options: StorageOptions = None) -> list[bytes]:
    """The tokens of a text file, cut as TensorFlow cuts them."""
    lines = _read(path, storage_options).removesuffix(b"\n").split(b"\n")
    lines = [line.removesuffix(b"\r") for line in lines]
    if b"" in lines:
        raise ValueError(
            f"line {lines.index(b'') + 1} of {shown(path)} is blank; "
            "a vocabulary file has one word a line, without the mask and OOV tokens"
        )
    return lines


def read_json(path: PathLike, storage_options: StorageOptions) -> dict[str, Any]:
    """A file that holds one JSON object."""
    content = _read(path, storage_options)
    try:
        document = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{shown(path)} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{shown(path)} must hold a JSON object, not a {type(document).__name__}")
    return document


def to_json(value: Any) -> Any:
    """A token or option for JSON, which has no form of its own for bytes."""
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def _from_json(value: Any) -> Any:
    return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value


def save(
    path: PathLike,
    kind: str,
    options: Mapping[str, Any],
    words: list[Any],
    storage_options: StorageOptions,
) -> None:
    """Write a transform. Its words leave out the mask and OOV tokens."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "class": kind,
        "options": options,
        "vocabulary": words,
    }
    text = json.dumps(document, default=to_json, ensure_ascii=False, indent=1)
    _write(path, f"{text}\n".encode(), storage_options)


def load(
    path: PathLike, kind: str, storage_options: StorageOptions
) -> tuple[dict[str, Any], list[Any]]:
    """The options and words that `save` wrote."""
    document = read_json(path, storage_options)
    if document.get("format") != FORMAT:
        raise ValueError(
            f"{shown(path)} was not written by save(); for a Keras config use from_keras"
        )
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{shown(path)} has format version {version}, but this tfrio reads up to {VERSION}; "
            "upgrade tfrio"
        )
    try:
        if version != VERSION or not isinstance(document["vocabulary"], list):
            raise ValueError("no valid version and vocabulary")
        found = document["class"]
        options = {name: _from_json(value) for name, value in document["options"].items()}
        words = [_from_json(word) for word in document["vocabulary"]]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{shown(path)} is damaged: {error!r}") from None
    if found != kind:
        raise ValueError(f"{shown(path)} holds a {found}, not a {kind}; use {found}.load")
    return options, words
