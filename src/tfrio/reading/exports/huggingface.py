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
    """Wrap the table, with a `ClassLabel` for each feature that has class names."""
    library = require("datasets", "huggingface")
    features = library.Features.from_arrow_schema(table.schema)
    for name, feature in schema.items():
        if _is_label(name, feature):
            features[name] = _as_label(
                features[name], library.ClassLabel(names=list(feature.class_names or ()))
            )
    # With no fingerprint, the library would make one by hashing all the data.
    return library.Dataset(
        table.cast(features.arrow_schema),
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


def _as_label(kind: object, label: datasets.ClassLabel) -> object:
    """Put the label in place of the integers, inside any lists."""
    import datasets

    if isinstance(kind, datasets.List):
        return datasets.List(_as_label(kind.feature, label), length=kind.length)
    return label
