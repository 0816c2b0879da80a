"""Run the three steps of `writing.distributed.steps` on Spark.

Spark prepares in one process on the driver, and commits in another. Only this object's pickle
passes between them, so the coordinator lets go of the output and then takes it again.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage
from pyspark.sql.types import StructType

from tfrio.errors import TfrioError, one_of
from tfrio.spark import from_spark, options
from tfrio.storage.sets import naming
from tfrio.storage.sets.find.search import discover
from tfrio.storage.stores.paths import Locator, redacted
from tfrio.transforms.split import Split
from tfrio.writing.destination import stored_manifests
from tfrio.writing.distributed import steps
from tfrio.writing.options import Options, parse_options

SET_IN_FOLDER = "part.tfrecord"
_MODES = {"error": "error", "errorifexists": "error", "default": "error", "ignore": "error"}


@dataclasses.dataclass
class _Written(WriterCommitMessage):  # type: ignore[misc]
    partition: int
    staged: steps.Staged | None


class Writer(DataSourceArrowWriter):  # type: ignore[misc]
    """Run one write. `__init__` takes the output, and only `write` runs on executors."""

    def __init__(self, schema: StructType, given: Mapping[str, str], overwrite: bool) -> None:
        parsed = options.parse(given, options.WRITING)
        path, self._vectors = parsed.pop("path"), parsed.pop("vectors", "dense")
        one_of("vectors", self._vectors, "dense", "sparse")
        save_mode = parsed.pop("save_mode", "overwrite" if overwrite else "append")
        in_session = parsed.pop("save_overwrite_mode", "static")
        overwrite_mode = parsed.pop("partitionoverwritemode", in_session)
        one_of("partitionOverwriteMode", overwrite_mode, "static", "dynamic")
        if save_mode == "overwrite" and ("where" in parsed or "append_id" in parsed):
            save_mode = "replace"
        self._schema, self._options = schema, _write_options(parsed, save_mode)
        self._setup: steps.Setup | None = None  # stays None if there is nothing to write
        try:
            self._path = _set_name(path, self._options)
            if overwrite_mode == "dynamic" and self._options.mode == "overwrite":
                self._options = _dynamic(self._path, self._options)
            with self._coordinator() as coordinator:
                # Spark's columns have types, so every partition finds the same ones by itself.
                setup = coordinator.prepare()
                if coordinator.result is None:
                    coordinator.detach(setup)
                    self._setup = setup
        except FileExistsError:
            if save_mode != "ignore":
                raise

    def _coordinator(self) -> steps.Coordinator:
        return steps.Coordinator(self._path, self._options, None, {}, empty_shards=False)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Written:
        """Stage one partition. If it runs twice, Spark passes on only one of the two results."""
        index = TaskContext.get().partitionId()
        if self._setup is None:
            return _Written(index, None)
        tables = from_spark.tables(iterator, self._schema, self._vectors == "dense")
        return _Written(index, steps.write_partition(self._setup, index, tables))

    def commit(self, messages: Sequence[_Written]) -> None:
        """Publish every partition."""
        if self._setup is not None:
            with self._coordinator() as coordinator:
                coordinator.attach(self._setup)
                for message in messages:
                    assert message.staged is not None
                    coordinator.add(message.partition, message.staged)
                coordinator.commit(self._setup)

    def abort(self, messages: Sequence[_Written | None]) -> None:
        """Remove what was staged, unless a commit that failed, or a later write, has done so."""
        if self._setup is not None:
            with contextlib.suppress(TfrioError), self._coordinator() as coordinator:
                coordinator.attach(self._setup)


def _write_options(parsed: dict[str, Any], save_mode: str) -> Options:
    columns = parsed.pop("save_partition_by", None)
    if columns and parsed.setdefault("partition_by", columns) != columns:
        raise ValueError("partitionBy and the option partition_by differ; give only one")
    by, seed = parsed.pop("split_by", None), parsed.pop("split_seed", None)
    if "split" in parsed:
        parsed["split"] = Split(parsed["split"], by=by, seed=seed or 0)
    elif by is not None or seed is not None:
        raise ValueError("split_by and split_seed need the option split")
    return parse_options(parsed | {"mode": _MODES.get(save_mode, save_mode), "progress": False})


def _dynamic(path: str, checked: Options) -> Options:
    """Replace only the partitions that have rows. A set with none is overwritten, as in Spark."""
    replacing = dataclasses.replace(checked, mode="replace")
    stored = stored_manifests(path, replacing)
    is_partitioned = checked.partition_by or any(old.partition_by for old in stored)
    return replacing if is_partitioned else checked


def _set_name(path: str, checked: Options) -> str:
    """Return the set's name. Spark's users name a folder, but a set's own name works too."""
    last = path.replace("\\", "/").rpartition("/")[2]
    looks_like_set = ".tfrec" in last.lower() or naming.PLACEHOLDER.search(last)
    if last and not _is_folder(path, checked) and (looks_like_set or _files(path, checked)):
        return path
    name = f"{path.rstrip('/')}/{SET_IN_FOLDER}"
    found = set() if checked.joins_set else _files(path, checked)
    # They would be read together with the new records, and are not ours to remove.
    if others := found and sorted(found - _files(name, checked)):
        raise FileExistsError(
            f"{redacted(path)} already holds records that this format did not write there, "
            f"such as {redacted(others[0])}; remove them, or save to that set's own name"
        )
    return name


def _each_split(path: str, checked: Options) -> list[str]:
    names = checked.split.fractions if checked.split else ()
    return [naming.fill_path(path, name) for name in names or [""]]


def _is_folder(path: str, checked: Options) -> bool:
    stats = (Locator(checked.storage_options)(each).stat() for each in _each_split(path, checked))
    return any(stat is not None and stat.is_folder for stat in stats)


def _files(path: str, checked: Options) -> set[str]:
    """List the files that `read` would find. The write itself judges any that it cannot read."""
    names: set[str] = set()
    for each in _each_split(path, checked):
        with contextlib.suppress(FileNotFoundError, TfrioError):
            found = discover(each, True, checked.storage_options, as_one=False)
            names.update(str(file.location) for file in found.files)
    return names
