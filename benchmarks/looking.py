"""Finding out what a dataset holds."""

import data
from harness import Side, row
from reading import written

import tfrio


@row
def statistics(bench):
    import pyarrow.compute as pc

    table = data.clicks(bench.size(1_000_000))
    path = written(bench, table)

    def check(name, folder, result):
        if name != "tfrio":
            assert result.equals(table)
            return
        for feature, column in zip(table.column_names, table.columns):
            found, distinct = result[feature], pc.count_distinct(column).as_py()
            assert found.nulls == column.null_count
            assert abs(found.distinct - distinct) <= 0.05 * distinct
            if found.sizes is None:
                assert found.max == pc.max(column).as_py()
                assert abs(found.mean - pc.mean(column).as_py()) < 1e-6
            else:
                assert found.top[0][1] == pc.max(column.drop_null().value_counts().field(1)).as_py()

    times = bench.time(
        Side("to_arrow", lambda _: tfrio.read(path).to_arrow()),
        Side("tfrio", lambda _: tfrio.read(path).stats()),
        check=check,
    )
    bench.within("stats of clicks", times, "to_arrow", 4)
