"""The encodings "jpeg" and "png", and what a set remembers about its images."""

import io
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tfrio
from tfrio import Feature, Image, SchemaError

RNG = np.random.default_rng(0)
SMOOTH = np.dstack([*np.indices((12, 20)) * 6, np.full((12, 20), 90)]).astype(np.uint8)
FRAMES = np.stack([SMOOTH + 20 * step for step in range(5)])
DEPTH = RNG.integers(0, 65536, (12, 20)).astype(np.uint16)


def file_of(pixels, kind):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pixels_of(data):
    return np.asarray(PIL.Image.open(io.BytesIO(data)))


def by_writer(path, schema):
    with tfrio.Writer(path, schema=schema) as writer:
        writer.write({"x": FRAMES[0]})
        writer.write_batch({"x": FRAMES[1:]})


def from_dataset(path, schema):
    tfrio.write({"x": FRAMES}, raw := path.parent / "raw.tfrecord", schema={"x": "raw"})
    tfrio.write(tfrio.read(raw), path, schema=schema)


def by_dask(path, schema):
    import dask.array as da

    tfrio.write({"x": da.from_array(FRAMES, (2, -1, -1, -1))}, path, schema=schema)


def writing(data, **options):
    return lambda path, schema: tfrio.write(data(), path, schema=schema, **options)


WAYS = {
    "array": writing(lambda: {"x": FRAMES}),
    "strided": writing(lambda: {"x": np.asfortranarray(FRAMES)}),
    "records": writing(lambda: ({"x": frame} for frame in FRAMES)),
    "lists": writing(lambda: {"x": FRAMES.tolist()}),
    "arrow": writing(lambda: pa.table({"x": FRAMES.tolist()})),
    "PIL": writing(lambda: [{"x": PIL.Image.fromarray(frame)} for frame in FRAMES]),
    "opened": writing(
        lambda: {"x": [PIL.Image.open(io.BytesIO(file_of(f, "PNG"))) for f in FRAMES]}
    ),
    "renamed": writing(lambda: {"y": FRAMES}, rename={"y": "x"}),
    "decoded": writing(
        lambda: {"x": [file_of(f, "BMP") for f in FRAMES]}, transform={"x": Image()}
    ),
    "writer": by_writer,
    "dataset": from_dataset,
    "dask": by_dask,
    "map": lambda path, schema: tfrio.write_map(
        lambda n: {"x": FRAMES[n]}, range(5), path, schema=schema, workers=2
    ),
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.framework] * (way == "dask")) for way in WAYS]
)
@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_every_way_of_writing_compresses(tmp_path, way, kind):
    WAYS[way](path := tmp_path / "x.tfrecord", {"x": kind})
    ds = tfrio.read(path)
    assert ds.schema["x"] == Feature("bytes", ())
    assert ds.schema["x"].image == (kind, "uint8", (12, 20, 3))
    files = ds.to_numpy()["x"]
    assert {PIL.Image.open(io.BytesIO(data)).format for data in files} == {kind.upper()}
    error = np.abs(np.stack([pixels_of(data) for data in files]).astype(int) - FRAMES)
    assert error.max() <= (12 if kind == "jpeg" else 0)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_png_keeps_every_bit(path, channels, dtype):
    pixels = RNG.integers(0, np.iinfo(dtype).max, (2, 6, 7, channels)).astype(dtype)
    ds = tfrio.read(tfrio.write({"x": pixels}, path, schema={"x": "png"}).files)
    assert ds.schema["x"].image == ("png", dtype, (6, 7, channels))
    found = Image(channels=4, dtype=dtype)(ds.to_numpy()["x"])
    own = {1: [0], 2: [0, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channels]
    assert found.dtype == dtype and (found[..., own] == pixels).all()


@pytest.mark.parametrize("form", [list, lambda rows: {"x": [row["x"] for row in rows]}])
def test_pil_images_are_compressed_only_once(path, form, monkeypatch):
    monkeypatch.delattr(PIL.Image.Image, "save")
    rows = [{"x": [PIL.Image.fromarray(frame[..., 0]) for frame in FRAMES[:3]]}] * 2
    written = tfrio.write(form(rows), path, schema={"x": "jpeg"}).schema["x"]
    assert (written.shape, written.image) == ((3,), ("jpeg", "uint8", (12, 20, 1)))


def test_frames_sizes_and_nulls(path):
    small = SMOOTH[:5, :9]
    records = [
        {"clip": FRAMES[:2], "any": SMOOTH, "grey": np.stack([DEPTH] * 2), "pil": None},
        {"clip": [SMOOTH, small], "any": None, "grey": np.stack([DEPTH] * 5)},
        {"clip": [], "any": small[..., 0], "pil": [PIL.Image.fromarray(small)] * 2},
        {"clip": FRAMES[:0], "any": file_of(small, "PNG")},
    ]
    tfrio.write(
        records, path, schema=dict.fromkeys(["clip", "any", "grey"], "png") | {"pil": "jpeg"}
    )
    ds = tfrio.read(path)
    assert [len(record["clip"]) for record in ds] == [2, 2, 0, 0]
    assert (pixels_of(ds[1]["clip"][1]) == small).all() and ds[1]["any"] is None
    assert (pixels_of(ds[1]["grey"][4]) == DEPTH).all()
    assert ds[3]["any"] == records[3]["any"] and ds[2]["pil"][1][:2] == b"\xff\xd8"
    assert {name: (f.shape, f.image) for name, f in ds.schema.items()} == {
        "clip": ((None,), ("png", "uint8", (None, None, 3))),
        "any": ((), ("png", "uint8", (None, None, 3))),
        "grey": ((None,), ("png", "uint16", (12, 20, 1))),
        "pil": ((2,), ("jpeg", "uint8", (5, 9, 3))),
    }


@pytest.mark.parametrize(
    ("bad", "stated", "message"),
    [
        (file_of(SMOOTH, "PNG"), "jpeg", "expected a jpeg file, but got a png file"),
        (file_of(SMOOTH, "JPEG"), "png", "expected a png file, but got a jpeg file"),
        (b"nothing", "png", "bytes that begin with b'nothing'"),
        (file_of(SMOOTH, "PNG")[:20], "png", "bad image"),
        ("cat.jpg", "jpeg", "got text"),
        (DEPTH, "jpeg", "'jpeg' holds uint8, not uint16"),
        (PIL.Image.fromarray(DEPTH), "jpeg", "'jpeg' holds uint8, not uint16"),
        (PIL.Image.new("RGBA", (4, 4)), "jpeg", "not in 4"),
        (SMOOTH / 255, "jpeg", "float64 pixels would be narrowed"),
        (DEPTH / 7, "png", "float64 pixels would be narrowed"),
        (SMOOTH.astype("float32"), "png", "float32 in 1 channels, not in 3"),
        (DEPTH.astype("int64"), "png", r"does not fit uint8.*Feature\('uint16'"),
        (np.moveaxis(SMOOTH, 2, 0), "png", "channels must come last"),
        (SMOOTH[0, :, 0], "png", "expected pixels of shape"),
        (SMOOTH[:, :0], "png", "no pixels"),
        (SMOOTH[1:], Feature("uint8", (12, 20, 3), encoding="png"), r"got \(11, 20, 3\)"),
        (file_of(DEPTH, "PNG"), Feature("uint8", encoding="png"), "got one of uint16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_changed_is_refused_with_its_row(path, bad, stated, message):
    with pytest.raises(SchemaError, match=f"'x', row 2: .*{message}"):
        tfrio.write([{"x": SMOOTH}, {"x": SMOOTH}, {"x": bad}], path, schema={"x": stated})
    assert not path.exists()


def test_a_stated_dtype_converts_pixels_that_fit(path):
    data = {"ids": DEPTH[None].astype("int64"), "metres": DEPTH[None] / 4}
    schema = {
        "ids": Feature("uint16", encoding="png"),
        "metres": Feature("float32", encoding="png"),
    }
    columns = tfrio.read(tfrio.write(data, path, schema=schema).files).to_numpy()
    assert (pixels_of(columns["ids"][0]) == DEPTH).all()
    assert (Image(dtype="float32")(columns["metres"])[..., 0] == data["metres"]).all()
    with pytest.raises(SchemaError, match="it holds floats"):
        Image()(columns["metres"])
    with pytest.raises(SchemaError, match="'jpeg' holds uint8"):
        Feature("uint16", encoding="jpeg")


def test_a_set_remembers_its_images(tmp_path):
    depth = RNG.random((4, 6, 7), np.float32)
    result = tfrio.write({"d": depth, "n": range(4)}, tmp_path / "a.tfrecord", schema={"d": "png"})
    ds, expected = tfrio.read(result.files), ("png", "float32", (6, 7, 1))
    ds.schema.save(tmp_path / "schema.json")
    assert tfrio.Schema.load(tmp_path / "schema.json")["d"].image == expected
    assert pickle.loads(pickle.dumps(ds)).schema["d"].image == expected
    copies = {
        "verbatim": (ds, {}),
        "decoded": (ds.filter(pc.field("n") > 0), {"columns": ["d"]}),
        "both": ([ds, ds], {}),
        "arrow": (ds.to_arrow(), {}),
        "pandas": (ds.to_pandas(), {}),
        "loader": (ds.batches(3), {}),
        "stated": (ds, {"schema": {"d": "png"}}),
        "contract": (ds.to_numpy(), {"schema": ds.schema, "strict": True}),
    }
    for name, (data, options) in copies.items():
        copy = tfrio.write(data, tmp_path / f"{name}.tfrecord", **options)
        assert tfrio.read(copy.files).schema["d"].image == expected, name
    pixels = tfrio.write(ds, tmp_path / "pixels.tfrecord", transform={"d": Image()})
    assert (tfrio.read(pixels.files).to_numpy()["d"][..., 0] == depth).all()
    assert pixels.schema["d"].image is None


@pytest.mark.filterwarnings("ignore:an append adds files")
def test_appends_compress_and_widen(tmp_path):
    path, other = tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"
    tfrio.write({"x": FRAMES}, path, schema={"x": "jpeg"})
    tfrio.write({"x": FRAMES[:, :7]}, path, mode="append")
    ds = tfrio.read(path)
    assert ds.schema["x"].image == ("jpeg", "uint8", (None, 20, 3))
    assert pixels_of(ds[9]["x"]).shape == (7, 20, 3)
    tfrio.write({"x": FRAMES}, other, schema={"x": "png"})
    for data in {"x": [file_of(SMOOTH, "PNG")]}, tfrio.read(other):
        with pytest.raises(SchemaError, match="expected a jpeg file"):
            tfrio.write(data, path, mode="append")
    assert tfrio.read([path, other]).schema["x"].image == (None, "uint8", (None, 20, 3))


def test_floats_never_share_a_feature_with_other_images(tmp_path):
    floats, colors = tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"
    records = [{"x": DEPTH.astype("float32")}, {"x": np.zeros((12, 20, 4), np.uint8)}]
    for record, path in zip(records, (floats, colors)):
        tfrio.write([record], path, schema={"x": "png"})
    for combine in (
        lambda: tfrio.read([floats, colors]).schema,
        lambda: tfrio.write(tfrio.read(floats), colors, mode="append"),
        lambda: tfrio.write(records, tmp_path / "c.tfrecord", schema={"x": "png"}),
    ):
        with pytest.raises(SchemaError, match="images of float32"):
            combine()


@pytest.mark.framework
def test_hugging_face_gets_images_back(tmp_path):
    import datasets

    pictures = [PIL.Image.fromarray(frame) for frame in FRAMES[:2]]
    types = {"one": datasets.Image(), "some": datasets.List(datasets.Image())}
    given = {"one": pictures, "some": [pictures, pictures[:1]], "blob": [b"a", b"b"]}
    theirs = datasets.Dataset.from_dict(
        given, datasets.Features(types | {"blob": datasets.Value("binary")})
    )
    back = tfrio.read(tfrio.write(theirs, tmp_path / "a.tfrecord").files).to_huggingface()
    assert {name: back.features[name] for name in types} == types and back[1]["blob"] == b"b"
    assert (np.asarray(back[1]["one"]) == FRAMES[1]).all() and len(back[0]["some"]) == 2

    data = {"one": [SMOOTH, None], "clip": [FRAMES, FRAMES]}
    ours = tfrio.write(data, tmp_path / "b.tfrecord", schema=dict.fromkeys(data, "png"))
    back = tfrio.read(ours.files).to_huggingface()
    assert (np.asarray(back[0]["one"]) == SMOOTH).all() and back[1]["one"] is None
    assert (np.asarray(back[1]["clip"][4]) == FRAMES[4]).all()
