"""No message, note or chained exception shows a URL's password or signature."""

import functools
import json
import threading
import warnings
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tfrio
from tfrio import IntegerLookup, StringLookup

PASSWORD, SIGNATURE = "hunter2", "c2lnbmF0dXJl" * 20
SAVED = {"format": "tfrio.vocabulary", "version": 1, "class": "StringLookup", "options": {}}
FILES = {
    "text": "a\n\nb\n",
    "list": "[]",
    "other": "{}",
    "newer": json.dumps({**SAVED, "version": 9}),
    "no-words": json.dumps(SAVED),
    "repeats": json.dumps({**SAVED, "vocabulary": ["a", "a"]}),
    "kind": json.dumps({**SAVED, "class": "IntegerLookup", "vocabulary": [1]}),
    "ragged.csv": "g,v\n1,2\n3\n",
    "good.csv": "g,v\n1,2\n",
    "bad.parquet": "PAR1\x15",
    "bad.npy": "x",
    "bad.jsonl": "{",
}


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if "forbidden" in self.path:
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    handler = functools.partial(Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"user:{PASSWORD}@127.0.0.1:{server.server_port}"
        yield lambda name: f"http://{host}/{name}?sig={SIGNATURE}"
        server.shutdown()


def assert_private(text):
    assert PASSWORD not in text and SIGNATURE[-12:] not in text


def assert_fails_privately(call, *args, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        call(*args, **options)
    errors = [caught.value]
    for error in errors:
        assert_private(f"{error} {error!r} {getattr(error, '__notes__', '')}")
        errors += filter(None, [error.__cause__, error.__context__])


@pytest.mark.parametrize("name", [*list(FILES)[:7], "absent", "forbidden"])
def test_loading_a_vocabulary(url, name):
    assert_fails_privately(StringLookup.load, url(name))
    assert_fails_privately(tfrio.from_keras, url(name))
    assert_fails_privately(IntegerLookup, vocabulary=url(name))


def test_saving_a_vocabulary(url):
    assert_fails_privately(StringLookup(vocabulary=["a"]).save, url("new"))


@pytest.mark.parametrize(
    "name", ["ragged.csv", "bad.parquet", "bad.npy", "bad.jsonl", "absent.csv", "forbidden.csv"]
)
def test_files_to_convert_or_group(url, path, name):
    assert_fails_privately(tfrio.convert, url(name), path)
    assert_fails_privately(tfrio.write_groups, url(name), path, by="g", series="v")
    listing = {"uri": [url(name)]}
    assert_fails_privately(tfrio.write_groups, listing, path, by="uri", series="v")


def test_errors_that_quote_a_listing(url, path, tmp_path):
    listing = {"g": [1, 1], "uri": [url("good.csv"), url("other")]}
    assert_fails_privately(tfrio.write_groups, listing, path, by="g", series="v", context="uri")
    headless = tmp_path / "listing.csv"
    headless.write_text(f"a,{url('good.csv')}\nb,{url('good.csv')}\n")
    assert_fails_privately(tfrio.write_groups, headless, path, by="g", series="v")


def test_skipped_groups_that_are_named_by_their_url(url, path):
    listing = {"uri": [url("absent.csv"), url("good.csv")]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = tfrio.write_groups(listing, path, by="uri", series="v", on_missing="skip")
    assert len(result.skipped) == 2 and caught
    assert_private(f"{result.skipped} {[str(warning.message) for warning in caught]}")
