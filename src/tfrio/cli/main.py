"""Define the `tfrio` command, and its subcommands that convert, verify, repair and index.

The library is imported inside each subcommand, so that help is instant.
"""

from __future__ import annotations

import dataclasses
import io
import sys
from typing import Any

import click

import tfrio
from tfrio.cli import flags, looking
from tfrio.cli.messages import fail, reported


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


@click.command(short_help="Convert files to TFRecord, or TFRecord to other formats.")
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
@flags.view_options
@flags.feature_options
@flags.repeatable("--drop", help="Leave these columns out.")
@flags.repeatable(
    "--rename",
    metavar="OLD=NEW",
    parse=flags.renames,
    help="Give a column another name. Repeatable.",
)
@click.option("--strict", is_flag=True, help="Fail unless the records have exactly the schema.")
@flags.record_options
@flags.repeatable(
    "--slice",
    "slices",
    metavar="NAME=A:B",
    parse=flags.slices,
    help="Make a feature of some columns of a 2-D array. Repeatable.",
)
@click.option(
    "--split",
    metavar="A=0.8,B=0.2",
    callback=flags.parsed_by(flags.fractions),
    help="Share the records among outputs, named by {split} in OUTPUT.",
)
@flags.repeatable("--split-by", help="Keep records together that are equal in these.")
@flags.repeatable("--partition-by", help="Write a folder such as date=2024-03-31/ for each value.")
@flags.repeatable("--sidecar", help="Put these columns in a Parquet file beside each shard.")
@click.option("--no-sidecar", is_flag=True, help="Do not copy the sidecars of TFRecord input.")
@click.option("--no-partitions", is_flag=True, help="Do not keep the partitions of a set.")
@click.option("--sidecar-name", metavar="NAME", help="Such as 'ids_{shard}.parquet'.")
@click.option("--tfds", metavar="NAME", help="Add the metadata of a TFDS dataset of this name.")
@click.option("--append", is_flag=True, help="Add the records to OUTPUT, or create it.")
@click.option("--append-id", metavar="ID", help="Do nothing if an append with this id is there.")
@click.option(
    "--shuffle/--no-shuffle",
    default=None,
    help="Write in a random order. By default, only class folders are.",
)
@click.option("--exact", is_flag=True, help="Do not guard CSV output against formulas.")
@flags.skip_corrupt
@flags.write_options
@flags.input_options
@flags.csv_options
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
      tfrio convert all.parquet adults.tfrecord --where "age >= 18" --drop id --shuffle
      tfrio convert today.csv clicks.tfrecord --append --append-id 2024-03-31
      tfrio convert train.tfrecord train.parquet
      tfrio convert train.tfrecord - --to jsonl
    """
    from tfrio.cli import display

    if split_by and not split:
        raise click.UsageError("--split-by needs --split")
    for flag, name in (("no_sidecar", "sidecar"), ("no_partitions", "partition_by")):
        if given.pop(flag):
            given[name] = given[name] or []
    given["schema"] = flags.stated_schema(given)
    fields = [field.name for field in dataclasses.fields(tfrio.CsvOptions)]
    csv = tfrio.CsvOptions(**{name: given.pop(name) for name in fields})
    result = tfrio.convert(
        flags.sources(inputs),
        flags.destination(output),
        input_split=given.pop("tfds_split"),
        csv=csv,
        split=tfrio.Split(split, by=split_by, seed=given["seed"]) if split else None,
        on_corrupt="skip" if skip_corrupt else "raise",
        **flags.output_options(given),
    )
    if result.already_done and given["append_id"]:
        display.line(f"Already done: the set has the append {given['append_id']!r}")
    elif result.already_done:
        display.print_already_done(result)
    else:
        display.print_conversion(result, to_stderr=output == "-")


@click.command(short_help="Check every checksum and the manifest.")
@flags.paths
@flags.as_json
@flags.progress
@flags.input_options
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
    display.print_verification(report, as_json)
    if not report.ok:
        fail()


@click.command(short_help="Copy every intact record of damaged files.")
@flags.paths
@click.argument("output")
@flags.write_options
@flags.input_options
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
        display.print_already_done(result)
    display.print_repair(result, to_stderr=output == "-")


@click.command(short_help="Write the index that DALI reads.")
@flags.paths
@click.option("-o", "--output", metavar="PATH", help="A folder, or the name of the one index.")
@flags.input_options
def index(paths: tuple[str, ...], output: str | None, **given: Any) -> None:
    """Write the text index that DALI and the tfrecord package read, one for each file.

    \b
    Examples:
      tfrio index train.tfrecord
      tfrio index 'data/*.tfrecord' --output indexes/
    """
    from tfrio.cli import display

    for path in flags.read(paths, given).write_index(output):
        display.line(path)


for command in (convert, *looking.COMMANDS, verify, repair, index):
    main.add_command(command)
