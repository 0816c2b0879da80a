import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import shrink

import tfrio
from tfrio import Feature


@pytest.fixture(scope="module")
def diff_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diff")

    def diff_of(a, b, first=None, second=None, **options):
        tfrio.write(a, folder / "a.tfrecord", mode="overwrite", schema=first)
        tfrio.write(b, folder / "b.tfrecord", mode="overwrite", schema=second)
        result = tfrio.diff(folder / "a.tfrecord", tfrio.read(folder / "b.tfrecord"), **options)
        assert repr(result).startswith("Equal") == result.equal
        return result

    return diff_of


def test_storage_makes_no_difference(tmp_path, monkeypatch):
    shrink(monkeypatch)
    data = {"id": np.arange(300), "x": np.arange(1800, dtype="f4").reshape(300, 2, 3)}
    tfrio.write(data, tmp_path / "a.tfrecord")
    for x in (
        "raw",
        "tensor",
        Feature(shape=(None, 3)),
        Feature(shape=(None, None), encoding="tensor"),
    ):
        b = tmp_path / "b.tfrecord.gz"
        tfrio.write(dict(reversed(data.items())), b, shards=7, schema={"x": x}, mode="overwrite")
        result = tfrio.diff(tmp_path / "a.tfrecord", b)
        assert (result.equal, result.differences, result.num_records) == (True, [], (300, 300))
    with pytest.raises(TypeError, match="equal"):
        bool(result)


def test_nans_zeros_and_nulls(diff_of):
    assert diff_of({"x": [np.nan, 0.0, None]}, {"x": [-np.nan, -0.0, None]}).equal
    for a, b in [
        (0.0, None),
        (np.nan, None),
        ("", None),
        ([], None),
        (1.0, np.nextafter(1, 2, dtype="f4")),
    ]:
        other = [1] if a == [] else a
        result = diff_of({"x": [other, a]}, {"x": [other, b if b is None else float(b)]})
        assert [(d.kind, d.record, d.feature) for d in result.differences] == [("value", 1, "x")]


def test_differences_in_words(diff_of):
    wide = np.zeros((2, 50))
    a = {"x": wide.copy(), "t": ["a" * 99 + "b", "c"], "n": [1, 2], "old": [1, 1]}
    wide[1, 42] = 0.5
    b = {"x": wide[[0, 1, 0]], "t": ["a" * 99 + "z", "c", "d"], "n": np.array([1, 3, 4], "i4")}
    lines = repr(diff_of(a, b)).splitlines()
    assert lines[:5] == [
        "feature 'n': int64 != int32",
        "feature 'old' is only in the first",
        'record 0, \'t\'[99:]: "b" != "z"',
        "record 1, 'x'[42]: 0.0 != 0.5",
        "record 1, 'n': 2 != 3",
    ]
    assert lines[5].startswith("record 2 is only in the second: x=[0.0, ")
    assert lines[6:] == ["Different: 2 records against 3, of which 3 differ"]
    assert len(diff_of(a, b, max_records=1).differences) == 3


def test_what_cannot_be_compared_differs(diff_of):
    for b in (["1"], [[1]], np.array([1], "M8[s]")):
        assert [d.kind for d in diff_of({"x": [1]}, {"x": b}).differences] == ["feature"]


def test_loose_tensors(diff_of):
    schema = {"x": Feature("float32", encoding="tensor")}
    rows = [{"x": np.zeros((2, 3), "f4")}, {"x": np.zeros(4, "f4")}, {}, {"x": np.float32(1)}]
    assert diff_of(rows, rows, schema, schema).equal
    turned = [{"x": np.zeros((3, 2), "f4")}, *rows[1:]]
    assert [d.record for d in diff_of(rows, turned, schema, schema).differences] == [0]


SCHEMA = {
    "words": Feature("string", (None,)),
    "steps": Feature("int64", (None,), sequence=True),
    "n": Feature("int64", ()),
}
ROWS = st.fixed_dictionaries(
    {
        "words": st.sampled_from([None, [], [""], ["a", "b"], ["ab"], ["ab", ""]]),
        "steps": st.sampled_from([[[1], [2]], [[1, 2]], [[1, 2], []]]),
        "n": st.sampled_from([None, 0]),
    }
)


@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=6), st.data())
def test_against_python(diff_of, a, data):
    b = data.draw(st.permutations(a) | st.lists(ROWS | st.sampled_from(a), min_size=1, max_size=6))
    result = diff_of(a, b, SCHEMA, SCHEMA)
    unequal = {n for n in range(max(len(a), len(b))) if a[n : n + 1] != b[n : n + 1]}
    assert {d.record for d in result.differences} == unequal
    assert (result.equal, result.num_different) == (a == b, len(unequal))
    result = diff_of(a, b, SCHEMA, SCHEMA, ordered=False)
    first, second = (collections.Counter(repr(sorted(r.items())) for r in rows) for rows in (a, b))
    assert result.equal == (first == second)
    only_a = [repr(sorted(a[d.record].items())) for d in result.differences if d.b is None]
    assert collections.Counter(only_a) == first - second
    assert result.num_different == (first - second).total() + (second - first).total()
