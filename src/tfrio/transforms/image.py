"""`Image`: decode a column of image files to an array of pixels."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfrio._core import memory, spans
from tfrio.codec import images
from tfrio.columns.column import Column
from tfrio.errors import RowError, one_of, whole_number
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.images import PIXEL_DTYPES
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import require
from tfrio.transforms import cropping, values
from tfrio.transforms.cropping import SMALLEST_CROP, Window
from tfrio.transforms.protocol import BatchRng, ColumnTransform

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_JPEG_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([0.299, 0.587, 0.114])


class _Crop:
    """One row's random numbers, and the window that its first image got from them."""

    def __init__(self, draws: list[float] | None) -> None:
        self.draws = draws  # down, across, zoom, flip, and then two for each attempt
        self.first: tuple[int, int, bool, Window] | None = None  # height, width, labels


class Image(ColumnTransform):
    """Decodes JPEG, PNG, WebP, GIF and BMP files to arrays of shape (height, width, channels).

    It needs the extra `images`. EXIF orientation is ignored, and an animation gives its first
    frame. The `Image` transforms of one mapping crop and flip all the images of a record alike.

    Args:
        size: The (height, width) to resize to, or one number for both. Without it, the images of
            a batch must all have one size.
        crop: None stretches the whole image. `"center"` takes the largest central window with
            the proportions of `size`. `"random"` takes such a window anywhere, and makes it up to
            20% smaller, but no smaller than `size`.
        flip: Mirror each row's images left to right, with probability one half.
        channels: 1 for grey, 3 for RGB, or 4 for RGB and alpha. By default 3, but 1 for labels
            and for floats, and for a feature that declares one channel of uint16.
        scale: With `"random"`, the range of the window's share of the image's area. With
            `"center"`, its share of the sides of the largest window.
        ratio: With `"random"`, the range of the window's width over its height.
        labels: The pixels are class ids: keep a palette's indices, and never blend two values.
        dtype: By default what the feature declares, or else uint8. A 16-bit file needs "uint16",
            or "uint8" to keep its high bytes. "float32" is for floats that are packed as in TFDS.
    """

    # The defaults on the class serve pickles from before these options existed.
    _scale: tuple[float, float] | None = None
    _ratio: tuple[float, float] | None = None
    _labels = False
    _dtype: str | None = None
    _declared: str | None = None  # the dtype of the feature's pixels

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        channels: int | None = None,
        *,
        scale: float | Sequence[float] | None = None,
        ratio: float | Sequence[float] | None = None,
        labels: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._size: tuple[int, int] | None = None
        if size is not None:
            sides = list(size) if isinstance(size, Iterable) else [size, size]
            if len(sides) != 2:
                raise ValueError(f"size must be (height, width) or one number, not {size!r}")
            self._size = whole_number("height", sides[0]), whole_number("width", sides[1])
            images.check_size(*self._size)
        if crop is not None:
            one_of("crop", crop, "center", "random")
            if size is None:
                raise ValueError(f"crop={crop!r} needs a size")
        for name, flag in ("flip", flip), ("labels", labels):
            if flag not in (True, False):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        if channels is not None and whole_number("channels", channels) not in _PILLOW_MODES:
            raise ValueError(f"channels must be 1, 3 or 4, not {channels}")
        if dtype is not None:
            self._dtype = dtypes.parse(dtype)
            one_of("dtype", self._dtype, *PIXEL_DTYPES)
        if labels and channels not in (None, 1):
            raise ValueError(f"labels=True gives one channel, so leave out channels={channels}")
        self._scale, self._ratio = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
        if crop != "random" and (ratio is not None or np.ndim(scale)):  # type: ignore[arg-type]
            raise ValueError("ratio, or a range as scale, needs crop='random'")
        if crop is None and scale is not None:
            raise ValueError("scale needs crop='center' or crop='random'")
        self._crop, self._flip, self._labels = crop, bool(flip), bool(labels)
        self._channels = channels and int(channels)
        for module in ("simplejpeg", "PIL"):  # fail now, rather than in a loader's thread
            require(module, "images")

    def __call__(
        self, column: Iterable[object], rng: np.random.Generator | None = None
    ) -> Array | Ragged:
        """Decode each image in a column, whose rows may also be lists of images.

        Args:
            column: Encoded images as bytes, or PIL images.
            rng: For random crops and flips; by default a fresh one.

        Returns:
            An array of shape (rows, height, width, channels), which is a masked array if any row
            is null; a `Ragged` if the rows are lists of different lengths.
        """
        values.require_column(column)
        # Each call draws anew, even inside a function that was given a batch's generator.
        return self._call(column, np.random.default_rng(getattr(rng, "bit_generator", rng)))

    def __repr__(self) -> str:
        options = f"crop={self._crop!r}, flip={self._flip}, channels={self._depth}"
        for name in ("scale", "ratio", "labels", "dtype"):
            options += f", {name}={value!r}" if (value := getattr(self, f"_{name}")) else ""
        return f"Image(size={self._size}, {options})"

    def _for_feature(self, feature: Feature) -> Image:
        if feature.image is None or feature.image.dtype is None:
            return self
        bound = copy.copy(self)
        bound._declared, shape = feature.image.dtype, feature.image.shape
        if bound._declared == "uint16" and shape and shape[2] == 1:
            bound._channels = self._channels or 1
        return bound

    @property
    def _out_dtype(self) -> str:
        return self._dtype or self._declared or "uint8"

    @property
    def _depth(self) -> int:
        """The number of channels in the result."""
        return self._channels or (1 if self._labels or self._out_dtype == "float32" else 3)

    @property
    def _varying_axes(self) -> tuple[int, ...]:
        return (-3, -2) if self._size is None else ()

    @property
    def _is_random(self) -> bool:
        return self._flip or self._crop == "random"

    def _digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Decode a column in the internal layout."""
        if self._declared and (self._declared == "float32") != (self._out_dtype == "float32"):
            raise RowError(
                f"the images are {self._declared}, so they cannot be decoded as {self._dtype}; "
                "leave out dtype=, and convert the pixels in a function after Image"
            )
        column = values.as_tokens(column, integers=False)
        encoded, crops = values.flat_values(column), self._crops(len(column), rng)
        out = None if self._size is None else self._allocate(column, *self._size)
        for position in range(len(encoded)):
            row = column.row_of(position)
            if column.valid is not None and not column.valid[row]:
                continue
            data, crop = spans.to_objects(encoded[position : position + 1], False)[0], crops[row]
            try:
                pixels, window = self._decode(data, crop)
            except images.DAMAGE as error:
                raise RowError(f"cannot decode the image: {error}", row) from None
            if out is None:
                out = self._allocate(column, *pixels.shape[:2])
            if self._size is None and pixels.shape != out.shape[1:]:
                raise RowError(
                    f"the image has shape {pixels.shape}, but an earlier one in the batch has "
                    f"{out.shape[1:]}; give Image a size",
                    row,
                )
            flip = self._flip and crop.draws is not None and crop.draws[3] < 0.5
            cropping.resample(pixels, out[position], window, flip, self._labels)
        out = self._allocate(column, 0, 0) if out is None else out
        shape = (*column.values.shape, *out.shape[1:])
        return Column(self._out_dtype, out.reshape(shape), column.splits, column.valid)

    def _allocate(self, column: Column, height: int, width: int) -> Array:
        shape, dtype = (column.values.size, height, width, self._depth), np.dtype(self._out_dtype)
        if column.valid is not None:
            return np.zeros(shape, dtype)
        # This memory is reused, so no page is new.
        return memory.allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    # Windows

    def _crops(self, rows: int, rng: np.random.Generator | None) -> list[_Crop]:
        """Draw each row's crop, unless another feature of the batch already has."""
        if not self._is_random:
            return [_Crop(None)] * rows
        shared = rng.shared if isinstance(rng, BatchRng) else {}
        counts = [4, 2 * cropping.ATTEMPTS] if self._scale or self._ratio else [4]
        for count in counts:
            if (rows, count) not in shared:
                shared[rows, count] = np.random.default_rng(rng).random((rows, count))
        proportions = self._size and self._size[0] / self._size[1]
        key = rows, self._crop, self._scale, self._ratio, proportions
        if key not in shared:
            draws = np.hstack([shared[rows, count] for count in counts])
            shared[key] = list(map(_Crop, draws.tolist()))
        crops: list[_Crop] = shared[key]
        return crops

    def _window(
        self, height: int, width: int, crop: _Crop, usable: Callable[[int], int]
    ) -> tuple[Window, int]:
        """Choose an image's window, and by what factor to shrink the image first.

        Bilinear sampling alone would skip pixels. `usable` lowers a factor to one that the decoder
        can apply.
        """
        if self._size is None:
            return Window(0, 0, height, width), 1
        size, draws = self._size, crop.draws if self._crop == "random" else None
        if self._scale or self._ratio:
            ratio, scale = size[1] / size[0], self._scale or (SMALLEST_CROP**2, 1)
            if draws:
                window = cropping.by_area(height, width, scale, self._ratio or (ratio,) * 2, draws)
            else:
                window = cropping.central(height, width, ratio, scale[0])
            window = self._aligned(window, height, width, crop)
            return window, usable(max(int(min(window.height / size[0], window.width / size[1])), 1))
        spare = min(height / size[0], width / size[1]) * (SMALLEST_CROP if draws else 1)
        factor = usable(max(int(spare), 1))
        shrunk = -(-height // factor), -(-width // factor)
        window = cropping.fitted(*shrunk, size, draws) if self._crop else Window(0, 0, *shrunk)
        return self._aligned(window.scaled(factor, factor), height, width, crop), factor

    def _aligned(self, own: Window, height: int, width: int, crop: _Crop) -> Window:
        """Prefer the window of the row's first image, unless that would distort this one."""
        if self._crop != "random":
            return own
        if crop.first is None:
            crop.first = height, width, self._labels, own
            return own
        tall, wide, labels, window = crop.first
        # The proportions count as the same if rounding the sides explains the difference.
        is_alike = abs(height * wide - width * tall) <= max(height + width, tall + wide)
        if is_alike or labels or self._labels:
            return window.scaled(height / tall, width / wide)
        return own

    # Pixels

    def _decode(self, data: bytes, crop: _Crop) -> tuple[Array, Window]:
        """Decode one image, perhaps already shrunk, and choose the window of those pixels."""
        dtype = self._out_dtype
        is_plain = dtype == "uint8" and not self._labels
        is_jpeg = data.startswith(images.JPEG_START)
        if is_plain and is_jpeg and (found := self._decode_jpeg(data, crop)):
            return found
        image: Any = images.open_file(data)
        window, factor = self._window(
            image.height, image.width, crop, lambda f: f if is_plain else 1
        )
        if dtype == "float32":
            if image.format != "PNG" or image.mode != "RGBA" or images.has_16_bits(data):
                raise ValueError(
                    "dtype='float32' is for floats that are packed into an RGBA PNG, as in TFDS; "
                    "leave it out, and convert the pixels in a function after Image"
                )
            return _with_channels(np.asarray(image).view("<f4"), self._depth), window
        if images.is_marked_as_floats(data):
            raise ValueError("it holds floats; pass dtype='float32' to Image")
        if images.has_16_bits(data):
            if dtype == "uint8" and not self._dtype:
                raise ValueError(
                    "it has 16 bits for each channel; pass dtype='uint16' to Image, or "
                    "dtype='uint8' to accept the loss"
                )
            pixels = images.decode_16_bits(data)
            if self._labels:
                return _class_ids(pixels, dtype), window
            if not is_plain:
                return _with_channels(pixels, self._depth), window
            narrow = (pixels >> 8).astype(np.uint8)
            image = require("PIL.Image", "images").fromarray(
                narrow[..., 0] if narrow.shape[2] == 1 else narrow
            )
        elif self._labels:
            return _class_ids(np.atleast_3d(np.asarray(image).astype(np.uint8)), dtype), window
        if "transparency" in image.info:
            image = image.convert("RGBA")
        if image.mode != _PILLOW_MODES[self._depth]:
            image = image.convert(_PILLOW_MODES[self._depth])
        image = image.reduce(factor) if factor > 1 else image
        return np.atleast_3d(np.asarray(image)), window.scaled(1 / factor, 1 / factor)

    def _decode_jpeg(self, data: bytes, crop: _Crop) -> tuple[Array, Window] | None:
        """Return None for CMYK or any irregularity: Pillow tells harmless ones from fatal ones."""
        import simplejpeg

        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
            images.check_size(height, width)
            if colorspace in ("CMYK", "YCCK"):
                return None
            window, factor = self._window(height, width, crop, _halvings)
            height, width, channels = -(-height // factor), -(-width // factor), self._depth
            pixels: Array = simplejpeg.decode_jpeg(
                data,
                _JPEG_COLORSPACES[channels],
                fastdct=True,  # as TensorFlow does by default
                min_height=height,
                min_width=width,
                min_factor=factor,
                buffer=memory.allocate(height * width * channels),
            )
        except (ValueError, KeyError):  # KeyError: a chroma subsampling that it has no name for
            return None
        return pixels, window if factor == 1 else window.scaled(1 / factor, 1 / factor)


def _halvings(factor: int) -> int:
    """libjpeg-turbo can scale by any number of eighths, but only halvings are fast."""
    return min(1 << (factor.bit_length() - 1), 8)


def _range(name: str, given: Any, most: float) -> tuple[float, float] | None:
    """Check an option that is a positive number, or a pair of them in order."""
    if given is None:
        return None
    ends = np.asarray(given if np.ndim(given) else [given, given])
    is_pair = ends.shape == (2,) and ends.dtype.kind in "iuf" and np.isfinite(ends).all()
    if not (is_pair and 0 < ends[0] <= ends[1] <= most):
        limit = " and at most 1" if most == 1 else ""
        raise ValueError(f"{name} must be a number or (low, high), above 0{limit}, not {given!r}")
    return float(ends[0]), float(ends[1])


def _colors(pixels: Array) -> Array:
    """Drop the alpha channel."""
    return pixels[..., : 1 if pixels.shape[2] < 3 else 3]


def _with_channels(pixels: Array, channels: int) -> Array:
    """Convert between grey, RGB and RGBA, in dtypes that Pillow does not have."""
    colors = _colors(pixels)
    if channels == 1:
        return colors if colors.shape[2] == 1 else (colors @ _LUMA)[..., None]
    opaque = 1 if pixels.dtype.kind == "f" else 65535
    result = np.full((*pixels.shape[:2], channels), opaque, pixels.dtype)
    result[..., :3] = colors
    if pixels.shape[2] in (2, 4):
        result[..., 3:] = pixels[..., -1:]
    return result


def _class_ids(pixels: Array, dtype: str) -> Array:
    """Return the one channel of a mask. Raises ValueError if an id would change."""
    ids = pixels[..., :1]
    if pixels.shape[2] > 2 and (_colors(pixels) != ids).any():
        raise ValueError("labels=True needs a grey or palette image, but this one is in colour")
    if ids.dtype.itemsize > np.dtype(dtype).itemsize and ids.max() > 255:
        raise ValueError(f"the class id {ids.max()} does not fit uint8; pass dtype='uint16'")
    return ids
