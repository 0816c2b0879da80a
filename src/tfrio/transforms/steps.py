"""Turns a value of a `transform=` mapping into the steps that `protocol` runs."""

from __future__ import annotations

import os

from tfrio.storage.documents import StorageOptions
from tfrio.transforms import keras
from tfrio.transforms.protocol import ColumnTransform, Step


def steps_of(value: object, storage_options: StorageOptions = None) -> tuple[Step, ...]:
    """Return the steps that one value of a `transform=` mapping stands for.

    It may be a transform, a Keras layer, a function, the path or URL of a saved vocabulary or
    Keras config, or a list of those.
    """
    if isinstance(value, list | tuple):
        return tuple(step for item in value for step in steps_of(item, storage_options))
    if isinstance(value, str | os.PathLike):
        return (keras.from_file(value, storage_options),)
    if keras.is_keras_layer(value):
        return (keras.from_keras(value),)
    if isinstance(value, ColumnTransform) or callable(value):
        return (value,)
    raise TypeError(
        "transform must map column names to functions, transforms, paths of saved vocabularies or "
        f"Keras configs, or lists of these, not {value!r}"
    )
