"""The commands `verify`, `repair` and `index`."""

from __future__ import annotations

import sys
from typing import Any

import click

import tfrio
from tfrio.cli import flags


@click.command(short_help="Check every checksum and the manifest.")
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


@click.command(short_help="Copy every intact record of damaged files.")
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
        display.already_done(result)
    display.repaired(result, to_stderr=output == "-")


@click.command(short_help="Write the index that DALI reads.")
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

    for path in flags.read(paths, given).write_index(output):
        display.line(path)
