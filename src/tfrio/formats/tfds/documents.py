"""The JSON files of a TFDS folder, whose content cannot be trusted."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator

from tfrio.errors import TfrioError
from tfrio.storage.documents import Document
from tfrio.storage.sets.manifest import MAX_DOCUMENT_BYTES
from tfrio.storage.sets.naming import is_plain_name
from tfrio.storage.stores.base import Location

INFO, FEATURES, LABELS = "dataset_info.json", "features.json", ".labels.txt"


@contextlib.contextmanager
def understood(source: object) -> Iterator[None]:
    """Turns whatever goes wrong with malformed metadata into one error that names its file."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TfrioError(f"cannot use the TFDS metadata in {source}: {why}") from None


def read_text(location: Location) -> str | None:
    """A metadata file, or None if there is none."""
    stat = location.stat()
    if stat is None or stat.is_folder:
        return None
    with understood(location):
        if stat.size > MAX_DOCUMENT_BYTES:
            raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES} bytes")
        return location.read().decode()


def read_document(location: Location) -> Document | None:
    """A JSON object, or None if there is no such file."""
    if (text := read_text(location)) is None:
        return None
    with understood(location):
        document = json.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        json.dumps(document, ensure_ascii=False).encode()  # raises for text that is not Unicode
    return document


def is_file_name(name: str) -> bool:
    """Whether a file in the dataset's folder could have this name."""
    return is_plain_name(name) and len(name.encode()) < 256


def integer(value: object, least: int = 0) -> int:
    """A whole number, which protobuf's JSON gives as text if it has 64 bits."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"{value!r} is not a whole number")
    if not least <= int(value) < 2**62:
        raise ValueError(f"{value!r} is out of range")
    return int(value)
