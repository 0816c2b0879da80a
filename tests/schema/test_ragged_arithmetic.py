"""Arithmetic on a `Ragged` applies to each value."""

import numpy as np
import pytest

from tfrio import Ragged


def test_rows_and_nulls_stay():
    rows = Ragged([1, 2, 3], [0, 2, 2, 3], [False, True, False])
    assert (10 - rows * 2).to_list() == [[8, 6], None, [4]]
    assert np.minimum(rows + rows, 4).to_list() == [[2, 4], None, [4]]
    nested = Ragged(Ragged([1, 2, 3], [0, 1, 3]), [0, 2])
    nested += 1
    assert (-nested).to_list() == [[[-2], [-3, -4]]]
    assert (Ragged([[1, 2]], [0, 1]) - np.array([1, 2])).to_list() == [[[0, 0]]]
    assert rows in {rows} and rows != rows + 0


def test_operands_that_do_not_line_up_are_refused():
    rows = Ragged([1, 2], [0, 2, 2])
    with pytest.raises(ValueError, match="differ in length"):
        rows + Ragged([1, 2], [0, 1, 2])
    with pytest.raises(TypeError):
        rows + np.array([1, 2])
