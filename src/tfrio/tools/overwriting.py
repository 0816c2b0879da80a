"""Keep a tool's output from replacing its input."""

from __future__ import annotations

from collections.abc import Iterable

from tfrio.formats.stored import StoredFile
from tfrio.storage.sets import listings, naming
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.paths import is_open_file
from tfrio.writing.destination import OutputPath, locate_sets
from tfrio.writing.options import Options


def _key(location: Location, stat: Stat) -> object:
    """Identify a file, through whatever links or spelling it was reached."""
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


def check_output(inputs: Iterable[StoredFile], path: OutputPath, options: Options) -> None:
    """Raise if the output would replace an input or is in the way, before any long first pass."""
    if is_open_file(path, "write") or options.mode == "append":
        return
    doomed: list[tuple[Location, Stat]] = []
    taken = []
    splits = options.split.fractions if options.split else ["{split}"]
    for split, target in zip(splits, locate_sets(path, options)):
        sidecar_name = options.sidecar_name and options.sidecar_name.replace("{split}", split)
        output = Output(target, False, sidecar_name, bool(options.partition_by))
        target.store.check_writable(target.path)
        listing = output.survey()
        names = {*output.old, *output.names.recognise(listing), target.name} & set(listing)
        found = {name: listing[name] for name in names}
        found |= listings.look_up(output.folder, output.old_sidecars())
        doomed += [(output.folder / name, stat) for name, stat in found.items()]
        taken += [output] if output.old else []
        if options.sidecar and not sidecar_name:
            folder = output.folder / naming.SIDECARS
            doomed += [(folder / n, stat) for n, stat in folder.list(output.names.prefix).items()]
    refuse_replacing(inputs, doomed)
    if taken and options.mode == "error":
        raise taken[0].exists_error()
