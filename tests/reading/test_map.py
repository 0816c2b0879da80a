"""`Dataset.map`: a lazy view whose features a transform makes."""

import datetime
import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
from support import plain

import tfrio

COUNT = 3000
CLASSES = tfrio.Feature(class_names=["cat", "dog"])


@pytest.fixture
def ds(path):
    ids = np.arange(COUNT)
    columns = {
        "id": ids,
        "label": ids % 2,
        "exact": ids + 0.1,
        "word": [f"w{n % 3}" for n in ids],
        "tags": [[n] * (n % 3) for n in range(COUNT)],
        "when": [datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)] * COUNT,
        "maybe": [None if n % 5 == 1 else n for n in range(COUNT)],
    }
    tfrio.write(columns, path, schema={"label": CLASSES, "exact": "raw"}, shards=3)
    return tfrio.read(path)


def doubled(batch):
    return {"id": batch["id"], "twice": batch["id"] * 2}


def test_a_mapping_changes_some_features_and_passes_the_rest(ds):
    lookup = tfrio.StringLookup(vocabulary=["w0", "w1"])
    view = ds.map({"word": lookup, "tags": lambda rows: rows[:, -1:], "id": lambda ids: ids / 2})
    assert list(view.schema) == list(ds.schema)
    assert plain(view[5]) == plain(ds[5]) | {"word": 0, "tags": [5], "id": 2.5}
    assert view.schema["word"].vocabulary and view.schema["label"].class_names == ("cat", "dog")


def test_every_way_of_reading_agrees(ds):
    view, expected = ds.map(doubled), list(range(0, 2 * COUNT, 2))
    ways = [
        [record["twice"] for record in view],
        view[:]["twice"].tolist(),
        view.to_numpy()["twice"].tolist(),
        view.to_arrow()["twice"].to_pylist(),
        view.to_pandas()["twice"].tolist(),
        [record["twice"] for record in view.__getitems__(range(COUNT))],
        pickle.loads(pickle.dumps(view)).to_numpy()["twice"].tolist(),
        tfrio.decode(tfrio.encode(view))["twice"].to_pylist(),
    ]
    assert ways == [expected] * len(ways)
    assert len(view) == COUNT
    with pytest.raises(ValueError, match="encode"):
        next(view.serialized())


def test_nothing_runs_until_it_is_needed_and_only_the_columns_are_given(ds):
    seen = []
    view = ds.map(lambda batch: seen.append(list(batch)) or batch, columns=["id", "word"])
    assert len(view) == COUNT and not seen
    assert list(view[0]) == ["id", "word"] == seen[0]


def test_each_filter_sees_the_features_of_its_own_place(ds):
    view = (
        ds.filter(pc.field("id") < 100)
        .map({"id": lambda ids: ids + 1000})
        .filter(pc.field("id") > 1090)
        .select(slice(None, None, -1))
        .map([doubled, {"twice": np.negative}])
        .filter(lambda batch: batch["twice"] < -2190, columns="twice")
    )
    assert view.to_numpy()["twice"].tolist() == [-2198, -2196, -2194, -2192]


def test_a_changed_partition_column_prunes_nothing(path):
    tfrio.write({"day": [1, 2, 3]}, path, partition_by="day")
    view = tfrio.read(path).map({"day": lambda days: days + 1}).filter(pc.field("day") == 2)
    assert view.to_numpy()["day"].tolist() == [2]


def test_features_that_a_function_passes_on_keep_their_meaning(ds, tmp_path):
    view = ds.map(lambda batch: {f"new/{name}": values for name, values in batch.items()})
    tfrio.write(view, tmp_path / "copy.tfrecord")
    copy = tfrio.read(tmp_path / "copy.tfrecord")
    for name, feature in ds.schema.items():
        assert repr(copy.schema[f"new/{name}"]) == repr(feature)
        assert plain(copy[:7][f"new/{name}"]) == plain(ds[:7][name])


def test_labels_that_are_renumbered_in_place_lose_their_names(ds):
    def flipped(batch):
        batch["label"] ^= 1
        return batch

    view = ds.map(flipped)
    assert view.schema["label"].class_names is None
    assert view[:3]["label"].tolist() == [1, 0, 1]


def test_lists_take_the_type_of_the_sample(ds):
    def made(batch):
        ids = batch["id"].tolist()
        return {"x": [n if n > 9 else n / 2 for n in ids], "l": [[n] * (n < 5) for n in ids]}

    view = ds.map(made)
    assert plain(view[2000:2002]) == {"x": [2000.0, 2001.0], "l": [[], []]}
    assert (view[2000]["x"].dtype, view[2000]["l"].dtype) == ("float64", "int64")


def test_no_records(ds):
    table = ds.select([]).map(doubled).to_arrow()
    assert (table.num_rows, table.column_names) == (0, ["id", "twice"])


def late(function):
    """Apply a function only to batches beyond the sample."""
    return lambda batch: {"x": function(batch["id"]) if batch["id"][0] > 2000 else batch["id"] + 0}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (late(lambda ids: ids[1:]), "number of rows"),
        (late(lambda ids: ids.astype("float32")), "int64 for the first records, and float32"),
        (late(lambda ids: list(map(str, ids))), "int64 for the first records, and string"),
        (late(lambda ids: np.stack([ids, ids], 1)), r"shape \(\) for the first records"),
        (lambda batch: batch | ({} if batch["id"][0] > 2000 else {"x": batch["id"]}), "not all"),
        (lambda batch: batch | ({"x": batch["id"]} if batch["id"][0] > 2000 else {}), "not all"),
    ],
)
def test_a_result_that_changes_names_the_file_and_the_record(ds, function, message):
    with pytest.raises(tfrio.SchemaError, match=f"'x'.*record 500 of .*00002-of.*{message}"):
        ds.map(function, columns="id")[2500:2504]


@pytest.mark.parametrize(
    "transform",
    [{"exact": lambda x: x - x.mean()}, lambda batch: {"rank": batch["id"].argsort().argsort()}],
)
def test_a_function_that_depends_on_the_other_rows_is_refused(ds, transform):
    with pytest.raises(tfrio.SchemaError, match="when other rows come with it"):
        ds.map(transform)[0]


def test_a_dependence_on_other_rows_is_found_in_a_late_batch(path):
    tfrio.write({"x": [None if n == 2500 else float(n) for n in range(COUNT)]}, path)
    view = tfrio.read(path).map({"x": lambda x: x.filled(len(x))})
    assert view[0]["x"] == 0
    for start in range(0, 2400, 40):
        view[start : start + 40]
    with pytest.raises(tfrio.SchemaError, match="when other rows come with it"):
        view[2480:2520]


def test_bad_transforms(ds):
    with pytest.raises(ValueError, match="loader"):
        ds.map(lambda batch, rng: batch)
    with pytest.raises(tfrio.SchemaError, match="'idd'"):
        ds.map({"idd": np.negative})[0]
    with pytest.raises(TypeError, match="dict of features"):
        ds.map(lambda batch: batch["id"])[0]


def test_images_that_a_function_chooses_among_keep_their_depth(path):
    frames = np.arange(4 * 2 * 3 * 3, dtype="uint16").reshape(4, 2, 3, 3, 1) * 500
    tfrio.write({"depth": frames}, path, schema={"depth": "png"})
    view = tfrio.read(path).map(lambda batch: {"last": batch["depth"][:, -1]})
    assert view.schema["last"].image.dtype == "uint16"
    pixels = view.map({"last": tfrio.Image(dtype="uint16")})[:]["last"]
    assert pixels.tolist() == frames[:, -1].tolist()
