"""Long work that starts by itself is logged, and shows a bar at a terminal."""

import io
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tfrio import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _no_delay(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("LOCAL_RANK", raising=False)


def test_the_log_has_the_start_and_the_counts_of_all_threads(caplog):
    caplog.set_level(logging.INFO, "tfrio")
    with progress.long_work("Indexing 100%", 4000) as advance, ThreadPoolExecutor(4) as pool:
        list(pool.map(advance, [3] * 400, [10] * 400))
    start, end = caplog.records
    assert (start.name, start.levelname, start.message) == ("tfrio", "INFO", "Indexing 100%")
    assert end.message.startswith("Indexing 100%: done, 1,200 records, 4.0 kB, ")


@pytest.mark.parametrize(
    ("stream", "rank", "is_shown"),
    [(Terminal, "0", True), (Terminal, "1", False), (io.StringIO, "0", False)],
)
def test_only_the_first_rank_draws_and_only_at_a_terminal(stream, rank, is_shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("LOCAL_RANK", rank)
    with progress.long_work("Indexing {split}[b].tfrecord", 100) as advance:
        advance(7, 100)
    assert bool(text := sys.stderr.getvalue()) == is_shown
    assert ("Indexing {split}[b].tfrecord" in text and "7 records" in text) == is_shown


def test_one_bar_is_drawn_at_a_time(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with progress.long_work("Outer") as outer:
        outer(1, 1)
        with progress.long_work("Inner") as inner:
            inner(1, 1)
    with progress.long_work("Later") as later:
        later(1, 1)
    drawn = [word for word in ("Outer", "Inner", "Later") if word in sys.stderr.getvalue()]
    assert drawn == ["Outer", "Later"]
