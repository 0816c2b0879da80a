"""The five jobs in examples/ run, and hand-written TensorFlow parsers read what they write."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

pytestmark = pytest.mark.framework

MOST = 10_000  # records that are parsed


def run(name, folder):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def parsed(pattern, spec, compression=""):
    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(str(pattern))), compression)
    return tf.io.parse_example(next(iter(records.batch(MOST))), spec)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def test_arrays(tmp_path):
    assert "read 1,000,000 records" in run("arrays", tmp_path)
    assert names(tmp_path / "array") == [f"data_000{n}_of_0004.tfrecord" for n in (1, 2, 3, 4)]
    widths = {"X": 42, "Y": 22, "Z": 1}
    spec = {name: tf.io.FixedLenFeature([width], tf.float32) for name, width in widths.items()}
    found = parsed(tmp_path / "array/data_0002_*", spec)
    expected = np.load(tmp_path / "array.npy", mmap_mode="r")[250_000 : 250_000 + MOST]
    np.testing.assert_array_equal(np.hstack([found[name] for name in spec]), expected.astype("f4"))


def test_blobs(tmp_path):
    run("blobs", tmp_path)
    spec = dict.fromkeys(["MFCC", "name"], tf.io.FixedLenFeature([], tf.string))
    found = parsed(tmp_path / "blobs/*.tfrecord*", spec)
    assert found["name"].numpy().tolist() == [b"clip-%d.wav" % number for number in range(200)]
    expected = np.random.default_rng(list(b"clip-199.wav")).random(15 * 28 * 60)
    np.testing.assert_array_equal(tf.io.decode_raw(found["MFCC"][199], tf.float64), expected)


def test_groups(tmp_path):
    assert "pixels/4.csv" in run("groups", tmp_path)
    bands = ["B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12"]
    spec = dict.fromkeys(bands, tf.io.RaggedFeature(tf.int64))
    spec |= dict.fromkeys(["npx", "label"], tf.io.FixedLenFeature([], tf.int64))
    found = parsed(tmp_path / "groups/*.tfrecord*", spec)
    assert found["B2"].to_list() == [[2, 1, 0, 101, 100, 0, 202, 201, 200], [300]]
    assert found["B12"].to_list() == [[11, 10, 9, 110, 109, 0, 211, 210, 209], [309]]
    assert (list(found["npx"]), list(found["label"])) == ([3, 1], [3, 5])


def test_dask_vocabularies(tmp_path):
    run("dask_vocabularies", tmp_path)
    assert names(tmp_path / "claims") == [
        f"{split}_partition_{number}.{suffix}"
        for split in ("test", "train")
        for number in range(8)
        for suffix in ("parquet.snappy", "tfrecord")
    ]
    spec = {
        "notes": tf.io.FixedLenFeature([8], tf.int64),
        "code": tf.io.FixedLenFeature([], tf.int64),
        "label": tf.io.FixedLenFeature([], tf.float32),
    }
    found = parsed(tmp_path / "claims/train_partition_7.tfrecord", spec)
    ids = pq.read_table(tmp_path / "claims/train_partition_7.parquet.snappy")
    claims = ids["claim"].to_numpy()
    assert ids.column_names == ["person", "claim"]
    assert 700 < len(claims) < 900 and claims.min() >= 7000
    saved = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert saved["notes"]["vocabulary"] is None  # as in any layer that was adapted
    notes = np.array(["Knee pain, left side.", "Fever and cough", "Follow-up: no pain"])
    vectorize = keras.layers.TextVectorization.from_config(saved["notes"])
    vectorize.set_vocabulary(saved["notes_words"])
    look_up = keras.layers.StringLookup.from_config(saved["code"])
    look_up.set_vocabulary(saved["code_words"])
    np.testing.assert_array_equal(found["notes"], vectorize(notes[claims % 3]))
    np.testing.assert_array_equal(found["code"], look_up([f"C{claim % 7}" for claim in claims]))
    np.testing.assert_array_equal(found["label"], claims % 2)


def test_windows(tmp_path):
    printed = run("windows", tmp_path).strip()
    spec, windows = {"value": tf.io.FixedLenFeature([], tf.int64)}, []
    for name in names(tmp_path / "series"):
        values = parsed(tmp_path / "series" / name, spec, "GZIP")["value"]
        windows += tf.signal.frame(values, 3, 1).numpy().tolist()
    assert len(windows) == 12
    assert printed == str(windows + windows[:4])
