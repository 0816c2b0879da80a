"""Convert a PIL image to the bytes of a file."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfrio.columns.column import Column, text_column
from tfrio.errors import RowError
from tfrio.system import ProcessLock, is_instance

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
# One image may stand in many rows, and threads must not move its file's position at once.
_lock = ProcessLock()


class _MadeFile(NamedTuple):
    """The owner of bytes whose format the user did not choose, so an encoding may change it."""

    data: bytes


def image_column(image: Any) -> Column:
    """Make a column of one row from a PIL image."""
    column = text_column("bytes", [_file_of(image)])
    return column.replace(owners=_MadeFile(column.owners))  # type: ignore[arg-type]


def as_pixels(value: Any) -> Any:
    """Replace a PIL image, or a list of them, by arrays, if those say all that it does."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(is_instance(each, "PIL.Image", "Image") for each in items):
        return value
    # An image that still has tiles to load may be written as its own file.
    are_plain = not any(
        getattr(each, "tile", None) or "transparency" in each.info for each in items
    )
    if not are_plain or {each.mode for each in items} not in ({"L"}, {"RGB"}, {"RGBA"}):
        return value
    arrays = [np.atleast_3d(each) for each in items]
    return arrays if items is value else arrays[0]


def made_files(owners: object) -> Iterator[bytes]:
    """Yield the files among a column's owners that came as PIL images."""
    if isinstance(owners, _MadeFile):
        yield owners.data
    elif isinstance(owners, list):
        for each in owners:
            yield from made_files(each)


def _file_of(image: Any) -> bytes:
    """Return an image's own file, if it has not been loaded and so cannot have been changed.

    Otherwise encode it without loss: as PNG, or as TIFF for a mode such as CMYK or float.
    """
    try:
        with _lock:
            file = getattr(image, "fp", None)
            if file is not None and _is_untouched(image):
                file.seek(0)
                return bytes(file.read())
            copy = image.copy()
        encoded = io.BytesIO()
        copy.save(encoded, "PNG" if copy.mode in _PNG_MODES else "TIFF")
    # Pillow finds that a lazily opened file has been closed by an assertion.
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        raise RowError(f"cannot read the PIL image; is it damaged or closed? {error}") from None
    return encoded.getvalue()


def _is_untouched(image: Any) -> bool:
    # Loading empties `tile`, and `draft` sets `decoderconfig`.
    is_lazy = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    is_still = not getattr(image, "is_animated", False)
    return bool(is_lazy) and is_still and image.format in ("JPEG", "PNG")
