"""A loader as a Keras `PyDataset`, for the backends that are not TensorFlow."""

from __future__ import annotations

from collections.abc import Generator

import keras

from tfrio.errors import SchemaError
from tfrio.frameworks.adapting import Label, Loader, check_label, unmasked, with_label
from tfrio.frameworks.outputs import as_rows, map_leaves
from tfrio.schema.ragged import Array, Ragged, Record


def _array(name: str, value: object) -> Array:
    array: Array | Ragged = unmasked(name, as_rows(value))
    if isinstance(array, Ragged):
        cure = f"pad it, as in pad={{{name!r}: 'longest'}}"
    elif array.dtype.kind in "OUST":
        cure = "turn it into ids with transform="
    else:
        return array
    raise SchemaError(
        f"Keras on {keras.backend.backend()} takes only arrays of numbers, and {name!r} is not "
        f"one; {cure}, or leave it out with columns="
    )


def _data_shard() -> tuple[int, int, bool]:
    """Return this process's rank and world size, and whether Keras would divide the batches."""
    distribution = keras.distribution.distribution()
    shards = getattr(distribution, "num_data_shards", 1)
    if shards == 1:
        return 0, 1, False
    return distribution.data_shard_id, shards, distribution.auto_shard_dataset


class KerasBatches(keras.utils.PyDataset):  # type: ignore[misc]
    """Gives the loader's batches in its own order, whichever indices Keras asks for.

    Keras asks for the length each time that it starts to iterate, which is what starts a pass.
    """

    def __init__(self, loader: Loader, label: Label) -> None:
        super().__init__()
        self._loader, self._label = loader, label
        self._batches: Generator[Record, None, None] | None = None
        self._start = loader._next  # of the latest pass
        self._served: set[int] = set()
        self._was_trained_on = False

    def _divided(self) -> Loader:
        self._loader._take_rank(*_data_shard()[:2])
        return self._loader

    def __len__(self) -> int:
        return len(self._divided())

    @property
    def num_batches(self) -> int | None:
        """The batches in a pass, times the processes among which Keras will divide the indices."""
        self._stop()
        _, world_size, divides = _data_shard()
        if self._loader._plan.epochs is None:
            return None
        return len(self) * (world_size if divides else 1)

    def _stop(self) -> None:
        """End the pass. Keras looks at a few batches to build the model, and those come again."""
        if self._batches is not None:
            if self._loader._plan.epochs is not None and len(self._served) == len(self):
                next(self._batches, None)  # so that the loader sees the end
            elif not self._was_trained_on:
                self._loader._go_to(self._start)
            self._batches.close()
        self._batches, self._served, self._was_trained_on = None, set(), False

    def __getitem__(self, index: int) -> object:
        if index in self._served:
            self._stop()
        if self._batches is None:
            self._start = self._divided()._next
            self._batches = self._loader._iterate("numpy")
        batch = next(self._batches, None)
        if batch is None:
            raise IndexError(f"a pass has only {len(self._served)} batches")
        check_label(batch, self._label)
        if self._loader._plan.epochs is not None or not self._served:
            self._served.add(index)
        return with_label(map_leaves(_array, batch), self._label)

    def on_epoch_end(self) -> None:
        """Keep the pass, since Keras goes on with it if `steps_per_epoch` is stated."""
        self._was_trained_on = self._batches is not None
