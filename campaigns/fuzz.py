"""Coverage-guided fuzzing of the core, under AddressSanitizer and UBSan.

Each target in fuzzing/ has `seeds()` and `check(data)`. Corpora, logs and failing inputs stay in
build/fuzz/, so a run carries on from the last.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import building
import vectors
from fuzzing import coverage

# Each target's share of the time.
TARGETS = {
    "framing": 2,
    "ranges": 3,
    "examples": 3,
    "typed": 5,
    "vectors": 3,
    "columns": 3,
    "tensors": 1,
    "encoder": 2,
    "tokenizer": 1,
    "strings": 1,
    "blocks": 2,
    "where": 1,
    "tfds": 2,
    "steps": 3,
    "disk": 2,
    "plans": 4,
}
FOLDER = building.ROOT / "build/fuzz"


def fuzz(name: str, seconds: int, seed: int, environment: dict[str, str]) -> tuple[bool, str]:
    """Whether the target held, and libFuzzer's output."""
    corpus = FOLDER / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "fuzzing", name, str(corpus)]
    if name == "vectors":  # plain C, with a runtime of its own
        command, environment = [str(FOLDER / name), str(corpus)], dict(os.environ)
        flags = ["-O1", "-DFUZZ", *building.SANITIZERS, "-fsanitize=fuzzer"]
        subprocess.run(["clang", *flags, *vectors.SOURCE, "-o", command[0]], check=True)
    command += [f"-max_total_time={seconds}", f"-seed={seed}", "-max_len=2048", "-timeout=20"]
    command += ["-malloc_limit_mb=1024"]
    command += [f"-artifact_prefix={FOLDER}/{name}-"]
    log = FOLDER / f"{name}.log"
    with log.open("w") as output:
        status = subprocess.run(
            command, cwd=Path(__file__).parent, env=environment, stdout=output, stderr=output
        ).returncode
    return status == 0, log.read_text(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="for all the targets together")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--coverage", action="store_true", help="only report what was reached")
    options = parser.parse_args()
    if options.coverage:
        coverage.report(FOLDER / "corpus")
        return 0
    atheris = importlib.util.find_spec("atheris")
    if atheris is None or atheris.origin is None:
        sys.exit("atheris was not found; pip install atheris")
    flags = ["-O1", *building.SANITIZERS, "-fsanitize=fuzzer-no-link"]
    flags.append(
        f"-fsanitize-ignorelist={Path(__file__).resolve().parent}/fuzzing/generated.ignore"
    )
    library = building.build("fuzz", building.require("clang", "clang"), flags)
    runtime = Path(atheris.origin).parent.parent / "asan_with_fuzzer.so"
    environment = building.sanitized(library, str(runtime))

    failed = False
    share = 60 * options.minutes / sum(TARGETS[name] for name in options.targets)
    for name in options.targets:
        seconds = max(round(share * TARGETS[name]), 1)
        held, log = fuzz(name, seconds, options.seed, environment)
        if held:
            runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", log)[0]
            print(f"{name}: {int(runs):,} executions in {seconds} s, {edges} edges", flush=True)
        else:
            failed = True
            lines = [line for line in log.splitlines() if not re.match(r"#\d| +#\d\d", line)]
            print(f"{name}: FAILED", *lines[-60:], sep="\n", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
