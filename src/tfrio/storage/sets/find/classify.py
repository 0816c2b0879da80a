"""Tell data files from the companions that lie beside them, and tell a file's format.

A name can make a file data, so that damage to it is an error. A visible file that holds Examples
is data whatever it is called.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Mapping

from tfrio._core import framing
from tfrio.storage.sets import naming
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord import impostors, inflate
from tfrio.storage.tfrecord.scan import RecordFile

_HEAD_BYTES = 1 << 12
_MOST_REMOTE_HEADS = 16  # for the companions of one kind, since each is a request
_CODECS = "gz|gzip|zz|zlib|z|deflate|snappy|sz|lz4|lzo|lzo_deflate|bz2|xz|zstd?"
_CODEC = re.compile(rf"\.({_CODECS})$")
_EXTENSION = re.compile(r"\.([a-z]\w*?)([-_.][0-9]+(-of-[0-9]+)?)?$")
_FORMATS = {
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec", "tfr", "record", "records"], "tfrecord"),
    **dict.fromkeys(["csv", "tsv", "tab", "psv"], "csv"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["parquet", "parq", "pq"], "parquet"),
    **dict.fromkeys(["npy", "npz"], "numpy"),
}
_MARKER = re.compile(
    r"_[A-Z_]{4,}|_(SUCCESS|committed|started)[._].*|.*_\$folder\$|SUCCESS|DONE|COMPLETED"
    r"|_(tfrio|(common_|spark_)?metadata|temporary|delta_log|logs|_pycache__|_MACOSX)"
    r"|Thumbs\.db|desktop\.ini"
)
_INDEX = re.compile(r".*\.(crc|idx|index|tfindex)", re.I | re.S)
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|(md5|sha\d+)sums)(\.(txt|md|rst))?"
    r"|.*\.(md|rst|pdf|html?|ipynb|py|sh|pbtxt|prototxt|textproto|ya?ml|toml|md5|sha\d+)",
    re.I,
)
_OTHERS = re.compile(
    "txt|log|xml|ini|cfg|conf|config|names|labels|lock|proto|pb|pkl|pickle|h5|xlsx?|docx?|spec"
    "|jpe?g|png|gif|bmp|webp|svg|tiff?|wav|mp3|mp4|zip|tar|tgz"
)
_SPLIT = re.compile(
    r"(?<![a-z])(train|training|test|testing|val|valid|validate|validation|dev|eval|evaluation"
    r"|hold_?out|held_?out)(?:set|data)?(?![a-z])"
)
# What editors, browsers, file managers and people add to the name of a copy.
_COPY = re.compile(
    r"^copy (\([0-9]+\) )?of |[ _-]*\((copy|[0-9]+)\)|~$|\.(tmp|temp|part|partial|(cr)?download)$"
    r"|[ _.-]+(copy|bak|backup|old|orig)[ _-]?[0-9]*(?=\.|$)",
    re.I,
)
_STEM = re.compile(rf"(.+)\.(?:{'|'.join(_FORMATS)})([._].*|)", re.I | re.S)
_DIGITS = re.compile("[0-9]+")
_EXAMPLE_TAGS = (b"\x0a", b"\x12")  # what an Example or a SequenceExample starts with


def extension(name: str) -> str:
    """Return the extension in lower case, without the dot, a shard's number or a compression."""
    match = _EXTENSION.search(_CODEC.sub("", name.lower()))
    return match[1] if match else ""


def format_by_name(name: str) -> str | None:
    """Return the format that an extension stands for. A table may be zipped."""
    return _FORMATS.get(extension(name.lower().removesuffix(".zip")))


def is_visible(name: str) -> bool:
    """Return False for the hidden, marker and index files that lie beside data of any format."""
    return not (name.startswith(".") or _INDEX.fullmatch(name) or _MARKER.fullmatch(name))


def is_companion(name: str) -> bool:
    """Return whether the name is that of something other than records."""
    if found := format_by_name(name):
        return found != "tfrecord"
    is_other = _OTHERS.fullmatch(extension(name)) or _DOCUMENT.fullmatch(name)
    return bool(is_other) or not is_visible(name)


def is_named_like_records(name: str) -> bool:
    """Return whether the name alone makes a file TFRecord data."""
    is_shard = naming.set_of(name) is not None and not name.startswith("_")
    return format_by_name(name) == "tfrecord" or (is_shard and not is_companion(name))


def masked(name: str) -> str:
    """Put 0 in place of each number, so that the shards of one set all have the same name."""
    return _DIGITS.sub("0", name)


def split_words(name: str) -> tuple[str, ...]:
    """Return the words in a name that usually name a split, such as "test" in `mnistTest_3`."""
    return tuple(_SPLIT.findall(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def original_of(name: str) -> tuple[str, bool]:
    """Return the stem that a file shares with its copies, and whether it is named as a copy."""
    packed = re.sub(rf"(?i)\.({_CODECS}|zip)$", "", unmarked := _COPY.sub("", name))
    match = _STEM.fullmatch(packed)
    return match[1] if match else packed, unmarked != name or bool(match and match[2])


def _head(file: RecordFile) -> bytes | None:
    """Read and decompress the first bytes. Return None if that fails."""
    try:
        with file.open() as source:
            head = inflate.read_at(source, 0, max(0, min(file.stat.size, _HEAD_BYTES))).tobytes()
        if inflate.sniff(head):
            return zlib.decompressobj(47).decompress(head, _HEAD_BYTES)  # gzip or zlib
    except (OSError, zlib.error):
        return None
    return head


def _holds_records(head: bytes | None) -> bool:
    return head is not None and framing.find_header(head[:12]) == 0


def _is_text(head: bytes | None) -> bool:
    return bool(head and not re.search(b"[\x00-\x08]", head) and not impostors.known_format(head))


def format_by_content(file: RecordFile) -> str | None:
    """Return the binary format that a file's first bytes prove it to have, if any."""
    head = _head(file) or b""
    if _holds_records(head):
        return "tfrecord"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    is_archive = head.startswith(b"PK\x03\x04")
    member = head[30 : 30 + int.from_bytes(head[26:28], "little")] if is_archive else b""
    return "numpy" if head.startswith(b"\x93NUMPY") or member.endswith(b".npy") else None


def _kind(name: str) -> str:
    """Return what files that were written together share: an extension, or all but the numbers."""
    if _MARKER.fullmatch(name) or (_DOCUMENT.fullmatch(name) and not extension(name)):
        return name
    if extension(name):
        return "." + extension(name)
    return masked(name) if re.search("^_|[0-9]", name) else ""


def _heads(names: list[str], files: Mapping[str, RecordFile]) -> dict[str, bytes | None]:
    """Read the starts of as many files of one kind as it takes to tell whether they are records."""
    first = files[names[0]]
    heads = {names[0]: _head(first)}
    if not _holds_records(heads[names[0]]):
        assert isinstance(first.location, Location)
        rest = names[1 : _MOST_REMOTE_HEADS if first.is_remote else None]
        heads.update(zip(rest, for_each(first.location, lambda name: _head(files[name]), rest)))
    return heads


def choose_records(
    files: Mapping[str, RecordFile], hidden_too: bool
) -> tuple[set[str], list[tuple[str, str]]]:
    """Return the TFRecord files among those of one folder, and notes on some that are left out."""
    hidden = [name for name in files if name.startswith(".") and not hidden_too]
    visible = sorted(files.keys() - hidden)
    data = {name for name in visible if files[name].expected or is_named_like_records(name)}
    samples = {masked(name): name for name in data}.values()
    data_kinds = {_kind(name) for name in samples if not is_companion(name)}
    stems = data | {naming.companion_name(name, "") for name in data if len(data) < len(visible)}
    kinds: dict[str, list[str]] = {}
    for name in visible:
        if name not in data and not _describes_another(name, stems, files[name]):
            kinds.setdefault(_kind(name), []).append(name)
    notes = []
    for kind, names in kinds.items():
        heads = {} if kind in data_kinds else _heads(names, files)
        is_data = kind in data_kinds or any(map(_holds_records, heads.values()))
        for name in names:
            if is_companion(name) or name.startswith("_"):
                if is_data and (head := _head(files[name])) != b"" and not _is_text(head):
                    data.add(name)
            elif not is_data and _is_text(heads.get(name)):
                notes.append((name, "it holds text and not records, and is left out"))
            else:
                data.add(name)  # if it is damaged, reading it will say so
    for name in hidden:
        if not name.endswith(".crc") and _holds_records(_head(files[name])):
            notes.append((name, "it holds records, but is left out as its name starts with a dot"))
    return data, [(files[name].name, note) for name, note in notes]


def _describes_another(name: str, stems: set[str], file: RecordFile) -> bool:
    """Detect the index of a data file, or the spec that TF-Agents stores as records of its own."""
    stem, _, last = name.rpartition(".")
    if last.lower() == "json" or _INDEX.fullmatch(name):
        return stem in stems
    return last == "spec" and bool(stems) and (_head(file) or b"")[12:13] not in _EXAMPLE_TAGS


def choose_tables(names: Collection[str]) -> set[str]:
    """Return the tables and arrays among these names, without documents and metadata."""
    visible = list(filter(is_visible, names))
    plain = [name for name in visible if not (name.startswith("_") or _DOCUMENT.fullmatch(name))]
    main = plain or list(filter(format_by_name, visible)) or visible
    formats = set(filter(None, map(format_by_name, main)))
    # Beside named tables, only a .txt file that lies among text could be one more.
    possible = {"txt"} if formats <= {"csv", "jsonl"} else set()
    tables = {
        name
        for name in main
        if format_by_name(name)
        or not (formats and is_companion(name))
        or extension(name) in possible
    }
    # A leading underscore marks metadata, such as _schema.json, unless the file is like the rest.
    extensions = set(map(extension, tables))
    return tables | {
        name
        for name in visible
        if name.startswith("_")
        and (extension(name) in extensions or format_by_name(name) in formats - {"jsonl"})
    }
