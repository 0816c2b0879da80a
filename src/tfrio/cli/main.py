"""The `tfrio` command. The library is imported inside each command, so that help is instant."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

import tfrio
from tfrio.cli import checking, converting, looking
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


for command in (
    converting.convert,
    looking.info,
    looking.head,
    looking.count,
    looking.stats,
    looking.diff,
    looking.extract,
    checking.verify,
    checking.repair,
    checking.index,
):
    main.add_command(command)
