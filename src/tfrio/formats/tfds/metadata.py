"""Read a TFDS folder's JSON files, which cannot be trusted, and the splits that they list."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfrio.errors import TfrioError
from tfrio.storage.documents import Document
from tfrio.storage.sets.manifest import MAX_DOCUMENT_BYTES
from tfrio.storage.sets.naming import is_plain_name
from tfrio.storage.stores.base import Location

INFO, FEATURES, LABELS = "dataset_info.json", "features.json", ".labels.txt"
STEPS = "steps"  # the group that RLDS, the format of episodes, declares as a Dataset
FRAMING_BYTES = 16  # for each record. TFDS mostly leaves them out of a split's size.
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{(\w*)\}")
_BOUND = r"(?:(-?[0-9_.]+)(%|shard)?)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[{_BOUND}(?:(:){_BOUND})?\])?")


class SplitInfo(NamedTuple):
    """The files and record counts of one split."""

    files: list[str]  # from the dataset's folder
    lengths: list[int]  # the records in each file
    num_bytes: int  # 0 if it is not stated


class Slice(NamedTuple):
    """Consecutive records of one split."""

    split: str
    start: int
    stop: int


@contextlib.contextmanager
def understood(source: object) -> Iterator[None]:
    """Turn any failure to parse metadata into one error that names its file."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TfrioError(f"cannot use the TFDS metadata in {source}: {why}") from None


def read_text(location: Location) -> str | None:
    """Read a metadata file. Return None if there is none."""
    stat = location.stat()
    if stat is None or stat.is_folder:
        return None
    with understood(location):
        if stat.size > MAX_DOCUMENT_BYTES:
            raise ValueError(f"it is larger than {MAX_DOCUMENT_BYTES} bytes")
        return location.read().decode()


def read_document(location: Location) -> Document | None:
    """Read a JSON object. Return None if there is no such file."""
    if (text := read_text(location)) is None:
        return None
    with understood(location):
        document = json.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        json.dumps(document, ensure_ascii=False).encode()  # raises for text that is not Unicode
    return document


def is_file_name(name: str) -> bool:
    """Return whether a file in the dataset's folder could have this name."""
    return is_plain_name(name) and len(name.encode()) < 256


def integer(value: object, least: int = 0) -> int:
    """Parse a whole number, which protobuf's JSON gives as text if it has 64 bits."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"{value!r} is not a whole number")
    if not least <= int(value) < 2**62:
        raise ValueError(f"{value!r} is out of range")
    return int(value)


def file_names(template: str, count: int, dataset: str = "", split: str = "") -> list[str]:
    """Expand a `filepathTemplate` into the paths of `count` shards."""
    width = max(len(str(count)), 5)
    fields = {"DATASET": dataset, "SPLIT": split, "FILEFORMAT": "tfrecord"}
    fields["NUM_SHARDS"] = f"{count:0{width}}"

    def filled(match: re.Match[str]) -> str:
        if match[1] is not None and match[1] not in fields:
            raise ValueError(f"the template {template!r} has the unknown field {match[0]}")
        return match[0][0] if match[1] is None else fields[match[1]]

    names = []
    for index in range(count):
        fields["SHARD_INDEX"] = f"{index:0{width}}"
        fields["SHARD_X_OF_Y"] = f"{index:0{width}}-of-{count:0{width}}"
        names.append(_TEMPLATE_FIELD.sub(filled, template))
    return names


def template_of(names: Sequence[str]) -> str | None:
    """Find the `filepathTemplate` for these paths. Return None if TFDS cannot spell them."""
    literal = names[-1].replace("{", "{{").replace("}", "}}")
    index, count = file_names("{SHARD_INDEX} {NUM_SHARDS}", len(names))[-1].split()
    guesses = [literal.replace(f"{index}-of-{count}", "{SHARD_X_OF_Y}")]
    guesses += [
        literal[: match.start()] + "{SHARD_INDEX}" + literal[match.start() + len(index) :]
        for match in re.finditer(f"(?={index})", literal)
    ]
    return next((each for each in guesses if file_names(each, len(names)) == list(names)), None)


def parse_splits(info: Document) -> dict[str, SplitInfo]:
    """Parse the splits of `dataset_info.json`. Call it inside `understood`."""
    formats = [info.get("fileFormat") or "tfrecord", *info.get("alternativeFileFormats", ())]
    if "tfrecord" not in formats:
        raise ValueError(f"the files are in the format {formats[0]!r}, not TFRecord")
    splits = {}
    for entry in info.get("splits", ()):
        name, template = entry["name"], entry.get("filepathTemplate") or _USUAL_TEMPLATE
        if not isinstance(name, str) or name in splits:
            raise ValueError(f"each split needs a name of its own, not {name!r}")
        listed = entry.get("shardLengths", [])
        if not isinstance(listed, list) or (not listed and integer(entry.get("numShards", 0))):
            raise ValueError(f"it does not list the shardLengths of {name!r}")
        if len(template) + len(name) + len(info["name"]) > 1024:
            raise ValueError("the names of the files are too long")
        files = file_names(template, len(listed), info["name"], name)
        if len(set(files)) < len(files):
            raise ValueError(f"the template {template!r} gives all shards one name")
        if files and not all(map(is_file_name, files[0].split("/"))):
            raise ValueError(f"{files[0]!r} is not inside the dataset's folder, or is too long")
        lengths = [integer(length) for length in listed]
        splits[name] = SplitInfo(files, lengths, integer(entry.get("numBytes", 0)))
    return splits


def parse_slices(text: str, splits: Mapping[str, SplitInfo]) -> list[Slice]:
    """Parse a text such as `train[:10%]+test` into ranges of records, by TFDS's rules."""
    slices = []
    for part in map(str.strip, text.split("+")):
        if part == "all":
            slices += [Slice(name, 0, sum(split.lengths)) for name, split in splits.items()]
            continue
        match = _SLICE.fullmatch(part)
        if match is None:
            raise _malformed(text)
        name, low, low_unit, colon, high, high_unit = match.groups()
        if name not in splits:
            listed = ", ".join(map(repr, splits)) or "none"
            raise ValueError(f"there is no split {name!r}; the dataset has {listed}")
        unit, lengths = low_unit or high_unit, splits[name].lengths
        number: Callable[[str], float] = float if unit == "%" else int
        try:
            first, last = (number(bound) if bound else None for bound in (low, high))
        except ValueError:
            raise _malformed(text) from None
        if part != name and (not (low or high) or not (colon or unit == "shard")):
            raise _malformed(text)
        if first is not None and not colon:
            last = first + 1
        count = sum(lengths)
        if unit == "%" and max(abs(first or 0), abs(last or 0)) > 100:
            raise ValueError(f"in {part!r}, a percentage must be from -100 to 100")
        start = 0 if first is None else _position(first, unit, lengths)
        # To TFDS, the shards up to 0 are all of them, which is how `[-1shard]` is the last.
        is_all = unit == "shard" and last == 0
        stop = count if last is None or is_all else _position(last, unit, lengths)
        if max(abs(start), abs(stop)) > count:
            raise ValueError(f"{part!r} does not fit a split of {count} records")
        start, stop = (bound + count * (bound < 0) for bound in (start, stop))
        slices.append(Slice(name, start, max(start, stop)))
    return slices


def _position(bound: float, unit: str | None, lengths: Sequence[int]) -> int:
    """Return the number of the record at a bound. A negative one counts from the end."""
    if unit == "%":
        number = round(bound * sum(lengths) / 100.0)
        return sum(lengths) if bound < 0 and not number else number  # -0 would be the start
    return sum(lengths[: int(bound)]) if unit == "shard" else int(bound)


def _malformed(text: str) -> ValueError:
    return ValueError(
        f"split={text!r} is not a split or a slice of one, such as 'train', 'train[:90%]', "
        "'train[100:200]', 'train[3shard]', 'train+test' or 'all'"
    )
