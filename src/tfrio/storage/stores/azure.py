"""The end of a copy on Azure, which adlfs starts and does not wait for."""

from __future__ import annotations

import time
from typing import Any

from fsspec.asyn import sync

_STALL_SECONDS = 600


def wait_for_copy(fs: Any, target: str) -> None:
    """Return once `target` is whole. While its copy is pending, or if that fails, it is empty."""
    blob = fs.service_client.get_blob_client(*fs.split_path(target)[:2])
    pause, progress, advanced = 0.05, None, time.monotonic()
    while (copy := sync(fs.loop, blob.get_blob_properties).copy).status == "pending":
        if copy.progress != progress:
            progress, advanced = copy.progress, time.monotonic()
        elif time.monotonic() - advanced > _STALL_SECONDS:
            sync(fs.loop, blob.abort_copy, copy.id)  # or it would block the next attempt
            raise TimeoutError(f"Azure's copy has not advanced for {_STALL_SECONDS} seconds")
        time.sleep(pause)
        pause = min(2 * pause, 2)
    if copy.status not in ("success", None):
        raise OSError(f"Azure's copy ended as {copy.status!r}: {copy.status_description}")
