"""The streaming order: in sequence, or shuffled in bounded memory. See `order_v1` for its rules."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Generator, Sequence

from tfrio.errors import whole_number
from tfrio.parallel import Workers
from tfrio.reading.orders import order_v1
from tfrio.reading.orders.interleave import Interleaver, Progress
from tfrio.reading.orders.order_v1 import Segment
from tfrio.reading.orders.runs import Plan, Position, Run, number_in
from tfrio.reading.orders.segments import Segments


def _position(epoch: int, group: int, progress: Progress, used: int) -> Position:
    """The start of a group, and how many of its items have been used."""
    numbers = [number for number, _ in progress.active]
    gaps = [b - a for a, b in itertools.pairwise([0, *numbers])]
    packed = zlib.compress(json.dumps([gaps, [taken for _, taken in progress.active]]).encode())
    return {
        "epoch": epoch,
        "position": [group, progress.admitted, used],
        "open": base64.b64encode(packed).decode(),
    }


def _parse(position: Position) -> tuple[int, int, Progress, int]:
    """The inverse of `_position`."""
    group, admitted, used = position["position"]
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(position["open"]), 1 << 16)
    except zlib.error as error:
        raise ValueError(error) from None
    gaps, taken = json.loads(text)
    active = tuple(zip(itertools.accumulate(gaps), taken, strict=True))
    for number in (group, admitted, used, *taken):
        whole_number("each number", number, 0)
    if len(active) > order_v1.WIDTH or not all(0 <= number < admitted for number, _ in active):
        raise ValueError("it names segments that were never started")
    return number_in(position, "epoch"), group, Progress(admitted, active), used


class StreamingOrder:
    """A consumer's share of the segments, which is the same in every epoch."""

    def __init__(self, source: Segments, plan: Plan) -> None:
        self._source, self._plan = source, plan
        self.decoder = source.kind

    def start(self, epoch: int) -> Position:
        """See `Stream`."""
        return _position(epoch, 0, Progress(), 0)

    def check(self, position: Position) -> None:
        """See `Stream`."""
        _parse(position)

    def _whole(self) -> list[Segment]:
        """Segments that cover everything, and are the cheapest to count."""
        return self._source.lay_out(Plan())

    def _share(self) -> list[Segment]:
        source, plan = self._source, self._plan
        laid_out = source.lay_out(plan)
        if not plan.evens:
            return order_v1.deal(laid_out, source.size, plan.part, plan.parts)
        total = sum(map(source.count, laid_out))
        fewest, longer = divmod(total, plan.parts)
        start = plan.part * fewest + min(plan.part, longer)
        length, most = fewest + (plan.part < longer), fewest + (longer > 0)
        if not plan.drop_remainder and plan.steps_for(fewest) != plan.steps_for(most):
            start, length = start % total, most  # one item is repeated
        return order_v1.deal_exactly(laid_out, source.count, start, length)

    def step_count(self, may_read: bool = True) -> int | None:
        """The batches in a whole pass. None if that is not known, and may not be found out."""
        source, plan = self._source, self._plan
        share = self._whole() if plan.parts == 1 or plan.evens else self._share()
        if not (may_read or all(map(source.is_counted, share))):
            return None
        items = sum(segment.our_count(source.count(segment)) for segment in share)
        if plan.evens:
            items = items // plan.parts if plan.drop_remainder else -(-items // plan.parts)
        return plan.steps_for(items)

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        epoch, group, progress, used = _parse(position)
        share = self._share()
        if progress.admitted > len(share):
            raise ValueError("the loader's state is past the end of its data")
        self._source.prepare(share, workers)
        while self._plan.epochs is None or epoch < first_epoch + self._plan.epochs:
            is_empty = (group, progress) == (0, Progress())
            with contextlib.closing(self._groups(share, epoch, group, progress, workers)) as groups:
                for run in groups:
                    if used < len(run.items):
                        yield run.slice(used)
                    is_empty, used = False, 0
                    del run
            if is_empty:
                self._explain_nothing()
                return
            epoch, group, progress = epoch + 1, 0, Progress()

    def _groups(
        self, share: Sequence[Segment], epoch: int, first: int, start: Progress, workers: Workers
    ) -> Generator[Run, None, None]:
        """The rest of an epoch, with a run for each group."""
        source, shuffled, seed = self._source, bool(self._plan.shuffle), self._plan.seed
        width = 1
        if shuffled:
            share = [share[i] for i in order_v1.permutation(len(share), seed, epoch).tolist()]
            # Each open segment holds a step, so larger steps mean fewer segments.
            width = max(order_v1.WIDTH * order_v1.CELL_BYTES // source.step_bytes(True), 1)
        interleaver = Interleaver(source, share, width, shuffled, workers, start)
        with contextlib.closing(interleaver):
            for group in itertools.count(first):
                position = functools.partial(_position, epoch, group, interleaver.progress())
                runs, held = [], 0
                for run in iter(interleaver.take, None):
                    runs.append(run)
                    held += run.held_bytes + order_v1.RUN_BYTES
                    del run
                    if not shuffled or held >= order_v1.GROUP_BYTES:
                        break
                if not runs:
                    return
                if shuffled:
                    count = sum(len(run.items) for run in runs)
                    order = order_v1.permutation(count, seed, epoch, group)
                    runs = [source.kind.shuffled(runs, order)]
                yield runs.pop()._replace(position=position)

    def _explain_nothing(self) -> None:
        plan, source = self._plan, self._source
        others_have = plan.parts > 1 and any(
            len(run.items) for segment in self._whole() for run in source.runs(segment, False)
        )
        if not others_have and (problem := source.kind.explain_nothing()):
            raise ValueError(problem)
        if plan.epochs is None and not (others_have and plan.worker_count > 1):
            whose = f"rank {plan.part} of {plan.parts} gets" if others_have else "there are"
            raise ValueError(f"{whose} no records to repeat for ever")
