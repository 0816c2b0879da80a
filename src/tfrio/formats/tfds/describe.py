"""Build `features.json`, the tree of TFDS's feature types, from a schema."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

from tfrio.errors import SchemaError
from tfrio.formats.tfds.features import PACKAGE, Place, class_names, parse_features
from tfrio.formats.tfds.metadata import STEPS, is_file_name, understood
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, Shape, lineage
from tfrio.storage.documents import Document

# For the types that are written: the module of each, and the key of its content.
_CLASSES = {
    "FeaturesDict": ("features_dict", "featuresDict"),
    "Sequence": ("sequence_feature", "sequence"),
    "Dataset": ("dataset_feature", "sequence"),
    "Tensor": ("tensor_feature", "tensor"),
    "Text": ("text_feature", "text"),
    "Image": ("image_feature", "image"),
    "ClassLabel": ("class_label_feature", "classLabel"),
}
# The features at or under one place in the tree, by their keys from the root.
_Members = Mapping[tuple[str, ...], Feature]


class Description(NamedTuple):
    """A schema in TFDS's terms."""

    document: Document  # for features.json
    labels: dict[str, str]  # the text of each file of class names
    losses: list[str]  # what TFDS will read differently


def describe(schema: Schema, episodes: bool = True) -> Description:
    """Translate a schema for TFDS. Raise SchemaError for a feature that it could not parse.

    Args:
        episodes: Declare a group named "steps" as a `Dataset`.
    """
    found, members = Description({}, {}, []), {}
    for name, feature in schema.items():
        if feature.dtype is None:
            found.losses.append(f"{name!r} has no values and so no type, and TFDS will not see it")
            continue
        if feature.sequence:
            raise SchemaError(
                f"TFDS cannot read {name!r}, which is a feature list of a SequenceExample; flatten "
                "it, or leave it out with columns="
            )
        # A struct's fields are nested, unless the struct's name is a feature too.
        is_flat = any(parent in schema for parent in lineage(name)[:-1]) or "" in name.split("/")
        members[(name,) if is_flat else tuple(name.split("/"))] = feature
    found.document.update(_tree(members, Place(), found, episodes))
    return found


def _node(kind: str, content: Document) -> Document:
    module, key = _CLASSES[kind]
    return {"pythonClassName": f"{PACKAGE}.{module}.{kind}", key: content}


def _sequence(kind: str, item: Document, length: int | None) -> Document:
    return _node(kind, {"feature": item, "length": str(-1 if length is None else length)})


def _dimensions(shape: Shape) -> Document:
    return {"dimensions": [str(-1 if dim is None else dim) for dim in shape]} if shape else {}


def _tensor(dtype: str, shape: Shape, encoding: str = "none", optional: bool = False) -> Document:
    name = "string" if dtype in dtypes.TEXT else "int64" if dtypes.is_time(dtype) else dtype
    content = {"dtype": name, "encoding": encoding, "shape": _dimensions(shape)}
    return _node("Tensor", content | ({"optional": True} if optional else {}))


def _origin(feature: Feature) -> tuple[Document | None, tuple[str, ...]]:
    """Return the node that a feature was read with, and the name and class of its sequence."""
    with understood("the manifest"):
        origin = json.loads(feature._tfds or "{}")
        return origin.get("node"), tuple(origin.get("sequence") or ())


def _original_node(members: _Members, place: Place) -> Document | None:
    """Return the node that these features were read with, if it still describes just them."""
    node = _origin(next(iter(members.values())))[0] if members and place.keys else None
    if node is None or any(each.class_names or each.nullable for each in members.values()):
        return None
    with understood("the manifest"):
        layouts = parse_features(node, lambda _: None, Place(place.keys)).layouts

    def stored(feature: Feature) -> object:
        return feature.dtype, feature.shape, feature.encoding, feature.image

    declared = {name: each.is_plain and stored(each.feature) for name, each in layouts.items()}
    return node if declared == {"/".join(k): stored(f) for k, f in members.items()} else None


def _sequence_class(members: _Members, place: Place, episodes: bool) -> str | None:
    """Return "Dataset" or "Sequence" if the features' first axes are to be declared as one."""
    if place.outer or not place.keys:  # TFDS would store an inner sequence in another way
        return None
    if episodes and place.keys[-1] == STEPS and place.keys not in members:
        if not any(each.shape for each in members.values()):
            return None
        for keys, each in members.items():
            is_one_step = _origin(each)[1] and _original_node({keys: each}, Place(keys))
            if not each.shape or each.encoding == "tensor" or is_one_step:
                raise SchemaError(
                    f"TFDS reads {place.name!r} as an episode, so {'/'.join(keys)!r} must have a "
                    "value for each step, all of one shape and not as a 'tensor'; correct that, "
                    "or move it out of the group with rename="
                )
        return "Dataset"
    if any(not each.shape or each.encoding for each in members.values()):
        return None
    origins = [_origin(each)[1] for each in members.values()]
    return next((kind for kind in ("Dataset", "Sequence") if (place.name, kind) in origins), None)


def _tree(members: _Members, place: Place, found: Description, episodes: bool) -> Document:
    if kind := _sequence_class(members, place, episodes):
        lengths = {(each.shape or ())[0] for each in members.values()}
        # The episodes of another split may have another length.
        length = lengths.pop() if len(lengths) == 1 and kind == "Sequence" else None
        items = {k: dataclasses.replace(f, shape=(f.shape or ())[1:]) for k, f in members.items()}
        return _sequence(kind, _tree(items, place.inside(length), found, episodes), length)
    if original := _original_node(members, place):
        return original
    if place.keys in members:
        feature = members[place.keys]
        description = (_origin(feature)[0] or {}).get("description")
        return _leaf(feature, place, found) | ({"description": description} if description else {})
    groups: dict[str, dict[tuple[str, ...], Feature]] = {}
    for keys, feature in members.items():
        groups.setdefault(keys[len(place.keys)], {})[keys] = feature
    fields = {key: _tree(own, place.under(key), found, episodes) for key, own in groups.items()}
    return _node("FeaturesDict", {"features": fields})


def _leaf(feature: Feature, place: Place, found: Description) -> Document:
    name, dtype, shape = place.name, str(feature.dtype), feature.shape or ()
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
    # Other classes than Tensor hold one value, and fit in at most one sequence.
    is_simple = len(place.outer) + len(shape) < 2 and not optional
    item, image = None, feature.image
    if is_simple and dtype == "string":
        item = _node("Text", {})
    elif image and (image.format or image.dtype):
        height, width, channels = image.shape or (None, None, None)
        # If some files have 8 bits and some 16, the wider type loses nothing.
        pixels = image.dtype or ("uint16" if image.shape and image.format == "png" else "uint8")
        sides = _dimensions((height, width, channels or (1 if pixels == "float32" else 3)))
        kind = {"encodingFormat": image.format} if image.format else {}
        if is_simple:
            item = _node("Image", {"dtype": pixels, "shape": sides, **kind})
        else:
            found.losses.append(f"TFDS gives the images of {name!r} as bytes")
    elif names := feature.class_names:
        text, file = "".join(f"{each}\n" for each in names), place.labels_file
        fits = class_names(text) == names and len(set(names)) == len(names) and "\r" not in text
        is_free = is_file_name(file) and file not in found.labels
        if fits and is_free and is_simple and dtype in dtypes.INTEGERS:
            found.labels[file] = text
            item = _node("ClassLabel", {"numClasses": str(len(names))})
        else:
            found.losses.append(f"TFDS cannot hold the class names of {name!r}")
    if item is None:
        # TFDS has no bfloat16 lists, and its stand-in for a null bool does not parse.
        is_wide = dtype == "bool" and optional
        dtype = "float32" if dtype == "bfloat16" else "uint8" if is_wide else dtype
        return _tensor(dtype, shape, optional=optional)
    return _sequence("Sequence", item, shape[0]) if shape else item
