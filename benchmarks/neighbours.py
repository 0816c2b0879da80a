"""Writing from Hugging Face and from Spark."""

import data
import pyarrow as pa
import pyarrow.parquet as pq
from harness import NAME, Side, row

import tfrio


@row
def hugging_face(bench):
    import datasets

    datasets.disable_progress_bars()
    rows = bench.size(1_000_000, 100)
    columns = data.mixed(rows)
    tokens = columns.pop("tokens").astype("i4")
    columns["tokens"] = pa.ListArray.from_arrays(range(0, tokens.size + 1, 32), tokens.ravel())
    sentences = data.text(1000)[1]
    columns["text"] = pa.array(sentences).take(columns["medium"] % len(sentences))
    datasets.Dataset(pa.table(columns), fingerprint="bench").save_to_disk(bench.folder / "saved")
    dataset = datasets.load_from_disk(bench.folder / "saved")
    written = set()

    def same(_, folder, __):
        if not bench.alone:
            written.add(hash((folder / NAME).read_bytes()))
            assert len(written) == 1

    times = bench.time(
        Side("its Arrow table", lambda f: tfrio.write(dataset.data.table, bench.output(f))),
        Side("tfrio", lambda f: tfrio.write(dataset, bench.output(f))),
        check=same,
    )
    bench.within("Write from Hugging Face", times, "its Arrow table", 1.5)


@row
def spark(bench):
    from pyspark.sql import SparkSession

    table = data.clicks(bench.size(1_000_000, 100))
    half = (len(table) + 1) // 2
    (bench.folder / "clicks").mkdir()
    for number in range(2):
        pq.write_table(table.slice(number * half, half), bench.folder / f"clicks/{number}.parquet")
    # The address and the master, local[2], come from `servers.stay_offline`.
    settings = {"spark.driver.memory": "2g", "spark.ui.showConsoleProgress": "false"}
    session = SparkSession.builder.config(map=settings).getOrCreate()
    # Spark looks for a source in the calling thread's session, and --tenfold has two threads.
    session._jvm.SparkSession.setActiveSession(session._jsparkSession)
    session.sparkContext.setLogLevel("ERROR")
    tfrio.register_spark(session)
    frame = session.read.parquet(str(bench.folder / "clicks"))
    order = [(name, "ascending") for name in table.column_names]
    expected = None if bench.alone else table.sort_by(order)

    def same(name, folder, _):
        found = tfrio.read(folder).to_arrow() if name == "tfrio" else pq.read_table(folder)
        assert found.cast(table.schema).sort_by(order).equals(expected)

    times = bench.time(
        Side("Spark writing Parquet", lambda f: frame.write.parquet(str(f), "append")),
        Side("tfrio", lambda f: frame.write.format("tfrio").save(str(f))),
        check=same,
    )
    session.stop()
    bench.within("Write from Spark", times, "Spark writing Parquet", 2)
