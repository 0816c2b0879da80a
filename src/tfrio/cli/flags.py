"""Define the flags that several subcommands share, and parse their values."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

import tfrio

Command = TypeVar("Command", bound=Callable[..., Any])

SHARE = click.FloatRange(0, 1)
_COUNT = click.IntRange(1)
_SHAPE = re.compile(r"([0-9]+|N)(x([0-9]+|N))*")


def together(*decorators: Any) -> Callable[[Command], Command]:
    """Combine several decorators into one."""

    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[Any, Any, Any], Any]:
    """Make a callback that returns None for an absent flag, and a usage error for a bad one."""

    def callback(_: click.Context, __: click.Parameter, value: Any) -> Any:
        try:
            return None if value in (None, ()) else parse(value)
        except (ValueError, TypeError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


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


def names(texts: Iterable[str]) -> list[str]:
    """Split names at commas. One that holds a comma is quoted, as in CSV."""
    rows = csv.reader([text.replace("\n", " ") for text in texts], skipinitialspace=True)
    return [name for row in rows for name in row]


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


def fractions(text: str) -> dict[str, float]:
    """Parse train=0.8,test=0.2."""
    return {name: float(share) for name, share in _pairs(names([text]), "a=0.8,b=0.2").items()}


def _storage_options(texts: Iterable[str]) -> dict[str, Any]:
    texts = list(texts)
    if not all("=" in text for text in texts):
        raise ValueError("expected KEY=VALUE")  # without the text, which may be a secret
    return {key: _json_or_text(value) for key, value in _pairs(texts, "anon=true").items()}


def sources(paths: Iterable[str]) -> list[Any]:
    """Return the paths, with standard input for `-`."""
    return [sys.stdin.buffer if path == "-" else path for path in paths]


def destination(path: str) -> Any:
    """Return the path, or standard output for `-`."""
    return sys.stdout.buffer if path == "-" else path


def stated_schema(given: dict[str, Any]) -> dict[str, tfrio.Feature] | None:
    """Take the schema out of the flags. A --feature replaces the file's feature of that name."""
    path, features = given.pop("schema_file", None), given.pop("schema", None)
    if path is None:
        return features  # type: ignore[no-any-return]
    return {**tfrio.Schema.load(path, storage_options=given["storage_options"]), **(features or {})}


def read(paths: Iterable[str], given: dict[str, Any]) -> tfrio.Dataset:
    """Open a dataset as the parsed flags say."""
    from tfrio.tools.choice import read_exploded

    given = {"explode": None, "columns": None, **given}
    schema, manifest = stated_schema(given), not given.pop("ignore_manifest")
    given["on_corrupt"] = "skip" if given.pop("skip_corrupt", False) else "raise"
    given["split"] = given.pop("tfds_split", None)
    return read_exploded(sources(paths), schema=schema, manifest=manifest, **given)


def output_options(given: dict[str, Any]) -> dict[str, Any]:
    """Turn the flags for output and input into keyword arguments."""
    modes = [mode for mode in ("overwrite", "resume", "append") if given.pop(mode, False)]
    if len(modes) > 1:
        raise click.UsageError(f"give either --{modes[0]} or --{modes[1]}, not both")
    return {
        "mode": modes[0] if modes else "error",
        "manifest": not given.pop("no_manifest"),
        "input_manifest": not given.pop("ignore_manifest"),
        **given,
    }


def repeatable(
    *flag: str, help: str, metavar: str = "A,B", parse: Callable[[Any], Any] = names
) -> Callable[[Command], Command]:
    """Define a flag that may be given several times. By default it takes names."""
    return click.option(*flag, metavar=metavar, multiple=True, callback=parsed_by(parse), help=help)


paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
progress = click.option(
    "--progress/--no-progress", default=None, help="By default, a bar is shown at a terminal."
)
skip_corrupt = click.option(
    "--skip-corrupt", is_flag=True, help="Pass over damaged records, with a warning."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
record_options = together(
    click.option(
        "--where", metavar="CONDITION", help="Keep records such as \"age > 17 and city == 'Oslo'\"."
    ),
    click.option("--sample-fraction", type=SHARE, metavar="X", help="Then a random share of them."),
    click.option("--limit", type=click.IntRange(0), metavar="N", help="Then at most N."),
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Fixes what is random."
    ),
)
schema_options = together(
    click.option("--schema", "schema_file", metavar="FILE", help="The features of a saved schema."),
    repeatable(
        "--feature",
        "schema",
        metavar="NAME=SPEC",
        parse=features,
        help="A feature's dtype, encoding (raw, tensor), shape (28x28, Nx4), 'sequence', "
        "'nullable' or default=VALUE, joined by colons: zip=string, X=float64:raw. Repeatable.",
    ),
)
feature_options = together(
    repeatable("--columns", help="Keep only these features."), schema_options
)
input_options = together(
    click.option("--ignore-manifest", is_flag=True, help="Read TFRecord files as they are."),
    click.option("--workers", type=_COUNT, metavar="N", help="Threads. By default, all cores."),
    repeatable(
        "--storage-option",
        "storage_options",
        metavar="KEY=VALUE",
        parse=_storage_options,
        help="For URLs, such as anon=true. Repeatable.",
    ),
)
view_options = together(
    click.option(
        "--tfds-split",
        metavar="NAME",
        help="Read this split of a TFDS folder, such as train[:10%].",
    ),
    click.option(
        "--serialized", metavar="NAME", help="Read each record as one bytes feature of this name."
    ),
    repeatable("--explode", help="Make a record of each item of these lists, or of a group."),
)
source_options = together(
    view_options,
    click.option("--cache-dir", metavar="FOLDER", help="Keep remote files here, for the next run."),
    skip_corrupt,
    input_options,
)
dataset_options = together(feature_options, record_options, source_options)
write_options = together(
    click.option("--shards", type=_COUNT, metavar="N", help="Write this many files."),
    click.option("--max-shard-bytes", metavar="SIZE", help="Or files of up to, say, 256MB."),
    click.option("--max-shard-records", type=_COUNT, metavar="N", help="Or of up to N records."),
    click.option(
        "--compression",
        default="infer",
        metavar="KIND",
        help="none, gzip or zlib. By default, what the name says.",
    ),
    click.option(
        "--compression-level", type=click.IntRange(0, 9), metavar="N", help="By default, 2."
    ),
    overwrite,
    click.option("--resume", is_flag=True, help="Keep the shards of an interrupted run."),
    click.option("--no-manifest", is_flag=True, help="Write no _tfrio folder."),
    click.option(
        "--fsync/--no-fsync",
        default=None,
        help="Make the output survive a power cut. By default, only if it changes existing data.",
    ),
    progress,
)
csv_options = together(
    click.option("--delimiter", metavar="CHAR", help="CSV: the character between cells."),
    click.option("--quote", metavar="CHAR", default='"', help="CSV: the quote, or '' for none."),
    click.option("--encoding", metavar="CODEC", help="CSV: such as cp1252."),
    click.option("--decimal", metavar="CHAR", help="CSV: the decimal mark."),
    click.option("--thousands", metavar="CHAR", help="CSV: the mark between groups of digits."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="CSV: for 03/04/2024."),
    click.option(
        "--skip-rows", type=click.IntRange(0), metavar="N", help="CSV: lines above the header."
    ),
    repeatable("--names", help="CSV: the columns of a file with no header."),
    repeatable("--missing", help="CSV: the cells that mean no value."),
    *(
        click.option(f"--keep-{rows}/--drop-{rows}", default=None, help=f"CSV: {what}")
        for rows, what in {
            "empty-rows": "rows of empty cells, which are missing values if kept.",
            "totals": "a last row such as Total,60.",
            "extra-headers": "a row of units, or a repeat of the header.",
        }.items()
    ),
)
