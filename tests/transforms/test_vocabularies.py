"""Setting, learning, saving and pickling a vocabulary."""

import collections
import json
import os
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import plain

import tfrio
from tfrio.errors import SchemaError
from tfrio.transforms import IntegerLookup, StringLookup, TextVectorization, tables

pytestmark = pytest.mark.framework
# Every later release must open these. Never edit them.
VERSION_1 = {
    TextVectorization: r"""{"format": "tfrio.vocabulary", "version": 1,
        "class": "TextVectorization",
        "options": {"max_tokens": 10, "standardize": "lower", "split": "whitespace",
                    "ngrams": [1, 2], "output_sequence_length": 6, "ragged": false},
        "vocabulary": ["a", "é\u0000", {"hex": "ff"}, "a a"]}""",
    StringLookup: r"""{"format": "tfrio.vocabulary", "version": 1, "class": "StringLookup",
        "options": {"max_tokens": null, "num_oov_indices": 10, "mask_token": {"hex": "fe"},
                    "oov_token": "[UNK]", "salt": null},
        "vocabulary": ["x\ny", ""]}""",
    IntegerLookup: r"""{"format": "tfrio.vocabulary", "version": 1, "class": "IntegerLookup",
        "options": {"max_tokens": null, "num_oov_indices": 3, "mask_token": 0, "oov_token": -1,
                    "oov_method": "floormod", "salt": null},
        "vocabulary": [9223372036854775807, -7]}""",
}


@pytest.mark.parametrize(
    ("kind", "column", "ids", "digest"),
    [
        (
            TextVectorization,
            [b"A a \xff", "é\0"],
            [[2, 2, 4, 5, 1, 0], [3, 0, 0, 0, 0, 0]],
            "427ef8602c021a16",
        ),
        (StringLookup, [b"\xfe", "x\ny", "", "a", "hello"], [0, 11, 12, 10, 7], "b7c8fec02df1471e"),
        (IntegerLookup, [0, 2**63 - 1, -7, -5], [0, 4, 5, 2], "1afb8a871970b098"),
    ],
)
def test_version_1_files_open(tmp_path, kind, column, ids, digest):
    path = tmp_path / "v1.json"
    path.write_text(VERSION_1[kind], "utf-8")
    transform = kind.load(path)
    assert transform(column).tolist() == ids
    assert transform._digest()[:16] == digest


@pytest.mark.parametrize(
    "transform",
    [
        StringLookup(
            vocabulary=["a\n", "a\r", "a\0", "\u2028", "", b"\xff", b"\xed\xa0\x80", "😀", "hex"],
            mask_token=b"\x80",
            oov_token=None,
            num_oov_indices=3,
            salt=4,
        ),
        IntegerLookup(vocabulary=[-1, -1, -(2**63)], oov_method="farmhash"),
        TextVectorization(vocabulary=["a", "b"], ngrams=(2, 1), split=None, ragged=True),
    ],
)
def test_round_trips(tmp_path, transform):
    copies = [pickle.loads(pickle.dumps(transform))]
    for path in tmp_path / "new" / "v.json", f"file://{tmp_path}/v.json", "memory://words/v.json":
        transform.save(path)
        copies.append(type(transform).load(path))
    for copy in copies:
        assert copy.get_vocabulary() == transform.get_vocabulary()
        assert copy._digest() == transform._digest()
        assert repr(copy) == repr(transform)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    path = tmp_path / "v.json"
    StringLookup(vocabulary=["old"]).save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        StringLookup(vocabulary=["new"]).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert StringLookup.load(path).get_vocabulary(False) == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade tfrio"),
        ({"version": None}, "damaged"),
        ({"format": None}, "use from_keras"),
        ({"class": "IntegerLookup"}, "use IntegerLookup.load"),
        ({"vocabulary": "ab"}, "damaged"),
        ({"vocabulary": [1]}, "damaged"),
        ({"vocabulary": [{"hex": "z"}]}, "damaged"),
        ({"options": {"other": 1}}, "damaged"),
    ],
)
def test_unusable_files(tmp_path, change, message):
    path = tmp_path / "v.json"
    path.write_text(json.dumps(json.loads(VERSION_1[StringLookup]) | change))
    with pytest.raises(ValueError, match=message):
        StringLookup.load(path)


def test_digest_tells_transforms_apart():
    different = [
        StringLookup(vocabulary=["a", "bc"]),
        StringLookup(vocabulary=["ab", "c"]),
        StringLookup(vocabulary=["bc", "a"]),
        StringLookup(vocabulary=["bc"], mask_token="a"),
        StringLookup(vocabulary=["a", "bc"], num_oov_indices=2),
        StringLookup(vocabulary=["a", "bc"], num_oov_indices=2, salt=1),
        TextVectorization(vocabulary=["a", "bc"]),
        TextVectorization(vocabulary=["a", "bc"], ngrams=2),
    ]
    assert len({transform._digest() for transform in different}) == len(different)
    assert StringLookup(vocabulary=[b"[UNK]", b"a", b"bc"])._digest() == different[0]._digest()


def test_tables_are_built_once_and_few_are_kept(monkeypatch):
    built = []
    build = tables.Vocabulary
    monkeypatch.setattr(tables, "Vocabulary", lambda *args: built.append(1) or build(*args))
    monkeypatch.setattr(tables, "_cache", collections.OrderedDict())
    lookup = StringLookup(vocabulary=["a"])
    sent = pickle.dumps(lookup)
    assert not built
    assert [pickle.loads(sent)(["a"])[0] for _ in range(3)] == [1, 1, 1]
    assert len(built) == 1
    assert lookup(["a"])[0] == 1
    assert pickle.dumps(lookup) == sent

    monkeypatch.setattr(tables, "CACHE_TABLES", 3)
    for word in "bcdef":
        pickle.loads(pickle.dumps(StringLookup(vocabulary=[word])))
    assert len(tables._cache) == 3
    monkeypatch.setattr(tables, "CACHE_BYTES", 1)
    lookup.set_vocabulary(["b", "a"])
    assert pickle.loads(pickle.dumps(lookup))(["a"])[0] == 2
    assert len(tables._cache) == 1


class Tagged(StringLookup):
    def __init__(self, tag):
        super().__init__(mask_token=b"\xff")
        self.tag = tag


def test_a_pickle_names_no_private_module():
    lookup = StringLookup(vocabulary=["a"])
    assert b"tfrio." not in pickle.dumps(lookup).replace(b"tfrio.vocabulary", b"")
    unadapted = pickle.loads(pickle.dumps(Tagged("mine")))
    unadapted.adapt(["a"])
    again = pickle.loads(pickle.dumps(unadapted))
    assert (again.tag, again.get_vocabulary()) == ("mine", [b"\xff", "[UNK]", "a"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StringLookup()(["a"]), "no vocabulary; call adapt"),
        (lambda: StringLookup(vocabulary=[]), "empty"),
        (lambda: TextVectorization(vocabulary=["", "[UNK]"]), "empty"),
        (lambda: StringLookup(vocabulary=["a", "b", b"a"]), "repeats 'a'"),
        (lambda: StringLookup(vocabulary=["a", None]), "holds a null"),
        (lambda: StringLookup(vocabulary=[["a"]]), "flat sequence"),
        (lambda: StringLookup(vocabulary=["a", 1]), "row 1: expected a string"),
        (lambda: StringLookup(vocabulary={"a"}), "sequence of tokens or a path, not set"),
        (lambda: IntegerLookup(vocabulary=[1, 0], mask_token=0), "holds the mask token 0"),
        (lambda: IntegerLookup(vocabulary=[1, 2], max_tokens=2), "more than max_tokens=2"),
        (lambda: IntegerLookup(max_tokens=1), "at least 2"),
        (lambda: IntegerLookup(num_oov_indices=-1), "at least 0"),
        (lambda: IntegerLookup(mask_token=2**63), "mask_token must be less"),
        (lambda: IntegerLookup(salt=1), "needs oov_method"),
        (lambda: StringLookup(salt=[1]), "one integer or two"),
        (lambda: StringLookup(mask_token=0), "must be a string"),
        (lambda: StringLookup(output_mode="one_hot"), "only 'int'"),
        (lambda: TextVectorization(split="comma"), "must be one of"),
        (lambda: TextVectorization(ngrams=(1, 0)), "at least 1"),
        (lambda: TextVectorization(ngrams=()), "at least one width"),
        (lambda: TextVectorization(output_sequence_length=0), "at least 1"),
        (lambda: TextVectorization(max_tokens=2).adapt(["a"]), "no room"),
        (lambda: TextVectorization().adapt([" ", None]), "no tokens"),
        (lambda: TextVectorization().adapt(iter([])), "no tokens"),
        (lambda: TextVectorization().adapt("a text"), "adapt takes a column"),
        (lambda: TextVectorization().adapt(pd.DataFrame({"a": ["b"]})), "not DataFrame"),
        (lambda: TextVectorization().adapt(iter(["a text"])), "put a single value in a list"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_bad_vocabulary_files(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("1\n\n2\n")
    with pytest.raises(ValueError, match="line 2 .* is blank"):
        StringLookup(vocabulary=path)
    path.write_text("1\nx\n")
    with pytest.raises(ValueError, match="an integer a line"):
        IntegerLookup(vocabulary=path)


def ranked(tokens):
    counts = collections.Counter(tokens)
    return sorted(counts, key=lambda token: (counts[token], token), reverse=True)


@pytest.mark.parametrize("limit", [None, 1000])
def test_adapt_does_not_depend_on_chunking(limit):
    numbers = np.random.default_rng(0).integers(0, 90_000, 150_000)
    chunks = np.array_split(numbers, 30)
    expected = ranked(numbers.tolist())[: limit and limit - 1]
    lookup = IntegerLookup(max_tokens=limit, vocabulary=[1])
    for data in numbers, iter(chunks), chunks, [pa.array(chunk) for chunk in chunks]:
        lookup.adapt(data)
        assert lookup.get_vocabulary(False) == expected


@pytest.mark.parametrize("scheduler", ["synchronous", "threads", "processes"])
def test_adapt_on_dask(scheduler):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.zipf(1.5, 5)) for _ in range(300)]
    series = dd.from_pandas(pd.Series([None] * 50 + texts), npartitions=20)
    vectorize = TextVectorization()
    with dask.config.set(scheduler=scheduler, num_workers=2):
        vectorize.adapt(series[series != texts[0]])
    kept = [text for text in texts if text != texts[0]]
    assert vectorize.get_vocabulary(False) == ranked(" ".join(kept).split())


def test_adapt_on_a_dask_array():
    lookup = IntegerLookup()
    lookup.adapt(da.from_array(np.array([[1, 2, 2], [3, 2, 1]]), chunks=(1, 2)))
    assert lookup.get_vocabulary(False) == [2, 1, 3]


def test_adapt_errors_name_the_chunk():
    with pytest.raises(SchemaError, match="chunk 1, row 0: expected a string"):
        StringLookup().adapt(iter([["a"], [1]]))
    series = dd.from_pandas(pd.Series([1.0, 2.0, 3.0, 4.5]), npartitions=2)
    with pytest.raises(SchemaError, match="partition 1, row 1: 4.5"):
        IntegerLookup().adapt(series)
    with pytest.raises(TypeError, match="transform="):
        IntegerLookup(vocabulary=[1])(series)
    with pytest.raises(TypeError, match="not DataFrame"):
        IntegerLookup().adapt(series.to_frame())


@pytest.mark.parametrize("spell", [json.dumps, lambda words: "\r\n".join(map(str, words))])
@pytest.mark.parametrize(
    ("config", "words", "column", "ids"),
    [
        ({"standardize": "lower"}, ["", "[UNK]", "a", "b"], ["b a c"], [[3, 2, 1]]),
        ({"num_oov_indices": 1}, ["[UNK]", "a", "b"], ["b", "a", "c"], [2, 1, 0]),
        ({"num_oov_indices": 1, "oov_token": -1, "mask_token": 0}, [0, -1, 7], [7, 8], [2, 1]),
    ],
)
def test_from_keras_takes_a_saved_get_vocabulary(tmp_path, spell, config, words, column, ids):
    path = tmp_path / "words"
    for saved in words, [word for word in words if word not in ("", "[UNK]", 0, -1)]:
        path.write_bytes(spell(saved).encode())
        for size in {}, {"vocabulary_size": len(words)}:
            transform = tfrio.from_keras(config | size, vocabulary=path)
            assert transform.get_vocabulary() == words
            assert plain(transform(column)) == ids


def test_a_list_in_json_is_not_one_long_word(tmp_path):
    (tmp_path / "words.json").write_text('["[UNK]", "a", "b"]')
    assert StringLookup(vocabulary=tmp_path / "words.json")(["b"]).tolist() == [2]
