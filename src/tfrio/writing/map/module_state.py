"""Gives a worker process the module-level values that its caller has now.

A worker imports the user's modules anew, and so would miss `config.SCALE = 10` done at run time.
Values that are data are sent, and replace the worker's where they differ. Others, such as a
connection or a model, stay the worker's own, and are only checked for a plain difference.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import hashlib
import importlib
import inspect
import pickle
import re
import sys
from collections.abc import Hashable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tfrio.errors import TfrioError
from tfrio.writing.map.named_values import (
    LARGEST_SEARCHED,
    NamedValues,
    Variable,
    closure,
    is_pickled_by_name,
    is_users,
    look_up,
)

# A copy of an object from one of these packages is as good as the object.
_DATA_PACKAGES = frozenset(
    "argparse array builtins collections datetime dateutil decimal fractions functools numpy "  # noqa: SIM905
    "operator pandas pathlib polars pyarrow pytz re tfrio types uuid zoneinfo".split()
)
_PER_PROCESS = re.compile(
    r"\b(getpid|gethostname|os\.open|fileno|mk[ds]temp|TemporaryDirectory|NamedTemporaryFile)\("
)
_MISSING = object()
_restored: dict[Variable, object] = {}  # in a worker, the version that each was last given


class Value(NamedTuple):
    """A value as the caller has it."""

    summary: str
    digest: bytes | None = None
    pickled: bytes | None = None  # None if it cannot be sent
    members: dict[str, Value] | None = None  # then, those of a dict or of the user's own object

    @property
    def version(self) -> object:
        """Equal for two values that a worker need not tell apart."""
        members = {name: member.version for name, member in (self.members or {}).items()}
        return self.digest or (self.summary, members)

    def matches(self, other: object) -> bool:
        """Whether the other is the same, as far as can be told."""
        if self.digest is None:
            return _summary(other) == self.summary
        return other is not _MISSING and _digest(other) == self.digest


class Snapshot(NamedTuple):
    """What to `restore` in each worker, and what tells it from an earlier snapshot."""

    values: dict[Variable, Value]
    versions: dict[Hashable, object]


class _Digest:
    """A file that hashes what is written to it, up to a limit."""

    def __init__(self, limit: int) -> None:
        self.hash, self._room = hashlib.sha256(), limit

    def write(self, data: bytes) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise pickle.PicklingError("too large")
        self.hash.update(pickle.PickleBuffer(data).raw())


class _DataPickler(pickle.Pickler):
    """Refuses all but data. Its output is only compared, so code is reduced to a description."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is list:
            return NotImplemented
        if kind is FunctionType:
            parts = [value.__module__, value.__qualname__]
            if not is_pickled_by_name(value):
                parts += [value.__code__.co_firstlineno, value.__defaults__, closure(value)]
            return list, (), None, iter(parts)
        if issubclass(kind, type):
            return list, ([f"{value.__module__}.{value.__qualname__}"],)
        if issubclass(kind, ModuleType):
            return list, ([value.__name__],)
        # `object()` marks something by its identity, and random generators must not be copied.
        module = str(kind.__module__)
        is_data = module.partition(".")[0] in _DATA_PACKAGES or is_users(module)
        if kind in (object, np.memmap) or module.startswith("numpy.random"):
            is_data = False
        if is_data or kind is BuiltinFunctionType or issubclass(kind, enum.Enum):
            return NotImplemented
        raise pickle.PicklingError("not data")


def _digest(value: object, limit: int = sys.maxsize) -> bytes | None:
    file = _Digest(limit)
    try:
        _DataPickler(file, protocol=5).dump(value)
    except Exception:  # pickling runs the object's own code, which may raise anything
        return None
    return file.hash.digest()


def _summary(value: object) -> str:
    """What can be compared of a value that is not sent."""
    if value is None or value is _MISSING:
        return "not set"
    if type(value) is np.ndarray:
        return f"an array of {value.dtype} with the shape {value.shape}"
    if type(value) is np.memmap:
        return f"a map of {value.filename}"
    return f"of type {type(value).__name__}"


def _members(value: object) -> dict[str, object]:
    if type(value) is dict:
        return value
    return getattr(value, "__dict__", {}) if is_users(str(type(value).__module__)) else {}


def _pack(value: object, limit: int, depth: int = 2) -> Value:
    import cloudpickle

    summary = _summary(value)
    if (digest := _digest(value, limit)) is not None:
        with contextlib.suppress(Exception):
            return Value(summary, digest, cloudpickle.dumps(value, protocol=5))
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return Value(summary, _digest(value))
    members = _members(value)
    if not depth or len(members) > LARGEST_SEARCHED or any(type(k) is not str for k in members):
        return Value(summary)
    share = limit // (len(members) + 1)
    return Value(summary, members={k: _pack(v, share, depth - 1) for k, v in members.items()})


def take(roots: Iterable[object], limit: int) -> Snapshot:
    """The values that some code names. One of more than `limit` bytes is not sent."""
    found = NamedValues(roots)
    distinct = {id(value): value for value in found.values.values()}
    packed = {key: _pack(value, limit) for key, value in distinct.items()}
    # What the code assigns may be a connection that it opens once, and a flag that says it has.
    # The flag must not arrive without the connection.
    incomplete = {
        variable.module
        for variable, value in found.values.items()
        if packed[id(value)].pickled is None
        and (variable.name in found.assigned or type(value) in (dict, list, set))
    }
    values = {
        variable: packed[id(value)]
        for variable, value in found.values.items()
        if variable.name not in found.assigned or variable.module not in incomplete
    }
    versions = found.versions | _module_versions()
    versions.update((variable, value.version) for variable, value in values.items())
    return Snapshot(values, versions)


def _module_versions() -> dict[Hashable, object]:
    """Each import or reload makes a new spec. It is held, so that its `id` is not used again."""
    modules = {name: m for name, m in sys.modules.copy().items() if type(m) is ModuleType}
    specs = {name: vars(m).get("__spec__") for name, m in modules.items() if is_users(name)}
    return {name: (id(spec), spec) for name, spec in specs.items()}


def restore(values: dict[Variable, Value]) -> None:
    """In a worker, make the variables as they were in the caller, or raise."""
    # A value that the caller has not changed is left alone: a warm worker keeps what it has cached.
    values = {key: value for key, value in values.items() if _restored.get(key) != value.version}
    # Every import comes first, since one module may set another's variables.
    modules = {name: _imported(name) for name in sorted({variable.module for variable in values})}
    loaded: dict[int, object] = {}  # so that two names for one object remain so
    for variable, value in values.items():
        module = modules[variable.module]
        if module is None or (owner := look_up(module, variable.owner)) is None:
            continue
        ours = vars(owner).get(variable.name, _MISSING)
        if value.matches(ours):
            _restore_members(value, ours)
        elif variable.name in _per_process(module):
            continue
        elif value.pickled is None:
            raise _differs(variable, value.summary, _summary(ours))
        else:
            if id(value) not in loaded:
                loaded[id(value)] = pickle.loads(value.pickled)
            setattr(owner, variable.name, loaded[id(value)])
        _restored[variable] = value.version


def _restore_members(value: Value, ours: object) -> None:
    """Set the data in an object that also holds, say, a lock."""
    theirs, members = value.members or {}, _members(ours)
    differing = {k: v for k, v in theirs.items() if not v.matches(members.get(k, _MISSING))}
    # Otherwise the caller has filled a cache, and the worker will fill its own.
    if all(member.pickled for member in differing.values()):
        for name, member in theirs.items():
            if member.pickled and name in differing:
                members[name] = pickle.loads(member.pickled)
            else:
                _restore_members(member, members[name])


@functools.cache
def _per_process(module: ModuleType) -> set[str]:
    """Variables that are meant to differ in each process, like `SCRATCH = tempfile.mkdtemp()`."""
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError, SyntaxError):
        return set()
    names: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            variables = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            if _PER_PROCESS.search(ast.unparse(statement)) or any(v.id in names for v in variables):
                names |= {v.id for v in variables if isinstance(v.ctx, ast.Store)}
    return names


def _imported(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ImportError:  # if the work does use it, the work will say so
        return None


def _differs(variable: Variable, theirs: str, ours: str) -> TfrioError:
    there = "has other values" if ours == theirs else f"is {ours}"
    return TfrioError(
        f"{variable} is {theirs} here, but {there} in a worker process, which imports "
        f"{variable.module} anew, and it cannot be sent. Set it at import or inside the function, "
        "bind it to the function with functools.partial, or pass executor='thread'"
    )
