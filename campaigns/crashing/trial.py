"""One scenario in one folder, and what must hold there after any interruption."""

import os
import re
import shutil
import warnings
import zlib
from pathlib import Path

from crashing.scenarios import NEW, OLD

import tfrio


class Broken(Exception):
    """A guarantee does not hold."""


def expect(condition, problem):
    if not condition:
        raise Broken(problem)


def snapshot(folder):
    """Each file's bytes, and None for each folder."""
    return {
        path.relative_to(folder).as_posix(): None if path.is_dir() else path.read_bytes()
        for path in sorted(folder.rglob("*"))
    }


def _comparable(tree):
    """Leave out what a change draws at random: the tag of its new shards, and its commit's id."""
    found = {}
    for name, content in tree.items():
        if name.endswith(".blocks"):  # named after its shard
            name = f"{os.path.dirname(name)}/{zlib.crc32(content)}.blocks"
        found[re.sub("-a[0-9a-f]{16,}-", "-a-", name)] = b"" if name.endswith(".json") else content
    return found


class Trial:
    def __init__(self, scenario, folder: Path, rows):
        self.scenario, self.folder, self.rows = scenario, folder, rows
        self.trees, self.records, self._before = {OLD: {}}, {}, {}
        self.reset()
        for version in [NEW] if scenario.old is None else [OLD, NEW]:
            scenario.write(folder, version, rows)
            self.trees[version] = self._tree()
            self._before = snapshot(folder) if version == OLD else self._before
            self.records[version] = {name: self._records(name) for name in scenario.sets}

    def reset(self):
        """Put back what was there before the job."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.stuck = set()  # empty folders that the system refused to remove
        for name, content in self._before.items():
            path = self.folder / name
            path.mkdir() if content is None else path.write_bytes(content)

    def _tree(self):
        tree = snapshot(self.folder)
        return _comparable(tree) if self.scenario.changes else tree

    def run(self, **options):
        self.scenario.write(self.folder, NEW, self.rows, **options)

    def _records(self, name):
        with warnings.catch_warnings(action="error"):
            return list(tfrio.read(self.folder / name, workers=1).serialized())

    def _reads_as(self, name, spelling):
        try:
            records = self._records(spelling)
        except FileNotFoundError:
            expect(self.scenario.old is None, f"{spelling} has vanished")
            return "absent"
        except tfrio.TfrioError as error:
            # Only an append to several outputs may keep readers out.
            remedy = "append_id" if self.scenario.appends else "mode='resume'"
            remedy = "delete or compact" if self.scenario.changes else remedy
            may_refuse = len(self.scenario.sets) > 1 or not self.scenario.appends
            expect(may_refuse and remedy in str(error), f"reading {spelling} says: {error}")
            return "refused"
        versions = [version for version, sets in self.records.items() if sets[name] == records]
        expect(versions, f"{spelling} reads as {len(records)} records, neither the old nor the new")
        if len(versions) > 1 and self.scenario.changes:  # compaction, which only the files show
            files = _published(self._tree(), "")
            versions = [OLD if files == _published(self.trees[OLD], "") else NEW]
        return {OLD: "old", NEW: "new"}[versions[0]]

    def inspect(self):
        """Check the folder as it was left. Returns what a reader finds."""
        tree = self._tree()
        for name, content in tree.items():
            if "_tfrio" in name:
                expect(".tfrecord" not in name, f"{name} matches a glob for data")
            elif content is not None:
                whole = any(content == known.get(name) for known in self.trees.values())
                expect(whole, f"{name} is not a whole file")
        found = set()
        for name in self.scenario.sets:
            folder = os.path.dirname(name)
            by_name = self._reads_as(name, name)
            found |= {by_name, self._reads_as(name, folder)}
            found.add(self._reads_as(name, os.path.join(folder, self.scenario.glob)))
            if by_name in ("old", "new"):
                wanted = self.trees[OLD if by_name == "old" else NEW]
                files, own = _published(tree, folder), _published(wanted, folder)
                # An append's files are in place before it commits.
                same = own.items() <= files.items() if self.scenario.appends else own == files
                expect(same, f"{name} reads as {by_name}, beside files of the other version")
        expect(len(found - {"refused"}) <= 1, f"readers find a mixture: {sorted(found)}")
        return "refused" if "refused" in found else found.pop()

    def finish(self, found):
        """Resume, and compare with the run that was never interrupted."""
        has_trace = any(self.folder.rglob("*.staged/job"))
        try:
            self.run(**self.scenario.again)
        except tfrio.SchemaError as error:
            # With nothing of the new job there, resume sees another, finished job, and says so.
            excused = found == "old" and not has_trace and "mode='overwrite'" in str(error)
            expect(excused, f"resume says: {error}")
            self.run()
        tree, wanted = self._tree(), self.trees[NEW]
        names = {*tree, *wanted} - self.stuck
        different = sorted(name for name in names if tree.get(name, 0) != wanted.get(name, 0))
        expect(not different, f"after resume, these are stray, missing or wrong: {different}")
        is_right = all(self._records(n) == found for n, found in self.records[NEW].items())
        expect(is_right, "after resume, the records are not the new ones")


def _published(tree, folder):
    return {
        name: content
        for name, content in tree.items()
        if name.startswith(folder) and content is not None and "_tfrio" not in name
    }
