"""Which saved positions a loader accepts, and where they lead."""

import itertools
import json
import shutil

import numpy as np
import pytest

import tfrio


def ids(loader, steps=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, steps)]


def state_after(loader, steps):
    ids(loader, steps)
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("manifests", [(True, True), (False, False), (True, False), (False, True)])
def test_a_state_fits_a_copy_but_not_other_files(tmp_path, manifests):
    tfrio.write({"id": np.arange(40)}, tmp_path / "a/d.tfrecord", shards=2)
    tfrio.write({"id": np.arange(40) + 50}, tmp_path / "b/d.tfrecord", shards=2)
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copyfile)
    state = state_after(tfrio.read(tmp_path / "a", manifest=manifests[0]).batches(4), 9)
    copied = tfrio.read(tmp_path / "copy", manifest=manifests[1])
    loader = copied.batches(4)
    loader.load_state_dict(state)
    assert ids(loader) == [[36, 37, 38, 39]]
    for other in (tmp_path / "b", copied.files[::-1]):
        with pytest.raises(ValueError, match="other files"):
            tfrio.read(other, manifest=manifests[1]).batches(4).load_state_dict(state)


@pytest.mark.parametrize("manifest", [True, False])
def test_files_that_end_alike_are_told_apart(tmp_path, manifest):
    tfrio.write({"id": [1, 2, 3]}, tmp_path / "a", manifest=manifest)
    tfrio.write({"id": [1, 9, 3]}, tmp_path / "b", manifest=manifest)
    state = state_after(tfrio.read(tmp_path / "a").batches(1), 1)
    with pytest.raises(ValueError, match="other files"):
        tfrio.read(tmp_path / "b").batches(1).load_state_dict(state)


@pytest.mark.parametrize("epochs", [3, None])
def test_a_position_must_exist_in_the_epochs(path, epochs):
    tfrio.write({"id": range(8)}, path)
    ds = tfrio.read(path)
    state = state_after(ds.batches(4, epochs=epochs), 3)
    with pytest.raises(ValueError, match="other epochs"):
        ds.batches(4).load_state_dict(state)
    longer = ds.batches(4, epochs=4)
    longer.load_state_dict(state)
    assert len(ids(longer)) == 5


@pytest.mark.parametrize(
    "options",
    [{}, {"epochs": 2}, {"drop_remainder": True}, {"rank": 1, "world_size": 2, "even": True}],
)
def test_after_a_whole_pass_comes_the_next(path, options):
    tfrio.write({"id": range(30)}, path)
    first, resumed, inside = (tfrio.read(path).batches(4, shuffle=True, **options) for _ in "abc")
    states = [first.state_dict() for _ in first]
    resumed.load_state_dict(first.state_dict())
    following = ids(first)
    assert following
    assert ids(resumed) == following
    inside.load_state_dict(states[-1])  # saved in the loop, which had yet to end
    assert [ids(inside), ids(inside)] == [[], following]
