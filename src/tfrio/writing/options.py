"""The output options, which every writing call shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError, one_of, whole_number
from tfrio.schema.feature import Schema, SchemaLike, column_names
from tfrio.schema.provenance import Provenance
from tfrio.storage.stores.base import parse_size
from tfrio.storage.stores.paths import RetryingOptions
from tfrio.storage.tfrecord.deflate import DEFAULT_LEVEL
from tfrio.system import is_instance, worker_count

if TYPE_CHECKING:
    import pyarrow.compute as pc

    from tfrio.storage.sets.manifest import Manifest
    from tfrio.transforms.protocol import Step
    from tfrio.transforms.split import Split

# Once checked: the steps for each column, or one function of a whole batch.
Transform: TypeAlias = "Mapping[str, tuple[Step, ...]] | Callable[..., object]"


class RecordOptions(TypedDict, total=False):
    """The options that decide what is in each record."""

    transform: Mapping[str, object] | Callable[..., object] | None
    rename: Mapping[str, str] | None
    columns: str | Sequence[str] | None
    schema: SchemaLike | None
    strict: bool
    workers: int | None


class OutputOptions(RecordOptions, total=False):
    """The options of every call that writes files. `tfrio.write` describes them."""

    compression: str | None
    compression_level: int | None
    shards: int | None
    max_shard_bytes: int | str | None
    max_shard_records: int | None
    split: Split | Mapping[str, float] | None
    partition_by: str | Sequence[str] | None
    sidecar: str | Sequence[str] | None
    sidecar_name: str | None
    tfds: str | None
    mode: Literal["error", "overwrite", "resume", "append", "replace"]
    append_id: str | None
    fsync: bool | None
    manifest: bool
    storage_options: Mapping[str, object] | None
    retry_for: float | None
    progress: bool | None


class WriteOptions(OutputOptions, total=False):
    """Those, and the three that `convert` declares for itself."""

    where: pc.Expression | str | None
    shuffle: bool
    seed: int


@dataclasses.dataclass(frozen=True)
class Options:
    """The output options, checked, with their defaults."""

    transform: Transform | None = None
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    columns: tuple[str, ...] | None = None
    schema: Schema = dataclasses.field(default_factory=Schema)
    strict: bool = False
    workers: int = 1
    compression: str | None = "infer"
    compression_level: int = DEFAULT_LEVEL
    shards: int | None = None
    max_shard_bytes: int | None = None
    max_shard_records: int | None = None
    shuffle: bool = False
    seed: int = 0
    split: Split | None = None
    partition_by: tuple[str, ...] = ()
    sidecar: tuple[str, ...] = ()
    sidecar_name: str | None = None
    tfds: str | None = None
    mode: str = "error"
    append_id: str | None = None
    where: pc.Expression | str | None = None
    fsync: bool | None = None  # None: only where existing data is replaced or appended to
    manifest: bool = True
    storage_options: Mapping[str, object] | None = dataclasses.field(default=None, repr=False)
    progress: bool | None = None
    drops_sidecars: bool = False  # `sidecar=[]` was stated
    also_features: tuple[str, ...] = ()  # the names in `sidecar` that stay in the records too
    has_stored_layout: bool = False  # `with_stored_layout` has been applied
    # The names in `sidecar` whose rows come from the sidecars of a dataset that is the input.
    input_sidecar: tuple[str, ...] = ()
    # Gives the input's provenance, as far as it has been read.
    provenance: Callable[[], Provenance] = dataclasses.field(default=Provenance, repr=False)
    # For a rewrite in place: each split's manifest as the input opened it, or None.
    originals: tuple[Manifest | None, ...] = dataclasses.field(default=(), repr=False)

    @property
    def rolls(self) -> bool:
        """Whether shards end when they are full."""
        return bool(self.max_shard_bytes or self.max_shard_records)

    @property
    def joins_set(self) -> bool:
        """Whether the new records join those of the set, and so take its features and layout."""
        return self.mode in ("append", "replace")


def _transform(transform: object, storage_options: Mapping[str, object] | None) -> Transform:
    if not isinstance(transform, Mapping):
        if not callable(transform):
            raise TypeError("transform must be a function, or map column names to functions")
        return transform
    from tfrio.transforms.stages import steps_of

    for key in (name for name in transform if not isinstance(name, str)):
        raise TypeError(f"transform must map column names to functions, but has the key {key!r}")
    return {name: steps_of(value, storage_options) for name, value in transform.items()}


def _rename(option: str, names: object) -> dict[str, str]:
    if isinstance(names, Mapping) and all(isinstance(n, str) for n in (*names, *names.values())):
        return dict(names)
    raise TypeError(f"{option} must map old names to new ones, not be {names!r}")


def _split(_: str, split: Split | Mapping[str, float]) -> Split:
    from tfrio.transforms.split import Split

    return split if isinstance(split, Split) else Split(split)


def _names_or_none(option: str, names: object) -> tuple[str, ...]:
    is_empty = isinstance(names, Sized) and not isinstance(names, str) and len(names) == 0
    return () if is_empty else column_names(option, names)


def _flag(option: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return bool(value)


def _text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{option} must be a string, not {value!r}")
    if not value:
        raise ValueError(f"{option} must not be empty")
    return str.__str__(value)


def _level(option: str, given: object) -> int:
    if (level := whole_number(option, given, -1)) > 9:
        raise ValueError(f"{option} must be from 0 to 9, not {level}")
    return DEFAULT_LEVEL if level == -1 else level


def _where(option: str, where: object) -> object:
    if isinstance(where, str):
        from tfrio.conditions.parser import parse

        parse(where)
    elif not is_instance(where, "pyarrow.compute", "Expression"):
        raise TypeError(
            f"{option} must be a pyarrow expression, such as pc.field('day') == 3, or text, such "
            f"as 'day == 3', not a {type(where).__name__}"
        )
    return where


# Each takes the option's name and its value.
_PARSERS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("strict", "shuffle", "fsync"), _flag),
    **dict.fromkeys(("shards", "max_shard_records"), whole_number),
    **dict.fromkeys(("partition_by", "sidecar"), _names_or_none),
    **dict.fromkeys(("sidecar_name", "append_id"), _text),
    "rename": _rename,
    "columns": column_names,
    "schema": lambda _, features: Schema(features),
    "compression_level": _level,
    "max_shard_bytes": parse_size,
    "seed": lambda option, seed: whole_number(option, seed, 0),
    "split": _split,
    "where": _where,
}


def parse_options(given: Mapping[str, object], allowed: type = WriteOptions) -> Options:
    """Check what a user passed. `allowed` is the TypedDict that lists the call's options."""
    known = allowed.__annotations__
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if name not in known:
            listed = ", ".join(sorted(known))
            raise TypeError(f"unexpected keyword argument {name!r}; the options are {listed}")
        if value is not None or name == "compression":
            parsed[name] = _PARSERS[name](name, value) if name in _PARSERS else value
    storage = parsed.get("storage_options")
    if "retry_for" in parsed:
        storage = parsed["storage_options"] = RetryingOptions(storage, parsed.pop("retry_for"))
    if "transform" in parsed:
        parsed["transform"] = _transform(parsed["transform"], storage)
    parsed["drops_sidecars"] = parsed.get("sidecar") == ()
    parsed["workers"] = worker_count(parsed.get("workers"))
    options = Options(**parsed)
    one_of("mode", options.mode, "error", "overwrite", "resume", "append", "replace")
    check_together(options)
    for name, feature in options.schema.items():
        if None in (feature.shape or ())[1:] and feature.encoding != "tensor":
            raise SchemaError(
                f"feature {name!r}: only the first dimension may vary, not those of "
                f"{feature.shape}; use encoding='tensor', or sequence=True for lists of lists"
            )
    check_defaults(options.schema)
    return options


def check_together(options: Options) -> None:
    """Raise for options that cannot be combined."""
    if options.shards and options.rolls:
        raise ValueError("give either shards, or max_shard_bytes and max_shard_records, not both")
    if options.sidecar_name and not options.sidecar:
        raise ValueError("sidecar_name names the files of sidecar=, so give that too")
    if options.append_id and not options.joins_set:
        raise ValueError(
            f"append_id needs mode='append' or mode='replace', but the mode is {options.mode!r}"
        )
    if options.where is not None and (options.mode != "replace" or options.append_id):
        raise ValueError(
            "where= chooses the records that mode='replace' takes out, so it needs that mode, and "
            "no append_id"
        )
    if options.joins_set and not options.manifest:
        raise ValueError(
            f"mode={options.mode!r} commits by writing the manifest, so it needs manifest=True"
        )
    if options.mode == "replace" and options.tfds:
        raise ValueError(
            "tfds= cannot be used with mode='replace': TFDS numbers a split's shards in one series"
        )
    if options.partition_by and options.shards:
        raise ValueError(
            "partition_by cannot be combined with shards=, as the size of a folder is not known in "
            "advance; use max_shard_bytes or max_shard_records"
        )
