"""float64 that float32 would damage is refused, on every path, and ordinary float64 is not."""

import ast
import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import column

import tfrio
from tfrio import Feature, SchemaError

DAMAGED = {
    "timestamps": [1700000001.25, 1700000031.75],
    "ids": [16777217.0, 3.0],
    "negative": [0.5, -(2.0**40) - 1],
    "julian days": [2460310.51, 2460310.55],
    "nanoseconds": [1.7e18, 1.7e18 + 3e10],
    "underflow": [1e-60, 1e-50],
}
ORDINARY = {
    "normal": np.random.default_rng(0).normal(size=50).tolist(),
    "constant": [0.1] * 3,
    "noise round a constant": [0.3, 0.1 + 0.2, 0.3],
    "steps of a grid": np.diff(np.linspace(0, 100, 1001)).tolist(),
    "exact": [2.0**24 + 2, 2.0**24 + 4, 2.0**40],
    "huge": [1e30, 3e25, 1.0],
    "not finite": [np.nan, np.inf, -np.inf, 0.1],
    "julian years": [2460310.51, 2460675.55],
    "latitudes": [47.6062, 47.6162],
}


def with_writer(values, path, **options):
    with tfrio.Writer(path, **options) as writer:
        for value in values:
            writer.write_batch({"t": [value]})


def with_convert(values, path, **options):
    pq.write_table(pa.table({"t": values}), path.parent.parent / "in.parquet")
    tfrio.convert(path.parent.parent / "in.parquet", path, **options)


def with_csv(values, path, **options):
    (path.parent.parent / "in.csv").write_text("t\n" + "".join(f"{v!r}\n" for v in values))
    tfrio.convert(path.parent.parent / "in.csv", path, **options)


def with_groups(values, path, **options):
    pq.write_table(pa.table({"t": values}), path.parent.parent / "in.parquet")
    listing = {"uri": [str(path.parent.parent / "in.parquet")], "g": [0]}
    tfrio.write_groups(listing, path, by="g", series="t", workers=1, **options)


def with_append(values, path, **options):
    tfrio.write({"t": np.zeros(0, "f4")}, path, max_shard_records=99)
    tfrio.write({"t": values}, path, mode="append", **options)


PATHS = {
    "array": lambda v, path, **options: tfrio.write({"t": np.array(v)}, path, **options),
    "pandas": lambda v, path, **options: tfrio.write(pd.DataFrame({"t": v}), path, **options),
    "arrow": lambda v, path, **options: tfrio.write(pa.table({"t": [*v, None]}), path, **options),
    "records": lambda v, path, **options: tfrio.write([{"t": x} for x in v], path, **options),
    "lists": lambda v, path, **options: tfrio.write({"t": [v * 9, [], v]}, path, **options),
    "shards": lambda v, path, **options: tfrio.write({"t": v}, path, shards=2, **options),
    "encode": lambda v, path, **options: tfrio.encode([{"t": x} for x in v], **options),
    "map": lambda v, path, **o: tfrio.write_map(lambda x: {"t": x}, v, path, workers=1, **o),
    "writer": with_writer,
    "convert": with_convert,
    "csv": with_csv,
    "groups": with_groups,
    "append": with_append,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/data.tfrecord"


@pytest.mark.parametrize("name", ["timestamps", "julian days"])
@pytest.mark.parametrize("way", PATHS)
def test_every_path_refuses_until_float32_is_stated(path, way, name):
    with pytest.raises(SchemaError, match=re.escape("schema={'t': 'float32'} accepts")):
        PATHS[way](DAMAGED[name], path)
    assert len(tfrio.read(path)) == 0 if way == "append" else not list(path.parent.glob("data*"))
    PATHS[way](DAMAGED[name], path.with_name("stated.tfrecord"), schema={"t": "float32"})
    if way not in ("append", "encode"):
        PATHS[way](DAMAGED[name], path.with_name("raw.tfrecord"), schema={"t": "raw"})
        assert repr(DAMAGED[name][1]) in repr(column(path.with_name("raw.tfrecord"), "t"))
    PATHS[way](ORDINARY["normal"], path.with_name("ordinary.tfrecord"))


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize("stated", [Feature(), Feature("float64"), Feature(sequence=True)])
def test_damage_is_refused(name, stated):
    with pytest.raises(SchemaError, match="would damage 'a/t'"):
        tfrio.encode([{"a": {"t": DAMAGED[name]}}], schema={"a/t": stated})


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_values_pass_in_silence(path, name):
    tfrio.write({"t": ORDINARY[name]}, path)
    np.testing.assert_array_equal(column(path, "t"), np.float32(ORDINARY[name]))


def test_one_message_settles_every_feature(path):
    rows = 300_000
    late = np.append(np.ones(rows - 1), 2**24 + 1)
    data = {"time": 1.7e9 + np.arange(rows) / 4, "x": np.linspace(0, 1, rows), "late": late}
    data["day"] = np.linspace(2460310.51, 2460310.55, rows)
    with pytest.raises(SchemaError, match="'int64'") as raised:
        tfrio.write(data, path, shards=3)
    schema = ast.literal_eval(re.search(r"schema=(\{.*?\})", str(raised.value))[1])
    assert schema == {"time": "raw", "late": "raw", "day": "raw"}
    tfrio.write(data, path, shards=3, schema=schema)
    back = tfrio.read(path).to_numpy()
    assert all(np.array_equal(back[name], data[name]) for name in schema)


def test_a_gap_in_pandas_ids_is_a_null_once_int64_is_stated(path):
    frame = pd.DataFrame({"id": [123456789, None, 123456790]})
    with pytest.raises(SchemaError, match="123456789.0 would become 123456792.0"):
        tfrio.write(frame, path)
    with pytest.raises(SchemaError, match="row 1: strict=True, but the value is null"):
        tfrio.write(frame, path, schema={"id": "int64"}, strict=True)
    tfrio.write(frame, path, schema={"id": "int64"})
    assert column(path) == [123456789, None, 123456790]


@pytest.mark.parametrize("large", [2**24 + 1, 2**60 + 1])
@pytest.mark.parametrize("order", [1, -1])
def test_integers_among_floats_are_not_changed(path, large, order):
    with pytest.raises(SchemaError, match=str(large)):
        with_writer([large, 0.5][::order], path)
    with pytest.raises(SchemaError, match=str(large)):
        tfrio.encode({"t": [large, 0.5][::order]})
    with pytest.raises(SchemaError, match=str(large)):
        tfrio.encode([{"t": [large, 0.5][::order]}])


def test_the_verdict_is_the_rules_however_the_input_is_cut():
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(150):
        centre = rng.choice([1e-44, 0.1, -300, 2460310.5, 2.0**24, 1e20])
        values = centre * (1 + 10 ** rng.uniform(-9, -3) * rng.integers(-3, 4, 12) / 3)
        pieces = np.split(values, np.unique(rng.integers(1, 12, rng.integers(0, 12))))
        pieces[0] = pieces[0].astype(rng.choice(["f4", "f8"]))
        values = np.concatenate(pieces).astype("f8")
        errors, size = abs(values - values.astype("f4")), abs(values)
        expected = errors[(size >= 2**24) & (size <= 2**53)].any()
        expected |= errors.max() > 0.01 * np.ptp(values) > 0
        try:
            tfrio.encode([tfrio.Batch({"t": piece}) for piece in pieces], workers=1)
        except SchemaError:
            assert expected, values
        else:
            assert not expected, values
        verdicts.add(bool(expected))
    assert verdicts == {False, True}


def test_a_stream_is_refused_long_before_its_end(path):
    def batches():
        yield from [tfrio.Batch({"t": 1.7e9 + np.arange(600.0)})] * 50
        raise AssertionError("the whole stream was read")

    with pytest.raises(SchemaError, match="would damage 't'"):
        tfrio.write(batches(), path)


def test_an_open_file_gets_nothing():
    file = io.BytesIO()
    with pytest.raises(SchemaError, match="would damage 't'"):
        tfrio.write({"t": DAMAGED["julian days"]}, file)
    assert file.getvalue() == b""


def test_a_resumed_write_remembers_the_range(path):
    def batches(stop=None):
        for number, day in enumerate([2460310.51, 2460675.55, 2460675.51, 2460675.52]):
            if number == stop:
                raise OSError("the source went away")
            yield tfrio.Batch({"t": [day]})

    with pytest.raises(OSError, match="went away"):
        tfrio.write(batches(2), path, max_shard_records=1)
    assert tfrio.write(batches(), path, max_shard_records=1, mode="resume").num_records == 4


@pytest.mark.framework
def test_dask_partitions_are_judged_together(path):
    import dask.dataframe as dd

    def frame(*days):
        return dd.from_pandas(pd.DataFrame({"t": days}), npartitions=2)

    with pytest.raises(SchemaError, match="would damage 't'"):
        tfrio.write(frame(2460310.51, 2460310.51, 2460310.55, 2460310.55), path)
    tfrio.write(frame(2460310.51, 2460310.55, 2460675.51, 2460675.55), path)


IDS = [1234567890123456789, 8765432109876543210, 5550001112223334445]


@pytest.mark.parametrize(
    "given",
    [
        lambda frame: frame,
        lambda frame: frame.dropna(),
        lambda frame: {"id": frame["id"].to_numpy()},
        lambda frame: frame.to_dict("records"),
        lambda frame: [tfrio.Batch({"id": np.array([value])}) for value in frame["id"]],
    ],
)
def test_64_bit_ids_with_a_gap_are_refused(path, given):
    frame = pd.DataFrame({"id": [*IDS, None]})
    with pytest.raises(SchemaError, match="would damage 'id'"):
        tfrio.write(given(frame), path)
    tfrio.write(given(frame), path, schema={"id": "float32"})


@pytest.mark.parametrize("values", [[1e17, 3e18], [1.234567891234e17, 6.02214076e23], [0.5, 1e30]])
def test_huge_floats_with_a_gap_are_no_ids(path, values):
    tfrio.write(pd.DataFrame({"x": [*values, None]}), path)
    assert column(path, "x")[:2] == np.float32(values).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("pieces", [1, 2, 4])
def test_an_append_to_raw_floats_is_judged_as_a_whole(path, dtype, pieces):
    def append(values):
        batches = [tfrio.Batch({"x": part}) for part in np.split(np.array(values), pieces)]
        tfrio.write(batches, path, mode="append")

    tfrio.write({"x": np.ones(1, dtype)}, path, schema={"x": "raw"}, mode="append")
    append([1.00000001, 1.00000002, 5.0, 9.0])
    with pytest.raises(SchemaError, match=f"stored as {dtype}.*widen the set"):
        append([1.00000001, 1.00000001, 1.00000002, 1.00000002])
    assert column(path, "x") == [1, 1, 1, 5, 9]


def test_an_integer_that_a_raw_set_cannot_hold_names_the_rewrite(path):
    tfrio.write({"x": np.ones(1, "u1")}, path, schema={"x": "raw"}, mode="append")
    with pytest.raises(SchemaError, match="first widen the set"):
        tfrio.write({"x": [300]}, path, mode="append")


def with_days(days):
    """Return rows of two ordinary numbers and a Julian day."""
    return np.column_stack([np.random.default_rng(0).normal(size=(len(days), 2)), days])


FORMS = {
    "array": lambda rows: {"x": rows},
    "transposed": lambda rows: {"x": np.asfortranarray(rows)},
    "records": lambda rows: [{"x": row} for row in rows.tolist()],
    "one record": lambda rows: [{"x": rows}],
    "lengths vary": lambda rows: {"x": [rows[:1], None, rows[1:]]},
    "batches": lambda rows: [tfrio.Batch({"x": row[None]}) for row in rows],
    "arrow": lambda rows: pa.table({"x": pa.array([*rows, None], pa.list_(pa.float64(), 3))}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_column_of_an_array_is_judged_by_its_own_range(path, form):
    data = FORMS[form](with_days([np.nan, *DAMAGED["julian days"], np.inf]))
    message = r"damage 'x' \(those in column 2 lie between 2460310.51 and 2460310.55"
    with pytest.raises(SchemaError, match=message):
        tfrio.write(data, path)
    with pytest.raises(SchemaError, match=message):
        tfrio.encode(data)
    tfrio.write(data, path, schema={"x": "float32"})
    for days in [2460310.51, 2460675.55, 2460310.55], [2460310.51] * 3, [0.3, 0.1 + 0.2, 0.3]:
        tfrio.write(FORMS[form](with_days(days)), path, mode="overwrite")
        tfrio.encode(FORMS[form](with_days(days)))


def test_the_verdict_on_columns_is_the_rules_however_the_input_is_cut():
    rng, verdicts = np.random.default_rng(1), set()
    for _ in range(100):
        centres, ranges = rng.choice([0, 1e-60, 0.1, -300], 3), 10 ** rng.uniform(-6.5, -2, 3)
        values = centres * (1 + ranges * rng.integers(-3, 4, (6, 4, 3)))
        values[..., 0] = rng.normal(size=(6, 4))
        values = values[:, :2]  # the rows lie apart
        errors, spreads = abs(values - values.astype("f4")).max((0, 1)), np.ptp(values, (0, 1))
        expected = ((errors > 0.01 * spreads) & (spreads > 1e-30)).any()
        pieces = np.split(values, np.unique(rng.integers(1, 6, rng.integers(0, 6))))
        for data in {"x": values}, [tfrio.Batch({"x": piece}) for piece in pieces]:
            try:
                tfrio.encode(data)
            except SchemaError:
                assert expected, values
            else:
                assert not expected, values
        verdicts.add(bool(expected))
    assert verdicts == {False, True}


def test_lists_that_differ_in_length_and_long_signals_have_no_columns():
    rows = with_days(DAMAGED["julian days"]).tolist()
    assert len(tfrio.encode([tfrio.Batch({"x": [row]}) for row in [*rows, [0.5]]])) == 3
    assert len(tfrio.encode({"x": np.tile(rows, 400)})) == 2


def test_a_resumed_write_remembers_each_column(path):
    def batches(stop=None):
        for number, row in enumerate(with_days([2460310.51] * 2 + [2460310.55] * 2)):
            if number == stop:
                raise OSError("the source went away")
            yield tfrio.Batch({"x": row[None]})

    with pytest.raises(OSError, match="went away"):
        tfrio.write(batches(3), path, max_shard_records=1)
    with pytest.raises(SchemaError, match="column 2 lie between 2460310.51 and 2460310.55"):
        tfrio.write(batches(), path, max_shard_records=1, mode="resume")
