"""A transform whose result depends on where chunks end is refused, and no other is."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import column, snapshot

import tfrio
from tfrio import Batch, SchemaError

ROWS = 600
X = np.random.default_rng(0).standard_normal(ROWS).astype("f4")
FRAME = pd.DataFrame(
    {"x": X, "gaps": np.where(np.arange(ROWS) % 97 == 50, np.nan, X), "s": list("bca") * 200}
)
REFUSAL = "gives a row another value.*whole input first"


def standardized(values):
    return (values - values.mean()) / values.std()


DEPENDENT = {
    "standardize": {"x": standardized},
    "codes": {"s": lambda s: s.astype("category").cat.codes},
    "rank": {"x": lambda s: s.rank()},
    "shift": {"x": lambda s: s.shift()},
    "lead": {"x": lambda s: s.shift(-1)},
    "cumsum": {"x": lambda s: s.cumsum()},
    "clip": {"x": lambda s: s.clip(upper=s.quantile(0.9))},
    "fill with the mean": {"gaps": lambda s: s.fillna(s.mean())},
    "fill forward": {"gaps": lambda s: s.ffill()},
    "a later step": {"x": [abs, standardized]},
    "row numbers": lambda df: df.assign(n=np.arange(len(df))),
    "dummies": lambda df: pd.get_dummies(df[["s"]]),
    "groups": lambda df: df.assign(m=df.groupby("s")["x"].transform("mean")),
    "beside a random column": lambda df, rng: {"a": rng.random(len(df)), "b": df["x"].rank()},
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_it_is_refused_only_if_there_are_several_chunks(path, name):
    with pytest.raises(SchemaError, match=REFUSAL):
        tfrio.write(FRAME, path, transform=DEPENDENT[name], shards=2)
    assert snapshot(path.parent) == {}
    assert tfrio.write(FRAME, path, transform=DEPENDENT[name]).num_records == ROWS
    assert (
        tfrio.write([FRAME], path, transform=DEPENDENT[name], mode="overwrite").num_records == 600
    )


def test_a_table_that_is_cut_for_its_size(path):
    with pytest.raises(SchemaError, match=f"the transform of 'x' {REFUSAL}"):
        tfrio.write({"x": np.arange(400_000.0)}, path, transform={"x": standardized})


def pushed(path, transform):
    with tfrio.Writer(path, transform=transform) as writer:
        writer.write_batch({"x": X})
        writer.write({"x": X[0]})


def from_dataset(path, transform):
    tfrio.write({"x": X}, path.parent / "in/a", shards=2)
    steps = {"x": [lambda array: array.to_numpy(), transform["x"]]}
    tfrio.write(tfrio.read(path.parent / "in/a"), path, transform=steps, shards=2)


WAYS = {
    "batches": lambda p, t: tfrio.write((Batch({"x": x}) for x in (X, X[:1])), p, transform=t),
    "records": lambda p, t: tfrio.write([{"x": x} for x in X], p, transform=t, shards=3),
    "polars": lambda p, t: tfrio.write(pl.DataFrame({"x": X}), p, transform=t, shards=2),
    "writer": pushed,
    "dataset": from_dataset,
    "map": lambda p, t: tfrio.write_map(lambda x: {"x": x}, X, p, transform=t, workers=1),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_writing(path, way):
    with pytest.raises(SchemaError, match=REFUSAL):
        WAYS[way](path, {"x": lambda x: x - x.mean()})
    assert not path.exists()


def test_arrow_nulls_that_are_filled_late(path):
    table = pa.table({"x": [*range(3000), None, *range(99)]})
    with pytest.raises(SchemaError, match=REFUSAL):
        tfrio.write(table, path, transform={"x": pc.fill_null_forward}, shards=2, workers=1)


MATRIX = np.random.default_rng(1).standard_normal((ROWS, 300)).astype("f4")
OWN = np.random.default_rng(2)


def doubled_in_place(values):
    values *= 2
    return values


def needs_many_rows(values):
    assert len(values) > 5
    return values


INDEPENDENT = {
    "product": {"m": lambda m: m @ MATRIX[:50].T},
    "each row by itself": {"m": lambda m: m / np.linalg.norm(m, axis=1, keepdims=True)},
    "noise": {"m": lambda m: m + OWN.random(m.shape, "f4")},
    "rng": {"m": lambda m, rng: m * rng.choice([-1, 1], (len(m), 1))},
    "a coin for the chunk": {"m": lambda m: -m if OWN.random() < 0.3 else m},
    "squeeze": {"m": lambda m: m[:, :1].squeeze()},
    "few rows fail": {"m": needs_many_rows},
    "unmapped": {"s": lambda s: s.map({"b": "bee"})},
    "lists": {"s": lambda s: [[1] * (ord(c) - 97) for c in s]},
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_other_functions_pass(path, name):
    data = {"m": MATRIX, "s": FRAME["s"]}
    result = tfrio.write(data, path, transform=INDEPENDENT[name], shards=6, workers=1)
    assert result.num_records == ROWS


def test_the_extra_calls_leave_the_records_alone(path):
    tfrio.write({"x": X.copy()}, path, transform={"x": doubled_in_place}, shards=2)
    assert column(path, "x") == (2 * X).tolist()
    draw = {"x": lambda x, rng: rng.integers(1000, size=len(x))}
    tfrio.write({"x": X}, path, transform=draw, shards=2, seed=5, mode="overwrite")
    expected = np.random.default_rng([5, 0, 0, 0]).integers(1000, size=300)
    assert column(path, "x")[:300] == expected.tolist()
