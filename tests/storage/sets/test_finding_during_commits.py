"""A reader and a commit, with their steps interleaved in every order."""

import contextlib
import itertools
import shutil
import threading

import numpy as np
import pytest

import tfrio
from tfrio.storage.stores.local import LocalStore

OLD, NEW = list(range(20)), list(range(100, 120))


def write(folder, ids, name="b.tfrecord", **options):
    tfrio.write({"id": np.array(ids, np.uint8)}, folder / name, mode="overwrite", **options)


class Replay:
    """Records the folder after each step of a commit, and plays that back beneath a reader."""

    def __init__(self, folder, monkeypatch, commit):
        self.folder, self.monkeypatch, self.states = folder, monkeypatch, []
        self.record()
        with monkeypatch.context() as patch:
            for method in ("move", "remove", "write"):
                patch.setattr(LocalStore, method, self.then(method, self.record))
            commit()
        self.record()
        self.shown = self.states[-1]

    def then(self, method, hook):
        original, thread = getattr(LocalStore, method), threading.current_thread()

        def hooked(*arguments, **options):
            try:
                return original(*arguments, **options)
            finally:
                if threading.current_thread() is thread:
                    hook()

        return hooked

    def record(self):
        patterns = ("*.tfrecord", "_tfrio/*.json", "_tfrio/*.intent")
        state = {path: path.read_bytes() for each in patterns for path in self.folder.glob(each)}
        if state not in self.states[-1:]:
            self.states.append(state)

    def show(self, state):
        for path in self.shown.keys() - state.keys():
            path.unlink()
        for path, content in state.items() - self.shown.items():
            path.parent.mkdir(exist_ok=True)
            (self.folder.parent / "next").write_bytes(content)
            shutil.move(self.folder.parent / "next", path)
        self.shown = state

    def outcomes(self, paths):
        """What is read, if the commit goes from any step to any later one at any of its calls."""
        for before, after in itertools.combinations(self.states, 2):
            if before is not self.states[0] and after is not self.states[-1]:
                continue
            for moment in itertools.count():
                self.show(before)
                calls = itertools.count()

                def step(calls=calls, moment=moment, after=after):
                    if next(calls) == moment:
                        self.show(after)

                with self.monkeypatch.context() as patch:
                    for method in ("stat", "list", "glob", "read"):
                        patch.setattr(LocalStore, method, self.then(method, step))
                    ids = None
                    with contextlib.suppress(tfrio.TfrioError, FileNotFoundError):
                        ids = tfrio.read(paths, workers=1).to_numpy()["id"]
                yield ids
                if next(calls) <= moment:
                    break


@pytest.mark.parametrize(
    ("way", "manifest"),
    [
        *itertools.product(["b-*.tfrecord", "b.tfrecord", ""], [True, False]),
        ("b.tfrecord@*", False),
    ],
)
def test_all_the_old_or_all_the_new_or_an_error(tmp_path, monkeypatch, way, manifest):
    folder = tmp_path / "data"
    write(folder, OLD, shards=2, manifest=manifest)
    replay = Replay(folder, monkeypatch, lambda: write(folder, NEW, shards=3, manifest=manifest))
    seen = [ids if ids is None else ids.tolist() for ids in replay.outcomes(folder / way)]
    assert all(ids in (OLD, NEW, None) for ids in seen)
    assert all(ids in seen for ids in (OLD, NEW, None))


@pytest.mark.parametrize("way", ["list", "links"])
def test_shards_that_are_named_one_by_one(tmp_path, monkeypatch, way):
    folder = tmp_path / "data"
    write(folder, OLD, shards=2)
    paths = sorted(folder.glob("*.tfrecord"))
    if way == "links":
        for number, path in enumerate(paths):
            (tmp_path / f"link{number}").symlink_to(path)
        paths = tmp_path / "link*"
    replay = Replay(folder, monkeypatch, lambda: write(folder, NEW, shards=2))
    seen = {ids if ids is None else tuple(ids) for ids in replay.outcomes(paths)}
    assert seen == {tuple(OLD), tuple(NEW), None}


def test_a_first_write_is_never_read_without_its_manifest(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    replay = Replay(folder, monkeypatch, lambda: write(folder, NEW, shards=2))
    seen = [ids for ids in replay.outcomes(folder / "b*") if ids is not None]
    assert {(ids.dtype.name, tuple(ids)) for ids in seen} == {("uint8", tuple(NEW))}


@pytest.mark.parametrize("name", ["a.tfrecord", "b.a.tfrecord"])
@pytest.mark.parametrize("shards", [None, 2])
def test_another_sets_commit_is_no_obstacle(tmp_path, monkeypatch, name, shards):
    folder = tmp_path / "data"
    write(folder, OLD, name, shards=shards)
    write(folder, OLD)
    replay = Replay(folder, monkeypatch, lambda: write(folder, NEW))
    for paths in (folder / name, folder / "*a*"):
        assert all(ids is not None and ids.tolist() == OLD for ids in replay.outcomes(paths))


def test_a_commit_is_seen_without_a_listing(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    write(folder, OLD, shards=2)
    replay = Replay(folder, monkeypatch, lambda: write(folder, NEW, shards=2))
    replay.show(replay.states[2])

    def refuse(self, folder, prefix=""):
        raise PermissionError(13, "Permission denied", folder)

    monkeypatch.setattr(LocalStore, "list", refuse)
    for paths in (folder / "b.tfrecord", folder / "b.tfrecord@2", list(folder.glob("b-*"))):
        with pytest.raises(tfrio.TfrioError, match="being committed"):
            tfrio.read(paths)
