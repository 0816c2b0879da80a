"""What one value of `transform=` may be, and how its steps are run."""

import json

import numpy as np
import pandas as pd
import pytest

from tfrio import IntegerLookup, StringLookup
from tfrio.columns.from_any import to_column
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import RowError
from tfrio.transforms.protocol import run_steps, takes_rng
from tfrio.transforms.stages import as_column, check_rows, steps_of

WORDS = StringLookup(vocabulary=["a", "b"])
KERAS_2_CONFIG = {
    "name": "string_lookup",
    "trainable": True,
    "dtype": "int64",
    "batch_input_shape": [None],
    "invert": False,
    "max_tokens": None,
    "num_oov_indices": 1,
    "oov_token": "[UNK]",
    "mask_token": None,
    "output_mode": "int",
    "sparse": False,
    "pad_to_max_tokens": False,
    "idf_weights": None,
    "vocabulary": ["[UNK]", "a", "b"],
    "vocabulary_size": 3,
    "encoding": "utf-8",
    "has_input_vocabulary": True,
}


def applied(value, rows, rng=None):
    result = run_steps(steps_of(value), to_column(rows), rng)
    column = as_column(result)
    check_rows(len(column), len(rows))
    return to_numpy(column).tolist()


def test_steps_run_in_order():
    steps = [lambda texts: [text.lower() for text in texts], [WORDS, lambda ids: ids * 10]]
    assert applied([*steps, IntegerLookup(vocabulary=[20])], ["B", "A", "?"]) == [1, 0, 0]
    assert applied(steps, ["B", "A", "?"]) == [20, 10, 0]
    assert applied([], ["a", None]) == ["a", None]


def test_a_first_function_gets_the_users_own_column():
    steps = steps_of([lambda series: series.str.lower(), WORDS])
    assert to_numpy(run_steps(steps, pd.Series(["B", None]), None)).tolist() == [2, None]


def test_paths(tmp_path):
    WORDS.save(tmp_path / "ours.json")
    (tmp_path / "keras.json").write_text(json.dumps(KERAS_2_CONFIG))
    for path in tmp_path / "ours.json", str(tmp_path / "keras.json"):
        assert applied(path, ["b", "c"]) == [2, 0]
    (tmp_path / "extra.json").write_text(json.dumps(KERAS_2_CONFIG | {"column": "code"}))
    with pytest.warns(UserWarning, match="extra.json has 'column', which StringLookup"):
        assert applied(tmp_path / "extra.json", ["b", "c"]) == [2, 0]
    with pytest.raises(FileNotFoundError):
        steps_of(tmp_path / "none.json")


def test_only_a_function_that_asks_gets_the_generator():
    def noisy(values, rng):
        return values + rng.integers(100, size=len(values))

    expected = np.random.default_rng(1).integers(100, size=2).tolist()
    assert applied([np.abs, noisy], [0, 0], np.random.default_rng(1)) == expected
    assert [takes_rng(step) for step in (noisy, np.abs, max, WORDS)] == [True, False, False, False]


def test_refusals():
    with pytest.raises(TypeError, match="not 3"):
        steps_of([WORDS, 3])
    with pytest.raises(RowError, match="made 1 of 2"):
        applied(lambda values: values[:1], [1, 2])
    with pytest.raises(RowError, match="expected a column"):
        applied(lambda values: None, [1, 2])
    with pytest.raises(RowError, match="not in the vocabulary") as caught:
        applied(StringLookup(vocabulary=["a"], num_oov_indices=0), ["a", "a", "b"])
    assert caught.value.row == 2
