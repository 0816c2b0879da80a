"""Declare the `tfrio` command: its subcommands, their flags and their help.

The code of a subcommand, and with it the library, is imported only to run it, so help is instant.
"""

from __future__ import annotations

import argparse
import inspect
import pkgutil
import textwrap
from typing import Any

import click

import tfrio
from tfrio.cli import flags
from tfrio.cli.flags import either, option, repeatable, switch


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of this file


@click.group(
    "tfrio",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tfrio.__version__, message="tfrio %(version)s")
def main() -> None:
    """Convert, look inside, change, verify and repair TFRecord files.

    A PATH is a file, the name that a sharded set was written under, a folder, a glob or a URL.
    The exit code is 0 on success, 1 for bad data or a failure, and 2 for wrong usage.

    \b
    Examples:
      tfrio convert table.csv train.tfrecord --shards 8
      tfrio head train.tfrecord
      tfrio verify 's3://bucket/data/*.tfrecord.gz'
    """


def _command(function: str, help: str, *parameters: click.Parameter) -> None:
    """Add the subcommand that a function of this package runs, given as "module:name".

    `help` starts with the summary, and its last paragraph holds the examples.
    """

    def run(**given: Any) -> None:
        from tfrio.cli.output import reported

        with reported():
            pkgutil.resolve_name(f"tfrio.cli.{function}")(argparse.Namespace(**given))

    text, _, examples = inspect.cleandoc(help).rpartition("\n\n")
    main.command(
        function.partition(":")[2],
        params=list(parameters),
        short_help=text.partition("\n")[0],
        help=f"{text}\n\n\b\nExamples:\n{textwrap.indent(examples, '  ')}",
    )(run)


_SHARE, _COUNT, _POSITIVE = click.FloatRange(0, 1), click.IntRange(0), click.IntRange(1)
_INPUT_FORMATS = click.Choice(["csv", "jsonl", "parquet", "numpy", "folder", "tfrecord"])
_OUTPUT_FORMATS = click.Choice(["tfrecord", "parquet", "jsonl", "csv", "tsv"])

_PATHS = click.Argument(["paths"], metavar="PATH...", nargs=-1, required=True)
_JSON = switch("--json", "Print JSON.")
_PROGRESS = either("--progress/--no-progress", "By default, a bar is shown at a terminal.")
_FSYNC = either("--fsync/--no-fsync", "Survive a power cut. By default, if existing data changes.")
_OVERWRITE = switch("--overwrite", "Replace the output if it exists.")
_COLUMNS = repeatable("--columns", "Keep only these features.")
_MANIFEST = switch("--ignore-manifest input_manifest", "Read files as they are.", True, False)
_ACCESS = (
    option("--workers", "N", "Threads. By default, all cores.", type=_POSITIVE),
    repeatable(
        "--storage-option storage_options",
        "For URLs, such as anon=true. Repeatable.",
        "KEY=VALUE",
        flags.storage_options,
    ),
)
_VIEW = (
    option("--schema schema_file", "FILE", "The features of a saved schema."),
    repeatable(
        "--feature schema",
        "A feature's dtype, encoding (raw, tensor), shape (28x28, Nx4), 'sequence', 'nullable' or "
        "default=VALUE, joined by colons: zip=string, X=float64:raw. Repeatable.",
        "NAME=SPEC",
        flags.features,
    ),
    option("--tfds-split input_split", "NAME", "Read this split of a TFDS folder: train[:10%]."),
    option("--serialized", "NAME", "Read each record as one bytes feature of this name."),
    repeatable("--explode", "Make a record of each item of these lists, or of a group."),
    switch("--skip-corrupt on_corrupt", "Pass over damage, with a warning.", "raise", "skip"),
    _MANIFEST,
)
_SOURCE = (*_VIEW, option("--cache-dir", "FOLDER", "Keep remote files for the next run."), *_ACCESS)
_CHOICE = (
    option("--where", "CONDITION", "Keep records such as \"age > 17 and city == 'Oslo'\"."),
    option("--sample-fraction", "X", "Then a random share of them.", type=_SHARE),
    option("--limit", "N", "Then at most N.", type=_COUNT),
    option("--seed", "N", "Fixes what is random.", type=_COUNT, default=0),
)
_DATASET = (_COLUMNS, *_CHOICE, *_SOURCE)
_WRITING = (
    option("--shards", "N", "Write this many files.", type=_POSITIVE),
    option("--max-shard-bytes", "SIZE", "Or files of up to, say, 256MB."),
    option("--max-shard-records", "N", "Or of up to N records.", type=_POSITIVE),
    option("--compression", "KIND", "none, gzip or zlib. By default, as named.", default="infer"),
    option("--compression-level", "N", "By default, 2.", type=click.IntRange(0, 9)),
    _OVERWRITE,
    switch("--resume", "Keep the shards of an interrupted run."),
    switch("--no-sidecar", "Do not copy the sidecars of TFRecord input."),
    switch("--no-manifest manifest", "Write no _tfrio folder.", True, False),
    _FSYNC,
    _PROGRESS,
    *_ACCESS,
)
_CHANGING = (
    click.Argument(["path"], metavar="SET"),
    switch("--dry-run", "Only say what would change."),
    _FSYNC,
    _PROGRESS,
    *_ACCESS,
)
_CSV = (
    option("--delimiter", "CHAR", "CSV: the character between cells."),
    option("--quote", "CHAR", "CSV: the quote, or '' for none.", default='"'),
    option("--encoding", "CODEC", "CSV: such as cp1252."),
    option("--decimal", "CHAR", "CSV: the decimal mark."),
    option("--thousands", "CHAR", "CSV: the mark between groups of digits."),
    option("--date-order", "[dmy|mdy]", "CSV: for 03/04/2024.", type=click.Choice(["dmy", "mdy"])),
    option("--skip-rows", "N", "CSV: lines above the header.", type=_COUNT),
    repeatable("--names", "CSV: the columns of a file with no header."),
    repeatable("--missing", "CSV: the cells that mean no value."),
    either("--keep-empty-rows/--drop-empty-rows", "CSV: rows of empty cells, kept as nulls."),
    either("--keep-totals/--drop-totals", "CSV: a last row such as Total,60."),
    either("--keep-extra-headers/--drop-extra-headers", "CSV: units, or a repeated header."),
)

_command(
    "writing:convert",
    """Convert files to TFRecord, or TFRecord to other formats.

    It takes CSV, TSV, JSON Lines, Parquet, .npy, .npz or a folder with a subfolder per class. From
    TFRecord it makes Parquet, JSON Lines, CSV, TSV, or TFRecord again.

    tfrio convert sales.csv sales.tfrecord --feature zip=string
    tfrio convert 'logs/*.parquet' logs.tfrecord.gz --max-shard-bytes 256MB
    tfrio convert a.npy a.tfrecord --slice X=0:42 --slice y=42
    tfrio convert photos/ '{split}.tfrecord' --split train=0.9,test=0.1
    tfrio convert all.parquet adults.tfrecord --where "age >= 18" --drop id --shuffle
    tfrio convert today.csv clicks.tfrecord --append --append-id 2024-03-31
    tfrio convert fixed.csv clicks.tfrecord --replace --append-id 2024-03-31
    tfrio convert train.tfrecord train.parquet
    tfrio convert train.tfrecord - --to jsonl""",
    click.Argument(["paths"], metavar="INPUT...", nargs=-1, required=True),
    click.Argument(["output"]),
    click.Option(["--from", "input_format"], type=_INPUT_FORMATS, help="If the names mislead."),
    click.Option(["--to", "output_format"], type=_OUTPUT_FORMATS, help="If the name does not say."),
    *_VIEW,
    _COLUMNS,
    repeatable("--drop", "Leave these columns out."),
    repeatable("--rename", "Give a column another name. Repeatable.", "OLD=NEW", flags.renames),
    switch("--strict", "Fail unless the records have exactly the schema."),
    *_CHOICE,
    repeatable("--slice slices", "Cut a feature from a 2-D array.", "NAME=A:B", flags.slices),
    repeatable("--split", "One output for each {split} in OUTPUT.", "A=0.8,B=0.2", flags.fractions),
    repeatable("--split-by", "Keep records together that are equal in these."),
    repeatable("--partition-by", "Write a folder such as date=2024-03-31/ for each value."),
    switch("--no-partitions", "Do not keep the partitions of a set."),
    repeatable("--sidecar", "Put these columns in a Parquet file beside each shard."),
    option("--sidecar-name", "NAME", "Such as 'ids_{shard}.parquet'."),
    option("--tfds", "NAME", "Add the metadata of a TFDS dataset of this name."),
    switch("--append", "Add the records to OUTPUT, or create it."),
    switch(
        "--replace",
        "Replace the partitions of OUTPUT that the input has rows for. Or the records of an "
        "--append-id, or those that match --where, which every new record must then match too.",
    ),
    option("--append-id", "ID", "Name an append. Repeating it with --append adds nothing."),
    either("--shuffle/--no-shuffle", "Write in a random order. By default, only class folders."),
    switch("--exact", "Do not guard CSV output against formulas."),
    *_WRITING,
    *_CSV,
)
_command(
    "looking:info",
    """Show the files, records, version, appends and features.

    Files with no manifest are read to the end, unless --sample is given.

    tfrio info train.tfrecord
    tfrio info train.tfrecord --tensorflow > load.py""",
    _PATHS,
    switch("--tensorflow", "Print code that reads it with TensorFlow alone."),
    switch("--sample", "With no manifest, read only the first records."),
    option("--save-schema", "FILE", "Write the schema, for --schema."),
    _OVERWRITE,
    _JSON,
    _COLUMNS,
    *_SOURCE,
)
_command(
    "looking:head",
    """Show the first records, or those at some positions.

    Long values are abridged. --json gives them in full.

    tfrio head train.tfrecord -n 3 --columns label,text
    tfrio head train.tfrecord --at 5000,-1
    tfrio head bridge/1.0.0 --tfds-split train --explode steps
    tfrio head photos.tfrecord --where "label == 3" -n 50 --html photos.html""",
    _PATHS,
    option("-n count", "N", "How many; 10 by default.", type=_COUNT, default=10),
    repeatable("--at", "Positions instead, from 0. -1 is the last.", "I,A:B", flags.positions),
    option("--html", "FILE", "Write a page with thumbnails and sparklines."),
    _OVERWRITE,
    _JSON,
    *_DATASET,
)
_command(
    "looking:count",
    """Print the number of records.

    Where a manifest gives it, no record is read.

    tfrio count train.tfrecord
    tfrio count train.tfrecord --where 'label == 1 and len(ids) > 8'""",
    _PATHS,
    *_DATASET,
)
_command(
    "looking:stats",
    """Show each feature's nulls, range and top values, or what has changed.

    tfrio stats train.tfrecord --html report.html
    tfrio stats today.tfrecord --against yesterday.tfrecord --check""",
    _PATHS,
    option("--against", "PATH", "Show the changes since this dataset, worst first.", multiple=True),
    option("--threshold", "X", "The least drift to report; 0.1 by default.", type=_SHARE),
    switch("--check", "Exit with 1 if there are changes."),
    repeatable("--by-dimension", "Add figures for each position of these features' last axis."),
    option("--html", "FILE", "Write a report with charts."),
    _OVERWRITE,
    _JSON,
    *_DATASET,
)
_command(
    "looking:diff",
    """Compare the records of two datasets.

    Shards and compression make no difference. The exit code is 1 if the values differ.

    tfrio diff old.tfrecord new.tfrecord
    tfrio diff sorted.tfrecord shuffled.tfrecord --unordered""",
    click.Argument(["first"]),
    click.Argument(["second"]),
    switch("--unordered", "Ignore the order of the records."),
    option("-n most", "N", "Records to describe; 10 by default.", type=_COUNT, default=10),
    _JSON,
    *_DATASET,
)
_command(
    "looking:extract",
    """Write the values of a bytes or text feature as files.

    FOLDER must be new or empty.

    tfrio extract photos.tfrecord photos/ --name path
    tfrio extract train.tfrecord sample/ --data image --by label --limit 100""",
    _PATHS,
    click.Argument(["folder"]),
    option("--data", "FEATURE", "The files' content, unless only one is bytes."),
    option("--name", "FEATURE", "Their names. By default, they are numbered."),
    option("--by", "FEATURE", "Make a subfolder for each value of this."),
    _PROGRESS,
    *_CHOICE,
    *_SOURCE,
)
_command(
    "writing:delete",
    """Remove some records from a set and its sidecars.

    SET is the name that it was written under, or its folder. With {split}, it is every split.

    tfrio delete lake/data.tfrecord --where "user == 7" --dry-run
    tfrio delete lake --where "day < 2024-03-01"
    tfrio delete 'clicks/{split}.tfrecord' --append-id 2024-03-31""",
    option("--where", "CONDITION", "The records to remove, by features or sidecar columns."),
    option("--append-id", "ID", "Those of this append. With --where, those that match both."),
    *_CHANGING,
)
_command(
    "writing:compact",
    """Join a set's small shards, within each partition.

    tfrio compact lake/data.tfrecord --dry-run
    tfrio compact 'clicks/{split}.tfrecord' --max-shard-bytes 1GB""",
    option("--max-shard-bytes", "SIZE", "Of a joined shard; 256MB by default.", default="256MB"),
    *_CHANGING,
)
_command(
    "looking:verify",
    """Check every checksum and the manifest.

    It reports each damaged range, and warns of files that TensorFlow would silently cut short.

    tfrio verify train.tfrecord
    tfrio verify 'data/*.tfrecord.gz' --json""",
    _PATHS,
    _JSON,
    _PROGRESS,
    _MANIFEST,
    *_ACCESS,
)
_command(
    "writing:repair",
    """Copy every intact record of damaged files.

    It says what was lost, and never changes the input.

    tfrio repair broken.tfrecord fixed.tfrecord
    tfrio repair 'old/*.tfrecord.gz' new/train.tfrecord.gz --shards 8""",
    _PATHS,
    click.Argument(["output"]),
    _MANIFEST,
    *_WRITING,
)
_command(
    "writing:index",
    """Write the text index that DALI and the tfrecord package read.

    tfrio index train.tfrecord
    tfrio index 'data/*.tfrecord' --output indexes/""",
    _PATHS,
    option("-o --output", "PATH", "A folder, or the name of the one index."),
    _MANIFEST,
    *_ACCESS,
)
