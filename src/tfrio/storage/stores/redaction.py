"""Keeps credentials out of messages."""

from __future__ import annotations

import re

_SECRETS = re.compile(
    r"(?<=://)[^/@\s]*:[^/\s]*@|\?[^\s?]*=\S*"
    # A user alone may be a token on the web. On Azure it is the container.
    r"|(?:(?<=http://)|(?<=https://))[^/@\s?]+@",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """Text without the passwords and query strings of any URLs in it."""
    return _SECRETS.sub("", text) if "://" in text else text
