"""Arithmetic on a `Ragged` applies to each value, and further indices to each row."""

import itertools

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


LISTS = [[0, 1, 2, 3], None, [], [4], [5, 6]]
ROWS = Ragged(range(7), [0, 4, 4, 4, 5, 7], [row is None for row in LISTS])
NESTED = Ragged(ROWS, [0, 1, 5])


def test_every_slice_of_the_rows_is_that_of_a_list():
    ends = [None, -9, -2, 0, 1, 9]
    for cut in itertools.starmap(slice, itertools.product(ends, ends, [None, 2, -1, -3])):
        assert ROWS[:, cut].to_list() == [row and row[cut] for row in LISTS]


def check_indices(convert):
    rows, nested = convert(ROWS), convert(NESTED)
    assert type(rows[:, -1:]) is type(rows)
    assert rows[[4, 0], -1:].to_list() == [[6], [3]]
    assert rows[[4, 0], -1].tolist() == [6, 3]
    assert (rows[0, 1:3].tolist(), rows[1, :2], len(rows[:0, 1:])) == ([1, 2], None, 0)
    assert nested[..., :1].to_list() == [[[0]], [None, [], [4], [5]]]
    assert nested[:, -1:, -1].to_list() == [[3], [6]]
    assert nested[:, -1, 1:].to_list() == [[1, 2, 3], [6]]
    pairs = convert(Ragged([[1, 2], [3, 4], [5, 6]], [0, 2, 3]))
    assert pairs[:, :1, 1].to_list() == [[2], [6]]
    with pytest.raises(IndexError, match="row 1 has no value at 0"):
        rows[:, 0]
    assert (rows.to_list(), nested.to_list()) == (LISTS, [LISTS[:1], LISTS[1:]])


def test_indices_on_several_axes():
    check_indices(lambda rows: rows)


@pytest.mark.framework
def test_indices_on_several_axes_of_tensors():
    check_indices(lambda rows: rows.to("cpu"))
