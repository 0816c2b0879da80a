"""The resize loops against the same arithmetic in NumPy."""

import numpy as np
import pytest

from tfrio._core.resize import resize


def taps(start, length, count, size):
    at = (start + (np.arange(count) + 0.5) * (length / count) - 0.5).clip(0, size - 1)
    first = at.astype(int)
    return first, np.minimum(first + 1, size - 1), ((at - first) * 256 + 0.5).astype(int)


@pytest.mark.parametrize("seed", range(40))
def test_any_window_is_sampled_bilinearly(seed):
    rng = np.random.default_rng(seed)
    height, width, rows, columns = rng.integers(1, 40, 4)
    image = rng.integers(0, 256, (height, width, 1 + seed % 4), np.uint8)
    top, left = rng.integers(0, [height, width])
    out = np.empty((rows, columns, image.shape[2]), np.uint8)
    resize(image, out, top, left, height - top, width - left, flip := seed % 3 == 0)
    upper, lower, down = taps(top, height - top, rows, height)
    blended = image[upper] * (256 - down)[:, None, None] + image[lower] * down[:, None, None]
    first, second, right = taps(left, width - left, columns, width)
    mixed = blended[:, first] * (256 - right)[:, None] + blended[:, second] * right[:, None]
    assert np.array_equal(out[:, :: -1 if flip else 1], mixed + 2**15 >> 16)
