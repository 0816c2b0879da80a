"""The objects that people keep as pickles, and the vocabularies that they save."""

import numpy as np
from support import plain

import tfrio
from tfrio import Feature

TEXTS = ["The cat sat.", "the dog sat!", "Café, the end", "unseen words here", ""]
WORDS = ["red", "green", "red", "é", "", "pink", "blue", "grey"]
CODES = [404, 200, 200, -7, 0, 2**40, 31, 32]


def values():
    return {
        "feature": Feature("float64", (None, 3), encoding="raw", nullable=True),
        "feature_default": Feature("int32", (2,), default=[1, 2]),
        "feature_empty": Feature(),
        "schema": tfrio.Schema(
            {"when": "datetime64[us, UTC]", "steps": Feature("string", (), sequence=True)}
        ),
    }


def raggeds():
    return {
        "ragged": tfrio.Ragged(np.arange(5, dtype="int32"), [0, 2, 2, 5], [False, True, False]),
        "ragged_text": tfrio.Ragged(np.array(["a", "é", "c"], object), [0, 1, 3]),
    }


# The class, its options, what it learns from, and what it is then tried on.
VOCABULARIES = {
    "text": (tfrio.TextVectorization, {"output_sequence_length": 4}, TEXTS[:3], TEXTS),
    "ngrams": (
        tfrio.TextVectorization,
        {"ngrams": 2, "standardize": "lower", "max_tokens": 9},
        TEXTS[:3],
        TEXTS,
    ),
    "strings": (tfrio.StringLookup, {"num_oov_indices": 3, "mask_token": ""}, WORDS[:4], WORDS),
    "salted": (tfrio.StringLookup, {"num_oov_indices": 5, "salt": [1, 2]}, WORDS[:4], WORDS),
    "bytes": (tfrio.StringLookup, {}, [b"\xff", b"a\0", b"a\0"], [b"a\0", b"a", b"\xff"]),
    "integers": (tfrio.IntegerLookup, {"num_oov_indices": 2, "mask_token": 0}, CODES[:4], CODES),
}


def adapted(name):
    kind, options, data, _ = VOCABULARIES[name]
    vocabulary = kind(**options)
    vocabulary.adapt(data)
    return vocabulary


def behaviour(name, vocabulary):
    ids = plain(vocabulary(VOCABULARIES[name][3]))
    return {"tokens": repr(vocabulary.get_vocabulary()), "ids": ids}
