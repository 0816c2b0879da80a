"""PIL images as the bytes of an image file."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from tfrio.errors import RowError
from tfrio.system import ProcessLock

if TYPE_CHECKING:
    from PIL.Image import Image

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
# One image may stand in many rows, and threads must not move its file's position at once.
_lock = ProcessLock()


def image_bytes(image: Image) -> bytes:
    """The image's own file if it has not been loaded, and so cannot have been changed.

    Otherwise a lossless encoding: PNG, or TIFF for a mode that PNG lacks, such as CMYK or float.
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


def _is_untouched(image: Image) -> bool:
    # Loading empties `tile`, and `draft` sets `decoderconfig`.
    is_lazy = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    is_still = not getattr(image, "is_animated", False)
    return bool(is_lazy) and is_still and image.format in ("JPEG", "PNG")
