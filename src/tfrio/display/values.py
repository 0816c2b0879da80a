"""Show records, features and figures as short text that is safe for a terminal."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from rich.cells import cell_len

from tfrio.errors import CorruptRecordError
from tfrio.progress import readable_size
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.ragged import Ragged, Record

# Raster formats only: an SVG image can hold scripts and links.
_IMAGES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a.{6}[\0\x31])"
    rb"|(?P<webp>RIFF.{4}WEBPVP8)|(?P<bmp>BM.{4}\0{4}.{4}[\x0c\x28\x6c\x7c]\0{3})"
    rb"|(?P<avif>\0.{3}ftypavif)",
    re.DOTALL,
)

_SECONDS = {"days": 86400, "h": 3600, "min": 60, "s": 1}
_UNIT_SECONDS = {"D": 86400, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

Number: TypeAlias = "int | float | np.datetime64 | np.timedelta64"
Value: TypeAlias = "Number | str | bytes"


class Preview(NamedTuple):
    """Hold some records, and what is known of the rest without reading them."""

    files: list[str]
    size: int
    total: int | None
    schema: Schema
    records: list[Record]
    numbers: Sequence[int]  # the position of each
    is_guess: bool  # the schema comes from these records alone
    undecoded: str | None  # why the records are shown as bytes
    damage: CorruptRecordError | None  # what ended them early

    def numeric_columns(self) -> list[bool]:
        """Say for each feature whether it holds single numbers, which line up on the right."""
        return [any(isinstance(r[name], np.number) for r in self.records) for name in self.schema]


def printable(text: str) -> str:
    """Spell out control, direction and other invisible characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Format a count, as in "1,200 records"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def files_text(files: Sequence[str]) -> str:
    """Name some files, as in "data-00000.tfrecord and 3 more"."""
    more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return re.split(r"[/\\]", files[0])[-1] + more


def image_format(value: object) -> str | None:
    """Name the format, such as "png", if these bytes start as an image does."""
    match = _IMAGES.match(value) if isinstance(value, bytes) else None
    return match.lastgroup if match else None


def as_text(value: bytes) -> str | None:
    """Decode bytes, if they seem to be text."""
    try:
        text = value.decode()
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\0-\x08\x0e-\x1a]", text) else text


def shape_text(feature: Feature) -> str:
    """Format a shape, as in "scalar", "N x 4" or "steps of 3"."""
    dims = ["N" if dim is None else str(dim) for dim in feature.shape or ()]
    text = "any" if feature.shape is None else " x ".join(dims) or "scalar"
    return f"steps of {text}" if feature.sequence else text


def type_text(feature: Feature) -> str:
    """Format the dtype, with the encoding if there is one."""
    return printable(str(feature.dtype)) + (f" ({feature.encoding})" if feature.encoding else "")


def schema_rows(schema: Schema) -> list[list[str]]:
    """Return each feature's name, type and shape, and whether it has nulls."""
    rows = []
    for name, feature in schema.items():
        nulls = "yes" if feature.nullable else "no"
        if feature.nullable and feature.default is not None:
            nulls = f"read as {abridged(feature.default, 30, quote=True)}"
        rows.append([name, type_text(feature), shape_text(feature), nulls])
    return rows


def is_list(value: object) -> bool:
    """Return whether a record's value has items."""
    return isinstance(value, Ragged | tuple | list) or bool(getattr(value, "ndim", 0))


def abridged(value: Any, width: int, quote: bool = False) -> str:
    """Format a value on one line of at most about `width` characters, safe for a terminal."""
    if value is None:
        return "null"
    if isinstance(value, bytes):
        if kind := image_format(value):
            return f"<{kind.upper()} image, {readable_size(len(value))}>"
        if (text := as_text(value)) is None:
            return f"<{readable_size(len(value))}: {value[:4].hex(' ')}{' …' * (len(value) > 4)}>"
        value = text
    if isinstance(value, str):
        text = printable(value[: width + 1])
        text = text if len(text) <= width else text[: width - 1] + "…"
        # Quotes wherever the bare text could pass for a null or for nothing.
        return f'"{text}"' if quote or text in ("", "null") or text != text.strip() else text
    if not is_list(value):
        return printable(str(value).lower() if isinstance(value, bool | np.bool_) else str(value))
    shape = getattr(value, "shape", None) if isinstance(value, np.ndarray) else None
    size = f" ({' x '.join(map(str, shape or (len(value),)))})"
    room, items = width - 2, list[str]()
    flat = value.reshape(-1) if shape and value.size > width // 3 else value
    for index in range(len(flat)):
        item = abridged(flat[index], max(room - len(size) - 3, 12), quote=True)
        if items and len(item) > room - (len(size) + 3) * (index < len(flat) - 1):
            return f"[{', '.join(items)}, …]{size}"
        items.append(item)
        room -= len(item) + 2
    return f"[{', '.join(items)}]" + (size if flat is not value and len(shape or ()) > 1 else "")


def as_json(value: Any) -> object:
    """Convert a whole value to what strict JSON can hold."""
    if isinstance(value, Feature):
        value = {"dtype": value.dtype, "shape": value.shape, "sequence": value.sequence}
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    if is_list(value):
        return [as_json(value[index]) for index in range(len(value))]
    if isinstance(value, np.ndarray):
        return as_json(value[()])
    if isinstance(value, bytes):
        text = as_text(value)
        return {"base64": base64.b64encode(value).decode()} if text is None else text
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, np.complexfloating):
        return [as_json(value.real), as_json(value.imag)]
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if value is None or isinstance(value, str | int):
        return value
    number = float(str(value))  # the shortest decimal that stands for it, in its own precision
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> list[str]:
    """Format a line for each row. `right` says which columns line up on the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths, lines = [max(map(cell_len, column)) for column in zip(*rows)], []
    for row in rows:
        pads = [" " * (size - cell_len(cell)) for cell, size in zip(row, widths)]
        sides = zip(row, pads, right or [False] * len(row))
        lines.append("  ".join(p + c if flush else c + p for c, p, flush in sides).rstrip())
    return lines


def number(value: Number | None) -> str:
    """Format a figure with few enough digits to be read at a glance."""
    if value is None:
        return ""
    if isinstance(value, np.datetime64):
        return str(value)[:19].replace("T", " ").removesuffix(" 00:00:00")
    if isinstance(value, np.timedelta64):
        seconds = int(value.astype(np.int64)) * _UNIT_SECONDS[np.datetime_data(value.dtype)[0]]
        unit = next((unit for unit, size in _SECONDS.items() if abs(seconds) >= 2 * size), "s")
        return f"{number(seconds / _SECONDS[unit])} {unit}"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0:.4g}"


def percent(part: int, whole: int) -> str:
    """Format a share, which reads 0% or 100% only if it is exactly that."""
    if part in (0, whole):
        return "100%" if part else "0%"
    share = 100 * part / whole
    return "<0.1%" if share < 0.1 else ">99.9%" if share > 99.9 else f"{share:.1f}%"


def label(value: Value, feature: Feature, width: int = 30, quote: bool = True) -> str:
    """Format one of a feature's top values, with its class name if it has one."""
    names = feature.class_names or ()
    if type(value) is int and 0 <= value < len(names):
        return f"{value} ({abridged(names[value], width)})"
    if isinstance(value, bytes) and (kind := image_format(value)):
        return f"<{kind.upper()} image>"
    if isinstance(value, bytes) and value.endswith(b"...") and as_text(value) is None:
        return f"<{value[:4].hex(' ')} …>"  # cut short, so its size is not known
    return abridged(value, width, quote)


def full_type(feature: Feature) -> str:
    """Format the dtype, with the encoding and the shape unless they are the usual ones."""
    is_scalar = feature.shape == () and not feature.sequence
    return type_text(feature) + ("" if is_scalar else f" [{shape_text(feature)}]")
