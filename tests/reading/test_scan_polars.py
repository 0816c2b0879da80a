"""`scan_polars`, against polars on the same table; and DuckDB, which needs no code of ours."""

# ruff: noqa: SIM300
import datetime

import duckdb
import numpy as np
import polars as pl
import pyarrow.compute as pc
import pytest
from support import example, frame, ints, shrink, strings

import tfrio
from tfrio.reading import in_order

pytestmark = pytest.mark.framework

ID, AGE = pl.col("id"), pl.col("age")
QUERIES = {
    "all": lambda f: f,
    "columns": lambda f: f.select("tags", "id"),
    "count": lambda f: f.select(pl.len()),
    "filter": lambda f: f.filter(AGE > 3).select("name"),
    "count of a filter": lambda f: f.filter(AGE.is_null()).select(pl.len()),
    "conditions": lambda f: f.filter(ID > 5, AGE < 4, pl.col("tags").list.len() == 2),
    "either": lambda f: f.filter((ID < 5) | (pl.col("name") == "n9")),
    "dates": lambda f: f.filter(pl.col("day") > datetime.date(1970, 3, 1)).select("day"),
    "nothing": lambda f: f.filter(ID < 0).select("grid"),
    "constant": lambda f: f.filter(pl.lit(1) == 1),
    "whole column": lambda f: f.filter(ID > ID.mean()),
    "limit": lambda f: f.head(130),
    "no rows": lambda f: f.head(0),
    "limit of a filter": lambda f: f.filter(AGE == 2).head(7).select("id"),
    "filter of a limit": lambda f: f.head(70).filter(AGE == 2).select("id"),
    "slice": lambda f: f.slice(100, 20),
    "tail": lambda f: f.tail(3),
    "top": lambda f: f.sort("id", descending=True).head(3),
    "numbered": lambda f: f.with_row_index().filter(AGE == 1),
    "groups": lambda f: f.group_by("age").agg(ID.sum()).sort("age"),
    "twice": lambda f: f.join(f.filter(ID < 9).select("id"), on="id").sort("id"),
}


@pytest.fixture
def ds(path, monkeypatch):
    monkeypatch.setattr(in_order, "TASK_BYTES", 8000)  # several batches
    n = np.arange(300)
    data = {
        "id": n,
        "age": [None if i % 7 == 0 else i % 5 for i in range(300)],
        "name": [f"n{i}" for i in n],
        "tags": [[1] * (i % 3) for i in n],
        "grid": np.ones((300, 2, 2), "float32"),
        "day": n.astype("datetime64[D]"),
    }
    return tfrio.read(tfrio.write(data, path, shards=3).files, file_column="file")


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_queries_give_what_they_do_on_the_whole_table(ds, engine):
    for view in (ds, ds.filter(pc.field("id") != 9).select(slice(None, None, -2))):
        scan, table = view.scan_polars(), view.to_polars().lazy()
        assert scan.collect_schema() == table.collect_schema()
        for name, query in QUERIES.items():
            ours, theirs = query(scan).collect(engine=engine), query(table).collect()
            assert ours.schema == theirs.schema and ours.equals(theirs), name


def test_only_the_columns_and_records_that_a_query_needs_are_decoded(path):
    path.write_bytes(frame(*(example(id=ints(i), t=strings(b"\xff" * i)) for i in range(3))))
    scan = tfrio.read(path, schema={"t": "string"}).scan_polars()
    assert scan.select("id").collect()["id"].to_list() == [0, 1, 2]
    assert scan.filter(ID == 0, pl.col("t") == "").collect().to_dicts() == [{"id": 0, "t": ""}]
    with pytest.raises(Exception, match="feature 't', record 1 .* not UTF-8"):
        scan.collect()


def test_a_limit_stops_the_reading(path, monkeypatch):
    shrink(monkeypatch)
    files = tfrio.write({"id": np.arange(20_000)}, path, shards=20).files
    scan = tfrio.read(files, workers=1).scan_polars()
    with open(files[-1], "r+b") as file:
        file.write(b"damage")
    assert scan.head(3).collect()["id"].to_list() == [0, 1, 2]
    with pytest.raises(Exception, match="00019-of-00020"):
        scan.collect()


def test_duckdb_queries_a_dataset_again_and_again(ds):
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=offline) as database:
        query = "SELECT count(*), sum(id) FROM ds WHERE age = 2 AND len(tags) > 0"
        ids = [i for i in range(300) if i % 7 and i % 5 == 2 and i % 3]
        for _ in range(2):
            assert database.sql(query).fetchall() == [(len(ids), sum(ids))]
        result = tfrio.write(database.sql("SELECT id FROM ds LIMIT 2"), ds.files[0] + ".copy")
    assert tfrio.read(result.files).to_arrow().to_pydict() == {"id": [0, 1]}
