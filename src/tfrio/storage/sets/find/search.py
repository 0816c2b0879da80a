"""Turn a file, a set's name, a folder, a glob or a list of those into files and their manifests.

A search lists the data, then reads `_tfrio/`, and then lists the data again. If it saw no intent
and the two listings agree, no commit came between them, so the files are those of one write.
"""

from __future__ import annotations

import collections
import fnmatch
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from tfrio.errors import CorruptRecordError, TfrioError, warn
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.find import checks, classify, expand, numbering
from tfrio.storage.sets.find.catalog import Catalogs, Entry, in_order
from tfrio.storage.sets.find.expand import Listing, Snapshot, at_once
from tfrio.storage.sets.listings import Folder, link_targets, split, stat_or_denial
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.ownership import note_opened
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, has_pattern, is_open_file, natural_key
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import Shard

_ATTEMPTS = 4


class Found(NamedTuple):
    """The files to read, and for each the manifest that lists it, if one does."""

    files: list[RecordFile]
    manifests: list[Manifest | None]
    missing: list[CorruptRecordError]  # shards that their set should have
    notes: list[tuple[str, str]]  # a file that is left out, and why
    partitions: list[hive.Partition]  # for each file, the Hive folders that give it columns

    def warn(self) -> None:
        """Give the notes as warnings: the first ten, and a count of the rest."""
        for path, note in self.notes[:10]:
            warn(f"{path}: {note}")
        if self.notes[10:]:
            warn(f"there are warnings for {len(self.notes) - 10} more files: see tfrio.verify")


def as_list(paths: Any) -> list[Any]:
    """Return one path, or several, as a list."""
    if isinstance(paths, Mapping):
        raise TypeError(
            "expected a path or a list of paths, got a mapping, whose values (such as weights) "
            "would be ignored; to read each file once, pass a list"
        )
    if isinstance(paths, set | frozenset):  # whose own order differs from process to process
        paths = sorted(paths, key=lambda path: natural_key(str(path)))
    single = isinstance(paths, str | bytes | os.PathLike | Location) or is_open_file(paths, "read")
    listed = [paths] if single or not isinstance(paths, Iterable) else list(paths)
    if not listed:
        raise ValueError("the list of paths is empty")
    return listed


def discover(
    paths: Any,
    use_manifests: bool,
    storage_options: Mapping[str, Any] | None,
    *,
    tables: bool = False,
    as_one: bool = True,
) -> Found:
    """Find the data files. Only those whose names leave it open whether they are data are opened.

    Args:
        use_manifests: False also accepts a set with missing shards.
        tables: Look for the tables and arrays that `convert` reads, and not for records.
        as_one: Raise unless the files are one dataset. False suits a caller that takes each alone.
    """
    locate = Locator(storage_options)
    places = [
        OpenFile(path) if is_open_file(path, "read") else expand.unescaped(locate(path))
        for path in as_list(paths)
    ]
    opened = {place: place.measure() for place in places if isinstance(place, OpenFile)}

    def stat(place: Location | OpenFile) -> Stat | OSError | None:
        return opened[place] if isinstance(place, OpenFile) else stat_or_denial(place)

    for attempts_left in reversed(range(_ATTEMPTS)):
        search = _Search(use_manifests, tables, as_one)
        try:
            search.run(places, at_once(places, stat, places))
        except (TfrioError, FileNotFoundError):
            is_same = all(each.take().files == each.files for each in search.snapshots)
            if not attempts_left or (is_same and not search.manifests_changed()):
                raise
            continue
        if attempts_left and search.manifests_changed():
            continue
        # At last, put up with a folder that keeps growing. A replaced file fails when it is read.
        stale = next((s for s in search.snapshots if s.is_stale(attempts_left > 0)), None)
        if stale is None:
            files, manifests, *_ = search.found
            note_opened(dict(zip(map(id, manifests), files)).values())
            return search.found
    assert stale is not None
    raise TfrioError(
        f"the files in {next(iter(stale.used)).location} keep changing, so they may be part old "
        "and part new; wait until the write that is being committed has ended"
    )


def _partition_of(file: RecordFile, skipped: Collection[str]) -> hive.Partition:
    """Parse the Hive folders on a file's path, but for those with the `skipped` names."""
    if not isinstance(file.location, Location) or "=" not in unquote(file.location.path):
        return {}
    folder = split(file.location)[0]
    path = folder.location.path if folder.query is None else unquote(folder.location.path)
    return hive.values_of("/".join(part for part in hive.path_parts(path) if part not in skipped))


class _Search:
    """One attempt at finding the files."""

    def __init__(self, use_manifests: bool, tables: bool, as_one: bool) -> None:
        self.found = Found([], [], [], [], [])
        self.snapshots: list[Snapshot] = []
        self._use_manifests, self._tables, self._as_one = use_manifests, tables, as_one
        self._catalogs = Catalogs(use_manifests)
        self._named: dict[Folder, dict[str, Entry]] = {}  # the files that the paths name one by one
        self._appended: dict[Folder, list[str]] = {}  # shards beside them that no manifest lists

    def manifests_changed(self) -> bool:
        """Return whether a commit ended while its manifest was being looked for."""
        return any(catalog.is_stale() for catalog in self._catalogs.values())

    def run(self, places: list[Location | OpenFile], stats: list[Stat | OSError | None]) -> None:
        """List all the data before any metadata, so that a concurrent commit is detected."""
        steps: list[Callable[[], object]] = []
        named: expand.Files = {}
        for place, stat in zip(places, stats):
            if isinstance(place, OpenFile):
                assert isinstance(stat, Stat)
                steps.append(functools.partial(self._add, [Entry(RecordFile(place, stat))]))
            elif not isinstance(stat, Stat):
                steps.append(self._plan_absent(place, stat))
            elif stat.is_folder:
                listed = self._snapshot(expand.folder, place)
                steps.append(functools.partial(self._add_folder, place, listed))
            else:
                folder, name = split(place)
                named.setdefault(folder, {})[name] = stat
                steps.append(functools.partial(self._add_file, place))
        at_once([f.location for f in named], lambda f: self._attach_named(f, named[f]), named)
        for step in steps:
            step()
        if len(places) > 1:
            self._add_differing_folders()

    def _add_differing_folders(self) -> None:
        """Make a column of each Hive folder that the paths spell out, if the files differ in it."""
        spelled = [_partition_of(file, ()) for file in self.found.files]
        pairs = {pair for values in spelled for pair in values.items()}
        counts = collections.Counter(name for name, _ in pairs)
        for number, (values, manifest) in enumerate(zip(spelled, self.found.manifests)):
            known, own = self.found.partitions[number], manifest.partition_by if manifest else ()
            kept = (n for n in values if n in known or (counts[n] > 1 and n not in own))
            self.found.partitions[number] = {name: values[name] for name in kept}

    def _snapshot(self, take: Callable[..., Listing], *arguments: object) -> Snapshot:
        self.snapshots.append(Snapshot(functools.partial(take, *arguments)))
        return self.snapshots[-1]

    def _attach(self, folder: Folder, stats: Mapping[str, Stat]) -> dict[str, Entry]:
        if self._tables:
            return {name: Entry(RecordFile(folder / name, stat)) for name, stat in stats.items()}
        return self._catalogs.attach(folder, stats)

    def _accept(
        self,
        folder: Folder,
        data: Mapping[str, Entry],
        sets: Collection[str] | None,
        snapshot: Snapshot | None = None,
    ) -> None:
        """Raise if these files or sets are being committed, and watch the files for changes."""
        if not self._tables:
            self._catalogs.refuse_during_commit(folder, sets, data)
        for entry in data.values():
            if entry.file.stat.size < 0:
                raise OSError(f"{entry.file.name}: the server does not say how large the file is")
        if snapshot is not None:
            snapshot.used[folder] = {name: entry.file.stat for name, entry in data.items()}

    def _add(self, entries: Iterable[Entry], given: str | None = None) -> None:
        """Add files to the result. Hive folders that the `given` path lacks become columns."""
        spelled = set(hive.path_parts(given or ""))
        for file, manifest, *_ in entries:
            values = {} if given is None else _partition_of(file, spelled)
            self.found.files.append(file)
            self.found.manifests.append(manifest)
            self.found.partitions.append(values)

    def _report_missing(self, folder: Folder, set_name: str, shard: str) -> None:
        path, problem = str(folder / shard), f"is missing from the set {set_name!r}"
        way_out = "list the files" if self._tables else "pass manifest=False"
        message = f"{path} {problem}; {way_out} to read the shards that are there"
        if "=" in path.removeprefix(str(folder)) or hive.is_partition(folder.location.name):
            message += ", or drop its partition with tfrio.delete(path, where=...)"
        self.found.missing.append(CorruptRecordError(message, path, 0, 0).stating(f"it {problem}"))

    def _check(
        self, folder: Folder, data: Mapping[str, Entry], pattern: str | None, seen: Collection[str]
    ) -> None:
        """Check one folder's data, and report missing shards that the pattern would match."""
        # In a Hive folder that the pattern matched, every file is wanted whatever its name.
        names = pattern if pattern and fnmatch.filter(data, pattern) else "*"

        def is_wanted(name: str) -> bool:
            return name not in seen and fnmatch.fnmatchcase(name, names)

        numbered = checks.shard_series(folder.location, data)
        if self._as_one:
            checks.check_twins(folder.location, data)
            checks.check_sets(folder.location, data, numbered, self._tables or bool(pattern))
        if self._use_manifests:
            for set_name, shard in checks.missing_shards(data, numbered, is_wanted):
                self._report_missing(folder, set_name, shard)

    # Files and the names of sets

    def _attach_named(self, folder: Folder, stats: Mapping[str, Stat]) -> None:
        self._named[folder] = data = self._attach(folder, stats)
        sets = [n for n, entry in data.items() if entry.manifest and entry.manifest.name == n]
        self._accept(folder, data, sets)
        unlisted = [name for name, entry in data.items() if entry.manifest is None]
        if unlisted and not (self._tables or any(map(naming.append_tag, data))):
            names = expand.neighbours(folder, unlisted, at_any_cost=not self._use_manifests)
            self._appended[folder] = sorted(filter(naming.append_tag, names), key=natural_key)

    def _appended_to(self, folder: Folder, set_name: str, names: Iterable[str]) -> list[str]:
        """Return those names that are appended shards of a set whose manifest is not used."""
        own = filter(naming.ShardNames(set_name).has_appended, names)
        return [name for name in own if self._is_committed(folder, name)]

    def _add_file(self, place: Location) -> None:
        """Add a file, and then the shards appended to it, unless the paths name one of those."""
        folder, name = split(place)
        file, manifest, home, _ = entry = self._named[folder][name]
        self._add([entry._replace(file=RecordFile(place, file.stat, file.expected))])
        if manifest and home and file.expected and manifest.has_grown_or_changed:
            folders, own_name = naming.split_partition(file.expected.name)
            shards = [s for s in manifest.shards if s.name.startswith(folders)][1:]
            named = (e.file.expected for data in self._named.values() for e in data.values())
            if own_name == manifest.name and set(shards).isdisjoint(named):
                self._add(self._listed_shards(home, manifest, shards))
        elif manifest is None and self._appended.get(folder):
            stats = folder.look_up(self._appended_to(folder, name, self._appended[folder]))
            self._add(self._attach(folder, stats).values())

    def _listed_shards(
        self, home: Folder, manifest: Manifest, shards: list[Shard], seen: Snapshot | None = None
    ) -> list[Entry]:
        """Look up shards that a manifest lists, unless they were seen. Report any missing ones."""
        names = [shard.name for shard in shards]
        if not names:
            return []
        if seen is None or not seen.files.get(home, {}).keys() >= set(names):
            seen = self._snapshot(lambda: Listing({home: home.find(names)}))
        stats, data = seen.files[home], {}
        for shard in shards:
            if shard.name in stats:
                file = RecordFile(home / shard.name, stats[shard.name], shard)
                data[shard.name] = Entry(file, manifest, home)
            else:
                self._report_missing(home, manifest.name, shard.name)
        self._accept(home, data, [manifest.name], seen)
        return list(data.values())

    def _plan_absent(self, place: Location, denial: OSError | None) -> Callable[[], None]:
        """List the data of a path that is no file: a set's name, a glob, or a name with a count."""
        place = [place, *link_targets(place)][-1]
        folder, name = split(place)
        spec = numbering.shard_spec(name)
        listed = self._snapshot(expand.set_name, folder, name)
        is_glob = has_pattern(place.path) and folder.query is None
        # A set whose name only looks like a pattern is not searched for twice.
        is_wanted = is_glob and (spec or not listed.files.get(folder))
        matched = self._snapshot(expand.glob, place) if is_wanted else None

        def add() -> None:
            if (
                self._add_set(folder, name, listed)
                or (matched and self._add_glob(place, matched))
                or (spec and self._add_counted(folder, spec, listed))
            ):
                return
            if denial is not None:
                raise denial
            if spec and spec.total:
                first = spec.spellings()[0][0]
                raise FileNotFoundError(f"no such sharded set: {place} would start with {first}")
            what = "no such file:" if self._tables else "no such file, folder or sharded set:"
            what = "no files match" if has_pattern(name) else what
            web = "; a web server cannot be listed" * (has_pattern(name) and not is_glob)
            raise FileNotFoundError(f"{what} {place}{web}")

        return add

    def _add_set(self, folder: Folder, name: str, listed: Snapshot) -> bool:
        if self._tables:
            return False
        if manifest := self._catalogs[folder].manifest_of_set(name):
            return self._add_listed(folder, manifest, listed)
        names = sorted(listed.files.get(folder, ()), key=natural_key)
        shards = sorted(numbering.shards_of(name, names), key=natural_key)
        shards += self._appended_to(folder, name, names)
        return self._add_shards(folder, name, shards, listed)

    def _add_listed(self, folder: Folder, manifest: Manifest, listed: Snapshot) -> bool:
        entries = self._listed_shards(folder, manifest, manifest.shards, listed)
        self._add(entries, folder.location.path)
        return True

    def _add_counted(self, folder: Folder, spec: numbering.ShardSpec, listed: Snapshot) -> bool:
        named = None if self._tables else self._catalogs[folder].manifest_of_set(spec.set_name)
        known = spec.among(shard.name for shard in named.shards) if named else []
        # The count in the names of such a set's shards no longer says which there are.
        has_changed = named is not None and named.has_grown_or_changed
        if named and has_changed and (known or spec.total in (None, named.job.get("shards"))):
            return self._add_listed(folder, named, listed)
        if folder not in listed.files:  # it cannot be listed
            spelled = (names for names in spec.spellings() if folder.look_up(names[:2]))
            wanted = known or next(spelled, [])
            listed = self._snapshot(lambda: Listing({folder: folder.look_up(wanted)}))
        shards = sorted(spec.among(listed.files[folder]), key=natural_key)
        return self._add_shards(folder, spec.set_name, shards, listed)

    def _add_shards(self, folder: Folder, name: str, shards: list[str], listed: Snapshot) -> bool:
        data = self._attach(folder, {shard: listed.files[folder][shard] for shard in shards})
        for _, manifest, home, is_link in data.values():  # its set has a template for a name
            if manifest and manifest.has_grown_or_changed and home == folder and not is_link:
                return self._add_listed(folder, manifest, listed)
        self._accept(folder, data, [name], listed)
        by_name = {shard: Entry(entry.file) for shard, entry in data.items()}
        self._check(folder, by_name, "*", ())
        self._add(data.values())
        return bool(data)

    # Folders and globs

    def _add_glob(self, pattern: Location, listed: Snapshot) -> bool:
        entries = [entry for _, entry in self._data_in(listed, pattern.name)]
        is_wanted = functools.partial(expand.would_match, pattern.path)
        self._add(self._completed(entries, is_wanted), pattern.path)
        return bool(entries) or self._add_mistaken(listed, classify.is_visible)

    def _add_folder(self, place: Location, listed: Snapshot) -> None:
        data = self._data_in(listed, None)
        entries = [entry for _, entry in data]
        if not entries and not self._add_mistaken(listed, classify.format_by_name):
            inner = sorted((each.name for each in listed.subfolders), key=natural_key)
            hint = f"; read one of its folders ({', '.join(inner[:5])}), or several with a glob"
            raise FileNotFoundError(f"{place} holds no data files{hint if inner else ''}")
        if self._as_one and entries:
            checks.check_folder(place, data)
        start = (place / "").path
        self._add(self._completed(entries, lambda path: path.startswith(start)), start)

    def _data_in(self, listed: Snapshot, pattern: str | None) -> list[tuple[str, Entry]]:
        """Choose and check the data files of each folder. Return them by name, in natural order."""
        found: list[tuple[str, Entry]] = []
        folders = sorted(listed.files, key=lambda f: natural_key(f.location.path))
        if self._tables:
            tables = classify.choose_tables({n for stats in listed.files.values() for n in stats})
        else:
            at_once([folder.location for folder in folders], self._catalogs.__getitem__, folders)
        for folder in folders:
            stats = listed.files[folder]
            if self._tables:
                data = self._attach(folder, {n: stat for n, stat in stats.items() if n in tables})
            else:
                data = self._records_in(folder, stats, (pattern or "").startswith("."))
            data = {name: data[name] for name in sorted(data, key=natural_key)}
            self._accept(folder, data, None if pattern is None else [pattern], listed)
            self._check(folder, data, pattern, stats)
            found += data.items()
        checks.check_subfolders([e.file for _, e in found], listed.subfolders, not self._tables)
        return found

    def _records_in(
        self, folder: Folder, stats: Mapping[str, Stat], hidden_too: bool
    ) -> dict[str, Entry]:
        # Looking for the manifests of hidden and JSON files would read every one in the folder.
        likely = {n for n in stats if classify.is_visible(n) and not n.lower().endswith(".json")}
        data = self._attach(folder, {n: s for n, s in stats.items() if hidden_too or n in likely})
        data |= {n: Entry(RecordFile(folder / n, stats[n])) for n in stats.keys() - data.keys()}
        files = {n: e.file for n, e in data.items() if e.manifest or self._is_committed(folder, n)}
        names, notes = classify.choose_records(files, hidden_too)
        self.found.notes.extend(notes)
        return {name: data[name] for name in names}

    def _is_committed(self, folder: Folder, name: str) -> bool:
        """Return False if a file that no manifest lists is from an append that did not commit."""
        tag = naming.append_tag(name) if self._use_manifests else None
        catalogs = [self._catalogs[root] for root, _ in folder.roots()] if tag else []
        if any(tag in catalog.pending_tags for catalog in catalogs):
            return False
        if any(catalog.has_set_of(name) for catalog in catalogs):
            self._catalogs.refuse_during_commit(folder, (), [name])  # a change may be moving it
            note = "its append was never committed, so it is left out"
            self.found.notes.append((str(folder / name), note))
            return False
        return True

    def _add_mistaken(self, listed: Snapshot, is_meant: Callable[[str], object]) -> bool:
        """Add the files that were meant, where none has records, so that reading names them."""
        files = [
            RecordFile(folder / name, stat)
            for folder, stats in listed.files.items()
            for name, stat in stats.items()
            if is_meant(name) and not (naming.append_tag(name) or name.lower().endswith(".json"))
        ]
        self._add(map(Entry, sorted(files, key=lambda file: natural_key(file.name))))
        return bool(files)

    def _completed(self, entries: list[Entry], is_wanted: Callable[[str], bool]) -> list[Entry]:
        """Add the wanted shards that manifests list and the listing lacked, and sort them all."""
        seen = {(id(entry.manifest), entry.file.expected) for entry in entries}
        paths = {entry.file.location for entry in entries}
        for key, (_, manifest, home, _) in {id(e.manifest): e for e in entries}.items():
            if manifest is None or home is None:
                continue
            absent = [s for s in manifest.shards if (key, s) not in seen]
            wanted = [s for s in absent if (p := home / s.name) not in paths and is_wanted(p.path)]
            entries += self._listed_shards(home, manifest, wanted)
        return in_order(entries)
