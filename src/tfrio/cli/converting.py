"""The command `convert`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

import tfrio
from tfrio.cli import flags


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
@flags.tfds_split
@flags.choosing
@flags.listed("--drop", "Leave these columns out.")
@click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    callback=flags.parsed_by(flags.renames),
    help="Give a column another name. Repeatable.",
)
@click.option("--strict", is_flag=True, help="Fail unless the records have exactly the schema.")
@flags.picking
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
@flags.listed("--partition-by", "Write a folder such as date=2024-03-31/ for each value.")
@flags.listed("--sidecar", "Put these columns in a Parquet file beside each shard.")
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
        display.already_done(result)
    else:
        display.converted(result, to_stderr=output == "-")
