"""Features that few records have, and columns whose rows differ wildly in size."""

import random

import numpy as np
import pytest

import tfrio
from tfrio.columns.tables import CHUNK_BYTES, Table

MAKERS = [
    lambda rng: rng.randrange(-5, 10**9),
    lambda rng: rng.choice([1.5, 2.25]),
    lambda rng: "é" * rng.randrange(90),
    lambda rng: [rng.randrange(300) for _ in range(rng.choice([1, 2, 70]))],
    lambda rng: rng.choice([np.int8(3), 7, True]),  # several parts
    lambda rng: np.full((2, 2), rng.random(), np.float32),
]


@pytest.mark.parametrize("seed", range(4))
def test_sparse_records_are_encoded_as_each_would_be_alone(seed):
    rng = random.Random(seed)
    records = [
        {f"f{n}": MAKERS[n % len(MAKERS)](rng) for n in rng.sample(range(120), rng.randrange(5))}
        | {"id": number}
        for number in range(300)
    ]
    alone = [tfrio.encode([record])[0].as_py() for record in records]
    assert tfrio.encode(records).to_pylist() == alone


def test_a_sparse_feature_is_nullable_and_can_be_a_partition(tmp_path):
    records = [{"id": n} | ({"rare": "x"} if n == 70 else {}) for n in range(100)]
    assert tfrio.write(records, tmp_path / "a.tfrecord").schema["rare"].nullable
    tfrio.write(records, tmp_path / "lake/a.tfrecord", partition_by="rare")
    assert [record["id"] for record in tfrio.read(tmp_path / "lake/rare=x")] == [70]


def test_an_error_in_a_sparse_feature_names_its_row():
    records = [{"id": n} | ({"rare": 1e300} if n == 70 else {}) for n in range(100)]
    with pytest.raises(tfrio.SchemaError, match="'rare', row 70"):
        tfrio.encode(records)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [b"", v.tobytes()], lambda v: {"a": v}])
def test_chunks_stay_small_in_any_order_of_sizes(wrap):
    large, small = wrap(np.zeros(1 << 20, np.uint8)), wrap(np.zeros(0, np.uint8))
    column = [small] * 50_000 + ([large] * 40 + [small] * 5000) * 2
    for chunk in Table({"x": column}).chunks(0, len(column)):
        assert sum(row is large for row in chunk.column("x")) << 20 <= 2 * CHUNK_BYTES
