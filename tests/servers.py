"""Storage servers on loopback, and a proxy for them that counts or fails requests."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"
KEY, SECRET = "test-access-key", "test-secret-0123456789"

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


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` may return a status, "drop" (before forwarding) or "lose" (after)."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Forward)
        self.upstream, self.port = upstream, self.server_address[1]
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.fault = lambda method, path: None
        self.requests = []

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers))
        fault = self.server.fault(self.command, self.path)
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
            self.close_connection = fault == "lose"
            if fault != "lose":
                own = ["connection", "transfer-encoding"] + ["content-length"] * (
                    self.command != "HEAD"
                )
                headers = [(n, v) for n, v in reply.getheaders() if n.lower() not in own]
                length = [("Content-Length", len(content))] * (self.command != "HEAD")
                self.reply(reply.status, headers + length, content)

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

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *arguments):
        """Quietly."""
