"""Statistics against NumPy's, and comparisons of data that was changed on purpose."""

import collections
import json
import pickle
from html.parser import HTMLParser

import numpy as np
import pyarrow.compute as pc
import pytest
from support import example, floats, frame, ints, shrink

import tfrio
from tfrio import Feature
from tfrio.stats import collect, sketches

HOSTILE = "\x1b[2J\u202e\"'><script>alert(1)</script>$x$"


@pytest.fixture
def stats_of(tmp_path):
    def stats_of(data, **options):
        tfrio.write(data, tmp_path / "s.tfrecord", mode="overwrite", **options)
        stats = tfrio.read(tmp_path / "s.tfrecord").stats()
        json.dumps(stats.to_dict(), allow_nan=False)
        assert "</html>" in stats.to_html() and "record" in repr(stats)
        assert not stats.compare(stats) and "no changes" in stats.compare(stats).to_html()
        return stats

    return stats_of


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "float64"])
def test_few_values_give_exact_figures_over_many_batches(stats_of, monkeypatch, dtype):
    shrink(monkeypatch)
    monkeypatch.setattr(collect, "_BATCH_BYTES", 1500)
    rng = np.random.default_rng(0)
    values = np.ma.array(rng.integers(0, 100, 900).astype(dtype), mask=rng.random(900) < 0.2)
    found, known = stats_of({"x": values})["x"], values.compressed().astype(np.float64)
    assert (found.count, found.nulls) == (len(known), 900 - len(known))
    assert (found.min, found.max, found.zeros) == (known.min(), known.max(), (known == 0).sum())
    assert (found.mean, found.std) == pytest.approx((known.mean(), known.std()), rel=1e-12)
    for share, value in found.quantiles.items():
        assert value == np.quantile(known, share, method="inverted_cdf")
    assert found.histogram.counts == np.histogram(known, found.histogram.edges)[0].tolist()
    assert found.approximate == ()
    assert found.distinct == (None if "float" in dtype else len(set(known)))


@pytest.mark.parametrize("order", [np.array, np.sort])
def test_many_values_give_close_estimates_that_say_so(stats_of, monkeypatch, order):
    monkeypatch.setattr("tfrio.reading.in_order.TASK_BYTES", 1 << 16)
    monkeypatch.setattr(collect, "_BATCH_BYTES", 0)
    monkeypatch.setattr("tfrio.reading.in_order.batch_bytes", lambda *_, **__: 0)
    rng = np.random.default_rng(1)
    x, ids = order(rng.lognormal(size=80_000).astype("f4")), order(rng.zipf(1.15, 80_000))
    stats = stats_of({"x": x, "id": ids, "word": ids.astype(str)})
    assert stats["x"].approximate == ("quantiles", "histogram")
    for share, value in stats["x"].quantiles.items():
        assert abs((x <= value).mean() - share) < 0.003
    edges, counts = stats["x"].histogram
    assert sum(counts) == len(x) and abs(counts - np.histogram(x, edges)[0]).max() < 240
    assert stats["word"].approximate == ("distinct", "top")
    truth = collections.Counter(ids.astype(str).tolist())
    for name in ("id", "word"):
        assert stats[name].distinct == pytest.approx(len(truth), rel=0.04)
    assert stats["word"].top[:10] == truth.most_common(10)
    assert "~" in repr(stats) and stats["id"].top is None


def test_large_tensors(stats_of):
    values = np.random.default_rng(3).normal(5, 2, (100, 1000)).astype("f4")
    values[0, :4] = np.nan, np.inf, 0, -0.0
    found, known = stats_of({"x": values})["x"], values[np.isfinite(values)].astype("f8")
    assert (found.nans, found.infinities, found.zeros, found.max) == (1, 1, 2, known.max())
    assert (found.mean, found.std) == pytest.approx((known.mean(), known.std()), rel=1e-12)
    assert all(abs((known <= v).mean() - share) < 0.002 for share, v in found.quantiles.items())


def test_a_value_that_turns_frequent_late_is_found_within_the_stated_error():
    table, truth, rng = sketches.Frequent(), collections.Counter(), np.random.default_rng(2)
    for step in range(300):
        batch = rng.integers(0, 3000, 2000) if step < 100 else rng.integers(0, 10**9, 2000)
        batch[: 20 * (step >= 100)] = 10**9
        hashes, counts = np.unique(batch, return_counts=True)
        table.add(hashes, counts, hashes.astype(object).take)
        truth.update(batch.tolist())
    assert 0 < table.error <= truth.total() / sketches.CAPACITY
    kept = dict(zip(table.labels, table.counts))
    assert all(0 <= count - kept.get(value, 0) <= table.error for value, count in truth.items())
    assert max(kept, key=kept.get) == 10**9


def test_no_value_is_ever_missed_by_more_than_the_stated_error(monkeypatch):
    monkeypatch.setattr(sketches, "CAPACITY", 4)
    rng = np.random.default_rng(4)
    for _ in range(200):
        table, truth = sketches.Frequent(), collections.Counter()
        for _ in range(10):
            batch = rng.integers(0, 20, rng.integers(1, 12))
            hashes, counts = np.unique(batch, return_counts=True)
            table.add(hashes, counts, hashes.astype(object).take)
            truth.update(batch.tolist())
            kept = dict(zip(table.labels, table.counts))
            assert all(0 <= n - kept.get(value, 0) <= table.error for value, n in truth.items())
            assert table.error <= truth.total() / 4


def test_hashes_that_differ_only_in_their_low_bits_are_sorted():
    order, ordered = collect._hash_order(np.array([1027, 1024, 1027, 5]))
    assert ordered.tolist() == [5, 1024, 1027, 1027] and order[:2].tolist() == [3, 1]


def test_extreme_numbers(stats_of):
    stats = stats_of(
        {
            "odd": np.array([np.nan, np.inf, -np.inf, 2.0]),
            "huge": np.array([1.7e308, 1.7e308, -1.7e308, -1.7e308]),
            "tiny": np.array([5e-324, 0, 0, 5e-324]),
            "near": 2**62 + np.arange(4),
            "wide": np.array([-(2**63), 0, 0, 2**63 - 1]),
            "unsigned": np.array([2**64 - 1] * 4, np.uint64),
            "nan": np.full(4, np.nan),
            "z": np.array([1j, np.nan, 0, 0]),
        },
        schema={"huge": "raw", "tiny": "raw", "z": "raw", "unsigned": "raw"},
    )
    odd = stats["odd"]
    assert (odd.nans, odd.infinities, odd.min, odd.max, odd.std) == (1, 2, 2, 2, 0)
    assert (stats["huge"].mean, stats["huge"].std) == (0, pytest.approx(1.7e308))
    assert (stats["near"].max, stats["near"].std) == (2**62 + 3, pytest.approx(np.std(range(4))))
    assert stats["near"].histogram.counts == [1, 1, 1, 1]
    assert stats["wide"].std == pytest.approx(2**63 / 2**0.5)
    assert stats["unsigned"].top == [(2**64 - 1, 4)]
    assert (stats["nan"].nans, stats["nan"].mean, stats["nan"].histogram) == (4, None, None)
    assert stats["z"].nans == 1 and stats["tiny"].max == 5e-324


def test_lists_tensors_text_and_times(stats_of):
    day, one_day = np.datetime64("2024-01-01"), np.timedelta64(1, "D")
    rows = [
        {"ids": [1, 2, 3], "tags": ["a", ""], "t": np.ones((2, 3)), "s": [[1], [2, 3]], "on": True},
        {"ids": [], "tags": ["a"], "t": np.zeros((1, 2)), "s": [[4]], "day": day, "b": b"\xff"},
        {"long": "é" * 100, "day": day + 2 * one_day, "on": False, "b": b"\xff" * 300_000},
    ]
    schema = {"t": Feature(shape=(None, None), encoding="tensor"), "s": Feature(sequence=True)}
    stats = stats_of(rows, schema=schema)
    ids = stats["ids"]
    assert (ids.nulls, ids.num_values, ids.mean) == (1, 3, 2)
    assert (ids.lengths.min, ids.lengths.max, ids.lengths.mean) == (0, 3, 1.5)
    assert stats["tags"].top == [("a", 2), ("", 1)] and stats["tags"].sizes == (0, 1, 2 / 3)
    assert (stats["t"].mean, stats["t"].lengths.max, stats["t"].nulls) == (0.75, 2, 1)
    assert (stats["s"].max, stats["s"].lengths.max, stats["s"].num_values) == (4, 2, 4)
    assert (stats["day"].mean, stats["day"].std) == (day + one_day, one_day)
    assert stats["on"].top == [(False, 1), (True, 1)] and stats["on"].mean == 0.5
    assert stats["long"].top == [("é" * 60 + "…", 1)]
    assert (stats["b"].distinct, stats["b"].sizes.max) == (2, 300_000)
    assert pickle.loads(pickle.dumps(stats)).to_dict() == stats.to_dict()


def test_views_and_no_records(path):
    tfrio.write({"x": np.arange(10), "name": list("abcdefghij")}, path)
    dataset = tfrio.read(path)
    assert dataset.filter(pc.field("x") > 6).stats()["x"].mean == 8
    nothing = dataset.select([]).stats()
    assert (nothing.num_records, nothing["x"].mean, nothing["name"].distinct) == (0, None, 0)
    assert "A view of" in nothing.compare(dataset.stats()).to_html()


def test_with_no_manifest_late_surprises_are_counted(path):
    early = frame(example(x=ints(1), filler=floats(*range(2000))))
    path.write_bytes(early * 2500 + frame(example(x=ints(2, 3), late=floats(0.5))))
    dataset = tfrio.read(path)
    assert "late" not in dataset.schema
    stats = dataset.stats()
    assert (stats["late"].nulls, stats["x"].lengths.max, stats["x"].max) == (2500, 2, 3)


def test_a_bad_record_is_named(path, monkeypatch):
    shrink(monkeypatch)
    path.write_bytes(frame(example(x=ints(1))) * 500 + frame(b"\xff"))
    dataset = tfrio.read(path, schema={"x": Feature("int64", ())}, columns="x")
    with pytest.raises(tfrio.SchemaError, match="record 500 of"):
        dataset.stats()


def day(seed, rows):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(size=rows),
        "n": np.ma.array(rng.integers(0, 5, rows), mask=rng.random(rows) < 0.3),
        "city": rng.choice([f"c{n}" for n in range(30)], rows),
        "id": [f"{seed}-{n}" for n in range(rows)],
        "ids": [[1] * n for n in rng.integers(1, 9, rows)],
    }


@pytest.mark.parametrize("rows", [30, 300, 5000])
def test_two_samples_of_one_source_have_not_changed(stats_of, rows):
    assert list(stats_of(day(0, rows)).compare(stats_of(day(1, rows)))) == []


def test_changes_come_worst_first(stats_of):
    before, now = day(0, 3000) | {"old": np.arange(3000)}, day(1, 3000) | {"new": np.arange(3000)}
    now["x"] += 1
    now["x"][0] = np.nan
    now["n"].mask[:1000] = True
    now["n"] = now["n"].astype(np.int32)
    now["city"] = np.char.upper(now["city"])
    now["ids"] = [[*row, 1] for row in now["ids"]]
    first, second = stats_of(now), stats_of(before)
    changes = first.compare(second)
    assert [(change.feature, change.kind) for change in changes] == [
        *[("old", "lost"), ("n", "type"), ("new", "gained"), ("city", "drift"), ("x", "drift")],
        *[("n", "nulls"), ("ids", "lengths"), ("x", "nans")],
    ]
    assert changes[4].score == pytest.approx(0.383, abs=0.03)  # of two normal curves, 1 apart
    assert str(changes[1]) == "n: the type changed from int64 to int32"
    assert len(first.compare(second, threshold=0.5)) == len(changes) - 2
    assert json.loads(json.dumps(changes.to_dict()))["changes"][0]["kind"] == "lost"


def test_features_that_change_their_kind_can_be_shown_side_by_side(stats_of):
    kinds = [[1, 2], [0.5, 2], ["a", "b"], np.array([1, 2], "M8[s]"), [[1], []], [None, None]]
    all_stats = [stats_of({"x": values}) for values in kinds]
    for now in all_stats:
        for before in all_stats:
            assert bool(now.compare(before)) == (now is not before)
            assert now.compare(before).to_html().count("<dl>") == 2


def test_text_stays_text(stats_of):
    label = Feature("int64", class_names=[HOSTILE])
    now = stats_of({HOSTILE: [HOSTILE] * 50, "label": [0] * 50}, schema={"label": label})
    changes = now.compare(stats_of({HOSTILE: ["a"] * 50}))
    seen = set()

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.update([tag, *dict(attributes)])

    for page in (now.to_html(), changes.to_html(), now._repr_html_(), changes._repr_html_()):
        Parser().feed(page)
        assert "&lt;script&gt;" in page and "\u202e" not in page and "url(" not in page
    assert not seen & {"script", "src", "href"}
    assert all(line.isprintable() for line in f"{now}\n{changes}".split("\n"))
