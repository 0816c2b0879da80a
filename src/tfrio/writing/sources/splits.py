"""Join the splits of an input into one source, so that one commit publishes them all."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence

from tfrio.columns.chunks import Chunk
from tfrio.formats.source import Block, Source
from tfrio.storage.stores.paths import is_open_file, path_text
from tfrio.writing.options import Options
from tfrio.writing.sources.base import cut


def with_splits(names: Sequence[str], path: object, options: Options) -> Options:
    """Return the options with an output for each of the input's splits."""
    from tfrio.transforms.split import GivenSplit

    if not names:
        raise ValueError("the input has no splits, so there is nothing to write")
    if options.split is not None:
        raise ValueError(f"split= divides one dataset, but this input already has splits: {names}")
    if is_open_file(path, "write") or "{split}" not in path_text(path):
        raise ValueError(
            f"the input has the splits {names}, so the path needs '{{split}}', as in "
            f"'out/{{split}}.tfrecord'; or write one of them, such as data[{names[0]!r}]"
        )
    return dataclasses.replace(options, split=GivenSplit(names))


@dataclasses.dataclass
class SplitBlock:
    """Some items of a block that belongs to one split."""

    block: Block
    offset: int  # in the block
    length: int
    split: int
    name: str
    first: int  # in the split

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        return self.block.chunks(self.offset + start, self.offset + stop)

    def describe(self, start: int, item: int) -> str:
        """Name an item that is counted from `start`, for an error."""
        return f"row {self.first + start + item} of the split {self.name!r}"


class SplitsSource(Source):
    """The splits one after another. With `shards`, the rows of each one's first shard come first.

    That is because the job ends a shard of every split at the same places in the input.
    """

    fixed_columns = False

    def __init__(self, splits: Mapping[str, Source], shards: int | None) -> None:
        self._splits, sources = splits, splits.values()
        lengths = [source.length for source in sources if source.length is not None]
        self.length = sum(lengths) if len(lengths) == len(splits) else None
        self.replayable = all(source.replayable for source in sources)
        self.identified = all(source.identified for source in sources)
        self.left_out = [pair for source in sources for pair in source.left_out]
        self._stops = list(_shard_ends(lengths, shards)) if shards and self.length else []

    def identity(self) -> Mapping[str, object]:
        return {"the lengths of the splits": [s.length for s in self._splits.values()]} | {
            f"{key} in {name!r}": value
            for name, source in self._splits.items()
            for key, value in source.identity().items()
        }

    def parts(self, start: int) -> Generator[Block, None, None]:
        with contextlib.ExitStack() as stack:
            splits = []
            for split, (name, source) in enumerate(self._splits.items()):
                blocks = stack.enter_context(contextlib.closing(source.parts(0)))
                splits.append(self._cut(blocks, split, name))
            if self._stops:
                yield from heapq.merge(*splits, key=self._shard_of)
            else:
                yield from itertools.chain(*splits)

    def _cut(self, blocks: Iterator[Block], split: int, name: str) -> Iterator[SplitBlock]:
        stops = self._stops[split] if self._stops else ()
        for first, block, low, high in cut(blocks, 0, stops, None):
            yield SplitBlock(block, low, high - low, split, name, first)

    def _shard_of(self, block: SplitBlock) -> int:
        return bisect.bisect_right(self._stops[block.split], block.first) if block.length else 0


def _shard_ends(lengths: Sequence[int], shards: int) -> Iterator[list[int]]:
    """Yield, for each split, the rows at which its shards end.

    The rows that are left over are dealt to the shards in one round, so that the totals are those
    of equal ranges: 5 and 4 rows in 3 shards are 2 + 1, 2 + 1 and 1 + 2.
    """
    dealt = 0
    for length in lengths:
        size, left_over = divmod(length, shards)
        sizes = (size + ((shard - dealt) % shards < left_over) for shard in range(shards))
        yield list(itertools.accumulate(sizes))
        dealt += left_over
