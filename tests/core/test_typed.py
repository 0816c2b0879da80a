"""The typed decoder takes every usual record, and never disagrees with the general decoder."""

import collections
import random
import sys

import numpy as np
import pytest
from core import native, plain
from core.plain import BYTES, FLOATS, INTS, NO_KIND, delimited, entry
from core.typed import agrees, decoded, spec

from tfrio._core import spans

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float32", "string", "bytes", "raw"]
SHAPES = [(), (), (), (1,), (3,), (2, 2), (40,), (None,), (None, 2)]


def random_feature(rng, number):
    name = rng.choice(["", "k", "seven__", "a_key_of_fifteen", "é" * 12, "long" * 40]) + str(number)
    dtype, shape = rng.choice(DTYPES), rng.choice(SHAPES)
    return spec(name, "int16", shape, raw=True) if dtype == "raw" else spec(name, dtype, shape)


def random_cell(rng, feature):
    _, kind, dtype, shape, is_text, *_ = feature
    count = int(np.prod([rng.choice([0, 1, 2, 50]) if dim is None else dim for dim in shape]))
    if kind == FLOATS:
        return kind, [rng.getrandbits(30) for _ in range(count)]
    if kind == INTS:
        low, high = (
            (0, 1) if np.dtype(dtype).kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        high = min(high, 2**63 - 1)
        return kind, [rng.randint(low, high) >> rng.randrange(64) for _ in range(count)]
    if dtype != spans.SPAN:
        return kind, [rng.randbytes(2 * count)]
    sizes = [rng.choice([0, 1, 8, 31, 33, 64, 65, 200]) for _ in range(count)]
    if is_text:
        return kind, [
            "".join(rng.choices(rng.choice(["ab", "aé€😀"]), k=n)).encode() for n in sizes
        ]
    return kind, list(map(rng.randbytes, sizes))


def random_batch(seed, most_rows=40):
    rng = random.Random(seed)
    features = [random_feature(rng, number) for number in range(rng.choice([1, 3, 12]))]
    nulls, is_shuffled, payloads = rng.choice([0, 0.3]), rng.random() < 0.5, []
    for _ in range(rng.randint(1, most_rows)):
        order = rng.sample(features, len(features)) if is_shuffled else features
        cells = {
            feature[0].encode(): (NO_KIND, [])
            if rng.random() < nulls
            else random_cell(rng, feature)
            for feature in order
            if rng.random() >= nulls
        }
        payloads.append(plain.example(cells))
    return rng, features, payloads


@pytest.mark.parametrize("seed", range(60))
def test_usual_records_are_taken_in_any_key_order_and_with_nulls(seed):
    _, features, payloads = random_batch(seed)
    assert agrees(payloads, features)
    assert agrees(payloads, features[:2], skip_unknown=True)


def test_damaged_records_are_refused_or_read_as_the_general_decoder_does():
    taken = []
    for seed in range(600):
        rng, features, payloads = random_batch(seed, most_rows=2)
        damaged = bytearray(payloads[-1])
        at = rng.randrange(min(len(damaged), rng.choice([30, 10**6])))
        damaged[at] = rng.choice([damaged[at] ^ 1, damaged[at] ^ 128, 0x0A, 0x12, 0x1A, 0])
        taken.append(agrees([*payloads[:-1], bytes(damaged)], features, seed % 2 == 0))
    assert 100 < sum(taken) < 500


def one(cell):
    return plain.example({b"a": cell})


LEFT_TO_THE_GENERAL_DECODER = {
    "a repeated key": (delimited(1, entry(b"a", plain.feature((INTS, [1]))) * 2), "int64", ()),
    "an unknown key": (plain.example({b"b": (INTS, [1])}), "int64", ()),
    "a feature list": (plain.example({}, {b"a": [(INTS, [1])]}), "int64", ()),
    "unpacked": (delimited(1, entry(b"a", delimited(3, b"\x08\x01"))), "int64", ()),
    "another kind": (one((FLOATS, [1])), "int64", ()),
    "too large": (one((INTS, [128])), "int8", ()),
    "too small": (one((INTS, [-129, 0])), "int8", (2,)),
    "not a bool": (one((INTS, [2])), "bool", ()),
    "negative": (one((INTS, [-1])), "uint64", ()),
    "two for a scalar": (one((INTS, [1, 2])), "int64", ()),
    "none for a scalar": (one((BYTES, [])), "bytes", ()),
    "far too many": (one((INTS, [1] * 20)), "int64", (2,)),
    "half an item": (one((FLOATS, [1, 2, 3])), "float32", (None, 2)),
    "not UTF-8": (one((BYTES, [b"\xff"])), "string", ()),
    "one character in two strings": (one((BYTES, [b"\xc3", b"\xa9"])), "string", (2,)),
    "nulls out of proportion": (b"", "int64", (1 << 30,)),
}


@pytest.mark.parametrize("name", LEFT_TO_THE_GENERAL_DECODER)
def test_anything_unusual_is_left_to_the_general_decoder(name):
    payload, dtype, shape = LEFT_TO_THE_GENERAL_DECODER[name]
    assert not agrees([payload], [spec("a", dtype, shape)])


def test_a_feature_with_no_kind_can_be_an_empty_list():
    payloads = [one((NO_KIND, [])), b"", one((INTS, [4]))]
    assert agrees(payloads, [spec("a", "int64", (None,), unset_is_empty=True)])


@pytest.mark.parametrize("seed", range(20))
def test_the_order_of_the_keys_may_change_at_any_record(seed):
    rng = random.Random(seed)
    features = [random_feature(rng, number) for number in range(12)]
    payloads = []
    for _ in range(5):
        order = rng.sample(features, len(features))
        for _ in range(rng.choice([1, 30, 100])):
            cells = {f[0].encode(): random_cell(rng, f) for f in order if rng.random() > 0.1}
            payloads.append(plain.example(cells))
    assert agrees(payloads, features)
    assert agrees(payloads, features[3:6], skip_unknown=True)
    repeated = entry(features[0][0].encode(), plain.feature((NO_KIND, []))) * 2
    assert not agrees([*payloads, delimited(1, repeated)], features)


def test_thousands_of_features():
    cells = {b"f%d" % number: (INTS, [number]) for number in range(3000)}
    features = [spec(key.decode(), "int32") for key in cells]
    assert agrees([plain.example(cells), plain.example(dict(reversed(cells.items())))], features)


@pytest.mark.parametrize("seed", [0, 2])
def test_wide_records_with_nulls_and_keys_out_of_order(seed):
    rng = random.Random(seed)
    kinds = [("int8", ()), ("float32", ()), ("float32", (2,)), ("int64", (2,)), ("bytes", ())]
    features = [spec(f"f{number:03}", *rng.choice(kinds)) for number in range(520)]
    payloads = []
    for row in range(37 if seed else 80):
        order = [f for f in features if rng.random() < 0.1]
        if row % (seed + 1) == 0:
            order.append(order.pop(rng.randrange(len(order))))
        payloads.append(plain.example({f[0].encode(): random_cell(rng, f) for f in order}))
    assert agrees(payloads, features)
    twice = entry(b"f000", plain.feature(random_cell(rng, features[0]))) * 2
    assert not agrees([delimited(1, twice)], features)


def test_short_strings_come_end_to_end():
    strings = [b"ab", None, b"", b"cde"]
    held = native.Strings([b"" if text is None else one((BYTES, [text])) for text in strings])
    (column,) = decoded(held, [spec("a", "bytes")])
    *_, copies, offsets = column
    assert (copies.tobytes(), offsets.tolist()) == (b"abcde", [0, 2, 2, 2, 5])


def spare_references(strings):
    places = collections.Counter(map(id, strings))
    return {sys.getrefcount(each) - places[id(each)] for each in strings if len(each) > 1}


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("count", [1, 63, 64, 3000, 66_000])
def test_repeated_strings_keep_their_values(text, count):
    rng = random.Random(count)
    words = ["".join(rng.choices("ab\0é", k=rng.randrange(20))) for _ in range(3000)]
    words = rng.choices(words, k=count)
    held = native.Strings([word.encode() for word in words])
    found = spans.to_object_array(held.spans, text).tolist()
    assert found == (words if text else [word.encode() for word in words])
    assert count < 3000 or len(set(map(id, found))) < 0.9 * count
    assert spare_references(found) == spare_references(spans.to_objects(held.spans, text))
