"""The tokenizer's word-wide loads, at the very end of buffers of an exact size."""

import numpy as np
import pytest
from core import native
from hypothesis import given
from hypothesis import strategies as st

from tfrio._core.tokenize import Tokenizer, Vocabulary
from tfrio.columns.from_any import to_column

SPLITS = [None, "whitespace", "character"]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("length", [2, 3])
def test_tokens_of_every_length(split, length):
    texts = [bytes(65 + i % 26 for i in range(size)) for size in [*range(135), 255, 256, 257]]
    native.check_tokenizer(texts, (True, False, split, [1]), length)
    for text in texts[:20]:
        native.check_tokenizer([text], (False, False, split, [1, 2]), length)


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 127, 128, 129, 400])
def test_stopping_early_in_a_long_row(length):
    native.check_tokenizer([b"a b " * 150, b"c"], (False, True, "whitespace", [2, 1]), length)


pieces = st.binary(max_size=5) | st.sampled_from([b" ", b".", b"\xe2\x82", b"\xac", b"\xf0\x9f"])


@given(
    texts=st.lists(st.none() | st.lists(pieces).map(b"".join)),
    steps=st.tuples(st.booleans(), st.booleans(), st.sampled_from(SPLITS), st.just([1, 3])),
    length=st.integers(0, 5),
)
def test_any_bytes(texts, steps, length):
    native.check_tokenizer(texts, steps, length)


def test_integers_hash_as_their_digits_do():
    values = np.array([7, 0, -1, 10**18, -(2**63), 2**63 - 1])
    known = native.Strings([values[:1].tobytes()])
    vocabulary = Vocabulary(known.spans, False, 5)
    out = np.empty_like(values)
    vocabulary.integers(values, out, False)
    assert out.tolist() == [5, *(values[1:] % 5).tolist()]
    vocabulary.integers(values, out, True)
    texts = to_column(list(map(str, values[1:])))
    digits, _ = Tokenizer().ragged(vocabulary, texts.values, None)
    assert out.tolist() == [5, *digits.tolist()]
