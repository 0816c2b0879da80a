"""What crosses into another process: the user's functions one way, their exceptions the other."""

from __future__ import annotations

import io
import marshal
import os
import pickle
import random
import sys
import traceback
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tfrio.errors import TfrioError
from tfrio.system import ProcessLock
from tfrio.writing.map import module_state

# The largest module-level value that is sent: once to local workers, with every task to others.
LOCAL_VALUE_BYTES = 256 << 20
REMOTE_VALUE_BYTES = 1 << 20

_unpacked: dict[str, Any] = {}
_unpacking = ProcessLock()


class Parcel:
    """A value that is pickled once, lambdas and all, and unpickled once in each worker.

    A worker that is a thread gets the value itself. A process also gets the module-level values
    that its code names, and those that the methods of `arguments` name.
    """

    def __init__(self, value: Any, arguments: Sequence[object] = ()) -> None:
        self._value, self._arguments, self._pid = value, arguments, os.getpid()
        self._token = os.urandom(16).hex()
        self._pickled: bytes | None = None
        self.path: str | None = None  # of a file that holds `pickled()`, for local workers
        self.versions: dict[Hashable, object] = {}  # see `module_state.Snapshot`

    def pickled(self, value_bytes: int = REMOTE_VALUE_BYTES) -> bytes:
        """The bytes that workers need."""
        if self._pickled is None:
            self._pickled, self.versions = _dumps(self._value, self._arguments, value_bytes)
        return self._pickled

    def __getstate__(self) -> dict[str, Any]:
        pickled = None if self.path else self.pickled()
        return {**vars(self), "_value": None, "_arguments": (), "_pickled": pickled, "versions": {}}

    def open(self) -> Any:
        """The value."""
        if self._value is not None:
            return self._value
        with _unpacking:
            return self._unpack()

    def _unpack(self) -> Any:
        value = _unpacked.get(self._token)
        if value is None:
            if self.path:
                with open(self.path, "rb") as file:
                    self._pickled = file.read()
                self.path = None
            pickles = io.BytesIO(self.pickled())
            value, generators = pickle.load(pickles)
            if os.getpid() != self._pid:
                module_state.restore(pickle.load(pickles))
                _reseed(generators)
            _unpacked.clear()
            _unpacked[self._token] = value
        return value


def _dumps(
    value: Any, arguments: Sequence[object], value_bytes: int
) -> tuple[bytes, dict[Hashable, object]]:
    import cloudpickle

    generators = []
    code: dict[int, object] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # All that may be pickled by name, and so be imported anew.
            found = obj if callable(obj) or isinstance(obj, types.ModuleType) else type(obj)
            code[id(found)] = found
            if isinstance(obj, np.random.Generator | np.random.RandomState):
                generators.append(obj)
            if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    class Found:
        """Pickled after the value, by when the list is complete."""

        def __reduce__(self) -> Any:
            return list, (generators[:],)

    file = io.BytesIO()
    try:
        Pickler(file, protocol=5).dump((value, Found()))
    except Exception as error:
        raise TypeError(
            f"the function, or something that it uses, cannot be sent to other processes: {error}; "
            "create that object inside the function, or pass executor='thread'"
        ) from error
    snapshot = module_state.take([*code.values(), *arguments], value_bytes)
    pickle.dump(snapshot.values, file, protocol=5)
    return file.getvalue(), snapshot.versions


def _reseed(generators: list[Any]) -> None:
    """Copies of one random state would make every worker draw the same numbers."""
    # After unpickling, which may have imported a module that sets the seed.
    random.seed()
    if "numpy.random" in sys.modules:
        np.random.seed()
    if len(generators) == 1:  # several are streams that the user has laid out on purpose
        (generator,) = generators
        if isinstance(generator, np.random.RandomState):
            generator.set_state(
                np.random.RandomState(type(generator._bit_generator)()).get_state(False)
            )
        else:
            generator.bit_generator.state = type(generator.bit_generator)().state


class RemoteTraceback(Exception):
    """The cause of an exception from another process: where it was raised there."""


class Raised:
    """An exception that keeps its traceback, and its message at least, in another process."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(self.error)
            pickle.loads(pickled)
        except Exception:
            pickled = b""
        notes = getattr(self.error, "__notes__", [])
        trace = "".join(traceback.format_exception(self.error))
        return _rebuild, (pickled, describe_error(self.error), notes, trace)


def _rebuild(pickled: bytes, summary: str, notes: list[str], trace: str) -> Raised:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = TfrioError(summary)
    if notes:
        error.__notes__ = notes
    error.__cause__ = RemoteTraceback(f"in the worker:\n{trace}")
    return Raised(error)


def describe_error(error: BaseException) -> str:
    """Its type and message."""
    return f"{type(error).__name__}: {error}"
