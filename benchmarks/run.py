"""Runs tfrio beside its peers, and prints the ratios. docs/benchmarks.md has the method."""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from harness import ROWS, Bench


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
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {' '.join(unknown)}")

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        bench = Bench(Path(folder), arguments.scale, arguments.rounds)
        for name in arguments.rows or ROWS:
            ROWS[name](bench)
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.results, indent=1))


if __name__ == "__main__":
    main()
