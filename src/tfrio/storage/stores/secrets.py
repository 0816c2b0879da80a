"""Keep stated credentials out of pickles, which end up in checkpoints.

They still reach the user's own processes: through multiprocessing's pickler, and in tfrio's jobs.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import os
import re
from collections.abc import Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from tfrio.storage.stores.base import redacted
from tfrio.system import Portable

Value = TypeVar("Value")

_SECRET_OPTION = re.compile(
    "key|secret|token|passw|credential|auth|cookie|connection_string", re.IGNORECASE
)
_WAYS_TO_LOG_IN = ("anon", "browser", "cache", "cloud", "google_default")  # gcsfs's `token`
_IS_SHARING = contextvars.ContextVar("is_sharing", default=False)


def secret_texts(options: object, is_secret: bool = False) -> Iterator[str]:
    """Yield the secrets among fsspec options, so that they can be cut from a message."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secret_texts(value, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(options, str) and len(options) > 5:
        yield options


def _is_secret(name: object, value: object) -> bool:
    if not _SECRET_OPTION.search(str(name)) or value is None or isinstance(value, bool):
        return False
    return not (isinstance(value, str) and (value in _WAYS_TO_LOG_IN or os.path.isfile(value)))


def without_secrets(value: Any) -> Any:
    """Copy a URL or fsspec options, and leave out passwords, keys, tokens and signatures."""
    if isinstance(value, Mapping):
        return {k: without_secrets(v) for k, v in value.items() if not _is_secret(k, v)}
    if type(value) is tuple:
        return tuple(map(without_secrets, value))
    return redacted(value) if isinstance(value, str) else value


class Private:
    """Unpickles as `whole` where secrets may travel, and elsewhere as `public`."""

    def __init__(self, whole: object, public: object) -> None:
        self.whole, self.public = whole, public

    def __reduce__(self) -> tuple[object, ...]:
        return _same, (self.whole if _IS_SHARING.get() else self.public,)

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return copy.deepcopy(self.whole, memo)


def _same(value: Value) -> Value:
    return value


ForkingPickler.register(Private, lambda private: (_same, (private.whole,)))


@contextlib.contextmanager
def sharing_secrets() -> Iterator[None]:
    """Keep secrets in whatever this thread pickles in the block."""
    token = _IS_SHARING.set(True)
    try:
        yield
    finally:
        _IS_SHARING.reset(token)


class Shared(Portable[Value]):
    """Holds a value that keeps its secrets when another library pickles it for one of our jobs."""

    def __reduce__(self) -> tuple[object, ...]:
        with sharing_secrets():
            return super().__reduce__()
