"""Parse Spark's options, which are all text, into the arguments of `write` and `read`."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tfrio.schema.feature import Schema

Parser: TypeAlias = Callable[[str], object]


def _literal(text: str) -> object:
    """Parse JSON, or the `repr` that pyspark makes of a Python list or dict."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _mapping(text: str) -> object:
    if not isinstance(value := _literal(text), dict):
        raise ValueError
    return value


def _names(text: str) -> object:
    return _literal(text) if text[:1] in ("[", "(") else [name.strip() for name in text.split(",")]


def _path(text: str) -> str:
    """Strip the scheme from "file:/data", which is how Hadoop writes a local path."""
    return re.sub("^file:(?=/[^/])", "", text)


def _flag(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _compression(text: str) -> str | None:
    return None if text.lower() in ("none", "uncompressed") else text.lower()


def _schema(text: str) -> object:
    return _mapping(text) if text.startswith("{") else text


_EXPECTED = {
    int: "an integer",
    float: "a number",
    _flag: "true or false",
    _names: "a list of names",
    _mapping: "a dict, or JSON of one",
    _schema: "a dict of dtypes or encodings, or the path of a saved Schema",
}
_COMMON: dict[str, Parser] = {
    "path": _path,
    "columns": _names,
    "schema": _schema,
    "manifest": _flag,
    "storage_options": _mapping,
}
WRITING: dict[str, Parser] = _COMMON | {
    "compression": _compression,
    "compression_level": int,
    "shards": int,
    "max_shard_bytes": str,
    "max_shard_records": int,
    "partition_by": _names,
    "transform": _mapping,
    "rename": _mapping,
    "strict": _flag,
    "split": _mapping,
    "split_by": _names,
    "split_seed": int,
    "sidecar": _names,
    "sidecar_name": str,
    "append_id": str,
    "where": str,
    "fsync": _flag,
    "vectors": str,
    "partitionoverwritemode": str.lower,
    # These are set by our wrapper of `save`.
    "save_overwrite_mode": str.lower,
    "save_mode": str.lower,
    "save_partition_by": _names,
}
READING: dict[str, Parser] = _COMMON | {
    "paths": lambda text: list(map(_path, json.loads(text))),  # as Spark passes several
    "split": str,
    "file_column": str,
    "serialized": str,
    "on_corrupt": str,
    "index_dir": str,
    "retry_for": float,
    "infer_schema": _flag,
    "partition_bytes": str,
}
_SPARK_NAMES = {
    "maxrecordsperfile": "max_shard_records",
    "inferschema": "infer_schema",
    "replacewhere": "where",
}


def parse(given: Mapping[str, str], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Parse the options. An unknown name is an error, though Spark's own formats ignore one."""
    parsed: dict[str, Any] = {}
    for key, text in given.items():
        name = _SPARK_NAMES.get(key.lower(), key.lower())
        if name not in parsers:
            known = ", ".join(sorted(n for n in parsers if not n.startswith(("path", "save_"))))
            raise ValueError(f"the format tfrio has no option {key!r} here; it has {known}")
        try:
            parsed[name] = parsers[name](text)
        except (SyntaxError, ValueError):
            shown = "" if name == "storage_options" else f", not {text!r}"  # it may hold secrets
            expected = _EXPECTED.get(parsers[name], "a JSON list")
            raise ValueError(f"the option {key} must be {expected}{shown}") from None
    if not (parsed.get("path") or parsed.get("paths")):
        raise ValueError("the format tfrio needs a path, as in save(path) or load(path)")
    if isinstance(saved := parsed.get("schema"), str):
        parsed["schema"] = Schema.load(saved, storage_options=parsed.get("storage_options"))
    return parsed
