"""No thread, lock or pool outlives its owner: at exit, on a signal or Ctrl-C, or in a fork."""

import os
import signal
import subprocess
import textwrap
import threading
import types

import pytest
from support import column, python_command

import tfrio

SECONDS = int(os.environ.get("TFRIO_HANG_SECONDS", "120"))  # after which a script has hung
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

SETUP = """
import gc, multiprocessing, os, signal, sys, threading, time, warnings
import numpy as np
import tfrio
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

def table(rows):
    return {"id": np.arange(rows), "x": np.ones((rows, 2500), "f4")}

def in_child(function):
    if not (child := os.fork()):
        function()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(folder, code):
    """The script's output. It must end, with all its children, and print no error."""
    command = python_command(folder, SETUP + textwrap.dedent(code))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode, errors) == (0, "")
    return output


@forks
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_called_write_map_exits(tmp_path, method):
    code = f"""
        def work(name):
            tfrio.write_map(lambda i: {{"id": i}}, range(9), name, workers=2)
        if __name__ == "__main__":
            work("parent")
            child = multiprocessing.get_context("{method}").Process(target=work, args=["child"])
            child.start()
            child.join()
            sys.exit(child.exitcode)
    """
    run(tmp_path, code)
    assert column(tmp_path / "child") == list(range(9))


@forks
def test_write_map_in_a_daemonic_process(tmp_path):
    code = """
        def work(name):
            tfrio.write_map(lambda i: {"id": i}, range(9), name, workers=2)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, ["a"])
    """
    run(tmp_path, code)
    assert column(tmp_path / "a") == list(range(9))


@forks
def test_a_forked_child_leaves_the_warm_pool_alone(tmp_path):
    code = """
        def work(name):
            tfrio.write_map(lambda i: {"id": os.getpid()}, range(9), name, workers=2)
        work("a")
        workers = {worker.pid for worker in multiprocessing.active_children()}
        in_child(gc.collect)
        in_child(lambda: work("b"))
        work("c")
        assert {record["id"] for record in tfrio.read("c")} <= workers
    """
    run(tmp_path, code)


SIGNALLED = """
    def signalled(handler):
        def transform(batch):
            if armed:
                armed.clear()
                signal.raise_signal(signal.SIGTERM)
            return batch
        armed = [True]
        writer = tfrio.Writer("a", transform=transform, workers=1)
        signal.signal(signal.SIGTERM, lambda *_: handler(writer))
        writer.write_batch(table(300))
        return writer
"""


@pytest.mark.parametrize("call", ["close()", "write({'id': 1})", "write_batch({'id': [1]})"])
def test_a_signal_handler_is_refused_in_the_middle_of_a_write(tmp_path, call):
    code = f"""
    def handler(writer):
        try:
            writer.{call}
        except tfrio.TfrioError as error:
            print(error)
    signalled(handler).close()
    """
    assert "signal handler; have the handler set a flag" in run(tmp_path, SIGNALLED + code)
    assert column(tmp_path / "a") == list(range(300))


def test_a_signal_handler_may_abort(tmp_path):
    code = """
    before = os.listdir()
    with signalled(tfrio.Writer.abort) as writer:
        assert os.listdir() == before
    assert writer.result is None and os.listdir() == before
    """
    run(tmp_path, SIGNALLED + code)


@forks
def test_an_iterator_in_a_forked_child(tmp_path):
    code = """
        import pyarrow as pa
        ROWS = 4000
        for name in "a", "memory://b/a":
            tfrio.write(table(ROWS), name)
        local, remote = tfrio.read("a", workers=3), tfrio.read("memory://b/a", workers=3)
        ids = lambda batches: (n for batch in batches for n in batch["id"].tolist())
        starts = {
            "prefetch": lambda: ids(local.batches(8)),
            "loader": lambda: ids(local.batches(8, prefetch=0)),
            "records": lambda: (record["id"] for record in local),
            "serialized": lambda: (n for n, _ in enumerate(local.serialized())),
            "arrow": lambda: ids(pa.RecordBatchReader.from_stream(local)),
            "remote": lambda: (record["id"] for record in remote),
        }
        def go_on():
            try:
                assert list(items) == list(range(500, ROWS))
            except tfrio.TfrioError as error:
                assert name in ("prefetch", "remote") and "start a new iterator" in str(error)
            assert list(start()) == list(range(ROWS))
        for name, start in starts.items():
            items = start()
            assert [next(items) for _ in range(500)] == list(range(500))
            for action in go_on, items.close, gc.collect:
                in_child(action)
            assert list(items) == list(range(500, ROWS))
    """
    run(tmp_path, code)


@forks
def test_work_that_was_running_at_the_fork(tmp_path):
    code = """
        from tfrio.parallel import Threads, thread_map
        parent, started, free = os.getpid(), threading.Event(), threading.Event()
        def work(number):
            if number == 1 and os.getpid() == parent:
                started.set()
                free.wait()
            return number
        def numbers():
            yield from range(2)
            started.wait()
            yield from range(2, 20)
        results, threads = thread_map(work, numbers(), 2), Threads(1)
        held = threads.submit(free.wait)
        assert next(results) == 0
        def child():
            assert list(results) == list(range(1, 20))
            assert threads.submit(int, "5").result() == 5
            try:
                held.result()
            except tfrio.TfrioError:
                print("refused")
        in_child(child)
        free.set()
    """
    assert run(tmp_path, code) == "refused\n"


INTERRUPTED = """
    import itertools
    sys.unraisablehook = lambda _: None  # an interrupt in a finalizer is only printed
    WATCHED = ("parallel.py", "threading.py", "concurrent", "loader.py", "writer.py")
    WATCHED += ("passes.py", "streaming.py", "interleave.py", "tasks.py")
    kept = []  # as a notebook keeps its last error, and so every frame

    def interrupt_each_line(call):
        call()
        done = set()
        def trace(frame, event, _):
            place = frame.f_code, frame.f_lineno
            if not any(part in frame.f_code.co_filename for part in WATCHED):
                return None
            if event == "line" and place not in done:
                done.add(place)
                raise KeyboardInterrupt
            return trace
        for count in itertools.count():
            sys.settrace(trace)
            try:
                call()
            except KeyboardInterrupt as error:
                kept.append(error)
            finally:
                sys.settrace(None)
            if len(done) == count:
                break
        assert len(kept) > 50
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                thread.join()
"""


@pytest.mark.parametrize(
    "call",
    [
        "list(tfrio.read('a', workers=2).batches(50))",
        "list(tfrio.read('memory://b/a', workers=2).batches(50, shuffle=True, prefetch=0))",
        "tfrio.write(data, f'out{len(kept)}.gz', workers=2, mode='overwrite', fsync=False)",
    ],
)
def test_ctrl_c_at_any_line_leaves_no_thread(tmp_path, call):
    code = f"""
    data = table(250)
    for name in "a", "memory://b/a":
        tfrio.write(data, name)
    interrupt_each_line(lambda: {call})
    """
    run(tmp_path, INTERRUPTED + code)


def test_ctrl_c_at_any_line_of_a_writer_frees_its_name(tmp_path):
    code = """
    warnings.filterwarnings("ignore", "a tfrio.Writer was never closed")
    def write():
        writer = tfrio.Writer("a.gz", workers=2, mode="overwrite", fsync=False)
        try:
            with writer:
                writer.write({"id": 1})
                writer.write_batch({"id": [2]})
        except KeyboardInterrupt:
            writer.abort()  # the interrupt may have come before the first line of `__exit__`
            raise
    interrupt_each_line(write)
    """
    run(tmp_path, INTERRUPTED + code)
    assert column(tmp_path / "a.gz") == [1, 2]


def test_an_iterator_that_is_kept_holds_no_thread_and_goes_on(path):
    tfrio.write({"id": range(10)}, path)
    before = set(threading.enumerate())
    batches = iter(tfrio.read(path, workers=2).batches(10, epochs=None))
    next(batches)
    while started := set(threading.enumerate()) - before:
        thread = started.pop()
        if thread.is_alive():
            thread.join(SECONDS)
            assert not thread.is_alive()
    assert all(next(batches)["id"].tolist() == list(range(10)) for _ in range(1000))


def test_a_program_ends_while_it_reads_and_may_publish_at_exit(tmp_path):
    code = """
        import atexit
        tfrio.write(table(300), "a")
        kept = iter(tfrio.read("a", workers=2).batches(8, epochs=None))
        next(kept)
        writer = tfrio.Writer("b.gz", workers=2)
        writer.write_batch(table(300))
        atexit.register(writer.close)
    """
    run(tmp_path, code)
    assert len(tfrio.read(tmp_path / "b.gz")) == 300


def test_work_is_done_by_the_caller_when_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr("tfrio.parallel._thread", types.SimpleNamespace(start_new_thread=refuse))
    ids, path = list(range(400_000)), tmp_path / "a.gz"
    tfrio.write({"id": ids}, path, workers=2)
    batches = tfrio.read(path, workers=2).batches(1000, shuffle=True)
    assert sorted(number for batch in batches for number in batch["id"].tolist()) == ids
