"""Real TFDS, kept off the network, and datasets that it generates."""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

# Otherwise a new builder may look for its metadata in a public bucket.
assert hasattr(gcs_utils, "_is_gcs_disabled")
gcs_utils._is_gcs_disabled = True


def generate(root, features, splits, shards=None):
    """The folder of a dataset with these features, and these lists of examples."""

    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.2.3")

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    builder = Made(data_dir=root)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    return root / "made" / "1.2.3"


def _flat(value, name=""):
    """Nested lists by feature name. The steps of an episode are stacked."""
    if isinstance(value, tf.data.Dataset):
        steps = [_flat(step, name) for step in value]
        return {key: [step[key] for step in steps] for key in _flat(value.element_spec, name)}
    if isinstance(value, dict):
        parts = [_flat(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()]
        return {key: item for part in parts for key, item in part.items()}
    if isinstance(value, tf.TypeSpec):
        return {name: None}
    is_ragged = isinstance(value, tf.RaggedTensor)
    return {name: value.to_list() if is_ragged else np.asarray(value).tolist()}


def records(folder, split, decoders=None):
    """What TFDS reads, in the order of the files."""
    builder = tfds.builder_from_directory(folder)
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return [_flat(r) for r in builder.as_dataset(split, read_config=config, decoders=decoders)]


def as_tfds_gives(value):
    """Nested lists, with bytes for text."""
    if isinstance(value, dict):
        return {name: as_tfds_gives(item) for name, item in value.items()}
    if hasattr(value, "to_list") or hasattr(value, "tolist"):
        value = value.to_list() if hasattr(value, "to_list") else value.tolist()
    if isinstance(value, list):
        return [as_tfds_gives(item) for item in value]
    return value.encode() if isinstance(value, str) else value
