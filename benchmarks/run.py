"""Runs tfrio beside its peers, and prints the ratios. docs/benchmarks.md has the method."""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from harness import ROWS, Bench


def tenfold(bench, run):
    times = []
    for scale, rounds in ((bench.scale, max(bench.rounds, 3)), (10 * bench.scale, bench.rounds)):
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            alone = Bench(Path(folder), scale, rounds, alone=True)
            run(alone)
        times.append(alone.own_times)
    for title, small in times[0].items():
        large = times[1][title]
        bench.report(
            title, f"{large:.2f} s, {large / small:.1f}x {small:.3f} s", large / small, most=12
        )


def main():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    importlib.import_module("servers").stay_offline()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for module in ("writing", "reading", "producing", "limits"):
        importlib.import_module(module)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {' '.join(ROWS)}")
    parser.add_argument("--scale", type=float, default=1, help="times the usual size")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each side")
    parser.add_argument(
        "--tenfold", action="store_true", help="compare ten times the size with one"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {' '.join(unknown)}")

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        bench = Bench(Path(folder), arguments.scale, arguments.rounds)
        for name in arguments.rows or ROWS:
            if not arguments.tenfold:
                ROWS[name](bench)
            elif ROWS[name].__module__ != "limits" and name != "new_process":
                tenfold(bench, ROWS[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=1))


if __name__ == "__main__":
    main()
