"""Show errors and warnings with the command's flags, and with no traceback."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from typing import NoReturn

import click

from tfrio.errors import TfrioError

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
    **{f"mode='{mode}'": f"--{mode}" for mode in ("overwrite", "resume", "append")},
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
    "tfrio.verify": "`tfrio verify`",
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
    r"with tfrio\.convert\b": "with `tfrio convert`",
}
_SPLIT = re.compile(
    r"(?:split=tfrio\.)?Split\((?:fractions=)?(\{.*?\})(?:, by=(.+?))?, seed=(\d+)\)"
)
_WITH_VALUE = re.compile(
    rf"(?<![^\s(])({'|'.join(_FLAGS)})=(\{{[^{{}}]*\}}|\[[^\[\]]*\]|\d+\b|'[^']*')"
)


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


def short(text: str) -> str:
    """Make the paths in a text relative, if they lie under the current folder."""
    with contextlib.suppress(OSError):
        if (here := os.getcwd()) != os.path.dirname(here):
            return re.sub(rf"""(?<![^\s'"(]){re.escape(here + os.sep)}""", "", text)
    return text


def with_flags(message: str) -> str:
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


def say(label: str, message: str) -> None:
    """Print a labelled line on standard error."""
    from tfrio.display.values import printable

    colour = {"error": "red", "warning": "yellow"}.get(label)
    styled = label if os.environ.get("NO_COLOR") else click.style(label, fg=colour, bold=True)
    click.echo(f"{styled}: {printable(short(with_flags(message)))}", err=True)


def fail() -> NoReturn:
    """Exit with 1, once a check has printed what it found."""
    sys.stdout.flush()
    raise SystemExit(1)


def _text_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return "out of memory" if isinstance(error, MemoryError) else str(error)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn what the library raises into a message and an exit code."""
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
