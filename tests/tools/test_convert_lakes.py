"""Converting a folder of Hive folders."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrio

ROWS = [
    {"id": n, "day": datetime.date(2026, 1, 1 + n // 3), "place": ["a/b", "FR", None][n % 3]}
    for n in range(6)
]


@pytest.fixture
def lake(tmp_path):
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path / "lake", ["day", "place"])
    (tmp_path / "lake" / "_SUCCESS").touch()
    return tmp_path / "lake"


def rows(path):
    return sorted(tfrio.read(path).to_arrow().to_pylist(), key=lambda row: row["id"])


@pytest.mark.parametrize("options", [{}, {"input_format": "parquet"}])
def test_partitioned_parquet_gets_its_columns_back(lake, path, options):
    tfrio.convert(f"{lake}/", path, **options)
    assert rows(path) == ROWS


def test_only_folders_below_the_given_one_count(lake, path):
    tfrio.convert(lake / "day=2026-01-02", path)
    assert rows(path) == [{"id": row["id"], "place": row["place"]} for row in ROWS[3:]]


def test_from_one_lake_to_another_and_back_to_a_table(lake, tmp_path):
    tfrio.convert(lake, tmp_path / "records" / "data.tfrecord", partition_by="place")
    tfrio.convert(tmp_path / "records", tmp_path / "all.parquet")
    assert pq.read_table(tmp_path / "all.parquet").sort_by("id").to_pylist() == ROWS


def test_records_that_lack_the_column_are_converted_with_it(tmp_path):
    for n in range(2):
        tfrio.write({"id": [n]}, tmp_path / "in" / f"k={n}" / "part.tfrecord", manifest=False)
    for name in ("all.tfrecord", "all.parquet"):
        tfrio.convert(tmp_path / "in", tmp_path / name)
    expected = [{"id": 0, "k": 0}, {"id": 1, "k": 1}]
    assert rows(tmp_path / "all.tfrecord") == expected
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == expected
