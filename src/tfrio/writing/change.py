"""`delete` and `compact`: change a set where it is."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TypedDict, Unpack

from tfrio.errors import TfrioError
from tfrio.storage.sets import naming
from tfrio.storage.sets.commit.append import no_manifest
from tfrio.storage.sets.commit.change import ChangeTransaction, Edit
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.find.search import discover
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.ownership import manifests_in
from tfrio.storage.stores.base import Location, parse_size
from tfrio.storage.stores.paths import Locator, path_text, redacted
from tfrio.writing.destination import split_names
from tfrio.writing.editing import Editor
from tfrio.writing.options import Options, parse_options
from tfrio.writing.result import ChangeResult, combined

if TYPE_CHECKING:
    import pyarrow.compute as pc

_SPLIT = "tfrio-each-split"  # stands for `{split}` while a path is matched


class ChangeOptions(TypedDict, total=False):
    """The options that `delete` and `compact` share with `write`."""

    workers: int | None
    fsync: bool | None
    storage_options: Mapping[str, object] | None
    retry_for: float | None
    progress: bool | None


def delete(
    path: str | os.PathLike[str],
    *,
    where: pc.Expression | str | None = None,
    append_id: str | None = None,
    dry_run: bool = False,
    **options: Unpack[ChangeOptions],
) -> ChangeResult:
    """Remove some records from a set and its sidecars, in one commit.

    Only the shards that hold them are rewritten. If the call is interrupted, repeat it.

    Args:
        path: The name that the set was written under, or its folder. With `{split}`, every split.
        where: A pyarrow expression, or text such as "user == 7", of features and sidecar columns.
            A record for which it is null stays. If it names only partition features, no shard is
            read, so their files may be gone already.
        append_id: Remove what that append added, so that the id can be used again. With `where`,
            remove only those of its records that match.
        dry_run: Only report what would change.
        **options: `workers`, `fsync`, `storage_options`, `retry_for` and `progress`, as in `write`.
    """
    if where is None and append_id is None:
        raise ValueError(
            "delete needs where= or append_id= to choose the records; to remove a whole set, "
            "remove its files"
        )
    checked = parse_options(options, ChangeOptions)
    by_where = parse_options({"mode": "replace", "where": where}).where
    by_id = parse_options({"mode": "replace", "append_id": append_id}).append_id
    checked = dataclasses.replace(checked, where=by_where, append_id=by_id)
    return _change(path, checked, lambda editor: editor.remove(editor.choose()), dry_run)


def compact(
    path: str | os.PathLike[str],
    *,
    max_shard_bytes: int | str = "256MB",
    dry_run: bool = False,
    **options: Unpack[ChangeOptions],
) -> ChangeResult:
    """Join small neighbouring shards within each partition, in one commit.

    A partition's records keep their order and their append ids.

    Args:
        path: The name that the set was written under, or its folder. With `{split}`, every split.
        max_shard_bytes: The most that joined shards may take as stored. Larger ones are not cut.
        dry_run: Only report what would change.
        **options: `workers`, `fsync`, `storage_options`, `retry_for` and `progress`, as in `write`.
    """
    limit = parse_size("max_shard_bytes", max_shard_bytes)
    checked = parse_options(options, ChangeOptions)
    return _change(path, checked, lambda editor: editor.join(limit), dry_run)


def _change(
    path: object, options: Options, action: Callable[[Editor], None], dry_run: bool
) -> ChangeResult:
    targets = _find_sets(path_text(path), Locator(options.storage_options))
    outputs = [Output(target, options.fsync) for target in targets.values()]
    results: list[ChangeResult] = []

    def edit(_: object = None) -> Sequence[Edit]:
        olds = [output.manifest or _refuse(output.target) for output in outputs]
        _check_id(options.append_id, olds, outputs[0].target)
        edits = []
        for output, old in zip(outputs, olds):
            action(editor := Editor(output, old, options, dry_run))
            edits.append(editor.finish())
            results.append(_result(output, old, edits[-1], dry_run))
        return edits

    if dry_run:
        for output in outputs:
            if output.intent_file.stat():
                discover(output.target, True, None)  # which says how to finish that commit
            output.manifest = output.load_manifest()
        edit()
    else:
        ChangeTransaction(outputs, None, edit, adds=False).run()
    return combined(results, filter(None, targets))


def _result(output: Output, old: Manifest, edit: Edit, dry_run: bool) -> ChangeResult:
    urls = {shard.name: (output.folder / shard.name).url for shard in edit.manifest.shards}
    removed = [(output.folder / s.name).url for s in old.shards if s.name not in urls]
    rewritten = [urls[name] for name in edit.staged]
    counts = edit.deleted, edit.manifest.records
    return ChangeResult(*counts, list(urls.values()), rewritten, removed, dry_run=dry_run)


def _check_id(append_id: str | None, manifests: Sequence[Manifest], target: Location) -> None:
    """Raise for an id that no set has had. One that was rolled back may be asked for again."""
    known = [append.id for each in manifests for append in (*each.deleted, *each.appends)]
    if append_id is not None and append_id not in known:
        latest = list(dict.fromkeys(a.id for each in manifests for a in each.appends if a.id))[-5:]
        raise ValueError(f"{target} has no append named {append_id!r}; the latest are {latest}")


def _refuse(place: Location) -> NoReturn:
    """Raise for a path with no manifest: the error of `read`, if nothing is there."""
    for listed in filter(None, discover(place, True, None, as_one=False).manifests):
        raise TfrioError(f"{place} is only a part of the set {listed.name!r}; give that set's name")
    raise no_manifest(place)


def _find_sets(path: str, locate: Locator) -> dict[str, Location]:
    """Find the set that a path stands for, or with `{split}` that of each split, by its name."""
    place = locate(naming.fill_path(path, _SPLIT))
    if _SPLIT not in place.path:
        return {"": _set_at(place)}
    # The deepest folder that all splits share lists them: as its entries, or as its manifests.
    inner = place
    while _SPLIT in inner.parent.path:
        inner = inner.parent
    names = [each.name for each in manifests_in(inner.parent)] if inner == place else []
    names += [name for name, stat in inner.parent.list().items() if stat.is_folder]
    pattern = "([^/]+)".join(map(re.escape, inner.name.split(_SPLIT)))
    found, recorded = {}, set()
    for split in sorted(match[1] for name in names if (match := re.fullmatch(pattern, name))):
        filled = place._replace(path=place.path.replace(_SPLIT, split))
        if manifest := _manifest_at(filled):
            found[split] = _set_at(filled)
            recorded.update({split}.intersection(split_names(manifest)))
    if not found:
        raise FileNotFoundError(f"no set with a manifest matches {redacted(path)}")
    # Another set may fit the pattern too, such as a backup.
    return {split: target for split, target in found.items() if split in (recorded or found)}


def _manifest_at(place: Location) -> Manifest | None:
    """Return the manifest of the set with this name, or of one in this folder."""
    stat = place.stat()
    if stat and stat.is_folder:
        return next(manifests_in(place), None)
    return Output(place, False).load_manifest()


def _set_at(place: Location) -> Location:
    """Return the name of the set with this name, or of the one in this folder."""
    stat, output = place.stat(), Output(place, False)
    if not (stat and stat.is_folder):
        return place if output.manifest_file.stat() or output.intent_file.stat() else _refuse(place)
    names = sorted(manifest.name for manifest in manifests_in(place))
    if len(names) == 1:
        return place / names[0]
    inner = (place / name for name, each in place.list().items() if each.is_folder)
    names += [f"{folder.name}/{each.name}" for folder in inner for each in manifests_in(folder)]
    if not names:
        _refuse(place)
    listed = ", ".join(names[:5])
    raise TfrioError(f"name one of the sets in {place} ({listed}), or every split with {{split}}")
