"""A progress bar on standard error, which appears only once a job has taken a while."""

from __future__ import annotations

import sys
import time
from typing import Any

_DELAY = 0.5
_INTERVAL = 0.1


def _is_interactive() -> bool:
    if "ipykernel" in sys.modules:
        return True
    return sys.stderr is not None and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def readable_size(size: float) -> str:
    """A number of bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


class Progress:
    """Counts steps out of a total, if there is one, with the records and bytes so far."""

    def __init__(self, show: bool | None, verb: str, total: int | None = None) -> None:
        self._show = _is_interactive() if show is None else show
        self._verb, self._total = verb, total
        self._steps = self._records = self._bytes = 0
        self._start = time.monotonic()
        self._due = self._start + (0 if show else _DELAY)
        self._bar: Any = None

    def advance(self, steps: int, records: int, nbytes: int) -> None:
        """Add to the counts."""
        self._steps += steps
        self._records += records
        self._bytes += nbytes
        if self._show and time.monotonic() >= self._due:
            self._draw()
            self._due = time.monotonic() + _INTERVAL

    def _draw(self) -> None:
        if self._bar is None:
            from rich import console, progress

            # No thread and no redirection: the user's code may fork, or print.
            self._bar = progress.Progress(
                self._verb,
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                "{task.description}",
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=self._total)
            self._bar.start()
        rate = readable_size(self._bytes / max(time.monotonic() - self._start, 1e-6))
        text = f"{self._records:,} records, {readable_size(self._bytes)}, {rate}/s"
        self._bar.update(0, completed=self._steps, description=text, refresh=True)

    def close(self) -> None:
        """Leave the bar showing the final counts."""
        if self._bar is not None:
            self._draw()
            self._bar.stop()
        self._bar, self._show = None, False
