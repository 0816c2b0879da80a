"""Apply `schema=` to foreign features: by pattern or by group, and with an axis left open."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections.abc import Collection

from tfrio.errors import SchemaError
from tfrio.schema.feature import Feature, Schema, Shape, covers, is_loose
from tfrio.schema.merge import overlay


def is_pattern(key: str) -> bool:
    """Tell whether a key of `schema=` has a wildcard."""
    return "*" in key or "?" in key


def may_name_others(key: str, feature: Feature) -> bool:
    """Tell whether a key could be a pattern or a group, if no feature has that name."""
    return is_pattern(key) or "[" in key or feature.shape is not None


def expand(stated: Schema, names: Collection[str]) -> tuple[Schema, list[str]]:
    """State each of these features that a pattern matches, or whose group is given a shape.

    A later key overrides an earlier one, and a feature's own name overrides all.

    Returns:
        The schema without patterns and groups, and the patterns that matched nothing.
    """
    features: dict[str, Feature] = {}
    own, unmatched = dict(stated), []
    shaped = {name for name, feature in stated.items() if feature.shape is not None}
    for key, feature in stated.items():
        if key in names or not may_name_others(key, feature):
            continue
        # A member with a shape of its own takes nothing, as the key may just be an absent feature.
        members = {n for n in names if feature.shape is not None and covers(key, n)} - shaped
        found = [n for n in names if n in members or fnmatch.fnmatchcase(n, key)]
        for name in sorted(found):
            features[name] = overlay(feature, features.get(name, feature))
        if found or is_pattern(key):
            del own[key]
        if not found and is_pattern(key):
            unmatched.append(key)
    if len(own) == len(stated):
        return stated, unmatched
    for name, feature in own.items():
        features[name] = overlay(feature, features.get(name, feature))
    return Schema(features), unmatched


def has_open_axis(feature: Feature) -> bool:
    """Tell whether the count of values must decide the length of an axis after the first."""
    return feature.shape is not None and is_loose(feature) and feature.encoding != "tensor"


def with_axis_filled(name: str, feature: Feature, shape: Shape, is_known: bool) -> Feature:
    """Give a feature a shape whose open axis follows from the shape that it was found to have.

    If the count varies, or `is_known` is False, each value becomes an array of its own.
    """
    found = feature.shape
    if feature.encoding == "tensor" or not is_known or found is None or None in found:
        return dataclasses.replace(feature, shape=shape, encoding="tensor")
    count, rest = math.prod(filter(None, found)), math.prod(filter(None, shape))
    if count % rest:
        raise SchemaError(
            f"feature {name!r} has {count} values, which do not make the shape {shape} in schema="
        )
    filled = tuple(count // rest if length is None else length for length in shape)
    return dataclasses.replace(feature, shape=filled)
