"""Warnings about how files were read, gathered so that a thousand files give one of each kind."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from tfrio.errors import warn

_MOST_NAMES = 3


class Notices:
    """Warnings that are not given yet. Picklable, so that a worker can hand its own back."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}  # the first of each kind
        self._files: dict[str, dict[str, None]] = {}

    def add(self, kind: str, name: str, message: str) -> None:
        """Note a guess about the file `name`."""
        self.messages.setdefault(kind, message)
        self._files.setdefault(kind, {})[name] = None

    def update(self, other: Notices) -> None:
        """Add the warnings about later files."""
        for kind, message in other.messages.items():
            for name in other._files[kind]:
                self.add(kind, name, message)

    def give(self) -> None:
        """Warn once for each kind."""
        for kind, message in self.messages.items():
            others = len(self._files[kind]) - 1
            names = ", ".join(itertools.islice(self._files[kind], 1, 1 + _MOST_NAMES))
            more = f" and {others - _MOST_NAMES:,} more" if others > _MOST_NAMES else ""
            warn(f"{message}. The same goes for {names}{more}" if others else message)


@contextlib.contextmanager
def gathered(notices: Notices | None = None) -> Iterator[Notices]:
    """Use the caller's notices, or else new ones whose warnings are given on leaving."""
    own = Notices()
    yield notices or own
    own.give()
