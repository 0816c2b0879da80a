"""Find the images, sounds and other files in a Hugging Face feature, and read them as bytes."""

from __future__ import annotations

import contextlib
import io
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
from datasets.utils.file_utils import is_local_path, xopen

from tfrio.errors import RowError
from tfrio.schema.ragged import Array, splits_from
from tfrio.system import is_instance

# One of the library's feature types, a dict of them for a struct, or None if it is not known.
FeatureType: TypeAlias = Any

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_REMOTE_FILE_BYTES = 1 << 20  # a guess, since asking would cost a request
_MP3_RATES = (44100, 48000, 32000)


def is_file(feature: FeatureType) -> bool:
    """Tell whether this is an image, a sound or the like, which iterating would decode."""
    return getattr(feature, "pa_type", None) == _FILE and bool(getattr(feature, "decode", False))


def is_json(feature: FeatureType) -> bool:
    """Tell whether iterating would parse this feature's text."""
    return type(feature).__name__ == "Json" and bool(getattr(feature, "decode", False))


def leaves(name: str, feature: FeatureType) -> Iterator[tuple[str, FeatureType]]:
    """Yield the features inside structs and lists, each under the name that it is stored with."""
    if isinstance(feature, Mapping):
        for field, inner in feature.items():
            yield from leaves(f"{name}/{field}", inner)
    elif isinstance(feature, datasets.List | datasets.LargeList):
        yield from leaves(name, feature.feature)
    else:
        yield name, feature


def holds_files(feature: FeatureType) -> bool:
    """Tell whether `is_file` is true of this feature, or of one inside it."""
    return any(is_file(leaf) for _, leaf in leaves("", feature))


def plain_value(feature: FeatureType, value: object, parse_json: bool = True) -> object:
    """Prepare a stored value for writing: read its files, and parse its JSON."""
    if value is None:
        return None
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: plain_value(feature.get(key), v, parse_json) for key, v in value.items()}
    if isinstance(feature, datasets.List | datasets.LargeList) and isinstance(value, list):
        return [plain_value(feature.feature, item, parse_json) for item in value]
    if is_file(feature):
        return _file_value(feature, value)
    if parse_json and is_json(feature):
        return datasets.Json().decode_example(value)
    return value


def bytes_behind_paths(values: pa.Table | pa.Array, feature: FeatureType) -> Array:
    """Estimate, for each row, the size of the files of which only the path is kept."""
    sizes = np.zeros(len(values), np.int64)
    if not holds_files(feature) or not len(values):
        return sizes
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([bytes_behind_paths(chunk, feature) for chunk in values.chunks])
    if is_file(feature):
        absent = values.field("bytes").is_null()
        paths = values.field("path").filter(absent).to_pylist()
        sizes[absent.to_numpy(zero_copy_only=False)] = list(map(_file_size, paths))
    elif isinstance(feature, Mapping):
        is_table = isinstance(values, pa.Table)
        for field in values.schema if is_table else values.type:
            child = values[field.name] if is_table else values.field(field.name)
            sizes += bytes_behind_paths(child, feature.get(field.name))
    else:
        ends = splits_from(bytes_behind_paths(values.flatten(), feature.feature))
        sizes = np.diff(ends[splits_from(values.value_lengths().fill_null(0).to_numpy())])
    return sizes


def _file_size(path: str | None) -> int:
    with contextlib.suppress(OSError):  # reading it will say what is wrong, if it is wanted
        if path is None or is_local_path(path):
            return os.path.getsize(path) if path else 0
    return _REMOTE_FILE_BYTES


def conversions(feature: object) -> dict[str, object]:
    """Return the options by which iterating the dataset would convert each file."""
    names = ("mode", "sampling_rate", "num_channels")
    return {name: value for name in names if (value := getattr(feature, name, None))}


def _file_value(feature: Any, value: object) -> object:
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
    if name := next((name for name in wanted if found.get(name) != wanted[name]), None):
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
