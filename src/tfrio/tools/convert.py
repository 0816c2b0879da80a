"""Convert files to TFRecord, and TFRecord to other formats."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Unpack

from tfrio.dataset.dataset import Dataset
from tfrio.dataset.read import read
from tfrio.errors import SchemaError, TfrioError, one_of, whole_number
from tfrio.formats import stored
from tfrio.formats.stored import INPUT_FORMATS, OUTPUT_FORMATS, Input, StoredFile
from tfrio.formats.text.options import CsvOptions
from tfrio.schema.feature import Feature, Schema, column_names, covers, lineage, unknown_names
from tfrio.schema.provenance import Provenance
from tfrio.storage.sets.find.classify import extension, format_by_name
from tfrio.storage.sets.find.search import Found, as_list, discover
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text, redacted
from tfrio.tools.choice import Choice, read_exploded
from tfrio.tools.outputs import check_output
from tfrio.tools.records import RecordsInput, needed_columns
from tfrio.writing.destination import OutputPath, locate_sets, stored_schema, with_stored_layout
from tfrio.writing.job import Job
from tfrio.writing.options import Options, OutputOptions, parse_options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.splits import SplitsSource, with_splits

_NOT_WRITTEN = re.compile(r"\.(np[yz]|xlsx?|h5|hdf5|feather|arrow|avro|orc|pkl|psv)$", re.I)
_FOR_RECORDS = ("transform", "strict", "split", "sidecar", "sidecar_name", "tfds", "partition_by")
_FOR_SHARDS = ("shards", "max_shard_bytes", "max_shard_records")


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
            With `mode="replace"` it is that of `write` instead, and every row must match.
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
    if checked.mode == "replace":
        # Were it a filter of the input too, a broad one would silently replace most of the set.
        checked, where = parse_options({**options, "where": where}), None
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
        misplaced |= {f"{n}=": bool(getattr(checked, n)) for n in (*_FOR_RECORDS, *_FOR_SHARDS)}
        misplaced[f"mode={checked.mode!r}"] = checked.mode not in ("error", "overwrite")
    for option, is_misplaced in misplaced.items():
        if is_misplaced:
            raise ValueError(f"{option} does not apply when converting {origin} to {target}")

    if checked.mode == "replace":
        checked = with_stored_layout(output, checked)
    lists, stated = None if explode is None else column_names("explode", explode), {}
    if lists and checked.strict:
        raise ValueError("strict=True does not go with explode=, whose input the schema describes")
    if lists:
        stated, checked = {"schema": checked.schema}, dataclasses.replace(checked, schema=Schema())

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
        names = list((whole := read_input()).infer_schema())
        if target != "tfrecord":
            from tfrio.tools.export import sidecar_of

            names += sidecar_of(whole, checked).column_names
        checked = _without(checked, dropped, names)
    if origin != "folder" and (shuffle or checked.transform):  # folders are read shuffled instead
        checked = dataclasses.replace(checked, shuffle=bool(shuffle), seed=seed)
    if target != "tfrecord":
        from tfrio.tools.export import export

        return export(read_input, output, target, checked, choice, exact)
    if origin == "tfrecord":
        records = RecordsInput(read_input, checked, choice)
        check_output(records.files, output, checked)
        return Job(output, records.prepare(output, options), records).run()
    if choice.fraction is not None or where is not None:
        gaps = "sampled" if where is None else "reordered or thinned"
        checked = dataclasses.replace(checked, provenance=lambda: Provenance(gaps=gaps))
    if origin == "folder":
        order = None if shuffle is False else seed
        checked, parts = _open_folders(sources, output, checked, dropped, order)
    else:
        found = discover(_paths(sources), input_manifest, None, tables=True)
        parts = {"": _open_tables(origin, found, output, checked, choice, dropped, csv, slices)}
    if dropped or choice:
        from tfrio.tools.rows import ChosenRows, names_of

        if dropped:
            checked = _without(checked, dropped, names_of(next(iter(parts.values())), dropped))
        if choice:
            parts = {split: ChosenRows(rows, choice) for split, rows in parts.items()}
    return Job(output, checked, parts.get("") or SplitsSource(parts, checked.shards)).run()


def _open_folders(
    sources: Sequence[Location | StoredFile],
    output: OutputPath,
    options: Options,
    dropped: Sequence[str],
    seed: int | None,
) -> tuple[Options, dict[str, Input]]:
    """Open class folders: under the name "", or under each split's if the output has `{split}`."""
    from tfrio.formats import class_folders

    folders = []
    for source in sources:
        if isinstance(source, StoredFile):
            raise ValueError("an open file is not a folder")
        if not ((stat := source.stat()) and stat.is_folder):
            raise NotADirectoryError(f"{source} is not a folder")
        folders.append(source)
    label = Plan.of(options).renamed("label")
    stated = options.schema.get(label, Feature())
    groups = {"": folders}
    names_splits = not is_open_file(output, "write") and "{split}" in path_text(output)
    divided = (folder for folder in folders if class_folders.holds_splits(folder))
    if names_splits and options.split is None:
        if len(folders) == 1 and (names := class_folders.subfolders(folders[0])):
            folders = [folders[0] / name for name in names]
        groups = {f.name: [each for each in folders if each.name == f.name] for f in folders}
        options = with_splits(list(groups), output, options)
    elif not stated.class_names and (top := next(divided, None)):
        names = class_folders.subfolders(top)
        has_classes = any(class_folders.subfolders(top / name) for name in names)
        each = ", or put {split} in the output's name, as in 'out/{split}.tfrecord', to convert all"
        raise TfrioError(
            f"the subfolders of {top} ({', '.join(names[:5])}) are splits, not classes; "
            f"convert one of them, such as {str(top / names[0])!r}{each * has_classes}"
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
    inputs: dict[str, Input] = {
        name: class_folders.FolderInput(group, classes, seed, options.workers)
        for name, group in groups.items()
    }
    check_output([file for rows in inputs.values() for file in rows.files], output, options)
    return options, inputs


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


def _without(options: Options, drop: Sequence[str], names: Collection[str]) -> Options:
    """Set `columns` to every name but the dropped ones. A struct's stands for all its fields."""
    if missing := [each for each in drop if not any(covers(each, name) for name in names)]:
        raise unknown_names("drop", missing, names)
    plan = Plan.of(options)
    left = [plan.renamed(name) for name in names if not any(covers(each, name) for each in drop)]
    if not left:
        raise SchemaError("every column is dropped, so nothing is left to write")
    return dataclasses.replace(options, columns=tuple(dict.fromkeys(filter(plan.keeps, left))))


def _stated_types(
    origin: str, output: OutputPath, options: Options, choice: Choice, dropped: Sequence[str]
) -> dict[str, str]:
    """Return the dtypes of the columns whose types are not to be inferred from their text."""
    from tfrio.formats.small_files import text_types

    plan, transform = Plan.of(options), options.transform or ()
    named = [*choice.names, *(name for names in plan.named_inputs().values() for name in names)]
    unused = [name for name in dropped if not any(name in lineage(each) for each in named)]
    # As text, a dropped column cannot stop the conversion, whatever it holds.
    hints = dict.fromkeys(unused if origin == "csv" else (), "string")
    if callable(transform):  # a schema describes what a transform gives, not what it takes
        return hints
    # An append follows its set, so that postcodes stay text on a day when they are all digits.
    old = stored_schema(output, options) if origin in ("csv", "jsonl") else Schema()
    kept = {n: str(f.dtype) for n, f in old.items() if f.dtype in ("string", "bytes", "bool")}
    stated = {plan.before_rename(n): t for n, t in (kept | text_types(options.schema)).items()}
    return hints | {name: dtype for name, dtype in stated.items() if name not in transform}


def _open_tables(
    origin: str,
    found: Found,
    output: OutputPath,
    options: Options,
    choice: Choice,
    dropped: Sequence[str],
    csv: CsvOptions | None,
    slices: Mapping[str, slice | int] | None,
) -> Input:
    """Open tables or arrays. Each reader is imported late, so that arrays never load Arrow."""
    if found.missing:
        raise found.missing[0]
    files = [StoredFile(file.location, file.stat) for file in found.files]
    check_output(files, output, options)
    columns = choice.to_read(needed_columns(options))
    if origin == "numpy":
        from tfrio.formats.npy import NumpyInput

        arrays = NumpyInput(files, columns, slices)
        pairs = {pair for each in found.partitions for pair in each.items()}
        values = Counter(name for name, _ in pairs)
        lost = [name for name in values if values[name] > 1 and name not in arrays.names]
        if lost and columns is None:
            raise SchemaError(
                f"the files lie in folders with different values of {lost[0]!r}, which arrays "
                "cannot take as a column; convert each folder by itself, or name the features to "
                "keep in columns="
            )
        return arrays
    from tfrio.formats.partition_columns import PartitionColumns

    stated = _stated_types(origin, output, options, choice, dropped)
    partitions = PartitionColumns(files, found.partitions, stated)
    if origin == "parquet":
        from tfrio.formats.parquet import ParquetInput

        return ParquetInput(partitions, columns, options.workers)
    from tfrio.formats.text_files import TextInput

    return TextInput(partitions, origin == "jsonl", csv, columns, options.progress)
