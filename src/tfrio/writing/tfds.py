"""Write the metadata that lets TensorFlow Datasets open a folder, for `tfds=`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from tfrio.errors import SchemaError, warn
from tfrio.formats.tfds import metadata
from tfrio.formats.tfds.describe import describe
from tfrio.formats.tfds.metadata import FEATURES, INFO, read_document, read_text, understood
from tfrio.schema.feature import Schema, schema_from_json
from tfrio.storage.documents import Document
from tfrio.storage.sets import naming
from tfrio.storage.sets.find.classify import split_words
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.paths import path_text
from tfrio.writing.destination import Destination, OutputPath
from tfrio.writing.options import Options

_GENERIC_STEMS = ("", "data", "dataset", "examples", "records", "out", "output", "part", "shard")


def _split_of(file_name: str, dataset: str) -> str:
    """Name the split after the file: by a usual word in its name, or else by its whole stem."""
    stem = naming.split_suffix(naming.PLACEHOLDER.sub("", file_name))[0]
    stem = re.sub(r"(?i)[-_.]*(of[-_.]+)?$", "", stem) if "{" in file_name else stem
    stem = re.sub(rf"(?i)^{dataset}([-_.]|$)", "", stem)
    if words := split_words(stem):
        return words[0]
    return "train" if stem.lower() in _GENERIC_STEMS else stem


def _template(prefix: str, names: Sequence[str]) -> str:
    template = metadata.template_of([prefix + name for name in names])
    if template is None:
        raise ValueError(
            f"TFDS cannot find shards with names like {names[-1]!r}: it numbers them from "
            "00000, as a path with no {shard} in it does"
        )
    return template


class TfdsFolder:
    """Checks the options when it is made. Call `prepare` before the commit, and `publish` after.

    Splits that the folder has already, and that are not being written, stay in its metadata.
    """

    def __init__(self, path: OutputPath, options: Options, to: Destination) -> None:
        name = options.tfds
        if not isinstance(name, str) or not re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII):
            raise ValueError(
                f"tfds must be a dataset's name, of letters, digits and underscores, not {name!r}"
            )
        refused = {
            "an open file: it needs a folder": to.file is not None,
            "compression: TFDS reads only plain files": to.compression is not None,
            "partition_by: TFDS has no partitions": bool(options.partition_by),
            "mode='append': TFDS numbers a split's shards in one series": options.mode == "append",
        }
        for what in filter(refused.get, refused):
            raise ValueError(f"tfds= cannot be used with {what}")
        self._name, self._options = name, options
        names = options.split and options.split.fractions
        self._splits = list(names or [_split_of(to.targets[0].name, name)])
        for split in self._splits:
            if split == "all" or not re.fullmatch(r"[\w-]*[^\W_][\w-]*", split):
                raise ValueError(
                    f"TFDS does not allow a split to be named {split!r}; name the file after "
                    "its split, as in 'train.tfrecord'"
                )

        # The dataset's folder is the deepest that does not depend on the split.
        depth = len(re.findall(r"[/\\]+", path_text(path).partition("{split}")[2]))
        self._prefixes = []
        for target in to.targets:
            self._folder, prefix = target.parent, ""
            for _ in range(depth):
                self._folder, prefix = self._folder.parent, f"{self._folder.name}/{prefix}"
            self._prefixes.append(prefix)
        count = options.shards or (2 if to.sharded else 1)
        _template("", to.shard_names(0, count))
        describe(Schema({n: f for n, f in options.schema.items() if f.sequence}))
        self._earlier_info(refuses_same_split=options.mode == "error")
        self._entries: list[Document] = []
        self._files: dict[str, str] = {}

    def _earlier_info(self, refuses_same_split: bool = False) -> Document:
        """Read the folder's present metadata, without the splits that are being written."""
        place = self._folder / INFO
        info = read_document(place) or {}
        with understood(place):
            known = metadata.parse_splits(info)
        replaced = [name for name in known if name in self._splits]
        if replaced and refuses_same_split:
            raise FileExistsError(
                f"{place} already has the split {replaced[0]!r}; to replace it, pass "
                "mode='overwrite'"
            )
        kept = [entry for entry in info.get("splits", ()) if entry["name"] not in replaced]
        if kept and info["name"] != self._name:
            raise FileExistsError(f"{place} describes another dataset, {info['name']!r}")
        return (info if info.get("name") == self._name else {}) | {"splits": kept}

    def prepare(self, manifests: Sequence[Manifest]) -> None:
        """Work out the metadata, and raise if TFDS could not read these sets."""
        schema = schema_from_json(manifests[0].schema)
        if not any(feature.dtype for feature in schema.values()):
            raise SchemaError("TFDS needs to know the records' features; state them in schema=")
        described = describe(schema)
        if nulls := [name for name, feature in schema.items() if feature.nullable]:
            raise SchemaError(
                f"TFDS has no nulls, and would read those in {', '.join(map(repr, nulls))} as "
                "empty values or as the lowest number of their type; fill them in, or state what "
                f"to store for them, as in schema={{{nulls[0]!r}: tfrio.Feature(default=...)}}"
            )
        if others := [entry["name"] for entry in self._earlier_info()["splits"]]:
            labels = {name: read_text(self._folder / name) for name in described.labels}
            if (read_document(self._folder / FEATURES), labels) != described[:2]:
                raise SchemaError(
                    f"the split {others[0]!r} in {self._folder} has other features than these "
                    "records, and TFDS has one description for all; write every split with the "
                    "same schema=, or use a new folder"
                )
        for loss in described.losses:
            warn(loss)
        self._files = described.labels | {FEATURES: _text(described.document)}
        self._entries = []
        for split, prefix, manifest in zip(self._splits, self._prefixes, manifests):
            shards = manifest.shards
            size = sum(shard.size - metadata.FRAMING_BYTES * shard.records for shard in shards)
            entry = {
                "filepathTemplate": _template(prefix, [shard.name for shard in shards]),
                "name": split,
                "numBytes": str(size),
                "shardLengths": [str(shard.records) for shard in shards],
            }
            self._entries.append(entry)

    def publish(self) -> None:
        """Write the metadata. The file that TFDS looks for first comes last."""
        is_version = re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", self._folder.name)
        info = {"version": self._folder.name if is_version else "1.0.0"} | self._earlier_info()
        listed = [*info["splits"], *self._entries]
        info |= {"name": self._name, "fileFormat": "tfrecord", "splits": listed}
        info.pop("alternativeFileFormats", None)
        for name, text in (self._files | {INFO: _text(info)}).items():
            (self._folder / name).write(text.encode(), self._options.fsync)


def _text(document: Document) -> str:
    return json.dumps(document, indent=2, sort_keys=True) + "\n"
