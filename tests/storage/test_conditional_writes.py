"""`write_if` replaces a file only while it is the one that the caller saw."""

import pytest

from tfrio.storage.stores.paths import Locator

pytestmark = pytest.mark.framework


def check_conditions(file):
    store = file.store
    store.make_folder(file.parent.path)
    assert store.write_if(file.path, b"first", None)
    first = file.stat()
    assert not store.write_if(file.path, b"again", None)
    assert store.write_if(file.path, b"second", first)
    assert not store.write_if(file.path, b"stale", first)
    assert file.read() == b"second"


@pytest.mark.parametrize("place", ["local", "memory", "s3", "gs", "az"], indirect=True)
def test_a_stale_writer_is_refused(place):
    if place.proxy:
        place.proxy.checks_generations = True
    folder = Locator(place.options)(place.url)
    check_conditions(folder / "file")
    assert folder.store.has_atomic_write_if((folder / "scratch").path) == folder.store.is_remote


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_server_that_ignores_conditions_is_found_out(place):
    """The emulator of GCS is such a server."""
    file = Locator(place.options)(place.url) / "scratch"
    assert not file.store.has_atomic_write_if(file.path)
    seen = file.stat()
    file.store.write_if(file.path, b"next", seen)
    assert any(f"ifGenerationMatch={seen.version}" in path for _, path, _ in place.proxy.requests)
