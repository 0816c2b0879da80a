"""Define the exceptions, give warnings, and check simple arguments."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType
from typing import Any, Self


class TfrioError(Exception):
    """The base of tfrio's own errors."""

    _problem: str | None = None

    @property
    def problem(self) -> str:
        """What is wrong, for a report that names the file itself and gives its own advice."""
        return str(self) if self._problem is None else self._problem

    def stating(self, problem: str) -> Self:
        """Set `problem`, and return this error."""
        self._problem = problem
        return self


class SchemaError(TfrioError, ValueError):
    """Values, types or shapes that do not fit their feature."""


class CorruptRecordError(TfrioError, OSError):
    """A damaged or truncated file, or one that is not what its manifest describes.

    Attributes:
        path: The file.
        record: The number of good records before the damage, where that is known.
        offset: Where the damage starts, in bytes of the uncompressed stream.
    """

    def __init__(
        self,
        message: str,
        path: str | None = None,
        record: int | None = None,
        offset: int | None = None,
    ) -> None:
        super().__init__(message)
        self.path = path
        self.record = record
        self.offset = offset

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0],), self.__dict__


class NotRecordsError(CorruptRecordError):
    """A file that does not start with a record. `problem` says what it is instead."""


class FileGoneError(CorruptRecordError, FileNotFoundError):
    """A file that was there when its dataset was opened, and is not now."""

    @classmethod
    def of(cls, name: str) -> FileGoneError:
        """Make the error for this file."""
        problem = "was deleted, replaced or compacted after it was opened; call tfrio.read again"
        return cls(f"{name} {problem}", name)


class RowError(Exception):
    """A bad value at a row of one batch, on its way up to code that knows where the batch is."""

    def __init__(self, problem: str, row: int = 0, feature: str | None = None) -> None:
        super().__init__(problem, int(row), feature)
        self.problem = problem
        self.row = int(row)
        self.feature = feature

    def at(self, place: str) -> SchemaError:
        """Make the error that the user sees. `place` names the row."""
        subject = place if self.feature is None else f"feature {self.feature!r}, {place}"
        return SchemaError(f"{subject}: {self.problem}")


def warn(message: str) -> None:
    """Give a UserWarning that points at the caller's own code."""
    package = os.path.dirname(__file__)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Check an argument that must be an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number: int = value.__index__()
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def one_of(name: str, value: object, *choices: str) -> None:
    """Check an argument that must be one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
