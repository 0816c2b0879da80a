"""A sample of the crash campaign, and the order in which a commit reaches the disk."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hardening.operations import observed

import tfrio

CAMPAIGN = Path(__file__).parents[2] / "campaigns/crash.py"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the campaign forks its victims")
def test_a_sample_of_the_campaign():
    command = [sys.executable, CAMPAIGN, "--kills", "32", "--share", "0.02"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind in "I/O error", "full disk", "kill at a step", "kill at random: 32":
        assert kind in done.stdout


def recorded(folder, name, **options):
    seen = []
    with observed(folder, seen.append):
        tfrio.write({"id": np.arange(40)}, f"{folder}/{name}", workers=1, **options)
    return [operation for operation in seen if operation.kind not in ("stat", "list", "open")]


def folder_of(path):
    return os.path.dirname(path) or "."


SPLIT = {"split": {"a": 0.5, "b": 0.5}, "sidecar": "id"}
LAYOUTS = {
    "file": ("data.tfrecord", None, {}),
    "new folders": ("new/deep/data.tfrecord", None, {"shards": 2, "sidecar": "id"}),
    "fewer shards": ("data.tfrecord", {"shards": 3, "sidecar": "id"}, {"shards": 2}),
    "no manifest": ("data.tfrecord", {}, {"manifest": False}),
    "splits": ("{split}/data.tfrecord", SPLIT | {"shards": 3}, SPLIT | {"shards": 2}),
}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_depends_on_what_is_not_yet_synced(tmp_path, layout):
    """Follows what a power cut could undo: written bytes, and entries of folders."""
    name, old, new = LAYOUTS[layout]
    if old is not None:
        recorded(tmp_path, name, **old)
    before = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} | {"."}
    operations = recorded(tmp_path, name, mode="overwrite", fsync=True, **new)

    def is_final(path):
        return "_tfrio" not in path or path.endswith(".json")

    unsynced_bytes, unsynced_entries, intents, moved = set(), set(), set(), 0
    for kind, path, target in operations:
        changed = target or path
        if kind == "write":
            unsynced_bytes.add(path)
        elif kind == "fsync":
            unsynced_bytes.discard(path)
            unsynced_entries -= {entry for entry in unsynced_entries if folder_of(entry) == path}
        elif kind == "create" or (kind == "mkdir" and path not in before):
            unsynced_entries.add(path)
            before.add(path)
        elif kind in ("rename", "remove"):
            assert path not in unsynced_bytes
            if changed.endswith(".intent") and kind == "remove":
                assert not list(filter(is_final, unsynced_entries))
            elif changed.endswith(".intent"):
                intents.add(changed)
            elif is_final(changed):
                # The intents, and all that they name, must be there to be found.
                assert len(intents) == len(new.get("split", "1"))
                needed = {*intents, *map(folder_of, intents), path, folder_of(path)}
                assert not unsynced_entries & {p for p in needed if not p.endswith(".tmp")}
                moved += kind == "rename"
            unsynced_entries.discard(path)
            unsynced_entries.add(changed)
    assert moved
    assert not unsynced_bytes
    assert not [path for path in unsynced_entries if is_final(path) or path in intents]


def test_nothing_is_synced_unless_asked(tmp_path):
    kinds = {operation.kind for operation in recorded(tmp_path, "data.tfrecord", shards=2)}
    assert "rename" in kinds
    assert "fsync" not in kinds
