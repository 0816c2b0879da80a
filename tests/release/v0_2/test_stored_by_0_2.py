"""Sets, tables, states and objects that release 0.2.0 stored open whole."""

import itertools
import json
import pickle
import shutil

import pytest
from release import objects
from release.common import FixedStore, pinned
from release.v0_2 import cases
from release.v0_2.cases import FIXTURES
from support import column, snapshot

import tfrio

SETS, LOADERS = pinned("sets", FIXTURES), pinned("loaders", FIXTURES)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_set_reads_the_same_and_remembers_its_appends(layout, tmp_path):
    folder = shutil.copytree(FIXTURES / "sets" / layout, tmp_path / "set")
    stored, grown = SETS[layout]
    assert all(tfrio.verify(path).ok for path in cases.sets_of(folder, layout))
    assert cases.append(folder, layout, 2).already_done
    assert cases.contents(folder, layout) == stored
    assert not cases.append(folder, layout, 3).already_done
    assert cases.contents(folder, layout) == grown


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_killed_append_lands_once_when_it_is_run_again(layout, tmp_path):
    folder = shutil.copytree(FIXTURES / "killed" / layout, tmp_path / "set")
    stored, grown = SETS[layout]
    if layout != "split":  # whose append had reached one of its two manifests
        assert cases.contents(folder, layout) == stored
    cases.append(folder, layout, 3)
    assert cases.contents(folder, layout) == grown
    listed = {file for path in cases.sets_of(folder, layout) for file in tfrio.read(path).files}
    assert {str(file) for file in folder.rglob("*.tfrecord")} == listed


def ids_of_three_ranks(path):
    options = {"shuffle": True, "world_size": 3}
    loaders = [tfrio.read(path).batches(9, rank=rank, **options) for rank in range(3)]
    return sorted(id for loader in loaders for batch in loader for id in batch["id"].tolist())


def test_a_block_table_lets_a_gzip_shard_be_entered_in_the_middle(tmp_path):
    path = shutil.copytree(FIXTURES / "block table", tmp_path / "set") / "data.tfrecord.gz"
    assert ids_of_three_ranks(path) == list(range(700))
    dataset = tfrio.read(path, index_dir=tmp_path / "indexes")
    assert dataset[0]["id"] == 0 and dataset[-1]["id"] == 699
    # Only a reader that has the table can now get past the first block.
    with open(path, "r+b") as file:
        file.seek(40)
        file.write(bytes(100))
    assert dataset[600]["id"] == 600


def test_a_cell_table_is_what_would_be_written_today(tmp_path):
    path = tmp_path / "data.tfrecord"
    cases.write_large(path)
    written, stored = snapshot(tmp_path / "_tfrio"), snapshot(FIXTURES / "cell table/_tfrio")
    (table,) = (name for name in stored if not name.endswith(".json"))
    assert written[table] == stored[table]
    shutil.copytree(FIXTURES / "cell table", tmp_path, dirs_exist_ok=True)
    assert ids_of_three_ranks(path) == list(range(700))


def test_a_cache_is_used(tmp_path):
    size = min((FIXTURES / "sets/appended").glob("data*.tfrecord")).stat().st_size
    url = FixedStore.holding("data.tfrecord", bytes(size))  # so only the cache has the records
    cache = shutil.copytree(FIXTURES / "cache", tmp_path / "cache")
    assert column(url, cache_dir=cache) == pinned("cache", FIXTURES)["ids"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    cases.copy_sources(folder)
    return folder


def test_every_pinned_loader_is_tried():
    assert list(cases.CASES) == list(LOADERS)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_state_ends_its_pass_with_the_records_that_it_had_left(name, sources):
    for taken, state, left in LOADERS[name]:
        loader = cases.loader(name, sources)
        loader.load_state_dict(state)
        steps = cases.ENDLESS_STEPS - taken if "endless" in name else None
        found = cases.summary(map(cases.items, itertools.islice(loader, steps)))
        assert found == left, f"after {taken} steps"


def unpickled(name):
    return pickle.loads((FIXTURES / "objects" / f"{name}.pickle").read_bytes())


def test_schemas():
    new = cases.values()
    for old in unpickled("schema"), tfrio.Schema.load(FIXTURES / "objects/schema.json"):
        assert (type(old), old, repr(old)) == (tfrio.Schema, new["schema"], repr(new["schema"]))
    assert repr(unpickled("feature")) == repr(new["feature"])


@pytest.mark.parametrize("name", objects.VOCABULARIES)
def test_a_vocabulary_gives_the_same_ids(name):
    kind = objects.VOCABULARIES[name][0]
    for old in unpickled(name), kind.load(FIXTURES / "objects" / f"{name}.json"):
        assert type(old) is kind
        assert objects.behaviour(name, old) == pinned("vocabularies")[name]


@pytest.mark.parametrize("name", cases.hashers())
def test_a_pickled_hashing_gives_the_same_ids(name):
    assert unpickled(name)(objects.WORDS).tolist() == pinned("hashes", FIXTURES)[name]


@pytest.mark.parametrize("name", objects.raggeds())
def test_a_pickled_ragged(name):
    old, new = unpickled(name), objects.raggeds()[name]
    assert (type(old), old.dtype, old.to_list()) == (type(new), new.dtype, new.to_list())


def test_statistics_keep_their_keys_and_figures():
    now = json.loads(json.dumps(tfrio.read(FIXTURES / "sets/appended").stats().to_dict()))
    assert now == pinned("stats", FIXTURES)
