"""Ids and vocabularies, compared with real Keras 3 and Keras 2 layers."""

import random
import string

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrio.transforms import IntegerLookup, StringLookup, TextVectorization, from_keras

both = pytest.mark.parametrize("layers", [keras.layers, tf_keras.layers], ids=["keras3", "keras2"])

PIECES = [
    *"abAB \t\n\v\f\r\x1c\x85\xa0\u2003\u3000.-_'’ÉéΩ語😀\u0301",
    *["  ", "the ", "The ", "cat ", "[UNK]", "a\0b", "internationalization "],
]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
text_options = st.fixed_dictionaries(
    {
        "standardize": st.sampled_from(
            ["lower_and_strip_punctuation", "lower", "strip_punctuation", None]
        ),
        "split": st.sampled_from(["whitespace", "character", None]),
        "ngrams": st.sampled_from([None, 1, 2, 3, (2,), (3, 1), (2, 2)]),
        "output_sequence_length": st.none() | st.integers(1, 12),
    }
)

pytestmark = pytest.mark.framework
int64s = st.integers(-4, 9) | st.integers(-(2**63), 2**63 - 1)


def column(rows):
    # Keras takes a flat batch as one sequence when it does not split.
    return tf.constant([[row] for row in rows])


def rows_of(result):
    return result.tolist() if isinstance(result, np.ndarray) else result.to_list()


def keras_rows(layer, rows, padded):
    result = layer(column(rows))
    if isinstance(result, tf.RaggedTensor):
        return result.to_list()
    assert padded or layer.get_config()["split"] is None
    return result.numpy().tolist()


@both
@settings(max_examples=150)
@given(options=text_options, rows=st.lists(texts, min_size=1, max_size=8), data=st.data())
def test_text_ids(layers, options, rows, data):
    if options["split"] is None and options["ngrams"] in [(2,), (2, 2)]:
        options["ngrams"] = (2, 1)  # Keras cannot pad a batch in which no row can have a token.
    learner = TextVectorization(
        standardize=options["standardize"], split=options["split"], ngrams=3
    )
    learner.adapt([*rows, "x"])
    seen = [word for word in learner.get_vocabulary(False) if not word.endswith("\0")]
    words = data.draw(st.lists(st.sampled_from(seen), min_size=1, unique=True)) + seen[::2]
    words = list(dict.fromkeys(words))
    padded = options["output_sequence_length"] is not None
    layer = layers.TextVectorization(vocabulary=words, ragged=not padded, **options)
    expected = keras_rows(layer, rows, padded)
    assert rows_of(TextVectorization(vocabulary=words, **options)(rows)) == expected
    assert rows_of(from_keras(layer)(rows)) == expected


@both
@settings(max_examples=60)
@given(options=text_options, rows=st.lists(texts, max_size=12), limit=st.none() | st.integers(3, 9))
def test_text_adapt(layers, options, rows, limit):
    rows = [*rows, "one two three"]
    if options["split"] is None:
        options["ngrams"] = None
    layer = layers.TextVectorization(max_tokens=limit, **options)
    layer.update_state(column(rows))
    layer.finalize_state()
    ours = TextVectorization(max_tokens=limit, **options)
    ours.adapt(rows)
    assert ours.get_vocabulary() == from_keras(layer).get_vocabulary()
    assert [word.rstrip("\0") for word in ours.get_vocabulary()] == layer.get_vocabulary()
    assert ours.vocabulary_size() == layer.vocabulary_size()


@both
@pytest.mark.parametrize("standardize", ["lower_and_strip_punctuation", "lower", None])
@pytest.mark.parametrize("split", ["whitespace", "character"])
def test_arbitrary_bytes(layers, standardize, split):
    rng = random.Random(0)
    edges = b"\0 .A\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    rows = [bytes(rng.choices(edges, k=rng.randrange(9))) for _ in range(3000)]
    rows += [b"a%cb" % byte for byte in range(256)] + [string.punctuation.encode()]
    options = {"standardize": standardize, "split": split, "ngrams": 2, "ragged": True}
    layer = layers.TextVectorization(**options)
    layer.adapt(tf.data.Dataset.from_tensors(rows[::2]))
    ours = TextVectorization(**options)
    ours.adapt(rows[::2])
    assert ours.get_vocabulary() == from_keras(layer).get_vocabulary()
    assert ours(rows).to_list() == layer(tf.constant(rows)).to_list()


def test_ragged_rows_are_cut_as_keras_3_cuts_them():
    options = {"vocabulary": ["a", "b", "a b"], "ngrams": 2, "output_sequence_length": 4}
    rows = ["a b a b a", "a b", ""]
    expected = keras.layers.TextVectorization(ragged=True, **options)(rows).to_list()
    assert TextVectorization(ragged=True, **options)(rows).to_list() == expected


def lookup_case(layers, ours, options, words, values, dtype):
    words = [word for word in words if word not in (options["mask_token"], "[UNK]", -1)]
    if options["num_oov_indices"] == 0:
        values = [value for value in values if value in words or value == options["mask_token"]]
    values = values + words
    layer = getattr(layers, ours.__name__)(vocabulary=words, **options)
    expected = layer(tf.constant(values, dtype)).numpy().tolist()
    transform = ours(vocabulary=words, **options)
    assert transform(values).tolist() == expected
    assert from_keras(layer)(values).tolist() == expected
    assert from_keras(layer.get_config())(values).tolist() == expected
    assert transform.get_vocabulary() == layer.get_vocabulary()
    served = getattr(layers, ours.__name__)(vocabulary=transform.get_vocabulary(), **options)
    assert served(tf.constant(values, dtype)).numpy().tolist() == expected


@both
@settings(max_examples=30)
@given(
    buckets=st.sampled_from([0, 1, 2, 7]),
    mask=st.sampled_from([None, "", "a"]),
    words=st.lists(texts, unique=True, max_size=8),
    values=st.lists(texts, max_size=20),
)
def test_string_ids(layers, buckets, mask, words, values):
    options = {"num_oov_indices": buckets, "mask_token": mask}
    lookup_case(
        layers, StringLookup, options, [*words, "x"], [*values, "", "a", "[UNK]"], tf.string
    )


@both
@settings(max_examples=30)
@given(
    buckets=st.sampled_from([0, 1, 2, 7]),
    mask=st.sampled_from([None, 0, 3]),
    words=st.lists(int64s.filter(lambda word: word != 99), unique=True, max_size=8),
    values=st.lists(int64s, max_size=20),
)
def test_integer_ids(layers, buckets, mask, words, values):
    options = {"num_oov_indices": buckets, "mask_token": mask}
    lookup_case(layers, IntegerLookup, options, [*words, 99], [*values, 0, 3, -1], tf.int64)


@both
@settings(max_examples=60)
@given(
    numbers=st.lists(st.integers(-12, 12), max_size=60),
    buckets=st.integers(0, 2),
    masked=st.booleans(),
    limit=st.none() | st.integers(4, 10),
    as_text=st.booleans(),
)
def test_lookup_adapt(layers, numbers, buckets, masked, limit, as_text):
    ours, values, mask = IntegerLookup, [*numbers, 300], 0
    if as_text:
        ours, mask = StringLookup, "0"
        values = [{-1: "[UNK]", 1: "", 2: "é"}.get(number, str(number)) for number in values]
    options = {
        "num_oov_indices": buckets,
        "mask_token": mask if masked else None,
        "max_tokens": limit,
    }
    layer = getattr(layers, ours.__name__)(**options)
    layer.update_state(tf.constant(values, tf.string if as_text else tf.int64))
    layer.finalize_state()
    transform = ours(**options)
    transform.adapt(values)
    assert transform.get_vocabulary() == layer.get_vocabulary()


@pytest.mark.parametrize("salt", [None, 7, (2**63 - 1, 5), (-3, 0)])
def test_hashes_at_every_length(salt):
    rng = random.Random(1)
    values = [rng.randbytes(size) for size in [*range(400), 1024, 1025, 70_000] for _ in range(3)]
    buckets = 1_000_003
    if salt is None:
        expected = tf.strings.to_hash_bucket_fast(values, buckets)
    else:
        key = [salt, salt] if isinstance(salt, int) else list(salt)
        expected = tf.strings.to_hash_bucket_strong(values, buckets, key)
    lookup = StringLookup(num_oov_indices=buckets, vocabulary=["word"], salt=salt)
    assert lookup(values).tolist() == expected.numpy().tolist()


@pytest.mark.parametrize("salt", [None, 3, [1, 2]])
def test_keras_3_hash_options(salt):
    numbers = [*range(-30, 30), -(2**63), 2**63 - 1, 10**18]
    options = {"num_oov_indices": 101, "salt": salt}
    layer = keras.layers.IntegerLookup(
        vocabulary=[5], mask_token=1, oov_method="farmhash", **options
    )
    assert from_keras(layer)(numbers).tolist() == layer(np.array(numbers)).numpy().tolist()
    words = list(map(str, numbers))
    layer = keras.layers.StringLookup(vocabulary=["5"], **options)
    assert from_keras(layer.get_config())(words).tolist() == layer(words).numpy().tolist()


@both
def test_vocabulary_files(layers, tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes("\ufeffa\r\n b\t\nc\rd\né\u2028f\n".encode())
    expected = layers.StringLookup(vocabulary=str(path), max_tokens=3).get_vocabulary()
    assert StringLookup(vocabulary=path, max_tokens=3).get_vocabulary() == expected
    path.write_bytes(b"7\n-2\r\n 4")
    expected = layers.IntegerLookup(vocabulary=str(path)).get_vocabulary()
    assert IntegerLookup(vocabulary=str(path)).get_vocabulary() == expected


@both
def test_a_misplaced_oov_token_is_a_word_with_a_warning(layers):
    expected = layers.TextVectorization(vocabulary=["[UNK]", "a"])(tf.constant(["a b"]))
    with pytest.warns(UserWarning, match="counts as an ordinary word"):
        ours = TextVectorization(vocabulary=["[UNK]", "a"])
    assert ours(["a b"]).to_list() == expected.numpy().tolist() == [[3, 1]]
