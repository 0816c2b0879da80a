"""Sets are combined only if their values mean the same, and combining them changes no value."""

import numpy as np
import pyarrow.compute as pc
import pytest
from support import example, floats, frame, ints, plain, strings

import tfrio
from tfrio import Feature, SchemaError

A, B, OUT = "a.tfrecord", "b.tfrecord", "out.tfrecord"

pytestmark = pytest.mark.filterwarnings("ignore:an append adds files")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(path, name="x"):
    return plain(tfrio.read(path).to_numpy()[name])


def append(data, path=A, **options):
    return tfrio.write(data, path, mode="append", **options)


def copy_then_append(**options):
    tfrio.convert(A, OUT)
    return append(tfrio.read(B), OUT, **options).schema


def through_a_writer(**options):
    with tfrio.Writer(OUT, **options) as writer:
        writer.write_batch(tfrio.read(A))
        writer.write_batch(tfrio.read(B))
    return tfrio.read(OUT).schema


COMBINATIONS = {
    "read": lambda **options: tfrio.read([A, B], **options).schema,
    "write": lambda **options: tfrio.write([tfrio.read(A), tfrio.read(B)], OUT, **options).schema,
    "stream": lambda **options: tfrio.write(map(tfrio.read, [A, B]), OUT, **options).schema,
    "Writer": through_a_writer,
    "convert": lambda **options: tfrio.convert([A, B], OUT, **options).schema,
    "repair": lambda **options: tfrio.read(tfrio.repair([A, B], OUT, **options).files).schema,
    "append": copy_then_append,
    "mix": lambda: tfrio.mix([tfrio.read(A), tfrio.read(B)]).schema,
}


def labelled(path, *names):
    tfrio.write({"x": [0, 1]}, path, schema={"x": Feature(class_names=names or None)})


def looked_up(path, *words, **options):
    lookup = tfrio.StringLookup(vocabulary=words)
    return tfrio.write({"x": ["cat", "dog"]}, path, transform={"x": lookup}, **options)


@pytest.mark.parametrize("combine", COMBINATIONS)
@pytest.mark.parametrize(("make", "why"), [(labelled, "0 is both"), (looked_up, "vocabularies")])
def test_ids_with_two_meanings_are_refused_unless_stated(combine, make, why):
    make(A, "cat", "dog")
    make(B, "dog", "cat")
    with pytest.raises(SchemaError, match=why):
        COMBINATIONS[combine]()
    if combine == "append":
        assert len(tfrio.read(OUT)) == 2
        append(tfrio.read(B), OUT, schema={"x": "int64"})
        assert len(tfrio.read(OUT)) == 4
    elif combine != "mix":
        with pytest.raises(FileNotFoundError):
            tfrio.read(OUT)
        feature = COMBINATIONS[combine](schema={"x": "int64"})["x"]
        assert (feature.class_names, feature.vocabulary) == (None, None)


@pytest.mark.parametrize("combine", COMBINATIONS)
@pytest.mark.parametrize("names", [(), ("cat", "dog"), ("cat", "dog", "emu")])
def test_class_names_that_agree_are_kept(combine, names):
    labelled(A, *names)
    labelled(B, "cat", "dog")
    assert COMBINATIONS[combine]()["x"].class_names == (names or ("cat", "dog"))


@pytest.mark.parametrize("combine", COMBINATIONS)
def test_one_vocabulary_is_kept(combine):
    digest = looked_up(A, "cat", "dog").schema["x"].vocabulary
    looked_up(B, "cat", "dog")
    assert digest and COMBINATIONS[combine]()["x"].vocabulary == digest


@pytest.mark.parametrize(("make", "why"), [(labelled, "'cat' and 'dog'"), (looked_up, "vocab")])
def test_diff_reports_two_meanings(make, why):
    make(A, "cat", "dog")
    make(B, "dog", "cat")
    result = tfrio.diff(A, B)
    assert not result.equal and why in str(result.differences[0])
    assert tfrio.diff(A, A).equal


def test_a_mixture_accepts_two_meanings_of_a_stated_feature():
    labelled(A, "cat", "dog")
    labelled(B, "dog", "cat")
    mixture = tfrio.mix(tfrio.read(path, schema={"x": "int64"}) for path in (A, B))
    assert mixture.schema["x"].class_names is None


def test_stated_class_names_replace_those_of_a_copy():
    labelled(A, "cat", "dog")
    stated = {"x": Feature("int64", (), class_names=["chat", "chien"])}
    assert tfrio.write(tfrio.read(A), B, schema=stated).schema["x"].class_names == ("chat", "chien")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (tfrio.Hashing(10), tfrio.Hashing(11)),
        (tfrio.Hashing(10), tfrio.Hashing(10, salt=1)),
        (tfrio.Hashing(10), tfrio.StringLookup(vocabulary=["a"])),
        (tfrio.StringLookup(vocabulary=["a"]), tfrio.StringLookup(mask_token="", vocabulary=["a"])),
        (tfrio.TextVectorization(vocabulary=["a"]), tfrio.TextVectorization(vocabulary=["b"])),
    ],
)
def test_an_append_with_another_vocabulary_is_refused_before_any_work(first, second):
    def never():
        raise AssertionError
        yield

    def options(step):
        return {"transform": {"text": [step, lambda ids: ids]}, "rename": {"text": "x"}}

    contract = append({"text": ["a"]}, **options(first)).schema
    for stated in ({}, {"schema": contract}, {"strict": True}):
        with pytest.raises(SchemaError, match="vocabularies"):
            append(never(), **options(second), **stated)
    append({"text": ["a"]}, **options(first))
    append({"text": ["a"]}, **options(second), schema={"x": "int64"})
    assert len(tfrio.read(A)) == 3


def test_a_vocabulary_is_the_same_when_saved_or_cut_to_another_length():
    words = tfrio.TextVectorization(vocabulary=["a", "b"], output_sequence_length=1)
    words.save("words.json")
    longer = tfrio.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    for step in (words, "words.json", longer):
        append({"x": ["b a"]}, transform={"x": step})
    assert values(A) == [[3], [3], [3, 2]]
    assert tfrio.read(A).schema["x"].vocabulary == "04e61d040db101a5"  # a stored format


def test_a_new_transform_forgets_the_old_meaning():
    looked_up(A, "cat", "dog")
    result = tfrio.write(tfrio.read(A), B, transform={"x": lambda ids: pc.add(ids, 1)})
    assert result.schema["x"].vocabulary is None


@pytest.mark.parametrize("added", [{"x": [[1, 2, 3]]}, [example(x=ints(1, 2, 3))]])
def test_a_longer_append_does_not_change_an_old_default(added):
    stated = {"x": Feature(default=0)}
    tfrio.write({"x": [[1, 2], None]}, A, schema=stated)
    append(added)
    append({"x": [[4]]}, schema=stated)
    assert values(A) == [[1, 2], [0, 0], [1, 2, 3], [4]]


@pytest.mark.parametrize("tags", [["x"], [0.5], [7]])
def test_empty_lists_leave_the_kind_to_a_later_append(tags):
    append({"x": [[]], "n": [1]})
    append({"x": [[]], "y": [[]], "n": [2]})
    assert values(A) == [[], []]
    append({"x": [tags], "y": [tags], "n": [3]})
    assert (values(A), values(A, "y")) == ([[], [], tags], [None, [], tags])


def test_empty_lists_that_were_given_a_kind_name_the_way_out():
    tfrio.write({"x": [[]]}, A)
    with pytest.raises(SchemaError, match=r"all empty.*schema=\{'x': 'string'\}"):
        append({"x": [["a"]]})
    tfrio.write(tfrio.read(A), A, schema={"x": "string"}, mode="overwrite")
    append({"x": [["a"]]})
    assert values(A) == [[], ["a"]]


@pytest.mark.parametrize(
    ("stored", "record"),
    [
        ({"x": [1]}, floats(0.5)),
        ({"x": [0.5]}, strings(b"a")),
        ({"x": ["a"]}, strings(b"\xff")),
        ({"x": np.int8([1])}, ints(300)),
        ({"x": np.zeros((1, 2, 2))}, floats(1, 2, 3)),
        ([example(x=ints(1))], floats(0.5)),
    ],
)
def test_a_serialized_append_that_could_not_be_read_is_refused(stored, record):
    tfrio.write(stored, A)
    before = values(A)
    with pytest.raises(SchemaError, match=r"'x', row 1: the set stores.*tfrio.decode"):
        append([example(other=ints(1)), example(x=record)])
    assert values(A) == before


def test_appends_agree_with_a_set_of_serialized_records():
    append({"x": [None]})
    append([example(x=floats(0.5))])
    with pytest.raises(SchemaError, match="feature 'x': the set has"):
        append({"x": ["a"]})
    append({"x": [1.5]})
    append([example(x=floats(2.5), y=ints(1))])
    assert values(A) == [None, 0.5, 1.5, 2.5]


def test_a_fraction_for_an_integer_feature_names_the_way_out():
    append({"x": [10]}, append_id="monday")
    with pytest.raises(SchemaError, match=r"schema=\{'x': 'float32'\}, mode='overwrite'"):
        append({"x": [10.5]})
    tfrio.write(tfrio.read(A), A, schema={"x": "float32"}, mode="overwrite")
    append({"x": [10.5]})
    assert values(A) == [10, 10.5]


@pytest.mark.parametrize("encoding", ["raw", "tensor"])
@pytest.mark.parametrize(
    ("dtype", "damaged"),
    [("float32", [1700000001.5]), ("float32", [2460310.51, 2460310.55]), ("float16", [4097.0])],
)
def test_an_append_is_not_damaged_by_the_dtype_of_an_encoded_set(encoding, dtype, damaged):
    tfrio.write({"x": np.ones(1, dtype)}, A, schema={"x": encoding})
    with pytest.raises(SchemaError, match="accepts the rounding"):
        append({"x": damaged})
    append({"x": [0.1, 0.7]})
    append({"x": damaged}, schema={"x": dtype})
    assert values(A) == np.array([1, 0.1, 0.7, *damaged], dtype).tolist()


def test_an_integer_too_large_for_a_raw_set_names_the_way_out():
    tfrio.write({"x": np.uint8([1])}, A, schema={"x": "raw"})
    with pytest.raises(SchemaError, match=r"first widen the set.*'int64'"):
        append({"x": [300]})
    append({"x": [2]})
    tfrio.write(tfrio.read(A), A, schema={"x": "int64"}, mode="overwrite")
    append({"x": [300]})
    assert values(A) == [1, 2, 300]


def test_float16_widens_for_foreign_files_and_serialized_appends(tmp_path):
    tfrio.write({"x": np.float16([0.5])}, A)
    (tmp_path / B).write_bytes(frame(example(x=floats(4097))))
    assert values([A, B]) == [0.5, 4097]
    append([example(x=floats(4097))])
    assert values(A) == [0.5, 4097]


def test_a_list_of_datasets_widens_as_a_read_does():
    tfrio.write({"x": range(2000)}, A)
    tfrio.write({"x": [0.5]}, B)
    tfrio.write([tfrio.read(A), tfrio.read(B)], OUT)
    assert values(OUT) == values([A, B]) == [*range(2000), 0.5]


@pytest.mark.parametrize(
    ("stated", "call"),
    [
        ("sequence", r"Feature\(sequence=True\)"),
        ("ragged", r"Feature\(shape=\(None,\)\)"),
        # As `tf.io.FixedLenFeature` is recognised; the real one is in the frameworks' tests.
        (type("FixedLenFeature", (tuple,), {"__module__": "tensorflow.python.ops"})(), "from_tf"),
    ],
)
def test_a_near_miss_in_a_schema_names_the_call_that_works(stated, call):
    with pytest.raises(SchemaError, match=call):
        tfrio.write({"x": [[1]]}, A, schema={"x": stated})
