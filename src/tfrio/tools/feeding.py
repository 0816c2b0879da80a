"""Files as a source for the one writer, and the check that keeps them from being replaced."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from tfrio.formats.stored import Input, StoredFile
from tfrio.storage.sets import naming
from tfrio.storage.sets.output import Output
from tfrio.storage.stores.base import Location, Stat, exists
from tfrio.storage.stores.paths import Locator, is_open_file, path_text
from tfrio.writing.job import Job
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Outcome, Pipeline
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.sources.base import digest
from tfrio.writing.sources.inputs import RowSource


class _FileSource(RowSource):
    replayable = True

    def __init__(self, rows: Input, workers: int) -> None:
        super().__init__(workers)
        self._rows, self.length, self.described = rows, rows.length, rows.described
        self._parts: Iterator[Any] = iter(())

    def identity(self) -> dict[str, Any]:
        files = [[file.name, *file.stat[:2]] for file in self._rows.files]
        return {
            "the fingerprint of the input files' names, sizes and times": digest(files),
            "the fingerprint of how they are read": digest(self._rows.settings),
        }

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        with contextlib.closing(self._rows.parts(pipeline.start.item)) as self._parts:
            yield from super().outcomes(pipeline)

    def parts(self) -> Iterator[Any]:
        return self._parts

    def earlier_skips(self) -> list[Skip]:
        return [Skip(*pair) for pair in self._rows.left_out]


def write_input(rows: Input, path: Any, options: Options) -> WriteResult:
    """Write the rows of some files."""
    job = Job(path, options, _FileSource(rows, options.workers))
    if not rows.warned:
        return job.run()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(map(re.escape, rows.warned)), UserWarning)
        return job.run()


def _key(location: Location, stat: Stat) -> Any:
    """The same for one file, through whatever links or spelling it was reached."""
    if location.store.is_remote:
        return type(getattr(location.store, "fs", None)), location.path.strip("/")
    return stat


def refuse_replacing(inputs: Iterable[StoredFile], doomed: Iterable[tuple[Location, Stat]]) -> None:
    """Raise if one of the inputs is among the files that a write would replace or remove."""
    keys = {_key(*pair) for pair in doomed}
    for file in inputs:
        if isinstance(file.location, Location) and _key(file.location, file.stat) in keys:
            raise ValueError(
                f"{file.name} is an input, and the output would replace it; write to another name"
            )


def check_output(inputs: Iterable[StoredFile], path: Any, options: Options) -> None:
    """Raise if the output would replace an input or is in the way, before any long first pass."""
    if is_open_file(path, "write"):
        return
    locate = Locator(options.storage_options)
    doomed: list[tuple[Location, Stat]] = []
    taken = []
    for split in options.split.fractions if options.split else ["{split}"]:
        output = Output(locate(path_text(path).replace("{split}", split)), False)
        output.target.store.check_writable(output.target.path)
        listing = output.survey()
        names = {*output.old, *output.names.recognise(listing), output.target.name} & set(listing)
        doomed += [(output.folder / name, listing[name]) for name in names]
        taken += [output.folder / name for name in output.old]
        folder, old = output.folder / naming.SIDECARS, output.old_sidecars()
        if old or options.sidecar:
            doomed += [
                (folder / name, stat)
                for name, stat in folder.list(output.names.prefix).items()
                if options.sidecar or f"{naming.SIDECARS}/{name}" in old
            ]
    refuse_replacing(inputs, doomed)
    if taken and options.mode == "error":
        raise exists(taken[0])
