"""`Loader`: the public face of a recipe, a plan and a position."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from tfrio.errors import whole_number
from tfrio.frameworks.adapting import (
    WORKERS_STATE,
    Label,
    check_equal_epochs,
    check_label,
    check_outputs,
    parse_label,
)
from tfrio.frameworks.outputs import Output
from tfrio.reading.files import DataFile
from tfrio.schema.feature import Schema
from tfrio.storage.stores.base import parse_size
from tfrio.system import require
from tfrio.training import state
from tfrio.training.batching import Batch, Format
from tfrio.training.orders.global_order import GlobalOrder
from tfrio.training.passes import Cursor, Pass, plan_at
from tfrio.training.recipe import BatchOptions, Recipe
from tfrio.training.signature import Signature, first_batches, signature_of
from tfrio.training.sources import Source
from tfrio.training.state import State
from tfrio.training.streams import Plan

if TYPE_CHECKING:
    import tensorflow as tf

    from tfrio.frameworks.torch_dataset import TorchBatches

_UNSTATED: Any = object()
# For each dataset, by its first file: where the last finished pass with each set of options ended.
_NEXT_EPOCHS: weakref.WeakKeyDictionary[DataFile, dict[str, Callable[[], int]]]
_NEXT_EPOCHS = weakref.WeakKeyDictionary()


class LoaderOptions(BatchOptions, total=False):
    """The options of `Dataset.batches`, `Dataset.windows` and `Mixture.batches`."""

    shuffle: bool | Literal["global"]
    shuffle_buffer: int | str | None
    seed: int | None
    epochs: int | None
    drop_remainder: bool
    rank: int | None
    world_size: int | None
    even: bool
    prefetch: int


class Loader:
    """Batches, as dicts of NumPy arrays. Made by `Dataset.batches` and `Dataset.windows`.

    Each pass over it goes on counting epochs, so a shuffle differs from one pass to the next. It
    pickles, for sending to a process with the same version of tfrio; to keep a position for
    longer, use `state_dict`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        shuffle: bool | Literal["global"] = False,
        shuffle_buffer: int | str | None = None,
        seed: int | None = _UNSTATED,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = _UNSTATED,
        prefetch: int = 2,
        **options: Unpack[BatchOptions],
    ) -> None:
        if unknown := sorted(options.keys() - BatchOptions.__annotations__.keys()):
            known = ", ".join(LoaderOptions.__annotations__)
            raise TypeError(f"a loader has no option {unknown[0]!r}; it has {known}")
        if shuffle not in (True, False, "global"):
            raise TypeError(
                f"shuffle must be True, False or 'global', not {shuffle!r}; it needs no size, but "
                "shuffle_buffer= sets its memory"
            )
        if shuffle_buffer is not None:
            if shuffle in (False, "global"):
                raise ValueError(f"shuffle_buffer is for shuffle=True, not shuffle={shuffle!r}")
            shuffle_buffer = parse_size("shuffle_buffer", shuffle_buffer)
        self._has_ranks, self._seed_is_ours = world_size is not None, seed is None
        self._states_even, self._goes_on = even is not _UNSTATED and bool(even), seed is _UNSTATED
        seed = 0 if self._goes_on else int.from_bytes(os.urandom(6)) if seed is None else seed
        self._plan = plan = Plan(
            batch_size=whole_number("batch_size", batch_size),
            shuffle="global" if shuffle == "global" else bool(shuffle),
            shuffle_buffer=shuffle_buffer,
            seed=whole_number("seed", seed, 0),
            epochs=None if epochs is None else whole_number("epochs", epochs),
            drop_remainder=bool(drop_remainder),
            even=bool(even),
            rank=0 if rank is None else whole_number("rank", rank, 0),
            world_size=1 if world_size is None else whole_number("world_size", world_size),
        )
        if plan.rank >= plan.world_size or (rank is None and plan.world_size > 1):
            raise ValueError(
                f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}"
            )
        self._threads, self._prefetch = source.reader.workers, whole_number("prefetch", prefetch, 0)
        self._recipe = Recipe(source, **options)
        self._check(plan)
        self._options = self._describe_options()
        self._next = Cursor(self._next_epoch())  # where the next pass starts
        self._latest: Pass | None = None
        self._adapter: TorchBatches | None = None  # which holds the position, once there is one

    def _check(self, plan: Plan) -> None:
        """Raise if these ranks could not each get their own records in equal steps."""
        if self._seed_is_ours and plan.shuffle == "global" and plan.world_size > 1:
            raise ValueError(
                "with seed=None each rank would draw a global order of its own, so records would "
                "be repeated and missed; pass the same seed on every rank"
            )
        self._recipe.check(plan)

    def _describe_options(self) -> str:
        """Word all that decides the order, so that a later loader can find this one's last pass."""
        source = self._recipe.source
        views = [
            (id(each.files[0]), len(each.files), each.view.describe()) for each in source.views
        ]
        weights = getattr(source, "weights", None)
        return repr([self._plan, source.window, views, weights, self._recipe.stages()])

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None, "_adapter": None}

    def __repr__(self) -> str:
        window, plan = self._recipe.source.window, self._plan
        what = "records" if window is None else f"windows of {window.length}"
        return f"<tfrio.Loader: batches of {plan.batch_size} {what}, epochs={plan.epochs}>"

    @property
    def schema(self) -> Schema:
        """The features in each batch. With a transform, this runs it on the first few."""
        if self._recipe.batcher.transforms.is_empty:
            return self._recipe.schema
        return Schema({name: output.feature for name, output in self._outputs().items()})

    def _outputs(self) -> dict[str, Output]:
        """Describe each key of a batch."""
        if not self._signature.is_flat:
            raise TypeError("the transform must return one dict of arrays here")
        return self._signature.outputs

    @functools.cached_property
    def _signature(self) -> Signature:
        return signature_of(self._recipe, self._plan.batch_size)

    @property
    def _origins(self) -> tuple[Any, ...]:
        """Where the records come from, for a write of the batches."""
        is_thinned = self._plan.shuffle or self._plan.parts > 1 or self._recipe.reorders
        origins = (view.origin for view in self._recipe.source.views)
        return tuple(origin.thinned() if is_thinned else origin for origin in origins)

    def __len__(self) -> int:
        """Count the batches in a whole pass. Records are counted, once, if no manifest has them."""
        if self._plan.epochs is None:
            raise TypeError("a loader with epochs=None has no length")
        if (steps := self._length(may_read=True)) is None:
            raise TypeError("a loader that packs has no length, except under shuffle='global'")
        return steps

    def _known_length(self) -> int | None:
        """Return the length, if nothing has to be read for it."""
        return self._length(may_read=False)

    def _steps_left(self, may_read: bool) -> int | None:
        """Count the batches of the next pass, which may be the rest of a resumed one."""
        cursor, whole = self._next, self._length(may_read)
        if whole is None or not cursor.steps:
            return whole
        stream = Pass(self._recipe, self._plan, cursor).stream
        if self._is_job_wide and isinstance(stream, GlobalOrder):
            return stream.length(position=cursor.position).steps
        length = stream.length(may_read)
        return length and length.steps - cursor.steps

    def _length(self, may_read: bool) -> int | None:
        # A pass that is under way has already moved `_next` on.
        latest = self._latest
        cursor = self._next if latest is None or latest.has_ended else latest.cursor
        return self._recipe.step_count(plan_at(self._plan, Cursor(cursor.first_epoch)), may_read)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._recipe.format)

    def _iterate(self, form: Format) -> Generator[Batch, None, None]:
        # Code that takes one batch from each new iterator must not get the same one for ever.
        latest = self._latest
        looks_again = latest is not None and latest.taken == 1 and self._plan.parts == 1
        current = self._latest = Pass(self._recipe, self._plan, self._next)
        self._adapter = None

        def move_on(_: Pass) -> None:
            """Count the pass, unless it is only a look at one batch, which ranks may not share."""
            following = current.cursor.first_epoch + (self._plan.epochs or 1)
            is_counted = current.has_ended or current.taken > 1 or looks_again
            if is_counted and self._next is current.cursor:
                self._next = Cursor(following)
            if current.has_ended:
                self._note_finished(lambda: following)

        return current.batches(form, self._threads, self._prefetch, move_on)

    def _next_epoch(self) -> int:
        """Return the epoch after the last finished pass of the dataset's loaders like this one."""
        finished = _NEXT_EPOCHS.get(self._recipe.source.files[0], {}) if self._goes_on else {}
        return finished.get(self._options, int)()

    def _note_finished(self, next_epoch: Callable[[], int]) -> None:
        """Make the dataset's next loader with these options start at this epoch."""
        if self._goes_on:
            _NEXT_EPOCHS.setdefault(self._recipe.source.files[0], {})[self._options] = next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of this epoch."""
        self._next, self._latest = Cursor(whole_number("epoch", epoch, 0)), None
        if self._adapter is not None:
            self._adapter.set_epoch(epoch)

    @property
    def _is_job_wide(self) -> bool:
        """Whether a state fits any rank, world size, batch size and number of workers."""
        return self._recipe.is_job_wide(plan_at(self._plan, self._next))

    @property
    def _has_uneven_passes(self) -> bool:
        """Whether the number of batches may differ from one pass to the next."""
        return self._recipe.has_uneven_passes(self._plan)

    @property
    def _uses_own_seed(self) -> bool:
        """Whether the same options would give other batches in another process."""
        return self._seed_is_ours and self._recipe.uses_seed(self._plan)

    def state_dict(self, steps: int | None = None) -> State:
        """Return the position after the last batch that was taken, as small JSON.

        Once a pass has run to its end, that is the start of the next one.

        Args:
            steps: Give the position after so many batches since the pass began or a state was
                loaded, however many more a framework has taken ahead of the model.
        """
        if self._adapter is not None and self._adapter._has_started:
            return self._adapter.state_dict(steps)
        current = self._latest
        if current is None or (steps is None and current.has_ended):
            current = Pass(self._recipe, self._plan, self._next)
        return state.dump(
            current, current.taken if steps is None else whole_number("steps", steps, 0)
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches that would have come.

        The state may be that of any rank. Shards that have been appended since it was saved join
        the next pass, or the next epoch of an endless one.
        """
        if isinstance(state_dict, Mapping) and state_dict.get("format") == WORKERS_STATE:
            if self._adapter is None:
                raise ValueError(
                    "the state is that of a DataLoader's workers; load it after to_torch()"
                )
            self._adapter.load_state_dict(dict(state_dict))
            return
        flags = self._states_even, self._seed_is_ours
        cursor, seed = state.load(state_dict, self._recipe, self._plan, *flags)
        if self._adapter is not None:
            self._adapter.load_state_dict(dict(state_dict))
        self._go_back_to(cursor)
        self._reseed(seed)

    def _reseed(self, seed: int) -> None:
        self._plan = dataclasses.replace(self._plan, seed=seed)

    def _for_worker(self, rank: tuple[int, int] | None, worker: int, workers: int) -> Loader:
        """Make a loader for one worker of this loader's rank, or else of the given one."""
        divided, plan = copy.copy(self), self._plan
        if rank is not None and not self._has_ranks:
            plan = dataclasses.replace(plan, rank=rank[0], world_size=rank[1])
        divided._plan = dataclasses.replace(plan, worker=worker, worker_count=workers)
        if divided._plan.world_size != self._plan.world_size:
            self._check(divided._plan)
        divided._threads = max(1, self._threads // workers)
        return divided

    def _for_adapter(self, finished: Callable[[], int]) -> Loader:
        """Make a copy whose passes an adapter counts, perhaps in other processes.

        Args:
            finished: Gives the epoch after its latest finished pass, or -1.
        """
        before = self._next_epoch()
        self._note_finished(lambda: before if (epoch := finished()) < 0 else epoch)
        adapted = copy.copy(self)
        adapted._goes_on = False
        return adapted

    def _go_back_to(self, cursor: Cursor) -> None:
        """Make the next pass start at this cursor."""
        self._next, self._latest = cursor, None

    def _label(self, label: str | Sequence[str] | None) -> Label:
        """Check that a framework can take the batches, with this label."""
        if self._recipe.format == "arrow":
            raise ValueError("a framework takes NumPy batches; leave out format='arrow'")
        names = parse_label(label)
        if not self._recipe.batcher.transforms.function:
            check_outputs(self._signature.outputs, names)
        elif names is not None:  # otherwise the function may return whatever it likes
            for batch in first_batches(self._recipe, self._plan.batch_size, 1):
                check_label(batch, names)
        return names

    def to_tensorflow(self, label: str | Sequence[str] | None = None) -> tf.data.Dataset:
        """Give the batches as a `tf.data.Dataset`, of (features, label) pairs if there is a label.

        With a `world_size`, TensorFlow's own sharding is turned off.
        """
        from tfrio.frameworks.tensorflow_dataset import to_tensorflow

        names = self._label(label)
        return to_tensorflow(self, *self._signature, names)

    def to_keras(self, label: str | Sequence[str] | None = None) -> Any:
        """Give the batches to Keras 3's `fit`, `evaluate` or `predict`, on any backend.

        It is a `PyDataset`, which needs no TensorFlow, and which divides itself among the processes
        of a `keras.distribution`. On the TensorFlow backend it is a `tf.data.Dataset`.
        """
        keras = require("keras", "keras")
        if self._plan.epochs is not None:
            check_equal_epochs(self)
        if keras.backend.backend() == "tensorflow":
            return self.to_tensorflow(label)
        from tfrio.frameworks.keras_dataset import KerasBatches

        return KerasBatches(self, self._label(label))

    def to_torch(self, label: str | Sequence[str] | None = None) -> TorchBatches:
        """Give the batches as an `IterableDataset`, for `DataLoader(dataset, batch_size=None)`.

        It divides itself among the DataLoader's workers and, unless `world_size` was given, among
        the ranks of `torch.distributed`. In a DataLoader that Accelerate has prepared, it leaves
        the ranks to Accelerate.
        """
        require("torch", "torch")
        from tfrio.frameworks.torch_dataset import TorchBatches

        names = self._label(label)
        # Whatever has to be counted is counted now, and not by every worker in every pass.
        self._recipe.stream(self._plan)
        self._adapter = TorchBatches(self, names)
        return self._adapter
