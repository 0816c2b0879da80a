"""An input that comes divided into splits, as one source, so that one commit publishes them all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterator, Mapping, Sequence

from tfrio.columns.chunks import Chunk
from tfrio.formats.source import Block, Source
from tfrio.storage.stores.paths import is_open_file, path_text
from tfrio.writing.options import Options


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
        # Each turn is a split's index, and how many of its items to take.
        self._turns: Sequence[tuple[int, float]] = [(n, math.inf) for n in range(len(splits))]
        if shards and self.length:
            self._turns = list(_shard_by_shard(lengths, shards))

    def identity(self) -> Mapping[str, object]:
        return {"the lengths of the splits": [s.length for s in self._splits.values()]} | {
            f"{key} in {name!r}": value
            for name, source in self._splits.items()
            for key, value in source.identity().items()
        }

    def parts(self, start: int) -> Generator[Block, None, None]:
        names = list(self._splits)
        with contextlib.ExitStack() as stack:
            blocks = [
                stack.enter_context(contextlib.closing(s.parts(0))) for s in self._splits.values()
            ]
            # For each split, the last range that was given.
            latest: dict[int, SplitBlock] = {}
            for split, wanted in self._turns:
                while wanted:
                    last = latest.get(split)
                    first = last.first + last.length if last else 0
                    block, used = (last.block, last.offset + last.length) if last else (None, 0)
                    if block is None or used == block.length:
                        block, used = next(blocks[split], None), 0
                    if block is None:
                        break
                    count = int(min(wanted, block.length - used))
                    latest[split] = SplitBlock(block, used, count, split, names[split], first)
                    yield latest[split]
                    wanted -= count


def _shard_by_shard(lengths: Sequence[int], shards: int) -> Iterator[tuple[int, int]]:
    """Yield each split's index and number of rows, for each shard in turn.

    The rows that are left over are dealt to the shards in one round, so that the totals are those
    of equal ranges: 5 and 4 rows in 3 shards are 2 + 1, 2 + 1 and 1 + 2.
    """
    for shard in range(shards):
        dealt = 0
        for split, length in enumerate(lengths):
            size, left_over = divmod(length, shards)
            yield split, size + ((shard - dealt) % shards < left_over)
            dealt += left_over
