"""Encoded images to arrays of pixels.

simplejpeg, a binding of libjpeg-turbo, decodes ordinary JPEGs. Pillow decodes PNG, WebP, and the
JPEGs that simplejpeg does not take. Both release the GIL.
"""

from __future__ import annotations

import hashlib
import io
import math
import struct
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from tfrio._core import memory, spans
from tfrio._core.resize import resize
from tfrio.columns.column import Column
from tfrio.errors import RowError, one_of, whole_number
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import require
from tfrio.transforms import values
from tfrio.transforms.protocol import ColumnTransform

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

# A few bytes can claim any size. This allows the largest photographs, at 512 MiB with alpha.
MAX_PIXELS = 1 << 27
# A random crop's sides are at least this share of those of the largest one that fits.
SMALLEST_CROP = 0.8

_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_JPEG_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}


class Image(ColumnTransform):
    """Decodes JPEG, PNG and WebP images to uint8 arrays of shape (height, width, channels).

    It needs the extra `images`. As in TensorFlow, EXIF orientation is ignored, and an animation
    gives its first frame.

    Args:
        size: The (height, width) to resize to, or one number for both. Without it, the images of
            a batch must all have one size.
        crop: None stretches the whole image. `"center"` takes the largest central window with
            the proportions of `size`. `"random"` takes such a window anywhere, and makes it up to
            20% smaller, but no smaller than `size`.
        flip: Mirror each row's images left to right, with probability one half.
        channels: 1 for grey, 3 for RGB, or 4 for RGB and alpha.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        channels: int = 3,
    ) -> None:
        self._size: tuple[int, int] | None = None
        if size is not None:
            sides = list(size) if isinstance(size, Iterable) else [size, size]
            if len(sides) != 2:
                raise ValueError(f"size must be (height, width) or one number, not {size!r}")
            self._size = whole_number("height", sides[0]), whole_number("width", sides[1])
            _check_size(*self._size)
        if crop is not None:
            one_of("crop", crop, "center", "random")
            if size is None:
                raise ValueError(f"crop={crop!r} needs a size")
        if flip not in (True, False):
            raise TypeError(f"flip must be True or False, not {flip!r}")
        if whole_number("channels", channels) not in _PILLOW_MODES:
            raise ValueError(f"channels must be 1, 3 or 4, not {channels}")
        self._crop, self._flip, self._channels = crop, bool(flip), int(channels)
        for module in ("simplejpeg", "PIL"):  # fail now, rather than in a loader's thread
            require(module, "images")

    def __call__(
        self, column: Iterable[object], rng: np.random.Generator | None = None
    ) -> Array | Ragged:
        """The pixels of each image in a column, whose rows may also be lists of images.

        Args:
            column: Encoded images as bytes, or PIL images.
            rng: For random crops and flips; by default a fresh one.

        Returns:
            A uint8 array of shape (rows, height, width, channels), which is a masked array if any
            row is null; a `Ragged` if the rows are lists of different lengths.
        """
        values.require_column(column)
        return self._call(column, rng)

    def __repr__(self) -> str:
        options = f"crop={self._crop!r}, flip={self._flip}, channels={self._channels}"
        return f"Image(size={self._size}, {options})"

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """The pixels of a column in the internal layout."""
        column = values.as_tokens(column, integers=False)
        encoded = values.flat_values(column)
        # One draw for each row, so that the frames of a clip are cropped and flipped alike.
        draws = np.random.default_rng(rng).random((len(column), 4)) if self._is_random else None
        out = None if self._size is None else self._allocate(column, *self._size)
        for position in range(len(encoded)):
            row = column.row_of(position)
            if column.valid is not None and not column.valid[row]:
                continue
            pixels = self._decode(spans.to_objects(encoded[position : position + 1], False)[0], row)
            if out is None:
                out = self._allocate(column, *pixels.shape[:2])
            if self._size is None and pixels.shape != out.shape[1:]:
                raise RowError(
                    f"the image has shape {pixels.shape}, but an earlier one in the batch has "
                    f"{out.shape[1:]}; give Image a size",
                    row,
                )
            self._resize(pixels, out[position], (0.5,) * 4 if draws is None else draws[row])
        out = self._allocate(column, 0, 0) if out is None else out
        shape = (*column.values.shape, *out.shape[1:])
        return Column("uint8", out.reshape(shape), column.splits, column.valid)

    @property
    def _varying_axes(self) -> tuple[int, ...]:
        return (-3, -2) if self._size is None else ()

    @property
    def _is_random(self) -> bool:
        return self._flip or self._crop == "random"

    def _digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def _allocate(self, column: Column, height: int, width: int) -> Array:
        shape = column.values.size, height, width, self._channels
        if column.valid is not None:
            return np.zeros(shape, np.uint8)
        return memory.allocate(math.prod(shape)).reshape(shape)  # reused, so no page is new

    def _decode(self, data: bytes, row: int) -> Array:
        """One image, perhaps already shrunk by a whole factor."""
        try:
            if data.startswith(b"\xff\xd8") and (pixels := self._decode_jpeg(data)) is not None:
                return pixels
            return self._decode_with_pillow(_open(data))
        except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
            raise RowError(f"cannot decode the image: {error}", row) from None

    def _shrink_factor(self, height: int, width: int) -> int:
        """How much to shrink by averaging first. Bilinear sampling alone would skip pixels."""
        if self._size is None:
            return 1
        spare = min(height / self._size[0], width / self._size[1])
        return max(int(spare * (SMALLEST_CROP if self._crop == "random" else 1)), 1)

    def _decode_jpeg(self, data: bytes) -> Array | None:
        """None for CMYK or any irregularity: Pillow tells harmless ones from fatal ones."""
        import simplejpeg

        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
            _check_size(height, width)
            if colorspace in ("CMYK", "YCCK"):
                return None
            # libjpeg-turbo can scale by any number of eighths, but only halvings are fast.
            factor = min(1 << (self._shrink_factor(height, width).bit_length() - 1), 8)
            height, width = -(-height // factor), -(-width // factor)
            pixels: Array = simplejpeg.decode_jpeg(
                data,
                _JPEG_COLORSPACES[self._channels],
                fastdct=True,  # as TensorFlow does by default
                min_height=height,
                min_width=width,
                min_factor=factor,
                buffer=memory.allocate(height * width * self._channels),
            )
        except (ValueError, KeyError):  # KeyError: a chroma subsampling that it has no name for
            return None
        return pixels

    def _decode_with_pillow(self, file: ImageFile) -> Array:
        from PIL.Image import fromarray

        _check_size(file.height, file.width)
        image = file if file.mode != "I;16" else fromarray((np.asarray(file) >> 8).astype(np.uint8))
        if "transparency" in image.info:
            image = image.convert("RGBA")
        if image.mode != _PILLOW_MODES[self._channels]:
            image = image.convert(_PILLOW_MODES[self._channels])
        if (factor := self._shrink_factor(image.height, image.width)) > 1:
            image = image.reduce(factor)
        return np.asarray(image).reshape(image.height, image.width, self._channels)

    def _resize(self, pixels: Array, out: Array, draws: Iterable[float]) -> None:
        """Crop, resize and flip one image, by four numbers between 0 and 1."""
        down, across, zoom, flip = draws
        height, width = window = pixels.shape[:2]
        if self._crop is not None:
            scale = min(height / out.shape[0], width / out.shape[1])
            if self._crop == "random":
                scale -= zoom * (scale - min(max(scale * SMALLEST_CROP, 1), scale))
            else:
                down = across = 0.5
            window = out.shape[0] * scale, out.shape[1] * scale
        # Whole pixels, so that a crop that needs no resizing is not blurred.
        top = int(down * (int(height - window[0]) + (self._crop == "random")))
        left = int(across * (int(width - window[1]) + (self._crop == "random")))
        resize(pixels, out, top, left, window[0], window[1], self._flip and flip < 0.5)


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{height} x {width} is more than the limit of {MAX_PIXELS:,} pixels")


def _open(data: bytes) -> ImageFile:
    """Open an image with Pillow. PNG and WebP may allocate at once, so their size comes first."""
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    if data.startswith(b"\xff\xd8"):
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    if data.startswith(b"\x89PNG"):
        width, height = struct.unpack_from(">II", data, 16)
        _check_size(height, width)
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        _check_size(*_webp_size(data))
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    raise ValueError(f"it is not JPEG, PNG or WebP; its {len(data)} bytes begin with {data[:12]!r}")


def _webp_size(data: bytes) -> tuple[int, int]:
    """The height and width in the header of an extended, a lossless or a lossy WebP file."""
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF
