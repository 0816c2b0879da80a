"""The encodings, defaults and meanings that an input's features have, checked over a write."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tfrio.errors import RowError
from tfrio.schema.feature import Feature, Schema, schema_from_json, schema_to_json
from tfrio.schema.merge import has_meaning, meaning_conflict, merge_meanings
from tfrio.writing.encoding.encode import Piece
from tfrio.writing.plan import UNSTATED, Plan


def _layout(feature: Feature) -> str:
    return f"encoding={feature.encoding!r}, sequence={feature.sequence}"


class Layouts:
    """Merges the features that come with pieces. `observe` each piece in order.

    Attributes:
        stated: The user's plan.
        plan: That, with the input's encodings and sequences.
        defaults: Those that every piece has alike, so that they fill no other records' nulls.
        meanings: Each feature's class names, vocabulary or type of image. None where two pieces
            disagree, and the user has accepted that by stating the feature.
    """

    def __init__(self, stated: Plan) -> None:
        self.stated = self.plan = stated
        self.defaults: dict[str, Feature] | None = None
        self.meanings: dict[str, Feature | None] = {}
        self._adopted: dict[str, Feature] = {}

    def observe(self, piece: Piece, was_written: Callable[[str], bool]) -> None:
        """Take in a piece's features. Raises RowError or SchemaError if earlier ones differ."""
        if piece.rows or piece.inherited:
            defaults = {n: f for n, f in piece.inherited.items() if f.default is not None}
            earlier = defaults if self.defaults is None else self.defaults
            self.defaults = {
                name: Feature(default=feature.default)
                for name, feature in defaults.items()
                if repr(earlier.get(name, UNSTATED).default) == repr(feature.default)  # NaN too
            }
        for name, feature in piece.inherited.items():
            if has_meaning(feature):
                self._add_meaning(name, feature)
        if piece.inherited or self._adopted:
            features = {
                name: piece.inherited.get(name) or self.stated.schema.get(name, UNSTATED)
                for name, found in (piece.features or {}).items()
                if found.kind is not None or name in piece.inherited
            }
            self.agree(features, was_written)

    def _add_meaning(self, name: str, new: Feature) -> None:
        old = self.meanings.setdefault(name, new)
        if old is None or old is new:
            return
        is_accepted = (
            name in self.stated.user_schema and not new.image and meaning_conflict(old, new)
        )
        self.meanings[name] = None if is_accepted else merge_meanings(name, old, new)

    def absorb(self, state: Mapping[str, Any]) -> None:
        """Take in the meanings in the state of records that were written elsewhere."""
        whole = schema_from_json(state.get("meanings", []))
        for name, names in state.get("class_names", {}).items():
            if names or name in whole:
                self._add_meaning(name, whole.get(name) or Feature(class_names=names))
            else:
                self.meanings[name] = None

    def agree(self, features: Mapping[str, Feature], was_written: Callable[[str], bool]) -> None:
        """Note how these features are stored. Raises RowError if earlier records differ."""
        new = {}
        for name, feature in features.items():
            had = self.plan.schema.get(name, UNSTATED)
            if (had.encoding, had.sequence) == (feature.encoding, feature.sequence):
                continue
            if name in self._adopted or was_written(name):
                problem = (
                    f"it has {_layout(feature)} here, but {_layout(had)} in the records before; "
                    "state how to store it in schema="
                )
                raise RowError(problem, 0, name)
            new[name] = dataclasses.replace(
                had, encoding=feature.encoding, sequence=feature.sequence
            )
        self._adopted |= new
        self.plan = self.plan.with_features(new)

    def state(self) -> dict[str, Any]:
        """Return JSON for `resume` and `absorb`."""
        defaults = None if self.defaults is None else schema_to_json(Schema(self.defaults))
        layouts = schema_to_json(Schema(self._adopted))
        return {
            "layouts": layouts,
            "defaults": defaults,
            "class_names": {name: f and f.class_names for name, f in self.meanings.items()},
            "meanings": schema_to_json(Schema({n: f for n, f in self.meanings.items() if f})),
        }

    def resume(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, which may lack these keys."""
        self._adopted = dict(schema_from_json(state.get("layouts", [])))
        self.plan = self.stated.with_features(self._adopted)
        if state.get("defaults") is not None:
            self.defaults = dict(schema_from_json(state["defaults"]))
