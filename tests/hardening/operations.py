"""Shows each operation on the files in a folder to an observer, just before it happens.

It hooks the calls to the system and not tfrio's own classes, so that none can go around it.
"""

import contextlib
import io
import os
from typing import NamedTuple
from unittest import mock


class Operation(NamedTuple):
    kind: str
    path: str  # from the folder
    target: str | None = None  # of a rename


CHANGES = {"create", "write", "close", "fsync", "rename", "remove", "mkdir", "rmdir"}
_CALLS = {
    "replace": "rename",
    "rename": "rename",
    "unlink": "remove",
    "remove": "remove",
    "mkdir": "mkdir",
    "rmdir": "rmdir",
    "listdir": "list",
    "stat": "stat",
}


@contextlib.contextmanager
def observed(folder, observer):
    """The observer may raise, or end the process. A write is then left half done."""
    paths = {}  # by descriptor

    def show(kind, *names):
        if isinstance(names[0], str | os.PathLike) and str(names[0]).startswith(str(folder)):
            observer(Operation(kind, *(os.path.relpath(name, folder) for name in names)))

    def hooked(call, kind):
        def hook(*arguments, **options):
            show(kind, *arguments[: 2 if kind == "rename" else 1])
            return call(*arguments, **options)

        return hook

    def opened(path, flags, *mode, call=os.open):
        show("create" if flags & os.O_CREAT else "open", path)
        descriptor = call(path, flags, *mode)
        paths[descriptor] = path
        return descriptor

    def synced(descriptor):
        show("fsync", paths[descriptor])  # and no more: only a power cut could tell

    class File(io.FileIO):
        def __init__(self, path, mode="r"):
            show("open" if mode == "r" else "create", path)
            super().__init__(path, mode)
            paths[self.fileno()] = path

        def write(self, data):
            data = memoryview(data).cast("B")
            half = super().write(data[: len(data) // 2])
            show("write", self.name)
            return half + super().write(data[half:])

        def close(self):
            was_writing = not self.closed and self.writable()
            super().close()
            if was_writing:
                show("close", self.name)

    hooks = {name: hooked(getattr(os, name), kind) for name, kind in _CALLS.items()}
    with (
        mock.patch.multiple(os, open=opened, fsync=synced, **hooks),
        mock.patch.object(io, "FileIO", File),
    ):
        yield
