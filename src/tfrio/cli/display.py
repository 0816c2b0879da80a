"""Print results on the terminal, with values as plain text and never as markup."""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.cells import cell_len

from tfrio.cli.messages import say, short
from tfrio.dataset.dataset import view_of
from tfrio.display import values as words
from tfrio.display.values import counted
from tfrio.errors import SchemaError
from tfrio.progress import readable_size
from tfrio.schema.feature import Feature, Schema

if TYPE_CHECKING:
    from tfrio import Dataset, DiffResult, RepairResult, VerifyReport, WriteResult

_MOST_FEATURES = 12  # in the summary of a conversion
_MOST_FILES = 8


def line(text: str, to_stderr: bool = False) -> None:
    """Print one line, with control characters spelled out."""
    click.echo(words.printable(short(text)), err=to_stderr)


def print_json(content: object) -> None:
    """Print strict JSON."""
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def _table(rows: Sequence[Sequence[str]], right: Sequence[bool] = (), err: bool = False) -> None:
    """Print aligned rows, with the first in bold."""
    for number, text in enumerate(words.aligned(rows, right)):
        click.echo(text if number else click.style(text, bold=True), err=err)


def _features(schema: Schema, most: int | None = None, err: bool = False) -> None:
    rows = words.schema_rows(schema)[:most]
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


def print_conversion(result: WriteResult, to_stderr: bool) -> None:
    """Print the summary of a conversion."""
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


def print_info(dataset: Dataset, sample: bool, as_json: bool) -> None:
    """Print `info`. What no manifest tells comes from every record, or with `sample` the first."""
    view, schema = view_of(dataset), None
    origin = "first records" if sample else "all records"
    origin = origin if view.reader.given.needs_records else view.reader.given.described_by
    try:
        schema = dataset.schema if sample else dataset.infer_schema()
    except SchemaError as error:
        say("warning", f"the records are not Examples of one schema: {error}")
    files: list[dict[str, Any]] = view.reader.each_file(
        lambda file: {
            "path": file.file.name,
            "size": file.size,
            "records": file.listed_count if sample else file.count(),
            "compression": file.file.compression(),
        }
    )
    counts = [file["records"] for file in files]
    if not (view.is_whole and view.is_stored):
        counts = [view.count() if view.is_stored or not sample else None]
    records, size = None if None in counts else sum(counts), sum(file["size"] for file in files)
    kinds = sorted({file["compression"] or "none" for file in files if file["size"]}) or ["none"]
    if as_json:
        print_json(
            {
                "files": files,
                "num_records": records,
                "num_bytes": size,
                "compression": kinds[0] if len(kinds) == 1 else "mixed",
                "schema_from": origin,
                "features": None if schema is None else _schema_json(schema),
            }
        )
        return
    facts = {
        "files": _where([file["path"] for file in files]),
        "records": "not counted" if records is None else f"{records:,}",
        "size": readable_size(size),
        "compression": " and ".join(kinds),
        "schema": "unknown" if schema is None else f"from {origin}",
    }
    for name, fact in facts.items():
        click.echo(click.style(f"{name:13}", bold=True) + words.printable(short(fact)))
    _features(schema or Schema())


def print_head(preview: words.Preview, as_json: bool) -> None:
    """Print `head` as a table if one fits, and otherwise one record after another."""
    if preview.undecoded:
        say("warning", f"the records are shown as bytes: {preview.undecoded}")
    records, names = preview.records, [words.printable(name) for name in preview.schema]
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
        if max(map(cell_len, words.aligned(rows, [True] * len(rows[0])))) <= room or not records:
            _table(rows, [True, *preview.numeric_columns()])
            return
    indent = min(max(map(cell_len, names), default=0), room // 2)
    for place, (number, record) in enumerate(zip(preview.numbers, records)):
        click.echo("\n" * bool(place) + click.style(f"record {number}", bold=True))
        for name, value in zip(names, record.values()):
            text = words.abridged(value, max(room - indent - 6, 20))
            click.echo(f"  {name}{' ' * (indent - cell_len(name))}  {text}")


def print_verification(report: VerifyReport, as_json: bool) -> None:
    """Print the result of `verify`."""
    if as_json:
        print_json({"ok": report.ok, **dataclasses.asdict(report)})
        return
    for warning in report.warnings:
        say("warning", str(warning))
    for problem in report.problems:
        line(str(problem))
    where = f"in {counted(len(report.files), 'file')} ({readable_size(report.num_bytes)})"
    if report.ok:
        line(f"OK: {counted(report.num_records, 'record')} {where}")
        return
    intact = counted(report.num_records, "intact record")
    cure = "; `tfrio repair` copies those" * bool(report.num_records)
    line(f"FAILED: {counted(len(report.problems), 'problem')}, and {intact} {where}{cure}")


def print_repair(result: RepairResult, to_stderr: bool) -> None:
    """Print the result of `repair`."""
    for problem in result.problems:
        line(str(problem), to_stderr)
    line(f"Kept {_written(result)}", to_stderr)
    lost = f"{counted(result.lost_records or 0, 'record')} lost"
    if result.lost_records is None:
        lost = "with no manifest, the number of lost records is unknown"
    damage = f"{counted(result.lost_bytes, 'damaged byte')} left out; {lost}"
    line(damage if result.problems else "Nothing was damaged", to_stderr)


def print_already_done(result: WriteResult | RepairResult) -> None:
    """Say that a resumed write found nothing left to do."""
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


def print_diff(result: DiffResult, datasets: Sequence[Dataset], as_json: bool) -> None:
    """Print the result of `diff`, and a hint if types may differ only for want of a manifest."""
    if as_json:
        sides = [vars(d) | {"a": _side_json(d.a), "b": _side_json(d.b)} for d in result.differences]
        print_json(vars(result) | {"differences": sides})
    else:
        click.echo(repr(result))
    described = {view_of(each).reader.files[0].file.expected is None for each in datasets}
    if len(described) > 1 and any(each.kind == "feature" for each in result.differences):
        say("note", "only one side has a manifest; --ignore-manifest compares both as stored")
