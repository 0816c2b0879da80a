"""`python -m fuzzing TARGET CORPUS [libFuzzer's options]`, started by fuzz.py."""

import importlib
import sys
from pathlib import Path

import atheris

name, corpus = sys.argv[1], Path(sys.argv[2])
# The steps from cells to columns are Python, so there the fuzzer follows Python's branches too.
if name == "columns":
    with atheris.instrument_imports(include=["tfrio.schema", "tfrio.reading"]):
        importlib.import_module("tfrio.reading.read")
        importlib.import_module("tfrio.reading.dataframes")
target = importlib.import_module(f"fuzzing.{name}")
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:]], target.check)
atheris.Fuzz()
