"""`Image`: the standard crops, masks that stay aligned, and pixels that are never narrowed."""

import io
import math
import random
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

import tfrio
from tfrio import Image, SchemaError

IMAGENET = {"scale": (0.08, 1), "ratio": (3 / 4, 4 / 3)}


def encoded(image, kind="PNG", **options):
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def coordinates(height, width):
    return np.dstack([*np.indices((height, width)), np.zeros((height, width))]).astype(np.uint8)


def windows(pixels):
    """The top, left, height and width that each image of coordinates was sampled from."""
    side = pixels.shape[1]
    first, last = pixels[:, 0, 0, :2].astype(float), pixels[:, -1, -1, :2].astype(float)
    sizes = (last - first) * side / (side - 1)
    return np.hstack([first + 0.5 - sizes / side / 2, sizes])


def standard_crop(height, width, rng):
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        wide, tall = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < tall <= height:
            return rng.randint(0, height - tall), rng.randint(0, width - wide), tall, wide
    wide = round(height * 4 / 3)
    return 0, (width - wide) // 2, height, wide


@pytest.mark.parametrize("shape", [(100, 120), (60, 240)])
def test_the_training_crop_has_the_standard_distribution(shape):
    files = [encoded(coordinates(*shape), "BMP")] * 1500
    found = windows(Image(16, "random", **IMAGENET)(files, np.random.default_rng(0)))
    rng = random.Random(0)
    expected = np.array([standard_crop(*shape, rng) for _ in range(6000)])
    quantiles = [np.quantile(each, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) for each in (found, expected)]
    assert (np.abs(quantiles[0] - quantiles[1]) < 0.035 * np.array(shape * 2) + 1).all()
    assert (
        abs(np.log(found[:, 3] / found[:, 2]).std() - np.log(expected[:, 3] / expected[:, 2]).std())
        < 0.015
    )


@pytest.mark.parametrize(("kind", "size"), [("PNG", 140), ("PNG", 35), ("JPEG", 35)])
def test_the_evaluation_crop(kind, size):
    pixels = Image(size, "center", scale=0.875)([encoded(coordinates(160, 240), kind)])
    assert np.abs(windows(pixels)[0] - [10, 50, 140, 140]).max() < (2.5 if kind == "JPEG" else 1)


@pytest.mark.parametrize("options", [{}, IMAGENET], ids=["plain", "imagenet"])
@pytest.mark.parametrize("mask_shape", [(120, 160), (30, 40), (60, 40)])
@pytest.mark.parametrize("way", ["loader", "write"])
def test_an_image_and_its_mask_stay_aligned(tmp_path, options, mask_shape, way):
    rows, columns = (np.indices(mask_shape) + 0.5) * (np.array([120, 160]) / mask_shape)[
        :, None, None
    ]
    record = {
        "image": [encoded(coordinates(120, 160)), encoded(coordinates(120, 160)[1::2, 1::2])],
        "rows": encoded(rows.astype(np.uint8)),
        "columns": encoded(columns.astype(np.uint8)),
    }
    ds = tfrio.read(tfrio.write([record] * 24, tmp_path / "a.tfrecord").files)
    mask = Image(32, "random", flip=True, labels=True, **options)
    transform = {"image": Image(32, "random", flip=True, **options), "rows": mask, "columns": mask}
    if way == "loader":
        (batch,) = ds.batches(24, transform=transform)
    else:
        written = tfrio.write(ds, tmp_path / "b.tfrecord", transform=transform)
        batch = tfrio.read(written.files).to_numpy()
    frames = batch["image"][..., :2].astype(int)
    assert np.abs(frames[:, 0] - frames[:, 1]).max() <= 2
    masks = np.concatenate([batch["rows"], batch["columns"]], axis=-1)
    assert np.abs(frames[:, 0] - masks).max() <= 3
    is_flipped = frames[:, 0, 0, 0, 1] > frames[:, 0, 0, -1, 1]
    assert 0 < is_flipped.sum() < 24 and len({each.tobytes() for each in frames}) > 20


def test_a_camera_of_other_proportions_is_not_distorted(path):
    record = {"wide": encoded(coordinates(60, 200)), "tall": encoded(coordinates(200, 60))}
    ds = tfrio.read(tfrio.write([record] * 8, path).files)
    (batch,) = ds.batches(8, transform=dict.fromkeys(record, Image(40, "random")))
    for found in map(windows, batch.values()):
        assert np.abs(found[:, 2] - found[:, 3]).max() < 2


def test_calls_inside_a_function_draw_apart(path):
    ds = tfrio.read(tfrio.write({"x": [encoded(coordinates(60, 90))] * 8}, path).files)
    crop = Image(8, "random")
    ((a, b),) = ds.batches(8, transform=lambda batch, rng: [crop(batch["x"], rng) for _ in "ab"])
    assert (a != b).any()


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP"])
def test_labels_are_palette_indices_and_are_never_averaged(kind):
    ids = np.random.default_rng(0).choice(np.array([0, 7, 255], np.uint8), (64, 48))
    mask = PIL.Image.fromarray(ids).convert("P")
    mask.putpalette(np.random.default_rng(1).integers(0, 256, 768).tolist())
    files = [encoded(mask, kind, optimize=False)]
    assert (Image(labels=True)(files)[0, ..., 0] == ids).all()
    assert (Image((16, 12), labels=True)(files)[0, ..., 0] == ids[2::4, 2::4]).all()
    assert set(Image(100, labels=True)(files).flat) == {0, 7, 255}


def test_labels_of_other_kinds():
    ids = np.array([[1, 200]], np.uint8)
    for pixels in ids, np.dstack([ids] * 3), ids.astype(np.uint16):
        assert Image(labels=True, dtype="uint8")([encoded(pixels)]).ravel().tolist() == [1, 200]
    assert Image(labels=True)([encoded(ids > 1)]).ravel().tolist() == [0, 1]
    many = [encoded(np.array([[1, 300]], np.uint16))]
    assert Image(labels=True, dtype="uint16")(many).ravel().tolist() == [1, 300]
    with pytest.raises(SchemaError, match="300 does not fit uint8"):
        Image(labels=True, dtype="uint8")(many)
    with pytest.raises(SchemaError, match="in colour"):
        Image(labels=True)([encoded(coordinates(3, 3))])


def png_of_16_bits(pixels):
    """With the filter Sub, which depends on the size of a pixel."""
    height, width, channels = pixels.shape
    data = pixels.astype(">u2").view(np.uint8)
    filtered = np.diff(data, axis=1, prepend=np.uint8(0))
    rows = b"".join(b"\1" + row.tobytes() for row in filtered)
    header = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][channels - 1])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_kept_or_refused(channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 6, channels)).astype(np.uint16)
    files = [png_of_16_bits(pixels)]
    with pytest.raises(SchemaError, match="row 0: .*16 bits.*dtype='uint16'"):
        Image()(files)
    colors = np.broadcast_to(pixels[..., : 1 if channels < 3 else 3], (5, 6, 3))
    wide = Image(dtype="uint16")(files)
    assert wide.dtype == np.uint16 and (wide[0] == colors).all()
    assert (Image(dtype=np.uint8)(files)[0] == colors >> 8).all()
    assert Image(2, channels=1, dtype="uint16")(files).shape == (1, 2, 2, 1)


def test_depths_are_resized_in_their_own_dtype(tmp_path):
    ramp = np.array([[[1000, 3000]] * 2], np.uint16)
    data = {"mm": ramp, "m": np.array([[[0.5, 1.5], [0.5, np.inf]]], np.float32)}
    ds = tfrio.read(
        tfrio.write(data, tmp_path / "a.tfrecord", schema=dict.fromkeys(data, "png")).files
    )
    (batch,) = ds.batches(1, transform=dict.fromkeys(data, Image((2, 4))))
    assert batch["mm"][0, 0, :, 0].tolist() == [1000, 1500, 2500, 3000]
    assert batch["m"][0, ..., 0].tolist() == [[0.5, 0.75, 1.25, 1.5], [0.5, *[np.inf] * 3]]
    renamed = ds.map(lambda batch: {"depth": batch["m"]}).map({"depth": Image()})
    assert (renamed.to_numpy()["depth"][..., 0] == data["m"]).all()
    for name, dtype in ("m", "uint8"), ("mm", "float32"):
        with pytest.raises(SchemaError, match=f"cannot be decoded as {dtype}"):
            list(ds.batches(1, transform={name: Image(dtype=dtype)}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(8, scale=0.5), "scale needs crop="),
        (lambda: Image(8, "center", scale=(0.5, 1)), "needs crop='random'"),
        (lambda: Image(8, "center", ratio=1), "needs crop='random'"),
        (lambda: Image(8, "random", scale=(0.5, 2)), "at most 1"),
        (lambda: Image(8, "random", scale=(0.9, 0.1)), r"\(low, high\)"),
        (lambda: Image(8, "random", ratio=(0, 1)), "above 0"),
        (lambda: Image(8, "random", ratio="wide"), "must be a number"),
        (lambda: Image(labels=True, channels=3), "one channel"),
        (lambda: Image(dtype="int32"), "dtype must be one of"),
        (lambda: Image(dtype="float32")([encoded(coordinates(2, 2))]), "packed into an RGBA PNG"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
