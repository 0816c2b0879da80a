"""Print results as plain text, and warnings and errors in the words of the command's flags."""

from __future__ import annotations

import ast
import contextlib
import io
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence

import click

from tfrio.display import values as words
from tfrio.errors import TfrioError
from tfrio.schema.feature import Schema

# The library's messages name Python's options. This is only a glossary for showing them: nothing
# is decided by it, and a phrase that it lacks is shown as Python spells it.
_SAME_NAME = (
    "columns drop limit rename sample_fraction where shards max_shard_bytes max_shard_records "
    "compression_level split sidecar sidecar_name shuffle seed workers partition_by append_id tfds "
    "delimiter quote encoding decimal thousands names date_order skip_rows by_dimension "
    "explode serialized"
)
_FLAGS = {name: "--" + name.replace("_", "-") for name in _SAME_NAME.split()}
_FLAGS |= {"schema": "--feature", "slices": "--slice"}
_GLOSSARY = {
    **{f"{name}=": flag for name, flag in _FLAGS.items() if name != "encoding"},
    **{name: flag for name, flag in _FLAGS.items() if "_" in name},
    **{f"mode='{mode}'": f"--{mode}" for mode in ("overwrite", "resume", "append", "replace")},
    **{f"{name}=True": f"--{name}" for name in ("exact", "strict", "shuffle")},
    "sidecar=[]": "--no-sidecar",
    "partition_by=[]": "--no-partitions",
    "manifest=False": "--ignore-manifest",
    "on_corrupt='skip'": "--skip-corrupt",
    "input_format='folder'": "--from folder",
    "input_split=": "--tfds-split",
    "manifest=True": "a manifest",
    "split= needs a TFDS": "--tfds-split needs a TFDS",
    "choose with split=": "choose with --tfds-split",
    "with split=,": "with --tfds-split,",
    "against schema=,": "against --schema or --feature,",
    "csv=": "a CSV option",
    "a split's by=": "--split-by",
    "either shards,": "either --shards,",
    "in schema=": "with --feature",
    "encoding='raw'": "the encoding 'raw'",
    "encoding='tensor'": "the encoding 'tensor'",
    "sequence=True": "'sequence'",
    "Feature(sequence=True)": "'sequence'",
    "Feature(dtype, encoding='raw')": "--feature NAME=DTYPE:raw",
    "in schema=, or call infer_schema() first, which looks at them all": "with --feature",
    "tfrio.repair, or read(..., on_corrupt='skip'),": "`tfrio repair`",
    **{f"tfrio.{name}": f"`tfrio {name}`" for name in ("verify", "delete", "compact")},
    "tfrio.delete(path, where=...)": "`tfrio delete SET --where CONDITION`",
    "call tfrio.read again": "run the command again",
    "open it, and pass the open file instead": "give - to use standard input or output",
}
# Advice that holds names or values, as patterns and their replacements.
_PATTERNS = {
    r" \((?:csv=)?CsvOptions[.(][^ ]*\)| \(keep_\w+=True\)": "",
    r"tfrio\.write\(tfrio\.read\(path\), path, (schema=\{.*?\}), mode='overwrite'\)": (
        r"`tfrio convert SET NEW \1`, and append to NEW"
    ),
    r"schema=\{'(.*?)': tfrio\.Feature\(default=\.\.\.\)\}": r"--feature \1=default=VALUE",
    r"schema=\{'.*?': tfrio\.Feature\(class_names=\[\.\.\.\]\)\}": "a file for --schema",
    r"(?:Feature\(nullable=True\)|nullable=True) or a default(?: in schema=)?"
    r"|a default or nullable=True": "--feature NAME=nullable or NAME=default=VALUE",
    r"Feature\(shape=\(None,\)\)(?: for it)? in schema=": "--feature NAME=N",
    r"the values with transform=, or": "the values first, or",
    r"tfrio\.convert\((.*?), new_path\)": r"`tfrio convert \1 NEW`",
    r"with tfrio\.convert\b": "with `tfrio convert`",
}
_SPLIT = re.compile(
    r"(?:split=tfrio\.)?Split\((?:fractions=)?(\{.*?\})(?:, by=(.+?))?, seed=(\d+)\)"
)
_WITH_VALUE = re.compile(
    rf"""(?<![^\s(])({"|".join(_FLAGS)})=(\{{[^{{}}]*\}}|\[[^\[\]]*\]|\d+\b|'[^']*'|"[^"]*")"""
)


def shown(text: str) -> str:
    """Spell out control characters, and make the paths under the current folder relative."""
    with contextlib.suppress(OSError):
        if (here := os.getcwd()) != os.path.dirname(here):
            text = re.sub(rf"""(?<![^\s'"(]){re.escape(here + os.sep)}""", "", text)
    return words.printable(text)


def line(text: str, to_stderr: bool = False) -> None:
    """Print one line."""
    click.echo(shown(text), err=to_stderr)


def say(label: str, message: str) -> None:
    """Print a labelled line on standard error."""
    colour = {"error": "red", "warning": "yellow"}.get(label)
    styled = label if os.environ.get("NO_COLOR") else click.style(label, fg=colour, bold=True)
    click.echo(f"{styled}: {shown(_with_flags(message))}", err=True)


def print_table(rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> None:
    """Print aligned rows, with the first in bold."""
    for number, text in enumerate(words.aligned(rows, right)):
        click.echo(text if number else click.style(text, bold=True))


def print_features(schema: Schema, most: int | None = None) -> None:
    """Print a table of the first features."""
    if rows := words.schema_rows(schema)[:most]:
        click.echo()
        print_table([["feature", "type", "shape", "nulls"], *rows])
    if len(rows) < len(schema):
        line(f"and {len(schema) - len(rows):,} more")


def first_to_last(files: Sequence[str]) -> str:
    """Name some files, as in "3 files, a to c"."""
    if len(files) < 2:
        return files[0] if files else "standard output"
    return f"{len(files):,} files, {files[0]} to {files[-1]}"


def _text_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "out of memory" if isinstance(error, MemoryError) else str(error)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn what the library raises into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            # The summary of a conversion lists these, with the other files that are left out.
            warnings.filterwarnings("ignore", "these files in the class folders")
            warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
            yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # click ends quietly
    except (TfrioError, OSError, ImportError, MemoryError, ValueError, KeyboardInterrupt) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        say("error", "interrupted" if interrupted else _text_of(error))
        for note in getattr(error, "__notes__", ()):
            say("note", note)
        # The library raises a bare ValueError for its arguments, and subclasses for data.
        raise SystemExit(130 if interrupted else 2 if type(error) is ValueError else 1) from None


def _split_flags(match: re.Match[str]) -> str:
    shares, by = ast.literal_eval(match[1]), ast.literal_eval(match[2] or "[]")
    fractions = ",".join(f"{name}={share}" for name, share in shares.items())
    key = f" --split-by {shlex.quote(by if isinstance(by, str) else ','.join(by))}" if by else ""
    return f"--split {shlex.quote(fractions)}{key} --seed {match[3]}"


def _flag_with_value(match: re.Match[str]) -> str:
    """Spell `schema={'x': 'raw'}` as `--feature x=raw`, and `columns=['a', 'b']` likewise."""
    try:
        value = ast.literal_eval(match[2])
    except (ValueError, SyntaxError):
        return match[0]
    if match[1] == "encoding" or value == []:  # which the glossary has
        return match[0]
    if isinstance(value, dict):
        texts = [f"{name}={each}" for name, each in value.items()]
    else:
        texts = [",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return " ".join(f"{_FLAGS[match[1]]} {shlex.quote(text)}" for text in texts)


def _with_flags(message: str) -> str:
    """Replace Python's options in a message by flags, but leave what it quotes as it is."""
    subject, _, rest = message.partition(" ")
    if subject in _FLAGS and rest.startswith(("must ", "names ")):
        message = f"{'--split-by' if subject == 'split' else _FLAGS[subject]} {rest}"
    for pattern, replacement in _PATTERNS.items():
        message = re.sub(pattern, replacement, message)
    message = _WITH_VALUE.sub(_flag_with_value, _SPLIT.sub(_split_flags, message))
    phrases = "|".join(map(re.escape, sorted(_GLOSSARY, key=len, reverse=True)))
    quoted = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
    pattern = rf"(?<![^\s(])(?:(?:{phrases})(?=[\s,;:)]|\.?$|\. )|{quoted})"
    return re.sub(pattern, lambda match: _GLOSSARY.get(match[0], match[0]), message)
