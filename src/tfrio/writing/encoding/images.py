"""The encodings "jpeg" and "png": compress a feature's pixels, and check the files that it has."""

from __future__ import annotations

import functools
import io
from collections.abc import Container, Mapping

import numpy as np

from tfrio.codec import images
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, Part, Parts, errors_in, text_column
from tfrio.columns.from_python import made_files
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError
from tfrio.formats.tfds.metadata import STEPS
from tfrio.schema.feature import Feature
from tfrio.schema.images import ANY_IMAGE, PIXEL_DTYPES, ImageType
from tfrio.schema.ragged import Array
from tfrio.writing.plan import UNSTATED, Plan

_File = tuple[bytes, ImageType]


def apply(plan: Plan, parts: Parts, unchanged: Mapping[str, Feature]) -> dict[str, ImageType]:
    """Turn the stated images in `parts` into files, and return each feature's type.

    Args:
        unchanged: The input's feature for each one whose values are still the input's.
    """
    found = {}
    for name in parts:
        if not (stated := plan.schema.get(name, UNSTATED).image):
            continue
        known = unchanged.get(name, UNSTATED).image
        if known and known.dtype == "float32":  # which the files of TFDS do not show
            stated = stated.over(ImageType(dtype="float32"))
        # What the input declares is taken on trust: TFDS, for one, calls JPEG files "png".
        is_declared = known and stated.over(known) == known and (stated.dtype or not stated.format)
        if known and is_declared and all(part.column.is_spans for part in parts[name]):
            found[name] = known
            continue
        given, parts[name], types = map(Part.without_nulls, parts[name]), [], set()
        for part in (part for part in given if len(part.column)):
            with errors_in(name, row=part.row):
                column, seen = _compress(plan, name, part.column, stated)
                types |= seen
                if len({each.dtype == "float32" for each in types}) > 1:
                    problem = "images of float32 cannot share a feature with others; convert some"
                    raise RowError(problem)
            parts[name].append(Part(part.rows, column))
        if types:
            found[name] = functools.reduce(ImageType.merged, types)
    return found


def _compress(
    plan: Plan, name: str, column: Column, stated: ImageType
) -> tuple[Column, set[ImageType]]:
    """Return a column of files, and their types."""
    if column.dtype is None:
        return column, set()
    if column.dtype == "string":
        raise RowError("expected pixels or a file's bytes, but got text; read the file first")
    rank = 0 if column.is_spans else _image_rank(plan, name, column, stated)
    outer, made = len(column.shape) - rank, set(made_files(column.owners))
    loose = column.loosened(outer)
    items = loose.replace(splits=loose.splits[outer:])  # a row for each image
    files = []
    for index in range(len(items)):
        item = items.slice(index, index + 1)
        try:
            if column.is_spans:
                files.append(_checked_file(plain_values(item)[0], stated, made))
            else:
                files.append(_compress_pixels(item.tightened(), stated))
        except (RowError, *images.DAMAGE) as error:
            problem = error.problem if isinstance(error, RowError) else f"bad image: {error}"
            row = Column(None, np.zeros(0), loose.splits[:outer]).row_of(index)
            raise RowError(problem, row) from None
    result = text_column("bytes", [data for data, _ in files]).replace(splits=loose.splits[:outer])
    return result.tightened(keep=len(column.splits)), {found for _, found in files}


def _image_rank(plan: Plan, name: str, column: Column, stated: ImageType) -> int:
    """Return 3 if the arrays end in an axis of channels, and 2 if they are grey without one."""
    shape, feature = column.tightened(keep=1).shape, plan.schema[name]
    are_lists = bool(feature.sequence or feature.shape or plan.is_step(name))
    if len(shape) < 2 + are_lists:
        wanted = "(frames, height, width)" if are_lists else "(height, width)"
        raise RowError(f"expected pixels of shape {wanted}, perhaps with channels, but got {shape}")
    if len(shape) == 2 + are_lists:
        return 2
    if shape[-1] and shape[-1] <= ((stated.shape and stated.shape[2]) or 4):
        return 3
    may_be_frames = stated.shape or (len(shape) == 3 and STEPS in name.split("/"))
    if not may_be_frames and column.slice(0, 1).tightened().shape[-3] in (1, 3):
        raise RowError(
            "the channels must come last, as from np.moveaxis(pixels, -3, -1). If these are grey "
            "frames, give them a last axis of one channel, as with pixels[..., None]"
        )
    return 2


def _compress_pixels(item: Column, stated: ImageType) -> _File:
    """Compress the one row of a column."""
    if item.splits:
        raise RowError("an image must have some rows of pixels, all of one length")
    kind = stated.format or "png"
    dtype = stated.dtype or (str(item.dtype) if item.dtype in PIXEL_DTYPES else "uint8")
    if kind == "jpeg" and dtype != "uint8":
        raise RowError(f"'jpeg' holds uint8, not {dtype}; convert the pixels, or state 'png'")
    try:
        if item.values.dtype.kind not in "biu" and not stated.dtype and item.dtype != dtype:
            raise RowError(f"{item.dtype} pixels would be narrowed")
        pixels: Array = np.atleast_3d(cast(item, dtype).values[0])
    except RowError as error:
        raise RowError(
            f"{error.problem.partition(';')[0]}; convert the pixels to uint8, or state 'uint16' "
            "or 'float32', as in tfrio.Feature('uint16', encoding='png')"
        ) from None
    allowed = (1,) if dtype == "float32" else (1, 3) if kind == "jpeg" else (1, 2, 3, 4)
    if pixels.shape[2] not in allowed:
        raise RowError(
            f"{kind!r} holds {dtype} in {' or '.join(map(str, allowed))} channels, not in "
            f"{pixels.shape[2]}; 'png' holds 1 to 4 channels of uint8 or uint16"
        )
    images.check_size(*pixels.shape[:2])
    found = _agreed(ImageType(kind, dtype, pixels.shape), stated)
    return (images.encode_jpeg if kind == "jpeg" else images.encode_png)(pixels), found


def _checked_file(data: bytes, stated: ImageType, from_pil: Container[bytes]) -> _File:
    """Pass a file of the stated kind through. One that was made from a PIL image is converted."""
    kind = images.format_of(data)
    if stated.format in (None, kind):
        found = images.type_of(data) if kind else ANY_IMAGE
        if stated.dtype == "float32" and found.dtype == "uint8" and found.shape:
            height, width, channels = found.shape
            found = ImageType(kind, "float32", (height, width, 1)) if channels == 4 else found
        return data, _agreed(found, stated)
    if data not in from_pil:
        raise RowError(
            f"expected a {stated.format} file, but got "
            f"{f'a {kind} file' if kind else f'bytes that begin with {data[:12]!r}'}; decode it "
            "first with tfrio.Image() in transform=, or state 'bytes' to keep it as it is"
        )
    import PIL.Image

    if images.has_16_bits(data):
        pixels = images.decode_16_bits(data)
    else:
        image = PIL.Image.open(io.BytesIO(data))
        is_plain = image.mode in ("L", "F") or image.mode.startswith("I")
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB"
        pixels = np.asarray(image if is_plain else image.convert(mode))
    return _compress_pixels(Column(pixels.dtype.name, pixels[None]), stated)


def _agreed(found: ImageType, stated: ImageType) -> ImageType:
    """Return an image's type. Raises RowError if it is not as stated."""
    if stated.dtype not in (None, found.dtype):
        raise RowError(f"expected an image of {stated.dtype}, but got one of {found.dtype}")
    if not (stated.shape and found.shape):
        return found
    (*sides, most), (*own, channels) = stated.shape, found.shape
    if any(a not in (None, b) for a, b in zip(sides, own)) or (channels or 0) > (most or 4):
        problem = f"expected the shape {stated.shape}, as stated in schema=, got {found.shape}"
        raise RowError(problem)
    return found._replace(shape=(*sides, most or channels))
