"""The stages that pack a stream of documents into rows, as it passes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading.in_order import Task, divided, tasks
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.documents import Documents, PackedRows, Packer
from tfrio.training.items import Items
from tfrio.training.stages.filtering import Thinning
from tfrio.training.stages.pools import Pooling
from tfrio.training.streams import Plan, Position, Positions, Run, Stream, joined, number_in, subset


def _rows(documents: Items, pieces: Array) -> PackedRows:
    assert isinstance(documents, Documents)
    return documents.rows(pieces)


class Decoding(Thinning):
    """Turns records into documents, and drops the empty ones."""

    _what = "tokens"

    def __init__(self, source: Stream, packer: Packer, plan: Plan) -> None:
        super().__init__(source, plan)
        self._packer = packer

    def _documents(self, task: Task[Run]) -> Run:
        records = joined(task.parts)
        documents = self._packer.documents(records.items)
        rows = np.flatnonzero(documents.sizes())
        return subset(records, rows, documents.take(rows))

    def _thinned(
        self, runs: Generator[Run, None, None], workers: Workers
    ) -> Generator[Run, None, None]:
        # Little is decoded ahead, so that it is still in the processor's cache when it is packed.
        parts, depth = tasks(runs, len(self._packer.names)), workers.count + 2
        return workers.map(self._documents, parts, lambda task: task.nbytes, depth)


def _cut_position(source: Positions, edges: Array, skip: int, width: int, rows: int) -> Position:
    token = min(skip + rows * width, int(edges[-1]))
    used = int(edges.searchsorted(token, "right")) - 1  # documents that are wholly used
    before = source(used)
    return {"epoch": before["epoch"], "from": before, "tokens": token - int(edges[used])}


class Concatenating(Stream):
    """Joins documents, and cuts wherever a row ends. A position is a document and a token in it."""

    def __init__(self, source: Stream, packer: Packer) -> None:
        self._source, self._width = source, packer.width

    def start(self) -> Position:
        """Return the first token of the first document."""
        before = self._source.start()
        return {"epoch": before["epoch"], "from": before, "tokens": 0}

    def check(self, position: Position) -> None:
        """Check the token and the documents' position."""
        number_in(position, "tokens")
        self._source.check(position["from"])

    def _rows(self, held: list[Run], edges: Array, skip: int, stop: int) -> Run:
        """Make rows of the tokens from `skip` to `stop` of these documents."""
        width, inside = self._width, edges[(edges > skip) & (edges < stop)]
        cuts = np.concatenate([np.arange(skip, stop, width), inside[(inside - skip) % width > 0]])
        cuts.sort()
        numbers = edges.searchsorted(cuts, "right") - 1
        pieces = numbers, cuts - edges[numbers], np.diff(cuts, append=stop), (cuts - skip) // width
        after = functools.partial(_cut_position, Positions(held), edges, skip, width)
        return Run(_rows(joined(held).items, np.stack(pieces, axis=1)), after)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the full rows that each run of documents completes, and then a padded one."""
        held: list[Run] = []
        lengths, skip, width = np.zeros(0, np.int64), position["tokens"], self._width
        with contextlib.closing(self._source.runs(position["from"], workers)) as runs:
            for run in runs:
                held.append(run)
                lengths = np.concatenate([lengths, run.items.sizes()])
                edges = splits_from(lengths)
                stop = skip + (int(edges[-1]) - skip) // width * width
                if stop > skip:
                    yield self._rows(held, edges, skip, stop)
                    used = int(edges.searchsorted(stop, "right")) - 1
                    held, lengths = divided(held, used)[1], lengths[used:]
                    skip = stop - int(edges[used])
        if lengths.sum() > skip:
            yield self._rows(held, splits_from(lengths), skip, int(lengths.sum()))


class BestFit(Pooling):
    """Packs each pool of documents by itself, and keeps them whole."""

    def __init__(self, source: Stream, packer: Packer) -> None:
        super().__init__(source, packer.pool_tokens)
        self._packer = packer

    def _weights(self, items: Items) -> Array:
        return items.sizes()

    def _arranged(self, pool: Items, number: int) -> Items:
        return _rows(pool, self._packer.best_fit(pool.sizes()))
