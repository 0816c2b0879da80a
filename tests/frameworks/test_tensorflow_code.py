import math

import numpy as np
import pytest

import tfrio
from tfrio import Feature
from tfrio.frameworks.tensorflow_code import tensorflow_code

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.framework


def ones(*shape, dtype="int16"):
    return np.ones(shape, dtype)


def steps(**options):
    return Feature(sequence=True, **options)


# The values of two records, what is stated, and what TensorFlow gives if that is not the same.
CONTEXT = {
    "bool": ([True, False], None, None),
    "half": (np.array([[0.5, 1], [2, 3]], "f2"), None, None),
    "text": (["é", ""], None, ["é".encode(), b""]),
    "matrix": (ones(2, 2, 3), None, None),
    "nothing": (ones(2, 0), None, None),
    "list": ([[1, 2], []], None, None),
    "boxes": ([ones(2, 4), ones(0, 4)], None, None),
    "day": (np.array([3, 4], "M8[D]"), None, [3, 4]),
    "null": ([7, None], None, [[7], []]),
    "null matrix": ([ones(1, 2), None], None, [[[[1, 1]]], []]),
    "null list": ([[1, 2], None], Feature(shape=(None,)), [[1, 2], []]),
    "default": ([1.5, None], Feature(default=-math.inf), [1.5, -math.inf]),
    "default pair": ([[1, 2], None], Feature(shape=2, default=9), [[1, 2], [9, 9]]),
    "default text": (["a", None], Feature(default="'\n\\"), [b"a", b"'\n\\"]),
    "raw": ([0.1, 0.2], "raw", None),
    "raw wide": (np.full((2, 2, 1), 2**64 - 1, "u8"), "raw", None),
    "raw list": ([ones(2, 2, dtype="c8"), ones(0, 2, dtype="c8")], "raw", None),
    "raw null": ([0.1, None], "raw", [[0.1], []]),
    "raw default": ([0.1, None], Feature(encoding="raw", default=0.3), [0.1, 0.3]),
    "tensor": ([ones(1, 2), ones(2, 1)], "tensor", None),
    "tensor rank": ([ones(1), ones(2, 1)], "tensor", None),
    "tensor null": ([ones(2), None], "tensor", [[[1, 1]], []]),
    "tensor default": ([5, None], Feature(encoding="tensor", default=3), [5, 3]),
    "'''\"\n#\\{x}\u202e); raise SystemExit": ([1, 2], None, None),
}
SEQUENCES = {
    "steps": ([[1, 2], []], steps(), None),
    "steps null": ([[1], None], steps(), [[1], []]),
    "steps fixed": ([ones(3, 2, 2), ones(1, 2, 2)], steps(), None),
    "steps ragged": ([[[1], [], [2, 3]], [[4]]], steps(), None),
    "steps boxes": ([[ones(1, 2), ones(2, 2)], []], steps(), None),
    "steps raw": ([ones(2, 3, dtype="u4"), ones(1, 3, dtype="u4")], steps(encoding="raw"), None),
    "steps raw ragged": ([[[0.1], [0.2, 0.3]], []], steps(dtype="float64", encoding="raw"), None),
    "steps tensor": ([[ones(1, 2), ones(2, 1)], [ones(1, 1)]], steps(encoding="tensor"), None),
}


def plain(value):
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    if isinstance(value, list):
        return [plain(item) for item in value]
    value = value.numpy() if isinstance(value, tf.Tensor) else value
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def run(path):
    dataset, module = tfrio.read(path), {}
    exec(tensorflow_code(dataset.files, dataset.compression, dataset.schema), module)
    return list(module["dataset"])


@pytest.mark.parametrize("cases", [CONTEXT, CONTEXT | SEQUENCES], ids=["Example", "sequences"])
def test_the_code_gives_the_values(tmp_path, cases):
    path = tmp_path / 'it\'s "é" [1]' / "t.tfrecord.gz"
    schema = {name: stated for name, (_, stated, _) in cases.items() if stated}
    written = tfrio.write({n: case[0] for n, case in cases.items()}, path, schema=schema, shards=2)
    records = run(path)
    for name, (values, _, expected) in cases.items():
        assert plain([record[name] for record in records]) == plain(expected or values), name
        if name != "day":
            assert records[0][name].dtype.name == written.schema[name].dtype, name


def test_a_default_that_tensorflow_cannot_give_is_pointed_out(tmp_path):
    schema = {"v": Feature("int64", (None,), default=[9])}
    tfrio.write({"v": [[1, 2], None]}, tmp_path / "t.tfrecord", schema=schema)
    with pytest.warns(UserWarning, match="cannot tell a missing list"):
        assert [plain(record["v"]) for record in run(tmp_path / "t.tfrecord")] == [[1, 2], []]
