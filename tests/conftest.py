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

from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
