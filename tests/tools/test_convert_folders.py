"""What `convert` makes of Hive folders and class folders."""

import datetime
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrio
from tfrio import SchemaError


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), name)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def converted(inputs, **options):
    tfrio.convert(inputs, "out/data.tfrecord", mode="overwrite", **options)
    return tfrio.read("out/data.tfrecord").to_arrow().to_pydict()


def with_warning(call, *args, **options):
    """The result, and the text of the one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = call(*args, **options)
    (warning,) = [w for w in caught if w.category is UserWarning]
    return result, str(warning.message)


@pytest.fixture(params=["parquet", "csv", "jsonl"])
def lake(request):
    def part(folder, **row):
        contents = {
            "parquet": {name: [value] * 2 for name, value in row.items()},
            "csv": ",".join(row) + "\n" + (",".join(map(str, row.values())) + "\n") * 2,
            "jsonl": (str(row).replace("'", '"') + "\n") * 2,
        }
        return put(f"run=7/{folder}/part.{request.param}", contents[request.param])

    return part


def test_hive_folders_that_a_wildcard_matches_are_columns(lake):
    lake("y=1/c=a%2Fb", x=5)
    lake("y=2/c=NA", x=6)
    lake("y=10/c=__HIVE_DEFAULT_PARTITION__", x=7)
    whole = {
        "x": [5, 5, 6, 6, 7, 7],
        "y": [1, 1, 2, 2, 10, 10],
        "c": ["a/b", "a/b", "NA", "NA", None, None],
    }
    assert converted("run=7/*/*/*") == converted("run=7/**/part.*") == whole
    assert converted("run=7/y=2/*/*") == {"x": [6, 6], "c": ["NA", "NA"]}
    assert converted("run=7/*/*/*", columns="y") == {"y": whole["y"]}
    assert converted("run=7/*/*/*", columns=["c", "x"]) == {"c": whole["c"], "x": whole["x"]}
    assert converted("run=7/*/*/*", columns="x") == {"x": whole["x"]}
    assert converted("run=7/*/*/*", schema={"y": "string"})["y"][-1] == "10"
    with pytest.raises(SchemaError, match="c=a%2Fb"):
        converted("run=7/*/*/*", schema={"c": "int64"})


def test_hive_values_are_typed_as_cells_are(lake):
    lake("zip=007/day=2024-04-13/odd=1,234", x=1)
    assert converted("run=7/*/*/*/*") == {
        "x": [1, 1],
        "zip": ["007"] * 2,
        "day": [datetime.date(2024, 4, 13)] * 2,
        "odd": ["1,234"] * 2,
    }


def test_a_files_own_column_comes_before_its_folder(lake):
    lake("y=01", x=5, y=1)
    assert converted("run=7/*/*") == {"x": [5, 5], "y": [1, 1]}
    assert converted("run=7/*/*", columns="y") == {"y": [1, 1]}
    lake("y=2", x=6)
    assert converted("run=7/*/*")["y"] == [1, 1, 2, 2]


def test_hive_folders_that_a_shell_spelled_out_are_columns(lake):
    assert converted([lake("y=1", x=5), lake("y=2", x=6)]) == {"x": [5, 5, 6, 6], "y": [1, 1, 2, 2]}


def test_hive_folders_are_routed_on(lake):
    lake("y=1", x=5)
    lake("y=2", x=6)
    tfrio.convert("run=7/*/*", "t.tfrecord", sidecar="y")
    assert pq.read_table("sidecar")["y"].to_pylist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (["a.jpg", "b.PNG", "c.jpeg"], "notes.txt"),
        (["a.jpg"], "a.xml"),
        (["a.wav", "b.flac"], "README"),
        (["a.txt", "b.TXT"], "cover.jpg"),
        (["101", "102.1"], "index.html"),
        (["a.jpg", "b.jpg"], "empty.jpg"),
    ],
)
def test_odd_files_in_class_folders_are_named(usual, odd):
    for name in usual:
        put(f"pets/cat/{name}", "x")
    assert len(converted("pets")["path"]) == len(usual)
    put(f"pets/dog/{odd}", "" if "empty" in odd else "x")
    found, message = with_warning(converted, "pets")
    assert message.endswith(f"left out: dog/{odd}") and len(found["path"]) == len(usual)
