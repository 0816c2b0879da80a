"""Runs tfrio beside its peers, and prints the ratios. docs/benchmarks.md has the method."""

import argparse
import importlib
import json
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ROWS, Bench

# These are not timed by size, so --tenfold leaves them out.
NOT_TIMED = "new_process", "gil", "memory_of_episodes", "many_cores"


def tenfold(bench, run):
    """Runs a row at both sizes, in two threads that take turns, since the machine's pace drifts."""
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    def at_size(index):
        mine, other = turns[index], turns[1 - index]
        mine.acquire()
        try:
            with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
                alone = Bench(Path(folder), bench.scale * 10**index, bench.rounds, alone=True)
                alone.take_turns = lambda: (other.release(), mine.acquire())
                run(alone)
            return alone.own_times
        finally:
            other.release(1000)  # so that it never waits again

    with ThreadPoolExecutor(2) as pool:
        times = list(pool.map(at_size, range(2)))
    for title, small in times[0].items():
        large = times[1][title]
        bench.report(
            title, f"{large:.2f} s, {large / small:.1f}x {small:.3f} s", large / small, most=12
        )


def main():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    importlib.import_module("servers").stay_offline()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for module in (
        "writing",
        "reading",
        "shapes",
        "overhead",
        "training",
        "episodes",
        "cores",
        "disk",
        "looking",
        "remote",
        "sets",
        "producing",
        "neighbours",
        "limits",
    ):
        importlib.import_module(module)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {' '.join(ROWS)}")
    parser.add_argument("--scale", type=float, default=1, help="times the usual size")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side")
    parser.add_argument(
        "--tenfold", action="store_true", help="compare ten times the size with one"
    )
    parser.add_argument("--alone", action="store_true", help="time only tfrio, to compare versions")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {' '.join(unknown)}")

    bench = Bench(Path(), arguments.scale, arguments.rounds, arguments.alone)
    for name in arguments.rows or ROWS:
        is_timed = ROWS[name].__module__ != "limits" and name not in NOT_TIMED
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"], bench.folder = folder, Path(folder)
            if arguments.tenfold and is_timed:
                tenfold(bench, ROWS[name])
            elif is_timed or not (arguments.tenfold or arguments.alone):
                ROWS[name](bench)
        while bench.alone and bench.own_times:
            title, seconds = bench.own_times.popitem()
            bench.report(title, f"{seconds:.3f} s", seconds)
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=1))


if __name__ == "__main__":
    main()
