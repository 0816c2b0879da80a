"""A DataLoader's workers get the shares that they got in the release."""

import pytest
from release.common import pinned
from release.loaders import WORKER_CASES, Folder, worker_order

pytestmark = pytest.mark.framework


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_the_shares_of_two_workers(tmp_path):
    folder = Folder(tmp_path)
    assert {case.name: worker_order(case, folder) for case in WORKER_CASES} == pinned("workers")
