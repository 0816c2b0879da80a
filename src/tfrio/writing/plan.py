"""The options that decide what is in each record, which are all that a worker needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from tfrio.errors import SchemaError
from tfrio.formats.tfds.metadata import STEPS
from tfrio.schema.feature import Feature, Schema, covers, lineage, unknown_names
from tfrio.writing.options import Options, Transform

if TYPE_CHECKING:
    from tfrio.transforms.split import Split

UNSTATED = Feature()


class Plan(NamedTuple):
    """The options of `Options` that decide what is in each record."""

    transform: Transform | None
    rename: Mapping[str, str]
    columns: tuple[str, ...] | None
    schema: Schema  # the user's, completed from the input's features and from `stored`
    strict: bool
    seed: int
    split: Split | None
    sidecar: tuple[str, ...]
    partition_by: tuple[str, ...]
    tfds: str | None
    also_features: tuple[str, ...]
    user_schema: Schema  # exactly what the user stated
    stored: Schema = Schema()  # the features of the set that is being appended to
    unlisted: Schema = Schema()  # those that only its serialized records hold, from a sample
    appends: bool = False  # whether this is an append, even the first
    first_position: int = 0  # the records that the set has, from which a split by position goes on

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

    def check_names(self, columns: set[str], renamed: set[str], features: Collection[str]) -> None:
        """Raise for a name that is not among the input's columns, or the features that they gave.

        `renamed` are the names in `rename` that were found.
        """
        inputs = {parent for name in columns for parent in lineage(name)}
        for option, names in self.named_inputs().items():
            if missing := [n for n in names if n not in inputs and columns.isdisjoint(lineage(n))]:
                raise unknown_names(option, missing, sorted(columns))
        # A function is not called on no rows, so then the names that it would give are not known.
        if (missing := sorted(self.rename.keys() - renamed)) and features:
            raise unknown_names("rename", missing, sorted(columns))
        written = {parent for name in features for parent in lineage(name)}
        for option, names in (("columns", self.columns or ()), ("partition_by", self.partition_by)):
            if missing := [name for name in names if name not in written]:
                raise unknown_names(option, missing, sorted(map(self.renamed, columns)))
        for name, stated in self.schema.items():
            # Under `strict`, a feature that may not be missing was an error with its row.
            if name in features or name in self.stored or (self.strict and name not in written):
                continue
            origins = lineage(self.before_rename(name))
            if not self.keeps(name) and (callable(self.transform) or inputs.intersection(origins)):
                continue  # a column, or the field of one, that is left out
            if name in written:
                raise SchemaError(
                    f"schema names the struct {name!r}; name its fields, as parent/child"
                )
            if not stated.nullable and stated.default is None:
                raise SchemaError(
                    f"{unknown_names('schema', [name], features)}. If the feature may be absent, "
                    "state it with nullable=True or a default"
                )
