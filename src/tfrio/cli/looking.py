"""Define the subcommands that show what is in a dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click
from click.core import ParameterSource

import tfrio
from tfrio.cli import flags
from tfrio.cli.messages import fail, say


def _chosen(
    paths: Sequence[str], given: dict[str, Any], whole_schema: bool = True
) -> tfrio.Dataset:
    """Open a dataset, and keep the records and features that the flags choose."""
    from tfrio.tools.choice import Choice

    given = dict(given)
    choice = Choice.of(*map(given.pop, ("where", "sample_fraction", "limit", "seed")))
    dataset = flags.read(paths, given | {"columns": choice.to_read(given["columns"])})
    if choice.where and whole_schema:
        dataset.infer_schema()
    return choice.apply(dataset, given["columns"])


def _file_writer(
    datasets: Sequence[tfrio.Dataset], path: str, overwrite: bool, given: dict[str, Any]
) -> Callable[[str], None]:
    """Check now that a file may be written, and return the function that writes its text."""
    from tfrio.tools.export import published, single_target

    output = flags.destination(path)
    for dataset in datasets:
        target = single_target(dataset, output, overwrite, given["storage_options"])

    def write(text: str) -> None:
        with published(target, overwrite, fsync=None) as sink:
            sink.write(text.encode())

    return write


@click.command(short_help="Show the files, the number of records and the features.")
@flags.paths
@click.option("--tensorflow", is_flag=True, help="Print code that reads it with TensorFlow alone.")
@click.option("--sample", is_flag=True, help="With no manifest, read only the first records.")
@click.option("--save-schema", metavar="FILE", help="Write the schema, for --schema.")
@flags.overwrite
@flags.as_json
@flags.feature_options
@flags.source_options
def info(
    paths: tuple[str, ...],
    tensorflow: bool,
    sample: bool,
    save_schema: str | None,
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show the files, records, size, compression, and each feature's type, shape and nulls.

    Files with no manifest are read to the end, unless --sample is given.

    \b
    Examples:
      tfrio info train.tfrecord
      tfrio info train.tfrecord --tensorflow > load.py
    """
    from tfrio.cli import display
    from tfrio.dataset.dataset import view_of
    from tfrio.formats.tfds.layouts import AssembledSchema
    from tfrio.frameworks.tensorflow_code import tensorflow_code

    if tensorflow and (as_json or "-" in paths):
        raise click.UsageError("--tensorflow goes with neither --json nor standard input")
    if tensorflow and (given["explode"] or given["serialized"]):
        raise click.UsageError("--tensorflow goes with neither --explode nor --serialized")
    dataset = flags.read(paths, given)
    if save_schema is not None:
        from tfrio.tools.export import single_target

        single_target(dataset, save_schema, overwrite, given["storage_options"])
        schema = dataset.schema if sample else dataset.infer_schema()
        schema.save(save_schema, storage_options=given["storage_options"])
    if tensorflow:
        schema = dataset.schema if sample else dataset.infer_schema()
        if isinstance(schema, AssembledSchema):
            schema.tf_parser()  # raises, with the reason
        if not view_of(dataset).is_whole:
            raise click.UsageError("--tensorflow reads whole files, so it cannot take a slice")
        click.echo(tensorflow_code(dataset.files, dataset.compression, schema).encode(), nl=False)
    else:
        display.print_info(dataset, sample, as_json)


@click.command(short_help="Show the first records, or those at some positions.")
@flags.paths
@click.option(
    "-n", "count", type=click.IntRange(0), default=10, metavar="N", help="How many; 10 by default."
)
@flags.repeatable(
    "--at",
    metavar="I,A:B",
    parse=flags.positions,
    help="The records at these positions instead, from 0. -1 is the last.",
)
@click.option("--html", metavar="FILE", help="Write a page with thumbnails and sparklines.")
@flags.overwrite
@flags.as_json
@flags.dataset_options
def head(
    paths: tuple[str, ...],
    count: int,
    at: list[int | slice] | None,
    html: str | None,
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show the first records, with long values abridged. --json gives them in full.

    \b
    Examples:
      tfrio head train.tfrecord -n 3 --columns label,text
      tfrio head train.tfrecord --at 5000,-1
      tfrio head bridge/1.0.0 --tfds-split train --explode steps
      tfrio head photos.tfrecord --where "label == 3" -n 50 --html photos.html
    """
    from tfrio.cli import display
    from tfrio.dataset.dataset import view_of
    from tfrio.display.html import document, fragment
    from tfrio.display.values import counted, files_text
    from tfrio.reading.exports.preview import preview

    if html is not None and as_json:
        raise click.UsageError("give either --html or --json, not both")
    has_count = click.get_current_context().get_parameter_source("count") != ParameterSource.DEFAULT
    if at and has_count:
        raise click.UsageError("give either -n or --at, not both")
    limit = given["limit"]
    if not at and limit is not None:  # which needs no index this way
        count, given["limit"] = min(count, limit) if has_count else limit, None
    dataset = _chosen(paths, given, whole_schema=False)
    write_page = None if html is None else _file_writer([dataset], html, overwrite, given)
    try:
        shown = preview(view_of(dataset), count, at)
    except IndexError as error:
        raise click.BadParameter(str(error), param_hint="--at") from None
    if write_page is None:
        display.print_head(shown, as_json)
    else:
        write_page(document(files_text(shown.files), fragment(shown)))
        if html != "-":
            display.line(f"Wrote {counted(len(shown.records), 'record')} to {html}")
    if shown.damage is not None:
        raise shown.damage


@click.command(short_help="Print the number of records.")
@flags.paths
@flags.dataset_options
def count(paths: tuple[str, ...], **given: Any) -> None:
    """Print the number of records. Where a manifest gives it, no record is read.

    \b
    Examples:
      tfrio count train.tfrecord
      tfrio count train.tfrecord --where "label == 1 and len(ids) > 8"
    """
    click.echo(len(_chosen(paths, given | {"columns": None})))


@click.command(short_help="Show each feature's nulls, range and top values, or what has changed.")
@flags.paths
@click.option(
    "--against", metavar="PATH", multiple=True, help="Show the changes since this dataset."
)
@click.option(
    "--threshold", type=flags.SHARE, metavar="X", help="The least drift to report; 0.1 by default."
)
@click.option("--check", is_flag=True, help="Exit with 1 if there are changes.")
@flags.repeatable(
    "--by-dimension", help="Add figures for each position of these features' last axis."
)
@click.option("--html", metavar="FILE", help="Write a report with charts.")
@flags.overwrite
@flags.as_json
@flags.dataset_options
def stats(
    paths: tuple[str, ...],
    against: tuple[str, ...],
    threshold: float | None,
    check: bool,
    by_dimension: list[str] | None,
    html: str | None,
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Show the statistics of every feature. With --against, show what has changed, worst first.

    \b
    Examples:
      tfrio stats train.tfrecord --html report.html
      tfrio stats today.tfrecord --against yesterday.tfrecord --check
    """
    from tfrio.cli import display

    if (check or threshold is not None) and not against:
        raise click.UsageError("--check and --threshold need --against")
    if html == "-" and as_json:
        raise click.UsageError("only one of --html and --json can go to standard output")
    datasets = [_chosen(side, given) for side in (paths, against) if side]
    write_page = None if html is None else _file_writer(datasets, html, overwrite, given)
    now, *before = (dataset.stats(by_dimension=by_dimension) for dataset in datasets)
    least = {} if threshold is None else {"threshold": threshold}
    result = now.compare(before[0], **least) if before else now
    if write_page is not None:
        write_page(result.to_html())
    if as_json:
        display.print_json(result.to_dict())
    elif html is None or (before and html != "-"):
        click.echo(repr(result))
    if html not in (None, "-"):
        display.line(f"Wrote the report to {html}", to_stderr=as_json)
    if check and result:
        fail()


@click.command(short_help="Compare the records of two datasets.")
@click.argument("first")
@click.argument("second")
@click.option("--unordered", is_flag=True, help="Ignore the order of the records.")
@click.option(
    "-n", "most", type=click.IntRange(0), default=10, metavar="N", help="Records to describe; 10."
)
@flags.as_json
@flags.dataset_options
def diff(first: str, second: str, unordered: bool, most: int, as_json: bool, **given: Any) -> None:
    """Compare values, however they are sharded or compressed. Exit with 1 if they differ.

    \b
    Examples:
      tfrio diff old.tfrecord new.tfrecord
      tfrio diff sorted.tfrecord shuffled.tfrecord --unordered
    """
    from tfrio.cli import display

    datasets = _chosen([first], given), _chosen([second], given)
    result = tfrio.diff(*datasets, ordered=not unordered, max_records=most)
    display.print_diff(result, datasets, as_json)
    if not result.equal:
        fail()


@click.command(short_help="Write the values of a bytes feature as files.")
@flags.paths
@click.argument("folder")
@click.option("--data", metavar="FEATURE", help="The files' content, unless only one is bytes.")
@click.option("--name", metavar="FEATURE", help="Their names. By default, they are numbered.")
@click.option("--by", metavar="FEATURE", help="Make a subfolder for each value of this.")
@flags.progress
@flags.schema_options
@flags.record_options
@flags.source_options
def extract(
    paths: tuple[str, ...],
    folder: str,
    data: str | None,
    name: str | None,
    by: str | None,
    progress: bool | None,
    **given: Any,
) -> None:
    """Write each value of a bytes or text feature as a file in FOLDER, which is new or empty.

    \b
    Examples:
      tfrio extract photos.tfrecord photos/ --name path
      tfrio extract train.tfrecord sample/ --data image --by label --limit 100
    """
    from tfrio.cli import display
    from tfrio.display.values import counted
    from tfrio.progress import readable_size
    from tfrio.tools.extract import extract

    dataset = _chosen(paths, given | {"columns": None})
    files, nbytes, nulls = extract(dataset, folder, data, name, by, progress)
    display.line(f"Wrote {counted(files, 'file')} ({readable_size(nbytes)}) in {folder}")
    if nulls:
        say("warning", f"passed over {counted(nulls, 'record')} with no value")


COMMANDS = info, head, count, stats, diff, extract
