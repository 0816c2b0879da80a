"""`decode` gives the same table with a plan from an earlier call as without one."""

import itertools

import pytest
from support import example, ints, strings

import tfrio
from tfrio.reading.decoding import in_memory

RECORDS = [
    example(a=ints(1)),
    example(a=ints(1, 2)),
    example(a=ints(300, 4)),
    example(a=ints()),
    example(a=strings(b"12")),
    example(a=strings(b"1234")),
    example(b=ints(1)),
    example(a=ints(1), b=ints(2, 3)),
]
SCHEMAS = [
    None,
    {"a": "int8"},
    {"a": tfrio.Feature("int16", encoding="raw")},
    {"a": tfrio.Feature("int64", (), default=5)},
    {"a": tfrio.Feature("int64", (), default=5, class_names=["x", "y"])},
]


def outcome(records, schema):
    try:
        table = tfrio.decode(records, schema=schema)
    except tfrio.SchemaError as error:
        return str(error)
    return table.schema.to_string(truncate_metadata=False), table.to_pylist()


@pytest.mark.parametrize("count", [1, 2])
def test_a_cached_plan_changes_nothing(count):
    calls = list(itertools.product(map(list, itertools.product(RECORDS, repeat=count)), SCHEMAS))
    expected = []
    for call in calls:
        in_memory._PLANS.clear()
        expected.append(outcome(*call))
    assert [outcome(*call) for call in calls * 2] == expected * 2
    assert len(in_memory._PLANS) > 10
