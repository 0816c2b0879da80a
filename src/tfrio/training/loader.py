"""`Loader`: the public face of a recipe, a plan and a position."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from tfrio.errors import TfrioError, whole_number
from tfrio.frameworks import adapting
from tfrio.frameworks.outputs import Output
from tfrio.reading.files import DataFile
from tfrio.schema.feature import Schema, column_names
from tfrio.storage.stores.base import parse_size
from tfrio.system import require
from tfrio.training import state
from tfrio.training.batching import Batch, Format
from tfrio.training.padding import Pad
from tfrio.training.passes import Cursor, Pass, plan_at
from tfrio.training.recipe import Recipe, Source
from tfrio.training.signature import Signature, first_batches, signature_of
from tfrio.training.state import State
from tfrio.training.streams import Plan
from tfrio.transforms.stages import Transform

if TYPE_CHECKING:
    import tensorflow as tf

    from tfrio.frameworks.torch_dataset import TorchBatches

_UNSTATED: Any = object()
_PACKS = "a loader that packs has no length, except under shuffle='global'"
# For each dataset, by its first file: the epoch after the last finished pass with each set of
# options. The dataset's next loader with those options starts there.
_FINISHED: weakref.WeakKeyDictionary[DataFile, dict[str, Callable[[], int]]]
_FINISHED = weakref.WeakKeyDictionary()


class LoaderOptions(TypedDict, total=False):
    """The options of `Dataset.batches`, `Dataset.windows` and `Mixture.batches`."""

    format: Literal["numpy", "arrow"]
    transform: Transform
    pad: Pad
    pad_value: object
    pad_multiple: int | None
    truncate: bool
    bucket_by: str | None
    pack: Mapping[str, int] | None
    packing: Literal["concatenate", "best_fit"]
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
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() - LoaderOptions.__annotations__.keys()):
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
        self._has_ranks = world_size is not None
        self._states_even = even is not _UNSTATED and bool(even)
        number = 0 if seed is _UNSTATED else int.from_bytes(os.urandom(6)) if seed is None else seed
        self._plan = plan = Plan(
            batch_size=whole_number("batch_size", batch_size),
            shuffle="global" if shuffle == "global" else bool(shuffle),
            shuffle_buffer=shuffle_buffer,
            seed=whole_number("seed", number, 0),
            draws_seed=seed is None,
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
        self._recipe.check(plan)
        # All that decides the order, so that a later loader can find this one's last pass.
        source = self._recipe.source
        views = [(id(own.files[0]), len(own.files), own.view.describe()) for own in source.views]
        self._options = repr([plan, source.window, views, source.weights, self._recipe.stages()])
        self._finished = _FINISHED.setdefault(source.files[0], {}) if seed is _UNSTATED else {}
        self._next = Cursor(self._finished.get(self._options, int)())  # where the next pass starts
        self._latest: Pass | None = None
        self._adapter: TorchBatches | None = None  # which holds the position, once there is one

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_latest": None, "_adapter": None, "_finished": {}}

    def __repr__(self) -> str:
        window, plan = self._recipe.source.window, self._plan
        what = "records" if window is None else f"windows of {window.length}"
        return f"<tfrio.Loader: batches of {plan.batch_size} {what}, epochs={plan.epochs}>"

    @property
    def schema(self) -> Schema:
        """The features in each batch. With a transform, this runs it on the first few."""
        if self._recipe.transforms.is_empty:
            return self._recipe.schema
        return Schema({name: output.feature for name, output in self._outputs().items()})

    def _outputs(self) -> dict[str, Output]:
        """Describe each key of a batch."""
        outputs, nesting = self._signature
        if nesting not in (None, {name: name for name in outputs}):
            raise TypeError("the transform must return one dict of arrays here")
        return outputs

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
            raise TypeError(_PACKS)
        return steps

    def _steps_left(self, may_read: bool) -> int | None:
        """Count the batches of the next pass, which may be the rest of a resumed one."""
        whole = self._length(may_read)
        if whole is None or not self._next.steps:
            return whole
        left = Pass(self._recipe, self._plan, self._next).steps_left(may_read)
        return left and left.steps

    def _length(self, may_read: bool) -> int | None:
        """Count the batches of a whole pass. None if only reading could, and that is ruled out."""
        # A pass that is under way has already moved `_next` on.
        latest = self._latest
        cursor = self._next if latest is None or latest.has_ended else latest.cursor
        recipe, plan = self._recipe, plan_at(self._plan, Cursor(cursor.first_epoch))
        if plan.epochs is None or (recipe.packer is not None and not recipe.is_numbered(plan)):
            return None
        if not (may_read or all(view.is_counted(recipe.packer) for view in recipe.source.views)):
            return None
        length = recipe.stream(plan).length(may_read)
        return length and length.steps

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._recipe.format)

    def _iterate(self, form: Format) -> Generator[Batch, None, None]:
        # Code that takes one batch from each new iterator must not get the same one for ever.
        latest = self._latest
        looks_again = latest is not None and latest.taken == 1 and self._plan.parts == 1
        current = self._latest = Pass(self._recipe, self._plan, self._next)
        self._adapter = None

        def move_on() -> None:
            """Count the pass, unless it is only a look at one batch, which ranks may not share."""
            following = current.cursor.first_epoch + (self._plan.epochs or 1)
            is_counted = current.has_ended or current.taken > 1 or looks_again
            if is_counted and self._next is current.cursor:
                self._next = Cursor(following)
            if current.has_ended:
                self._finished[self._options] = lambda: following

        return current.batches(form, self._threads, self._prefetch, move_on)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of this epoch."""
        self._go_to(Cursor(whole_number("epoch", epoch, 0)))
        if self._adapter is not None:
            self._adapter.set_epoch(epoch)

    @property
    def _is_job_wide(self) -> bool:
        """Whether a state fits any rank, world size, batch size and number of workers."""
        return self._recipe.is_job_wide(plan_at(self._plan, self._next))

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
        taken = current.taken if steps is None else whole_number("steps", steps, 0)
        return state.dump(current, taken, has_begun=current is self._latest or steps is not None)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches that would have come.

        The state may be that of any rank. Shards that have been appended since it was saved join
        the next pass, or the next epoch of an endless one.
        """
        if isinstance(state_dict, Mapping) and state_dict.get("format") == adapting.WORKERS_STATE:
            if self._adapter is None:
                raise ValueError(
                    "the state is that of a DataLoader's workers; load it after to_torch()"
                )
            self._adapter.load_state_dict(dict(state_dict))
            return
        cursor, seed = state.load(state_dict, self._recipe, self._plan, self._states_even)
        if self._adapter is not None:
            self._adapter.load_state_dict(dict(state_dict))
        self._go_to(cursor)
        self._reseed(seed)

    def _reseed(self, seed: int) -> None:
        self._plan = dataclasses.replace(self._plan, seed=seed)

    def _take_rank(self, rank: int, world_size: int) -> None:
        """Take the rank that a framework gives this process, unless the user has stated one."""
        plan = self._plan
        if not self._has_ranks and (rank, world_size) != (plan.rank, plan.world_size):
            plan = dataclasses.replace(plan, rank=rank, world_size=world_size)
            self._recipe.check(plan)
            self._plan = plan

    def _for_worker(self, worker: int, workers: int) -> Loader:
        """Make a loader for one worker of this loader's rank."""
        divided = copy.copy(self)
        divided._plan = dataclasses.replace(self._plan, worker=worker, worker_count=workers)
        divided._threads = max(1, self._threads // workers)
        return divided

    def _go_to(self, cursor: Cursor) -> None:
        """Make the next pass start at this cursor."""
        self._next, self._latest = cursor, None

    def _label(self, label: str | Sequence[str] | None) -> adapting.Label:
        """Check that a framework can take the batches, with this label."""
        if self._recipe.format == "arrow":
            raise ValueError("a framework takes NumPy batches; leave out format='arrow'")
        names = label if label is None or isinstance(label, str) else column_names("label", label)
        if not self._recipe.transforms.function:
            adapting.check_outputs(self._signature.outputs, names)
        elif names is not None:  # otherwise the function may return whatever it likes
            for batch in first_batches(self._recipe, self._plan.batch_size, 1, "numpy"):
                adapting.check_label(batch, names)
        return names

    def to_tensorflow(self, label: str | Sequence[str] | None = None) -> tf.data.Dataset:
        """Give the batches as a `tf.data.Dataset`, of (features, label) pairs if there is a label.

        With a `world_size`, TensorFlow's own sharding is turned off.
        """
        from tfrio.frameworks.tensorflow_dataset import to_tensorflow

        return to_tensorflow(self, self._label(label), *self._signature)

    def to_keras(self, label: str | Sequence[str] | None = None) -> Any:
        """Give the batches to Keras 3's `fit`, `evaluate` or `predict`, on any backend.

        It is a `PyDataset`, which needs no TensorFlow, and which divides itself among the processes
        of a `keras.distribution`. On the TensorFlow backend it is a `tf.data.Dataset`.
        """
        keras = require("keras", "keras")
        if self._plan.epochs is not None:
            self._check_equal_epochs()
        if keras.backend.backend() == "tensorflow":
            return self.to_tensorflow(label)
        from tfrio.frameworks.keras_dataset import KerasBatches

        return KerasBatches(self, self._label(label))

    def _check_equal_epochs(self) -> None:
        """Raise unless every pass has one length that is known, as Keras needs."""
        if self._recipe.has_uneven_passes(self._plan):
            problem = "the passes of this loader differ in length"
        elif self._next.steps:
            problem = "the rest of a resumed pass is shorter than the others"
        elif self._length(may_read=True) is None:
            problem = _PACKS
        else:
            return
        raise TfrioError(f"Keras gives every epoch one length, but {problem}; {adapting.ENDLESS}")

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
        # Its passes are counted in memory that it shares with its workers.
        before, table = self._finished.get(self._options, int)(), self._adapter._table
        self._finished[self._options] = lambda: int(table.rows.finished[0]) or before
        return self._adapter
