"""Our bytes are TensorFlow's deterministic bytes, and each side reads the other's files."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import entry, field, floats, ints, plain, strings, varint

import tfrio
from tfrio import Feature
from tfrio.frameworks.tensorflow_code import tensorflow_code

pytestmark = pytest.mark.framework

NUMBERS = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "float16",
    "float32",
    "float64",
]
names = st.text("ab/é😀_B\uffff", max_size=3) | st.sampled_from(["k" * 60, "k" * 119, "k" * 200])


def tf_feature(value, feature):
    """The Feature that a TensorFlow user would build for one row."""
    if feature.encoding == "raw":
        value = np.array([value.tobytes()], object)
    elif feature.encoding == "tensor":
        text = value.dtype == object
        tensor = tf.constant(value, tf.string) if text else tf.constant(value)
        value = np.array([tf.io.serialize_tensor(tensor).numpy()], object)
    items = value.ravel().tolist()
    if value.dtype == object:
        items = [item.encode() if isinstance(item, str) else item for item in items]
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=items))
    if value.dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=items))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=list(map(int, items))))


def tf_record(record, schema):
    present = {name: value for name, value in record.items() if value is not None}
    context = {n: tf_feature(v, schema[n]) for n, v in present.items() if not schema[n].sequence}
    features = tf.train.Features(feature=context)
    if not any(feature.sequence for feature in schema.values()):
        return tf.train.Example(features=features).SerializeToString(deterministic=True)
    lists = {
        name: tf.train.FeatureList(feature=[tf_feature(step, schema[name]) for step in steps])
        for name, steps in present.items()
        if schema[name].sequence
    }
    lists = tf.train.FeatureLists(feature_list=lists)
    message = tf.train.SequenceExample(context=features, feature_lists=lists)
    return message.SerializeToString(deterministic=True)


@st.composite
def datasets(draw, nulls=True):
    rows, schema, columns = draw(st.integers(1, 4)), {}, {}
    for name in draw(st.lists(names, min_size=1, max_size=4, unique=True)):
        dtype = draw(st.sampled_from([*NUMBERS, "string", "bytes"]))
        encoding = draw(
            st.sampled_from([None, None, "tensor", "raw" if dtype in NUMBERS else None])
        )
        shape = draw(st.sampled_from([(), (1,), (3,), (2, 2), (40,), (None,), (None, 2)]))
        schema[name] = Feature(
            dtype, shape, encoding=encoding, sequence=draw(st.integers(0, 3)) == 0
        )
        elements = {"string": st.text(max_size=3), "bytes": st.binary(max_size=200)}.get(dtype)
        if dtype == "float64":
            elements = st.floats(-1e6, 1e6) | st.sampled_from([np.inf, 1e-46, 1e30])
        elif dtype.startswith("float"):
            elements = st.floats(allow_nan=False, width=int(dtype[5:]))
        shapes = st.tuples(*(st.integers(0, 3) if dim is None else st.just(dim) for dim in shape))
        value = hnp.arrays(dtype if dtype in NUMBERS else object, shapes, elements=elements)
        value = st.lists(value, max_size=3) if schema[name].sequence else value
        columns[name] = draw(
            st.lists(st.none() | value if nulls else value, min_size=rows, max_size=rows)
        )
    return schema, [dict(zip(columns, row)) for row in zip(*columns.values())]


def as_read(record, schema):
    def rounded(value, feature):
        if isinstance(value, list):
            return [rounded(step, feature) for step in value]
        narrows = value is not None and feature.dtype == "float64" and not feature.encoding
        return value.astype("f4") if narrows else value

    return {name: plain(rounded(value, schema[name])) for name, value in record.items()}


@settings(max_examples=250)
@given(datasets())
def test_our_file_is_tensorflows_file(dataset):
    schema, records = dataset
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        with tf.io.TFRecordWriter(str(theirs)) as writer:
            for record in records:
                writer.write(tf_record(record, schema))
        written = tfrio.write(records, ours, schema=schema).schema
        assert ours.read_bytes() == theirs.read_bytes()
        expected = [as_read(record, schema) for record in records]
        assert [plain(record) for record in tfrio.read(ours)] == expected
        table = tfrio.read(theirs, schema=written).to_arrow()
        assert table.to_pylist() == expected
        assert tfrio.encode(table, schema=schema).to_pylist() == list(tfrio.read(ours).serialized())


def from_tensor(tensor, feature):
    def text(value):
        return [text(item) for item in value] if isinstance(value, list) else value.decode()

    value = tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else plain(tensor.numpy())
    return text(value) if feature.dtype == "string" else value


@settings(max_examples=70)
@given(datasets(nulls=False))
def test_the_parser_restores_every_feature(dataset):
    schema, records = dataset
    with tempfile.TemporaryDirectory() as folder:
        result = tfrio.write(records, Path(folder, "a.tfrecord.gz"), schema=schema)
        ds = tfrio.read(result.files)
        source, parse = tf.data.TFRecordDataset(ds.files, ds.compression), ds.schema.tf_parser()
        expected = [as_read(record, schema) for record in records]
        (batch,) = source.batch(9).map(parse)
        singles = list(source.map(parse))
    for name, feature in result.schema.items():
        assert batch[name].dtype.name == {"bytes": "string"}.get(feature.dtype, feature.dtype)
        wanted = [record[name] for record in expected]
        assert from_tensor(batch[name], feature) == wanted
        assert [from_tensor(single[name], feature) for single in singles] == wanted


@pytest.mark.parametrize("shape", [(2,), (None,), (None, 2), (2, None), (None, None, 3)])
@pytest.mark.parametrize("dtype", ["bool", "bytes"])
def test_a_batch_with_no_tensor_in_it_keeps_its_rank(path, dtype, shape):
    feature = Feature(dtype, shape, encoding="tensor", sequence=True)
    ds = tfrio.read(tfrio.write({"v": [[], []]}, path, schema={"v": feature}).files)
    source, parse, printed = tf.data.TFRecordDataset(ds.files), ds.schema.tf_parser(), {}
    exec(tensorflow_code(ds.files, "", ds.schema), printed)
    (batch,) = source.batch(2).map(parse)
    assert batch["v"].to_list() == [[], []]
    eager = parse(next(ds.serialized()))
    for record in [{"v": batch["v"].values}, eager, *source.map(parse), *printed["dataset"]]:
        steps = record["v"].to_tensor() if None in shape else record["v"]
        assert (len(steps.numpy()), steps.numpy().ndim) == (0, 1 + len(shape))


def test_floats_are_rounded_as_tensorflow_rounds_them():
    rng = np.random.default_rng(0)
    doubles = rng.integers(0, 2**64, 20_000, "u8").view("f8")
    doubles = np.append(
        doubles[~(abs(doubles) > 3e38)], [2.0**128 - 2.0**103 - 2.0**76, -0.0, 1e-45]
    )
    singles = rng.integers(0, 2**32, 20_000, "u4").view("f4")  # signalling NaNs among them
    for values in (doubles, singles):
        with np.errstate(invalid="ignore"):
            expected = tf_record({"v": values.astype("f8")}, {"v": Feature()})
        assert tfrio.encode({"v": values[None]}, schema={"v": "float32"})[0].as_py() == expected


def test_the_array_job(tmp_path):
    array = np.random.default_rng(0).standard_normal((20_000, 65))
    columns = {"X": array[:, :42], "Y": array[:, 42:64], "Z": array[:, 64]}
    for name in ("a.tfrecord", "a.tfrecord.gz", "a.tfrecord.zz"):
        ds = tfrio.read(tfrio.write(columns, tmp_path / name, shards=2).files)
        (records,) = tf.data.TFRecordDataset(ds.files, ds.compression).batch(30_000)
        parsed = tf.io.parse_example(records, ds.schema.tf_features())
        for key, values in columns.items():
            np.testing.assert_array_equal(parsed[key], values.astype("f4"))


def test_bfloat16_times_and_tensors_of_any_shape(path):
    halves = np.array([1.5, -3], tf.bfloat16.as_numpy_dtype)
    images = [np.ones((1, 2), "u1"), np.ones((2, 1), "u1")]
    data = {"b": halves, "r": halves, "t": np.array([5, 6], "M8[s]"), "i": images}
    tfrio.write(data, path, schema={"r": "raw", "i": "tensor"})
    ds = tfrio.read(path)
    assert ds.to_numpy()["b"].dtype == ds.to_numpy()["r"].dtype == halves.dtype
    parsed = ds.schema.tf_parser()(list(ds.serialized()))
    assert parsed["b"].numpy().tobytes() == parsed["r"].numpy().tobytes() == halves.tobytes()
    assert (parsed["t"].numpy().tolist(), parsed["i"].to_list()) == ([5, 6], plain(images))


def test_a_null_never_reaches_a_tensor_unnoticed(path):
    tfrio.write(
        {"n": [1, None], "l": [[1], None], "r": [np.ones(2), None]}, path, schema={"r": "raw"}
    )
    with pytest.raises(tfrio.SchemaError, match="'n' has nulls.*default"):
        tfrio.read(path).schema.tf_parser()
    records = list(tfrio.read(path).serialized())
    assert tf.io.parse_example(records, tfrio.read(path).schema.tf_features())["n"].to_list() == [
        [1],
        [],
    ]
    defaults = {"n": Feature(default=-1), "l": Feature(default=[]), "r": Feature(default=0.5)}
    parsed = tfrio.read(path, schema=defaults).schema.tf_parser()(records)
    assert (parsed["n"].numpy().tolist(), parsed["l"].to_list()) == ([1, -1], [[1], []])
    assert parsed["r"].numpy().tolist() == [[1, 1], [0.5, 0.5]]


def test_tensors_with_typed_values():
    values = [np.float64(1.5), np.full((2, 2), 2.5), np.zeros(3)]
    protos = [
        tf.make_tensor_proto(1.5, tf.float64),
        tf.make_tensor_proto(2.5, tf.float64, (2, 2)),
        tf.make_tensor_proto(0, tf.float64, (3,)),
    ]
    records = tfrio.encode({"v": [proto.SerializeToString() for proto in protos]})
    table = tfrio.decode(records, schema={"v": "tensor"})
    assert table["v"].to_pylist() == [
        {"data": v.ravel().tolist(), "shape": list(v.shape)} for v in values
    ]


def lists_of(features):
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {
        name: kind and list(getattr(features[name], kind).value) for name, kind in kinds.items()
    }


def as_lists(record):
    return {n: v if v is None or isinstance(v, list) else [v] for n, v in record.items()}


KEY, UNKNOWN, GROUP = field(1, b"a"), b"\x78\x01", b"\x7b\x08\x01\x7c"
UNUSUAL = {
    "unpacked ints": entry("a", field(3, b"\x08\x01\x08\x02")),
    "unpacked floats": entry("a", field(2, b"\x0d\0\0\x80\x3f" * 2)),
    "empty chunk": entry("a", field(3, field(1, b"") + field(1, b"\x05"))),
    "packed and unpacked": entry("a", field(3, b"\x08\x01" + field(1, b"\x02\x03") + b"\x08\x04")),
    "one kind twice": entry("a", ints(1) + ints(2)),
    "two kinds": entry("a", ints(1) + floats(2) + strings(b"x") + floats(3)),
    "duplicate key": entry("a", strings(b"x")) + entry("a", ints(1, 2)) + entry("a", ints(3)),
    "last has no kind": entry("a", ints(1)) + entry("a", b""),
    "value first": field(1, field(2, ints(1)) + KEY),
    "no value": field(1, KEY),
    "no key": field(1, field(2, ints(1))),
    "key twice": field(1, field(1, b"b") + KEY + field(2, ints(1))),
    "value twice": field(1, KEY + field(2, ints(1)) + field(2, ints(2))),
    "unknown in features": UNKNOWN + GROUP + entry("a", ints(1)),
    "unknown in entry": field(1, KEY + UNKNOWN + field(2, ints(1))),
    "unknown in feature": entry("a", UNKNOWN + field(3, GROUP + field(1, b"\x01") + UNKNOWN)),
    "unknown in bytes": entry("a", field(1, UNKNOWN + field(1, b"x"))),
    "long varint": entry("a", field(3, field(1, b"\x81\x80\x00" + b"\xff" * 9 + b"\x7f"))),
    "11-byte varint": entry("a", field(3, field(1, b"\xff" * 10 + b"\x01"))),
    "long length": entry("a", b"\x1a\x83\x80\x80\x80\x00\x0a\x01\x05"),
    "6-byte length": entry("a", b"\x1a\x83\x80\x80\x80\x80\x00\x0a\x01\x05"),
    "long tag": entry("a", b"\x9a\x00\x03\x0a\x01\x05"),
    "ragged floats": entry("a", field(2, field(1, b"\0" * 5))),
    "bad key": field(1, field(1, b"\xff") + field(2, ints(1))),
    "cut": entry("a", ints(1, 2))[:-1],
    "huge length": b"\x0a" + varint(2**31),
}


@pytest.mark.parametrize("around", [b"", UNKNOWN + GROUP + field(1, entry("y", ints(8)))])
@pytest.mark.parametrize("name", UNUSUAL)
def test_the_decoder_agrees_with_the_protobuf_runtime(name, around):
    record = around + field(1, entry("z", ints(9)) + UNUSUAL[name])
    try:
        expected = lists_of(tf.train.Example.FromString(record).features.feature)
    except DecodeError:
        with pytest.raises(tfrio.SchemaError, match="not a tf.train.Example"):
            tfrio.decode([record])
    else:
        assert [as_lists(row) for row in tfrio.decode([record] * 2).to_pylist()] == [expected] * 2


PUBLIC = os.environ.get("TFRIO_PUBLIC_FILES")
SOURCES = Path(PUBLIC, "SOURCES.tsv").read_text().splitlines()[1:] if PUBLIC else []


@pytest.mark.skipif(not PUBLIC, reason="TFRIO_PUBLIC_FILES is not set")
@pytest.mark.parametrize("line", SOURCES, ids=lambda line: str(line).split("\t")[0])
def test_files_from_other_programs(line):
    name, _, _, _, compression, kind, count, *_ = line.split("\t")
    ds = tfrio.read(Path(PUBLIC, name))
    assert (ds.compression or "none", len(ds)) == (compression, int(count))
    records = [record.numpy() for record in tf.data.TFRecordDataset(ds.files, ds.compression)]
    assert list(ds.serialized()) == records
    if kind.startswith("other"):
        for read in (ds.to_arrow, lambda: list(ds)):
            with pytest.raises(tfrio.SchemaError, match=r"not a tf.train.Example.*serialized\(\)"):
                read()
        return
    streamed = [plain(record) for record in ds]
    assert streamed == ds.to_arrow().to_pylist() == pa.table(ds).to_pylist()
    assert len(ds.to_pandas()) == len(ds.to_polars()) == int(count)
    for row, record in zip(streamed, records, strict=True):
        message = tf.train.SequenceExample.FromString(record)
        expected = dict.fromkeys(row) | lists_of(message.context.feature)
        for key, steps in message.feature_lists.feature_list.items():
            expected[key] = [lists_of({0: step})[0] or [] for step in steps.feature]
            row[key] = [step if isinstance(step, list) else [step] for step in row[key]]
        assert as_lists(row) == expected
