import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfrio.transforms import (
    IntegerLookup,
    StringLookup,
    TextVectorization,
    from_keras,
    is_keras_layer,
)

pytestmark = pytest.mark.framework

TEXTS = ["The cat sat", "the dog, the cat", "a bird"]


@pytest.fixture(scope="module", params=[keras, tf_keras], ids=["keras3", "keras2"])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def adapted(framework):
    layer = framework.layers.TextVectorization(ngrams=(1, 2), output_sequence_length=6)
    layer.adapt(TEXTS)
    return layer


def same_ids(transform, layer):
    return transform(TEXTS).tolist() == layer(tf.constant(TEXTS)).numpy().tolist()


def test_is_keras_layer(framework, adapted):
    assert is_keras_layer(adapted)
    assert is_keras_layer(framework.layers.Dense(1))
    assert not any(map(is_keras_layer, [len, None, StringLookup(), type(adapted)]))


def test_our_vocabulary_serves_in_keras(framework):
    ours = TextVectorization(output_sequence_length=5)
    ours.adapt(TEXTS[:2])
    layer = framework.layers.TextVectorization(
        output_sequence_length=5, vocabulary=ours.get_vocabulary()
    )
    assert same_ids(ours, layer)


@pytest.mark.parametrize("label", [None, "TextVectorization", "<class 'a.TextVectorization'>"])
@pytest.mark.parametrize("specials", [True, False])
def test_json_config_with_separate_words(adapted, tmp_path, label, specials):
    config = adapted.get_config() | ({"vectorizer_class": label} if label else {})
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    assert same_ids(from_keras(path, vocabulary=adapted.get_vocabulary(specials)), adapted)


def test_serialized_layer(framework):
    layer = framework.layers.TextVectorization(
        ngrams=(2, 1), output_sequence_length=6, vocabulary=np.array([b"cat", b"the cat"])
    )
    config = json.loads(json.dumps(framework.saving.serialize_keras_object(layer)))
    assert same_ids(from_keras(config), layer)


def test_the_class_is_told_from_the_options(framework):
    for ours, words in [(StringLookup, ["1"]), (IntegerLookup, [1])]:
        config = getattr(framework.layers, ours.__name__)(vocabulary=words).get_config()
        assert type(from_keras(json.loads(json.dumps(config, default=int)))) is ours
        assert type(from_keras(config | {"type": ours.__name__})) is ours


def test_missing_or_wrong_vocabulary(framework, adapted):
    with pytest.raises(ValueError, match=r"no vocabulary.*vocabulary=layer.get_vocabulary\(\)"):
        from_keras(adapted.get_config())
    with pytest.raises(ValueError, match=f"had {adapted.vocabulary_size()} tokens.*makes 3"):
        from_keras(adapted.get_config(), vocabulary=["cat"])
    with pytest.raises(ValueError, match="has no vocabulary; adapt it"):
        from_keras(framework.layers.StringLookup())


def test_config_from_before_adapting_takes_any_vocabulary(framework):
    for layer in framework.layers.TextVectorization(), framework.layers.StringLookup():
        assert from_keras(layer.get_config(), vocabulary=["a"]).get_vocabulary(False) == ["a"]
        assert from_keras(layer, vocabulary=["a"]).get_vocabulary(False) == ["a"]


def test_live_layer_is_read_from_its_table_not_its_config(framework):
    layer = framework.layers.StringLookup(vocabulary=["a", "b"])
    layer.set_vocabulary(["b", "a"])
    assert from_keras(layer)(["a", "b"]).tolist() == [2, 1]


def test_trailing_nuls_in_a_config_are_lost_as_in_the_layer(framework):
    layer = framework.layers.StringLookup(vocabulary=["a\0"])
    expected = layer(tf.constant(["a", "a\0"])).numpy().tolist()
    assert from_keras(layer.get_config())(["a", "a\0"]).tolist() == expected == [1, 0]


def test_what_cannot_be_reproduced_is_refused(framework):
    layers = framework.layers

    class Shifted(layers.StringLookup):
        def call(self, inputs):
            return super().call(inputs) + 1

    for layer, message in [
        (layers.TextVectorization(standardize=tf.strings.lower), "standardize is a Python func"),
        (layers.TextVectorization(split=tf.strings.split), "split is a Python function"),
        (layers.TextVectorization(output_mode="count"), "output_mode='count' is not supported"),
        (layers.StringLookup(invert=True, vocabulary=["a"]), "invert=True"),
        (layers.StringLookup(encoding="latin-1"), "encoding='latin-1'"),
        (layers.Rescaling(3), "cannot convert a Keras Rescaling"),
        (layers.Rescaling(3).get_config(), "not the config of a"),
        (framework.saving.serialize_keras_object(layers.Rescaling(3)), "config of a Rescaling"),
        (Shifted(vocabulary=["a"]), "Shifted computes its result with its own code"),
        (layers.StringLookup(vocabulary=["a"]).get_config() | {"fold": 1}, "no option 'fold'"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_keras(layer)


def test_other_sources_are_refused(tmp_path):
    with pytest.raises(TypeError, match="not list"):
        from_keras(["a"])
    StringLookup(vocabulary=["a"]).save(tmp_path / "ours.json")
    with pytest.raises(ValueError, match="use StringLookup.load"):
        from_keras(tmp_path / "ours.json")


def test_a_config_needs_no_heavy_import(adapted):
    script = """
import json, sys
from tfrio.transforms import from_keras, is_keras_layer
config, words, texts = json.load(sys.stdin)
assert not is_keras_layer(config)
print(from_keras(config, vocabulary=words)(texts).tolist())
heavy = {"pyarrow", "pandas", "polars", "dask", "keras", "tf_keras", "tensorflow", "fsspec"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    given = json.dumps([adapted.get_config(), adapted.get_vocabulary(), TEXTS])
    printed = subprocess.check_output([sys.executable, "-c", script], input=given, text=True)
    assert json.loads(printed) == adapted(tf.constant(TEXTS)).numpy().tolist()
