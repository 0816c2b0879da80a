"""Fetch a local file from the disk in order, ahead of the threads that decode it.

One reader that keeps the file open gets the system's own read-ahead, with large pages. That takes
a fifth of the processor time that hints do, or several threads that each read a part.
"""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import os
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tfrio._core.disk import is_on_disk
from tfrio.errors import TfrioError
from tfrio.parallel import Threads, Work

if TYPE_CHECKING:
    from tfrio._core.disk import Source

Part = TypeVar("Part", bound=tuple[Any, ...])
_AHEAD_BYTES = 16 << 20


def fetched(source: Source | None, parts: Iterator[Part]) -> Generator[Part, None, None]:
    """Yield each part, which starts with its range of bytes, once those are in memory.

    No thread is started while the file proves to be cached. Errors are left for its readers.
    """
    file = None
    if source is not None and isinstance(source[0], bytes):
        with contextlib.suppress(OSError):
            file = io.FileIO(source[0])
    if file is None:
        yield from parts
        return
    with file:  # not an ExitStack, which fails if this is closed as the program ends
        for part in parts:
            if is_on_disk(file.fileno(), part[1] - 1):
                yield from _behind_a_thread(file, itertools.chain([part], parts))
            else:
                yield part


def _behind_a_thread(file: io.FileIO, parts: Iterator[Part]) -> Iterator[Part]:
    pending: collections.deque[tuple[Part, Work[None]]] = collections.deque()
    with Threads(1) as thread:
        for part in itertools.chain(parts, [None]):
            if part is not None:
                pending.append((part, thread.submit(_fetch, file, part[0], part[1])))
            while pending and (part is None or part[0] - pending[0][0][0] >= _AHEAD_BYTES):
                ready, work = pending.popleft()
                with contextlib.suppress(TfrioError):  # in a forked child, which has no thread
                    work.exception()
                yield ready


def _fetch(file: io.FileIO, start: int, end: int) -> None:
    if sys.platform == "linux":  # with no copy
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        with io.FileIO(os.devnull, "w") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), start, end - start)
    else:
        for offset in range(start, end, 1 << 20):
            os.pread(file.fileno(), 1 << 20, offset)
