"""What Dask would otherwise write wrongly."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import column

import tfrio
from tfrio import SchemaError

pytestmark = pytest.mark.framework


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.mark.parametrize("values", [[[1, 2], np.arange(3)], [{"a": 1}, None], [7, None]])
def test_objects_that_dask_turned_into_text(path, values):
    table = pd.DataFrame({"ids": pd.Series(values, dtype=object), "title": ["[draft] one", "[1]"]})
    frame = dd.from_pandas(table, 1)
    with pytest.raises(SchemaError, match=r"'ids'.*convert-string.*schema=\{'ids': 'string'\}"):
        tfrio.write(frame, path)
    assert tfrio.write(frame, path, columns="title").num_records == 2
    assert tfrio.write(frame, path, schema={"ids": "string"}, mode="overwrite").num_records == 2


def test_lists_that_a_function_made(path):
    def make():
        return dd.from_map(lambda n: pd.DataFrame({"ids": [[n, 2], []]}), range(2))

    with pytest.raises(SchemaError, match="'ids'.*convert-string"):
        tfrio.write(make(), path)
    with dask.config.set({"dataframe.convert-string": False}):
        frame = make()
    tfrio.write(frame, path)
    assert column(path, "ids") == [[0, 2], [], [1, 2], []]


def test_a_transform_that_depends_on_its_partition(path):
    table, centred = pd.DataFrame({"x": np.arange(40.0)}), {"x": lambda s: s - s.mean()}
    with pytest.raises(SchemaError, match="another value"):
        tfrio.write(dd.from_pandas(table, 2), path, transform=centred)
    tfrio.write(dd.from_pandas(table, 1), path, transform=centred)
    assert column(path, "x")[0] == -19.5


def test_an_unnamed_index_of_dates(path):
    table = pd.DataFrame({"x": range(4)}, index=pd.date_range("2026-01-01", periods=4))
    assert list(tfrio.write(dd.from_pandas(table, 2), path).schema) == ["index", "x"]


def test_resume_with_other_values(path):
    def frame(ids):
        return dd.from_pandas(pd.DataFrame({"id": ids}), 4)

    def fails_last(values):
        calls.append(1)
        return values if len(calls) < 18 else 1 / 0

    calls, ids = [], np.arange(40)
    with pytest.raises(ZeroDivisionError, match="finished shards"):
        tfrio.write(frame(ids), path, transform={"id": fails_last})
    options = {"transform": {"id": abs}, "mode": "resume"}
    for which in "interrupted", "finished":
        with pytest.raises(SchemaError, match=f"{which} write.*other values"):
            tfrio.write(frame(ids + 1), path, **options)
        assert tfrio.write(frame(ids) + 0, path, **options).already_done == (which == "finished")
    assert tfrio.write(frame(ids), path, **options).already_done
    assert column(path) == ids.tolist()


def test_resume_with_other_arrays(path):
    tfrio.write({"id": da.arange(10, chunks=5)}, path)
    assert tfrio.write({"id": da.arange(10, chunks=5)}, path, mode="resume").already_done
    with pytest.raises(SchemaError, match="other values"):
        tfrio.write({"id": da.arange(10, chunks=5) * 2}, path, mode="resume")
