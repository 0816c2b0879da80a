"""`Dataset.explode`: its features, its errors, and what a step costs."""

import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from servers import Web
from support import entry, example, field, floats, frame, ints, plain, strings

import tfrio
from tfrio import CorruptRecordError, Feature, SchemaError
from tfrio._core import steps as native
from tfrio.reading.steps import gather
from tfrio.reading.steps.index import StepIndex
from tfrio.storage.tfrecord import cell_table
from tfrio.training.orders import streaming
from tfrio.training.orders.lanes import NumberedLanes

OFFSETS = {"steps/frame": [-1, 0], "steps/action": range(4)}
SHAPES = {"steps/action": (None, 3)}


def picture(number, step):
    return f"<{number} {step}>".encode().ljust(2000, b".")


def episodes(count=12, first=0, length=lambda number: 20 + number % 7):
    return [
        {
            "id": number,
            "steps/frame": [picture(number, step) for step in range(length(number))],
            "steps/action": np.full((length(number), 3), number, "float32").cumsum(0),
        }
        for number in range(first, first + count)
    ]


def keys(batches):
    """The episode and step of each sample, whose frames are checked."""
    found = []
    for batch in batches:
        pairs = list(zip(batch["id"].tolist(), batch["t"].tolist()))
        frames = [[picture(n, max(t - 1, 0)), picture(n, t)] for n, t in pairs]
        assert batch["steps/frame"].tolist() == frames
        found += pairs
    return found


def every_key(rows):
    return [(row["id"], t) for row in rows for t in range(len(row["steps/frame"]))]


def steps_of(path, **options):
    return tfrio.read(path, **options).explode("steps", offsets=OFFSETS, index_column="t")


@pytest.fixture
def costs(monkeypatch):
    """The bytes that were read as excerpts, the records that were held, and the indexes built."""
    found = {"bytes": 0, "held": 0, "built": 0}

    def count(owner, name, key, measure):
        original = getattr(owner, name)

        def counted(*arguments):
            result = original(*arguments)
            found[key] += measure(result)
            return result

        monkeypatch.setattr(owner, name, counted)

    count(native, "read_excerpts", "bytes", lambda result: len(result[0]) if result else 0)
    count(native, "read_values", "bytes", lambda result: sum(map(len, result[1])) if result else 0)
    count(gather.Held, "of", "held", lambda held: len(held.lengths))
    count(StepIndex, "_build", "built", lambda _: 1)
    return found


@pytest.mark.parametrize(
    "use",
    [
        lambda steps: [plain(b) for b in steps.batches(16, shuffle="global", seed=0)],
        lambda steps: [
            b.to_pylist() for b in steps.batches(9, shuffle=True, seed=0, format="arrow")
        ],
        lambda steps: plain(steps.map(lambda b: {"last": b["steps/frame"][:, 1]})[[40, 3, 3, 0]]),
        lambda steps: tfrio.encode(steps.select([70, 1, 2])).to_pylist(),
        lambda steps: plain(steps[-1]),
    ],
    ids=["global", "arrow", "map", "encode", "one"],
)
def test_frames_that_are_read_straight_into_objects_equal_decoded_ones(path, use, monkeypatch):
    rows = episodes()
    rows[5]["steps/frame"][2] = b"too small to be a piece by itself"
    tfrio.write(rows, path, schema={"steps/action": Feature(shape=(None, 3))})
    results, read = [], native.read_values
    monkeypatch.setattr(native, "read_values", lambda *a: results.append(read(*a)) or results[-1])
    found = use(steps_of(path))
    assert any(results)
    monkeypatch.setattr(native, "read_values", lambda *_: None)
    assert use(steps_of(path)) == found


def test_offsets_repeat_the_nearest_item_and_mask_it(path):
    rows = [{"user": "a", "g/x": [1, 2, 3], "g/y": [[1], [], [2, 3]]}, {"user": "b"}]
    tfrio.write(rows, path, schema={"g/y": Feature(sequence=True)})
    steps = tfrio.read(path).explode("g", offsets={"g": [-1, 2], "g/x": [0, 1]}, index_column="t")
    assert plain(steps.to_numpy()) == {
        "user": ["a"] * 3,
        "g/x": [[1, 2], [2, 3], [3, 3]],
        "g/y": [[[1], [2, 3]], [[1], [2, 3]], [[], [2, 3]]],
        "g_mask": [[False, True], [True, False], [True, False]],
        "g/x_mask": [[True, True], [True, True], [True, False]],
        "t": [0, 1, 2],
    }
    assert steps.schema["g/x"] == Feature("int64", (2,)) and not steps.schema["g/x"].nullable
    assert steps.schema["g/y"] == Feature("int64", (None,), sequence=True)
    assert steps.to_pandas()["t"].tolist() == steps.to_polars()["t"].to_list() == [0, 1, 2]
    assert plain(steps[-1]["g/x"]) == [3, 3]
    with pytest.raises(IndexError, match="3 records"):
        steps[3]


@pytest.mark.parametrize(
    "feature",
    [
        Feature("float64", (700, 2), encoding="raw"),
        Feature("int64", (700, 2), default=0),
        Feature("int16", (None, 2), encoding="tensor"),
        Feature("int32", (None,), sequence=True, encoding="raw"),
        Feature("int32", (None, None), sequence=True, encoding="tensor"),
    ],
    ids=repr,
)
def test_every_encoding(path, feature):
    values = (np.arange(2800).reshape(2, 700, 2) * 7).astype(feature.dtype)
    values = values[..., None] if feature.shape == (None, None) else values
    tfrio.write([{"x": each} for each in values], path, schema={"x": feature})
    steps = tfrio.read(path).explode("x", offsets={"x": [0, 300]})
    places = np.array([0, 1399, 650, 700])
    rows, at = np.divmod(places[:, None], 700)
    expected = values[rows, np.minimum(at + np.array([0, 300]), 699)].tolist()
    for found in steps[places]["x"], steps.to_numpy()["x"][places]:
        assert [[item.tolist() for item in row] for row in found] == expected


def test_foreign_examples_and_sequence_examples(path):
    """The sample shows only lists of one length, and the actions are stored flat."""
    lengths = [2] * 3000 + [5]
    path.write_bytes(
        frame(*(example(ad=ints(*range(n)), xy=floats(*range(2 * n))) for n in lengths))
    )
    with pytest.raises(SchemaError, match=r"record 0.*equally long.*'xy': \(None, 2\)"):
        len(tfrio.read(path).explode(["ad", "xy"]))
    steps = tfrio.read(path, schema={"xy": (None, 2)}).explode(["ad", "xy"])
    assert len(steps) == 6005 and plain(steps[-1]) == {"ad": 4, "xy": [8, 9]}

    lists = entry("words", b"".join(field(1, strings(b"w%d" % n, b"x")) for n in range(900)))
    path.write_bytes(frame(example(id=ints(7)) + field(2, lists)))
    assert plain(tfrio.read(path).explode("words")[800]) == {"id": 7, "words": [b"w800", b"x"]}


def test_folders_file_names_and_sidecars_repeat(tmp_path):
    rows = [row | {"day": row["id"] % 2, "note": f"n{row['id']}"} for row in episodes(4)]
    tfrio.write(rows, tmp_path / "data.tfrecord", partition_by="day", sidecar="note")
    steps = steps_of(tmp_path, file_column="file").filter(pc.field("day") == 1)
    assert len(steps.files) == 1 and steps[[30]]["file"].tolist() == steps.files
    assert steps[30]["day"] == 1
    notes = steps.select([40, 0, 22]).sidecar("note")["note"]
    assert notes.to_pylist() == ["n3", "n1", "n3"]


def test_images_keep_their_type(path):
    depth = np.random.default_rng(0).random((5, 4, 6, 1), np.float32)
    tfrio.write([{"steps/depth": depth}], path, schema={"steps/depth": "png"}, tfds="depths")
    for options in {}, {"manifest": False}:
        steps = tfrio.read(path.parent, **options).explode("steps", offsets={"steps": [-1, 0]})
        (batch,) = steps.batches(5, transform={"steps/depth": tfrio.Image()})
        assert np.array_equal(batch["steps/depth"], depth[[[0, 0], [0, 1], [1, 2], [2, 3], [3, 4]]])
    single = tfrio.read(path).explode("steps").map({"steps/depth": tfrio.Image()})
    assert np.array_equal(single[3]["steps/depth"], depth[3])


def test_windows_over_steps_end_with_their_record(path):
    tfrio.write({"x": [[1, 2, 3], [4], [5, 6]]}, path, shuffle=False)
    steps = tfrio.read(path).explode("x")
    for shuffle in (False, True, "global"):
        (batch,) = steps.windows(2, batch_size=9, shuffle=shuffle)
        assert sorted(batch["x"].tolist()) == [[1, 2], [2, 3], [5, 6]]
    with pytest.raises(ValueError, match="across_files"):
        steps.windows(2, across_files=True)


def test_steps_are_padded_bucketed_and_packed(path):
    sentences = [[[n] * (1 + n % 5) for n in range(first, first + 9)] for first in (1, 10)]
    tfrio.write({"s": sentences}, path, schema={"s": Feature(sequence=True)})
    steps, tokens = (
        tfrio.read(path).explode("s"),
        [n for n in range(1, 19) for _ in range(1 + n % 5)],
    )
    for shuffle in (False, True, "global"):
        for options in (
            {"pad": "longest", "bucket_by": "s"},
            {"pack": {"s": 6}, "packing": "best_fit"},
        ):
            found = np.concatenate(
                [b["s"].ravel() for b in steps.batches(4, shuffle=shuffle, **options)]
            )
            assert sorted(found[found > 0]) == tokens


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"names": "stepz"}, SchemaError, "'stepz', which the data does not have"),
        ({"names": "id"}, SchemaError, "'id', which is not a list"),
        ({"names": []}, ValueError, "at least one"),
        ({"offsets": [-1, 0]}, TypeError, "must map features"),
        ({"offsets": {"id": [0]}}, SchemaError, "'id', which is not exploded"),
        ({"offsets": {"x": [0]}}, SchemaError, "'x', which the data does not have"),
        ({"offsets": {"steps": []}}, ValueError, "empty"),
        ({"offsets": {"steps": 4}}, TypeError, "list or range of integers"),
        ({"offsets": {"steps": [0.5]}}, TypeError, "list or range of integers"),
        ({"offsets": {"steps": range(10**12)}}, ValueError, "no batch could fit"),
        ({"index_column": "id"}, SchemaError, "'id', which the data already has"),
        ({"index_column": True}, TypeError, "name of the new feature"),
    ],
)
def test_bad_arguments(path, arguments, error, message):
    tfrio.write(episodes(1), path)
    with pytest.raises(error, match=message):
        tfrio.read(path).explode(**{"names": "steps"} | arguments)


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_offsets_too_wide_for_a_batch(path, shuffle):
    tfrio.write(episodes(4), path)
    steps = tfrio.read(path).explode("steps", offsets={"steps/frame": range(50_000)})
    with pytest.raises(SchemaError, match=r"'steps/frame', record \d of .*data.tfrecord.*6 GiB"):
        next(iter(steps.batches(64, shuffle=shuffle)))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_unequal_lists_name_their_record_unless_it_is_left_out(tmp_path, compression):
    rows = episodes()
    rows[5]["steps/action"] = rows[5]["steps/action"][1:]
    tfrio.write(rows, tmp_path / "data.tfrecord", compression=compression)
    for read in len, list, lambda steps: list(steps.batches(8, shuffle=True)):
        with pytest.raises(SchemaError, match=r"record 5 of .*data.tfrecord.*24 values.* has 25"):
            read(steps_of(tmp_path))
    steps = steps_of(tmp_path).filter(pc.field("id") != 5)
    assert len(steps) == len(every_key(rows)) - 25


@pytest.mark.parametrize("shuffle", [True, "global"])
@pytest.mark.parametrize("filtered", ["not", "before", "after"])
def test_a_step_costs_its_own_bytes(tmp_path, costs, shuffle, filtered):
    tfrio.write(rows := episodes(), tmp_path / "data.tfrecord", shards=3)
    dataset, test = tfrio.read(tmp_path), pc.field("id") > 2
    dataset = dataset.filter(test) if filtered == "before" else dataset
    steps = dataset.explode("steps", offsets=OFFSETS, index_column="t")
    steps = steps.filter(test) if filtered == "after" else steps
    expected = every_key(rows if filtered == "not" else rows[3:])
    assert sorted(keys(steps.batches(4, shuffle=shuffle))) == expected
    assert 2000 * len(expected) < costs["bytes"] < 1.3 * 4000 * len(expected)
    assert (costs["held"], costs["built"]) == (0, 3)


@pytest.mark.parametrize("buffer", [None, 20_000, 70_000, 300_000, 1_200_000])
def test_naming_many_steps_at_once_keeps_their_order_and_states(tmp_path, monkeypatch, buffer):
    monkeypatch.setattr(streaming, "BUNDLE_LANES", 2)
    monkeypatch.setattr(cell_table, "CELL_BYTES", 1 << 14)
    tfrio.write(episodes(), tmp_path / "data.tfrecord", shards=3)
    reads, read = [], NumberedLanes.read
    monkeypatch.setattr(NumberedLanes, "read", lambda *a: reads.append(len(a[1])) or read(*a))

    def epoch():
        reads.clear()
        loader = steps_of(tmp_path).batches(16, shuffle=True, shuffle_buffer=buffer)
        return [(keys([batch]), loader.state_dict()) for batch in loader], max(reads)

    found, most_lanes = epoch()
    assert most_lanes > 2 or buffer < 1 << 19
    monkeypatch.setattr(NumberedLanes, "is_lazy", property(lambda _: False, lambda *_: None))
    assert epoch()[0] == found and max(reads) <= 2


def test_a_window_costs_its_own_bytes(path, costs):
    tfrio.write([{"ids": np.arange(200_000)}], path)
    loader = tfrio.read(path).windows(8, 1000, batch_size=50, along="ids", shuffle="global")
    found = np.concatenate([batch["ids"] for batch in loader])
    assert sorted(found.tolist()) == np.arange(200_000).reshape(200, -1)[:, :8].tolist()
    assert costs["bytes"] < 200 * 1200 and not costs["held"]


def test_only_the_files_that_are_needed_are_indexed(tmp_path, costs):
    tfrio.write(episodes(), tmp_path / "data.tfrecord", shards=6)
    assert next(iter(steps_of(tmp_path)))["t"] == 0 and costs["built"] == 0
    assert steps_of(tmp_path)[3]["t"] == 3 and costs["built"] == 1


def test_the_index_is_kept_and_rebuilt_when_stale_or_damaged(tmp_path, costs):
    path, folder = tmp_path / "data.tfrecord", tmp_path / "indexes"

    def check(rows, builds):
        steps = pickle.loads(pickle.dumps(steps_of(path, index_dir=folder, schema=SHAPES)))
        assert sorted(keys(steps.batches(50, shuffle="global"))) == every_key(rows)
        assert costs["built"] == builds

    tfrio.write(rows := episodes(4), path, manifest=False)
    check(rows, 1)
    check(rows, 1)
    for index in folder.glob("*.index"):
        index.write_bytes(index.read_bytes()[:-9] + b"\xff" * 9)
    check(rows, 2)
    tfrio.write(rows := rows[::-1], path, manifest=False, mode="overwrite")
    check(rows[::-1], 3)


def test_a_damaged_frame_is_met_only_by_the_steps_that_have_it(path):
    tfrio.write(episodes(), path)
    steps = steps_of(path)
    places = {key: place for place, key in enumerate(keys([steps[:]]))}
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(file.read().index(picture(7, 9)) + 1000)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for t in (9, 10):
        with pytest.raises(CorruptRecordError, match=r"data.tfrecord.*checksum.*after 7 good"):
            steps[places[7, t]]
    assert keys([steps[[places[7, 8], places[7, 11]]]]) == [(7, 8), (7, 11)]
    with pytest.warns(UserWarning, match="skipped"):
        assert len(steps_of(path, on_corrupt="skip")) == len(places) - 20
    os.utime(path, ns=(0, 0))
    with pytest.raises(CorruptRecordError, match="changed or replaced"):
        steps[0]


def test_whole_records_are_held_where_steps_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrio.training.orders.lanes.GROUP_BYTES", 50_000)
    rows = episodes(192, length=lambda _: 12)
    tfrio.write(rows, tmp_path / "data.tfrecord.gz", shards=192)
    steps = steps_of(tmp_path)
    with pytest.raises(ValueError, match=r"compressed file such as .*Pass shuffle=True"):
        steps.batches(64, shuffle="global")
    batches = list(steps.batches(64, shuffle=True))
    assert sorted(keys(batches)) == every_key(rows)
    assert np.mean([len(set(batch["id"])) for batch in batches]) > 38


def test_remote_files_are_streamed_unless_they_are_cached(tmp_path, costs):
    files = tfrio.write(rows := episodes(), tmp_path / "served/data.tfrecord", shards=2).files
    with Web(tmp_path / "served") as server:
        urls = [f"http://127.0.0.1:{server.port}/{Path(file).name}" for file in files]
        with pytest.raises(ValueError, match=r"remote file such as .*cache_dir"):
            steps_of(urls).batches(8, shuffle="global")
        loader = steps_of(urls).batches(8, shuffle=True)
        first = next(batches := iter(loader))
        state, rest = loader.state_dict(), keys(batches)
        assert sorted(keys([first]) + rest) == every_key(rows)
        assert (costs["bytes"], costs["built"]) == (0, 0)

        # The state keeps its order, although the files could now be read a step at a time.
        cached = steps_of(urls, cache_dir=tmp_path / "cache")
        (resumed := cached.batches(8, shuffle=True)).load_state_dict(state)
        assert keys(resumed) == rest
        costs["held"] = 0
        for shuffle in (True, "global"):
            assert sorted(keys(cached.batches(8, shuffle=shuffle))) == every_key(rows)
        assert not costs["held"]


def test_a_state_fits_only_the_same_steps_and_survives_an_append(tmp_path):
    tfrio.write(rows := episodes(4), tmp_path / "data.tfrecord", mode="append")
    loader = steps_of(tmp_path).batches(8, shuffle="global")
    first = next(iter(loader))
    other = tfrio.read(tmp_path).explode("steps", index_column="t").batches(8, shuffle="global")
    with pytest.raises(ValueError, match="state"):
        other.load_state_dict(loader.state_dict())
    tfrio.write(episodes(2, first=4), tmp_path / "data.tfrecord", mode="append")
    found = keys([first])
    for rank in range(2):
        resumed = steps_of(tmp_path).batches(5, shuffle="global", rank=rank, world_size=2)
        resumed.load_state_dict(loader.state_dict())
        found += keys(resumed)
    assert sorted(found) == every_key(rows)


@pytest.mark.skipif("TFRIO_PUBLIC_FILES" not in os.environ, reason="TFRIO_PUBLIC_FILES is not set")
def test_real_episodes():
    dataset = tfrio.read(Path(os.environ["TFRIO_PUBLIC_FILES"]) / "rlds/bridge_dataset/1.0.0")
    whole = dataset.to_numpy()
    steps = dataset.explode("steps")
    order = np.random.default_rng(0).permutation(len(steps))
    for name, values in steps[order].items():
        lengths = [len(row) for row in whole["steps/action"]]
        flat = whole[name].values if name.startswith("steps/") else whole[name].repeat(lengths)
        assert np.array_equal(values, flat[order]), name
