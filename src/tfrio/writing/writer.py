"""Write records as a caller pushes them, one at a time or in batches."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, Unpack

from tfrio.columns.tables import Batch, is_table
from tfrio.errors import RowError, TfrioError, warn
from tfrio.formats.source import Block, BlockSource
from tfrio.system import after_fork
from tfrio.writing.destination import OutputPath
from tfrio.writing.job import Job
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.checksums import InputChanged
from tfrio.writing.sources.items import GATHER_BYTES, Gatherer
from tfrio.writing.sources.threads import pushed

_ONE_WRITER = "a file has one writer. To make records in several processes, use tfrio.write_map"


def _note_pid() -> None:
    global _pid
    _pid = os.getpid()


_pid = os.getpid()  # asking for it would take a fifth of the time of `Writer.write`
after_fork(_note_pid)


def _abandon(job: Job, pid: int) -> None:
    if _pid == pid:
        job.fail(None)
        warn("a tfrio.Writer was never closed, so nothing was written; use it in a `with` block")


def _interrupting(name: str) -> TfrioError:
    return TfrioError(
        f"Writer.{name} was called in the middle of another of the writer's calls, as from a "
        "signal handler; have the handler set a flag, and act on that between two writes"
    )


class Writer:
    """Writes records one at a time, or in batches. Threads may share it.

    The output appears when the writer is closed. If its `with` block raises, or one of its calls
    has raised, nothing is published. Records are encoded a megabyte at a time, so an error about
    a value, which names the row, may come from a later call.

    Args:
        path: A path, an fsspec URL or an open binary file.
        **options: Those of `tfrio.write`, with `shards` only under `shuffle`. With
            `mode="resume"`, write all the records again: those that are already in finished shards
            are dropped.
    """

    def __init__(self, path: OutputPath, **options: Unpack[WriteOptions]) -> None:
        source = BlockSource(tuple, fixed_columns=False)
        self._job = Job(path, parse_options(options), source, is_pushed=True)
        # A signal handler runs in the thread that it interrupts, which may hold the lock.
        self._lock = threading.RLock()
        self._in_call: str | None = None
        self._pid = _pid
        self._gatherer = Gatherer(prompt=True, pixels=self._job.plan.pixel_inputs)
        self._collector = self._gatherer.collector  # has room only between calls, while active
        self._failure: BaseException | None = None
        self._closed = False
        # Alive for as long as the job may hold something, such as its lock.
        self._finalizer = weakref.finalize(self, _abandon, self._job, self._pid)
        try:
            self._result = self._job.begin()
            self._active = self._result is None
            if self._active:
                self._pipeline = self._job.new_pass()
            else:
                self._finalizer.detach()
        except BaseException as error:
            self._stop(error)
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a Writer cannot be sent to another process: {_ONE_WRITER}")

    @property
    def result(self) -> WriteResult | None:
        """What was written, once the writer is closed."""
        return self._result

    def write(self, record: Mapping[str, object] | bytes) -> None:
        """Write one record: a mapping, or bytes that are already serialized.

        Arrays are copied, so the caller may reuse them.
        """
        if _pid != self._pid or not self._collector.offer(record):
            self._call("write", lambda: self._write(record))

    def _write(self, record: Mapping[str, object] | bytes) -> None:
        if is_table(record):
            raise TypeError("write takes one record; use write_batch for a table")
        if blocks := self._gatherer.add(record):
            self._push(blocks)

    def write_batch(self, data: object) -> None:
        """Write many records: a mapping of columns, a table or a `Batch`. They stay together."""
        self._call("write_batch", lambda: self._push(self._gatherer.add(Batch(data)) or ()))

    def _call(self, name: str, action: Callable[[], None]) -> None:
        """Run one public call, alone. Any error in it ends the writer."""
        if _pid != self._pid:
            raise TfrioError(f"this Writer belongs to process {self._pid}: {_ONE_WRITER}")
        with self._lock:
            if self._in_call:
                raise _interrupting(name)
            try:
                self._collector.room, self._in_call = 0, name
                if self._active:
                    action()
                elif name != "close" or self._result is None:
                    self._check_open()
            except BaseException as error:
                if self._active:
                    self._fail(error)
                raise
            finally:
                self._in_call = None
                if self._closed and self._active:  # `abort` was called meanwhile
                    self._abort(None)
                elif self._active and not self._gatherer.serialized:
                    self._collector.room = GATHER_BYTES

    def _push(self, blocks: Iterable[Block]) -> None:
        request = self._pipeline.request(self._job.options.workers)
        with contextlib.closing(pushed(blocks, request)) as outcomes:
            for outcome in outcomes:
                self._pipeline.push(outcome)

    def _check_open(self) -> None:
        if self._failure is not None:
            raise TfrioError(
                f"the Writer failed earlier, and nothing was published: {self._failure}"
            ) from self._failure
        if self._closed:
            raise ValueError("the Writer is closed")

    def _stop(self, error: BaseException | None) -> None:
        self._collector.room, self._active = 0, False
        self._job.fail(error)
        self._finalizer.detach()

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, RowError):
            error = error.at(f"row {self._pipeline.row + error.row}")
            error.__suppress_context__ = True
        if isinstance(error, InputChanged):
            error = self._job.refusal(error)
        self._failure = error
        self._stop(error)
        raise error

    def close(self) -> WriteResult:
        """Publish the output. Closing again does nothing."""
        self._call("close", self._publish)
        self._closed = True
        assert self._result is not None
        return self._result

    def _publish(self) -> None:
        self._push(self._gatherer.flush())
        self._result = self._job.finish(self._pipeline)
        self._finalizer.detach()
        self._active = False

    def abort(self) -> None:
        """Stop, and publish nothing."""
        if _pid == self._pid:
            with self._lock:
                if not self._in_call:
                    self._abort(None)
                elif self._in_call == "close" and self._active:
                    raise _interrupting("abort")
                self._closed = True  # an interrupted call cleans up when it ends

    def _abort(self, error: BaseException | None) -> None:
        if _pid == self._pid:
            with self._lock:
                if self._active or self._finalizer.alive:
                    self._stop(error)
                self._closed = True

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is not None:
            self._abort(error)
        elif _pid == self._pid and not self._closed:
            try:
                self.close()
            except BaseException as failure:
                self._abort(failure)
                raise
