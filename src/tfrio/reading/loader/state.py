"""A loader's position, as small JSON."""

from __future__ import annotations

import base64
import itertools
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfrio.errors import whole_number
from tfrio.reading.loader.content import Content
from tfrio.reading.loader.shuffle import WIDTH, Mark

VERSION = 1
_FORMAT = "tfrio-loader"


class Cursor(NamedTuple):
    """Where a pass over the loader has got to."""

    first_epoch: int
    mark: Mark
    used: int = 0  # items of the group that starts at the mark
    steps: int = 0


def checksum(content: Any) -> str:
    """A short stand-in for JSON that two loaders must agree on."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def dump(
    cursor: Cursor, seed: int, identity: Mapping[str, Any], digests: Mapping[str, str]
) -> dict[str, Any]:
    """The state. Its "content" is optional in version 1."""
    mark = cursor.mark
    numbers = [number for number, _ in mark.active]
    steps = [b - a for a, b in itertools.pairwise([0, *numbers])]
    packed = zlib.compress(json.dumps([steps, [taken for _, taken in mark.active]]).encode())
    return {
        "format": _FORMAT,
        "version": VERSION,
        "loader": dict(identity),
        "content": dict(digests),
        "seed": seed,
        "first_epoch": cursor.first_epoch,
        "epoch": mark.epoch,
        "steps": cursor.steps,
        "position": [mark.group, mark.admitted, cursor.used],
        "open": base64.b64encode(packed).decode(),
    }


def load(state: Any, identity: Mapping[str, Any], content: Content) -> tuple[Cursor, int]:
    """The cursor and the seed in a state, which must be that of a loader like this one."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("this is not the state_dict() of a tfrio loader")
    if state.get("version") != VERSION:
        raise ValueError(f"the state's version, {state.get('version')!r}, needs a newer tfrio")
    try:
        changed = [name for name in identity if state["loader"].get(name) != identity[name]]
        digests = dict(state.get("content", {}))
        group, admitted, used = state["position"]
        steps, taken = json.loads(
            zlib.decompressobj().decompress(base64.b64decode(state["open"]), 1 << 16)
        )
        active = tuple(zip(itertools.accumulate(steps), taken, strict=True))
        mark = Mark(state["epoch"], group, admitted, active)
        cursor, seed = Cursor(state["first_epoch"], mark, used, state["steps"]), state["seed"]
        for number in (seed, *mark[:3], cursor.first_epoch, used, cursor.steps, *taken):
            whole_number("each number", number, 0)
        if len(active) > WIDTH or not all(0 <= number < admitted for number, _ in active):
            raise ValueError("it names strands that were never started")
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"the loader's state is damaged: {error!r}") from None
    if "files" not in changed and content.differs(digests):
        changed.insert(0, "files")
    if changed:
        raise ValueError(f"the state is from a loader with other {', '.join(changed)}")
    return cursor, seed
