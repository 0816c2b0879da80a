"""Which files make a dataset, however it is named."""

import base64
import bz2
import contextlib
import functools
import lzma
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import HOST
from support import column, example, frame, gzipped, ints

import tfrio
from tfrio import CorruptRecordError, TfrioError
from tfrio.storage.stores.local import LocalStore

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
TYPED = {"id": np.arange(4), "m": np.ones((4, 2, 2), np.uint8)}


def records(*ids):
    return frame(*(example(id=ints(i)) for i in ids))


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", {})


@pytest.fixture
def everywhere(tmp_path):
    """The ids, once reading, verifying, repairing and converting agree on them."""

    def ids(paths):
        found = column(paths)
        report = tfrio.verify(paths)
        assert (report.ok, report.num_records, report.warnings) == (True, len(found), [])
        for tool in (tfrio.repair, tfrio.convert):
            tool(paths, tmp_path / "out/copy.tfrecord", mode="overwrite")
            assert column(tmp_path / "out/copy.tfrecord") == found
        return found

    return ids


@pytest.mark.parametrize("end", [".tfrecord", ".bin", "", ".json"])
def test_a_leading_underscore_hides_no_data(data, everywhere, end):
    fill(data, {f"{name}{end}": records(i) for i, name in enumerate(["00", "--", "_0", "__"])})
    fill(data, {"_SUCCESS": b"", "_metadata": b"PAR1\0\0", "_committed_123456": b"{}"})
    read = column if end == ".json" else everywhere
    assert read(data) == read(data / f"*{end}") == [0, 1, 2, 3]


@pytest.mark.parametrize("pattern", ["", "*", "*.tfrecord*"])
def test_a_hidden_file_that_holds_records_is_named(data, pattern):
    hidden = {".b.tfrecord.Xy1": gzipped(records(2)), ".DS_Store": b"\0\0\0\1Bud1"}
    fill(data, {"a.tfrecord": records(1), **hidden})
    with pytest.warns(UserWarning, match=r"\.b\.tfrecord\.Xy1.*dot") as caught:
        assert column(data / pattern) == [1]
    assert len(caught) == 1
    assert [w.path for w in tfrio.verify(data / pattern).warnings] == [f"{data}/.b.tfrecord.Xy1"]
    assert column(data / ".b*") == [2]


@pytest.mark.parametrize("name", ["train.tfrecord", "train.record", "part-r-00000", "train"])
def test_companions_are_passed_over(data, everywhere, name):
    text = ["label_map.pbtxt", "labels.txt", "README.md", "README", "LICENSE", f"{name}.md5"]
    fill(data, {name: records(1, 2), "a.jpg": b"\xff\xd8\xff\0", **dict.fromkeys(text, b"a {\n}")})
    assert everywhere(data) == everywhere(data / "*") == [1, 2]
    assert tfrio.read(data).files == [str(data / name)]


def test_companions_do_not_make_a_sharded_set_two_sets(data, everywhere):
    tfrio.write(TYPED, data / "t.tfrecord", shards=2, sidecar=["m"])
    fill(data, {"labels.csv": b"a,b\n", "notes.txt": b""})
    assert everywhere(data) == column(data / "**") == [0, 1, 2, 3]


@pytest.mark.parametrize("content", [LFS, b"<html>Not found</html>", b"\0" * 9 + records(2)])
@pytest.mark.parametrize("names", ["a.tfrecord _b.tfrecord", "a.bin b.bin", "a b", "p1 p2"])
def test_a_placeholder_that_is_named_like_data_is_an_error(data, names, content):
    good, bad = names.split()
    fill(data, {good: records(1), bad: content})
    for paths in (data, data / "*"):
        with pytest.raises(CorruptRecordError, match=f"/{bad}"):
            column(paths)
        assert [problem.path for problem in tfrio.verify(paths).problems] == [str(data / bad)]


def test_files_in_doubt_are_named(data):
    fill(data, {"a.tfrecord": records(1), "b.tfrecord.dvc": b"outs:"})
    with pytest.warns(UserWarning, match=r"\.dvc: .* left out") as caught:
        assert column(data) == [1]
    assert len(caught) == 1
    with pytest.raises(CorruptRecordError, match="other.dat"):
        column(fill(data.parent / "b", {"a.tfrecord": records(1), "other.dat": bytes(99)}))


def test_a_spec_is_not_data(data, tmp_path):
    fill(data, {"a.tfrecord": records(1, 2), "a.tfrecord.spec": frame(b"\xb2\x03\x02\n\0")})
    repair = functools.partial(tfrio.repair, output=tmp_path / "r", mode="overwrite")
    convert = functools.partial(tfrio.convert, output=tmp_path / "c", mode="overwrite")
    for paths in (data, data / "*.tfrecord*"):
        for count in (lambda p: tfrio.read(p).to_arrow().num_rows, repair, convert):
            result = count(paths)
            assert getattr(result, "num_records", result) == 2
    assert len(tfrio.read(data / "a.tfrecord.spec")) == len(tfrio.read(data / "*.spec")) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b.tfrecord", {"shards": 4}),
        ("b.tfrecord", {"shards": 4, "manifest": False}),
        ("b.tfrecord", {"max_shard_records": 2}),
        ("b_{shard}.tfrecord", {"shards": 4}),
    ],
)
def test_a_glob_that_would_match_a_missing_shard(data, name, options):
    files = tfrio.write({"id": range(8)}, data / name, **options).files
    os.unlink(files[3])
    for pattern in (data / "*.tfrecord*", data.parent / "**/b*", [data / "b*"]):
        with pytest.raises(CorruptRecordError, match=f"{Path(files[3]).name} is missing"):
            tfrio.read(pattern)
        assert [problem.path for problem in tfrio.verify(pattern).problems] == [files[3]]
    assert column(data / "b?0000[01]*" if "_" not in name else data / "b_[01]*") == [0, 1, 2, 3]
    assert column(files[:3]) == column(data / "b*", manifest=False) == list(range(6))
    lost = tfrio.repair(data / "b*", data.parent / "r").lost_records
    assert lost == (2 if options.get("manifest", True) else None)


def test_shards_that_each_end_in_a_hash_are_one_set(data):
    fill(data, {f"t-0000{n}-of-00003-f{n}c.tfrecord": records(n) for n in range(3)})
    assert column(data / "*.tfrecord") == [0, 1, 2]
    os.unlink(data / "t-00001-of-00003-f1c.tfrecord")
    with pytest.raises(CorruptRecordError, match=r"t-00001-of-00003-\*.tfrecord is missing"):
        tfrio.read(data / "*.tfrecord")


def test_a_glob_refuses_gaps_and_stale_shards(data):
    fill(data, {"a-00000": records(0), "a-00002": records(2)})
    with pytest.raises(CorruptRecordError, match="a-00001 is missing"):
        tfrio.read(data / "a*")
    tfrio.write({"id": [0, 1]}, data / "b", shards=2)
    fill(data, {"b-00000-of-00001": records(9)})
    with pytest.raises(TfrioError, match="different writes.*b-00000-of-00001"):
        tfrio.read(data / "b*")
    assert column(fill(data, {"d-20240101": records(1), "d-20240103": records(3)}) / "d*") == [1, 3]


@pytest.mark.parametrize(
    "form", ["g.tfrecord-0000{}-of-00003", "g-{}-of-3.tfrecord.gz", "part-00000{}.tfrecord"]
)
def test_a_missing_shard_is_called_by_its_real_name(data, form):
    fill(data, {form.format(n): records(n) for n in (0, 2)})
    with pytest.raises(CorruptRecordError) as caught:
        tfrio.read(data)
    assert caught.value.path == str(data / form.format(1))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("g.x.tfrecord@3", "g.x.tfrecord-0000{}-of-00003"),
        ("g.x.tfrecord@*", "g.x.tfrecord-0000{}-of-00003"),
        ("g.tfrecord@3.gz", "g.tfrecord-0000{}-of-00003.gz"),
        ("g@3.tfrecord.gz", "g-0000{}-of-00003.tfrecord.gz"),
        ("g.tfrecord@3", "g-0000{}-of-00003.tfrecord"),
    ],
)
def test_a_name_with_a_count(data, everywhere, name, form):
    fill(data, {form.format(n): records(n) for n in range(3)})
    assert everywhere(data / name) == [0, 1, 2]
    assert everywhere([data / name] * 2) == [0, 1, 2] * 2
    with pytest.raises(FileNotFoundError, match="00000-of-00004"):
        tfrio.read(data / name.replace("@3", "@4").replace("@*", "@4"))
    os.unlink(data / form.format(2))
    with pytest.raises(CorruptRecordError, match=f"{form.format(2)} is missing"):
        tfrio.read(data / name)


def test_a_count_chooses_among_writes_and_a_real_name_comes_first(data):
    fill(data, {f"g-0000{n}-of-0000{of}": records(of) for of in (1, 2) for n in range(of)})
    assert column(data / "g@2") == [2, 2]
    with pytest.raises(TfrioError, match="different writes"):
        tfrio.read(data / "g@*")
    assert column(fill(data, {"g@2": records(7)}) / "g@2") == [7]


def test_a_mapping_is_refused_and_a_set_is_sorted(data):
    files = [fill(data, {f"{n}.tfrecord": records(n)}) / f"{n}.tfrecord" for n in range(12)]
    for tool in (tfrio.read, tfrio.verify, lambda paths: tfrio.convert(paths, data / "out")):
        with pytest.raises(TypeError, match="weights"):
            tool({files[0]: 0.9, files[1]: 0.1})
    assert column(set(files)) == column(dict.fromkeys(files).keys()) == list(range(12))


def test_an_empty_part_is_an_empty_shard(data, everywhere):
    fill(data, {"part-r-00000": b"", "part-r-00001": records(1, 2)})
    assert everywhere(data / "part-r-*") == everywhere(sorted(data.iterdir())) == [1, 2]


def test_tables_are_chosen_by_the_same_rules(data, tmp_path):
    fill(data, {"_0.csv": b"id\n1\n", "a.csv": b"id\n2\n", "README.md": b"id\n9\n"})
    fill(data / "_backup", {"a.csv": b"id\n9\n"})
    lake = fill(tmp_path / "lake", {"_SUCCESS": b"", "_schema.json": b"{}", "notes.txt": b"a\n"})
    pq.write_table(pa.table({"id": [1]}), lake / "_0.parquet")
    pq.write_table(pa.table({"id": [2]}), lake / "a.parquet")
    for paths in (data, data / "*", lake, lake / "*"):
        assert column(tfrio.convert(paths, tmp_path / "out", mode="overwrite").files) == [1, 2]


def hadoop(codec, plain):
    block = pa.compress(plain, codec, asbytes=True)
    return len(plain).to_bytes(4) + len(block).to_bytes(4) + block


@pytest.mark.parametrize(
    ("end", "compress", "named"),
    [
        ("snappy", functools.partial(hadoop, "snappy"), "SnappyCodec.*hadoop fs -text"),
        ("1", functools.partial(hadoop, "snappy"), "SnappyCodec"),
        ("snappy", lambda _: bytes(4), "SnappyCodec"),
        ("lz4", functools.partial(hadoop, "lz4_raw"), "Lz4Codec"),
        ("bz2", bz2.compress, "BZip2Codec.*bzip2 -d"),
        ("zst", lambda plain: pa.compress(plain, "zstd", asbytes=True), "ZStandardCodec"),
        ("xz", lzma.compress, "xz -d"),
    ],
)
def test_other_codecs_are_named(data, end, compress, named):
    fill(data, {f"part-0.tfrecord.{end}": compress(records(*range(50)))})
    skip = functools.partial(column, on_corrupt="skip")
    for tool in (tfrio.repair, tfrio.convert, lambda p, _: column(p), lambda p, _: skip(p)):
        with pytest.raises(CorruptRecordError, match=f"{named}.*gzip") as caught:
            tool(data / "part-*", data / "out")
        assert "repair" not in str(caught.value)
    (problem,) = tfrio.verify(data).problems
    assert "compressed with" in problem.message


def assert_typed(paths, count=4):
    values = tfrio.read(paths).to_numpy()["m"]
    assert (values.dtype, values.shape) == (np.uint8, (count, 2, 2))
    assert tfrio.verify(paths).ok


def test_the_manifest_is_found_through_links(data, tmp_path):
    files = tfrio.write(TYPED, data / "t.tfrecord", shards=2, sidecar=["id"]).files
    links = fill(tmp_path / "links", {})
    (links / "a.tfrecord").symlink_to(os.path.relpath(files[0], links))
    (links / "b.tfrecord").symlink_to(files[1])
    (tmp_path / "second").symlink_to("links/a.tfrecord")
    (tmp_path / "latest").symlink_to(data / "t.tfrecord")
    for paths in (links, links / "*", [tmp_path / "second", links / "b.tfrecord"]):
        assert_typed(paths)
    assert_typed(tmp_path / "latest")
    Path(files[0]).write_bytes(records(1))
    with pytest.raises(CorruptRecordError, match="does not match its manifest"):
        tfrio.read(tmp_path / "second")


@contextlib.contextmanager
def web(folder, answer=lambda handler: None):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            status = answer(self)
            return self.send_error(status) if status else super().send_head()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


def forbid_listing(monkeypatch):
    def refuse(self, folder, prefix=""):
        raise PermissionError(13, "Permission denied", folder)

    monkeypatch.setattr(LocalStore, "list", refuse)


@pytest.mark.parametrize("way", ["web", "bucket", "local"])
def test_the_manifest_is_found_without_a_listing(data, monkeypatch, way):
    tfrio.write(TYPED, data / "one é.tfrecord")
    files = tfrio.write(TYPED, data / "t.tfrecord", shards=2).files
    tfrio.write(TYPED, data / "p_{shard}.tfrecord", shards=2)
    tfrio.write(TYPED, data / "m.tfrecord-{shard:05d}-of-{num_shards:05d}", shards=2)
    fill(data, {f"g-0000{n}-of-00002": records(n) for n in range(2)})

    def as_a_bucket(handler):
        return None if os.path.isfile(handler.translate_path(handler.path)) else 403

    with web(data, as_a_bucket if way == "bucket" else lambda _: None) as url:
        if way == "local":
            url = str(data)
            forbid_listing(monkeypatch)
        for name in ("one é.tfrecord", "t.tfrecord", "t.tfrecord@2", "p_{shard}.tfrecord"):
            assert_typed(f"{url}/{name}")
        for name in ("t-00001-of-00002.tfrecord", "p_1.tfrecord", "m.tfrecord-00000-of-00002"):
            assert_typed(f"{url}/{name}", 2)
        assert column(f"{url}/g@2") == [0, 1]
        if way != "local":
            assert_typed(f"{url}/one%20%C3%A9.tfrecord")
            assert_typed(tfrio.convert([f"{url}/t.tfrecord"] * 2, data.parent / "c").files, 8)
        os.unlink(files[1])
        with pytest.raises(CorruptRecordError, match="t-00001-of-00002.tfrecord is missing"):
            tfrio.read(f"{url}/t.tfrecord")


def test_the_manifest_is_asked_for_with_the_urls_credentials(data):
    tfrio.write(TYPED, data / "t.tfrecord", shards=2)
    password = "Basic " + base64.b64encode(b"user:hunter22").decode()

    def guard(handler):
        is_known = handler.headers["Authorization"] == password and "?sig=abc" in handler.path
        return None if is_known else 401

    with web(data, guard) as url:
        url = url.replace("//", "//user:hunter22@") + "/t.tfrecord?sig=abc"
        assert_typed(url)
        assert "hunter22" not in repr(tfrio.read(url))


def test_servers_that_answer_oddly_for_a_manifest(data):
    fill(data, {"a.tfrecord": records(1), "index.html": b"<html>"})

    def with_a_page(handler):
        handler.path = "/index.html" if "_tfrio" in handler.path else handler.path

    with web(data, with_a_page) as url:
        assert column(f"{url}/a.tfrecord") == [1]
    with web(data, lambda handler: 501 if "_tfrio" in handler.path else None) as url:
        with pytest.raises(OSError, match="(?s)501.*manifest=False"):
            tfrio.read(f"{url}/a.tfrecord")
        assert column(f"{url}/a.tfrecord", manifest=False) == [1]


@pytest.mark.skipif("TFRIO_PUBLIC_FILES" not in os.environ, reason="TFRIO_PUBLIC_FILES is not set")
def test_public_folders():
    folders = Path(os.environ["TFRIO_PUBLIC_FILES"]) / "folders"
    for name, count in {
        "audioset": 42,
        "audioset/*.tfrecord": 42,
        "roboflow-train": 2,
        "deepvariant-gvcf": 232,
        "deepvariant-gvcf/golden.postprocess_gvcf_input.tfrecord@3": 232,
    }.items():
        report = tfrio.verify(folders / name)
        assert (len(tfrio.read(folders / name)), report.num_records) == (count, count)
        assert report.ok
    assert tfrio.read(folders / "tfagents-antmaze").to_arrow().num_rows == 18
