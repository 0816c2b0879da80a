"""Convert files to TFRecord, and TFRecord to other formats."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack

from tfrio.dataset.dataset import Dataset
from tfrio.dataset.read import read
from tfrio.errors import SchemaError, TfrioError, one_of, whole_number
from tfrio.formats import stored
from tfrio.formats.stored import INPUT_FORMATS, OUTPUT_FORMATS, Input, StoredFile
from tfrio.formats.text.options import CsvOptions
from tfrio.schema.feature import Feature, Schema, column_names, lineage
from tfrio.schema.provenance import Provenance
from tfrio.storage.sets.find.classify import extension, format_by_name
from tfrio.storage.sets.find.search import as_list, discover
from tfrio.storage.sets.hive import Partition
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text, redacted
from tfrio.tools.choice import Choice, read_exploded, without
from tfrio.tools.overwriting import check_output
from tfrio.tools.records import RecordsInput, needed_columns
from tfrio.writing.destination import OutputPath, locate_sets, stored_schema
from tfrio.writing.job import Job
from tfrio.writing.options import Options, OutputOptions, parse_options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.splits import SplitsSource, with_splits

_NOT_WRITTEN = re.compile(r"\.(np[yz]|xlsx?|h5|hdf5|feather|arrow|avro|orc|pkl|psv)$", re.I)
_NOT_FOR_EXPORT = (
    "transform",
    "strict",
    "partition_by",
    "shards",
    "max_shard_bytes",
    "max_shard_records",
    "split",
    "sidecar",
    "sidecar_name",
    "tfds",
)


def convert(
    inputs: Any,
    output: Any,
    *,
    input_format: str | None = None,
    output_format: str | None = None,
    input_split: str | None = None,
    serialized: str | None = None,
    explode: str | Sequence[str] | None = None,
    csv: CsvOptions | None = None,
    slices: Mapping[str, slice | int] | None = None,
    where: str | None = None,
    sample_fraction: float | None = None,
    limit: int | None = None,
    drop: str | Sequence[str] | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    on_corrupt: Literal["raise", "skip"] = "raise",
    input_manifest: bool = True,
    exact: bool = False,
    **options: Unpack[OutputOptions],
) -> WriteResult:
    """Convert files to TFRecord, or TFRecord to Parquet, JSON Lines, CSV or TFRecord again.

    It streams, publishes nothing unless it succeeds, and never replaces an input.

    Args:
        inputs: A file, folder, glob, URL or open binary file, or a list of them, of one format:
            CSV or TSV, JSON Lines, Parquet, `.npy` or `.npz`, a folder with a subfolder for each
            class, or TFRecord. Folders such as `year=2024` become columns.
        output: A path, URL or open binary file. Its extension chooses the format. With `{split}`
            in it, class folders such as `train/cat` and `test/cat` give a set for each split.
        input_format: "csv", "jsonl", "parquet", "numpy", "folder" or "tfrecord", where names and
            content would mislead.
        output_format: "tfrecord", "parquet", "jsonl", "csv" or "tsv".
        input_split: The split to take of a TFDS folder, as for `read`.
        serialized: As for `read`. To TFRecord, the messages are copied as they are.
        explode: Lists of TFRecord input to make a row of each item of, as `Dataset.explode` does.
            `schema` then describes the input as it is stored.
        csv: What cannot be told from the content of CSV or JSON Lines input.
        slices: Cuts a 2-D array into features: `{"X": slice(0, 42), "y": 42}`.
        where: Keep the rows for which a condition holds, such as `"age >= 18 and city != 'Oslo'"`.
        sample_fraction: Then keep this share of them, chosen at random.
        limit: Then keep at most this many.
        drop: Columns to leave out. It and `where` take the input's names, from before `rename`.
        shuffle: Write the rows in a random order. By default, only class folders are shuffled.
        seed: Fixes the sample and the shuffle.
        on_corrupt: With "skip", damaged ranges of TFRecord input are passed over with a warning.
        input_manifest: False ignores the manifests of TFRecord input.
        exact: Write text to CSV unchanged, even if a spreadsheet would run it as a formula.
        **options: Those of `write`. Payloads are copied untouched from TFRecord to TFRecord,
            unless `columns`, `schema`, `transform`, `sidecar` or a split's `by` needs the values.
    """
    checked = parse_options(options, OutputOptions)
    choice = Choice.of(where, sample_fraction, limit, seed)
    dropped = () if drop is None else column_names("drop", drop, allow_empty=True)
    if dropped and (checked.columns is not None or callable(checked.transform)):
        raise ValueError("drop= goes with neither columns= nor a transform of the whole batch")
    one_of("on_corrupt", on_corrupt, "raise", "skip")
    if input_format is not None:
        one_of("input_format", input_format, *INPUT_FORMATS)
    if csv is not None and not isinstance(csv, CsvOptions):
        raise TypeError(f"csv must be a tfrio.CsvOptions, not {type(csv).__name__}")
    target = output_format or _output_format(output)
    one_of("output_format", target, *OUTPUT_FORMATS)
    locate = Locator(checked.storage_options)
    sources = [_reopenable(p) if is_open_file(p, "read") else locate(p) for p in as_list(inputs)]
    origin = input_format or (
        "tfrecord" if input_split or serialized else stored.input_format(sources)
    )
    if "tfrecord" not in (origin, target):
        raise ValueError(
            f"one side must be TFRecord, but the input is {origin} and the output, which comes "
            f"last, is {target}"
        )
    misplaced = {
        "csv=": csv not in (None, CsvOptions()) and origin not in ("csv", "jsonl"),
        "input_split=": input_split is not None and origin != "tfrecord",
        "serialized=": serialized is not None and origin != "tfrecord",
        "explode=": explode is not None and origin != "tfrecord",
        "slices=": slices is not None and origin != "numpy",
        "on_corrupt='skip'": on_corrupt == "skip" and origin != "tfrecord",
        "exact=True": exact and target not in ("csv", "tsv"),
    }
    if target != "tfrecord":
        misplaced |= {f"{name}=": bool(getattr(checked, name)) for name in _NOT_FOR_EXPORT}
        misplaced[f"mode={checked.mode!r}"] = checked.mode in ("resume", "append")
    for option, is_misplaced in misplaced.items():
        if is_misplaced:
            raise ValueError(f"{option} does not apply when converting {origin} to {target}")

    lists, stated = None if explode is None else column_names("explode", explode), {}
    if lists:
        if checked.strict:
            raise ValueError(
                "strict=True does not go with explode=, whose input the schema describes"
            )
        stated = {"schema": checked.schema}
        checked = dataclasses.replace(checked, schema=Schema())

    def read_input(columns: Sequence[str] | None = None, **choices: Any) -> Dataset:
        try:
            return read_exploded(
                _paths(sources),
                lists,
                columns,
                split=input_split,
                serialized=serialized,
                manifest=input_manifest,
                on_corrupt=on_corrupt,
                workers=checked.workers,
                storage_options=checked.storage_options,
                **choices | stated,
            )
        except ValueError as error:
            if "choose with split=" not in str(error):
                raise
            raise ValueError(str(error).replace("with split=", "with input_split=")) from None

    seed = whole_number("seed", seed, 0)
    if origin == "tfrecord" and dropped:
        checked = _after_drop(checked, dropped, read_input().infer_schema())
    if origin != "folder" and (shuffle or checked.transform):  # folders are read shuffled instead
        checked = dataclasses.replace(checked, shuffle=bool(shuffle), seed=seed)
    if target != "tfrecord":
        from tfrio.tools.export import export

        return export(_for_export(read_input, checked, choice), output, target, checked, exact)
    if origin == "tfrecord":
        records = RecordsInput(read_input, checked, choice)
        check_output(records.files, output, checked)
        return Job(output, records.prepare(output, options), records).run()
    if choice.fraction is not None or where is not None:
        gaps = "sampled" if where is None else "reordered or thinned"
        checked = dataclasses.replace(checked, provenance=lambda: Provenance(gaps=gaps))
    if origin == "folder":
        order = None if shuffle is False else seed
        return _convert_folders(_folders(sources), output, checked, choice, dropped, order)
    found = discover(_paths(sources), input_manifest, None, tables=True)
    if found.missing:
        raise found.missing[0]
    files = [StoredFile(file.location, file.stat) for file in found.files]
    check_output(files, output, checked)
    plan = Plan.of(checked)
    named = [*choice.names, *(name for names in plan.named_inputs().values() for name in names)]
    unused = [name for name in dropped if not any(name in lineage(each) for each in named)]
    columns = choice.to_read(needed_columns(checked))
    # As text, a dropped column cannot stop the conversion, whatever it holds.
    hints = dict.fromkeys(unused if origin == "csv" else (), "string")
    hints |= _stored_types(output, checked) if origin in ("csv", "jsonl") else {}
    rows = _open_tables(origin, files, found.partitions, checked, columns, hints, csv, slices)
    return Job(output, _without(checked, dropped, rows), _chosen(rows, choice)).run()


def _convert_folders(
    folders: list[Location],
    output: OutputPath,
    options: Options,
    choice: Choice,
    dropped: Sequence[str],
    seed: int | None,
) -> WriteResult:
    """Convert class folders. If the output has `{split}`, write a set for each split's folder."""
    from tfrio.formats import class_folders

    label = Plan.of(options).renamed("label")
    stated = options.schema.get(label, Feature())
    groups = {"": folders}
    if (
        options.split is None
        and not is_open_file(output, "write")
        and "{split}" in path_text(output)
    ):
        if len(folders) == 1:
            folders = [
                folders[0] / name for name in class_folders.subfolders(folders[0])
            ] or folders
        groups = {f.name: [each for each in folders if each.name == f.name] for f in folders}
        options = with_splits(list(groups), output, options)
    elif divided := not stated.class_names and next(
        filter(class_folders.holds_splits, folders), None
    ):
        names = class_folders.subfolders(divided)
        has_classes = any(class_folders.subfolders(divided / name) for name in names)
        each = ", or put {split} in the output's name, as in 'out/{split}.tfrecord', to convert all"
        raise TfrioError(
            f"the subfolders of {divided} ({', '.join(names[:5])}) are splits, not classes; "
            f"convert one of them, such as {str(divided / names[0])!r}{each * has_classes}"
        )
    transform = options.transform
    is_kept = not (callable(transform) or "label" in (transform or ()) or "label" in dropped)
    is_kept = is_kept and Plan.of(options).keeps(label) and "label" not in options.sidecar
    classes = stated.class_names if is_kept else None
    if not classes:
        classes = class_folders.class_names(folders, _stored_classes(output, options, is_kept))
    if is_kept:
        schema = {**options.schema, label: dataclasses.replace(stated, class_names=classes)}
        options = dataclasses.replace(options, schema=Schema(schema))
    inputs = {
        name: class_folders.FolderInput(group, classes, seed, options.workers)
        for name, group in groups.items()
    }
    check_output([file for rows in inputs.values() for file in rows.files], output, options)
    options = _without(options, dropped, next(iter(inputs.values())))
    sources = {name: _chosen(rows, choice) for name, rows in inputs.items()}
    return Job(output, options, sources.get("") or SplitsSource(sources, options.shards)).run()


def _stored_classes(output: OutputPath, options: Options, is_kept: bool) -> Sequence[str]:
    """Return the classes of the set that is appended to, in the order of their labels."""
    plan, schema = Plan.of(options), stored_schema(output, options)
    label, name = plan.renamed("label"), plan.renamed("class_name")
    if not is_kept or label not in schema:
        return ()
    if schema[label].class_names:
        return schema[label].class_names or ()
    pairs = set()
    if name in schema:  # a set from before labels had class names has them in its records
        sets = read(locate_sets(output, options), columns=[label, name])
        pairs = {pair for batch in sets.batches(4096) for pair in zip(batch[label], batch[name])}
    labels, names = zip(*sorted(pairs)) if pairs else ((), ())
    if name not in schema or list(labels) != list(range(len(set(names)))):
        raise SchemaError(
            f"the set does not record which class each {label!r} stands for, so new ones cannot "
            f"be numbered alike; state them all, as in schema={{{label!r}: "
            "tfrio.Feature(class_names=[...])}"
        )
    return names


def _without(options: Options, dropped: Sequence[str], rows: Input) -> Options:
    if not dropped:
        return options
    from tfrio.tools.rows import names_of

    return _after_drop(options, dropped, names_of(rows, dropped))


def _chosen(rows: Input, choice: Choice) -> Input:
    if not choice:
        return rows
    from tfrio.tools.rows import ChosenRows

    return ChosenRows(rows, choice)


def _output_format(path: Any) -> str:
    """Tell the format by the extension. A name that stands for no other format is TFRecord."""
    name = str(getattr(path, "name", "")) if is_open_file(path, "write") else path_text(path)
    name = redacted(name)
    if _NOT_WRITTEN.search(name):
        raise ValueError(
            f"cannot write {name}: the output, which comes last, must be TFRecord, Parquet, "
            "JSON Lines or CSV"
        )
    found = "tsv" if extension(name) in ("tsv", "tab") else format_by_name(name)
    return found if found in OUTPUT_FORMATS else "tfrecord"


def _reopenable(file: Any) -> StoredFile:
    """Wrap an open file, or copy a pipe, so that it can be read more than once."""
    opened = OpenFile(file)
    return StoredFile(opened, opened.measure())


def _paths(sources: Sequence[Location | StoredFile]) -> list[object]:
    return [source.open() if isinstance(source, StoredFile) else source for source in sources]


def _folders(sources: Sequence[Location | StoredFile]) -> list[Location]:
    for source in sources:
        if isinstance(source, StoredFile):
            raise ValueError("an open file is not a folder")
        if not ((stat := source.stat()) and stat.is_folder):
            raise NotADirectoryError(f"{source} is not a folder")
    return [source for source in sources if isinstance(source, Location)]


def _after_drop(options: Options, drop: Sequence[str], names: Iterable[str]) -> Options:
    """Return the options with `columns` set to every name but the dropped ones."""
    plan = Plan.of(options)
    left = map(plan.renamed, without(drop, names))
    return dataclasses.replace(options, columns=tuple(dict.fromkeys(filter(plan.keeps, left))))


def _stored_types(output: OutputPath, options: Options) -> dict[str, str]:
    """Return the types that an append must not infer afresh: all-digit postcodes stay text."""
    if callable(options.transform):
        return {}
    plan, schema = Plan.of(options), stored_schema(output, options)
    dtypes = {plan.before_rename(name): str(feature.dtype) for name, feature in schema.items()}
    return {
        name: dtype
        for name, dtype in dtypes.items()
        if dtype in ("string", "bytes", "bool") and name not in (options.transform or ())
    }


def _for_export(read_input: Callable[..., Dataset], options: Options, choice: Choice) -> Dataset:
    plan = Plan.of(options)
    columns = options.columns and list(map(plan.before_rename, options.columns))
    schema = {plan.before_rename(name): feature for name, feature in options.schema.items()}
    dataset = read_input(schema=schema, columns=choice.to_read(columns))
    dataset.infer_schema()
    return choice.apply(dataset, columns)


def _open_tables(
    origin: str,
    files: Sequence[StoredFile],
    folders: Sequence[Partition],
    options: Options,
    columns: list[str] | None,
    hints: Mapping[str, str],
    csv: CsvOptions | None,
    slices: Mapping[str, slice | int] | None,
) -> Input:
    # Each is imported late, so that arrays never load Arrow.
    if origin == "numpy":
        from tfrio.formats.npy import NumpyInput, check_slices

        arrays = NumpyInput(files, columns, None if slices is None else check_slices(slices))
        values = Counter(name for name, _ in {pair for each in folders for pair in each.items()})
        lost = [name for name in values if values[name] > 1 and name not in arrays.names]
        if lost and columns is None:
            raise SchemaError(
                f"the files lie in folders with different values of {lost[0]!r}, which arrays "
                "cannot take as a column; convert each folder by itself, or name the features to "
                "keep in columns="
            )
        return arrays
    from tfrio.formats.partition_columns import PartitionColumns
    from tfrio.formats.small_files import text_types

    # The schema describes what a transform gives, not what it takes.
    transform = options.transform
    stated = {} if callable(transform) else text_types(options.schema)
    mapped = transform if isinstance(transform, Mapping) else {}
    stated = {Plan.of(options).before_rename(name): dtype for name, dtype in stated.items()}
    stated = {name: dtype for name, dtype in stated.items() if name not in mapped}
    stated = {**hints, **stated}
    partitions = PartitionColumns(files, folders, stated)
    if origin == "parquet":
        from tfrio.formats.parquet import ParquetInput

        return ParquetInput(files, columns, options.workers, partitions)
    from tfrio.formats.text_files import TextInput

    return TextInput(files, origin == "jsonl", csv, columns, stated, options.progress, partitions)
