"""As much of Azure Blob Storage as adlfs needs, with copies that stay pending for a while."""

import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from servers import HOST

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Azure(ThreadingHTTPServer):
    """A copy's target is empty until it has been asked about twice. Then it gets `outcome`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.blobs, self.blocks, self.copies, self.outcome = {}, {}, {}, "success"
        self.lock = threading.Lock()
        endpoint = f"http://{HOST}:{self.server_address[1]}/account"
        self.connection_string = f"BlobEndpoint={endpoint};AccountName=account;AccountKey=a2V5a2V5"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


def _blob_name(url):
    return unquote(urlsplit(url).path).removeprefix("/account/container").lstrip("/")


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        with self.server.lock:
            status, headers, content = self.answer(_blob_name(self.path), self.server.blobs)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def answer(self, name, blobs):
        if self.query.get("comp") == "list":
            return 200, {"Content-Type": "application/xml"}, self.listing(blobs)
        if not name:
            return 200, {}, b""
        if self.command == "PUT":
            return self.put(name, blobs)
        if name not in blobs:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        if self.command == "DELETE":
            del blobs[name]
            return 202, {}, b""
        headers = self.advance_copy(name, blobs)
        content = blobs[name]
        headers |= {"ETag": zlib.crc32(content), "Last-Modified": DATE}
        headers |= {"x-ms-blob-type": "BlockBlob"}
        if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("x-ms-range", "")):
            start, end = int(span[1]), min(int(span[2]), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(content)}"
            return 206, headers, content[start : end + 1]
        return 200, headers, content

    def put(self, name, blobs):
        tag = f'"{zlib.crc32(blobs[name])}"' if name in blobs else None
        if tag and self.headers.get("If-None-Match") == "*":
            return 409, {"x-ms-error-code": "BlobAlreadyExists"}, b""
        if self.headers.get("If-Match", tag) != tag:
            return 412, {"x-ms-error-code": "ConditionNotMet"}, b""
        if source := self.headers.get("x-ms-copy-source"):
            blobs[name], self.server.copies[name] = b"", [_blob_name(source), 2]
            return 202, {"x-ms-copy-status": "pending", "x-ms-copy-id": "1"}, b""
        if self.query.get("comp") == "block":
            self.server.blocks[name, self.query["blockid"]] = self.body
        elif self.query.get("comp") == "blocklist":
            ids = re.findall(r"<Latest>(.*?)</", self.body.decode())
            blobs[name] = b"".join(self.server.blocks[name, block] for block in ids)
        else:
            blobs[name] = self.body
        return 201, {}, b""

    def advance_copy(self, name, blobs):
        if name not in self.server.copies:
            return {}
        copy = self.server.copies[name]
        copy[1] -= 1
        if copy[1] > 0:
            return {"x-ms-copy-status": "pending"}
        del self.server.copies[name]
        outcome = self.server.outcome if copy[0] in blobs else "failed"
        if outcome == "success":
            blobs[name] = blobs[copy[0]]
        return {"x-ms-copy-status": outcome}

    def listing(self, blobs):
        prefix, entries = self.query.get("prefix", ""), {}
        for name in sorted(name for name in blobs if name.startswith(prefix)):
            if "delimiter" in self.query and "/" in name[len(prefix) :]:
                folder = name[: name.index("/", len(prefix)) + 1]
                entries[folder] = f"<BlobPrefix><Name>{escape(folder)}</Name></BlobPrefix>"
            else:
                entries[name] = (
                    f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{DATE}"
                    f"</Last-Modified><Etag>{zlib.crc32(blobs[name])}</Etag><Content-Length>"
                    f"{len(blobs[name])}</Content-Length><BlobType>BlockBlob</BlobType>"
                    "</Properties><Metadata/></Blob>"
                )
        return (
            '<?xml version="1.0" encoding="utf-8"?><EnumerationResults ContainerName="container">'
            f"<Blobs>{''.join(entries.values())}</Blobs><NextMarker/></EnumerationResults>"
        ).encode()

    do_GET = do_PUT = do_HEAD = do_DELETE = handle_request

    def log_message(self, *arguments):
        """Quietly."""
