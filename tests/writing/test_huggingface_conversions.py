"""A feature that converts its files gives the converted ones, or is refused."""

import io
import struct
import wave

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
from support import column

import tfrio

pytestmark = pytest.mark.framework


def dataset(files, feature):
    info = datasets.DatasetInfo(features=datasets.Features({"x": feature}))
    rows = {"x": [{"bytes": file} for file in files]}
    return datasets.Dataset(pa.table(rows, info.features.arrow_schema), info)


def jpeg(mode):
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype="uint8")
    PIL.Image.fromarray(pixels).convert(mode).save(file, "JPEG")
    return file.getvalue()


def wav(rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(10))
    return file.getvalue()


@pytest.mark.parametrize("is_stream", [False, True])
def test_images_get_the_features_mode(path, is_stream):
    data = dataset([jpeg("RGB"), jpeg("L")], datasets.Image(mode="L"))
    tfrio.write(data.to_iterable_dataset() if is_stream else data, path)
    converted, kept = column(path, "x")
    image = PIL.Image.open(io.BytesIO(converted))
    assert (image.mode, image.tobytes(), kept) == ("L", data[0]["x"].tobytes(), jpeg("L"))


HEADERS = {
    "wav": wav(16000),
    "flac": b"fLaC\0\0\0\x22" + bytes(10) + (16000 << 4).to_bytes(3),
    "vorbis": b"OggS" + bytes(24) + b"\x01vorbis" + struct.pack("<IBI", 0, 1, 16000),
    "mp3": b"ID3\x04\0\0\0\0\x01\x02" + bytes(130) + b"\xff\xf3\x48\xc4",
}


@pytest.mark.parametrize("kind", HEADERS)
def test_sound_must_have_the_features_rate(path, kind):
    tfrio.write(dataset([HEADERS[kind]], datasets.Audio(sampling_rate=16000)), path)
    assert column(path, "x") == [HEADERS[kind]]
    with pytest.raises(tfrio.SchemaError, match=r"'x', row 1: .*=8000, .* is 16000.*Audio\(\)"):
        tfrio.encode(dataset([wav(8000), HEADERS[kind]], datasets.Audio(sampling_rate=8000)))


def test_rows_are_iterated_if_a_private_attribute_is_gone(monkeypatch):
    data = datasets.Dataset.from_dict({"x": [1, 2, 3]})
    rows = list(data)
    monkeypatch.setattr(datasets.Dataset, "__iter__", lambda _: iter(rows))
    del data._indices
    monkeypatch.setattr(datasets.Dataset, "__len__", lambda _: 3)
    assert tfrio.encode(data) == tfrio.encode(rows)


def test_a_stream_is_iterated_if_a_private_attribute_is_gone(monkeypatch):
    stream = datasets.Dataset.from_dict({"x": [1, 2, 3]}).to_iterable_dataset()
    rows = list(stream)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda _: iter(rows))
    stream._ex_iterable = object()
    assert tfrio.encode(stream) == tfrio.encode(rows)
