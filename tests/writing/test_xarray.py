import numpy as np
import pytest
from support import column

import tfrio

pytestmark = pytest.mark.framework
TIMES = np.arange("2026-01-01", "2026-01-04", dtype="datetime64[D]").astype("datetime64[s]")


@pytest.fixture
def weather():
    import xarray as xr

    variables = {
        "heat": (("time", "site"), np.arange(6).reshape(3, 2)),
        "rain": ("time", [7, 8, 9]),
    }
    return xr.Dataset(variables, {"time": TIMES, "site": ["a", "b"]})


def test_the_first_dimensions_coordinate_is_a_feature(weather, path):
    assert list(tfrio.write(weather, path, shards=2).schema) == ["time", "heat", "rain"]
    assert (column(path, "time"), column(path, "heat")[2]) == (TIMES.tolist(), [4, 5])
    records = tfrio.encode(weather)
    assert tfrio.encode(weather.isel(time=n) for n in range(3)) == records
    strict = {"schema": {"rain": "int64"}, "strict": True}
    assert tfrio.encode(weather[["rain"]], **strict) == tfrio.encode({"rain": [7, 8, 9]})


def test_variables_must_share_their_first_dimension(weather, path):
    weather["depth"] = ("level", [1, 2, 3])  # of the same length, by chance
    with pytest.raises(tfrio.SchemaError, match=r"'depth' has \('level',\).*\['heat', 'rain'\]"):
        tfrio.write(weather, path)
