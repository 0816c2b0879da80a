"""Tell a store's temporary failures from lasting ones, and retry them."""

from __future__ import annotations

import errno
import math
import numbers
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfrio.errors import warn
from tfrio.parallel import is_abandoned

Result = TypeVar("Result")

# Without `retry_for`. Until a request succeeds, the address may be mistyped, so give up soon.
OUTAGE_SECONDS, FIRST_CONTACT_SECONDS = 120.0, 2.0
STALL_SECONDS = 60.0  # of silence, after which a request has timed out
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 20.0
_SECONDS_BETWEEN_WARNINGS = 60.0

# By name, since each client has classes of its own, and most are not installed.
_TEMPORARY = {
    *("ConnectionError", "TimeoutError", "EOFError", "gaierror", "IncompleteRead", "error_temp"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
    *("TransportError", "Timeout", "ChunkedEncodingError"),  # httpx, google-auth, requests
}
_PERMANENT = {"SSLCertVerificationError", "ClientSSLError", "InvalidURL", "PermissionError"}
_NETWORK_DOWN = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
_JITTER = random.SystemRandom()  # leaves the user's seeded generator alone


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """Find the status of the reply that caused an error, wherever its client keeps that."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        found = [getattr(cause, name, None) for name in ("status", "status_code")]
        found.append(getattr(reply, "status_code", None))
        if isinstance(reply, dict):
            found.append(reply.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if type(cause).__name__ in ("HttpError", "HTTPError"):
            found.append(getattr(cause, "code", None))
        if isinstance(cause, OSError) and str(cause).startswith("Forbidden: "):  # gcsfs
            found.append(403)
        for status in found:
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def is_temporary(error: BaseException) -> bool:
    """Return whether the same request may succeed later."""
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    status = http_status(error)
    if status is not None and not (status == 400 and "ClientPayloadError" in names):
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    if names & _PERMANENT:
        return False
    return bool(names & _TEMPORARY) or getattr(error, "errno", None) in _NETWORK_DOWN


def checked_seconds(retry_for: object) -> float | None:
    """Check the `retry_for` option."""
    if retry_for is None:
        return None
    if isinstance(retry_for, bool) or not isinstance(retry_for, numbers.Real):
        raise TypeError(f"retry_for must be a number of seconds, not {retry_for!r}")
    if not float(retry_for) >= 0:
        raise ValueError(f"retry_for must be at least 0, not {retry_for!r}")
    return float(retry_for)


class Retries:
    """One store's retries. Many requests fail together, so they share one warning."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._default = FIRST_CONTACT_SECONDS
        self._warned = -math.inf

    def run(self, request: Callable[[], Result]) -> Result:
        """Make a request, and repeat it while it raises an error marked `is_temporary`."""
        seconds = self._default if self._seconds is None else self._seconds
        pause, deadline = FIRST_PAUSE, None
        while True:
            try:
                result = request()
                self._default = OUTAGE_SECONDS
                return result
            except OSError as error:
                if not (seconds and getattr(error, "is_temporary", False)):
                    raise
                now = time.monotonic()
                deadline = now + seconds if deadline is None else deadline
                if now >= deadline:
                    self._default = FIRST_CONTACT_SECONDS  # or cleaning up would wait again
                    error.add_note(f"Retried for {seconds:g} seconds; retry_for= sets how long")
                    raise
                problem = str(error).partition("\n")[0]
            if abs(time.time() - self._warned) > _SECONDS_BETWEEN_WARNINGS:
                self._warned = time.time()
                warn(f"{problem}; retrying for up to {seconds:g} seconds")
            wake = min(now + pause * _JITTER.uniform(0.5, 1), deadline)
            while not is_abandoned() and (left := wake - time.monotonic()) > 0:
                time.sleep(min(left, 0.1))
            if is_abandoned():  # or Ctrl-C would wait for the end of the outage
                raise OSError(problem)
            pause = min(2 * pause, LONGEST_PAUSE)
