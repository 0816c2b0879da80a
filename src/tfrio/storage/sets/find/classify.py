"""Which of the files that a folder or a glob gives are data, and which only lie beside it.

A name can make a file data, so that damage to it is an error. But a file that holds records is
never left out in silence, whatever it is called.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence

from tfrio._core import framing
from tfrio.errors import CorruptRecordError
from tfrio.storage.sets import naming
from tfrio.storage.sets.find.catalog import link_targets, split
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord import impostors, inflate
from tfrio.storage.tfrecord.scan import RecordFile

_HEAD_BYTES = 1 << 12
_REMOTE_LOOKS = 16  # at the companions of one kind, since each look is a request
_CODEC = re.compile(r"\.(gz|gzip|zz|zlib|z|deflate|snappy|sz|lz4|lzo|lzo_deflate|bz2|xz|zstd?)$")
_RECORDS = re.compile(r"\.(tfrecords?|tfrec|tfr|records?)([-_.][0-9]+(-of-[0-9]+)?)?$")
_MARKER = re.compile(
    r"_[A-Z_]{4,}|_(SUCCESS|committed|started)[._].*|.*_\$folder\$|SUCCESS|DONE|COMPLETED"
    r"|_(tfrio|(common_|spark_)?metadata|temporary|delta_log|logs|_pycache__|_MACOSX)"
    r"|Thumbs\.db|desktop\.ini"
)
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|(md5|sha\d+)sums)(\.(txt|md|rst))?"
    r"|.*\.(md|rst|pdf|html?|ipynb|py|sh|pbtxt|prototxt|textproto|ya?ml|toml|md5|sha\d+)",
    re.I,
)
_INDEXES = {"json", "crc", "idx", "index", "tfindex"}
_TABLES = {"csv", "tsv", "jsonl", "ndjson", "parquet", "parq", "pq", "npy", "npz"}
_OTHERS = re.compile(
    "txt|log|xml|ini|cfg|conf|config|names|labels|lock|proto|pb|pkl|pickle|h5|xlsx?|docx?|spec"
    "|jpe?g|png|gif|bmp|webp|svg|tiff?|wav|mp3|mp4|zip|tar|tgz"
)
_COPIES = re.compile(r"(.+?)(~|\.(bak|old|orig|tmp|temp|part|partial|crdownload|download))", re.I)
_EXAMPLE_TAGS = (b"\x0a", b"\x12")  # what an Example or a SequenceExample starts with

LeftOut = list[tuple[str, str]]  # a file, and what its user should know


def extension(name: str) -> str:
    """In lower case, without the dot, and before any compression's."""
    match = re.search(r".\.([a-z]\w*)$", _CODEC.sub("", name.lower()))
    return match[1] if match else ""


def is_data_name(name: str) -> bool:
    """False for the hidden, marker, index and JSON files that lie beside data of any format."""
    is_index = "." in name and name.rpartition(".")[2].lower() in _INDEXES
    return not (name.startswith(".") or is_index or _MARKER.fullmatch(name))


def is_document(name: str) -> bool:
    """Whether this is the name of a README, a script or the like."""
    return _DOCUMENT.fullmatch(name) is not None


def has_records_extension(name: str) -> bool:
    """Whether the extension is one that TFRecord files are given, in any compression."""
    return _RECORDS.search(_CODEC.sub("", name.lower())) is not None


def is_companion_name(name: str) -> bool:
    """Whether the name says that the file is something other than records."""
    is_other = extension(name) in _TABLES or _OTHERS.fullmatch(extension(name)) is not None
    is_other = is_other or is_document(name) or not is_data_name(name)
    return is_other and not has_records_extension(name)


def is_named_like_data(name: str) -> bool:
    """Whether the name alone makes the file data."""
    is_shard = naming.set_of(name) is not None and not name.startswith("_")
    return has_records_extension(name) or (is_shard and not is_companion_name(name))


def _kind(name: str) -> str:
    """What files that were written together share: an extension, or all but their numbers."""
    if _MARKER.fullmatch(name) or (is_document(name) and not extension(name)):
        return name
    if extension(name):
        return "." + extension(name)
    return re.sub("[0-9]+", "0", name) if re.search("^_|[0-9]", name) else ""


def _head(file: RecordFile) -> bytes | None:
    """The first bytes, uncompressed; None if they cannot be had."""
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


def _is_prose(head: bytes | None) -> bool:
    return bool(head and not re.search(b"[\x00-\x08]", head) and not impostors.known_format(head))


def _heads(names: Sequence[str], files: Mapping[str, RecordFile]) -> dict[str, bytes | None]:
    """The starts of files of one kind, as many as it takes to tell whether they are data."""
    first = files[names[0]]
    heads = {names[0]: _head(first)}
    if not _holds_records(heads[names[0]]):
        assert isinstance(first.location, Location)
        rest = names[1 : _REMOTE_LOOKS if first.is_remote else None]
        heads.update(zip(rest, for_each(first.location, lambda name: _head(files[name]), rest)))
    return heads


def choose(files: Mapping[str, RecordFile], hidden_too: bool = False) -> tuple[set[str], LeftOut]:
    """The names of the data files among those of one folder, and the warnings to give."""
    hidden = [name for name in files if name.startswith(".") and not hidden_too]
    visible = sorted(files.keys() - hidden)
    data = {name for name in visible if files[name].expected or is_named_like_data(name)}
    data_kinds = {_kind(name) for name in data if not is_companion_name(name)}
    stems = data | {naming.companion_name(name, "") for name in data}
    kinds: dict[str, list[str]] = {}
    for name in visible:
        if name not in data:
            kinds.setdefault(_kind(name), []).append(name)
    notes = []
    for kind, names in kinds.items():
        heads = {} if kind in data_kinds else _heads(names, files)
        is_data = kind in data_kinds or any(map(_holds_records, heads.values()))
        for name in names:
            head, is_doubtful = heads.get(name), is_companion_name(name) or name.startswith("_")
            if is_data and _describes_another(name, stems, files[name]):
                notes.append((name, "it describes the data beside it, and is left out"))
            elif is_data and not is_doubtful:
                data.add(name)
            elif is_data:
                own = heads[name] if name in heads else _head(files[name])
                if _holds_records(own) or not (_is_prose(own) or own == b""):
                    data.add(name)
            elif is_doubtful:
                continue
            elif _is_prose(head):
                notes.append((name, "it holds text and not records, and is left out"))
            else:
                data.add(name)  # perhaps damaged: reading it will say
    for name in sorted(data):
        if (copy := _COPIES.fullmatch(name)) and copy[1] in data:
            notes.append((name, f"it is named like a copy of {copy[1]}, and both are read"))
    for name in hidden:
        if not name.endswith(".crc") and _holds_records(_head(files[name])):
            notes.append((name, "it holds records, but is left out as its name starts with a dot"))
    return data, [(files[name].name, note) for name, note in notes]


def _describes_another(name: str, stems: set[str], file: RecordFile) -> bool:
    """TF-Agents keeps a file's spec, and other programs its index, as records of their own."""
    stem, _, last = name.rpartition(".")
    if last.lower() in _INDEXES:
        return stem in stems
    return last == "spec" and bool(stems) and (_head(file) or b"")[12:13] not in _EXAMPLE_TAGS


def mistaken(names: Sequence[str], is_glob: bool) -> set[str]:
    """Where there is no data, the files that were meant: reading them says what they are."""
    return {n for n in names if is_data_name(n) and (is_glob or extension(n) in _TABLES)}


def find_sidecar(file: RecordFile) -> Location | None:
    """A shard's sidecar, if it has one: as its manifest says, or else under a usual name.

    Raises:
        CorruptRecordError: If the manifest lists a sidecar that is missing.
    """
    if not isinstance(file.location, Location) or (file.expected and not file.expected.sidecar):
        return None
    for home, name in map(split, (file.location, *link_targets(file.location))):
        names = naming.sidecar_names(name)[::-1]
        if file.expected:
            folders = naming.split_partition(file.expected.name)[0]
            names = [str(file.expected.sidecar).removeprefix(folders)]
        for found in home.look_up(names):
            return home / found
    if file.expected:
        path = str(split(file.location)[0] / names[0])
        raise CorruptRecordError(f"{path}, the sidecar of {file.name}, is missing", path, 0, 0)
    return None
