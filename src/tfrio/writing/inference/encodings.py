"""The encodings, defaults and class names that pieces bring, kept the same for a whole write."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tfrio.errors import RowError
from tfrio.schema.feature import Feature, Schema, schema_from_json, schema_to_json
from tfrio.writing.encoding.encode import Piece
from tfrio.writing.plan import UNSTATED, Plan


def _layout(feature: Feature) -> str:
    return f"encoding={feature.encoding!r}, sequence={feature.sequence}"


class Layouts:
    """`observe` each piece in order.

    Attributes:
        stated: The user's plan.
        plan: That, with the encodings and sequences that were brought.
        defaults: Those that every piece brought alike, so that they fill no other records' nulls.
        class_names: Each label's, or None where two pieces disagree.
    """

    def __init__(self, stated: Plan) -> None:
        self.stated = self.plan = stated
        self.defaults: dict[str, Feature] | None = None
        self.class_names: dict[str, tuple[str, ...] | None] = {}
        self._adopted: dict[str, Feature] = {}

    def observe(self, piece: Piece, was_written: Callable[[str], bool]) -> None:
        """Take in what a piece brought. Raises RowError as `agree` does."""
        if piece.rows or piece.brought:
            defaults = {n: f for n, f in piece.brought.items() if f.default is not None}
            earlier = defaults if self.defaults is None else self.defaults
            self.defaults = {
                name: Feature(default=feature.default)
                for name, feature in defaults.items()
                if repr(earlier.get(name, UNSTATED).default) == repr(feature.default)  # NaN too
            }
        if piece.brought or self.class_names:
            names = {
                name: piece.brought.get(name, UNSTATED).class_names
                for name, written in (piece.features or {}).items()
                if written.present or name in piece.brought
            }
            self._see_class_names(names, was_written)
        if piece.brought or self._adopted:
            features = {
                name: piece.brought.get(name) or self.stated.schema.get(name, UNSTATED)
                for name, written in (piece.features or {}).items()
                if written.present or name in piece.brought
            }
            self.agree(features, was_written)

    def _see_class_names(
        self, found: Mapping[str, tuple[str, ...] | None], was_written: Callable[[str], bool]
    ) -> None:
        for name, names in found.items():
            if names or name in self.class_names:
                earlier = self.class_names.get(name, None if was_written(name) else names)
                self.class_names[name] = names if names == earlier else None

    def absorb(self, state: Mapping[str, Any], was_written: Callable[[str], bool]) -> None:
        """Take in the class names in the state of records that were written elsewhere."""
        found = {name: None for name, seen in state["seen"] if seen["written"]}
        saved = {n: names and tuple(names) for n, names in state.get("class_names", {}).items()}
        self._see_class_names(found | saved, was_written)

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
        """JSON for `resume`."""
        defaults = None if self.defaults is None else schema_to_json(Schema(self.defaults))
        layouts = schema_to_json(Schema(self._adopted))
        return {"layouts": layouts, "defaults": defaults, "class_names": dict(self.class_names)}

    def resume(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, which may lack these keys."""
        self._adopted = dict(schema_from_json(state.get("layouts", [])))
        self.plan = self.stated.with_features(self._adopted)
        if state.get("defaults") is not None:
            self.defaults = dict(schema_from_json(state["defaults"]))
