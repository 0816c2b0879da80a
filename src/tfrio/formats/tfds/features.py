"""Parse `features.json`, a tree of TFDS's feature types."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tfrio.formats.tfds.layouts import Layout
from tfrio.formats.tfds.metadata import LABELS, integer, is_file_name
from tfrio.schema import dtypes
from tfrio.schema.feature import Shape
from tfrio.schema.images import ANY_IMAGE, ImageType
from tfrio.storage.documents import Document

PACKAGE = "tensorflow_datasets.core.features"
_NOT_CONTENT = ("pythonClassName", "description", "valueRange")


class Features(NamedTuple):
    """The parsed `features.json`."""

    layouts: dict[str, Layout]
    unknown: dict[str, str]  # the features that come as they are stored, and why


class Place(NamedTuple):
    """A node's path in the tree, and the lengths of the sequences around it.

    Attributes:
        sequence: The name and the class of the outermost of those.
    """

    keys: tuple[str, ...] = ()
    outer: Shape = ()
    sequence: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        """The feature's name in a record."""
        return "/".join(self.keys)

    def inside(self, length: int | None, kind: str = "") -> Place:
        """Return the place of the items of a sequence here."""
        return Place(self.keys, (*self.outer, length), self.sequence or (self.name, kind))

    def under(self, key: str) -> Place:
        """Return the place of a field of a dict here."""
        return self._replace(keys=(*self.keys, key))

    @property
    def labels_file(self) -> str:
        """The file that has its class names."""
        return "-".join(key.replace("/", ".") for key in self.keys) + LABELS


def parse_features(
    document: Document, read_file: Callable[[str], str | None], place: Place | None = None
) -> Features:
    """Parse the tree, inside `understood`. `read_file` reads a file beside the document."""
    parser = _Parser(read_file)
    parser.add(document, place or Place())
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


def _image(content: Document, shape: Shape) -> ImageType:
    """Describe the files of an `Image` or a `Video`. Odd settings leave them just images."""
    kind = content.get("encodingFormat") or content.get("encoding_format") or ""
    sides = tuple(side or None for side in shape[-3:]) if len(shape) > 2 else (None, None, None)
    try:
        return ImageType.checked(kind.lower() or None, content.get("dtype") or "uint8", sides)
    except ValueError:
        return ANY_IMAGE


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
        self._origin: str | None = None  # of the leaves that are being added

    def add(self, node: Document, place: Place) -> None:
        full_name, content, is_early = _type_and_content(node)
        kind = full_name.rpartition(".")[2] if full_name.startswith(PACKAGE) else None
        if kind not in ("FeaturesDict", "Sequence", "Dataset"):
            self._origin = json.dumps({"node": node, "sequence": place.sequence}, sort_keys=True)
        if kind == "FeaturesDict":
            children = content if is_early else content.get("features", {})
            for key, child in sorted(children.items()):
                self.add(child, place.under(key))
        elif kind in ("Sequence", "Dataset"):
            self.add(content["feature"], place.inside(_length(content.get("length", 0)), kind))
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
        elif kind in ("Image", "LabeledImage"):
            self._leaf(place, "bytes", image=_image(content, _shape(content)))
        elif kind == "OpticalFlow" or (
            kind == "Audio" and (content.get("lazyDecode") or content.get("lazy_decode"))
        ):
            self._leaf(place, "bytes")
        elif kind == "Video":
            frames, *shape = _shape(content) or (None,)
            self._leaf(place.inside(frames), "bytes", image=_image(content, tuple(shape)))
        elif kind == "BBoxFeature":
            self._leaf(place, "float32", (4,))
        elif kind == "ClassLabel":
            self._leaf(place, "int64", class_names=self._class_names(content, place))
        elif kind in ("Tensor", "Scalar", "Audio"):
            self._tensor(content, place)
        else:
            self.found.unknown[place.name] = f"its type, {full_name}, is unknown"

    def _tensor(self, content: Document, place: Place) -> None:
        # TensorFlow's strings may hold any bytes. Only a Text is sure to be text.
        dtype = "bytes" if content["dtype"] in ("string", "object", "str") else content["dtype"]
        encoding = (content.get("encoding") or "none").lower()
        others = ("bytes",) if encoding == "none" else dtypes.COMPLEX
        known = (*dtypes.INTEGERS, *dtypes.FLOATS, *others)
        if dtype not in known or encoding not in ("none", "bytes", "zlib"):
            why = f"tensors of {content['dtype']} with the encoding {encoding!r} are unknown"
            self.found.unknown[place.name] = why
        else:
            optional = bool(content.get("optional"))
            self._leaf(place, dtype, _shape(content), encoding=encoding, optional=optional)

    def _class_names(self, content: Document, place: Place) -> tuple[str, ...] | None:
        file = place.labels_file
        text = self._read_file(file) if is_file_name(file) else None
        names = class_names(text or "")
        count = integer(content.get("numClasses") or content.get("num_classes") or 0)
        if text is not None and count not in (0, len(names)):
            raise ValueError(f"{place.name!r} has {count} classes, but {file} names {len(names)}")
        return names or None

    def _leaf(self, place: Place, dtype: str, inner: Shape = (), **more: Any) -> None:
        layout = Layout(place.name, dtype, place.outer, inner, origin=self._origin, **more)
        if not place.keys or place.name in self.found.layouts:
            raise ValueError(f"each feature needs a name of its own, not {place.name!r}")
        if layout.fits_a_feature:
            layout.feature  # noqa: B018 (raises for an impossible shape)
            self.found.layouts[place.name] = layout
        else:
            self.found.unknown[place.name] = "its lists are nested more than two deep"
