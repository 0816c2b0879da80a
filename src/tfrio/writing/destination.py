"""Check where a write goes, and name its files."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, TypeAlias, cast

import numpy as np

from tfrio.errors import SchemaError, TfrioError, warn
from tfrio.schema.feature import Schema, schema_from_json
from tfrio.schema.merge import merge_stored_schemas
from tfrio.storage.sets import hive, listings, naming
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.ownership import is_being_read, was_exported
from tfrio.storage.sets.staging import Receipt, record_crcs
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, natural_key, path_text, redacted
from tfrio.storage.tfrecord.deflate import choose_compression
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing.options import Options

OutputPath: TypeAlias = str | os.PathLike[str] | IO[bytes]

_USUAL_SPLITS = ("train", "val", "valid", "validation", "dev", "eval", "test", "holdout")


class Destination:
    """The `path` of a writing call, checked against its options before anything is touched.

    Args:
        in_parts: The input is written in parts, so there are shards whatever the options say.

    Attributes:
        file: The user's open file, if that is what `path` is.
        targets: Otherwise, the name of each split's set.
        outputs: Those sets.
        sharded: Whether the files' names are numbered.
    """

    def __init__(self, path: OutputPath, options: Options, in_parts: bool) -> None:
        self._path, self._options, self._started = path, options, time.monotonic()
        self.sharded = bool(options.shards or options.rolls or in_parts)
        self.file: OpenFile | None = None
        self.targets: list[Location] = []
        self.outputs: list[Output] = []
        if is_open_file(path, "write"):
            is_set = self.sharded or options.split or options.sidecar or options.partition_by
            if is_set or options.mode == "resume" or options.joins_set:
                raise ValueError(
                    "shards, splits, sidecars and resume need a path, not an open file, and so do "
                    "partition_by, append and replace"
                )
            self.file = OpenFile(cast("IO[bytes]", path))
            # A file object that compresses, such as gzip.open's, has a name that says so too.
            name = "" if hasattr(path, "fileobj") else self.file.name
        else:
            self.targets = locate_sets(path, options)
            self.outputs = [
                Output(target, options.fsync, self._sidecar_name(split), bool(options.partition_by))
                for target, split in zip(self.targets, _splits(options))
            ]
            for output, original in zip(self.outputs, options.originals):
                output.original = original
            name = self.targets[0].name
        self.compression = choose_compression(options.compression, name)
        if self.targets:
            self._check_names()

    def _sidecar_name(self, split: str) -> str | None:
        name = self._options.sidecar_name
        if name is None:
            return None
        if "{split}" in name and not split:
            raise ValueError(f"the sidecar_name {name!r} has '{{split}}', but there is no split=")
        filled = naming.fill_path(name, split)
        if not naming.is_parquet_path(naming.PLACEHOLDER.sub("0", filled)):
            raise ValueError(
                "sidecar_name must be the path of a Parquet file from its shard's folder, such as "
                f"'ids_{{shard}}.parquet' or 'ids/{{shard}}.parquet.snappy', not {name!r}"
            )
        return filled

    def _check_names(self) -> None:
        name, options = self.targets[0].name, self._options
        count = 2 if self.sharded else 1
        try:
            names = self.shard_names(0, count)
            sidecars = [self._sidecar_names(index, count) for index in range(len(self.outputs))]
        except ValueError as error:
            raise ValueError(f"the path's format is not valid: {error}") from None
        if options.mode == "append" and "{num_shards" in name + (options.sidecar_name or ""):
            raise ValueError(
                "mode='append' renames no shard, so a name cannot hold their number, {num_shards}"
            )
        if len(set(names)) < len(names):
            raise ValueError(f"the name {name!r} needs {{shard}}, to tell the shards apart")
        if options.sidecar_name:
            places = [o.folder / n for o, found in zip(self.outputs, sidecars) for n in found]
            places += [self.outputs[0].folder / n for n in names]
            if len(set(places)) < len(places):
                raise ValueError(
                    f"the sidecar_name {options.sidecar_name!r} gives two files one name; it needs "
                    "{shard} to tell shards apart, and {split} for splits that share a folder"
                )
        elif options.sidecar and len(set(sidecars[0])) < count:
            raise ValueError(
                f"with a sidecar, {{shard}} must come before the extension in {name!r}"
            )
        if options.shards:
            self.warn_of_order(options.shards)

    def shard_names(self, output: int, count: int, tag: str | None = None) -> list[str]:
        """Name one split's shards, if it has so many. `tag` is that of an append."""
        return self._numbered(output, self.outputs[output].names, count, tag)

    def _sidecar_names(self, output: int, count: int, tag: str | None = None) -> list[str]:
        if given := self.outputs[output].sidecar_names:
            return self._numbered(output, given, count, tag)
        return list(map(naming.sidecar_name, self.shard_names(output, count, tag)))

    def _numbered(
        self, output: int, names: naming.ShardNames, count: int, tag: str | None
    ) -> list[str]:
        if tag is None:
            return names.names(count, sharded=self.sharded, counted=not self._options.rolls)
        old = self.outputs[output].manifest
        place = old and naming.set_of(naming.split_partition(old.shards[0].name)[1])
        return names.appended(tag, count, counted=bool(place and place[2]))

    def certain_names(self, output: int) -> list[str]:
        """List the shards' names, as far as they are certain before any is written."""
        if self._options.partition_by:
            return []
        if self._options.shards or not self.sharded:
            return self.shard_names(output, self._options.shards or 1)
        first = self.shard_names(output, 1)
        return first if first[0] == self.shard_names(output, 2)[0] else []

    def refuse_taken_sidecars(self) -> None:
        """Raise early for a file that is in the way of the first sidecar that the user named."""
        for index, output in enumerate(self.outputs):
            if output.sidecar_names and (count := len(self.certain_names(index))):
                output.refuse_taking_sidecars(self._sidecar_names(index, count))

    def refuse_stale_splits(self) -> None:
        """Raise if an overwrite would leave one split of the old data beside the new splits."""
        old = {name for output in self.outputs for name in split_names(output.manifest)}
        self._check_splits(old, lambda sibling: True)

    def refuse_shared_records(self, receipts: Sequence[Sequence[Receipt]]) -> None:
        """Do the same where no manifest names the old splits, by comparing the records."""

        def shares_records(sibling: Output) -> bool:
            with contextlib.closing(record_crcs(sibling.folder / sibling.old[0])) as blocks:
                sample = next(blocks, np.zeros(0))
            is_shared = np.zeros(len(sample), bool)
            for output, staged in zip(self.outputs, receipts):
                for receipt in staged:
                    for crcs in record_crcs(output.staging.folder / receipt.shard.name):
                        is_shared |= np.isin(sample, crcs)
            return bool(2 * is_shared.sum() > len(sample))

        if any(output.old and output.manifest is None for output in self.outputs):
            self._check_splits(_USUAL_SPLITS, shares_records)

    def _check_splits(self, names: Iterable[str], is_stale: Callable[[Output], bool]) -> None:
        """Check the sets with records that have these names as `{split}`, and are not written."""
        split, locate = self._options.split, Locator(self._options.storage_options)
        for name in sorted(set(names).difference(split.fractions)) if split else ():
            sibling = Output(locate(naming.fill_path(path_text(self._path), name)), False)
            with contextlib.suppress(IsADirectoryError):
                if _holds_records(sibling) and is_stale(sibling):
                    raise FileExistsError(
                        f"{sibling.target} is the {name!r} split of the data that this call "
                        "replaces. It would stay, and share records with the new "
                        f"{' and '.join(_splits(self._options))}; delete it, include {name!r} in "
                        "split=, or write to another folder"
                    )

    def refuse_losing_sidecars(
        self, is_stream: bool, schema: Schema | None = None, records: int = 0
    ) -> None:
        """Raise if the input may come from the set that it replaces, but lacks its sidecars.

        That is a stream while the set is being read, or any input once the set has been made into
        a table. Arrays are how a set is usually looked at, so they count only for as many records.

        Args:
            schema: The new features, once they are known.
            records: And the number of new records.
        """
        is_as_long = records == sum(o.manifest.records for o in self.outputs if o.manifest)
        if self._options.sidecar or self._options.drops_sidecars or self._options.joins_set:
            return
        for output in self.outputs:
            stats = listings.look_up(output.folder, output.old if output.old_sidecars() else ())
            columns = output.manifest.job.get("sidecar", ()) if output.manifest else ()
            loses = schema is not None and not all(name in schema for name in columns)
            if (loses and was_exported(stats.values(), is_as_long)) or (
                is_stream and is_being_read(stats.values(), self._started)
            ):
                raise SchemaError(
                    f"{output.target} is being read, and overwriting it this way would delete its "
                    "sidecars, the only copy of their columns. Write the dataset itself, read with "
                    "its manifest; or add the columns of its sidecar(), and name them in sidecar=; "
                    "or pass sidecar=[] to write the records without them"
                )

    def refuse_clashing_sidecars(self, receipts: Sequence[Sequence[Receipt]]) -> None:
        """Raise if the new sidecars' types could not be read together with the set's latest."""
        from tfrio.writing import sidecar

        for output, staged in zip(self.outputs, receipts):
            shards = output.manifest.shards if output.manifest else []
            old = [shard.sidecar for shard in shards if shard.records]
            new = [receipt.shard.sidecar for receipt in staged if receipt.shard.records]
            if old and new:
                stored = output.folder / str(old[-1])
                sidecar.check_joinable(stored, output.staging.folder / str(new[-1]))

    def refuse_erasing(self) -> None:
        """Raise if an input with neither rows nor columns would replace records."""
        for output in self.outputs if self._options.mode != "append" else ():
            if _holds_records(output):
                raise TfrioError(
                    "the input has neither rows nor columns, as when a glob matches nothing, so "
                    f"{output.target} is left as it was. To empty it on purpose, write a table "
                    "that has columns and no rows"
                )

    def named(
        self, output: int, staged: Sequence[Receipt], schema: Schema, tag: str | None
    ) -> tuple[list[Shard], list[Receipt]]:
        """Name one split's staged shards. Return them, and their receipts in the same order.

        Args:
            tag: That of the append, if this is one.
        """
        shards, receipts = [], []
        for folders, found in self._by_folder(staged, schema).items():
            names = self.shard_names(output, len(found), tag)
            sidecars = self._sidecar_names(output, len(found), tag) if self._options.sidecar else []
            for receipt, name, sidecar in itertools.zip_longest(found, names, sidecars):
                sidecar = sidecar and folders + sidecar
                shards.append(receipt.shard._replace(name=folders + name, sidecar=sidecar))
            receipts += found
        return shards, receipts

    def _by_folder(self, staged: Sequence[Receipt], schema: Schema) -> dict[str, list[Receipt]]:
        """Group shards by Hive folder. A set with no records lies in the folder of nulls."""
        if not (names := self._options.partition_by):
            return {"": list(staged)}
        dtypes = [schema[name].dtype if name in schema else None for name in names]
        found: dict[str, list[Receipt]] = {}
        for receipt in [receipt for receipt in staged if receipt.shard.records] or staged[:1]:
            values = receipt.progress or itertools.repeat(None)
            folders = "/".join(map(hive.folder_name, names, values, dtypes)) + "/"
            found.setdefault(folders, []).append(receipt)
        return {folders: found[folders] for folders in sorted(found, key=natural_key)}

    def warn_of_order(self, count: int) -> None:
        """Warn if the sidecars of so many shards would not sort as the shards are numbered."""
        options = self._options
        # Sidecars that the user has named are not in a folder to be read as a whole.
        is_usual = options.sidecar and not options.sidecar_name and not options.joins_set
        for first, second in itertools.pairwise(self._sidecar_names(0, count) if is_usual else []):
            if second < first:
                warn(
                    f"{second} sorts before {first}, so reading the sidecar folder as a whole "
                    "gives its rows in another order than the records; pad the number, as in "
                    "{shard:05d}, or read the sidecars one by one in the order of the shards"
                )
                return


def warn_of_glob(output: Output, old: Manifest) -> bool:
    """Warn if a set is to get its first shard that its usual name or pattern does not match."""
    first = naming.split_partition(old.shards[0].name)[1]
    is_first = not any(naming.append_tag(shard.name) for shard in old.shards)
    if is_new := is_first and (output.names.is_template or first == old.name):
        glob = output.folder / ("*/" * len(old.partition_by) + output.names.glob())
        warn(
            f"an append adds files beside {first}. tfrio reads them all by the set's name, "
            f"but TensorFlow and other programs now need the glob {str(glob)!r}"
        )
    return is_new


def _holds_records(output: Output) -> bool:
    output.survey()
    return bool(output.old) and (output.manifest is None or output.manifest.records > 0)


def split_names(manifest: Manifest | None) -> list[str]:
    """List the splits that a set was made with, its own among them."""
    if manifest is None:
        return []
    if manifest.provenance.splits:
        names = [name for name, _ in manifest.provenance.splits[-1].fractions]
    else:  # up to release 0.2.0, only the options for resuming say
        try:
            names = [name for name, _ in manifest.job["split"][0]]
        except (LookupError, TypeError, ValueError):
            return []
    return list(filter(naming.is_plain_name, names))


def _splits(options: Options) -> list[str]:
    return list(options.split.fractions) if options.split else [""]


def locate_sets(path: object, options: Options) -> list[Location]:
    """Return the name of each split's set."""
    text, split, locate = path_text(path), options.split, Locator(options.storage_options)
    if (naming.fill_path(text, "a") != naming.fill_path(text, "b")) != (split is not None):
        raise ValueError(
            f"split= and '{{split}}' in the path go together, but the path is "
            f"{redacted(text)!r} and split is {split!r}; write to a path like "
            "'out/{split}/data.tfrecord'"
        )
    if text.endswith(("/", "\\")):
        raise IsADirectoryError(f"{redacted(text)} is a folder; name a file in it")
    targets = [locate(naming.fill_path(text, name)) for name in _splits(options)]
    if naming.PLACEHOLDER.search(targets[0].parent.path):
        raise ValueError("{shard} and {num_shards} can only be in the name of the file")
    return targets


def schema_of(manifests: Iterable[Manifest | None]) -> Schema:
    """Merge the schemas of all the splits' sets."""
    return merge_stored_schemas(schema_from_json(each.schema) for each in manifests if each)


def stored_manifests(path: OutputPath, options: Options) -> list[Manifest]:
    """Return the manifests of the sets that a call would append to."""
    if not options.joins_set or is_open_file(path, "write"):
        return []
    outputs = [Output(target, False) for target in locate_sets(path, options)]
    return list(filter(None, (output.live_manifest(may_lack_shards=True) for output in outputs)))


def with_stored_layout(path: OutputPath, options: Options) -> Options:
    """Give `mode="replace"` the set's partitions and sidecar, where they are not stated."""
    if options.mode != "replace" or options.has_stored_layout:
        return options
    layout: dict[str, Any] = {"has_stored_layout": True}
    for old in stored_manifests(path, options)[:1]:
        layout["partition_by"] = options.partition_by or old.partition_by
        if old.shards[0].sidecar and not options.drops_sidecars:
            if not options.sidecar:
                layout["sidecar"] = tuple(old.job.get("sidecar", ()))
                layout["also_features"] = tuple(schema_from_json(old.schema))
            layout["sidecar_name"] = options.sidecar_name or old.job.get("sidecar_name")
    options = dataclasses.replace(options, **layout)
    if not (options.partition_by or options.append_id or options.where is not None):
        raise ValueError(
            "mode='replace' replaces the partitions that it has rows for, and the set has none, or "
            "the path is not its name. Choose the records with where= or append_id=, or pass "
            "mode='overwrite' for them all"
        )
    return options


def stored_schema(path: OutputPath, options: Options) -> Schema:
    """Return the features of those sets, for choosing how to read the input."""
    return schema_of(stored_manifests(path, options))


def originals_of(
    path: OutputPath, options: Options, opened: Iterable[tuple[Location, Manifest]]
) -> tuple[Manifest | None, ...]:
    """Find the input's own sets among those that a call would overwrite, for `Options.originals`.

    Args:
        opened: The folder of each set in the input, and its manifest when it was opened.
    """
    if options.mode not in ("overwrite", "resume", "replace") or is_open_file(path, "write"):
        return ()
    inputs = {_address(folder, manifest.name): manifest for folder, manifest in opened}
    found = tuple(inputs.get(_address(t.parent, t.name)) for t in locate_sets(path, options))
    return found if any(found) else ()


def _address(folder: Location, name: str) -> tuple[object, ...]:
    """Identify a set, through whatever links or spelling it was reached."""
    if folder.store.is_remote:
        return type(getattr(folder.store, "fs", None)), folder.path.strip("/"), name
    return os.path.realpath(folder.path), name
