"""A loader's position, as small JSON.

Version 1 describes the streaming order with no stage, and has that order's position among its own
keys. Version 2 has any stream's position under "position". A loader writes the lowest version that
can describe it, so that older releases can still load the state.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfrio.reading.orders.runs import Position, number_in
from tfrio.training.content import Content

VERSION = 2
_FORMAT = "tfrio-loader"
_VERSION_1_OPTIONS = {
    *("files", "batch_size", "windows", "columns or types", "on_corrupt", "shuffle", "rank", "even")
}
_VERSION_1_POSITION = ("epoch", "position", "open")

State = dict[str, Any]


class Cursor(NamedTuple):
    """Where a pass over the loader has got to."""

    first_epoch: int
    position: Position | None = None  # None at the start of the pass
    steps: int = 0
    skip: int = 0  # of those steps, the ones that come after `position`


def checksum(content: object) -> str:
    """A short stand-in for JSON that two loaders must agree on."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def dump(
    cursor: Cursor, position: Position, seed: int, identity: Mapping[str, object], content: Content
) -> State:
    """The state. Its "content" and "appends" are optional."""
    state = {
        "format": _FORMAT,
        "version": VERSION,
        "loader": dict(identity),
        "content": dict(content.digests),
        "seed": seed,
        "first_epoch": cursor.first_epoch,
        "epoch": position["epoch"],
        "steps": cursor.steps,
    }
    if content.latest_appends:
        state["appends"] = list(content.latest_appends)
    if set(identity) == _VERSION_1_OPTIONS and identity["shuffle"] != "global" and not cursor.skip:
        return state | {"version": 1} | position
    return state | {"position": position, "skip": cursor.skip}


def saved_options(state: object) -> Mapping[str, object]:
    """The identity in a state. Raises for anything that is no state, or is too new."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("this is not the state_dict() of a tfrio loader")
    if state.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"the state's version, {state.get('version')!r}, needs a newer tfrio")
    options = state.get("loader")
    content, appends = state.get("content", {}), state.get("appends", [])
    if not (
        isinstance(options, Mapping) and isinstance(content, Mapping) and type(appends) is list
    ):
        raise ValueError("the loader's state is damaged: it does not say which loader it is from")
    return options


def load(
    state: Mapping[str, Any],
    identity: Mapping[str, object],
    content: Content,
    check: Callable[[Position], None],
) -> tuple[Cursor, int]:
    """The cursor and the seed in a state, which must be that of a loader like this one."""
    options = saved_options(state)
    changed = [name for name in {**identity, **options} if options.get(name) != identity.get(name)]
    if "files" not in changed and content.differs(state.get("content", {})):
        changed.insert(0, "files")
    if changed:
        hint = ""
        if {"rank", "batch_size", "workers"}.issuperset(changed):
            hint = (
                "; only a rank's own state of shuffle='global', with no pack, bucket_by or mix, "
                "loads into another world size, batch size or number of workers"
            )
        raise ValueError(f"the state is from a loader with other {', '.join(changed)}{hint}")
    try:
        saved: State = {"skip": 0, **state}
        is_flat = saved["version"] == 1
        position = (
            {key: saved[key] for key in _VERSION_1_POSITION} if is_flat else saved["position"]
        )
        first_epoch, steps, skip, seed = (
            number_in(saved, key) for key in ("first_epoch", "steps", "skip", "seed")
        )
        if number_in(position, "epoch") < first_epoch:
            raise ValueError("it is before the start of its pass")
        check(position)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the loader's state is damaged: {error!r}") from None
    return Cursor(first_epoch, json.loads(json.dumps(position)), steps, skip), seed
