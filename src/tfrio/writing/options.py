"""The output options, which every writing call shares."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tfrio.codec.decode import check_defaults
from tfrio.errors import one_of, whole_number
from tfrio.schema.feature import Schema, SchemaLike, column_names
from tfrio.storage.tfrecord.deflate import DEFAULT_LEVEL
from tfrio.system import worker_count

if TYPE_CHECKING:
    from tfrio.writing.split import Split


class RecordOptions(TypedDict, total=False):
    """The options that decide what is in each record."""

    transform: Mapping[str, Any] | Callable[[Any], Any] | None
    columns: str | Sequence[str] | None
    schema: SchemaLike | None
    workers: int | None


class OutputOptions(RecordOptions, total=False):
    """Every output option. `tfrio.write` describes them."""

    compression: str | None
    compression_level: int | None
    shards: int | None
    max_shard_bytes: int | str | None
    max_shard_records: int | None
    split: Split | Mapping[str, float] | None
    sidecar: str | Sequence[str] | None
    mode: Literal["error", "overwrite", "resume"]
    fsync: bool
    manifest: bool
    storage_options: Mapping[str, Any] | None
    progress: bool | None


_SIZE = re.compile(r"\s*([0-9]*\.?[0-9]+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, size: object) -> int:
    """A number of bytes, given as a number or as text: "256MB" is decimal, "256MiB" binary."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"{name} must be a size such as 1000, '256MB' or '1GiB', not {size!r}")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return whole_number(name, int(size) if isinstance(size, float) and size % 1 == 0 else size)


@dataclasses.dataclass(frozen=True)
class Options:
    """The output options, checked, with their defaults."""

    transform: Any = None
    columns: tuple[str, ...] | None = None
    schema: Schema = dataclasses.field(default_factory=Schema)
    workers: int = 1
    compression: Any = "infer"
    compression_level: int = DEFAULT_LEVEL
    shards: int | None = None
    max_shard_bytes: int | None = None
    max_shard_records: int | None = None
    split: Split | None = None
    sidecar: tuple[str, ...] = ()
    mode: str = "error"
    fsync: bool = False
    manifest: bool = True
    storage_options: Any = dataclasses.field(default=None, repr=False)
    progress: bool | None = None

    @property
    def rolls(self) -> bool:
        """Whether shards end when they are full."""
        return bool(self.max_shard_bytes or self.max_shard_records)


def _transform(transform: Any) -> Any:
    if not isinstance(transform, Mapping):
        if not callable(transform):
            raise TypeError("transform must be a function, or map column names to functions")
        return transform
    from tfrio.transforms import from_keras, is_keras_layer

    for name, function in transform.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"transform must map column names to functions: {name!r}: {function!r}")
    return {name: from_keras(f) if is_keras_layer(f) else f for name, f in transform.items()}


def _split(split: Any) -> Split:
    from tfrio.writing.split import Split

    return split if isinstance(split, Split) else Split(split)


def _sidecar(names: Any) -> tuple[str, ...]:
    is_empty = isinstance(names, Sized) and not isinstance(names, str) and len(names) == 0
    return () if is_empty else column_names("sidecar", names)


def _level(level: Any) -> int:
    if whole_number("compression_level", level, -1) > 9:
        raise ValueError(f"compression_level must be from 0 to 9, not {level}")
    return DEFAULT_LEVEL if level == -1 else int(level)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "transform": _transform,
    "columns": lambda names: column_names("columns", names),
    "schema": Schema,
    "compression_level": _level,
    "shards": lambda count: whole_number("shards", count),
    "max_shard_bytes": lambda size: parse_size("max_shard_bytes", size),
    "max_shard_records": lambda count: whole_number("max_shard_records", count),
    "split": _split,
    "sidecar": _sidecar,
}


def parse_options(given: Mapping[str, Any], allowed: Any = OutputOptions) -> Options:
    """Check what a user passed."""
    for name in given:
        if name not in allowed.__optional_keys__:
            known = ", ".join(sorted(allowed.__optional_keys__))
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {known}")
    parsed = {
        name: _PARSERS[name](value) if name in _PARSERS else value
        for name, value in given.items()
        if value is not None or name == "compression"
    }
    options = Options(**{**parsed, "workers": worker_count(given.get("workers"))})
    one_of("mode", options.mode, "error", "overwrite", "resume")
    if options.shards and options.rolls:
        raise ValueError("give either shards, or max_shard_bytes and max_shard_records, not both")
    check_defaults(options.schema)
    return options
