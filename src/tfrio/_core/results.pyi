from collections.abc import Callable
from typing import Any, TypeVar

from tfrio._core.typed import Batch

_Result = TypeVar("_Result")

def columns(
    batch: Batch,
    dtypes: list[str],
    make_column: Callable[..., _Result],
    make_text: Callable[..., object],
    owners: object,
) -> dict[str, _Result] | None:
    """Call `make_column(dtype, values, splits, valid, text)` for each feature.

    For strings, `text` is `make_text(copies, None, values, offsets)` if all of them were copied,
    and otherwise `make_text(copies, owners)`.
    """

def records(batch: Batch) -> list[dict[str, Any]] | None: ...
def arrow(batch: Batch, take: Callable[[int], _Result]) -> _Result | None:
    """Pass `take` the address of an ArrowArray: a struct, with a list for each dimension.

    Return None if a buffer is too long for 32-bit offsets, or the batch did not join its strings.
    """
