"""Turns a Hugging Face image or sound into the bytes of a file, as its feature describes it."""

from __future__ import annotations

import io
import struct
from typing import Any

from datasets.utils.file_utils import xopen

from tfrio.errors import RowError
from tfrio.system import is_instance

_MP3_RATES = (44100, 48000, 32000)


def conversions(feature: object) -> dict[str, object]:
    """Return the options by which iterating the dataset would convert each file."""
    names = ("mode", "sampling_rate", "num_channels")
    return {name: value for name in names if (value := getattr(feature, name, None))}


def file_value(feature: Any, value: object) -> object:
    """Return a file's bytes, or a PIL image if it had to be converted."""
    if is_instance(value, "PIL.Image", "Image"):
        return value
    data = value if isinstance(value, bytes) else _content(feature, value)
    if data is None or not (wanted := conversions(feature)):
        return data
    if "mode" in wanted:
        import PIL.Image

        try:
            is_right = PIL.Image.open(io.BytesIO(data)).mode == feature.mode
            return data if is_right else feature.decode_example({"bytes": data, "path": None})
        except (OSError, ValueError, SyntaxError) as error:
            raise RowError(f"cannot convert the image to {feature.mode!r}: {error}") from None
    found = _sound_format(data)
    for name in (name for name in wanted if found.get(name) != wanted[name]):
        raise RowError(
            f"the feature asks for {name}={wanted[name]}, but this file's is "
            f"{found.get(name, 'unknown')}, and sound is never converted. To write the files as "
            "they are, cast the column to Audio(); otherwise map it to arrays first"
        )
    return data


def _content(feature: Any, value: object) -> bytes | None:
    stored = value if isinstance(value, dict) else feature.encode_example(value)
    if stored["bytes"] is not None or stored["path"] is None:
        return stored["bytes"]  # type: ignore[no-any-return]
    try:
        with xopen(stored["path"], "rb") as file:
            return bytes(file.read())
    except OSError as error:
        problem = f"only the path of this file is in the dataset, and it cannot be read: {error}"
        raise RowError(problem) from None


def _sound_format(data: bytes) -> dict[str, int]:
    """Read the sampling rate and the number of channels from a WAV, FLAC, Ogg or MP3 header."""
    start = 0
    if data.startswith(b"ID3"):  # a tag, whose length is in four digits of seven bits
        start = 10 + sum(digit << 7 * (3 - place) for place, digit in enumerate(data[6:10]))
    head = data[start : start + 4096].ljust(4200, b"\0")
    if head.startswith(b"RIFF") and (at := head.find(b"fmt ")) > 0:
        channels, rate = struct.unpack_from("<HI", head, at + 10)
    elif head.startswith(b"fLaC"):
        bits = int.from_bytes(head[18:21])
        channels, rate = (bits >> 1 & 7) + 1, bits >> 4
    elif head.startswith(b"OggS") and (at := head.find(b"\x01vorbis")) > 0:
        channels, rate = struct.unpack_from("<BI", head, at + 11)
    elif head.startswith(b"OggS") and (at := head.find(b"OpusHead")) > 0:
        channels, rate = head[at + 9], 48000
    elif head[0] == 0xFF and head[1] >= 0xE0 and head[2] >> 2 & 3 < 3:
        divisor = {3: 1, 2: 2}.get(head[1] >> 3 & 3, 4)  # MPEG 1, 2 and 2.5
        channels, rate = 1 if head[3] >> 6 == 3 else 2, _MP3_RATES[head[2] >> 2 & 3] // divisor
    else:
        return {}
    return {"sampling_rate": rate, "num_channels": channels}
