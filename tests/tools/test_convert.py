import datetime
import io
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import gzipped

import tfrio
from tfrio import Feature, SchemaError
from tfrio.formats import npy, parquet


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def converted(inputs, **options):
    result = tfrio.convert(inputs, "out/data.tfrecord", mode="overwrite", **options)
    table = tfrio.read("out/data.tfrecord").to_arrow()
    assert result.num_records == len(table)
    return table.to_pydict()


def test_csv_as_a_spreadsheet_saves_it():
    text = "Report\r\n\r\n zip ; price;day\r\n007; 1,5 ;13.04.2024\r\n;;\r\n010;N/A;01.05.2024\r\n"
    put("T.CSV.GZ", gzipped(text.encode("utf-16")))
    with (
        pytest.warns(UserWarning, match="line 5: rows of empty cells"),
        pytest.warns(UserWarning, match="1 of 'N/A' in 'price'"),
    ):
        found = converted("T.CSV.GZ")
    assert found == {
        "zip": ["007", "010"],
        "price": [1.5, None],
        "day": [datetime.date(2024, 4, 13), datetime.date(2024, 5, 1)],
    }


def test_later_files_widen_and_add_columns():
    put("p2.csv", "a,b\n1,1\n")
    put("p10.csv", "b,a,c\nx,2.5,true\n")
    assert converted("p*.csv") == {"a": [1, 2.5], "b": ["1", "x"], "c": [None, True]}


def test_an_ambiguous_date_stops_before_anything_is_written():
    put("t.csv", "n,day\n1,03/04/2024\n")
    with pytest.raises(SchemaError, match="line 2.*--date-order"):
        converted("t.csv")
    assert not Path("out").exists()
    assert converted("t.csv", columns="n") == {"n": [1]}
    day = converted("t.csv", csv=tfrio.CsvOptions(date_order="dmy"))["day"]
    assert day == [datetime.date(2024, 4, 3)]


def test_stated_types_reach_the_text_reader():
    put("t.csv", "id,x\n007,0.1\n")
    schema = {"id": "int32", "x": Feature("float64", encoding="raw")}
    assert converted("t.csv", schema=schema) == {"id": [7], "x": [0.1]}


def test_a_header_alone_gives_no_records():
    put("t.csv", "a,b\n")
    assert converted("t.csv") == {"a": [], "b": []}


def test_json_lines_with_nested_columns():
    put("t.jsonl", '{"u": {"id": 1, "n": "a"}, "v": [1]}\n{"v": []}\n{"v": null, "w": 1}\n')
    assert converted("t.jsonl", columns=["v", "u/id"]) == {
        "v": [[1], [], None],
        "u/id": [1, None, None],
    }
    with pytest.raises(SchemaError, match="'x', which the data does not have; it has 'u'"):
        converted("t.jsonl", columns=["x"])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npy", "npz", "tfrecord"])
def test_the_format_is_told_by_content_in_files_and_pipes(kind):
    buffer = io.BytesIO()
    {
        "csv": lambda: buffer.write(b"data\n1\n2\n"),
        "jsonl": lambda: buffer.write(gzipped(b'{"data":1}\n{"data":2}\n')),
        "parquet": lambda: pq.write_table(pa.table({"data": [1, 2]}), buffer),
        "npy": lambda: np.save(buffer, [1, 2]),
        "npz": lambda: np.savez(buffer, data=[1, 2]),
        "tfrecord": lambda: tfrio.write({"data": [1, 2]}, buffer, compression="zlib"),
    }[kind]()
    put("data", buffer.getvalue())
    assert converted("data") == converted(io.BytesIO(buffer.getvalue())) == {"data": [1, 2]}


def test_parquet_schemas_are_widened():
    first = {"a": pa.array([1], pa.int8()), "b": [7], "c": pa.array(["x"]).dictionary_encode()}
    pq.write_table(pa.table(first), "1.parquet")
    pq.write_table(pa.table({"a": [2.5], "b": ["z"], "c": ["y"], "d": [[1, 2]]}), "2.PARQUET")
    assert converted(["1.parquet", "2.PARQUET"]) == {
        "a": [1, 2.5],
        "b": ["7", "z"],
        "c": ["x", "y"],
        "d": [None, [1, 2]],
    }
    pq.write_table(pa.table({"d": ["text"]}), "3.parquet")
    with pytest.raises(SchemaError, match="'d' is string in .*3.parquet"):
        converted(["2.PARQUET", "3.parquet"])


@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
@pytest.mark.parametrize("workers", [1, 3])
def test_parquet_gives_the_bytes_of_write(monkeypatch, whole_bytes, workers):
    monkeypatch.setattr("tfrio.writing.sources.threads.LIGHT_BYTES", 0)
    monkeypatch.setattr(parquet, "_WHOLE_BYTES", whole_bytes)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 4000)
    table = pa.table({"n": range(3000), "s": [{"v": [n] * (n % 3)} for n in range(3000)]})
    pq.write_table(table, "t.parquet", row_group_size=700)
    ours = tfrio.convert("t.parquet", "a.tfrecord", shards=4, workers=workers)
    direct = tfrio.write(table, "b.tfrecord", shards=4)
    assert [Path(f).read_bytes() for f in ours.files] == [
        Path(f).read_bytes() for f in direct.files
    ]


def test_a_cut_parquet_file_is_named():
    pq.write_table(pa.table({"n": range(100)}), "t.parquet")
    put("t.parquet", Path("t.parquet").read_bytes()[:-9])
    with pytest.raises(SchemaError, match="t.parquet cannot be read as Parquet"):
        converted("t.parquet")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_slices_of_an_array(monkeypatch, order, name):
    monkeypatch.setattr(npy, "_BLOCK_BYTES", 200)
    array = np.arange(250, dtype=">i4").reshape(50, 5).copy(order)
    np.save(name, array) if name == "a.npy" else np.savez_compressed(name, array)
    got = converted(name, slices={"X": slice(0, 3), "y": -1}, shards=3)
    assert got == {"X": array[:, :3].tolist(), "y": array[:, 4].tolist()}
    with pytest.raises(SchemaError, match="outside the 5 columns"):
        converted(name, slices={"X": slice(0, 6)})


def test_npy_files_are_features_and_numbered_ones_follow_each_other():
    for name, values in {"X-2": [[1, 2]], "X-10": [[3, 4]], "y-2": [5], "y-10": [6]}.items():
        np.save(name, values)
    assert converted("*.npy", columns=["X", "y"]) == {"X": [[1, 2], [3, 4]], "y": [5, 6]}
    np.save("rows", np.array([(1, "é")], [("n", "i2"), ("s", "U2")]))
    assert converted("rows.npy") == {"n": [1], "s": ["é"]}


def test_bad_arrays_are_refused():
    np.save("objects", np.array([{}], object))
    with pytest.raises(SchemaError, match="pickled"):
        converted("objects.npy")
    with open("twice.npy", "wb") as file:
        np.save(file, [1])
        np.save(file, [2])
    with pytest.raises(SchemaError, match="several arrays"):
        converted("twice.npy")
    np.savez("sets", train=[1, 2], test=[3])
    with pytest.raises(SchemaError, match="one number of rows"):
        converted("sets.npz")
    assert converted("sets.npz", columns="test") == {"test": [3]}


def test_class_folders():
    paths = [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(12)]
    paths.append("dog/old/_DSC.png")
    for path in [*paths, "cat/.DS_Store", "README"]:
        put(f"pets/{path}", b"\xff\0" + path.encode())
    Path("pets/cow").mkdir()
    got = converted("pets")
    assert sorted(got["path"]) == sorted(paths) and got["label"] != sorted(got["label"])
    assert got["data"] == [b"\xff\0" + path.encode() for path in got["path"]]
    assert set(zip(got["class_name"], got["label"])) == {("cat", 0), ("dog", 2)}
    assert converted("pets", workers=1) == got != converted("pets", seed=1)
    assert converted("pets", shuffle=False)["path"] == paths
    (skip,) = tfrio.convert("pets", "pets.tfrecord").skipped
    assert skip.item.endswith("README")


def test_partitions_are_not_taken_for_classes():
    put("table/year=2024/part.csv", "a\n1\n")
    with pytest.raises(tfrio.TfrioError, match="not classes"):
        converted("table")
    assert converted("table/year=2024") == {"a": [1]}


RICH_SCHEMA = {
    "raw": "raw",
    "complex": "raw",
    "loose": "tensor",
    "steps": Feature(sequence=True),
}


def write_rich(path, **options):
    columns = {
        "id": np.arange(3, dtype=np.uint8),
        "raw": np.full((3, 2, 2), 0.1),
        "complex": np.array([1j, 2, 3]),
        "loose": [np.ones((1, 2), "i2"), np.ones((2, 1), "i2"), np.ones((3, 3), "i2")],
        "steps": [[[1], [2, 3]], [], None],
        "list": [["a"], [], None],
        "when": pa.array([1, None, 3], pa.timestamp("ms", "Europe/Paris")),
    }
    return tfrio.write(columns, path, schema=RICH_SCHEMA, **options)


@pytest.mark.parametrize("decodes", [False, True])
def test_resharding_keeps_payloads_and_schema(decodes):
    schema = write_rich("in.tfrecord").schema
    options = {"columns": list(schema)} if decodes else {}
    result = tfrio.convert("in.tfrecord", "out.tfrecord.gz", shards=2, **options)
    before, after = tfrio.read("in.tfrecord"), tfrio.read("out.tfrecord.gz")
    assert list(after.serialized()) == list(before.serialized())
    assert (len(result.files), after.compression, after.schema) == (2, "GZIP", schema)


def test_records_are_decoded_for_options_that_need_values():
    write_rich("in.tfrecord")
    got = converted("in.tfrecord", columns=["raw"], sidecar="id")
    assert got == {"raw": [[[0.1, 0.1]] * 2] * 3}
    assert pq.read_table("out/sidecar/data.parquet").to_pydict() == {"id": [0, 1, 2]}
    assert converted("in.tfrecord", transform=lambda b: {"raw": b["raw"][:, 0, 0]}) == {
        "raw": [0.1] * 3
    }
    assert converted("in.tfrecord", columns="id", schema={"id": "raw"}) == {"id": [0, 1, 2]}
    assert tfrio.read("out/data.tfrecord").schema["id"] == Feature("uint8", (), encoding="raw")


def test_merging_takes_any_payloads_and_mixed_kinds():
    tfrio.write([b"not an Example", b""], "a.tfrecord", manifest=False)
    tfrio.convert(["a.tfrecord", "a.tfrecord"], "b.tfrecord", shards=3)
    assert list(tfrio.read("b.tfrecord").serialized()) == [b"not an Example", b""] * 2
    tfrio.write({"x": [1]}, "int.tfrecord")
    tfrio.write({"x": [0.5]}, "float.tfrecord")
    assert converted(["int.tfrecord", "float.tfrecord"]) == {"x": [1, 0.5]}


def test_an_input_is_never_replaced():
    files = tfrio.write({"n": range(4)}, "d.tfrecord", shards=2).files
    Path("link.parquet").symlink_to(files[0])
    for source, output in [
        ("d.tfrecord", "d.tfrecord"),
        (files[0], "d.tfrecord"),
        ("link.parquet", files[0]),
        ("d.tfrecord", "link.parquet"),
    ]:
        with pytest.raises(ValueError, match="is an input"):
            tfrio.convert(source, output, mode="overwrite")
    assert tfrio.read("d.tfrecord").to_numpy()["n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["t*.csv", "t*.parquet", "t*.npz", "t*.tfrecord", "classes"])
def test_resume_gives_the_bytes_of_one_run(name, monkeypatch):
    for part in range(3):
        values = list(range(10 * part, 10 * part + 10))
        put(f"t{part}.csv", "label\n" + "\n".join(map(str, values)))
        pq.write_table(pa.table({"label": values}), f"t{part}.parquet")
        np.savez(f"t{part}", label=values)
        tfrio.write({"label": values}, f"t{part}.tfrecord")
        for value in values:
            put(f"classes/{value:02}/file", "x")
    limit, seen = 20, []

    def fragile(column):
        seen.extend(np.asarray(column).tolist())
        if max(seen) >= limit:
            raise RuntimeError("stopped")
        return column

    options = {"shards": 4, "workers": 1, "transform": {"label": fragile}, "shuffle": False}
    with pytest.raises(RuntimeError):
        tfrio.convert(name, "out/a.tfrecord", **options)
    limit = 100
    seen.clear()
    resumed = tfrio.convert(name, "out/a.tfrecord", mode="resume", **options)
    assert min(seen) >= 14
    whole = tfrio.convert(name, "out/b.tfrecord", **options)
    assert [Path(f).read_bytes() for f in resumed.files] == [
        Path(f).read_bytes() for f in whole.files
    ]


def test_resume_refuses_a_changed_input():
    put("t.csv", "a\n1\n")
    tfrio.convert("t.csv", "t.tfrecord")
    put("t.csv", "a\n22\n")
    with pytest.raises(tfrio.TfrioError, match="input files"):
        tfrio.convert("t.csv", "t.tfrecord", mode="resume")


def test_urls_and_splits():
    root, memory = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    memory.pipe(f"{root}/t.csv", b"k,n\n" + b"".join(b"%d,%d\n" % (n % 9, n) for n in range(90)))
    split = tfrio.Split({"a": 0.5, "b": 0.5}, by="k")
    tfrio.convert(f"{root}/*.csv", root + "/{split}/d.tfrecord", split=split)
    tfrio.convert(f"{root}/*/d.tfrecord", f"{root}/all/d.parquet")
    tfrio.convert(f"{root}/all", f"{root}/again.tfrecord")
    assert sorted(tfrio.read(f"{root}/again.tfrecord").to_numpy()["n"]) == list(range(90))
    keys = [set(tfrio.read(f"{root}/{name}").to_numpy()["k"]) for name in "ab"]
    assert all(keys) and not keys[0] & keys[1]
    with pytest.raises(ValueError, match="is an input"):
        tfrio.convert(f"{root}/a", f"{root}/a/d.tfrecord", mode="overwrite")
    memory.rm(root, recursive=True)


@pytest.mark.parametrize(
    ("inputs", "output", "options", "error", "message"),
    [
        ("t.csv", "u.csv", {}, ValueError, "one side must be TFRecord"),
        ("t.tfrecord", "u.npy", {}, ValueError, "cannot write"),
        ("t.csv", "u.tfrecord", {"slices": {"x": 0}}, ValueError, "does not apply"),
        ("t.tfrecord", "u.csv", {"shards": 2}, ValueError, "does not apply"),
        ("t.tfrecord", "u.csv", {"mode": "resume"}, ValueError, "does not apply"),
        ("t.tfrecord", "u.csv.bz2", {}, ValueError, "compression"),
        (["t.csv", "t.tfrecord"], "u.tfrecord", {}, tfrio.TfrioError, "one format"),
        (["t.csv", "typo"], "u.tfrecord", {}, FileNotFoundError, "typo"),
        ("none*.csv", "u.tfrecord", {}, FileNotFoundError, "no files match"),
        ("t.csv", "t.tfrecord", {}, FileExistsError, "overwrite"),
        ("t.tfrecord", "t.csv", {}, FileExistsError, "overwrite"),
        ("t.bin", "u.tfrecord", {}, SchemaError, "is not CSV"),
    ],
)
def test_refusals(inputs, output, options, error, message):
    put("t.csv", "a\n1\n")
    put("t.bin", b"\x89PNG\0\0\0\x01")
    tfrio.write({"a": [1]}, "t.tfrecord")
    with pytest.raises(error, match=message):
        tfrio.convert(inputs, output, **options)
    assert not list(Path().glob("u*"))


def test_a_mistyped_name_in_the_schema_is_refused_beside_columns():
    put("t.csv", "a,b\n1,2\n")
    with pytest.raises(SchemaError, match="'aa'"):
        converted("t.csv", columns=["a"], schema={"aa": "raw"})
    assert converted("t.csv", columns=["a"], schema={"b": "int8"}) == {"a": [1]}
