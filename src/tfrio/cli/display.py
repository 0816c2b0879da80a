"""Results on the terminal. Values are only ever plain text here, never markup."""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.cells import cell_len

from tfrio.cli.messages import safe, say, short
from tfrio.display import values as words
from tfrio.display.values import counted as counted
from tfrio.progress import readable_size
from tfrio.schema.feature import Feature, Schema

if TYPE_CHECKING:
    from tfrio import Dataset, DiffResult, Problem, RepairResult, VerifyReport, WriteResult
    from tfrio.tools.describe import Description
    from tfrio.tools.extract import Extracted

_MOST_FEATURES = 12  # in the summary of a conversion
_MOST_FILES = 8


def line(text: str, to_stderr: bool = False) -> None:
    """One line, made safe."""
    click.echo(safe(short(text)), err=to_stderr)


def print_json(content: object) -> None:
    """Strict JSON."""
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def _table(rows: Sequence[Sequence[str]], right: Sequence[bool] = (), err: bool = False) -> None:
    """The first row is the heading."""
    for number, text in enumerate(words.aligned(rows, right)):
        click.echo(text if number else click.style(text, bold=True), err=err)


def _features(schema: Schema, most: int | None = None, err: bool = False) -> None:
    rows = [
        [name, words.type_text(feature), words.shape_text(feature), words.nulls_text(feature)]
        for name, feature in list(schema.items())[:most]
    ]
    if rows:
        click.echo(err=err)
        _table([["feature", "type", "shape", "nulls"], *rows], err=err)
    if len(rows) < len(schema):
        line(f"and {len(schema) - len(rows):,} more", err)


def _where(files: Sequence[str]) -> str:
    if len(files) < 2:
        return files[0] if files else "standard output"
    return f"{len(files):,} files, {files[0]} to {files[-1]}"


def _written(result: WriteResult | RepairResult) -> str:
    size = readable_size(result.num_bytes)
    return f"{counted(result.num_records, 'record')} ({size}) in {_where(result.files)}"


def converted(result: WriteResult, to_stderr: bool) -> None:
    """The summary of a conversion."""
    for item, reason in result.skipped[:_MOST_FILES]:
        say("warning", f"left out {item}: {reason}")
    if len(result.skipped) > _MOST_FILES:
        say("warning", f"left out {len(result.skipped) - _MOST_FILES:,} more")
    for part in result.splits.values() or [result]:
        line(f"Wrote {_written(part)}", to_stderr)
    if not to_stderr:
        _features(result.schema, _MOST_FEATURES)


def _schema_json(schema: Schema) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": feature.dtype,
            "shape": feature.shape,
            "encoding": feature.encoding,
            "sequence": feature.sequence,
            "nullable": feature.nullable,
            "default": words.as_json(feature.default),
        }
        for name, feature in schema.items()
    ]


def described(found: Description, as_json: bool) -> None:
    """The result of `info`."""
    files, size = found.files, sum(file.size for file in found.files)
    kinds = sorted({file.compression or "none" for file in files if file.size}) or ["none"]
    if found.failure:
        say("warning", f"the records are not Examples of one schema: {found.failure}")
    if as_json:
        print_json(
            {
                "files": [file._asdict() for file in files],
                "num_records": found.records,
                "num_bytes": size,
                "compression": kinds[0] if len(kinds) == 1 else "mixed",
                "schema_from": found.schema_from,
                "features": None if found.failure else _schema_json(found.schema),
            }
        )
        return
    facts = {
        "files": _where([file.path for file in files]),
        "records": "not counted" if found.records is None else f"{found.records:,}",
        "size": readable_size(size),
        "compression": " and ".join(kinds),
        "schema": "unknown" if found.failure else f"from {found.schema_from}",
    }
    for name, fact in facts.items():
        click.echo(click.style(f"{name:13}", bold=True) + safe(short(fact)))
    _features(found.schema)


def previewed(preview: words.Preview, as_json: bool) -> None:
    """The result of `head`: a table if one fits, and otherwise a record after another."""
    if preview.undecoded:
        say("warning", f"the records are shown as bytes: {preview.undecoded}")
    records, names = preview.records, [safe(name) for name in preview.schema]
    if as_json:
        objects = [json.dumps({n: words.as_json(v) for n, v in r.items()}) for r in records]
        click.echo("[\n  " + ",\n  ".join(objects) + "\n]" if objects else "[]")
        return
    if not records and not names:
        line("No records")
        return
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    for width in (120, 80, 60, 48, 40, 32, 26):
        rows = [["#", *names]]
        for number, record in zip(preview.numbers, records):
            rows.append([str(number), *(words.abridged(v, width) for v in record.values())])
        if words.table_width(rows) <= room or not records:
            _table(rows, [True, *preview.numeric_columns()])
            return
    indent = min(max(map(cell_len, names), default=0), room // 2)
    for place, (number, record) in enumerate(zip(preview.numbers, records)):
        click.echo("\n" * bool(place) + click.style(f"record {number}", bold=True))
        for name, value in zip(names, record.values()):
            text = words.abridged(value, max(room - indent - 6, 20))
            click.echo(f"  {name}{' ' * (indent - cell_len(name))}  {text}")


def _problems(problems: Sequence[Problem], to_stderr: bool = False) -> None:
    for problem in problems:
        line(str(problem), to_stderr)


def verified(report: VerifyReport, as_json: bool) -> None:
    """The result of `verify`."""
    if as_json:
        print_json({"ok": report.ok, **dataclasses.asdict(report)})
        return
    for warning in report.warnings:
        say("warning", str(warning))
    _problems(report.problems)
    where = f"in {counted(len(report.files), 'file')} ({readable_size(report.num_bytes)})"
    if report.ok:
        line(f"OK: {counted(report.num_records, 'record')} {where}")
        return
    intact = counted(report.num_records, "intact record")
    cure = "; `tfrio repair` copies those" * bool(report.num_records)
    line(f"FAILED: {counted(len(report.problems), 'problem')}, and {intact} {where}{cure}")


def repaired(result: RepairResult, to_stderr: bool) -> None:
    """The result of `repair`."""
    _problems(result.problems, to_stderr)
    line(f"Kept {_written(result)}", to_stderr)
    if not result.problems:
        line("Nothing was damaged", to_stderr)
        return
    lost = f"{counted(result.lost_bytes, 'damaged byte')} left out"
    if result.lost_records is None:
        line(f"{lost}; with no manifest, the number of lost records is unknown", to_stderr)
    else:
        line(f"{lost}; {counted(result.lost_records, 'record')} lost", to_stderr)


def already_done(result: WriteResult | RepairResult) -> None:
    """In place of the summary, when a resumed write found nothing left to do."""
    line(
        f"Already done: an earlier run wrote {counted(result.num_records, 'record')}, so nothing "
        "was written. To write the output again, pass --overwrite"
    )


def _side_json(side: object) -> object:
    if isinstance(side, Feature):
        return {"dtype": side.dtype, "shape": side.shape, "sequence": side.sequence}
    if isinstance(side, Mapping):
        return {name: words.as_json(value) for name, value in side.items()}
    return words.as_json(side)


def compared(result: DiffResult, as_json: bool) -> None:
    """The result of `diff`."""
    if not as_json:
        click.echo(repr(result))
        return
    differences = [
        vars(each) | {"a": _side_json(each.a), "b": _side_json(each.b)}
        for each in result.differences
    ]
    print_json(vars(result) | {"differences": differences})


def explain_stored_types(result: DiffResult, datasets: Sequence[Dataset]) -> None:
    """Say why types differ, if it may be because only one side has a manifest."""
    from tfrio.dataset.dataset import view_of

    described = {view_of(each).reader.files[0].file.expected is None for each in datasets}
    if len(described) > 1 and any(each.kind == "feature" for each in result.differences):
        say("note", "only one side has a manifest; --ignore-manifest compares both as stored")


def extracted(result: Extracted, folder: str) -> None:
    """The result of `extract`."""
    line(f"Wrote {counted(result.files, 'file')} ({readable_size(result.nbytes)}) in {folder}")
    if result.nulls:
        say("warning", f"passed over {counted(result.nulls, 'record')} with no value")
