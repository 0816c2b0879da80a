"""Worker processes give the records of `workers=1`, or the call is refused."""

import collections
import functools
import importlib
import multiprocessing
import pickle
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import column, snapshot

import tfrio

CODE = """
import collections, functools, random, threading, time
import numpy as np
import model_library

class Net(model_library.Module):
    def forward(self, x):
        return self.weights[0] * x + BIAS

BIAS = 0
net, LOCK, DATA = Net(), threading.Lock(), None
numbers = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
vocabulary, calls, late, late_rng = {}, 0, None, None

n = weights = (unsendable for unsendable in ())  # only a key and an attribute have these names

def predict(x):
    with LOCK:
        return {"n": net(x)}

def by_default(x, model=net):
    return {"n": model(x)}

@model_library.decorate
def decorated(x, *, model=net):
    return {"n": model(x)}

class Item:
    def score(self):
        return net(2)

def draw(_):
    time.sleep(0.005)
    generator, state, plain = numbers
    return {"a": generator.random(), "b": state.rand(), "c": plain.random(),
            "d": generator.spawn(1)[0].random()}

def number_words(word):
    return {"n": vocabulary.setdefault(word, len(vocabulary))}

def count(_):
    global calls
    calls += 1
    return {"n": calls}

def number_late(word):
    global late
    late = {} if late is None else late
    return {"n": late.setdefault(word, len(late))}

def draw_late(_):
    global late_rng
    late_rng = late_rng or np.random.default_rng(0)
    return {"n": late_rng.random()}

def mapped(row):
    return {"n": DATA[row, 0], "shared": not DATA.flags.owndata and not DATA.flags.writeable}
"""
LIBRARY = """
import functools

class Module:
    def __init__(self):
        self.weights, self.training, self._calls = [1], True, 0

    def __call__(self, x):
        self.training, self._calls = False, self._calls + 1
        return self.forward(x)

def decorate(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/model_library.py").write_text(LIBRARY)
    (folder / "site-packages/installed_job.py").write_text(CODE)
    (folder / "model_job.py").write_text(CODE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.syspath_prepend(folder / "site-packages")
        yield folder
    for name in "model_job", "model_library", "installed_job":
        sys.modules.pop(name, None)


@pytest.fixture
def job(folder):
    return importlib.import_module("model_job")


def run(function, items, path, **options):
    tfrio.write_map(function, items, path, **{"workers": 2, "mode": "overwrite", **options})
    return column(path, "n")


@pytest.mark.parametrize("module", ["model_job", "installed_job"])
def test_a_model_that_was_trained_after_the_import(folder, path, module):
    job = importlib.import_module(module)
    job.net.weights[0], job.BIAS = 10, 1
    for function in job.predict, job.by_default, job.decorated:
        assert run(function, range(3), path) == [1, 11, 21]


def test_what_only_the_items_name(job, path):
    job.net.weights[0], job.BIAS = 5, 0
    assert run(lambda item: {"n": item.score()}, (job.Item() for _ in range(2)), path) == [10, 10]


def test_a_memory_map_is_shared_and_not_copied(job, path, tmp_path):
    np.save(tmp_path / "data.npy", np.arange(40).reshape(10, 4))
    job.DATA = np.load(tmp_path / "data.npy", mmap_mode="r")[::-2, 1:]
    assert run(job.mapped, range(3), path) == [37, 29, 21]
    assert column(path, "shared") == [True] * 3
    job.DATA = None


def test_no_draw_repeats(job, path):
    tfrio.write_map(job.draw, range(80), path, workers=2, schema=dict.fromkeys("abcd", "raw"))
    assert [len(set(column(path, name))) for name in "abcd"] == [80] * 4

    first, second, plain = np.random.default_rng(0), np.random.default_rng(1), random.Random(0)

    def draw(item):
        job.draw(item)  # which takes long enough for both workers to have a share
        return {"n": [first.integers(2**62), second.integers(2**62), plain.getrandbits(62)]}

    assert len(set(np.ravel(run(draw, range(80), path)))) == 240
    with pytest.raises(tfrio.TfrioError, match="items share a random generator.* rng"):
        run(lambda item: {"n": item[0].integers(9)}, [(first, n) for n in range(4)], path)
    own = [np.random.default_rng(n) for n in range(4)]
    expected = [np.random.default_rng(n).integers(999) for n in range(4)]
    assert run(lambda rng_: {"n": rng_.integers(999)}, own, path) == expected


def test_rng_follows_from_the_seed_and_the_position(path):
    def draw(item, rng):
        return {"n": rng.integers(2**62)}

    expected = run(draw, "a" * 50, path, workers=1)
    assert len(set(expected)) == 50
    assert run(draw, "a" * 50, path, shards=3) == expected
    assert run(draw, "a" * 50, path, executor="thread") == expected
    assert set(run(draw, "a" * 50, path, seed=1, workers=1)).isdisjoint(expected)
    own = functools.partial(draw, rng=np.random.default_rng(5))
    assert run(own, "a", path, workers=1) == [np.random.default_rng(5).integers(2**62)]


class Numberer:
    def __init__(self):
        self.seen = 0

    def __call__(self, _):
        self.seen += 1
        return {"n": self.seen}


def changing_functions(job):
    vocabulary, counter, totals, seen = {}, iter(range(99)), np.zeros(3, int), set()
    ids = collections.defaultdict(iter(range(99)).__next__)

    def add(_):
        totals[1] += 1
        return {"n": totals[1]}

    return {
        "captured dict": lambda word: {"n": vocabulary.setdefault(word, len(vocabulary))},
        "counter": lambda _: {"n": next(counter)},
        "array": add,
        "set": lambda word: {"n": int(word in seen or bool(seen.add(word)))},
        "defaultdict": lambda word: {"n": ids[word]},
        "object": Numberer(),
        "module's dict": job.number_words,
        "module's number": job.count,
        "made on first use": job.number_late,
        "generator made on first use": job.draw_late,
    }


def test_a_function_that_changes_shared_state_is_refused(job, path):
    words = [f"word {n}" for n in range(12)]
    # A refusal ends tfrio's own pool, and starting one for each would be slow.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, function in changing_functions(job).items():
            executor = "process" if name == "captured dict" else pool
            with pytest.raises(tfrio.TfrioError, match="changed .* workers=1"):
                run(function, words, path, on_error="skip", shards=12, executor=executor)
            assert not list(path.parent.glob("*.tfrecord")), name
    for function in list(changing_functions(job).values())[:6]:
        assert len(run(function, words, path, workers=1)) == 12


def test_reading_and_caching_change_nothing(path):
    known, table = collections.defaultdict(lambda: -1, a=1), {"nested": [np.full(3, np.nan)]}

    @functools.cache
    def load(word):
        return known[word] + len(table["nested"])

    assert run(lambda word: {"n": load(word)}, "abcab", path) == [2, 0, 0, 2, 0]


def test_prepare_may_not_change_shared_state(path, tmp_path):
    (tmp_path / "a.csv").write_text("x\n2\n")
    listing, seen = {"id": [1, 2], "uri": [str(tmp_path / "a.csv")] * 2}, []

    def prepare(frame):
        seen.append(len(frame))
        return frame * len(seen)

    with pytest.raises(tfrio.TfrioError, match="changed 'seen'"):
        tfrio.write_groups(
            listing, path, by="id", series="x", prepare=prepare, executor="process", workers=2
        )


@pytest.mark.parametrize("workers", [1, 2])
def test_a_function_that_never_gives_a_record_is_refused(path, workers):
    tfrio.write({"n": [1]}, path)
    before = snapshot(path.parent)
    with pytest.raises(tfrio.TfrioError, match="none of the items .* return missing"):
        run(lambda _: None, range(5), path, workers=workers)
    with pytest.raises(tfrio.TfrioError, match="none of the items .* ZeroDivisionError"):
        run(lambda _: 1 / 0, range(5), path, workers=workers, on_error="skip")
    assert snapshot(path.parent) == before
    assert tfrio.write_map(lambda _: [], range(5), path, mode="append", workers=1).num_records == 0
    assert run(lambda n: {"n": n} if n == 3 else None, range(5), path, workers=workers) == [3]


def test_stated_secrets_reach_the_workers(path):
    with tfrio.Writer("memory://secrets/a") as writer:
        writer.write({"n": 1})
    dataset = tfrio.read("memory://secrets/a", storage_options={"secret": "open sesame"})

    def holds_secret(value):
        return b"open sesame" in bytes(ForkingPickler.dumps(value))

    assert b"open sesame" not in pickle.dumps(dataset)
    both = lambda item: {"n": [holds_secret(item), holds_secret(dataset)]}  # noqa: E731
    assert run(both, [dataset] * 2, path) == [[True, True]] * 2
