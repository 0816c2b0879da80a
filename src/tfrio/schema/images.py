"""`ImageType`: what a set remembers about a feature whose bytes are image files."""

from __future__ import annotations

from typing import Any, NamedTuple

from tfrio.errors import whole_number

FORMATS = ("jpeg", "png")
# As in TFDS, a float32 image has one channel, whose four bytes are a pixel of an RGBA PNG.
PIXEL_DTYPES = ("uint8", "uint16", "float32")


class ImageType(NamedTuple):
    """The files and pixels of a feature of images. None is for what varies or is unknown.

    Attributes:
        format: "jpeg" or "png".
        dtype: "uint8", "uint16" or "float32".
        shape: Height, width, and the most channels that any has. None if there is no image yet.
    """

    format: str | None = None
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    @classmethod
    def checked(cls, format: Any, dtype: Any, shape: Any) -> ImageType:
        """Make one from a user's or a file's values. Raises TypeError or ValueError."""
        if format not in (None, *FORMATS):
            raise ValueError(f"an image's format must be 'jpeg' or 'png', not {format!r}")
        if dtype not in (None, *PIXEL_DTYPES) or (
            format == "jpeg" and dtype not in (None, "uint8")
        ):
            raise ValueError(f"'jpeg' holds uint8, and 'png' uint16 or float32 too, not {dtype}")
        if shape is not None:
            height, width, channels = (d and whole_number("a length", d) for d in shape)
            if channels not in (None, 1, 2, 3, 4):
                raise ValueError(f"an image's shape ends in 1 to 4 channels, unlike {shape}")
            shape = height, width, channels
        return cls(format, dtype, shape)

    def over(self, known: ImageType | None) -> ImageType:
        """Take whatever this leaves out from `known`."""
        both: Any = zip(self, known or self)
        return ImageType(*(own or other for own, other in both))

    def conflicts_with(self, other: ImageType) -> bool:
        """Tell whether only one holds floats. Not every file says so, so they cannot be joined."""
        is_seen = all(each.dtype or each.shape for each in (self, other))
        return is_seen and (self.dtype == "float32") != (other.dtype == "float32")

    def merged(self, other: ImageType) -> ImageType:
        """Return what holds for the images of both."""
        if self.shape is None or other.shape is None:
            return self.over(other) if self.shape else other.over(self)
        height, width, _ = (a if a == b else None for a, b in zip(self.shape, other.shape))
        a, b = self.shape[2], other.shape[2]
        return ImageType(
            self.format if self.format == other.format else None,
            self.dtype if self.dtype == other.dtype else None,
            (height, width, a and b and max(a, b)),
        )


ANY_IMAGE = ImageType(shape=(None, None, None))
