import datetime as dt
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import column, gzipped, plain, run_python, snapshot

import tfrio
from tfrio import SchemaError


def listing(folder, files, **columns):
    uris = [folder / f"{number}.csv" for number in range(len(files))]
    for uri, content in zip(uris, files):
        if content is not None:
            uri.write_bytes(content.encode() if isinstance(content, str) else content)
    return {"uri": uris, "g": list(range(len(files))), **columns}


def records(table, path, series="v", **options):
    result = tfrio.write_groups(
        table, path, **{"by": "g", "series": series, "mode": "overwrite", **options}
    )
    return [plain(record) for record in tfrio.read(result.files)]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_groups_are_padded_and_flattened(tmp_path, path, executor):
    pq.write_table(pa.table({"b": [70], "a": pa.array([7], "i2")}), tmp_path / "3.csv")
    files = [
        "d,a,b\nx,1,10\ny,2,20\n",
        "a,b\n3,30\n",
        gzipped(b"b,a\n40,4\n50,5\n60,6\n"),
        None,
        "a,b\n",
    ]
    table = listing(
        tmp_path, files, g=["z", "m", "z", "m", "m"], crop=["oat", "rye", "oat", "rye", "rye"]
    )
    assert records(
        table, path, ["a", "b"], context=["crop"], count="npx", executor=executor, workers=2
    ) == [
        {
            "g": "z",
            "crop": "oat",
            "a": [1, 2, 0, 4, 5, 6],
            "b": [10, 20, 0, 40, 50, 60],
            "npx": 2,
            "lengths": [2, 3],
        },
        {"g": "m", "crop": "rye", "a": [3, 7, 0], "b": [30, 70, 0], "npx": 3, "lengths": [1, 1, 0]},
    ]


def test_keys_and_context(tmp_path, path):
    when = pd.to_datetime(["2024-01-01"] * 3).as_unit("us").tz_localize("Europe/Paris")
    table = pd.DataFrame(listing(tmp_path, ["v\n1\n"] * 3, g=[1, 1, 1], h=when, c=[1, 2, None]))
    (record,) = records(
        table, path, by=["g", "h"], context={"c": "first"}, count=None, lengths=None
    )
    assert record == {"g": 1, "h": dt.datetime(2023, 12, 31, 23), "c": 1, "v": [1, 1, 1]}
    assert "Europe/Paris" in tfrio.read(path).schema["h"].dtype
    assert np.isnan(records(table, path, context={"c": "last"})[0]["c"])
    for options, message in [
        ({"context": ["c"]}, "'c' varies within the group 1.*'first'"),
        ({"by": "c"}, "row 2 of the listing: 'c' is null"),
        ({"by": "nope"}, "by names 'nope'"),
        ({"count": "v"}, "share a name"),
    ]:
        with pytest.raises(SchemaError, match=message):
            records(table, path, **options)


def test_the_listing_may_be_a_file_or_empty(tmp_path, path):
    pd.DataFrame(listing(tmp_path, ["v\n1\n", "v\n2\n"])).to_csv(tmp_path / "list.csv", index=False)
    assert [record["v"] for record in records(tmp_path / "list.csv", path)] == [[1], [2]]
    assert records({"uri": [], "g": []}, tmp_path / "empty") == []


def test_missing_files(tmp_path, path):
    table = listing(tmp_path, ["v\n1\n", None, None], g=[1, 1, 2])
    with pytest.raises(FileNotFoundError, match=r"1\.csv.*on_missing='skip'"):
        records(table, path)
    with pytest.warns(UserWarning, match="2 missing files and 1 groups"):
        result = tfrio.write_groups(table, path, by="g", series="v", on_missing="skip")
    assert [skip.item for skip in result.skipped] == [*map(str, table["uri"][1:]), 2]
    assert plain(tfrio.read(path)[:]) == {"g": [1], "v": [[1]], "num_files": [1], "lengths": [[1]]}
    table["uri"][1].mkdir()
    with pytest.raises(OSError, match=r"1\.csv"):
        records(table, path, on_missing="skip")


@pytest.mark.parametrize("decimal_at", [0, 299])
@pytest.mark.parametrize("prepare", [None, lambda frame: frame])
def test_one_type_whichever_file_comes_first(tmp_path, path, decimal_at, prepare):
    files = ["v,w\n1,1\n2,2\n,\n"] * 300
    files[decimal_at] = "v,w\n0.5,1\n"
    files[1] = "v,w\n1,1\n,2\n3,\n"
    with pytest.warns(UserWarning, match="1 empty cells were stored as NaN") as caught:
        found = records(
            listing(tmp_path, files), path, ["v", "w"], pad_value=-1, prepare=prepare, shards=3
        )
    assert len(caught) == 1
    assert str((found[1]["v"], found[1]["w"])) == "([1.0, nan, 3.0], [1, 2, -1])"
    assert found[decimal_at]["v"] == [0.5]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("w\n1\n", {}, "no column.*'v'|'v'.*'w'"),
        ("v\n1\nabc\n", {}, "line 3.*abc"),
        ("v\n1\nabc\n", {"prepare": lambda frame: frame}, "expected numbers"),
        ("v\n1.5\n", {"schema": {"v": "int64"}}, "1.5"),
        ("v\n1\n300\n", {"schema": {"v": "uint8"}}, "row 1.*300"),
        ('v\n"1,234"\n', {}, "1,234"),
        (b"PAR1 cut short", {}, "Parquet"),
    ],
)
def test_bad_files_are_named(tmp_path, path, content, options, message):
    with pytest.raises(SchemaError, match=message) as caught:
        records(listing(tmp_path, ["v\n1\n", content], g=[0, 0]), path, **options)
    assert "1.csv" in str(caught.value)
    assert not path.exists()


def test_files_as_people_save_them(tmp_path, path):
    files = ["\ufeffv ; w\r\n1,5;2\r\n\r\n".encode("utf-16-le"), "Report\n\nv\tw\n 1.5\t2\n"]
    assert [(r["v"], r["w"]) for r in records(listing(tmp_path, files[:1]), path, ["v", "w"])] == [
        ([1.5], [2])
    ]
    assert [(r["v"], r["w"]) for r in records(listing(tmp_path, files[1:]), path, ["v", "w"])] == [
        ([1.5], [2])
    ]


def test_prepare(tmp_path, path):
    def prepare(frame):
        dtypes.append((str(frame["v"].dtype), frame["day"].dtype.kind))
        return frame.dropna().sort_values("day").assign(double=lambda f: f["v"] * 2)

    dtypes = []
    table = listing(tmp_path, ["day,v\n2024-01-03,1\n2024-01-02,\n2024-01-01,3\n"])
    assert records(table, path, "double", prepare=prepare)[0]["double"] == [6, 2]
    assert dtypes == [("Int64", "M")]
    with pytest.raises(KeyError, match=r"prepare, for .*0\.csv"):
        records(table, path, prepare=lambda frame: frame["nope"])
    with pytest.raises(TypeError, match="must return a DataFrame"):
        records(table, path, prepare=lambda frame: None)


def test_prepare_gets_each_file_as_a_frame_of_its_own(tmp_path, path):
    def prepare(frame):
        assert frame.index.tolist() == list(range(len(frame)))
        frame["v"] += 1
        frame.loc[frame.index[:1], "w"] = 0
        return frame.astype({"v": "float32"}) if len(frame) == 1 else frame

    files = ["v,w\n1,1\n2,2\n", "v,w\n", "v,w\n3,3\n", "v,w\n4,4\n5,5\n", "v,w\n6,6\n7,7\n"]
    found = records(listing(tmp_path, files, g=[0, 0, 0, 1, 1]), path, ["v", "w"], prepare=prepare)
    assert [record["v"] for record in found] == [[2, 3, 0, 0, 4, 0], [5, 6, 7, 8]]
    assert [record["w"] for record in found] == [[0, 2, 0, 0, 0, 0], [0, 5, 0, 7]]


def test_resume_widens_the_shards_that_it_kept(tmp_path):
    files = ["v\n1\n"] * 200 + [None, "v\n0.5\n"]
    options = {"by": "g", "series": "v", "shards": 4, "mode": "resume", "workers": 1}
    with pytest.raises(FileNotFoundError, match="finished shards"):
        tfrio.write_groups(listing(tmp_path, files), tmp_path / "resumed/a", **options)
    files[200] = "v\n2\n"
    for name in ("resumed", "whole"):
        tfrio.write_groups(listing(tmp_path, files), tmp_path / name / "a", **options)
    assert snapshot(tmp_path / "resumed") == snapshot(tmp_path / "whole")
    assert column(tmp_path / "resumed", "v")[-2:] == [[2], [0.5]]


def test_pandas_is_not_needed(tmp_path):
    listing(tmp_path, ["v\n1\n", "v\n2\n"])
    code = """
        import sys, tfrio
        tfrio.write_groups({"uri": ["0.csv", "1.csv"], "g": [0, 0]}, "a", by="g", series="v")
        print(tfrio.read("a")[0]["v"].tolist(), "pandas" in sys.modules)
    """
    assert run_python(tmp_path, code).stdout.strip() == "[1, 2] False"


cells = st.sampled_from(["1", "-20", "0", "", "0.5", "007", " 3"])
lines = st.lists(st.tuples(cells, cells).map(",".join) | st.just(""), max_size=3)
contents = st.builds(
    lambda header, rows, newline, ends: newline.join([header, *rows]) + newline * ends,
    st.sampled_from(["v,w", "v,w", "v,w", "w,v"]),
    lines,
    st.sampled_from(["\n", "\n", "\r\n"]),
    st.booleans(),
)


@given(st.lists(contents, min_size=1, max_size=4))
def test_parsing_files_together_changes_nothing(tmp_path_factory, files):
    def attempt(**options):
        with warnings.catch_warnings(action="ignore"):
            try:
                return str(records(table, folder / "out", ["v", "w"], workers=1, **options))
            except SchemaError as error:
                return str(error)

    folder = tmp_path_factory.mktemp("files")
    table = listing(folder, files, g=[0] * len(files))
    with mock.patch("tfrio.formats.small_files.header_layout", return_value=None):
        alone = attempt(), attempt(prepare=lambda frame: frame[::-1])
    assert (attempt(), attempt(prepare=lambda frame: frame[::-1])) == alone
