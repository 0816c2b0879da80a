"""The two streaming orders, which read long stretches and need no index of most files.

`InOrder` reads its lanes one after another. `Shuffled` divides them into waves of about 128, from
all over its share. It takes a piece from each lane of a wave in turn, and permutes a group of
pieces at a time. Saved states rely on these rules.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator

import numpy as np

from tfrio._core.packing import shuffled_range
from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.permutation import hashes
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.items import Items, join
from tfrio.training.orders import lanes as lane_rules
from tfrio.training.orders.shares import END, Shares, Slot, hands
from tfrio.training.streams import Position, Run

_MOST_OPEN = 256  # lanes that are followed through several turns, each with its own buffers
_MOST_TINY = 512  # lanes in a wave of small files, so that the first batch comes soon
BUNDLE_LANES, _BUNDLE_BYTES = 16, 4 << 20  # that one thread reads in one go


def _lane_position(epoch: int, lane: int, used: int) -> Position:
    return {"epoch": epoch, "lane": lane, "used": used}


class InOrder(Shares):
    """Items in their stored order. A position is a lane of the share, and a count of its items."""

    def _at(self, epoch: int, share: Array | None = None, count: int = 0) -> Position:
        if share is None or not len(share):
            return _lane_position(epoch, 0, 0)
        edges = splits_from(self.slot_counts(share, epoch))
        lane = min(int(edges.searchsorted(count, "right")), len(share)) - 1
        return _lane_position(epoch, lane, min(count, int(edges[-1])) - int(edges[lane]))

    def _epoch_runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        epoch, first = position["epoch"], position["lane"]
        lanes, share = self.lanes(epoch), self.share(epoch)
        if first > len(share):
            raise ValueError("the loader's state is past the end of its data")

        def source(number: int) -> tuple[Generator[Run, None, None], int]:
            slot, used = Slot(*share[number].tolist()), position["used"] * (number == first)
            slot = slot._replace(start=slot.start + used)
            is_shared = slot.high - slot.low < self._plan.parts
            start, stop = (0, END) if is_shared else (slot.start, slot.stop)
            start, pieces, size = lanes.between(
                slot.lane, start, None if stop == END else stop, workers
            )
            after = functools.partial(_lane_position, epoch, number)

            def runs(used: int) -> Generator[Run, None, None]:
                with contextlib.closing(pieces):
                    for items, _ in self.ours(slot, epoch, pieces, start):
                        if count := len(items):
                            yield Run(items.compacted(), after, used)
                            used += count

            return runs(used), size

        with in_order.readers(lanes.files, workers) as threads:
            yield from in_order.chained(map(source, range(first, len(share))), threads)


def _group_position(epoch: int, wave: int, bundle: int, used: int) -> Position:
    return {"epoch": epoch, "wave": wave, "bundle": bundle, "used": used}


class Shuffled(Shares):
    """Items mixed in bounded memory. A position is a group's start, and a count of items."""

    @property
    def _group_bytes(self) -> int:
        plan = self._plan
        if plan.shuffle_buffer is None:
            return lane_rules.GROUP_BYTES
        # One group is filled while the last batches of the one before are decoded.
        return plan.shuffle_buffer // (2 * plan.worker_count)

    def _at(self, epoch: int, share: Array | None = None, count: int = 0) -> Position:
        wave = 0
        for slots in [] if share is None else self._waves(share, epoch)[:-1]:
            if count < (items := int(self.slot_counts(slots, epoch).sum())):
                break
            wave, count = wave + 1, count - items
        return _group_position(epoch, wave, 0, count)

    def _budget(self, epoch: int) -> tuple[int, int]:
        """Return the stored bytes in a group, and the number of pieces that make it up."""
        piece_bytes = self.lanes(epoch).piece_bytes
        places = max(self._group_bytes // self._layout.expansion // piece_bytes, 1)
        return places * piece_bytes, places

    def _waves(self, share: Array, epoch: int) -> list[Array]:
        """Divide a share into waves, each with slots from all over it, in a random order."""
        count, (budget, places), seed = len(share), self._budget(epoch), self._plan.seed
        if not count:
            return []
        total = int(self.lanes(epoch).sizes[share[:, 0]].sum())
        number = min(-(-total // budget), -(-count // min(places, _MOST_OPEN)))
        number = max(number, -(-count // max(_MOST_TINY, 4 * places)))
        dealt = hands(count, number, seed, epoch, 1)
        keys = hashes(dealt, seed, epoch, 2)
        dealt = np.take_along_axis(dealt, np.argsort(keys, axis=1, kind="stable"), axis=1)
        return [share[row[row < count]] for row in dealt]

    def _epoch_runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        epoch, bundle, used = position["epoch"], position["bundle"], position["used"]
        waves = self._waves(self.share(epoch), epoch)
        if position["wave"] > len(waves):
            raise ValueError("the loader's state is past the end of its data")
        with in_order.readers(self.lanes(epoch).files, workers) as threads:
            for wave in range(position["wave"], len(waves)):
                groups = self._groups(waves[wave], epoch, bundle, threads)
                with contextlib.closing(groups):
                    for bundle, pieces in groups:
                        count = sum(map(len, pieces))
                        if used < count:
                            key = hashes(np.array([bundle]), self._plan.seed, epoch, wave)
                            pieces[:] = [join(pieces).take(shuffled_range(count, key.item()))]
                            after = functools.partial(_group_position, epoch, wave, bundle)
                            yield Run(pieces.pop().compacted(), after).after(used)
                        used = max(used - count, 0)
                        pieces.clear()
                bundle = 0

    def _groups(
        self, slots: Array, epoch: int, first: int, threads: Workers
    ) -> Generator[tuple[int, list[Items]], None, None]:
        """Yield a wave's groups from bundle number `first` on, each with its first bundle."""
        lanes, (budget, _) = self.lanes(epoch), self._budget(epoch)
        sizes = lanes.sizes[slots[:, 0]]
        total = int(sizes.sum())
        turns = max(-(-total // budget), 1)
        is_whole = (slots[:, 1:] == (0, self._plan.parts, 0, END)).all(axis=1)
        is_direct = lanes.is_direct[slots[:, 0]] & is_whole
        weights = np.where(is_direct, sizes // turns, sizes)
        bundles = list(_bundles(weights.tolist()))
        # A compressed file's true size is not known, so it may fill its part of a whole group.
        fraction = turns if turns > 1 else total / budget
        followed: dict[int, Iterator[tuple[Items, int]]] = {}
        for number, (low, high) in enumerate(bundles if not is_direct.all() else ()):
            taken = first // len(bundles) + (number < first % len(bundles))
            for row in np.flatnonzero(~is_direct[low:high]).tolist():
                slot = Slot(*slots[low + row].tolist())
                ours = self.ours(slot, epoch, lanes.pieces(slot.lane, fraction))
                followed[low + row] = itertools.islice(ours, taken, None)

        def read(number: int) -> tuple[list[Items], int]:
            turn, (low, high) = number // len(bundles), bundles[number % len(bundles)]
            found, direct = [], slots[low:high, 0][is_direct[low:high]]
            if len(direct) and turn < turns:
                items = lanes.read(direct, turn, turns)
                found.append((items, items.held_bytes))
            for row in range(low, high) if len(direct) < high - low else ():
                if row in followed and (piece := next(followed[row], None)):
                    found.append(piece)
                else:
                    followed.pop(row, None)
            return [items for items, _ in found if len(items)], sum(held for _, held in found)

        # A direct read of remote files makes many requests by itself.
        depth = 2 if lanes.files[0].file.is_remote and is_direct.any() else None
        is_lazy = lanes.is_lazy and is_direct.all()
        group: list[Items] = []
        number, held, full = first, 0, self._group_bytes
        while number < turns * len(bundles) or followed:
            turn, bundle = divmod(number, len(bundles))
            stop = (turn + 1) * len(bundles)
            if is_lazy and bundle < len(bundles) - 1:
                # One call does for all but the last bundle, unless the group ends among them.
                items = lanes.read(slots[bundles[bundle][0] : bundles[-1][0], 0], turn, turns)
                if held + items.held_bytes < full + full // 2:
                    group += [items] if len(items) else []
                    number, held = stop - 1, held + items.held_bytes
            with contextlib.closing(threads.map(read, range(number, stop), depth=depth)) as results:
                for pieces, nbytes in results:
                    group += pieces
                    del pieces
                    number, held = number + 1, held + nbytes
                    # A group ends with a turn, unless large records have overfilled it.
                    if held >= (full // 2 if number == stop else full + full // 2):
                        yield first, group
                        first, group, held = number, [], 0
        yield first, group


def _bundles(weights: list[int]) -> Iterator[tuple[int, int]]:
    """Cut a wave's slots into ranges that are worth a thread's while."""
    low = total = 0
    for high, weight in enumerate(weights, 1):
        total += weight
        if high - low == BUNDLE_LANES or total >= _BUNDLE_BYTES or high == len(weights):
            yield low, high
            low, total = high, 0
