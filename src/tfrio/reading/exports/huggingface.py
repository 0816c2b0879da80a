"""Export records as a Hugging Face dataset."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pyarrow as pa

from tfrio.errors import warn
from tfrio.schema.feature import Feature, Schema
from tfrio.system import require

if TYPE_CHECKING:
    import datasets


def huggingface_dataset(table: pa.Table, schema: Schema) -> datasets.Dataset:
    """Wrap the table, with a `ClassLabel` or an `Image` for each feature that is one."""
    library = require("datasets", "huggingface")
    features = library.Features.from_arrow_schema(table.schema)
    for name, feature in schema.items():
        if _is_label(name, feature):
            label = library.ClassLabel(names=list(feature.class_names or ()))
            features[name] = _with_leaf(features[name], label)
        elif feature.image and feature.image.dtype != "float32":  # it would show floats as colours
            features[name] = _with_leaf(features[name], library.Image())
    # With no fingerprint, the library would make one by hashing all the data.
    return library.Dataset(
        library.table.table_cast(table, features.arrow_schema),
        library.DatasetInfo(features=features),
        fingerprint=os.urandom(8).hex(),
    )


def _is_label(name: str, feature: Feature) -> bool:
    names = feature.class_names
    if not names or "int" not in str(feature.dtype) or feature.shape is None:
        return False
    if len(set(names)) < len(names):
        warn(f"{name!r} stays an integer: it has classes of one name, which a ClassLabel cannot")
        return False
    return True


def _with_leaf(kind: object, leaf: object) -> object:
    """Put `leaf` in place of the plain values, inside any lists."""
    import datasets

    if isinstance(kind, datasets.List):
        return datasets.List(_with_leaf(kind.feature, leaf), length=kind.length)
    return leaf
