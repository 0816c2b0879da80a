"""The `tfrio` command. The library is imported inside each command, so that help is instant."""

from __future__ import annotations

import dataclasses
import io
import sys
from typing import Any

import click

import tfrio
from tfrio.cli import flags
from tfrio.cli.messages import reported


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with reported():
            return super().invoke(ctx)


@click.group(
    "tfrio",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tfrio.__version__, message="tfrio %(version)s")
def main() -> None:
    """Convert, look inside, verify and repair TFRecord files.

    A PATH is a file, the name that a sharded set was written under, a folder, a glob or a URL.
    The exit code is 0 on success, 1 for bad data or a failure, and 2 for wrong usage.

    \b
    Examples:
      tfrio convert table.csv train.tfrecord --shards 8
      tfrio head train.tfrecord
      tfrio verify 's3://bucket/data/*.tfrecord.gz'
    """


@main.command(short_help="Convert files to TFRecord, or TFRecord to other formats.")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.argument("output")
@click.option(
    "--from",
    "input_format",
    metavar="FORMAT",
    type=click.Choice(["csv", "jsonl", "parquet", "numpy", "folder", "tfrecord"]),
    help="csv, jsonl, parquet, numpy, folder or tfrecord, if names mislead.",
)
@click.option(
    "--to",
    "output_format",
    metavar="FORMAT",
    type=click.Choice(["tfrecord", "parquet", "jsonl", "csv", "tsv"]),
    help="tfrecord, parquet, jsonl, csv or tsv, if the name does not say.",
)
@flags.choosing
@click.option(
    "--slice",
    "slices",
    metavar="NAME=A:B",
    multiple=True,
    callback=flags.parsed_by(flags.slices),
    help="Make a feature of some columns of a 2-D array. Repeatable.",
)
@click.option(
    "--split",
    metavar="A=0.8,B=0.2",
    callback=flags.parsed_by(flags.fractions),
    help="Share the records among outputs, named by {split} in OUTPUT.",
)
@flags.listed("--split-by", "Keep records together that are equal in these.")
@flags.listed("--sidecar", "Put these columns in a Parquet file beside each shard.")
@click.option("--shuffle/--no-shuffle", default=None, help="Mix class folders' files (default).")
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Of split and shuffle."
)
@click.option("--exact", is_flag=True, help="Do not guard CSV output against formulas.")
@flags.skip_corrupt
@flags.writing
@flags.finding
@flags.csv
def convert(
    inputs: tuple[str, ...],
    output: str,
    split: dict[str, float] | None,
    split_by: list[str] | None,
    skip_corrupt: bool,
    **given: Any,
) -> None:
    """Convert CSV, TSV, JSON Lines, Parquet, .npy, .npz or a folder with a subfolder per class to
    TFRecord. Or convert TFRecord to Parquet, JSON Lines, CSV, or TFRecord again.

    \b
    Examples:
      tfrio convert sales.csv sales.tfrecord --feature zip=string
      tfrio convert 'logs/*.parquet' logs.tfrecord.gz --max-shard-bytes 256MB
      tfrio convert a.npy a.tfrecord --slice X=0:42 --slice y=42
      tfrio convert photos/ '{split}.tfrecord' --split train=0.9,test=0.1
      tfrio convert train.tfrecord train.parquet
      tfrio convert train.tfrecord - --to jsonl
    """
    from tfrio.cli import display

    if split_by and not split:
        raise click.UsageError("--split-by needs --split")
    fields = [field.name for field in dataclasses.fields(tfrio.CsvOptions)]
    csv = tfrio.CsvOptions(**{name: given.pop(name) for name in fields})
    result = tfrio.convert(
        flags.sources(inputs),
        flags.destination(output),
        csv=csv,
        split=tfrio.Split(split, by=split_by, seed=given["seed"]) if split else None,
        on_corrupt="skip" if skip_corrupt else "raise",
        **flags.output_options(given),
    )
    if result.already_done:
        _say_already_done(result)
    else:
        display.converted(result, to_stderr=output == "-")


def _say_already_done(result: tfrio.WriteResult | tfrio.RepairResult) -> None:
    from tfrio.cli import display

    display.line(
        f"Already done: an earlier run wrote {display.counted(result.num_records, 'record')}, so "
        "nothing was written. To write the output again, pass --overwrite"
    )


def _read(paths: tuple[str, ...], given: dict[str, Any]) -> tfrio.Dataset:
    manifest, skip = not given.pop("ignore_manifest"), given.pop("skip_corrupt", False)
    return tfrio.read(
        flags.sources(paths), manifest=manifest, on_corrupt="skip" if skip else "raise", **given
    )


@main.command(short_help="Show the files, the number of records and the features.")
@flags.paths
@click.option("--tensorflow", is_flag=True, help="Print code that reads it with TensorFlow alone.")
@click.option("--sample", is_flag=True, help="With no manifest, read only the first records.")
@flags.as_json
@flags.choosing
@flags.skip_corrupt
@flags.finding
def info(
    paths: tuple[str, ...], tensorflow: bool, sample: bool, as_json: bool, **given: Any
) -> None:
    """Show the files, records, size, compression, and each feature's type, shape and nulls.

    Files with no manifest are read to the end, unless --sample is given.

    \b
    Examples:
      tfrio info train.tfrecord
      tfrio info train.tfrecord --tensorflow > load.py
    """
    from tfrio.cli import display
    from tfrio.frameworks.tensorflow_code import tensorflow_code
    from tfrio.tools.describe import describe

    if tensorflow and (as_json or "-" in paths):
        raise click.UsageError("--tensorflow goes with neither --json nor standard input")
    dataset = _read(paths, given)
    if tensorflow:
        schema = dataset.schema if sample else dataset.infer_schema()
        click.echo(tensorflow_code(dataset.files, dataset.compression, schema).encode(), nl=False)
    else:
        display.described(describe(dataset, sample), as_json)


@main.command(short_help="Show the first records.")
@flags.paths
@click.option(
    "-n", "count", type=click.IntRange(0), default=10, metavar="N", help="How many; 10 by default."
)
@click.option("--html", metavar="FILE", help="Write a page with thumbnails and sparklines.")
@click.option("--overwrite", is_flag=True, help="Replace that page if it exists.")
@flags.as_json
@flags.choosing
@flags.skip_corrupt
@flags.finding
def head(
    paths: tuple[str, ...],
    count: int,
    html: str | None,
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show the first records, with long values abridged. --json gives them in full.

    \b
    Examples:
      tfrio head train.tfrecord -n 3 --columns label,text
      tfrio head photos.tfrecord -n 50 --html photos.html
    """
    from tfrio.cli import display
    from tfrio.reading.preview import preview

    if html is not None and as_json:
        raise click.UsageError("give either --html or --json, not both")
    dataset = _read(paths, given)
    first = preview(dataset._view, count)
    if html is None:
        display.previewed(first, as_json)
    else:
        from tfrio.display.html import page
        from tfrio.tools.publishing import published, single_target

        target = single_target(
            dataset, flags.destination(html), overwrite, given["storage_options"]
        )
        with published(target, overwrite, fsync=False) as sink:
            sink.write(page(first).encode())
        if html != "-":
            display.line(f"Wrote {display.counted(len(first.records), 'record')} to {html}")
    if first.damage is not None:
        raise first.damage


@main.command(short_help="Check every checksum and the manifest.")
@flags.paths
@flags.as_json
@flags.progress
@flags.finding
def verify(paths: tuple[str, ...], as_json: bool, ignore_manifest: bool, **given: Any) -> None:
    """Check every checksum, the end of each compressed stream, and the manifest. Report each
    damaged range, and warn of files that TensorFlow would silently cut short.

    \b
    Examples:
      tfrio verify train.tfrecord
      tfrio verify 'data/*.tfrecord.gz' --json
    """
    from tfrio.cli import display

    report = tfrio.verify(flags.sources(paths), manifest=not ignore_manifest, **given)
    display.verified(report, as_json)
    if not report.ok:
        sys.stdout.flush()
        raise SystemExit(1)


@main.command(short_help="Copy every intact record of damaged files.")
@flags.paths
@click.argument("output")
@flags.writing
@flags.finding
def repair(paths: tuple[str, ...], output: str, **given: Any) -> None:
    """Copy every intact record to OUTPUT, and say what was lost. The input is never changed.

    \b
    Examples:
      tfrio repair broken.tfrecord fixed.tfrecord
      tfrio repair 'old/*.tfrecord.gz' new/train.tfrecord.gz --shards 8
    """
    from tfrio.cli import display

    options = flags.output_options(given)
    result = tfrio.repair(flags.sources(paths), flags.destination(output), **options)
    if result.already_done:
        _say_already_done(result)
    display.repaired(result, to_stderr=output == "-")


@main.command(short_help="Write the index that DALI reads.")
@flags.paths
@click.option("-o", "--output", metavar="PATH", help="A folder, or the name of the one index.")
@flags.finding
def index(paths: tuple[str, ...], output: str | None, **given: Any) -> None:
    """Write the text index that DALI and the tfrecord package read, one for each file.

    \b
    Examples:
      tfrio index train.tfrecord
      tfrio index 'data/*.tfrecord' --output indexes/
    """
    from tfrio.cli import display

    for path in _read(paths, given).write_index(output):
        display.line(path)
