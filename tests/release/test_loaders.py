"""Loaders go on from the states that the release saved."""

import pytest
from release.common import digest, pinned
from release.loaders import CASES, SETS, Folder, one_pass, steps_of

PINNED = pinned("loaders")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("sets"))


@pytest.mark.parametrize("name", SETS)
def test_the_files_are_those_that_the_release_read(folder, name):
    assert folder.digest(name) == pinned("loader_files")[name]


def test_every_pinned_loader_is_tried():
    assert [case.name for case in CASES] == list(PINNED)


def at_the_start(state):
    """The state that the release would have saved before the first batch of that pass."""
    start = {"position": [0, 0, 0], "open": "eJyLjo7VUYiOjQUACw8CdQ==", "steps": 0}
    return state | start | {"epoch": state["first_epoch"]}


def resumed_pass(case, dataset, state, steps=None):
    loader = case.loader(dataset)
    loader.load_state_dict(state)
    return one_pass(loader, steps)


@pytest.mark.filterwarnings("ignore:.*skipped bytes")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_saved_pass_has_the_batches_that_it_had_left(folder, tmp_path, case):
    expected, steps = PINNED[case.name], steps_of(case)
    dataset = case.dataset(folder, index_dir=tmp_path)
    batches = resumed_pass(case, dataset, at_the_start(expected["states"][0][1]), steps)
    assert digest(batches) == expected["order"]
    assert steps or len(batches) == expected["length"]
    for taken, state in expected["states"]:
        found = resumed_pass(case, dataset, state, steps and steps - taken)
        assert found == batches[taken:], f"after {taken}"


@pytest.mark.parametrize(
    "case", [case for case in CASES if "later" in PINNED[case.name]], ids=lambda case: case.name
)
def test_a_later_pass_can_be_saved_again_and_is_followed_by_new_ones(folder, case):
    expected, dataset = PINNED[case.name]["later"], case.dataset(folder)
    state = expected["state after 3"]
    second = resumed_pass(case, dataset, at_the_start(state))
    assert digest(second) == expected["second pass"]

    resumed, fresh = case.loader(dataset), case.loader(dataset)
    resumed.load_state_dict(state)
    assert one_pass(resumed, 1) == second[3:4]
    resumed.load_state_dict(resumed.state_dict())
    assert one_pass(resumed) == second[4:]
    fresh.set_epoch(2 * state["first_epoch"])
    assert one_pass(resumed) == one_pass(fresh)
