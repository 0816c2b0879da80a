import dataclasses
import uuid
from typing import Any

import fsspec
import pytest
import servers


@dataclasses.dataclass
class Place:
    """An empty folder in some store, and a client of its own for looking at it."""

    url: str
    options: dict
    fs: Any
    proxy: Any = None
    upload_to: str | None = None  # if `url` cannot be written

    def files(self):
        self.fs.invalidate_cache()
        root = self.fs._strip_protocol(self.url)
        return {path[len(root) + 1 :]: self.fs.cat_file(path) for path in self.fs.find(root)}

    def put(self, name, content):
        self.fs.pipe_file(f"{self.url}/{name}", content)
        return f"{self.url}/{name}"


def _bucket(protocol, server, options, folder):
    with server(folder) as port, servers.Proxy(port) as proxy:
        fs = fsspec.filesystem(protocol, **options(port), use_listings_cache=False)
        if protocol == "s3":
            fs.call_s3("create_bucket", Bucket="bucket")
        if protocol == "az":
            fs.mkdir("bucket")
        yield lambda: Place(
            f"{protocol}://bucket/{uuid.uuid4().hex}", options(proxy.port), fs, proxy
        )


@pytest.fixture(scope="session")
def s3_places(tmp_path_factory):
    yield from _bucket("s3", servers.s3_server, servers.s3_options, tmp_path_factory.mktemp("s3"))


@pytest.fixture(scope="session")
def gs_places(tmp_path_factory):
    yield from _bucket("gs", servers.gcs_server, servers.gcs_options, tmp_path_factory.mktemp("gs"))


@pytest.fixture(scope="session")
def az_places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("az")
    yield from _bucket("az", servers.azure_server, servers.azure_options, folder)


@pytest.fixture
def web(tmp_path):
    """A web server for `web.folder`, at `web.url` behind `web.proxy`."""
    with servers.Web(tmp_path / "web") as server, servers.Proxy(server.port) as proxy:
        server.folder, server.proxy = tmp_path / "web", proxy
        server.url = f"http://{servers.HOST}:{proxy.port}"
        yield server


@pytest.fixture(params=["local", "memory", "s3", "gs", "az"])
def place(request, tmp_path):
    if request.param == "web":  # which only the tests of reading ask for
        web = request.getfixturevalue("web")
        return Place(web.url, {}, None, web.proxy, str(web.folder))
    if request.param == "local":
        return Place(str(tmp_path / "store"), {}, fsspec.filesystem("file", auto_mkdir=True))
    if request.param == "memory":
        return Place(f"memory://{uuid.uuid4().hex}", {}, fsspec.filesystem("memory"))
    made = request.getfixturevalue(f"{request.param}_places")()
    made.proxy.reset()
    return made
