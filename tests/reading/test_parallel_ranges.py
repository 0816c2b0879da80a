"""Reading a file on many threads gives the records and errors of reading it on one."""

import random

import pytest
from support import example, shrink, strings

import tfrio
from tfrio.parallel import Workers


def test_damage_anywhere_names_its_record_after_the_good_ones(tmp_path, monkeypatch):
    shrink(monkeypatch)
    tfrio.write({"id": range(60)}, tmp_path / "a", manifest=False)
    whole = (tmp_path / "a").read_bytes()
    for offset in range(400, len(whole), 13):
        (tmp_path / "a").write_bytes(whole[:offset] + b"\x55" + whole[offset + 1 :])
        found = []
        with pytest.raises(tfrio.CorruptRecordError) as caught:
            found.extend(tfrio.read(tmp_path / "a", workers=3).serialized())
        assert len(found) == caught.value.record == offset // (len(whole) // 60)


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_large_values_are_whole_and_checked(path, shuffle):
    rng = random.Random(0)
    values = [rng.randbytes(rng.choice([5, 40_000, 300_000])) for _ in range(40)]
    records = [example(a=strings(value), b=strings(value[::-1], b"")) for value in values]
    tfrio.write(records, path, manifest=False)
    found = [
        (a, b.tolist())
        for batch in tfrio.read(path).batches(3, shuffle=shuffle)
        for a, b in zip(batch["a"], batch["b"])
    ]
    assert sorted(found) == sorted((value, [value[::-1], b""]) for value in values)
    content = bytearray(path.read_bytes())
    content[content.rindex(max(values, key=len)) + 200_000] ^= 1
    path.write_bytes(content)
    schema = {"a": tfrio.Feature("bytes", ())}
    with pytest.raises(tfrio.CorruptRecordError, match="checksum"):
        list(iter(tfrio.read(path, schema=schema, columns="a").batches(3, shuffle=shuffle)))


def test_a_block_table_changes_no_order(tmp_path):
    rng = random.Random(0)
    data = {"id": range(6000), "x": [rng.randbytes(rng.randrange(2000)) for _ in range(6000)]}
    tfrio.write(data, tmp_path / "a.gz")

    def orders():
        ds = tfrio.read(tmp_path / "a.gz")
        ways = [{}, {"shuffle": True}, {"rank": 1, "world_size": 3}]
        loaders = [ds.batches(1500, **options) for options in ways]
        return [[(b["id"].tolist(), loader.state_dict()) for b in loader] for loader in loaders]

    expected, (table,) = orders(), (tmp_path / "_tfrio").glob("*.blocks")
    table.write_bytes(table.read_bytes()[:-3] + b"bad")
    assert orders() == expected
    table.unlink()
    assert orders() == expected


@pytest.mark.parametrize(("megabytes", "ahead"), [(1, 6), (9, 3), (40, 2)])
def test_heavy_tasks_are_started_only_to_keep_the_workers_busy(megabytes, ahead):
    numbers = iter(range(100))
    with Workers(2) as workers:
        assert next(workers.map(abs, numbers, lambda _: megabytes << 20)) == 0
    assert next(numbers) == ahead
