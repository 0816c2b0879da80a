"""Where a write goes, and what its files are called."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import IO, TypeAlias, cast

from tfrio.errors import warn
from tfrio.storage.sets import naming
from tfrio.storage.sets.manifest import Shard
from tfrio.storage.sets.staging import Receipt
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text, redacted
from tfrio.storage.tfrecord.deflate import choose_compression
from tfrio.writing.options import Options

OutputPath: TypeAlias = str | os.PathLike[str] | IO[bytes]


class Destination:
    """The `path` of a writing call, checked against its options before anything is touched.

    Args:
        in_parts: The input is written in parts, so there are shards whatever the options say.

    Attributes:
        file: The user's open file, if that is what `path` is.
        targets: Otherwise, the name of each split's set.
        sharded: Whether the files' names are numbered.
    """

    def __init__(self, path: OutputPath, options: Options, in_parts: bool) -> None:
        self._options = options
        self.sharded = bool(options.shards or options.rolls or in_parts)
        self._splits = list(options.split.fractions) if options.split else [""]
        self.file: OpenFile | None = None
        self.targets: list[Location] = []
        if is_open_file(path, "write"):
            if self.sharded or options.split or options.sidecar or options.mode == "resume":
                raise ValueError(
                    "shards, splits, sidecars and resume need a path, not an open file"
                )
            self.file = OpenFile(cast("IO[bytes]", path))
            # A file object that compresses, such as gzip.open's, has a name that says so too.
            name = "" if hasattr(path, "fileobj") else self.file.name
        else:
            self.targets = self._locate(path_text(path))
            name = self.targets[0].name
        self.compression = choose_compression(options.compression, name)
        if self.targets:
            self._check_names()

    def _locate(self, text: str) -> list[Location]:
        split, locate = self._options.split, Locator(self._options.storage_options)
        if ("{split}" in text) != (split is not None):
            raise ValueError(
                f"split= and '{{split}}' in the path go together, but the path is "
                f"{redacted(text)!r} and split is {split!r}; write to a path like "
                "'out/{split}/data.tfrecord'"
            )
        if text.endswith(("/", "\\")):
            raise IsADirectoryError(f"{redacted(text)} is a folder; name a file in it")
        targets = [locate(text.replace("{split}", name)) for name in self._splits]
        if naming.PLACEHOLDER.search(targets[0].parent.path):
            raise ValueError("{shard} and {num_shards} can only be in the name of the file")
        _warn_of_fields(redacted(text))
        return targets

    def _check_names(self) -> None:
        name = self.targets[0].name
        try:
            names = self.shard_names(0, 2 if self.sharded else 1)
        except ValueError as error:
            raise ValueError(f"the path's format is not valid: {error}") from None
        if len(set(names)) < len(names):
            raise ValueError(f"the name {name!r} needs {{shard}}, to tell the shards apart")
        if self._options.sidecar and len(set(map(naming.sidecar_name, names))) < len(names):
            raise ValueError(
                f"with a sidecar, {{shard}} must come before the extension in {name!r}"
            )
        if self._options.shards:
            self.warn_of_order(self._options.shards)

    def shard_names(self, output: int, count: int) -> list[str]:
        """The names of one split's shards, if it has so many."""
        return self._numbered(self.targets[output].name, count)

    def _numbered(self, name: str, count: int) -> list[str]:
        counted = not self._options.rolls
        return naming.ShardNames(name).names(count, sharded=self.sharded, counted=counted)

    def certain_names(self, output: int) -> list[str]:
        """The names that shards will have, as far as that is certain before any is written."""
        if self._options.shards or not self.sharded:
            return self.shard_names(output, self._options.shards or 1)
        first = self.shard_names(output, 1)
        return first if first[0] == self.shard_names(output, 2)[0] else []

    def named(self, output: int, staged: Sequence[Receipt]) -> list[Shard]:
        """One split's staged shards, under their final names."""
        return [
            shard._replace(name=name, sidecar=shard.sidecar and naming.sidecar_name(name))
            for shard, name in zip((r.shard for r in staged), self.shard_names(output, len(staged)))
        ]

    def warn_of_order(self, count: int) -> None:
        """Warn if the sidecars of so many shards would not sort as the shards are numbered."""
        names = self.shard_names(0, count) if self._options.sidecar else []
        for first, second in itertools.pairwise(map(naming.sidecar_name, names)):
            if second < first:
                warn(
                    f"{second} sorts before {first}, so reading the sidecar folder as a whole "
                    "gives its rows in another order than the records; pad the number, as in "
                    "{shard:05d}, or read the sidecars one by one in the order of the shards"
                )
                return


def _warn_of_fields(text: str) -> None:
    if fields := naming.fields_in(naming.PLACEHOLDER.sub("", text.replace("{split}", ""))):
        warn(
            f"{fields[0]} in {text!r} is not filled in, and becomes part of the name; "
            "the fields that a path may hold are {shard}, {num_shards} and {split}"
        )
