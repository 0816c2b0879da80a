"""Ctrl-C at each line of a write in turn. No lock, descriptor or upload thread may stay."""

import contextlib
import linecache
import os
import sys
import threading
import uuid

import psutil
import pytest
from support import column

import tfrio

PACKAGE = os.path.dirname(tfrio.__file__)


class Tracer:
    """Raises at the first line that it has not raised at before, as reached from that caller."""

    def __init__(self, *watched):
        self.watched = tuple(os.path.join(PACKAGE, *name.split("/")) for name in watched)
        assert all(map(os.path.exists, self.watched))
        self.seen = set()
        self.place = None

    def __call__(self, frame, event, argument):
        name = frame.f_code.co_filename
        if not name.startswith(self.watched):
            return None
        caller = frame.f_back
        place = (name, frame.f_lineno, caller.f_code.co_filename, caller.f_lineno)
        if event == "line" and place not in self.seen:
            self.seen.add(place)
            # A trace also stops between a block and its handler, where no signal is delivered.
            if not linecache.getline(*place[:2]).lstrip().startswith(("with ", "try:")):
                self.place = place
                raise KeyboardInterrupt
        return self

    def interrupts(self, call):
        """The error is returned, so that what its frames hold is not freed, as in a notebook."""
        self.place, older = None, sys.gettrace()
        sys.settrace(self)
        try:
            call()
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.settrace(older)
        return None


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


def write(path, value, **options):
    tfrio.write({"id": [value] * 2, "key": [1, 2]}, path, mode="overwrite", workers=1, **options)


@pytest.mark.parametrize(
    ("options", "watched"),
    [
        (
            {},
            [
                "system.py",
                "writing/job.py",
                "storage/sets/commit/locks.py",
                "storage/sets/commit/overwrite.py",
                "storage/sets/commit/transaction.py",
                "storage/stores/local.py",
            ],
        ),
        (
            {"shards": 2, "sidecar": "key"},
            ["writing/sinks/shards.py", "storage/sets/commit/overwrite.py"],
        ),
    ],
)
def test_a_local_write(path, options, watched):
    tracer = Tracer(*watched)
    write(path, 1, **options)
    while (error := tracer.interrupts(lambda: write(path, 2, **options))) or tracer.place:
        assert not open_files(path.parent), tracer.place
        assert not list(path.parent.rglob("*.lock")), tracer.place
        assert not list(path.parent.rglob("*.owners")), tracer.place
        try:
            assert column(path) in ([1, 1], [2, 2]), tracer.place
        except tfrio.TfrioError as refusal:
            assert "being committed" in str(refusal), tracer.place
        write(path, 1, **options)
        del error
    assert len(tracer.seen) > 100


def test_an_append(tmp_path):
    tracer, days = Tracer("storage/sets/commit/append.py"), []

    def append():
        data, split = {"id": [len(days)] * 8}, {"a": 0.5, "b": 0.5}
        path = tmp_path / "{split}.tfrecord"
        tfrio.write(data, path, split=split, mode="append", append_id=str(len(days)), workers=1)

    while (error := tracer.interrupts(append)) or tracer.place:
        assert not open_files(tmp_path), tracer.place
        assert not list(tmp_path.rglob("*.lock")), tracer.place
        append()
        days.append(len(days))
        del error
    assert len(tracer.seen) > 50
    assert sorted(column(tmp_path / "*.tfrecord")) == sorted([*days, len(days)] * 8)


def test_a_remote_write():
    tracer, path = (
        Tracer("writing/sinks/shards.py", "storage/stores/uploads.py"),
        f"memory://{uuid.uuid4().hex}/t",
    )
    before = set(threading.enumerate())
    while (error := tracer.interrupts(lambda: write(path, 2, shards=2))) or tracer.place:
        for thread in set(threading.enumerate()) - before:
            thread.join(30)
            assert not thread.is_alive(), tracer.place
        with contextlib.suppress(FileNotFoundError):
            assert column(path) == [2, 2]
        del error
    assert len(tracer.seen) > 50
