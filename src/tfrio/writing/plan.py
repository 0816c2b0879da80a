"""The options that decide what is in each record, which are all that a worker needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tfrio.formats.tfds.metadata import STEPS
from tfrio.schema.feature import Feature, Schema, covers, lineage
from tfrio.writing.options import Options, Transform

if TYPE_CHECKING:
    from tfrio.transforms.split import Split

UNSTATED = Feature()


class Plan(NamedTuple):
    """The options of `Options` that decide what is in each record.

    Attributes:
        schema: The user's, completed from the input's features and from `stored`.
        user_schema: Exactly what the user stated.
        stored: The features of the set that is being appended to.
        unlisted: Those that only its serialized records hold, from a sample.
        appends: Whether this is an append, even the first.
        first_position: The records that the set has, from which a split by position goes on.
    """

    transform: Transform | None
    rename: Mapping[str, str]
    columns: tuple[str, ...] | None
    schema: Schema
    strict: bool
    seed: int
    split: Split | None
    sidecar: tuple[str, ...]
    partition_by: tuple[str, ...]
    tfds: str | None
    also_features: tuple[str, ...]
    user_schema: Schema
    stored: Schema = Schema()
    unlisted: Schema = Schema()
    appends: bool = False
    first_position: int = 0

    @classmethod
    def of(cls, options: Options) -> Plan:
        """Make the plan of a write. An append then adds what its set decides."""
        shared = {
            name: getattr(options, name) for name in cls._fields[: cls._fields.index("user_schema")]
        }
        shared["sidecar"] = tuple(n for n in options.sidecar if n not in options.input_sidecar)
        return cls(**shared, user_schema=options.schema)

    @property
    def sequence_examples(self) -> bool:
        """Whether the records are SequenceExamples."""
        return any(self.schema[name].sequence and self.keeps(name) for name in self.schema)

    @property
    def needs_values(self) -> bool:
        """Whether serialized records would have to be decoded."""
        chooses = self.transform or self.rename or self.columns or self.partition_by
        return bool(chooses or self.strict or any(self.named_inputs().values()))

    @property
    def pixel_inputs(self) -> frozenset[str]:
        """The input's columns that go straight to the encoding "jpeg" or "png"."""
        if self.transform or self.sidecar:
            return frozenset()
        return frozenset(self.before_rename(n) for n, f in self.schema.items() if f.image)

    def with_features(self, features: Mapping[str, Feature]) -> Plan:
        """Return the plan as if these features had been stated."""
        return self._replace(schema=Schema({**self.schema, **features})) if features else self

    def renamed(self, name: str) -> str:
        """Return a column's name after `rename`. The fields of a struct follow it."""
        for old in reversed(lineage(name)) if self.rename else ():
            if old in self.rename:
                return self.rename[old] + name[len(old) :]
        return name

    def before_rename(self, name: str) -> str:
        """Return the name of the column that `rename` gives this name."""
        return self._replace(rename={new: old for old, new in self.rename.items()}).renamed(name)

    def keeps(self, name: str) -> bool:
        """Return whether a feature of this name, after `rename`, goes into the records."""
        if self.columns is not None:
            return any(parent in self.columns for parent in lineage(name))
        if not self.sidecar or not self.is_for_sidecar(name):
            return True
        return any(covers(new, name) for new in self.rename.values())

    def is_step(self, name: str) -> bool:
        """Return whether TFDS is to read a feature as a field of an episode's steps."""
        return bool(self.tfds) and STEPS in name.split("/")[:-1]

    def is_for_sidecar(self, name: str) -> bool:
        """Return whether a column goes only to the sidecar, `columns` and `rename` aside."""
        is_needed = name in self.partition_by or name in self.also_features
        is_needed = is_needed or (self.strict and name in self.schema)
        return not is_needed and any(covers(side, name) for side in self.sidecar)

    def named_inputs(self) -> dict[str, tuple[str, ...]]:
        """Map each option that names columns of the input to those names."""
        return {
            "transform": tuple(self.transform) if isinstance(self.transform, Mapping) else (),
            "sidecar": self.sidecar,
            "split": (self.split and self.split.by) or (),
        }
