"""`Image`, against Pillow and TensorFlow; and PIL images as values."""

import io
import pickle
import struct
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

import tfrio
from tfrio import Image, SchemaError

pytestmark = pytest.mark.framework
NOISE = np.random.default_rng(0).integers(0, 256, (30, 50, 4), np.uint8)


def encoded(image, kind="PNG", **options):
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def coordinates(height, width):
    """An image in which each pixel holds its own row and column."""
    return np.dstack([*np.indices((height, width)), np.zeros((height, width))]).astype(np.uint8)


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).max()


SMOOTH = PIL.Image.fromarray(coordinates(30, 50) * 4)
PALETTE = SMOOTH.convert("P")
JPEG, PNG = encoded(NOISE[..., :3], "JPEG"), encoded(NOISE)
FILES = {
    **{f"{m} JPEG": encoded(SMOOTH.convert(m), "JPEG") for m in ("RGB", "L", "CMYK")},
    **{f"{m} PNG": encoded(SMOOTH.convert(m)) for m in ("RGB", "1", "L", "LA", "P")},
    "progressive JPEG": encoded(SMOOTH, "JPEG", progressive=True),
    "transparent PNG": PNG,
    "transparent palette": encoded(PALETTE, transparency=bytes(range(200))),
    "BMP": encoded(SMOOTH, "BMP"),
    "GIF": encoded(SMOOTH, "GIF"),
    "animated GIF": encoded(SMOOTH, "GIF", save_all=True, append_images=[SMOOTH.rotate(9)]),
    "lossy WebP": encoded(SMOOTH, "WEBP"),
    "lossless WebP": encoded(NOISE, "WEBP", lossless=True),
    "animated WebP": encoded(SMOOTH, "WEBP", save_all=True, append_images=[SMOOTH.rotate(9)]),
    "JPEG with stray bytes": encoded(SMOOTH, "JPEG").replace(b"\xff\xc4", b"\0\0\xff\xc4", 1),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_every_kind_of_file(name, channels, mode):
    expected = PIL.Image.open(io.BytesIO(FILES[name])).convert("RGBA").convert(mode)
    pixels = Image(channels=channels)([FILES[name]])
    assert (pixels.dtype, pixels.shape) == (np.uint8, (1, 30, 50, channels))
    assert distance(pixels[0].squeeze(), expected) <= (4 if "JPEG" in name else 0)
    assert Image((3, 4), channels=channels)([FILES[name]]).shape == (1, 3, 4, channels)


def test_sixteen_bits_are_scaled_on_request():
    data = encoded(np.array([[0, 256, 65535]], np.uint16))
    assert Image(channels=1, dtype="uint8")([data]).ravel().tolist() == [0, 1, 255]


@pytest.mark.parametrize("size", [(30, 50), (22, 22), (64, 37), (16, 200)])
def test_agrees_with_tensorflow(size):
    for data in JPEG, PNG:
        decode = tf.io.decode_jpeg if data is JPEG else tf.io.decode_png
        expected = tf.image.resize(decode(data, channels=3), size)
        assert distance(Image(size)([data])[0], expected) <= 1.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_shrinking_a_lot_averages(kind):
    stripes = np.tile(np.array([255, 0, 0, 0], np.uint8), (128, 32))
    assert distance(Image(16)([encoded(stripes, kind)]), 64) <= 3


def test_the_central_crop():
    for shape, window in ((10, 30), np.s_[:, 10:20]), ((31, 10), np.s_[10:20]):
        image = coordinates(*shape)
        assert (Image(10, "center")([encoded(image)])[0] == image[window]).all()


def test_random_crops_and_flips():
    image, transform = coordinates(10, 13), Image(10, "random", flip=True)
    pixels = transform([encoded(image)] * 100, np.random.default_rng(0))
    windows = [image[:, left : left + 10][:, ::step] for left in range(4) for step in (1, -1)]
    assert {each.tobytes() for each in pixels} == {window.tobytes() for window in windows}
    again = pickle.loads(pickle.dumps(transform))
    assert (again([encoded(image)] * 100, np.random.default_rng(0)) == pixels).all()

    zoomed = Image(50, "random")([encoded(coordinates(100, 100))] * 50, np.random.default_rng(0))
    sides = zoomed[:, -1, -1, :2].astype(int) - zoomed[:, 0, 0, :2]
    assert 77 <= sides.min() < 85 and 95 < sides.max() <= 99
    assert distance(sides[:, 0], sides[:, 1]) <= 1


def test_nulls_lists_and_no_rows():
    transform = Image(4, "random", flip=True)
    pixels = transform([None, PNG, None])
    assert pixels.mask.all(axis=(1, 2, 3)).tolist() == [True, False, True]
    clips = transform([[PNG] * 9, [], None], np.random.default_rng(0))
    assert clips.shape == (3, None, 4, 4, 3) and clips.mask.tolist() == [False, False, True]
    assert (clips[0] == clips[0][0]).all()
    assert transform([]).shape == (0, 4, 4, 3)
    assert Image()([None]).shape == (1, 0, 0, 3)


def claiming(kind, side):
    """A small file whose header claims a square image."""
    if kind == "JPEG":
        at = JPEG.index(b"\xff\xc0") + 5
        return JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]
    if kind == "PNG":
        header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
        return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    at, field = {
        "animated WebP": (24, (side - 1).to_bytes(3, "little") * 2),
        "lossless WebP": (21, struct.pack("<I", (side - 1) << 14 | side - 1)),
        "lossy WebP": (26, struct.pack("<HH", side, side)),
    }[kind]
    return FILES[kind][:at] + field + FILES[kind][at + len(field) :]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "animated WebP", "lossless WebP", "lossy WebP"])
def test_a_huge_claimed_size_is_refused(kind):
    with pytest.raises(SchemaError, match="row 1: .*16000 x 16000 is more than the limit"):
        Image(8)([PNG, claiming(kind, 16000)])


@pytest.mark.parametrize("data", [JPEG, PNG, FILES["CMYK JPEG"], FILES["lossy WebP"]], ids=len)
def test_a_file_that_is_cut_short_names_its_row(data):
    for length in 0, 3, 20, len(data) // 2, len(data) - 40:
        with pytest.raises(SchemaError, match="row 1: cannot decode the image") as caught:
            Image(8)([[PNG, PNG], [data[:length]]])
        assert caught.value.row == 1


def test_damaged_files_decode_or_raise_our_error():
    rng, outcomes = np.random.default_rng(0), set()
    for data in FILES.values():
        for _ in range(40):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[rng.integers(0, min(len(data), 300), 2)] = rng.integers(0, 256, 2)
            try:
                outcomes.add(Image(8)([damaged.tobytes()]).shape)
            except SchemaError as error:
                outcomes.add(error.row)
    assert outcomes == {(1, 8, 8, 3), 0}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image((1, 2, 3)), "height, width"),
        (lambda: Image((0, 2)), "height must be at least 1"),
        (lambda: Image(2**20), "more than the limit"),
        (lambda: Image(crop="center"), "needs a size"),
        (lambda: Image(8, "middle"), "crop must be one of"),
        (lambda: Image(flip="vertical"), "True or False"),
        (lambda: Image(channels=2), "1, 3 or 4"),
        (lambda: Image()(PNG), "put a single value in a list"),
        (lambda: Image()([1]), "row 0: expected a string"),
        (lambda: Image()([encoded(SMOOTH, "TIFF")]), "not JPEG, PNG, WebP, GIF or BMP.*II"),
        (lambda: Image()([PNG, encoded(NOISE[1:])]), r"row 1: .*\(29, 50, 3\).*give Image a size"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_missing_decoder_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match=r"tfrio\[images\]"):
        Image()


def test_pil_images_are_values(path):
    lazy, changed = PIL.Image.open(io.BytesIO(JPEG)), PIL.Image.open(io.BytesIO(JPEG))
    changed.putpixel((0, 0), (1, 2, 3))
    others = [changed, PALETTE, SMOOTH.convert("CMYK"), SMOOTH.convert("F")]
    records = [{"one": image, "in": {"list": [image]}} for image in [lazy, lazy, *others]]
    tfrio.write(records, path)
    columns = tfrio.read(path).to_numpy()
    assert columns["one"].tolist() == columns["in/list"].ravel().tolist()
    assert columns["one"][:2].tolist() == [JPEG, JPEG]
    for data, image in zip(columns["one"][2:], others, strict=True):
        found = PIL.Image.open(io.BytesIO(data))
        assert (found.mode, found.tobytes()) == (image.mode, image.tobytes())
    assert (Image()([SMOOTH])[0] == np.asarray(SMOOTH)).all()


def test_a_closed_pil_image_names_its_row(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG)
    with PIL.Image.open(tmp_path / "a.jpg") as closed:
        pass
    with pytest.raises(SchemaError, match="'image', row 1: cannot read the PIL image"):
        tfrio.encode({"image": [SMOOTH, closed]})
