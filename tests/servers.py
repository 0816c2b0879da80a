"""Storage servers on loopback, and a proxy for them that counts or fails requests."""

import contextlib
import functools
import http.client
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

HOST = "127.0.0.1"
KEY, SECRET = "test-access-key", "test-secret-0123456789"
AZURE_KEY = "dGVzdC1rZXktMDEyMzQ1Njc4OQ=="

# Set before any cloud client is imported, so that none of them looks for a metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Any Spark session is local, and listens on loopback alone.
    "SPARK_LOCAL_IP": HOST,
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "PYSPARK_PYTHON": sys.executable,
    "PYSPARK_SUBMIT_ARGS": f"--master local[2] -c spark.driver.bindAddress={HOST} "
    f"-c spark.driver.host={HOST} -c spark.ui.enabled=false pyspark-shell",
}


def stay_offline():
    os.environ.update(OFFLINE)
    for name in [name for name in os.environ if name.startswith("AWS_CONTAINER_CREDENTIALS_")]:
        del os.environ[name]


@contextlib.contextmanager
def _server(command, folder, environment=None):
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        command(port), cwd=folder, env=os.environ | (environment or {}), **quiet
    )
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection((HOST, port), 1):
                break
            assert process.poll() is None, f"{command(port)} exited"
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def s3_server(folder):
    """MinIO if it is on the PATH, and otherwise moto."""
    if not shutil.which("minio"):
        return _server(
            lambda p: [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(p)], folder
        )
    environment = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",
    }
    arguments = ["--quiet", "--certs-dir", "certs", "data"]
    return _server(
        lambda p: ["minio", "server", "--address", f"{HOST}:{p}", *arguments], folder, environment
    )


def s3_options(port):
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://{HOST}:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }


def gcs_server(folder):
    start = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--host", HOST]
    return _server(lambda port: [*start, "--default-bucket", "bucket", "--port", str(port)], folder)


def gcs_options(port):
    return {"token": "anon", "project": "test", "endpoint_url": f"http://{HOST}:{port}"}


def azure_server(folder):
    """Azurite, from the PATH or from where `make test` installs it."""
    installed = Path(__file__).parents[1] / ".venv-azurite/node_modules/.bin"
    program = shutil.which("azurite-blob") or shutil.which("azurite-blob", path=installed)
    assert program, "the tests need Azurite: run `make test`, or `npm install --global azurite`"
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    return _server(
        lambda port: [program, "--blobHost", HOST, "--blobPort", str(port), *flags],
        folder,
        {"AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"},
    )


def azure_options(port):
    endpoint = f"BlobEndpoint=http://{HOST}:{port}/account"
    return {"connection_string": f"{endpoint};AccountName=account;AccountKey={AZURE_KEY}"}


class _Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def send_head(self):
        file, server = Path(self.translate_path(self.path)), self.server
        if not file.is_file():
            return self.send_error(404)
        stat, headers = file.stat(), dict(server.extra_headers)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = 0, stat.st_size
        if span := server.has_ranges and span:
            start, end = int(span[1]), min(int(span[2]) + 1, end)
            if start >= end:
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        if server.has_etags:
            headers["ETag"] = f'"{stat.st_ino}-{stat.st_mtime_ns}"'
        self.send_response(206 if span else 200)
        for name, value in {**headers, "Content-Length": end - start}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with open(file, "rb") as opened:
            opened.seek(start)
            return io.BytesIO(opened.read(end - start) if self.command == "GET" else b"")

    def log_message(self, *arguments):
        """Quietly."""


class _Threaded(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__((HOST, 0), handler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class Web(_Threaded):
    """Serves a folder, with ranges and ETags unless they are turned off."""

    def __init__(self, folder):
        self.has_ranges, self.has_etags, self.extra_headers = True, True, {}
        super().__init__(functools.partial(_Files, directory=folder))


class Proxy(_Threaded):
    """Lists the requests that pass, and the sizes of the replies that have a file's content.

    `fault(method, path)` may return a status, "drop" (before forwarding), "lose" (after it) or
    "cut" (half way through the reply). `range_fault(range)` is asked only about ranged requests.
    With `checks_generations`, it enforces the conditions that the emulator of GCS ignores.
    """

    def __init__(self, upstream):
        self.upstream, self.conditional_write = upstream, threading.Lock()
        self.reset()
        super().__init__(_Forward)

    def reset(self):
        self.fault = lambda method, path: None
        self.range_fault = lambda span: None
        self.requests, self.downloads, self.adds_generation = [], [], True
        self.extra_headers = {}  # for the replies to GET
        self.checks_generations = False


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if not (self.server.checks_generations and "ifGenerationMatch" in query):
            return self.forward()
        with self.server.conditional_write:
            found = self.generation_of(f"{url.path}/{quote(query['name'], safe='')}")
            return self.forward(None if found == query["ifGenerationMatch"] else 412)

    def forward(self, refusal=None):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers))
        fault = self.server.fault(self.command, self.path) or refusal
        if span := self.headers["Range"] or self.headers["x-ms-range"]:
            fault = fault or self.server.range_fault(span)
        if self.command == "DELETE" and "upload_id=" in self.path:
            fault = 499  # how GCS confirms a cancelled upload, which its emulator cannot do
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError"}.get(fault, "InvalidRequest")
            text = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            self.reply(fault, [("Content-Length", len(text))], text)
        elif fault == "drop":
            self.close_connection = True
        else:
            with contextlib.closing(
                http.client.HTTPConnection(HOST, self.server.upstream)
            ) as server:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                server.request(self.command, self.path, body, headers)
                reply = server.getresponse()
                content = reply.read()
            self.close_connection = fault in ("lose", "cut")
            if fault != "lose":
                own = ["connection", "transfer-encoding"] + ["content-length"] * (
                    self.command != "HEAD"
                )
                headers = [(n, v) for n, v in reply.getheaders() if n.lower() not in own]
                length = [("Content-Length", len(content))] * (self.command != "HEAD")
                if self.command == "GET" and reply.status < 300:
                    if span or reply.getheader("ETag") or "alt=media" in self.path:
                        self.server.downloads.append(len(content))
                    headers += [*self.generation(), *self.server.extra_headers.items()]
                sent = content[: len(content) // 2] if fault == "cut" else content
                self.reply(reply.status, headers + length, sent)

    def generation(self):
        """The header that GCS sends with a download, and its emulator does not."""
        if not (self.path.startswith("/download/storage/") and self.server.adds_generation):
            return []
        return [("x-goog-generation", self.generation_of(urlsplit(self.path).path))]

    def generation_of(self, path):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream)) as server:
            server.request("GET", path[path.index("/storage/") :])
            reply = server.getresponse()
            return "0" if reply.status == 404 else str(json.load(reply)["generation"])

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            # Uploads go on at an address that the server gives, which must be the proxy's.
            self.send_header(
                name, str(value).replace(f":{self.server.upstream}/", f":{self.server.port}/")
            )
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer

    def log_message(self, *arguments):
        """Quietly."""
