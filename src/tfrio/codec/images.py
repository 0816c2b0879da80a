"""Read and make single image files.

simplejpeg, a binding of libjpeg-turbo, handles ordinary JPEGs, and Pillow reads the rest. PNGs are
made here, since Pillow cannot write 16-bit colour. All of them release the GIL.
"""

from __future__ import annotations

import io
import struct
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrio.schema.images import ImageType
from tfrio.schema.ragged import Array
from tfrio.system import require

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

# A few bytes can claim any size. This allows the largest photographs, at 512 MiB with alpha.
MAX_PIXELS = 1 << 27
JPEG_START, PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
# What Pillow raises for a bad file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, KeyError, struct.error)

# A text chunk that follows the header in our PNGs of floats. Those of TFDS have no such mark.
_FLOAT_MARK = b"tEXttfrio\0float32"
_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_PNG_CHANNELS = {kind: channels for channels, kind in _PNG_COLOR_TYPES.items()}


def check_size(height: int, width: int) -> None:
    """Raise ValueError for an image that is empty, or too large to decode."""
    if height * width > MAX_PIXELS:
        raise ValueError(f"{height} x {width} is more than the limit of {MAX_PIXELS:,} pixels")
    if height < 1 or width < 1:
        raise ValueError(f"an image of {height} x {width} has no pixels")


def format_of(data: bytes) -> str | None:
    """Return "jpeg" or "png", or None for any other file."""
    return "jpeg" if data.startswith(JPEG_START) else "png" if data.startswith(PNG_START) else None


def open_file(data: bytes) -> ImageFile:
    """Read a file's header with Pillow. Opening may allocate, so the size is checked first."""
    if data.startswith(JPEG_START):
        plugin = "Jpeg"
    elif data.startswith(PNG_START):
        plugin = "Png"
        check_size(*struct.unpack_from(">II", data, 16)[::-1])
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        plugin = "WebP"
        check_size(*_webp_size(data))
    elif data.startswith((b"GIF8", b"BM")):
        plugin = "Bmp" if data.startswith(b"BM") else "Gif"
    else:
        raise ValueError(
            f"it is not JPEG, PNG, WebP, GIF or BMP; its {len(data)} bytes begin with {data[:12]!r}"
        )
    opener = getattr(require(f"PIL.{plugin}ImagePlugin", "images"), f"{plugin}ImageFile")
    try:
        file: ImageFile = opener(io.BytesIO(data))
    except require("PIL.Image", "images").DecompressionBombError:  # a frame larger than its GIF
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    check_size(file.height, file.width)
    return file


def _webp_size(data: bytes) -> tuple[int, int]:
    """Read the height and width of an extended, a lossless or a lossy WebP file."""
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF


def has_16_bits(data: bytes) -> bool:
    """Tell whether this is a PNG with 16 bits for each channel."""
    return data[24:25] == b"\x10" and data.startswith(PNG_START)


def is_marked_as_floats(data: bytes) -> bool:
    """Tell whether `encode_png` made this file from floats."""
    return data.startswith(_FLOAT_MARK, 37)


def type_of(data: bytes) -> ImageType:
    """Describe a file from its header."""
    file = open_file(data)
    if is_marked_as_floats(data):
        return ImageType("png", "float32", (file.height, file.width, 1))
    if has_16_bits(data):
        return ImageType("png", "uint16", (file.height, file.width, _PNG_CHANNELS[data[25]]))
    channels = {"1": 1, "L": 1, "LA": 2, "RGBA": 4}.get(file.mode, 3)
    if file.mode == "P" and "transparency" in file.info:
        channels = 4
    return ImageType(format_of(data), "uint8", (file.height, file.width, channels))


def decode_16_bits(data: bytes) -> Array:
    """Decode a 16-bit PNG to (height, width, channels).

    Pillow keeps only the high bytes of colour, so it is told to unpack the low ones too.
    """

    def unpacked(raw_mode: str) -> Array:
        file: Any = open_file(data)
        file.tile = [tile._replace(args=raw_mode) for tile in file.tile]
        return np.asarray(file)

    file = open_file(data)
    if (channels := _PNG_CHANNELS[data[25]]) == 1:
        return np.asarray(file, np.uint16)[..., None]
    if channels == 2:
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    pixels: Array = np.asarray(file, np.uint16) << 8 | unpacked(f"{file.mode};16L")
    return pixels


def encode_jpeg(pixels: Array) -> bytes:
    """Compress uint8 grey or RGB pixels, with the defaults of `tf.io.encode_jpeg`."""
    colors, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    encode = require("simplejpeg", "images").encode_jpeg
    return bytes(encode(np.ascontiguousarray(pixels), 95, colors, sampling))


def encode_png(pixels: Array) -> bytes:
    """Compress pixels of uint8 or uint16, or one channel of float32, without loss."""
    marks = [_FLOAT_MARK] if pixels.dtype.kind == "f" else []
    if marks:
        pixels = np.ascontiguousarray(pixels, "<f4").view(np.uint8)
    height, width, channels = pixels.shape
    plain = np.ascontiguousarray(pixels, f">u{pixels.itemsize}").view(np.uint8).reshape(height, -1)
    # Each row starts with the number of its filter. Filter 2 subtracts the row above.
    rows = np.full((height, 1 + plain.shape[1]), 2, np.uint8)
    rows[:, 1:] = plain
    rows[1:, 1:] -= plain[:-1]
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, _PNG_COLOR_TYPES[channels])
    chunks = b"IHDR" + header, *marks, b"IDAT" + zlib.compress(rows.data, 3), b"IEND"
    return PNG_START + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
