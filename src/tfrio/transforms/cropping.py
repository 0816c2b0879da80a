"""Choose the window of an image that `Image` keeps, and resample it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core.resize import resize
from tfrio.schema.ragged import Array

# With no `scale`, a random crop's sides are at least this share of those of the largest that fits.
SMALLEST_CROP = 0.8
ATTEMPTS = 10  # to fit a window of random area and proportions, as in torchvision


class Window(NamedTuple):
    """A part of an image, in pixels."""

    top: float
    left: float
    height: float
    width: float

    def scaled(self, down: float, across: float) -> Window:
        """Return the same part of an image whose sides are so many times as long."""
        return Window(self.top * down, self.left * across, self.height * down, self.width * across)


def fitted(height: int, width: int, size: tuple[int, int], draws: Sequence[float] | None) -> Window:
    """Choose a window with the proportions of `size`: the largest central one, or a random one."""
    scale = min(height / size[0], width / size[1])
    down, across, zoom = draws[:3] if draws else (0.5, 0.5, 0)
    scale -= zoom * (scale - min(max(scale * SMALLEST_CROP, 1), scale))
    tall, wide = size[0] * scale, size[1] * scale
    # Whole pixels, so that a crop that needs no resizing is not blurred.
    top = int(down * (int(height - tall) + bool(draws)))
    return Window(top, int(across * (int(width - wide) + bool(draws))), tall, wide)


def central(height: int, width: int, ratio: float, share: float) -> Window:
    """Choose a central window of `ratio`, with a share of the sides of the largest that fits."""
    tall = min(height, width / ratio) * share
    return Window((height - tall) / 2, (width - tall * ratio) / 2, tall, tall * ratio)


def by_area(
    height: int,
    width: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    draws: Sequence[float],
) -> Window:
    """Choose ImageNet's training crop: a uniform share of the area, and a log-uniform ratio."""
    for attempt in range(4, len(draws), 2):
        area = height * width * (scale[0] + draws[attempt] * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** draws[attempt + 1]
        tall, wide = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < tall <= height and 0 < wide <= width:
            top, left = int(draws[0] * (height - tall + 1)), int(draws[1] * (width - wide + 1))
            return Window(top, left, tall, wide)
    return central(height, width, min(max(width / height, ratio[0]), ratio[1]), 1)


def resample(pixels: Array, out: Array, window: Window, flip: bool, nearest: bool) -> None:
    """Fill `out` from a window, with the sampling positions of `tf.image.resize`."""
    if (
        not flip
        and window == (0, 0, *out.shape[:2])
        and pixels.shape == out.shape
        and pixels.dtype == out.dtype
    ):
        out[...] = pixels
        return
    if pixels.dtype == out.dtype == np.uint8 and not nearest:
        resize(pixels, out, *window, flip)
        return
    for axis in (0, 1):
        count, last = out.shape[axis], pixels.shape[axis] - 1
        centers = window[axis] + (np.arange(count) + 0.5) * (window[axis + 2] / count)
        if nearest:  # the nudge keeps rounding errors from deciding a tie
            pixels = pixels.take((centers + 1e-6).astype(int).clip(0, last), axis)
            continue
        weights, first = np.modf((centers - 0.5).round(6).clip(0, last))
        lower = pixels.take(first.astype(int), axis)
        if weights.any():
            upper = pixels.take((first + (weights > 0)).astype(int), axis)
            weights = weights.astype(np.float32).reshape(-1, *[1] * (2 - axis))
            with np.errstate(invalid="ignore"):  # an infinite depth, times 0
                lower = np.where(lower == upper, lower, lower * (1 - weights) + upper * weights)
        pixels = lower
    if pixels.dtype.kind == "f" and out.dtype.kind != "f":
        pixels = pixels.round()
    out[...] = pixels[:, ::-1] if flip else pixels
