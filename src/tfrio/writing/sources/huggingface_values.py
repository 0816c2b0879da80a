"""Convert a Hugging Face dataset's Arrow columns to the types that its rows have in Python.

The records must be those that iterating the dataset gives: every integer is an int64, every float
a float64, lists of one length have a fixed shape, and a null or an empty list has no type. The
common types get there by whole columns. Any other goes through Python, one column at a time.
Images, sounds and other files are read as their bytes.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import datasets
import numpy as np
import pyarrow as pa
from datasets.utils.file_utils import is_local_path, xopen
from pyarrow import types

from tfrio.columns import from_python
from tfrio.columns.cast import cast
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import Part, Parts
from tfrio.columns.from_any import Collected
from tfrio.columns.from_arrow import arrow_parts
from tfrio.columns.tables import CHUNK_BYTES, Table
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array, splits_from
from tfrio.system import is_instance

Value = TypeVar("Value")
# One of the library's feature types, a dict of them for a struct, or None if it is not known.
FeatureType: TypeAlias = Any

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_REMOTE_FILE_BYTES = 1 << 20  # a guess, since asking would cost a request
_MP3_RATES = (44100, 48000, 32000)


def is_file(feature: FeatureType) -> bool:
    """Tell whether this is an image, a sound or the like, which iterating would decode."""
    return getattr(feature, "pa_type", None) == _FILE and bool(getattr(feature, "decode", False))


def _is_json(feature: FeatureType) -> bool:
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
    if parse_json and _is_json(feature):
        return datasets.Json().decode_example(value)
    return value


def _bytes_behind_paths(values: pa.Table | pa.Array, feature: FeatureType) -> Array:
    """Estimate, for each row, the size of the files of which only the path is kept."""
    sizes = np.zeros(len(values), np.int64)
    if not holds_files(feature) or not len(values):
        return sizes
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([_bytes_behind_paths(chunk, feature) for chunk in values.chunks])
    if is_file(feature):
        absent = values.field("bytes").is_null()
        paths = values.field("path").filter(absent).to_pylist()
        sizes[absent.to_numpy(zero_copy_only=False)] = list(map(_file_size, paths))
    elif isinstance(feature, Mapping):
        is_table = isinstance(values, pa.Table)
        for field in values.schema if is_table else values.type:
            child = values[field.name] if is_table else values.field(field.name)
            sizes += _bytes_behind_paths(child, feature.get(field.name))
    else:
        ends = splits_from(_bytes_behind_paths(values.flatten(), feature.feature))
        sizes = np.diff(ends[splits_from(values.value_lengths().fill_null(0).to_numpy())])
    return sizes


def _file_size(path: str | None) -> int:
    with contextlib.suppress(OSError):  # reading it will say what is wrong, if it is wanted
        if path is None or is_local_path(path):
            return os.path.getsize(path) if path else 0
    return _REMOTE_FILE_BYTES


def _conversions(feature: object) -> dict[str, object]:
    """Return the options by which iterating the dataset would convert each file."""
    names = ("mode", "sampling_rate", "num_channels")
    return {name: value for name in names if (value := getattr(feature, name, None))}


def _file_value(feature: Any, value: object) -> object:
    """Return a file's bytes, or a PIL image if it had to be converted."""
    if is_instance(value, "PIL.Image", "Image"):
        return value
    data = value if isinstance(value, bytes) else _content(feature, value)
    if data is None or not (wanted := _conversions(feature)):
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


def _from_values(name: str, values: Iterable[object]) -> Parts:
    collector = from_python.new_collector()
    try:
        for value in values:
            collector.add_record({name: value})
    except from_python.COLLECTION_ERRORS as error:
        failure = from_python.failure(collector, error)
        is_ours = failure.feature is not None and failure.feature.startswith(name)
        raise RowError(failure.problem, failure.row, failure.feature if is_ours else name) from None
    return from_python.take_parts(collector)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_common(kind: pa.DataType) -> bool:
    if type(kind).__name__.endswith("DExtensionType"):  # Array2D and its kin
        return _is_common(kind.storage_type)
    if types.is_struct(kind) or _is_list(kind):
        fields = [kind.field(index).type for index in range(kind.num_fields)]
        return bool(fields) and all(map(_is_common, fields))
    is_text = str(kind).removeprefix("large_") in ("string", "binary")
    return is_text or (types.is_primitive(kind) and not types.is_null(kind))


def _as_in_python(part: Part, array: pa.ChunkedArray) -> Part:
    """Give some rows of an array the dtype and shape that their Python values would get."""
    rows, column = part
    dtype, valid = str(column.dtype), column.valid
    is_nested_time = dtypes.is_time(dtype) and (column.shape or array.type.num_fields)
    if is_nested_time or not column.values.size or (valid is not None and not valid.any()):
        raise RowError("only the Python values can tell the type")
    if column.splits:  # a null has no say in the lists' length
        rows, column = part.without_nulls()
    if dtypes.is_time(dtype):
        (first,) = _from_values("", array.drop_null()[:1].to_pylist())[""]
        column = cast(column, str(first.column.dtype))
    elif dtype in ("uint64", "float16"):
        column = cast(column, "int64" if dtype == "uint64" else "float32")
    elif dtype != "bool" and dtype in dtypes.INTEGERS:
        column = column.replace(dtype="int64")  # see `_widened`
    return Part(rows, column.tightened())


def _widened(part: Part) -> Part:
    """Widen numbers to 64 bits, as in Python. Plain writes give the same without this copy."""
    rows, column = part
    dtype = "float64" if column.dtype in dtypes.FLOATS else column.dtype
    if dtype in ("int64", "float64"):
        column = column.replace(dtype=dtype, values=column.values.astype(dtype, copy=False))
    return Part(rows, column)


def _column_parts(name: str, array: pa.ChunkedArray, feature: FeatureType) -> Parts:
    """Convert a column into one feature, or into the fields of a struct."""
    if array.null_count == len(array):
        return {name: []}
    if is_file(feature):
        content = array.flatten()[array.type.get_field_index("bytes")]
        if content.null_count == array.null_count and not _conversions(feature):
            return _column_parts(name, content, None)
    elif types.is_struct(array.type) and array.type.num_fields:
        parts: Parts = {name: []} if array.null_count else {}
        for field, values in zip(array.type, array.flatten()):
            inner = feature.get(field.name) if isinstance(feature, Mapping) else None
            _add(parts, _column_parts(f"{name}/{field.name}", values, inner))
        return parts
    if any(is_file(leaf) or _is_json(leaf) for _, leaf in leaves("", feature)):
        return _from_values(name, (plain_value(feature, v) for v in array.to_pylist()))
    if _is_common(array.type):
        with contextlib.suppress(RowError):
            found: Parts = {name: []} | arrow_parts(name, array)
            return {leaf: [_as_in_python(p, array) for p in each] for leaf, each in found.items()}
    return _from_values(name, array.to_pylist())


def _add(named: dict[str, Value], more: Mapping[str, Value]) -> None:
    for name in named.keys() & more.keys():
        raise RowError("the name is used twice: a struct's fields are named parent/child", 0, name)
    named.update(more)


def _is_one_feature(kind: pa.DataType, feature: FeatureType) -> bool:
    while _is_list(kind):
        kind, feature = kind.value_type, getattr(feature, "feature", None)
    return is_file(feature) or not (kind.num_fields or _is_json(feature))


def _names_in(name: str, value: object) -> Iterator[str]:
    yield name
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from _names_in(f"{name}/{field}", inner)
    elif isinstance(value, list) and value and isinstance(value[0], dict | list):
        for item in value:
            yield from _names_in(name, item)


def _first_rows(name: str, array: pa.ChunkedArray, parts: Parts) -> dict[str, int]:
    """Find the row in which each field of a struct first appears, even if as a null."""
    rows: dict[str, int] = {}
    for row, scalar in enumerate(array):
        rows = dict.fromkeys(_names_in(name, scalar.as_py()), row) | rows
        if rows.keys() >= parts.keys():
            break
    # The fields of JSON are not seen there, since it is stored as text.
    held = {leaf: min((part.row(0) for part in each), default=0) for leaf, each in parts.items()}
    return {leaf: rows.get(leaf, row) for leaf, row in held.items()}


class Description(NamedTuple):
    """What all the chunks of a dataset share."""

    types: Mapping[str, FeatureType]
    labels: Schema  # the class names, as tfrio's features
    widen: bool  # whether the width of a number can show, as it does in a transform or an encoding


class ArrowRecords(Chunk):
    """Rows of a dataset. A column is converted when it is asked for, by the thread that encodes."""

    def __init__(self, table: pa.Table, description: Description, nbytes: int = 0) -> None:
        self._table, self._description = table, description
        self._types, self.features, self._widen = description
        self.rows, self.nbytes = len(table), nbytes
        self._parts: Parts = {}

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield chunks of the usual size, counting the files of which only the path is kept."""
        for chunk in Table(self._table, self.features).chunks(start, stop) if start < stop else ():
            rows = self._table.slice(chunk.start, chunk.rows)
            ends = splits_from(_bytes_behind_paths(rows, self._types))
            cuts = np.flatnonzero(np.diff(ends[:-1] // CHUNK_BYTES)) + 1 if ends[-1] else ()
            for low, high in itertools.pairwise([0, *cuts, chunk.rows]):
                nbytes = chunk.nbytes * (high - low) // chunk.rows + ends[high] - ends[low]
                yield ArrowRecords(rows.slice(low, high - low), self._description, int(nbytes))

    def _convert(self, name: str) -> Parts:
        parts = _column_parts(name, self._table[name], self._types.get(name))
        if self._widen:
            parts = {leaf: list(map(_widened, each)) for leaf, each in parts.items()}
        _add(self._parts, parts)
        return parts

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """The features, in the order in which the rows show them."""
        first_rows: dict[str, int] = {}
        for field in self._table.schema:
            if _is_one_feature(field.type, self._types.get(field.name)):
                found = {field.name: 0}
            else:
                found = _first_rows(field.name, self._table[field.name], self._convert(field.name))
            _add(first_rows, found)
        return sorted(first_rows, key=first_rows.__getitem__)

    def column(self, name: str) -> Collected:
        if name not in self._parts:
            self._convert(name)
        return Collected(self._parts[name], self.rows)
