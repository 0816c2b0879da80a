"""The Spark data source, in one real local session."""

import datetime
import decimal
import gc
import gzip
import os
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import servers
from pyspark import SparkContext, TaskContext
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import SparkSession, types
from pyspark.sql import functions as F
from support import column, example, frame, ints, run_python, snapshot, strings

import tfrio
from tfrio.columns.tables import spark_arrow_schema
from tfrio.spark import options
from tfrio.spark import source as spark_source
from tfrio.spark import writer as spark_writer
from tfrio.spark.writer import Writer

pytestmark = pytest.mark.framework
# pyspark leaves its sockets for the garbage collector to close.
pytestmark = [pytestmark, pytest.mark.filterwarnings("ignore::ResourceWarning")]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.driver.bindAddress": servers.HOST,
        "spark.driver.host": servers.HOST,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.session.timeZone": "Asia/Tokyo",
        "spark.sql.execution.arrow.pyspark.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    # Spark puts a zip of its sources first on the path, which each new worker would compile.
    python = tmp_path_factory.mktemp("bin") / "python"
    path = shlex.quote(os.environ.get("PYTHONPATH", ""))
    python.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", str(python))
        # Two cores, and two attempts at each task.
        session = SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    tfrio.register_spark(session)
    yield session
    with warnings.catch_warnings(action="ignore"):
        session.stop()
        gateway, SparkContext._gateway, SparkContext._jvm = SparkContext._gateway, None, None
        gateway.shutdown()
        gateway.proc.stdin.close()  # upon which the JVM exits
        gateway.proc.wait()
        del session, gateway
        gc.collect()


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out")


def writer(frame):
    return frame.write.format("tfrio")


def load(spark, path, **given):
    return spark.read.format("tfrio").options(**given).load(path)


def ids(frame):
    return frame.toArrow()["id"].to_pylist()


def data_files(folder):
    """It does not look in `_tfrio`, where the killed tasks of a failed job may still be busy."""
    found = [*Path(folder).glob("*.tfrecord*"), *Path(folder).glob("*=*/*")]
    return sorted(file.relative_to(folder).as_posix() for file in found)


def leftovers(folder):
    return [name for name in snapshot(folder) if "_tfrio/" in name and name.count("/") > 1]


def test_each_partition_becomes_a_shard_that_tensorflow_reads(spark, out):
    import tensorflow as tf

    rows = spark.range(0, 1000, 1, 3).withColumn("name", F.concat(F.lit("n"), "id"))
    writer(rows).save(out)
    assert data_files(out) == [f"part-0000{n}-of-00003.tfrecord" for n in range(3)]
    assert tfrio.verify(out).ok and not leftovers(out)
    records = tf.data.TFRecordDataset(tfrio.read(out).files).batch(1000)
    parsed = tf.io.parse_example(next(iter(records)), tfrio.read(out).schema.tf_features())
    assert parsed["id"].numpy().tolist() == list(range(1000))
    assert parsed["name"][999] == b"n999"


EVERY_TYPE = """
    select id, id % 2 = 0 flag, cast(id as tinyint) tiny, if(id = 1, null, cast(id as int)) gaps,
        cast(id / 4 as float) part, concat('é', id) text, encode(string(id), 'utf-8') data,
        date_add(date'2020-02-28', int(id)) day, timestamp'2020-01-01 00:00:01.5Z' instant,
        timestamp_ntz'2020-01-01 12:00:00' clock, make_dt_interval(int(id)) span,
        if(id = 2, null, slice(array(1L, 2L, 3L), 1, int(id))) list,
        if(id = 3, null, named_struct('a', id, 'b', named_struct('c', 'x'))) struct,
        slice(array(named_struct('n', id, 't', 'y')), 1, int(id)) structs, map('k', id) map
    from range(0, 4, 1, 6)
"""


def test_every_type_comes_back(spark, out):
    rows = spark.sql(EVERY_TYPE)
    writer(rows).save(out)
    assert len(data_files(out)) == 4  # and none for the two empty partitions
    back = load(spark, out)
    plain = rows.columns[:12]
    assert back.select(plain).dtypes == rows.select(plain).dtypes
    assert back.select(plain).collect() == rows.select(plain).collect()
    assert back.columns[12:] == [
        "struct/a",
        "struct/b/c",
        "structs/n",
        "structs/t",
        "map/key",
        "map/value",
    ]
    nested = spark.read.format("tfrio").schema(rows.schema).load(out)
    assert nested.collect() == rows.collect()


def test_write_still_makes_one_file_on_the_driver_with_the_same_records(spark, out, path):
    rows = spark.sql(EVERY_TYPE).drop("instant")  # which pyspark cannot put in an Arrow stream
    assert tfrio.write(rows, path).files == [str(path)]
    writer(rows).save(out)
    assert list(tfrio.read(path).serialized()) == list(tfrio.read(out).serialized())


def test_the_four_save_modes(spark, out):
    writer(spark.range(0, 6, 1, 3)).mode("ignore").save(out)
    before = snapshot(out)
    for again in writer(spark.range(1)), writer(spark.range(1)).mode("errorifexists"):
        with pytest.raises(Exception, match="FileExistsError.*already exists"):
            again.save(out)
    spark.range(1).write.save(out, "tfrio", mode="ignore")
    assert snapshot(out) == before
    writer(spark.range(6, 9)).mode("append").save(out)
    assert column(out) == list(range(9))
    assert all(snapshot(out)[name] == before[name] for name in before if "_tfrio/" not in name)
    writer(spark.range(20, 22, 1, 1)).mode("Overwrite").save(out)
    assert (column(out), len(data_files(out)), leftovers(out)) == ([20, 21], 1, [])


def test_an_append_goes_to_a_set_of_write_and_happens_once_for_its_id(spark, path):
    tfrio.write({"id": [0.5]}, path, shards=1)
    for _ in range(2):
        writer(spark.range(1, 3)).mode("append").option("append_id", "today").save(str(path))
    assert column(path) == [0.5, 1, 2]


def test_other_records_in_the_folder_are_neither_removed_nor_mixed_in(spark, out):
    tfrio.write({"id": [7]}, f"{out}/older.tfrecord")
    before = snapshot(out)
    with pytest.raises(Exception, match="already holds records.*older.tfrecord"):
        writer(spark.range(3)).mode("overwrite").save(out)
    writer(spark.range(3)).mode("ignore").save(out)
    assert snapshot(out) == before


def test_other_formats_and_a_second_save_are_not_affected(spark, out):
    tfrio.register_spark(spark)
    same = spark.range(2).withColumn("k", F.lit(1)).write.partitionBy("k")
    same.format("tfrio").save(out)
    with pytest.raises(Exception, match="FileExistsError"):
        same.save(out)
    with pytest.raises(Exception, match="PATH_ALREADY_EXISTS"):
        same.format("json").save(out)
    same.save(f"{out}2")
    assert os.path.isdir(f"{out}2/k=1")


def test_compression_and_shard_sizes(spark, out):
    rows = spark.range(0, 100, 1, 2)
    writer(rows).option("maxRecordsPerFile", 20).save(f"{out}/a.tfrecord.gz")
    files = tfrio.read(f"{out}/a.tfrecord.gz").files
    assert [len(tfrio.read(file)) for file in files] == [20, 20, 10] * 2
    writer(rows).save(f"file:{out}/b", compression="gzip", max_shard_bytes="1KB")
    sizes = [len(gzip.decompress(Path(file).read_bytes())) for file in tfrio.read(f"{out}/b").files]
    assert len(sizes) == 4 and max(sizes) <= 1000
    writer(rows).save(f"{out}/c_{{shard}}.tfrecord", shards=5, compression="none")
    assert column(f"{out}/c_3.tfrecord") == list(range(60, 80))
    assert ids(load(spark, [f"{out}/a.tfrecord.gz", f"file:{out}/b"])) == list(range(100)) * 2


def test_partitions_are_hive_folders(spark, out):
    rows = spark.sql(
        "select id, element_at(array('a/b', 'c', null), int(id % 3) + 1) k from range(9)"
    )
    writer(rows).partitionBy("k").save(out)
    folders = {name.split("/")[0] for name in data_files(out)}
    assert folders == {"k=a%2Fb", "k=c", "k=__HIVE_DEFAULT_PARTITION__"}
    assert sorted(load(spark, out).collect()) == rows.collect()
    rows.where("k = 'c'").write.save(out, "tfrio", "overwrite", ["k"])
    assert column(out) == [1, 4, 7]


def test_the_options_of_write(spark, out, tmp_path):
    tfrio.StringLookup(vocabulary=["w1", "w0"]).save(tmp_path / "words.json")
    rows = spark.sql("select id, concat('w', id % 2) word, id / 3 x, 1.5 d from range(40)")
    given = {
        "transform": {"word": str(tmp_path / "words.json")},
        "rename": {"x": "exact"},
        "schema": '{"exact": "raw", "d": "string"}',
        "split": {"train": 0.5, "test": 0.5},
        "split_by": "id",
    }
    writer(rows).options(**given).save(f"{out}/{{split}}")
    split = tfrio.Split(given["split"], by="id")
    tfrio.write({"id": np.arange(40)}, tmp_path / "{split}.tfrecord", split=split)
    test = tfrio.read(f"{out}/test").to_arrow().to_pydict()
    assert test["id"] == column(tmp_path / "test.tfrecord")
    assert test["exact"] == [n / 3 for n in test["id"]]
    assert (test["word"], set(test["d"])) == ([2 - n % 2 for n in test["id"]], {"1.5"})


def test_a_frame_with_no_rows_keeps_its_schema(spark, out):
    writer(spark.sql("select id, array('a') texts from range(5) where id < 0")).save(out)
    back = load(spark, out)
    assert (back.dtypes, back.count()) == ([("id", "bigint"), ("texts", "array<string>")], 0)


def test_ml_vectors(spark, out):
    dense, sparse = Vectors.dense(1, 0, 3), Vectors.sparse(3, {1: 5.0})
    schema = types.StructType().add("v", VectorUDT()).add("vs", types.ArrayType(VectorUDT()))
    values = [
        (dense, [sparse, dense]),
        (None, []),
        (sparse, None),
        (Vectors.sparse(3, {}), [dense]),
    ]
    rows = spark.createDataFrame(values, schema)
    writer(rows).save(out)
    assert tfrio.read(out).schema["v"] == tfrio.Feature("float32", (3,))
    assert column(out, "v") == [[1, 0, 3], [None] * 3, [0, 5, 0], [0, 0, 0]]
    assert spark.read.format("tfrio").schema(schema).load(out).collect() == rows.collect()
    writer(rows.select("v")).mode("overwrite").save(out, vectors="sparse")
    assert tfrio.read(out).to_arrow().to_pydict() == {
        "v/size": [3, None, 3, 3],
        "v/indices": [[0, 1, 2], None, [1], []],
        "v/values": [[1, 0, 3], None, [5], []],
    }
    back = spark.read.format("tfrio").schema(schema[:1]).load(out)
    assert back.collect() == rows.select("v").collect()


def test_long_sparse_vectors_are_made_dense_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(spark_writer, "VECTOR_VALUES", 2000)
    schema = types.StructType().add("v", VectorUDT())
    values = [{"v": {"type": 0, "size": 1000, "indices": [n], "values": [1.0]}} for n in range(5)]
    batch = pa.RecordBatch.from_pylist(values, spark_arrow_schema(schema))
    tables = list(spark_writer.tables_of(iter([batch]), schema, dense=True))
    assert list(map(len, tables)) == [2, 2, 1]
    assert pa.concat_tables(tables)["v"].to_pylist() == np.eye(5, 1000).tolist()


def failing(spark, marks, attempts):
    """200,000 rows, whose second partition fails near its end on so many attempts."""

    def batches(given):
        task = TaskContext.get()
        for batch in given:
            if batch["id"][-1].as_py() == 199_999 and task.attemptNumber() < attempts:
                Path(marks, f"attempt{task.attemptNumber()}").touch()
                raise OSError("injected")
            yield batch

    rows = spark.range(0, 200_000, 1, 2).mapInArrow(batches, "id long")
    return rows.withColumn("padding", F.repeat(F.lit("x"), 100))


def test_a_task_that_fails_once_loses_and_doubles_nothing(spark, out, tmp_path):
    writer(failing(spark, str(tmp_path), 1)).option("max_shard_records", 30_000).save(out)
    assert (tmp_path / "attempt0").exists()
    assert column(out, columns="id") == list(range(200_000))
    assert len(data_files(out)) == 8 and not leftovers(out)


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_failed_job_publishes_nothing(spark, out, tmp_path, mode):
    writer(spark.range(3)).save(out)
    before = data_files(out)
    with pytest.raises(Exception, match="injected"):
        writer(failing(spark, str(tmp_path), 2)).mode(mode).save(out, max_shard_records=30_000)
    assert (column(out), data_files(out)) == ([0, 1, 2], before)


@pytest.fixture
def task(monkeypatch):
    """Runs a task here, as Spark does when it starts a second attempt beside a slow one."""

    def run(steps, partition, values):
        context = TaskContext.__new__(TaskContext)
        monkeypatch.setattr(context, "partitionId", lambda: partition, raising=False)
        monkeypatch.setattr(TaskContext, "get", lambda: context)
        return steps.write(iter([pa.record_batch({"id": values})]))

    yield run
    TaskContext._taskContext = None


def new_writer(out, **given):
    return Writer(types.StructType().add("id", "long"), {"path": out, **given}, overwrite=True)


def test_a_task_that_succeeds_twice_counts_once(out, task):
    steps = new_writer(out)
    results = [task(steps, 1, [3, 4]), task(steps, 0, [1, 2]), task(steps, 1, [3, 4])]
    steps.commit(results[1:])
    assert (column(out), leftovers(out)) == ([1, 2, 3, 4], [])


def test_an_abort_leaves_nothing(out, task):
    steps = new_writer(out)
    steps.abort([task(steps, 0, [1]), None])
    assert snapshot(out) == {}


def test_of_two_jobs_at_once_the_earlier_fails_and_leaves_the_later_alone(out, task):
    earlier, later = new_writer(out), new_writer(out)
    first, second = task(earlier, 0, [1]), task(later, 0, [2])
    with pytest.raises(tfrio.TfrioError, match="another write"):
        earlier.commit([first])
    earlier.abort([first])
    later.commit([second])
    assert (column(out), leftovers(out)) == ([2], [])


def test_a_bad_value_names_its_partition_feature_and_row(spark, out):
    rows = spark.sql("select array(if(id = 7, null, id)) x from range(0, 10, 1, 2)")
    with pytest.raises(Exception, match="partition 1: feature 'x', row 2"):
        writer(rows).save(out)
    assert data_files(out) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"header": "true"}, "no option 'header' here; it has append_id, columns"),
        ({"shuffle": "true"}, "no option 'shuffle'"),
        ({"shards": "many"}, "shards must be an integer, not 'many'"),
        ({"strict": "yes"}, "strict must be true or false"),
        ({"rename": "a"}, "rename must be a dict"),
        ({"columns": "[a"}, "columns must be a list of names"),
        ({"storage_options": "{secret"}, "storage_options must be a dict, or JSON of one$"),
        ({"compression": "snappy"}, "compression"),
        ({"vectors": "both"}, "vectors must be one of"),
        ({"split_by": "id"}, "need the option split"),
        ({"path": ""}, "needs a path"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(out, given, message):
    with pytest.raises(ValueError, match=message):
        new_writer(out, **given)
    assert not os.path.exists(out)


def test_lists_of_names_may_be_spelled_in_three_ways():
    for text in "a, b", '["a", "b"]', "['a', 'b']":
        assert options.parse({"Path": "p", "columns": text}, options.READING)["columns"] == [
            "a",
            "b",
        ]


def test_a_large_file_is_read_in_ranges(spark, path):
    tfrio.write({"id": np.arange(30_000), "wide": np.ones((30_000, 300), np.float32)}, path)
    rows = load(spark, str(path), partition_bytes="10MB", columns="id")
    assert rows.columns == ["id"] and ids(rows) == list(range(30_000))
    assert rows.select(F.spark_partition_id()).distinct().count() == 4


def test_types_that_spark_lacks_become_the_nearest_that_hold_them(spark, path):
    columns = {
        "byte": np.array([255], np.uint8),
        "huge": np.array([2**64 - 1], np.uint64),
        "half": np.array([0.5], np.float16),
        "grid": np.arange(4, dtype=np.uint32).reshape(1, 2, 2),
        "when": np.array(["2020-01-01T00:00:01"], "datetime64[ns]"),
        "time": [datetime.time(1, 2)],
        "steps": [[["a"], ["b", "c"]]],
        "free": [np.ones((1, 2))],
    }
    stated = {"huge": "raw", "steps": tfrio.Feature(sequence=True), "free": "tensor"}
    tfrio.write(columns, path, schema=stated)
    assert load(spark, str(path)).first().asDict() == {
        "byte": 255,
        "huge": decimal.Decimal(2**64 - 1),
        "half": 0.5,
        "grid": [[0, 1], [2, 3]],
        "when": datetime.datetime(2020, 1, 1, 0, 0, 1),
        "time": datetime.timedelta(hours=1, minutes=2),
        "steps": [["a"], ["b", "c"]],
        "free": [[1.0, 1.0]],
    }


def test_a_schema_chooses_the_columns_and_states_what_the_first_records_do_not_show(spark, path):
    usual = example(id=ints(1), tags=ints(5), mixed=ints(1))
    last = example(id=ints(2), tags=ints(6, 7), rare=strings(b"x"), mixed=strings(b"not decoded"))
    path.write_bytes(frame(usual) * 20_000 + frame(last))
    reader = spark.read.format("tfrio").schema("rare string, tags array<int>, id int")
    assert tuple(reader.load(str(path)).where("id = 2").first()) == ("x", [6, 7], 2)
    rows = load(spark, str(path), inferSchema=True, columns="id,tags")
    assert rows.where("id = 2").first().tags == [6, 7]


def test_a_value_that_does_not_fit_and_a_damaged_file_are_errors(spark, path):
    tfrio.write({"id": [1, 300]}, path)
    with pytest.raises(Exception, match="feature 'id' cannot be read as Spark's tinyint"):
        spark.read.format("tfrio").schema("id tinyint").load(str(path)).collect()
    content = bytearray(path.read_bytes())
    content[14] ^= 1
    path.write_bytes(content)
    with pytest.raises(Exception, match="CorruptRecordError"):
        load(spark, str(path)).collect()


def test_a_null_is_refused_where_the_schema_allows_none():
    inner = types.StructType().add("a", "long", False).add("b", "long")
    schema = types.StructType().add("s", inner).add("n", "long", False)
    arrays = {"s/a": pa.array([None, 1]), "s/b": pa.array([1, 1]), "n": pa.array([1, None])}
    for field, layout in zip(schema, spark_arrow_schema(schema).types):
        with pytest.raises(tfrio.SchemaError, match="has nulls, and is not nullable"):
            spark_source.as_field(arrays, field, layout)


def test_a_bucket(spark, tmp_path):
    import fsspec

    with servers.s3_server(tmp_path) as port:
        storage = servers.s3_options(port)
        fsspec.filesystem("s3", **storage).call_s3("create_bucket", Bucket="lake")
        for mode, start in ("error", 0), ("append", 5):
            rows = spark.range(start, start + 5)
            writer(rows).mode(mode).save("s3://lake/rows", storage_options=storage)
        assert ids(load(spark, "s3://lake/rows", storage_options=storage)) == list(range(10))


def test_the_library_is_not_needed_until_it_is_used(tmp_path):
    code = """
        import sys
        import tfrio
        tfrio.register_spark
        assert "pyspark" not in sys.modules
        sys.modules["pyspark"] = None
        tfrio.register_spark(None)
    """
    assert "pip install 'tfrio[spark]'" in run_python(tmp_path, code, check=False).stderr


def test_a_dynamic_overwrite_deletes_no_other_partition(spark, out):
    days = spark.range(3).withColumn("day", F.col("id")).coalesce(1)
    one_day = (
        writer(days.limit(1).withColumn("id", F.col("id") + 9)).mode("overwrite").partitionBy("day")
    )
    spark.conf.set("spark.sql.sources.partitionOverwriteMode", "DYNAMIC")
    try:
        writer(days).mode("overwrite").partitionBy("day").save(out)
        one_day.save(out)
        assert column(out, "id") == [9, 1, 2]
        one_day.option("partitionOverwriteMode", "static").save(out)
    finally:
        spark.conf.unset("spark.sql.sources.partitionOverwriteMode")
    assert column(out, "day") == [0]
    writer(days).mode("overwrite").option("replaceWhere", "day >= 0").save(out)
    assert column(out, "id") == [0, 1, 2]


def test_doubles_that_float32_would_damage_are_refused(spark, out):
    times = spark.sql("select explode(array(1700000001.25d, 1700000031.75d)) as t")
    with pytest.raises(Exception, match="schema={'t': 'raw'}"):
        writer(times).save(out)
    writer(times).option("schema", {"t": "raw"}).save(out)
    assert column(out, "t") == [1700000001.25, 1700000031.75]


def test_write_takes_a_frame_with_zoned_timestamps(spark, path):
    tfrio.write(spark.sql("select timestamp'2024-01-02 03:04:05Z' as at"), path)
    assert tfrio.read(path)[0]["at"] == np.datetime64("2024-01-02T03:04:05")


def test_any_message_loads_as_one_binary_column(spark, path):
    tfrio.write([b"\xff one", b"\xff two"], path)
    rows = spark.read.format("tfrio").option("serialized", "proto").load(str(path)).collect()
    assert [bytes(row.proto) for row in rows] == [b"\xff one", b"\xff two"]
