"""The native tokenizer against a plain Python one, and against buffers that do not add up."""

import collections
import itertools
import re
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrio._core.tokenize import Tokenizer, Vocabulary, pack


def grams(row, lower, strip, split, widths):
    row = row.lower() if lower else row
    row = row.translate(None, string.punctuation.encode()) if strip else row
    if split == "character":
        tokens = [character.encode() for character in row.decode(errors="replace")]
    else:
        tokens = re.findall(rb"[^ \t\n\v\f\r]+", row) if split else [row]
    return [b" ".join(tokens[i : i + n]) for n in widths for i in range(len(tokens) - n + 1)]


pieces = st.binary(max_size=10) | st.sampled_from(
    [b" ", b"\0", b"A", b".", b"12345678", b"a b " * 20, b"\xe2\x82"]
)


@settings(max_examples=300)
@given(
    rows=st.lists(st.none() | st.lists(pieces).map(b"".join)),
    steps=st.tuples(
        st.booleans(),
        st.booleans(),
        st.sampled_from([None, "whitespace", "character"]),
        st.lists(st.integers(1, 4), min_size=1, max_size=3),
    ),
    length=st.integers(0, 9),
)
def test_agrees_with_plain_python(rows, steps, length):
    expected = [[] if row is None else grams(row, *steps) for row in rows]
    counts = collections.Counter(gram for row in expected for gram in row)
    tokenizer = Tokenizer(*steps)
    data, offsets, times = tokenizer.count(*pack(rows))
    found = [data[a:b].tobytes() for a, b in itertools.pairwise(offsets)]
    assert list(zip(found, times.tolist())) == list(counts.items())

    known = {gram: number for number, gram in enumerate(found[::2], 1)}
    vocabulary = Vocabulary(*pack(list(known))[:2], False, 1)
    ids = [[known.get(gram, 0) for gram in row] for row in expected]
    for limit in None, length:
        values, lengths = tokenizer.ragged(vocabulary, *pack(rows), limit)
        assert values.tolist() == [number for row in ids for number in row[:limit]]
        assert lengths.tolist() == [len(row[:limit]) for row in ids]
    out = np.full((len(rows), length), -9)
    tokenizer.padded(vocabulary, *pack(rows), out)
    assert out.tolist() == [(row + [0] * length)[:length] for row in ids]


@pytest.mark.parametrize(
    "offsets", [[], [0, 4], [-1, 2], [2, 1], [0, 2**62], [-(2**63), 2**63 - 1]]
)
def test_bad_offsets(offsets):
    offsets = np.array(offsets, np.int64)
    vocabulary = Vocabulary(b"a", np.array([0, 1]), False, 1)
    for call in [
        lambda: Vocabulary(b"abc", offsets, False, 1),
        lambda: Tokenizer().count(b"abc", offsets, None),
        lambda: Tokenizer().ragged(vocabulary, b"abc", offsets, None),
        lambda: Tokenizer().padded(vocabulary, b"abc", offsets, None, np.empty((1, 1), np.int64)),
    ]:
        with pytest.raises(ValueError, match="offsets"):
            call()


def test_buffers_of_the_wrong_size():
    one, two = np.array([0, 1]), np.zeros(2, np.int64)
    vocabulary = Vocabulary(b"a", one, False, 1)
    for call, message in [
        (lambda: Tokenizer().count(b"a", one, np.zeros(2, bool)), "2 null flags for 1 rows"),
        (lambda: Tokenizer().count(b"a", one, None, two), "2 weights for 1 rows"),
        (lambda: Tokenizer().padded(vocabulary, b"a", one, None, two[:, None]), "room for 2"),
        (lambda: Tokenizer().ragged(vocabulary, b"a", one, None, -1), "negative"),
        (lambda: Tokenizer(widths=[0]), "widths"),
        (lambda: vocabulary.integers(one, two[:1], False), "room for 1"),
        (lambda: Vocabulary(b"aa", np.arange(3), False, 1), "repeats"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
