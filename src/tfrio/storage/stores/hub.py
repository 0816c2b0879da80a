"""Repositories on the Hugging Face Hub, whose API allows few calls."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from tfrio.storage.stores.base import Stat
from tfrio.storage.stores.remote import RemoteStore, Reply, stat_of


class HubStore(RemoteStore):
    """Ranges are read from a commit, which cannot change, so that they need no look-up each."""

    extra = "huggingface"

    def __init__(
        self, url: str, options: Mapping[str, Any], retry_for: float | None = None
    ) -> None:
        super().__init__(url, options, retry_for)
        self._commits: dict[tuple[str, ...], str] = {}  # of each branch

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        fs = self.fs
        file = fs.resolve_path(path)
        if not hasattr(file, "repo_id"):  # one of the Hub's buckets, which has no commits
            return super()._request_range(path, stat, start, end)
        branch = (file.repo_type, file.repo_id, file.revision)
        if branch not in self._commits:
            found = fs._api.repo_info(
                file.repo_id, repo_type=file.repo_type, revision=file.revision
            )
            self._commits.setdefault(branch, found.sha)
        commit = self._commits[branch]
        pinned = dataclasses.replace(file, revision=commit, _raw_revision=commit).unresolve()
        with contextlib.suppress(FileNotFoundError):
            if stat_of(fs.info(pinned)) == stat:  # the client remembers the commit's listing
                return Reply(super()._request_range(pinned, stat, start, end).data, stat.version)
        return super()._request_range(path, stat, start, end)
