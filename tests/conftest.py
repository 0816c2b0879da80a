import os

# Before any cloud client is imported: none of them may look for a metadata service.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    DO_NOT_TRACK="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    TF_CPP_MIN_LOG_LEVEL="2",
)
for name in [name for name in os.environ if name.startswith("AWS_CONTAINER_CREDENTIALS_")]:
    del os.environ[name]

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Under `-m "not framework"`, leave out those modules without importing what they need."""
    if config.option.markexpr == "not framework" and collection_path.name.startswith("test_"):
        text = collection_path.read_text(encoding="utf-8")
        return "pytestmark = pytest.mark.framework" in text or None
    return None


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"
