"""Windows equal TensorFlow's, and real models train from loaders."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import plain, run_python

import tfrio

pytestmark = pytest.mark.framework


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 14), min_size=1, max_size=3),
    *[st.integers(1, 4)] * 4,
    st.sampled_from(["", "GZIP"]),
)
def test_windows_equal_tensorflows(sizes, length, shift, stride, batch_size, compression):
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{number}.tfrecord")) for number in range(len(sizes))]
        for number, (file, size) in enumerate(zip(files, sizes)):
            with tf.io.TFRecordWriter(file, compression) as writer:
                for record in tfrio.encode({"v": 100 * number + np.arange(size)}).to_pylist():
                    writer.write(record)

        def windows(file):
            spec = {"v": tf.io.FixedLenFeature([], tf.int64)}
            values = tf.data.TFRecordDataset(file, compression)
            values = values.map(lambda record: tf.io.parse_single_example(record, spec)["v"])
            return values.window(length, shift, stride, True).flat_map(lambda w: w.batch(length))

        theirs = tf.data.Dataset.from_tensor_slices(files).flat_map(windows).repeat(2)
        expected = [batch.numpy().tolist() for batch in theirs.batch(batch_size)]
        loader = tfrio.read(folder).windows(length, shift, stride, batch_size, epochs=2)
        if not expected:
            with pytest.raises(ValueError, match="no window"):
                list(loader)
        else:
            assert [batch["v"].tolist() for batch in loader] == expected
            assert len(loader) == len(expected)


@pytest.fixture
def dataset(path):
    rows = range(10)
    data = {
        "id": np.arange(10, dtype="i2"),
        "text": [f"é{row}" for row in rows],
        "when": np.arange(10).astype("M8[s]"),
        "boxes": [np.full((row % 3, 2), row, "f4") for row in rows],
        "steps": [[[row] * n for n in range(row % 3)] for row in rows],
    }
    tfrio.write(data, path, schema={"steps": tfrio.Feature(sequence=True)})
    return tfrio.read(path)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda ds: ds.batches(4), {"id": [None], "boxes": [None, None, 2], "steps": [None] * 3}),
        (lambda ds: ds.batches(4, drop_remainder=True), {"id": [4], "boxes": [4, None, 2]}),
        (
            lambda ds: ds.batches(4, pad={"boxes": 5}),
            {"boxes": [None, 5, 2], "boxes_length": [None]},
        ),
        (lambda ds: ds.batches(4, pad="longest"), {"steps": [None, None, None]}),
        (lambda ds: ds.windows(3, batch_size=5), {"id": [None, 3], "boxes": [None, 3, None, 2]}),
        (
            lambda ds: ds.windows(3, 1, 1, 4, drop_remainder=True, pad={"boxes": 2}),
            {"boxes": [4, 3, 2, 2]},
        ),
    ],
)
def test_to_tensorflow_has_a_full_spec_and_the_same_values(dataset, make, shapes):
    converted = make(dataset).to_tensorflow()
    assert {name: converted.element_spec[name].shape.as_list() for name in shapes} == shapes
    assert converted.element_spec["id"].dtype == tf.int16
    batches = list(make(dataset))
    assert converted.cardinality() == len(batches)
    for theirs, ours in zip(converted, batches, strict=True):
        ours["when"], ours["text"] = (
            ours["when"].view("i8"),
            np.char.encode(ours["text"].astype("U")),
        )
        as_lists = {
            n: v.to_list() if hasattr(v, "to_list") else v.numpy() for n, v in theirs.items()
        }
        assert plain(as_lists) == plain(ours)


def test_cardinality_is_only_given_where_it_is_known(dataset, tmp_path):
    assert (
        dataset.batches(2, epochs=None).to_tensorflow().cardinality()
        == tf.data.INFINITE_CARDINALITY
    )
    tfrio.write({"id": range(400_000)}, tmp_path / "long", manifest=False)
    unlisted = tfrio.read(tmp_path / "long")
    assert unlisted.batches(2).to_tensorflow().cardinality() == tf.data.UNKNOWN_CARDINALITY


def test_nulls_and_unknown_labels_are_refused(path):
    tfrio.write({"x": [1, None]}, path)
    with pytest.raises(tfrio.SchemaError, match="default"):
        tfrio.read(path).batches(2).to_tensorflow()
    filled = tfrio.read(path, schema={"x": tfrio.Feature(default=0)}).batches(2)
    assert next(iter(filled.to_tensorflow()))["x"].numpy().tolist() == [1, 0]
    with pytest.raises(tfrio.SchemaError, match="label names 'y'"):
        filled.to_tensorflow(label="y")


def test_a_keras_model_trains(path):
    x = np.random.default_rng(0).standard_normal((1024, 3))
    tfrio.write({"x": x, "y": x @ [1.0, -2.0, 0.5]}, path)
    batches = tfrio.read(path).batches(64, shuffle=True).to_tensorflow(label="y")
    first, second = ([y[0].numpy() for _, y in batches] for _ in range(2))
    assert first != second
    inputs = {"x": keras.Input((3,), name="x")}
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs["x"]))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(batches, epochs=4, verbose=0, shuffle=False)
    np.testing.assert_allclose(model.get_weights()[0][:, 0], [1, -2, 0.5], atol=0.01)


def test_write_map_works_in_a_plain_script_that_has_used_tensorflow(tmp_path):
    code = """
        import tensorflow as tf, tfrio
        scale = int(tf.reduce_sum(tf.range(3)))
        tfrio.write_map(lambda i: {"id": i * scale}, range(100), "a.tfrecord", workers=2)
        ds = tfrio.read("a.tfrecord")
        endless = iter(ds.batches(100, epochs=None).to_tensorflow().prefetch(2))
        print(int(tf.reduce_sum(next(endless)["id"])))
    """
    assert run_python(tmp_path, code).stdout.split() == ["14850"]
