"""`python -m fuzzing TARGET CORPUS [libFuzzer's options]`, started by fuzz.py."""

import importlib
import sys
from pathlib import Path

import atheris

name, corpus = sys.argv[1], Path(sys.argv[2])
# Where the code under test is Python, the fuzzer follows Python's branches too.
FOLLOWED = {
    "columns": [
        "tfrio.codec.decode",
        "tfrio.reading.decoding.in_memory",
        "tfrio.reading.exports.dataframes",
    ],
    "plans": ["tfrio.writing.write", "tfrio.dataset.read"],
    "blocks": ["tfrio.storage.tfrecord.block_table"],
    "tfds": ["tfrio.dataset.read"],
    "where": ["tfrio.conditions.expressions"],
}
with atheris.instrument_imports(include=["tfrio"]):
    for module in FOLLOWED.get(name, ()):
        importlib.import_module(module)
target = importlib.import_module(f"fuzzing.{name}")
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:]], target.check)
atheris.Fuzz()
