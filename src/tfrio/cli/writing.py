"""Run the subcommands that write or change files."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from typing import Any

import click

import tfrio
from tfrio.cli import flags
from tfrio.cli.output import first_to_last, line, print_features, say
from tfrio.display.values import counted
from tfrio.progress import readable_size

_MOST_FEATURES = 12  # in the summary of a conversion
_MOST_FILES = 8


def _write_options(args: Namespace) -> dict[str, Any]:
    """Turn the flags into keyword arguments. Most of them have the library's own names."""
    given = {name: value for name, value in vars(args).items() if name not in ("paths", "output")}
    modes = [
        mode for mode in ("overwrite", "resume", "append", "replace") if given.pop(mode, False)
    ]
    if len(modes) > 1:
        raise click.UsageError(f"give either --{modes[0]} or --{modes[1]}, not both")
    for flag, name in (("no_sidecar", "sidecar"), ("no_partitions", "partition_by")):
        if given.pop(flag, False):
            given[name] = given.get(name) or []
    return given | {"mode": modes[0] if modes else "error"}


def _written(result: tfrio.WriteResult | tfrio.RepairResult) -> str:
    size = readable_size(result.num_bytes)
    return f"{counted(result.num_records, 'record')} ({size}) in {first_to_last(result.files)}"


def _already_done(records: int) -> str:
    return (
        f"Already done: an earlier run wrote {counted(records, 'record')}, so nothing was "
        "written. To write the output again, pass --overwrite"
    )


def convert(args: Namespace) -> None:
    """Convert, and print what was written and what was left out."""
    given = _write_options(args)
    del given["schema_file"], given["split_by"]
    if args.split:
        given["split"] = tfrio.Split(args.split, by=args.split_by, seed=args.seed)
    elif args.split_by:
        raise click.UsageError("--split-by needs --split")
    csv = {field.name: given.pop(field.name) for field in dataclasses.fields(tfrio.CsvOptions)}
    given |= {"schema": flags.stated_schema(args), "csv": tfrio.CsvOptions(**csv)}
    result = tfrio.convert(flags.sources(args.paths), flags.destination(args.output), **given)
    if result.already_done:
        has_append = f"Already done: the set has the append {args.append_id!r}"
        line(has_append if args.append_id else _already_done(result.num_records))
        return
    for item, reason in result.skipped[:_MOST_FILES]:
        say("warning", f"left out {item}: {reason}")
    if len(result.skipped) > _MOST_FILES:
        say("warning", f"left out {len(result.skipped) - _MOST_FILES:,} more")
    for part in result.splits.values() or [result]:
        replaced = f", in place of {part.num_deleted:,}" * args.replace
        line(f"Wrote {_written(part)}{replaced}", to_stderr=args.output == "-")
    if args.output != "-":
        print_features(result.schema, _MOST_FEATURES)


def repair(args: Namespace) -> None:
    """Repair, and print what was kept and what was lost."""
    given = _write_options(args)
    result = tfrio.repair(flags.sources(args.paths), flags.destination(args.output), **given)
    if result.already_done:
        line(_already_done(result.num_records))
    lost = "with no manifest, the number of lost records is unknown"
    if result.lost_records is not None:
        lost = f"{counted(result.lost_records, 'record')} lost"
    damage = f"{counted(result.lost_bytes, 'damaged byte')} left out; {lost}"
    summary = damage if result.problems else "Nothing was damaged"
    for text in (*map(str, result.problems), f"Kept {_written(result)}", summary):
        line(text, to_stderr=args.output == "-")


def delete(args: Namespace) -> None:
    """Delete, and print what went."""
    result = tfrio.delete(**vars(args))
    verb = "Would delete" if args.dry_run else "Deleted"
    _print_change(f"{verb} {counted(result.num_deleted, 'record')}", result)


def compact(args: Namespace) -> None:
    """Compact, and print what was joined."""
    result = tfrio.compact(**vars(args))
    verb = "Would join small shards into" if args.dry_run else "Joined small shards into"
    joined = f"{verb} {counted(len(result.rewritten), 'file')}"
    _print_change(joined if result.rewritten or result.removed else "Nothing to join", result)


def _print_change(summary: str, result: tfrio.ChangeResult) -> None:
    if result.dry_run:
        for verb, files in (("write", result.rewritten), ("remove", result.removed)):
            for file in files:
                line(f"Would {verb} {file}")
    left = f"{counted(result.num_records, 'record')} in {counted(len(result.files), 'file')}"
    line(f"{summary}, leaving {left}")


def index(args: Namespace) -> None:
    """Write the text indexes, and print their paths."""
    access = {"workers": args.workers, "storage_options": args.storage_options}
    dataset = tfrio.read(flags.sources(args.paths), manifest=args.input_manifest, **access)
    for path in dataset.write_index(args.output):
        line(path)
