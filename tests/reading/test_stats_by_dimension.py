"""`stats(by_dimension=)` agrees with NumPy on each position of the last axis."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tfrio
from tfrio.cli.main import main

SHAPES = {
    "vector": (lambda n: (3,), tfrio.Feature("float32", (3,))),
    "matrix": (lambda n: (2, 3), tfrio.Feature("float32", (2, 3), encoding="raw")),
    "steps": (lambda n: (n % 4, 3), tfrio.Feature("float32", (None, 3))),
    "sequence": (lambda n: (1 + n % 4, 3), tfrio.Feature("float32", (3,), sequence=True)),
    "pictures": (
        lambda n: (1 + n % 2, 1 + n % 3, 3),
        tfrio.Feature("float32", (None, None, 3), encoding="tensor"),
    ),
}


def written(path, rows, **options):
    tfrio.write(rows, path / "data.tfrecord", **options)
    return tfrio.read(path / "data.tfrecord")


@pytest.mark.parametrize("kind", SHAPES)
def test_each_position_has_the_figures_of_its_own_values(tmp_path, kind):
    shape, feature = SHAPES[kind]
    rng = np.random.default_rng(0)
    values = [rng.normal([0, 10, 100], [1, 2, 3], shape(n)).astype(np.float32) for n in range(60)]
    rows = [{"n": n, "x": None if n % 10 == 7 else x} for n, x in enumerate(values)]
    stats = written(tmp_path, rows, schema={"x": feature}, shards=2).stats(by_dimension="x")
    flat = np.concatenate([row["x"].reshape(-1, 3) for row in rows if row["x"] is not None])
    assert stats["n"].dimensions is None and stats["x"].num_values == flat.size
    for found, column in zip(stats["x"].dimensions, flat.astype(np.float64).T, strict=True):
        assert (found.count, found.nulls, found.num_values) == (54, 6, len(column))
        assert (found.min, found.max) == (column.min(), column.max())
        assert (found.mean, found.std) == pytest.approx((column.mean(), column.std()))
        assert found.quantiles[0.99] == np.quantile(column, 0.99, method="inverted_cdf")
        assert found.feature.shape == feature.shape[:-1]


def test_a_group_stands_for_its_features_that_have_dimensions(tmp_path):
    rows = [{"arm": {"pose": [n, -n], "names": ["a", str(n % 2)], "on": True}} for n in range(9)]
    shapes = {name: tfrio.Feature(shape=(2,)) for name in ("arm/pose", "arm/names")}
    stats = written(tmp_path, rows, schema=shapes).select(range(5)).stats(by_dimension=["arm"])
    assert [each.mean for each in stats["arm/pose"].dimensions] == [2, -2]
    assert [each.top for each in stats["arm/names"].dimensions] == [
        [("a", 5)],
        [("0", 3), ("1", 2)],
    ]
    assert stats["arm/on"].dimensions is None


def test_a_feature_with_no_fixed_last_axis_is_refused(tmp_path):
    dataset = written(tmp_path, {"n": [1, 2], "ids": [[1], [2, 3]]})
    with pytest.raises(ValueError, match="'n', which is a scalar"):
        dataset.stats(by_dimension="n")
    with pytest.raises(tfrio.SchemaError, match="'ids', whose last axis has no fixed length"):
        dataset.stats(by_dimension="ids")
    with pytest.raises(tfrio.SchemaError, match="by_dimension names 'idz'"):
        dataset.stats(by_dimension="idz")


def test_a_change_that_pooling_hides_is_found_in_the_dimensions(tmp_path):
    values = np.random.default_rng(0).normal([0, 10, 5], 1, (500, 3))
    before = written(tmp_path / "a", {"x": values}).stats(by_dimension="x")
    swapped = written(tmp_path / "b", {"x": values[:, [1, 0, 2]]})
    assert not swapped.stats().compare(before)
    changes = swapped.stats(by_dimension="x").compare(before)
    assert [(each.feature, each.kind) for each in changes] == [("x[0]", "drift"), ("x[1]", "drift")]
    assert "<b>x[2]</b>" in changes.to_html()


def test_the_command_prints_the_dimensions(tmp_path):
    written(tmp_path, {"x": np.array([[1, 10], [3, 30]])})
    command = ["stats", str(tmp_path / "data.tfrecord"), "--by-dimension", "x"]
    lines = CliRunner().invoke(main, command).stdout.splitlines()
    assert [line.split()[:4] for line in lines[-2:]] == [
        ["x[0]", "int64", "0%", "2"],
        ["x[1]", "int64", "0%", "20"],
    ]
    document = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert [each["max"] for each in document["features"]["x"]["dimensions"]] == [3, 30]
