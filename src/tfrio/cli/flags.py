"""Declare flags, and parse their values."""

from __future__ import annotations

import csv
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

import tfrio

_SHAPE = re.compile(r"([0-9]+|N)(x([0-9]+|N))*")


def option(flag: str, metavar: str, help: str, **settings: Any) -> click.Option:
    """Declare a flag that takes a value. A second word in `flag` names that value."""
    return click.Option(flag.split(), metavar=metavar, help=help, **settings)


def switch(flag: str, help: str, off: object = False, on: object = True) -> click.Option:
    """Declare a flag that takes no value, and stands for `on`."""
    return click.Option(
        flag.split(), is_flag=True, help=help, callback=lambda _, __, given: on if given else off
    )


def either(flags: str, help: str) -> click.Option:
    """Declare a pair such as --fsync/--no-fsync, whose value is None if neither is given."""
    return click.Option([flags], default=None, help=help)


def names(texts: Iterable[str]) -> list[str]:
    """Split names at commas. One that holds a comma is quoted, as in CSV."""
    rows = csv.reader([text.replace("\n", " ") for text in texts], skipinitialspace=True)
    return [name for row in rows for name in row]


def repeatable(
    flag: str, help: str, metavar: str = "A,B", parse: Callable[[Sequence[str]], Any] = names
) -> click.Option:
    """Declare a flag that may be given several times. Its value is None if it is not."""

    def parsed(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> Any:
        try:
            return parse(texts) if texts else None
        except (ValueError, TypeError) as error:
            raise click.BadParameter(str(error)) from None

    return option(flag, metavar, help, multiple=True, callback=parsed)


def _pairs(texts: Iterable[str], example: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise ValueError(f"expected something like {example}, not {text!r}")
        if name in pairs:
            raise ValueError(f"{name!r} is given twice")
        pairs[name] = value
    return pairs


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _feature(text: str) -> tfrio.Feature:
    from tfrio.schema.feature import ENCODINGS

    text, has_default, default = f":{text}".partition(":default=")
    stated: dict[str, Any] = {}
    for word in re.split(r":(?![^\[]*\])", text)[1:]:  # a time zone may hold a colon
        if word in ENCODINGS:
            part: tuple[str, Any] = "encoding", word
        elif word in ("sequence", "nullable"):
            part = word, True
        elif word == "scalar" or _SHAPE.fullmatch(word):
            dims = [] if word == "scalar" else word.split("x")
            part = "shape", [None if dim == "N" else int(dim) for dim in dims]
        else:
            part = "dtype", word
        if part[0] in stated:
            raise ValueError(f"{text[1:]!r} gives the {part[0]} twice")
        stated[part[0]] = part[1]
    if has_default:
        is_text = stated.get("dtype") in ("string", "str", "bytes") and not stated.get("shape")
        stated["default"] = default if is_text else _json_or_text(default)
    return tfrio.Feature(**stated)


def features(texts: Iterable[str]) -> dict[str, tfrio.Feature]:
    """Parse NAME=float64:raw:3x4, with the parts in any order."""
    return {name: _feature(text) for name, text in _pairs(texts, "price=float64:raw").items()}


def _index(text: str, expected: str) -> int | slice:
    if not re.fullmatch(r"-?[0-9]+|(-?[0-9]+)?(:(-?[0-9]+)?){1,2}", text):
        raise ValueError(f"expected {expected}, not {text!r}")
    ends = [int(end) if end else None for end in text.split(":")]
    return slice(*ends) if ":" in text else int(text)


def slices(texts: Iterable[str]) -> dict[str, int | slice]:
    """Parse NAME=START:STOP, or NAME=COLUMN for a scalar."""
    pairs = _pairs(texts, "X=0:42").items()
    return {name: _index(text, "a column or a range, as in X=0:42") for name, text in pairs}


def renames(texts: Iterable[str]) -> dict[str, str]:
    """Parse OLD=NEW, with commas between several."""
    pairs = _pairs(names(texts), "label_col=label")
    if "" in pairs.values():
        raise ValueError("a new name cannot be empty")
    return pairs


def positions(texts: Iterable[str]) -> list[int | slice]:
    """Parse positions and ranges, such as 5,-1,100:110."""
    return [_index(text, "a position or a range, as in 5,100:110") for text in names(texts)]


def fractions(texts: Sequence[str]) -> dict[str, float]:
    """Parse train=0.8,test=0.2. Only the last flag counts."""
    pairs = _pairs(names(texts[-1:]), "a=0.8,b=0.2")
    return {name: float(share) for name, share in pairs.items()}


def storage_options(texts: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE, where a value may be JSON."""
    if not all("=" in text for text in texts):
        raise ValueError("expected KEY=VALUE")  # without the text, which may be a secret
    return {key: _json_or_text(value) for key, value in _pairs(texts, "anon=true").items()}


def sources(paths: Iterable[str]) -> list[Any]:
    """Return the paths, with standard input for `-`."""
    return [sys.stdin.buffer if path == "-" else path for path in paths]


def destination(path: str) -> Any:
    """Return the path, or standard output for `-`."""
    return sys.stdout.buffer if path == "-" else path


def stated_schema(args: Namespace) -> dict[str, tfrio.Feature]:
    """Combine --schema with each --feature, which replaces the file's feature of that name."""
    path = args.schema_file
    saved = {} if path is None else tfrio.Schema.load(path, storage_options=args.storage_options)
    return {**saved, **(args.schema or {})}
