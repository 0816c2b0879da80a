"""`Loader`: the public face of a recipe, a plan and a position."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

from tfrio.errors import whole_number
from tfrio.frameworks.labels import check_label, check_outputs, parse_label
from tfrio.frameworks.outputs import Output
from tfrio.reading.orders.runs import Plan
from tfrio.schema.feature import Schema, schema_to_json
from tfrio.system import require
from tfrio.training import state
from tfrio.training.batching import Batch, Format
from tfrio.training.passes import Pass
from tfrio.training.recipe import BatchOptions, Recipe
from tfrio.training.signature import Signature, first_batches, signature_of
from tfrio.training.sources import Source
from tfrio.training.state import Cursor, State

if TYPE_CHECKING:
    import tensorflow as tf

    from tfrio.frameworks.torch_dataset import TorchBatches


class LoaderOptions(BatchOptions, total=False):
    """The options of `Dataset.batches`, `Dataset.windows` and `Mixture.batches`."""

    shuffle: bool | Literal["global"]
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
        seed: int | None = 0,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = False,
        prefetch: int = 2,
        **options: Unpack[BatchOptions],
    ) -> None:
        if unknown := sorted(options.keys() - BatchOptions.__annotations__.keys()):
            known = ", ".join(LoaderOptions.__annotations__)
            raise TypeError(f"a loader has no option {unknown[0]!r}; it has {known}")
        if shuffle not in (True, False, "global"):
            raise TypeError(
                f"shuffle must be True, False or 'global', not {shuffle!r}; it needs no size"
            )
        self._has_ranks, self._seed_is_ours = world_size is not None, seed is None
        self._plan = plan = Plan(
            batch_size=whole_number("batch_size", batch_size),
            shuffle="global" if shuffle == "global" else bool(shuffle),
            seed=int.from_bytes(os.urandom(6)) if seed is None else whole_number("seed", seed, 0),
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
        self._recipe = Recipe(source, plan, **options)
        self._next = Cursor(0)  # where the next pass starts
        self._next_recipe = self._recipe  # over fewer files, if a loaded state predates an append
        self._latest: Pass | None = None
        self._adapter: TorchBatches | None = None  # which holds the position, once there is one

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
        """What each key of a batch holds."""
        if not self._signature.is_flat:
            raise TypeError("the transform must return one dict of arrays here")
        return self._signature.outputs

    @functools.cached_property
    def _signature(self) -> Signature:
        return signature_of(self._recipe, self._plan.batch_size)

    def __len__(self) -> int:
        """The batches in a whole pass. Records are counted, once, if no manifest has done so."""
        if self._plan.epochs is None:
            raise TypeError("a loader with epochs=None has no length")
        steps = self._recipe.step_count(self._plan, may_read=True)
        if steps is None:
            raise TypeError("a loader that packs or mixes has no length")
        return steps

    def _known_length(self) -> int | None:
        """The length, if nothing has to be read for it."""
        return self._recipe.step_count(self._plan, may_read=False)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._recipe.format)

    def _iterate(self, form: Format) -> Generator[Batch, None, None]:
        current = Pass(self._next_recipe, self._plan, self._next)
        self._next = Cursor(self._next.first_epoch + (self._plan.epochs or 1))
        self._next_recipe, self._latest, self._adapter = self._recipe, current, None
        return current.batches(form, self._threads, self._prefetch)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of this epoch."""
        self._next, self._latest = Cursor(whole_number("epoch", epoch, 0)), None
        self._next_recipe = self._recipe
        if self._adapter is not None:
            self._adapter.set_epoch(epoch)

    @property
    def _is_arithmetic(self) -> bool:
        """Whether the position after any number of steps follows without reading."""
        return self._recipe.is_arithmetic(self._plan)

    @property
    def _uses_own_seed(self) -> bool:
        """Whether the same options would give other batches in another process."""
        return self._seed_is_ours and self._recipe.uses_seed(self._plan)

    def _identity(self, recipe: Recipe, for_worker: bool) -> dict[str, object]:
        plan, source = self._plan, recipe.source
        features = sorted(schema_to_json(source.schema), key=lambda entry: entry["name"])
        found = {
            "files": state.checksum([file.size for file in source.files]),
            "batch_size": plan.batch_size,
            **recipe.identity(),
            # Windows are grouped by their decoded size.
            "columns or types": source.window and state.checksum(features),
            # Salvage reads whole files, in blocks of its own.
            "on_corrupt": "skip" if any(file.skip_damage for file in source.files) else "raise",
            "shuffle": plan.shuffle,
            "rank": [plan.part, plan.parts],
            "even": plan.evens and [plan.epochs, plan.drop_remainder],
        }
        if "view" in found:
            # Two filter functions may look alike, and a global order is of one number of items.
            count = self._is_arithmetic and recipe.step_count(Plan(shuffle="global"), may_read=True)
            found["view"] = state.checksum([found["view"], count] if count else found["view"])
        if plan.shuffle == "global" and (for_worker or not self._is_arithmetic):
            found["workers"] = [plan.worker, plan.worker_count]
        elif plan.shuffle == "global":
            return {k: v for k, v in found.items() if k not in ("batch_size", "rank", "even")}
        return found

    def state_dict(self, steps: int | None = None) -> State:
        """The position after the last batch that was taken, as small JSON.

        Once a pass has run to its end, that is the start of the next one.

        Args:
            steps: Give the position after so many batches since the pass began or a state was
                loaded, however many more a framework has taken ahead of the model.
        """
        if self._adapter is not None and self._adapter._has_started:
            return self._adapter.state_dict(steps)
        current = self._latest or Pass(self._next_recipe, self._plan, self._next)
        if steps is None and current.has_ended:
            current = Pass(self._next_recipe, self._plan, self._next)
        taken = current.taken if steps is None else whole_number("steps", steps, 0)
        recipe, cursor = current.recipe, current.cursor_after(taken)
        position = cursor.position or recipe.stream(self._plan).start(cursor.first_epoch)
        identity = self._identity(recipe, for_worker=self._plan.worker_count > 1)
        return state.dump(cursor, position, self._plan.seed, identity, recipe.content)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches that would have come.

        Shards that have been appended since the state was saved join the pass after that one.
        """
        plan, for_worker = self._plan, "workers" in state.saved_options(state_dict)
        recipe = self._recipe.before_appends(state_dict.get("appends", ()))
        identity, check = self._identity(recipe, for_worker), recipe.stream(plan).check
        cursor, seed = state.load(state_dict, identity, recipe.content, check)
        if self._recipe.uses_seed(plan) and not self._seed_is_ours and seed != plan.seed:
            raise ValueError(f"the state is from a loader with the seed {seed}, not {plan.seed}")
        done = (cursor.position or {}).get("epoch", 0) - cursor.first_epoch
        if plan.epochs is not None and done >= plan.epochs:
            raise ValueError(
                f"the state is from a loader with other epochs: it is in epoch {done + 1} of its "
                f"pass, and a pass of this loader has only epochs={plan.epochs}"
            )
        if self._adapter is not None:
            self._adapter.load_state_dict(dict(state_dict))
        self._next, self._latest = cursor, None
        self._next_recipe = recipe if cursor.steps else self._recipe
        self._reseed(seed)

    def _reseed(self, seed: int) -> None:
        self._plan = dataclasses.replace(self._plan, seed=seed)

    def _for_worker(self, rank: tuple[int, int] | None, worker: int, workers: int) -> Loader:
        """A loader for one worker of this loader's rank, or else of the given one."""
        divided, plan = copy.copy(self), self._plan
        if rank is not None and not self._has_ranks:
            plan = dataclasses.replace(plan, rank=rank[0], world_size=rank[1])
        divided._plan = dataclasses.replace(plan, worker=worker, worker_count=workers)
        divided._threads = max(1, self._threads // workers)
        return divided

    def _refuse_arrow(self) -> None:
        if self._recipe.format == "arrow":
            raise ValueError("a framework takes NumPy batches; leave out format='arrow'")

    def to_tensorflow(self, label: str | Sequence[str] | None = None) -> tf.data.Dataset:
        """The batches as a `tf.data.Dataset`; of (features, label) pairs if `label` is given."""
        from tfrio.frameworks.tensorflow_dataset import (
            check_resumed_pass,
            check_uneven_passes,
            to_tensorflow,
        )

        self._refuse_arrow()
        plan, (outputs, nesting) = self._plan, self._signature
        is_endless = plan.epochs is None
        is_full = is_endless or plan.drop_remainder
        known = None if self._next.steps else self._known_length()

        def batches() -> Iterator[Batch]:
            if self._next.steps and not is_endless:
                check_resumed_pass(has_cardinality=known is not None)
            if self._recipe.has_uneven_passes and not is_endless:
                check_uneven_passes()
            return self._iterate("buffers" if nesting is None else "numpy")

        return to_tensorflow(
            batches,
            outputs,
            nesting,
            parse_label(label),
            plan.batch_size if is_full else None,
            -1 if is_endless else known,
        )

    def to_torch(self, label: str | Sequence[str] | None = None) -> TorchBatches:
        """The batches as an `IterableDataset`, for `DataLoader(dataset, batch_size=None)`.

        It divides itself among the DataLoader's workers and, unless `world_size` was given, among
        the ranks of `torch.distributed`. In a DataLoader that Accelerate has prepared, it leaves
        the ranks to Accelerate.
        """
        require("torch", "torch")
        from tfrio.frameworks.torch_dataset import TorchBatches

        self._refuse_arrow()
        names = parse_label(label)
        if self._recipe.batcher.transforms.function is None:
            check_outputs(self._signature.outputs, names)
        elif names is not None:  # otherwise the function may return whatever it likes
            for batch in first_batches(self._recipe, self._plan.batch_size, 1):
                check_label(batch, names)
        # Whatever has to be counted is counted now, and not by every worker in every pass.
        self._recipe.stream(self._for_worker(None, 0, 2)._plan)
        self._adapter = TorchBatches(self, names)
        return self._adapter
