"""Any chain of views, read in any way, gives what the same steps give in plain Python."""

import json
import pickle
import random

import numpy as np
import pyarrow.compute as pc
import pytest
from support import plain, shrink

import tfrio
from tfrio.reading.steps import reader

SCHEMA = {
    "id": "int64",
    "kind": "int64",
    "steps/id": tfrio.Feature("int64", (None,)),
    "steps/frame": tfrio.Feature("bytes", (None,)),
    "steps/action": tfrio.Feature("float32", (None, 3)),
    "steps/depth": tfrio.Feature("uint16", (None, 20), encoding="raw"),
    "steps/words": tfrio.Feature("int64", (None,), sequence=True),
}
ITEMS = [name for name in SCHEMA if name.startswith("steps/")]


def episodes(rng):
    found = []
    for number in range(rng.randrange(5, 9)):
        length = rng.choice([0, 1, 2, 9]) if number % 2 else rng.randrange(14, 30)
        ids = [1000 * number + step for step in range(length)]
        found.append(
            {
                "id": number,
                "kind": number % 3,
                "steps/id": ids,
                "steps/frame": [rng.randbytes(rng.choice([0, 5, 200, 1500])) for _ in ids],
                "steps/action": [[n, 0.5, -n] for n in ids],
                "steps/depth": [[n % 999 + k for k in range(20)] for n in ids],
                "steps/words": [[n << 20] * (n % 4) for n in ids],
            }
        )
    return found


def exploded(rows, names, offsets, index):
    steps = []
    for row in rows:
        count = len(row[names[0]])
        for at in range(count):
            step = row | {name: row[name][at] for name in names} | {index: at}
            for name, distances in offsets.items():
                step[name] = [row[name][min(max(at + d, 0), count - 1)] for d in distances]
                step[f"{name}_mask"] = [0 <= at + d < count for d in distances]
            steps.append(step)
    return steps


def chosen(rng, dataset, rows, key):
    """Choose among records, whose `key` is distinct."""

    def matching(view):
        by_key = {row[key]: row for row in rows}
        return view, [by_key[value] for value in view.to_numpy()[key].tolist()]

    match rng.randrange(9):
        case 0:
            return dataset.filter(pc.field("kind") != 1), [r for r in rows if r["kind"] != 1]
        case 1:
            view = dataset.filter(lambda batch: batch[key] % 5 != 0, columns=key)
            return view, [row for row in rows if row[key] % 5]
        case 2:
            places = rng.sample(range(len(rows)), len(rows) * 2 // 3)
            return dataset.select(places), [rows[place] for place in places]
        case 3:
            return dataset.select(slice(1, -1)), rows[1:-1]
        case 4:
            view, kept = matching(dataset.sample(0.7, seed=1))
            assert len(kept) == round(0.7 * len(rows))
            return view, kept
        case 5:
            split = tfrio.Split({"a": 0.7, "b": 0.3}, by=rng.choice(["id", key, None]))
            first, second = map(matching, dataset.split(split).values())
            assert sorted(r[key] for r in first[1] + second[1]) == sorted(r[key] for r in rows)
            return first
        case 6:
            view = dataset.map({"kind": lambda kinds: 2 - kinds})
            return view, [row | {"kind": 2 - row["kind"]} for row in rows]
        case 7:
            view = dataset.map(lambda batch: batch | {"twice": 2 * batch[key]})
            return view, [row | {"twice": 2 * row[key]} for row in rows]
    return dataset, rows


def case(seed, folder):
    rng = random.Random(seed)
    rows, compression = episodes(rng), rng.choice([None, None, "gzip"])
    options = {"schema": SCHEMA, "compression": compression, "shards": rng.choice([1, 3])}
    tfrio.write(rows, folder / "stored/data.tfrecord", **options)
    dataset = tfrio.read(folder / "stored")
    for _ in range(rng.randrange(3)):
        dataset, rows = chosen(rng, dataset, rows, "id")
    distances = [[-1, 0], range(4), [25, -3, 0, 25], [7]]
    offsets = {name: rng.choice(distances) for name in rng.sample(ITEMS[1:], rng.randrange(4))}
    dataset = dataset.explode("steps", offsets=offsets, index_column="t")
    rows = exploded(rows, ITEMS, offsets, "t")
    for _ in range(rng.randrange(3)):
        dataset, rows = chosen(rng, dataset, rows, "steps/id")
    if rng.random() < 0.25:
        name = rng.choice(["steps/words", "steps/action"])
        dataset, rows = dataset.explode(name, index_column="u"), exploded(rows, [name], {}, "u")
    return dataset, rows, compression, rng


def records(batches):
    found = []
    for batch in batches:
        columns = plain(batch)
        found += [dict(zip(columns, row)) for row in zip(*columns.values())]
    return found


def ordered(rows):
    return sorted(rows, key=lambda row: (row["steps/id"], row.get("u")))


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(reader, "_SMALL_RECORD", 2000)
    monkeypatch.setattr(reader, "_HELD_BYTES", 20_000)
    monkeypatch.setattr(tfrio.reading.in_order, "TASK_BYTES", 30_000)
    monkeypatch.setattr(tfrio.training.orders.lanes, "GROUP_BYTES", 40_000)
    monkeypatch.setattr(tfrio.storage.tfrecord.cell_table, "CELL_BYTES", 6000)


@pytest.mark.parametrize("seed", range(24))
def test_every_way_of_reading_agrees(seed, tmp_path):
    dataset, rows, _, rng = case(seed, tmp_path)
    assert [plain(record) for record in dataset] == rows
    assert len(pickle.loads(pickle.dumps(dataset))) == len(dataset) == len(rows)
    assert records([dataset.to_numpy()]) == dataset.to_arrow().to_pylist() == rows
    places = [rng.randrange(len(rows)) for _ in rows[:12]]
    copy = pickle.loads(pickle.dumps(dataset))
    assert records([copy[places]]) == [rows[place] for place in places]
    assert [plain(copy[place]) for place in places[:3]] == [rows[place] for place in places[:3]]
    assert dataset.stats()["t"].count == len(rows)
    tfrio.write(dataset, tmp_path / "copy/data.tfrecord")
    written = tfrio.read(tmp_path / "copy")
    assert written.schema == dataset.schema
    assert records([written.to_numpy()]) == rows


@pytest.mark.parametrize("seed", range(100, 124))
def test_every_loader_gives_each_step_once_and_resumes(seed, tmp_path):
    dataset, rows, compression, rng = case(seed, tmp_path)
    world = rng.choice([1, 3]) if len(rows) > 5 else 1
    for shuffle in (False, True, "global")[: 2 if compression else 3]:
        found, even = [], rng.random() < 0.7
        for rank in range(world):
            options = {"shuffle": shuffle, "seed": 1, "rank": rank, "world_size": world}
            loader = dataset.batches(7, even=even, **options)
            count, batches, states = len(loader), [], [loader.state_dict()]
            for batch in loader:
                batches.append(batch)
                states.append(json.loads(json.dumps(loader.state_dict())))
            assert len(batches) == count
            found += records(batches)
            if count > 1:
                resumed = pickle.loads(pickle.dumps(dataset)).batches(7, even=even, **options)
                resumed.load_state_dict(states[stop := rng.randrange(1, count)])
                assert records(resumed) == records(batches[stop:])
        assert ordered(found) == ordered(rows)
        assert shuffle or world > 1 or found == rows
    if rows:
        shuffle = True if compression else rng.choice([True, "global"])
        mixed = records(tfrio.mix([dataset, dataset]).batches(16, shuffle=shuffle))
        assert ordered(mixed) == ordered(2 * rows)


@pytest.mark.parametrize("seed", range(8))
def test_windows_along_lists_match_their_slices(seed, tmp_path):
    rng = random.Random(seed)
    rows = episodes(rng)
    tfrio.write(rows, tmp_path / "data.tfrecord", schema=SCHEMA, shards=2)
    dataset, rows = chosen(rng, tfrio.read(tmp_path), rows, "id")
    shift, stride = rng.choice([1, 4]), rng.choice([1, 3])
    expected = [
        row
        | {name: row[name][at::stride][:3] for name in ITEMS}
        | {"steps/words_target": row["steps/words"][at::stride][3:5]}
        for row in rows
        for at in range(0, len(row["steps/id"]) - 4 * stride, shift)
    ]
    for shuffle in (False, True, "global"):
        options = {"along": "steps", "horizon": 2, "targets": "steps/words", "shuffle": shuffle}
        found = records(dataset.windows(3, shift, stride, 5, **options))
        assert ordered(found) == ordered(expected)
        assert shuffle or np.array_equal(found, expected)
