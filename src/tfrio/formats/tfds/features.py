"""Parse `features.json`, a tree of TFDS's feature types, and build it from a schema."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

from tfrio.errors import SchemaError
from tfrio.formats.tfds.layouts import Layout
from tfrio.formats.tfds.metadata import LABELS, integer, is_file_name
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, Shape, lineage
from tfrio.storage.documents import Document

_PACKAGE = "tensorflow_datasets.core.features"
_NOT_CONTENT = ("pythonClassName", "description", "valueRange")
# For the types that are written: the module of each, and the key of its content.
_WRITTEN = {
    "FeaturesDict": ("features_dict", "featuresDict"),
    "Sequence": ("sequence_feature", "sequence"),
    "Tensor": ("tensor_feature", "tensor"),
    "Text": ("text_feature", "text"),
    "ClassLabel": ("class_label_feature", "classLabel"),
}


class Features(NamedTuple):
    """The parsed `features.json`."""

    layouts: dict[str, Layout]
    unknown: dict[str, str]  # the features that come as they are stored, and why


class _Place(NamedTuple):
    """A node's path in the tree, and the lengths of the sequences around it."""

    keys: tuple[str, ...] = ()
    outer: Shape = ()

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    def inside(self, length: int | None) -> _Place:
        return self._replace(outer=(*self.outer, length))

    def under(self, key: str) -> _Place:
        return self._replace(keys=(*self.keys, key))

    @property
    def labels_file(self) -> str:
        return "-".join(key.replace("/", ".") for key in self.keys) + LABELS


def parse_features(document: Document, read_file: Callable[[str], str | None]) -> Features:
    """Parse the tree, inside `understood`. `read_file` reads a file beside the document."""
    parser = _Parser(read_file)
    parser.add(document, _Place())
    keys = [key for layout in parser.found.layouts.values() for key in {layout.name, *layout.keys}]
    if len(set(keys)) < len(keys):
        raise ValueError("two features are stored under one name")
    return parser.found


def class_names(text: str) -> tuple[str, ...]:
    """Parse the names in a `.labels.txt` file."""
    return tuple(name for line in text.split("\n") if (name := line.strip()))


def _length(value: object) -> int | None:
    length = -1 if value is None else integer(value, -1)
    return None if length < 0 else length


def _shape(content: Document) -> Shape:
    shape = content.get("shape") or []
    dims = shape.get("dimensions", []) if isinstance(shape, dict) else shape
    if not isinstance(dims, list):
        raise ValueError(f"{dims!r} is not a shape")
    return tuple(map(_length, dims))


def _type_and_content(node: Document) -> tuple[str, Document, bool]:
    """Return a node's class and settings, and whether those are in the form of early TFDS 4."""
    if "type" in node:
        content = node["content"]
        content = json.loads(content) if isinstance(content, str) else content
        return node["type"], content, not node.get("proto_cls")
    key = next((key for key in node if key not in _NOT_CONTENT), None)
    if key == "jsonFeature":
        return node["pythonClassName"], json.loads(node[key].get("json", "{}")), True
    return node["pythonClassName"], {} if key is None else node[key], False


class _Parser:
    def __init__(self, read_file: Callable[[str], str | None]) -> None:
        self.found, self._read_file = Features({}, {}), read_file

    def add(self, node: Document, place: _Place) -> None:
        full_name, content, is_early = _type_and_content(node)
        kind = full_name.rpartition(".")[2] if full_name.startswith(_PACKAGE) else None
        if kind == "FeaturesDict":
            for key, child in sorted(
                (content if is_early else content.get("features", {})).items()
            ):
                self.add(child, place.under(key))
        elif kind in ("Sequence", "Dataset"):
            self.add(content["feature"], place.inside(_length(content.get("length", 0))))
        elif kind == "Translation" and not content.get("use_encoder"):
            for language in sorted(content.get("languages", ())):
                self._leaf(place.under(language), "string")
        elif kind == "TranslationVariableLanguages":
            for key in ("language", "translation"):
                self._leaf(place.inside(None).under(key), "string")
        elif kind == "Text" and content.get("use_encoder"):
            self._leaf(place, "int64", (None,))
        elif kind == "Text":
            self._leaf(place, "string")
        elif kind in ("Image", "LabeledImage", "OpticalFlow") or (
            kind == "Audio" and (content.get("lazyDecode") or content.get("lazy_decode"))
        ):
            self._leaf(place, "bytes")
        elif kind == "Video":
            self._leaf(place.inside((_shape(content) or (None,))[0]), "bytes")
        elif kind == "BBoxFeature":
            self._leaf(place, "float32", (4,))
        elif kind == "ClassLabel":
            self._leaf(place, "int64", names=self._class_names(content, place))
        elif kind in ("Tensor", "Scalar", "Audio"):
            self._tensor(content, place)
        else:
            self.found.unknown[place.name] = f"its type, {full_name}, is unknown"

    def _tensor(self, content: Document, place: _Place) -> None:
        # TensorFlow's strings may hold any bytes. Only a Text is sure to be text.
        dtype = "bytes" if content["dtype"] in ("string", "object", "str") else content["dtype"]
        encoding = (content.get("encoding") or "none").lower()
        others = ("bytes",) if encoding == "none" else dtypes.COMPLEX
        known = (*dtypes.INTEGERS, *dtypes.FLOATS, *others)
        if dtype not in known or encoding not in ("none", "bytes", "zlib"):
            why = f"tensors of {content['dtype']} with the encoding {encoding!r} are unknown"
            self.found.unknown[place.name] = why
        else:
            self._leaf(place, dtype, _shape(content), encoding, bool(content.get("optional")))

    def _class_names(self, content: Document, place: _Place) -> tuple[str, ...] | None:
        file = place.labels_file
        text = self._read_file(file) if is_file_name(file) else None
        names = class_names(text or "")
        count = integer(content.get("numClasses") or content.get("num_classes") or 0)
        if text is not None and count not in (0, len(names)):
            raise ValueError(f"{place.name!r} has {count} classes, but {file} names {len(names)}")
        return names or None

    def _leaf(
        self,
        place: _Place,
        dtype: str,
        inner: Shape = (),
        encoding: str = "none",
        optional: bool = False,
        names: tuple[str, ...] | None = None,
    ) -> None:
        layout = Layout(place.name, dtype, place.outer, inner, encoding, optional, names)
        if not place.keys or place.name in self.found.layouts:
            raise ValueError(f"each feature needs a name of its own, not {place.name!r}")
        if layout.fits_a_feature:
            layout.feature  # noqa: B018 (raises for an impossible shape)
            self.found.layouts[place.name] = layout
        else:
            self.found.unknown[place.name] = "its lists are nested more than two deep"


class Description(NamedTuple):
    """A schema in TFDS's terms."""

    document: Document  # for features.json
    labels: dict[str, str]  # the text of each file of class names
    losses: list[str]  # what TFDS will read differently


def describe(schema: Schema) -> Description:
    """Translate a schema for TFDS. Raise SchemaError for a feature that it could not parse."""
    root = _node("FeaturesDict", {"features": {}})
    found = Description(root, {}, [])
    for name, feature in schema.items():
        if feature.dtype is None:
            found.losses.append(f"{name!r} has no values and so no type, and TFDS will not see it")
            continue
        # A struct's fields are nested, unless the struct's name is a feature too.
        is_flat = any(parent in schema for parent in lineage(name)[:-1]) or "" in name.split("/")
        place, node = _Place((name,) if is_flat else tuple(name.split("/"))), root
        for key in place.keys[:-1]:
            empty = _node("FeaturesDict", {"features": {}})
            node = node["featuresDict"]["features"].setdefault(key, empty)
        node["featuresDict"]["features"][place.keys[-1]] = _described(feature, place, found)
    return found


def _node(kind: str, content: Document) -> Document:
    module, key = _WRITTEN[kind]
    return {"pythonClassName": f"{_PACKAGE}.{module}.{kind}", key: content}


def _tensor(dtype: str, shape: Shape, encoding: str = "none", optional: bool = False) -> Document:
    name = "string" if dtype in dtypes.TEXT else "int64" if dtypes.is_time(dtype) else dtype
    dims = {"dimensions": [str(-1 if dim is None else dim) for dim in shape]} if shape else {}
    content = {"dtype": name, "encoding": encoding, "shape": dims}
    return _node("Tensor", content | ({"optional": True} if optional else {}))


def _described(feature: Feature, place: _Place, found: Description) -> Document:
    name, dtype, shape = place.name, str(feature.dtype), feature.shape or ()
    if feature.sequence:
        raise SchemaError(
            f"TFDS cannot read {name!r}, which is a feature list of a SequenceExample; flatten "
            "it, or leave it out with columns="
        )
    if feature.nullable and feature.encoding == "raw":
        raise SchemaError(f"TFDS cannot read nulls in {name!r}, which is raw; fill them in")
    if feature.encoding == "raw":
        return _tensor(dtype, shape, "bytes")
    if feature.encoding == "tensor":
        found.losses.append(f"TFDS gives {name!r} as bytes, for tf.io.parse_tensor")
        return _tensor("bytes", (), optional=feature.nullable)
    if 0 in shape:
        raise SchemaError(f"TFDS cannot parse the shape {shape} of {name!r}; leave the feature out")
    optional = feature.nullable and None not in shape
    item = None
    if len(shape) < 2 and not optional and dtype == "string":
        item = _node("Text", {})
    elif names := feature.class_names:
        text, file = "".join(f"{each}\n" for each in names), place.labels_file
        fits = class_names(text) == names and len(set(names)) == len(names) and "\r" not in text
        is_free = is_file_name(file) and file not in found.labels
        if fits and is_free and len(shape) < 2 and not optional and dtype in dtypes.INTEGERS:
            found.labels[file] = text
            item = _node("ClassLabel", {"numClasses": str(len(names))})
        else:
            found.losses.append(f"TFDS cannot hold the class names of {name!r}")
    if item is None:
        # TFDS has no bfloat16 lists, and its stand-in for a null bool does not parse.
        is_wide = dtype == "bool" and optional
        dtype = "float32" if dtype == "bfloat16" else "uint8" if is_wide else dtype
        return _tensor(dtype, shape, optional=optional)
    if not shape:
        return item
    return _node("Sequence", {"feature": item, "length": str(-1 if shape[0] is None else shape[0])})
