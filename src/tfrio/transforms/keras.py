"""Convert Keras layers and their configs, without importing Keras."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias, get_args

from tfrio.errors import warn
from tfrio.storage.documents import Document, PathLike, StorageOptions, display_path, read_json
from tfrio.transforms.hashing import Hashing
from tfrio.transforms.lookup import IntegerLookup, StringLookup
from tfrio.transforms.text import TextVectorization
from tfrio.transforms.values import Token
from tfrio.transforms.vocabulary import FORMAT, Words

if TYPE_CHECKING:
    from keras.layers import Layer

Converted: TypeAlias = TextVectorization | StringLookup | IntegerLookup | Hashing

_CLASSES: dict[str, type[Converted]] = {kind.__name__: kind for kind in get_args(Converted)}
_NAMES = "TextVectorization, StringLookup, IntegerLookup or Hashing"

# Config entries that have no bearing on ids.
_IGNORED = {"autocast", "batch_input_shape", "dtype", "dynamic", "trainable"}
# Those that describe the vocabulary, which is set apart from the options.
_IGNORED |= {"has_input_vocabulary", "vocabulary", "vocabulary_size"}


def _is_from_keras(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tf_keras.", "tensorflow.python.keras."))


def is_keras_layer(value: object) -> bool:
    """Return whether this is a Keras 2 or Keras 3 layer of any kind."""
    return any(kind.__name__ == "Layer" and _is_from_keras(kind) for kind in type(value).__mro__)


def from_keras(
    source: Layer | Document | PathLike,
    *,
    vocabulary: Words | None = None,
    storage_options: StorageOptions = None,
) -> Converted:
    """Make the transform that gives the same ids as a Keras layer.

    Args:
        source: A Keras 2 or 3 `TextVectorization`, `StringLookup`, `IntegerLookup` or `Hashing`;
            or, with no need for TensorFlow, its `get_config()` as a dict or as the path or URL of
            a JSON file. Unknown keys are refused in a dict, and ignored with a warning in a file.
        vocabulary: The layer's `get_vocabulary()`, or a file that holds it, as JSON or with one
            word a line. A config needs this unless its layer was constructed with a list of words.
        storage_options: For fsspec, when a file is a URL.

    Raises:
        ValueError: The vocabulary is missing or is not of the size that the config records, or
            an option cannot be reproduced.
    """
    layer: Layer | None = source if is_keras_layer(source) else None
    if layer is not None:
        kind, config = _layer_class(layer), layer.get_config()
    elif isinstance(source, Mapping):
        kind, config = _read_config(dict(source))
    elif isinstance(source, str | os.PathLike):
        kind, config = _read_config(read_json(source, storage_options))
    else:
        raise TypeError(
            "from_keras takes a Keras layer, its config, or the path of a JSON file, "
            f"not {type(source).__name__}"
        )
    transform = kind(**_options(kind, config, source))
    if isinstance(transform, Hashing):
        if vocabulary is not None:
            raise ValueError("a Hashing layer takes no vocabulary")
        return transform
    if layer is not None and vocabulary is None:
        transform._set_words(_layer_words(layer))
        return transform
    # Keras takes each line of the layer's own file as a word, even the OOV token.
    is_own = vocabulary is None
    if vocabulary is None:
        vocabulary = _config_vocabulary(config)
    transform._set_words(transform._words_of(vocabulary, storage_options, has_specials=not is_own))
    # A config taken before the layer had any words counts only the special slots.
    size = config.get("vocabulary_size")
    if size not in (None, len(transform._specials()), transform.vocabulary_size()):
        raise ValueError(
            f"the layer had {size} tokens with its mask and OOV slots, but this vocabulary makes "
            f"{transform.vocabulary_size()}, so the ids would differ; "
            "pass vocabulary=layer.get_vocabulary()"
        )
    return transform


def from_file(path: PathLike, storage_options: StorageOptions = None) -> Converted:
    """Load a JSON file that `save` wrote, or a Keras config with its words."""
    document = read_json(path, storage_options)
    if document.get("format") != FORMAT:
        return from_keras(path, storage_options=storage_options)
    kinds = (TextVectorization, IntegerLookup)
    # `load` refuses a class that is not its own.
    kind = next((kind for kind in kinds if kind.__name__ == document.get("class")), StringLookup)
    return kind.load(path, storage_options=storage_options)


def _layer_class(layer: Layer) -> type[Converted]:
    for kind in type(layer).__mro__:
        if _is_from_keras(kind):
            if kind.__name__ in _CLASSES:
                return _CLASSES[kind.__name__]
            break
        if vars(kind).keys() & {"call", "__call__", "_preprocess", "_lookup_dense"}:
            raise ValueError(
                f"{kind.__name__} computes its result with its own code, which cannot be "
                f"reproduced; use a plain {_NAMES}, or a function of the column"
            )
    raise ValueError(
        f"cannot convert a Keras {type(layer).__name__}, only a {_NAMES}; "
        "use a function of the column instead"
    )


def _layer_words(layer: Layer) -> list[Token]:
    # The table itself is exact. get_vocabulary drops trailing NULs and fails on invalid UTF-8.
    table = getattr(layer, "_lookup_layer", layer).lookup_table
    if not int(table.size()):
        raise ValueError(
            f"the Keras layer {layer.name!r} has no vocabulary; adapt it, or pass vocabulary="
        )
    tokens, ids = table.export()
    words: list[Token] = tokens.numpy()[ids.numpy().argsort()].tolist()
    return words


def _read_config(source: Document) -> tuple[type[Converted], Document]:
    """Return the class that a config belongs to, and its options."""
    if source.get("format") == FORMAT:
        raise ValueError(f"this was written by save(); use {source.get('class')}.load")
    # Keras leaves the class out, so people add it under a key of their own.
    labels = {
        key: value
        for key, value in source.items()
        if isinstance(value, str)
        and key not in ("name", "mask_token", "mask_value", "oov_token", "vocabulary")
        and ("class" in str(key).lower() or value in _CLASSES)
    }
    if isinstance(source.get("config"), Mapping):
        source = source["config"]
    config = {key: _decoded(value) for key, value in source.items() if key not in labels}
    for label in labels.values():
        named = _CLASSES.get(re.split(r"\W+", label.strip("<>' "))[-1])
        if named is None:
            raise ValueError(f"cannot convert the config of a {label}, only of a {_NAMES}")
        return named, config
    if "num_bins" in config and "salt" in config:
        return Hashing, config
    if "standardize" in config:
        return TextVectorization, config
    if "num_oov_indices" not in config:
        raise ValueError(f"this is not the config of a {_NAMES}; its keys are {list(config)}")
    has_strings = config.get("vocabulary_dtype", "string") == "string"
    has_strings &= not isinstance(config.get("oov_token"), int)
    return StringLookup if has_strings else IntegerLookup, config


def _decoded(value: object) -> object:
    """Undo the wrapping that Keras gives to values that JSON lacks."""
    if isinstance(value, list | tuple):
        return [_decoded(item) for item in value]
    wrappers = ("__tuple__", "__bytes__", "__numpy__", "__tensor__")
    if isinstance(value, dict) and value.get("class_name") in wrappers:
        inner = value.get("config", value.get("items"))
        return _decoded(inner["value"] if isinstance(inner, dict) else inner)
    return value


def _options(kind: type[Converted], config: Document, source: object) -> Document:
    """Return the entries of a config that are arguments of its class."""
    keys = config.keys() - _IGNORED
    if kind is StringLookup:
        keys -= {"oov_method", "vocabulary_dtype"}
    known = keys & inspect.signature(kind).parameters.keys()
    if unknown := ", ".join(map(repr, sorted(keys - known))):
        # A dict is easily corrected, but a file may be shared with the program that wrote it.
        if not isinstance(source, str | os.PathLike):
            cure = "remove from the config whatever has no effect on ids"
            raise ValueError(f"{kind.__name__} has no option {unknown}; {cure}")
        warn(
            f"{display_path(source)} has {unknown}, which {kind.__name__} does not know and "
            "ignores; check that the ids do not depend on that"
        )
    return {key: config[key] for key in known}


def _config_vocabulary(config: Document) -> Words:
    vocabulary: Words | None = config.get("vocabulary")
    if vocabulary is None:
        raise ValueError(
            "the config has no vocabulary, since Keras leaves out any that came from adapt(), "
            "set_vocabulary() or a file; pass vocabulary=layer.get_vocabulary(), or the layer"
        )
    if not isinstance(vocabulary, list):
        return vocabulary
    # The layer's table lost these NULs, though its config still shows them.
    return [word.rstrip("\0") if isinstance(word, str) else word for word in vocabulary]
