"""The one loader, which batches, windows, shuffles and shares records among ranks."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tfrio.errors import whole_number
from tfrio.frameworks.labels import parse_label
from tfrio.parallel import prefetched, thread_map
from tfrio.reading.decoder import Fields
from tfrio.reading.files import prepare_ranges
from tfrio.reading.loader import content, segments, state
from tfrio.reading.loader import shuffle as mixing
from tfrio.reading.loader.batching import Batcher, parse_pad
from tfrio.reading.loader.runs import Records, Run, Windows
from tfrio.reading.loader.segments import Strand
from tfrio.reading.loader.shuffle import Load, Mark, Place
from tfrio.reading.loader.state import Cursor
from tfrio.schema.feature import Schema, schema_to_json

if TYPE_CHECKING:
    from tfrio.frameworks.torch_dataset import TorchBatches

_FILES_TO_MIX_WHOLE = 32


class LoaderOptions(TypedDict, total=False):
    """The options of `Dataset.batches` and `Dataset.windows`."""

    shuffle: bool
    seed: int | None
    epochs: int | None
    drop_remainder: bool
    rank: int | None
    world_size: int | None
    even: bool
    pad: Mapping[str, int | Literal["longest"]] | Literal["longest"] | None
    pad_value: Any
    truncate: bool
    prefetch: int


class Loader:
    """Batches, as dicts of NumPy arrays. Made by `Dataset.batches` and `Dataset.windows`.

    Each pass over it goes on counting epochs, so a shuffle differs from one pass to the next.
    """

    def __init__(
        self,
        kind: Records,
        fields: Fields,
        workers: int,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = 0,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = False,
        pad: Any = None,
        pad_value: Any = None,
        truncate: bool = False,
        prefetch: int = 2,
    ) -> None:
        if shuffle not in (True, False):
            raise TypeError(f"shuffle must be True or False, not {shuffle!r}; it needs no size")
        self._has_ranks = world_size is not None
        self._parts = 1 if world_size is None else whole_number("world_size", world_size)
        self._part = 0 if rank is None else whole_number("rank", rank, 0)
        if self._part >= self._parts or (rank is None and self._parts > 1):
            raise ValueError(
                f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}"
            )
        self._is_worker = False  # one of several in a rank
        self._kind, self._workers, self._shuffle = kind, workers, bool(shuffle)
        self._size = whole_number("batch_size", batch_size)
        self._seed_is_ours = seed is None
        self._seed = (
            int.from_bytes(os.urandom(6)) if seed is None else whole_number("seed", seed, 0)
        )
        self._epochs = None if epochs is None else whole_number("epochs", epochs)
        self._drop_remainder, self._even = bool(drop_remainder), bool(even)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        widths = parse_pad(pad, fields.schema)
        self._fields = fields.with_any_length(widths)
        self._batcher = Batcher(self.schema, self._size, kind.length, widths, pad_value, truncate)
        self._counts: dict[Any, int] = {}
        self._next = Cursor(0, Mark(0))  # where the next pass starts
        self._latest: list[Any] | None = (
            None  # the cursor, places, items and steps of the latest pass
        )
        self._content = content.Content(kind.files)
        self._adapter: TorchBatches | None = None  # which holds the position, once there is one

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_adapter": None}

    def __repr__(self) -> str:
        what = "records" if self._kind.length is None else f"windows of {self._kind.length}"
        return f"<tfrio.Loader: batches of {self._size} {what}, epochs={self._epochs}>"

    @property
    def schema(self) -> Schema:
        """The features in each batch."""
        return self._fields.schema

    def _layout(self) -> tuple[int | None, Mapping[str, int | None], int | None]:
        """For writing: the length of a window, the widths of padded features, and the epochs."""
        return self._kind.length, self._batcher.widths, self._epochs

    def _count(self, strand: Strand) -> int:
        if strand[:3] not in self._counts:
            self._counts[strand[:3]] = self._kind.count(strand, self._fields)
        return self._counts[strand[:3]]

    @property
    def _evens(self) -> bool:
        return self._even and self._parts > 1 and self._epochs is not None

    def _all_strands(self) -> list[Strand]:
        cut = self._kind.can_cut and (self._shuffle or self._parts > 1)
        # Evening out needs counts, which a manifest has for whole files only.
        if self._evens and (len(self._kind.files) >= _FILES_TO_MIX_WHOLE):
            cut = False
        return segments.lay_out(self._kind.files, self._kind.cut_bytes, cut, self._shuffle)

    def _steps_for(self, items: int) -> int:
        total = items * (self._epochs or 0)
        return total // self._size if self._drop_remainder else -(-total // self._size)

    def _share(self) -> tuple[list[Strand], int | None]:
        """This consumer's strands, and the steps at which it must stop, if there is a limit."""
        laid_out = self._all_strands()
        if not self._evens:
            return segments.deal(laid_out, self._kind.files, self._part, self._parts), None
        fewest, longer = divmod(sum(map(self._count, laid_out)), self._parts)
        start = self._part * fewest + min(self._part, longer)
        length = fewest + (self._part < longer)
        most = fewest + (longer > 0)
        if not self._drop_remainder and self._steps_for(fewest) != self._steps_for(most):
            start, length = start % (fewest * self._parts + longer), most  # one item is repeated
        limit = self._steps_for(fewest if self._drop_remainder else most)
        return segments.deal_exactly(laid_out, self._count, start, length), limit

    def __len__(self) -> int:
        """The batches in a whole pass. Records are counted, once, if no manifest has done so."""
        if self._epochs is None:
            raise TypeError("a loader with epochs=None has no length")
        if self._parts == 1:
            whole_files = map(Strand, range(len(self._kind.files)))
            return self._steps_for(sum(map(self._count, whole_files)))
        share, limit = self._share()
        if limit is not None:
            return limit
        return self._steps_for(sum(strand.our_count(self._count(strand)) for strand in share))

    def _known_length(self) -> int | None:
        """The length, if nothing has to be read for it."""
        if self._epochs is None or getattr(self._kind, "by", None):
            return None
        if any(file.listed_count is None for file in self._kind.files):
            return None
        if self._parts > 1 and not self._evens and any(s.high for s in self._all_strands()):
            return None
        return len(self)

    def _groups(self, share: Sequence[Strand], cursor: Cursor) -> Iterator[tuple[Mark, Run]]:
        mark, seed = cursor.mark, self._seed if self._shuffle else None
        if mark.admitted > len(share):
            raise ValueError("the loader's state is past the end of its data")
        end = None if self._epochs is None else cursor.first_epoch + self._epochs
        while end is None or mark.epoch < end:
            empty = mark == Mark(mark.epoch)
            with contextlib.closing(
                mixing.groups(self._kind, share, self._fields, mark, seed)
            ) as groups:
                for group in groups:
                    empty = False
                    yield group
                    del group
            if empty:
                self._explain_nothing()
                return
            mark = Mark(mark.epoch + 1)

    def _explain_nothing(self) -> None:
        kind = self._kind
        others_have = self._parts > 1 and any(
            len(run.items)
            for number in range(len(kind.files))
            for run in kind.runs(Strand(number), self._fields, False)
        )
        if isinstance(kind, Windows) and not others_have:
            within = f"one value of {', '.join(kind.by)}" if kind.by else "one file"
            raise ValueError(
                f"there is no window at all: each takes {kind.overlap + 1} consecutive records "
                f"within {within}, and there are never that many"
            )
        if self._epochs is None and not (others_have and self._is_worker):
            whose = f"rank {self._part} of {self._parts} gets" if others_have else "there are"
            raise ValueError(f"{whose} no records to repeat for ever")

    def _decoded(
        self, cursor: Cursor
    ) -> Generator[tuple[list[Place], list[dict[str, Any]]], None, None]:
        def finish(load: Load) -> tuple[list[Place], list[dict[str, Any]]]:
            batches = self._batcher.batches(
                self._kind.columns(load.runs, self._fields), load.length
            )
            if self._drop_remainder and load.length % self._size:
                batches.pop()
            return load.places, batches

        share, limit = self._share()
        if any(strand.high for strand in share):
            prepare_ranges([f for f in self._kind.files if segments.is_large(f)])
        loads = mixing.loads(self._groups(share, cursor), self._size, len(self.schema), cursor.used)
        left = None if limit is None else limit - cursor.steps
        finished = thread_map(finish, loads, self._workers, lambda load: load.nbytes)
        with contextlib.closing(loads), contextlib.closing(finished):
            for places, batches in finished:
                yield places, batches[:left]
                if left is not None and (left := left - len(batches)) <= 0:
                    return

    def __iter__(self) -> Iterator[dict[str, Any]]:
        cursor = self._next
        following = cursor.first_epoch + (self._epochs or 1)
        self._next = Cursor(following, Mark(following))
        self._latest, self._adapter = [cursor, None, 0, cursor.steps], None
        return self._iterate(cursor, self._latest, self._next)

    def _iterate(
        self, cursor: Cursor, latest: list[Any], following: Cursor
    ) -> Iterator[dict[str, Any]]:
        decoded = self._decoded(cursor)
        if self._prefetch:
            decoded = prefetched(decoded, self._prefetch)
        steps = itertools.count(cursor.steps + 1)
        with contextlib.closing(decoded):
            for places, batches in decoded:
                batches.reverse()
                for items in range(self._size, (len(batches) + 1) * self._size, self._size):
                    latest[1:] = places, items, next(steps)
                    yield batches.pop()
        latest[:] = following, None, 0, 0

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of this epoch."""
        epoch = whole_number("epoch", epoch, 0)
        self._next, self._latest = Cursor(epoch, Mark(epoch)), None
        if self._adapter is not None:
            self._adapter.set_epoch(epoch)

    def _identity(self) -> dict[str, Any]:
        features = sorted(schema_to_json(self.schema), key=lambda entry: entry["name"])
        return {
            "files": state.checksum([file.size for file in self._kind.files]),
            "batch_size": self._size,
            "windows": self._kind.identity(),
            # Windows are grouped by their decoded size.
            "columns or types": self._kind.length and state.checksum(features),
            # Salvage reads whole files, in blocks of its own.
            "on_corrupt": "skip" if any(f.skip_damage for f in self._kind.files) else "raise",
            "shuffle": self._shuffle,
            "rank": [self._part, self._parts],
            "even": self._evens and [self._epochs, self._drop_remainder],
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was taken, as small JSON.

        Once a pass has run to its end, that is the start of the next one.
        """
        if self._adapter is not None and self._adapter._has_started:
            return self._adapter.state_dict()
        cursor = self._next
        if self._latest is not None:
            cursor, places, items, steps = self._latest
            if places is not None:
                mark, used = mixing.place_after(places, items)
                cursor = Cursor(cursor.first_epoch, mark, used, steps)
        return state.dump(cursor, self._seed, self._identity(), self._content.digests)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches that would have come."""
        cursor, seed = state.load(state_dict, self._identity(), self._content)
        if self._shuffle and not self._seed_is_ours and seed != self._seed:
            raise ValueError(f"the state is from a loader with the seed {seed}, not {self._seed}")
        done = cursor.mark.epoch - cursor.first_epoch
        if self._epochs is not None and done >= self._epochs:
            raise ValueError(
                f"the state is from a loader with other epochs: it is in epoch {done + 1} of its "
                f"pass, and a pass of this loader has only epochs={self._epochs}"
            )
        if self._adapter is not None:
            self._adapter.load_state_dict(state_dict)
        self._next, self._seed, self._latest = cursor, seed, None

    def _for_worker(self, rank: tuple[int, int] | None, worker: int, workers: int) -> Loader:
        """A loader for one worker of this loader's rank, or else of the given one."""
        part, parts = (self._part, self._parts) if self._has_ranks or rank is None else rank
        divided = copy.copy(self)
        divided._part, divided._parts = part * workers + worker, parts * workers
        divided._is_worker = workers > 1
        divided._workers = max(1, self._workers // workers)
        return divided

    def to_tensorflow(self, label: str | Sequence[str] | None = None) -> Any:
        """The batches as a `tf.data.Dataset`; of (features, label) pairs if `label` is given."""
        from tfrio.frameworks.tensorflow_dataset import to_tensorflow

        infinite = self._epochs is None
        whole = infinite or self._drop_remainder
        known = None if self._next.steps else self._known_length()
        return to_tensorflow(
            self, self._batcher, parse_label(label), whole, -1 if infinite else known
        )

    def to_torch(self, label: str | Sequence[str] | None = None) -> Any:
        """The batches as an `IterableDataset`, for `DataLoader(dataset, batch_size=None)`.

        It divides itself among the DataLoader's workers and, unless `world_size` was given, among
        the ranks of `torch.distributed`. In a DataLoader that Accelerate has prepared, it leaves
        the ranks to Accelerate.
        """
        from tfrio.system import require

        require("torch", "torch")
        from tfrio.frameworks.torch_dataset import TorchBatches

        self._adapter = TorchBatches(self, self._batcher, parse_label(label))
        return self._adapter
