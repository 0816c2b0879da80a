"""A TFDS folder's metadata and a record, read as a user would: to a table, or to one of our errors.

An input is dataset_info.json, features.json, the text of `split=` and a record, joined by MARK.
"""

import json
import tempfile
import warnings
import zlib
from pathlib import Path

from core import plain

import tfrio

MARK = b"\n--\n"


def _node(kind, key, **content):
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", key: content}


def _tensor(dtype, dims, encoding="none"):
    return _node("Tensor", "tensor", dtype=dtype, shape={"dimensions": dims}, encoding=encoding)


def _sequence(feature, length="-1"):
    return _node("Sequence", "sequence", feature=feature, length=length)


def _ints(*values):
    return plain.INTS, list(values)


def _bytes(*values):
    return plain.BYTES, list(values)


def seeds():
    early = {"type": "tensorflow_datasets.core.features.Tensor", "content": {"dtype": "int8"}}
    ragged = {b"x/ragged_flat_values": _ints(1, 2, 3, 4), b"x/ragged_row_lengths_0": _ints(0, 2)}
    free = {b"x/value": _bytes(b"ab", b""), b"x/shape": _ints(1, 2, 0, 3)}
    cases = [
        (_node("ClassLabel", "classLabel", numClasses="2"), {b"x": _ints(1)}),
        (_sequence(_node("Text", "text"), "2"), {b"x": _bytes(b"a", b"")}),
        (_node("Video", "video", shape={"dimensions": ["-1"]}), {b"x": _bytes(b"a")}),
        (_tensor("uint64", ["2", "-1"]), {b"x": _ints(1, 2)}),
        (_tensor("int16", ["-1"], "zlib"), {b"x": _bytes(zlib.compress(b"abcd"))}),
        (_sequence(_tensor("uint8", ["-1", "-1"], "bytes")), free),
        (_sequence(_sequence(_tensor("int32", ["2"]))), ragged),
        (early, {b"x": _ints(5)}),
    ]
    split = {"name": "a", "shardLengths": ["2", "2"], "filepathTemplate": "{SPLIT}{SHARD_INDEX}"}
    info = json.dumps({"name": "n", "fileFormat": "tfrecord", "splits": [split]}).encode()
    for (feature, stored), text in zip(cases, [b"a", b"a[:75%]", b"all", b"a[1:]+a[-1shard]"] * 2):
        features = json.dumps(_node("FeaturesDict", "featuresDict", features={"x": feature}))
        yield MARK.join([info, features.encode(), text, plain.example(stored)])


def check(data):
    """Returns whether the folder could be read."""
    info, features, split, record = [*data.split(MARK, 3), b"", b"", b""][:4]
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        files = {"dataset_info.json": info, "features.json": features, "x.labels.txt": b"p\nq\n"}
        for file, content in files.items():
            Path(name, file).write_bytes(content)
        for file in ("a00000", "a00001"):
            Path(name, file).write_bytes(plain.frame(record) * 2)
        try:
            ds = tfrio.read(name, split=split.decode("latin-1"), workers=1, index_dir=name)
            count, table, rows = len(ds), ds.to_arrow(), list(ds)
            ds.to_numpy()
        except tfrio.TfrioError:
            return False
        except ValueError as error:
            assert "split" in str(error) or "percentage" in str(error), error
            return False
    table.validate(full=True)
    assert count == table.num_rows == len(rows)
    return True
