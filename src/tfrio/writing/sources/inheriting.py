"""Pass the provenance, sidecars and layout of an input's datasets on to a write."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from tfrio.columns.tables import is_loader
from tfrio.errors import SchemaError, TfrioError
from tfrio.schema import dtypes, merge
from tfrio.schema.feature import Feature, Schema, covers
from tfrio.schema.provenance import Provenance, merge_provenance
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import is_open_file
from tfrio.writing.destination import OutputPath, originals_of, schema_of, stored_manifests
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sources.datasets import DatasetInput, is_dataset

_DECLINE = "pass sidecar=[] to write the records without them"


def prepare_datasets(
    data: Any, path: OutputPath, options: Options, given: Mapping[str, object]
) -> tuple[Any, Options]:
    """Turn datasets into inputs, and add what they bring to the options that were `given`."""
    if is_loader(data):
        return data, _inherit_from_loader(getattr(data, "_origins", ()), path, options, given)
    if is_dataset(data):
        data = DatasetInput(data)
        return data, inherit(data, path, options, given)
    # Comparing types spares a call for each item of a long list of records.
    kinds = set(map(type, data)) if isinstance(data, list | tuple) else ()
    if any(hasattr(kind, "_is_verbatim") for kind in kinds):
        data = [DatasetInput(item) if is_dataset(item) else item for item in data]
        options = inherit(data, path, options, given)
    return data, options


def inherit(
    data: DatasetInput | Sequence[object],
    path: OutputPath,
    options: Options,
    given: Mapping[str, object],
) -> Options:
    """Check that an input's datasets agree, and return the options with what they bring."""
    items = [data] if isinstance(data, DatasetInput) else data
    inputs = [item for item in items if isinstance(item, DatasetInput)]
    appended = stored_manifests(path, options)
    _check_meanings(inputs, Plan.of(options), stored := schema_of(appended))
    _widen_integers(inputs)
    sets = [pair for each in inputs for pair in each.dataset._origin.sets]
    options = _in_place(sets, path, options, given)
    options = _with_provenance(options, lambda: [each.provenance() for each in inputs])
    is_declined = given.get("sidecar") is not None and not options.sidecar
    has_room = all(old.shards[0].sidecar for old in appended) and not is_open_file(path, "write")
    if has_room and not is_declined and any(manifest.shards[0].sidecar for _, manifest in sets):
        names = _bring_sidecars(items)
        own = tuple(name for name in options.sidecar if not any(covers(name, n) for n in names))
        options = dataclasses.replace(options, sidecar=names + own, input_sidecar=names)
    if isinstance(data, DatasetInput):
        data.copy_if_possible(options, stored)
    else:
        for each in inputs:
            each.copy_messages(options)
    return options


def _inherit_from_loader(
    origins: Sequence[Any], path: OutputPath, options: Options, given: Mapping[str, object]
) -> Options:
    options = _in_place([pair for origin in origins for pair in origin.sets], path, options, given)
    has_sidecars = any(old and old.shards[0].sidecar for old in options.originals)
    if has_sidecars and given.get("sidecar") is None:
        raise SchemaError(
            "a loader cannot bring the set's sidecars, so this would delete them; write the "
            f"dataset itself, with transform= and shuffle=, or {_DECLINE}"
        )
    found = [
        each.provenance.with_gaps("reordered or thinned") if each.is_thinned else each.provenance
        for each in origins
    ]
    return _with_provenance(options, lambda: found)


def _in_place(
    sets: Sequence[tuple[Location, Manifest]],
    path: OutputPath,
    options: Options,
    given: Mapping[str, object],
) -> Options:
    """If the output replaces one of the input's sets, keep its compression and partitions."""
    originals = originals_of(path, options, sets)
    if not (old := next(filter(None, originals), None)):
        return options
    options = dataclasses.replace(options, originals=originals)
    if options.compression == "infer" and old.compression:
        options = dataclasses.replace(options, compression=old.compression)
    if given.get("partition_by") is not None or not old.partition_by:
        return options
    plan = Plan.of(options)
    keys = tuple(map(plan.renamed, old.partition_by))
    if options.shards or (options.columns and not all(map(plan.keeps, keys))):
        cure = "use max_shard_bytes, not shards=" if options.shards else "keep that in columns="
        raise ValueError(
            f"the set is partitioned by {list(old.partition_by)}; {cure}, or drop the partitions "
            "with partition_by=[]"
        )
    return dataclasses.replace(options, partition_by=keys)


def _with_provenance(options: Options, sources: Callable[[], Sequence[Provenance]]) -> Options:
    """Give the options the input's provenance. Raises if that rules out their split."""

    def provenance() -> Provenance:
        return merge_provenance(sources(), options.schema)

    split, known = options.split, provenance()
    if split is not None:
        from tfrio.transforms.split import split_for

        split = split_for(split, known)
    return dataclasses.replace(options, split=split, provenance=provenance)


def _check_meanings(inputs: Sequence[DatasetInput], plan: Plan, stored: Schema) -> None:
    """Refuse ids whose meanings disagree before any work. The writer checks again as it goes."""
    if callable(plan.transform):
        return
    merged: dict[str, Feature] = {}
    for each in inputs:
        for column, feature in each.features.items():
            name = plan.renamed(column)
            if column in (plan.transform or ()) or name in plan.schema or not plan.keeps(name):
                continue
            if name in stored:
                merge.merge_meanings(name, stored[name], feature, merge.APPENDING)
            merged[name] = merge.merge_meanings(name, merged.get(name, feature), feature)


def _widen_integers(inputs: Sequence[DatasetInput]) -> None:
    """Write integers as floats where another input has floats, as they would be read together."""

    def names(source: DatasetInput, types: Container[str]) -> set[str]:
        return {name for name, f in source.features.items() if f.dtype in types and not f.encoding}

    floats = {name for each in inputs for name in names(each, dtypes.FLOATS)}
    for each in inputs:
        if mixed := floats & names(each, dtypes.INTEGERS):
            widened = {n: dataclasses.replace(each.features[n], dtype="float32") for n in mixed}
            each.features = Schema({**each.features, **widened})


def read_sidecars(dataset: Any) -> Any:
    """Read a dataset's sidecar rows, to copy them."""
    try:
        return dataset.sidecar()
    except TfrioError as error:
        raise SchemaError(f"the sidecars cannot be copied: {error}; {_DECLINE}") from None


def _bring_sidecars(items: Sequence[object]) -> tuple[str, ...]:
    """Give each input its sidecar rows, and return their column names."""
    names: dict[frozenset[str], list[str]] = {}
    for item in items:
        if not isinstance(item, DatasetInput):
            raise SchemaError(f"only some items of the input have sidecars; {_DECLINE}")
        table = read_sidecars(item.dataset)
        order = names.setdefault(frozenset(table.column_names), table.column_names)
        item.sidecar = table.select(order)
    if len(names) > 1:
        raise SchemaError(f"the inputs' sidecars differ: {list(names.values())}; {_DECLINE}")
    return tuple(*names.values())
