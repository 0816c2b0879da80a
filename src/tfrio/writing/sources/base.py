"""What the writer needs of any input."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from tfrio.writing.pipeline import Outcome, Pipeline, StartOver
from tfrio.writing.result import Skip


class Source:
    """Ordered, numbered items of input.

    Attributes:
        length: The number of items, if it is known.
        replayable: Whether it can be read again from its start, with the same result.
        fixed_columns: Whether its first chunk shows every column that it has.
        pushes: Whether it starts at its first item even when the write is resumed.
        described: Whether the stated schema covers all that its serialized records hold.
        state: JSON that it needs back when the write is resumed.
        saved_skips: The item's number and the reason, for each skip before the write was resumed.
    """

    length: int | None = None
    replayable = False
    fixed_columns = False
    pushes = False
    described = False
    state: Any = None
    saved_skips: Sequence[Any] = ()

    def identity(self) -> dict[str, Any]:
        """What must be the same for a write to be resumed, beyond the length."""
        return {}

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """The items from `pipeline.start` on, encoded."""
        yield from ()

    def pull(self, attempt: Callable[[dict[str, str]], Pipeline]) -> Pipeline:
        """Push everything through a pipeline, and through a new one whenever a type widens late.

        `attempt` makes a pipeline, given the dtypes that features have turned out to have.
        """
        seeds: dict[str, str] = {}
        while True:
            pipeline = attempt(seeds)
            try:
                with contextlib.closing(self.outcomes(pipeline)) as outcomes:
                    for outcome in outcomes:
                        pipeline.push(outcome)
                        del outcome
                return pipeline
            except StartOver as reason:
                seeds |= reason.seeds

    def earlier_skips(self) -> list[Skip]:
        """`saved_skips`, with their items."""
        return []

    def finish(self, skipped: list[Skip]) -> None:
        """Make the last checks, and give warnings, before the commit."""


def digest(content: Any) -> str:
    """A short stand-in for JSON that is too long to keep."""
    data = json.dumps(content, sort_keys=True).encode()
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def function_identity(function: Any) -> Any:
    """As much of a function as stays the same from one run to the next."""
    if isinstance(function, Mapping):
        return {name: function_identity(member) for name, member in function.items()}
    if function is None:
        return None
    return function._digest() if hasattr(function, "_digest") else "a function"
