"""The index of a DataFrame."""

import pandas as pd
import pytest
from support import column

import tfrio

DAYS = pd.date_range("2026-01-01", periods=3)


@pytest.mark.parametrize("index", [DAYS, DAYS.tz_localize("UTC"), ["a", "b", "c"], [0.5, 1.5, 2.5]])
def test_an_unnamed_index_that_holds_data_is_a_feature(path, index):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=index)
    assert list(tfrio.write(frame, path).schema) == ["index", "x"]
    assert tfrio.read(path).to_pandas()["index"].tolist() == list(index)
    expected = tfrio.encode({"x": [1, 2, 3]})
    assert tfrio.encode(frame, columns="x") == expected
    assert tfrio.encode(frame, schema={"x": "int64"}, strict=True) == expected
    assert tfrio.encode(frame, schema={"x": "int64"}, strict=True, transform=abs) == expected
    assert tfrio.encode(frame.rename_axis("t"), schema={"x": "int64"}, strict=True) == expected
    assert tfrio.encode(frame, rename={"index": "t"}) == tfrio.encode(frame.rename_axis("t"))


def test_which_levels_are_written(path):
    def names(frame):
        return list(tfrio.write(frame, path, mode="overwrite").schema)

    frame = pd.DataFrame({"x": [1, 2, 3]})
    assert names(frame[frame.x > 1]) == names(frame.sample(3, random_state=0)) == ["x"]
    assert names(pd.concat({"a": frame, "b": frame})) == ["level_0", "x"]
    assert names(pd.DataFrame({"index": [1]}, index=["a"])) == ["level_0", "index"]


def test_a_function_still_finds_the_index_in_its_place(path):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=DAYS)
    result = tfrio.write(frame, path, transform=lambda df: (df * 2).assign(day=df.index.day))
    assert (list(result.schema), column(path, "day")) == (["index", "x", "day"], [1, 2, 3])
