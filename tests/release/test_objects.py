"""Pickles and vocabularies that the release saved open whole."""

import dataclasses
import pickle

import pytest
from release import objects
from release.common import FIXTURES, pinned


def unpickled(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", objects.values())
def test_a_pickle_equals_a_new_object(name):
    old, new = unpickled(name), objects.values()[name]
    assert type(old) is type(new)
    assert old == new == pickle.loads(pickle.dumps(old))
    assert repr(old) == repr(new)
    if dataclasses.is_dataclass(new):  # fields added since then have their defaults
        for field in dataclasses.fields(new):
            assert getattr(old, field.name) == getattr(new, field.name)


@pytest.mark.parametrize("name", objects.raggeds())
def test_a_pickled_ragged(name):
    old, new = unpickled(name), objects.raggeds()[name]
    assert (type(old), old.dtype, old.to_list()) == (type(new), new.dtype, new.to_list())


@pytest.mark.parametrize("name", objects.VOCABULARIES)
def test_a_vocabulary_gives_the_same_ids(name, tmp_path):
    kind, _, data, _ = objects.VOCABULARIES[name]
    expected = pinned("vocabularies")[name]
    assert objects.behaviour(name, objects.adapted(name)) == expected
    for old in (kind.load(FIXTURES / "vocabularies" / f"{name}.json"), unpickled(name)):
        assert type(old) is kind
        assert objects.behaviour(name, old) == expected
        old.save(tmp_path / "again.json")
        assert objects.behaviour(name, kind.load(tmp_path / "again.json")) == expected
        old.adapt(data)
        assert objects.behaviour(name, old) == expected
