"""Spark Connect, whose sessions, frames and writers are other classes than the classic ones."""

import importlib.util
import socket

import pytest
import servers
from support import column, run_python

pytestmark = pytest.mark.framework


@pytest.mark.skipif(not importlib.util.find_spec("zstandard"), reason="needs pyspark[connect]")
def test_writing_and_reading_through_a_server(tmp_path):
    with socket.socket() as probe:
        probe.bind((servers.HOST, 0))
        port = probe.getsockname()[1]
    code = f"""
        import pytest, tfrio
        from pyspark.sql import SparkSession
        from pyspark.sql.connect.session import SparkSession as Client

        settings = {{
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "{servers.HOST}",
            "spark.connect.grpc.binding.port": "{port}",
            "spark.sql.session.timeZone": "Asia/Tokyo",
        }}
        SparkSession.builder.config(map=settings).getOrCreate()
        spark, out = Client("sc://{servers.HOST}:{port}"), {str(tmp_path / "out")!r}
        tfrio.register_spark(spark)
        rows = spark.range(0, 6, 1, 2).selectExpr("id", "id % 2 odd", "timestamp_seconds(id) at")
        writer = rows.write.format("tfrio").partitionBy("odd")
        writer.save(out)
        with pytest.raises(Exception, match="already exists"):
            writer.save(out)
        writer.mode("append").save(out)
        assert spark.read.format("tfrio").load(out).count() == 12
        tfrio.write(rows, {str(tmp_path / "one.tfrecord")!r})
    """
    run_python(tmp_path, code)
    assert sorted(column(tmp_path / "out/odd=1")) == [1, 1, 3, 3, 5, 5]
    assert column(tmp_path / "one.tfrecord") == list(range(6))
