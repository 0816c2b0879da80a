import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import column, contents, example, ints, python_command, run_python, snapshot

import tfrio
from tfrio.writing.map import shared_memory, worker


def varied():
    def make(item):
        if item % 5 == 0:
            return None
        if item % 5 == 1:
            return {"id": item, "blob": np.full(item * 50, item, "f8")}
        if item % 5 == 2:
            return [{"id": item}, None, {"id": item}]
        if item % 5 == 3:
            return ({"id": item} for _ in range(3))
        return tfrio.Batch({"id": [item] * 4})

    return make


@pytest.mark.parametrize(
    "options", [{}, {"shards": 7}, {"max_shard_bytes": "1MB", "compression": "gzip"}]
)
def test_the_same_bytes_on_any_executor(tmp_path, options):
    def write(name, **how):
        target = tmp_path / name / "a.tfrecord"
        tfrio.write_map(varied(), range(500), target, schema={"blob": "raw"}, **options, **how)
        return snapshot(tmp_path / name)

    expected = write("serial", workers=1)
    assert column(tmp_path / "serial") == [i for i in range(500) for _ in range(i % 5)]
    assert write("process", workers=2) == write("thread", executor="thread", workers=5) == expected
    with ThreadPoolExecutor(3) as threads:
        assert write("own threads", executor=threads) == expected
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert write("own processes", executor=pool) == expected


def test_bytes_an_empty_input_and_a_late_key(path):
    tfrio.write_map(lambda i: example(id=ints(i)), iter(range(50)), path, workers=2)
    assert column(path) == list(range(50))
    assert contents(tfrio.write_map(abs, [], path.parent / "none", shards=2)) == [b"", b""]

    def late(i):
        return {"id": i} if i < 3000 else {"id": i, "v": 0.5 if i == 3000 else 1}

    tfrio.write_map(late, range(9000), path, mode="overwrite", workers=2)
    assert column(path, "v") == [None] * 3000 + [0.5] + [1.0] * 5999


def test_one_slow_item_does_not_let_work_pile_up(path):
    pulled, while_slow = itertools.count(1), []
    taken = [0]

    def items():
        for item in range(3000):
            taken[0] = next(pulled)
            yield item

    def make(item):
        if item == 300:
            time.sleep(0.5)
            while_slow.append(taken[0])
        return {"blob": bytes(100_000)}

    tfrio.write_map(make, items(), path, executor="thread", workers=2, compression="gzip")
    assert (while_slow[0] - 300) * 100_000 < 80 << 20


def test_a_task_stops_early_when_its_records_turn_large(path, monkeypatch):
    monkeypatch.setattr(worker, "MAX_TASK_BYTES", 1 << 20)
    sizes, run = [], worker.run

    def measured(task):
        report = run(task)
        sizes.append(sum(len(piece.framed.data) for piece in report.outcome.pieces))
        return report

    monkeypatch.setattr(worker, "run", measured)
    make = lambda i: {"id": i, "blob": bytes(300_000 * (5000 < i < 5100))}  # noqa: E731
    tfrio.write_map(make, range(9000), path, executor="thread", workers=2, shards=2)
    assert column(path, columns=["id"]) == list(range(9000))
    assert max(sizes) < 3 << 20


def test_large_records_come_through_shared_memory_from_a_warm_pool(tmp_path, monkeypatch):
    shared, get = [], shared_memory.Slot.get
    monkeypatch.setattr(shared_memory.Slot, "get", lambda s, n, f: shared.append(n) or get(s, n, f))
    make = lambda i: {"pid": os.getpid(), "blob": bytes([i]) * 200_000}  # noqa: E731
    first = tfrio.write_map(make, range(100), tmp_path / "a", workers=2)
    assert first.num_bytes <= sum(shared) < first.num_bytes + 100 * 16  # the encoder's slack
    assert [blob[-1] for blob in column(tmp_path / "a", "blob")] == list(range(100))
    children = {child.pid for child in psutil.Process().children()}
    tfrio.write_map(make, range(100), tmp_path / "b", workers=2)
    assert set(column(tmp_path / "b", "pid")) <= children


@pytest.mark.parametrize("memory", ["shared", "a temporary file", "unusable"])
@pytest.mark.parametrize("serialized", [False, True])
def test_records_of_every_size_arrive_whole_however_they_travel(
    tmp_path, monkeypatch, memory, serialized
):
    def make(item):
        # Small ones go by pipe, between large ones that outgrow the slot.
        for size in (10, 5_000_000 * (item % 3), 20, 70_000):
            blob = np.random.default_rng(item).bytes(size)
            yield blob if serialized else tfrio.Batch({"blob": [blob]})

    if memory != "shared":
        (tmp_path / "temporary").mkdir()
        monkeypatch.setattr(shared_memory.tempfile, "tempdir", str(tmp_path / "temporary"))
        monkeypatch.setattr(shared_memory.system, "shared_memory_file", lambda: None)
    if memory == "unusable":
        address = shared_memory.SlotAddress
        monkeypatch.setattr(
            shared_memory.Slot, "address", address("nowhere", 0, True), raising=False
        )
        monkeypatch.setattr(shared_memory.Slot, "__init__", lambda slot: None)
        monkeypatch.setattr(shared_memory.Slot, "close", lambda slot: None)
        monkeypatch.setattr(shared_memory.Slot, "size", 0)
    for workers in (1, 2):
        tfrio.write_map(make, range(20), tmp_path / str(workers), workers=workers)
    assert (tmp_path / "2").read_bytes() == (tmp_path / "1").read_bytes()
    assert not list(tmp_path.glob("temporary/tfrio-*"))


def test_a_slot_that_one_huge_record_grew_is_given_up(path, monkeypatch):
    sizes, take = [], shared_memory.Slots.take

    def measured(self, expected):
        sizes.append(max((slot.size for slot in self._all), default=0))
        return take(self, expected)

    monkeypatch.setattr(shared_memory.Slots, "take", measured)
    make = lambda i: {"b": bytes([i % 256]) * (100_000_000 if i == 20 else 100_000)}  # noqa: E731
    tfrio.write_map(make, range(1500), path, workers=2)
    assert max(sizes) > 100_000_000 > sizes[-1]
    assert [record["b"][-1] for record in tfrio.read(path)] == [i % 256 for i in range(1500)]


def test_many_workers_stay_within_the_descriptor_limit(tmp_path):
    script = """
        import resource, tfrio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        make = lambda i: {"b": bytes([i]) * 2_000_000}
        tfrio.write_map(make, range(100), "a", workers=8)
    """
    run_python(tmp_path, script)
    assert [blob[-1] for blob in column(tmp_path / "a", "b")] == list(range(100))


def test_a_program_that_runs_out_of_descriptors_still_ends(tmp_path):
    script = """
        import os, resource, time, tfrio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        def items():
            yield from range(3)
            while True:
                os.open(os.devnull, os.O_RDONLY)
        tfrio.write_map(lambda i: time.sleep(1000 * i) or 1 / 0, items(), "a", workers=2)
    """
    assert run_python(tmp_path, script, check=False).returncode == 1
    assert not (tmp_path / "a").exists()


def test_mapped_slots_are_not_taken_for_a_leak(path):
    def limit(_):
        from loky import process_executor

        return {"bytes": process_executor._MAX_MEMORY_LEAK_SIZE}

    tfrio.write_map(limit, range(4), path, workers=2)
    assert min(column(path, "bytes")) > 1 << 60
    from loky import process_executor

    assert process_executor._MAX_MEMORY_LEAK_SIZE < 1 << 60  # still its name, and ours is untouched


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("wrap", [lambda b: b, lambda b: b[:2], lambda b: ("name", {"b": b})])
def test_items_that_refill_one_buffer_are_refused(path, workers, wrap):
    def items():
        buffer = np.zeros(100_000)
        for number in range(12):
            buffer[:] = number // 3
            yield wrap(buffer)

    with pytest.raises(ValueError, match=r"item 2 changed .* yield a copy"):
        tfrio.write_map(lambda item: {"x": 1}, items(), path, workers=workers)
    assert not path.exists()


def test_items_may_share_what_does_not_change(path):
    table = np.full(10, np.nan)
    items = ({"table": table, "id": number} for number in range(100))
    tfrio.write_map(lambda item: {"id": item["id"]}, items, path, workers=2)
    assert column(path, "id") == list(range(100))


def test_idle_workers_let_go_of_the_shared_memory(path):
    tfrio.write_map(lambda i: {"blob": bytes(200_000)}, range(100), path, workers=2)

    def mapped():
        found = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):  # one of another test may end now
                found += [m for m in child.memory_maps() if "memfd:tfrio" in m.path]
        return found

    deadline = time.monotonic() + 60
    while mapped() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not mapped()


def test_warm_workers_follow_the_folder_and_the_environment(tmp_path, monkeypatch):
    table = np.arange(100_000)  # large enough to be sent through a file
    make = lambda i: {"s": f"{os.getcwd()} {os.environ['WORD']} {table[-1]}"}  # noqa: E731
    for word in ("one", "two"):
        (tmp_path / word).mkdir()
        monkeypatch.chdir(tmp_path / word)
        monkeypatch.setenv("WORD", word)
        tfrio.write_map(make, range(4), "a", workers=2)
        assert set(column("a", "s")) == {f"{os.getcwd()} {word} 99999"}


def test_one_call_does_not_move_the_workers_of_the_next(tmp_path):
    def wander(_):
        os.chdir(tmp_path)
        os.environ["WANDERED"] = "yes"
        time.sleep(0.01)
        return []

    tfrio.write_map(wander, range(20), tmp_path / "a", workers=2)
    look = lambda _: {"s": f"{os.getcwd()} {os.environ.get('WANDERED')}"}  # noqa: E731
    tfrio.write_map(look, range(20), tmp_path / "b", workers=2)
    assert set(column(tmp_path / "b", "s")) == {f"{os.getcwd()} None"}


def test_workers_draw_different_numbers(tmp_path):
    (tmp_path / "seeded.py").write_text(
        "import numpy\nnumpy.random.seed(0)\ndraw = lambda: numpy.random.randint(2**62)"
    )
    code = """
        import time, numpy, tfrio, seeded
        rng = numpy.random.default_rng(0)
        def make(item):
            time.sleep(0.02)
            return {"global": seeded.draw(), "captured": rng.integers(2**62)}
        tfrio.write_map(make, range(60), "a", workers=2)
    """
    run_python(tmp_path, code)
    assert [len(set(column(tmp_path / "a", name))) for name in ("global", "captured")] == [60, 60]


@pytest.mark.parametrize(
    "how", [{"workers": 1}, {"workers": 2}, {"workers": 2, "executor": "thread"}]
)
def test_an_exception_comes_with_its_traceback_and_item(path, how):
    def make(item):
        return {"id": 1 // (item != "file-37")}

    with pytest.raises(ZeroDivisionError, match="item 37, 'file-37'") as caught:
        tfrio.write_map(make, [f"file-{i}" for i in range(100)], path, **how)
    assert "1 // (item" in "".join(traceback.format_exception(caught.value))
    assert os.listdir(path.parent) == []


def test_awkward_failures(path):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def odd(item):
        raise Odd("this", "that")

    def leave(item):
        raise SystemExit(0)

    lock = threading.Lock()
    for make, error, message in [
        (odd, tfrio.TfrioError, "Odd: this and that"),
        (leave, tfrio.TfrioError, "sys.exit"),
        (lambda i: {"v": lock.locked()}, TypeError, "executor='thread'"),
        (lambda i: {"v": object() if i == 7 else 1}, tfrio.SchemaError, r"'v', row 7 \(item 7"),
        (lambda i: 5 if i == 7 else None, TypeError, "(?s)type int.*item 7"),
    ]:
        with pytest.raises(error, match=message):
            tfrio.write_map(make, range(20), path, workers=2)
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_skipped_items_are_left_out_whole_and_listed(path, workers):
    def make(item):
        yield {"id": item}
        yield tfrio.Batch({"id": [item]})
        if item % 10 == 3:
            raise ValueError(f"bad {item}")

    with pytest.warns(UserWarning, match="3 items were skipped") as caught:
        result = tfrio.write_map(make, range(30), path, on_error="skip", workers=workers)
    assert len(caught) == 1
    assert result.skipped == [(i, f"ValueError: bad {i}") for i in (3, 13, 23)]
    assert column(path) == [i for i in range(30) if i % 10 != 3 for _ in range(2)]


def test_a_killed_worker_is_an_error_and_the_next_call_works(path):
    def make(item):
        if item == 50:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"id": item}

    with pytest.raises(tfrio.TfrioError, match="a worker died"):
        tfrio.write_map(make, range(100), path, workers=2, on_error="skip")
    assert os.listdir(path.parent) == []
    assert tfrio.write_map(make, range(50), path, workers=2).num_records == 50


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_its_parent(tmp_path, number):
    code = """
        import signal, time, tfrio
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def make(item):
            print(flush=True)
            time.sleep(200)
        tfrio.write_map(make, range(9), "a.tfrecord", workers=2)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(python_command(tmp_path, code), cwd=tmp_path, **pipes) as parent:
        parent.stdout.readline(), parent.stdout.readline()
        parent.send_signal(number)
        parent.communicate(timeout=100)  # which waits for everyone who holds the pipe
    assert not (tmp_path / "a.tfrecord").exists()


def test_a_wrong_length_is_refused(path):
    class Liar(list):
        def __len__(self):
            return 10

    for count in (9, 11):
        with pytest.raises(ValueError, match="said that it had 10"):
            tfrio.write_map(lambda i: {"id": i}, Liar(range(count)), path, shards=2, workers=1)
        with pytest.raises(ValueError, match="said that it had 10"):
            tfrio.write(Liar({"id": i} for i in range(count)), path, shards=2)


@pytest.mark.parametrize("wrap", [str, str.encode, lambda url: {"url": url}])
def test_a_long_signed_url_is_not_shown(path, wrap):
    item = wrap(f"https://127.0.0.1/a?policy={'p' * 3000}&signature=secret")
    with pytest.raises(ZeroDivisionError) as caught:
        tfrio.write_map(lambda _: 1 / 0, [item], path, workers=1)
    assert "127.0.0.1/a" in caught.value.__notes__[0]
    assert "secret" not in caught.value.__notes__[0]
