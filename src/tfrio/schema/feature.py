"""Features and schemas."""

from __future__ import annotations

import dataclasses
import datetime
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tfrio.errors import SchemaError, whole_number
from tfrio.schema import dtypes
from tfrio.schema.images import FORMATS, ImageType

if TYPE_CHECKING:
    from tfrio.frameworks.tensorflow_spec import Spec
    from tfrio.storage.documents import PathLike, StorageOptions

Shape: TypeAlias = tuple[int | None, ...]
SchemaLike: TypeAlias = "Mapping[str, Any]"

ENCODINGS = ("raw", "tensor", *FORMATS)
FILE_FORMAT, FILE_VERSION = "tfrio.schema", 1
# Where exports keep their features: in an Arrow field's metadata, and in a DataFrame's attrs.
ARROW_KEY, PANDAS_KEY = b"tfrio.feature", "tfrio.features"
# The options that JSON holds as they are, with no leading underscore, and only if they are set.
_PLAIN_OPTIONS = ("encoding", "sequence", "nullable", "_unset_is_empty", "vocabulary", "_tfds")
_NOT_DTYPES = {
    "sequence": "tfrio.Feature(sequence=True)",
    "nullable": "tfrio.Feature(nullable=True)",
    **dict.fromkeys(("list", "ragged", "varlen"), "tfrio.Feature(shape=(None,))"),
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Feature:
    """How one feature is stored and read back. Whatever is left out is inferred.

    Attributes:
        dtype: A name such as "int64", "float32", "string", "bytes" or "datetime64[us, UTC]".
            NumPy dtypes and Python types are accepted too.
        shape: The shape of one record's value, or of one step of a sequence: `()` for a scalar,
            `(None,)` for a list of any length. Only the first dimension may be None, unless the
            encoding is "tensor". In `read`, any one may be, and the count of values decides it.
        encoding: None for the usual lists, "raw" for `tf.io.decode_raw`, or "tensor" for
            `tf.io.parse_tensor`. "jpeg" and "png" compress pixels, which `dtype` and `shape` may
            then describe. Those two make a feature of bytes, and are reported in `image`.
        sequence: Store a feature list, with a step for each item, in a SequenceExample.
        default: What a null is read back as.
        nullable: Whether nulls were seen. It is reported, not enforced, and `==` ignores it.
        class_names: For an integer label, the name of each class in order of id. `==` ignores it.
        vocabulary: For ids that `transform=` made, a digest of the vocabulary or hash. Ids with
            different digests are not combined. `==` ignores it.
        image: For bytes that are image files, their `format`, and the `dtype` and `shape` of their
            pixels. `==` ignores it.
    """

    __module__ = "tfrio"

    dtype: str | None
    shape: Shape | None
    encoding: str | None
    sequence: bool
    default: Any
    nullable: bool = dataclasses.field(compare=False)
    # The defaults on the class serve pickles from before these fields existed.
    class_names: tuple[str, ...] | None = dataclasses.field(default=None, compare=False)
    vocabulary: str | None = dataclasses.field(default=None, compare=False)
    image: ImageType | None = dataclasses.field(default=None, compare=False)
    # How the TFDS folder that it was read from declared it, as JSON.
    _tfds: str | None = dataclasses.field(default=None, compare=False)
    # Empty lists that were written before the feature had a type have no kind on disk.
    _unset_is_empty: bool = dataclasses.field(default=False, compare=False)

    def __init__(
        self,
        dtype: Any = None,
        shape: Any = None,
        *,
        encoding: str | None = None,
        sequence: bool = False,
        default: Any = None,
        nullable: bool = False,
        class_names: Iterable[str] | None = None,
        vocabulary: str | None = None,
        image: ImageType | None = None,
        _tfds: str | None = None,
        _unset_is_empty: bool = False,
    ) -> None:
        if not isinstance(vocabulary, str | None):
            raise SchemaError(
                "vocabulary is a digest that tfrio records; to turn values into ids, pass the "
                "vocabulary in transform="
            )
        if encoding is not None and encoding not in ENCODINGS:
            raise SchemaError(
                f"encoding must be None, 'raw', 'tensor', 'jpeg' or 'png', not {encoding!r}"
            )
        try:
            name = None if dtype is None else dtypes.parse(dtype)
            dims = None if shape is None else _parse_shape(shape)
            if encoding in FORMATS:
                image, dims = _stated_image(encoding, name, dims)
                name, encoding = "bytes", None
            holds_files = name in (None, "bytes") and encoding is None
            image = ImageType.checked(*image) if image is not None and holds_files else None
        except (TypeError, ValueError) as error:
            raise SchemaError(str(error)) from None
        if encoding != "tensor" and dims and dims.count(None) > 1:
            raise SchemaError(
                f"only one dimension may vary, not those of {dims}; "
                "use encoding='tensor', or sequence=True for lists of lists"
            )
        if encoding == "raw" and name in dtypes.TEXT:
            raise SchemaError(f"encoding='raw' is for numbers; {name} values need no encoding")
        if encoding is None and name in dtypes.COMPLEX:
            raise SchemaError(f"{name} values need encoding='raw' or 'tensor'")
        vars(self).update(
            dtype=name,
            shape=dims,
            encoding=encoding,
            sequence=bool(sequence),
            default=_frozen(default),
            nullable=bool(nullable),
            class_names=None if class_names is None else _parse_class_names(class_names),
            vocabulary=vocabulary,
            image=image,
            _tfds=_tfds and str(_tfds),
            _unset_is_empty=bool(_unset_is_empty),
        )

    def __repr__(self) -> str:
        shown = [repr(self.dtype), repr(self.shape)]
        for name in "encoding", "sequence", "default", "nullable", "class_names", "vocabulary":
            value = getattr(self, name)
            if value is not None and (value is not False or name == "default"):
                shown.append(f"{name}={(reprlib.repr if name == 'class_names' else repr)(value)}")
        if self.image is not None:
            shown.append(f"image={tuple(self.image)}")
        return f"Feature({', '.join(shown)})"


def _stated_image(
    kind: str, dtype: str | None, dims: Shape | None
) -> tuple[ImageType, Shape | None]:
    """Divide a stated shape into that of one image, and that of a record's list of them."""
    if dtype == "bytes" or dims is None or len(dims) < 2:
        return ImageType(kind, None if dtype == "bytes" else dtype), dims
    if dims[-1] not in (1, 2, 3, 4) or len(dims) == 2:
        dims = (*dims, 1)  # grey
    return ImageType(kind, dtype, dims[-3:]), dims[:-3] or None


def _parse_shape(shape: Any) -> Shape:
    dims = shape if isinstance(shape, tuple | list) else (shape,)
    if len(dims) > 32:
        raise ValueError("a shape has at most 32 dimensions")
    parsed = tuple(None if d is None or d == -1 else whole_number("a length", d, 0) for d in dims)
    if math.prod(d or 1 for d in parsed) >= 2**31:
        raise ValueError(f"no record can hold the shape {parsed}")
    return parsed


def _parse_class_names(names: Iterable[str]) -> tuple[str, ...]:
    is_ordered = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset)
    listed = tuple(names) if is_ordered else ()
    if not is_ordered or not all(isinstance(name, str) for name in listed):
        raise SchemaError(f"class_names must be a list of str, not {reprlib.repr(names)}")
    return tuple(map(str.__str__, listed))


def _frozen(value: Any) -> Any:
    """Convert a default to plain, hashable Python values."""
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64):
        return np.datetime64(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return np.timedelta64(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return _frozen(value.item())
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(_frozen(item) for item in value)
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    raise SchemaError(f"a default must be a number, text, a time or a list of them, not {value!r}")


def _default_to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_default_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, np.datetime64 | np.timedelta64):
        return {"time": str(value.dtype), "count": int(value.astype(np.int64))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def _default_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_default_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "time" in value:
        return np.int64(value["count"]).astype(dtypes.storage(dtypes.parse(value["time"])))
    return bytes.fromhex(value["hex"]) if "hex" in value else float(value["float"])


class Schema(Mapping[str, Feature]):
    """A read-only mapping of names to features.

    It can be made from any mapping whose values are features, dtypes or encodings.
    """

    __module__ = "tfrio"

    def __init__(self, features: SchemaLike | None = None) -> None:
        if features is not None and not isinstance(features, Mapping):
            raise TypeError(f"schema must map names to features, not be {type(features).__name__}")
        self._features: dict[str, Feature] = {}
        for name, spec in (features or {}).items():
            if not isinstance(name, str):
                raise SchemaError(f"feature names must be str, not {name!r}")
            try:
                self._features[name] = spec if isinstance(spec, Feature) else _parse_feature(spec)
            except SchemaError as error:
                raise SchemaError(f"feature {name!r}: {error}") from None

    def __getitem__(self, name: str) -> Feature:
        return self._features[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Look up a feature, without the exception that `Mapping.get` costs if it is absent."""
        return self._features.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        lines = "".join(f"\n    {name!r}: {feature!r}," for name, feature in self.items())
        return f"Schema({{{lines}\n}})" if lines else "Schema({})"

    def save(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        """Write the schema as versioned JSON, replacing any file at this path or URL."""
        from tfrio.storage import documents

        document = {"format": FILE_FORMAT, "version": FILE_VERSION}
        documents.write_json(path, document | {"features": schema_to_json(self)}, storage_options)

    @classmethod
    def load(cls, path: PathLike, *, storage_options: StorageOptions = None) -> Schema:
        """Read what `save` wrote, from a path or URL."""
        from tfrio.storage import documents

        document, name = documents.read_json(path, storage_options), documents.display_path(path)
        if document.get("format") != FILE_FORMAT:
            raise SchemaError(f"{name} was not written by Schema.save")
        documents.check_version(path, document, FILE_VERSION)
        try:
            return cls(schema_from_json(document.get("features")))
        except SchemaError as error:
            raise SchemaError(f"{name}: {error}") from None

    @classmethod
    def from_tf(
        cls,
        spec: Mapping[str, Spec] | None,
        sequence_features: Mapping[str, Spec] | None = None,
        overrides: SchemaLike | None = None,
    ) -> Schema:
        """Make the schema of the records that a TensorFlow parser accepts.

        Every record of a write with this schema and `strict=True` parses with the spec.

        Args:
            spec: The features for `tf.io.parse_example`, or a SequenceExample's context features.
            sequence_features: The feature lists for `tf.io.parse_sequence_example`.
            overrides: What the spec cannot say, such as `Feature("float64", encoding="raw")` for
                a `tf.string`. Whatever an override leaves out is taken from the spec.

        Raises:
            SchemaError: The spec has a `SparseFeature` or a partitioned `RaggedFeature`, or an
                override would make records that the spec does not parse.
        """
        from tfrio.frameworks.tensorflow_spec import features_of

        return cls(features_of(spec, sequence_features, Schema(overrides)))

    def tf_features(self) -> dict[str, Any]:
        """Return the spec for `tf.io.parse_example`, or the context's for a SequenceExample."""
        from tfrio.frameworks.tensorflow_parser import specs

        return specs(self, sequence=False)

    def tf_sequence_features(self) -> dict[str, Any]:
        """Return the spec of the feature lists, for `tf.io.parse_sequence_example`."""
        from tfrio.frameworks.tensorflow_parser import specs

        return specs(self, sequence=True)

    def tf_parser(self) -> Callable[[Any], dict[str, Any]]:
        """Make a function, of TensorFlow ops alone, that parses one record or a batch of them.

        It restores dtypes, shapes, and raw and tensor encodings. Lengths that vary within a batch
        give a `RaggedTensor`. Times stay integers, in their unit.
        """
        from tfrio.frameworks.tensorflow_parser import parser

        return parser(self)


def _parse_feature(spec: Any) -> Feature:
    """Make a feature from a dtype or an encoding. For a near miss, name the call that works."""
    if isinstance(spec, str) and spec in ENCODINGS:
        return Feature(encoding=spec)
    if isinstance(spec, str) and spec.lower() in _NOT_DTYPES:
        raise SchemaError(f"{spec!r} is not a dtype; use {_NOT_DTYPES[spec.lower()]}")
    kind = type(spec)
    if kind.__module__.startswith("tensorflow") and kind.__name__.endswith("Feature"):
        raise SchemaError(
            f"a {kind.__name__} is part of a TensorFlow parser's spec; convert the whole spec, as "
            "in schema=tfrio.Schema.from_tf(spec)"
        )
    if isinstance(spec, tuple | list) and all(isinstance(d, int | None) for d in spec):
        return Feature(shape=spec)
    return Feature(spec)


def feature_to_json(feature: Feature) -> dict[str, Any]:
    """Return a feature as plain JSON values. Options at their default are left out."""
    shape = None if feature.shape is None else list(feature.shape)
    entry: dict[str, Any] = {"dtype": feature.dtype, "shape": shape}
    for option in _PLAIN_OPTIONS:
        if getattr(feature, option):
            entry[option.lstrip("_")] = getattr(feature, option)
    if feature.default is not None:
        entry["default"] = _default_to_json(feature.default)
    if feature.class_names is not None:
        entry["class_names"] = list(feature.class_names)
    if (image := feature.image) is not None:
        entry["image"] = image._asdict() | {"shape": image.shape and list(image.shape)}
    return entry


def feature_from_json(entry: Any) -> Feature:
    """Invert `feature_to_json`. Raises SchemaError for anything malformed."""
    try:
        return Feature(
            None if entry["dtype"] is None else str(entry["dtype"]),
            entry["shape"],
            default=_default_from_json(entry.get("default")),
            class_names=entry.get("class_names"),
            image=ImageType(**entry["image"]) if "image" in entry else None,
            **{option: entry.get(option.lstrip("_")) for option in _PLAIN_OPTIONS},
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as e:
        raise SchemaError(f"the stored schema is malformed ({e})") from None


def schema_to_json(schema: Mapping[str, Feature]) -> list[dict[str, Any]]:
    """Return a schema as the manifest holds it."""
    return [{"name": name, **feature_to_json(feature)} for name, feature in schema.items()]


def schema_from_json(entries: Any) -> Schema:
    """Invert `schema_to_json`. Raises SchemaError for anything malformed."""
    try:
        return Schema({entry["name"]: feature_from_json(entry) for entry in entries})
    except (KeyError, TypeError) as error:
        raise SchemaError(f"the stored schema is malformed ({error})") from None


def column_names(option: str, names: Any, *, allow_empty: bool = False) -> tuple[str, ...]:
    """Check an argument that names one column, or any sequence of them, and make it plain str."""
    given = names.to_pylist() if hasattr(names, "to_pylist") else names
    given = given.tolist() if isinstance(given, np.ndarray) else given
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    listed = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{option} must be a column name or a list of them, not {names!r}")
    if not (listed or allow_empty) or len(set(listed)) != len(listed):
        raise ValueError(f"{option} must name at least one column, and none twice: {names!r}")
    plain = tuple(map(str.__str__, listed))  # str() would give an enum member's label
    # A set's order differs from one process to the next, and a split's hash follows the order.
    return tuple(sorted(plain)) if isinstance(names, set | frozenset) else plain


def unknown_names(option: str, names: Any, known: Any) -> SchemaError:
    """Make the error for an option that names columns which do not exist."""
    known = list(known)
    shown = ", ".join(map(repr, known[:30])) + (", ..." if len(known) > 30 else "")
    return SchemaError(
        f"{option} names {', '.join(map(repr, names))}, which the data does not have; "
        f"it has {shown or 'no columns'}"
    )


def is_empty_list(default: Any) -> bool:
    """Return whether a default is `[]`, which only a length that varies can take."""
    return isinstance(default, tuple) and not default


def is_loose(feature: Feature) -> bool:
    """Return whether more than the first dimension varies, so each value is an array of its own."""
    return feature.shape is None or None in feature.shape[1:]


def with_full_default(feature: Feature) -> Feature:
    """Spell out a default over the fixed shape, so that nulls read the same if the shape widens."""
    shape: Any = feature.shape
    is_fixed = shape and None not in shape and not feature.sequence
    if feature.default is None or not feature.nullable or not is_fixed:
        return feature
    default = np.broadcast_to(np.array(feature.default, object), shape).tolist()
    return dataclasses.replace(feature, default=default)


def with_open_length(feature: Feature) -> Feature:
    """Loosen a feature so that it also fits records that no manifest describes.

    They may hold any length, and any float32. A shape that records alone could not tell stays.
    """
    if feature.dtype in ("float16", "bfloat16") and not feature.encoding:
        feature = dataclasses.replace(feature, dtype="float32")
    if len(feature.shape or ()) > 1:
        return feature
    return dataclasses.replace(with_full_default(feature), shape=None)


def null_in_tensor(name: str) -> SchemaError:
    """Make the error for a null on its way into a framework, which would drop the mask."""
    return SchemaError(
        f"feature {name!r} has nulls, which a tensor cannot hold; give it a default, as in "
        f"schema={{{name!r}: tfrio.Feature(default=...)}}, or leave it out with columns="
    )


def covers(name: str, leaf: str) -> bool:
    """Return whether `leaf` is the column `name`, or a field of the struct of that name."""
    return leaf == name or leaf.startswith(name + "/")


def lineage(name: str) -> list[str]:
    """List a name and its parents: "a/b/c" gives "a", "a/b" and "a/b/c"."""
    if "/" not in name:
        return [name]
    return [name[:end] for end, character in enumerate(name + "/") if character == "/"]


def merge_shapes(first: Shape | None, second: Shape | None, *, freely: bool) -> Shape | None:
    """Return the shape that fits both. None means that none does or, if `freely`, any rank.

    Only the first dimension may vary, unless `freely` is set, as it is for tensors.
    """
    if first is None or second is None or first == second:
        return first if first == second else None
    if not freely:
        return (None, *first[1:]) if first[1:] == second[1:] else None
    if len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second))
