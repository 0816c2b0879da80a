"""Nested Python lists, however empty and uneven, give their values or a `SchemaError`."""

import random

import pytest

import tfrio

SCHEMAS = [
    None,
    {"x": "int64"},
    {"x": tfrio.Feature("int64", (None,), sequence=True)},
    {"x": tfrio.Feature("int64", (None, 2))},
]


def nested(rng, depth):
    if depth == 0:
        return rng.randrange(9)
    return [nested(rng, depth - 1) for _ in range(rng.choice([0, 0, 1, 2]))]


def leaves(value):
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_lists_that_are_empty_at_any_depth(schema):
    rng, written = random.Random(0), 0
    for _ in range(300):
        rows = [{"x": nested(rng, rng.choice([2, 2, 2, 1, 3]))} for _ in range(rng.randint(1, 3))]
        try:
            records = tfrio.encode(rows, schema=schema, workers=1)
        except tfrio.SchemaError:
            continue
        written += 1
        found = tfrio.decode(records, workers=1).to_pylist()
        assert [leaves(row.get("x")) for row in found] == [leaves(row["x"]) for row in rows]
    assert written > 30


def test_a_list_of_empty_lists_does_not_pass_for_a_list_of_numbers():
    with pytest.raises(tfrio.SchemaError, match="different depths"):
        tfrio.encode([{"x": [[1], [[], []]]}])
