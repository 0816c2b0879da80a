"""Print results, warnings and errors, with values as plain text and with no traceback."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

import click

from tfrio.cli.messages import with_flags
from tfrio.display import values as words
from tfrio.errors import TfrioError
from tfrio.schema.feature import Schema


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
    click.echo(f"{styled}: {shown(with_flags(message))}", err=True)


def print_json(content: object) -> None:
    """Print strict JSON."""
    click.echo(json.dumps(content, indent=2, allow_nan=False))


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
