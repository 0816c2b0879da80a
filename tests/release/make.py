"""Makes `fixtures/` with the code of release 0.1.0, which is commit 2a0ace6.

The fixtures stand for what users have stored. If a test of them fails, fix the library. Run this
only to add a case, from the root of the repository:

    git worktree add ../release 2a0ace6
    (cd ../release && python setup.py build_ext --inplace)
    PYTHONPATH=../release/src:tests python -m release.make [loaders] [writes] [objects] [interface]

Unlike the tests, it may use the release's private modules.
"""

import contextlib
import inspect
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from release import interface, loaders, objects, writes
from release.common import FIXTURES, FixedStore, digest

import tfrio

RELEASE = "2a0ace6"


def record(name, content, fixtures=FIXTURES):
    """One entry to a line, so that a new case is a small change."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (fixtures / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def emptied(name, fixtures=FIXTURES):
    shutil.rmtree(fixtures / name, ignore_errors=True)
    (fixtures / name).mkdir(parents=True)
    return fixtures / name


def pass_with_states(loader, steps=None):
    states = [loader.state_dict()]
    return loaders.one_pass(loader, steps, lambda: states.append(loader.state_dict())), states


def pin_loader(case, folder):
    loader, steps = case.loader(case.dataset(folder)), loaders.steps_of(case)
    batches, states = pass_with_states(loader, steps)
    count = len(batches)
    # In the first epoch, at its end (past the first 32 MiB), and in the second.
    stops = {count // 5, count // 2 - 1, count * 4 // 5}
    if case.set == "small":
        stops |= {0, 1, count // 2, count}
    if case.set == "5300 wide" and not case.reading:  # slow
        stops = {count // 2, count - 1}
    pin = {
        "order": digest(batches),
        "length": None if steps else len(loader),
        "states": [[stop, states[stop]] for stop in sorted(stops)],
    }
    if case.set == "small" and case.options.get("shuffle") and not steps:
        second, states = pass_with_states(loader)
        third = loaders.one_pass(loader)
        loader.set_epoch(9)
        pin["later"] = {
            "second pass": digest(second),
            "state after 3": states[3],
            "third pass": digest(third),
            "from epoch 9": digest(loaders.one_pass(loader)),
        }
    return pin


def make_loaders():
    warnings.filterwarnings("ignore", ".*skipped bytes")
    compressed = emptied("compressed")
    for name in loaders.STORED_SETS.values():
        rows = ({"id": n, "text": "x" * (n * 37 % 16_000)} for n in range(700))
        tfrio.write(rows, compressed / name, max_shard_records=620, compression_level=9)
    folder = loaders.Folder(Path.cwd())
    record("loader_files", {name: folder.digest(name) for name in loaders.SETS})
    record("loaders", {case.name: pin_loader(case, folder) for case in loaders.CASES})
    record("workers", {c.name: loaders.worker_order(c, folder) for c in loaders.WORKER_CASES})


@contextlib.contextmanager
def interrupted(owner, method, after):
    """Ctrl-C, once a method has been called so many times."""
    real, calls = getattr(owner, method), itertools.count()

    def call(*arguments):
        if next(calls) >= after:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(owner, method, call), contextlib.suppress(KeyboardInterrupt):
        yield
        raise AssertionError("the write was not interrupted")


def keep_and_resume(kind, name):
    shutil.copytree("out", emptied(f"{kind}/{name}"), dirs_exist_ok=True)
    found = writes.outcome(writes.JOBS[name](run=2, mode="resume"))
    shutil.rmtree("out")
    return found


def make_writes():
    from tfrio.storage.local import LocalStore
    from tfrio.storage.staging import Staging

    pins = {"sets": {}, "shards": {}, "interrupted": {}, "committing": {}}
    for name, write in writes.SETS.items():
        path = emptied(f"sets/{name}") / "data.tfrecord"
        pins["shards"][name] = writes.shard_digests(write(path))
        pins["sets"][name] = writes.describe(path)
    for name, job in writes.JOBS.items():
        with interrupted(Staging, "leave", after=2):
            job(run=1, workers=1)
        pins["interrupted"][name] = keep_and_resume("interrupted", name)
    for name in writes.COMMITS:
        if name == "sharded":  # an older set, which the commit has still to remove
            tfrio.write({"id": [1, 2], "run": [0, 0]}, "out/data.tfrecord", shards=2)
        with interrupted(LocalStore, "move", after=2):
            writes.JOBS[name](run=1, workers=1, mode="overwrite")
        assert list(Path("out/_tfrio").glob("*.intent"))
        pins["committing"][name] = keep_and_resume("committing", name)
    writes.JOBS["sharded"](run=1)
    shutil.copytree("out", emptied("finished"), dirs_exist_ok=True)
    record("writes", pins | {"splits": writes.split_members("splits")})

    path = emptied("index") / "data.tfrecord"
    tfrio.write({"id": list(range(100))}, path, manifest=False)
    tfrio.read(path).write_index()
    url = FixedStore.holding(path.name, path.read_bytes())
    assert tfrio.read(url, index_dir=path.parent / "cache")[-1]["id"] == 99


def make_objects():
    vocabularies = {name: objects.adapted(name) for name in objects.VOCABULARIES}
    record("vocabularies", {name: objects.behaviour(name, v) for name, v in vocabularies.items()})
    saved, pickles = emptied("vocabularies"), emptied("pickles")
    for name, vocabulary in vocabularies.items():
        vocabulary.save(saved / f"{name}.json")
    for name, value in (objects.values() | objects.raggeds() | vocabularies).items():
        (pickles / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))


def make_interface(fixtures=FIXTURES):
    protocols = "len iter getitem getitems call enter exit bool arrow_c_stream"
    special = {f"__{name}__" for name in protocols.split()} | {"_repr_html_"}
    names, signatures = {}, {}
    for name in tfrio.__all__:
        found = getattr(tfrio, name)
        bases = getattr(found, "__mro__", ())
        own = [base for base in bases if base.__module__.startswith("tfrio")]
        members = {
            m for base in own for m in [*vars(base), *getattr(base, "__dataclass_fields__", ())]
        }
        members = sorted(m for m in members if not m.startswith("_") or m in special)
        routines = [m for m in members if inspect.isroutine(getattr(found, m, None))]
        methods = [m for m in routines if callable(getattr(found, m))]  # a cached property is not
        names[name] = {
            "members": members,
            "properties": [m for m in members if m not in methods],
            "bases": [b.__name__ for b in bases if b not in own or b.__name__ in tfrio.__all__],
        }
        # The first two are made only by the library, and the others take what Exception does.
        if name not in ("Dataset", "Loader", "SchemaError", "TfrioError"):
            signatures[name] = interface.parameters(found)
        for method in methods:
            if not method.startswith("_"):
                signatures[f"{name}.{method}"] = interface.parameters(getattr(found, method))
    record("names", names, fixtures)
    record("signatures", signatures, fixtures)
    record("commands", interface.commands(), fixtures)


PARTS = {
    "loaders": make_loaders,
    "writes": make_writes,
    "objects": make_objects,
    "interface": make_interface,
}


def main(release, parts):
    source = Path(tfrio.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", release, "--", "."], cwd=source).returncode:
        sys.exit(f"{source} is not the code of {release}")
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ["XDG_CACHE_HOME"] = scratch
            parts[part]()


if __name__ == "__main__":
    main(RELEASE, PARTS)
