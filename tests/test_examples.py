"""The scripts in examples/ run, and TensorFlow reads what they write."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tfrio

pytestmark = pytest.mark.framework


def run(name, folder):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def parsed(pattern, spec):
    (records,) = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(str(pattern)))).batch(9999)
    return tf.io.parse_example(records, spec)


def test_arrays(tmp_path):
    assert "1,000,000 records, 316 MB" in run("arrays", tmp_path)


def test_blobs(tmp_path):
    run("blobs", tmp_path)
    spec = dict.fromkeys(["MFCC", "name"], tf.io.FixedLenFeature([], tf.string))
    found = parsed(tmp_path / "blobs/*.tfrecord*", spec)
    assert found["name"].numpy().tolist() == [b"clip-%d.wav" % number for number in range(200)]
    expected = np.random.default_rng(list(b"clip-199.wav")).random(15 * 28 * 60)
    np.testing.assert_array_equal(tf.io.decode_raw(found["MFCC"][199], tf.float64), expected)


def test_groups(tmp_path):
    assert "pixels/4.csv" in run("groups", tmp_path)
    spec = {
        "B2": tf.io.RaggedFeature(tf.int64),
        "npx": tf.io.FixedLenFeature([], tf.int64),
        "crop": tf.io.FixedLenFeature([], tf.string),
    }
    found = parsed(tmp_path / "groups/*.tfrecord*", spec)
    assert found["B2"].to_list() == [[2, 1, 0, 101, 100, 0, 202, 201, 200], [300]]
    assert (list(found["npx"]), list(found["crop"])) == ([3, 1], [b"oats", b"rye"])


def test_dask_vocabularies(tmp_path):
    run("dask_vocabularies", tmp_path)
    found = parsed(
        tmp_path / "claims/test/*.tfrecord*", {"notes": tf.io.FixedLenFeature([8], tf.int64)}
    )
    claims = pq.read_table(tmp_path / "claims/test/sidecar")["claim"].to_numpy()
    words = tfrio.TextVectorization.load(tmp_path / "notes-vocabulary.json").get_vocabulary()
    layer = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=8)
    notes = np.array(["Knee pain, left side.", "Fever and cough", "Follow-up: no pain"])
    assert 600 < len(claims) < 1000
    np.testing.assert_array_equal(found["notes"], layer(notes[claims % 3]))


def test_windows(tmp_path):
    windows = [[i, i + 1, i + 2] for start in (0, 1000) for i in range(start, start + 6)]
    assert run("windows", tmp_path).strip() == str(windows + windows[:4])
