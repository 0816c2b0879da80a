"""The ways to interrupt a job. Each returns False if the job ended before the blow fell."""

import errno
import itertools
import os
import signal
import time
import traceback

from crashing.trial import expect
from hardening.operations import observed

NEEDS_SPACE = {"create", "write", "close", "fsync", "rename", "mkdir"}


def operations(trial):
    """What the job does to its files, in order."""
    seen = []
    trial.reset()
    with observed(trial.folder, seen.append):
        trial.run(workers=1)
    return seen


def in_child(job, delay=None):
    """Run the job in a fork, and kill that after `delay` seconds. True if it died by SIGKILL."""
    child = os.fork()
    if child == 0:
        try:
            job()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if delay is not None:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(status in (0, -signal.SIGKILL), f"the job ended by itself, with status {status}")
    return status != 0


def kill_after(trial, delay, **options):
    return in_child(lambda: trial.run(workers=2, **options), delay)


def kill_at(trial, step):
    steps = itertools.count()

    def observer(_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def job():
        with observed(trial.folder, observer):
            trial.run(workers=1)

    return in_child(job)


def fail_at(trial, step, code):
    """An I/O error passes; a disk stays full. In this process, so that a lock left held shows."""
    steps, raised = itertools.count(), []

    def observer(operation):
        still_full = raised and code == errno.ENOSPC and operation.kind in NEEDS_SPACE
        if next(steps) == step or still_full:
            raised.append(operation)
            if operation.kind == "rmdir" and "_tfrio" not in operation.path:
                trial.stuck.add(operation.path)
            raise OSError(code, os.strerror(code), operation.path)

    try:
        with observed(trial.folder, observer):
            trial.run(workers=1)
    except OSError as error:
        expect(error.errno == code, f"the failure was reported as {error!r}")
    else:
        expect(trial.inspect() == "new", "the job claimed success")
        harmless = all(operation.kind not in ("write", "close", "fsync") for operation in raised)
        expect(harmless, "the job passed over an error that can lose data")
    return bool(raised)
