"""Excerpts of a record, held against the general decoder's reading of all of it."""

import numpy as np
from core import native, plain
from support import entry, field, floats, ints, masked_crc, strings, varint

from tfrio._core import spans, steps

# Each key with the values in one of its items, or minus its bytes.
UNITS = {b"f": 3, b"i": 2, b"s": 1, b"r": -5, b"l": 1, b"w": 0, b"u": 2, b"absent": 1}


def record(rng):
    """A SequenceExample with every layout of list, all equally long."""
    count = rng.choice([1, 40, 400])
    numbers = [rng.getrandbits(rng.choice([3, 20, 64])) for _ in range(2 * count)]
    features = {
        "f": floats(*range(3 * count)),
        "i": ints(*numbers),
        "s": strings(
            *(rng.randbytes(rng.choice([0, 9, 9, 9, 1100 // count])) for _ in range(count))
        ),
        "r": strings(rng.randbytes(5 * count)),
        "w": ints(*numbers[:7]),
        "u": field(3, b"".join(b"\x08" + varint(number) for number in numbers)),
        "other": strings(bytes(rng.choice([0, 4096]))),
    }
    lists = entry("l", b"".join(field(1, ints(*range(n % 4))) for n in range(count)))
    return field(1, b"".join(entry(*pair) for pair in features.items())) + field(2, lists)


def table_of(payload, length=0):
    """The step index of a file that has just this record, at its very start."""
    held, keys = native.Strings([payload]), native.Strings(list(UNITS))
    (start,), cells = steps.index(held.spans, keys.spans, np.array(list(UNITS.values())))
    return np.concatenate([[1, length, 0, len(payload), start], cells]).astype(np.int64)


def excerpt(data, table, low, high):
    """The excerpt of these items, and the first item of each key; or None if it is refused."""
    source = lambda at, size: [native.exact(data[at : at + size])], len(data), 0
    keys, runs = native.Strings(list(UNITS)), np.array([[0, 0, low, high]])
    table = native.exact(table.tobytes()).view(np.int64)
    found = steps.read_excerpts(lambda _: (source, table), keys.spans, np.arange(len(UNITS)), runs)
    if found is None:
        return None
    buffer, edges, firsts = found
    (payload,) = spans.to_objects(spans.spans_in(buffer, edges[:1], edges[1:], 0, 4), False)
    return payload, dict(zip(UNITS, firsts[0].tolist()))


def frames(rng, count):
    """Values of every size near that at which a field's header grows, and a short last one."""
    sizes = [rng.choice([1024, 3000, *range(16_379, 16_386)]) for _ in range(count - 1)]
    return [rng.randbytes(size) for size in [*sizes, rng.choice([0, 1, 126, 127, 128, 2000])]]


def values(data, table, low, high, key=b"s"):
    """These items of a list, read straight into objects; or None if that is refused."""
    source = lambda at, size: [native.exact(data[at : at + size])], len(data), 0
    table, runs = native.exact(table.tobytes()).view(np.int64), np.array([[0, 0, low, high]])
    found = steps.read_values(lambda _: (source, table), list(UNITS).index(key), runs)
    if found is None:
        return None
    assert spans.to_objects(found[0], False) == found[1].tolist()
    return found[1].tolist()


def _items(decoded, key):
    context, lists = decoded
    if key in lists:
        return [[step] for step in lists[key]]
    kind, values = context[key]
    if not (unit := UNITS[key]) or (unit < 0 and (kind != plain.BYTES or len(values) != 1)):
        return [values]
    values = values[0] if unit < 0 else values
    return [values[at : at + abs(unit)] for at in range(0, len(values), abs(unit))]


def check(payload, low, high):
    """Whatever the bytes are, an excerpt has the wanted items of any record that decodes."""
    found = excerpt(payload + masked_crc(payload), table_of(payload), low, high)
    whole = native.decoded([payload], list(UNITS))
    if not isinstance(whole, list):
        return None
    (some,), firsts = native.decoded([found[0]], list(UNITS)), found[1]
    if not whole[0][1]:  # malformed feature lists are an unknown field of an Example
        some = some[0], {}
    assert [part.keys() for part in some] == [part.keys() for part in whole[0]]
    for key in whole[0][0].keys() ^ whole[0][1].keys():
        items, first = _items(some, key), firsts[key]
        expected = _items(whole[0], key)
        assert first <= low and items == expected[first : first + len(items)]
        assert first + len(items) >= min(high, len(expected))
    if b"s" in whole[0][0]:
        expected = whole[0][0][b"s"][1]
        table, high = table_of(payload, len(expected)), min(high, len(expected))
        assert values(payload + bytes(4), table, low, high) in (None, expected[low:high])
    return found[0]
