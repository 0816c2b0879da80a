"""What is particular to S3, GCS and Azure, with each one's real client."""

import uuid
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from support import column, example, frame, gzipped, ints

import tfrio
from tfrio.storage.stores import buckets, uploads
from tfrio.storage.stores.paths import Locator

pytestmark = pytest.mark.framework

only_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)
only_gcs = pytest.mark.parametrize("place", ["gs"], indirect=True)

LARGE = {"id": np.arange(12_000), "x": np.zeros((12_000, 250), "f4")}


@pytest.fixture
def copies_in_parts(monkeypatch):
    monkeypatch.setattr(buckets, "LARGEST_SINGLE_COPY", 1 << 20)
    monkeypatch.setattr(uploads, "_COPIED_PART_BYTES", 5 << 20)


def listed_prefixes(place):
    queries = (parse_qs(urlsplit(path).query) for _, path, _ in place.proxy.requests)
    return {query["prefix"][0] for query in queries if "prefix" in query}


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_a_bucket_that_may_not_be_listed(place):
    url = f"{place.url}/a.tfrecord"
    tfrio.write({"id": np.arange(3, dtype="u1")}, url, storage_options=place.options)
    place.proxy.fault = lambda method, path: 403 if "prefix=" in path else None
    assert tfrio.read(url, storage_options=place.options).to_numpy()["id"].dtype == np.uint8
    with pytest.raises(PermissionError):
        tfrio.read(place.url, storage_options=place.options)


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_one_file_is_read_without_listing_its_folder(place):
    url = place.put("a.tfrecord", frame(example(id=ints(7))))
    place.put("b.tfrecord", b"")
    assert column(url, storage_options=place.options) == [7]
    folder = Locator(place.options)(place.url)
    assert list(folder.list("a")) == ["a.tfrecord"]
    assert folder.list("c") == {}
    assert f"{folder.name}/" not in listed_prefixes(place)


@only_s3
def test_a_few_names_take_one_page(place):
    for name in "a", "b/1", "c", "d", "e":
        place.put(name, b"")
    folder = Locator(place.options)(place.url)
    assert 2 <= len(folder.store.names(folder.path, 2)) < 5
    assert sorted(folder.store.names(folder.path, 9)) == list("abcde")
    assert len(place.proxy.requests) == 2


@only_s3
@pytest.mark.parametrize("algorithm", ["SHA256", "CRC32"])
def test_s3_checksums(place, algorithm):
    options = place.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}}
    tfrio.write(LARGE, f"{place.url}/a.tfrecord", storage_options=options)
    assert column(f"{place.url}/a.tfrecord", storage_options=options) == list(range(12_000))


def test_a_copied_part_keeps_its_checksum():
    reply = {"ETag": "e", "ChecksumCRC32": "c", "LastModified": 0}
    assert uploads.finished_part(2, reply) == {"PartNumber": 2, "ETag": "e", "ChecksumCRC32": "c"}


@only_s3
@pytest.mark.usefixtures("copies_in_parts")
def test_a_failed_copy_leaves_no_upload_open(place):
    url, options = f"{place.url}/a.tfrecord", {"storage_options": place.options, "shards": 1}
    place.proxy.fault = lambda _, path: 403 if "-of-" in path and "partNumber=2" in path else None
    with pytest.raises(OSError, match="mode='resume'"):
        tfrio.write(LARGE, url, **options)
    opened = place.fs.list_multipart_uploads("bucket")
    assert not [upload for upload in opened if upload["Key"].split("/")[0] in place.url]
    place.proxy.reset()
    tfrio.write(LARGE, url, mode="resume", **options)
    assert sum("partNumber" in path for _, path, _ in place.proxy.requests) == 3
    assert column(url, storage_options=place.options) == list(range(12_000))


@only_s3
def test_a_versioned_bucket_keeps_no_staged_shard(place):
    bucket = uuid.uuid4().hex
    place.fs.call_s3("create_bucket", Bucket=bucket)
    place.fs.make_bucket_versioned(bucket)
    for number in range(2):
        options = {"shards": 2, "mode": "overwrite", "storage_options": place.options}
        tfrio.write({"id": [number, 5]}, f"s3://{bucket}/a.tfrecord", **options)
    keys = [v["Key"] for v in place.fs.call_s3("list_object_versions", Bucket=bucket)["Versions"]]
    assert not [key for key in keys if key.endswith(".part")]
    assert keys.count("a-00000-of-00002.tfrecord") == 2  # the user's own history stays


@only_gcs
def test_staged_objects_are_deleted_by_generation(place):
    tfrio.write({"id": [1, 2]}, f"{place.url}/a", shards=2, storage_options=place.options)
    deleted = [p for method, p, _ in place.proxy.requests if method == "DELETE" and ".part" in p]
    assert deleted and all("generation=" in path for path in deleted)


@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
def test_an_object_with_content_encoding_is_read_as_it_is_stored(place):
    records = frame(*(example(id=ints(number * 7919 % 10007)) for number in range(2000)))
    url = place.put("a.tfrecord", gzipped(records))
    dataset = tfrio.read(url, storage_options=place.options)
    place.proxy.reset()
    place.proxy.extra_headers = {"Content-Encoding": "gzip"}
    assert len(list(dataset.serialized())) == 2000
    if url.startswith("gs"):  # without this, GCS decompresses the object and ignores the range
        assert {headers["Accept-Encoding"] for _, _, headers in place.proxy.requests} == {"gzip"}


@pytest.mark.parametrize("place", ["az"], indirect=True)
def test_an_azure_url_keeps_its_account(place):
    folder = place.url.replace("az://bucket", "abfs://bucket@account.dfs.core.windows.net")
    options = {"storage_options": place.options}  # whose connection string gives the address
    result = tfrio.write({"id": [1, 2]}, f"{folder}/a.tfrecord", shards=2, **options)
    expected = [f"{folder}/a-0000{number}-of-00002.tfrecord" for number in range(2)]
    assert list(result.files) == list(tfrio.read(folder, **options).files) == expected
    assert column(result.files, **options) == [1, 2]


@only_s3
def test_a_directory_bucket_is_listed_by_whole_folders(place):
    bucket = f"{uuid.uuid4().hex}--use1-az4--x-s3"
    store = Locator(place.options | {"skip_instance_cache": True})(place.url).store
    asked = []

    async def listed(folder, refresh, prefix):
        asked.append(prefix)
        return [{"name": f"{folder}/{name}", "size": 1} for name in ("data-0", "other")]

    store.fs._lsdir = listed  # no local server has such buckets
    assert list(store.list(f"{bucket}/a", "data")) == list(store.list("b/a", "data")) == ["data-0"]
    assert asked == ["", "data"]


@only_s3
def test_a_requester_pays_for_every_request(place, monkeypatch):
    url, options = f"{place.url}/a.tfrecord", place.options | {"requester_pays": True}
    # Before 2026.9, s3fs left this out of direct calls.
    monkeypatch.setattr(Locator(options)(url).store.fs, "req_kw", {})
    tfrio.write({"id": [1, 2]}, url, shards=2, storage_options=options)
    assert column(url, storage_options=options) == [1, 2]
    objects = [headers for _, path, headers in place.proxy.requests if "?" not in path]
    assert {headers["x-amz-request-payer"] for headers in objects} == {"requester"}


@only_s3
@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_refuses_a_condition_takes_no_append(place, header):
    def fault(method, path):
        sent = (headers for *request, headers in place.proxy.requests[::-1] if request[1] == path)
        return 501 if method == "PUT" and next(sent)[header] else None

    url, options = f"{place.url}/a.tfrecord", {"shards": 1, "storage_options": place.options}
    place.proxy.fault = fault
    tfrio.write({"id": [1]}, url, **options)
    before = place.files()
    with pytest.raises(tfrio.TfrioError, match="no conditional writes"):
        tfrio.write({"id": [2]}, url, mode="append", **options)
    assert place.files() == before


@only_gcs
def test_an_append_states_the_generation_itself(place, monkeypatch):
    """The proxy enforces the conditions that the emulator ignores."""
    import gcsfs

    def fault(method, path):
        query = parse_qs(urlsplit(path).query)
        if method == "POST" and "ifGenerationMatch" in query:
            place.fs.invalidate_cache()
            found = place.fs.find(place.url, detail=True)
            wanted = query["ifGenerationMatch"][0]
            if wanted == "0":  # whose name is in the body
                return 412 if any(name.endswith("/probe") for name in found) else None
            return None if found[f"bucket/{query['name'][0]}"]["generation"] == wanted else 412
        return None

    def older_pipe_file(self, path, data, mode="overwrite"):
        return gcsfs.core.asyn.sync(self.loop, self._pipe_file, path, data, mode=mode)

    url, options = f"{place.url}/a.tfrecord", {"shards": 1, "storage_options": place.options}
    tfrio.write({"id": [1]}, url, **options)
    client = Locator(place.options)(url).store.fs
    monkeypatch.setattr(client, "pipe_file", older_pipe_file.__get__(client))
    place.proxy.fault = fault
    tfrio.write({"id": [2]}, url, mode="append", **options)
    assert column(url, storage_options=place.options) == [1, 2]


@only_s3
def test_an_upload_outlasts_an_outage(place):
    outage = iter([503])
    place.proxy.fault = lambda method, path: next(outage, None) if ".part" in path else None
    config = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    url, options = f"{place.url}/a.tfrecord", {"storage_options": place.options | config}
    with pytest.warns(UserWarning, match="retrying for up to 50 seconds"):
        tfrio.write({"id": [1]}, url, shards=1, retry_for=50, **options)
    assert column(url, **options) == [1]
