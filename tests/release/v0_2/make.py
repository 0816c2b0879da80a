"""Makes `fixtures/` with the code of release 0.2.0, which is commit 6bebf91.

The fixtures stand for what users have stored. If a test of them fails, fix the library. Run this
only to add a case, from the root of the repository:

    git worktree add ../release 6bebf91
    (cd ../release && python setup.py build_ext --inplace)
    PYTHONPATH=../release/src:tests python -m release.v0_2.make [sets] [loaders] [objects] ...

Unlike the tests, it may use the release's private modules.
"""

import importlib
import itertools
import os
import pickle
from pathlib import Path
from unittest import mock

from release import make, objects
from release.common import FixedStore
from release.v0_2 import cases
from release.v0_2.cases import FIXTURES

import tfrio

RELEASE = "6bebf91"


def record(name, content):
    make.record(name, content, FIXTURES)


def emptied(name):
    return make.emptied(name, FIXTURES)


def killed_append(folder, layout, landings):
    """Kill an append whose shards are in place, once so many manifests have taken them in."""
    attempts = importlib.import_module("tfrio.storage.sets.commit.attempts")
    real, calls = attempts.replace_if, itertools.count()

    def replace_if(place, *arguments):
        if place.path.endswith(".json") and next(calls) == landings:
            os._exit(7)
        return real(place, *arguments)

    if not (child := os.fork()):
        with mock.patch.object(attempts, "replace_if", replace_if):
            cases.append(folder, layout, 3)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def make_sets():
    pins = {}
    for layout in cases.LAYOUTS:
        stored, killed, grown = emptied(f"sets/{layout}"), emptied(f"killed/{layout}"), Path(layout)
        for folder, number in itertools.product((stored, killed, grown), (1, 2)):
            cases.append(folder, layout, number)
        killed_append(killed, layout, landings=layout == "split")
        cases.append(grown, layout, 3)
        pins[layout] = [cases.contents(folder, layout) for folder in (stored, grown)]
    record("sets", pins)

    cases.write_large(emptied("block table") / "data.tfrecord.gz")
    # The shard is left out for its size. A test writes it again.
    Path(cases.write_large(emptied("cell table") / "data.tfrecord").files[0]).unlink()
    content = (FIXTURES / "sets/appended").glob("data*.tfrecord")
    url = FixedStore.holding("data.tfrecord", min(content).read_bytes())
    record("cache", {"ids": tfrio.read(url, cache_dir=emptied("cache")).to_numpy()["id"].tolist()})


def pin_loader(name, folder):
    loader = cases.loader(name, folder)
    steps = cases.ENDLESS_STEPS if "endless" in name else None
    states, batches = [loader.state_dict()], []
    for batch in itertools.islice(loader, steps):
        batches.append(cases.items(batch))
        states.append(loader.state_dict())
    stops = sorted({1, len(batches) * 2 // 5, len(batches) * 4 // 5} - {0})
    return [[stop, states[stop], cases.summary(batches[stop:])] for stop in stops]


def make_loaders():
    cases.write_sources(emptied("sources"))
    cases.copy_sources(Path.cwd())
    record("loaders", {name: pin_loader(name, Path.cwd()) for name in cases.CASES})


def make_objects():
    vocabularies = {name: objects.adapted(name) for name in objects.VOCABULARIES}
    folder = emptied("objects")
    everything = cases.values() | cases.hashers() | objects.raggeds() | vocabularies
    for name, value in everything.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
    for name, value in (vocabularies | {"schema": everything["schema"]}).items():
        value.save(folder / f"{name}.json")
    record("hashes", {name: f(objects.WORDS).tolist() for name, f in cases.hashers().items()})
    record("stats", tfrio.read(FIXTURES / "sets/appended").stats().to_dict())


PARTS = {
    "sets": make_sets,
    "loaders": make_loaders,
    "objects": make_objects,
    "interface": lambda: make.make_interface(FIXTURES),
}

if __name__ == "__main__":
    make.main(RELEASE, PARTS)
