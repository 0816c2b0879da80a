"""The native modules, called with the plain values of `plain.py`.

Every input gets an allocation of exactly its size, so that a sanitizer sees any read past it.
"""

import collections
import itertools

import numpy as np
from core import plain

from tfrio._core import spans
from tfrio._core.decode import Status, decode
from tfrio._core.encode import encode
from tfrio._core.memory import allocate
from tfrio._core.tokenize import Tokenizer, Vocabulary


def exact(data):
    array = allocate(len(data))
    array[:] = np.frombuffer(data, np.uint8)
    return array


class Strings:
    """Spans, and the memory that they point into."""

    def __init__(self, strings):
        self.buffers = [exact(string) for string in strings]
        self.spans = np.empty(len(strings), spans.SPAN)
        for index, buffer in enumerate(self.buffers):
            self.spans[index] = spans.spans_of_rows(buffer[None])[0]


def offsets_of(lengths):
    return np.array([0, *itertools.accumulate(lengths)], np.int64)


def _listed(kind, values):
    if kind == plain.BYTES:
        return spans.to_objects(values, False)
    return (values.view(np.uint32) if kind == plain.FLOATS else values).tolist()


def decoded(payloads, wanted=None):
    """The records in these payloads, or else the status and the row of the refusal."""
    held = Strings(payloads)
    status, row, _, tracks = decode(held.spans, wanted)
    if status != Status.OK:
        return status, row
    records = [({}, {}) for _ in payloads]
    for key, seen, values, kinds, counts, count, steps in tracks:
        kinds, counts = kinds.tolist(), counts.tolist()
        assert seen == sum(1 << kind for kind in set(kinds))
        assert count == (counts[0] if len(set(counts)) == 1 else None)
        left = collections.defaultdict(list, {k: _listed(k, v) for k, v in values.items()})
        cells = []
        for kind, size in zip(kinds, counts, strict=True):
            cells.append((kind, left[kind][:size]))
            assert len(cells[-1][1]) == size
            del left[kind][:size]
        assert not any(left.values())
        if steps is None:
            for (context, _), cell in zip(records, cells, strict=True):
                if cell[0]:
                    context[key] = cell
            continue
        for (_, lists), size in zip(records, steps.tolist(), strict=True):
            if size >= 0:
                lists[key] = cells[:size]
                del cells[:size]
        assert not cells
    return records


def _wire(cells, owners):
    """One key's cells, None where absent, in the tightest layout that the encoder takes."""
    kind = next((cell[0] for cell in cells if cell and cell[0] != plain.NO_KIND), plain.INTS)
    rows = [cell[1] if cell else [] for cell in cells]
    flat = list(itertools.chain(*rows))
    if kind == plain.BYTES:
        owners.append(Strings(flat))
        values = owners[-1].spans
    elif kind == plain.FLOATS:
        values = np.array(flat, np.uint32).view(np.float32)
        if len(flat) % 2:  # so that doubles are tried too; they round back to the same bits
            with np.errstate(invalid="ignore"):
                values = values.astype(np.float64)
    else:
        values = np.array(flat, np.int64)
    states = np.array([cell[0] if cell else 0 for cell in cells], np.uint8)
    states = None if (states == kind).all() else states
    if len(set(map(len, rows))) == 1:
        return kind, values.reshape(len(rows), len(rows[0])), None, states
    return kind, values.reshape(-1, 1), offsets_of(map(len, rows)), states


def encoded(records, keys, list_keys=None):
    """The framed records. The cells under each key must be of one kind."""
    owners = []
    wires = [(*_wire([c.get(key) for c, _ in records], owners), None, None) for key in keys]
    for key in list_keys or ():
        rows = [lists.get(key, []) for _, lists in records]
        present = np.array([key in lists for _, lists in records], np.uint8)
        cells = _wire(list(itertools.chain(*rows)), owners)
        wires.append((*cells, offsets_of(map(len, rows)), None if present.all() else present))
    names = [*keys, *(list_keys or ())]
    data, offsets, crcs, _ = encode(names, wires, len(records), list_keys is not None)
    framed = [data[a:b].tobytes() for a, b in itertools.pairwise(offsets)]
    assert crcs.tobytes() == b"".join(record[-4:] for record in framed)
    return framed


def check_encoder(records, keys, list_keys=None):
    """The encoder writes what `plain` writes, and the decoder reads it back."""

    def stored(cell):
        kind, values = cell
        return (kind, list(map(plain.quieted, values))) if kind == plain.FLOATS else cell

    expected = [
        (
            {key: stored(context[key]) for key in keys if key in context},
            {key: list(map(stored, lists[key])) for key in list_keys or () if key in lists},
        )
        for context, lists in records
    ]
    payloads = [plain.example(c, None if list_keys is None else s) for c, s in expected]
    assert encoded(records, keys, list_keys) == list(map(plain.frame, payloads))
    assert decoded(payloads) == expected


def check_tokenizer(texts, steps, length):
    """Counting and looking up agree with `plain.grams`. None is a null text."""

    def packed(strings):
        owners.append(Strings([string or b"" for string in strings]))
        return owners[-1].spans

    owners = []
    expected = [[] if text is None else plain.grams(text, *steps) for text in texts]
    rows = (packed(texts), np.array([text is None for text in texts], np.uint8))
    tokenizer = Tokenizer(*steps)
    data, offsets, times = tokenizer.count(*rows)
    found = [data[a:b].tobytes() for a, b in itertools.pairwise(offsets)]
    counts = collections.Counter(itertools.chain(*expected))
    assert list(zip(found, times.tolist())) == list(counts.items())

    # Unknown tokens share three buckets, so that they are hashed too.
    known = {gram: number for number, gram in enumerate(found[::2], 3)}
    vocabulary = Vocabulary(packed(known), False, 3, (1, 2) if length % 2 else None)
    values, lengths = tokenizer.ragged(vocabulary, *rows)
    assert lengths.tolist() == list(map(len, expected))
    for gram, value in zip(itertools.chain(*expected), values.tolist(), strict=True):
        assert value == known[gram] if gram in known else 0 <= value < 3
    ids = [values[a:b].tolist()[:length] for a, b in itertools.pairwise(offsets_of(lengths))]
    assert tokenizer.ragged(vocabulary, *rows, length)[0].tolist() == list(itertools.chain(*ids))
    out = np.full((len(texts), length), -9)
    tokenizer.padded(vocabulary, *rows, out)
    assert out.tolist() == [(row + [0] * length)[:length] for row in ids]
