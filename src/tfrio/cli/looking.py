"""Run the subcommands that show what is in a dataset."""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import click
from click.core import ParameterSource
from rich.cells import cell_len

import tfrio
from tfrio.cli import flags
from tfrio.cli.output import first_to_last, line, print_features, print_table, say, shown
from tfrio.dataset.dataset import view_of
from tfrio.display import html
from tfrio.display import values as words
from tfrio.display.values import counted
from tfrio.progress import readable_size
from tfrio.reading.exports.preview import preview
from tfrio.tools.choice import Choice, read_exploded

_MOST_APPENDS = 31  # --json has them all


def _print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def _open(paths: Sequence[str], args: Namespace, columns: Sequence[str] | None) -> tfrio.Dataset:
    """Open a dataset as the flags say."""
    return read_exploded(
        flags.sources(paths),
        args.explode,
        columns,
        schema=flags.stated_schema(args),
        split=args.input_split,
        serialized=args.serialized,
        manifest=args.input_manifest,
        on_corrupt=args.on_corrupt,
        cache_dir=args.cache_dir,
        workers=args.workers,
        storage_options=args.storage_options,
    )


def _chosen(
    paths: Sequence[str], args: Namespace, columns: Sequence[str] | None, whole_schema: bool = True
) -> tfrio.Dataset:
    """Open these columns of a dataset, and keep the records that the flags choose."""
    choice = Choice.of(args.where, args.sample_fraction, args.limit, args.seed)
    dataset = _open(paths, args, choice.to_read(columns))
    if choice.where and whole_schema:
        dataset.infer_schema()
    return choice.apply(dataset, columns)


def _page_writer(datasets: Sequence[tfrio.Dataset], args: Namespace) -> Callable[[str, str], None]:
    """Check now that --html may be written. Return a function of the page, and of its name."""
    from tfrio.tools.outputs import published, single_target

    output = flags.destination(args.html)
    target = single_target(datasets, output, args.overwrite, args.storage_options)

    def write(page: str, name: str) -> None:
        with published(target, args.overwrite, fsync=None) as sink:
            sink.write(page.encode())
        if args.html != "-":
            line(f"Wrote {name} to {args.html}", to_stderr=args.json)

    return write


def info(args: Namespace) -> None:
    """Print the files and features, or the code that reads them with TensorFlow."""
    if args.tensorflow and (args.json or "-" in args.paths):
        raise click.UsageError("--tensorflow goes with neither --json nor standard input")
    if args.tensorflow and (args.explode or args.serialized):
        raise click.UsageError("--tensorflow goes with neither --explode nor --serialized")
    dataset, schema = _open(args.paths, args, args.columns), None
    try:
        schema = dataset.schema if args.sample else dataset.infer_schema()
    except tfrio.SchemaError as error:
        if args.tensorflow or args.save_schema is not None:
            raise
        say("warning", f"the records are not Examples of one schema: {error}")
    if args.save_schema is not None:
        from tfrio.tools.outputs import single_target

        single_target([dataset], args.save_schema, args.overwrite, args.storage_options)
        dataset.schema.save(args.save_schema, storage_options=args.storage_options)
    if args.tensorflow:
        _print_tensorflow(dataset)
    elif args.json:
        _print_json(_described(dataset, schema, args.sample))
    else:
        _print_facts(_described(dataset, schema, args.sample))
        print_features(schema or tfrio.Schema())


def _print_tensorflow(dataset: tfrio.Dataset) -> None:
    from tfrio.formats.tfds.layouts import AssembledSchema
    from tfrio.frameworks.tensorflow_code import tensorflow_code

    if isinstance(schema := dataset.schema, AssembledSchema):
        schema.tf_parser()  # raises, with the reason
    if not view_of(dataset).is_whole:
        raise click.UsageError("--tensorflow reads whole files, so it cannot take a slice")
    click.echo(tensorflow_code(dataset.files, dataset.compression, schema).encode(), nl=False)


def _described(dataset: tfrio.Dataset, schema: tfrio.Schema | None, sample: bool) -> dict[str, Any]:
    """Gather the JSON of `info`. With `sample`, only manifests give the counts."""
    view = view_of(dataset)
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
    kinds = {file["compression"] or "none" for file in files if file["size"]} or {"none"}
    given, read = view.reader.given, "first records" if sample else "all records"
    keys = ("dtype", "shape", "encoding", "sequence", "nullable", "default")
    features = [
        {"name": name} | {key: words.as_json(getattr(feature, key)) for key in keys}
        for name, feature in (schema or {}).items()
    ]
    return {
        "files": files,
        "num_records": None if None in counts else sum(counts),
        "num_bytes": sum(file["size"] for file in files),
        "compression": kinds.pop() if len(kinds) == 1 else "mixed",
        "version": dataset.version,
        "appends": [{"id": name, "num_records": count} for name, count in dataset.appends],
        "schema_from": read if given.needs_records else given.described_by,
        "features": None if schema is None else features,
    }


def _print_facts(found: dict[str, Any]) -> None:
    facts = {
        "files": first_to_last([file["path"] for file in found["files"]]),
        "records": "not counted" if found["num_records"] is None else f"{found['num_records']:,}",
        "size": readable_size(found["num_bytes"]),
        "compression": found["compression"],
        "schema": "unknown" if found["features"] is None else f"from {found['schema_from']}",
        "version": found["version"] or "none, without a manifest",
    }
    for name, fact in facts.items():
        click.echo(click.style(f"{name:13}", bold=True) + shown(fact))
    if appends := [[each["id"], words.number(each["num_records"])] for each in found["appends"]]:
        if len(appends) > _MOST_APPENDS:
            appends[:-_MOST_APPENDS] = [[f"({len(appends) - _MOST_APPENDS:,} earlier)", ""]]
        click.echo()
        print_table([["append", "records"], *appends], [False, True])


def head(args: Namespace) -> None:
    """Print some records, or write them as a page."""
    if args.html is not None and args.json:
        raise click.UsageError("give either --html or --json, not both")
    has_count = click.get_current_context().get_parameter_source("count") != ParameterSource.DEFAULT
    if args.at and has_count:
        raise click.UsageError("give either -n or --at, not both")
    if not args.at and (limit := args.limit) is not None:  # which needs no index this way
        args.count, args.limit = min(args.count, limit) if has_count else limit, None
    dataset = _chosen(args.paths, args, args.columns, whole_schema=False)
    write_page = None if args.html is None else _page_writer([dataset], args)
    try:
        found = preview(view_of(dataset), args.count, args.at)
    except IndexError as error:
        raise click.BadParameter(str(error), param_hint="--at") from None
    if found.undecoded:
        say("warning", f"the records are shown as bytes: {found.undecoded}")
    if write_page is not None:
        page = html.document(words.files_text(found.files), html.fragment(found))
        write_page(page, counted(len(found.records), "record"))
    elif args.json:
        objects = [json.dumps(words.as_json(record)) for record in found.records]
        click.echo("[\n  " + ",\n  ".join(objects) + "\n]" if objects else "[]")
    elif found.records or found.schema:
        _print_records(found)
    else:
        line("No records")
    if found.damage is not None:
        raise found.damage


def _print_records(found: words.Preview) -> None:
    """Print a table if one fits, and otherwise one record after another."""
    records, names = found.records, [words.printable(name) for name in found.schema]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    for width in (120, 80, 60, 48, 40, 32, 26):
        rows = [["#", *names]]
        for number, record in zip(found.numbers, records):
            rows.append([str(number), *(words.abridged(v, width) for v in record.values())])
        if max(map(cell_len, words.aligned(rows, [True] * len(rows[0])))) <= room or not records:
            print_table(rows, [True, *found.numeric_columns()])
            return
    indent = min(max(map(cell_len, names), default=0), room // 2)
    for place, (number, record) in enumerate(zip(found.numbers, records)):
        click.echo("\n" * bool(place) + click.style(f"record {number}", bold=True))
        for name, value in zip(names, record.values()):
            text = words.abridged(value, max(room - indent - 6, 20))
            click.echo(f"  {name}{' ' * (indent - cell_len(name))}  {text}")


def count(args: Namespace) -> None:
    """Print the number of records."""
    click.echo(len(_chosen(args.paths, args, None)))


def stats(args: Namespace) -> None:
    """Print the statistics, or the changes since other ones."""
    if (args.check or args.threshold is not None) and not args.against:
        raise click.UsageError("--check and --threshold need --against")
    if args.html == "-" and args.json:
        raise click.UsageError("only one of --html and --json can go to standard output")
    datasets = [_chosen(side, args, args.columns) for side in (args.paths, args.against) if side]
    write_page = None if args.html is None else _page_writer(datasets, args)
    now, *before = (dataset.stats(by_dimension=args.by_dimension) for dataset in datasets)
    least = {} if args.threshold is None else {"threshold": args.threshold}
    result = now.compare(before[0], **least) if before else now
    if args.json:
        _print_json(result.to_dict())
    elif args.html is None or (before and args.html != "-"):
        click.echo(repr(result))
    if write_page is not None:
        write_page(result.to_html(), "the report")
    if args.check and result:
        sys.exit(1)


def diff(args: Namespace) -> None:
    """Print the differences, and a hint if types may differ only for want of a manifest."""
    a, b = (_chosen([path], args, args.columns) for path in (args.first, args.second))
    result = tfrio.diff(a, b, ordered=not args.unordered, max_records=args.most)
    if args.json:
        differences = [words.as_json(vars(each)) for each in result.differences]
        _print_json(vars(result) | {"differences": differences})
    else:
        click.echo(repr(result))
    described = {view_of(each).reader.files[0].file.expected is None for each in (a, b)}
    if len(described) > 1 and any(each.kind == "feature" for each in result.differences):
        say("note", "only one side has a manifest; --ignore-manifest compares both as stored")
    if not result.equal:
        sys.exit(1)


def extract(args: Namespace) -> None:
    """Write the files, and print how many."""
    from tfrio.tools.extract import extract

    dataset, folder = _chosen(args.paths, args, None), args.folder
    files, nbytes, nulls = extract(dataset, folder, args.data, args.name, args.by, args.progress)
    line(f"Wrote {counted(files, 'file')} ({readable_size(nbytes)}) in {folder}")
    if nulls:
        say("warning", f"passed over {counted(nulls, 'record')} with no value")


def verify(args: Namespace) -> None:
    """Print each problem, and a summary."""
    given = {name: getattr(args, name) for name in ("workers", "storage_options", "progress")}
    report = tfrio.verify(flags.sources(args.paths), manifest=args.input_manifest, **given)
    if args.json:
        _print_json({"ok": report.ok, **dataclasses.asdict(report)})
        sys.exit(0 if report.ok else 1)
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
    sys.exit(1)
