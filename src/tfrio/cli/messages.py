"""Errors and warnings as a user of the command should see them: with flags, and no traceback."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

from tfrio.errors import TfrioError

_NAME = r"""(?:'[^']*'|"[^"]*")"""
_FLAGS = [
    (r" \(CsvOptions\.\w+\)", ""),
    (r"mode='(overwrite|resume)'", r"--\1"),
    (r"manifest=False", "--ignore-manifest"),
    (r"tfrio\.repair, or read\(\.\.\., on_corrupt='skip'\),", "`tfrio repair`"),
    (r"on_corrupt='skip'", "--skip-corrupt"),
    (r"exact=True", "--exact"),
    (r"input_format='(\w+)'", r"--from \1"),
    (r"see tfrio\.verify", "see `tfrio verify`"),
    (r"call tfrio\.read again", "run the command again"),
    (r"epeat the call", "epeat the command"),
    (r", or call infer_schema\(\) first, which looks at them all", ""),
    (rf"schema=\{{({_NAME}): '(\w+)'\}} or \{{\1: '(\w+)'\}}", r"--feature \1=\2 or \1=\3"),
    (r"Feature\(dtype, encoding='raw'\)", "--feature NAME=DTYPE:raw"),
    (r"Feature\(shape=\(None,\)\) in schema=", "--feature NAME=N"),
    (r"Feature\(sequence=True\)|(?<=or )sequence=True", "'sequence'"),
    (r"encoding=('\w+')", r"the encoding \1"),
    (r"(?<=\s)in schema=(?!\w)", "with --feature"),
    (r"(?<!\S)schema(?:=(?!\w)|(?= names ))", "--feature"),
    (r"^csv=", "a CSV option"),
    (r"(?<!\S)slices=(?!\w)", "--slice"),
    (r"a split's by=", "--split-by"),
    (r"(?<!\S)(columns|shards|split|sidecar|shuffle)=(?![\w'])", r"--\1"),
    (r"^(columns|shards|sidecar|workers|seed|delimiter|quote|encoding|decimal|thousands|names)"
     r"(?= must | names )", r"--\1"),
    (r"^split(?= names )", "--split-by"),
    (r"(?<!\S)max_shard_(bytes|records)\b=?", r"--max-shard-\1"),
    (r"^(compression|date|skip)_(level|order|rows)\b", r"--\1-\2"),
    (r"give either shards,", "give either --shards,"),
    (r"open it, and pass the open file instead", "give - to use standard input or output"),
]  # fmt: skip


def safe(text: str) -> str:
    """Text that cannot move the cursor, change colours or reorder what follows it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def short(text: str) -> str:
    """Text with the paths in it taken from the current folder, where they lie under it."""
    with contextlib.suppress(OSError):
        if (here := os.getcwd()) != os.path.dirname(here):
            return re.sub(rf"""(?<![^\s'"(]){re.escape(here + os.sep)}""", "", text)
    return text


def reworded(message: str) -> str:
    """A message of the library's, naming flags in place of Python's options."""
    for pattern, flag in _FLAGS:
        message = re.sub(pattern, flag, message)
    return safe(short(message))


def say(label: str, message: str) -> None:
    """A line on standard error."""
    colour = {"error": "red", "warning": "yellow"}.get(label)
    styled = label if os.environ.get("NO_COLOR") else click.style(label, fg=colour, bold=True)
    click.echo(f"{styled}: {reworded(message)}", err=True)


def _text_of(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    say("warning", str(message))


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turns what the library raises into a message and an exit code."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = _show_warning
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
