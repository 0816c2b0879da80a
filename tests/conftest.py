import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from servers import stay_offline

stay_offline()
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules are imported by then, so that examples
# would depend on the tests that ran before. It has no setting for that.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants


def pytest_ignore_collect(collection_path, config):
    """Under `-m "not framework"`, leave out those modules without importing what they need."""
    if config.option.markexpr == "not framework" and collection_path.name.startswith("test_"):
        text = collection_path.read_text(encoding="utf-8")
        return "pytestmark = pytest.mark.framework" in text or None
    return None


def pytest_make_parametrize_id(val, argname):
    """Number binary cases. Every worker must collect the same names, whatever the bytes are."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"
