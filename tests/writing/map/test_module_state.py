"""Values that are changed at run time give the same records for any number of workers."""

import functools
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from support import column, run_python

import tfrio

SETTINGS = "OFFSET = 1\nLATE = 1\nBY_NAME = 1\n"
LIBRARY = "LIMIT = 1\nlevel = 1\ndef limit():\n    return LIMIT\n"
JOB = """
import dataclasses, functools, logging, os, tempfile, threading
import numpy as np
import job_library, job_settings

SCALE = INNER = CACHED = DECORATED = IN_METHOD = 1
TABLE = {"key": 1}
ARRAY = np.ones(3, int)
MIXED = {"lock": threading.Lock(), "key": 1}
MISSING = object()
LOG = logging.getLogger("job")
MODEL = None

@dataclasses.dataclass
class Config:
    size: int = 1

CONFIG = Config()

class Base:
    factor = 1

class Maker(Base):
    def __call__(self, item):
        return {"n": self.factor * self.method()}

    def method(self):
        return IN_METHOD

def inner(marker=MISSING):
    assert marker is MISSING
    return INNER

def replaced():
    return 1

@functools.cache
def cached():
    return CACHED

def logged(function):
    def wrapper():
        LOG.debug("called")
        return function()
    return wrapper

@logged
def decorated():
    return DECORATED

def make(item):
    from job_settings import LATE
    return {
        "global": SCALE, "called": inner(), "module": job_settings.OFFSET, "imported": LATE,
        "getattr": getattr(job_settings, "BY_NAME"), "dict": TABLE["key"], "array": ARRAY[0],
        "beside_a_lock": MIXED["key"], "object": CONFIG.size, "class": Maker.factor,
        "function": replaced(), "cached": cached(), "decorated": decorated(),
        "library": job_library.level, "in_library": job_library.limit(),
    }

def predict(item):
    return {"n": int(MODEL is not None)}

_ready, _connection = False, None

def query(item):
    global _ready, _connection
    if not _ready:
        _ready, _connection = True, threading.Lock()
    return {"n": int(_connection.locked())}

def prepare(frame):
    return frame * SCALE
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/job_library.py").write_text(LIBRARY)
    (tmp_path / "job_settings.py").write_text(SETTINGS)
    (tmp_path / "job_code.py").write_text(JOB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield importlib.import_module("job_code")
    for name in "job_code", "job_settings", "job_library":
        del sys.modules[name]


def records(function, path, **options):
    tfrio.write_map(function, range(4), path, mode="overwrite", **{"workers": 2, **options})
    return list(tfrio.read(path))


def set_everything(job, value):
    job.SCALE = job.INNER = job.CACHED = job.DECORATED = job.Base.factor = job.CONFIG.size = value
    job.job_settings.OFFSET = job.job_settings.LATE = job.job_settings.BY_NAME = value
    job.job_library.LIMIT = job.job_library.level = value
    job.TABLE["key"] = job.MIXED["key"] = job.ARRAY[0] = value
    job.replaced = lambda: value


def test_workers_see_each_change_warm_or_not(job, path):
    for value in 10, 1:
        set_everything(job, value)
        for record in records(job.make, path):
            assert record == dict.fromkeys(record, value)


def test_however_the_function_is_given(job, path):
    job.IN_METHOD, job.Base.factor = 5, 2
    maker = job.Maker()
    for function in maker, maker.__call__, functools.partial(maker), lambda i: job.Maker()(i):
        assert records(function, path) == [{"n": 10}] * 4
    job.INNER = 4
    tfrio.write_map(lambda f: {"n": f()}, [job.inner] * 2, path, workers=2, mode="overwrite")
    assert column(path, "n") == [4, 4]
    job.Maker.factor = 3
    assert records(maker, path) == [{"n": 15}] * 4
    del job.Maker.factor
    assert records(maker, path) == [{"n": 10}] * 4


def test_on_another_executor(job, path):
    set_everything(job, 10)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert {n for r in records(job.make, path, executor=pool) for n in r.values()} == {10}
        job.ARRAY = np.arange(7, 1 << 18)
        assert {record["array"] for record in records(job.make, path, executor=pool)} == {7}


def test_what_cannot_be_sent_is_an_error(job, path):
    job.MODEL = (number for number in range(3))
    with pytest.raises(tfrio.TfrioError, match=r"job_code\.MODEL .* executor='thread'"):
        records(job.predict, path, on_error="skip")
    assert not path.exists()


def test_workers_set_up_their_own_connections_and_stay_warm(job, path):
    assert records(job.query, path) == [{"n": 0}] * 4
    job.query(0)
    pids = {child.pid for child in multiprocessing.active_children()}
    assert {r["pid"] for r in records(lambda i: job.query(i) | {"pid": os.getpid()}, path)} <= pids


def test_a_reloaded_module_reaches_warm_workers(job, path, tmp_path):
    assert records(job.predict, path) == [{"n": 0}] * 4
    (tmp_path / "job_code.py").write_text(JOB.replace("int(MODEL is not None)", "5"))
    assert records(importlib.reload(job).predict, path) == [{"n": 5}] * 4


def test_prepare_in_write_groups(job, path, tmp_path):
    (tmp_path / "a.csv").write_text("x\n2\n")
    listing = {"id": [1, 2], "uri": [str(tmp_path / "a.csv")] * 2}
    job.SCALE = 10
    options = {"prepare": job.prepare, "executor": "process", "workers": 2}
    tfrio.write_groups(listing, path, by="id", series=["x"], **options)
    assert np.ravel(column(path, "x")).tolist() == [20, 20]


CACHING = """
import functools, threading
import numpy as np

@functools.cache
def model(name="a"):
    return {"weight": 0}

@functools.lru_cache(1)
def generator():
    return np.random.default_rng(0)

@functools.cache
def connection():
    return threading.Lock()

def make(item):
    weights = [model()["weight"], model("b")["weight"], model("c")["weight"]]
    return {"weights": weights, "draw": generator().integers(2**60), "n": connection().locked()}
"""


def test_what_a_cached_function_holds_is_copied_and_no_draw_repeats(job, tmp_path, path):
    (tmp_path / "job_caching.py").write_text(CACHING)
    importlib.invalidate_caches()
    module = importlib.import_module("job_caching")
    try:
        module.connection()
        draws = set()
        for weight in 1, 2:
            module.model()["weight"], module.model("b")["weight"] = weight, -weight
            found = records(module.make, path)
            assert [record["weights"].tolist() for record in found] == [[weight, -weight, 0]] * 4
            draws |= {record["draw"] for record in found}
        assert len(draws) == 8
    finally:
        del sys.modules["job_caching"]


CACHED_METHOD = """
import functools

class Models:
    @functools.cache
    def named(self, name):
        return {"weight": 0}

    @property
    @functools.cache
    def first(self):
        return self.named("a")

models = Models()

def make(item):
    return {"weights": [models.first["weight"], *(models.named(n)["weight"] for n in "abc")]}
"""


@pytest.mark.parametrize("code", ["from defined import *", CACHED_METHOD], ids=["module", "script"])
def test_what_a_cached_method_holds_is_copied(tmp_path, code):
    (tmp_path / "defined.py").write_text(CACHED_METHOD)
    code += """
import tfrio
for weight in 1, 2:
    models.first["weight"], models.named("b")["weight"] = weight, -weight
    tfrio.write_map(make, range(4), str(weight), workers=2)
"""
    run_python(tmp_path, code)
    for weight in 1, 2:
        assert column(tmp_path / str(weight), "weights") == [[weight, weight, -weight, 0]] * 4
