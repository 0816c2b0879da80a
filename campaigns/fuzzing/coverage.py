"""Which lines of the core the corpora reach: replays them on a build that counts, and asks gcov."""

import collections
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import building

# Cython puts this before the C that it makes of each line.
MARKER = re.compile(r'\s*/\* "(.+?)":(\d+)$')


def _reached(notes: Path) -> dict[tuple[str, int], bool]:
    gcov = [building.require("gcov", "gcc"), "--json-format", "--stdout", notes]
    report = json.loads(subprocess.run(gcov, capture_output=True, check=True).stdout)
    (file,) = (file for file in report["files"] if file["file"].endswith(".c"))
    counts = {
        line["line_number"]: line["count"]
        for line in file["lines"]
        if line.get("function_name", "").startswith(("__pyx_f_5tfrio", "__pyx_pf_5tfrio"))
    }
    reached, place = {}, None
    for number, text in enumerate((building.ROOT / file["file"]).read_text().splitlines(), 1):
        if marker := MARKER.match(text):
            place = Path(marker[1]).name, int(marker[2])
        elif place and number in counts:
            # Its first statement alone, as the last ones may belong to the enclosing block.
            reached[place] = reached.get(place, False) or counts[number] > 0
            place = None
    return reached


def report(corpora: Path) -> None:
    if not corpora.is_dir():
        sys.exit("there are no corpora to replay; run without --coverage first")
    library = building.build("coverage", building.require("gcc", "gcc"), ["-O0", "--coverage"])
    for stale in library.parent.rglob("*.gcda"):
        stale.unlink()
    paths = os.pathsep.join(map(str, [library, building.ROOT / "tests", Path(__file__).parents[1]]))
    replay = [sys.executable, "-m", "fuzzing.coverage", corpora]
    subprocess.run(replay, env=os.environ | {"PYTHONPATH": paths}, check=True)
    files = collections.defaultdict(dict)
    for notes in library.parent.rglob("*.gcno"):
        for (name, line), hit in _reached(notes).items():
            files[name][line] = files[name].get(line, False) or hit
    for name, lines in sorted(files.items()):
        missed = sorted(line for line, hit in lines.items() if not hit)
        print(f"{name}: {len(lines) - len(missed)} of {len(lines)} lines; not", *missed)


if __name__ == "__main__":
    for corpus in Path(sys.argv[1]).iterdir():
        if corpus.name == "vectors":  # not Python
            continue
        target = importlib.import_module(f"fuzzing.{corpus.name}")
        for path in corpus.iterdir():
            target.check(path.read_bytes())
