"""What the pins share: where the fixtures are, digests, and a store whose names never change."""

import hashlib
import io
import json
from pathlib import Path
from typing import ClassVar

import fsspec

FIXTURES = Path(__file__).parent / "fixtures"


def pinned(name, fixtures=FIXTURES):
    """What the release gave, as `make.py` recorded it."""
    return json.loads((fixtures / f"{name}.json").read_text(encoding="utf-8"))


def digest(content):
    """Of bytes, or of anything that JSON can hold."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def scatter(number, limit):
    """A number below `limit` that looks random, and depends on no library."""
    return (number * number * 2654435761 + number * 40503 + 12345) % 4294967291 % limit


class FixedStore(fsspec.AbstractFileSystem):
    """`fixed://` URLs. Unlike a local file, each has the same name and version on every machine."""

    protocol = "fixed"
    contents: ClassVar[dict] = {}

    @classmethod
    def holding(cls, name, content):
        fsspec.register_implementation(cls.protocol, cls, clobber=True)
        cls.contents = {f"bucket/{name}": content}
        return f"fixed://bucket/{name}"

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        found = [
            {"name": name, "size": len(content), "type": "file", "ETag": "1"}
            for name, content in self.contents.items()
            if path in (name, "bucket")
        ]
        if not found:
            raise FileNotFoundError(path)
        return found if detail else [entry["name"] for entry in found]

    def _open(self, path, mode="rb", **_):
        if path not in self.contents:
            raise FileNotFoundError(path)
        return io.BytesIO(self.contents[path])
