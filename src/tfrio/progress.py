"""Report long work: in the log, and with a bar on standard error once it has taken a while."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tfrio.system import ProcessLock

_DELAY = 0.5
_INTERVAL = 0.1
# One bar is drawn at a time, since two would overwrite each other.
_DRAWN: weakref.WeakValueDictionary[str, Progress] = weakref.WeakValueDictionary()


def readable_size(size: float) -> str:
    """Format a number of bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


class Progress:
    """Counts steps out of a total, if there is one, with the records and bytes so far."""

    is_transient = False  # whether the bar is erased at the end

    def __init__(self, show: bool | None, verb: str, total: int | None = None) -> None:
        is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        self._show = (is_terminal or "ipykernel" in sys.modules) if show is None else show
        self._verb, self._total = verb, total
        self._steps = self._records = self._bytes = 0
        self._start = time.monotonic()
        self._due = self._start + (0 if show else _DELAY)
        self._bar: Any = None
        self._lock = ProcessLock()

    def __str__(self) -> str:
        rate = readable_size(self._bytes / max(time.monotonic() - self._start, 1e-6))
        records = f"{self._records:,} records, " if self._records or not self._bytes else ""
        return f"{records}{readable_size(self._bytes)}, {rate}/s"

    def advance(self, steps: int, records: int, nbytes: int) -> None:
        """Add to the counts, from any thread."""
        with self._lock:
            self._steps += steps
            self._records += records
            self._bytes += nbytes
            if self._show and time.monotonic() >= self._due:
                self._draw()
                self._due = time.monotonic() + _INTERVAL

    def _draw(self) -> None:
        if self._bar is None:
            if _DRAWN.setdefault("bar", self) is not self:
                return
            from rich import console, progress

            # No thread and no redirection: the user's code may fork, or print.
            self._bar = progress.Progress(
                progress.TextColumn("{task.fields[verb]}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                "{task.description}",
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=self.is_transient,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=self._total, verb=self._verb)
            self._bar.start()
        self._bar.update(0, completed=self._steps, description=str(self), refresh=True)

    def close(self) -> None:
        """Leave the bar showing the final counts."""
        with self._lock:
            if self._bar is not None:
                self._draw()
                self._bar.stop()
                del _DRAWN["bar"]
            self._bar, self._show = None, False


@contextlib.contextmanager
def long_work(what: str, total_bytes: int | None = None) -> Iterator[Callable[[int, int], None]]:
    """Log work that the user did not ask for by name, and show its progress at a terminal.

    Yields a function that any thread may call with the records and bytes that it has just done.
    """
    import logging
    import multiprocessing

    log = logging.getLogger("tfrio")
    # A loader's workers and a job's ranks share one terminal.
    is_first = multiprocessing.parent_process() is None and os.environ.get("LOCAL_RANK", "0") == "0"
    log.info("%s", what)
    with contextlib.closing(Progress(None if is_first else False, what, total_bytes)) as bar:
        bar.is_transient = True
        yield lambda records, nbytes: bar.advance(nbytes, records, nbytes)
    log.info("%s: done, %s", what, str(bar))
