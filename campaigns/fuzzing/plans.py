"""Columns through an `EncodePlan` and back through a `DecodePlan`, against the plain paths."""

import io
import itertools
import random
import warnings
from unittest import mock

import numpy as np
from writing.test_encode_plan import outcome, random_input, with_no_direct_columns

import tfrio
from tfrio.reading.decoding.plan import DecodePlan

warnings.simplefilter("ignore")


class Choices(np.random.Generator):
    """A generator whose single integers are the fuzzer's bytes, so that it can steer them."""

    def __init__(self, data):
        super().__init__(np.random.PCG64(list(data[:2])))
        self._take = itertools.chain(data, itertools.repeat(0)).__next__

    def integers(self, *bounds):
        choices = range(*bounds)
        return choices[self._take() % len(choices)]


def seeds():
    return [random.Random(seed).randbytes(60) for seed in range(100)]


def check(data):
    columns, records, options = random_input(Choices(data))

    def write():
        file = io.BytesIO()
        given = records if len(data) % 2 else columns
        schema = tfrio.write(given, file, workers=1, **options).schema
        return file.getvalue(), schema

    written = outcome(write)
    assert repr(written) == repr(with_no_direct_columns(write))
    if isinstance(written, tuple):

        def read():
            return tfrio.read(io.BytesIO(written[0]), schema=written[1], workers=1).to_arrow()

        table = outcome(read)
        with mock.patch.object(DecodePlan, "_native", None):
            assert table == outcome(read)
