"""From a file, a set's name, a folder, a glob or a list of those, to files and their manifests.

A search looks at the files, then at `_tfrio/`, and then at the files again. If there was no intent
and the two looks agree, no commit came between them, so the files are those of one write.
"""

from __future__ import annotations

import fnmatch
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from tfrio.errors import TfrioError
from tfrio.storage.sets import hive, listings, naming
from tfrio.storage.sets.find import classify, numbering
from tfrio.storage.sets.find.catalog import Folder, is_refusal, link_targets, split
from tfrio.storage.sets.find.classify import is_data_name as is_data_name
from tfrio.storage.sets.find.findings import Described, Findings, at_once, listed_name
from tfrio.storage.sets.find.findings import Found as Found
from tfrio.storage.sets.listings import Files, Look
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, has_pattern, is_open_file, natural_key
from tfrio.storage.tfrecord.scan import RecordFile

_ATTEMPTS = 4
_MOST_GAPS = 100  # that are named, for one set
_MOST_SHARDS = 10**5  # a larger number in a name is a date or an id


def as_list(paths: Any) -> list[Any]:
    """One path, or several."""
    if isinstance(paths, Mapping):
        raise TypeError(
            "expected a path or a list of paths, got a mapping, whose values (such as weights) "
            "would be ignored; to read each file once, pass a list"
        )
    if isinstance(paths, set | frozenset):  # whose own order differs from process to process
        paths = sorted(paths, key=lambda path: natural_key(str(path)))
    single = isinstance(paths, str | bytes | os.PathLike) or is_open_file(paths, "read")
    listed = [paths] if single or not isinstance(paths, Iterable) else list(paths)
    if not listed:
        raise ValueError("the list of paths is empty")
    return listed


class _Search(Findings):
    """One try at finding the files, for each kind of path."""

    def run(self, places: list[Location | OpenFile], stats: list[Stat | OSError | None]) -> None:
        """Every listing of data comes before the first of `_tfrio/`."""
        steps: list[Callable[[], None]] = []
        named: Files = {}
        described: dict[Folder, dict[str, Described]] = {}
        firsts: list[int] = []  # the files whose name is also that of a set with more shards

        def add_file(location: Location, folder: Folder, name: str) -> None:
            file, manifest = described[folder][name]
            if manifest and manifest.appends and _own_name(file) == manifest.name:
                firsts.append(len(self.found.files))
            self._extend([(RecordFile(location, file.stat, file.expected), manifest)])

        def describe(folder: Folder) -> None:
            described[folder] = self._describe(folder, named[folder])
            sets = [
                n for n, (_, listed) in described[folder].items() if listed and listed.name == n
            ]
            self._settle(folder, described[folder], sets)

        for place, stat in zip(places, stats):
            if isinstance(place, OpenFile):
                assert isinstance(stat, Stat)
                steps.append(functools.partial(self._extend, [(RecordFile(place, stat), None)]))
            elif not isinstance(stat, Stat):
                steps.append(self._plan_absent(place, stat))
            elif stat.is_folder:
                look = self._look(functools.partial(listings.files_in, place))
                steps.append(functools.partial(self._add_folder, place, look))
            else:
                folder, name = split(place)
                named.setdefault(folder, {})[name] = stat
                steps.append(functools.partial(add_file, place, folder, name))
        at_once([folder.location for folder in named], describe, named)
        for step in steps:
            step()
        for index in reversed(firsts):
            self._add_appended(index)

    def _plan_absent(self, location: Location, refusal: OSError | None) -> Callable[[], None]:
        """A path that is no file may be a set's name, a glob, or a name with a count."""
        if not location.store.is_remote:
            location = [location, *link_targets(location)][-1]
        folder, name = split(location)
        spec = numbering.shard_spec(name)
        listed = self._look(functools.partial(listings.relatives, folder, name))
        is_glob = has_pattern(location.path) and folder.query is None
        # A set whose name only looks like a pattern is not searched for twice.
        wanted = is_glob and (spec or not listed.files.get(folder))
        matched = self._look(functools.partial(listings.matches, location)) if wanted else None

        def add() -> None:
            if (
                self._add_set(folder, name, listed)
                or (matched and self._add_glob(location, matched))
                or (spec and self._add_counted(folder, spec, listed))
            ):
                return
            if refusal is not None:
                raise refusal
            if spec and spec.total:
                first = spec.spellings()[0][0]
                raise FileNotFoundError(f"no such sharded set: {location} would start with {first}")
            what = "no files match" if has_pattern(name) else "no such file, folder or sharded set:"
            web = "; a web server cannot be listed" * (has_pattern(name) and not is_glob)
            raise FileNotFoundError(f"{what} {location}{web}")

        return add

    def _add_set(self, folder: Folder, name: str, look: Look) -> bool:
        manifest = self._catalog(folder).manifest_of_set(name)
        if manifest is None:
            listing, names = look.files.get(folder, {}), naming.ShardNames(name)
            shards = names.recognise(listing)
            if shards and not names.is_template:  # a gap does not end the set: it is reported
                places = {n: naming.set_of(n) for n in listing}
                shards += [
                    n for n, p in places.items() if p and p[0] == name and p[1] < _MOST_SHARDS
                ]
            return self._add_shards(folder, name, shards, look)
        wanted = [shard.name for shard in manifest.shards]
        if not look.files.get(folder, {}).keys() >= set(wanted):
            look = self._look(functools.partial(listings.shards_of, folder, wanted))
        described = self._add_listed(folder, manifest, manifest.shards, look)
        self._extend(described, lambda file: hive.values_of(listed_name(file).rpartition("/")[0]))
        return True

    def _add_counted(self, folder: Folder, spec: numbering.ShardSpec, look: Look) -> bool:
        if folder not in look.files:  # it cannot be listed
            manifest = self._catalog(folder).manifest_of_set(spec.set_name)
            known = spec.among(shard.name for shard in manifest.shards) if manifest else []
            spelled = (names for names in spec.spellings() if folder.look_up(names[:2]))
            wanted = known or next(spelled, [])
            look = self._look(lambda: {folder: folder.look_up(wanted)})
        return self._add_shards(folder, spec.set_name, spec.among(look.files[folder]), look)

    def _add_shards(self, folder: Folder, name: str, shards: Iterable[str], look: Look) -> bool:
        stats = {n: look.files[folder][n] for n in sorted(set(shards), key=natural_key)}
        described = self._describe(folder, stats)
        self._settle(folder, described, [name], look)
        self._check_numbers(folder, name, list(stats))
        self._extend(described.values())
        return bool(stats)

    def _check_numbers(self, folder: Folder, name: str, shards: list[str]) -> None:
        writes = {n: files for (s, n), files in numbering.by_write(shards).items() if s == name}
        if len(writes) > 1:
            raise TfrioError(
                f"{folder.location} holds shards of {name!r} from different writes, such as "
                f"{shards[0]}; choose among them with a glob"
            )
        for count, files in writes.items() if self._use_manifests else ():
            self._report(folder, name, numbering.gaps(files, count, len(files) + _MOST_GAPS))

    def _add_mistaken(self, look: Look, is_glob: bool) -> bool:
        files = [
            RecordFile(folder / name, stats[name])
            for folder, stats in look.files.items()
            for name in classify.mistaken(list(stats), is_glob)
            if not naming.append_tag(name)
        ]
        self._extend((file, None) for file in sorted(files, key=lambda f: natural_key(f.name)))
        return bool(files)

    def _add_glob(self, pattern: Location, look: Look) -> bool:
        described: list[Described] = []
        self._open_catalogs(look.files)
        for folder in look.files:
            data = self._data_in(folder, look, pattern.name)
            described += data.values()
            if self._use_manifests:
                self._check_matches(folder, pattern.name, data, look.files[folder])
        patterns = pattern.path, f"{pattern.path}/**/*"  # it may match Hive folders
        self._extend(
            self._in_order(
                described, lambda path: any(hive.glob_matches(p, path) for p in patterns)
            ),
            lambda file: hive.matched_values(pattern.path, _folder_path(file)),
        )
        return bool(described) or self._add_mistaken(look, is_glob=True)

    def _check_matches(
        self, folder: Folder, pattern: str, data: Mapping[str, Described], seen: Collection[str]
    ) -> None:
        """Report the shards that the pattern would match, if they were there."""

        def absent(names: Iterable[str]) -> Iterable[str]:
            return (n for n in names if n not in seen and fnmatch.fnmatchcase(n, pattern))

        own = self._own_manifests(folder, data)
        manifests = {manifest.name: manifest for manifest in own.values()}
        for name, manifest in manifests.items():
            if manifest.version == 1:
                self._report(folder, name, absent(shard.name for shard in manifest.shards))
        earlier = set(manifests)
        unlisted = numbering.without_own_tags([name for name in data if name not in own])
        seen = {*seen, *unlisted}
        for (name, count), shards in numbering.by_write(unlisted).items():
            first, note = str(folder / shards[0]), None
            gaps = absent(numbering.gaps(shards, count, _MOST_SHARDS))
            if count:
                self._report(folder, name, itertools.islice(gaps, _MOST_GAPS))
            elif naming.set_of(shards[0]) != (name, 0, None) or _is_by_task(folder, name):
                continue  # the numbers may be dates
            elif gap := next(iter(gaps), None):
                note = f"the numbers that start here have a gap, so {gap} may be missing"
            if name in earlier:
                note = f"it is from another write of {name!r} than other files, and all are read"
            earlier.add(name)
            self.found.notes.extend([(first, note)] if note else [])

    def _add_folder(self, location: Location, look: Look) -> None:
        folder = Folder(location)
        found = {folder: self._data_in(folder, look, None)}
        if not found[folder]:
            self._open_catalogs(look.files)
            found = {inner: self._data_in(inner, look, None) for inner in look.files.keys() - found}
        described = [pair for data in found.values() for pair in data.values()]
        if not described:
            if self._add_mistaken(look, is_glob=False):
                return
            inner = [n for n, s in location.list().items() if s.is_folder and is_data_name(n)]
            shown = ", ".join(sorted(inner, key=natural_key)[:5])
            hint = f"; it has the folders {shown}" if inner else ""
            raise FileNotFoundError(f"{location} holds no data files{hint}")
        spanning: dict[Folder, set[str]] = {}
        for manifest in {id(m): m for _, m in described if m and m.partition_by}.values():
            spanning.setdefault(self._homes[id(manifest)], set()).add(manifest.name)
        for home, names in spanning.items():
            if len(names) > 1:
                raise _different_sets(home.location, sorted(names))
        for each, data in sorted(found.items(), key=lambda pair: pair[0].location.path):
            self._check_one_set(each, data)
        start = (location / "").path

        def partition_of(file: RecordFile) -> hive.Partition:
            return hive.values_of("/".join(hive.path_parts(_folder_path(file)[len(start) :])))

        self._extend(self._in_order(described, lambda path: path.startswith(start)), partition_of)

    def _check_one_set(self, folder: Folder, data: Mapping[str, Described]) -> None:
        """Raise unless a folder's data is one whole set, or only single files."""
        location, own = folder.location, self._own_manifests(folder, data)
        places = {name: naming.set_of(name) for name in data}
        starts = {place[0] for place in places.values() if place and (place[2] or not place[1])}
        starts = {name for name in starts if not _is_by_task(folder, name)}
        sets: dict[str, list[str]] = {}
        manifests = {}
        for name, place in places.items():
            manifest = own.get(name)
            if manifest is not None and (manifest.name != name or manifest.version > 1):
                sets.setdefault(manifest.name, []).append(name)
                manifests[manifest.name] = manifest
            elif manifest is None and place and place[0] in starts:
                sets.setdefault(place[0], []).append(name)
        others = set(data).difference(*sets.values())
        if len(sets) > 1 or (sets and others):
            raise _different_sets(location, [*sets, *sorted(others)])
        for name, shards in sets.items():
            if name not in manifests:
                self._check_numbers(folder, name, shards)
                continue
            if manifests[name].version == 1:
                self._report(
                    folder, name, (s.name for s in manifests[name].shards if s.name not in data)
                )
            if strays := sorted(set(shards).difference(own)):
                raise TfrioError(
                    f"{location} holds shards of {name!r} from different writes, such as "
                    f"{strays[0]}; read the last write by its name, or choose with a glob"
                )


def _is_by_task(folder: Folder, set_name: str) -> bool:
    """Spark and Hive number the files in a Hive folder after the tasks that had rows for it."""
    return hive.is_partition(folder.location.name) and set_name.startswith("part")


def _own_name(file: RecordFile) -> str:
    return naming.split_partition(listed_name(file))[1]


def _folder_path(file: RecordFile) -> str:
    assert isinstance(file.location, Location)
    return file.location.parent.path


def _different_sets(location: Location, names: Sequence[str]) -> TfrioError:
    return TfrioError(
        f"{location} holds different sets ({', '.join(names[:5])}); read one by its name, as "
        f"in {str(location / names[0])!r}, or merge them with a glob or a list"
    )


def stat_or_refusal(place: Location) -> Stat | OSError | None:
    """A refusal is returned, since it may only mean that the path is the name of a set."""
    try:
        return place.stat()
    except OSError as error:
        if place.store.is_remote and is_refusal(error):
            return error
        raise


def discover(paths: Any, use_manifests: bool, storage_options: Mapping[str, Any] | None) -> Found:
    """Find the files. Only those whose names leave it open whether they are data are opened."""
    locate = Locator(storage_options)
    places = [OpenFile(p) if is_open_file(p, "read") else locate(p) for p in as_list(paths)]
    opened = {place: place.measure() for place in places if isinstance(place, OpenFile)}

    def look(place: Location | OpenFile) -> Stat | OSError | None:
        return opened[place] if isinstance(place, OpenFile) else stat_or_refusal(place)

    for attempts_left in reversed(range(_ATTEMPTS)):
        search = _Search(use_manifests)
        try:
            search.run(places, at_once(places, look, places))
        except (TfrioError, FileNotFoundError):
            is_same = all(each.take() == each.files for each in search.looks)
            if not attempts_left or (is_same and not search.manifests_changed()):
                raise
            continue
        if attempts_left and search.manifests_changed():
            continue
        # At last, put up with a folder that keeps growing. A replaced file fails when it is read.
        stale = next((s for s in search.looks if s.is_stale(attempts_left > 0)), None)
        if stale is None:
            return search.found
    assert stale is not None
    raise TfrioError(
        f"the files in {next(iter(stale.used)).location} keep changing, so they may be part old "
        "and part new; wait until the write that is being committed has ended"
    )
