"""The expectations in test_decode.py are those of the protobuf runtime."""

import pytest
from core import runtime
from core.test_decode import ACCEPTED, REFUSED

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    payload, cell = ACCEPTED[name]
    context, lists = runtime.record(payload)
    assert context == ({b"a": cell} if cell else {})
    assert not lists


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    assert runtime.record(REFUSED[name]) == (None, None)
