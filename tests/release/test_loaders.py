"""Loaders give the release's order, and go on from the states that it saved."""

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


@pytest.mark.filterwarnings("ignore:.*skipped bytes")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_order_length_and_saved_states(folder, tmp_path, case):
    expected, steps = PINNED[case.name], steps_of(case)
    dataset = case.dataset(folder, index_dir=tmp_path)
    loader = case.loader(dataset)
    batches = one_pass(loader, steps)
    assert digest(batches) == expected["order"]
    if steps is None:
        assert len(loader) == len(batches) == expected["length"]

    for taken, state in expected["states"]:
        resumed = case.loader(dataset)
        resumed.load_state_dict(state)
        assert one_pass(resumed, steps and steps - taken) == batches[taken:], f"after {taken}"


@pytest.mark.parametrize(
    "case", [case for case in CASES if "later" in PINNED[case.name]], ids=lambda case: case.name
)
def test_later_passes(folder, case):
    expected, dataset = PINNED[case.name]["later"], case.dataset(folder)
    loader = case.loader(dataset)
    one_pass(loader)
    second = one_pass(loader)
    assert digest(second) == expected["second pass"]

    resumed = case.loader(dataset)
    resumed.load_state_dict(expected["state after 3"])
    assert one_pass(resumed) == second[3:]
    assert digest(one_pass(resumed)) == expected["third pass"]

    loader.set_epoch(9)
    assert digest(one_pass(loader)) == expected["from epoch 9"]
