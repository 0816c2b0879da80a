"""Reading a file on many threads gives the records, steps and errors of reading it on one."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import example, frame, shrink, strings

import tfrio
from tfrio._core.ranges import LARGE_VALUE_BYTES
from tfrio.parallel import Workers
from tfrio.reading.orders import cells, order_v1

sizes = st.lists(st.sampled_from([0, 1, 7, 8, 30, 200, 900]), min_size=5, max_size=40)


def data_file(folder, payloads):
    (folder / "data.tfrecord").write_bytes(frame(*payloads))
    return tfrio.read(folder / "data.tfrecord")._reader.files[0]


def offsets(blocks):
    return [(block.starts + block.offset).tolist() for block in blocks]


@settings(max_examples=150)
@given(sizes, st.integers(16, 400))
def test_steps_and_cells_are_those_of_the_scanner(tmp_path_factory, lengths, step):
    inner = frame(b"a", b"bc") * 30  # so that a search may find a header inside a payload
    file = data_file(tmp_path_factory.mktemp("steps"), [inner[:n] for n in [900, *lengths]])
    with pytest.MonkeyPatch.context() as patch, Workers(3) as workers:
        shrink(patch)
        steps = order_v1.in_steps(file.parallel_blocks(workers), step)
        assert [sum(offsets(blocks), []) for blocks in steps] == offsets(file.blocks(step))  # noqa: RUF017
        file = data_file(tmp_path_factory.mktemp("cells"), [b"\1" * n for n in lengths])
        for low in range(step, file.size, step):
            high = min(low + step, file.size)
            assert offsets(cells.read(file, low, high, 0)) == offsets(
                cells._scan(file, low, high, 0, search=True)
            )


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
    assert LARGE_VALUE_BYTES < 40_000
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
