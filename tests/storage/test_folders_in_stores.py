"""TFDS metadata, Hive folders and sidecars, in every kind of store."""

import numpy as np
import pyarrow.compute as pc
import pytest
from support import example, frame, ints

import tfrio

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("place", ["memory", "s3", "gs", "az", "web"], indirect=True)
def test_a_tfds_folder_with_sidecars(place):
    options = {"storage_options": place.options}
    data = {"id": np.arange(8), "key": np.arange(8) * 10}
    schema = {"id": tfrio.Feature(class_names=list("abcdefgh"))}
    path = f"{place.upload_to or place.url}/1.0.0/train.tfrecord"
    tfrio.write(data, path, tfds="mine", shards=2, sidecar="key", schema=schema, **options)
    ds = tfrio.read(f"{place.url}/1.0.0", split="train[3:6]", **options)
    assert ds.to_arrow().to_pydict() == {"id": [3, 4, 5]} and ds.schema["id"].class_names
    assert ds.sidecar().to_pydict() == {"key": [30, 40, 50]}
    assert tfrio.read(f"{place.url}/1.0.0/train.tfrecord", **options).sidecar().num_rows == 8


@pytest.mark.parametrize("place", ["memory", "s3", "gs", "az"], indirect=True)
def test_a_filter_on_hive_folders(place):
    place.put("k=a%2Fb/part-0.tfrecord", frame(example(id=ints(1))))
    place.put("k=c/part-0.tfrecord", b"not records, so reading it would fail")
    view = tfrio.read(place.url, storage_options=place.options).filter(pc.field("k") == "a/b")
    assert view.to_arrow().to_pylist() == [{"id": 1, "k": "a/b"}]
