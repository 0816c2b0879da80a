"""Windows with a long shift or stride, which are copied out of the rows between them."""

import numpy as np
import pytest
from support import plain, shrink

import tfrio
from tfrio.reading.random_access import Numbering
from tfrio.training.orders.steps import StepItems
from tfrio.training.orders.windows import Windows

HASH = tfrio.Hashing(1000)
ROWS = np.arange(600)


@pytest.fixture
def compacted(monkeypatch):
    """How many runs have been given a store of their own."""
    counts = []
    for kind in (Windows, StepItems):

        def counting(*arguments, original=kind.compacted):
            result = original(*arguments)
            counts.append(result is not arguments[-1])
            return result

        monkeypatch.setattr(kind, "compacted", counting)
    return counts


def windows_of(loader):
    batches = [plain(batch) for batch in iter(loader)]
    rows = [dict(zip(batch, row)) for batch in batches for row in zip(*batch.values())]
    return sorted(rows, key=lambda row: row["n"])


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("along", [False, True])
def test_they_hold_the_right_members(path, compacted, shuffle, along):
    text = [f"t{n}" for n in ROWS]
    if along:
        columns = {"n": ROWS.reshape(2, -1), "text": [text[:300], text[300:]], "key": ["a", "b"]}
        options = {"along": ["n", "text"]}
    else:
        columns = {"n": ROWS, "text": text, "key": ["a"] * 300 + ["b"] * 300}
        options = {"by": "key", "constants": "key"}
    tfrio.write(columns, path)
    loader = tfrio.read(path).windows(
        2, 100, 7, 4, horizon=1, shuffle=shuffle, transform={"text": HASH}, **options
    )
    assert windows_of(loader) == [
        {
            "n": [n, n + 7],
            "text": HASH([text[n], text[n + 7]]).tolist(),
            "key": "ab"[n // 300],
            "n_target": [n + 14],
            "text_target": HASH([text[n + 14]]).tolist(),
        }
        for n in range(0, 600, 100)
    ]
    assert any(compacted) or (along and shuffle == "global")  # which holds no records


def test_a_global_shuffle_reads_only_the_members(path, monkeypatch):
    tfrio.write({"n": ROWS}, path, shards=2)
    fetched, fetch = [], Numbering.fetch
    monkeypatch.setattr(Numbering, "fetch", lambda self, n: fetched.extend(n) or fetch(self, n))
    loader = tfrio.read(path).windows(2, 3, 50, 7, horizon=1, shuffle="global")
    starts = [first + n for first in (0, 300) for n in range(0, 200, 3)]
    assert windows_of(loader) == [{"n": [n, n + 50], "n_target": [n + 100]} for n in starts]
    assert len(fetched) == 3 * len(starts)


def test_an_error_still_names_the_record(path, compacted):
    tfrio.write({"text": ["bad" if n == 207 else "good" for n in ROWS]}, path)
    known = tfrio.StringLookup(vocabulary=["good"], num_oov_indices=0)
    with pytest.raises(tfrio.SchemaError, match="record 207"):
        list(tfrio.read(path).windows(2, 100, 7, transform={"text": known}))
    assert any(compacted)


@pytest.mark.parametrize("options", [{"transform": {"text": HASH}}, {"format": "arrow"}])
def test_text_stays_bytes_and_the_order_is_the_same(path, monkeypatch, options):
    shrink(monkeypatch)
    tfrio.write({"n": ROWS, "text": [f"t{n}" for n in ROWS]}, path)
    expected = list(tfrio.read(path).windows(5, 2, batch_size=8, shuffle=True))
    texts = [HASH(b["text"]) if "transform" in options else b["text"] for b in expected]
    monkeypatch.delattr("tfrio._core.spans.to_object_array")
    found = tfrio.read(path).windows(5, 2, batch_size=8, shuffle=True, **options)
    found = [batch.to_pydict() if "format" in options else plain(batch) for batch in found]
    assert found == [plain({"n": b["n"], "text": text}) for b, text in zip(expected, texts)]
