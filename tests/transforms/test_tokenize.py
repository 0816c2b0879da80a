"""The native tokenizer against a plain Python one, and against buffers that do not add up."""

import collections
import itertools
import re
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrio._core.tokenize import Tokenizer, Vocabulary
from tfrio.errors import RowError
from tfrio.transforms.values import Packed, token_column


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
    column = token_column(rows, integers=False)
    strings = column.values, np.array([row is None for row in rows], bool)
    data, offsets, times = tokenizer.count(*strings)
    found = [data[a:b].tobytes() for a, b in itertools.pairwise(offsets)]
    assert list(zip(found, times.tolist())) == list(counts.items())

    known = {gram: number for number, gram in enumerate(found[::2], 1)}
    words = token_column(list(known), integers=False)
    vocabulary = Vocabulary(words.values, False, 1)
    ids = [[known.get(gram, 0) for gram in row] for row in expected]
    for limit in None, length:
        values, lengths = tokenizer.ragged(vocabulary, *strings, limit)
        assert values.tolist() == [number for row in ids for number in row[:limit]]
        assert lengths.tolist() == [len(row[:limit]) for row in ids]
    out = np.full((len(rows), length), -9)
    tokenizer.padded(vocabulary, *strings, out)
    assert out.tolist() == [(row + [0] * length)[:length] for row in ids]


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 2], [2, 1], [0, 2**62], [-(2**63), 2**63 - 1]])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets"):
        Packed(np.frombuffer(b"abc", np.uint8), np.array(offsets, np.int64)).column()


def test_python_strings_are_packed():
    column = token_column(["a", "é", b"\xff", None, float("nan")], integers=False)
    data, offsets, _ = Packed.of(column)
    assert (data.tobytes(), offsets.tolist()) == (b"a\xc3\xa9\xff", [0, 1, 3, 4, 4, 4])
    assert column.valid.tolist() == [True, True, True, False, False]
    for other in "\ud800", 1:
        with pytest.raises(RowError):
            token_column(["a", other], integers=False)


def test_buffers_of_the_wrong_size():
    column = token_column(["a", "a"], integers=False)
    one, two = column.values[:1], np.zeros(2, np.int64)
    vocabulary = Vocabulary(one, False, 1)
    for call, message in [
        (lambda: Tokenizer().count(one, np.zeros(2, bool)), "2 null flags for 1 rows"),
        (lambda: Tokenizer().count(one, None, two), "2 weights for 1 rows"),
        (lambda: Tokenizer().padded(vocabulary, one, None, two[:, None]), "room for 2"),
        (lambda: Tokenizer().ragged(vocabulary, one, None, -1), "negative"),
        (lambda: Tokenizer(widths=[0]), "widths"),
        (lambda: vocabulary.integers(two, two[:1], False), "room for 1"),
        (lambda: Vocabulary(column.values, False, 1), "repeats"),
        (lambda: Vocabulary(two, False, 1), "16 bytes"),
        (lambda: Tokenizer().count(two, None), "16 bytes"),
        (lambda: Tokenizer().ragged(vocabulary, two, None), "16 bytes"),
        (lambda: Tokenizer().padded(vocabulary, two, None, two[:, None]), "16 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
